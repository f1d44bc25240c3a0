"""The integral of t**(a - 1) (1 - t)**(b - 1) for any real parameters and limits, by quadrature.

In s = log(x / y), where y = 1 - x, the integrand is the weight x**a y**b. That is positive, analytic within
pi of the real line, and has at most one extremum. So composite Gauss-Legendre quadrature can follow it
downhill until the remainder is negligible.
"""

import math
from typing import NamedTuple

import numpy as np

from alkajit.ir import Op, Term
from .integers import is_pole
from .prefactors import beta_log_derivative
from .toolkit import cases, iterate, mul_add, precision_of

_MAX_PANELS = 200
_MAX_TERMS = 2**15


class _Coords(NamedTuple):
    """A point x with y = 1 - x. Both are kept, since either may be too small to recover from the other."""

    x: Term
    y: Term

    def where(self, condition: Term, otherwise: "_Coords") -> "_Coords":
        return _Coords(condition.choose(self.x, otherwise.x), condition.choose(self.y, otherwise.y))


def between(a: Term, b: Term, start: Term, end: Term, is_regularized: Term) -> Term:
    """The beta integral from `start` to `end`, divided by B(a, b) if `is_regularized`."""
    low, high = start.apply(Op.MIN, end), start.apply(Op.MAX, end)
    inside = [t.apply(Op.MAX, 0).apply(Op.MIN, 1) for t in (low, high)]
    left = _left_of_zero(a, b, -high.apply(Op.MIN, 0), -low.apply(Op.MIN, 0))
    # Such a continuation vanishes at infinity, and integrating from there avoids cancellation.
    from_infinity = _is_continued(a, low) & (high > 1) & (b > 0) & (a + b < 1)
    near, far = from_infinity.choose(high, low), from_infinity.choose(math.inf, high)
    right = _left_of_zero(b, a, near.apply(Op.MAX, 1) - 1, far.apply(Op.MAX, 1) - 1)
    if is_regularized.is_constant(0):
        value = from_infinity.choose(-right, left + right + _within(a, b, *inside))
    else:
        is_density, complete = (a > 0) & (b > 0), a.apply(Op.BETA, b)
        mass = is_density.choose(_unit_segment(a, b, *inside, is_regularized=True), 0)
        rest = from_infinity.choose(-right, left + right + is_density.choose(0, _within(a, b, *inside)))
        is_outside = (low < 0) | (high > 1)
        has_spike = (a.equals(0) & (b > 0) & low.equals(0)) | (b.equals(0) & (a > 0) & high.equals(1))
        value = cases(
            (is_density & ~is_outside, mass),
            (has_spike & ~is_outside, 1),
            (abs(complete) >= precision_of(a).smallest, mass + rest / complete),
            otherwise=math.nan,
        )
    return cases((start < end, value), (end < start, -value), otherwise=0)


def _is_continued(a: Term, low: Term) -> Term:
    """Whether the integral diverges at 0, where SymPy gives its analytic continuation in a."""
    return low.equals(0) & (a < 0) & ~is_pole(a)


def _within(a: Term, b: Term, low: Term, high: Term) -> Term:
    """The beta integral between limits in [0, 1], continued analytically where it diverges at 0."""
    is_continued = _is_continued(a, low) & (high > 0)
    from_one = is_continued & (b > 0) & (high.equals(1) | (high * (b - a) > 1 - a))
    # The series gets slow near 1. From here on, x**a changes too little to cancel much.
    limit = high.apply(Op.MIN, 1 - 1 / (2 - a))
    first, second = cases((from_one, high), (is_continued, limit), otherwise=low), from_one.choose(1, high)
    integral = _unit_segment(a, b, first, second, is_regularized=False)
    return cases(
        (from_one, a.apply(Op.BETA, b) - integral),
        (is_continued, _continued(a, b, limit) + integral),
        otherwise=integral,
    )


def _continued(a: Term, b: Term, x: Term) -> Term:
    """The beta integral from 0 to x, by the series DLMF 8.17.7 or 8.17.8, whichever changes sign less."""
    tolerance, is_binomial = precision_of(a).epsilon * (1 - x), b < 1

    def step(k: Term, total: Term, term: Term, _: Term) -> list[Term]:
        ratio = is_binomial.choose((k + 1 - b) / (k + 1) * (a + k), a + k + b) * x / (a + (k + 1))
        total, term = total + term * ratio, term * ratio
        # The terms may grow again where a + k passes zero.
        continues = ((abs(term) > abs(total) * tolerance) | (k < -a)) & (abs(term) > 0)
        return [total, term, continues.choose(math.nan, 1), continues]

    total, _, converged = iterate(_MAX_TERMS, [a.lift(1)] * 3, step)
    factor = (abs(total) < math.inf).choose(converged * total / a, math.nan)
    return a.apply(Op.BETA_WEIGHT, is_binomial.choose(0, b), x, 1 - x, factor, False)


def _left_of_zero(a: Term, b: Term, near: Term, far: Term) -> Term:
    """The beta integral from -far to -near, by substituting t / (t - 1). NaN unless a is an integer."""
    first, second = (((t < math.inf).choose(t / (1 + t), 1), 1 / (1 + t)) for t in (near, far))
    size = a.apply(Op.BETA_SEGMENT, 1 - a - b, *first, *second, _log_growth(near, far - near), False)
    half = (a * 0.5).apply(Op.FLOOR)
    value = cases((a.equals(half * 2), -size), ((a - half * 2).equals(1), size), otherwise=math.nan)
    return (near < far).choose(value, 0)


