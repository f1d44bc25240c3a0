"""The CPU's elementwise kernels, and their loops: over grid rows, and over the vectors within a grid row."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from alkajit.codegen import vector_loads
from alkajit.codegen.abi import (
    MAX_PRELOADED_ON_CPU,
    ArgumentReader,
    ArrayOperand,
    ReductionStrategy,
    Signature,
    Spacing,
)
from alkajit.codegen.elements import FLOAT64, convert
from alkajit.codegen.llvm.parts import ON_CPU, KernelWriter
from alkajit.codegen.llvm.values import I64, ONE, POINTER, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.lookups import Table
from alkajit.codegen.machine import Machine
from alkajit.codegen.results import ResultWriter, StoreAt, StorePlan, plan_stores
from alkajit.codegen.schedule import Schedule, schedule, schedule_point
from alkajit.ir import Op, Program
from alkajit.ir.routine import Result
from alkajit.support import lazy
from . import avx512
from .host import Host
from .rows import grid_rows
from .vectors import AccessStyle, GridRow, OnePointAccess, VectorAccess, prefetch_distance

if TYPE_CHECKING:
    from alkajit.codegen import body as bodies
    from alkajit.codegen import preparation
else:
    bodies = lazy.module("alkajit.codegen.body")
    preparation = lazy.module("alkajit.codegen.preparation")

ENTRY = "alkajit_kernel"
# Independent registers hide each other's latency.
_REGISTERS_IN_FLIGHT = 2
_FEW_REGISTERS, _MANY_LIVE_VALUES, _MIN_NODES_PER_STORE = 16, 96, 16
_MIN_FORWARDED_VALUES = 3
_MAX_HOISTED = 4096  # each may take two registers' worth of stack
_MAX_BRANCHING_STORES = 8  # the branches of more cut a kernel into pieces, which compile and run slower
# With fewer outputs the prefetchers keep up. A smaller result is likely to be read again from the cache.
_MIN_STREAMED_OUTPUTS, _MIN_STREAMED_BYTES = 32, 16 * 2**20


def vector_lanes(host: Host, dtype: np.dtype[Any], registers: int = _REGISTERS_IN_FLIGHT) -> int:
    """Return the number of points that one iteration of a kernel's inner loop computes."""
    return max(registers * host.vector_bytes // dtype.itemsize, vector_loads.WIDTH)


def open_kernel(
    signature: Signature, inputs: Sequence[int]
) -> tuple[FunctionWriter, ArgumentReader, Value, Value]:
    """Begin a CPU kernel. Return its writer, its arguments, and the start and stop of its range of work."""
    writer = KernelWriter(f"void @{ENTRY}(ptr %frame, i64 %start, i64 %stop, ptr %tape)", ON_CPU)
    args = ArgumentReader(writer, writer.parameter(POINTER, "%frame"), signature, inputs, POINTER)
    return writer, args, writer.parameter(I64, "%start"), writer.parameter(I64, "%stop")


def map_kernel(program: Program, signature: Signature, host: Host) -> FunctionWriter:
    """Write the kernel that computes and stores the results for a range of points."""
    writer, args, start, stop = open_kernel(signature, program.inputs)
    if signature.is_one_point:  # so that the results' entries lie at constant offsets
        args.count, start, stop = ONE, ZERO, ONE
    lanes = vector_lanes(host, signature.dtype, _registers_in_flight(program, signature, host))
    loops, plan = PointLoops(args, program, host, lanes), plan_stores(program, signature)
    loops.emit(start, stop, functools.partial(loops.storing, plan))
    return writer


def scalar_signature(program: Program) -> Signature:
    return Signature(FLOAT64, 1, (None,) * len(program.inputs), (Result(),) * len(program.outputs))


def scalar_kernel(program: Program, host: Host) -> FunctionWriter:
    """Write a kernel for one point of float64 scalars. Without vectors and masks, it compiles much faster."""
    writer, args, _, _ = open_kernel(scalar_signature(program), program.inputs)
    program = preparation.prepare(program, Machine(False, host.registers, FLOAT64, set()))
    one_level = schedule_point(program)
    body = bodies.Body(writer, program, one_level, FLOAT64, host.hooks(0))
    body.emit_level(args.scalar, lambda n, value: writer.store(args.result_address(I64.constant(n)), value))
    return writer


class PointLoops:
    """Emits the CPU's loop nest over points. The constructor emits the work hoisted out of all loops."""

    def __init__(self, args: ArgumentReader, program: Program, host: Host, lanes: int) -> None:
        self._writer, dtype = args.writer, args.signature.dtype
        self._args = args
        self._lanes = lanes
        registers = host.registers * host.vector_bytes // (self._lanes * dtype.itemsize)
        arrays = {n for n, array in args.operands.items() if array and array.spacing is not Spacing.NONE}
        program = preparation.prepare(program, Machine(False, registers, dtype, arrays, args.scalar_places))
        self._body = bodies.Body(
            args.writer, program, _schedule(program, args), dtype, host.hooks(self._lanes)
        )
        self._body.emit_level(self._read_scalar)
        self._style = _access_style(args, len(arrays), len(program.outputs), host)
        self._coordinates: list[Value] = []  # of the current grid row's first point
        self._result_rows: dict[int, GridRow] = {}

    def emit(
        self, start: Value, stop: Value, store_for: Callable[[Value, VectorAccess], "bodies.Store"]
    ) -> None:
        """Emit the loops over a range of points. `store_for` gives the store callback of each vector."""
        writer, args, body, lanes = self._writer, self._args, self._body, self._lanes
        arrays = {n: array for n, array in args.operands.items() if array and not array.indexed_axes}
        varying = [n for n, array in arrays.items() if array.spacing is not Spacing.NONE]
        with grid_rows(args, start, stop) as (row, self._coordinates):

            def find_row(number: int) -> GridRow:
                return self._row_of(args.array(number))

            def read_row_invariant(number: int) -> Value | Table:
                array, address = find_row(number)
                if array.axes:
                    return array.table_at(address)
                element = writer.load(Type.of(array.type.dtype), address)
                value = convert(writer, element, array.type.dtype, args.precision(number))
                return writer.splat(value, lanes)

            preloaded = {n: find_row(n) for n in varying} if len(varying) <= MAX_PRELOADED_ON_CPU else {}
            if (results := len(args.signature.strided_results)) <= MAX_PRELOADED_ON_CPU:
                self._result_rows = {n: self._row_of(args.strided_result(n)) for n in range(results)}
            body.emit_level(read_row_invariant)

            with writer.loop(ZERO, row.step, I64.constant(lanes)) as column:
                memory = (
                    OnePointAccess(writer, lanes)
                    if args.signature.is_one_point
                    else VectorAccess(writer, lanes, column.index, row.step, self._style)
                )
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
        if self._style.may_stream:  # no other store waits for such ones, so another thread could miss them
            with writer.only_if(self._style.may_stream):
                writer.call(VOID, "llvm.x86.sse.sfence", [])

    def storing(self, plan: StorePlan, index: Value, memory: VectorAccess) -> "bodies.Store":
        """Make the callback that stores the outputs of the current vector."""

        def locate(number: int) -> tuple[ArrayOperand, StoreAt]:
            row = self.result_row(number)
            store = functools.partial(memory.store, array=row.array)
            return row.array._replace(address=memory.at_column(row)), store

        return ResultWriter(self._args, plan, index, memory.lanes, memory.store, locate).store

    def result_row(self, number: int) -> GridRow:
        """Return a strided result at the start of the current grid row."""
        return self._result_rows.get(number) or self._row_of(self._args.strided_result(number))

    def _row_of(self, array: ArrayOperand) -> GridRow:
        return GridRow(array, self._args.element_address(array, self._coordinates))

    def _read_scalar(self, number: int) -> Value:
        return self._writer.splat(self._args.scalar(number), self._lanes)


def _access_style(args: ArgumentReader, loads: int, outputs: int, host: Host) -> AccessStyle:
    """Choose how to access the arrays. Only with AVX-512 are masks cheap on every processor."""
    signature = args.signature
    stores = len(signature.strided_results) if signature.reduction else outputs
    distance = 0 if _walks_strips(signature) else prefetch_distance(loads + stores)
    has_many = stores > _MAX_BRANCHING_STORES or loads > MAX_PRELOADED_ON_CPU
    if not has_many or host.vector_bytes != avx512.REGISTER_BYTES:
        return AccessStyle(distance)
    if signature.reduction or stores < _MIN_STREAMED_OUTPUTS:
        return AccessStyle(distance, True)
    most_cached = _MIN_STREAMED_BYTES // (stores * signature.dtype.itemsize)
    return AccessStyle(distance, True, args.writer.less(I64.constant(most_cached), args.count))


def _walks_strips(signature: Signature) -> bool:
    """Whether a kernel may walk narrow strips of a grid, so that a prefetch would fall outside them."""
    if signature.reduction and signature.reduction.strategy is ReductionStrategy.THREAD_PER_ROW:
        return True
    return signature.rank > 1 and any(array.spacing is Spacing.ANY for array in signature.arrays)


def _registers_in_flight(program: Program, signature: Signature, host: Host) -> int:
    """Choose how many registers each value of an elementwise kernel takes."""
    # Where the stores take much of the time, each should fill a cache line.
    has_few_stores = len(program.nodes) >= _MIN_NODES_PER_STORE * len(program.outputs)
    if signature.is_one_point or (has_few_stores and is_short_of_registers(program, host)):
        return 1
    # A long chain of fused calls is too long for the processor to overlap two vectors.
    is_flat = signature.rank == 1 and not program.counters
    return _REGISTERS_IN_FLIGHT * (2 if is_flat and program.forwarded_values >= _MIN_FORWARDED_VALUES else 1)


def is_short_of_registers(program: Program, host: Host) -> bool:
    """Whether a kernel's time goes to spills, so that each value should take only one register."""
    return (
        host.registers == _FEW_REGISTERS
        and not program.counters
        and program.max_live_values > _MANY_LIVE_VALUES
    )


def _schedule(program: Program, args: ArgumentReader) -> Schedule:
    """Schedule the program with invariant work hoisted, unless that would take too much stack."""
    levels = {}  # the loop level at which each operand changes: 0 by call, 1 by grid row, 2 by point
    for number, array in args.operands.items():
        levels[number] = 0 if array is None else 1 if array.spacing is Spacing.NONE else 2
    hoisting = schedule(program, levels, 3)
    hoisted = [program.nodes[position] for level in hoisting.levels[:-1] for position in level.nodes]
    if not args.signature.is_one_point and sum(node.op is not Op.CONST for node in hoisted) <= _MAX_HOISTED:
        return hoisting
    return schedule(program, dict.fromkeys(args.operands, 2), 3)
