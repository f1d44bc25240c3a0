"""The CPU's reduction kernels. Each runs a range of tasks: a segment of one reduction row, or of a few."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from alkajit.codegen.abi import WORD, ArgumentReader, CpuSplit, ReductionStrategy, Signature
from alkajit.codegen.body import Store
from alkajit.codegen.llvm.values import I64, ONE, POINTER, VOID, ZERO, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reducers import Fields
from alkajit.codegen.reduction import (
    DistinctOutputs,
    FieldArrays,
    LoadedOutputs,
    ReductionJob,
    ReductionWriter,
)
from alkajit.codegen.results import plan_fused_stores
from alkajit.ir import Program
from .blocked_sums import BlockedSums
from .elementwise import PointLoops, is_short_of_registers, open_kernel, vector_lanes
from .host import Host
from .vectors import CACHE_LINE, VectorAccess

T = TypeVar("T")
TAPE = Value(POINTER, "%tape")  # a kernel's last parameter
# Given a vector's first point and its access, returns each lane's position in its reduction row, and the
# function that adds a partial result to a distinct output's accumulators. It leaves out idle lanes.
Accumulators = Callable[[Value, VectorAccess], tuple[Value, Callable[[Value, Fields], None]]]
# Emits the loops that compute and accumulate a range of points.
EmitPoints = Callable[[Value, Value, Accumulators], None]


def reduction_lanes(job: ReductionJob, host: Host) -> int:
    """Choose how many points a reduction accumulates side by side. That decides its bits, in both tiers."""
    if job.has_many_outputs and not job.has_many_formulas and is_short_of_registers(job.program, host):
        return vector_lanes(host, job.dtype, 1)
    return vector_lanes(host, job.dtype)


def reduce_kernel(
    program: Program, signature: Signature, distinct: DistinctOutputs, host: Host, lanes: int
) -> FunctionWriter:
    """Write the CPU kernel that reduces segments of rows. It reports a failed malloc as in `heap_memory`."""
    writer, args, start, stop = open_kernel(signature, program.inputs)
    reduction = ReductionWriter(args, distinct, lanes)
    loops, fused_stores = PointLoops(args, program, host, lanes), plan_fused_stores(program, signature)

    def emit_points(first: Value, end: Value, accumulators: Accumulators) -> None:
        def store_for(index: Value, memory: VectorAccess) -> Store:
            positions, accumulate = accumulators(index, memory)
            others = loops.storing(fused_stores, ZERO, memory)
            return reduction.collector(
                positions, None, lambda n, partial: accumulate(I64.constant(n), partial), others
            )

        loops.emit(first, end, store_for)

    emit_tasks(args, reduction, lanes, start, stop, emit_points)
    return writer


def emit_tasks(
    args: ArgumentReader,
    reduction: ReductionWriter,
    lanes: int,
    start: Value,
    stop: Value,
    emit_points: EmitPoints,
) -> None:
    """Emit the loop over a range of tasks. It fixes the order of a reduction's arithmetic for both tiers."""
    assert args.signature.reduction
    has_row_per_lane = args.signature.reduction.strategy is ReductionStrategy.THREAD_PER_ROW
    writer, reducer, sizes, binary = args.writer, reduction.reducer, reduction.sizes, args.writer.binary
    split = CpuSplit(*sizes.split)
    is_compensated = len(reducer.empty()) > len(reducer.identity())
    has_blocks = args.signature.reduction.has_many_outputs and is_compensated and not has_row_per_lane

    def end_of(first: Value, count: Value, limit: Value) -> Value:
        return writer.intrinsic("umin", binary("add", first, count), limit)

    def accumulate(column: Value, active: Value, output: Value, partial: Fields) -> None:
        partial = reducer.select(active, partial, reducer.identity())
        accs.store(output, column, reducer.accumulate(accs.load(output, column), partial))

    def vectorize_along_row() -> None:
        origin = binary("mul", first_row, sizes.row_length)
        add, blocks = functools.partial(accumulate, ZERO), None
        if has_blocks:
            partials = FieldArrays(writer, reducer.identity(), writer.offset(address, acc_bytes), width)
            blocks = BlockedSums(writer, reduction, partials, add)

        def accumulators(index: Value, memory: VectorAccess) -> tuple[Value, Callable[..., None]]:
            positions = binary("add", writer.splat(binary("sub", index, origin), lanes), memory.lane_numbers)
            if blocks:
                blocks.begin_vector(memory)
            return positions, blocks.add if blocks else functools.partial(add, memory.mask())

        emit_points(binary("add", origin, segment_start), binary("add", origin, segment_end), accumulators)
        if blocks:
            blocks.flush()
        for output in reduction.each(reduction.outputs):
            acc = accs.load(output, ZERO)
            for bit in reversed(range(lanes.bit_length() - 1)):
                partners = [lane ^ 1 << bit for lane in range(lanes)]
                acc = reducer.merge(acc, [writer.shuffle(field, field, partners) for field in acc])
            accs.store(output, ZERO, acc)

    def vectorize_across_rows() -> None:
        with writer.loop(segment_start, segment_end, ONE) as position:
            origin = binary("add", binary("mul", position.index, sizes.rows), first_row)
            positions = writer.splat(position.index, lanes)

            def accumulators(index: Value, memory: VectorAccess) -> tuple[Value, Callable[..., None]]:
                return positions, functools.partial(accumulate, binary("sub", index, origin), memory.mask())

            emit_points(origin, binary("add", origin, row_count), accumulators)

    # A grid row may end inside a vector, so the last vector of accumulators may start at any reduction row.
    width = binary("add", split.rows_per_task, lanes) if has_row_per_lane else I64.constant(lanes)
    row_bytes = binary("mul", reduction.outputs, WORD * len(reducer.empty()))  # may be too many for the stack
    acc_bytes = binary("mul", width, row_bytes)
    with heap_memory(args, binary("mul", acc_bytes, 2 if has_blocks else 1)) as address:
        accs = FieldArrays(writer, reducer.empty(), address, width)
        with writer.loop(start, stop, ONE) as task:
            group, segment = (binary(opcode, task.index, sizes.segments) for opcode in ("udiv", "urem"))
            first_row = binary("mul", group, split.rows_per_task)
            segment_start = binary("mul", segment, split.segment_length)
            row_count = binary("sub", end_of(first_row, split.rows_per_task, sizes.rows), first_row)
            segment_end = end_of(segment_start, split.segment_length, sizes.row_length)
            with writer.loop(ZERO, width, I64.constant(lanes)) as columns:
                for output in reduction.each(reduction.outputs):
                    accs.store(output, columns.index, reducer.empty())
            (vectorize_across_rows if has_row_per_lane else vectorize_along_row)()
            with writer.loop(ZERO, row_count, I64.constant(lanes)) as columns:
                store = VectorAccess(writer, lanes, columns.index, row_count).store
                row = binary("add", first_row, columns.index)
                reduction.store_row(segment, row, lambda output: accs.load(output, columns.index), store)


