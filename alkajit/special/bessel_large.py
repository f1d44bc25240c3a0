"""Large-order Bessel functions, by Debye's and Olver's asymptotic expansions (DLMF 10.19, 10.20, 10.41)."""

import functools
import math
from fractions import Fraction

from alkajit.ir import Constant, Op, Term
from alkajit.ir.constants import evaluate, mp
from .airy import airy
from .bessel_moderate import rotated_by, weighted
from .double_word import Pair, over, plus, times, two_product, two_sum
from .toolkit import cases, fitted, high_and_low, iterate, mul_add, polynomial, precision_of

# For float64 and float32: the least order of J and Y here, and the least exponent or phase for Debye.
MIN_ORDER, MIN_EXPONENT = (40, 16), (30, 10)
_DEBYE_TERMS, OLVER_TERMS = (15, 8), (4, 2)
NEAR_TURNING = 1 / 3  # of (order - x)/(order + x)
_SHORT_LOG_2 = 0xB172 / 2**16  # its products with exponents are exact
_SURELY_OVERFLOWS = 2.0**100
_MAX_PLAIN_PHASE = 32  # a larger phase needs a double word
_COSINE_TERMS = 17, 10  # for double-word accuracy up to pi/2


@functools.cache
def debye_polynomial(k: int) -> list[Fraction]:
    """The coefficients of U_k(p) / p**k as a polynomial in p**2 (DLMF 10.41.9)."""
    if k == 0:
        return [Fraction(1)]
    result = [Fraction(0)] * (k + 1)
    for j, coefficient in enumerate(debye_polynomial(k - 1)):
        power = k - 1 + 2 * j
        result[j] += coefficient * (Fraction(power, 2) + Fraction(1, 8 * (power + 1)))
        result[j + 1] -= coefficient * (Fraction(power, 2) + Fraction(5, 8 * (power + 3)))
    return result


def _debye_sums(u: Term, v: Term, sign: Term) -> Pair:
    """The even and odd terms of Debye's series, the sum of U_k(p)/order**k. u is p/order, and v is u p**2.

    With a negative `sign`, u and v stand for i u and i v, and the second sum is divided by i.
    """
    terms, (u_square, v_square) = precision_of(u).pick(*_DEBYE_TERMS), (sign * u * u, sign * v * v)

    def part(first_i: int, first_j: int) -> Term:
        rows = [
            [debye_polynomial(i + j)[j] for i in range(first_i, terms - j, 2)]
            for j in range(first_j, terms - first_i, 2)
        ]
        constants = ([Constant.ratio(*c.as_integer_ratio()) for c in row] for row in rows)
        return polynomial(v_square, [polynomial(u_square, row) for row in constants])

    return mul_add(sign * u * v, part(1, 1), part(0, 0)), mul_add(u, part(1, 0), v * part(0, 1))


def _log(x: Term) -> Pair:
    """log(x) as a double word, for x >= 1."""
    exponent = mul_add(x.apply(Op.LOG), 1 / math.log(2), 0.5).apply(Op.FLOOR)
    near_one = x * (-exponent).apply(Op.EXP2)
    denom, denom_low = two_sum(near_one, 1)
    s = (near_one - 1) / denom
    s_low = mul_add(-s, denom_low, (-s).apply(Op.FMA, denom, near_one - 1)) / denom
    square = s * s
    tail = mul_add(s * square, fitted("bessel.atanh_tail", square), mul_add(s_low, square, s_low))
    high, low = two_sum(exponent * _SHORT_LOG_2, s * 2)
    return high, mul_add(exponent, evaluate(lambda: mp.ln2 - _SHORT_LOG_2), mul_add(tail, 2, low))


def _half_exponent(order: Term, x: Term, ratio: Term, sign: int) -> Pair:
    """Half of Debye's exponent, order log(ratio) - x (ratio + sign/ratio)/2, as a double word.

    It is stationary at the exact ratio, so the ratio's rounding error has no first-order effect.
    """
    ratio, half_order, quarter = ratio.apply(Op.MIN, _SURELY_OVERFLOWS), order * 0.5, x * 0.25
    log, quotient = two_sum(*_log(ratio)), quarter / ratio
    quotient_low = (-quotient).apply(Op.FMA, ratio, quarter) / ratio
    high, low = two_product(half_order, log[0])
    low = mul_add(half_order, log[1], low)
    for part, part_low in (two_product(quarter, ratio), (quotient * sign, quotient_low * sign)):
        high, error = two_sum(high, -part)
        low = low + (error - part_low)
    high, low = two_sum(high, low.apply(Op.IS_NUMBER).choose(low, 0))
    return high, (abs(low) < 1).choose(low, 0)


def _exponentials(half_exponent: Pair, c_decaying: Term, c_growing: Term, sums: Pair, scale: Term) -> Term:
    """The weighted sum of Debye's decaying and growing solutions. Squaring exp(half) avoids overflow."""
    half = half_exponent[0].apply(Op.EXP) * (half_exponent[1] + 1)
    decaying = c_decaying * scale * (sums[0] + sums[1]) / half / half
    growing = c_growing * scale * (sums[0] - sums[1]) * half * half
    return weighted(c_decaying, decaying) + weighted(c_growing, growing)


def modified(order: Term, x: Term, c_i: Term, c_k: Term) -> Term:
    """c_i I + c_k K by Debye's expansion, for hypot(order, x) >= `MIN_EXPONENT`."""
    quarter = (order * 0.25).apply(Op.HYPOT, x * 0.25)
    u, scale = 0.25 / quarter, quarter.apply(Op.RSQRT) * (1 / math.sqrt(8 * math.pi))
    p, exponent = order * u, _half_exponent(order, x, mul_add(order, 0.25, quarter) / x * 4, 1)
    return _exponentials(exponent, c_i, c_k * math.pi, _debye_sums(u, u * p * p, x.lift(1)), scale)


