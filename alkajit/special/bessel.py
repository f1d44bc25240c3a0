"""Bessel functions of any real order: special values, reflection and the choice of method.

Reflection (DLMF 10.4, 10.27) leaves a linear combination such as c_j J + c_y Y. The coefficients are passed
to the methods, so that a small one can still save a result from overflow.
"""

import math

from alkajit.ir import Op, Term
from . import bessel_large as large
from . import bessel_low as low
from . import bessel_moderate as moderate
from . import bessel_series as series
from .half_turns import cospi, sinpi
from .integers import is_integer, is_odd
from .toolkit import cases, precision_of, with_sign_of

_MAX_BY_SERIES = 10  # up to this order, the series of J barely cancels before the turning point


def j(order: Term, x: Term) -> Term:
    """The Bessel function J(order, x). Small integer orders use forward recurrence or the power series."""
    n, abs_x = abs(order), abs(x)
    recurs = _is_natural(n) & (abs_x >= n)
    by_integer = recurs.choose(
        _from_low_orders(low.j0(abs_x), low.j1(abs_x), n, abs_x, -1),
        series.first_kind(n, x.lift(0), abs_x, x.lift(1), -1, _series_limit(n)),
    )
    value = (recurs | _is_natural(n, _MAX_BY_SERIES)).choose(
        _signed(n, order < 0, by_integer), _j_or_y(order, abs_x, is_y=False)
    )
    return _reflect_x(order, x, value)


def y(order: Term, x: Term) -> Term:
    """Y(order, x) for x >= 0. Small integer orders use forward recurrence from Y0 and Y1."""
    n = abs(order)
    recurred = moderate.overflowed(_from_low_orders(low.y0(x), low.y1(x), n, x, -1), x)
    return _is_natural(n).choose(_signed(n, order < 0, recurred), _j_or_y(order, x, is_y=True))


def i(order: Term, x: Term) -> Term:
    n, abs_x = abs(order), abs(x)
    c_k = (order < 0).choose(sinpi(n) * (2 / math.pi), 0)
    value = cases(
        (~_are_numbers(order, x), math.nan),
        (abs_x.equals(0), _at_zero(n, x.lift(1), c_k)),
        (abs_x.equals(math.inf), (n < math.inf).choose(math.inf, math.nan)),
        (n.equals(math.inf), (order > 0).choose(0, math.nan)),
        otherwise=n.apply(Op.MODIFIED_CYLINDER, abs_x, 1, c_k),
    )
    return _reflect_x(order, x, value)


def k(order: Term, x: Term) -> Term:
    n = abs(order)
    general = cases(
        (~(_are_numbers(order, x) & (x >= 0)), math.nan),
        (x.equals(math.inf), (n < math.inf).choose(0, math.nan)),
        (x.equals(0) | n.equals(math.inf), math.inf),
        otherwise=n.apply(Op.MODIFIED_CYLINDER, x, 0, 1),
    )
    by_integer = _from_low_orders(low.k0(x), low.k1(x), n, abs(x), 1)
    return _is_natural(n).choose(by_integer, general)


def spherical_j(order: Term, x: Term) -> Term:
    abs_x = abs(x)
    sine, cosine = _sine_and_cosine(abs_x)
    by_integer = series.upward(cosine / abs_x, sine / abs_x, x.lift(0.5), order, abs_x, -1)[1]
    by_series = series.first_kind(
        abs(order) + 1, x.lift(-0.5), abs_x, _spherical_factor(abs_x), -1, _series_limit(order)
    )
    value = cases(
        (_is_natural(order) & (abs_x > order), by_integer),
        (_is_natural(order, _MAX_BY_SERIES), abs_x.equals(0).choose((order < 1).choose(1, 0), by_series)),
        otherwise=_j_or_y(_plus_half(order), abs_x, is_y=False, is_spherical=True),
    )
    return _reflect_x(order, x, value)


def spherical_y(order: Term, x: Term) -> Term:
    abs_x = abs(x)
    (sine, cosine), inverse = _sine_and_cosine(abs_x), 1 / abs_x
    recurred = series.upward(sine * inverse, -cosine * inverse, x.lift(0.5), order, abs_x, -1)[1]
    by_integer = moderate.overflowed(recurred, abs_x)
    general = _j_or_y(_plus_half(order), abs_x, is_y=True, is_spherical=True)
    value = _reflect_x(order, x, _is_natural(order).choose(by_integer, general))
    return with_sign_of(x, value)


