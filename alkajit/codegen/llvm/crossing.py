"""Places the values that cross between a kernel's parts: in registers, or in a scratch buffer."""

import bisect
import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from alkajit.errors import UnsupportedError
from .values import Type

ALIGNMENT = 64  # of the scratch buffer
_MAX_SLOTS = 2**15  # 4 MiB for each CPU thread, or 256 KiB for each GPU thread
_PASSABLE = "double", "float", "i64", "i32", "ptr"


class Places(NamedTuple):
    """Where each crossing value is kept, by its name."""

    types: dict[str, Type]
    passed: list[list[str]]  # by boundary: the values that cross it as arguments or as results
    offsets: dict[str, int]  # of the others, in the scratch buffer
    size: int  # of that buffer


class LiveRanges:
    """Follows each value of a kernel from its definition to its last load by another function."""

    def __init__(self) -> None:
        self.types: dict[str, Type] = {}  # by name, as is all else
        self._clock = itertools.count()
        self._defined: dict[str, int] = {}
        self._last_loaded: dict[str, int] = {}
        self._loaded_in_loops: list[set[str]] = [set()]  # innermost last
        self._boundaries: list[int] = []

    def define(self, name: str, type: Type) -> None:
        self.types[name], self._defined[name] = type, next(self._clock)

    def load(self, name: str) -> None:
        self._last_loaded[name] = next(self._clock)
        self._loaded_in_loops[-1].add(name)

    def boundary(self) -> int:
        """Note that a part begins or ends here, and return the boundary's number."""
        self._boundaries.append(next(self._clock))
        return len(self._boundaries) - 1

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Enclose a loop. A value that is live into it lives until its end."""
        start = next(self._clock)
        self._loaded_in_loops.append(set())
        yield
        for name in self._loaded_in_loops.pop():
            if self._defined[name] < start:
                self.load(name)

    def place(self, register_bytes: int) -> Places:
        """Place the values, given how many bytes a call can pass in registers."""
        names = sorted(self._last_loaded, key=self._defined.__getitem__)
        passed = self._pass_in_registers(names, register_bytes)
        in_registers = set(itertools.chain(*passed))
        return Places(self.types, passed, *self._lay_out(name for name in names if name not in in_registers))

    def _pass_in_registers(self, names: list[str], room: int) -> list[list[str]]:
        """Choose the values for each boundary. Where not all fit, only those for the next part are passed.

        A value that goes further would take a register throughout a part that is short of them.
        """
        spans, changes = {}, [0] * (len(self._boundaries) + 1)
        for name in names:
            if not (type := self.types[name]).lanes and type.element.startswith(_PASSABLE):
                times = self._defined[name], self._last_loaded[name]
                spans[name] = span = range(*(bisect.bisect(self._boundaries, time) for time in times))
                changes[span.start] += _element_bytes(type)
                changes[span.stop] -= _element_bytes(type)
        are_crowded = (nbytes > room for nbytes in itertools.accumulate(changes))
        crowded_before = list(itertools.accumulate(are_crowded, initial=0))
        passed: list[list[str]] = [[] for _ in self._boundaries]
        taken = [0] * len(passed)
        for name, span in reversed(spans.items()):
            nbytes = _element_bytes(self.types[name])
            if crowded_before[span.stop] == crowded_before[span.start] or (
                len(span) <= 2 and all(taken[boundary] + nbytes <= room for boundary in span)
            ):
                for boundary in span:
                    passed[boundary].append(name)
                    taken[boundary] += nbytes
        # Wide values come first, so that their alignment wastes no register.
        return [sorted(own, key=lambda name: -_element_bytes(self.types[name])) for own in passed]

    def _lay_out(self, names: Iterable[str]) -> tuple[dict[str, int], int]:
        """Assign offsets by linear scan, to values in the order of definition. Also return the size."""
        offsets: dict[str, int] = {}
        busy: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by size: heaps of (live until, offset)
        # The lowest free slot is taken, so that a part's offsets depend little on the parts long before it.
        free: dict[int, list[int]] = defaultdict(list)
        size = count = 0
        for name in names:
            nbytes = _slot_bytes(self.types[name])
            while busy[nbytes] and busy[nbytes][0][0] < self._defined[name]:
                heapq.heappush(free[nbytes], heapq.heappop(busy[nbytes])[1])
            if free[nbytes]:
                offsets[name] = heapq.heappop(free[nbytes])
            else:
                offsets[name] = size + -size % alignment(self.types[name])
                size, count = offsets[name] + nbytes, count + 1
            heapq.heappush(busy[nbytes], (self._last_loaded[name], offsets[name]))
        if count > _MAX_SLOTS:
            raise UnsupportedError(
                f"the expression holds {count:,} intermediate values at once, "
                f"and the limit is {_MAX_SLOTS:,}",
                "Compile its outputs as several functions, or write its long sums as Sum.",
            )
        return offsets, size


@functools.cache
def alignment(type: Type) -> int:
    """Return the alignment of a value's slot."""
    nbytes = _slot_bytes(type)
    return min(nbytes & -nbytes, ALIGNMENT)


@functools.cache
def _slot_bytes(type: Type) -> int:
    """The room for a value: at least a word, and at least a byte for each lane."""
    return max(8, max(type.lanes, 1) * max(_element_bytes(type), 1))


def _element_bytes(type: Type) -> int:
    return 8 if type.element.startswith("ptr") else type.element_bytes
