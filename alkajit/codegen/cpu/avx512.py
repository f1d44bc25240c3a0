"""Inline lowerings built on the instructions of AVX-512.

One permute reads a table of 16 entries, which keeps the polynomials short. `tools/fit_tables.py` makes both.
The instructions that take a float apart and scale it know the special values, which saves branches.
"""

import functools
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

from alkajit.codegen.llvm.operators import Lowering, Number, helper_function, with_slow_path
from alkajit.codegen.llvm.values import I32, Type, Value, comma_list
from alkajit.codegen.math.elementary import is_huge_angle, nearest_integer
from alkajit.codegen.math.range_reduction import half_pi_in_parts, log_of_two_in_parts, reduce_huge
from alkajit.ir import Op
from .registers import by_register

REGISTER_BYTES = 64
_ENTRIES = 16
_CURRENT_ROUNDING = I32.constant(4)
# For `getmant`: a significand from 3/4 to 3/2, and for a negative operand NaN, or else that of its size.
_NAN_IF_NEGATIVE, _OF_SIZE = I32.constant(0b1011), I32.constant(0b0111)
# (1/sqrt(1 - e) - 1) / e for |e| < 2**-13. The second coefficient also stands in for the fourth.
_RSQRT_SERIES = 1 / 2, 3 / 8 + 0.23 * 2**-26, 5 / 16
_TANH_IS_ONE = 20


def rsqrt(x: Number) -> Number:
    """Compute 1/sqrt(x) to about 1 ulp, by refining an estimate. A root and a division take longer."""
    writer, lanes = x.writer, x.type.lanes
    seeds = _instruction("rsqrt14", x.of(writer.with_lanes(x.value, lanes or _width(x))), rounding=())
    seed = x.of(writer.with_lanes(seeds.value, lanes))
    root = x * seed  # NaN where the seed is 0 or infinite, and so exact
    error = (-root).fma(seed, 1)
    if x.type.element == "float":
        refined = (seed * 0.5).fma(error, seed)
    else:
        refined = error.polynomial(_RSQRT_SERIES).fma(seed * error, seed)
    return seed.where(root.compare("ord", root), refined)


@helper_function()
def exp(x: Number) -> Number:
    return _exp(x)


@helper_function()
def tanh(x: Number) -> Number:
    """Compute tanh(x) as h / (h + 1), where h is expm1(2 |x|) / 2."""
    fits, size = _fits(x), _at_most(x.intrinsic("fabs"), _TANH_IS_ONE)
    doublings, entry = nearest_integer(size + size, 1 / math.log(2), 1 / _ENTRIES)
    high, low = log_of_two_in_parts(x.format)
    rest = doublings.fma(-high, size + size) + doublings.fma(-low, _look_up(fits["power_errors"], entry))
    excess = (rest * rest.polynomial(fits["expm1"])).fma(rest, rest)
    power = _instruction("mask.scalef", _look_up(fits["powers"], entry), doublings - 1)
    half = power.fma(excess, power - 0.5)
    # The quotient only corrects h, or else 1. That damps its rounding, and keeps the approach to 1 monotonic.
    bound = _at_most(half, 1)
    return (-bound).fma(bound / (half + 1), bound).intrinsic("copysign", x)


@helper_function()
def log(x: Number) -> Number:
    significand, inverse, high, low = _log_in_parts(x, _NAN_IF_NEGATIVE)
    excess = significand.fma(inverse, -1)
    rest = (excess * excess).fma(excess.polynomial(_fits(x)["log1p"]), low)
    return high + (excess + rest)


@helper_function()
def power(x: Number, y: Number) -> Number:
    """Compute x**y as exp(y log(x)), with the exponent as a double word. An exact result comes out exact."""
    high, low, rough = _long_log(x)
    exponent = y * high
    result = _exp(exponent, y.fma(low, y.fma(high, -exponent)))
    is_extreme = exponent.intrinsic("fabs").compare("ueq", math.inf)

    def special() -> list[Number]:
        """Give C's results for a base that is not positive, and for operands that are not finite."""
        direction, half = y * rough, y * 0.5
        limit = (direction * math.inf).where(direction.compare("olt", 0), 0)
        is_one = y.compare("oeq", 0) | x.intrinsic("fabs").compare("oeq", 1)
        size = result.where(is_extreme, limit.where(is_one, 1))
        is_integer = y.intrinsic("floor").compare("oeq", y)
        is_odd = is_integer & half.intrinsic("floor").compare("one", half)
        is_complex = x.compare("olt", 0) & x.compare("ogt", -math.inf) & (is_integer ^ 1)
        return [size.where(is_odd, size.intrinsic("copysign", x)).where(is_complex, math.nan)]

    return with_slow_path(is_extreme | x.compare("olt", 0), [result], special)[0]


@helper_function()
def sincos(x: Number) -> Number:
    """Compute sin(x) and cos(x), as a `Number.pair`, from those of the nearest sixteenth of a turn."""
    fits, per_quadrant = _fits(x), _ENTRIES // 4

    def reduce(angle: Number) -> list[Number]:
        steps, entry = nearest_integer(angle, _ENTRIES / math.tau)
        for part in half_pi_in_parts(x.format):
            angle = steps.fma(-part / per_quadrant, angle)
        return [angle, entry]

    def reduce_exactly() -> list[Number]:
        pair = reduce_huge(x)
        angle, entry = reduce(pair.half(0))
        return [angle, entry + pair.half(1).bits() * per_quadrant]

    angle, entry = with_slow_path(is_huge_angle(x), reduce(x), reduce_exactly)
    square, sines = angle * angle, fits["sines"]
    # These are (angle - sine) and (1 - cosine), over the square. Adding 0 keeps the sign of sin(-0.0).
    odd = square.polynomial([-c for c in fits["sin"]]).fma(angle, 0)
    even = square.polynomial([-c for c in fits["cos"]])

    def rotated(value: Number, slope: Number) -> Number:
        return value + slope.fma(angle, -square * slope.fma(odd, value * even))

    sine, cosine = _look_up(sines, entry), _look_up(sines[per_quadrant:] + sines[:per_quadrant], entry)
    return rotated(sine, cosine).pair(rotated(cosine, -sine))