def _unit_segment(a: Term, b: Term, low: Term, high: Term, *, is_regularized: bool) -> Term:
    length = (low < high).choose(_log_growth(low, high - low) + _log_growth(1 - high, high - low), 0)
    return a.apply(Op.BETA_SEGMENT, b, low, 1 - low, high, 1 - high, length, is_regularized)


def _log_growth(start: Term, gain: Term) -> Term:
    """log((start + gain) / start), accurate when the increment `gain` is small."""
    ratio = gain / abs(start)
    return (ratio < math.inf).choose(ratio.apply(Op.LOG1P), gain.apply(Op.LOG) - abs(start).apply(Op.LOG))


def segment(
    a: Term, b: Term, x1: Term, y1: Term, x2: Term, y2: Term, length: Term, is_regularized: Term
) -> Term:
    """The beta integral from x1 to x2, split at its extremum. `length` is their distance in log(x / y)."""
    first, last = _Coords(x1, y1), _Coords(x2, y2)
    tiny = precision_of(a).smallest
    sizes = [abs(power).apply(Op.MAX, tiny) for power in (a, b)]
    peak = _Coords(*((size / (sizes[0] + sizes[1])).apply(Op.MAX, tiny) for size in sizes))
    before = _distance(first, peak).apply(Op.MAX, 0).apply(Op.MIN, length)
    after = ((length < 1) | before.equals(0)).choose(length - before, _distance(peak, last).apply(Op.MAX, 0))
    middle = first.where(before.equals(0), last.where(after.equals(0), peak))

    def monotonic(is_rising: Term, left: _Coords, right: _Coords, extent: Term) -> Term:
        top = _Coords(right.y, right.x).where(is_rising, left)
        p, q = is_rising.choose(b, a), is_rising.choose(a, b)
        size = p.apply(Op.BETA_WEIGHT, q, *top, p.apply(Op.BETA_DESCENT, q, *top, extent), is_regularized)
        return extent.equals(0).choose(0, size)

    diverges = (x1.equals(0) & (a <= 0)) | (y2.equals(0) & (b <= 0))
    value = monotonic(a > 0, first, middle, before) + monotonic(b <= 0, middle, last, after)
    return cases((length.equals(0), 0), (diverges, math.inf), otherwise=value)


def _distance(start: _Coords, end: _Coords) -> Term:
    def log_ratio(numer: Term, denom: Term) -> Term:
        size = _log_growth(numer.apply(Op.MIN, denom), abs(numer - denom))
        return (numer < denom).choose(-size, size)

    return log_ratio(end.x, start.x) + log_ratio(start.y, end.y)


def descent(a: Term, b: Term, x: Term, y: Term, length: Term) -> Term:
    """The integral of a decreasing x**a y**b over `length` in log(x / y), divided by its starting value."""
    precision, total = precision_of(a), a + b
    nodes, weights = (v.tolist() for v in np.polynomial.legendre.leggauss(precision.pick(12, 8)))

    def panel(_: Term, area: Term, rest: Term, x: Term, y: Term, height: Term) -> list[Term]:
        lesser, power, direction = x.apply(Op.MIN, y), (x < y).choose(a, b), (x < y).choose(1, -1)
        rate = abs(beta_log_derivative(a, b, x, y))
        clearance = (lesser * abs(total).apply(Op.MAX, 1)).apply(Op.LOG) * -0.5
        width = clearance.apply(Op.MAX, 1.5).apply(Op.MIN, rest).apply(Op.MIN, 7 / rate)
        width = width.apply(Op.MIN, 2 / (abs(total) * lesser).apply(Op.SQRT))

        def advance(shift: Term) -> tuple[Term, Term]:
            """The integrand's ratio after a shift in s, and by how much x + y then exceeds 1."""
            gain = lesser * shift.apply(Op.EXPM1)
            return mul_add(power, shift, -total * gain.apply(Op.LOG1P)).apply(Op.EXP), gain

        def sample(index: Term, mean: Term) -> list[Term]:
            abscissa, weight = (
                cases(*((index.equals(k), v) for k, v in enumerate(column[:-1])), otherwise=column[-1])
                for column in ([(1 + node) / 2 for node in nodes], weights)
            )
            return [mul_add(advance(direction * width * abscissa)[0], weight * 0.5, mean)]

        area = mul_add(iterate(len(nodes), [a.lift(0)], sample)[0] * height, width, area)
        ratio, gain = advance(direction * width)
        moved = _Coords(lesser * (direction * width).apply(Op.EXP), x.apply(Op.MAX, y))
        x, y = (v / (1 + gain) for v in moved.where(x < y, _Coords(moved.y, moved.x)))
        rest, height, negligible = rest - width, height * ratio, area * precision.epsilon
        continues = (height * rest > negligible) & ((b <= 0) | (height > negligible * rate.apply(Op.MIN, b)))
        return [area, continues.choose(rest, 0), x, y, height, continues]

    area, rest, *_ = iterate(_MAX_PANELS, [a.lift(0), length, x, y, a.lift(1)], panel)
    # A peak that is hardly wider than a rounding cannot be resolved.
    is_resolved = abs(total) * x * y * precision.epsilon**2 < 1e-4
    return (rest.equals(0) & is_resolved).choose(area, math.nan)
