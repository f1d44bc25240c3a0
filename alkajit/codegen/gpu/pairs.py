"""A GPU's all-pairs reduction kernel: a block shares each tile of sources through shared memory."""

from alkajit.codegen.abi import WORD, Moves, Pairing, Signature
from alkajit.codegen.llvm.values import I32, I64, VOID, ZERO
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.pairs import PairPrograms, PairWriter
from alkajit.codegen.ptx.nvptx import BARRIER
from alkajit.codegen.reduction import FieldArrays, ReductionJob
from .collectives import BlockLayout
from .hooks import HOOKS
from .kernels import open_kernel
from .reductions import Tile

BLOCK_BITS = 7
_MAX_ROWS = 4
_UNROLLED_BYTES = 32  # of each operand. In float64, the arithmetic hides more of a loop's overhead.
_MAX_ROW_REGISTERS = 64  # for the targets and the running values of all a thread's rows
_MAX_LOOP_COST = 800  # more code saves few instructions for each pair, and compiles slower


def pair_tile(job: ReductionJob, pairing: Pairing) -> Tile:
    """Choose a thread's number of rows, which share each load of a source, and of sources per iteration."""
    programs, reducer = PairPrograms.of(job.program, pairing), job.reducer
    fields = len(job.distinct.outputs) * (len(reducer.empty()) + len(reducer.identity()))
    registers = (len(programs.inputs(Moves.BY_ROW)) + fields) * job.dtype.itemsize // 4
    cost = programs.rest.cost + len(job.distinct.outputs)
    rows, unrolled = _MAX_ROWS, _UNROLLED_BYTES // job.dtype.itemsize
    while unrolled > 1 and unrolled * cost > _MAX_LOOP_COST:
        unrolled //= 2
    while rows > 1 and (rows * registers > _MAX_ROW_REGISTERS or unrolled * rows * cost > _MAX_LOOP_COST):
        rows //= 2
    return Tile(BLOCK_BITS, rows, unrolled)


def pairs_kernel(job: ReductionJob, signature: Signature) -> FunctionWriter:
    """Write the kernel in which a block reduces one segment of a group of rows."""
    pairing = signature.reduction and signature.reduction.pairing
    assert pairing
    writer, args = open_kernel(signature, job.program.inputs)
    shape, binary = pair_tile(job, pairing), writer.binary
    pairs = PairWriter(args, job, PairPrograms.of(job.program, pairing), HOOKS, shape.points)
    reduction, tile = pairs.reduction, writer.shared_memory(pairs.tile.nbytes)
    sizes, empty, outputs = reduction.sizes, reduction.reducer.empty(), reduction.output_count
    block = BlockLayout(writer, reduction, shape.block_bits)
    segment, group = block.segment_and_group()
    rows_per_group = binary("lshr", I32.constant(shape.rows << shape.block_bits), block.split.lane_bits)
    first = pairs.start_group(group, block.widen(rows_per_group))
    indices = [binary("add", first, row) for row in block.rows(ZERO, block.row_in_block, shape.rows)]
    are_inside = [writer.less(index, pairs.width) for index in indices]
    rows = [
        pairs.load_row(writer.select(is_inside, index, first), I64.constant(k))
        for k, (index, is_inside) in enumerate(zip(indices, are_inside, strict=True))
    ]
    memory = writer.stack_memory(WORD * job.accumulator_words * shape.rows)
    accs = FieldArrays(writer, empty, memory, I64.constant(shape.rows))
    slots = [(I64.constant(output), row.column) for row in rows for output in range(outputs)]
    for slot in slots:
        accs.store(*slot, empty)

    length = binary("udiv", binary("add", sizes.row_length, binary("sub", sizes.segments, 1)), sizes.segments)
    length = binary("and", binary("add", length, shape.points - 1), -shape.points)
    start = binary("mul", segment, length)
    stop = writer.intrinsic("smin", binary("add", start, length), sizes.row_length)
    share = [block.narrow(block.rank), binary("shl", I32.constant(1), block.split.lane_bits)]
    with writer.loop(start, stop, tile_length := I64.constant(pairs.tile.length)) as tiles:
        count = block.narrow(writer.intrinsic("smin", binary("sub", stop, tiles.index), tile_length))
        pairs.fill_tile(
            tile, tiles.index, count, block.narrow(block.index), I32.constant(1 << shape.block_bits)
        )
        writer.call(VOID, BARRIER, [])
        pairs.reduce_tile(tile, tiles.index, count, rows, accs, share)
        writer.call(VOID, BARRIER, [])

    for slot in slots:
        accs.store(*slot, block.merge(accs.load(*slot)))
    for row, is_inside in zip(rows, are_inside, strict=True):
        with writer.only_if(binary("and", is_inside, writer.less(block.rank, 1))):
            pairs.store_row(
                segment, row.coordinate, row.column, accs, lambda at, value, _: writer.store(at, value)
            )
    return writer
