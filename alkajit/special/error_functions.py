"""erfi, erf(y) - erf(x), and the inverses of erf and erfc, by piecewise polynomial fits (DLMF 7)."""

import math

from alkajit.ir import Op, Term
from .double_word import two_product, two_sum
from .toolkit import cases, fitted, mul_add, precision_of, with_sign_of

ERFI_SERIES_TO, ERFI_FAR_FROM = 3, 5
INVERSE_MIDDLE_FROM, INVERSE_FAR_FROM = 6.25, 49  # of -log(1 - erf(x)**2)
_OVERFLOWED = 30


def erfi(x: Term) -> Term:
    abs_x = abs(x).apply(Op.MIN, _OVERFLOWED)
    inverse, (exponent, error) = 1 / abs_x, two_product(abs_x * 0.5, abs_x)
    middle, far = (fitted(f"integrals.erfi {name}", inverse * inverse) for name in ("middle", "far"))
    root = exponent.apply(Op.EXP)  # whose square may overflow before the result does
    scaled = (abs_x < ERFI_FAR_FROM).choose(middle, far) * inverse
    large = root * (root * mul_add(scaled * 2, error, scaled))
    return (abs(x) < ERFI_SERIES_TO).choose(x * fitted("integrals.erfi near", x * x), with_sign_of(x, large))


def difference(x: Term, y: Term) -> Term:
    """erf(y) - erf(x), in whichever form does not cancel."""
    middle, radius = (x + y) * 0.5, (y - x) * 0.5
    near, far = with_sign_of(middle, x), with_sign_of(middle, y)
    return cases(
        (abs(radius) * abs(middle).apply(Op.MAX, 1) < 1 / 32, _short_integral(x, radius)),
        (near.apply(Op.MIN, far) > 1, with_sign_of(middle, near.apply(Op.ERFC) - far.apply(Op.ERFC))),
        otherwise=y.apply(Op.ERF) - x.apply(Op.ERF),
    )


def _short_integral(start: Term, radius: Term) -> Term:
    """erf(start + 2 radius) - erf(start), by the Taylor series about the midpoint (Hermite's recurrence)."""
    middle, middle_error = two_sum(start.apply(Op.MIN, _OVERFLOWED).apply(Op.MAX, -_OVERFLOWED), radius)
    linear, quadratic = middle * radius * 2, radius * radius * -2
    previous, term, total = start.lift(1), linear, start.lift(0)
    for order in range(2, precision_of(start).pick(10, 6)):
        previous, term = term, mul_add(linear, term, quadratic * previous) * (1 / order)
        if order % 2 == 0:
            total = mul_add(term, 1 / (order + 1), total)
    square, error = two_product(middle, middle)
    factor = (total + 1) * (1 - mul_add(middle * 2, middle_error, error))
    return factor * (4 / math.sqrt(math.pi)) * radius * (-square).apply(Op.EXP)


def inverse(y: Term) -> Term:
    return y * _inverse_ratio((1 - y) * (1 + y))


def complement_inverse(y: Term) -> Term:
    return (1 - y) * _inverse_ratio(y * (2 - y))


def _inverse_ratio(gap: Term) -> Term:
    """x / erf(x) as a function of gap = 1 - erf(x)**2, from which erfinv and erfcinv are computed."""
    w = -gap.apply(Op.LOG)
    root = w.apply(Op.SQRT)
    middle, far = (fitted(f"integrals.inverse {name}", 1 / root) for name in ("middle", "far"))
    tail = root * (w < INVERSE_FAR_FROM).choose(middle, far)
    return (w < INVERSE_MIDDLE_FROM).choose(fitted("integrals.inverse near", w), tail)


def difference_inverse(x: Term, y: Term) -> Term:
    """The z at which erf(z) - erf(x) is y."""
    erf_z = x.apply(Op.ERF) + y
    start, rise = with_sign_of(erf_z, x), with_sign_of(erf_z, y)
    erfc_z = cases(
        (start > 0.5, start.apply(Op.ERFC) - rise),
        (start < -0.5, 2 - rise - (-start).apply(Op.ERFC)),
        otherwise=1 - rise - with_sign_of(erf_z, x.apply(Op.ERF)),
    )
    return cases(
        (y.equals(0), x),
        (abs(erf_z) < 0.75, erf_z.apply(Op.ERFINV)),
        otherwise=with_sign_of(erf_z, erfc_z.apply(Op.ERFCINV)),
    )
