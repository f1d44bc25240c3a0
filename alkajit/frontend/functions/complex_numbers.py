"""Complex arithmetic on pairs of reals.

Parts that are known to be zero cost nothing, and signs move outwards, so that a value and its conjugate
share their nodes. That is what shows z * conjugate(z) and exp(I*x) + exp(-I*x) to be real.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from alkajit.ir import Op, Term

# Lifts the subnormal numbers of either precision into the normal range, and 1 nowhere near overflow.
UPSCALE = 2**60


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex value, as a pair of real terms."""

    re: Term
    im: Term
    inverse_of: Complex | None = None  # lets a product with this value divide instead

    @classmethod
    def of(cls, value: Number) -> Complex:
        return value if isinstance(value, Complex) else cls(value, value.lift(0))

    @property
    def is_real(self) -> bool:
        return self.im.is_constant(0)

    @property
    def equals_zero(self) -> Term:
        return self.re.equals(0) & self.im.equals(0)

    @property
    def simplest(self) -> Number:
        return self.re if self.is_real else self

    @property
    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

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
        other = self._lift(other)
        return Complex(
            plus(times(self.re, other.re), -times(self.im, other.im), is_fusible=True),
            plus(times(self.re, other.im), times(self.im, other.re), is_fusible=True),
        )

    def __truediv__(self, other: Number | float) -> Complex:
        """Divide by Smith's method, which never squares a part."""
        other = self._lift(other)
        if other.is_real:
            return Complex(_over(self.re, other.re), _over(self.im, other.re))
        if other.re.is_constant(0):
            return self.over_i / other.im
        if unsigned(other.im)[1]:
            return (self.conjugate / other.conjugate).conjugate
        # The sums below can double their terms.
        scale = other.larger_part.below(0.5 / UPSCALE).choose(UPSCALE, 0.5)
        is_steep = abs(other.re).below(abs(other.im))
        top, bottom = (choose(is_steep, value.over_i, value) for value in (self * scale, other))
        ratio, bottom = bottom.im / bottom.re, bottom * scale
        return top * Complex(ratio.lift(1), -ratio) / (bottom.re + bottom.im * ratio)

    def _lift(self, value: Number | float) -> Complex:
        return value if isinstance(value, Complex) else Complex.of(self.re.lift(value))


Number = Term | Complex


def choose(condition: Term, if_true: Number, if_false: Number) -> Complex:
    a, b = Complex.of(if_true), Complex.of(if_false)
    return Complex(condition.choose(a.re, b.re), condition.choose(a.im, b.im))


def unsigned(x: Term) -> tuple[Term, bool]:
    """Strip a leading minus sign from x, and say whether it had one."""
    negated = x.node.op is Op.NEG or (x.constant is not None and bool(x.constant.negative))
    return -x if negated else x, negated


def plus(a: Term, b: Term, is_fusible: bool = False) -> Term:
    """Add, skipping constant zeros and moving the sign outwards."""
    if a.is_constant(0) or b.is_constant(0):
        return b if a.is_constant(0) else a
    operands = sorted(map(unsigned, (a, b)), key=lambda pair: pair[0].position)
    (first, first_negated), (second, second_negated) = operands
    if first_negated == second_negated:
        size = first + second
    else:
        size = a.lift(0) if first.position == second.position and a.constant is None else first - second
    size = Term(size.builder, size.builder.fusible(size.position)) if is_fusible else size
    return -size if first_negated else size


def times(a: Term, b: Term) -> Term:
    """Multiply, skipping constant zeros and ones and moving the sign outwards."""
    if a.is_constant(0) or b.is_constant(0):
        return a.lift(0)
    (a, a_negated), (b, b_negated) = unsigned(a), unsigned(b)
    size = b if a.is_constant(1) else a if b.is_constant(1) else a * b
    return -size if a_negated != b_negated else size


def _over(a: Term, b: Term) -> Term:
    (a, a_negated), (b, b_negated) = unsigned(a), unsigned(b)
    size = a if a.is_constant(0) or b.is_constant(1) else a / b
    return -size if a_negated != b_negated else size
