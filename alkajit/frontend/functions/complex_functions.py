"""The elementary functions of a complex value, on SymPy's principal branches.

Every cut comes from `sqrt` or `argument`, where a zero of either sign lies on the upper side. Errors are
a few ulp of the result's modulus, and no step overflows unless the result nearly does.
Each custom derivative is on the same side of each cut as the value.
"""

import math
from collections.abc import Callable

from alkajit.autodiff.rules.toolkit import pi, series
from alkajit.ir import Op, Term
from alkajit.special.integers import by_squaring
from .complex_numbers import UPSCALE, Complex, choose, plus, times, unsigned
from .custom_derivatives import holomorphic

MAX_MULTIPLIED_POWER = 128
_MAX_SAFE_EXPONENT = 88  # exp of it is finite in either precision
_EVEN = (Op.COS, Op.COSH)
# The derivative of sinc, over x, in powers of x**2. It serves up to 1.5.
SINC_DERIVATIVE = [(-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 12)]


def _symmetric(op: Op, x: Term) -> Term:
    """Apply an odd or even function, so that x and -x share one evaluation."""
    size, negated = unsigned(x)
    return -size.apply(op) if negated and op not in _EVEN else size.apply(op)


def _unless_zero(x: Term, value: Term) -> Term:
    """Return `value`, a multiple of x, but 0 where x is 0, even if its other factors are infinite."""
    return x.lift(0).below(abs(x)).choose(value, x)


def _unit(angle: Term) -> Complex:
    return Complex(_symmetric(Op.COS, angle), _symmetric(Op.SIN, angle))


def unit_by_half_turns(turns: Term) -> Complex:
    """Compute exp(I*pi*turns), with an exact result where `turns` is a multiple of 1/2."""
    quarters = (2 * turns + 0.5).apply(Op.FLOOR)
    rest = _unit(pi(turns) * (turns - quarters * 0.5))
    quadrant = quarters - 4 * (quarters * 0.25).apply(Op.FLOOR)
    rest = choose(quadrant.equals(1) | quadrant.equals(3), rest.times_i, rest)
    return choose(quadrant < 2, rest, -rest)


def _exponential(op: Op, exponent: Term, angle: Term) -> Complex:
    unit = _unit(angle)
    if exponent.constant is not None:
        return unit * exponent.apply(op)
    # In two factors where the modulus may overflow, since neither part need.
    is_safe = exponent.below(_MAX_SAFE_EXPONENT)
    first = is_safe.choose(exponent, exponent * 0.5).apply(op)
    second = is_safe.choose(1, first)
    angle, negated = unsigned(angle)
    im = _unless_zero(angle, times(times(angle.apply(Op.SIN), first), second))
    return Complex(times(times(unit.re, first), second), -im if negated else im)


@holomorphic(lambda z: exp(z))
def exp(z: Complex) -> Complex:
    return _exponential(Op.EXP, z.re, z.im)


@holomorphic(lambda z: exp2(z) * z.re.lift(2).apply(Op.LOG))
def exp2(z: Complex) -> Complex:
    return _exponential(Op.EXP2, z.re, times(z.im, z.im.lift(2).apply(Op.LOG)))


@holomorphic(exp)
def expm1(z: Complex) -> Complex:
    sine = _symmetric(Op.SIN, times(z.im, z.im.lift(0.5)))
    near_zero = z.re.apply(Op.EXPM1) * _symmetric(Op.COS, z.im) - 2 * times(sine, sine)
    value = exp(z)
    return Complex(z.re.below(1).choose(near_zero, value.re - 1), value.im)


def argument(z: Complex) -> Term:
    if z.is_real:
        return (z.re < 0).choose(pi(z.re), z.re.apply(Op.IS_NUMBER).choose(0, z.re))
    return (z.im + 0).apply(Op.ATAN2, z.re + 0)  # adding 0 clears the sign of a zero


@holomorphic(lambda z: z.reciprocal)
def log(z: Complex) -> Complex:
    if z.is_real or z.re.is_constant(0):
        return Complex(abs(z).apply(Op.LOG), argument(z))
    larger, smaller = z.larger_part, abs(z.re).apply(Op.MIN, abs(z.im))
    ratio = _unless_zero(smaller, smaller / larger)
    # Near the unit circle the two logarithms would cancel. The optimiser leaves fused steps as they are.
    is_near, square = abs(larger - 1).below(0.5), larger.apply(Op.FMA, larger, 0)
    excess = smaller.apply(Op.FMA, smaller, square - 1) + larger.apply(Op.FMA, larger, -square)
    rest = is_near.choose(excess, ratio * ratio).apply(Op.LOG1P)
    return Complex(is_near.choose(1, larger).apply(Op.LOG) + rest * 0.5, argument(z))


@holomorphic(lambda z: (z + 1).reciprocal)
def log1p(z: Complex) -> Complex:
    near_zero = plus(z.re * (z.re + 2), times(z.im, z.im)).apply(Op.LOG1P) * 0.5
    shifted = log(z + 1)
    return Complex(z.larger_part.below(0.25).choose(near_zero, shifted.re), shifted.im)


def sqrt(z: Complex) -> Complex:
    if z.is_real:
        root, is_negative = abs(z.re).apply(Op.SQRT), z.re.below(0)
        return Complex(is_negative.choose(0, root), is_negative.choose(root, 0))
    return _sqrt_off_axis(z)


