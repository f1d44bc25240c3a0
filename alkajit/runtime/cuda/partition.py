"""How a reduction is shared among a GPU's threads. It follows from the sizes and the GPU alone."""

import math
from typing import NamedTuple

from alkajit.codegen.abi import WORD, ReductionStrategy
from alkajit.codegen.gpu.collectives import WARP_BITS
from alkajit.codegen.gpu.reductions import MOST_MEMORY_BOUND_COST, TILED_STRATEGIES, Tile, tile
from alkajit.codegen.reduction import Job
from alkajit.runtime.target import Geometry

_MOST_SHARED_BYTES = 2**15  # CUDA allows a block 48 KiB, and more would leave room for fewer blocks
_MOST_SCRATCH_IN_ONE_PASS = 2**27
_MOST_STATES_PER_THREAD = 16  # more take the registers that the expression needs
_MOST_STATES_FOR_COALESCING = 128  # past it, states in memory cost more than scattered loads
_SHORTEST_LANE_BY_OUTPUTS = 64
_SHORTEST_LANE_ALONG = 4  # in adjacent memory, where a thread with several lanes would overrun the cache
_SHORTEST_STRIDED_LANE_ALONG = 32
_SECTOR_BITS = 2  # so many neighbours fill the least that memory gives
_FEWEST_POINTS = 8  # of a thread with a loop, so that they repay finding its lane
_MOST_IDLE_SHARE = 1 / 8
_ENOUGH_WAVES = 8  # of blocks: the last, which leaves the GPU partly idle, then matters little
_FULL_ENOUGH = 0.95
_SEGMENT_COST = 4096  # a thread's share must repay the merging
_MOST_PASSES_FOR_ONE_KERNEL = 8
_MOST_PASSES_FOR_ONE_MERGE = 2


class Shares(NamedTuple):
    blocks: int
    segments: int
    first_bit: int  # as in `codegen.frame.Work`
    bits: int


def choose_strategy(job: Job, geometry: Geometry) -> ReductionStrategy:
    if geometry.length == 1 < geometry.lanes:
        return ReductionStrategy.ELEMENTWISE
    if _suits_one_pass(job, geometry):
        return (
            ReductionStrategy.TILE_PER_BLOCK_FULL if geometry.lanes == 1 else ReductionStrategy.TILE_PER_BLOCK
        )
    is_wide = geometry.is_strided and geometry.lane_run >> WARP_BITS
    most = _MOST_STATES_FOR_COALESCING if is_wide else _MOST_STATES_PER_THREAD
    if len(job.channels.outputs) > most and geometry.length >= _SHORTEST_LANE_BY_OUTPUTS:
        return ReductionStrategy.WARP_TRANSPOSED
    shortest = _SHORTEST_STRIDED_LANE_ALONG if geometry.is_strided else _SHORTEST_LANE_ALONG
    return (
        ReductionStrategy.THREAD_PER_ROW
        if geometry.length < shortest and geometry.lanes > 1
        else ReductionStrategy.STRIDED_LOOP
    )


def share(job: Job, geometry: Geometry, strategy: ReductionStrategy, resident_blocks: int) -> Shares:
    """`resident_blocks` run at once on the whole GPU."""
    shape = tile(job, strategy)
    if strategy in TILED_STRATEGIES:
        shares = _in_one_pass(geometry, shape)
        assert shares
        return shares
    bits = _bits_of_lane(geometry, strategy, shape, resident_blocks)
    groups, passes = _groups_and_passes(geometry, shape, bits)
    most = _most_segments(job, strategy, shape, passes) if geometry.may_be_cut else 1
    segments = max(min(_segments_to_fill(groups, resident_blocks), most), 1)
    is_strided = geometry.is_strided and strategy is not ReductionStrategy.WARP_TRANSPOSED
    return Shares(groups * segments, segments, shape.block_bits - bits if is_strided else 0, bits)


