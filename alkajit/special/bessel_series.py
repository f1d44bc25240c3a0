"""Series about zero for Bessel functions. `sign` is -1 for J and Y, and 1 for I and K."""

import math
from collections.abc import Sequence

from alkajit.ir import Op, Term
from .recurrences import repeat
from .toolkit import bounded, fitted, iterate, mul_add, polynomial, precision_of

MOST_STEPS = 40  # of a recurrence in the order
_MOST_TERMS = 64
SMALL_EXPONENT = 0.5  # below it, sinh is not taken from exponentials


def hypergeometric(lower: float, z: Term, reach: float, sign: int) -> Term:
    """0F1(; lower; z), where |z| is at most `reach`. Only a positive `sign` promises that z is positive."""
    scale = 2.0 ** math.floor(math.log2(reach))  # keeps the coefficients within float32
    coefficients, term, total = [z.lift(1)], 1.0, 1.0
    while term > precision_of(z).epsilon * (total if sign > 0 else 1 / 16):
        k = len(coefficients)
        coefficients.append(coefficients[-1] * scale / (k * (z.lift(lower) + (k - 1))))
        term *= reach / (k * (lower + k - 1))
        total += term
    return polynomial(z * (1 / scale), coefficients[:-1])


def first_kind(steps: Term, rest: Term, x: Term, weight: Term, sign: int, reach: float) -> Term:
    """`weight` times J or I of an order that is `split`, for x up to `reach` (DLMF 10.2.2, 10.25.2)."""
    order = steps + rest
    even, odd = _reciprocal_gamma(rest)
    # In this order, no product leaves the range before the result does.
    start = (steps < 1).choose(weight, weight * x) * _power(x, rest) * mul_add(rest, odd, even)
    top, bottom = repeat(
        bounded(steps - 1, MOST_STEPS),
        [start, (steps < 1).choose(1, 2 * rest + 2)],
        lambda k, top, bottom: [top * x, bottom * (2 * (rest + (k + 2)))],
    )
    z = x * x * (sign / 4)
    if order.constant is not None:
        return top * (hypergeometric(float(order.constant) + 1, z, reach**2 / 4, sign) * (1 / bottom))

    def step(k: Term, term: Term, total: Term) -> list[Term]:
        term = term * (z / ((k + 1) * (order + (k + 1))))
        return [term, total + term, abs(term) > abs(total) * precision_of(x).epsilon]

    return top * (iterate(_MOST_TERMS, [x.lift(1), x.lift(1)], step)[1] / bottom)


def second_kind(order: Term, x: Term, weight: Term, sign: int) -> Term:
    """`weight` times K, or times -pi/2 Y, by Temme's series at the two least orders of that fraction.

    It is the difference of the series of the orders -rest and rest, with sin(pi rest) divided out.
    """
    steps, rest = split(order)
    even, odd = _reciprocal_gamma(rest)
    power, log = _power(x, rest), x.apply(Op.LOG)
    inverse, exponent = 1 / power, rest * log
    sinh_over_rest = (abs(exponent) < SMALL_EXPONENT).choose(
        log * fitted("bessel.sinh_over_x", exponent * exponent), (power - inverse) * 0.5 / rest
    )
    above, below = mul_add(rest, odd, even), mul_add(-rest, odd, even)
    gammas = 1 / (above * below)
    difference = -gammas * mul_add(even, sinh_over_rest, odd * (power + inverse) * 0.5)
    falling, rising = 0.5 * gammas * below * inverse, 0.5 * gammas * above * power
    z, versine = x * x * (sign / 4), rest * fitted("bessel.versine_over_square", rest * rest)

    def value_of(difference: Term, rising: Term) -> Term:
        return difference if sign > 0 else mul_add(versine, rising, difference)

    def step(
        k: Term, difference: Term, falling: Term, rising: Term, first: Term, second: Term, size: Term
    ) -> list[Term]:
        k = k + 1
        factor = z / (k * (k - rest) * (k + rest))
        difference = mul_add(k, difference, falling + rising) * factor
        falling, rising = falling * (k + rest) * factor, rising * (k - rest) * factor
        term, size = value_of(difference, rising), size * abs(factor) * k
        sums = [first + term, second + mul_add(-k, term, falling)]
        return [difference, falling, rising, *sums, size, size > precision_of(x).epsilon / 64]

    initial = [difference, falling, rising, value_of(difference, rising), falling, x.lift(1)]
    *_, first, second, _ = iterate(_MOST_TERMS, initial, step)
    first, second = weight * first, weight * second * 2 / x
    return (steps < 1).choose(first, upward(first, second, rest + 1, steps - 1, x, sign)[1])


def upward(before: Term, value: Term, order: Term, steps: Term, x: Term, sign: int) -> Sequence[Term]:
    """From the values at `order` - 1 and `order` to those `steps` higher (DLMF 10.6.1, 10.29.1)."""
    slope = 1 / x * 2  # the reciprocal is often at hand

    def step(k: Term, before: Term, value: Term) -> list[Term]:
        return [value, mul_add((order + k) * slope, value, before if sign > 0 else -before)]

    return repeat(bounded(steps, MOST_STEPS), [before, value], step)


def split(order: Term) -> tuple[Term, Term]:
    """The nearest whole number, and the rest."""
    below = order.apply(Op.FLOOR)
    steps = (order - below < 0.5).choose(below, below + 1)
    return steps, order - steps


def _power(x: Term, rest: Term) -> Term:
    if rest.is_constant(0):
        return x.lift(1)
    return x.apply(Op.RSQRT) if rest.is_constant(-0.5) else x.apply(Op.POW, rest)


def _reciprocal_gamma(rest: Term) -> tuple[Term, Term]:
    """2**-rest / gamma(1 + rest) is the first plus `rest` times the second, and both are even."""
    return fitted("bessel.gamma_even", rest * rest), fitted("bessel.gamma_odd", rest * rest)
