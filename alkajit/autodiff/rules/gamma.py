"""Derivatives of the functions related to gamma, and of zeta functions.

A ratio of gamma functions is 0 at a pole of its denominator, where the digamma function is infinite. So
to the left, the denominator is reflected (DLMF 5.5.3): 1/gamma(x) is gamma(1 - x) sin(pi x)/pi.
"""

import math

from alkajit.ir import Op, Term
from .toolkit import Rule, is_zero, pi, refused, series, weighted

_REFLECTED_BELOW = 0.25
_POLYLOG_TERMS = 10


def _digamma_diff(x: Term, gap: Term, end: Term) -> Term:
    """digamma(end) - digamma(x) for end = x + gap, without cancellation at a small gap if x, end > 0."""
    is_back = gap.below(0)
    first, length = is_back.choose(end, x), is_back.choose(-gap, gap)
    change = x.lift(1).apply(Op.ZETA_DIFFERENCE, first, length, 1)
    is_short = (4 * length).below(first)
    return is_short.choose(is_back.choose(-change, change), end.apply(Op.DIGAMMA) - x.apply(Op.DIGAMMA))


def _by_denominator(ratio: Term, x: Term, reflected: Term) -> Term:
    """The derivative by x of `ratio` = c/gamma(x), with c held fixed. `reflected` is c*gamma(1 - x)."""
    is_left = x.below(_REFLECTED_BELOW)
    digamma = is_left.choose(1 - x, x).apply(Op.DIGAMMA)
    return is_left.choose(reflected * x.apply(Op.COSPI), 0) - ratio * digamma


def _by_shift(ratio: Term, x: Term, gap: Term, end: Term, reflected: Term, both_reflected: Term) -> Term:
    """The derivative by x of `ratio` = c*gamma(x + gap)/gamma(x) at a fixed gap. `end` is x + gap."""
    is_left = x.below(_REFLECTED_BELOW) & end.below(_REFLECTED_BELOW)
    is_across = x.below(_REFLECTED_BELOW) & x.lift(_REFLECTED_BELOW / 2).below(gap)
    change = _digamma_diff(is_left.choose(1 - x, x), is_left.choose(-gap, gap), is_left.choose(1 - end, end))
    above, below = gap.apply(Op.SINPI), end.apply(Op.SINPI)
    of_sines = is_zero(abs(above) + abs(below)).choose(0, both_reflected * pi(x) * above / below / below)
    across = ratio * end.apply(Op.DIGAMMA) + _by_denominator(ratio, x, reflected)
    return (is_across & ~is_left).choose(across, ratio * change + is_left.choose(of_sines, 0))


def _rising_by_start(value: Term, x: Term, k: Term, end: Term) -> Term:
    reflected = end.apply(Op.GAMMA) * (1 - x).apply(Op.GAMMA)
    return _by_shift(value, x, k, end, reflected, (1 - end).apply(Op.RISING, k))


def _falling_by_count(value: Term, x: Term, k: Term) -> Term:
    right = (x + 1).apply(Op.GAMMA) * (k - x).apply(Op.GAMMA)
    left = -(-x).apply(Op.RISING, k) * pi(x) / x.apply(Op.SINPI)
    return -_by_denominator(value, x - k + 1, x.below(-1).choose(left, right))


def _binomial_by_top(value: Term, n: Term, k: Term) -> Term:
    reflected = (n + 1).apply(Op.BETA, k - n)
    return _by_shift(value, n - k + 1, k, n + 1, reflected, (k - n - 1).apply(Op.BINOMIAL, k))


def _binomial_by_count(value: Term, n: Term, k: Term) -> Term:
    own, other = (_by_denominator(value, j + 1, (n + 1).apply(Op.BETA, -j)) for j in (k, n - k))
    return own - other


def _beta_by_first(value: Term, x: Term, y: Term) -> Term:
    total = x + y
    reflected = x.apply(Op.BETA, 1 - total) * pi(x) / y.apply(Op.SINPI)
    return _by_shift(value, total, -y, x, reflected, y.apply(Op.BETA, 1 - total))