def cylinder(order: Term, x: Term, c_j: Term, c_y: Term) -> Term:
    """c_j J + c_y Y for order >= `MIN_ORDER`: Olver's expansion near x = order, and Debye's elsewhere."""
    precision, is_monotone = precision_of(x), x < order
    shrink = precision.pick(2.0**-520, 2.0**-72)
    unit = (order.apply(Op.MAX, x) > 2**-24 / shrink).choose(shrink, 1)
    gap, span = (order - x) * unit, mul_add(order, unit, x * unit)
    leg = abs(gap * span).apply(Op.SQRT) / unit  # sqrt(|order**2 - x**2|)
    q = gap / (order * unit) * (span / (order * unit))  # 1 - (x/order)**2

    # The exponent or the phase, by the half angle, so that nothing cancels.
    tangent_square, ratio = gap / span, order * unit / span
    is_near = abs(tangent_square) < NEAR_TURNING
    factor = mul_add(ratio * 2, fitted("bessel.atanh_tail", tangent_square), 1)
    near = abs(tangent_square) * leg * factor

    exponent = _half_exponent(order, x, order / x + leg / x, -1)
    # For large x, the terms x and order pi/2 of the phase are reduced separately, which keeps them exact.
    angle = (order / leg).apply(Op.ATAN)
    lead = order * (angle - order * 0.5 / mul_add(x, 0.5, leg * 0.5))
    is_plain_near = is_near & (near < _MAX_PLAIN_PHASE)
    reduced = (lead < _MAX_PLAIN_PHASE).choose(lead, _reduced_lead(order, x, angle))
    quarters = mul_add((order * 0.25).apply(Op.FLOOR), -4, order)
    remainder = is_plain_near.choose(0, mul_add(quarters, -math.pi / 2, reduced)) - math.pi / 4

    u, sign = 1 / leg, is_monotone.choose(1, -1)
    sums, scale = _debye_sums(u, u / q, sign), leg.apply(Op.RSQRT) * (1 / math.sqrt(2 * math.pi))
    cosine, sine = rotated_by(rotated_by((sums[0], -sums[1]), remainder), is_plain_near.choose(near, x))
    debye = is_monotone.choose(
        _exponentials(exponent, c_j, c_y * -2, sums, scale), mul_add(c_j, cosine, c_y * sine) * 2 * scale
    )
    distance = cases(
        (is_near, near), (is_monotone, exponent[0] * 2), otherwise=mul_add(order, -math.pi / 2, x) + lead
    )
    shape = is_near.choose(ratio * ratio * factor, distance / (leg * abs(q)))
    is_turning: Term = distance < precision.pick(*MIN_EXPONENT)
    return is_turning.choose(_about_turning_point(order, q, shape, c_j, c_y), debye)


def _reduced_lead(order: Term, x: Term, angle: Term) -> Term:
    """The part order angle - x (1 - cos(angle)) of Debye's phase, modulo 2 pi. NaN if it is too large.

    It is stationary at sin(angle) = order/x, so the angle's rounding error has no first-order effect.
    """
    precision, zero = precision_of(x), x.lift(0)
    square, terms = two_product(angle, angle), precision.pick(*_COSINE_TERMS)

    def step(k: Term, high: Term, low: Term) -> Pair:
        power = (terms - k) * 2
        return plus(over(times(square, (high, low)), -power * (power - 1)), 1)

    high, low = iterate(terms - 1, [x.lift(1), zero], step)  # 2 (1 - cos(angle))/angle**2
    lead = times(plus(times(two_product(x * -0.5, angle), (high, low)), order), (angle, zero))
    per_radian, per_radian_low = high_and_low(x, evaluate(lambda: 0.5 / mp.pi))
    turns, turns_low = times(lead, (x.lift(per_radian), per_radian_low))
    is_accurate: Term = turns < 2**precision.bits
    return is_accurate.choose((turns - turns.apply(Op.FLOOR) + turns_low) * math.tau, math.nan)


def _about_turning_point(order: Term, q: Term, shape: Term, c_j: Term, c_y: Term) -> Term:
    """c_j J + c_y Y by Olver's expansion. `shape` is Debye's exponent or phase over (order |q|**1.5)."""
    stretch = (shape * 1.5).apply(Op.POW, 2 / 3)
    estimate = order.apply(Op.POW, 1 / 3)
    # A Newton step, as 1/3 was rounded.
    root = mul_add(order / (estimate * estimate) - estimate, 1 / 3, estimate)
    zeta, inverse = q * stretch, 1 / order
    terms = range(precision_of(q).pick(*OLVER_TERMS))
    a = polynomial(inverse * inverse, [fitted(f"bessel.olver_a{k}", zeta) if k else 1 for k in terms])
    b = polynomial(inverse * inverse, [fitted(f"bessel.olver_b{k}", zeta) for k in terms]) * inverse / root
    t = zeta * root * root
    near = functools.partial(airy, t, is_moderate=True)
    j, y = (
        weight * mul_add(a, near(is_bi=kind, is_derivative=False), b * near(is_bi=kind, is_derivative=True))
        for weight, kind in ((c_j, False), (c_y, True))
    )
    return (weighted(c_j, j) - weighted(c_y, y)) * (2 * stretch.apply(Op.SQRT)).apply(Op.SQRT) / root
