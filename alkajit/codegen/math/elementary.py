"""Inline lowerings of exp, log, sin and cos, for targets with fused multiply-add.

Each branches to a slow path for rare operands. `is_approximate` omits that of exp, sin and cos.
"""

import math
from collections.abc import Callable

from alkajit.codegen.llvm.operators import Number, helper_function, with_slow_path
from . import coefficients
from .range_reduction import half_pi_in_parts, log_of_two_in_parts, reduce_huge

# Up to these, Cody-Waite reduction with three parts of pi/2 keeps every digit of the remainder.
_HUGE_ANGLE = {"double": 2.0**40, "float": 2.0**17}
_NEAR_ROOT_OF_HALF = 181 / 256


def nearest_integer(x: Number, factor: float, unit: float = 1) -> tuple[Number, Number]:
    """Round `x * factor` to whole units. Return it, and an integer whose low bits count the units."""
    shift = 1.5 * 2**x.format.fraction_bits * unit
    shifted = x.fma(factor, shift)
    return shifted - shift, shifted.bits()


def is_huge_angle(x: Number) -> Number:
    # NaN needs no slow path, but the high bits of a huge scalar can look like one.
    return x.compare_high_bits("ogt" if x.type.lanes else "ugt", _HUGE_ANGLE[x.type.element], absolute=True)


@helper_function()
def sincos(x: Number, *, is_approximate: bool = False) -> Number:
    """Compute sin(x) and cos(x), as a `Number.pair`. Huge angles take the slow path."""
    element, width = x.type.element, x.format.width
    quarters, quadrant = nearest_integer(x, 2 / math.pi)
    reduced = x
    for part in half_pi_in_parts(x.format):
        reduced = quarters.fma(-part, reduced)

    def reduce_exactly() -> list[Number]:
        pair = reduce_huge(x)
        return [pair.half(0), pair.half(1).bits()]

    if not is_approximate:
        reduced, quadrant = with_slow_path(is_huge_angle(x), [reduced, quadrant], reduce_exactly)
    square = reduced * reduced
    # Adding 0 keeps the sign of sin(-0.0).
    sine = square.polynomial([0, *coefficients.SIN[element]]).fma(reduced, reduced)
    cosine = square.polynomial([1, -0.5, *coefficients.COS[element]])
    odd_bit, second_half, sign = quadrant << width - 1, quadrant << width - 2, 1 << width - 1
    is_odd = odd_bit.compare("slt", 0)
    sine, cosine = sine.where(is_odd, cosine), cosine.where(is_odd, sine)
    sine = (sine.bits() ^ second_half & sign).real()
    return sine.pair((cosine.bits() ^ (second_half ^ odd_bit) & sign).real())


@helper_function()
def exp(x: Number, *, is_approximate: bool = False) -> Number:
    """Compute exp(x). If `is_approximate`, results outside the normal range become 0 or inf."""
    format = x.format
    k, exponent = nearest_integer(x, 1 / math.log(2))
    high, low = log_of_two_in_parts(format)
    reduced = k.fma(-low, k.fma(-high, x))
    near_one = reduced.polynomial([1, 1, *coefficients.EXP[x.type.element]])

    def scaled(number: Number, power: Number) -> Number:
        return (number.bits() + (power << format.fraction_bits)).real()

    def scale_in_two_steps() -> list[Number]:
        half, limit = exponent >> 1, (x + math.inf).where(x.compare("olt", 0), 0)
        farthest = math.ceil((format.bias + format.fraction_bits) * math.log(2))
        is_far = x.compare_high_bits("ugt", farthest, absolute=True)
        # The factors are replaced, not their product, since a CPU takes 100 cycles to underflow.
        return [
            scaled(near_one, half).where(is_far, limit) * scaled(x.lift(1), exponent - half).where(is_far, 1)
        ]

    result, normal_limit = scaled(near_one, exponent), (format.bias - 1) * math.log(2)
    if is_approximate:
        result = result.where(x.compare_high_bits("ugt", (format.bias + 1) * math.log(2)), x + math.inf)
        return result.where(x.compare_high_bits("olt", -normal_limit), 0)
    is_extreme = x.compare_high_bits("uge", math.floor(normal_limit), absolute=True)
    return with_slow_path(is_extreme, [result], scale_in_two_steps)[0]


@helper_function()
def log(x: Number, *, divide: Callable[[Number, Number], Number] = Number.__truediv__) -> Number:
    """Compute log(x). Zero, negative, subnormal and non-finite operands take the slow path."""
    format = x.format
    unit = 2**format.fraction_bits  # as bits, one step of the exponent; as a float, its ulp is 1
    offset = x.lift(unit + format.bias)

    def normalize() -> list[Number]:
        """Scale up a subnormal x, or choose an exponent offset that makes the result infinite or NaN."""
        special = (-x).where(x.compare("olt", 0), math.nan).where(x.compare("oeq", 0), math.inf)
        is_subnormal = x.compare("ogt", 0) & x.compare("olt", 1)
        return [x * unit, special.where(is_subnormal, unit + format.bias + format.fraction_bits)]

    is_special = (x.bits() - unit).compare("uge", format.bits_of(math.inf) - unit)
    x, offset = with_slow_path(is_special, [x, offset], normalize)
    lowest = format.bits_of(_NEAR_ROOT_OF_HALF)
    moved = x.bits() + (format.bits_of(1) - lowest)
    exponent = (moved >> format.fraction_bits | format.bits_of(unit)).real() - offset
    near_one = ((moved & unit - 1) + lowest).real()
    # log(1 + f) is 2 atanh(s) for s = f / (2 + f). As 2 s = f - s f, the error of s barely counts.
    f = near_one - 1
    s = divide(f, near_one + 1)
    square = s * s
    correction = square.fma(square.polynomial(coefficients.ATANH[x.type.element]), -f)
    return exponent.fma(math.log(2), s.fma(correction, f))


def rsqrt(x: Number) -> Number:
    return x.lift(1) / x.intrinsic("sqrt")
