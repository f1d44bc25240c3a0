"""The loops that surround the body on the CPU: over rows, and over vectors within a row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import MOST_PRELOADED_ON_CPU, ArgumentReader, Array, ArrayType, Signature, Spacing
from alkajit.codegen.body import Body, Store, Table
from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.writer import I64, POINTER, VOID, FunctionWriter, Type, Value
from alkajit.codegen.results import ResultWriter, find_entries
from alkajit.codegen.schedule import Schedule, schedule
from alkajit.ir import Op, Program
from alkajit.ir.routine import Result
from .host import Host

ENTRY = "alkajit_kernel"
# Independent registers hide each other's latency.
_REGISTERS_IN_FLIGHT = 2
_MOST_HOISTED = 4096  # each may take two registers' worth of stack


def vector_lanes(host: Host, dtype: np.dtype[Any]) -> int:
    return _REGISTERS_IN_FLIGHT * host.vector_bytes // dtype.itemsize


def open_kernel(
    signature: Signature, inputs: Sequence[int]
) -> tuple[FunctionWriter, ArgumentReader, Value, Value]:
    """Its parameters are the frame, and the start and the stop of its share of the work."""
    writer = FunctionWriter(f"void @{ENTRY}(ptr %frame, i64 %start, i64 %stop)")
    frame = ArgumentReader(writer, writer.parameter(POINTER, "%frame"), signature, inputs, POINTER)
    return writer, frame, writer.parameter(I64, "%start"), writer.parameter(I64, "%stop")


def map_kernel(program: Program, signature: Signature, host: Host) -> FunctionWriter:
    """It computes a range of points."""
    writer, frame, start, stop = open_kernel(signature, program.inputs)
    loops, entries = (
        PointLoops(writer, program, signature.dtype, frame, host),
        find_entries(program, signature),
    )

    def storer(index: Value, memory: VectorAccess) -> Store:
        return ResultWriter(writer, entries, frame, index, memory.lanes, memory.store).store

    loops.emit(start, stop, storer)
    return writer


def scalar_kernel(program: Program, host: Host) -> FunctionWriter:
    """For one point of float64 scalars. Without vectors and masks, it compiles several times sooner."""
    dtype = np.dtype(np.float64)
    signature = Signature(dtype, 1, (None,) * len(program.inputs), (Result(),) * len(program.outputs))
    writer, frame, _, _ = open_kernel(signature, program.inputs)
    body = Body(
        writer, program, schedule(program, dict.fromkeys(program.inputs, 0), 1), dtype, host.dialect(0)
    )
    body.bind(frame.scalar, lambda number, value: writer.store(frame.result(I64.constant(number)), value))
    return writer


class PointLoops:
    """Making it emits the work on scalars."""

    def __init__(
        self,
        writer: FunctionWriter,
        program: Program,
        dtype: np.dtype[Any],
        frame: ArgumentReader,
        host: Host,
    ) -> None:
        self._writer = writer
        self._frame = frame
        self._lanes = vector_lanes(host, dtype)
        dialect = host.dialect(self._lanes)
        self._body = Body(writer, program, _schedule(program, frame), dtype, dialect)
        self._body.bind(self._read_scalar)

    def emit(self, start: Value, stop: Value, storer: Callable[[Value, "VectorAccess"], Store]) -> None:
        """The loops over a range of points. `storer` gets the index of each vector's first."""
        writer, frame, body, lanes = self._writer, self._frame, self._body, self._lanes
        moving = [
            number
            for number, array in frame.operands.items()
            if array and array.spacing is not Spacing.NONE and not array.indexed_axes
        ]
        with writer.loop(start, stop, I64.constant(0)) as row:
            coordinates = frame.coordinates(row.index)
            row.step = writer.binary("sub", stop, row.index)
            if frame.inner_extents:
                rest_of_row = writer.binary("sub", frame.inner_extents[-1], coordinates[-1])
                row.step = writer.call(I64, "llvm.umin.i64", [row.step, rest_of_row])

            def find_row(number: int) -> _Row:
                array = frame.array(number)
                return _Row(array, frame.element(array, coordinates))

            def read_held(number: int) -> Value | Table:
                array, address = find_row(number)
                if array.axes:
                    return array.table_at(address)
                element = writer.load(Type.of(array.type.dtype), address)
                return writer.splat(
                    convert(writer, element, array.type.dtype, frame.precision(number)), lanes
                )

            preloaded = {
                number: find_row(number) for number in moving if len(moving) <= MOST_PRELOADED_ON_CPU
            }
            body.bind(read_held)

            with writer.loop(I64.constant(0), row.step, I64.constant(lanes)) as column:
                memory = VectorAccess(writer, lanes, column.index, row.step)
                vectors = dict(zip(preloaded, memory.load(list(preloaded.values())), strict=True))

                def read(number: int) -> Value | Table:
                    if not (type := frame.operands[number]):
                        return self._read_scalar(number)
                    if type.spacing is Spacing.NONE:
                        return read_held(number)
                    if type.indexed_axes:
                        table = find_row(number)
                        return table.array.table_at(memory.addresses(table))
                    vector = vectors.get(number) or memory.load([find_row(number)])[0]
                    return convert(writer, vector, type.dtype, frame.precision(number))

                store = storer(writer.binary("add", row.index, column.index), memory)
                body.bind(read, store, memory.mask(whole=False))

    def _read_scalar(self, number: int) -> Value:
        return self._writer.splat(self._frame.scalar(number), self._lanes)


