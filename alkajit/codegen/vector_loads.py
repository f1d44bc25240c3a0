"""Loads adjacent elements of a table together, where each point reads along a row of its own.

One at a time, each would cost a CPU a gather, and a GPU's warp an access to 32 cache lines.
"""

from collections.abc import Sequence

from .llvm.writer import I64, FunctionWriter, Type, Value
from .lookups import Table
from .reducers import pairwise

WIDTH = 4  # in elements
_WIDEST_GPU_LOAD = 16  # bytes


def load_adjacent(writer: FunctionWriter, table: Table, indices: Sequence[Value], lanes: int) -> list[Value]:
    """Load `WIDTH` elements from these indices on, along a contiguous last axis. All must be in bounds.

    The last index is the same in every lane.
    """
    rows, element = writer.with_lanes(table.address, lanes), Type.of(table.dtype)
    for index, (_, stride) in zip(indices[:-1], table.axes, strict=False):
        rows = writer.advance(rows, writer.with_lanes(index, lanes), writer.with_lanes(stride, lanes))
    start = writer.binary("mul", indices[-1], table.dtype.itemsize)
    if not lanes:
        return _load_if_aligned(writer, element, table.dtype.itemsize, writer.offset(rows, start))
    type = Type(element.element, WIDTH)
    return _transposed(
        writer, [writer.load(type, writer.offset(writer.lane(rows, k), start)) for k in range(lanes)]
    )


def _load_if_aligned(writer: FunctionWriter, element: Type, size: int, address: Value) -> list[Value]:
    """Emit a vector load, or scalar loads where the address is not aligned for it."""
    alignment = min(WIDTH * size, _WIDEST_GPU_LOAD)

    def load(is_aligned: bool) -> list[Value]:
        if not is_aligned:
            return [
                writer.load(element, writer.offset(address, I64.constant(k * size))) for k in range(WIDTH)
            ]
        vector = writer.load(Type(element.element, WIDTH), address, alignment)
        return [writer.lane(vector, k) for k in range(WIDTH)]

    misalignment = writer.binary("and", writer.cast("ptrtoint", address, I64), alignment - 1)
    return writer.if_else(writer.less(misalignment, 1), load)


def _transposed(writer: FunctionWriter, rows: Sequence[Value]) -> list[Value]:
    """Turn a vector of four for each lane into four vectors of lanes, by transposing 4 x 4 blocks."""
    lanes = len(rows)

    def concatenate(low: Value, high: Value) -> Value:
        return writer.shuffle(low, high, range(2 * low.type.lanes))

    def in_blocks(first: Value, second: Value, *picks: int) -> Value:
        """Shuffle each block of four alike. Picks from 4 on are from the second vector."""
        places = [pick % WIDTH + pick // WIDTH * lanes for pick in picks]
        return writer.shuffle(
            first, second, [at + place for at in range(0, lanes, WIDTH) for place in places]
        )

    a, b, c, d = (pairwise(concatenate, rows[k::WIDTH]) for k in range(WIDTH))
    pairs = [[in_blocks(*two, k, k + 4, k + 2, k + 6) for two in ((a, b), (c, d))] for k in range(2)]
    return [
        in_blocks(pairs[k % 2][0], pairs[k % 2][1], *(k // 2 * 2 + at for at in (0, 1, 4, 5)))
        for k in range(WIDTH)
    ]
