"""Whether a call with host arrays repays the trip to a GPU.

A rough model rules out the calls that cannot. The rest depend on the machine by more than a model knows, so
both targets are timed on a sample. The winner is kept, so that equal calls keep giving equal bits.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import AlkajitError
from . import progress
from .batch import Batch
from .boxes import boxes, cut_values, points_in
from .cpu.target import cpu_target
from .cpu.threads import thread_count
from .cuda import driver
from .cuda.gpu import Gpu, is_open, open_gpu
from .cuda.lanes import lane_count
from .cuda.target import arithmetic_seconds
from .values import without_repeats

_FEWEST_POINTS = 1024  # with fewer, most of a GPU is idle
_TRIP_SECONDS = 150e-6
_START_SECONDS = 0.3  # of CUDA
_BUS_BYTES_PER_SECOND = 40e9
_LANE_BYTES_PER_SECOND = 5e9
_CPU_MODEL_ERROR = 2.5  # how much slower than its estimate the CPU may be
_LEAD_NEEDED = 1.05
_SAMPLE_SECONDS = 20e-3
_FEWEST_SAMPLED_POINTS = 2**18  # on a GPU, which runs so many at once
_TIMINGS = 4  # the first warms up
_MOST_CHOICES = 4096

_choices: dict[tuple[object, ...], bool] = {}
_lost_seconds = 0.0  # that a GPU would have saved, had CUDA been started
_is_gpu_missing = False


class _Estimate(NamedTuple):
    """In seconds."""

    cpu: float
    upload: float  # the CPU reads the same data in place, and the results take both targets as long
    gpu: float

    @property
    def is_hopeless(self) -> bool:
        return _CPU_MODEL_ERROR * self.cpu < _TRIP_SECONDS + self.upload


def is_always_on_cpu(batch: Batch, values: Sequence[Any]) -> bool:
    """Whatever the scalars' values."""
    return batch.points < _FEWEST_POINTS or (not batch.has_loops and _estimate(batch, values, 1).is_hopeless)


def choose_gpu(
    batch: Batch, values: Sequence[Any], repeats: float, run: Callable[[Gpu | None, Sequence[Any]], object]
) -> Gpu | None:
    """None for the CPU. `run` evaluates other values of the same kinds on a target."""
    global _lost_seconds, _is_gpu_missing
    if batch.points < _FEWEST_POINTS or _is_gpu_missing or driver.process.is_forked:
        return None
    if (estimate := _estimate(batch, values, repeats)).is_hopeless:
        return None
    if not is_open(0):
        _lost_seconds += max(estimate.cpu - estimate.gpu, 0)
        if _lost_seconds < _START_SECONDS:
            return None
    try:
        gpu = open_gpu(0)
    except AlkajitError:
        _is_gpu_missing = True
        return None
    sizes = (round(2 * math.log2(size)) for size in (batch.points, estimate.cpu, estimate.gpu))
    key = batch.main.digest, batch.dtype, *sizes
    if (choice := _choices.get(key)) is None:
        if len(_choices) >= _MOST_CHOICES:
            _choices.clear()
        choice = _choices.setdefault(key, _gpu_wins(gpu, batch, values, estimate, run))
    return gpu if choice else None


def _estimate(batch: Batch, values: Sequence[Any], repeats: float) -> _Estimate:
    program = batch.main.program
    per_point = cpu_target().arithmetic_seconds(program, batch.dtype) * max(repeats, 1) / thread_count()
    arrays = (values[argument] for argument in batch.read_arguments)
    sent = sum(without_repeats(array).nbytes for array in arrays if isinstance(array, np.ndarray))
    moved = sent + sum(form.nbytes for form in batch.results)
    rate = min(_BUS_BYTES_PER_SECOND, _LANE_BYTES_PER_SECOND * lane_count())
    gpu = _TRIP_SECONDS + max(moved / rate, batch.points * arithmetic_seconds(program, repeats))
    return _Estimate(batch.points * per_point, sent / rate, gpu)


def _gpu_wins(
    gpu: Gpu,
    batch: Batch,
    values: Sequence[Any],
    estimate: _Estimate,
    run: Callable[[Gpu | None, Sequence[Any]], object],
) -> bool:
    def seconds_per_point(place: Gpu | None, most_points: float) -> float:
        box = next(boxes(batch.shape, lambda shape: math.prod(shape) <= most_points))
        sample = cut_values(values, batch.views, box)
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times[1:]) < _TIMINGS * _SAMPLE_SECONDS:
            start = time.perf_counter()
            run(place, sample)
            times.append(time.perf_counter() - start)
        return min(times) / points_in(box)

    gpu_points = max(_FEWEST_SAMPLED_POINTS, batch.points * _SAMPLE_SECONDS / estimate.gpu)
    cpu_points = max(_FEWEST_POINTS, min(gpu_points, batch.points * _SAMPLE_SECONDS / estimate.cpu))
    with progress.reporting(False):
        try:
            on_gpu = seconds_per_point(gpu, gpu_points)
        except AlkajitError:  # its memory is full, say
            return False
        return _LEAD_NEEDED * on_gpu < seconds_per_point(None, cpu_points)
