"""Partitions a reduction into CPU tasks. The number of cores plays no part, so it changes no result bit."""

import math
from typing import NamedTuple

from alkajit.codegen.abi import WORD, Moves, ReductionStrategy
from alkajit.codegen.pairs import suits_pairs
from alkajit.codegen.reduction import ReductionJob
from alkajit.runtime.layout import round_up
from alkajit.runtime.target import Geometry, Pairs

_MIN_VECTORS_PER_ROW = 4  # merging the lanes of a vector's accumulators costs about as much
_STRIP_BYTES = 2**15  # of a task's accumulators, so that they stay in the L1 cache
_SHORTEST_SEGMENT_ACROSS = 256  # with a row per lane, each segment leaves an accumulator for every row
_SHORTEST_PARALLEL_SECONDS = 50e-6
_SHORTEST_TASK_SECONDS = 10e-6
_SHORTEST_TASK_SECONDS_PER_WORD = 0.5e-6  # of a row's accumulators, to amortise storing and merging them
_LONGEST_TASK_SECONDS = 5e-3  # Ctrl-C is noticed between tasks
_ENOUGH_TASKS = 1024
_MIN_TASKS_WITH_LOOPS = 64  # for programs with loops, whose trip counts are unknown
_FORMULAS_PER_TASK = 32
_MIN_PAIRS = 2**16  # with fewer, the all-pairs kernel would not repay its longer compile
_SAVED_COST = 8  # in additions, for each pair. It must outweigh the work of a last vector's idle lanes.
_FEW_IDLE_LANES = 1 / 8  # for each row
_MIN_VECTORS_PER_TILE = 4  # of rows, to amortise filling a tile of sources
_MAX_PAIR_SCRATCH_BYTES = 2**26
_SHORTEST_ROW_SEGMENT_SECONDS = 0.5e-6  # for one row, to amortise the merge of its accumulators


class CpuPartition(NamedTuple):
    """The division of a reduction into CPU tasks. The kernel gets the last two fields as its `CpuSplit`."""

    groups: int  # of rows
    segments: int  # per row
    rows_per_task: int
    segment_length: int


def group_size(job: ReductionJob) -> int:
    """The number of distinct outputs that a task reduces."""
    return _FORMULAS_PER_TASK if job.has_many_formulas else len(job.distinct.outputs)


def choose_strategy(job: ReductionJob, geometry: Geometry, lanes: int) -> ReductionStrategy:
    if _suits_all_pairs(job, geometry, lanes):
        return ReductionStrategy.ALL_PAIRS
    is_short = geometry.reduced_extent < min(_MIN_VECTORS_PER_ROW * lanes, geometry.kept_extent)
    is_wide = geometry.is_strided and 2 * geometry.kept_extent >= lanes
    return ReductionStrategy.THREAD_PER_ROW if is_short or is_wide else ReductionStrategy.STRIDED_LOOP


def split(
    job: ReductionJob, geometry: Geometry, strategy: ReductionStrategy, lanes: int, seconds_per_point: float
) -> CpuPartition:
    """Cut a reduction into tasks of a suitable duration, each of whole vectors of `lanes` lanes.

    Each group of `group_size` outputs has all these tasks.
    """
    rows, length, has_loops = geometry.rows, max(geometry.length, 1), bool(job.program.counters)
    accumulator_words = group_size(job) * len(job.reducer.empty())
    seconds = rows * length * seconds_per_point
    shortest = max(_SHORTEST_TASK_SECONDS, _SHORTEST_TASK_SECONDS_PER_WORD * accumulator_words)
    tasks = min(seconds / shortest, max(_ENOUGH_TASKS, seconds / _LONGEST_TASK_SECONDS))
    tasks *= (seconds > _SHORTEST_PARALLEL_SECONDS) / math.ceil(len(job.distinct.outputs) / group_size(job))
    tasks = max(tasks, _MIN_TASKS_WITH_LOOPS if has_loops else 1)
    if strategy is ReductionStrategy.ALL_PAIRS:
        assert geometry.pairs
        return _split_pairs(geometry.pairs, tasks, lanes, WORD * accumulator_words, seconds_per_point)
    if strategy is ReductionStrategy.STRIDED_LOOP:
        segment_length = round_up(math.ceil(length / math.ceil(tasks / rows)), lanes)
        return CpuPartition(rows, math.ceil(length / segment_length), 1, segment_length)
    widest = round_up(min(rows, math.ceil(_STRIP_BYTES / (WORD * accumulator_words))), lanes)
    wanted = min(math.ceil(tasks / math.ceil(rows / widest)), math.ceil(length / _SHORTEST_SEGMENT_ACROSS))
    segment_length = math.ceil(length / wanted)
    rows_per_task = min(widest, round_up(math.ceil(rows * wanted / tasks), lanes))
    groups = math.ceil(rows / rows_per_task)
    return CpuPartition(groups, math.ceil(length / segment_length), rows_per_task, segment_length)


def _suits_all_pairs(job: ReductionJob, geometry: Geometry, lanes: int) -> bool:
    if not (pairs := geometry.pairs) or geometry.rows * geometry.length < _MIN_PAIRS:
        return False
    if Moves.BY_BOTH in pairs.pairing.moves:  # such an array is best read in its own order
        return False
    idle_per_row = -pairs.width % lanes / pairs.width
    is_repaid = idle_per_row <= 1 and idle_per_row * job.program.cost <= _SAVED_COST
    return (idle_per_row <= _FEW_IDLE_LANES or is_repaid) and suits_pairs(job)


def _split_pairs(
    pairs: Pairs, tasks: float, lanes: int, row_bytes: int, seconds_per_point: float
) -> CpuPartition:
    """Cut an all-pairs reduction into about so many tasks: first by rows, since segments need a merge."""
    rows, width, length = pairs.batches * pairs.width, pairs.width, pairs.length
    wanted_rows = min(max(rows / tasks, _MIN_VECTORS_PER_TILE * lanes), _STRIP_BYTES / row_bytes)
    rows_per_task = round_up(math.ceil(width / math.ceil(width / wanted_rows)), lanes)
    groups = pairs.batches * math.ceil(width / rows_per_task)
    by_memory, by_time = (
        _MAX_PAIR_SCRATCH_BYTES / (row_bytes * rows),
        length * seconds_per_point / _SHORTEST_ROW_SEGMENT_SECONDS,
    )
    segment_length = round_up(math.ceil(length / max(int(min(tasks / groups, by_memory, by_time)), 1)), lanes)
    return CpuPartition(groups, math.ceil(length / segment_length), rows_per_task, segment_length)
