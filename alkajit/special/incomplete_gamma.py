"""The incomplete gamma functions and the generalised exponential integral (DLMF 8).

Each takes one of two scaled functions, which lack the factor x**a exp(-x), and perhaps gamma(a). A negative x
gives a real value only with a whole, positive a.
"""

import math

from alkajit.ir import Op, Term
from . import stirling
from .fractions import continued_fraction
from .integers import is_pole, is_whole
from .prefactors import scaled_power
from .toolkit import bounded, cases, fitted, iterate, mul_add, precision_of, with_sign_of

# Only x near a large a needs more, and there every result is out of range.
_MOST_TERMS = 400
_MOST_STEPS = 20  # down from an a near 0. Further down, the fraction is quick at any x.


def lower(a: Term, x: Term) -> Term:
    a, x, is_real = _finite(a), _finite(x), _is_real(a, x)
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
    a, x, is_real, is_end = _finite(a), _finite(x), _is_real(a, x), x.equals(math.inf)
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
    """x**-a times the upper function, where a is 1 - order (DLMF 8.19.1)."""
    a, is_end = _finite(1 - order), x.equals(math.inf) | order.equals(math.inf)
    x, is_real = _finite(x), _is_real(a, x) & ((x >= 0) | is_whole(order))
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
    """The integral of t**(a - 1) exp(t) from 0, which is the lower function at -x but for its phase."""
    precision = precision_of(a)
    reach = -1.9 * math.log(precision.smallest)  # so far, half of exp(x) keeps the terms in range

    def step(count: Term, total: Term, term: Term) -> list[Term]:
        k = count + 1
        term = term * (x / k)
        # The tolerance allows for a + k passing close to zero later.
        return [total + term / (a + k), term, (k < x) | (term > abs(total) * precision.epsilon**2)]

    first = (x * -0.5).apply(Op.EXP)
    total, _ = iterate((x < reach).choose(round(2 * reach), 0), [first / a, first], step)
    beyond = ((a > 0) & (x > 0)).choose(math.inf, math.nan)
    return (x < reach).choose(scaled_power(x, a, x * 0.5, total), beyond)


def _finite(x: Term) -> Term:
    largest = precision_of(x).largest
    return x.apply(Op.MIN, largest).apply(Op.MAX, -largest)


def _is_real(a: Term, x: Term) -> Term:
    return ((x >= 0) & a.apply(Op.IS_NUMBER)) | ((x < 0) & (a > 0) & is_whole(a))


def _is_before_peak(a: Term, x: Term) -> Term:
    """There the lower function is the easier, and leaves at least a twelfth of gamma(a)."""
    return (a > 0.5) & (abs(x) <= a + 1)


def _signed(a: Term, x: Term, value: Term) -> Term:
    """Times the sign of x**a."""
    return ((x < 0) & ~is_whole(a * 0.5)).choose(-value, value)


def _unscaled(a: Term, x: Term, scaled: Term) -> Term:
    return scaled_power(abs(x), a, -x, _signed(a, x, scaled))


def _plus_gamma(a: Term, x: Term, part: Term) -> Term:
    """Where both overflow, the part wins only far enough to the left, by Stirling's formula."""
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
    """The sum of x**k / (a (a + 1) ... (a + k)), two terms to a division (DLMF 8.7.1)."""
    tolerance = precision_of(a).epsilon

    def step(count: Term, total: Term, term: Term) -> list[Term]:
        first, second = (a + mul_add(count, 2, offset) for offset in (1, 2))
        shared = term * (x / (first * second))
        total, term = mul_add(shared, second + x, total), shared * x
        return [total, term, abs(term) > total * tolerance]

    return iterate(_MOST_TERMS // 2, [a.lift(1), a.lift(1)], step)[0] / a


def _scaled_upper(a: Term, x: Term) -> Term:
    is_near = (a <= 0.5) & (a > -_MOST_STEPS) & ((x <= 1.5) | (is_whole(a) & (x <= 4)))
    return is_near.choose(_stepped_down(a, x), _legendre_fraction(a, x))


def _legendre_fraction(a: Term, x: Term) -> Term:
    """The even part of DLMF 8.9.2, with each level divided by the first."""
    scale = 1 / (x - a + 1)

    def level(k: Term) -> tuple[Term, Term]:
        return k * scale * ((a - k) * scale), mul_add(k * scale, 2, 1)

    fraction = continued_fraction(a.lift(1), level, _MOST_TERMS)
    # Where it does not settle, its size does not matter.
    return scale * fraction.apply(Op.IS_NUMBER).choose(fraction, 1)


def _stepped_down(a: Term, x: Term) -> Term:
    """By the recurrence (DLMF 8.8.2), from an a between -1/2 and 1/2."""
    steps = (0.5 - a).apply(Op.FLOOR)
    start = a + steps
    integral = start.equals(0).choose(x.apply(Op.E1), _beside_pole(start, x))

    def step(count: Term, value: Term) -> list[Term]:
        return [mul_add(x, value, -1) / (start - (count + 1))]

    return iterate(bounded(steps, _MOST_STEPS), [integral * x.apply(Op.EXP)], step)[0]


def _beside_pole(a: Term, x: Term) -> Term:
    """x**-a gamma(a) less the sum of (-x)**k / (k! (a + k)), with the poles of both at 0 taken out."""
    tolerance, logarithm = precision_of(a).epsilon, -x.apply(Op.LOG)

    def step(count: Term, total: Term, term: Term) -> list[Term]:
        k = count + 1
        share = term * (-x / (k * (a + k)))
        return [total + share, share * (a + k), abs(share) > tolerance]

    series, _ = iterate(_MOST_TERMS, [a.lift(0), a.lift(1)], step)
    exponent = a * logarithm
    growth = (abs(exponent) < 4).choose(exponent.apply(Op.EXPM1), x.apply(Op.POW, -a) - 1)
    slope = fitted("gamma.reciprocal", a)
    gamma_less_pole = -slope / mul_add(a, slope, 1)
    return (growth + 1) * gamma_less_pole + (abs(exponent) < tolerance).choose(logarithm, growth / a) - series
