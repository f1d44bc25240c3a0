"""What a call needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import ArgumentTypeError, ArgumentValueError
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.cuda.memory.ordering import Borrowed
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.layout import ShapeDtype, contiguous_strides, span
from alkajit.runtime.values import LOADABLE, own_dtype

Array = GpuView | NDArray[Any]
# Makes an array for each result, and appends their addresses to the list.
Allocator = Callable[[list[Any]], list[Any]]
# A glance tells addresses apart by these bits, so that a misaligned array is looked at properly.
ALIGNMENT_BITS = 15


class ArrayAdapter(ABC):
    @abstractmethod
    def read(self, name: str, value: Any, stream: int | None) -> Array:
        """A copy is made only where a view would have other values, and is read-only."""

    def from_host(self, array: NDArray[Any]) -> Any:
        """The result for a caller who passed this library's host arrays."""
        return array if array.ndim else array[()]

    def waits_for_write(self, value: Any, array: Array | None) -> bool:
        """Whether `note_write` does."""
        return False

    def note_write(self, value: Any, array: Array | None) -> None:  # noqa: B027 (most need not know)
        """Called for each array in `out`, once the write is queued."""


class GpuAdapter(ArrayAdapter):
    """One that can hold results on a GPU."""

    @abstractmethod
    def allocator(self, forms: Sequence[ShapeDtype], gpu: Gpu, stream: int) -> Allocator:
        """The stream is the one that will fill them."""

    def making_current(self, gpu: Gpu, stream: int) -> AbstractContextManager[object]:
        """For a library whose allocator goes by its current stream."""
        return nullcontext()

    def deliver(self, result: Any, view: GpuView) -> Any:
        """What the caller gets for an allocated array, once the kernel that fills it is queued."""
        return result


class StreamOrderedAdapter(GpuAdapter):
    """One that queues its work, and reuses its memory, in the order of a current stream."""

    # Gives all that `read` depends on but the address, and the address, in a fraction of the time.
    dispatch_key: Callable[[Any], tuple[object, int]]
    # Gives the stream's handle on the GPU with this ordinal: 0 for the legacy stream.
    current_stream: Callable[[int], int]

    keeps_memory_for_graphs = False  # that it captures itself

    def current_gpu(self) -> int | None:
        """Its ordinal, or None if the library cannot have used one yet."""
        return None

    def capturing(self, gpu: Gpu, stream: int) -> AbstractContextManager[object]:
        """Its work inside goes to the stream. What it allocates there is safe while the value is kept."""
        return nullcontext()

    def supports_fast_path(self, value: Any, view: GpuView) -> bool:
        """Whether `read` gave the array itself, which needs no ordering with the current stream."""
        return view.memory.owner is value


def borrow(
    name: str,
    owner: object,
    ordinal: int,
    home: int,
    address: int,
    form: ShapeDtype,
    strides: Sequence[int] | None,
    *,
    allocator: StreamOrderedAdapter | None = None,
    is_read_only: bool = False,
    is_copy: bool = False,
) -> GpuView:
    """`strides` are in bytes. This refuses what would make a kernel fault, and so end CUDA."""
    shape, dtype = tuple(form.shape), own_dtype(form.dtype)
    if dtype not in LOADABLE and dtype != np.float16:
        raise ArgumentTypeError(f"{name} has dtype {form.dtype}", "Convert it to float64 or float32.")
    strides = contiguous_strides(shape, dtype.itemsize) if strides is None else tuple(strides)
    if 0 in shape:
        address = 0
    elif not address:
        raise ArgumentValueError(f"{name} has no memory", "Pass an array that holds its values.")
    moving = [stride for stride, extent in zip(strides, shape, strict=True) if extent > 1]
    if address and any(part % (dtype.itemsize // (1 + (dtype.kind == "c"))) for part in (address, *moving)):
        raise ArgumentValueError(f"{name} is not aligned for {dtype}", "Pass a copy of it.")
    memory = Borrowed(open_gpu(ordinal), home, owner, allocator, is_read_only or is_copy)
    view = GpuView(memory, address, dtype, shape, strides)
    low, high = span(view)
    memory.nbytes, memory.is_copy = high - low, is_copy
    return view
