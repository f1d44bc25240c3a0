"""Carlson's symmetric integrals, by duplication and then a seventh-order series (DLMF 19.26, 19.36).

Arguments are not negative, and at most one is 0. R_D and R_J come with R_F, which is almost free.
"""

from collections.abc import Callable, Sequence

from alkajit.ir import Op, Term
from .toolkit import cases, iterate, mul_add, polynomial, precision_of

_MAX_DUPLICATIONS = 20  # each halves the exponent of the arguments' ratio, or later quarters their spread
_SERIES_BELOW = 2**-6


def rf(x: Term, y: Term, z: Term) -> Term:
    def step(_: Term, *points: Term) -> list[Term]:
        moved = _duplicated(points)[0]
        return [*moved, _are_apart(moved)]

    return _rf_series(*iterate(_MAX_DUPLICATIONS, [x, y, z], step))


def rf_and_rd(x: Term, y: Term, z: Term) -> tuple[Term, Term]:
    """R_F(x, y, z) and R_D(x, y, z) / 3."""

    def term(weight: Term, roots: Sequence[Term], moved: Sequence[Term]) -> Term:
        return weight / roots[2] / moved[2] * 0.25

    return _with_sum([x, y, z], x.lift(1), term)


def rf_and_rj(x: Term, y: Term, z: Term, p: Term, factor: Term) -> tuple[Term, Term]:
    """R_F(x, y, z) and factor * R_J(x, y, z, p) / 3. Only y and p may be huge."""

    def term(weight: Term, roots: Sequence[Term], moved: Sequence[Term]) -> Term:
        a, b, c, root = roots
        outer, inner = 1 / (root + b), 1 / ((root + a) * (root + c))
        return weight * outer * inner * 2 * (root * outer * (moved[3] * inner) * 8).apply(Op.CARLSON_RC)

    return _with_sum([x, y, z, p], factor, term)  # the product may be finite where R_J overflows


def degenerate(y: Term) -> Term:
    """R_C(1, y), by its closed forms or, near y = 1, its Taylor series (DLMF 19.2.18, 19.2.19)."""
    gap = 1 - y
    root = abs(gap).apply(Op.SQRT)
    return cases(
        (gap >= _SERIES_BELOW, (2 * root * (1 + root) / y).apply(Op.LOG1P) / (2 * root)),
        (gap <= -_SERIES_BELOW, root.apply(Op.ATAN) / root),
        otherwise=polynomial(gap, [1 / (2 * k + 1) for k in range(precision_of(y).pick(9, 4))]),
    )


def _with_sum(start: Sequence[Term], factor: Term, term: Callable[..., Term]) -> tuple[Term, Term]:
    """R_F and factor * R_J / 3 by duplication. `start` ends with p, and `term` gives each term of R_J."""

    def step(_: Term, total: Term, weight: Term, *points: Term) -> list[Term]:
        moved, roots = _duplicated(points)
        return [total + term(weight, roots, moved), weight * 0.25, *moved, _are_apart(moved)]

    total, weight, *points = iterate(_MAX_DUPLICATIONS, [factor.lift(0), factor, *start], step)
    x, y, z, pole = *points[:3], points[-1]
    return _rf_series(x, y, z), total + _rj_series(x, y, z, pole, weight / 3)


def _duplicated(points: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    roots = [point.apply(Op.SQRT) for point in points]
    a, b, c = roots[:3]
    shift = mul_add(a, b + c, b * c) * 0.25
    return [mul_add(point, 0.25, shift) for point in points], roots


def _are_apart(points: Sequence[Term]) -> Term:
    """Whether the arguments need another duplication before the series, whose error is about spread**8."""
    first, second, *others = points
    spread = sum((abs(first - other) for other in others), abs(first - second))
    return spread > first * float(precision_of(first).pick(0.024, 0.25))


def _rf_series(x: Term, y: Term, z: Term) -> Term:
    """R_F of nearly equal arguments, by its Taylor series about their mean."""
    mean = (x + y + z) * (1 / 3)
    root = mean.apply(Op.RSQRT)
    a, b = ((mean - point) * (root * root) for point in (x, y))
    e2, e3 = a * b - (a + b) * (a + b), -(a * b) * (a + b)
    rest = mul_add(
        e3,
        polynomial(e2, [1 / 14, -3 / 44, 1 / 16]) + e3 * (3 / 104),
        e2 * polynomial(e2, [-1 / 10, 1 / 24, -5 / 208]),
    )
    return mul_add(root, rest, root)


def _rj_series(x: Term, y: Term, z: Term, pole: Term, factor: Term) -> Term:
    """factor * R_J of nearly equal arguments, by its Taylor series about their weighted mean."""
    mean = (x + y + z + 2 * pole) * 0.2
    root = mean.apply(Op.RSQRT)
    inverse = root * root
    a, b, c, p = ((mean - point) * inverse for point in (x, y, z, pole))
    triple, square = a * b * c, p * p
    e2 = mul_add(a, b + c, b * c) - 3 * square
    e3, e4, e5 = triple + p * (2 * e2 + 4 * square), p * (2 * triple + p * (e2 + 3 * square)), triple * square
    series = (
        polynomial(e2, [1, -3 / 14, 9 / 88, -1 / 16])
        + e3 * (polynomial(e2, [1 / 6, -9 / 52, 45 / 272]) + e3 * (3 / 40) - e4 * (9 / 68))
        + e4 * polynomial(e2, [-3 / 22, 3 / 20])
        + e5 * polynomial(e2, [3 / 26, -9 / 68])
    )
    return factor * inverse * root * series
