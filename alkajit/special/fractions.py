"""Continued fractions, evaluated forwards by summing the differences of their convergents."""

import math
from collections.abc import Callable

from alkajit.ir import Term
from .toolkit import iterate, mul_add, precision_of


def continued_fraction(first: Term, level: Callable[[Term], tuple[Term, Term]], limit: int) -> Term:
    """1 / (1/first + a1 / (b1 + a2 / (b2 + ...))), or NaN if it does not converge in `limit` levels.

    `level(k)` gives (ak, bk). Each iteration takes two levels with one division.
    """
    tolerance = precision_of(first).epsilon / 2

    def step(count: Term, total: Term, _: Term, ratio: Term, determinant: Term) -> list[Term]:
        (a1, b1), (a2, b2) = (level(mul_add(count, 2, offset)) for offset in (1, 2))
        denominator = mul_add(a1, ratio, b1)
        inverse = 1 / mul_add(b2, denominator, a2)
        delta = a1 * determinant * inverse
        total = total - delta * b2
        excess = abs(delta * b2) - abs(total) * tolerance
        return [total, excess, denominator * inverse, delta * (a2 * inverse), excess > 0]

    total, excess, *_ = iterate(limit // 2, [first.lift(1), first.lift(1), first, first], step)
    return (excess <= 0).choose(total * first, math.nan)
