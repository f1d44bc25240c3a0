"""Wraps SymPy's and mpmath's private API. Each use has a fallback, or an error that names the version."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import mpmath
import sympy as sp
from sympy.utilities.lambdify import MPMATH_TRANSLATIONS, implemented_function

from alkajit.errors import UnsupportedError
from alkajit.ir.constants import PRECISION, Constant


def _private(owner: Any, name: str) -> Any:
    """Read an attribute that has no public substitute."""
    if (value := getattr(owner, name, None)) is None:
        problem = f"alkajit needs the private attribute {name}, which SymPy {sp.__version__} lacks"
        raise UnsupportedError(problem, "Upgrade alkajit, or install SymPy 1.14.")
    return value


# Many objects lack these three, so their removal would otherwise go unnoticed.
_private(sp.Basic, "_args")
_private(implemented_function("f", abs), "_imp_")
_private(sp.StrPrinter, "_print_Add")
_CONJUNCTION, _FINITE_SET = sp.And(*sp.symbols("a b")), sp.FiniteSet(0)  # to look for instance attributes in


def stored_args(expr: Any) -> Any:
    """Return the operands that a node stores. The public `args` may sort or rebuild them."""
    return getattr(expr, "_args", ())


def implementation(function: Any) -> Any:
    """Return what `implemented_function` attached to a function or to a call of it, or None."""
    return getattr(function, "_imp_", None)


def function_key(kind: Any) -> tuple[dict[str, Any], int]:
    """Return an undefined function's assumptions, and the id() of its implementation."""
    return _private(kind, "_kwargs"), id(inspect.getattr_static(kind, "_imp_", None))


def print_methods(printer: type) -> dict[str, Any]:
    """Return the methods that a printer class itself defines, by the name of the class that each prints."""
    methods = vars(printer).items()
    return {name.removeprefix("_print_"): method for name, method in methods if name.startswith("_print_")}


def as_constant(number: sp.Float | sp.NumberSymbol) -> Constant:
    """Convert a Float exactly, or a named constant such as pi to the IR's precision."""
    if isinstance(number, sp.Float):
        return Constant._make(_private(number, "_mpf_"))
    return _named_constant(number)


@functools.lru_cache
def _named_constant(number: sp.NumberSymbol) -> Constant:
    return Constant(*_private(number, "_as_mpf_val")(PRECISION))


def precision_bits(number: sp.Float) -> int:
    return int(_private(number, "_prec"))


def float_key(number: sp.Float) -> tuple[Any, ...]:
    """Return what decides the equality of Floats. It hashes several times faster than a Float does."""
    return _private(number, "_mpf_"), _private(number, "_prec")


def unevaluated(kind: Any, operands: Sequence[Any]) -> Any:
    """Build an Add or a Mul without querying its operands, which the constructor does by a tree walk."""
    build = getattr(kind, "_from_args", None)
    return build(tuple(operands), is_commutative=True) if build else kind(*operands, evaluate=False)


def restore_operand_set(node: sp.Basic, args: Sequence[sp.Basic]) -> None:
    """Set the private set of operands that And, FiniteSet and the like keep, on a node built without it."""
    if isinstance(node, sp.core.operations.LatticeOp | sp.Xor | sp.Equivalent):
        _private(_CONJUNCTION, "_argset")
        node._argset = frozenset(args)
    if isinstance(node, sp.FiniteSet):
        _private(_FINITE_SET, "_args_set")
        node._args_set = set(args)


@functools.cache
def _own_context() -> Any:
    """SymPy changes the precision of `mpmath.mp` as it works, which disturbs the user's other threads."""
    context = mpmath.MPContext()
    context._mp = context  # mpmath's zeta looks there for a high-precision context
    return context


def mpmath_function(kind: Any) -> Any:
    """Return the mpmath function that `evalf` would call for this SymPy class, or None if it does more."""
    default = getattr(sp.Function, "_eval_evalf", False)
    forwards = getattr(kind, "_eval_evalf", None) is default and not hasattr(kind, "_eval_mpmath")
    if forwards and hasattr(sp.Expr, "_to_mpmath") and hasattr(sp.Expr, "_from_mpmath"):
        return getattr(_own_context(), MPMATH_TRANSLATIONS.get(kind.__name__, kind.__name__), None)
    return None


def call_mpmath(function: Any, numbers: Sequence[Any], digits: int) -> Any:
    """Apply an `mpmath_function` to SymPy numbers, in a private mpmath context."""
    context = _own_context()
    context.dps = digits
    operands = [x.p if x.is_Integer else context.convert(x._to_mpmath(context.prec)) for x in numbers]
    return sp.Expr._from_mpmath(context.convert(function(*operands)), context.prec)
