"""Carries out calls whose arrays are all the host's: on the CPU, or through a GPU."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import AlkajitError
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.chunks import Chunk
from alkajit.runtime.cpu.target import HostAllocator, cpu_target
from alkajit.runtime.cuda.device import Gpu
from .call import Call, word_for
from .fast_path import Shortcut
from .pipeline import Pipeline
from .placement import FEWEST_POINTS, Placement
from .reducing_pipeline import ReducingPipeline


class HostRunner:
    """For one batch. It keeps none of the values, and the results are ready on return."""

    def __init__(self, batch: CallPlan, values: Sequence[Any], may_choose: bool = False) -> None:
        self._batch = batch
        self._allocate = HostAllocator(batch.results)
        self._placement = Placement(batch, values) if may_choose and batch.points >= FEWEST_POINTS else None
        self._pipelines: dict[Gpu, Pipeline] = {}

    def run(self, call: Call, gpu: Gpu | None) -> list[Any]:
        words = list(map(word_for, call.values))
        repeats = self._batch.repeats(words)

        def evaluate(place: Gpu | None) -> list[Any]:
            return list(map(call.adapter.from_host, self._evaluate(place, call.values, repeats)))

        if self._placement and not self._placement.stays_on_cpu(repeats):
            gpu = self._placement.choose(repeats, functools.partial(self._trial, call.values, repeats))
            if gpu and call.outs is None:
                with contextlib.suppress(AlkajitError):  # another library may have filled the GPU since
                    return evaluate(gpu)
                gpu = None
        if call.outs is None:
            return evaluate(gpu)
        results, indirect = call.destinations(self._batch, words, lambda forms: HostAllocator(forms)([]))
        self._fill(gpu, call.values, results, repeats)
        for out, result in indirect:
            np.copyto(out, result)
        return []

    def shortcut(self) -> Shortcut:
        """For NumPy's arrays on the CPU."""
        batch, allocate, placement = self._batch, self._allocate, self._placement
        has_scalars = any(not form.shape for form in batch.results)
        run = batch.on(cpu_target())

        def shortcut(
            given: Sequence[Any], outs: list[Any] | None, words: list[Any], stream: Any
        ) -> list[Any] | None:
            if stream is not None or (outs is not None and not batch.overlaps_on_host.is_clear(words)):
                return None
            if placement and not placement.stays_on_cpu(batch.repeats(words)):
                return None
            results = allocate(words) if outs is None else outs
            run(words, 0)
            return [array if array.ndim else array[()] for array in results] if has_scalars else results

        return shortcut

    def _evaluate(self, gpu: Gpu | None, values: Sequence[Any], repeats: float) -> list[NDArray[Any]]:
        results = self._allocate([], touches_pages=gpu is not None)
        self._fill(gpu, values, results, repeats)
        return results

    def _fill(
        self, gpu: Gpu | None, values: Sequence[Any], results: Sequence[NDArray[Any]], repeats: float
    ) -> None:
        if gpu is None or (self._batch.reduction and not self._batch.points):
            self._batch.on(cpu_target())(list(map(word_for, (*values, *results))), 0)
        elif any(result.size for result in results):
            if gpu not in self._pipelines:
                kind = ReducingPipeline if self._batch.reduction else Pipeline
                self._pipelines[gpu] = kind(gpu, self._batch, values)
            self._pipelines[gpu].run(values, results, repeats)

    def _trial(
        self, values: Sequence[Any], repeats: float, gpu: Gpu | None, box: Chunk
    ) -> Callable[[], object]:
        sample = self._batch.cut(values, box)
        runner = HostRunner(self._batch.with_values(sample), sample)
        return lambda: runner._evaluate(gpu, sample, repeats)
