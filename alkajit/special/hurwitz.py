"""Hurwitz's zeta function (DLMF 25.11), and what is made of it: polygamma, eta and harmonic sums."""

import math
from collections.abc import Callable

from alkajit.ir import Op, Term
from . import stirling
from .euler_maclaurin import far_from, small_whole, term_count, whole_power
from .integers import is_pole, is_whole, nearest_whole, parity
from .toolkit import bounded, cases, iterate, mul_add, precision_of, with_sign_of

_MOST_POWERS = 1100  # after which they overflow, if they are short of `far_from`


def zeta(s: Term, a: Term) -> Term:
    value = _on_both_sides(s, a, lambda a: s.apply(Op.HURWITZ_RIGHT, a))
    return cases((s.equals(0), 0.5 - a), (s.equals(1) & a.apply(Op.IS_NUMBER), math.inf), otherwise=value)


def zeta_right(s: Term, a: Term) -> Term:
    """For a >= 0."""
    if exponent := small_whole(s):
        first, second = _halves(1 / a, exponent)
    else:
        first = second = a.apply(Op.POW, s * -0.5)
    whole, rest = nearest_whole(a)
    stepped = s.apply(Op.ZETA) - s.apply(Op.POWER_SUM, rest, whole - 1)
    return cases(
        ((s < 0) & (a < far_from(s)), stepped),
        (s.equals(math.inf), a.apply(Op.POW, -s)),
        otherwise=_unscaled(s, a, first, second),
    )


def polygamma(n: Term, x: Term) -> Term:
    s = n + 1

    def size(x: Term) -> Term:
        """The factorial goes into the roots, so that neither it nor the power leaves the range alone."""
        if exponent := small_whole(s):
            first, second = _halves(1 / x, exponent)
            return _unscaled(s, x, first, second * math.factorial(exponent - 1))
        is_small = s < precision_of(n).pick(170, 34)
        rest = (stirling.correction(s).apply(Op.EXP) * (2 * math.pi / s).apply(Op.SQRT)).apply(Op.SQRT)
        base = is_small.choose(x, x * (math.e / s))
        root = base.apply(Op.POW, s * -0.5) * is_small.choose(s.apply(Op.GAMMA).apply(Op.SQRT), rest)
        return _unscaled(s, x, root, root)

    return cases(
        (n.equals(0), x.apply(Op.DIGAMMA)),
        (is_whole(n) & (n > 0), _on_both_sides(s, x, size) * parity(s)),
        (n.equals(-1) & (x >= 0), x.apply(Op.LOG_ABS_GAMMA) - math.log(2 * math.pi) / 2),
        otherwise=math.nan,
    )


def eta(s: Term, a: Term) -> Term:
    value = _on_both_sides(s, a, lambda a: s.apply(Op.ETA_RIGHT, a), alternates=True)
    return (s.equals(0) & a.apply(Op.IS_NUMBER)).choose(0.5, value)


def eta_right(s: Term, a: Term) -> Term:
    """For a >= 0."""
    even, odd = (s.apply(Op.HURWITZ_RIGHT, start * 0.5) for start in (a, a + 1))
    halves = even.equals(-math.inf).choose(math.inf, even - odd)
    return cases(
        ((s < 0) & (a * 0.5 < far_from(s)), halves * (-s).apply(Op.EXP2)),
        (a.equals(math.inf) | s.equals(math.inf), a.apply(Op.POW, -s)),
        otherwise=s.apply(Op.ZETA_DIFFERENCE, a, 1, 2),
    )


def harmonic(x: Term, s: Term) -> Term:
    """zeta(s) - zeta(s, x + 1)."""
    # A whole s < 0 makes it a polynomial, which is even or odd about -1/2.
    is_mirrored = is_pole(s) & (s < 0) & (x < -1)
    x = is_mirrored.choose(-1 - x, x)
    whole, rest = nearest_whole(x)
    between = s.apply(Op.ZETA_DIFFERENCE, (x < 0).choose(x + 1, 1), abs(x), 1)
    value = cases(
        (s.equals(0), x),
        (s.equals(1), x.apply(Op.HARMONIC)),
        ((s > 0) & (x > -1), with_sign_of(x, between)),
        ((s < 0) & (x >= -1) & (x < far_from(s)), s.apply(Op.POWER_SUM, rest, whole)),
        otherwise=s.apply(Op.ZETA) - s.apply(Op.HURWITZ, x + 1),
    )
    return is_mirrored.choose(-parity(s) * value, value)


def power_sum(s: Term, rest: Term, whole: Term) -> Term:
    """The harmonic sum up to whole + rest >= -1, for s < 0 and |rest| <= 1/2."""

    def taylor_step(k: Term, total: Term, weight: Term) -> list[Term]:
        # The weight's last factor goes with zeta, whose pole it cancels, and so is rounded as that is.
        at = s + k
        following = at + 1
        term = following.equals(1).choose(1, (following - 1) * following.apply(Op.ZETA))
        return [mul_add(weight, term, total), weight * -rest / (k + 2) * at, ~at.equals(0)]

    precision = precision_of(s)
    series, _ = iterate(precision.bits + 4, [s.lift(0), rest], taylor_step)
    start = cases((rest.equals(0), 0), (s < precision.pick(-250, -60), math.nan), otherwise=series)

    def add_power(k: Term, total: Term) -> list[Term]:
        return [total + (rest + (k + 1)).apply(Op.POW, -s)]

    (total,) = iterate(bounded(whole, _MOST_POWERS + term_count(s)), [start], add_power)
    return cases(
        (whole < 0, start - rest.apply(Op.POW, -s)), (whole > _MOST_POWERS, math.inf), otherwise=total
    )


def _unscaled(s: Term, a: Term, first: Term, second: Term) -> Term:
    """zeta(s, a), given two factors of a**-s."""
    value = (first * (a + 1)) * (second * s.apply(Op.SCALED_ZETA, a))
    return (a.equals(math.inf) & s.apply(Op.IS_NUMBER)).choose((s > 1).choose(0, -math.inf), value)


def _halves(x: Term, exponent: int) -> tuple[Term, Term]:
    return whole_power(x, exponent // 2), whole_power(x, exponent - exponent // 2)


def _on_both_sides(s: Term, a: Term, right: Callable[[Term], Term], alternates: bool = False) -> Term:
    """For a < 0 and a whole s, the sum is one over all whole k, which is periodic, less that over k < 0."""
    value = right((a < 0).choose(1 - a, abs(a)))
    sign = -parity(s) if alternates else parity(s)
    whole = a.apply(Op.FLOOR)
    after, before = a - whole, (whole + 1) - a
    both = (after.equals(before) & (sign < 0)).choose(0, mul_add(sign, right(before), right(after)))
    periodic = (s > 0).choose(both * parity(whole) if alternates else both, 0)
    is_undefined = ~is_whole(s) | (is_pole(a) & (s > 0) & (parity(s) < 0))
    return (a < 0).choose(is_undefined.choose(math.nan, periodic - sign * value), value)
