"""Calls that repeat an earlier one's types, shapes and strides, and so need no reading and no checks.

A glance at a value gives a key that tells all that the earlier call looked at, and the value's word.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..interop import library_of
from ..interop.library import StreamOrderedLibrary
from .batch import Batch
from .cpu.target import HostAllocator, cpu_target
from .cuda.driver import LEGACY
from .cuda.gpu import Gpu
from .cuda.holding import hold
from .cuda.target import GpuTarget
from .cuda.view import GpuView
from .values import address_of

Glance = Callable[[Any], tuple[object, Any]]
# Takes all that is given, the arrays of `out` among that, and the words of it all. None declines the call.
Shortcut = Callable[[Sequence[Any], list[Any] | None, list[Any]], list[Any] | None]

_REALS = (int, bool, np.float64, np.float32, np.int64, np.int32)
_COMPLEX = (complex, np.complex128, np.complex64)
SCALAR_GLANCES: dict[type, Glance] = {
    **dict.fromkeys(_REALS, lambda value: (type(value), float(value))),
    **dict.fromkeys(_COMPLEX, lambda value: (type(value), complex(value))),
}


def glance_at_numpy(array: np.ndarray[Any, Any]) -> tuple[object, int]:
    return (array.dtype, array.shape, array.strides, array.flags.num), address_of(array)


def is_in_place(library: StreamOrderedLibrary, value: Any, read: Any) -> bool:
    """Whether the value is this library's, on a GPU, and was read without a copy."""
    return type(read) is GpuView and read.memory.owner is value and library_of(value) is library


def on_cpu(batch: Batch) -> Shortcut:
    run, allocate = batch.on(cpu_target()), HostAllocator(batch.results)
    has_scalars = any(not form.shape for form in batch.results)

    def shortcut(given: Sequence[Any], outs: list[Any] | None, words: list[Any]) -> list[Any] | None:
        if outs is not None and _clashes(batch, words):
            return None
        results = allocate(words) if outs is None else outs
        run(words, 0)
        return [array if array.ndim else array[()] for array in results] if has_scalars else results

    return shortcut


def on_gpu(batch: Batch, library: StreamOrderedLibrary, gpu: Gpu, nbytes: int) -> Shortcut:
    """Every array is this library's, and they take `nbytes` together."""
    run, allocate = batch.on(GpuTarget(gpu)), library.allocator(batch.results, gpu)
    current_stream, ordinal = library.current_stream, gpu.ordinal
    assert allocate

    def shortcut(given: Sequence[Any], outs: list[Any] | None, words: list[Any]) -> list[Any] | None:
        if outs is not None and _clashes(batch, words):
            return None
        results = allocate(words) if outs is None else outs
        stream = current_stream(ordinal)
        run(words, stream or LEGACY)
        if stream > LEGACY:
            hold(gpu, stream, given, nbytes)
        for out in outs or ():
            library.note_write(out, None)
        return results

    return shortcut


def _clashes(batch: Batch, words: list[Any]) -> bool:
    return bool(batch.overlaps.clashing(words, enumerate(words[len(batch.views) :])))
