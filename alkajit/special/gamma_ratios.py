"""Ratios of gamma functions, without intermediate overflow, and with the limit where poles cancel.

A small integer count uses a product, which is exact if the result is a representable integer. Small positive
arguments use the recurrence. Elsewhere gamma(1 + x) is |x|! for x >= 0, and x / (|x|! `_sine_factor`(x)) for
negative x (DLMF 5.5.3), and the factorials are evaluated together.
"""

import functools
import math

from alkajit.ir import Op, Term
from .double_word import two_product, two_sum
from .gamma import by_recurrence, fits_recurrence
from .integers import is_integer, is_pole, parity
from .toolkit import bounded, cases, iterate, mul_add, precision_of, with_sign_of

_MIN_BY_RECURRENCE = 2**-20  # so that no product of the fractions' parts underflows
_MAX_DOUBLE_FACTORIAL = 302
_MAX_GAP = 1000  # past which factorials overflow, and only a factor's sign counts


def beta(x: Term, y: Term) -> Term:
    total, error = _sum(x, y)
    is_first = (abs(y) < abs(x)) | (abs(y).equals(abs(x)) & (x < 0))
    large, small = is_first.choose(x, y), is_first.choose(y, x)
    numer, denom = _sine_factors(total, error, large, small)
    factor = (is_pole(small) | denom.equals(0)).choose(math.nan, numer / denom / _sine_factor(small))
    root, is_even = _binomial_root(total, x, y)
    at_infinity = (small > 0).choose(0, small.apply(Op.GAMMA) * math.inf)
    return cases(
        (_fit_recurrence(x, y) & fits_recurrence(total), _recurrence_ratio([x, y], [total])),
        (small.equals(0) & (large >= 0), 1 / small),
        (large.equals(math.inf), at_infinity),
        otherwise=_scaled(factor, root, ~is_even),
    )


def binomial(n: Term, k: Term) -> Term:
    # DLMF 1.2.6 turns a negative integer n into a positive one.
    is_negated = (n < 0) & is_integer(n) & is_integer(k)
    top = is_negated.choose(k - (n + 1), n)
    rest, error = _sum(top, -k)
    rest = is_negated.choose(-(n + 1), rest)
    error = is_negated.choose(0, error)
    count = (is_integer(top) & (rest >= 0) & (rest < k)).choose(rest, k)
    factor = _sinc(k) / _sinc(top)
    factor = (rest < 0).choose(factor * _sine_factor(rest, error) / rest, factor)
    is_small = _fit_recurrence(k + 1, rest + 1) & _fit_recurrence(top, top + 1)
    general = cases(
        (is_small, _recurrence_ratio([top + 1], [k + 1, rest + 1])),
        ((top < 0) & is_integer(top), math.nan),
        (k.equals(math.inf), ((n > -1) & (n < math.inf)).choose(0, math.nan)),
        otherwise=_scaled(factor, *_binomial_root(top, k, rest)),
    )
    product = _is_short(count).choose(_exact_quotient(top, 1, count), math.nan)
    value = product.apply(Op.IS_NUMBER).choose(product, general)
    return cases(
        (is_pole(k) & n.apply(Op.IS_NUMBER), k.equals(0).choose(1, 0)),
        otherwise=is_negated.choose(value * parity(k), value),
    )


def rising(x: Term, k: Term) -> Term:
    """The rising factorial gamma(x + k) / gamma(x)."""
    end, error = _sum(x, k)
    denom, numer = _sine_factors(end, error, x, k)
    return cases(
        (_is_short(abs(k)) & x.apply(Op.IS_NUMBER), _product(x, k, 1)),
        (_fit_recurrence(x, end), _recurrence_ratio([end], [x])),
        otherwise=_factorial_ratio(numer, denom, x, k, k >= 0),
    )


def falling(x: Term, k: Term) -> Term:
    """The falling factorial gamma(x + 1) / gamma(x - k + 1)."""
    start, error = _sum(x, -k)
    poles_cancel = (x < 0) & is_integer(x) & is_integer(k) & (start < 0) & (k < math.inf)
    numer = cases((poles_cancel, parity(k) * x), (start < 0, _sine_factor(start, error)), otherwise=1)
    denom = poles_cancel.choose(start, (start < 0).choose(start, 1) * _sinc(x))
    return cases(
        (_is_short(abs(k)) & x.apply(Op.IS_NUMBER), _product(x, k, -1)),
        (_fit_recurrence(x + 0.5, start + 0.5), _recurrence_ratio([x + 1], [start + 1])),
        otherwise=_factorial_ratio(numer, denom, x, -k, k >= 0),
    )


def catalan(n: Term) -> Term:
    n = n.apply(Op.MIN, 2000)  # any larger n overflows too
    power = n.apply(Op.EXP2)
    general = power / ((n + 0.5).apply(Op.RISING, 1.5) * math.sqrt(math.pi)) * power
    return cases(
        (_is_short(n), _exact_quotient(n * 2, 2, n)),
        (is_pole(n), n.equals(-1).choose(-0.5, 0)),
        ((n < 0) & is_integer(n * 2), math.nan),
        otherwise=general,
    )


def double_factorial(n: Term) -> Term:
    top = (n < 0).choose(-2 - n, n)
    count = bounded(top.apply(Op.MIN, _MAX_DOUBLE_FACTORIAL) * 0.5, _MAX_DOUBLE_FACTORIAL)
    (product,) = iterate(count, [n.lift(1)], lambda k, product: [product * mul_add(k, -2, top)])
    negative = is_integer(n * 0.5).choose(math.nan, parity(mul_add(n, 0.5, 0.5)) / product)
    return is_integer(n).choose((n < 0).choose(negative, product), math.nan)


