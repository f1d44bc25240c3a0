"""Arithmetic on truncated power series in a small positive variable t."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import mpmath

from alkajit.ir import Op
from alkajit.ir.constants import PRECISION

ORDER = 36
NOISE_BITS = PRECISION - 200  # a sum that cancels more is 0
_MAX_ARGUMENT = 1000
_MAX_OCTAVES = 1000  # that a float holds
_OCTAVES_OF_CHANGE = 4  # in the argument of an exponential or a sine

mp = mpmath.MPContext()  # whose precision only mpmath's own functions change, and restore
mp.prec = PRECISION


class NoSeries(Exception):
    """Raised when there is no series at this point, or all its known terms have cancelled."""


def _dot(left: Sequence[Any], right: Sequence[Any]) -> Any:
    products = [a * b for a, b in zip(left, right, strict=False) if a and b]
    total = mp.fsum(products)
    return total if total and mp.mag(total) > max(map(mp.mag, products)) - NOISE_BITS else mp.zero


@dataclass(frozen=True)
class Series:
    """A truncated power series, t**start * (terms[0] + terms[1]*t + ...). terms[0] is 0 only if all are.

    For t up to `radius`, no divisor, radicand or comparison in the expanded expression changes sign, and no
    exponential in it grows much.
    """

    terms: Sequence[Any]
    start: Fraction = Fraction(0)
    radius: float = math.inf

    @classmethod
    def of(cls, terms: Sequence[Any], start: Fraction = Fraction(0), radius: float = math.inf) -> Series:
        zeros = next((count for count, term in enumerate(terms) if term), 0)
        return cls(terms[zeros:], start + zeros, radius)

    @classmethod
    def polynomial(cls, *terms: Any) -> Series:
        return cls.of([*map(mp.convert, terms), *[mp.zero] * (ORDER - len(terms))])

    @property
    def sign(self) -> int:
        if not self.terms[0]:
            raise NoSeries
        return 1 if self.terms[0] > 0 else -1

    @property
    def dominant_radius(self) -> float:
        """The radius within which the leading term outweighs all others."""
        first = mp.mag(self.sign * self.terms[0])
        octaves = [(first - 1 - mp.mag(term)) / k for k, term in enumerate(self.terms) if k and term]
        return self._radius_below(octaves)

    def within(self, radius: float) -> Series:
        return Series(self.terms, self.start, min(self.radius, radius))

    def _radius_below(self, octaves: Sequence[float]) -> float:
        """The least of the series' radius and of 2**(n - 1) for each exponent n in `octaves`."""
        return min(self.radius, 2.0 ** min([*octaves, _MAX_OCTAVES]) / 2)

    def _from(self, start: Fraction) -> list[Any]:
        """The coefficients of t**start and higher powers."""
        if (gap := self.start - start).denominator != 1 or gap < 0:
            raise NoSeries
        return [*[mp.zero] * min(int(gap), ORDER), *self.terms][:ORDER]

    def __neg__(self) -> Series:
        return Series([-term for term in self.terms], self.start, self.radius)

    def __add__(self, other: Series | int) -> Series:
        other = other if isinstance(other, Series) else Series.polynomial(other)
        start = min(self.start, other.start)
        terms = [_dot(pair, (1, 1)) for pair in zip(self._from(start), other._from(start), strict=False)]
        return Series.of(terms, start, min(self.radius, other.radius))

    def __mul__(self, other: Series) -> Series:
        count = min(len(self.terms), len(other.terms))
        terms = [_dot(self.terms, other.terms[k::-1]) for k in range(count)]
        return Series(terms, self.start + other.start, min(self.radius, other.radius))

    def __pow__(self, exponent: Fraction | int) -> Series:
        if self.sign < 0 and exponent.denominator != 1:
            raise NoSeries
        given, degree = self.terms, mp.mpf(exponent.numerator) / exponent.denominator
        terms = [given[0] ** degree]
        for k in range(1, len(given)):
            weighted = [given[j] and (degree * j + j - k) * given[j] for j in range(1, k + 1)]
            terms.append(_dot(weighted, terms[::-1]) / (k * given[0]))
        is_smooth = exponent.denominator == 1 and exponent > 0
        return Series(terms, self.start * exponent, self.radius if is_smooth else self.dominant_radius)

    def __abs__(self) -> Series:
        return (self if self.sign > 0 else -self).within(self.dominant_radius)

    def integral(self, function: Callable[[Any], Any], derivative: Series) -> Series:
        """Return the series of f(self) by integrating the chain rule, given f and the series of f'(self)."""
        first, *rest = self._from(Fraction(0))
        if not isinstance(value := function(first), mp.mpf) or not mp.isfinite(value):
            raise NoSeries
        inner, outer = [k * term for k, term in enumerate(rest, 1)], derivative._from(Fraction(0))
        terms = [_dot(inner, outer[k::-1]) / (k + 1) for k in range(min(len(inner), len(outer)))]
        return Series.of([value, *terms], radius=min(self.radius, derivative.radius))

    def pair(self, odd: Callable[[Any], Any], even: Callable[[Any], Any], sign: int) -> tuple[Series, Series]:
        """Return the series of odd(self) and even(self), where odd' = even and even' = sign * odd."""
        first, *rest = self._from(Fraction(0))
        if abs(first) > _MAX_ARGUMENT:
            raise NoSeries
        inner = [k * term for k, term in enumerate(rest, 1)]
        # The sine of pi is rounding noise.
        odds, evens = (
            [value if sign > 0 or mp.mag(value) > -NOISE_BITS else mp.zero]
            for value in (odd(first), even(first))
        )
        for k in range(1, len(inner) + 1):
            next_terms = _dot(inner, evens[::-1]) / k, sign * _dot(inner, odds[::-1]) / k
            odds.append(next_terms[0])
            evens.append(next_terms[1])
        # The terms of exp(-900 + ...) all look negligible, however far the argument rises.
        octaves = [(_OCTAVES_OF_CHANGE - mp.mag(term)) / k for k, term in enumerate(rest, 1) if term]
        radius = self._radius_below(octaves)
        return Series.of(odds, radius=radius), Series.of(evens, radius=radius)


