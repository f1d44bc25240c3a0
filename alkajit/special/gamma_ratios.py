"""Ratios of gamma functions, which neither overflow on the way nor fail where poles cancel.

A short whole count takes a product, which is exact where the result is a whole number that fits. Small
positive arguments take the recurrence. Elsewhere gamma(1 + x) is |x|! for x >= 0 and x / (|x|! `_wave`(x))
otherwise (DLMF 5.5.3), and the factorials are taken together.
"""

import math

from alkajit.ir import Op, Term
from .double_word import two_product, two_sum
from .gamma import is_stepped, stepped
from .integers import is_pole, is_whole, parity
from .toolkit import bounded, cases, iterate, mul_add, precision_of, with_sign_of

_LEAST_STEPPED = 2**-20  # so that no product of the fractions' parts underflows
_LARGEST_DOUBLE_FACTORIAL = 302
_WIDEST_GAP = 1000  # past which factorials leave the range, and only a factor's sign counts


def beta(x: Term, y: Term) -> Term:
    total, lack = _sum(x, y)
    is_first = (abs(y) < abs(x)) | (abs(y).equals(abs(x)) & (x < 0))
    large, small = is_first.choose(x, y), is_first.choose(y, x)
    above, below = _waves(total, lack, large, small)
    factor = (is_pole(small) | below.equals(0)).choose(math.nan, above / below / _wave(small))
    root, is_even = _binomial_root(total, x, y)
    at_infinity = (small > 0).choose(0, small.apply(Op.GAMMA) * math.inf)
    return cases(
        (_are_stepped(x, y) & is_stepped(total), _stepped_ratio([x, y], [total])),
        (small.equals(0) & (large >= 0), 1 / small),
        (large.equals(math.inf), at_infinity),
        otherwise=_scaled(factor, root, ~is_even),
    )


def binomial(n: Term, k: Term) -> Term:
    # DLMF 1.2.6 turns a negative whole n into a positive one.
    is_turned = (n < 0) & is_whole(n) & is_whole(k)
    top = is_turned.choose(k - (n + 1), n)
    rest, lack = _sum(top, -k)
    rest = is_turned.choose(-(n + 1), rest)
    lack = is_turned.choose(0, lack)
    count = (is_whole(top) & (rest >= 0) & (rest < k)).choose(rest, k)
    factor = _sinc(k) / _sinc(top)
    factor = (rest < 0).choose(factor * _wave(rest, lack) / rest, factor)
    is_small = _are_stepped(k + 1, rest + 1) & _are_stepped(top, top + 1)
    general = cases(
        (is_small, _stepped_ratio([top + 1], [k + 1, rest + 1])),
        ((top < 0) & is_whole(top), math.nan),
        (k.equals(math.inf), ((n > -1) & (n < math.inf)).choose(0, math.nan)),
        otherwise=_scaled(factor, *_binomial_root(top, k, rest)),
    )
    product = _is_short(count).choose(_exact_quotient(top, 1, count), math.nan)
    value = product.apply(Op.IS_NUMBER).choose(product, general)
    return cases(
        (is_pole(k) & n.apply(Op.IS_NUMBER), k.equals(0).choose(1, 0)),
        otherwise=is_turned.choose(value * parity(k), value),
    )


def rising(x: Term, k: Term) -> Term:
    end, lack = _sum(x, k)
    below, above = _waves(end, lack, x, k)
    return cases(
        (_is_short(abs(k)) & x.apply(Op.IS_NUMBER), _product(x, k, 1)),
        (_are_stepped(x, end), _stepped_ratio([end], [x])),
        otherwise=_factorial_ratio(above, below, x, k, k >= 0),
    )


def falling(x: Term, k: Term) -> Term:
    start, lack = _sum(x, -k)
    is_paired = (x < 0) & is_whole(x) & is_whole(k) & (start < 0) & (k < math.inf)
    above = cases((is_paired, parity(k) * x), (start < 0, _wave(start, lack)), otherwise=1)
    below = is_paired.choose(start, (start < 0).choose(start, 1) * _sinc(x))
    return cases(
        (_is_short(abs(k)) & x.apply(Op.IS_NUMBER), _product(x, k, -1)),
        (_are_stepped(x + 0.5, start + 0.5), _stepped_ratio([x + 1], [start + 1])),
        otherwise=_factorial_ratio(above, below, x, -k, k >= 0),
    )


def catalan(n: Term) -> Term:
    n = n.apply(Op.MIN, 2000)  # which overflows
    power = n.apply(Op.EXP2)
    general = power / ((n + 0.5).apply(Op.RISING, 1.5) * math.sqrt(math.pi)) * power
    return cases(
        (_is_short(n), _exact_quotient(n * 2, 2, n)),
        (is_pole(n), n.equals(-1).choose(-0.5, 0)),
        ((n < 0) & is_whole(n * 2), math.nan),
        otherwise=general,
    )


def double_factorial(n: Term) -> Term:
    top = (n < 0).choose(-2 - n, n)
    count = bounded(top.apply(Op.MIN, _LARGEST_DOUBLE_FACTORIAL) * 0.5, _LARGEST_DOUBLE_FACTORIAL)
    (product,) = iterate(count, [n.lift(1)], lambda k, product: [product * mul_add(k, -2, top)])
    negative = is_whole(n * 0.5).choose(math.nan, parity(mul_add(n, 0.5, 0.5)) / product)
    return is_whole(n).choose((n < 0).choose(negative, product), math.nan)


