"""Sums of (a + k)**-s over k >= 0: a few terms, then the Euler-Maclaurin formula for the tail (DLMF 2.10.1).

The error is about (2 m / (2 pi e n))**(2 m) after n terms and m corrections, for any s > 0 and a > 0. For a
negative s the terms would cancel, so none is summed, and a must be at least `min_a(s)`.
"""

import math
from collections.abc import Iterator

from mpmath import bernfrac

from alkajit.ir import Op, Term
from .integers import by_squaring
from .toolkit import iterate, mul_add, precision_of

_MAX_MULTIPLIED = 16


def term_count(x: Term) -> int:
    """The number of terms summed directly, and also of Bernoulli corrections, in the precision of x."""
    return int(precision_of(x).pick(9, 4))


def min_a(s: Term) -> Term:
    return term_count(s) - s


def weights(x: Term) -> list[float]:
    """The Euler-Maclaurin coefficients B(2j) / (2j)! from j = 1, as many as the precision of x needs."""
    fractions = ((*map(int, bernfrac(2 * j)), math.factorial(2 * j)) for j in range(1, term_count(x) + 1))
    return [numer / (denom * factorial) for numer, denom, factorial in fractions]


def small_integer(s: Term) -> int | None:
    """s as an int, if it is a positive constant small enough that multiplying beats pow. Otherwise None."""
    if s.constant is not None and s.constant.is_integer and 1 <= float(s.constant) <= _MAX_MULTIPLIED:
        return int(s.constant)
    return None


def integer_power(x: Term, exponent: int) -> Term:
    return by_squaring(x, exponent) if exponent else x.lift(1)


def scaled_sum(s: Term, a: Term) -> Term:
    """zeta(s, a) a**s / (a + 1): the Hurwitz zeta function, scaled to be neither huge nor tiny."""

    def relative(ratio: Term) -> Term:
        exponent = small_integer(s)
        return integer_power(ratio, exponent) if exponent else (s * ratio.apply(Op.LOG)).apply(Op.EXP)

    count = (s < 0).choose(0, term_count(s) - 1)
    (head,) = iterate(count, [(s < 0).choose(0, 1)], lambda k, total: [total + relative(a / (a + (k + 1)))])
    end = (s < 0).choose(a, a + term_count(s))
    inverse, scale = 1 / end, 1 / (a + 1)
    last = (s < 0).choose(1, relative(a / end))
    corrections = sum(_corrections(s, inverse), s.lift(0.5))
    tail = last * mul_add(corrections, scale, end * scale / (s - 1))
    return mul_add(head, scale, last.equals(0).choose(0, tail))


def difference(s: Term, a: Term, gap: Term, stride: Term) -> Term:
    """The sum of (a + k stride)**-s - (a + gap + k stride)**-s for gap > 0, without cancellation."""

    def power(x: Term) -> Term:
        exponent = small_integer(s)
        return integer_power(1 / x, exponent) if exponent else x.apply(Op.POW, -s)

    def step(k: Term, total: Term) -> list[Term]:
        at = mul_add(k, stride, a)
        return [mul_add(power(at), _drop(s, gap / at), total)]

    count = (s < 0).choose(0, term_count(s))
    (head,) = iterate(count, [s.lift(0)], step)
    end = mul_add(count, stride, a)
    ratio = gap / end
    integral = s.equals(1).choose(ratio.apply(Op.LOG1P), _drop(s - 1, ratio) / (s - 1))
    tail = mul_add(end / stride, integral, _drop(s, ratio) * 0.5)
    drop, by_two = _drop(s + 1, ratio), _drop(s.lift(2), ratio)
    for correction in _corrections(s, stride / end):
        tail, drop = mul_add(correction, drop, tail), mul_add(1 - drop, by_two, drop)
    return power(end).equals(0).choose(head, mul_add(power(end), tail, head))


def _corrections(s: Term, inverse: Term) -> Iterator[Term]:
    rising = s * inverse
    for j, weight in enumerate(weights(s)):
        yield rising * weight
        rising = rising * (((s + (2 * j + 1)) * inverse) * ((s + (2 * j + 2)) * inverse))


def _drop(s: Term, ratio: Term) -> Term:
    """1 - (1 + ratio)**-s, accurate for a small ratio."""
    if not (exponent := small_integer(s)):
        return -(-s * ratio.apply(Op.LOG1P)).apply(Op.EXPM1)
    kept = 1 / (1 + ratio)
    total = s.lift(1)
    for _ in range(exponent - 1):
        total = mul_add(total, kept, 1)
    return (ratio < 1).choose(ratio * kept, 1 - kept) * total
