"""The incomplete gamma functions and the generalized exponential integral (DLMF 8).

Each uses the power series of the lower function or Legendre's continued fraction of the upper, both scaled by
x**-a exp(x), and may add gamma(a). For x < 0 the value is real only if a is a positive integer.
"""

import math

from alkajit.ir import Op, Term
from . import stirling
from .fractions import continued_fraction
from .integers import is_integer, is_pole
from .prefactors import scaled_power
from .toolkit import bounded, cases, fitted, iterate, mul_add, precision_of, with_sign_of

# Only x near a large a needs more, and there every result is out of range.
_MAX_TERMS = 400
_MAX_STEPS = 20  # down from an a near 0. Further down, the fraction is quick at any x.


def lower(a: Term, x: Term) -> Term:
    a, x, is_real = _clamped(a), _clamped(x), _is_real(a, x)
    # The series is the quicker for a while after its terms have begun to grow.
    by_series = (a > 0) & (x < a + 8) & (x >= -1 - a)
    part = _unscaled(a, x, by_series.choose(_scaled_lower(a, x), -_scaled_upper(a, x)))
    return cases(
        (~is_real, math.nan),
        (a.equals(0), math.inf),
        (x.equals(0) & ~is_pole(a), (a > 0).choose(0, -math.inf)),
        (by_series, part),
        otherwise=_plus_gamma(a, x, part),
    )


def upper(a: Term, x: Term) -> Term:
    a, x, is_real, is_end = _clamped(a), _clamped(x), _is_real(a, x), x.equals(math.inf)
    by_series = _is_before_peak(a, x)
    part = _unscaled(a, x, by_series.choose(-_scaled_lower(a, x), _scaled_upper(a, x)))
    return cases(
        (~is_real, math.nan),
        (is_end, 0),
        (x.equals(0) & (a <= 0), math.inf),
        (by_series | x.equals(0), _plus_gamma(a, x, x.equals(0).choose(0, part))),
        otherwise=part,
    )


def exponential_integral(order: Term, x: Term) -> Term:
    """E_order(x) = x**-a Gamma(a, x), where a is 1 - order (DLMF 8.19.1)."""
    a, is_end = _clamped(1 - order), x.equals(math.inf) | order.equals(math.inf)
    x, is_real = _clamped(x), _is_real(a, x) & ((x >= 0) | is_integer(order))
    by_series, root = _is_before_peak(a, x), (x * -0.5).apply(Op.EXP)
    scaled = by_series.choose(-_scaled_lower(a, x), _scaled_upper(a, x))
    part = root.equals(0).choose(0, root * scaled * root)
    return cases(
        (~is_real, math.nan),
        (is_end, 0),
        (x.equals(0), (a < 0).choose(-1 / a, math.inf)),
        (by_series, with_sign_of(x, _signed(order, x, _gamma_over_power(a, abs(x)))) + part),
        otherwise=part,
    )


def growing(a: Term, x: Term) -> Term:
    """The integral of t**(a - 1) exp(t) from 0 to x, by its series. It is gamma(a, -x) / (-1)**a."""
    precision = precision_of(a)
    limit = -1.9 * math.log(precision.smallest)  # up to here, scaling by exp(-x/2) keeps the terms in range

    def step(count: Term, total: Term, term: Term) -> list[Term]:
        k = count + 1
        term = term * (x / k)
        # The tolerance allows for a + k passing close to zero later.
        return [total + term / (a + k), term, (k < x) | (term > abs(total) * precision.epsilon**2)]

    first = (x * -0.5).apply(Op.EXP)
    total, _ = iterate((x < limit).choose(round(2 * limit), 0), [first / a, first], step)
    beyond = ((a > 0) & (x > 0)).choose(math.inf, math.nan)
    return (x < limit).choose(scaled_power(x, a, x * 0.5, total), beyond)


def _clamped(x: Term) -> Term:
    largest = precision_of(x).largest
    return x.apply(Op.MIN, largest).apply(Op.MAX, -largest)


def _is_real(a: Term, x: Term) -> Term:
    return ((x >= 0) & a.apply(Op.IS_NUMBER)) | ((x < 0) & (a > 0) & is_integer(a))


def _is_before_peak(a: Term, x: Term) -> Term:
    """Whether to compute Gamma(a, x) as gamma(a) minus the lower function. That loses under 4 bits."""
    return (a > 0.5) & (abs(x) <= a + 1)


