"""The adapter for CuPy's arrays. It reads their attributes, which is much faster than an array protocol."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy

from alkajit.errors import ArgumentTypeError
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.cuda.driver import LEGACY, PER_THREAD, is_running
from alkajit.runtime.layout import ShapeDtype, round_up
from alkajit.runtime.queues import Queue, Recording, stream_of
from .adapter import Allocator, Array, Getters, StreamOrderedAdapter, borrow

# So many results share one allocation, if each is no larger than the unit to which CuPy's pool rounds.
_MIN_CARVED, _POOL_UNIT = 64, 512
_MAX_ITEMSIZE = 16
_get_current_stream, _current_device = cupy.cuda.get_current_stream, cupy.cuda.runtime.getDevice
_GETTERS = Getters.of_attributes("shape", "strides", "data.ptr", "dtype", "data.device_id")


def _current_stream(ordinal: int) -> int:
    return _get_current_stream(ordinal).ptr  # type: ignore[no-any-return]


class _CuPyAdapter(StreamOrderedAdapter):
    current_stream = staticmethod(_current_stream)

    @staticmethod
    def dispatch_key(value: Any) -> tuple[tuple[Any, ...], int]:
        data, dtype = value.data, value.dtype
        address = data.ptr
        return (dtype, value.shape, value.strides, data.device_id, address % dtype.itemsize), address

    def getters(self, value: Any) -> Getters:
        return _GETTERS

    def read(self, name: str, value: Any, stream: int | None) -> Array:
        if type(value) is not cupy.ndarray:
            raise ArgumentTypeError(
                f"{name} is of type {type(value).__name__}", "Pass a plain CuPy array: .view(cupy.ndarray)."
            )
        ordinal = value.data.device_id
        current, spec = _current_stream(ordinal) or LEGACY, ShapeDtype(value.shape, value.dtype)
        return borrow(name, value, ordinal, current, value.data.ptr, spec, value.strides, allocator=self)

    def current_gpu(self) -> int | None:
        return _current_device() if is_running() else None

    @contextlib.contextmanager
    def capturing(self, gpu: Gpu, stream: int) -> Iterator[object]:
        """Capture with a private pool, as CuPy's own would reuse temporaries that the graph still needs."""
        pool = cupy.cuda.MemoryPool(_from_our_pool)
        with cupy.cuda.Device(gpu.ordinal), contextlib.ExitStack() as stack:
            # Leaving a stream's block goes back to the enclosing block's stream, and forgets any `use`.
            stack.callback((before := _get_current_stream()).use)
            stack.enter_context(before if stream == before.ptr else _wrapped(stream))
            stack.enter_context(cupy.cuda.using_allocator(pool.malloc))
            yield pool

    def allocator(self, specs: Sequence[ShapeDtype], gpu: Gpu) -> Allocator:
        ordinal, new_array, stream_type = gpu.ordinal, cupy.ndarray, cupy.cuda.Stream
        is_carved = len(specs) >= _MIN_CARVED and 0 < max(spec.nbytes for spec in set(specs)) <= _POOL_UNIT

        def allocate(addresses: list[Any], queue: Queue | None, named: Any) -> list[Any]:
            if _current_device() != ordinal:
                with cupy.cuda.Device(ordinal):
                    return self.allocator(specs, gpu)(addresses, queue, named)
            before: Any = queue and _get_current_stream(ordinal)
            arrays = []
            try:
                if queue and (stream := stream_of(queue)) != (before.ptr or LEGACY):
                    (named if type(named) is stream_type else _wrapped(stream)).use()
                if is_carved:
                    return _carved(specs, addresses)
                for shape, dtype in specs:
                    arrays.append(array := new_array(shape, dtype))
                    addresses.append(array.data.ptr)
            except MemoryError:
                raise gpu.out_of_memory(sum(spec.nbytes for spec in specs)) from None
            finally:
                if before:
                    before.use()
            return arrays

        return allocate


def _carved(specs: Sequence[ShapeDtype], addresses: list[Any]) -> list[Any]:
    """Make many small arrays in one allocation, which takes a third of the time."""
    pitch = round_up(max(spec.nbytes for spec in set(specs)), _MAX_ITEMSIZE)
    block, offsets = cupy.cuda.alloc(pitch * len(specs)), range(0, pitch * len(specs), pitch)
    addresses += range(block.ptr, block.ptr + offsets.stop, pitch)
    return list(map(cupy.ndarray, *zip(*specs, strict=True), map(block.__add__, offsets)))


def _from_our_pool(nbytes: int) -> Any:
    """Allocate for CuPy from our pool. The driver's plain allocations and frees would spoil a capture."""
    ordinal = _current_device()
    block = open_gpu(ordinal).pool.allocate(nbytes, Recording(LEGACY))  # ready before the graph runs
    block.is_shared = True
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, nbytes, block, ordinal), 0)


def _wrapped(stream: int) -> Any:
    """CuPy's object for the stream with this handle."""
    if stream in (LEGACY, PER_THREAD):
        return cupy.cuda.Stream.null if stream == LEGACY else cupy.cuda.Stream.ptds
    if not hasattr(cupy.cuda.Stream, "from_external"):  # before CuPy 14
        return cupy.cuda.ExternalStream(stream)
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


ADAPTER = _CuPyAdapter()
