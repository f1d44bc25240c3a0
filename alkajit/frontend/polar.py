"""Ei of a polar number, which is how SymPy's integrals say E1.

Elsewhere exp_polar(I*pi) is just -1, but Ei(x*exp_polar(I*pi)) is Ei(-x) + I*pi for a positive x.
"""

from typing import Any

import sympy as sp

from .complex_numbers import Complex
from .context import Context, NeedsComplex, Place, Rule, Steps
from .special_functions.integrals import half_turn_where_negative
from .values import Value, as_real


def _ei(context: Context, expr: Any, place: Place) -> Steps[Value]:
    argument = context.structure.resolved(expr.args[0])
    operand = yield argument, place
    value = context.call("Ei", [operand])
    if not all(_is_turned(context, term) for term in sp.Add.make_args(argument)):
        return value
    if not context.is_complex:
        raise NeedsComplex
    return Complex(as_real(value), half_turn_where_negative(as_real(operand)))


def _is_turned(context: Context, term: sp.Basic) -> bool:
    """Whether exp_polar(I*pi) is a factor, perhaps of a product that cse has named."""
    pending, seen = [term], set()
    while pending:
        factor = context.structure.resolved(pending.pop())
        if type(factor) is sp.exp_polar and factor.args[0] == sp.I * sp.pi:
            return True
        if type(factor) is sp.Mul and id(factor) not in seen:
            seen.add(id(factor))
            pending += factor.args
    return False


RULES: dict[type, Rule] = {sp.Ei: _ei}
