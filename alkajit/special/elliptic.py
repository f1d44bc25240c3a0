"""Elliptic integrals (DLMF 19)."""

import math

from ..ir import Op, Term
from .toolkit import cases, iterate, precision_of

_MOST_MEANS = 16  # each halves the exponent of the ratio, and then doubles the digits


def complete_first(m: Term) -> Term:
    """By the arithmetic-geometric mean (DLMF 19.8.5)."""
    tolerance = math.sqrt(precision_of(m).epsilon)

    def step(_: Term, a: Term, b: Term) -> list[Term]:
        return [(a + b) * 0.5, a.apply(Op.SQRT) * b.apply(Op.SQRT), abs(a - b) > a * tolerance]

    mean, _ = iterate(_MOST_MEANS, [m.lift(1), (1 - m).apply(Op.SQRT)], step)
    return cases((m.equals(1), math.inf), otherwise=(math.pi / 2) / mean)