@holomorphic(lambda z: sqrt(z).reciprocal * 0.5)
def _sqrt_off_axis(z: Complex) -> Complex:
    is_small = z.larger_part.below(1)
    scaled = z * is_small.choose(2 * UPSCALE, 0.125)
    larger = (abs(scaled.re) + abs(scaled)).apply(Op.SQRT) * is_small.choose(0.5 / UPSCALE**0.5, 2)
    smaller = _unless_zero(z.im, z.im / (2 * larger))
    return choose(
        z.re.below(0), Complex(abs(smaller), (z.im < 0).choose(-larger, larger)), Complex(larger, smaller)
    )


@holomorphic(lambda z, w: z / hypot(z, w), lambda z, w: w / hypot(z, w))
def hypot(z: Complex, w: Complex) -> Complex:
    larger = z.larger_part.apply(Op.MAX, w.larger_part)
    scale = larger.equals(0).choose(1, larger)  # so that the squares stay in range
    z, w = z / scale, w / scale
    return sqrt(z * z + w * w) * scale


def power(base: Complex, exponent: Complex) -> Complex:
    constant = exponent.re.constant if exponent.is_real else None
    if constant is not None and abs(float(constant)) <= MAX_MULTIPLIED_POWER:
        if constant.is_integer:
            return _integer_power(base, int(constant))
        if constant.exponent == -1:
            return (_half_power if float(constant) < 1 else _flat_half_power)(base, exponent)
    return _any_power(base, exponent)


def _partial_by_base(base: Complex, exponent: Complex) -> Complex:
    derivative = exponent * power(base, exponent - 1)
    return choose(exponent.equals_zero & base.equals_zero, base.re.lift(0), derivative)


def _partial_by_exponent(base: Complex, exponent: Complex) -> Complex:
    return (power(base, exponent) * log(base)).patched(base.equals_zero & (exponent.re > 0), 0)


like_power = holomorphic(_partial_by_base, _partial_by_exponent)


def _half_power(base: Complex, exponent: Complex) -> Complex:
    assert exponent.re.constant is not None
    return _integer_power(sqrt(base), int(2 * float(exponent.re.constant)))


_flat_half_power = like_power(_half_power)  # its derivative at 0 is finite, unlike the root's


@like_power
def _any_power(base: Complex, exponent: Complex) -> Complex:
    if not exponent.is_real:
        at_zero = exponent.equals_zero.choose(1, (exponent.re > 0).choose(0, math.nan))
        return choose(base.equals_zero, at_zero, exp(exponent * log(base)))
    half_turns = (base.re < 0).choose(1, 0) if base.is_real else argument(base) / pi(base.re)
    unit, size = unit_by_half_turns(exponent.re * half_turns), abs(base).apply(Op.POW, exponent.re)
    return Complex(_unless_zero(unit.re, unit.re * size), _unless_zero(unit.im, unit.im * size))


def _integer_power(base: Complex, degree: int) -> Complex:
    if not degree:
        return Complex.of(base.re.lift(1))
    return by_squaring(base if degree > 0 else base.reciprocal, abs(degree))


def direction(z: Complex) -> Complex:
    """Compute z/abs(z), for a z other than zero."""
    scaled = z * z.larger_part.below(1).choose(UPSCALE, 0.0625)
    return scaled / abs(scaled)


@holomorphic(lambda z: cosh(z))
def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, Op.SINH, Op.COSH)


@holomorphic(sinh)
def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, Op.COSH, Op.SINH)


def _hyperbolic(z: Complex, with_cosine: Op, with_sine: Op) -> Complex:
    unit = _unit(z.im)
    sine, negated = unsigned(unit.im)
    im = times(sine, _symmetric(with_sine, z.re))
    im = im if z.re.constant is not None else _unless_zero(sine, im)
    return Complex(times(unit.re, _symmetric(with_cosine, z.re)), -im if negated else im)


@holomorphic(lambda z: sech(z) * sech(z))
def tanh(z: Complex) -> Complex:
    tangent, hyperbolic, secant = _symmetric(Op.TAN, z.im), _symmetric(Op.TANH, z.re), _sech(z.re)
    both = times(tangent, hyperbolic)
    top = Complex(times(hyperbolic, times(tangent, tangent) + 1), times(times(tangent, secant), secant))
    return top / (times(both, both) + 1)


@holomorphic(lambda z: -csch(z) * csch(z))
def coth(z: Complex) -> Complex:
    return tanh(z).reciprocal


@holomorphic(lambda z: -sech(z) * tanh(z))
def sech(z: Complex) -> Complex:
    unit = _unit(z.im)
    return Complex.of(_sech(z.re)) / Complex(unit.re, times(unit.im, _symmetric(Op.TANH, z.re)))


@holomorphic(lambda z: -csch(z) * coth(z))
def csch(z: Complex) -> Complex:
    unit = _unit(z.im)
    return Complex.of(_sech(z.re)) / Complex(times(unit.re, _symmetric(Op.TANH, z.re)), unit.im)


def _sech(x: Term) -> Term:
    return 1 / _symmetric(Op.COSH, x)


def rotated(odd_function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Turn an odd function f into I*f(z/I): sin from sinh, asinh from asin, and so on."""
    return lambda z: odd_function(z.over_i).times_i


def _sinc_derivative(z: Complex) -> Complex:
    return choose(z.larger_part.below(1), z * series(z * z, SINC_DERIVATIVE), (cosh(z.over_i) - sinc(z)) / z)


@holomorphic(_sinc_derivative)
def sinc(z: Complex) -> Complex:
    half = z * 0.5  # sin(z) overflows before the quotient does
    return choose(half.equals_zero, z.re.lift(1), rotated(sinh)(half) / half * cosh(half.over_i))
