"""Hermite's, Laguerre's, Gegenbauer's and Jacobi's polynomials (DLMF 18)."""

import math
from typing import NamedTuple

from alkajit.ir import Op, Term
from .integers import is_odd
from .recurrences import Scaled, is_count
from .rodrigues import Tracked, solve
from .toolkit import cases, iterate, mul_add, precision_of

_LARGE = 2**8
_LEVELS = 40


class _Split(NamedTuple):
    """A power of two is taken out of a large x, so that no step overflows."""

    x: Term  # over the size
    size: Term
    inverse: Term

    @classmethod
    def of(cls, x: Term) -> "_Split":
        is_infinite = abs(x).equals(math.inf)
        exponent = mul_add(abs(x).apply(Op.LOG), 1 / math.log(2), -0.5).apply(Op.FLOOR)
        size = cases((is_infinite, math.inf), (abs(x) > _LARGE, exponent.apply(Op.EXP2)), otherwise=1)
        return cls(is_infinite.choose((x < 0).choose(-1, 1), x * (1 / size)), size, 1 / size)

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
    ratio = math.sqrt(2 / factor)
    first, second = _hermite_below_zero(x * (1 / ratio))
    below = n.equals(-1).choose(first * ratio, second * (2 / factor))
    return (n.equals(-1) | n.equals(-2)).choose(below, _checked(split.restored(value, n).value, n, x))


def _hermite_below_zero(x: Term) -> tuple[Term, Term]:
    """Degrees -1 and -2, which derivatives at degree 0 need. Far out, by a continued fraction."""
    first = (x * x).apply(Op.EXP) * x.apply(Op.ERFC) * (math.sqrt(math.pi) / 2)
    (ratio,) = iterate(_LEVELS, [x.lift(0)], lambda k, ratio: [0.5 / mul_add(_LEVELS + 1 - k, ratio, x)])
    far, is_far = 0.5 / (x + ratio), x > 3
    return is_far.choose(far, first), is_far.choose(far * ratio, mul_add(-x, first, 0.5))


def laguerre(n: Term, a: Term, x: Term) -> Term:
    is_reflected = (n < 0) & a.equals(0)
    start = Scaled(*map(is_reflected.choose, Scaled.exp(x), (1, 0)))
    degree, y = is_reflected.choose(-1 - n, n), is_reflected.choose(-x, x)
    zeros = _if_up_to(degree, -Tracked.of(a))
    rest, split, inner = degree - zeros, _Split.of(y), a + 2 * zeros
    one = Tracked.of(split.inverse)
    first = (Tracked.of(inner) + 1) * split.inverse + -split.x, one
    value = solve(start, rest, first, (one * -split.x, None), inner < -1)
    value = split.restored(value, rest).times(zeros, lambda k: -y / (rest + k + 1))
    # Far out the exponential decides, and its scaled form has no digits left.
    is_far = is_reflected & (abs(x) > precision_of(x).pick(1e12, 1e7))
    return _checked(is_far.choose(x.apply(Op.EXP), value.value), degree, x, a, vanishes=n + a > -1)


def jacobi(n: Term, a: Term, b: Term, x: Term) -> Term:
    split = _Split.of(x)
    y = Tracked.of(split.x)
    above, below = (y + split.inverse) * 0.5, (y + -split.inverse) * 0.5
    value, degree = _jacobi(n, Tracked.of(a), Tracked.of(b), y, split.inverse, above, below)
    return _checked(split.restored(value, degree).value, n, x, a, b, vanishes=n + a > -1)


def gegenbauer(n: Term, a: Term, x: Term) -> Term:
    """From Jacobi's at 2 x**2 - 1 (DLMF 18.7.15, 18.7.16), where no value of `a` is singular."""
    split, half, odd = _Split.of(x), (n * 0.5).apply(Op.FLOOR), is_odd(n).choose(1, 0)
    y = Tracked.of(split.x)
    above, below = y * y, (y + -split.inverse) * (y + split.inverse)
    parameters = Tracked.of(a) + -0.5, Tracked.of(odd - 0.5)
    value, degree = _jacobi(half, *parameters, above + below, split.inverse * split.inverse, above, below)

    def factor(k: Term) -> Term:
        """(a + k)/(k + 1/2). For large k, that sum would round the same way every time."""
        is_late = k > abs(a) + 32
        return (a + is_late.choose(-0.5, k)) / (k + 0.5) + is_late.choose(1, 0)

    value = value.times(half + odd, factor).times(odd, lambda _: split.x)
    result = value.mantissa.equals(0).choose(0, split.restored(value, 2 * degree + odd).value)
    return _checked(result, n, x, a, vanishes=n < 0)


def _jacobi(
    n: Term, a: Tracked, b: Tracked, x: Tracked, one: Term, above: Tracked, below: Tracked
) -> tuple[Scaled, Term]:
    """The polynomial as a form in x, 1, (x + 1)/2 and (x - 1)/2, which may share a factor, and its degree."""
    # Whole negative parameters lower the degree, or put multiple zeros at the ends.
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

    def ratio(parameter: Tracked, k: Term) -> Term:
        return (parameter + (k + 1)).value / (k + 1)

    value = value.times(left, lambda k: ratio(a + 2 * right, rest + k) * above.rounded)
    value = value.times(right, lambda k: ratio(b, rest + left + k) * below.rounded)
    return value.times(n - degree, lambda k: ratio(a, degree + k)), degree


def _if_up_to(n: Term, count: Tracked, otherwise: Term | float = 0) -> Term:
    """The count, if it is exactly one of 0 to n."""
    is_within = is_count(count.rounded) & (count.rounded <= n) & count.error.equals(0)
    return is_within.choose(count.rounded, otherwise)


def _checked(value: Term, n: Term, x: Term, *parameters: Term, vanishes: Term | None = None) -> Term:
    """NaN for what is out of range. A negative degree may give 0, as derivatives at degree 0 need."""
    is_valid = x.apply(Op.IS_NUMBER)
    for parameter in parameters:
        is_valid &= abs(parameter) <= precision_of(x).pick(1e99, 1e9)
    beyond = (vanishes & is_count(-n)).choose(0, math.nan) if vanishes else math.nan
    return is_valid.choose(is_count(n).choose(value, beyond), math.nan)