def cylinder(order: Term, x: Term, c_j: Term, c_y: Term) -> Term:
    """c_j J(order, x) + c_y Y(order, x), for finite order >= 0 and finite x > 0."""
    is_moderate: Term = order < precision_of(x).pick(*large.MIN_ORDER)
    return is_moderate.choose(moderate.cylinder(order, x, c_j, c_y), large.cylinder(order, x, c_j, c_y))


def modified_cylinder(order: Term, x: Term, c_i: Term, c_k: Term) -> Term:
    """c_i I(order, x) + c_k K(order, x), for finite order >= 0 and finite x > 0."""
    limit = precision_of(x).pick(*large.MIN_EXPONENT)
    is_moderate: Term = (order < limit) & (x * x < limit**2 - order * order)
    return is_moderate.choose(
        moderate.modified(order, x, c_i, c_k, limit), large.modified(order, x, c_i, c_k)
    )


def _j_or_y(order: Term, x: Term, *, is_y: bool, is_spherical: bool = False) -> Term:
    n, is_reflected = abs(order), order < 0
    cosine, sine = is_reflected.choose(cospi(n), 1), is_reflected.choose(sinpi(n), 0)
    c_j, c_y = (sine, cosine) if is_y else (cosine, -sine)
    weights = [moderate.weighted(c, c * _spherical_factor(x)) if is_spherical else c for c in (c_j, c_y)]
    return cases(
        (~(_are_numbers(order, x) & (x >= 0) & (order > -math.inf)), math.nan),
        (x.equals(0), _at_zero(n - 0.5 if is_spherical else n, c_j, -c_y)),
        (n.equals(math.inf), (x < math.inf).choose(-math.inf, math.nan) if is_y else 0),
        (x.equals(math.inf), 0),
        otherwise=n.apply(Op.CYLINDER, x, *weights),
    )


def _at_zero(power: Term, c_regular: Term, c_singular: Term) -> Term:
    regular = cases((power > 0, 0), (power < 0, math.inf), otherwise=1)
    return c_singular.equals(0).choose(c_regular * regular, c_singular * math.inf)


def _from_low_orders(zeroth: Term, first: Term, n: Term, x: Term, sign: int) -> Term:
    return (n < 1).choose(zeroth, series.upward(zeroth, first, x.lift(1), n - 1, x, sign)[1])


def _reflect_x(order: Term, x: Term, value: Term) -> Term:
    """Extend f(|x|) to x < 0, where f is x**order times an even function."""
    return ((x < 0) & ~is_integer(order)).choose(math.nan, _signed(order, x < 0, value))


def _signed(n: Term, applies: Term, value: Term) -> Term:
    return (applies & is_odd(n)).choose(-value, value)


def _is_natural(order: Term, limit: int = series.MAX_STEPS) -> Term:
    return is_integer(order) & (order >= 0) & (order <= limit)


def _series_limit(order: Term) -> float:
    """An upper bound on the x at which J's power series is used, to fix its length for a constant order."""
    return next((n for n in range(1, _MAX_BY_SERIES) if order.is_constant(n)), _MAX_BY_SERIES)


def _plus_half(order: Term) -> Term:
    is_inexact: Term = (abs(order) >= 2 ** (precision_of(order).bits - 1)) & (abs(order) < math.inf)
    return is_inexact.choose(math.nan, order + 0.5)


def _are_numbers(order: Term, x: Term) -> Term:
    return order.apply(Op.IS_NUMBER) & x.apply(Op.IS_NUMBER)


def _spherical_factor(x: Term) -> Term:
    return x.apply(Op.RSQRT) * math.sqrt(math.pi / 2)


def _sine_and_cosine(x: Term) -> tuple[Term, Term]:
    """sin(x) and cos(x), kept finite at infinity so that dividing them by x gives 0."""
    angle = x.apply(Op.MIN, precision_of(x).largest)
    return angle.apply(Op.SIN), angle.apply(Op.COS)
