"""Chooses a reduction's strategy and launch configuration on a GPU, from its sizes and the GPU alone."""

import math
from typing import NamedTuple

from alkajit.codegen.abi import WORD, Moves, ReductionStrategy
from alkajit.codegen.gpu.collectives import WARP_BITS
from alkajit.codegen.gpu.pairs import pair_tile
from alkajit.codegen.gpu.reductions import MAX_MEMORY_BOUND_COST, TILED_STRATEGIES, Tile, tile
from alkajit.codegen.pairs import suits_pairs
from alkajit.codegen.reduction import ReductionJob
from alkajit.ir import Op
from alkajit.runtime.target import Geometry, Pairs

_MAX_SHARED_BYTES = 2**15  # CUDA allows a block 48 KiB, and more would leave room for fewer blocks
_MAX_TILED_SCRATCH_BYTES = 2**27
_MAX_ACCUMULATORS_PER_THREAD = 16  # more take the registers that the expression needs
_MAX_ACCUMULATORS_FOR_COALESCING = 128  # past it, those in memory cost more than scattered loads
_SHORTEST_TRANSPOSED_ROW = 64
_SHORTEST_SHARED_ROW = 4  # if contiguous: a thread with several longer rows would overrun the cache
_SHORTEST_SHARED_STRIDED_ROW = 32
_SECTOR_BITS = 2  # log2 of the adjacent elements that fill a memory sector
_MIN_POINTS = 8  # per looping thread, to amortise finding its row
_MAX_IDLE_FRACTION = 1 / 8
_ENOUGH_WAVES = 8  # of blocks: the last, which leaves the GPU partly idle, then matters little
_FULL_ENOUGH = 0.95
_SEGMENT_COST = 4096  # a thread's work on a segment must amortise the merge
_MAX_TRIPS_FOR_ONE_KERNEL = 8
_MAX_TRIPS_FOR_ONE_MERGE = 2
_MIN_PAIRS = 2**20  # with fewer, the all-pairs kernel would not repay its longer compile
_MIN_PAIR_ROWS = 4
_MIN_PAIRS_IN_BATCH = 2**12  # one iteration of a block, which serves only one batch
_PAIR_SEGMENT_COST = 2**14  # as `_SEGMENT_COST`, for a thread with several rows
_MIN_FILLED_FRACTION = 1 / 4  # of the resident blocks, below which shorter segments are better
_LOAD_COST = 16  # in additions, of a load that no other point shares
_BRIEF_COST = 2**31  # of a whole reduction, beside which a second launch takes long


class GpuPartition(NamedTuple):
    """A reduction's launch configuration. The kernel gets the last two fields as its `GpuSplit`."""

    blocks: int
    segments: int  # per row
    lane_shift: int
    lane_bits: int  # log2 of the threads in a row


def choose_strategy(job: ReductionJob, geometry: Geometry) -> ReductionStrategy:
    if geometry.length == 1 < geometry.rows:
        return ReductionStrategy.ELEMENTWISE
    if _suits_all_pairs(job, geometry):
        return ReductionStrategy.ALL_PAIRS
    if _suits_tiling(job, geometry):
        has_one_row = geometry.rows == 1
        return ReductionStrategy.TILE_PER_BLOCK_FULL if has_one_row else ReductionStrategy.TILE_PER_BLOCK
    is_wide = geometry.is_strided and geometry.kept_extent >> WARP_BITS
    most = _MAX_ACCUMULATORS_FOR_COALESCING if is_wide else _MAX_ACCUMULATORS_PER_THREAD
    if len(job.distinct.outputs) > most and geometry.length >= _SHORTEST_TRANSPOSED_ROW:
        return ReductionStrategy.WARP_TRANSPOSED
    shortest = _SHORTEST_SHARED_STRIDED_ROW if geometry.is_strided else _SHORTEST_SHARED_ROW
    is_short = geometry.length < shortest and geometry.rows > 1
    return ReductionStrategy.THREAD_PER_ROW if is_short else ReductionStrategy.STRIDED_LOOP


