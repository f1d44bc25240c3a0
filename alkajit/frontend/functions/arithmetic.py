"""Sums, products and powers of reals, from the forms in which SymPy holds them."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from alkajit.ir import Op, Term
from alkajit.ir.constants import FLOAT32_BITS

_LOGARITHMS = {math.log2(math.e): Op.LOG2, math.log10(math.e): Op.LOG10}  # by their ratio to LOG


def total(terms: Sequence[Term]) -> Term:
    """Add from the left. The constants fold into one, which takes the place of the first."""
    places = [place for place, term in enumerate(terms) if term.constant is not None]
    ordered = [term for term in terms if term.constant is None]
    if places:
        ordered.insert(places[0], reduce(operator.add, [terms[place] for place in places]))
    return reduce(operator.add, ordered)


def product(factors: Sequence[Term]) -> Term:
    """Multiply with at most one division, undoing SymPy's a * b**-1 for a/b and -1 * a for -a."""
    numerator, denominator = as_fraction(_with_base_restored(factors))
    kept = [factor for factor in numerator if not factor.is_constant(-1)]
    result = _chain(kept or [factors[0].lift(1)])
    if denominator:
        result /= _chain(denominator)
    return -result if (len(numerator) - len(kept)) % 2 else result


def as_fraction(factors: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    """Split factors into those of the numerator and those of the denominator."""
    numerator, denominator = [], []
    for factor in factors:
        if factor.node.op is Op.DIV and factor.operands[0].is_constant(1):
            denominator.append(factor.operands[1])
        else:
            numerator.append(factor)
    return numerator, denominator


def _with_base_restored(factors: Sequence[Term]) -> Sequence[Term]:
    """Turn SymPy's log(x)/log(2) back into log2(x), which is exact at powers of 2, and likewise log10."""
    for natural in (factor for factor in factors if factor.node.op is Op.LOG):
        for ratio in factors:
            if ratio.constant is not None and (op := _LOGARITHMS.get(float(ratio.constant))):
                others = list(factors)
                others.remove(ratio)
                others[others.index(natural)] = natural.operands[0].apply(op)
                return others
    return factors


def power(base: Term, exponent: Term) -> Term:
    """Raise to a power, by a square, a square root or a reciprocal where a constant exponent allows."""
    constant = exponent.constant
    if constant is None or base.constant is not None:
        return base.apply(Op.POW, exponent)
    if float(constant) < 0 and (2 * float(constant)).is_integer():
        return 1 / _constant_power(base, -exponent)
    return _constant_power(base, exponent)


def _constant_power(base: Term, exponent: Term) -> Term:
    constant = exponent.constant
    assert constant is not None
    if constant.is_odd_integer and constant.bits > FLOAT32_BITS:
        # Rounding would make the exponent even, and lose the sign of the result.
        return base * base.apply(Op.POW, exponent - 1)
    match float(constant):
        case 0.5:
            return base.apply(Op.SQRT)
        case 1:
            return base
        case 2:
            return base * base
    return base.apply(Op.POW, exponent)


def _chain(factors: Sequence[Term]) -> Term:
    """Multiply from the left, constants first so that they fold into one."""
    return reduce(operator.mul, sorted(factors, key=lambda factor: factor.node.op is not Op.CONST))
