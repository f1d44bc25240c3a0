"""Carries out a call that has been read and checked: finds room for its results, and runs its kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop import import_array
from . import placement
from .batch import Batch
from .call import Call
from .cpu.target import HostAllocator, cpu_target
from .cuda import copies
from .cuda.array import wrap
from .cuda.gpu import Gpu, open_gpu
from .cuda.memory import ordered
from .cuda.pipeline import run_in_chunks
from .cuda.streams import Stream
from .cuda.target import GpuTarget
from .cuda.view import GpuView, new_views
from .layout import is_contiguous
from .values import address_of, word_of

BatchOf = Callable[[Sequence[Any]], Batch]


def on_host(gpu: Gpu | None, call: Call, batch: Batch, batch_of: BatchOf, may_choose: bool) -> list[Any]:
    """All arrays are the host's, and the results are ready on return."""
    words = list(map(_word, call.values))
    repeats = batch.repeats(words)
    if call.stream:  # it may still be filling pinned memory
        (gpu or open_gpu(0)).wait(call.stream.handle)
    if may_choose:
        gpu = placement.choose_gpu(batch, call.values, repeats, functools.partial(_try, batch_of, repeats))
    results, indirect = _destinations(call, batch, words, lambda forms: HostAllocator(forms)([]))
    _fill(gpu, batch, batch_of, call.values, results, repeats)
    if call.outs is None:
        return list(map(call.library.from_host, results))
    for number in indirect:
        np.copyto(call.outs[number], results[number])  # type: ignore[arg-type]
    return []


def on_device(gpu: Gpu, call: Call, batch: Batch, batch_of: BatchOf) -> list[Any]:
    """Some array is on this GPU. The work is queued on return."""
    stream, values = call.stream, call.values
    assert stream
    gpu.check_stream(stream.handle)
    if any(isinstance(value, np.ndarray) for value in values):
        values = [copies.upload(gpu, one, stream) if isinstance(one, np.ndarray) else one for one in values]
        batch = batch_of(values)
    run, words = batch.on(GpuTarget(gpu)), list(map(_word, values))
    allocate = call.library.allocator(batch.results, gpu) if call.outs is None else None
    indirect: list[int] = []
    if allocate:
        arrays = allocate([])
        results = [_view_of_result(array, stream) for array in arrays]
    else:
        results, indirect = _destinations(call, batch, words, lambda forms: new_views(gpu, forms, stream))
    reads = [value.memory for value in values if type(value) is GpuView]
    with ordered(gpu, stream.handle, reads, [result.memory for result in results]):
        run([*words, *map(_word, results)], stream.handle)
    if call.outs is None:
        return list(map(call.library.deliver, arrays, results) if allocate else map(wrap, results))
    for number in indirect:
        copies.copy(call.outs[number], results[number], stream)  # type: ignore[arg-type]
    return []


def is_direct(out: Any) -> bool:
    """Whether a kernel can store there."""
    return is_contiguous(out) and not (type(out) is GpuView and out.ptr % out.dtype.itemsize)


def _destinations(
    call: Call, batch: Batch, words: Sequence[Any], allocate: Callable[[Any], list[Any]]
) -> tuple[list[Any], list[int]]:
    """An array for each result, and the numbers of those that must then be copied to `out`."""
    if call.outs is None:
        return allocate(batch.results), []
    direct = {number: _word(out) for number, out in enumerate(call.outs) if is_direct(out)}
    clashing = batch.overlaps.clashing(words, direct.items())
    indirect = [number for number in range(len(call.outs)) if number in clashing or number not in direct]
    arrays = list(call.outs)
    spares = allocate([batch.results[number] for number in indirect]) if indirect else []
    for number, spare in zip(indirect, spares, strict=True):
        arrays[number] = spare
    return arrays, indirect


def _fill(
    gpu: Gpu | None,
    batch: Batch,
    batch_of: BatchOf,
    values: Sequence[Any],
    results: Sequence[NDArray[Any]],
    repeats: float,
) -> None:
    if gpu is None:
        batch.on(cpu_target())(list(map(_word, (*values, *results))), 0)
    elif any(result.size for result in results):
        run_in_chunks(gpu, batch, batch_of, values, results, repeats)


def _try(batch_of: BatchOf, repeats: float, gpu: Gpu | None, values: Sequence[Any]) -> None:
    batch = batch_of(values)
    _fill(gpu, batch, batch_of, values, HostAllocator(batch.results)([]), repeats)


def _view_of_result(array: Any, stream: Stream) -> GpuView:
    imported = import_array("a result", array, stream)
    assert imported
    assert isinstance(imported.array, GpuView)
    return imported.array


def _word(value: Any) -> Any:
    if type(value) is GpuView:
        return value.ptr
    return address_of(value) if isinstance(value, np.ndarray) else word_of(value)
