"""Where a map kernel's results lie in memory, and the stores that put them there.

All share one allocation. Each starts at a multiple of the pitch, and is contiguous in C order.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import Program
from ..ir.routine import Element, Result
from .frame import Frame, Signature
from .writer import I64, FunctionWriter, Type, Value

_SHORTEST_LOOPED_RUN = 16  # of equal entries, such as a sparse matrix's zeros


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


class _Run(NamedTuple):
    """Consecutive entries of one result that have one value."""

    placement: Placement
    first: int
    length: int
    outputs: range  # of the first entry: one, or the two parts of a complex number


class ResultWriter:
    """Stores the outputs of the point, or the vector of points, at `index`."""

    def __init__(
        self,
        writer: FunctionWriter,
        program: Program,
        signature: Signature,
        frame: Frame,
        index: Value,
        store: Callable[[Value, Value], object],
    ) -> None:
        self._writer = writer
        self._frame = frame
        self._index = index
        self._store = store
        self._runs = {number: run for run in _runs(program, signature) for number in run.outputs}
        self._known: dict[int, Value] = {}

    def store(self, number: int, value: Value) -> None:
        if (run := self._runs.get(number)) is None:
            return
        self._known[number] = value
        if not all(output in self._known for output in run.outputs):
            return
        writer = self._writer
        if len(run.outputs) == 2:
            value = writer.interleave(*(self._known[output] for output in run.outputs))
        elif value.type.element == "i1":
            value = writer.cast("zext", value, Type("i8", value.type.lanes))
        if run.length < _SHORTEST_LOOPED_RUN:
            for entry in range(run.first, run.first + run.length):
                self._store(self._address(run.placement, I64.constant(entry)), value)
            return
        start, stop = I64.constant(run.first), I64.constant(run.first + run.length)
        with writer.loop(start, stop, I64.constant(1)) as entries:
            self._store(self._address(run.placement, entries.index), value)

    def _address(self, placement: Placement, entry: Value) -> Value:
        writer, frame, size = self._writer, self._frame, I64.constant(placement.dtype.itemsize)
        address = writer.offset(frame.out, writer.binary("mul", self._index, size))
        if placement.shape:
            address = writer.offset(
                address, writer.binary("mul", writer.binary("mul", frame.count, size), entry)
            )
        return writer.offset(address, writer.binary("mul", frame.pitch, I64.constant(placement.start)))


def _runs(program: Program, signature: Signature) -> list[_Run]:
    runs, number = [], 0
    for result, placement in zip(
        signature.results, place(signature.results, signature.dtype)[0], strict=True
    ):
        parts, first = 2 if result.element is Element.COMPLEX else 1, 0
        starts = range(number, number + parts * result.entries, parts)
        for _, equal in itertools.groupby(program.outputs[start : start + parts] for start in starts):
            length = len(list(equal))
            runs.append(_Run(placement, first, length, range(number, number + parts)))
            first, number = first + length, number + parts * length
    return runs
