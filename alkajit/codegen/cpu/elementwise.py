"""The CPU's elementwise kernels, and their loops: over grid rows, and over the vectors within a grid row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import MAX_PRELOADED_ON_CPU, ArgumentReader, ArrayOperand, Signature, Spacing
from alkajit.codegen.body import Body, Store
from alkajit.codegen.elements import FLOAT64, convert
from alkajit.codegen.llvm.writer import I64, POINTER, VOID, ZERO, FunctionWriter, Type, Value
from alkajit.codegen.lookups import Table
from alkajit.codegen.results import ResultWriter, plan_stores
from alkajit.codegen.schedule import Schedule, schedule
from alkajit.ir import Op, Program
from alkajit.ir.routine import Result
from .host import Host

ENTRY = "alkajit_kernel"
# Independent registers hide each other's latency.
_REGISTERS_IN_FLIGHT = 2
_MAX_HOISTED = 4096  # each may take two registers' worth of stack


def vector_lanes(host: Host, dtype: np.dtype[Any]) -> int:
    """Return the number of points that one iteration of a kernel's inner loop computes."""
    return _REGISTERS_IN_FLIGHT * host.vector_bytes // dtype.itemsize


def open_kernel(
    signature: Signature, inputs: Sequence[int]
) -> tuple[FunctionWriter, ArgumentReader, Value, Value]:
    """Begin a CPU kernel. Return its writer, its arguments, and the start and stop of its range of work."""
    writer = FunctionWriter(f"void @{ENTRY}(ptr %frame, i64 %start, i64 %stop)")
    args = ArgumentReader(writer, writer.parameter(POINTER, "%frame"), signature, inputs, POINTER)
    return writer, args, writer.parameter(I64, "%start"), writer.parameter(I64, "%stop")


def map_kernel(program: Program, signature: Signature, host: Host) -> FunctionWriter:
    """Write the kernel that computes and stores the results for a range of points."""
    writer, args, start, stop = open_kernel(signature, program.inputs)
    loops, plan = PointLoops(args, program, host), plan_stores(program, signature)

    def store_for(index: Value, memory: VectorAccess) -> Store:
        return ResultWriter(args, plan, index, memory.lanes, memory.store).store

    loops.emit(start, stop, store_for)
    return writer


def scalar_kernel(program: Program, host: Host) -> FunctionWriter:
    """Write a kernel for one point of float64 scalars. Without vectors and masks, it compiles much faster."""
    signature = Signature(FLOAT64, 1, (None,) * len(program.inputs), (Result(),) * len(program.outputs))
    writer, args, _, _ = open_kernel(signature, program.inputs)
    one_level = schedule(program, dict.fromkeys(program.inputs, 0), 1)
    body = Body(writer, program, one_level, FLOAT64, host.hooks(0))
    body.emit_level(args.scalar, lambda n, value: writer.store(args.result_address(I64.constant(n)), value))
    return writer


class PointLoops:
    """Emits the CPU's loop nest over points. The constructor emits the work hoisted out of all loops."""

    def __init__(self, args: ArgumentReader, program: Program, host: Host) -> None:
        self._writer, dtype = args.writer, args.signature.dtype
        self._args = args
        self._lanes = vector_lanes(host, dtype)
        self._body = Body(args.writer, program, _schedule(program, args), dtype, host.hooks(self._lanes))
        self._body.emit_level(self._read_scalar)

    def emit(self, start: Value, stop: Value, store_for: Callable[[Value, "VectorAccess"], Store]) -> None:
        """Emit the loops over a range of points. `store_for` gives the store callback of each vector."""
        writer, args, body, lanes = self._writer, self._args, self._body, self._lanes
        arrays = {n: array for n, array in args.operands.items() if array and not array.indexed_axes}
        varying = [n for n, array in arrays.items() if array.spacing is not Spacing.NONE]
        with writer.loop(start, stop, ZERO) as row:
            coordinates = args.coordinates(row.index)
            row.step = writer.binary("sub", stop, row.index)
            if args.inner_extents:
                rest_of_row = writer.binary("sub", args.inner_extents[-1], coordinates[-1])
                row.step = writer.intrinsic("umin", row.step, rest_of_row)

            def find_row(number: int) -> _GridRow:
                array = args.array(number)
                return _GridRow(array, args.element_address(array, coordinates))

            def read_row_invariant(number: int) -> Value | Table:
                array, address = find_row(number)
                if array.axes:
                    return array.table_at(address)
                element = writer.load(Type.of(array.type.dtype), address)
                value = convert(writer, element, array.type.dtype, args.precision(number))
                return writer.splat(value, lanes)

            preloaded = {n: find_row(n) for n in varying} if len(varying) <= MAX_PRELOADED_ON_CPU else {}
            body.emit_level(read_row_invariant)

            with writer.loop(ZERO, row.step, I64.constant(lanes)) as column:
                memory = VectorAccess(writer, lanes, column.index, row.step)
                vectors = dict(zip(preloaded, memory.load(list(preloaded.values())), strict=True))

                def read(number: int) -> Value | Table:
                    if not (type := args.operands[number]):
                        return self._read_scalar(number)
                    if type.spacing is Spacing.NONE:
                        return read_row_invariant(number)
                    if type.indexed_axes:
                        table = find_row(number)
                        return table.array.table_at(memory.addresses(table))
                    vector = vectors.get(number) or memory.load([find_row(number)])[0]
                    return convert(writer, vector, type.dtype, args.precision(number))

                store = store_for(writer.binary("add", row.index, column.index), memory)
                body.emit_level(read, store, memory.mask())

    def _read_scalar(self, number: int) -> Value:
        return self._writer.splat(self._args.scalar(number), self._lanes)


