"""The incomplete beta function between two limits (DLMF 8.17).

The usual method is a continued fraction from each limit to the nearer end of [0, 1]. Where that does not
apply, does not converge or would cancel, `beta_quadrature` takes over.
"""

import math

from alkajit.ir import Op, Term
from .fractions import continued_fraction
from .integers import is_integer
from .prefactors import beta_log_derivative
from .toolkit import cases, mul_add, precision_of

_MAX_LEVELS = 256  # about as long as the quadrature takes
_MAX_CANCELLATION = 8


def regularized(a: Term, b: Term, start: Term, end: Term) -> Term:
    value = plain(a, b, start, end, is_regularized=True)
    # The integral has a pole there. The complete one may too, and then the quotient is not infinite.
    is_pole = (a < 0) & is_integer(a) & abs(value).equals(math.inf)
    return is_pole.choose(math.nan, value)


def plain(a: Term, b: Term, start: Term, end: Term, *, is_regularized: bool = False) -> Term:
    """The integral of t**(a - 1) (1 - t)**(b - 1) between the limits, over B(a, b) if `is_regularized`."""
    huge = precision_of(a).largest / 2
    a, b = (p.equals(math.inf).choose(huge, p) for p in (a, b))
    (is_start_past, first), (is_end_past, second) = (_tail(a, b, x, is_regularized) for x in (start, end))
    complete = a.lift(1) if is_regularized else a.apply(Op.BETA, b)
    crossed = (is_start_past ^ is_end_past).choose(is_end_past.choose(1, -1) * complete, 0)
    value = crossed + (second - first)
    is_accurate = abs(first).apply(Op.MAX, abs(second)) <= abs(value) * _MAX_CANCELLATION
    is_number = (abs(a) + abs(b) + abs(start) + abs(end)).apply(Op.IS_NUMBER)
    is_usual = is_accurate & (a > 0) & (b > 0)
    # An empty interval keeps the other SIMD lanes from doing any work.
    otherwise = a.apply(Op.BETA_BY_QUADRATURE, b, start, is_usual.choose(start, end), is_regularized)
    return cases((~is_number, math.nan), (is_usual, value), otherwise=otherwise)


def _tail(a: Term, b: Term, x: Term, is_regularized: bool) -> tuple[Term, Term]:
    """Return whether x is in the upper tail, and the beta integral to x from 1 if so, or else from 0."""
    if x.is_constant(0) or x.is_constant(1):
        return x > 0, x.lift(0)
    y = 1 - x
    rate = beta_log_derivative(a, b, x, y)
    # The fraction is slow from the other side while x is near an end, so each side reaches past the mean.
    is_past = (rate < (x - y) * 0.75) | x.equals(1)
    fraction = _fraction(*(is_past.choose(*pair) for pair in [(b, a), (a, b), (y, x), (-rate, rate)]))
    size = a.apply(Op.BETA_WEIGHT, b, x, y, fraction, is_regularized)
    is_inside = (x > 0) & (x < 1) & (abs(size) < math.inf)
    return is_past, cases(
        (is_inside, is_past.choose(-size, size)), (x.equals(0) | x.equals(1), 0), otherwise=math.nan
    )


def _fraction(a: Term, b: Term, x: Term, rate: Term) -> Term:
    """The incomplete beta's continued fraction (odd part of DLMF 8.17.22). `rate` is a - (a + b) x."""

    def level(m: Term) -> tuple[Term, Term]:
        before, after = (1 / (a + mul_add(m, 2, offset)) for offset in (-1, 1))
        even = (b - m) * x * before * m
        odd = (a + (m - 1)) * before * ((a + b + (m - 1)) * x)
        rest = mul_add((a + m) * after, mul_add(m, 3 - x, rate + 1), mul_add(m, m, m) * after)
        return even * odd, rest + even

    return continued_fraction((a + 1) / a / (rate + 1), level, _MAX_LEVELS)  # `rate` avoids cancellation
