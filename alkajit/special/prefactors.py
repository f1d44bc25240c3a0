"""The prefactors of the incomplete gamma and beta functions' series and continued fractions."""

import math

from alkajit.ir import Op, Term
from . import stirling
from .toolkit import fitted, mul_add, precision_of


def scaled_power(x: Term, a: Term, rest: Term, factor: Term) -> Term:
    """x**a exp(rest) factor, without intermediate overflow."""
    precision, logarithm = precision_of(x), a * x.apply(Op.LOG)
    size = abs(logarithm) + abs(rest)
    # The exponent's rounding grows with it, so a large one uses pow separately, if that is in range.
    is_apart = (size > precision.pick(24, 12)) & (size < -3.9 * math.log(precision.smallest))
    exponential = (is_apart.choose(rest, logarithm + rest) * 0.25).apply(Op.EXP)
    root: Term = is_apart.choose(x.apply(Op.POW, a * 0.25), 1) * exponential
    return root * factor * root * root * root


def beta_weight(a: Term, b: Term, x: Term, y: Term, factor: Term, is_regularized: Term) -> Term:
    """x**a y**b factor, over B(a, b) if `is_regularized`. y is 1 - x; the lesser one must be accurate."""
    lesser = x.apply(Op.MIN, y)
    plain = [lesser, (x < y).choose(a, b), (x < y).choose(b, a) * (-lesser).apply(Op.LOG1P), factor]
    if is_regularized.is_constant(0):
        return scaled_power(*plain)
    plain[-1] = factor / a.apply(Op.BETA, b)
    is_small = a + b < 2 * stirling.FROM
    pairs = zip(plain, _about_the_mean(a, b, x, y, factor), strict=True)
    return scaled_power(*(is_small.choose(*pair) for pair in pairs))


def beta_log_derivative(a: Term, b: Term, x: Term, y: Term) -> Term:
    """a y - b x, the derivative of log(x**a y**b) by log(x / y), without cancellation."""
    lesser, own, other = x.apply(Op.MIN, y), (x < y).choose(a, b), (x < y).choose(b, a)
    rate = (-own).apply(Op.FMA, lesser, (-other).apply(Op.FMA, lesser, own))
    return (x < y).choose(rate, -rate)


def _about_the_mean(a: Term, b: Term, x: Term, y: Term, factor: Term) -> list[Term]:
    """`scaled_power`'s arguments for a regularized `beta_weight` at large a + b, by Stirling's formula."""
    rate, total = beta_log_derivative(a, b, x, y), a + b
    lesser, greater = a.apply(Op.MIN, b), a.apply(Op.MAX, b)
    corrections = stirling.correction(total) - stirling.correction(greater)
    is_small = lesser < stirling.FROM
    exponent = is_small.choose(lesser * (lesser.apply(Op.LOG) - 1), -stirling.correction(lesser))
    height = is_small.choose(lesser.apply(Op.RECIPROCAL_GAMMA), (lesser * (0.5 / math.pi)).apply(Op.SQRT))
    # Of x and y, one falls short of its mean, and the other is beyond it.
    short, beyond, distance = (rate > 0).choose(a, b), (rate > 0).choose(b, a), abs(rate)
    is_near = distance < short * 0.5
    ratio = is_near.choose(1, (rate > 0).choose(x, y) * total / short)
    excess = (distance / beyond).apply(Op.MIN, precision_of(a).largest)
    first = is_near.choose(short * _log1p_less_x(-distance / short), distance)
    second = (excess < 1).choose(
        beyond * _log1p_less_x(excess), mul_add(beyond, excess.apply(Op.LOG1P), -distance)
    )
    rest = first + second + (exponent + corrections)
    return [ratio, short, rest, factor * height * (greater / total).apply(Op.SQRT)]


def _log1p_less_x(x: Term) -> Term:
    """log1p(x) - x for -1/2 <= x <= 1, from log1p(x) = 2 atanh(x / (2 + x))."""
    ratio = x / (2 + x)
    return ratio * mul_add(ratio * ratio, fitted("integrals.atanh", ratio * ratio), -x)