def _schedule(program: Program, args: ArgumentReader) -> Schedule:
    """Schedule the program with invariant work hoisted, unless that would take too much stack."""
    levels = {}  # the loop level at which each operand changes: 0 by call, 1 by grid row, 2 by point
    for number, array in args.operands.items():
        levels[number] = 0 if array is None else 1 if array.spacing is Spacing.NONE else 2
    hoisting = schedule(program, levels, 3)
    hoisted = [program.nodes[position] for level in hoisting.levels[:-1] for position in level.nodes]
    if sum(node.op is not Op.CONST for node in hoisted) <= _MAX_HOISTED:
        return hoisting
    return schedule(program, dict.fromkeys(args.operands, 2), 3)


class _GridRow(NamedTuple):
    """An array operand, and the address at which the current run along its last axis starts."""

    array: ArrayOperand
    start: Value


class VectorAccess:
    """Emits vector loads and stores that stop at the end of a grid row (a run along the last axis).

    Masks are slow on many processors, so only a row's last vector is masked. That vector runs the same
    arithmetic as the others, so a point's result never depends on where it lies.
    """

    def __init__(self, writer: FunctionWriter, lanes: int, column: Value, row_length: Value) -> None:
        self._writer = writer
        self.lanes = lanes
        self._column = column
        self._points_left = writer.binary("sub", row_length, column)
        self._is_full = writer.less(I64.constant(lanes - 1), self._points_left)
        self.lane_numbers = Value(Type("i64", lanes), f"<{', '.join(f'i64 {k}' for k in range(lanes))}>")

    def load(self, rows: Sequence[_GridRow]) -> list[Value]:
        """Load the current vector of each array."""

        def side(is_full: bool) -> list[Value]:
            mask = self.mask(is_full)
            return [self._load(array, start, mask) for array, start in rows]

        return self._writer.if_else(self._is_full, side)

    def store(self, address: Value, value: Value) -> None:
        """Store the lanes that are in bounds. `value` has one element for each point, or two if complex."""

        def side(is_full: bool) -> None:
            mask, parts = self.mask(is_full), value.type.lanes // self.lanes
            mask = self._writer.interleave(mask, mask) if parts == 2 else mask
            self._writer.call(VOID, f"llvm.masked.store.{value.type.mangled}.p0", [value, address, mask])

        self._writer.if_else(self._is_full, side)

    def addresses(self, row: _GridRow) -> Value:
        """Return the address of each lane's element. Inactive lanes get the first lane's."""
        writer, stride = self._writer, row.array.strides[-1]
        lanes = writer.select(self.mask(), self.lane_numbers, self.lane_numbers.type.constant(0))
        columns = writer.binary("add", lanes, writer.splat(self._column, self.lanes))
        return writer.advance(row.start, columns, writer.splat(stride, self.lanes))

    def mask(self, is_full: bool = False) -> Value:
        """Return the mask of lanes in bounds. `is_full` makes it constant, so LLVM emits a plain access."""
        if is_full:
            return Type("i1", self.lanes).constant(1)
        return self._writer.less(self.lane_numbers, self._writer.splat(self._points_left, self.lanes))

    def _load(self, array: ArrayOperand, row_start: Value, mask: Value) -> Value:
        writer, stride = self._writer, array.strides[-1]
        address = writer.advance(row_start, self._column, stride)
        if array.type.spacing is Spacing.SECOND:
            mask = writer.interleave(mask, mask.type.constant(0))
        # Inactive lanes hold 1, which keeps most library functions off their slow paths.
        idle = Type.of(array.type.dtype, mask.type.lanes).constant(1)
        if array.type.spacing is Spacing.ANY:
            addresses = writer.advance(address, self.lane_numbers, writer.splat(stride, self.lanes))
            return writer.gather(addresses, mask, idle)
        loaded = writer.call(idle.type, f"llvm.masked.load.{idle.type.mangled}.p0", [address, mask, idle])
        if array.type.spacing is Spacing.SECOND:
            return writer.shuffle(loaded, loaded, range(0, 2 * self.lanes, 2))
        return loaded
