"""Partitions a reduction into CPU tasks. The number of cores plays no part, so it changes no result bit."""

import math
from typing import NamedTuple

from alkajit.codegen.abi import WORD, ReductionStrategy
from alkajit.runtime.layout import round_up
from alkajit.runtime.target import Geometry

_MIN_VECTORS_PER_ROW = 4  # merging the lanes of a vector's accumulators costs about as much
_STRIP_BYTES = 2**15  # of a task's accumulators, so that they stay in the L1 cache
_SHORTEST_SEGMENT_ACROSS = 256  # with a row per lane, each segment leaves an accumulator for every row
_SHORTEST_PARALLEL_SECONDS = 50e-6
_SHORTEST_TASK_SECONDS = 10e-6
_LONGEST_TASK_SECONDS = 5e-3  # Ctrl-C is noticed between tasks
_ENOUGH_TASKS = 1024
_MIN_TASKS_WITH_LOOPS = 64  # for programs with loops, whose trip counts are unknown


class CpuPartition(NamedTuple):
    """The division of a reduction into CPU tasks. The kernel gets the last two fields as its `CpuSplit`."""

    segments: int  # per row
    rows_per_task: int
    segment_length: int


def choose_strategy(geometry: Geometry, lanes: int) -> ReductionStrategy:
    is_short = geometry.reduced_extent < min(_MIN_VECTORS_PER_ROW * lanes, geometry.kept_extent)
    is_wide = geometry.is_strided and 2 * geometry.kept_extent >= lanes
    return ReductionStrategy.THREAD_PER_ROW if is_short or is_wide else ReductionStrategy.STRIDED_LOOP


def split(
    geometry: Geometry,
    strategy: ReductionStrategy,
    lanes: int,
    accumulator_words: int,
    seconds_per_point: float,
    has_loops: bool,
) -> CpuPartition:
    """Cut a reduction into tasks of a suitable duration, each of whole vectors of `lanes` lanes."""
    rows, length = geometry.rows, max(geometry.length, 1)
    seconds = rows * length * seconds_per_point
    tasks = min(seconds / _SHORTEST_TASK_SECONDS, max(_ENOUGH_TASKS, seconds / _LONGEST_TASK_SECONDS))
    tasks = max(tasks * (seconds > _SHORTEST_PARALLEL_SECONDS), _MIN_TASKS_WITH_LOOPS * has_loops, 1)
    if strategy is ReductionStrategy.STRIDED_LOOP:
        segment_length = round_up(math.ceil(length / math.ceil(tasks / rows)), lanes)
        return CpuPartition(math.ceil(length / segment_length), 1, segment_length)
    widest = round_up(min(rows, math.ceil(_STRIP_BYTES / (WORD * accumulator_words))), lanes)
    wanted = min(math.ceil(tasks / math.ceil(rows / widest)), math.ceil(length / _SHORTEST_SEGMENT_ACROSS))
    segment_length = math.ceil(length / wanted)
    rows_per_task = min(widest, round_up(math.ceil(rows * wanted / tasks), lanes))
    return CpuPartition(math.ceil(length / segment_length), rows_per_task, segment_length)
