"""Lays out the scratch buffer, through which values pass between the functions of a kernel in parts."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from alkajit.errors import UnsupportedError
from .writer import Type

ALIGNMENT = 64
_MAX_SLOTS = 2**15  # 4 MiB of a CPU thread's stack, or 256 KiB for each GPU thread


class Scratch:
    """Follows the live ranges of values as a kernel is written. Time is the number of values defined."""

    def __init__(self) -> None:
        self.types: dict[str, Type] = {}  # by name, as is all else
        self._defined: dict[str, int] = {}
        self._last_loaded: dict[str, int] = {}
        self._loaded_in_loops: list[set[str]] = [set()]  # innermost last

    def define(self, name: str, type: Type) -> None:
        self.types[name], self._defined[name] = type, len(self._defined)

    def load(self, name: str) -> None:
        self._last_loaded[name] = len(self._defined)
        self._loaded_in_loops[-1].add(name)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Enclose a loop. A value that is live into it lives until its end."""
        start = len(self._defined)
        self._loaded_in_loops.append(set())
        yield
        for name in self._loaded_in_loops.pop():
            if self._defined[name] < start:
                self.load(name)

    def lay_out(self) -> tuple[dict[str, int], int]:
        """Assign an offset to each value that is loaded, by linear scan. Also return the buffer's size."""
        offsets: dict[str, int] = {}
        busy: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by size: heaps of (live until, offset)
        # The lowest free slot is taken, so that a part's offsets depend little on the parts long before it.
        free: dict[int, list[int]] = defaultdict(list)
        size = count = 0
        for name in sorted(self._last_loaded, key=self._defined.__getitem__):
            nbytes = _slot_bytes(self.types[name])
            while busy[nbytes] and busy[nbytes][0][0] <= self._defined[name]:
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
    element_bytes = 8 if type.element.startswith("ptr") else type.element_bytes
    return max(8, max(type.lanes, 1) * max(element_bytes, 1))
