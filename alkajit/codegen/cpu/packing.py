"""A CPU kernel that copies strided arrays to or from one buffer, in which each is contiguous.

Its work items are the buffer's bytes. Its argument buffer holds 8-byte words:

    the buffer's address, whether to copy into it, and the number of arrays
    the address of each array
    for each array: where it starts and stops in the buffer, the bytes in each of its contiguous runs, and
        the extent and the stride of each axis that the runs lie along, from the last
"""

import itertools

from alkajit.codegen.abi import WORD
from alkajit.codegen.llvm.values import I64, ONE, POINTER, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter

ENTRY = "alkajit_pack"


def packing_kernel(rank: int) -> FunctionWriter:
    writer = FunctionWriter(f"void @{ENTRY}(ptr %frame, i64 %start, i64 %stop)")
    args = writer.parameter(POINTER, "%frame")
    start, stop = writer.parameter(I64, "%start"), writer.parameter(I64, "%stop")

    def read(base: Value, word: int, type: Type = I64) -> Value:
        return writer.load(type, writer.advance(base, I64.constant(word), WORD))

    buffer, count = read(args, 0, POINTER), read(args, 2)
    is_packing = writer.less(ZERO, read(args, 1))
    addresses = writer.advance(args, I64.constant(3), WORD)
    with writer.loop(ZERO, count, ONE) as arrays:
        first = read(writer.advance(addresses, arrays.index, WORD), 0, POINTER)
        layout = writer.advance(writer.advance(addresses, count, WORD), arrays.index, (3 + 2 * rank) * WORD)
        words = (read(layout, word) for word in itertools.count())
        begin, end, run = next(words), writer.intrinsic("umin", next(words), stop), next(words)
        axes = [(next(words), next(words)) for _ in range(rank)]
        with writer.loop(writer.intrinsic("umax", begin, start), end, ZERO) as runs:
            index = writer.binary("sub", runs.index, begin)
            within, index = writer.binary("urem", index, run), writer.binary("udiv", index, run)
            strided, packed = writer.offset(first, within), writer.offset(buffer, runs.index)
            for axis, (extent, stride) in enumerate(axes, 1):
                coordinate = index if axis == rank else writer.binary("urem", index, extent)
                strided = writer.advance(strided, coordinate, stride)
                index = index if axis == rank else writer.binary("udiv", index, extent)
            rest_of_run = writer.binary("sub", run, within)
            runs.step = writer.intrinsic("umin", rest_of_run, writer.binary("sub", end, runs.index))
            ends = writer.select(is_packing, packed, strided), writer.select(is_packing, strided, packed)
            writer.call(VOID, "llvm.memcpy.p0.p0.i64", [*ends, runs.step, Type("i1").constant(0)])
    return writer
