"""Replays recorded calls as a CUDA graph, fused where they allow it."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from alkajit.planning.fusion.accesses import CallAccesses
from alkajit.planning.fusion.chain import Chain
from alkajit.planning.fusion.kernel import FusedKernel, Kernels
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.graphs.graph import CudaGraph
from alkajit.runtime.cuda.streams import read_stream
from alkajit.runtime.cuda.target import GpuTarget
from alkajit.runtime.queues import Recording
from alkajit.support import fenv
from . import on_device
from .recorded import Recorded, accesses_of


class Place(NamedTuple):
    """Where a call is in a graph: the number of its subgraph, and of its recording there."""

    subgraph: int
    recording: int


class _Stretch(NamedTuple):
    """The calls and copies of one subgraph."""

    chain: Chain
    alone: list[Recording]  # of each
    fused: dict[range, tuple[FusedKernel, Recording]]  # of each group that is up to date


class GpuReplay:
    """Replays calls as a CUDA graph, by default on `stream`. Updates reach the graph at its next use."""

    def __init__(
        self,
        calls: list[Recorded],
        places: Sequence[Place],
        stretches: list[_Stretch],
        graph: CudaGraph,
        stream: Any,
    ) -> None:
        self._calls = calls
        self._places = places
        self._stretches = stretches
        self._graph = graph
        self._stream = stream
        self._stale: set[int] = set()  # the subgraphs that lag behind their stretches
        self._lock = threading.RLock()

    @classmethod
    def of(
        cls, calls: list[Recorded], places: dict[Place, CallAccesses | None], graph: CudaGraph, stream: Any
    ) -> "GpuReplay":
        """Fuse the calls of a graph that has just been captured, and instantiate it."""
        kernels, stretches = Kernels(GpuTarget(graph.gpu, records=True)), []
        for number, (recordings, *_) in enumerate(graph.subgraphs):
            accesses = [places.get(Place(number, index)) for index in range(len(recordings))]
            stretches.append(_Stretch(Chain(accesses, kernels), recordings.copy(), {}))
        replay = cls(calls, list(places), stretches, graph, stream)
        replay._stale.update(range(len(stretches)))
        replay._current_graph().instantiate()
        return replay

    @property
    def kernel_count(self) -> int:
        return self._current_graph().kernel_count

    def launch(self, stream: Any) -> None:
        stream = self._stream if stream is None else stream
        with self._lock:
            self._current_graph().launch(None if stream is None else read_stream("stream", stream))

    def update(self, number: int, values: Sequence[Any], outs: list[Any] | None) -> None:
        with self._lock:
            recorded, call, executable = self._calls[number].changed(values, outs, self._graph.gpu)
            recording, _ = on_device.record(call, self._graph.gpu, executable, LEGACY)
            subgraph, index = self._places[number]
            chain, alone, fused = self._stretches[subgraph]
            if len(alone) > 1:
                chain.replace(index, accesses_of(executable.plan, call.values, call.outs or ()))
            alone[index], self._calls[number] = recording, recorded
            for numbers in [numbers for numbers in fused if index in numbers]:
                del fused[numbers]
            self._stale.add(subgraph)

    def clone(self) -> "GpuReplay":
        with self._lock:
            graph, stretches = self._current_graph().clone(), []
            for chain, alone, fused in self._stretches:
                shared = {numbers: pair for numbers, pair in fused.items() if not pair[1].scratch}
                stretches.append(_Stretch(chain.copy(), alone.copy(), shared))
            other = GpuReplay(self._calls.copy(), self._places, stretches, graph, self._stream)
        for number, (subgraph, index) in enumerate(self._places):
            if stretches[subgraph].alone[index].scratch:
                other.update(number, other._calls[number].values, None)
        other._stale.update(range(len(stretches)))
        other._current_graph().instantiate()
        return other

    def _current_graph(self) -> CudaGraph:
        with self._lock:
            for number in sorted(self._stale):
                with fenv.kept():
                    self._graph.replace(number, self._recordings(self._stretches[number]))
                self._stale.remove(number)
        return self._graph

    def _recordings(self, stretch: _Stretch) -> list[Recording]:
        chain, alone, fused = stretch
        recordings, known = [], fused.copy()
        fused.clear()
        for numbers, kernel, _ in chain.groups():
            if not kernel:
                recordings.append(alone[numbers.start])
                continue
            if numbers not in known or known[numbers][0] is not kernel:
                known[numbers] = kernel, self._record(stretch, numbers, kernel)
            fused[numbers] = known[numbers]
            recordings.append(fused[numbers][1])
        return recordings

    def _record(self, stretch: _Stretch, numbers: range, kernel: FusedKernel) -> Recording:
        members = slice(numbers.start, numbers.stop)
        with self._graph.gpu.record(LEGACY) as recording:
            has_run = kernel.run([call.args for call in stretch.chain.calls[members] if call], recording)
        assert has_run, "a GPU's scalars change only by an update"
        recording.reads += [memory for alone in stretch.alone[members] for memory in alone.reads]
        recording.writes += [memory for alone in stretch.alone[members] for memory in alone.writes]
        return recording
