"""Square roots of factorial ratios of positive numbers. The root leaves room for huge and tiny factors.

Stirling's formula is evaluated as a product of powers, since a sum of logarithms would lose digits.
"""

import math

from alkajit.ir import Op, Term
from .double_word import two_sum
from .stirling import FROM, correction
from .toolkit import mul_add, precision_of


def ratio(x: Term, gap: Term) -> Term:
    """sqrt((x + gap)! / x!), for gap >= 0."""
    gap = gap.apply(Op.MIN, precision_of(x).pick(400, 80))  # more would overflow too
    end, error = two_sum(x, gap)
    is_low = x < FROM
    start = is_low.choose(FROM, x)
    gap = is_low.choose(end - FROM, gap)
    quarter = end.apply(Op.POW, gap * 0.25)
    # The rounding of the end shifts the power's base, or else the gap.
    small = correction(end) - correction(start) + error * is_low.choose(end.apply(Op.LOG), gap / end)
    rest = _compounded(start, gap, small) * (gap * -0.5).apply(Op.EXP) * _fourth_root(end / start)
    far = quarter * rest * quarter
    inverse = (x + 1).apply(Op.RECIPROCAL_GAMMA)
    near = ((end + 1).apply(Op.GAMMA) * inverse).apply(Op.SQRT)
    from_low = (end < FROM).choose(near, far * (inverse * math.factorial(FROM)).apply(Op.SQRT))
    return is_low.choose(from_low, x.equals(math.inf).choose(quarter, far))


def binomial(lesser: Term, greater: Term) -> Term:
    """sqrt((lesser + greater)! / (lesser! greater!))."""
    near = greater.apply(Op.ROOT_OF_RATIO, lesser) * (lesser + 1).apply(Op.RECIPROCAL_GAMMA).apply(Op.SQRT)
    small = correction(lesser + greater) - correction(lesser) - correction(greater)
    spread = _fourth_root((1 / lesser + 1 / greater) * (0.5 / math.pi))
    far = _compounded(lesser, greater, small) * spread * _compounded(greater, lesser, small.lift(0))
    overflows = (lesser > precision_of(lesser).pick(1100, 140)) | greater.equals(math.inf)
    return (lesser < FROM).choose(near, overflows.choose(math.inf, far))


def _compounded(x: Term, gap: Term, small: Term) -> Term:
    """sqrt((1 + gap/x)**x exp(small)), corrected for the rounding error of 1 + gap/x."""
    rate = gap / x
    base, error = two_sum(rate, 1)
    residual = mul_add(error, x, (-rate).apply(Op.FMA, x, gap)) / base
    return base.apply(Op.POW, x * 0.5) * ((residual + small) * 0.5).apply(Op.EXP)


def _fourth_root(x: Term) -> Term:
    return x.apply(Op.SQRT).apply(Op.SQRT)