def split(
    job: ReductionJob, geometry: Geometry, strategy: ReductionStrategy, resident_blocks: int
) -> GpuPartition:
    """Choose a reduction's launch configuration, for a GPU that runs `resident_blocks` blocks at once."""
    if strategy is ReductionStrategy.ALL_PAIRS:
        assert geometry.pairs
        return _pair_partition(job, geometry.pairs, resident_blocks)
    shape = tile(job, strategy)
    if strategy in TILED_STRATEGIES:
        partition = _tiled_partition(geometry, shape)
        assert partition
        return partition
    bits = _choose_lane_bits(geometry, strategy, shape, resident_blocks)
    groups, trips = _groups_and_trips(geometry, shape, bits)
    most = _max_segments(job, strategy, shape, trips) if geometry.may_be_cut else 1
    segments = max(min(_segments_to_fill(groups, resident_blocks), most), 1)
    is_strided = geometry.is_strided and strategy is not ReductionStrategy.WARP_TRANSPOSED
    return GpuPartition(groups * segments, segments, shape.block_bits - bits if is_strided else 0, bits)


def _suits_all_pairs(job: ReductionJob, geometry: Geometry) -> bool:
    if not (pairs := geometry.pairs) or geometry.rows * geometry.length < _MIN_PAIRS:
        return False
    fills_blocks = pairs.width >= _MIN_PAIR_ROWS and pairs.width * pairs.length >= _MIN_PAIRS_IN_BATCH
    is_memory_bound = Moves.BY_BOTH in pairs.pairing.moves and job.program.cost <= _LOAD_COST
    # Neighbouring threads take neighbouring rows, so their loads of `U[i, j]` would not coalesce.
    reads_grid = any(node.op is Op.LOOKUP and len(node.args[1:]) > 1 for node in job.program.nodes)
    return fills_blocks and not is_memory_bound and not reads_grid and suits_pairs(job)


