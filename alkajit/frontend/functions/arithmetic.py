"""Sums, products and powers of reals, from the forms in which SymPy holds them."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from alkajit.ir import Constant, Op, Term
from alkajit.ir.constants import FLOAT32_BITS

_LOGARITHMS = {math.log2(math.e): Op.LOG2, math.log10(math.e): Op.LOG10}  # by their ratio to LOG
_CONST, _DIV, _LOG = Op.CONST, Op.DIV, Op.LOG  # an enum is slow to give its members
_ONE, _MINUS_ONE = Constant.of(1), Constant.of(-1)


def total(terms: Sequence[Term]) -> Term:
    """Add from the left. The constants fold into one, which takes the place of the first."""
    places = [place for place, term in enumerate(terms) if term.node.op is _CONST]
    if len(places) > 1:
        constant = reduce(operator.add, [terms[place] for place in places])
        others = [term for term in terms if term.node.op is not _CONST]
        terms = [*others[: places[0]], constant, *others[places[0] :]]
    return reduce(operator.add, terms)


def product(factors: Sequence[Term]) -> Term:
    """Multiply with at most one division, undoing SymPy's a * b**-1 for a/b and -1 * a for -a."""
    ops = [factor.node.op for factor in factors]
    if _CONST not in ops and _DIV not in ops:
        return reduce(operator.mul, factors)
    numerator, denominator = as_fraction(_with_base_restored(factors) if _LOG in ops else factors)
    kept = [factor for factor in numerator if factor.node.value != _MINUS_ONE]
    result = _chain(kept or [factors[0].lift(1)])
    if denominator:
        result /= _chain(denominator)
    return -result if (len(numerator) - len(kept)) % 2 else result


def as_fraction(factors: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    """Split factors into those of the numerator and those of the denominator."""
    numerator, denominator = [], []
    for factor in factors:
        if (node := factor.node).op is _DIV and factor.builder[node.args[0]].value == _ONE:
            denominator.append(Term(factor.builder, node.args[1]))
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
    if constant is None or base.node.op is _CONST:
        return base.apply(Op.POW, exponent)
    if constant == _MINUS_ONE:
        return 1 / base
    if constant.negative and float(constant) < 0 and (2 * float(constant)).is_integer():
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
        case 2 if base.node.op in (Op.HYPOT, Op.ABS):
            return (base * base).with_derivative(base.operands, _twice)
        case 2:
            return base * base
    return base.apply(Op.POW, exponent)


def _twice(index: int, parts: Sequence[Term]) -> Term:
    """Differentiate a squared modulus by one part, without the kink that the modulus has at 0."""
    return 2 * parts[index]


def _chain(factors: Sequence[Term]) -> Term:
    """Multiply from the left, constants first so that they fold into one."""
    if len(factors) > 2:
        constants = [factor for factor in factors if factor.node.op is _CONST]
        factors = constants + [factor for factor in factors if factor.node.op is not _CONST]
    return reduce(operator.mul, factors)