def _most_segments(job: Job, strategy: ReductionStrategy, shape: Tile, passes: int) -> int:
    if strategy is ReductionStrategy.MERGE:
        return passes if passes > _MOST_PASSES_FOR_ONE_MERGE else 1
    fewest_passes = math.ceil(_SEGMENT_COST / shape.points / (job.program.cost + 1))
    return (
        passes // min(fewest_passes, _MOST_PASSES_FOR_ONE_KERNEL)
        if strategy in (ReductionStrategy.STRIDED_LOOP, ReductionStrategy.WARP_TRANSPOSED)
        else 1
    )


def _suits_one_pass(job: Job, geometry: Geometry) -> bool:
    shape = tile(job, ReductionStrategy.TILE_PER_BLOCK)
    shared_bytes = WORD * len(job.channels.outputs) * len(job.reducer.nothing()) << shape.block_bits
    if job.program.cost <= MOST_MEMORY_BOUND_COST or shared_bytes > _MOST_SHARED_BYTES:
        return False
    shares = _in_one_pass(geometry, shape)
    lane_bytes = WORD * job.state_words * shares.segments if shares and shares.segments > 1 else 0
    return shares is not None and lane_bytes * geometry.lanes <= _MOST_SCRATCH_IN_ONE_PASS


def _in_one_pass(geometry: Geometry, shape: Tile) -> Shares | None:
    """With the most threads in a lane that leave few idle, if there is such a number."""
    block_bits, points = shape.block_bits, geometry.lanes * geometry.length
    choices = range(block_bits, block_bits - WARP_BITS - 1, -1) if points else ()
    for bits in sorted(choices, key=lambda bits: geometry.is_strided and block_bits - bits < _SECTOR_BITS):
        groups, passes = _groups_and_passes(geometry, shape, bits)
        idle = (groups * passes * shape.points << block_bits) - points
        if idle <= _MOST_IDLE_SHARE * points or geometry.lanes == 1:
            return Shares(groups * passes, passes, block_bits - bits if geometry.is_strided else 0, bits)
    return None


def _groups_and_passes(geometry: Geometry, shape: Tile, bits: int) -> tuple[int, int]:
    lanes_in_block = shape.lanes << shape.block_bits - bits
    return -(-geometry.lanes // lanes_in_block), -(-geometry.length // (shape.points << bits))


def _bits_of_lane(geometry: Geometry, strategy: ReductionStrategy, shape: Tile, resident_blocks: int) -> int:
    lanes, length, block_bits = geometry.lanes, geometry.length, shape.block_bits
    if strategy in (ReductionStrategy.THREAD_PER_ROW, ReductionStrategy.ELEMENTWISE):
        return 0
    if geometry.is_strided and strategy is not ReductionStrategy.WARP_TRANSPOSED:
        narrowest = _SECTOR_BITS if shape.points > 1 else 0
        widths = range(block_bits, narrowest, -1)
        fitting = (bits for bits in widths if -lanes % (1 << bits) <= _MOST_IDLE_SHARE * lanes)
        lane_bits = next(fitting, min(narrowest, _log2(2 * lanes - 1)))
        bits, most = block_bits - lane_bits, block_bits - min(lane_bits, WARP_BITS)
    else:
        # With about as many threads as points for each, loads coalesce and merging takes little.
        bits, most = min(_log2(length) // 2, _log2(length // _FEWEST_POINTS), WARP_BITS), block_bits
        bits = WARP_BITS if strategy is ReductionStrategy.WARP_TRANSPOSED else bits
    enough = _ENOUGH_WAVES * resident_blocks << block_bits
    while bits < most and lanes << bits < enough and shape.points << bits < length:
        bits += 1
    return bits


def _segments_to_fill(groups: int, resident_blocks: int) -> int:
    """The fewest with which the blocks come in nearly full waves."""
    for waves in range(1, 2 * _ENOUGH_WAVES):
        segments = waves * resident_blocks // groups
        if segments * groups >= _FULL_ENOUGH * waves * resident_blocks:
            break
    return segments


def _log2(number: int) -> int:
    return max(number.bit_length() - 1, 0)
