"""Loads and computes the points of one of a GPU's threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.abi import MOST_PRELOADED_ON_GPU, ArgumentReader, Array
from alkajit.codegen.body import Read, Store, Table
from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.writer import FunctionWriter, Type, Value
from alkajit.ir import Program
from .interleave import in_lockstep, suits_interleaving
from .kernels import point_body

LIGHT_THREAD_COST = 400  # past it, arithmetic covers the memory's latency, and more code only compiles slower
_BYTES_IN_FLIGHT = 64  # per thread, to cover the latency of the fastest memory

Locate = Callable[[int, Array], Value]  # gives the address of a point's element, for an input's number


def points_per_thread(
    program: Program, loaded_bytes: int, most: int, light_cost: int = LIGHT_THREAD_COST
) -> int:
    """A light kernel waits on memory, and needs several points to have enough loads in flight."""
    by_memory, cost = _BYTES_IN_FLIGHT // max(loaded_bytes, 1), program.cost + len(program.outputs)
    return max(1, min(by_memory, light_cost // max(cost, 1), most), 2 * suits_interleaving(program))


class PointLoader:
    def __init__(
        self, writer: FunctionWriter, program: Program, dtype: np.dtype[Any], frame: ArgumentReader
    ) -> None:
        self._new_body = functools.partial(point_body, writer, dtype=dtype)
        self._writer = writer
        self._program = program
        self._frame = frame
        self._arrays = [number for number, array in frame.operands.items() if array]
        self.loads_at_once = len(self._arrays) <= MOST_PRELOADED_ON_GPU

    def at(self, coordinates: Sequence[Value]) -> Locate:
        return lambda _, array: self._frame.element(array, coordinates)

    def load(self, places: Sequence[Locate]) -> Callable[[Sequence[Store]], None]:
        """The loads of all points are in flight together. It returns what computes them."""
        program, points = self._program, len(places)
        if points > 1 and suits_interleaving(program):
            body = self._new_body(in_lockstep(program, set(self._arrays), points))
            reads = list(map(self._reader, places))
            return lambda stores: body.bind(
                lambda number: reads[number % points](number // points),
                lambda number, value: stores[number % points](number // points, value),
            )
        bodies = [self._new_body(program) for _ in places]
        reads = list(map(self._reader, places))

        def compute(stores: Sequence[Store]) -> None:
            for body, read, store in zip(bodies, reads, stores, strict=True):
                body.bind(read, store)

        return compute

    def _reader(self, locate: Locate) -> Read:
        """A few arrays are loaded at once. Many wait for their first use, and no result may overlap them."""
        frame, is_late = self._frame, not self.loads_at_once

        @functools.cache
        def read(number: int) -> Value | Table:
            if not frame.operands[number]:
                return frame.scalar(number)
            array = frame.array(number)
            address, dtype = locate(number, array), array.type.dtype
            if array.axes:
                return array.table_at(address)
            element = self._writer.load(Type.of(dtype), address, is_invariant=is_late)
            return convert(self._writer, element, dtype, frame.precision(number))

        for number in () if is_late else self._arrays:
            read(number)
        return read