class OutputRange(NamedTuple, Generic[T]):
    """The words from which a kernel reads `LoadedOutputs`."""

    first: T
    length: T
    total: T
    entry_count: T
    entries: T


def load_words(writer: FunctionWriter, address: Value, count: int) -> list[Value]:
    return [writer.load(I64, writer.advance(address, I64.constant(n), WORD), WORD) for n in range(count)]


def load_outputs(writer: FunctionWriter, address: Value, parts: int) -> LoadedOutputs:
    """Read the `OutputRange` at an address."""
    *numbers, entries = load_words(writer, address, len(OutputRange._fields))
    return LoadedOutputs._make([parts, *numbers, writer.cast("inttoptr", entries, POINTER)])


def merge_kernel(signature: Signature, parts: int) -> FunctionWriter:
    """Write the kernel that merges the accumulators of each row's segments, for a range of `MergeTask`s.

    It serves any function. So `signature` has no results, and its tape is the `OutputRange` of all outputs.
    """
    writer, args, start, stop = open_kernel(signature, ())
    reduction = ReductionWriter(args, load_outputs(writer, TAPE, parts), 0)
    with writer.loop(start, stop, ONE) as tasks:
        task = reduction.merge_task(tasks.index)
        with writer.loop(ONE, reduction.sizes.merge_count, ONE, task.load(ZERO)) as segments:
            segments.next = reduction.reducer.merge(segments.carried, task.load(segments.index))
        task.store(ZERO, segments.carried)
    return writer


@contextmanager
def heap_memory(args: ArgumentReader, nbytes: Value) -> Iterator[Value]:
    """Emit malloc and free around the `with` block. On failure, skip it and store 1 at `appended_address`."""
    writer = args.writer
    block = writer.call(POINTER, "malloc", [writer.binary("add", nbytes, CACHE_LINE)])
    address = writer.cast("ptrtoint", block, I64)
    with writer.only_if(writer.less(address, 1)):
        writer.emit(VOID, f"store atomic {ONE}, {args.appended_address()} monotonic, align {WORD}")
    with writer.only_if(writer.less(ZERO, address)):
        yield writer.offset(block, writer.binary("and", writer.binary("sub", ZERO, address), CACHE_LINE - 1))
        writer.call(VOID, "free", [block])
