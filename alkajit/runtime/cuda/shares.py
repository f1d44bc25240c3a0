"""How a reduction is shared among a GPU's threads. It follows from the sizes and the GPU alone."""

import math
from typing import NamedTuple

from ...codegen.frame import Way
from ...codegen.gpu_reductions import WARP_BITS
from ..target import Geometry

_MOST_STATES_PER_THREAD = 16  # more take the registers that the expression needs
_MOST_STATES_FOR_COALESCING = 128  # past it, states in memory cost more than scattered loads
_SHORTEST_LANE_BY_OUTPUTS = 64
_SHORTEST_LANE_ALONG = 4  # in adjacent memory, where a thread with several lanes would overrun the cache
_SHORTEST_STRIDED_LANE_ALONG = 32
_SECTOR_BITS = 2  # so many neighbours fill the least that memory gives
_POINTS_PER_HEAVY_THREAD = 8  # so that few are idle in the last pass
_MOST_IDLE_SHARE = 1 / 8
_ENOUGH_WAVES = 8  # of blocks: the last, which leaves the GPU partly idle, then matters little
_FULL_ENOUGH = 0.95
_SEGMENT_COST = 4096  # a thread's share must repay the merging
_MOST_PASSES_FOR_ONE_KERNEL = 8


class Threads(NamedTuple):
    """What one kernel's are like."""

    block_bits: int
    resident_blocks: int  # on the whole GPU
    lanes: int  # that each takes
    points: int  # of a lane, that each takes at once
    point_cost: int


class Shares(NamedTuple):
    blocks: int
    segments: int
    first_bit: int  # as in `codegen.frame.Work`
    bits: int


def choose_way(geometry: Geometry, channels: int) -> Way:
    is_wide = geometry.is_strided and geometry.lane_run >> WARP_BITS
    most = _MOST_STATES_FOR_COALESCING if is_wide else _MOST_STATES_PER_THREAD
    if channels > most and geometry.length >= _SHORTEST_LANE_BY_OUTPUTS:
        return Way.BY_OUTPUTS
    shortest = _SHORTEST_STRIDED_LANE_ALONG if geometry.is_strided else _SHORTEST_LANE_ALONG
    return Way.ACROSS if geometry.length < shortest and geometry.lanes > 1 else Way.ALONG


def share(geometry: Geometry, way: Way, threads: Threads) -> Shares:
    first_bit, bits = _threads_of_lane(geometry, way, threads)
    groups = -(-geometry.lanes // (threads.lanes << threads.block_bits - bits))
    passes = -(-geometry.length // (threads.points << bits))
    fewest_passes = min(
        math.ceil(_SEGMENT_COST / threads.points / threads.point_cost), _MOST_PASSES_FOR_ONE_KERNEL
    )
    most = passes // fewest_passes if way in (Way.ALONG, Way.BY_OUTPUTS) else 1
    segments = max(min(_segments_to_fill(groups, threads.resident_blocks), most), 1)
    return Shares(groups * segments, segments, first_bit, bits)


def _threads_of_lane(geometry: Geometry, way: Way, threads: Threads) -> tuple[int, int]:
    lanes, length, block_bits = geometry.lanes, geometry.length, threads.block_bits
    is_strided = geometry.is_strided and way is not Way.BY_OUTPUTS
    if way is Way.ACROSS:
        return block_bits, 0
    if is_strided:
        narrowest = _SECTOR_BITS if threads.points > 1 else 0
        widths = range(block_bits, narrowest, -1)
        fitting = (bits for bits in widths if -lanes % (1 << bits) <= _MOST_IDLE_SHARE * lanes)
        lane_bits = next(fitting, min(narrowest, _log2(2 * lanes - 1)))
        bits, most = block_bits - lane_bits, block_bits - min(lane_bits, WARP_BITS)
    else:
        # With about as many threads as points for each, loads coalesce and merging takes little.
        points = threads.points if threads.points > 1 else _POINTS_PER_HEAVY_THREAD
        bits, most = min(_log2(length) // 2, _log2(length // points), WARP_BITS), block_bits
        bits = WARP_BITS if way is Way.BY_OUTPUTS else bits
    enough = _ENOUGH_WAVES * threads.resident_blocks << block_bits
    while bits < most and lanes << bits < enough and threads.points << bits < length:
        bits += 1
    return block_bits - bits if is_strided else 0, bits


def _segments_to_fill(groups: int, resident_blocks: int) -> int:
    """The fewest with which the blocks come in nearly full waves."""
    for waves in range(1, 2 * _ENOUGH_WAVES):
        segments = waves * resident_blocks // groups
        if segments * groups >= _FULL_ENOUGH * waves * resident_blocks:
            break
    return segments


def _log2(number: int) -> int:
    return max(number.bit_length() - 1, 0)