def _longest(x: Term) -> int:
    """Longer products of whole numbers do not fit."""
    return int(precision_of(x).pick(32, 16))


def _is_short(count: Term) -> Term:
    return is_whole(count) & (count >= 0) & (count <= _longest(count))


def _product(x: Term, k: Term, direction: int) -> Term:
    """Of k factors from x on, or one over that of -k factors before x."""

    def step(j: Term, product: Term) -> list[Term]:
        factor = mul_add((k < 0).choose(-1 - j, j), direction, x)
        return [product * factor]

    (product,) = iterate(bounded(abs(k), _longest(k)), [x.lift(1)], step)
    return (k < 0).choose(product.equals(0).choose(math.nan, 1 / product), product)


def _exact_quotient(top: Term, bottom: int, count: Term) -> Term:
    """Of `count` factors down from the top, by as many up from the bottom. NaN if the first overflow."""

    def times(high: Term, low: Term, factor: Term) -> list[Term]:
        product, lack = two_product(high, factor)
        return [product, mul_add(low, factor, lack)]

    def step(j: Term, above: Term, above_lack: Term, below: Term, below_lack: Term) -> list[Term]:
        return [*times(above, above_lack, top - j), *times(below, below_lack, j + bottom)]

    one = [top.lift(1), top.lift(0)]
    above, above_lack, below, below_lack = iterate(bounded(count, _longest(count)), one * 2, step)
    inverse = 1 / below
    rough = above * inverse
    missed = mul_add(-rough, below_lack, (-rough).apply(Op.FMA, below, above) + above_lack)
    return mul_add(missed, inverse, rough)


def _are_stepped(x: Term, y: Term) -> Term:
    return (x > _LEAST_STEPPED) & (y > _LEAST_STEPPED) & is_stepped(x) & is_stepped(y)


def _stepped_ratio(above: list[Term], below: list[Term]) -> Term:
    """Of the products of their gamma functions, with one division."""
    fractions = [*map(stepped, above), *(stepped(x)[::-1] for x in below)]
    top, bottom = fractions[0]
    for next_top, next_bottom in fractions[1:]:
        top, bottom = top * next_top, bottom * next_bottom
    return top / bottom


def _sum(x: Term, y: Term) -> tuple[Term, Term]:
    """As `two_sum`, but an infinity lacks nothing."""
    total, lack = two_sum(x, y)
    return total, lack.apply(Op.IS_NUMBER).choose(lack, 0)


def _sine(x: Term, lack: Term | None) -> Term:
    if lack is None:
        return x.apply(Op.SINPI)
    return mul_add(x.apply(Op.SINPI), lack.apply(Op.COSPI), x.apply(Op.COSPI) * lack.apply(Op.SINPI))


def _wave(x: Term, lack: Term | None = None) -> Term:
    """sin(pi x) / pi below zero, and x itself from there on."""
    return (x < -precision_of(x).epsilon).choose(_sine(x, lack) * (1 / math.pi), x)


def _sinc(x: Term) -> Term:
    return (x < 0).choose(_wave(x) / x, 1)


def _waves(end: Term, lack: Term, x: Term, gap: Term) -> tuple[Term, Term]:
    """Two numbers in the ratio of the waves of x + gap and of x, even where both vanish or are infinite."""
    is_paired = is_whole(gap) & (x <= 0) & (end <= 0) & (gap > -math.inf)
    above = cases((is_paired, parity(gap)), (end.equals(math.inf), 1), otherwise=_wave(end, lack))
    return above, (is_paired | x.equals(math.inf)).choose(1, _wave(x))


def _scaled(factor: Term, root: Term, multiplies: Term) -> Term:
    return factor.equals(0).choose(0, multiplies.choose(factor * root * root, factor / root / root))


def _binomial_root(total: Term, x: Term, y: Term) -> tuple[Term, Term]:
    """Of the two least sizes, whose sum is the third, and whether evenly many of the three are negative."""
    lesser, greater = abs(x).apply(Op.MIN, abs(y)), abs(x).apply(Op.MAX, abs(y))
    other = greater.apply(Op.MIN, abs(total))
    root = lesser.apply(Op.MIN, other).apply(Op.ROOT_OF_BINOMIAL, lesser.apply(Op.MAX, other))
    return root, ~((total < 0) ^ (x < 0) ^ (y < 0))


def _factorial_ratio(above: Term, below: Term, x: Term, gap: Term, multiplies: Term) -> Term:
    """above / below, times or over the factorials of |x| and |x + gap|.

    That is the greater over the lesser, or their product if zero lies between the two numbers.
    """
    end, lack = _sum(x, gap)
    is_across, is_extreme = (x < 0) ^ (end < 0), abs(gap) > _WIDEST_GAP
    size_lack = is_extreme.choose(0, with_sign_of(end, lack))
    first = is_across.choose(size_lack, abs(end).apply(Op.MIN, abs(x)))
    root = first.apply(Op.ROOT_OF_RATIO, is_across.choose(abs(end), abs(gap)))
    root = is_across.choose(root * x.lift(0).apply(Op.ROOT_OF_RATIO, abs(x)), root)
    factor = is_extreme.choose(above * (below < 0).choose(-1, 1), above / below)
    return (abs(below) > 0).choose(_scaled(factor, root, multiplies), math.nan)
