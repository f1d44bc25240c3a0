"""`DeviceArray`, as one library among the others."""

from collections.abc import Sequence
from typing import Any

from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.memory.view import GpuView, ViewAllocator
from alkajit.runtime.layout import ShapeDtype
from .adapter import ALIGNMENT_BITS, Allocator, Array, StreamOrderedAdapter
from .device_array import unwrap, wrap


def _glance(value: Any) -> tuple[object, int]:
    memory, address, dtype, shape, strides = unwrap(value)
    return (
        dtype,
        shape,
        strides,
        memory.gpu,
        address & ALIGNMENT_BITS,
        memory.is_on_legacy_stream_alone,
    ), address


class _Own(StreamOrderedAdapter):
    dispatch_key = staticmethod(_glance)
    current_stream = staticmethod(lambda ordinal: 0)

    def read(self, name: str, value: Any, stream: int | None) -> Array:
        return unwrap(value)

    def supports_fast_path(self, value: Any, view: GpuView) -> bool:
        return view.memory.is_on_legacy_stream_alone

    def allocator(self, forms: Sequence[ShapeDtype], gpu: Gpu, stream: int) -> Allocator:
        new_views = ViewAllocator(gpu, forms)

        def allocate(addresses: list[Any]) -> list[Any]:
            views = new_views(stream)
            addresses += [view.ptr for view in views]
            return list(map(wrap, views))

        return allocate


ADAPTER = _Own()
