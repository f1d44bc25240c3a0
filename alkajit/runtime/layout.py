"""Reduces the shapes and strides of a call to as few axes as will describe them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..codegen.frame import ELEMENTS_PER_STEP, Step
from .target import Strided


class Layout(NamedTuple):
    extents: list[int]
    strides: list[list[int]]  # for each array, in bytes


def collapse(shape: tuple[int, ...], arrays: Sequence[Strided]) -> Layout:
    """Drop axes of length 1, and join neighbours that every array crosses with one stride."""
    if math.prod(shape) == 1:
        return Layout([1], [[array.dtype.itemsize] for array in arrays])
    extents: list[int] = []
    by_axis: list[list[int]] = []
    for axis, extent in enumerate(shape, -len(shape)):
        if extent == 1:
            continue
        strides = [_broadcast_stride(array, axis) for array in arrays]
        if by_axis and by_axis[-1] == [stride * extent for stride in strides]:
            extents[-1] *= extent
            by_axis[-1] = strides
        else:
            extents.append(extent)
            by_axis.append(strides)
    return Layout(extents, [list(strides) for strides in zip(*by_axis, strict=True)])


def step_of(array: Strided, strides: Sequence[int]) -> Step:
    known = (
        step for step, elements in ELEMENTS_PER_STEP.items() if strides[-1] == elements * array.dtype.itemsize
    )
    return next(known, Step.ANY)


def _broadcast_stride(array: Strided, axis_from_end: int) -> int:
    moves = -axis_from_end <= len(array.shape) and array.shape[axis_from_end] != 1
    return array.strides[axis_from_end] if moves else 0
