"""Takes whole quarter turns off an angle of any size, in integers that are as wide as it takes."""

import math

from alkajit.codegen.llvm.operators import Format, Number, subroutine
from alkajit.codegen.llvm.writer import I32, POINTER, Type, Value
from alkajit.ir.constants import mp

_WORD = 32


def half_pi_in_parts(format: Format) -> list[float]:
    """Three, all positive, so that taking 0 times each from -0.0 leaves -0.0."""
    rest, parts = _pi_times_two_to(255), []  # in units of 2**-256
    for _ in range(3):
        dropped = rest.bit_length() - format.fraction_bits - 1
        parts.append(math.ldexp(rest >> dropped, dropped - 256))
        rest %= 1 << dropped
    return parts


@subroutine("noinline cold")
def reduce_huge(x: Number) -> Number:
    """The pair of what is left, and of a real whose bits count the quarter turns. Only for |x| >= 2."""
    writer, lanes = x.writer, x.type.lanes
    if not lanes:
        return _reduce(x)
    empty = Value(Type(x.type.element, 2 * lanes), "poison")
    with writer.loop(I32.constant(0), I32.constant(lanes), I32.constant(1), [empty]) as loop:
        both, (pairs,) = _reduce(x.lane(loop.index)), loop.carried
        for half in range(2):
            index = x.of(loop.index) + half * lanes
            pairs = writer.emit(pairs.type, f"insertelement {pairs}, {both.half(half).value}, {index.value}")
        loop.following = [pairs]
    return x.of(loop.carried[0])


def _reduce(x: Number) -> Number:
    format, bits = x.format, x.bits()
    width, digits = 3 * format.width, format.fraction_bits + 1
    leading_one = 1 << format.fraction_bits
    mantissa = (bits & leading_one - 1 | leading_one).cast("zext", f"i{width}")
    # The product's overflow is whole turns, so what stays is the fraction of one.
    turn = mantissa * _bits_of_inverse_turn(x, width)
    turn = turn.where(bits.compare("slt", 0), turn.lift(0) - turn)

    def piece(index: int) -> Number:
        """Of the fraction of a quarter turn, from -1/2 to 1/2: as many bits as a real holds."""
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
    """The first of those in 1 / (2 pi) that do not make whole turns of x's last place."""
    writer, format = x.writer, x.format
    largest = 2 * format.bias + 1  # of the exponent's field
    scale = largest - format.bias - format.fraction_bits + width
    inverse = (1 << 2 * scale) // _pi_times_two_to(scale + 1)
    starts = range(0, format.bias + 1 + width + _WORD, _WORD)
    table = writer.table([I32.constant((inverse >> start) % 2**_WORD) for start in starts], POINTER)
    # The mask keeps the lanes of a vector that are not huge inside the table.
    skipped = (x.bits() >> format.fraction_bits ^ largest) & format.bias
    address = writer.offset(table, (skipped >> 5 << 2).value)
    wide = Type(f"i{width + _WORD}")
    words = x.of(writer.emit(wide, f"load {wide}, {address}, align 4"))
    return (words >> (skipped & _WORD - 1).cast("zext", wide.element)).cast("trunc", f"i{width}")


def _pi_times_two_to(power: int) -> int:
    return int(mp.ldexp(mp.pi(prec=power + 64), power))
