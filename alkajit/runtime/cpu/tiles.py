"""Chooses the axis of a grid along which the CPU fills its vectors, and the strips in which it walks it."""

from collections.abc import Sequence

from alkajit.codegen.abi import ELEMENTS_APART
from alkajit.runtime.layout import Layout, densest_axis, round_up, spacing_of

# Costs, in operations on a whole vector.
_ROW_COST = 4
_GATHER_COST_PER_LANE = 3
_STRIP_BYTES = 2**13  # of one row of a strip, so that the next rows find it in the L1 cache
_MAX_LINES_PER_STRIP = 64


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
    last, width = len(layout.extents) - 1, layout.extents[-1]
    steps = [abs(strides[-1]) for strides in layout.strides if densest_axis(strides) < last]
    if steps:
        width = min(width, _STRIP_BYTES // min(max(steps), _STRIP_BYTES // _MAX_LINES_PER_STRIP))
    return min(round_up(width, lanes), layout.extents[-1])
