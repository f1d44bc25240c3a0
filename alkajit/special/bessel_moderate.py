"""Bessel functions of moderate order, by forward recurrence from two orders between -1 and 1."""

import math

from alkajit.ir import Op, Term
from . import bessel_series as series
from .double_word import Pair
from .half_turns import cospi, sinpi
from .recurrences import repeat
from .toolkit import fitted_in_two, mul_add, precision_of

# The least arguments of the fits, which hold for orders from -1 to 1.
HANKEL_FROM, SCALED_K_FROM = 4, 2


def hankel_pq(order: Term, inverse: Term) -> Pair:
    """Hankel's P and Q, given 1/x: J + iY is sqrt(2/(pi x)) (P + iQ) exp(i(x - pi order/2 - pi/4))."""
    square = order * order - 0.5
    return fitted_in_two("bessel.p", inverse, square), fitted_in_two("bessel.q", inverse, square)


def scaled_k(order: Term, inverse: Term) -> Term:
    """sqrt(x) exp(x) K(order, x), given 1/x."""
    return fitted_in_two("bessel.decay", inverse, order * order - 0.5)


def rotated(pair: Pair, cosine: Term, sine: Term) -> Pair:
    return mul_add(pair[0], cosine, -(pair[1] * sine)), mul_add(pair[0], sine, pair[1] * cosine)


def rotated_by(pair: Pair, angle: Term) -> Pair:
    return rotated(pair, angle.apply(Op.COS), angle.apply(Op.SIN))


def weighted(weight: Term, value: Term) -> Term:
    """`value`, or 0 where `weight` is 0, without evaluating it there. It does not multiply by `weight`."""
    return weight.equals(0).choose(0, value)


def overflowed(value: Term, x: Term, weight: Term | float = 1) -> Term:
    """`value`, with the NaN from an overflow in the recurrence of Y replaced by weight * -inf."""
    return value.apply(Op.IS_NUMBER).choose(value, (x >= 0).choose(weight * -math.inf, math.nan))


def cylinder(order: Term, x: Term, c_j: Term, c_y: Term) -> Term:
    """c_j J + c_y Y: power series for small x, and recurrence from Hankel's P and Q beyond."""
    j = series.first_kind(*series.split(order), x, c_j, -1, HANKEL_FROM)
    y = overflowed(series.second_kind(order, x, c_y * (-2 / math.pi), -1), x, c_y)
    near_zero = weighted(c_j, j) + weighted(c_y, y)
    return (x < HANKEL_FROM).choose(near_zero, _cylinder_from_hankel(order, x, c_j, c_y))


def _cylinder_from_hankel(order: Term, x: Term, c_j: Term, c_y: Term) -> Term:
    steps = order.apply(Op.FLOOR)
    mu, root = order - steps, x.apply(Op.RSQRT)
    # For x < order, forward recurrence is stable only for Y.
    is_monotone = (order > HANKEL_FROM) & (x < order)
    weights = is_monotone.choose(0, c_j), -is_monotone.choose(1, c_y)
    phase, scale = mul_add(mu, 0.5, 0.25), root * math.sqrt(2 / math.pi)
    cosine, sine = rotated_by(rotated(weights, cospi(phase), -sinpi(phase)), x)
    previous, value = rotated(hankel_pq(mu - 1, root * root), -sine, cosine), hankel_pq(mu, root * root)
    pair = series.upward(previous[0] * scale, rotated(value, cosine, sine)[0] * scale, mu, steps, x, -1)
    return is_monotone.choose(weighted(c_j, c_j * _j_from_y(order, x, *pair)) + c_y * pair[1], pair[1])


def _j_from_y(order: Term, x: Term, y_previous: Term, y: Term) -> Term:
    """J from Y by the Wronskian (DLMF 10.5.2), with the ratio of two J from backward recurrence."""
    steps, two_over_x = precision_of(x).pick(28, 12), 2 / x

    def step(k: Term, higher: Term, value: Term) -> list[Term]:
        return [value, mul_add((order + (steps - 1 - k)) * two_over_x, value, -higher)]

    j, j_previous = repeat(x.lift(steps), [x.lift(0), x.lift(1)], step)
    return two_over_x * (1 / math.pi) / mul_add(-(j_previous / j), y, y_previous)


def modified(order: Term, x: Term, c_i: Term, c_k: Term, limit: float) -> Term:
    """c_i I + c_k K for x <= `limit`: I by its series, and K by Temme's series or forward recurrence."""
    steps = order.apply(Op.FLOOR)
    mu, root = order - steps, x.apply(Op.RSQRT)
    scale = c_k * root * (-x).apply(Op.EXP)
    previous, value = (scale * scaled_k(nu, root * root) for nu in (mu - 1, mu))
    k = (x < SCALED_K_FROM).choose(
        series.second_kind(order, x, c_k, 1), series.upward(previous, value, mu, steps, x, 1)[1]
    )
    return weighted(c_i, series.first_kind(*series.split(order), x, c_i, 1, limit)) + weighted(c_k, k)
