"""Splits a shape into chunks, each a rectangular run of consecutive points in C order."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Chunk = tuple[slice, ...]  # one for each axis


def chunks_of(shape: tuple[int, ...], fits: Callable[[tuple[int, ...]], bool]) -> Iterator[Chunk]:
    """Split a shape into chunks of about equal size, each with a shape that `fits` or else of one point."""
    whole = tuple(slice(0, extent) for extent in shape)
    if not shape or fits(shape):
        return iter([whole])

    def fits_with(axis: int, length: int) -> bool:
        return fits((1,) * axis + (length,) + shape[axis + 1 :])

    axis = next((axis for axis in range(len(shape)) if fits_with(axis, 1)), len(shape) - 1)
    extent = shape[axis]
    longest = bisect.bisect(range(1, extent + 1), False, key=lambda length: not fits_with(axis, length))
    count = -(-extent // max(longest, 1))

    def chunk(outer: tuple[int, ...], part: int) -> Chunk:
        run = slice(extent * part // count, extent * (part + 1) // count)
        return *(slice(index, index + 1) for index in outer), run, *whole[axis + 1 :]

    return (chunk(outer, part) for outer in np.ndindex(shape[:axis]) for part in range(count))


def shape_of(chunk: Chunk) -> tuple[int, ...]:
    return tuple([part.stop - part.start for part in chunk])


def start_of(chunk: Chunk, shape: tuple[int, ...]) -> int:
    """The index of a chunk's first point, in C order."""
    return sum(part.start * math.prod(shape[axis + 1 :]) for axis, part in enumerate(chunk))


def cut(array: NDArray[Any], chunk: Chunk, batch_axes: int) -> NDArray[Any]:
    """Slice out the part of an array that a chunk reads. Its last `batch_axes` axes are broadcast."""
    extents, parts = array.shape[array.ndim - batch_axes :], chunk[len(chunk) - batch_axes :]
    index: Any = ..., *(part if n > 1 else slice(None) for n, part in zip(extents, parts, strict=True))
    inside: NDArray[Any] = array[index]
    return inside
