"""An instantiated CUDA graph, whose recordings can be replaced.

This calls the driver itself: `cuda.core` launches only its own kernels, and does not update captured nodes.
"""

import functools
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from alkajit.runtime.cuda import capture_state, driver
from alkajit.runtime.cuda.copies import empty_step
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import LEGACY, check
from alkajit.runtime.cuda.memory.keepalive import keep_alive
from alkajit.runtime.cuda.memory.ordering import Memory, StreamSource, ordered, stream_of
from alkajit.runtime.cuda.module import LaunchStep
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
    """A launchable CUDA graph. `streams` and `owners` are of the memory that other libraries' nodes use.

    A subgraph's nodes get its launches by `replace`.
    """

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
        self._instance: Handle | None = None  # until the template has all its nodes
        for subgraph in subgraphs:
            self._count(subgraph.recordings, 1)

    @property
    def kernel_count(self) -> int:
        cu = self.gpu.api
        with self._lock:
            kinds = [cu.cuGraphNodeGetType(node)[1] for node in nodes_of(self.gpu, self._template)]
            idle = sum(len(subgraph.nodes) - len(subgraph.steps) for subgraph in self.subgraphs)
        return kinds.count(cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL) - idle

    def launch(self, stream: int | None) -> None:
        gpu = self.gpu
        with self._lock:
            streams = [stream_of(source, gpu) for source in self._stream_sources]
            stream = stream or next(iter(streams), LEGACY)
            gpu.check_stream(stream)
            if any(map(gpu.is_captured, {stream, *streams})):
                raise capture_state.waiting_error("a graph's launch")
            instance = self.instantiate()
            used = [Memory(gpu, owner_stream, None, 0) for owner_stream in set(streams)]
            used += [memory for memory in self._written if memory.has_deferred_reads]
            with ordered(gpu, stream, [], used):
                check("launching the graph", gpu.api.cuGraphLaunch(instance.value, stream))
            keep_alive(gpu, stream, (self, self._replaced), 0)

    def replace(self, number: int, recordings: list[Recording]) -> None:
        """Give a subgraph these recordings. After an error, it must be given some again before a launch."""
        with self._lock, self.gpu.relaxed_capture_mode():
            old, new = self.subgraphs[number], self.subgraphs[number]._replace(recordings=recordings)
            later: list[object] = []
            self._replaced += old.recordings, self._instance, later
            self._replaced = later
            if len(steps := new.steps) > len(new.nodes):
                self._lengthen(new, steps[: -len(new.nodes)])
            self._write(new, steps)
            self.subgraphs[number] = new
            had, has = set(old.recordings), set(recordings)
            self._count([recording for recording in recordings if recording not in had], 1)
            self._count(had - has, -1)

    def instantiate(self) -> Handle:
        """Return the graph's instance, which is made anew only if nodes have been added."""
        cu = self.gpu.api
        if not self._instance:
            with self.gpu.relaxed_capture_mode():
                instance = check("instantiating the graph", cu.cuGraphInstantiate(self._template.value, 0))
            self._instance = Handle(self.gpu, instance, cu.cuGraphExecDestroy)
        return self._instance

    def clone(self) -> "CudaGraph":
        """Copy the graph. The copy shares the recordings, and so their scratch memory."""
        gpu, cu = self.gpu, self.gpu.api
        with self._lock, gpu.relaxed_capture_mode():
            action = "cloning the graph"
            copy = Handle(gpu, check(action, cu.cuGraphClone(self._template.value)), cu.cuGraphDestroy)

            def in_copy(nodes: list[Any]) -> list[Any]:
                return [check(action, cu.cuGraphNodeFindInClone(node, copy.value)) for node in nodes]

            subgraphs = [
                Subgraph(recordings, in_copy(nodes), launches.copy(), in_copy(before))
                for recordings, nodes, launches, before in self.subgraphs
            ]
            return CudaGraph(gpu, copy, subgraphs, *self._foreign)

    def _write(self, subgraph: Subgraph, steps: list[LaunchStep]) -> None:
        """Write launches into those of a subgraph's nodes that hold other ones.

        Spare nodes run an empty kernel, since a disabled node would break the chain of programmatic dependent
        launch.
        """
        cu, spare = self.gpu.api, len(subgraph.nodes) - len(steps)
        setters = [cu.cuGraphKernelNodeSetParams]
        if self._instance:
            setters.append(functools.partial(cu.cuGraphExecKernelNodeSetParams, self._instance.value))
        for index, step in enumerate(steps + [empty_step(self.gpu)] * spare if spare else steps):
            if step != subgraph.launches[index]:
                node = subgraph.nodes[index]
                step.describe("updating the graph", *(functools.partial(one, node) for one in setters))
                subgraph.launches[index] = step

    def _lengthen(self, subgraph: Subgraph, steps: list[LaunchStep]) -> None:
        """Put nodes with these launches at the start of a subgraph."""
        cu, graph, (_, nodes, launches, before) = self.gpu.api, self._template.value, subgraph
        action, self._instance = "extending the graph", None
        add_node = functools.partial(cu.cuGraphAddKernelNode, graph, before, len(before))
        for step in reversed(steps):
            node = step.describe(action, add_node)
            check(action, self._edges("Add", [node], nodes[0], uses_pdl=self.gpu.has_pdl))
            if before:  # these now follow from the others, so it is harmless if CUDA refuses to remove them
                self._edges("Remove", before, nodes[0])
            nodes.insert(0, node)
            launches.insert(0, step)

    def _edges(self, change: str, sources: list[Any], target: Any, uses_pdl: bool = False) -> Any:
        """Add or remove the edges from `sources` to a node, and return the driver's result."""
        cu, name, count = self.gpu.api, f"cuGraph{change}Dependencies", len(sources)
        ends = self._template.value, sources, [target] * count
        is_older = cu.CUDA_VERSION < 13000  # there, edge data is a parameter of a second function
        if is_older and not uses_pdl:
            return getattr(cu, name)(*ends, count)
        data = cu.CUgraphEdgeData()
        if uses_pdl:
            data.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            data.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        return getattr(cu, name + "_v2" * is_older)(*ends, [data] * count, count)

    def _count(self, recordings: Iterable[Recording], change: int) -> None:
        for recording in recordings:
            counted: list[tuple[Counter[Any], Sequence[Any]]] = [
                (self._stream_sources, [memory.stream_source for memory in recording.memories]),
                (self._written, recording.writes),
            ]
            for counter, keys in counted:
                for key in keys:
                    counter[key] += change
                    if not counter[key]:
                        del counter[key]
