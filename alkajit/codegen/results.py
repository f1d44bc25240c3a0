"""Where a map kernel's results lie in memory, and the stores that put them there.

All share one allocation. Each starts at a multiple of the pitch, and is contiguous in C order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import Constant, Program
from ..ir.routine import Element, Result
from .frame import Frame, Signature
from .writer import I64, FunctionWriter, Type, Value

_FEWEST_FILLED_ZEROS = 256  # a sparse result is cleared by a loop, rather than by a store for each zero


class Placement(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # before the batch axes
    start: int  # in pitches


def place(results: Sequence[Result], dtype: np.dtype[Any]) -> tuple[list[Placement], int]:
    """Each result's place, and how many pitches they take together."""
    dtypes = {
        Element.REAL: dtype,
        Element.COMPLEX: np.promote_types(dtype, np.complex64),
        Element.BOOL: np.dtype(bool),
    }
    placements, start = [], 0
    for result in results:
        placements.append(Placement(dtypes[result.element], result.shape, start))
        start += -(-result.entries * dtypes[result.element].itemsize // dtype.itemsize)
    return placements, start


class _Entry(NamedTuple):
    placement: Placement
    number: int
    outputs: range  # one, or the two parts of a complex number


class ResultWriter:
    """Stores the outputs of the point, or the vector of points, at `index`."""

    def __init__(
        self,
        writer: FunctionWriter,
        program: Program,
        signature: Signature,
        frame: Frame,
        index: Value,
        lanes: int,
        store: Callable[[Value, Value], object],
    ) -> None:
        self._writer = writer
        self._frame = frame
        self._index = index
        self._store = store
        self._known: dict[int, Value] = {}
        self._entries: dict[int, _Entry] = {}  # by output
        zero = {position for position, node in enumerate(program.nodes) if node.constant == Constant.of(0)}
        start = 0
        for result, placement in zip(
            signature.results, place(signature.results, signature.dtype)[0], strict=True
        ):
            parts = 2 if result.element is Element.COMPLEX else 1
            starts = range(start, start := start + parts * result.entries, parts)
            stored = [
                first for first in starts if not zero.issuperset(program.outputs[first : first + parts])
            ]
            is_sparse = len(starts) - len(stored) >= max(len(stored), _FEWEST_FILLED_ZEROS)
            if is_sparse:
                element = np.dtype(np.uint8) if result.element is Element.BOOL else signature.dtype
                self._fill(placement, Type.of(element, lanes).constant(0), parts)
            for first in stored if is_sparse else starts:
                entry = _Entry(placement, starts.index(first), range(first, first + parts))
                self._entries |= dict.fromkeys(entry.outputs, entry)

    def store(self, number: int, value: Value) -> None:
        if (entry := self._entries.get(number)) is None:
            return
        self._known[number] = value
        if not all(output in self._known for output in entry.outputs):
            return
        if len(entry.outputs) == 2:
            value = self._writer.interleave(*(self._known[output] for output in entry.outputs))
        elif value.type.element == "i1":
            value = self._writer.cast("zext", value, Type("i8", value.type.lanes))
        self._store(self._address(entry.placement, I64.constant(entry.number)), value)

    def _fill(self, placement: Placement, part: Value, parts: int) -> None:
        value = self._writer.interleave(part, part) if parts == 2 else part
        count = I64.constant(math.prod(placement.shape))
        with self._writer.loop(I64.constant(0), count, I64.constant(1)) as entries:
            self._store(self._address(placement, entries.index), value)

    def _address(self, placement: Placement, entry: Value) -> Value:
        writer, frame, size = self._writer, self._frame, I64.constant(placement.dtype.itemsize)
        address = writer.offset(frame.out, writer.binary("mul", self._index, size))
        if placement.shape:
            address = writer.offset(
                address, writer.binary("mul", writer.binary("mul", frame.count, size), entry)
            )
        return writer.offset(address, writer.binary("mul", frame.pitch, I64.constant(placement.start)))
