"""Bessel functions of any real order. Reflections (DLMF 10.4, 10.27) leave a weighted sum of the two kinds.

The weights go into the methods, so that a small one can still save a result from overflow.
"""

import math

from alkajit.ir import Op, Term
from . import bessel_large as large
from . import bessel_low as low
from . import bessel_moderate as moderate
from . import bessel_series as series
from .half_turns import cospi, sinpi
from .integers import is_odd, is_whole
from .toolkit import cases, precision_of, with_sign_of

_MOST_BY_SERIES = 10  # up to this order, the series of J barely cancels before the turning point


def j(order: Term, x: Term) -> Term:
    count, size = abs(order), abs(x)
    is_carried = _is_small_count(count) & (size >= count)
    whole = is_carried.choose(
        _from_low_orders(low.j0(size), low.j1(size), count, size, -1),
        series.first_kind(count, x.lift(0), size, x.lift(1), -1, _reach(count)),
    )
    value = (is_carried | _is_small_count(count, _MOST_BY_SERIES)).choose(
        _signed(count, order < 0, whole), _cylinder(order, size, is_second=False)
    )
    return _on_both_sides(order, x, value)


def y(order: Term, x: Term) -> Term:
    count = abs(order)
    carried = moderate.overflowed(_from_low_orders(low.y0(x), low.y1(x), count, x, -1), x)
    return _is_small_count(count).choose(
        _signed(count, order < 0, carried), _cylinder(order, x, is_second=True)
    )


def i(order: Term, x: Term) -> Term:
    count, size = abs(order), abs(x)
    of_k = (order < 0).choose(sinpi(count) * (2 / math.pi), 0)
    value = cases(
        (~_are_numbers(order, x), math.nan),
        (size.equals(0), _at_zero(count, x.lift(1), of_k)),
        (size.equals(math.inf), (count < math.inf).choose(math.inf, math.nan)),
        (count.equals(math.inf), (order > 0).choose(0, math.nan)),
        otherwise=count.apply(Op.MODIFIED_CYLINDER, size, 1, of_k),
    )
    return _on_both_sides(order, x, value)


def k(order: Term, x: Term) -> Term:
    count = abs(order)
    general = cases(
        (~(_are_numbers(order, x) & (x >= 0)), math.nan),
        (x.equals(math.inf), (count < math.inf).choose(0, math.nan)),
        (x.equals(0) | count.equals(math.inf), math.inf),
        otherwise=count.apply(Op.MODIFIED_CYLINDER, x, 0, 1),
    )
    whole = _from_low_orders(low.k0(x), low.k1(x), count, abs(x), 1)
    return _is_small_count(count).choose(whole, general)


def spherical_j(order: Term, x: Term) -> Term:
    size = abs(x)
    sine, cosine = _sine_and_cosine(size)
    whole = series.upward(cosine / size, sine / size, x.lift(0.5), order, size, -1)[1]
    by_series = series.first_kind(
        abs(order) + 1, x.lift(-0.5), size, _spherical_factor(size), -1, _reach(order)
    )
    value = cases(
        (_is_small_count(order) & (size > order), whole),
        (_is_small_count(order, _MOST_BY_SERIES), size.equals(0).choose((order < 1).choose(1, 0), by_series)),
        otherwise=_cylinder(_plus_half(order), size, is_second=False, is_spherical=True),
    )
    return _on_both_sides(order, x, value)


def spherical_y(order: Term, x: Term) -> Term:
    size = abs(x)
    (sine, cosine), inverse = _sine_and_cosine(size), 1 / size
    carried = series.upward(sine * inverse, -cosine * inverse, x.lift(0.5), order, size, -1)[1]
    whole = moderate.overflowed(carried, size)
    general = _cylinder(_plus_half(order), size, is_second=True, is_spherical=True)
    value = _on_both_sides(order, x, _is_small_count(order).choose(whole, general))
    return with_sign_of(x, value)


def cylinder(order: Term, x: Term, of_j: Term, of_y: Term) -> Term:
    """A weighted sum of J and Y. The order is not negative, x is positive, and both are finite."""
    is_moderate: Term = order < precision_of(x).pick(*large.LEAST_ORDER)
    return is_moderate.choose(moderate.cylinder(order, x, of_j, of_y), large.cylinder(order, x, of_j, of_y))


def modified_cylinder(order: Term, x: Term, of_i: Term, of_k: Term) -> Term:
    """As `cylinder`, of I and K."""
    reach = precision_of(x).pick(*large.LEAST_EXPONENT)
    is_moderate: Term = (order < reach) & (x * x < reach**2 - order * order)
    return is_moderate.choose(
        moderate.modified(order, x, of_i, of_k, reach), large.modified(order, x, of_i, of_k)
    )


def _cylinder(order: Term, x: Term, *, is_second: bool, is_spherical: bool = False) -> Term:
    count, is_reflected = abs(order), order < 0
    cosine, sine = is_reflected.choose(cospi(count), 1), is_reflected.choose(sinpi(count), 0)
    of_j, of_y = (sine, cosine) if is_second else (cosine, -sine)
    weights = [
        moderate.weighted(one, one * _spherical_factor(x)) if is_spherical else one for one in (of_j, of_y)
    ]
    return cases(
        (~(_are_numbers(order, x) & (x >= 0) & (order > -math.inf)), math.nan),
        (x.equals(0), _at_zero(count - 0.5 if is_spherical else count, of_j, -of_y)),
        (count.equals(math.inf), (x < math.inf).choose(-math.inf, math.nan) if is_second else 0),
        (x.equals(math.inf), 0),
        otherwise=count.apply(Op.CYLINDER, x, *weights),
    )


def _at_zero(power: Term, of_regular: Term, of_singular: Term) -> Term:
    regular = cases((power > 0, 0), (power < 0, math.inf), otherwise=1)
    return of_singular.equals(0).choose(of_regular * regular, of_singular * math.inf)


def _from_low_orders(zeroth: Term, first: Term, count: Term, x: Term, sign: int) -> Term:
    return (count < 1).choose(zeroth, series.upward(zeroth, first, x.lift(1), count - 1, x, sign)[1])


def _on_both_sides(order: Term, x: Term, value: Term) -> Term:
    """From the value at |x| of a function that is x**order times an even one."""
    return ((x < 0) & ~is_whole(order)).choose(math.nan, _signed(order, x < 0, value))


def _signed(count: Term, applies: Term, value: Term) -> Term:
    return (applies & is_odd(count)).choose(-value, value)


def _is_small_count(order: Term, most: int = series.MOST_STEPS) -> Term:
    return is_whole(order) & (order >= 0) & (order <= most)


def _reach(order: Term) -> float:
    """Of the series, which only a constant order uses."""
    return next((n for n in range(1, _MOST_BY_SERIES) if order.is_constant(n)), _MOST_BY_SERIES)


def _plus_half(order: Term) -> Term:
    is_lost: Term = (abs(order) >= 2 ** (precision_of(order).bits - 1)) & (abs(order) < math.inf)
    return is_lost.choose(math.nan, order + 0.5)


def _are_numbers(order: Term, x: Term) -> Term:
    return order.apply(Op.IS_NUMBER) & x.apply(Op.IS_NUMBER)


def _spherical_factor(x: Term) -> Term:
    return x.apply(Op.RSQRT) * math.sqrt(math.pi / 2)


def _sine_and_cosine(x: Term) -> tuple[Term, Term]:
    """Finite at infinity, where they are then divided by it."""
    angle = x.apply(Op.MIN, precision_of(x).largest)
    return angle.apply(Op.SIN), angle.apply(Op.COS)
