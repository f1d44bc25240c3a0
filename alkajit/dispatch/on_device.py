"""Carries out calls that have an array on a GPU. The work is queued on return."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.arrays import device_array_adapter
from alkajit.arrays.adapter import ArrayAdapter, GpuAdapter, StreamOrderedAdapter
from alkajit.errors import ArgumentValueError, CaptureError
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.cuda import capture_state, copies
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import LEGACY, process
from alkajit.runtime.cuda.graphs.recorded_launches import Plan, PlanningTarget, planning
from alkajit.runtime.cuda.graphs.recording import join_capture
from alkajit.runtime.cuda.memory.keepalive import keep_alive
from alkajit.runtime.cuda.memory.ordering import ordered
from alkajit.runtime.cuda.memory.view import GpuView, new_views
from alkajit.runtime.cuda.streams import order, read_stream
from alkajit.runtime.cuda.target import GpuTarget
from alkajit.runtime.layout import ShapeDtype
from .call import Call, launch_arg
from .fast_path import Shortcut


def run(call: Call, gpu: Gpu, plan: CallPlan, plan_of: Callable[[Sequence[Any]], CallPlan]) -> list[Any]:
    stream, values = call.stream, call.values
    assert stream
    gpu.check_stream(stream)
    homes = (array.memory.home for array in (*values, *(call.outs or ())) if type(array) is GpuView)
    has_current = (
        isinstance(call.adapter, StreamOrderedAdapter) and call.adapter is not device_array_adapter.ADAPTER
    )
    current = () if has_current or call.named_stream else capture_state.library_streams(gpu.ordinal)
    if captured := next(filter(gpu.is_captured, dict.fromkeys([stream, *homes, *current])), None):
        recording, results = record(call, gpu, plan, captured)
        join_capture(recording, captured)
        return results
    if any(isinstance(value, np.ndarray) for value in values):
        values = [copies.upload(gpu, one, stream) if isinstance(one, np.ndarray) else one for one in values]
        plan = plan_of(values)
    return _carry_out(call, values, plan, GpuTarget(gpu), call.adapter, stream)


def record(call: Call, gpu: Gpu, plan: CallPlan, stream: int) -> tuple[Plan, list[Any]]:
    """For a graph. The results exist on return, and are allocated on the stream."""
    if call.host_arrays:
        raise CaptureError(
            f"{call.host_arrays[0]} is on the host, and a CUDA graph cannot use it",
            "Move it to the GPU before the capture. Pass a scalar as a number.",
        )
    if name := call.out_that_waits():
        raise capture_state.waiting_error(f"a write to {name}, which has DLPack alone,")
    # Only on a captured stream does the making of a copy become part of the graph.
    memories = (value.memory for value in call.values if type(value) is GpuView)
    if any(memory.is_copy and not gpu.is_captured(memory.home) for memory in memories):
        raise ArgumentValueError(
            "an array came as a copy, as a lazily conjugated tensor does, and would be read only once",
            "Pass one that can be read in place, such as its .resolve_conj().",
        )
    # JAX's arrays must never change, and its allocator runs kernels of its own.
    adapter = call.adapter if isinstance(call.adapter, StreamOrderedAdapter) else device_array_adapter.ADAPTER
    with planning(gpu) as recording:
        return recording, _carry_out(call, call.values, plan, PlanningTarget(gpu), adapter, stream)


def _carry_out(
    call: Call, values: Sequence[Any], plan: CallPlan, target: GpuTarget, adapter: ArrayAdapter, stream: int
) -> list[Any]:
    gpu, launch, args = target.gpu, plan.on(target), list(map(launch_arg, values))
    reads = [value.memory for value in values if type(value) is GpuView]

    def fill(results: Sequence[Any]) -> None:
        with ordered(gpu, stream, reads, [result.memory for result in results]):
            launch(args + [result.ptr for result in results], stream)

    if call.outs is None:
        return new_results(adapter, plan.results, gpu, stream, fill)
    results, indirect = call.destinations(plan, args, lambda forms: new_views(gpu, forms, stream))
    fill(results)
    for out, result in indirect:
        if type(out) is GpuView:
            copies.copy(out, result, stream)
        else:
            np.copyto(out, copies.download(result, stream))
    return []


def new_results(
    adapter: ArrayAdapter,
    forms: Sequence[ShapeDtype],
    gpu: Gpu,
    stream: int,
    fill: Callable[[list[Any]], object],
) -> list[Any]:
    """Arrays of this library, or `DeviceArray`s if we cannot make its kind. `fill` gets their views."""
    maker = adapter if isinstance(adapter, GpuAdapter) else device_array_adapter.ADAPTER
    with maker.making_current(gpu, stream):  # the caller may well read them there, and then drop them
        arrays = maker.allocator(forms, gpu, stream)([])
    views: list[Any] = [maker.read("a result", array, stream) for array in arrays]
    fill(views)
    return list(map(maker.deliver, arrays, views))


def shortcut(plan: CallPlan, gpu: Gpu, adapter: StreamOrderedAdapter, nbytes: int) -> Shortcut:
    """Every array is this library's, and they take `nbytes` together."""
    launch, allocate = plan.on(GpuTarget(gpu)), adapter.allocator(plan.results, gpu, LEGACY)
    current_stream, ordinal = adapter.current_stream, gpu.ordinal

    def shortcut(
        given: Sequence[Any], outs: list[Any] | None, args: list[Any], named: Any
    ) -> list[Any] | None:
        if process.is_forked:
            return None
        # Our own memory has its own rules for streams, and no current one that a capture would show in.
        if adapter is device_array_adapter.ADAPTER and (named is not None or gpu.is_captured_here()):
            return None
        if outs is not None and not plan.overlaps_on_gpu.is_clear(args):
            return None
        stream = home = current_stream(ordinal) or LEGACY
        if named is not None:
            stream = read_stream("stream", named)
        if (is_on_streams := stream != LEGACY or home != LEGACY) and any(
            map(gpu.is_captured, {stream, home})
        ):
            return None
        if stream == home:
            results = allocate(args) if outs is None else outs
            launch(args, stream)
        else:
            results = away_from_home(outs, args, stream, home)
        if is_on_streams:
            keep_alive(gpu, stream, given, nbytes)
        if outs is not None:
            for out in outs:
                adapter.note_write(out, None)
        return results

    def away_from_home(outs: list[Any] | None, args: list[Any], stream: int, home: int) -> list[Any]:
        gpu.check_stream(stream)
        if outs is None:
            with adapter.making_current(gpu, stream):
                outs = allocate(args)
        with gpu:
            order(home, stream)
            launch(args, stream)
            order(stream, home)
        return outs

    return shortcut
