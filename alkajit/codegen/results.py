"""The stores that put a map kernel's outputs into its results, each of which is contiguous in C order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Constant, Program
from alkajit.ir.routine import Element, Result
from .abi import ArgumentReader, Signature
from .llvm.writer import I64, FunctionWriter, Type, Value

_FEWEST_FILLED_ZEROS = 256  # a sparse result is cleared by a loop, rather than by a store for each zero
_ZERO = Constant.of(0)


def element_dtype(result: Result, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` is the kernel's precision."""
    if result.element is Element.COMPLEX:
        return np.promote_types(dtype, np.complex64)
    return np.dtype(bool) if result.element is Element.BOOL else dtype


class _Entry(NamedTuple):
    result: int
    number: int
    outputs: range  # one, or the two parts of a complex number


class Entries(NamedTuple):
    signature: Signature
    stored: dict[int, _Entry]  # by output
    cleared: list[int]  # the sparse results, whose zeros are not among the stored


def find_entries(program: Program, signature: Signature) -> Entries:
    zero = {position for position, node in enumerate(program.nodes) if node.constant == _ZERO}
    entries, start = Entries(signature, {}, []), 0
    for number, result in enumerate(signature.results):
        parts = 2 if result.element is Element.COMPLEX else 1
        starts = range(start, start := start + parts * result.entries, parts)
        nonzero = [first for first in starts if not zero.issuperset(program.outputs[first : first + parts])]
        is_sparse = len(starts) - len(nonzero) >= max(len(nonzero), _FEWEST_FILLED_ZEROS)
        if is_sparse:
            entries.cleared.append(number)
        for first in nonzero if is_sparse else starts:
            entry = _Entry(number, starts.index(first), range(first, first + parts))
            entries.stored.update(dict.fromkeys(entry.outputs, entry))
    return entries


class ResultWriter:
    """Stores the outputs of the point, or the vector of points, at `index`.

    It starts by clearing the sparse results, so make it after the loads of inputs that they may overwrite.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        entries: Entries,
        frame: ArgumentReader,
        index: Value,
        lanes: int,
        store: Callable[[Value, Value], object],
    ) -> None:
        self._writer = writer
        self._signature = entries.signature
        self._entries = entries.stored
        self._frame = frame
        self._index = index
        self._store = store
        self._known: dict[int, Value] = {}
        for number in entries.cleared:
            self._clear(number, lanes)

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
        self._store(self._address(entry.result, I64.constant(entry.number)), value)

    def _clear(self, number: int, lanes: int) -> None:
        result = self._signature.results[number]
        part = np.dtype(np.uint8) if result.element is Element.BOOL else self._signature.dtype
        zero = Type.of(part, lanes).constant(0)
        value = self._writer.interleave(zero, zero) if result.element is Element.COMPLEX else zero
        with self._writer.loop(I64.constant(0), I64.constant(result.entries), I64.constant(1)) as entries:
            self._store(self._address(number, entries.index), value)

    def _address(self, number: int, entry: Value) -> Value:
        writer, frame, result = self._writer, self._frame, self._signature.results[number]
        size = I64.constant(element_dtype(result, self._signature.dtype).itemsize)
        address = writer.offset(frame.result(I64.constant(number)), writer.binary("mul", self._index, size))
        if not result.shape:
            return address
        return writer.offset(address, writer.binary("mul", writer.binary("mul", frame.count, size), entry))
