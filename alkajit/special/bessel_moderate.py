"""Bessel functions of moderate order: from two of the least orders, by the recurrence."""

import math

from alkajit.ir import Op, Term
from . import bessel_series as series
from .half_turns import cospi, sinpi
from .recurrences import repeat
from .toolkit import fitted_in_two, mul_add, precision_of

# The least arguments of the fits, which hold for orders from -1 to 1.
WAVES_FROM, DECAY_FROM = 4, 2


def waves(order: Term, inverse: Term) -> tuple[Term, Term]:
    """P and Q at 1/x: J + iY is sqrt(2/(pi x)) (P + iQ) exp(i(x - pi order/2 - pi/4))."""
    square = order * order - 0.5
    return fitted_in_two("bessel.p", inverse, square), fitted_in_two("bessel.q", inverse, square)


def decay(order: Term, inverse: Term) -> Term:
    """sqrt(x) exp(x) K, at 1/x."""
    return fitted_in_two("bessel.decay", inverse, order * order - 0.5)


def rotated(pair: tuple[Term, Term], cosine: Term, sine: Term) -> tuple[Term, Term]:
    return mul_add(pair[0], cosine, -(pair[1] * sine)), mul_add(pair[0], sine, pair[1] * cosine)


def turned(pair: tuple[Term, Term], angle: Term) -> tuple[Term, Term]:
    return rotated(pair, angle.apply(Op.COS), angle.apply(Op.SIN))


def weighted(weight: Term, value: Term) -> Term:
    """The value, which has the weight in it, is not even computed where that is 0."""
    return weight.equals(0).choose(0, value)


def overflowed(value: Term, x: Term, weight: Term | float = 1) -> Term:
    """The recurrence of Y goes on from two infinities to NaN."""
    return value.apply(Op.IS_NUMBER).choose(value, (x >= 0).choose(weight * -math.inf, math.nan))


def cylinder(order: Term, x: Term, of_j: Term, of_y: Term) -> Term:
    j = series.first_kind(*series.split(order), x, of_j, -1, WAVES_FROM)
    y = overflowed(series.second_kind(order, x, of_y * (-2 / math.pi), -1), x, of_y)
    near_zero = weighted(of_j, j) + weighted(of_y, y)
    return (x < WAVES_FROM).choose(near_zero, _cylinder_from_waves(order, x, of_j, of_y))


def _cylinder_from_waves(order: Term, x: Term, of_j: Term, of_y: Term) -> Term:
    steps = order.apply(Op.FLOOR)
    rest, root = order - steps, x.apply(Op.RSQRT)
    # Past the turning point only Y can be carried upward.
    is_past = (order > WAVES_FROM) & (x < order)
    weights = is_past.choose(0, of_j), -is_past.choose(1, of_y)
    lag, size = mul_add(rest, 0.5, 0.25), root * math.sqrt(2 / math.pi)
    cosine, sine = turned(rotated(weights, cospi(lag), -sinpi(lag)), x)
    before, value = rotated(waves(rest - 1, root * root), -sine, cosine), waves(rest, root * root)
    pair = series.upward(before[0] * size, rotated(value, cosine, sine)[0] * size, rest, steps, x, -1)
    return is_past.choose(weighted(of_j, of_j * _j_from_y(order, x, *pair)) + of_y * pair[1], pair[1])


def _j_from_y(order: Term, x: Term, y_before: Term, y: Term) -> Term:
    """By the Wronskian (DLMF 10.5.2), with the ratio of two J from the recurrence run downward."""
    steps, slope = precision_of(x).pick(28, 12), 2 / x

    def step(k: Term, above: Term, value: Term) -> list[Term]:
        return [value, mul_add((order + (steps - 1 - k)) * slope, value, -above)]

    j, j_before = repeat(x.lift(steps), [x.lift(0), x.lift(1)], step)
    return slope * (1 / math.pi) / mul_add(-(j_before / j), y, y_before)


def modified(order: Term, x: Term, of_i: Term, of_k: Term, reach: float) -> Term:
    steps = order.apply(Op.FLOOR)
    rest, root = order - steps, x.apply(Op.RSQRT)
    size = of_k * root * (-x).apply(Op.EXP)
    before, value = (size * decay(one, root * root) for one in (rest - 1, rest))
    k = (x < DECAY_FROM).choose(
        series.second_kind(order, x, of_k, 1), series.upward(before, value, rest, steps, x, 1)[1]
    )
    return weighted(of_i, series.first_kind(*series.split(order), x, of_i, 1, reach)) + weighted(of_k, k)
