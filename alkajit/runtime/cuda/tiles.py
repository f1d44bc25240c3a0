"""Chooses the order of a grid's axes, and the shape of the tile that each block of a GPU takes."""

import functools
import math
from collections.abc import Sequence

from alkajit.codegen.gpu.collectives import WARP
from alkajit.codegen.gpu.tiles import GridTile
from alkajit.runtime.layout import Layout, densest_axis, round_up

_TRANSPOSED_WIDTHS = 16, 8  # if some of the arrays are transposed, and if most are
_IDLE_SHARES = 0.03, 0.25  # of the threads, that a wider tile is worth: if compute-bound, and if memory-bound


def arrange(layout: Layout, itemsizes: Sequence[int]) -> Layout:
    """Move the axis along which most of the transposed arrays lie next to the last, so a tile covers both."""
    weights = [0] * len(layout.extents)
    for strides, itemsize in zip(layout.strides, itemsizes, strict=True):
        weights[densest_axis(strides)] += itemsize
    return layout.moving(weights.index(most), -2) if (most := max(weights[:-1])) else layout


def choose_tile(
    layout: Layout, threads: int, unrolled_axis: int, points: int, is_memory_bound: bool
) -> GridTile:
    """Shape a tile for a block of at most `threads`, each with `points` points along the unrolled axis."""
    extents = [-(-n // points) if axis == unrolled_axis else n for axis, n in enumerate(layout.extents)]
    transposed = sum(densest_axis(strides) < len(extents) - 1 for strides in layout.strides)
    max_width = _TRANSPOSED_WIDTHS[2 * transposed > len(layout.strides)] if transposed else threads
    shape = _thread_shape(tuple(extents), threads, max_width, _IDLE_SHARES[is_memory_bound])
    return GridTile(shape, [n * points if axis == unrolled_axis else n for axis, n in enumerate(shape)])


@functools.lru_cache(maxsize=256)
def _thread_shape(extents: tuple[int, ...], threads: int, max_width: int, idle_share: float) -> list[int]:
    """Find the widest tile that leaves nearly the fewest threads idle."""
    max_width = max(max_width, threads // math.prod(extents[:-1]))
    widest = min(max_width, extents[-1])
    # Whole rows and whole warps come first, since they touch the fewest cache lines.
    widths = sorted(
        range(1, widest + 1), key=lambda width: (width < extents[-1] and width % WARP > 0, -width)
    )
    shapes = [_filled(extents, threads, width) for width in widths if 4 * width >= widest]

    def launched(shape: Sequence[int]) -> int:
        tiles = math.prod(-(-extent // n) for extent, n in zip(extents, shape, strict=True))
        return tiles * round_up(math.prod(shape), WARP)

    fewest = min(map(launched, shapes))
    return next(shape for shape in shapes if launched(shape) <= fewest * (1 + idle_share))


def _filled(extents: Sequence[int], threads: int, width: int) -> list[int]:
    """Fill a block with rows of this width, from the inner axes outwards. Tiles split each axis evenly."""
    shape = [width]
    for extent in reversed(extents[:-1]):
        tiles = -(-extent // (threads // math.prod(shape)))
        shape.insert(0, -(-extent // tiles))
    return shape
