"""`capture`, and the recording of the calls in its block."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from alkajit.arrays import adapters_on_gpus
from alkajit.arrays.adapter import StreamOrderedAdapter
from alkajit.dispatch import on_device
from alkajit.dispatch.call import Call, read_out
from alkajit.dispatch.dispatcher import Dispatcher
from alkajit.dispatch.gpu_replay import GpuReplay, Place
from alkajit.dispatch.host_replay import HostReplay
from alkajit.dispatch.recorded import Recorded, accesses_of
from alkajit.errors import ArgumentValueError, CaptureError
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.fusion.accesses import CallAccesses
from alkajit.runtime.cpu.target import HostAllocator
from alkajit.runtime.cuda import capture_state, driver
from alkajit.runtime.cuda.device import Gpu, gpu_of_stream, open_gpu
from alkajit.runtime.cuda.driver import LEGACY, check
from alkajit.runtime.cuda.graphs.capture import MODES, Capture
from alkajit.runtime.cuda.graphs.graph import CudaGraph, Handle, nodes_of
from alkajit.runtime.cuda.memory.ordering import Memory
from alkajit.runtime.cuda.streams import read_stream
from alkajit.runtime.options import read_choice
from alkajit.runtime.queues import Recording
from .graph import Contents, Graph, Replay
from .outs import Outs
from .parameters import Parameters

_ONE_KIND = "Move all arrays to the GPU before the block, or keep them all on the host."


@contextlib.contextmanager
def capture(
    stream: Any = None, mode: Literal["global", "thread_local", "relaxed"] = "thread_local"
) -> Iterator[Graph]:
    """Record this thread's calls and reductions in the block, without running them, as a `Graph`.

    Calls on device arrays become a CUDA graph, together with any CuPy and PyTorch operations in the block.
    Calls on host arrays are replayed in order. On both, consecutive calls of one shape become one kernel.

    Args:
        stream: The stream to capture, and by default to launch on. Without it, a private one is captured.
        mode: Where CUDA refuses calls that are unsafe during a capture: in every thread, this one, or none.
    """
    recorder, thread = Recorder(stream, read_choice("mode", mode, MODES)), threading.get_ident()
    if capture_state.recorder():
        raise _nested()
    contents = recorder.contents
    try:
        capture_state.recorders[thread], contents.stream = recorder, recorder.stream
        with contextlib.ExitStack() as libraries:
            recorder.start(libraries)
            yield Graph(contents)
    finally:
        capture_state.recorders.pop(thread, None)
        contents.stream = None
        recorder.stop()
    contents.replay = recorder.replay()


class Recorder:
    """Records the calls of one `capture` block. It starts CUDA only once something needs a GPU."""

    def __init__(self, stream: Any, mode: str) -> None:
        self.contents = Contents()
        self._given_stream = stream
        handle = LEGACY if stream is None else read_stream("stream", stream)
        self._stream = None if handle == LEGACY else handle
        self._mode = mode
        self._capture: Capture | None = None
        self._calls: list[Recorded] = []
        self._places: dict[Place, CallAccesses | None] = {}  # of each call on a GPU
        self._libraries: list[StreamOrderedAdapter] = []
        self._owners: list[object] = []
        self._template: Handle | None = None
        self._status: Any = 0

    def start(self, stack: contextlib.ExitStack) -> None:
        """Begin now if a stream was given or CuPy or PyTorch is on a GPU: their work may precede ours."""
        ordinals = adapters_on_gpus()
        if not self._stream and not ordinals:
            return
        gpu = gpu_of_stream(self._stream) if self._stream else open_gpu(next(iter(ordinals.values())))
        self._libraries, stream = list(ordinals), self._capture_on(gpu).stream
        self._owners = [stack.enter_context(adapter.capturing(gpu, stream)) for adapter in ordinals]

    def stream(self) -> int | None:
        if not self._capture and driver.device_count():
            self._capture_on(open_gpu(0))
        return self._capture.stream if self._capture else None

    def call(
        self,
        dispatcher: Dispatcher,
        signature: tuple[Parameters, Outs],
        values: Sequence[Any],
        outs: Any,
        stream: Any,
    ) -> list[Any]:
        """Record a call, and return its results, which are filled when the graph is launched."""
        names = signature[1].names if outs is not None else ()
        gpu, executable = dispatcher.prepare(call := Call(dispatcher.names, values, names, outs, stream))
        plan = executable.plan
        if gpu and call.places:
            capture = self._capture_on(gpu)
            self._refuse_after_host_calls(next(iter(call.places.values())))
            handle = capture.stream_for(call.stream)
            recording, results = on_device.record(call, gpu, executable, handle)
            written = call.outs or [read_out("a result", result, handle).array for result in results]
            accesses = accesses_of(plan, call.values, written)
            self._places[Place(*capture.add(recording, handle, may_change=True))] = accesses
        elif not call.host_arrays:
            return dispatcher.run(values)
        elif self._capture and any(subgraph.nodes for subgraph in self._capture.subgraphs):
            raise CaptureError(
                f"{call.host_arrays[0]} is on the host, in a capture of device arrays", _ONE_KIND
            )
        else:
            results = _allocate_on_host(call, plan) if outs is None else outs
        call.note_writes()
        kept = results if outs is None else outs
        self._calls.append(Recorded.of(dispatcher, values, kept, signature[1].names, call, plan))
        self.contents.signatures.append(signature)
        return results

    def add(self, gpu: Gpu, recording: Recording) -> None:
        capture = self._capture_on(gpu)
        self._refuse_after_host_calls("a DeviceArray")
        capture.add(recording, capture.stream, may_change=False)

    def touch(self, memory: Memory) -> None:
        """Record exported memory as written by the graph, as another library's captured work may use it."""
        self.add(memory.gpu, Recording(memory.owner_stream, writes=[memory]))

    def stop(self) -> None:
        if self._capture:
            gpu = self._capture.gpu
            self._status, graph = self._capture.end()
            self._template = None if self._status else Handle(gpu, graph, gpu.api.cuGraphDestroy)
            gpu.pool.free_postponed()

    def replay(self) -> Replay:
        check("capturing the graph", (self._status,))
        capture, template = self._capture, self._template
        nodes = len(nodes_of(capture.gpu, template)) if capture and template else 0
        if not nodes and not self._calls:
            raise CaptureError("the block recorded nothing", "Call a compiled function on arrays inside it.")
        if not (nodes and capture and template):
            return HostReplay(self._calls)
        self._refuse_after_host_calls("another library's work")
        has_foreign_nodes = nodes > sum(len(subgraph.nodes) for subgraph in capture.subgraphs)
        streams = self._libraries if has_foreign_nodes else []
        graph = CudaGraph(capture.gpu, template, capture.subgraphs, streams, self._owners)
        return GpuReplay.of(self._calls, self._places, graph, self._given_stream)

    def _capture_on(self, gpu: Gpu) -> Capture:
        if not self._capture:
            streams = [self._stream or LEGACY, *capture_state.library_streams(gpu.ordinal)]
            if any(map(gpu.is_captured, streams)):
                raise _nested()
            self._capture = Capture(gpu, self._stream, self._mode)
        if self._capture.gpu is not gpu:
            raise ArgumentValueError(
                f"an array is on GPU {gpu.ordinal}, but GPU {self._capture.gpu.ordinal} is being captured",
                "Give capture a stream of the GPU that has the arrays. A graph runs on one.",
            )
        return self._capture

    def _refuse_after_host_calls(self, subject: str) -> None:
        if len(self._calls) > len(self._places):
            raise CaptureError(f"{subject} is on a GPU, in a capture of host arrays", _ONE_KIND)


def _allocate_on_host(call: Call, plan: CallPlan) -> list[Any]:
    arrays = HostAllocator(plan.results)([])
    for array in arrays:  # so that one which is read too early does not pass for a result
        array.fill(math.nan if np.issubdtype(array.dtype, np.inexact) else 0)
    is_writable = isinstance(call.adapter, StreamOrderedAdapter)  # the library's arrays, by later launches
    return list(map(call.adapter.from_host, arrays)) if is_writable else arrays


def _nested() -> CaptureError:
    return CaptureError("a capture is already in progress", "End it first: captures do not nest.")