def _exp(a: Series) -> Series:
    return a.pair(mp.exp, mp.exp, 1)[0]


def _log(a: Series) -> Series:
    return a.integral(mp.ln, a**-1)


def _ratio(numer: Series, denom: Series) -> Series:
    return numer * denom**-1


def _atan(a: Series) -> Series:
    if a.start >= 0:
        return a.integral(mp.atan, (a * a + 1) ** -1)
    return Series.polynomial(a.sign * mp.pi / 2) + -(b := a**-1).integral(mp.atan, (b * b + 1) ** -1)


def _erf_derivative(a: Series) -> Series:
    return _exp(-(a * a)) * Series.polynomial(2 / mp.sqrt(mp.pi))


def _greater(a: Series, b: Series) -> Series:
    return (a if (difference := a + -b).sign > 0 else b).within(difference.dominant_radius)


def _is_less(a: Series, b: Series) -> Series:
    return Series.polynomial(int((difference := b + -a).sign > 0)).within(difference.dominant_radius)


_HALF = Fraction(1, 2)
FUNCTIONS: dict[Op, Callable[..., Series]] = {
    Op.NEG: Series.__neg__,
    Op.ADD: Series.__add__,
    Op.MUL: Series.__mul__,
    Op.DIV: _ratio,
    Op.ABS: abs,
    Op.SQRT: lambda a: a**_HALF,
    Op.HYPOT: lambda a, b: (a * a + b * b) ** _HALF,
    Op.POW: lambda a, b: _exp(b * _log(a)),
    Op.EXP: _exp,
    Op.EXP2: lambda a: _exp(a * Series.polynomial(mp.ln2)),
    Op.EXPM1: lambda a: _exp(a) + -1,
    Op.LOG: _log,
    Op.LOG2: lambda a: _ratio(_log(a), Series.polynomial(mp.ln2)),
    Op.LOG10: lambda a: _ratio(_log(a), Series.polynomial(mp.ln10)),
    Op.LOG1P: lambda a: _log(a + 1),
    Op.SIN: lambda a: a.pair(mp.sin, mp.cos, -1)[0],
    Op.COS: lambda a: a.pair(mp.sin, mp.cos, -1)[1],
    Op.TAN: lambda a: _ratio(*a.pair(mp.sin, mp.cos, -1)),
    Op.SINH: lambda a: a.pair(mp.sinh, mp.cosh, 1)[0],
    Op.COSH: lambda a: a.pair(mp.sinh, mp.cosh, 1)[1],
    Op.TANH: lambda a: _ratio(*a.pair(mp.sinh, mp.cosh, 1)),
    Op.ASIN: lambda a: a.integral(mp.asin, (-(a * a) + 1) ** -_HALF),
    Op.ACOS: lambda a: a.integral(mp.acos, -((-(a * a) + 1) ** -_HALF)),
    Op.ATAN: _atan,
    Op.ASINH: lambda a: a.integral(mp.asinh, (a * a + 1) ** -_HALF),
    Op.ACOSH: lambda a: a.integral(mp.acosh, (a * a + -1) ** -_HALF),
    Op.ATANH: lambda a: a.integral(mp.atanh, (-(a * a) + 1) ** -1),
    Op.ERF: lambda a: a.integral(mp.erf, _erf_derivative(a)),
    Op.ERFC: lambda a: a.integral(mp.erfc, -_erf_derivative(a)),
    Op.MAX: _greater,
    Op.MIN: lambda a, b: -_greater(-a, -b),
    **dict.fromkeys([Op.LT, Op.LE, Op.BELOW], _is_less),
    Op.SELECT: lambda condition, a, b: (a if condition.terms[0] else b).within(condition.radius),
}
