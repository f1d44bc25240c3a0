"""A least-recently-used cache of captured graphs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from alkajit.errors import ArgumentTypeError, ArgumentValueError
from alkajit.runtime.values import read_integer
from .graph import Graph


class GraphCache:
    """Keeps the `maxsize` graphs that were used last. Threads may share it."""

    def __init__(self, maxsize: int = 128) -> None:
        self._maxsize = read_integer("maxsize", maxsize)
        if self._maxsize < 1:
            raise ArgumentValueError(f"maxsize is {maxsize}", "Pass 1 or more.")
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._lock = threading.RLock()
        self._building = threading.RLock()  # a second lock, so that a hit never waits for a build

    @property
    def maxsize(self) -> int:
        return self._maxsize

    def get_or_create(self, key: Hashable, build: Callable[[], Graph]) -> Graph:
        """The graph for this key. If there is none, `build()` returns it, once however many threads ask."""
        if (graph := self._lookup(key)) is not None:
            return graph
        with self._building:
            if (graph := self._lookup(key)) is not None:
                return graph
            graph = build() if callable(build) else None
            if graph is None:
                raise ArgumentTypeError(
                    "build gave no graph", "Pass a function that captures one and returns it."
                )
            with self._lock:
                self._graphs[key] = graph
                while len(self._graphs) > self._maxsize:
                    self._graphs.popitem(last=False)
            return graph

    def remove(self, key: Hashable) -> bool:
        """Drop the key's graph, and say whether there was one."""
        with self._lock:
            return self._graphs.pop(_checked(key), None) is not None

    def clear(self) -> None:
        with self._lock:
            self._graphs.clear()

    def __len__(self) -> int:
        return len(self._graphs)

    def __contains__(self, key: Hashable) -> bool:
        return _checked(key) in self._graphs

    def __repr__(self) -> str:
        return f"<alkajit.GraphCache with {len(self)} of {self._maxsize}>"

    def _lookup(self, key: Hashable) -> Graph | None:
        with self._lock:
            if key in self:
                self._graphs.move_to_end(key)
            return self._graphs.get(key)


def _checked(key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError as error:
        raise ArgumentTypeError(
            f"the key cannot be hashed: {error}", "Use a tuple, a string or a number."
        ) from None
    return key
