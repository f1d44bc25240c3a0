"""Complex arithmetic on pairs of reals.

Parts that are known to be zero cost nothing, and signs move outwards, so that a value and its conjugate
share their nodes. That is what shows z * conjugate(z) and exp(I*x) + exp(-I*x) to be real.
"""

from __future__ import annotations

import math

from alkajit.ir import Constant, Op, Term

# Lifts the subnormal numbers of either precision into the normal range, and 1 nowhere near overflow.
UPSCALE = 2**60
_NEG, _CONST = Op.NEG, Op.CONST  # an enum is slow to give its members
_ZERO, _ONE = Constant.of(0), Constant.of(1)


class Complex:
    """A complex value, as a pair of real terms."""

    __slots__ = ("_conjugate", "_divisor", "im", "inverse_of", "re")

    def __init__(self, re: Term, im: Term, inverse_of: Complex | None = None) -> None:
        self.re = re
        self.im = im
        self.inverse_of = inverse_of  # lets a product with this value divide instead
        self._conjugate: Complex | None = None
        self._divisor: _Divisor | None = None

    @classmethod
    def of(cls, value: Number) -> Complex:
        return value if isinstance(value, Complex) else cls(value, value.lift(0))

    @property
    def is_real(self) -> bool:
        return self.im.node.value == _ZERO

    @property
    def equals_zero(self) -> Term:
        return self.re.equals(0) & self.im.equals(0)

    @property
    def simplest(self) -> Number:
        return self.re if self.is_real else self

    @property
    def conjugate(self) -> Complex:
        self._conjugate = self._conjugate or Complex(self.re, -self.im)
        return self._conjugate

    @property
    def times_i(self) -> Complex:
        return Complex(-self.im, self.re)

    @property
    def over_i(self) -> Complex:
        return Complex(self.im, -self.re)

    @property
    def real_or_nan(self) -> Term:
        return self.im.equals(0).choose(self.re, math.nan)

    @property
    def larger_part(self) -> Term:
        return abs(self.re) if self.is_real else abs(self.re).apply(Op.MAX, abs(self.im))

    @property
    def reciprocal(self) -> Complex:
        quotient = self._lift(1) / self
        return Complex(quotient.re, quotient.im, self)

    @property
    def as_divisor(self) -> _Divisor:
        self._divisor = self._divisor or _Divisor(self)
        return self._divisor

    def patched(self, where: Term, value: float) -> Complex:
        """Return `value` where the condition holds and this number elsewhere, with this one's derivatives."""
        return Complex(self.re.patched(where, value), self.im.patched(where, 0))

    def __abs__(self) -> Term:
        if self.is_real or self.re.is_constant(0):
            return abs(self.re if self.is_real else self.im)
        return unsigned(self.re)[0].apply(Op.HYPOT, unsigned(self.im)[0])

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __add__(self, other: Number | float) -> Complex:
        other = self._lift(other)
        return Complex(plus(self.re, other.re), plus(self.im, other.im))

    def __sub__(self, other: Number | float) -> Complex:
        return self + -self._lift(other)

    def __mul__(self, other: Number | float) -> Complex:
        other = other if isinstance(other, Complex) else self.re.lift(other)
        if isinstance(other, Term) or other.is_real:
            factor = other if isinstance(other, Term) else other.re
            return Complex(times(self.re, factor), times(self.im, factor))
        return Complex(
            plus(times(self.re, other.re), -times(self.im, other.im), is_fusible=True),
            plus(times(self.re, other.im), times(self.im, other.re), is_fusible=True),
        )

    def __truediv__(self, other: Number | float) -> Complex:
        other = self._lift(other)
        if other.is_real:
            return Complex(_over(self.re, other.re), _over(self.im, other.re))
        if other.re.is_constant(0):
            return self.over_i / other.im
        if unsigned(other.im)[1]:
            return (self.conjugate / other.conjugate).conjugate
        return other.as_divisor.into(self)

    def _lift(self, value: Number | float) -> Complex:
        return value if isinstance(value, Complex) else Complex.of(self.re.lift(value))


Number = Term | Complex


class _Divisor:
    """Divides by one number, building only once what all its quotients share."""

    def __init__(self, z: Complex) -> None:
        self._parts = z.re, z.im
        # The sums below can double their terms.
        self._scale = z.larger_part.below(0.5 / UPSCALE).choose(UPSCALE, 0.5)
        self._is_steep = abs(z.re).below(abs(z.im))
        self._bottom: tuple[Complex, Term] | None = None
        self._size: Term | None = None

    def into(self, dividend: Complex) -> Complex:
        """Divide by Smith's method, which never squares a part."""
        top = self._turned(dividend * self._scale)
        if self._bottom is None:
            bottom = self._turned(Complex(*self._parts))
            ratio = bottom.im / bottom.re
            self._bottom = bottom * self._scale, ratio
        bottom, ratio = self._bottom
        top *= Complex(ratio.lift(1), -ratio)
        self._size = self._size or bottom.re + bottom.im * ratio
        return top / self._size

    def _turned(self, z: Complex) -> Complex:
        return choose(self._is_steep, z.over_i, z)


def choose(condition: Term, if_true: Number, if_false: Number) -> Complex:
    a, b = Complex.of(if_true), Complex.of(if_false)
    return Complex(condition.choose(a.re, b.re), condition.choose(a.im, b.im))


def unsigned(x: Term) -> tuple[Term, bool]:
    """Strip a leading minus sign from x, and say whether it had one."""
    op, args, value, _ = x.node
    if op is _NEG:
        return Term(x.builder, args[0]), True
    return (-x, True) if op is _CONST and isinstance(value, Constant) and value.negative else (x, False)


def plus(a: Term, b: Term, is_fusible: bool = False) -> Term:
    """Add, skipping constant zeros and moving the sign outwards."""
    if a.node.value == _ZERO:
        return b
    if b.node.value == _ZERO:
        return a
    (first, first_negated), (second, second_negated) = unsigned(a), unsigned(b)
    if second.position < first.position:
        first, first_negated, second, second_negated = second, second_negated, first, first_negated
    if first_negated == second_negated:
        size = first + second
    else:
        size = a.lift(0) if first.position == second.position and a.constant is None else first - second
    size = Term(size.builder, size.builder.fusible(size.position)) if is_fusible else size
    return -size if first_negated else size


def times(a: Term, b: Term) -> Term:
    """Multiply, skipping constant zeros and ones and moving the sign outwards."""
    if a.node.value == _ZERO:
        return a
    if b.node.value == _ZERO:
        return b
    (a, a_negated), (b, b_negated) = unsigned(a), unsigned(b)
    size = b if a.node.value == _ONE else a if b.node.value == _ONE else a * b
    return -size if a_negated != b_negated else size


def _over(a: Term, b: Term) -> Term:
    (a, a_negated), (b, b_negated) = unsigned(a), unsigned(b)
    size = a if a.is_constant(0) or b.is_constant(1) else a / b
    return -size if a_negated != b_negated else size
