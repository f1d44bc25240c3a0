"""A GPU's reduction kernels.

A block takes one segment of a few reduction rows. Each thread folds its points of a row, and the row's
threads then combine their results. Their number is a launch argument, so one kernel serves every size.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from alkajit.codegen.abi import WORD, ArgumentReader, ArrayOperand, GpuSplit, ReductionStrategy, Signature
from alkajit.codegen.body import Store
from alkajit.codegen.llvm.values import I64, ONE, ZERO, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reducers import Fields, pairwise
from alkajit.codegen.reduction import FieldArrays, ReductionJob, ReductionWriter
from alkajit.codegen.results import ResultWriter, StoreAt, plan_fused_stores
from alkajit.errors import UnsupportedError
from .collectives import (
    WARP,
    WARP_BITS,
    BlockLayout,
    SharedMemoryReduce,
    SharedMemoryTranspose,
    WarpReduceScatter,
)
from .interleave import jammed_points
from .kernels import limit_registers, open_kernel, special_register
from .points import MEMORY_BOUND_THREAD_COST, PointLoader, points_per_thread
from .spilling.costs import Block

TILED_STRATEGIES = ReductionStrategy.TILE_PER_BLOCK, ReductionStrategy.TILE_PER_BLOCK_FULL
PRIVATE_ROW_STRATEGIES = ReductionStrategy.THREAD_PER_ROW, ReductionStrategy.ELEMENTWISE
# Around a loop with more work, LLVM and ptxas fill the registers with what they hoist out of it.
MAX_MEMORY_BOUND_COST = 40

_BLOCK_BITS = 8
_SMALL_BLOCK_BITS = 7  # more of these are resident at once, which suits short or memory-bound threads
_ACCUMULATORS_MERGED_AT_ONCE = 4
_MAX_TILED_POINTS = 4
_BYTES_IN_FLIGHT = 32  # per array
_MAX_PARTIALS_AT_ONCE = 16  # more take the registers that the expression needs
# Where a compute-bound expression needs a loop, this cap leaves room for two blocks, unless it is very long.
_REGISTER_CAP, _MAX_COST_WITH_CAP = 128, 4096
_MAX_ACCUMULATOR_BYTES = 2**18  # per thread, half of what CUDA allows

# Positions in a row, each with whether it is in bounds, or with None if it certainly is.
_Positions = Sequence[tuple[Value, Value | None]]
_Take = Callable[[int, int, Fields], object]  # takes an output, which of the thread's rows, and a partial


class Tile(NamedTuple):
    """A reduction kernel's block size, and the rows and points that each thread takes per iteration."""

    block_bits: int  # log2 of the threads in a block
    rows: int
    points: int  # in each row


