"""The inverse trigonometric and hyperbolic functions of a complex value, as in `complex_functions`."""

import math

from alkajit.autodiff.rules.toolkit import pi
from alkajit.ir import Op, Term
from .complex_functions import argument, hypot, log, sqrt
from .complex_numbers import Complex, choose, times
from .custom_derivatives import holomorphic

_NEAR_POLE = 2**-60  # closer to 1, a quotient by the distance may overflow


# Kahan's formulas, in "Branch Cuts for Complex Elementary Functions" (1987).
# `left` is sqrt(1 - z), and `right` is sqrt(1 + z).
def _asin_by_roots(re: Term, left: Complex, right: Complex) -> Complex:
    return Complex(re.apply(Op.ATAN2, (left * right).re), (left.conjugate * right).im.apply(Op.ASINH))


def _acos_by_roots(left: Complex, right: Complex) -> Complex:
    return Complex(2 * left.re.apply(Op.ATAN2, right.re), (right.conjugate * left).im.apply(Op.ASINH))


def _acosh_by_acos(angle: Complex, is_below_axis: Term) -> Complex:
    return Complex(abs(angle.im), is_below_axis.choose(-angle.re, angle.re))


def _roots_of_reciprocal(z: Complex) -> tuple[Complex, Complex]:
    """Compute sqrt(1 - 1/z) and sqrt(1 + 1/z), without their cancellation next to 1 and -1."""
    is_near, inverse = z.larger_part.below(2), z.reciprocal
    left, right = (
        sqrt(Complex(is_near.choose(((z + step) / z).re, 1 + term.re), term.im))
        for step, term in ((-1, -inverse), (1, inverse))
    )
    return left, right


def _asin_derivative(z: Complex) -> Complex:
    return (sqrt(-z + 1) * sqrt(z + 1)).reciprocal


def _asec_derivative(z: Complex) -> Complex:
    left, right = _roots_of_reciprocal(z)
    return (z * left * right).reciprocal / z


def _asech_derivative(z: Complex) -> Complex:
    derivative = _asec_derivative(z)
    return choose((z.im > 0) | (asec(z).im > 0), derivative.over_i, derivative.times_i)


def _atanh_derivative(z: Complex) -> Complex:
    return (-z + 1).reciprocal / (z + 1)


@holomorphic(_asin_derivative)
def asin(z: Complex) -> Complex:
    return _asin_by_roots(z.re, sqrt(-z + 1), sqrt(z + 1))


@holomorphic(lambda z: -_asec_derivative(z))
def acsc(z: Complex) -> Complex:
    return _asin_by_roots(z.reciprocal.re, *_roots_of_reciprocal(z))


@holomorphic(lambda z: -_asin_derivative(z))
def acos(z: Complex) -> Complex:
    return _acos_by_roots(sqrt(-z + 1), sqrt(z + 1))


@holomorphic(_asec_derivative)
def asec(z: Complex) -> Complex:
    return _acos_by_roots(*_roots_of_reciprocal(z))


@holomorphic(lambda z: (sqrt(z - 1) * sqrt(z + 1)).reciprocal)
def acosh(z: Complex) -> Complex:
    return _acosh_by_acos(acos(z), z.im < 0)


@holomorphic(_asech_derivative)
def asech(z: Complex) -> Complex:
    # The side comes from z itself: the imaginary part of 1/z may underflow.
    return choose(z.equals_zero, z.re.lift(math.inf), _acosh_by_acos(asec(z), z.im > 0))


def _atanh_real_part(z: Complex) -> Term:
    """Compute half the logarithm of |1 + z|/|1 - z|, without subtracting two logarithms."""
    size = abs(z.re)
    far, near = abs(Complex(1 + size, z.im)), abs(Complex(1 - size, z.im))
    gap = size.below(math.inf).choose(size / (far * 0.25 + near * 0.25), 2)  # far - near
    is_near_pole = near.below(_NEAR_POLE)
    value = is_near_pole.choose(far.apply(Op.LOG) - near.apply(Op.LOG), (gap / near).apply(Op.LOG1P))
    return z.re if z.re.is_constant(0) else value * z.re.below(0).choose(-0.5, 0.5)


@holomorphic(_atanh_derivative)
def atanh(z: Complex) -> Complex:
    return Complex(_atanh_real_part(z), (argument(z + 1) - argument(-z + 1)) * 0.5)


@holomorphic(_atanh_derivative)
def acoth(z: Complex) -> Complex:
    angle = argument(Complex((z.re - 1) * (z.re + 1) + times(z.im, z.im), times(z.im, z.im.lift(-2))))
    angle = (z.im.equals(0) & (z.re > 0)).choose(-angle, angle)  # the cut changes sides at 0
    return choose(z.larger_part.below(2), Complex(_atanh_real_part(z), angle * 0.5), atanh(z.reciprocal))


def _over_squares(top: Complex, y: Complex, x: Complex) -> Complex:
    return top / (x + y.times_i) / (x - y.times_i)


@holomorphic(lambda y, x: _over_squares(x, y, x), lambda y, x: -_over_squares(y, y, x))
def atan2(y: Complex, x: Complex) -> Complex:
    on_reals = argument(Complex(x.re, y.re))
    if y.is_real and x.is_real:
        return Complex.of(on_reals)
    angle = log((x + y.times_i) / hypot(x, y)).over_i
    # Beside 1 and -1, that logarithm's operand has lost the digits of the angle, and the side of the cut.
    small = atanh((y / x).over_i).times_i
    turn = abs(angle.re).below(1).choose(0, (small.re > 0).choose(-pi(x.re), pi(x.re)))
    angle = choose(small.larger_part.below(0.5), small + turn, angle)
    return choose(y.im.equals(0) & x.im.equals(0), on_reals, angle)
