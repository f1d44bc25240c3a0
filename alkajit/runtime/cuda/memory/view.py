"""An array on a GPU, whoever owns its memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.errors import ArgumentTypeError, ArgumentValueError, ShapeError, TableIndexError
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.pool import MAX_SHARED_BLOCK
from alkajit.runtime.layout import ShapeDtype, contiguous_strides, group_by_size, span, stand_in
from alkajit.runtime.queues import Queue
from .ordering import Memory, Pooled

ALIGNMENT = 256  # of each array, so that a warp's accesses fill whole cache lines
_MAX_ROUNDED_BLOCK = 2**20  # smaller ones are rounded up, so that arrays of similar sizes reuse them
_new_tuple = tuple.__new__  # which skips the Python code of a named tuple's constructor


class GpuView(NamedTuple):
    memory: Memory
    ptr: int  # 0 if it is empty
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    @property
    def spec(self) -> ShapeDtype:
        return ShapeDtype(self.shape, self.dtype)

    def may_overlap(self, other: "GpuView") -> bool:
        (low, high), (other_low, other_high) = span(self), span(other)
        return self.ptr + low < other.ptr + other_high and other.ptr + other_low < self.ptr + high

    def select(self, index: Any) -> "GpuView":
        """Take a view by NumPy's basic indexing."""
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
            if not (is_integer or item is None or item is ... or isinstance(item, slice)):
                raise ArgumentTypeError(
                    f"an index is of type {type(item).__name__}", "Use integers, slices, None and ... alone."
                )
        has_ellipsis = any(item is ... for item in items)
        remedy = f"Index within the shape {self.shape}."
        whole = stand_in(self, self.ptr)
        try:
            part = whole[items if has_ellipsis else (*items, ...)]  # never a scalar, which would be read
        except (IndexError, OverflowError) as error:
            raise TableIndexError(str(error), remedy) from None
        except TypeError as error:
            raise ArgumentTypeError(str(error), remedy) from None
        except ValueError as error:
            raise ArgumentValueError(str(error), remedy) from None
        ptr = self.ptr + part.ctypes.data - whole.ctypes.data if part.size else 0
        return self._replace(ptr=ptr, shape=part.shape, strides=part.strides)

    def broadcast_to(self, shape: tuple[int, ...]) -> "GpuView":
        """Broadcast as an assignment does, which also drops extra leading axes of length 1."""
        further = len(self.shape) - len(shape)
        try:
            strides = np.broadcast_to(stand_in(self, self.ptr).squeeze(tuple(range(further))), shape).strides
        except ValueError:
            raise ShapeError(
                f"an array of shape {self.shape} does not fit into one of shape {shape}",
                "A slice ends where its array does. Check the offset and the length.",
            ) from None
        return self._replace(shape=shape, strides=strides)


class ViewAllocator:
    """Makes contiguous arrays. Small ones share an allocation, which lives until the last is dropped."""

    def __init__(self, gpu: Gpu, specs: Sequence[ShapeDtype]) -> None:
        self._gpu = gpu
        self._blocks = []
        for group in group_by_size(specs, MAX_SHARED_BLOCK) if len(specs) > 1 else [specs]:
            size, places = 0, []
            for shape, dtype in group:
                places.append((size, dtype, shape, contiguous_strides(shape, dtype.itemsize)))
                size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            if size < _MAX_ROUNDED_BLOCK:  # to one of four sizes between two powers of two
                size += -size % (1 << max(size.bit_length() - 3, 0))
            self._blocks.append((size, places))

    def allocate(self, queue: Queue) -> list[GpuView]:
        views = []
        for size, places in self._blocks:
            memory = Pooled(self._gpu, size, queue)
            for start, dtype, shape, strides in places:
                address = 0 if 0 in shape else memory.address + start
                views.append(_new_tuple(GpuView, (memory, address, dtype, shape, strides)))
        return views


def new_views(gpu: Gpu, specs: Sequence[ShapeDtype], queue: Queue) -> list[GpuView]:
    return ViewAllocator(gpu, specs).allocate(queue)
