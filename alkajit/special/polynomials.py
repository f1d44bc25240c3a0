"""Hermite's, Laguerre's, Gegenbauer's and Jacobi's polynomials (DLMF 18).

Recurrence in the degree alone is unstable near the ends, and fails for many negative parameters. So here the
parameters fall by 1 as the degree rises by 1, which is the differential equation of each derivative in turn.
"""

import math
from typing import NamedTuple

from ..ir import Op, Term
from .recurrences import Scaled, is_count, is_odd
from .toolkit import mul_add, precision_of

_LARGE = 2**8


class _Split(NamedTuple):
    """A large x leaves the recurrence as a power of its size, so that no step overflows."""

    x: Term  # over the size
    size: Term
    inverse: Term

    @classmethod
    def of(cls, x: Term) -> "_Split":
        is_large = abs(x) > _LARGE
        size = is_large.choose(abs(x), 1)
        return cls(is_large.choose((x < 0).choose(-1, 1), x), size, 1 / size)

    def restored(self, value: Scaled, degree: Term) -> Scaled:
        return value.times((self.size > 1).choose(degree, 0), lambda _: self.size)


def hermite(n: Term, x: Term) -> Term:
    return _hermite(n, x, 2)


def hermite_probabilists(n: Term, x: Term) -> Term:
    return _hermite(n, x, 1)


def _hermite(n: Term, x: Term, factor: int) -> Term:
    split = _Split.of(x)
    slope, fall = split.x * factor, split.inverse * split.inverse * -factor
    value = Scaled.of(n.lift(1)).recur(n, 0, lambda k, p, q: [mul_add(slope, p, k * fall * q), p])
    return _checked(split.restored(value, n).value, n, x)


def laguerre(n: Term, a: Term, x: Term) -> Term:
    is_reflected = (n < 0) & a.equals(0)
    start = Scaled(*map(is_reflected.choose, Scaled.exp(x), (1, 0)))
    degree, y = is_reflected.choose(-1 - n, n), is_reflected.choose(-x, x)
    zeros = _zeros_at_end(degree, a)
    rest, split = degree - zeros, _Split.of(y)
    offset, fall = (a + 2 * zeros + 1) * split.inverse - split.x, -split.x * split.inverse

    def step(k: Term, p: Term, q: Term) -> list[Term]:
        return [mul_add((rest - 1 - k) * split.inverse, p, mul_add(offset, p, fall * q)) / (k + 1), p]

    value = split.restored(start.recur(rest, 0, step), rest).times(zeros, lambda k: -y / (rest + k + 1)).value
    # Far out the exponential decides, and its scaled form has no digits left.
    value = (is_reflected & (abs(x) > precision_of(x).pick(1e12, 1e7))).choose(x.apply(Op.EXP), value)
    return _checked(value, degree, x, a, vanishes=n + a > -1)


def jacobi(n: Term, a: Term, b: Term, x: Term) -> Term:
    split = _Split.of(x)
    above, below = (split.x + split.inverse) * 0.5, (split.x - split.inverse) * 0.5
    value, degree = _jacobi(n, a, b, split.x, split.inverse, above, below)
    return _checked(split.restored(value, degree).value, n, x, a, b, vanishes=n + a > -1)


def gegenbauer(n: Term, a: Term, x: Term) -> Term:
    """From Jacobi's at 2 x**2 - 1 (DLMF 18.7.15, 18.7.16), where no value of `a` is singular."""
    split, half, odd = _Split.of(x), (n * 0.5).apply(Op.FLOOR), is_odd(n).choose(1, 0)
    above, below = split.x * split.x, (split.x - split.inverse) * (split.x + split.inverse)
    one = split.inverse * split.inverse
    value, degree = _jacobi(half, a - 0.5, odd - 0.5, above + below, one, above, below)
    value = value.times(half + odd, lambda k: (a + k) / (k + 0.5)).times(odd, lambda _: split.x)
    result = value.mantissa.equals(0).choose(0, split.restored(value, 2 * degree + odd).value)
    return _checked(result, n, x, a, vanishes=n < 0)


def _jacobi(n: Term, a: Term, b: Term, x: Term, one: Term, above: Term, below: Term) -> tuple[Scaled, Term]:
    """The polynomial as a form in x, 1, (x + 1)/2 and (x - 1)/2, which may share a factor, and its degree."""
    # Whole negative parameters lower the degree, or put multiple zeros at the ends.
    lower = -1 - n - (a + b)
    degree = (is_count(lower) & (lower < n)).choose(lower, n)
    right = _zeros_at_end(degree, a)
    left = _zeros_at_end(degree - right, b)
    rest, inner_a, inner_b = degree - right - left, a + 2 * right, b + 2 * left
    total, product = inner_a + inner_b, above * below
    is_near_end = (abs(x) > 0.5 * one) & (abs(x) < 2 * one)
    offset = is_near_end.choose(
        mul_add(inner_a + 1, above, (inner_b + 1) * below),
        mul_add((inner_a + 1) + (inner_b + 1), x, (inner_a - inner_b) * one) * 0.5,
    )

    def step(k: Term, p: Term, q: Term) -> list[Term]:
        earlier = product * q
        others = mul_add(offset, p, mul_add(2 * rest + 1 - k, earlier, total * earlier))
        return [mul_add(rest - 1 - k, x * p, others) / (k + 1), p]

    value = Scaled.of(n.lift(1)).recur(rest, 0, step)
    value = value.times(left, lambda k: (rest + k + 1 + inner_a) / (rest + k + 1) * above)
    value = value.times(right, lambda k: (rest + left + k + 1 + b) / (rest + left + k + 1) * below)
    return value.times(n - degree, lambda k: (degree + k + 1 + a) / (degree + k + 1)), degree


def _zeros_at_end(n: Term, a: Term) -> Term:
    return (is_count(-a) & (-a <= n)).choose(-a, 0)


def _checked(value: Term, n: Term, x: Term, *parameters: Term, vanishes: Term | None = None) -> Term:
    """NaN for what is out of range. A negative degree may give 0, as derivatives at degree 0 need."""
    is_valid = x.apply(Op.IS_NUMBER)
    for parameter in parameters:
        is_valid &= abs(parameter) <= precision_of(x).pick(1e99, 1e9)
    beyond = (vanishes & is_count(-n)).choose(0, math.nan) if vanishes else math.nan
    return is_valid.choose(is_count(n).choose(value, beyond), math.nan)