def _pair_partition(job: ReductionJob, pairs: Pairs, resident_blocks: int) -> GpuPartition:
    """Configure an all-pairs reduction, with as many rows in a block as leave few threads idle."""
    shape, length = pair_tile(job, pairs.pairing), pairs.length
    cost = job.program.cost + 1 + _LOAD_COST * pairs.pairing.moves.count(Moves.BY_BOTH)
    is_brief = pairs.batches * pairs.width * length * cost < _BRIEF_COST
    # Each row is shared by 2**bits threads.
    most_bits = min(_log2(length // shape.points), shape.block_bits)
    least_bits = 0 if pairs.is_strided else min(_log2(length // _MIN_POINTS), WARP_BITS, most_bits)
    # An operand that moves both ways is read in runs of a warp's rows, or of a warp's sources.
    has_runs_of_rows = pairs.is_strided and Moves.BY_BOTH in pairs.pairing.moves
    enough_bits = shape.block_bits - WARP_BITS if has_runs_of_rows else WARP_BITS
    for bits in range(least_bits, most_bits + 1):
        rows_in_block = shape.rows << shape.block_bits - bits
        groups = pairs.batches * -(-pairs.width // rows_in_block)
        wants_more_blocks = is_brief and bits < enough_bits and groups < resident_blocks
        if -pairs.width % rows_in_block <= _MAX_IDLE_FRACTION * pairs.width and not wants_more_blocks:
            break
    work = (length >> bits) * shape.rows * cost  # of a thread, if there is one segment
    most = work // _PAIR_SEGMENT_COST  # segments
    if groups * max(most, 1) < _MIN_FILLED_FRACTION * resident_blocks:
        most = work // _SEGMENT_COST
    most = min(most, _MAX_TILED_SCRATCH_BYTES // (WORD * job.accumulator_words * pairs.batches * pairs.width))
    # Even in one full wave, the warps end at different times. Several waves gained 5 to 10%.
    segments = math.ceil(_ENOUGH_WAVES * resident_blocks / groups)
    if 2 * segments > most:  # merging so many would cost that gain
        segments = max(min(_segments_to_fill(groups, resident_blocks), most), 1)
    return GpuPartition(groups * segments, segments, shape.block_bits - bits if pairs.is_strided else 0, bits)


def _max_segments(job: ReductionJob, strategy: ReductionStrategy, shape: Tile, trips: int) -> int:
    if strategy is ReductionStrategy.MERGE:
        return trips if trips > _MAX_TRIPS_FOR_ONE_MERGE else 1
    if strategy not in (ReductionStrategy.STRIDED_LOOP, ReductionStrategy.WARP_TRANSPOSED):
        return 1
    min_trips = math.ceil(_SEGMENT_COST / shape.points / (job.program.cost + 1))
    return trips // min(min_trips, _MAX_TRIPS_FOR_ONE_KERNEL)


def _suits_tiling(job: ReductionJob, geometry: Geometry) -> bool:
    shape = tile(job, ReductionStrategy.TILE_PER_BLOCK)
    shared_bytes = WORD * len(job.distinct.outputs) * len(job.reducer.identity()) << shape.block_bits
    if job.program.cost <= MAX_MEMORY_BOUND_COST or shared_bytes > _MAX_SHARED_BYTES:
        return False
    partition = _tiled_partition(geometry, shape)
    row_bytes = (
        WORD * job.accumulator_words * partition.segments if partition and partition.segments > 1 else 0
    )
    return partition is not None and row_bytes * geometry.rows <= _MAX_TILED_SCRATCH_BYTES


def _tiled_partition(geometry: Geometry, shape: Tile) -> GpuPartition | None:
    """Configure a tiled reduction with the most threads per row that leave few idle, or return None."""
    block_bits, points = shape.block_bits, geometry.rows * geometry.length
    choices = range(block_bits, block_bits - WARP_BITS - 1, -1) if points else ()
    for bits in sorted(choices, key=lambda bits: geometry.is_strided and block_bits - bits < _SECTOR_BITS):
        groups, trips = _groups_and_trips(geometry, shape, bits)
        idle = (groups * trips * shape.points << block_bits) - points
        if idle <= _MAX_IDLE_FRACTION * points or geometry.rows == 1:
            return GpuPartition(groups * trips, trips, block_bits - bits if geometry.is_strided else 0, bits)
    return None


def _groups_and_trips(geometry: Geometry, shape: Tile, bits: int) -> tuple[int, int]:
    """Count the blocks needed across the rows, and the tiles along one row, for 2**bits threads per row."""
    rows_in_block = shape.rows << shape.block_bits - bits
    return -(-geometry.rows // rows_in_block), -(-geometry.length // (shape.points << bits))


def _choose_lane_bits(
    geometry: Geometry, strategy: ReductionStrategy, shape: Tile, resident_blocks: int
) -> int:
    rows, length, block_bits = geometry.rows, geometry.length, shape.block_bits
    if strategy in (ReductionStrategy.THREAD_PER_ROW, ReductionStrategy.ELEMENTWISE):
        return 0
    if geometry.is_strided and strategy is not ReductionStrategy.WARP_TRANSPOSED:
        narrowest = _SECTOR_BITS if shape.points > 1 else 0
        widths = range(block_bits, narrowest, -1)
        fitting = (bits for bits in widths if -rows % (1 << bits) <= _MAX_IDLE_FRACTION * rows)
        row_bits = next(fitting, min(narrowest, _log2(2 * rows - 1)))
        bits, most = block_bits - row_bits, block_bits - min(row_bits, WARP_BITS)
    else:
        # With about as many threads as points for each, loads coalesce and merging takes little.
        bits, most = min(_log2(length) // 2, _log2(length // _MIN_POINTS), WARP_BITS), block_bits
        bits = WARP_BITS if strategy is ReductionStrategy.WARP_TRANSPOSED else bits
    enough = _ENOUGH_WAVES * resident_blocks << block_bits
    while bits < most and rows << bits < enough and shape.points << bits < length:
        bits += 1
    return bits


def _segments_to_fill(groups: int, resident_blocks: int) -> int:
    """Find the fewest segments per row for which the thread blocks nearly fill a whole number of waves."""
    for waves in range(1, 2 * _ENOUGH_WAVES):
        segments = waves * resident_blocks // groups
        if segments * groups >= _FULL_ENOUGH * waves * resident_blocks:
            break
    return segments


def _log2(number: int) -> int:
    return max(number.bit_length() - 1, 0)
