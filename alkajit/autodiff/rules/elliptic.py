"""Derivatives of elliptic integrals, and of Lambert's W.

Each is a moment: an integral of sin(t)**(2 i) / (1 - n sin(t)**2)**p / (1 - m sin(t)**2)**(k/2). So are the
derivatives by n and m. Written in F, E and Pi, those would cancel near n = 0, m = 0, n = m and t = 0.
"""

import math

from alkajit.ir import Op, Term
from .toolkit import Partial, Rule, series

_SERIES_BELOW = 0.125
_SERIES_TERMS = 22
_OF_K = [math.pi / 2 * (math.comb(2 * j, j) / 4**j) ** 2 for j in range(_SERIES_TERMS)]


def _complete_first(value: Term, m: Term) -> Term:
    near_zero = series(m, [j * term for j, term in enumerate(_OF_K)][1:])
    return abs(m).below(_SERIES_BELOW).choose(near_zero, (m.apply(Op.ELLIPTIC_E) / (1 - m) - value) / (2 * m))


def _complete_second(value: Term, m: Term) -> Term:
    near_zero = series(m, [j * term / (1 - 2 * j) for j, term in enumerate(_OF_K)][1:])
    return abs(m).below(_SERIES_BELOW).choose(near_zero, (value - m.apply(Op.ELLIPTIC_K)) / (2 * m))


def _by_n(op: Op) -> Partial:
    return lambda r, i, p, k, *rest: p * (i + 1).apply(op, p + 1, k, *rest)


def _by_m(op: Op) -> Partial:
    return lambda r, i, p, k, *rest: k * 0.5 * (i + 1).apply(op, p, k + 2, *rest)


def _integrand(_: Term, i: Term, p: Term, k: Term, n: Term, angle: Term, m: Term) -> Term:
    sine, cosine = angle.apply(Op.SIN), angle.apply(Op.COS)
    of_n, of_m = (cosine * cosine + (1 - weight) * sine * sine for weight in (n, m))
    powers = [(sine, 2 * i), (of_n, -p), (of_m.apply(Op.SQRT), -k)]
    first, *others = (base.apply(Op.POW, power) for base, power in powers if not power.is_constant(0))
    return math.prod(others, start=first)


def _as_moment(partials: Rule, *constants: int) -> Rule:
    """Specialise the general moment integral's derivative rule, by fixing its first operands."""

    def bound(partial: Partial | None) -> Partial:
        assert partial
        return lambda r, *operands: partial(r, *map(r.lift, constants), *operands)

    return tuple(map(bound, partials[len(constants) :]))


def _lambert(value: Term, x: Term) -> Term:
    return abs(value).below(0.5).choose((-value).apply(Op.EXP), value / x) / (1 + value)


_COMPLETE: Rule = (None, None, None, _by_n(Op.COMPLETE_MOMENT), _by_m(Op.COMPLETE_MOMENT))
_INCOMPLETE: Rule = (None, None, None, _by_n(Op.ELLIPTIC_MOMENT), _integrand, _by_m(Op.ELLIPTIC_MOMENT))

RULES: dict[Op, Rule] = {
    Op.ELLIPTIC_K: (_complete_first,),
    Op.ELLIPTIC_E: (_complete_second,),
    Op.ELLIPTIC_PI: _as_moment(_COMPLETE, 0, 1, 1),
    Op.INCOMPLETE_F: _as_moment(_INCOMPLETE, 0, 0, 1, 0),
    Op.INCOMPLETE_E: _as_moment(_INCOMPLETE, 0, 0, -1, 0),
    Op.INCOMPLETE_PI: _as_moment(_INCOMPLETE, 0, 1, 1),
    Op.COMPLETE_MOMENT: _COMPLETE,
    Op.ELLIPTIC_MOMENT: _INCOMPLETE,
    Op.LAMBERT_W: (_lambert,),
    Op.LAMBERT_W_LOWER: (_lambert,),
}
