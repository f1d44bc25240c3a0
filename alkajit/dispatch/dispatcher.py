"""Takes a call from its values to its results: by a fast path if one applies, or else by the slow path."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from alkajit.errors import ArgumentValueError
from alkajit.planning.binding.executable import Executable
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.flat_layouts import Shape, without_shape
from alkajit.planning.specialization import Specialization, Specializer
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.layout import ResultStrides, strides_of
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.values import SCALARS, is_complex
from alkajit.support import fenv, lazy
from alkajit.support.attributes import cached_property
from alkajit.support.lru import LruCache
from . import dry_run
from .call import Call, launch_arg
from .fast_path import LAYOUTS_KEPT, FastPaths
from .on_host import HostRunner

if TYPE_CHECKING:
    from alkajit.planning.binding import scatter
    from . import on_device
else:
    scatter = lazy.module("alkajit.planning.binding.scatter")
    on_device = lazy.module(".on_device", __package__)


class Dispatcher:
    """Runs one function on plain arrays and scalars, and caches a plan for each kind of layout.

    `device` is "auto", "cpu", "cuda" or an ordinal. Without a `dtype`, the values choose the precision.
    """

    def __init__(
        self,
        specialization: Specializer,
        names: Sequence[str],
        device: str | int,
        dtype: np.dtype[Any] | None,
        reduction: Reduction | None = None,
    ) -> None:
        self.specialization = specialization
        self.names = names
        self.dtype = dtype
        self.tables = specialization(frozenset()).routine.tables
        self._scatters = specialization(frozenset()).routine.has_table_results
        self.fast_paths = FastPaths(len(names), self.tables)
        self._device, self._has_run = device, False
        self.reduction = reduction
        self._first: tuple[list[Any], Executable] | None = None  # most functions see no other layout
        self._resized: LruCache[Executable] = LruCache(LAYOUTS_KEPT)
        self._host_runners: LruCache[HostRunner] = LruCache(LAYOUTS_KEPT)

    def reducing(self, reduction: Reduction | None) -> "Dispatcher":
        """A dispatcher for another reduction of the function. The two share their programs and kernels."""
        return Dispatcher(self.specialization, self.names, self._device, self.dtype, reduction)

    def run(
        self,
        values: Sequence[Any],
        outs: list[Any] | None = None,
        out_names: Sequence[str] = (),
        stream: Any = None,
    ) -> list[Any]:
        """Run a call, and return an array for each result, or a scalar for one on the host without axes.

        With `outs`, the results go there, and the returned list means nothing.
        """
        results = None if dry_run.is_on() else self.fast_paths.call(values, outs, stream)
        return self.slow_path(values, outs, out_names, stream) if results is None else results

    def slow_path(
        self, values: Sequence[Any], outs: list[Any] | None, out_names: Sequence[str], stream: Any
    ) -> list[Any]:
        """Check, plan, bind and run a call, and install a fast path for later ones like it."""
        if fenv.are_flushed():
            with fenv.kept():
                return self.slow_path(values, outs, out_names, stream)
        call = Call(self.names, values, out_names, outs, stream)
        (gpu, executable), given = self.prepare(call), [*values, *(outs or ())]
        if dry_run.is_on():
            self._compile(call, gpu, executable)
            self.fast_paths.install(given, call, executable, gpu or self.host_runner(executable))
            raise dry_run.Finished
        place: Gpu | HostRunner
        # Most functions are called once. On a GPU a second slow call costs more than installing does.
        is_kept = self._has_run or gpu is not None
        if gpu and call.places:
            place, results = gpu, on_device.run(call, gpu, executable, self._executable)
        else:
            runner = self.host_runner(executable) if is_kept else self._new_runner(executable)
            place, results = gpu or runner, runner.run(call, gpu)
        call.note_writes()
        if is_kept:
            self.fast_paths.install(given, call, executable, place)
        self._has_run = True
        return results

    def prepare(self, call: Call) -> tuple[Gpu | None, Executable]:
        """Return the GPU on which the call must run, if any, and its executable. Also validate `out`."""
        gpu = self._required_gpu(call.places)
        executable = self._executable(call.values)
        call.check_outs(executable.plan)
        return gpu, executable

    def host_runner(self, executable: Executable) -> HostRunner:
        return self._host_runners.get_or_create(executable, lambda: self._new_runner(executable))

    def plan(self, values: Sequence[Any]) -> CallPlan:
        """Plan a call on values that have been read."""
        kind = scatter.ScatterPlan if self._scatters else CallPlan
        return kind(self.specialization_for(values), self.names, values, self.dtype, self.reduction)

    def specialization_for(self, values: Sequence[Any]) -> Specialization:
        return self.specialization(frozenset(itertools.compress(itertools.count(), map(is_complex, values))))

    def _new_executable(self, values: Sequence[Any]) -> Executable:
        return (scatter.ScatterExecutable if self._scatters else Executable)(self.plan(values))

    def _new_runner(self, executable: Executable) -> HostRunner:
        return HostRunner(executable, may_choose=self._device == "auto" and not self._scatters)

    def _compile(self, call: Call, gpu: Gpu | None, executable: Executable) -> None:
        strides: ResultStrides = ()
        if call.outs is not None:
            args = list(map(launch_arg, call.values))
            strides = strides_of(call.destinations(executable, args, dry_run.layouts_of)[0])
        if gpu and call.places:
            on_device.compile(call, gpu, strides, self._executable)
        else:
            self.host_runner(executable).compile(call, gpu, strides)

    def _executable(self, values: Sequence[Any]) -> Executable:
        layouts = [
            type(one) if isinstance(one, SCALARS) else (one.dtype, one.shape, one.strides) for one in values
        ]
        if not self._first:
            executable = self._new_executable(values)
            self._first = self._first or (layouts, executable)  # another thread may have been quicker
        if layouts == self._first[0]:
            return self._first[1]
        key, shape = self._key_and_shape(layouts)
        first = self._executables.get_or_create(key, lambda: self._new_executable(values))
        if shape is None or shape == first.plan.shape:
            return first
        return self._resized.get_or_create((first, shape), lambda: first.resized(shape))

    @cached_property
    def _executables(self) -> LruCache[Executable]:
        assert self._first
        executables, (layouts, first) = LruCache[Executable](LAYOUTS_KEPT), self._first
        executables.entry(self._key_and_shape(layouts)[0]).append(first)
        return executables

    def _key_and_shape(self, layouts: list[Any]) -> tuple[object, Shape | None]:
        """The key of the layouts' plan, and their shape if other sizes share that plan."""
        return without_shape(layouts, self.tables) or (tuple(layouts), None)

    def _required_gpu(self, places: dict[Gpu, str]) -> Gpu | None:
        if not places:
            is_forced = self._device not in ("auto", "cpu")
            return open_gpu(self._device if isinstance(self._device, int) else 0) if is_forced else None
        gpu = next(iter(places))
        if len(places) == 1 and self._device in ("auto", "cuda", gpu.ordinal):
            return gpu
        found = " and ".join(f"{name} is on GPU {place.ordinal}" for place, name in places.items())
        wanted = f"cuda:{self._device}" if isinstance(self._device, int) else self._device
        raise ArgumentValueError(
            f"{found}, with device={wanted!r}", "Move the arrays to one device, and name that device or none."
        )
