"""Hermite, Laguerre, Gegenbauer and Jacobi polynomials, by rescaled three-term recurrences (DLMF 18)."""

import functools
import math
from typing import NamedTuple

from alkajit.ir import Op, Term
from .integers import is_odd
from .recurrences import Scaled, is_count
from .rodrigues import Compensated, solve
from .toolkit import cases, iterate, mul_add, precision_of

_LARGE = 2**8
_LEVELS = 40


class _ScaledArgument(NamedTuple):
    """A polynomial's argument, divided by a power of two if large, so that the recurrence cannot overflow."""

    x: Term  # divided by the scale
    scale: Term
    inverse: Term

    @classmethod
    def of(cls, x: Term) -> "_ScaledArgument":
        is_infinite = abs(x).equals(math.inf)
        exponent = mul_add(abs(x).apply(Op.LOG), 1 / math.log(2), -0.5).apply(Op.FLOOR)
        scale = cases((is_infinite, math.inf), (abs(x) > _LARGE, exponent.apply(Op.EXP2)), otherwise=1)
        return cls(is_infinite.choose((x < 0).choose(-1, 1), x * (1 / scale)), scale, 1 / scale)

    def restored(self, value: Scaled, degree: Term) -> Scaled:
        return value.times((self.scale > 1).choose(degree, 0), lambda _: self.scale)


def hermite(n: Term, x: Term, factor: int = 2) -> Term:
    """H_n(x) for n >= -2, or He_n(x) if the `factor` of the recurrence is 1."""
    split = _ScaledArgument.of(x)
    p_factor, q_factor = split.x * factor, split.inverse * split.inverse * -factor
    value = Scaled.of(n.lift(1)).recur(n, 0, lambda k, p, q: [mul_add(p_factor, p, k * q_factor * q), p])
    ratio = math.sqrt(2 / factor)
    first, second = _hermite_below_zero(x * (1 / ratio))
    below = n.equals(-1).choose(first * ratio, second * (2 / factor))
    return (n.equals(-1) | n.equals(-2)).choose(below, _checked(split.restored(value, n).value, n, x))


hermite_probabilists = functools.partial(hermite, factor=1)


def _hermite_below_zero(x: Term) -> tuple[Term, Term]:
    """H_-1(x) and H_-2(x), which derivatives at degree 0 need: by erfc, or a continued fraction for x > 3."""
    first = (x * x).apply(Op.EXP) * x.apply(Op.ERFC) * (math.sqrt(math.pi) / 2)
    (ratio,) = iterate(_LEVELS, [x.lift(0)], lambda k, ratio: [0.5 / mul_add(_LEVELS + 1 - k, ratio, x)])
    far, is_far = 0.5 / (x + ratio), x > 3
    return is_far.choose(far, first), is_far.choose(far * ratio, mul_add(-x, first, 0.5))


def laguerre(n: Term, a: Term, x: Term) -> Term:
    is_reflected = (n < 0) & a.equals(0)
    start = Scaled(*map(is_reflected.choose, Scaled.exp(x), (1, 0)))
    degree, y = is_reflected.choose(-1 - n, n), is_reflected.choose(-x, x)
    zeros = _if_up_to(degree, -Compensated.of(a))
    rest, split, inner = degree - zeros, _ScaledArgument.of(y), a + 2 * zeros
    one = Compensated.of(split.inverse)
    first = (Compensated.of(inner) + 1) * split.inverse + -split.x, one
    value = solve(start, rest, first, (one * -split.x, None), inner < -1)
    value = split.restored(value, rest).times(zeros, lambda k: -y / (rest + k + 1))
    # For huge x the exponential dominates, and its scaled form has no digits left.
    is_far = is_reflected & (abs(x) > precision_of(x).pick(1e12, 1e7))
    return _checked(is_far.choose(x.apply(Op.EXP), value.value), degree, x, a, vanishes=n + a > -1)


