"""An instantiated CUDA graph, whose recordings can be replaced.

This calls the driver itself: `cuda.core` launches only its own kernels, and does not update captured nodes.
"""

import functools
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from alkajit.runtime.cuda import capture_state, driver
from alkajit.runtime.cuda.copies import empty_step
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import LEGACY, check
from alkajit.runtime.cuda.memory.keepalive import keep_alive
from alkajit.runtime.cuda.memory.ordering import Memory, StreamSource, ordered, stream_of
from alkajit.runtime.queues import Recording
from .capture import Subgraph


class Handle:
    """A graph or an instance of one, destroyed with the last reference."""

    def __init__(self, gpu: Gpu, value: Any, destroy: Any) -> None:
        self._gpu = gpu
        self._destroy = destroy
        self.value = value

    def __del__(self, is_over: Any = driver.process.is_over) -> None:
        if not is_over():
            with self._gpu.relaxed_capture_mode():
                self._destroy(self.value)


def nodes_of(gpu: Gpu, graph: Handle) -> list[Any]:
    count = check("reading the graph", gpu.api.cuGraphGetNodes(graph.value, 0))
    return list(check("reading the graph", gpu.api.cuGraphGetNodes(graph.value, count)[:2])) if count else []


class CudaGraph:
    """A launchable CUDA graph. `streams` and `owners` are of the memory that other libraries' nodes use."""

    def __init__(
        self,
        gpu: Gpu,
        template: Handle,
        subgraphs: list[Subgraph],
        streams: Sequence[StreamSource],
        owners: object,
    ) -> None:
        self.gpu = gpu
        self.subgraphs = subgraphs
        self._template = template  # kept up to date, to be cloned or instantiated again
        self._foreign = streams, owners
        self._stream_sources = Counter(streams)
        self._written: Counter[Memory] = Counter()
        self._lock = threading.RLock()
        # Each launch holds the list of its time. That gets what is replaced, and then the next such list.
        self._replaced: list[object] = []
        for recording, *_ in subgraphs:
            self._count(recording, 1)
        self._instance = self._instantiate()

    @property
    def kernel_count(self) -> int:
        cu = self.gpu.api
        with self._lock:
            kinds = [cu.cuGraphNodeGetType(node)[1] for node in nodes_of(self.gpu, self._template)]
            idle = sum(len(nodes) - len(recording.steps) for recording, nodes, _ in self.subgraphs)
        return kinds.count(cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL) - idle

    def launch(self, stream: int | None) -> None:
        gpu = self.gpu
        with self._lock:
            streams = [stream_of(source, gpu) for source in self._stream_sources]
            stream = stream or next(iter(streams), LEGACY)
            gpu.check_stream(stream)
            if any(map(gpu.is_captured, {stream, *streams})):
                raise capture_state.waiting_error("a graph's launch")
            used = [Memory(gpu, owner_stream, None, 0) for owner_stream in set(streams)]
            used += [memory for memory in self._written if memory.has_deferred_reads]
            with ordered(gpu, stream, [], used):
                check("launching the graph", gpu.api.cuGraphLaunch(self._instance.value, stream))
            keep_alive(gpu, stream, (self, self._replaced), 0)

    def replace(self, number: int, recording: Recording) -> None:
        with self._lock, self.gpu.relaxed_capture_mode():
            old, instance = self.subgraphs[number].recording, self._instance
            if len(recording.steps) > len(self.subgraphs[number].nodes):
                self._lengthen(number, len(recording.steps))
            try:
                self._write(number, recording)
            except BaseException:
                self._write(number, old)
                raise
            self._count(recording, 1)
            self._count(old, -1)
            later: list[object] = []
            self._replaced += old, instance, later
            self._replaced = later

    def clone(self) -> "CudaGraph":
        """Copy the graph. The copy shares the recordings, and so their scratch memory."""
        gpu, cu = self.gpu, self.gpu.api
        with self._lock, gpu.relaxed_capture_mode():
            action = "cloning the graph"
            copy = Handle(gpu, check(action, cu.cuGraphClone(self._template.value)), cu.cuGraphDestroy)

            def in_copy(nodes: list[Any]) -> list[Any]:
                return [check(action, cu.cuGraphNodeFindInClone(node, copy.value)) for node in nodes]

            subgraphs = [
                Subgraph(sub.recording, in_copy(sub.nodes), in_copy(sub.before)) for sub in self.subgraphs
            ]
            return CudaGraph(gpu, copy, subgraphs, *self._foreign)

    def _instantiate(self) -> Handle:
        cu = self.gpu.api
        with self.gpu.relaxed_capture_mode():
            instance = check("instantiating the graph", cu.cuGraphInstantiate(self._template.value, 0))
        return Handle(self.gpu, instance, cu.cuGraphExecDestroy)

    def _write(self, number: int, recording: Recording) -> None:
        """Write a recording's launches into its nodes.

        Spare nodes run an empty kernel, since a disabled node would break the chain of programmatic dependent
        launch.
        """
        cu, nodes = self.gpu.api, self.subgraphs[number].nodes
        steps = recording.steps + [empty_step(self.gpu) for _ in nodes[len(recording.steps) :]]
        for node, step in zip(nodes, steps, strict=True):
            in_instance = functools.partial(cu.cuGraphExecKernelNodeSetParams, self._instance.value, node)
            step.describe(
                "updating the graph", in_instance, functools.partial(cu.cuGraphKernelNodeSetParams, node)
            )
        self.subgraphs[number] = self.subgraphs[number]._replace(recording=recording)

    def _lengthen(self, number: int, length: int) -> None:
        cu, graph, (_, nodes, before) = self.gpu.api, self._template.value, self.subgraphs[number]
        add_node = functools.partial(cu.cuGraphAddKernelNode, graph, before, len(before))
        edge_data = [[cu.CUgraphEdgeData()]] if cu.CUDA_VERSION >= 13000 else []  # a parameter from then on
        while len(nodes) < length:
            node = empty_step(self.gpu).describe("extending the graph", add_node)
            check("extending the graph", cu.cuGraphAddDependencies(graph, [node], [nodes[0]], *edge_data, 1))
            nodes.insert(0, node)
        self._instance = self._instantiate()

    def _count(self, recording: Recording, change: int) -> None:
        counted: list[tuple[Counter[Any], Sequence[Any]]] = [
            (self._stream_sources, [memory.stream_source for memory in recording.memories]),
            (self._written, recording.writes),
        ]
        for counter, keys in counted:
            for key in keys:
                counter[key] += change
                if not counter[key]:
                    del counter[key]
