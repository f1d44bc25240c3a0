"""Legendre and Chebyshev polynomials and spherical harmonics, by recurrence in the degree (DLMF 18.9).

Normalized to 1 at x = 1, each family has p[k + 1] = (1 + c(k)) x p[k] - c(k) p[k - 1], with its own c.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from alkajit.ir import Op, Term
from .integers import is_integer, is_odd, reflected_degree
from .recurrences import Scaled, is_count, is_short, repeat
from .toolkit import cases, mul_add

_Function = Callable[[Term], Term]


class _Argument(NamedTuple):
    """An argument x, prepared for the recurrence. For |x| > 1/2 it uses Reinsch's stable modification."""

    is_negative: Term
    is_outer: Term  # if so, the second state is p[k] - p[k - 1], and else -p[k - 1]
    offset: Term  # |x| - 1 if it is outer, and else |x|

    @classmethod
    def of(cls, x: Term, from_one: Term | None = None) -> "_Argument":
        is_outer = abs(x) > 0.5
        return cls(x < 0, is_outer, is_outer.choose(from_one or abs(x) - 1, abs(x)))

    def step(self, c: _Function) -> Callable[..., list[Term]]:
        def step(k: Term, value: Term, other: Term) -> list[Term]:
            change = mul_add((1 + c(k)) * self.offset, value, c(k) * other)
            return [self.is_outer.choose(value + change, change), self.is_outer.choose(change, -value)]

        return step

    def polynomial(self, n: Term, c: _Function, other: Term) -> Term:
        value = repeat(n, [n.lift(1), other], self.step(c))[0]
        return self.signed(n, value, is_count(n))

    def signed(self, n: Term, value: Term, is_valid: Term) -> Term:
        is_valid &= self.offset.apply(Op.IS_NUMBER)
        return is_valid.choose((self.is_negative & is_odd(n)).choose(-value, value), math.nan)


def chebyshev_first(n: Term, x: Term) -> Term:
    return _Argument.of(x).polynomial(abs(n), lambda k: (k > 0).choose(1, 0), n.lift(0))


def chebyshev_second(n: Term, x: Term) -> Term:
    """U_n(x): the recurrence of T_n, started from 0 and 1."""
    point = _Argument.of(x)
    value = point.polynomial(abs(n + 1) - 1, lambda k: k.lift(1), point.is_outer.choose(1, 0))
    is_valid = is_integer(n) & x.apply(Op.IS_NUMBER)
    return cases((~is_valid, math.nan), (n.equals(-1), 0), (n < 0, -value), otherwise=value)


def legendre(n: Term, x: Term) -> Term:
    return _Argument.of(x).polynomial(reflected_degree(n), _ultraspherical(n.lift(0)), n.lift(0))


def associated(n: Term, m: Term, x: Term) -> Term:
    """The associated Legendre function P(n, m, x). NaN where it is imaginary: for odd m and |x| > 1."""
    n, point = reflected_degree(n), _Argument.of(x)
    square = abs((1 - x) * (1 + x))
    sine = (abs(x) > 2**30).choose(abs(x), square.apply(Op.SQRT))
    value = _ferrers(n, abs(m), point, x, sine, lambda weight: (m < 0).choose(1, -weight))
    value = (abs(m) > n).choose((m < 0).choose(math.nan, 0), value)
    outside = is_odd(m).choose(math.nan, is_odd(m * 0.5).choose(-value, value))
    value = ((abs(x) > 1) & (m <= n)).choose(outside, value)
    return point.signed(n - m, value, is_count(n) & is_integer(m))


def harmonic_amplitude(n: Term, m: Term, angle: Term) -> Term:
    """The spherical harmonic Ynm at a polar angle, without its factor exp(i m phi)."""
    sine, cosine = abs(angle.apply(Op.SIN)), angle.apply(Op.COS)
    point = _Argument.of(cosine, -(sine * sine) / (1 + abs(cosine)))
    sign, norm = (m < 0).choose(1, -1), ((2 * n + 1) * (0.25 / math.pi)).apply(Op.SQRT)
    value = _ferrers(n, abs(m), point, cosine, sine, lambda weight: sign * weight.apply(Op.SQRT), norm)
    is_valid = is_count(n) & is_integer(m)
    return point.signed(n - m, (abs(m) > n).choose(0, value), is_valid)


def _ultraspherical(m: Term) -> _Function:
    return lambda k: k / (k + (2 * m + 1))


def _ferrers(
    n: Term, m: Term, point: _Argument, x: Term, sine: Term, weigh: _Function, norm: Term | float = 1
) -> Term:
    """The Ferrers function P(n, -m, x), times `norm` and the product of weigh((n + k + 1)(n - k)), k < m.

    P(n, -m, x) is sine**m/(2**m m!) times an ultraspherical polynomial that is 1 at 1 (DLMF 18.11.1).
    """

    def factor(k: Term) -> Term:
        return weigh((n + k + 1) * (n - k)) / (2 * k + 2) * sine

    # The power would multiply the sine's rounding by m.
    residual = (-x).apply(Op.FMA, x, (-sine).apply(Op.FMA, sine, 1))
    start = point.is_outer.choose(1, mul_add(m * 0.5, residual / (sine * sine), 1)) * norm
    step, zero = point.step(_ultraspherical(m)), n.lift(0)
    if is_short(n) and is_short(m):  # no intermediate value needs rescaling
        (start,) = repeat(m, [start], lambda k, value: [value * factor(k)])
        return start * repeat(n - m, [n.lift(1), zero], step)[0]
    return Scaled.of(start).recur(n - m, zero, step).times((m <= n).choose(m, 0), factor).value
