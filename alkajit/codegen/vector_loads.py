"""Loads adjacent elements of a table together, where each lane reads its own row. That spares the gathers."""

from collections.abc import Sequence

from .llvm.values import Type, Value
from .llvm.writer import FunctionWriter
from .lookups import Table
from .reducers import pairwise

WIDTH = 4  # in elements


def load_adjacent(writer: FunctionWriter, table: Table, indices: Sequence[Value], lanes: int) -> list[Value]:
    """Load `WIDTH` elements from these indices on, along a contiguous last axis. All must be in bounds.

    The last index is the same in every lane.
    """
    rows = writer.with_lanes(table.address, lanes)
    for index, (_, stride) in zip(indices[:-1], table.axes, strict=False):
        rows = writer.advance(rows, writer.with_lanes(index, lanes), writer.with_lanes(stride, lanes))
    start = writer.binary("mul", indices[-1], table.dtype.itemsize)
    type = Type.of(table.dtype, WIDTH)
    return _transposed(
        writer, [writer.load(type, writer.offset(writer.lane(rows, k), start)) for k in range(lanes)]
    )


def _transposed(writer: FunctionWriter, rows: Sequence[Value]) -> list[Value]:
    """Turn a vector of four for each lane into four vectors of lanes, by transposing 4 x 4 blocks."""
    lanes = len(rows)

    def in_blocks(first: Value, second: Value, *picks: int) -> Value:
        """Shuffle each block of four alike. Picks from 4 on are from the second vector."""
        places = [pick % WIDTH + pick // WIDTH * lanes for pick in picks]
        return writer.shuffle(
            first, second, [at + place for at in range(0, lanes, WIDTH) for place in places]
        )

    a, b, c, d = (pairwise(writer.concatenate, rows[k::WIDTH]) for k in range(WIDTH))
    pairs = [[in_blocks(*two, k, k + 4, k + 2, k + 6) for two in ((a, b), (c, d))] for k in range(2)]
    return [
        in_blocks(pairs[k % 2][0], pairs[k % 2][1], *(k // 2 * 2 + at for at in (0, 1, 4, 5)))
        for k in range(WIDTH)
    ]
