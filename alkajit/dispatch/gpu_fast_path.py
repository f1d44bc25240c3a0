"""The fast paths for calls whose arrays are on a GPU, and are all one library's.

They order streams as `ordered` does on the slow path, and decline while a graph is being captured.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from alkajit.arrays import adapter_of, device_array
from alkajit.arrays.adapter import Allocator, StreamOrderedAdapter
from alkajit.planning.binding.executable import Executable
from alkajit.planning.binding.launch import Bound, Elementwise
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import LEGACY, process
from alkajit.runtime.cuda.memory.keepalive import keep_alive
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.cuda.streams import read_stream
from alkajit.runtime.cuda.target import GpuTarget
from alkajit.runtime.target import LaunchArgs
from alkajit.support.lru import LruCache
from .call import Call, FastPath, KeyFunction

_STREAMS_KEPT = 64

# What depends on a call's sizes: the allocator of its results, its kernels, and the bytes of its arrays.
Work = tuple[Allocator, Bound, int]
# Takes what a `FastPath` does, and the `Work`. The arrays of `out` must be clear of the inputs.
Launcher = Callable[[Sequence[Any], list[Any] | None, LaunchArgs, Any, Work], list[Any] | None]


def find(
    call: Call, arrays: Sequence[tuple[Any, Any]], executable: Executable, gpu: Gpu
) -> tuple[KeyFunction, Callable[[Executable], FastPath]] | None:
    """The key function of a call's arrays and a maker of its fast path, or None if it can have none.

    `arrays` pairs each array as it was given with what was read of it.
    """
    adapter = call.adapter
    if not call.places or not isinstance(adapter, StreamOrderedAdapter):
        return None
    is_unused = executable.strides and not executable.bound
    if is_unused or not all(_is_keyed_by(adapter, value, read) for value, read in arrays):
        return None
    launch, point_bytes = launcher_for(call, gpu, adapter), bytes_per_point(call, executable.plan)
    return adapter.dispatch_key, functools.partial(_fast_path, gpu, adapter, launch, point_bytes)


def launcher_for(call: Call, gpu: Gpu, adapter: StreamOrderedAdapter) -> Launcher:
    """Make the function that allocates, orders streams and launches, for calls like this of any size."""
    if adapter is device_array.ADAPTER:
        return _on_device_arrays(gpu, _Owners(gpu, call))
    return _on_library_arrays(gpu, adapter)


def only_launch(executable: Executable, gpu: Gpu) -> Elementwise | None:
    """The launch of a call that runs one elementwise kernel on the GPU, and no other."""
    prologues, fills, main = executable.stages(GpuTarget(gpu))
    has_others = fills or (prologues and prologues.kernels)
    return main if isinstance(main, Elementwise) and not has_others else None


def bytes_per_point(call: Call, plan: CallPlan) -> float:
    arrays = (value for value in (*call.values, *(call.outs or ())) if type(value) is GpuView)
    return sum(array.memory.nbytes for array in arrays) / max(plan.points, 1)


def _is_keyed_by(adapter: StreamOrderedAdapter, value: Any, read: Any) -> bool:
    return (
        adapter_of(value) is adapter and isinstance(read, GpuView) and adapter.supports_fast_path(value, read)
    )


def _fast_path(
    gpu: Gpu, adapter: StreamOrderedAdapter, launch: Launcher, point_bytes: float, executable: Executable
) -> FastPath:
    plan, bound = executable.plan, executable.on(GpuTarget(gpu))
    work = adapter.allocator(plan.results, gpu), bound, round(point_bytes * max(plan.points, 1))

    def call(given: Sequence[Any], outs: list[Any] | None, args: LaunchArgs, named: Any) -> list[Any] | None:
        if outs is not None and not executable.overlaps_on_gpu.is_clear(args):
            return None
        return launch(given, outs, args, named, work)

    return call


def _on_library_arrays(gpu: Gpu, adapter: StreamOrderedAdapter) -> Launcher:
    """The launcher for CuPy's or PyTorch's arrays, whose owner stream is the library's current one."""
    current_stream, note_writes, ordinal = adapter.current_stream, adapter.note_writes, gpu.ordinal

    def launch(given: Sequence[Any], outs: Any, args: LaunchArgs, named: Any, work: Work) -> list[Any] | None:
        if process.is_forked:
            return None
        current = current_stream(ordinal) or LEGACY
        stream = current if named is None else read_stream("stream", named)
        is_on_streams = stream != LEGACY or current != LEGACY
        if is_on_streams and not gpu.try_order(current, stream, 0):
            return None
        allocate, bound, nbytes = work
        results = allocate(args, None if stream == current else stream, named) if outs is None else outs
        bound.run(args, stream)
        if is_on_streams:
            keep_alive(gpu, stream, given, nbytes, current)
        if note_writes and outs:
            note_writes(outs)
        return results

    return launch


class _Waits(NamedTuple):
    """How a call on `DeviceArray`s is ordered with their owner streams, other than its own stream."""

    results_owner: int  # of new results
    before: list[int]  # the streams that it waits for
    after: list[int]  # those that wait for it
    reads: list[int]  # the numbers of the inputs whose owners need not wait until they write


class _Owners:
    """The owner streams of a call's `DeviceArray`s. The dispatch key holds them."""

    def __init__(self, gpu: Gpu, call: Call) -> None:
        self._gpu = gpu
        self._of_inputs = {
            number: value.memory.owner_stream
            for number, value in enumerate(call.values)
            if type(value) is GpuView
        }
        self._of_outs = [out.memory.owner_stream for out in call.outs or () if type(out) is GpuView]
        self.first = [*self._of_inputs.values(), *self._of_outs][0]
        self.known_waits = LruCache[_Waits](_STREAMS_KEPT).entry  # by the call's stream

    def waits(self, stream: int) -> _Waits:
        results_owner = LEGACY if self._of_outs else self._gpu.side_stream(stream)
        written = set(self._of_outs or [results_owner]) - {stream}
        read = set(self._of_inputs.values()) - {stream, *written}
        reads = [number for number, owner in self._of_inputs.items() if owner in read]
        return _Waits(results_owner, [*read, *written], [*written], reads)


def _on_device_arrays(gpu: Gpu, owners: _Owners) -> Launcher:
    """The launcher for `DeviceArray`s, which have no current stream."""
    first_owner, known_waits = owners.first, owners.known_waits

    def launch(given: Sequence[Any], outs: Any, args: LaunchArgs, named: Any, work: Work) -> list[Any] | None:
        if process.is_forked:
            return None
        if named is None:
            stream, is_captured = first_owner, gpu.is_captured_here()
        else:
            stream = read_stream("stream", named)
            is_captured = not gpu.try_order(stream, stream, 0)
        if is_captured:
            return None
        if not (known := known_waits(stream)):
            known.append(owners.waits(stream))
        (results_owner, before, after, reads), (allocate, bound, _) = known[0], work
        results = allocate(args, results_owner, None) if outs is None else outs
        for owner_stream in before:
            gpu.order(owner_stream, stream, 0)
        for out in outs or ():
            if (memory := out._view.memory).has_deferred_reads:
                with gpu:
                    memory.finish_reads(stream)
        bound.run(args, stream)
        for owner_stream in after:
            gpu.order(stream, owner_stream, 0)
        for number in reads:
            if not (memory := given[number]._view.memory).defer_read(stream):
                gpu.order(stream, memory.owner_stream, 0)
        return results

    return launch