def _max_factors(x: Term) -> int:
    """The most factors that are multiplied out directly. Longer products of integers would be inexact."""
    return int(precision_of(x).pick(32, 16))


def _is_short(count: Term) -> Term:
    return is_integer(count) & (count >= 0) & (count <= _max_factors(count))


def _product(x: Term, k: Term, direction: int) -> Term:
    """The rising (`direction` 1) or falling (-1) factorial of x for a small integer k, as a product."""

    def step(j: Term, product: Term) -> list[Term]:
        return [product * mul_add((k < 0).choose(-1 - j, j), direction, x)]

    (product,) = iterate(bounded(abs(k), _max_factors(k)), [x.lift(1)], step)
    return (k < 0).choose(product.equals(0).choose(math.nan, 1 / product), product)


def _exact_quotient(top: Term, bottom: int, count: Term) -> Term:
    """falling(top, count) / rising(bottom, count), computed in double words. NaN on overflow."""

    def times(high: Term, low: Term, factor: Term) -> list[Term]:
        product, error = two_product(high, factor)
        return [product, mul_add(low, factor, error)]

    def step(j: Term, numer: Term, numer_low: Term, denom: Term, denom_low: Term) -> list[Term]:
        return [*times(numer, numer_low, top - j), *times(denom, denom_low, j + bottom)]

    one = [top.lift(1), top.lift(0)]
    numer, numer_low, denom, denom_low = iterate(bounded(count, _max_factors(count)), one * 2, step)
    inverse = 1 / denom
    estimate = numer * inverse
    residual = mul_add(-estimate, denom_low, (-estimate).apply(Op.FMA, denom, numer) + numer_low)
    return mul_add(residual, inverse, estimate)


def _fit_recurrence(x: Term, y: Term) -> Term:
    return (x > _MIN_BY_RECURRENCE) & (y > _MIN_BY_RECURRENCE) & fits_recurrence(x) & fits_recurrence(y)


def _recurrence_ratio(numer: list[Term], denom: list[Term]) -> Term:
    """The product of gamma over `numer`, divided by that over `denom`, with one division."""
    fractions = [*map(by_recurrence, numer), *(by_recurrence(x)[::-1] for x in denom)]
    top, bottom = functools.reduce(lambda a, b: (a[0] * b[0], a[1] * b[1]), fractions)
    return top / bottom


def _sum(x: Term, y: Term) -> tuple[Term, Term]:
    """x + y and its rounding error, which is 0 and not NaN for an infinite sum."""
    total, error = two_sum(x, y)
    return total, error.apply(Op.IS_NUMBER).choose(error, 0)


def _sine_factor(x: Term, error: Term | None = None) -> Term:
    """The reflection formula's factor sin(pi (x + error)) / pi for x < 0, and x itself otherwise."""
    is_negative, sine = x < -precision_of(x).epsilon, x.apply(Op.SINPI)
    if error is not None:
        sine = mul_add(sine, error.apply(Op.COSPI), x.apply(Op.COSPI) * error.apply(Op.SINPI))
    return is_negative.choose(sine * (1 / math.pi), x)


def _sinc(x: Term) -> Term:
    return (x < 0).choose(_sine_factor(x) / x, 1)


def _sine_factors(end: Term, error: Term, x: Term, gap: Term) -> tuple[Term, Term]:
    """`_sine_factor(end) / _sine_factor(x)` as (numerator, denominator), resolving 0/0 and inf/inf."""
    poles_cancel = is_integer(gap) & (x <= 0) & (end <= 0) & (gap > -math.inf)
    numer = cases((poles_cancel, parity(gap)), (end.equals(math.inf), 1), otherwise=_sine_factor(end, error))
    return numer, (poles_cancel | x.equals(math.inf)).choose(1, _sine_factor(x))


def _scaled(factor: Term, root: Term, multiplies: Term) -> Term:
    return factor.equals(0).choose(0, multiplies.choose(factor * root * root, factor / root / root))


def _binomial_root(total: Term, x: Term, y: Term) -> tuple[Term, Term]:
    """sqrt((p + q)!/(p! q!)) for the two least |arguments|, and whether an even number are negative."""
    lesser, greater = abs(x).apply(Op.MIN, abs(y)), abs(x).apply(Op.MAX, abs(y))
    other = greater.apply(Op.MIN, abs(total))
    root = lesser.apply(Op.MIN, other).apply(Op.ROOT_OF_BINOMIAL, lesser.apply(Op.MAX, other))
    return root, ~((total < 0) ^ (x < 0) ^ (y < 0))


def _factorial_ratio(numer: Term, denom: Term, x: Term, gap: Term, multiplies: Term) -> Term:
    """numer / denom, times F if `multiplies` and else divided by F, without intermediate overflow.

    F is the greater of |x|! and |x + gap|! over the lesser, or their product if x and x + gap differ in sign.
    """
    end, error = _sum(x, gap)
    is_across, is_extreme = (x < 0) ^ (end < 0), abs(gap) > _MAX_GAP
    abs_error = is_extreme.choose(0, with_sign_of(end, error))
    first = is_across.choose(abs_error, abs(end).apply(Op.MIN, abs(x)))
    root = first.apply(Op.ROOT_OF_RATIO, is_across.choose(abs(end), abs(gap)))
    root = is_across.choose(root * x.lift(0).apply(Op.ROOT_OF_RATIO, abs(x)), root)
    factor = is_extreme.choose(numer * (denom < 0).choose(-1, 1), numer / denom)
    return (abs(denom) > 0).choose(_scaled(factor, root, multiplies), math.nan)
