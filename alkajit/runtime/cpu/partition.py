"""How a reduction is shared among the cores. Their number has no say, and so changes no bit."""

import math

from alkajit.codegen.abi import WORD, ReductionStrategy
from alkajit.runtime.layout import round_up
from alkajit.runtime.target import Geometry

_VECTORS_WORTH_A_LANE = 4  # merging a vector's states costs about as much
_STRIP_BYTES = 2**15  # of a task's states, so that they stay in the first cache
_SHORTEST_SEGMENT_ACROSS = 256  # each leaves a state for every lane
_SHORTEST_SHARED_SECONDS = 50e-6
_SHORTEST_TASK_SECONDS = 10e-6
_LONGEST_TASK_SECONDS = 5e-3  # Ctrl-C is heard between tasks
_ENOUGH_TASKS = 1024
_FEWEST_TASKS_WITH_LOOPS = 64  # whose length no estimate knows


def choose_strategy(geometry: Geometry, vector: int) -> ReductionStrategy:
    is_short = geometry.point_run < min(_VECTORS_WORTH_A_LANE * vector, geometry.lane_run)
    is_wide = geometry.is_strided and 2 * geometry.lane_run >= vector
    return ReductionStrategy.THREAD_PER_ROW if is_short or is_wide else ReductionStrategy.STRIDED_LOOP


def share(
    geometry: Geometry,
    strategy: ReductionStrategy,
    vector: int,
    state_words: int,
    seconds_per_point: float,
    has_loops: bool,
) -> tuple[int, int, int]:
    """The segments of a lane, the lanes of a task, and the length of a segment. Tasks take whole vectors."""
    lanes, length = geometry.lanes, max(geometry.length, 1)
    seconds = lanes * length * seconds_per_point
    tasks = min(seconds / _SHORTEST_TASK_SECONDS, max(_ENOUGH_TASKS, seconds / _LONGEST_TASK_SECONDS))
    tasks = max(tasks * (seconds > _SHORTEST_SHARED_SECONDS), _FEWEST_TASKS_WITH_LOOPS * has_loops, 1)
    if strategy is ReductionStrategy.STRIDED_LOOP:
        segment_length = round_up(math.ceil(length / math.ceil(tasks / lanes)), vector)
        return math.ceil(length / segment_length), 1, segment_length
    widest = round_up(min(lanes, math.ceil(_STRIP_BYTES / (WORD * state_words))), vector)
    wanted = min(math.ceil(tasks / math.ceil(lanes / widest)), math.ceil(length / _SHORTEST_SEGMENT_ACROSS))
    segment_length = math.ceil(length / wanted)
    task_lanes = min(widest, round_up(math.ceil(lanes * wanted / tasks), vector))
    return math.ceil(length / segment_length), task_lanes, segment_length