def _signed(a: Term, x: Term, value: Term) -> Term:
    """`value` times the sign of x**a, for an integer a."""
    return ((x < 0) & ~is_integer(a * 0.5)).choose(-value, value)


def _unscaled(a: Term, x: Term, scaled: Term) -> Term:
    return scaled_power(abs(x), a, -x, _signed(a, x, scaled))


def _plus_gamma(a: Term, x: Term, part: Term) -> Term:
    """gamma(a) + part. Where both overflow, their estimated logarithms decide the infinity's sign."""
    gamma = a.apply(Op.GAMMA)
    excess = mul_add(a, (-x).apply(Op.LOG), -x) - (a - x).apply(Op.LOG) - a.apply(Op.LOG_ABS_GAMMA)
    overflowed = ((x < 0) & (part < 0) & (excess > 0)).choose(-math.inf, math.inf)
    return ((a > 1) & gamma.equals(math.inf)).choose(overflowed, gamma + part)


def _gamma_over_power(a: Term, x: Term) -> Term:
    fits = a < precision_of(a).pick(171, 35)
    return scaled_power(
        fits.choose(x, a / x),
        fits.choose(-a, a),
        fits.choose(0, stirling.correction(a) - a),
        fits.choose(a.apply(Op.GAMMA), (2 * math.pi / a).apply(Op.SQRT)),
    )


def _scaled_lower(a: Term, x: Term) -> Term:
    """The sum of x**k / (a (a + 1) ... (a + k)), with one division for two terms (DLMF 8.7.1)."""
    tolerance = precision_of(a).epsilon

    def step(count: Term, total: Term, term: Term) -> list[Term]:
        first, second = (a + mul_add(count, 2, offset) for offset in (1, 2))
        shared = term * (x / (first * second))
        total, term = mul_add(shared, second + x, total), shared * x
        return [total, term, abs(term) > total * tolerance]

    return iterate(_MAX_TERMS // 2, [a.lift(1), a.lift(1)], step)[0] / a


def _scaled_upper(a: Term, x: Term) -> Term:
    is_near = (a <= 0.5) & (a > -_MAX_STEPS) & ((x <= 1.5) | (is_integer(a) & (x <= 4)))
    return is_near.choose(_downward_recurrence(a, x), _legendre_fraction(a, x))


def _legendre_fraction(a: Term, x: Term) -> Term:
    """x**-a exp(x) Gamma(a, x), by Legendre's continued fraction (the even part of DLMF 8.9.2)."""
    scale = 1 / (x - a + 1)

    def level(k: Term) -> tuple[Term, Term]:
        return k * scale * ((a - k) * scale), mul_add(k * scale, 2, 1)

    fraction = continued_fraction(a.lift(1), level, _MAX_TERMS)
    # Where it does not converge, its size does not matter.
    return scale * fraction.apply(Op.IS_NUMBER).choose(fraction, 1)


def _downward_recurrence(a: Term, x: Term) -> Term:
    """x**-a exp(x) Gamma(a, x), by downward recurrence (DLMF 8.8.2) from an a between -1/2 and 1/2."""
    steps = (0.5 - a).apply(Op.FLOOR)
    start = a + steps
    integral = start.equals(0).choose(x.apply(Op.E1), _near_pole(start, x))
    count, scaled = bounded(steps, _MAX_STEPS), integral * x.apply(Op.EXP)
    return iterate(count, [scaled], lambda k, value: [mul_add(x, value, -1) / (start - (k + 1))])[0]


def _near_pole(a: Term, x: Term) -> Term:
    """x**-a Gamma(a, x) for |a| <= 1/2, by DLMF 8.7.3 with the poles of its two parts at a = 0 cancelled."""
    tolerance, logarithm = precision_of(a).epsilon, -x.apply(Op.LOG)

    def step(count: Term, total: Term, term: Term) -> list[Term]:
        k = count + 1
        summand = term * (-x / (k * (a + k)))
        return [total + summand, summand * (a + k), abs(summand) > tolerance]

    series, _ = iterate(_MAX_TERMS, [a.lift(0), a.lift(1)], step)
    exponent = a * logarithm
    growth = (abs(exponent) < 4).choose(exponent.apply(Op.EXPM1), x.apply(Op.POW, -a) - 1)
    fit = fitted("gamma.reciprocal", a)
    gamma_less_pole = -fit / mul_add(a, fit, 1)
    return (growth + 1) * gamma_less_pole + (abs(exponent) < tolerance).choose(logarithm, growth / a) - series