def tile(job: ReductionJob, strategy: ReductionStrategy) -> Tile:
    """Choose the block size and each thread's work, for a reduction with this strategy."""
    if strategy is ReductionStrategy.MERGE:
        return Tile(_BLOCK_BITS, 1, _ACCUMULATORS_MERGED_AT_ONCE)
    if strategy is ReductionStrategy.WARP_TRANSPOSED:
        return Tile(_BLOCK_BITS, 1, 1)
    program, is_tiled = job.program, strategy in TILED_STRATEGIES
    most = _MAX_TILED_POINTS if is_tiled else _BYTES_IN_FLIGHT // job.dtype.itemsize
    most = min(most, _MAX_PARTIALS_AT_ONCE // len(program.outputs))
    points = points_per_thread(program, job.loaded_bytes, most)
    if job.varying_inputs:
        is_one_row = strategy is ReductionStrategy.TILE_PER_BLOCK_FULL  # so that no point is idle
        most = _MAX_PARTIALS_AT_ONCE // len(program.outputs) if is_one_row else min(most, _MAX_TILED_POINTS)
        points = max(min(jammed_points(program, job.varying_inputs), most), 1)
    if strategy in PRIVATE_ROW_STRATEGIES:
        return Tile(_SMALL_BLOCK_BITS, points, 1)
    is_short = is_tiled and program.cost <= MEMORY_BOUND_THREAD_COST
    return Tile(_SMALL_BLOCK_BITS if is_short else _BLOCK_BITS, 1, points)


def reduce_kernel(job: ReductionJob, signature: Signature, capability: int) -> FunctionWriter:
    assert signature.reduction
    strategy = signature.reduction.strategy
    has_loop = strategy not in (*TILED_STRATEGIES, ReductionStrategy.ELEMENTWISE)
    is_capped = has_loop and MAX_MEMORY_BOUND_COST < job.computed.cost <= _MAX_COST_WITH_CAP
    writer, args = open_kernel(signature, job.computed.inputs)
    kernel = _ReduceKernel(args, job, capability)
    if is_capped and not kernel.loader.spills:
        limit_registers(writer, _REGISTER_CAP)
    (kernel.looped if has_loop else kernel.tiled if strategy in TILED_STRATEGIES else kernel.elementwise)()
    return writer


def merge_kernel(job: ReductionJob, signature: Signature) -> FunctionWriter:
    """Write the second-pass kernel, which reduces the accumulators of each row's segments."""
    writer, args = open_kernel(signature, ())
    reduction = ReductionWriter(args, job.distinct, 0)
    reducer, block = reduction.reducer, BlockLayout(writer, reduction, _BLOCK_BITS)
    segment, group = block.segment_and_group()
    task = reduction.merge_task(*block.rows(group, block.row_in_block))
    start, step = block.start_and_step(segment, _ACCUMULATORS_MERGED_AT_ONCE)
    stop = writer.select(task.is_valid, reduction.sizes.merge_count, ZERO)
    with writer.loop(start, stop, step, reducer.empty()) as tiles:
        positions = _positions(writer, tiles.index, block.offsets(_ACCUMULATORS_MERGED_AT_ONCE), stop)
        loaded = [(task.load(position), inside) for position, inside in positions]
        accs = [reducer.select(inside, acc, reducer.empty()) if inside else acc for acc, inside in loaded]
        tiles.next = reducer.merge(tiles.carried, pairwise(reducer.merge, accs))
    acc = block.merge(tiles.carried)
    with writer.only_if(writer.binary("and", task.is_valid, writer.less(block.rank, 1))):
        task.store(segment, acc)
    return writer


class _ReduceKernel:
    """Writes a GPU reduction kernel. Construct it, then call one of `elementwise`, `tiled` and `looped`."""

    def __init__(self, args: ArgumentReader, job: ReductionJob, capability: int) -> None:
        assert args.signature.reduction
        self._writer = writer = args.writer
        self._args = args
        _, self._strategy, self._kept_rank, *_ = args.signature.reduction
        self._reduction = reduction = ReductionWriter(args, job.distinct, 0)
        self._reducer = reduction.reducer
        self._tile = tile(job, self._strategy)
        self.loader = PointLoader(args, job.computed, self._needs(capability))
        self._fused_stores = plan_fused_stores(job.computed, args.signature)
        has_one_row = self._strategy is ReductionStrategy.TILE_PER_BLOCK_FULL
        # Sizes that the strategy fixes become constants, which spares each thread some arithmetic.
        if self._strategy in PRIVATE_ROW_STRATEGIES:
            reduction.sizes = reduction.sizes._replace(segments=ONE, split=GpuSplit(ZERO, ZERO))
        elif has_one_row:
            split = GpuSplit(ZERO, I64.constant(self._tile.block_bits))
            reduction.sizes = reduction.sizes._replace(rows=ONE, split=split)
        self._block = block = BlockLayout(writer, reduction, self._tile.block_bits)
        self._segment, self._group = (
            (special_register(writer, "ctaid"), ZERO) if has_one_row else block.segment_and_group()
        )
        rows = block.rows(self._group, block.row_in_block, self._tile.rows)
        self._rows_exist = [writer.less(row, reduction.sizes.rows) for row in rows]
        self._rows = list(map(writer.select, self._rows_exist, rows, [ZERO] * len(rows)))
        self._row_coordinates = [args.coordinates(row, 0, self._kept_rank) for row in self._rows]
        self._start, self._step = block.start_and_step(self._segment, self._tile.points)

    def elementwise(self) -> None:
        """Write the kernel for rows of one point."""
        accs = self._local_accumulators(self._reduction.output_count)

        def take(output: int, k: int, partial: Fields) -> None:
            accs.store(I64.constant(output), I64.constant(k), self._reducer.accumulator_of(partial))

        self._compute_once([(ZERO, None)], take)
        self._store_rows(accs)

    def tiled(self) -> None:
        """Write the loop-free kernel, in which a block covers its whole segment in one step."""
        writer, reduction, block = self._writer, self._reduction, self._block
        shared = SharedMemoryReduce(block, reduction.output_count)
        positions = [writer.binary("add", self._start, offset) for offset in block.offsets(self._tile.points)]
        are_inside = [writer.less(position, reduction.sizes.row_length) for position in positions]
        clamped = map(writer.select, are_inside, positions, [ZERO] * len(positions))
        points = list(zip(clamped, are_inside, strict=True))
        self._compute_once(points, lambda output, _, partial: shared.store(output, partial))
        for number in shared.each(reduction.destination_count()):
            partial, row_in_block, is_leader = shared.join(reduction.output_of_destination(number))
            (row,) = block.rows(self._group, row_in_block)
            with writer.only_if(writer.binary("and", is_leader, writer.less(row, reduction.sizes.rows))):
                reduction.store_destination(number, self._segment, row, self._reducer.accumulator_of(partial))

    def looped(self) -> None:
        """Write the kernel in which each thread loops along its rows."""
        writer, reduction, block, binary = self._writer, self._reduction, self._block, self._writer.binary
        is_transposed, outputs = self._strategy is ReductionStrategy.WARP_TRANSPOSED, reduction.output_count
        slots = -(-outputs // WARP) if is_transposed else outputs
        accs = self._local_accumulators(slots)

        def accumulate(slot: int, k: int, partial: Fields) -> None:
            where = I64.constant(slot), I64.constant(k)
            accs.store(*where, self._reducer.accumulate(accs.load(*where), partial))

        scatter = WarpReduceScatter(block, lambda slot, partial: accumulate(slot, 0, partial))
        transpose = SharedMemoryTranspose(block, scatter) if self._transposes_in_shared_memory() else None

        def exchange(output: int, _: int, partial: Fields) -> None:
            if transpose:
                transpose.push(output, partial)
            else:
                scatter.push([output], partial)

        # Where a warp's lanes exchange partials, they all need the trip count of its first lane.
        lane = binary("and", block.index, WARP - 1)
        start = binary("sub", self._start, lane) if is_transposed else self._start
        stop = writer.select(self._rows_exist[0], reduction.sizes.row_length, ZERO)
        with writer.loop(start, stop, self._step) as tiles:
            offsets = [lane] if is_transposed else block.offsets(self._tile.points)
            self._compute(
                _positions(writer, tiles.index, offsets, stop), exchange if is_transposed else accumulate
            )
            if transpose:
                transpose.flush()
            scatter.flush()
        for slot in () if self._strategy in PRIVATE_ROW_STRATEGIES else reduction.each(slots):
            accs.store(slot, ZERO, block.merge(accs.load(slot, ZERO), WARP_BITS * is_transposed))
        if not is_transposed:
            self._store_rows(accs)
            return
        by_lane = tuple(outputs if output is None else output for output in scatter.outputs)
        with writer.only_if(binary("and", self._rows_exist[0], writer.less(block.rank, WARP))):
            for slot in reduction.each(slots):
                output = reduction.look_up(by_lane, binary("add", binary("mul", slot, WARP), lane))
                with writer.only_if(writer.less(output, outputs)):
                    acc = accs.load(slot, ZERO)
                    reduction.store_acc(self._segment, output, self._rows[0], acc, writer.store)

    def _needs(self, capability: int) -> Block:
        """Describe the shared memory in which a block's threads meet, and a thread's accumulators."""
        bits, outputs, fields = (
            self._tile.block_bits,
            self._reduction.output_count,
            len(self._reducer.empty()),
        )
        if self._strategy in TILED_STRATEGIES:
            return Block(capability, 1 << bits, WORD * outputs * len(self._reducer.identity()) << bits)
        accumulators = fields * min(outputs, _MAX_PARTIALS_AT_ONCE)
        cells = SharedMemoryTranspose.shared_bytes(bits) if self._transposes_in_shared_memory() else 0
        return Block(capability, 1 << bits, (WORD * fields << bits) + cells, accumulators)

    def _transposes_in_shared_memory(self) -> bool:
        """Whether a warp exchanges partial results that are each one float64."""
        is_one_word = [field.type.element_bytes for field in self._reducer.identity()] == [WORD]
        return is_one_word and self._strategy is ReductionStrategy.WARP_TRANSPOSED

    def _compute_once(self, positions: _Positions, take: _Take) -> None:
        """Emit `_compute` outside a loop, with the branch that invariant loads need (`compile_kernel`)."""
        if self.loader.preloads:
            self._compute(positions, take)
            return
        with self._writer.only_if(self._writer.less(ZERO, self._reduction.sizes.row_length)):  # always taken
            self._compute(positions, take)

    def _compute(self, positions: _Positions, take: _Take) -> None:
        """Evaluate these positions in each of the thread's rows, and pass their reduction to `take`."""
        args, pending = self._args, defaultdict[tuple[int, int], list[Fields]](list)

        def join(k: int, output: int, partial: Fields) -> None:
            (partials := pending[output, k]).append(partial)
            if len(partials) == len(positions):
                take(output, k, pairwise(self._reducer.join, partials))

        locators, stores = [], []
        for position, inside in positions:
            for k, kept in enumerate(self._row_coordinates):
                coordinates = kept + args.coordinates(position, self._kept_rank)
                locators.append(self.loader.at(coordinates))
                others = self._storing(coordinates, self._rows_exist[k], inside)
                stores.append(self._reduction.collector(position, inside, functools.partial(join, k), others))
        self.loader.load(locators)(stores)

    def _storing(self, coordinates: Sequence[Value], row_exists: Value, inside: Value | None) -> Store:
        """Make the callback for fused calls' stores. It skips points that are out of bounds."""
        writer, args = self._writer, self._args

        def store(address: Value, value: Value) -> None:
            with writer.only_if(writer.binary("and", row_exists, inside) if inside else row_exists):
                writer.store(address, value)

        def locate(number: int) -> tuple[ArrayOperand, StoreAt]:
            array = args.strided_result(number)
            return array._replace(address=args.element_address(array, coordinates)), store

        return ResultWriter(args, self._fused_stores, ZERO, 0, store, locate).store

    def _local_accumulators(self, slots: int) -> FieldArrays:
        """Allocate `slots` empty accumulators for each of the thread's rows, on its stack."""
        writer, empty, rows = self._writer, self._reducer.empty(), len(self._rows)
        if (nbytes := WORD * slots * len(empty) * rows) > _MAX_ACCUMULATOR_BYTES:
            raise UnsupportedError(
                f"a GPU cannot reduce {self._reduction.output_count:,} distinct outputs along these axes",
                "Compile the outputs as several functions.",
            )
        accs = FieldArrays(writer, empty, writer.stack_memory(nbytes), I64.constant(rows))
        for k in range(rows):
            for slot in self._reduction.each(slots):
                accs.store(slot, I64.constant(k), empty)
        return accs

    def _store_rows(self, accs: FieldArrays) -> None:
        is_leader = self._writer.less(self._block.rank, 1)
        for k, (row, exists) in enumerate(zip(self._rows, self._rows_exist, strict=True)):
            acc_of = functools.partial(accs.load, index=I64.constant(k))
            with self._writer.only_if(self._writer.binary("and", exists, is_leader)):
                self._reduction.store_row(self._segment, row, acc_of, self._writer.store)


def _positions(writer: FunctionWriter, first: Value, offsets: Sequence[Value], stop: Value) -> _Positions:
    """Return each `first + offset`, with whether it is below `stop`. If not, it is replaced by `first`."""
    found: list[tuple[Value, Value | None]] = []
    for offset in offsets:
        inside = writer.less(position := writer.binary("add", first, offset), stop)
        found.append((first, None) if offset == ZERO else (writer.select(inside, position, first), inside))
    return found
