"""The CPU's reduction kernels. Each runs a range of tasks: a segment of one reduction row, or of a few."""

from collections.abc import Iterator
from contextlib import contextmanager

from alkajit.codegen.abi import WORD, ArgumentReader, CpuSplit, ReductionStrategy, Signature
from alkajit.codegen.body import Store
from alkajit.codegen.llvm.writer import I64, ONE, POINTER, VOID, ZERO, FunctionWriter, Value
from alkajit.codegen.reducers import Fields
from alkajit.codegen.reduction import DistinctOutputs, FieldArrays, ReductionWriter
from alkajit.codegen.results import plan_fused_stores
from alkajit.ir import Program
from .elementwise import PointLoops, open_kernel, vector_lanes
from .host import Host
from .vectors import CACHE_LINE, VectorAccess


def reduce_kernel(
    program: Program, signature: Signature, distinct: DistinctOutputs, host: Host
) -> FunctionWriter:
    """Write the CPU kernel that reduces segments of rows. It reports a failed malloc as in `heap_memory`."""
    assert signature.reduction
    writer, args, start, stop = open_kernel(signature, program.inputs)
    lanes = vector_lanes(host, signature.dtype)
    has_row_per_lane = signature.reduction.strategy is ReductionStrategy.THREAD_PER_ROW
    reduction = ReductionWriter(args, distinct, lanes)
    reducer, sizes, binary = reduction.reducer, reduction.sizes, writer.binary
    split, loops = CpuSplit(*sizes.split), PointLoops(args, program, host)
    fused_stores = plan_fused_stores(program, signature)

    def end_of(first: Value, count: Value, limit: Value) -> Value:
        return writer.intrinsic("umin", binary("add", first, count), limit)

    def accumulating(positions: Value, memory: VectorAccess, column: Value) -> Store:
        def accumulate(output: int, partial: Fields) -> None:
            acc = accs.load(I64.constant(output), column)
            accs.store(I64.constant(output), column, reducer.accumulate(acc, partial))

        store_others = loops.storing(fused_stores, ZERO, memory)
        return reduction.collector(positions, memory.mask(), accumulate, store_others)

    def vectorize_along_row() -> None:
        origin = binary("mul", first_row, sizes.row_length)

        def store_for(index: Value, memory: VectorAccess) -> Store:
            positions = binary("add", writer.splat(binary("sub", index, origin), lanes), memory.lane_numbers)
            return accumulating(positions, memory, ZERO)

        loops.emit(binary("add", origin, segment_start), binary("add", origin, segment_end), store_for)
        for output in reduction.each(reduction.output_count):
            acc = accs.load(output, ZERO)
            for bit in reversed(range(lanes.bit_length() - 1)):
                partners = [lane ^ 1 << bit for lane in range(lanes)]
                acc = reducer.merge(acc, [writer.shuffle(field, field, partners) for field in acc])
            accs.store(output, ZERO, acc)

    def vectorize_across_rows() -> None:
        with writer.loop(segment_start, segment_end, ONE) as position:
            origin = binary("add", binary("mul", position.index, sizes.rows), first_row)
            positions = writer.splat(position.index, lanes)

            def store_for(index: Value, memory: VectorAccess) -> Store:
                column = binary("sub", index, origin)
                return accumulating(positions, memory, column)

            loops.emit(origin, binary("add", origin, row_count), store_for)

    # A grid row may end inside a vector, so the last vector of accumulators may start at any reduction row.
    width = binary("add", split.rows_per_task, lanes) if has_row_per_lane else I64.constant(lanes)
    field_count = reduction.output_count * len(reducer.empty())  # may be too many for the stack
    with heap_memory(args, binary("mul", width, WORD * field_count)) as address:
        accs = FieldArrays(writer, reducer.empty(), address, width)
        with writer.loop(start, stop, ONE) as task:
            group, segment = (binary(opcode, task.index, sizes.segments) for opcode in ("udiv", "urem"))
            first_row = binary("mul", group, split.rows_per_task)
            segment_start = binary("mul", segment, split.segment_length)
            row_count = binary("sub", end_of(first_row, split.rows_per_task, sizes.rows), first_row)
            segment_end = end_of(segment_start, split.segment_length, sizes.row_length)
            with writer.loop(ZERO, width, I64.constant(lanes)) as columns:
                for output in reduction.each(reduction.output_count):
                    accs.store(output, columns.index, reducer.empty())
            (vectorize_across_rows if has_row_per_lane else vectorize_along_row)()
            with writer.loop(ZERO, row_count, I64.constant(lanes)) as columns:
                store = VectorAccess(writer, lanes, columns.index, row_count).store
                row = binary("add", first_row, columns.index)
                reduction.store_row(segment, row, lambda output: accs.load(output, columns.index), store)
    return writer


def merge_kernel(signature: Signature, distinct: DistinctOutputs) -> FunctionWriter:
    """Write the kernel that merges the accumulators of each row's segments, for a range of `MergeTask`s."""
    writer, args, start, stop = open_kernel(signature, ())
    reduction = ReductionWriter(args, distinct, 0)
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
