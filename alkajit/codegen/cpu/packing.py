"""Host code that copies strided arrays to or from one buffer, in which each is contiguous.

Its points are the buffer's bytes. Its frame holds 8-byte words:

    the buffer's address, whether to copy into it, and the number of arrays
    the address of each array
    for each array: where it starts and stops in the buffer, the bytes in each of its contiguous runs, and
        the extent and the stride of each axis that the runs lie along, from the last
"""

import itertools

from alkajit.codegen.abi import WORD
from alkajit.codegen.llvm.writer import I64, POINTER, VOID, FunctionWriter, Type, Value

ENTRY = "alkajit_pack"


def packing_kernel(rank: int) -> FunctionWriter:
    writer = FunctionWriter(f"void @{ENTRY}(ptr %frame, i64 %start, i64 %stop)")
    frame = writer.parameter(POINTER, "%frame")
    start, stop = writer.parameter(I64, "%start"), writer.parameter(I64, "%stop")

    def after(base: Value, index: Value, words: int = 1) -> Value:
        return writer.offset(base, writer.binary("mul", index, I64.constant(words * WORD)))

    def read(base: Value, word: int, type: Type = I64) -> Value:
        return writer.load(type, after(base, I64.constant(word)))

    def least(first: Value, second: Value) -> Value:
        return writer.call(I64, "llvm.umin.i64", [first, second])

    buffer, count = read(frame, 0, POINTER), read(frame, 2)
    is_inward = writer.less(I64.constant(0), read(frame, 1))
    addresses = after(frame, I64.constant(3))
    with writer.loop(I64.constant(0), count, I64.constant(1)) as arrays:
        first = read(after(addresses, arrays.index), 0, POINTER)
        layout = after(after(addresses, count), arrays.index, 3 + 2 * rank)
        words = (read(layout, word) for word in itertools.count())
        begin, end, run = next(words), least(next(words), stop), next(words)
        axes = [(next(words), next(words)) for _ in range(rank)]
        with writer.loop(writer.call(I64, "llvm.umax.i64", [begin, start]), end, I64.constant(0)) as runs:
            index = writer.binary("sub", runs.index, begin)
            within, index = writer.binary("urem", index, run), writer.binary("udiv", index, run)
            outside, inside = writer.offset(first, within), writer.offset(buffer, runs.index)
            for axis, (extent, stride) in enumerate(axes, 1):
                coordinate = index if axis == rank else writer.binary("urem", index, extent)
                outside = writer.offset(outside, writer.binary("mul", coordinate, stride))
                index = index if axis == rank else writer.binary("udiv", index, extent)
            runs.step = least(writer.binary("sub", run, within), writer.binary("sub", end, runs.index))
            ends = writer.select(is_inward, inside, outside), writer.select(is_inward, outside, inside)
            writer.call(VOID, "llvm.memcpy.p0.p0.i64", [*ends, runs.step, Type("i1").constant(0)])
    return writer
