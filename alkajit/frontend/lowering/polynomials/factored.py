"""Writes a polynomial as the product of its factors, in which nothing cancels but each `x - root`.

That difference is exact where it is small. A root comes in two parts, of which float32 holds the first, so
the same nodes serve both precisions. The subtractions are FMAs, which the optimiser does not regroup.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from alkajit.frontend.functions import complex_functions as cx
from alkajit.frontend.functions.arithmetic import power
from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.custom_derivatives import set_holomorphic_derivative
from alkajit.ir import Constant, Op, Term
from alkajit.ir.constants import FLOAT32_BITS
from .monomials import common_divisor
from .roots import Coefficients, Root, roots_of, rounded

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_MAX_DRIFT = 8  # bits by which a partial product's scale may be off


class Polynomial(NamedTuple):
    """A homogeneous polynomial, content * sum(coefficients[k] * u**k * v**(n - k)). If univariate, v is 1."""

    content: Fraction
    coefficients: Coefficients  # they have no common factor, and the last that is not 0 is positive

    @classmethod
    def of(cls, coefficients: Sequence[Fraction]) -> "Polynomial":
        content = common_divisor(coefficients)
        content *= -1 if next(filter(None, reversed(coefficients)), 0) < 0 else 1
        return cls(content, tuple(int(c / content) if c else 0 for c in coefficients))

    def derivative(self, variable: int) -> "Polynomial":
        """Differentiate by u if `variable` is 0, and otherwise by v."""
        order = -1 if variable else 1
        derived = [self.content * k * c for k, c in enumerate(self.coefficients[::order])]
        return Polynomial.of(derived[1:][::order])


class Divisor(NamedTuple):
    """A power by which a polynomial is to be divided, such as x**8 in (x**2 - 1)**8 / x**8."""

    base: Complex
    exponent: int


def evaluate(polynomial: Polynomial, u: Complex, v: Complex, divisors: Sequence[Divisor]) -> Complex:
    """Emit polynomial(u, v) / divisors as a product over the roots. Its derivatives are factored too."""
    if not polynomial.content:
        return Complex.of(u.re.lift(0))
    powers = [k for k, c in enumerate(polynomial.coefficients) if c]
    coefficients = polynomial.coefficients[powers[0] : powers[-1] + 1]
    if roots := roots_of(coefficients):
        factors = _factors(polynomial.content * coefficients[-1], roots, u, v, divisors)
    else:
        factors = [_divided(_horner([polynomial.content * c for c in coefficients], u, v), divisors)]
    factors += [_power(u, powers[0]), _power(v, len(polynomial.coefficients) - 1 - powers[-1])]
    value = functools.reduce(operator.mul, factors)
    operands, exponents = [u, v, *(base for base, _ in divisors)], tuple(power for _, power in divisors)
    content = polynomial.content.as_integer_ratio()
    set_holomorphic_derivative(value, operands, _partial, content, polynomial.coefficients, exponents)
    return value


def _partial(
    content: tuple[int, int],  # plain data, like the next two, so that `encode` can store the rule
    coefficients: Coefficients,
    exponents: Sequence[int],
    index: int,
    operands: Sequence[Complex],
) -> Complex:
    """The partial derivative of `evaluate`'s result by operand `index`: u, v or a divisor's base."""
    polynomial = Polynomial(Fraction(*content), coefficients)
    raised = [exponent + (own == index) for own, exponent in enumerate(exponents, 2)]
    if index < 2:
        derivative = polynomial.derivative(index)
    else:
        derivative = polynomial._replace(content=-exponents[index - 2] * polynomial.content)
    return evaluate(derivative, operands[0], operands[1], list(map(Divisor, operands[2:], raised)))


def _factors(
    leading: Fraction, roots: Sequence[Root], u: Complex, v: Complex, divisors: Sequence[Divisor]
) -> list[Complex]:
    """Emit the polynomial's factors, scaled and ordered to avoid premature overflow and underflow."""
    degrees = [root.multiplicity * (2 if root.im else 1) for root in roots]
    degree = sum(degrees)
    # The first m of n come to about the m/n-th power of their product.
    factors, size, owed, done = [], _magnitude(leading), 0.0, 0
    for i in sorted(range(len(roots)), key=lambda i: (i + 0.5) * _GOLDEN_RATIO % 1):
        owed += size * degrees[i] / degree
        shift = round(owed / degrees[i]) if abs(owed) > _MAX_DRIFT else 0
        owed -= shift * degrees[i]
        scale = Fraction(2) ** shift
        leading /= scale ** degrees[i]
        factor = _factor(roots[i], scale, u, v)
        ends = range(done, done + degrees[i] + 1, degrees[i] // roots[i].multiplicity)
        portions = Counter(_divisors_between(divisors, *span, degree) for span in itertools.pairwise(ends))
        factors += [_power(_divided(factor, portion), count) for portion, count in portions.items()]
        done += degrees[i]
    return [*factors, Complex.of(_constant(u.re, leading))]


def _divisors_between(divisors: Sequence[Divisor], start: int, end: int, degree: int) -> tuple[Divisor, ...]:
    """Spread the divisors' exponents evenly over `degree` factors; return the share of `start` to `end`."""
    return tuple(Divisor(base, power * end // degree - power * start // degree) for base, power in divisors)


def _divided(value: Complex, divisors: Sequence[Divisor]) -> Complex:
    """Divide `value` by each divisor, with a FENCE after each so that the optimiser cannot merge them."""
    for base, exponent in divisors:
        if exponent:
            value *= _power(Complex.of(base.re.lift(1)) / base, exponent)
            value = Complex(value.re.apply(Op.FENCE), value.im.apply(Op.FENCE))
    return value


def _factor(root: Root, scale: Fraction, u: Complex, v: Complex) -> Complex:
    """Compute scale * (u - root * v), or for a conjugate pair the product of both such factors."""
    re, im = root.re * scale, root.im * scale
    if not (u.is_real and v.is_real):
        factors = [
            Complex(
                _combination(scale, u.re, [(-re, v.re), (side, v.im)]),
                _combination(scale, u.im, [(-re, v.im), (-side, v.re)]),
            )
            for side in ((im, -im) if im else (im,))
        ]
        return functools.reduce(operator.mul, factors)
    # Far from the axis, a rounding of the real part is small beside the distance to the root.
    apart = _combination(scale, u.re, [(-re, v.re)], in_two_parts=2 * im < abs(re))
    height = (v * _constant(apart, im)).re
    return Complex.of(apart.apply(Op.FMA, apart, height * height) if im else apart)


def _combination(
    scale: Fraction, x: Term, others: Sequence[tuple[Fraction, Term]], in_two_parts: bool = True
) -> Term:
    """Compute scale * x plus multiples of other terms, by FMAs. The scale is a power of two."""
    multiples = [(c, term) for c, term in others if c and not term.is_constant(0)]
    if in_two_parts:
        highs = [(_high_part(c), term) for c, term in multiples]
        lows = [(c - _high_part(c), term) for c, term in multiples if c != _high_part(c)]
        multiples = highs + lows
    if not multiples or not multiples[0][1].is_constant(1):
        total = x if scale == 1 else x * _constant(x, scale)
    elif x.node.op is Op.MUL:  # which is then not rounded first
        a, b = x.operands
        a = a if scale == 1 else a * _constant(x, scale)
        total = a.apply(Op.FMA, b, _constant(x, multiples.pop(0)[0]))
    else:
        total = x.apply(Op.FMA, _constant(x, scale), _constant(x, multiples.pop(0)[0]))
    for c, term in multiples:
        constant = _constant(x, c)
        total = total + constant if term.is_constant(1) else term.apply(Op.FMA, constant, total)
    return total


def _horner(coefficients: Sequence[Fraction], u: Complex, v: Complex) -> Complex:
    value = Complex.of(u.re.lift(0))
    for step, coefficient in enumerate(reversed(coefficients)):
        value = value * u + _power(v, step) * _constant(u.re, coefficient)
    return value


def _high_part(value: Fraction) -> Fraction:
    return rounded(value, _magnitude(value) + 1 - FLOAT32_BITS)


def _magnitude(value: Fraction) -> int:
    """Return log2(abs(value)), to within 1."""
    return value.numerator.bit_length() - value.denominator.bit_length()


def _power(base: Complex, exponent: int) -> Complex:
    if not exponent:
        return Complex.of(base.re.lift(1))
    if base.is_real:
        return Complex.of(power(base.re, base.re.lift(exponent)))
    return cx.power(base, Complex.of(base.re.lift(exponent)))


def _constant(like: Term, value: Fraction) -> Term:
    return like.lift(Constant.ratio(value.numerator, value.denominator))
