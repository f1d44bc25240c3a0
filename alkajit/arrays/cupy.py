"""CuPy's arrays, read by their attributes: that takes a fraction of the time of a protocol."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy

from alkajit.errors import ArgumentTypeError
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.cuda.driver import LEGACY, PER_THREAD, is_running
from alkajit.runtime.layout import ShapeDtype
from .adapter import ALIGNMENT_BITS, Allocator, Array, StreamOrderedAdapter, borrow


def _glance(value: Any) -> tuple[object, int]:
    data = value.data
    address = data.ptr
    return (value.dtype, value.shape, value.strides, data.device_id, address & ALIGNMENT_BITS), address


def _current_stream(ordinal: int, get: Any = cupy.cuda.get_current_stream) -> int:
    return get(ordinal).ptr  # type: ignore[no-any-return]


class _CuPy(StreamOrderedAdapter):
    dispatch_key = staticmethod(_glance)
    current_stream = staticmethod(_current_stream)

    def read(self, name: str, value: Any, stream: int | None) -> Array:
        if type(value) is not cupy.ndarray:
            raise ArgumentTypeError(
                f"{name} is of type {type(value).__name__}", "Pass a plain CuPy array: .view(cupy.ndarray)."
            )
        ordinal = value.data.device_id
        home, form = _current_stream(ordinal) or LEGACY, ShapeDtype(value.shape, value.dtype)
        return borrow(name, value, ordinal, home, value.data.ptr, form, value.strides, allocator=self)

    @contextlib.contextmanager
    def making_current(self, gpu: Gpu, stream: int) -> Iterator[None]:
        with cupy.cuda.Device(gpu.ordinal), _wrapped(gpu.ordinal, stream):
            yield

    def current_gpu(self) -> int | None:
        return cupy.cuda.runtime.getDevice() if is_running() else None

    @contextlib.contextmanager
    def capturing(self, gpu: Gpu, stream: int) -> Iterator[object]:
        """The usual pool would give a temporary's memory to others, while the graph still uses it."""
        pool = cupy.cuda.MemoryPool(_from_our_pool)
        with self.making_current(gpu, stream), cupy.cuda.using_allocator(pool.malloc):
            yield pool

    def allocator(self, forms: Sequence[ShapeDtype], gpu: Gpu, stream: int) -> Allocator:
        ordinal, current_device, new_array = gpu.ordinal, cupy.cuda.runtime.getDevice, cupy.ndarray

        def allocate(addresses: list[Any]) -> list[Any]:
            if current_device() != ordinal:
                with cupy.cuda.Device(ordinal):
                    return self.allocator(forms, gpu, stream)(addresses)
            arrays = []
            try:
                for shape, dtype in forms:
                    arrays.append(array := new_array(shape, dtype))
                    addresses.append(array.data.ptr)
            except MemoryError:
                raise gpu.out_of_memory(sum(form.nbytes for form in forms)) from None
            return arrays

        return allocate


def _from_our_pool(nbytes: int) -> Any:
    """The driver's plain allocations, and their frees, would spoil a capture."""
    ordinal = cupy.cuda.runtime.getDevice()
    block = open_gpu(ordinal).pool.allocate(nbytes, LEGACY)
    block.is_shared = True
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, nbytes, block, ordinal), 0)


def _wrapped(ordinal: int, stream: int) -> Any:
    if stream == (_current_stream(ordinal) or LEGACY):
        return contextlib.nullcontext()
    if stream in (LEGACY, PER_THREAD):
        return cupy.cuda.Stream.null if stream == LEGACY else cupy.cuda.Stream.ptds
    if not hasattr(cupy.cuda.Stream, "from_external"):  # before CuPy 14
        return cupy.cuda.ExternalStream(stream)
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


ADAPTER = _CuPy()