def _catalan(value: Term, n: Term) -> Term:
    reflected = (2 * n).apply(Op.EXP2) * math.sqrt(math.pi) / (-1 - n).apply(Op.RISING, 1.5)
    rest = value * ((n + 0.5).apply(Op.DIGAMMA) + math.log(4))
    return rest + _by_denominator(value, n + 2, reflected / n.apply(Op.COSPI))


def _multigamma(value: Term, x: Term, p: Term) -> Term:
    """The multivariate gamma function's derivative by x."""

    def run(end: Term, count: Term) -> Term:  # sums the digammas of a run in steps of 1, in closed form
        first = end - count
        total = count * (end.apply(Op.DIGAMMA) - 1) + (first - 1) * _digamma_diff(first, count, end)
        return count.equals(0).choose(0, total)

    half = (p * 0.5).apply(Op.FLOOR)
    return value * (run(x + 1, p - half) + run(x + 0.5, half))


def _minus_zeta_by_shift(s: Term, a: Term) -> Term:
    """s*zeta(s + 1, a), which is minus the derivative of the Hurwitz zeta function by a."""
    order = s + 1  # the factor s cancels a pole, so it must share this rounding
    return order.equals(1).choose(1, (order - 1) * order.apply(Op.HURWITZ, a))


def _polylog(_: Term, s: Term, z: Term) -> Term:
    near_zero = series(z, [s.lift(k + 1).apply(Op.POW, 1 - s) for k in range(_POLYLOG_TERMS)])
    is_near = abs(z).below((s.apply(Op.MIN, 1) - 8).apply(Op.EXP2))
    return is_near.choose(near_zero, (s - 1).apply(Op.POLYLOG, z) / z)


RULES: dict[Op, Rule] = {
    Op.SINPI: (lambda r, x: x.apply(Op.COSPI) * pi(x),),
    Op.COSPI: (lambda r, x: -x.apply(Op.SINPI) * pi(x),),
    Op.LOG_ABS_GAMMA: (lambda r, x: x.apply(Op.DIGAMMA),),
    Op.DIGAMMA: (lambda r, x: x.lift(1).apply(Op.POLYGAMMA, x),),
    Op.POLYGAMMA: (refused("polygamma", "order"), lambda r, n, x: (n + 1).apply(Op.POLYGAMMA, x)),
    Op.MULTIGAMMA: (_multigamma, refused("multigamma", "dimension")),
    Op.BETA: (_beta_by_first, lambda r, x, y: _beta_by_first(r, y, x)),
    Op.BINOMIAL: (_binomial_by_top, _binomial_by_count),
    Op.RISING: (
        lambda r, x, k: _rising_by_start(r, x, k, x + k),
        lambda r, x, k: r * (x + k).apply(Op.DIGAMMA),
    ),
    Op.FALLING: (lambda r, x, k: _rising_by_start(r, x - k + 1, k, x + 1), _falling_by_count),
    Op.CATALAN: (_catalan,),
    Op.DOUBLE_FACTORIAL: (refused("factorial2", "integer argument"),),
    Op.HARMONIC: (lambda r, x: x.lift(1).apply(Op.POLYGAMMA, x + 1),),
    Op.HARMONIC_OF_ORDER: (lambda r, x, s: _minus_zeta_by_shift(s, x + 1), refused("harmonic", "order")),
    Op.ZETA: (refused("zeta", "exponent s"),),
    Op.HURWITZ: (refused("zeta", "exponent s"), lambda r, s, a: -_minus_zeta_by_shift(s, a)),
    Op.ETA: (refused("dirichlet_eta", "exponent s"),),
    Op.HURWITZ_ETA: (
        refused("dirichlet_eta", "exponent s"),
        lambda r, s, a: weighted(-s, (s + 1).apply(Op.HURWITZ_ETA, a)),
    ),
    # As `_digamma_diff` applies it: its order is constant, and its stride is 1.
    Op.ZETA_DIFFERENCE: (
        None,
        lambda r, s, a, gap, stride: -s * (s + 1).apply(Op.ZETA_DIFFERENCE, a, gap, stride),
        lambda r, s, a, gap, _: _minus_zeta_by_shift(s, a + gap),
    ),
    Op.POLYLOG: (refused("polylog", "order"), _polylog),
}
