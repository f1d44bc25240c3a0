"""Sums of (a + k)**-s over all k: a few terms, and Euler and Maclaurin's formula for the rest (DLMF 2.10.1).

The error is about (2 m / (2 pi e n))**(2 m) after n terms and m corrections, for any s > 0 and a > 0.
For s < 0 the terms would cancel, so none is taken, and a must be at least `far_from(s)`.
"""

import math
from collections.abc import Iterator

from mpmath import bernfrac

from alkajit.ir import Op, Term
from .toolkit import iterate, mul_add, precision_of

_MOST_MULTIPLIED = 16


def term_count(x: Term) -> int:
    """And of corrections."""
    return int(precision_of(x).pick(9, 4))


def far_from(s: Term) -> Term:
    return term_count(s) - s


def weights(x: Term) -> list[float]:
    """B(2j) / (2j)!, from j = 1."""
    fractions = ((*map(int, bernfrac(2 * j)), math.factorial(2 * j)) for j in range(1, term_count(x) + 1))
    return [above / (below * factorial) for above, below, factorial in fractions]


def small_whole(s: Term) -> int | None:
    """A constant exponent for which multiplying beats the library."""
    if s.constant is not None and s.constant.is_whole and 1 <= float(s.constant) <= _MOST_MULTIPLIED:
        return int(s.constant)
    return None


def whole_power(x: Term, exponent: int) -> Term:
    if exponent < 2:
        return x if exponent else x.lift(1)
    half = whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def scaled_sum(s: Term, a: Term) -> Term:
    """zeta(s, a) a**s / (a + 1), which is neither huge nor tiny."""

    def relative(ratio: Term) -> Term:
        exponent = small_whole(s)
        return whole_power(ratio, exponent) if exponent else (s * ratio.apply(Op.LOG)).apply(Op.EXP)

    count = (s < 0).choose(0, term_count(s) - 1)
    (head,) = iterate(count, [(s < 0).choose(0, 1)], lambda k, total: [total + relative(a / (a + (k + 1)))])
    end = (s < 0).choose(a, a + term_count(s))
    inverse, share = 1 / end, 1 / (a + 1)
    last = (s < 0).choose(1, relative(a / end))
    corrections = sum(_corrections(s, inverse), s.lift(0.5))
    tail = last * mul_add(corrections, share, end * share / (s - 1))
    return mul_add(head, share, last.equals(0).choose(0, tail))


def difference(s: Term, a: Term, gap: Term, stride: Term) -> Term:
    """The sum of (a + k stride)**-s - (a + gap + k stride)**-s, with no cancellation. The gap is positive."""

    def power(x: Term) -> Term:
        exponent = small_whole(s)
        return whole_power(1 / x, exponent) if exponent else x.apply(Op.POW, -s)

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
    """1 - (1 + ratio)**-s."""
    if not (exponent := small_whole(s)):
        return -(-s * ratio.apply(Op.LOG1P)).apply(Op.EXPM1)
    kept = 1 / (1 + ratio)
    total = s.lift(1)
    for _ in range(exponent - 1):
        total = mul_add(total, kept, 1)
    return (ratio < 1).choose(ratio * kept, 1 - kept) * total
