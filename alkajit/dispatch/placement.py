"""Decides whether a call on host arrays is faster on a GPU, with its copies, than on the CPU.

A rough model rules out the calls that cannot be. The rest depend on the machine by more than a model knows,
so both targets are timed on a sample, once such calls have taken as long as that trial will. The winner is
kept, so that the last bits do not change again.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from alkajit.errors import AlkajitError
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.tiers import compiling_at_once, is_compiling_at_once
from alkajit.runtime.chunks import Chunk, chunks_of, shape_of
from alkajit.runtime.cpu.target import cpu_target
from alkajit.runtime.cuda import driver
from alkajit.runtime.cuda.device import Gpu, is_open, open_gpu
from alkajit.runtime.cuda.tier_costs import arithmetic_seconds
from alkajit.support import progress
from alkajit.support.cores import thread_count
from alkajit.support.lru import LruCache

MIN_POINTS = 1024  # with fewer, most of a GPU is idle
_TRIP_SECONDS = 100e-6
_START_SECONDS = 0.3  # that starting CUDA takes
_TRIAL_SECONDS, _TRIAL_SECONDS_PER_NODE = 0.2, 1e-3  # mostly to compile for both targets
_BUS_BYTES_PER_SECOND = 40e9
_CORE_BYTES_PER_SECOND = 8e9
_CPU_MODEL_ERROR = 2.5  # how much slower than its estimate the CPU may be
_LEAD_NEEDED = 1.05
_SAMPLE_SECONDS = 20e-3
_MIN_SAMPLED_POINTS = 2**18  # on a GPU, which runs so many at once
_TIMINGS = 5  # the first warms up
_MAX_CHOICES = 4096

# Returns a function that evaluates the chunk on a GPU, or with None on the CPU.
Trial = Callable[[Gpu | None, Chunk], Callable[[], object]]


@dataclass
class _Start:
    lost_seconds: float = 0  # that a GPU would have saved, had CUDA been started
    has_failed: bool = False


_start = _Start()
_choices = LruCache[bool](_MAX_CHOICES)  # True for the GPU
_cpu_seconds = LruCache[list[float]](_MAX_CHOICES)  # that the calls have taken while their choice was open


class _Estimate(NamedTuple):
    trip_count: float
    cpu_seconds: float
    gpu_seconds: float
    key: tuple[object, ...] | None  # of the choice, which calls of about one size share; None if hopeless


def most_points_on_cpu(plan: CallPlan, trip_count: float) -> float:
    """A number of points up to which the model rules out a GPU, whatever the arrays' sizes."""
    slowest = _CPU_MODEL_ERROR * _cpu_seconds_per_point(plan, trip_count, thread_count())
    return max(MIN_POINTS - 1, _TRIP_SECONDS / slowest - 1) if slowest else math.inf


def _cpu_seconds_per_point(plan: CallPlan, trip_count: float, cores: int) -> float:
    return cpu_target().arithmetic_seconds(plan.main.program, plan.dtype) * max(trip_count, 1) / cores


class Placement:
    """Chooses the CPU or a GPU for the calls of one plan."""

    def __init__(self, plan: CallPlan) -> None:
        self._plan = plan
        views = filter(None, map(plan.views.__getitem__, plan.read_arguments))
        self._sent = sum(view.nbytes for view in views)
        self._last = self._estimate(1)

    def stays_on_cpu(self, trip_count: float) -> bool:
        """Whether the call is already known to run on the CPU. If not, `choose` decides."""
        if (estimate := self._last).trip_count != trip_count:
            estimate = self._last = self._estimate(trip_count)
        if estimate.key is None or _start.has_failed or driver.process.is_forked:
            return True
        if not is_open(0):
            _start.lost_seconds += max(estimate.cpu_seconds - estimate.gpu_seconds, 0)
            if _start.lost_seconds < _START_SECONDS:
                return True
        if choice := _choices.entry(estimate.key):
            return not choice[0]
        spent = _cpu_seconds.get_or_create(estimate.key, lambda: [0.0])
        spent[0] += estimate.cpu_seconds
        trial_seconds = _TRIAL_SECONDS + _TRIAL_SECONDS_PER_NODE * len(self._plan.main.program.nodes)
        return spent[0] < trial_seconds and not is_compiling_at_once()

    def choose(self, trip_count: float, trial: Trial) -> Gpu | None:
        try:
            gpu = open_gpu(0)
        except AlkajitError:
            _start.has_failed = True
            return None
        estimate = self._last if self._last.trip_count == trip_count else self._estimate(trip_count)
        assert estimate.key
        gpu_wins = _choices.get_or_create(estimate.key, lambda: self._gpu_wins(gpu, estimate, trial))
        return gpu if gpu_wins else None

    def _estimate(self, trip_count: float) -> _Estimate:
        plan, program, cores = self._plan, self._plan.main.program, thread_count()
        cpu = plan.points * _cpu_seconds_per_point(plan, trip_count, cores)
        rate = min(_BUS_BYTES_PER_SECOND, _CORE_BYTES_PER_SECOND * cores)
        # The CPU reads the inputs in place, and the results take both targets about as long.
        if plan.points < MIN_POINTS or _CPU_MODEL_ERROR * cpu < _TRIP_SECONDS + self._sent / rate:
            return _Estimate(trip_count, cpu, math.inf, None)
        moved = self._sent + sum(spec.nbytes for spec in plan.results)
        arithmetic = plan.points * arithmetic_seconds(program, trip_count)
        gpu = _TRIP_SECONDS + max(moved / rate, arithmetic)
        sizes = (round(2 * math.log2(size)) for size in (plan.points, cpu, gpu))
        return _Estimate(trip_count, cpu, gpu, (plan.main.digest, plan.reduction, plan.dtype, *sizes))

    def _gpu_wins(self, gpu: Gpu, estimate: _Estimate, trial: Trial) -> bool:
        shape, points = self._plan.shape, self._plan.points

        def seconds_per_point(place: Gpu | None, max_points: float) -> float:
            chunk = next(chunks_of(shape, lambda part: math.prod(part) <= max_points))
            run = trial(place, chunk)
            times: list[float] = []
            while len(times) < _TIMINGS and sum(times[1:]) < 2 * _SAMPLE_SECONDS:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            return min(times) / math.prod(shape_of(chunk))

        gpu_points = max(_MIN_SAMPLED_POINTS, points * _SAMPLE_SECONDS / estimate.gpu_seconds)
        cpu_points = max(MIN_POINTS, min(gpu_points, points * _SAMPLE_SECONDS / estimate.cpu_seconds))
        with progress.reporting(False), compiling_at_once():
            try:
                on_gpu = seconds_per_point(gpu, gpu_points)
            except AlkajitError:  # its memory is full, say
                return False
            return _LEAD_NEEDED * on_gpu < seconds_per_point(None, cpu_points)
