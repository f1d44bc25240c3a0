"""JAX's arrays. They never change, and JAX's streams are its own, so DLPack orders both directions."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from alkajit.errors import UnsupportedError
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.values import own_dtype
from . import dlpack
from .adapter import Allocator, Array, GpuAdapter
from .jax_internals import enable_x64


class _Jax(GpuAdapter):
    def read(self, name: str, value: Any, stream: int | None) -> Array:
        if isinstance(value, jax.core.Tracer):
            raise UnsupportedError(
                f"{name} is being traced by JAX, and has no values yet",
                "Call the function outside jax.jit, jax.vmap and jax.grad, or through jax.pure_callback.",
            )
        if all(device.platform == "cpu" for device in value.devices()):
            return np.asarray(value).view(own_dtype(value.dtype))
        return dlpack.read(name, value, stream, is_read_only=True)

    def from_host(self, array: NDArray[Any]) -> Any:
        with _exactly_and_now():
            return jax.device_put(array, jax.local_devices(backend="cpu")[0])

    def allocator(self, forms: Sequence[ShapeDtype], gpu: Gpu, stream: int) -> Allocator:
        """JAX takes most of a GPU's memory at its start, so results come from there too."""
        device = next(one for one in jax.local_devices(backend="gpu") if one.local_hardware_id == gpu.ordinal)

        def allocate(addresses: list[Any]) -> list[Any]:
            try:
                with _exactly_and_now(), jax.default_device(device):
                    return [jax.numpy.empty(shape, dtype) for shape, dtype in forms]
            except (RuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                raise gpu.out_of_memory(sum(form.nbytes for form in forms)) from None

        return allocate

    def deliver(self, result: Any, view: GpuView) -> Any:
        """JAX takes `result` to be ready. A new array on the same memory waits for our stream."""
        with _exactly_and_now():
            return jax.dlpack.from_dlpack(dlpack.Exported(view)) if view.ptr else result


@contextlib.contextmanager
def _exactly_and_now() -> Iterator[None]:
    """Otherwise JAX narrows float64 in silence, and inside a trace makes no array."""
    with enable_x64(True), jax.ensure_compile_time_eval():
        yield


ADAPTER = _Jax()
