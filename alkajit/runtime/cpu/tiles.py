"""Chooses the axis of a grid along which the CPU fills its vectors, and the strips in which it walks it."""

from collections.abc import Sequence

from alkajit.codegen.abi import ELEMENTS_APART
from alkajit.codegen.cpu.vectors import CACHE_LINE
from alkajit.runtime.layout import Layout, densest_axis, round_up, spacing_of

# Costs, in operations on a whole vector.
_ROW_COST = 4
_GATHER_COST_PER_LANE = 3
_CACHE_BYTES = 2**20  # that one row of a strip may fill, for the next rows to find
_MIN_WIDTH, _MAX_WIDTH = 64, 1024


def arrange(layout: Layout, itemsizes: Sequence[int], arithmetic_cost: int, lanes: int) -> Layout:
    """Move last the axis along which a point costs least, given idle lanes and strided accesses."""

    def access_cost(stride: int, itemsize: int) -> float:
        apart = ELEMENTS_APART.get(spacing_of(stride, itemsize))
        return _GATHER_COST_PER_LANE * lanes if apart is None else abs(apart)

    def point_cost(axis: int) -> float:
        extent, steps = layout.extents[axis], (strides[axis] for strides in layout.strides)
        vector_cost = arithmetic_cost + sum(map(access_cost, steps, itemsizes))
        return (-(-extent // lanes) * vector_cost + _ROW_COST) / extent

    last = len(layout.extents) - 1
    layout = layout.moving(min(range(last, -1, -1), key=point_cost), -1)
    densest = [axis for axis in map(densest_axis, layout.strides) if axis < last]
    return layout.moving(max(densest, key=densest.count), -2) if densest else layout


def strip_width(layout: Layout, lanes: int) -> int:
    """Choose the columns in a strip: all, unless neighbouring rows of some array share cache lines."""
    last, columns = len(layout.extents) - 1, layout.extents[-1]
    if not (steps := [abs(strides[-1]) for strides in layout.strides if densest_axis(strides) < last]):
        return columns
    # A stride with a large power of two in it reaches only a few of the cache's sets.
    width = _CACHE_BYTES // sum(max(step & -step, CACHE_LINE) for step in steps)
    width *= max(steps) >= CACHE_LINE  # a short axis does best in narrow strips, which prefetch as one stream
    return min(round_up(min(max(width, _MIN_WIDTH), _MAX_WIDTH), lanes), columns)
