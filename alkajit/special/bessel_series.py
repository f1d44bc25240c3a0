"""Power series and recurrence for Bessel functions. `sign` is -1 for J and Y, and 1 for I and K."""

import math
from collections.abc import Sequence

from alkajit.ir import Op, Term
from .recurrences import repeat
from .toolkit import bounded, fitted, iterate, mul_add, polynomial, precision_of

MAX_STEPS = 40  # of a recurrence in the order
_MAX_TERMS = 64
SMALL_EXPONENT = 0.5  # below it, sinh is not taken from exponentials


def hypergeometric(lower: float, z: Term, limit: float, sign: int) -> Term:
    """0F1(; lower; z) by its Taylor polynomial, for |z| <= `limit`. A positive `sign` promises z >= 0."""
    scale = 2.0 ** math.floor(math.log2(limit))  # keeps the coefficients within float32
    coefficients, term, total = [z.lift(1)], 1.0, 1.0
    while term > precision_of(z).epsilon * (total if sign > 0 else 1 / 16):
        k = len(coefficients)
        coefficients.append(coefficients[-1] * scale / (k * (z.lift(lower) + (k - 1))))
        term *= limit / (k * (lower + k - 1))
        total += term
    return polynomial(z * (1 / scale), coefficients[:-1])


def first_kind(steps: Term, mu: Term, x: Term, weight: Term, sign: int, limit: float) -> Term:
    """`weight` times J or I of order steps + mu, by its series, for x <= `limit` (DLMF 10.2.2, 10.25.2)."""
    order = steps + mu
    even, odd = _reciprocal_gamma(mu)
    # In this order, no product overflows or underflows before the result does.
    start = (steps < 1).choose(weight, weight * x) * _power(x, mu) * mul_add(mu, odd, even)
    numer, denom = repeat(
        bounded(steps - 1, MAX_STEPS),
        [start, (steps < 1).choose(1, 2 * mu + 2)],
        lambda k, numer, denom: [numer * x, denom * (2 * (mu + (k + 2)))],
    )
    z = x * x * (sign / 4)
    if order.constant is not None:
        return numer * (hypergeometric(float(order.constant) + 1, z, limit**2 / 4, sign) * (1 / denom))

    def step(k: Term, term: Term, total: Term) -> list[Term]:
        term = term * (z / ((k + 1) * (order + (k + 1))))
        return [term, total + term, abs(term) > abs(total) * precision_of(x).epsilon]

    return numer * (iterate(_MAX_TERMS, [x.lift(1), x.lift(1)], step)[1] / denom)


def second_kind(order: Term, x: Term, weight: Term, sign: int) -> Term:
    """`weight` times K or -pi/2 Y, by Temme's series at orders mu and mu + 1, then forward recurrence.

    mu is the order less the nearest integer. Temme's series is the difference of the series of the orders -mu
    and mu, with sin(pi mu) divided out.
    """
    steps, mu = split(order)
    even, odd = _reciprocal_gamma(mu)
    power, log = _power(x, mu), x.apply(Op.LOG)
    inverse, exponent = 1 / power, mu * log
    sinh_over_mu = (abs(exponent) < SMALL_EXPONENT).choose(
        log * fitted("bessel.sinh_over_x", exponent * exponent), (power - inverse) * 0.5 / mu
    )
    plus, minus = mul_add(mu, odd, even), mul_add(-mu, odd, even)
    gammas = 1 / (plus * minus)
    f = -gammas * mul_add(even, sinh_over_mu, odd * (power + inverse) * 0.5)
    p, q = 0.5 * gammas * minus * inverse, 0.5 * gammas * plus * power
    z, versine = x * x * (sign / 4), mu * fitted("bessel.versine_over_square", mu * mu)

    def value_of(f: Term, q: Term) -> Term:
        return f if sign > 0 else mul_add(versine, q, f)

    def step(k: Term, f: Term, p: Term, q: Term, first: Term, second: Term, bound: Term) -> list[Term]:
        k = k + 1
        factor = z / (k * (k - mu) * (k + mu))
        f = mul_add(k, f, p + q) * factor
        p, q = p * (k + mu) * factor, q * (k - mu) * factor
        term, bound = value_of(f, q), bound * abs(factor) * k
        sums = [first + term, second + mul_add(-k, term, p)]
        return [f, p, q, *sums, bound, bound > precision_of(x).epsilon / 64]

    initial = [f, p, q, value_of(f, q), p, x.lift(1)]
    *_, first, second, _ = iterate(_MAX_TERMS, initial, step)
    first, second = weight * first, weight * second * 2 / x
    return (steps < 1).choose(first, upward(first, second, mu + 1, steps - 1, x, sign)[1])


def upward(previous: Term, value: Term, order: Term, steps: Term, x: Term, sign: int) -> Sequence[Term]:
    """Advance the Bessel functions of `order` - 1 and `order` by `steps` orders (DLMF 10.6.1, 10.29.1)."""
    two_over_x = 1 / x * 2  # the reciprocal is often at hand

    def step(k: Term, previous: Term, value: Term) -> list[Term]:
        return [value, mul_add((order + k) * two_over_x, value, previous if sign > 0 else -previous)]

    return repeat(bounded(steps, MAX_STEPS), [previous, value], step)


def split(order: Term) -> tuple[Term, Term]:
    """The integer nearest to the order, and the remainder mu, with |mu| <= 1/2."""
    floor = order.apply(Op.FLOOR)
    steps = (order - floor < 0.5).choose(floor, floor + 1)
    return steps, order - steps


def _power(x: Term, mu: Term) -> Term:
    if mu.is_constant(0):
        return x.lift(1)
    return x.apply(Op.RSQRT) if mu.is_constant(-0.5) else x.apply(Op.POW, mu)


def _reciprocal_gamma(mu: Term) -> tuple[Term, Term]:
    """The even part of 2**-mu / gamma(1 + mu), and its odd part divided by mu."""
    return fitted("bessel.gamma_even", mu * mu), fitted("bessel.gamma_odd", mu * mu)
