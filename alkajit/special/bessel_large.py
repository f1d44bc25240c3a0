"""Debye's expansions of Bessel functions, and Olver's about the turning point (DLMF 10.19, 10.20, 10.41)."""

import functools
import math
from fractions import Fraction

from ..ir import Constant, Op, Term
from .bessel_moderate import turned, weighted
from .double_word import two_product, two_sum
from .toolkit import cases, fitted, mul_add, polynomial, precision_of

Pair = tuple[Term, Term]
# For float64 and float32: the least order of J and Y here, and the least exponent or phase for Debye.
LEAST_ORDER, LEAST_EXPONENT = (40, 16), (30, 10)
_DEBYE_TERMS, OLVER_TERMS = (15, 8), (4, 2)
NEAR_TURNING = 0.25  # of 1 - (x/order)**2


@functools.cache
def debye_polynomial(k: int) -> list[Fraction]:
    """U_k(p) is p**k times this in p**2 (DLMF 10.41.9)."""
    if k == 0:
        return [Fraction(1)]
    found = [Fraction(0)] * (k + 1)
    for j, coefficient in enumerate(debye_polynomial(k - 1)):
        power = k - 1 + 2 * j
        found[j] += coefficient * (Fraction(power, 2) + Fraction(1, 8 * (power + 1)))
        found[j + 1] -= coefficient * (Fraction(power, 2) + Fraction(5, 8 * (power + 3)))
    return found


def _debye_sums(u: Term, v: Term, sign: Term) -> Pair:
    """Of U_k(p)/order**k over even and over odd k, where u is p/order and v is u p**2.

    With a negative `sign` both stand for i times themselves, and the second sum is divided by i.
    """
    terms, (u_square, v_square) = precision_of(u).pick(*_DEBYE_TERMS), (sign * u * u, sign * v * v)

    def part(first_i: int, first_j: int) -> Term:
        rows = [
            [debye_polynomial(i + j)[j] for i in range(first_i, terms - j, 2)]
            for j in range(first_j, terms - first_i, 2)
        ]
        constants = ([Constant.ratio(*one.as_integer_ratio()) for one in row] for row in rows)
        return polynomial(v_square, [polynomial(u_square, row) for row in constants])

    return mul_add(sign * u * v, part(1, 1), part(0, 0)), mul_add(u, part(1, 0), v * part(0, 1))


def _exponent(order: Term, excess: Term, *subtracted: Term) -> Pair:
    """order * log(1 + excess), less the others, and what rounding took from it."""
    log = excess.apply(Op.LOG1P)
    lost = ((log > 2) & (log < 80)).choose((excess + 1).apply(Op.FMA, (-log).apply(Op.EXP), -1), 0)
    high, low = two_product(order, log)
    low = mul_add(order, lost, low)
    for one in subtracted:
        high, error = two_sum(high, -one)
        low = low + error
    return high, (abs(low) < 2**-10).choose(low, 0)


def _exponentials(exponent: Pair, of_falling: Term, of_rising: Term, sums: Pair, size: Term) -> Term:
    """The exponential comes in halves, since it may leave the range where the result does not."""
    half = (exponent[0] * 0.5).apply(Op.EXP) * mul_add(exponent[1], 0.5, 1)
    falling = of_falling * size * (sums[0] + sums[1]) / half / half
    rising = of_rising * size * (sums[0] - sums[1]) * half * half
    return weighted(of_falling, falling) + weighted(of_rising, rising)


def modified(order: Term, x: Term, of_i: Term, of_k: Term) -> Term:
    """Where the hypotenuse of the order and x is at least `LEAST_EXPONENT`."""
    quarter = (order * 0.25).apply(Op.HYPOT, x * 0.25)
    u, tangent = 0.25 / quarter, order * 0.25 / mul_add(x, 0.25, quarter)
    p, ratio = order * u, order / x
    exponent = _exponent(order, ratio * (tangent + 1), order * tangent, x)
    size = quarter.apply(Op.RSQRT) * (1 / math.sqrt(8 * math.pi))
    return _exponentials(exponent, of_i, of_k * math.pi, _debye_sums(u, u * p * p, x.lift(1)), size)


