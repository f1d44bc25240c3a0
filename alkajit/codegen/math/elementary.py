"""exp, log, sin and cos for targets that fuse multiplication and addition.

With `is_ordinary`, a function leaves out its branch for the operands that its comment calls rare.
"""

import math
from collections.abc import Callable

from alkajit.codegen.llvm.operators import Number, mended, subroutine
from alkajit.ir.constants import mp
from . import coefficients
from .range_reduction import half_pi_in_parts, reduce_huge

# Up to these, three parts of pi/2 leave a remainder with all its digits.
_HUGE_ANGLE = {"double": 2.0**40, "float": 2.0**17}
_NEAR_ROOT_OF_HALF = 181 / 256


def nearest_whole(x: Number, factor: float) -> tuple[Number, Number]:
    """The product rounded to a whole number, and an integer that ends in the same bits."""
    shift = 1.5 * 2**x.format.fraction_bits
    shifted = x.fma(factor, shift)
    return shifted - shift, shifted.bits()


@subroutine()
def sincos(x: Number, *, is_ordinary: bool = False) -> Number:
    """The pair of both. Huge angles are rare."""
    element, width = x.type.element, x.format.width
    quarters, quadrant = nearest_whole(x, 2 / math.pi)
    rest = x
    for part in half_pi_in_parts(x.format):
        rest = quarters.fma(-part, rest)

    def reduce_exactly() -> list[Number]:
        both = reduce_huge(x)
        return [both.half(0), both.half(1).bits()]

    if not is_ordinary:
        is_huge = x.compare_roughly("ugt", _HUGE_ANGLE[element], by_size=True)
        rest, quadrant = mended(is_huge, [rest, quadrant], reduce_exactly)
    square = rest * rest
    # Adding 0 keeps the sign of sin(-0.0).
    sine = square.polynomial([0, *coefficients.SIN[element]]).fma(rest, rest)
    cosine = square.polynomial([1, -0.5, *coefficients.COS[element]])
    odd, far, sign = quadrant << width - 1, quadrant << width - 2, 1 << width - 1
    is_odd = odd.compare("slt", 0)
    sine, cosine = sine.where(is_odd, cosine), cosine.where(is_odd, sine)
    return (sine.bits() ^ far & sign).real().pair((cosine.bits() ^ (far ^ odd) & sign).real())


@subroutine()
def exp(x: Number, *, is_ordinary: bool = False) -> Number:
    """Results that are not normal numbers are rare. Without their branch, they are 0 or infinite."""
    format = x.format
    whole, exponent = nearest_whole(x, 1 / math.log(2))
    high = format.rounded(math.log(2))
    rest = whole.fma(-float(mp.ln2 - high), whole.fma(-high, x))
    near_one = rest.polynomial([1, 1, *coefficients.EXP[x.type.element]])

    def scaled(number: Number, power: Number) -> Number:
        return (number.bits() + (power << format.fraction_bits)).real()

    def scale_in_two_steps() -> list[Number]:
        half = exponent >> 1
        product = scaled(near_one, half) * scaled(x.lift(1), exponent - half)
        limit = (x + math.inf).where(x.compare("olt", 0), 0)
        return [product.where(x.compare_roughly("ugt", format.bias, by_size=True), limit)]

    result, reach = scaled(near_one, exponent), (format.bias - 1) * math.log(2)
    if is_ordinary:
        result = result.where(x.compare_roughly("ugt", (format.bias + 1) * math.log(2)), x + math.inf)
        return result.where(x.compare_roughly("olt", -reach), 0)
    return mended(x.compare_roughly("uge", math.floor(reach), by_size=True), [result], scale_in_two_steps)[0]


@subroutine()
def log(x: Number, *, divide: Callable[[Number, Number], Number] = Number.__truediv__) -> Number:
    """All but positive normal numbers are rare."""
    format = x.format
    unit = 2**format.fraction_bits  # as bits, one step of the exponent; as a real, one whose last bit is 1
    offset = x.lift(unit + format.bias)

    def normalize() -> list[Number]:
        """The offset turns the result into an infinity or NaN where it must be one."""
        special = (-x).where(x.compare("olt", 0), math.nan).where(x.compare("oeq", 0), math.inf)
        is_subnormal = x.compare("ogt", 0) & x.compare("olt", 1)
        return [x * unit, special.where(is_subnormal, unit + format.bias + format.fraction_bits)]

    is_rare = (x.bits() - unit).compare("uge", format.bits_of(math.inf) - unit)
    x, offset = mended(is_rare, [x, offset], normalize)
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
