"""Carries out calls whose arrays are all the host's: on the CPU, or through a GPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from alkajit.errors import AlkajitError
from alkajit.planning.binding.executable import Executable
from alkajit.planning.tiers import compiling_at_once
from alkajit.runtime.chunks import Chunk
from alkajit.runtime.cpu.target import HostAllocator, cpu_target
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.layout import ResultStrides, strides_of
from alkajit.support import lazy
from .call import Call, launch_arg
from .placement import MIN_POINTS, Placement, most_points_on_cpu

if TYPE_CHECKING:
    from . import on_device, pipeline, reducing_pipeline
else:
    on_device = lazy.module(".on_device", __package__)
    pipeline = lazy.module(".pipeline", __package__)
    reducing_pipeline = lazy.module(".reducing_pipeline", __package__)

_allocator = functools.lru_cache(32)(HostAllocator)  # many functions have results of the same shapes


class HostRunner:
    """Runs one plan on host arrays. It keeps none of the values, and the results are ready on return."""

    def __init__(self, executable: Executable, may_choose: bool = False) -> None:
        self._executable, self._may_choose = executable, may_choose
        self._plan = plan = executable.plan
        self.allocate = _allocator(tuple(plan.results))
        self.placement = Placement(plan) if may_choose and plan.points >= MIN_POINTS else None
        self._pipelines: dict[tuple[Gpu, ResultStrides], pipeline.Pipeline] = {}
        self._on_copies: Executable | None = None

    def for_executable(self, executable: Executable) -> "HostRunner":
        """A runner like this one for an executable that may have another plan."""
        return self if executable.plan is self._plan else HostRunner(executable, self._may_choose)

    def most_points_on_cpu(self, trip_count: float) -> float:
        """The number of points up to which calls like this plan's always run on the CPU."""
        return most_points_on_cpu(self._plan, trip_count) if self._may_choose else math.inf

    def run(self, call: Call, gpu: Gpu | None) -> list[Any]:
        args = list(map(launch_arg, call.values))
        if not gpu and not self.placement and call.outs is None:  # the usual case, in fewer steps
            results = self.allocate(args)
            self._executable.on(cpu_target()).run(args, 0)
            return list(map(call.adapter.from_host, results))
        trip_count = self._plan.trip_count(args)

        def evaluate(place: Gpu | None) -> list[Any]:
            return list(map(call.adapter.from_host, self._evaluate(place, call.values, trip_count)))

        if self.placement and not self.placement.stays_on_cpu(trip_count):
            gpu = self.placement.choose(trip_count, functools.partial(self._trial, call.values, trip_count))
            if gpu and call.outs is None:
                with contextlib.suppress(AlkajitError):  # another library may have filled the GPU since
                    return evaluate(gpu)
                gpu = None
        if call.outs is None:
            return evaluate(gpu)
        results, indirect = call.destinations(self._executable, args, lambda specs: HostAllocator(specs)([]))
        self._fill(gpu, call.values, results, trip_count)
        for out, result in indirect:
            np.copyto(out, result)
        return []

    def compile(self, call: Call, gpu: Gpu | None, strides: ResultStrides) -> None:
        """Choose the target for a call, compile its kernels there, and run none."""
        args = list(map(launch_arg, call.values))
        trip_count = self._plan.trip_count(args)
        with compiling_at_once():
            if self.placement and not self.placement.stays_on_cpu(trip_count):
                gpu = self.placement.choose(
                    trip_count, functools.partial(self._trial, call.values, trip_count)
                )
        if gpu and self._plan.specialization.routine.has_table_results:
            on_device.compile(call, gpu, (), self._uploaded)
        elif gpu and self._plan.points:
            results: list[Any] = call.outs or self.allocate([])  # to be cut into chunks; no page is touched
            self._pipeline(gpu, call.values, strides).compile(call.values, results, args)
        else:
            self._executable.with_strides(strides).compile(cpu_target(), args)

    def _evaluate(self, gpu: Gpu | None, values: Sequence[Any], trip_count: float) -> list[NDArray[Any]]:
        results = self.allocate([], touches_pages=gpu is not None)
        self._fill(gpu, values, results, trip_count)
        return results

    def _fill(
        self, gpu: Gpu | None, values: Sequence[Any], results: Sequence[NDArray[Any]], trip_count: float
    ) -> None:
        strides = strides_of(results)
        if gpu is None or (self._plan.reduction and not self._plan.points):
            self._executable.with_strides(strides).on(cpu_target()).run(
                list(map(launch_arg, (*values, *results))), 0
            )
        elif self._plan.specialization.routine.has_table_results:  # which has its own chunks
            on_device.run_on_copies(gpu, values, results, self._uploaded)
        elif any(result.size for result in results):
            self._pipeline(gpu, values, strides).run(values, results, trip_count)

    def _uploaded(self, values: Sequence[Any]) -> Executable:
        """The executable for the values' copies on a GPU."""
        self._on_copies = self._on_copies or type(self._executable)(self._plan.with_values(values))
        return self._on_copies

    def _pipeline(self, gpu: Gpu, values: Sequence[Any], strides: ResultStrides) -> "pipeline.Pipeline":
        if (gpu, strides) not in self._pipelines:
            kind = reducing_pipeline.ReducingPipeline if self._plan.reduction else pipeline.Pipeline
            self._pipelines[gpu, strides] = kind(gpu, self._plan, values)
        return self._pipelines[gpu, strides]

    def _trial(
        self, values: Sequence[Any], trip_count: float, gpu: Gpu | None, chunk: Chunk
    ) -> Callable[[], object]:
        sample = self._plan.cut(values, chunk)
        runner = HostRunner(Executable(self._plan.with_values(sample)))
        return lambda: runner._evaluate(gpu, sample, trip_count)