def _stage(array: ArrayType | None) -> int:
    """Whether an operand changes with the call, the row or the point."""
    return 0 if array is None else 1 if array.spacing is Spacing.NONE else 2


def _schedule(program: Program, frame: ArgumentReader) -> Schedule:
    staged = schedule(program, {number: _stage(array) for number, array in frame.operands.items()}, 3)
    hoisted = [program.nodes[position] for stage in staged.stages[:-1] for position in stage.nodes]
    if sum(node.op is not Op.CONST for node in hoisted) <= _MOST_HOISTED:
        return staged
    return schedule(program, dict.fromkeys(frame.operands, 2), 3)


class _Row(NamedTuple):
    array: Array
    start: Value


class VectorAccess:
    """Loads and stores that stop at the end of the row.

    Masks are slow on many processors, so only the last vector of a row takes the masked branch.
    It shares the body with the others: a point's result never depends on where it lies.
    """

    def __init__(self, writer: FunctionWriter, lanes: int, column: Value, row_length: Value) -> None:
        self._writer = writer
        self.lanes = lanes
        self._column = column
        self._points_left = writer.binary("sub", row_length, column)
        self._is_whole = writer.less(I64.constant(lanes - 1), self._points_left)
        self.lane_numbers = Value(Type("i64", lanes), f"<{', '.join(f'i64 {k}' for k in range(lanes))}>")

    def load(self, rows: Sequence[_Row]) -> list[Value]:
        """One vector from each."""

        def side(whole: bool) -> list[Value]:
            mask = self.mask(whole)
            return [self._load(array, start, mask) for array, start in rows]

        return self._writer.choose(self._is_whole, side)

    def store(self, address: Value, value: Value) -> None:
        """`value` has one element for each point, or two."""

        def side(whole: bool) -> list[Value]:
            mask, parts = self.mask(whole), value.type.lanes // self.lanes
            mask = self._writer.interleave(mask, mask) if parts == 2 else mask
            self._writer.call(VOID, f"llvm.masked.store.{value.type.mangled}.p0", [value, address, mask])
            return []

        self._writer.choose(self._is_whole, side)

    def addresses(self, row: _Row) -> Value:
        """Of each lane's element. Idle lanes get the first lane's."""
        writer, stride = self._writer, row.array.strides[-1]
        lanes = writer.select(self.mask(whole=False), self.lane_numbers, self.lane_numbers.type.constant(0))
        columns = writer.binary("add", lanes, writer.splat(self._column, self.lanes))
        return writer.offset(row.start, writer.binary("mul", columns, writer.splat(stride, self.lanes)))

    def mask(self, whole: bool) -> Value:
        """LLVM turns an access whose mask is constantly true into a plain one."""
        if whole:
            return Type("i1", self.lanes).constant(1)
        return self._writer.less(self.lane_numbers, self._writer.splat(self._points_left, self.lanes))

    def _load(self, array: Array, row_start: Value, mask: Value) -> Value:
        writer, stride = self._writer, array.strides[-1]
        address = writer.offset(row_start, writer.binary("mul", self._column, stride))
        if array.type.spacing is Spacing.SECOND:
            mask = writer.interleave(mask, mask.type.constant(0))
        # Idle lanes hold 1, which keeps most library functions off their slow paths.
        idle = Type.of(array.type.dtype, mask.type.lanes).constant(1)
        if array.type.spacing is Spacing.ANY:
            offsets = writer.binary("mul", self.lane_numbers, writer.splat(stride, self.lanes))
            return writer.gather(writer.offset(address, offsets), mask, idle)
        loaded = writer.call(idle.type, f"llvm.masked.load.{idle.type.mangled}.p0", [address, mask, idle])
        if array.type.spacing is Spacing.SECOND:
            return writer.shuffle(loaded, loaded, range(0, 2 * self.lanes, 2))
        return loaded
