"""The value of a function of constants that only SymPy can work out."""

from typing import Any

from mpmath.libmp import NoConvergence
from sympy.functions.special.bessel import SphericalBesselBase

from .scalars import SPECIAL_TYPES
from .structure import is_small

# SymPy sees neither cancellation inside mpmath, nor what it loses by rounding an argument.
_DIGITS, _AGREEING_DIGITS = (60, 130, 400, 1000), 40
_LARGEST_QUICK = 500  # mpmath may take minutes where an order and an argument both pass it
_FAILURES = (
    ArithmeticError,
    AttributeError,
    NoConvergence,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
)


def evaluated(expr: Any) -> Any:
    """At ever more digits, until two values agree. None leaves it to the kernel, if that has the function."""
    # SymPy's evalf gives the spherical functions the wrong sign at negative arguments.
    if not is_small(expr) or expr.has(SphericalBesselBase):
        return None
    large = [arg for arg in expr.args if (arg.is_Rational or arg.is_Float) and arg > _LARGEST_QUICK]
    if type(expr) in SPECIAL_TYPES and len(large) > 1:
        return None
    value: Any = None
    for digits in _DIGITS:
        try:
            earlier, value = value, expr.evalf(digits, strict=True)
            if not all(part.is_Number for part in value.as_real_imag()):
                return None
        except _FAILURES:
            return None
        is_plain = earlier and earlier.is_finite and value.is_finite
        if is_plain and abs(value - earlier) < abs(value) / 10**_AGREEING_DIGITS:
            break
    return value
