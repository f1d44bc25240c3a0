"""The Hurwitz zeta function (DLMF 25.11), and those built on it: polygamma, eta and harmonic numbers."""

import math
from collections.abc import Callable

from alkajit.ir import Op, Term
from . import stirling
from .euler_maclaurin import integer_power, min_a, small_integer, term_count
from .integers import is_integer, is_pole, nearest_integer, parity
from .toolkit import bounded, cases, iterate, mul_add, precision_of, with_sign_of

_MAX_POWERS = 1100  # a longer sum that is still short of `min_a` overflows


def zeta(s: Term, a: Term) -> Term:
    value = _reflect_a(s, a, lambda a: s.apply(Op.HURWITZ_RIGHT, a))
    return cases((s.equals(0), 0.5 - a), (s.equals(1) & a.apply(Op.IS_NUMBER), math.inf), otherwise=value)


def zeta_right(s: Term, a: Term) -> Term:
    """zeta(s, a) for a >= 0, by Euler-Maclaurin summation or, for s < 0 and small a, from zeta(s)."""
    if exponent := small_integer(s):
        first, second = _halves(1 / a, exponent)
    else:
        first = second = a.apply(Op.POW, s * -0.5)
    integer, frac = nearest_integer(a)
    from_riemann = s.apply(Op.ZETA) - s.apply(Op.POWER_SUM, frac, integer - 1)
    return cases(
        ((s < 0) & (a < min_a(s)), from_riemann),
        (s.equals(math.inf), a.apply(Op.POW, -s)),
        otherwise=_unscaled(s, a, first, second),
    )


def polygamma(n: Term, x: Term) -> Term:
    s = n + 1

    def magnitude(x: Term) -> Term:
        """n! zeta(n + 1, x). The factorial is merged into the power, since either alone may overflow."""
        if exponent := small_integer(s):
            first, second = _halves(1 / x, exponent)
            return _unscaled(s, x, first, second * math.factorial(exponent - 1))
        is_small = s < precision_of(n).pick(170, 34)
        large = (stirling.correction(s).apply(Op.EXP) * (2 * math.pi / s).apply(Op.SQRT)).apply(Op.SQRT)
        base = is_small.choose(x, x * (math.e / s))
        root = base.apply(Op.POW, s * -0.5) * is_small.choose(s.apply(Op.GAMMA).apply(Op.SQRT), large)
        return _unscaled(s, x, root, root)

    return cases(
        (n.equals(0), x.apply(Op.DIGAMMA)),
        (is_integer(n) & (n > 0), _reflect_a(s, x, magnitude) * parity(s)),
        (n.equals(-1) & (x >= 0), x.apply(Op.LOG_ABS_GAMMA) - math.log(2 * math.pi) / 2),
        otherwise=math.nan,
    )


def eta(s: Term, a: Term) -> Term:
    """The sum of (-1)**k (a + k)**-s over k >= 0. For a < 0, s must be an integer."""
    value = _reflect_a(s, a, lambda a: s.apply(Op.ETA_RIGHT, a), alternates=True)
    return (s.equals(0) & a.apply(Op.IS_NUMBER)).choose(0.5, value)


def eta_right(s: Term, a: Term) -> Term:
    """The alternating sum eta(s, a) for a >= 0, as a difference of two Hurwitz zeta functions."""
    even, odd = (s.apply(Op.HURWITZ_RIGHT, start * 0.5) for start in (a, a + 1))
    halves = even.equals(-math.inf).choose(math.inf, even - odd)
    return cases(
        ((s < 0) & (a * 0.5 < min_a(s)), halves * (-s).apply(Op.EXP2)),
        (a.equals(math.inf) | s.equals(math.inf), a.apply(Op.POW, -s)),
        otherwise=s.apply(Op.ZETA_DIFFERENCE, a, 1, 2),
    )


def harmonic(x: Term, s: Term) -> Term:
    """The generalized harmonic number zeta(s) - zeta(s, x + 1)."""
    # An integer s < 0 makes it a polynomial, which is even or odd about -1/2.
    is_mirrored = is_pole(s) & (s < 0) & (x < -1)
    x = is_mirrored.choose(-1 - x, x)
    integer, frac = nearest_integer(x)
    between = s.apply(Op.ZETA_DIFFERENCE, (x < 0).choose(x + 1, 1), abs(x), 1)
    value = cases(
        (s.equals(0), x),
        (s.equals(1), x.apply(Op.HARMONIC)),
        ((s > 0) & (x > -1), with_sign_of(x, between)),
        ((s < 0) & (x >= -1) & (x < min_a(s)), s.apply(Op.POWER_SUM, frac, integer)),
        otherwise=s.apply(Op.ZETA) - s.apply(Op.HURWITZ, x + 1),
    )
    return is_mirrored.choose(-parity(s) * value, value)


def power_sum(s: Term, frac: Term, integer: Term) -> Term:
    """The harmonic number H(integer + frac, s), for s < 0, |frac| <= 1/2 and integer + frac >= -1."""

    def taylor_step(k: Term, total: Term, weight: Term) -> list[Term]:
        # The weight's last factor cancels zeta's pole, so both must see the same rounded argument.
        at = s + k
        argument = at + 1
        term = argument.equals(1).choose(1, (argument - 1) * argument.apply(Op.ZETA))
        return [mul_add(weight, term, total), weight * -frac / (k + 2) * at, ~at.equals(0)]

    precision = precision_of(s)
    series, _ = iterate(precision.bits + 4, [s.lift(0), frac], taylor_step)  # the Taylor series in frac
    start = cases((frac.equals(0), 0), (s < precision.pick(-250, -60), math.nan), otherwise=series)
    count = bounded(integer, _MAX_POWERS + term_count(s))
    (total,) = iterate(count, [start], lambda k, total: [total + (frac + (k + 1)).apply(Op.POW, -s)])
    stepped_down = start - frac.apply(Op.POW, -s)
    return cases((integer < 0, stepped_down), (integer > _MAX_POWERS, math.inf), otherwise=total)


def _unscaled(s: Term, a: Term, first: Term, second: Term) -> Term:
    """zeta(s, a) from its scaled form. `first * second` is a**-s, which is split to avoid overflow."""
    value = (first * (a + 1)) * (second * s.apply(Op.SCALED_ZETA, a))
    return (a.equals(math.inf) & s.apply(Op.IS_NUMBER)).choose((s > 1).choose(0, -math.inf), value)


def _halves(x: Term, exponent: int) -> tuple[Term, Term]:
    return integer_power(x, exponent // 2), integer_power(x, exponent - exponent // 2)


def _reflect_a(s: Term, a: Term, right: Callable[[Term], Term], alternates: bool = False) -> Term:
    """Extend `right`, a sum of (a + k)**-s for a >= 0, to a < 0 by reflection. s must then be an integer."""
    value = right((a < 0).choose(1 - a, abs(a)))
    sign = -parity(s) if alternates else parity(s)
    integer = a.apply(Op.FLOOR)  # the result is the periodic sum over all k, less that over k < 0
    after, before = a - integer, (integer + 1) - a
    both = (after.equals(before) & (sign < 0)).choose(0, mul_add(sign, right(before), right(after)))
    periodic = (s > 0).choose(both * parity(integer) if alternates else both, 0)
    is_undefined = ~is_integer(s) | (is_pole(a) & (s > 0) & (parity(s) < 0))
    return (a < 0).choose(is_undefined.choose(math.nan, periodic - sign * value), value)