@helper_function()
def erf(x: Number) -> Number:
    """Compute erf(x) by one of 16 polynomials, each for an interval of |x|."""
    step, columns = _fits(x)["erf_step"], _fits(x)["erf"]
    size = _at_most(x.intrinsic("fabs"), (_ENTRIES - 0.6) * step)
    steps, entry = nearest_integer(size, 1 / step)
    coefficients = (_look_up(column, entry) for column in reversed(columns))
    return functools.reduce(steps.fma(-step, size).fma, coefficients).intrinsic("copysign", x)


FOR_VECTORS: dict[Op, Lowering] = {
    Op.EXP: exp,
    Op.TANH: tanh,
    Op.LOG: log,
    Op.POW: power,
    Op.SIN: sincos,
    Op.COS: sincos,
    Op.ERF: erf,
}


def _exp(x: Number, low: Number | None = None) -> Number:
    """Compute exp(x + low), for a `low` that is far smaller."""
    fits = _fits(x)
    is_zero = x.compare("olt", -(x.format.bias + x.format.fraction_bits + 1) * math.log(2))
    doublings, entry = nearest_integer(x, 1 / math.log(2), 1 / _ENTRIES)
    for part in log_of_two_in_parts(x.format):
        x = doublings.fma(-part, x)
    x = x + low if low else x
    excess = x.polynomial([1, *fits["exp"]]).fma(x, _look_up(fits["power_errors"], entry))
    power = _look_up(fits["powers"], entry)
    # An underflow takes 100 cycles, so 0 is scaled instead. An infinite exponent makes even NaN infinite.
    return _instruction("mask.scalef", power.fma(excess, power).where(is_zero, 0), doublings)


def _log_in_parts(x: Number, mode: Value) -> tuple[Number, Number, Number, Number]:
    """Find s, i, h and l such that log(x) is h + l + log(s * i), and s * i is within 1/30 of 1."""
    fits, significand = _fits(x), _instruction("mask.getmant", x, options=[mode])
    exponent = _instruction("mask.getexp", x) - _instruction("mask.getexp", significand)
    entry = significand.fma(fits["log_steps"], 1.5 * 2**x.format.fraction_bits).bits()
    tables = fits["log_highs"], fits["log_lows"]
    high, low = (
        exponent.fma(part, _look_up(table, entry))
        for part, table in zip(fits["log_of_two"], tables, strict=True)
    )
    return significand, _look_up(fits["inverses"], entry), high, low


def _long_log(x: Number) -> tuple[Number, Number, Number]:
    """Compute log(|x|) as a double word with 10 more bits, and an estimate that holds at 0 and inf too."""
    significand, inverse, high, low = _log_in_parts(x, _OF_SIZE)
    product, excess = significand * inverse, significand.fma(inverse, -1)
    excess_error = product - 1 - excess + significand.fma(inverse, -product)
    linear, half = high + excess, excess * -0.5
    quadratic = half.fma(excess, linear)
    low += (-excess).fma(excess_error, excess_error) + (high - linear + excess)
    low += half.fma(excess, linear - quadratic)
    low = (excess * excess * excess).fma(excess.polynomial(_fits(x)["long_log1p"]), low)
    total = quadratic + low
    return total, quadratic - total + low, linear


def _at_most(x: Number, limit: float) -> Number:
    return x.where(x.compare("ogt", limit), limit)  # which keeps NaN


def _width(x: Number) -> int:
    return REGISTER_BYTES // x.type.element_bytes


def _instruction(
    name: str,
    *operands: Number,
    options: Sequence[Value] = (),
    rounding: Sequence[Value] = (_CURRENT_ROUNDING,),
) -> Number:
    """Apply an instruction to all the lanes of each register."""
    x, width = operands[0], _width(operands[0])
    name = f"llvm.x86.avx512.{name}.{'ps' if x.type.element == 'float' else 'pd'}.512"

    def apply(parts: list[Value]) -> Value:
        unmasked = parts[0], Type(f"i{width}").constant(-1)
        return x.writer.call(parts[0].type, name, [*parts, *options, *unmasked, *rounding])

    return x.of(by_register(x.writer, apply, [operand.value for operand in operands], width))


def _look_up(table: Sequence[float], entry: Number) -> Number:
    """Read a table of 16 floats, at the lowest four bits of each lane."""
    width, is_single = _width(entry), entry.type.element == "i32"
    element = Type("float" if is_single else "double")
    type = Type(element.element, width)
    first, *second = (
        Value(type, f"<{comma_list(map(element.constant, table[start : start + width]))}>")
        for start in range(0, _ENTRIES, width)
    )
    name = f"llvm.x86.avx512.{'permvar.sf' if is_single else 'vpermi2var.pd'}.512"

    def permute(parts: list[Value]) -> Value:
        return entry.writer.call(type, name, [first, *parts, *second])

    return entry.of(by_register(entry.writer, permute, [entry.value], width))


def _fits(x: Number) -> Any:
    return _read_fits()[x.type.element]


@functools.cache
def _read_fits() -> Any:
    return json.loads(resources.files(__package__).joinpath("avx512.json").read_text())