def jacobi(n: Term, a: Term, b: Term, x: Term) -> Term:
    split = _ScaledArgument.of(x)
    y = Compensated.of(split.x)
    above, below = (y + split.inverse) * 0.5, (y + -split.inverse) * 0.5
    value, degree = _jacobi(n, Compensated.of(a), Compensated.of(b), y, split.inverse, above, below)
    return _checked(split.restored(value, degree).value, n, x, a, b, vanishes=n + a > -1)


def gegenbauer(n: Term, a: Term, x: Term) -> Term:
    """C(n, a, x), from the Jacobi polynomial at 2 x**2 - 1 (DLMF 18.7.15, 18.7.16), so no a is singular."""
    split, half, odd = _ScaledArgument.of(x), (n * 0.5).apply(Op.FLOOR), is_odd(n).choose(1, 0)
    y = Compensated.of(split.x)
    above, below = y * y, (y + -split.inverse) * (y + split.inverse)
    parameters = Compensated.of(a) + -0.5, Compensated.of(odd - 0.5)
    value, degree = _jacobi(half, *parameters, above + below, split.inverse * split.inverse, above, below)

    def factor(k: Term) -> Term:
        """(a + k)/(k + 1/2), rearranged for large k, where the roundings of a + k would accumulate."""
        is_late = k > abs(a) + 32
        return (a + is_late.choose(-0.5, k)) / (k + 0.5) + is_late.choose(1, 0)

    value = value.times(half + odd, factor).times(odd, lambda _: split.x)
    result = value.mantissa.equals(0).choose(0, split.restored(value, 2 * degree + odd).value)
    return _checked(result, n, x, a, vanishes=n < 0)


def _jacobi(
    n: Term, a: Compensated, b: Compensated, x: Compensated, one: Term, above: Compensated, below: Compensated
) -> tuple[Scaled, Term]:
    """The Jacobi polynomial and its actual degree. x, `one`, (x + 1)/2 and (x - 1)/2 come equally scaled."""
    # Negative integer parameters lower the degree, or put multiple zeros at the ends.
    degree = _if_up_to(n, -(a + b + (n + 1)), otherwise=n)
    right = _if_up_to(degree, -a)
    left = _if_up_to(degree - right, -b)
    rest, a_above, b_above = degree - right - left, a + (2 * right + 1), b + (2 * left + 1)
    is_near_end = (abs(x.rounded) > 0.5 * one) & (abs(x.rounded) < 2 * one)
    total, product = a_above + b_above, above * below
    offset = (a_above * above + b_above * below).where(
        is_near_end, (total * x + (a + -b + 2 * (right - left)) * one) * 0.5
    )
    is_unstable = (a_above.rounded <= 0) | (b_above.rounded <= 0)
    value = solve(Scaled.of(n.lift(1)), rest, (offset, x), ((total + rest) * product, product), is_unstable)

    def ratio(parameter: Compensated, k: Term) -> Term:
        return (parameter + (k + 1)).value / (k + 1)

    value = value.times(left, lambda k: ratio(a + 2 * right, rest + k) * above.rounded)
    value = value.times(right, lambda k: ratio(b, rest + left + k) * below.rounded)
    return value.times(n - degree, lambda k: ratio(a, degree + k)), degree


def _if_up_to(n: Term, count: Compensated, otherwise: Term | float = 0) -> Term:
    """`count` if it is exactly an integer from 0 to n, or else `otherwise`."""
    is_within = is_count(count.rounded) & (count.rounded <= n) & count.error.equals(0)
    return is_within.choose(count.rounded, otherwise)


def _checked(value: Term, n: Term, x: Term, *parameters: Term, vanishes: Term | None = None) -> Term:
    """`value`, or NaN for invalid arguments. A negative degree gives 0 where `vanishes`, for derivatives."""
    is_valid = x.apply(Op.IS_NUMBER)
    for parameter in parameters:
        is_valid &= abs(parameter) <= precision_of(x).pick(1e99, 1e9)
    beyond = (vanishes & is_count(-n)).choose(0, math.nan) if vanishes else math.nan
    return is_valid.choose(is_count(n).choose(value, beyond), math.nan)
