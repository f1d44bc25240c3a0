"""Maps a GPU's threads to the points of a grid: each block takes one tile, whose shape comes at launch.

A block's and a thread's index both fit 31 bits, so each division is one multiplication and a shift.
"""

from collections.abc import Sequence
from typing import NamedTuple

from alkajit.codegen.abi import TILE_SLOTS_PER_AXIS, ArgumentReader
from alkajit.codegen.llvm.values import I32, I64, Type, Value
from .kernels import special_register

_INDEX_BITS = 31
# Where an axis's words start: two divisors of three words each, and the tile's extent in points.
_THREADS, _TILES, _SPAN = 0, 3, 6


class GridTile(NamedTuple):
    """The points that one block takes."""

    threads: Sequence[int]  # along each axis
    spans: Sequence[int]  # the points along each axis: more than the threads along the unrolled one

    def counts(self, extents: Sequence[int]) -> list[int]:
        """The number of tiles along each axis of a grid."""
        return [-(-extent // span) for extent, span in zip(extents, self.spans, strict=True)]

    def words(self, extents: Sequence[int]) -> list[int]:
        """Describe the tile for the argument buffer. The first axis needs no divisor, so has the extent."""
        axes = zip(self.threads, self.counts(extents), self.spans, strict=True)
        words = [
            word for threads, count, span in axes for word in (*_divisor(threads), *_divisor(count), span)
        ]
        words[_TILES] = extents[0]
        return words


def _divisor(divisor: int) -> tuple[int, int, int]:
    """A divisor, and the 32-bit multiplier and the shift that divide by it (Granlund and Montgomery)."""
    shift = _INDEX_BITS + (divisor - 1).bit_length()
    return divisor, -(-(1 << shift) // divisor), shift


class TileReader:
    """Emits the place of a thread's first point in the grid."""

    def __init__(self, args: ArgumentReader, block: Value) -> None:
        self._args = args
        writer, unrolled = args.writer, args.signature.unrolled_axis
        in_tile, tiles = (
            self._unravel(special_register(writer, "tid"), _THREADS),
            self._unravel(block, _TILES),
        )
        extents = [self._word(0, _TILES, I64), *args.inner_extents]
        self.coordinates = []
        self.is_inside = Type("i1").constant(1)
        for axis, extent in enumerate(extents):
            tile, span, within = map(self._wide, (tiles[axis], self._word(axis, _SPAN), in_tile[axis]))
            self.coordinates.append(writer.binary("add", writer.binary("mul", tile, span), within))
            self.is_inside = writer.binary("and", self.is_inside, writer.less(self.coordinates[-1], extent))
        # Along the unrolled axis: the distance between a thread's points, and where they end.
        self.step = self._wide(self._word(unrolled, _THREADS))
        left = writer.binary("sub", extents[unrolled], self.coordinates[unrolled])
        self.reach = writer.intrinsic("umin", left, self._wide(self._word(unrolled, _SPAN)))

    def _unravel(self, index: Value, divisor: int) -> list[Value]:
        writer, inner = self._args.writer, []
        index = writer.cast("trunc", index, I32)
        for axis in reversed(range(1, self._args.signature.rank)):
            extent, multiplier, shift = (self._word(axis, divisor + k) for k in range(3))
            product = writer.binary("mul", self._wide(index), self._wide(multiplier))
            quotient = writer.cast("trunc", writer.binary("lshr", product, self._wide(shift)), I32)
            inner.append(writer.binary("sub", index, writer.binary("mul", quotient, extent)))
            index = quotient
        return [index, *reversed(inner)]

    def _word(self, axis: int, index: int, type: Type = I32) -> Value:
        return self._args.tile_word(TILE_SLOTS_PER_AXIS * axis + index, type)

    def _wide(self, value: Value) -> Value:
        return self._args.writer.cast("zext", value, I64)
