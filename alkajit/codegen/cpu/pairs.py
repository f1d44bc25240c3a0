"""The CPU's all-pairs reduction kernel: each SIMD lane takes a row, and the sources are broadcast to all."""

from collections.abc import Iterator
from functools import partial

from alkajit.codegen.abi import WORD, ArrayOperand, ArrayType, CpuSplit, Signature, Spacing
from alkajit.codegen.llvm.values import I32, I64, ONE, ZERO, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.pairs import PairPrograms, PairWriter
from alkajit.codegen.reduction import FieldArrays, ReductionJob
from .elementwise import open_kernel, vector_lanes
from .host import Host
from .reductions import heap_memory
from .vectors import CACHE_LINE, GridRow, VectorAccess

_MAX_UNROLLED = 4
_MAX_LOOP_COST = 100  # more code saves few instructions for each pair, and compiles slower


def pairs_kernel(job: ReductionJob, signature: Signature, host: Host) -> FunctionWriter:
    """Write the kernel for a range of tasks, each of which reduces one segment of a group of rows."""
    pairing = signature.reduction and signature.reduction.pairing
    assert pairing
    writer, args, first_task, end_task = open_kernel(signature, job.program.inputs)
    programs, unrolled = PairPrograms.of(job.program, pairing), _MAX_UNROLLED
    while unrolled > 1 and unrolled * programs.rest.cost > _MAX_LOOP_COST:
        unrolled //= 2
    lanes, binary = vector_lanes(host, signature.dtype), writer.binary
    pairs = PairWriter(args, job, programs, host.hooks(lanes), unrolled)
    reduction, split = pairs.reduction, CpuSplit(*pairs.reduction.sizes.split)
    sizes, empty, everything = reduction.sizes, reduction.reducer.empty(), [I32.constant(0), I32.constant(1)]

    def count_from(first: Value, most: Value, limit: Value) -> Value:
        return writer.intrinsic("umin", binary("sub", limit, first), most)

    def vectors() -> Iterator[tuple[Value, Value, VectorAccess]]:
        """Emit a loop over the group's vectors of rows. Yield each one's column, index and access."""
        with writer.loop(ZERO, row_count, I64.constant(lanes)) as columns:
            index, left = binary("add", first_row, columns.index), binary("sub", row_count, columns.index)
            yield columns.index, index, VectorAccess(writer, lanes, ZERO, left)

    def load(memory: VectorAccess, array: ArrayOperand, address: Value) -> Value:
        return memory.load([GridRow(array, address)])[0]

    def store(memory: VectorAccess, address: Value, value: Value, stride: Value | None) -> None:
        strided = ArrayType(signature.dtype, Spacing.ANY)
        memory.store(address, value, ArrayOperand(strided, address, [stride], []) if stride else None)

    tile_bytes = pairs.tile.nbytes + -pairs.tile.nbytes % CACHE_LINE
    nbytes = binary("add", binary("mul", split.rows_per_task, WORD * job.accumulator_words), tile_bytes)
    with heap_memory(args, nbytes) as tile, writer.loop(first_task, end_task, ONE) as task:
        accs = FieldArrays(writer, empty, writer.offset(tile, I64.constant(tile_bytes)), split.rows_per_task)
        group, segment = (binary(opcode, task.index, sizes.segments) for opcode in ("udiv", "urem"))
        first_row = pairs.start_group(group, split.rows_per_task)
        row_count = count_from(first_row, split.rows_per_task, pairs.width)
        for column, _, _ in vectors():
            for output in range(reduction.output_count):
                accs.store(I64.constant(output), column, empty)
        start = binary("mul", segment, split.segment_length)
        stop = binary("add", start, count_from(start, split.segment_length, sizes.row_length))
        with writer.loop(start, stop, tile_length := I64.constant(pairs.tile.length)) as tiles:
            count = writer.cast("trunc", count_from(tiles.index, tile_length, stop), I32)
            pairs.fill_tile(tile, tiles.index, count, *everything)
            for column, index, memory in vectors():
                row = pairs.load_row(index, column, partial(load, memory))
                pairs.reduce_tile(tile, tiles.index, count, [row], accs, everything)
        for column, index, memory in vectors():
            pairs.store_row(segment, index, column, accs, partial(store, memory))
    return writer