def cylinder(order: Term, x: Term, of_j: Term, of_y: Term) -> Term:
    precision, is_past = precision_of(x), x < order
    shrink = precision.pick(2.0**-520, 2.0**-72)
    scale = (order.apply(Op.MAX, x) > 2**-24 / shrink).choose(shrink, 1)
    gap, span = (order - x) * scale, mul_add(order, scale, x * scale)
    leg = abs(gap * span).apply(Op.SQRT) / scale  # of the right triangle with the other two as sides
    q = gap / (order * scale) * (span / (order * scale))
    is_near = abs(q) < NEAR_TURNING
    near_shape = fitted("bessel.turning", q)  # the exponent or phase, over leg * |q|
    near = leg * abs(q) * near_shape

    far = _exponent(order, (order - x + leg) / x, leg)
    exponent = is_near.choose(near, far[0]), is_near.choose(0, far[1])

    # Far out, x and the order's quarter turns stay apart from the rest of the phase, and so exact.
    is_far_out = leg > order
    angle = (leg.apply(Op.MIN, order) / leg.apply(Op.MAX, order)).apply(Op.ATAN)
    lead = order * (angle - order * 0.5 / mul_add(x, 0.5, leg * 0.5))
    phase = cases(
        (is_near, near),
        (is_far_out, mul_add(order, -math.pi / 2, x) + lead),
        otherwise=mul_add(-order, angle, leg),
    )
    quarters = mul_add((order * 0.25).apply(Op.FLOOR), -4, order)
    remainder = is_far_out.choose(mul_add(quarters, -math.pi / 2, lead), 0) - math.pi / 4

    u, sign = 1 / leg, is_past.choose(1, -1)
    sums, size = _debye_sums(u, u / q, sign), leg.apply(Op.RSQRT) * (1 / math.sqrt(2 * math.pi))
    cosine, sine = turned(turned((sums[0], -sums[1]), remainder), is_far_out.choose(x, phase))
    debye = is_past.choose(
        _exponentials(exponent, of_j, of_y * -2, sums, size), mul_add(of_j, cosine, of_y * sine) * 2 * size
    )
    distance = is_past.choose(exponent[0], phase)
    shape = is_near.choose(near_shape, distance / (leg * abs(q)))
    is_turning: Term = distance < precision.pick(*LEAST_EXPONENT)
    return is_turning.choose(_about_turning_point(order, q, shape, of_j, of_y), debye)


def _about_turning_point(order: Term, q: Term, shape: Term, of_j: Term, of_y: Term) -> Term:
    stretch = (shape * 1.5).apply(Op.POW, 2 / 3)
    rough = order.apply(Op.POW, 1 / 3)
    root = mul_add(order / (rough * rough) - rough, 1 / 3, rough)  # the exponent was rounded
    zeta, inverse = q * stretch, 1 / order
    terms = range(precision_of(q).pick(*OLVER_TERMS))
    a = polynomial(inverse * inverse, [fitted(f"bessel.olver_a{k}", zeta) if k else 1 for k in terms])
    b = polynomial(inverse * inverse, [fitted(f"bessel.olver_b{k}", zeta) for k in terms]) * inverse / root
    t = zeta * root * root
    j = of_j * mul_add(a, t.apply(Op.AIRY_AI), b * t.apply(Op.AIRY_AI_PRIME))
    y = of_y * mul_add(a, t.apply(Op.AIRY_BI), b * t.apply(Op.AIRY_BI_PRIME))
    return (weighted(of_j, j) - weighted(of_y, y)) * (2 * stretch.apply(Op.SQRT)).apply(Op.SQRT) / root
