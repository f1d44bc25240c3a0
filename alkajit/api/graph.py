"""`Graph` and `GraphNode`, which `capture` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from alkajit.dispatch.gpu_replay import GpuReplay
from alkajit.dispatch.host_replay import HostReplay
from alkajit.errors import ArgumentTypeError, ArgumentValueError, CaptureError, TableIndexError
from alkajit.runtime.cuda import capture_state
from alkajit.runtime.values import read_integer
from .outs import Outs
from .parameters import Parameters

Replay = HostReplay | GpuReplay
_UPDATE_OPTIONS = frozenset({"out"})


@dataclass
class Contents:
    """The state that a graph shares with its nodes. A reference to the graph itself would make a cycle."""

    signatures: list[tuple[Parameters, Outs]] = field(default_factory=list)  # by call
    replay: Replay | None = None  # once the block has ended well
    stream: Callable[[], int | None] | None = None  # until the block ends

    def ready(self, action: str) -> Replay:
        if capture_state.recorder():
            raise capture_state.waiting_error(f"a graph's {action}")
        if not self.replay:
            problem = "is still being captured" if self.stream else "was not captured, since its block failed"
            raise CaptureError(
                f"the graph {problem}", "Use it after a block that has ended without an error."
            )
        return self.replay


class GraphNode:
    """One recorded call."""

    def __init__(self, contents: Contents, number: int) -> None:
        self._contents = contents
        self._number = number

    def update(self, /, *values: Any, **keywords: Any) -> None:
        """Give the call new values, and with `out=` new results, for later launches.

        Scalars, arrays and sizes may change, but not dtypes. Without `out`, it writes where it did before.
        """
        replay, (parameters, outs) = self._contents.ready("update"), self._contents.signatures[self._number]
        flat, options = parameters.split(values, keywords, _UPDATE_OPTIONS, by_reference=True)
        out = options.get("out")
        replay.update(self._number, flat, None if out is None else outs.arrays(out))

    def __repr__(self) -> str:
        return f"<alkajit.GraphNode {self._number}({self._contents.signatures[self._number][0]})>"


class Graph:
    """The calls that a `capture` block recorded."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._nodes: tuple[GraphNode, ...] = ()

    @property
    def nodes(self) -> tuple[GraphNode, ...]:
        """The node of each recorded call, in order."""
        if new := range(len(self._nodes), len(self._contents.signatures)):
            self._nodes += tuple(GraphNode(self._contents, number) for number in new)
        return self._nodes

    @property
    def kernel_count(self) -> int:
        """The number of kernels that one launch runs. On the host, a call or a fused group counts as one."""
        return (self._contents.replay or self._contents.ready("kernel_count")).kernel_count

    @property
    def stream(self) -> int | None:
        """The handle of the captured stream, inside the block. None after it, or without a GPU."""
        return self._contents.stream() if self._contents.stream else None

    def launch(self, stream: Any = None) -> None:
        """Run the calls. On a GPU they are queued: by default on `capture`'s stream, or the first array's."""
        self._contents.ready("launch").launch(stream)

    def update(self, node: GraphNode | int, /, *values: Any, **keywords: Any) -> None:
        """Call `GraphNode.update` on one of `nodes`, which may be given by its index."""
        if not isinstance(node, GraphNode):
            number, count = read_integer("the node", node), len(self.nodes)
            if not -count <= number < count:
                raise TableIndexError(f"there is no node {number} among {count}", "See graph.nodes.")
            node = self.nodes[number]
        if node._contents is not self._contents:
            raise ArgumentValueError(
                f"{node!r} belongs to another graph", "Use one of this graph's nodes. A clone has its own."
            )
        node.update(*values, **keywords)

    def clone(self) -> "Graph":
        """Make a graph that uses the same arrays, and whose nodes are updated independently."""
        return Graph(Contents(self._contents.signatures, self._contents.ready("clone").clone()))

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a graph cannot be pickled or copied", "Use .clone(), or capture it again.")

    def __repr__(self) -> str:
        return f"<alkajit.Graph of {len(self._contents.signatures)} call(s)>"
