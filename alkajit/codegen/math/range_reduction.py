"""Argument reduction: Cody-Waite constants, and Payne-Hanek for angles of any size."""

import math

from alkajit.codegen.llvm.operators import FloatFormat, Number, helper_function
from alkajit.codegen.llvm.values import I32, POINTER, Type, Value
from alkajit.ir.constants import evaluate, mp

_WORD = 32


def half_pi_in_parts(format: FloatFormat) -> list[float]:
    """Split pi/2 into three floats. All are positive, so that subtracting 0 times each keeps -0.0."""
    rest, parts = _pi_times_two_to(255), []  # in units of 2**-256
    for _ in range(3):
        dropped = rest.bit_length() - format.fraction_bits - 1
        parts.append(math.ldexp(rest >> dropped, dropped - 256))
        rest %= 1 << dropped
    return parts


def log_of_two_in_parts(format: FloatFormat) -> tuple[float, float]:
    high = format.rounded(math.log(2))
    return high, float(evaluate(lambda: mp.ln2 - high))


@helper_function("noinline cold")
def reduce_huge(x: Number) -> Number:
    """Reduce x modulo pi/2, if |x| >= 2. Return a `pair`: the remainder, and the quadrant as raw bits."""
    writer, lanes = x.writer, x.type.lanes
    if not lanes:
        return _reduce(x)
    empty = Value(Type(x.type.element, 2 * lanes), "poison")
    with writer.loop(I32.constant(0), I32.constant(lanes), I32.constant(1), [empty]) as loop:
        pair, (pairs,) = _reduce(x.lane(loop.index)), loop.carried
        for half in range(2):
            index = x.of(loop.index) + half * lanes
            pairs = writer.emit(pairs.type, f"insertelement {pairs}, {pair.half(half).value}, {index.value}")
        loop.next = [pairs]
    return x.of(loop.carried[0])


def _reduce(x: Number) -> Number:
    format, bits = x.format, x.bits()
    width, digits = 3 * format.width, format.fraction_bits + 1
    leading_one = 1 << format.fraction_bits
    mantissa = (bits & leading_one - 1 | leading_one).cast("zext", f"i{width}")
    # The product's overflow is full turns, so what remains is a fraction of a turn.
    turn = mantissa * _bits_of_inverse_turn(x, width)
    turn = turn.where(bits.compare("slt", 0), turn.lift(0) - turn)

    def piece(index: int) -> Number:
        """Convert the index-th significand-sized chunk of the remainder to a float, in units of pi/2."""
        leading = (turn << 2 + index * digits >> width - format.width).cast("trunc", bits.type.element)
        kept = leading & -(1 << format.width - digits)
        unit = math.ldexp(1, -format.width - index * digits)
        return kept.cast("uitofp" if index else "sitofp", x.type.element) * unit

    first, second, third = map(piece, range(3))
    high = first + second
    low = first - high + second + third
    half_pi, half_pi_rest, _ = half_pi_in_parts(format)
    rest = high.fma(half_pi, low.fma(half_pi, high * half_pi_rest))
    eighths = (turn >> width - 3).cast("trunc", bits.type.element)
    return x.fma(0, rest).pair((eighths + 1 >> 1).real())  # 0 * x is NaN unless x is finite


def _bits_of_inverse_turn(x: Number, width: int) -> Number:
    """Load the `width` bits of 1 / (2 pi) that decide the fractional part of x / (2 pi)."""
    writer, format = x.writer, x.format
    largest = 2 * format.bias + 1  # the largest biased exponent
    scale = largest - format.bias - format.fraction_bits + width
    inverse = (1 << 2 * scale) // _pi_times_two_to(scale + 1)
    starts = range(0, format.bias + 1 + width + _WORD, _WORD)
    table = writer.table([I32.constant((inverse >> start) % 2**_WORD) for start in starts], POINTER)
    # The mask keeps the lanes of a vector that are not huge inside the table.
    skipped = (x.bits() >> format.fraction_bits ^ largest) & format.bias
    address = writer.offset(table, (skipped >> 5 << 2).value)
    wide = Type(f"i{width + _WORD}")
    words = x.of(writer.load(wide, address, align=4))
    return (words >> (skipped & _WORD - 1).cast("zext", wide.element)).cast("trunc", f"i{width}")


def _pi_times_two_to(power: int) -> int:
    return int(evaluate(lambda: mp.floor(mp.ldexp(mp.pi, power))))
