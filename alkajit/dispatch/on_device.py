"""Runs calls that have an array on a GPU. They return once the work is queued, without waiting for it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.arrays import device_array
from alkajit.arrays.adapter import ArrayAdapter, GpuAdapter, StreamOrderedAdapter
from alkajit.errors import ArgumentValueError, CaptureError
from alkajit.planning.binding.executable import Executable
from alkajit.runtime.cuda import capture_state, copies
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.graphs.capture import join_capture
from alkajit.runtime.cuda.memory.ordering import ordered
from alkajit.runtime.cuda.memory.view import GpuView, new_views
from alkajit.runtime.cuda.target import GpuTarget
from alkajit.runtime.layout import ResultStrides, ShapeDtype, strides_of
from alkajit.runtime.queues import Queue, Recording, stream_of
from alkajit.runtime.values import packed
from .call import Call, launch_arg


def run(
    call: Call, gpu: Gpu, executable: Executable, executable_for: Callable[[Sequence[Any]], Executable]
) -> list[Any]:
    stream, values = call.stream, call.values
    assert stream
    gpu.check_stream(stream)
    owners = (array.memory.owner_stream for array in (*values, *(call.outs or ())) if type(array) is GpuView)
    has_current = isinstance(call.adapter, StreamOrderedAdapter) and call.adapter is not device_array.ADAPTER
    current = () if has_current or call.named_stream else capture_state.library_streams(gpu.ordinal)
    if captured := next(filter(gpu.is_captured, dict.fromkeys([stream, *owners, *current])), None):
        recording, results = record(call, gpu, executable, captured)
        join_capture(gpu, recording, captured)
        return results
    if any(isinstance(value, np.ndarray) for value in values):
        values = [copies.upload(gpu, one, stream) if isinstance(one, np.ndarray) else one for one in values]
        executable = executable_for(values)
    return _execute(call, values, executable, gpu, call.adapter, stream)


def run_on_copies(
    gpu: Gpu,
    values: Sequence[Any],
    results: Sequence[Any],
    executable_for: Callable[[Sequence[Any]], Executable],
) -> None:
    """Run a call on whole copies of host arrays, and copy its results into these host arrays."""
    values = [copies.upload(gpu, one, LEGACY) if isinstance(one, np.ndarray) else one for one in values]
    executable = executable_for(values)
    views = new_views(gpu, executable.plan.results, LEGACY)
    executable.on(GpuTarget(gpu)).run(list(map(launch_arg, [*values, *views])), LEGACY)
    for result, view in zip(results, views, strict=True):
        np.copyto(result, copies.download(view, LEGACY))


def compile(
    call: Call, gpu: Gpu, strides: ResultStrides, executable_for: Callable[[Sequence[Any]], Executable]
) -> None:
    """Compile the kernels of a call, and run none."""
    values = [packed(one) if isinstance(one, np.ndarray) else one for one in call.values]
    executable = executable_for(values).with_strides(strides)
    executable.compile(GpuTarget(gpu), list(map(launch_arg, call.values)))


def record(call: Call, gpu: Gpu, executable: Executable, stream: int) -> tuple[Recording, list[Any]]:
    """Record a call's launches for a CUDA graph. Its results are allocated at once, on `stream`."""
    if call.host_arrays:
        raise CaptureError(
            f"{call.host_arrays[0]} is on the host, and a CUDA graph cannot use it",
            "Move it to the GPU before the capture. Pass a scalar as a number.",
        )
    if name := call.out_that_waits():
        raise capture_state.waiting_error(f"a write to {name}, which has DLPack alone,")
    # Only on a captured stream does the making of a copy become part of the graph.
    memories = (value.memory for value in call.values if type(value) is GpuView)
    if any(memory.is_copy and not gpu.is_captured(memory.owner_stream) for memory in memories):
        raise ArgumentValueError(
            "an array came as a copy, as a lazily conjugated tensor does, and would be read only once",
            "Pass one that can be read in place, such as its .resolve_conj().",
        )
    # JAX's arrays must never change, and its allocator runs kernels of its own.
    adapter = call.adapter if isinstance(call.adapter, StreamOrderedAdapter) else device_array.ADAPTER
    with gpu.record(stream) as recording:
        return recording, _execute(call, call.values, executable, gpu, adapter, recording)


def _execute(
    call: Call, values: Sequence[Any], executable: Executable, gpu: Gpu, adapter: ArrayAdapter, queue: Queue
) -> list[Any]:
    target = GpuTarget(gpu, records=isinstance(queue, Recording))
    args, reads = list(map(launch_arg, values)), [value.memory for value in values if type(value) is GpuView]

    def fill(results: Sequence[Any]) -> None:
        bound = executable.with_strides(strides_of(results)).on(target)
        with ordered(gpu, queue, reads, [result.memory for result in results]):
            bound.run(args + [result.ptr for result in results], queue)

    if call.outs is None:
        return new_results(adapter, executable.plan.results, gpu, queue, fill)
    results, indirect = call.destinations(executable, args, lambda specs: new_views(gpu, specs, queue))
    fill(results)
    for out, result in indirect:
        if type(out) is GpuView:
            copies.copy(out, result, queue)
        else:
            np.copyto(out, copies.download(result, stream_of(queue)))
    return []


def new_results(
    adapter: ArrayAdapter,
    specs: Sequence[ShapeDtype],
    gpu: Gpu,
    queue: Queue,
    fill: Callable[[list[Any]], object],
) -> list[Any]:
    """Allocate results in the adapter's library, or else as `DeviceArray`s, and call `fill` on views."""
    maker = adapter if isinstance(adapter, GpuAdapter) else device_array.ADAPTER
    # They belong to the call's stream, since the caller may well read them there, and then drop them.
    arrays = maker.allocator(specs, gpu)([], queue, None)
    views: list[Any] = [maker.read("a result", array, stream_of(queue)) for array in arrays]
    fill(views)
    return list(map(maker.deliver, arrays, views))
