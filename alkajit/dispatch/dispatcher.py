"""Runs one function on any target, and keeps what that took for the next call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.arrays import adapter_of
from alkajit.arrays.adapter import StreamOrderedAdapter
from alkajit.errors import ArgumentTypeError, ArgumentValueError
from alkajit.integrations.registry import call_wrapped
from alkajit.ir.routine import Routine
from alkajit.optimize import Search
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.specialization import Specialization
from alkajit.runtime.cache import get_or_create, keep
from alkajit.runtime.cpu.scalar_call import PointCall, point_call
from alkajit.runtime.cpu.target import cpu_target
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.values import FLOAT64, SCALARS, is_complex
from alkajit.support import fenv
from . import fast_path, on_device
from .call import Call, is_direct, launch_arg
from .fast_path import Shortcut
from .on_host import HostRunner

_Arrays = list[tuple[Any, Any]]  # each as it was given, and as it was read

_LAYOUTS_KEPT = 64
_SCALAR_TYPES = {float, *fast_path.SCALAR_GLANCES}


class Dispatcher:
    """`lower` gets the numbers of the complex arguments. `device` is "auto", "cpu", "cuda" or an ordinal."""

    def __init__(
        self,
        lower: Callable[[frozenset[int]], Routine],
        names: Sequence[str],
        device: str | int,
        dtype: np.dtype[Any] | None,
        math: str,
        search: Search,
        reduction: Reduction | None = None,
    ) -> None:
        self._lower = lower
        self._names = names
        self._device = device
        self.dtype = dtype
        self._math = math
        self._search = search
        self._reduction = reduction
        self._specializations: dict[frozenset[int], Specialization] = {}
        self._plans: dict[object, CallPlan] = {}
        self._host_runners: dict[object, HostRunner] = {}
        self._shortcuts: dict[object, Shortcut] = {}
        self._glances = dict(fast_path.SCALAR_GLANCES)
        self.point: PointCall | None = None  # quicker than `run`, once that has seen scalars

    def reducing(self, reduction: Reduction | None) -> "Dispatcher":
        """One that shares its programs and kernels."""
        other = Dispatcher(
            self._lower, self._names, self._device, self.dtype, self._math, self._search, reduction
        )
        other._specializations = self._specializations
        return other

    def specialization(self, complex_arguments: frozenset[int]) -> Specialization:
        return get_or_create(
            self._specializations,
            complex_arguments,
            lambda: Specialization(self._lower(complex_arguments), self._math, self._search),
        )

    def run(
        self,
        values: Sequence[Any],
        outs: list[Any] | None = None,
        out_names: Sequence[str] = (),
        stream: Any = None,
        function: Any = None,
    ) -> list[Any]:
        """One array per result, or a scalar on the host if it has no axes. With `outs`, ignore the list.

        Without the `function` that this belongs to, values that a library wraps are refused.
        """
        if fenv.are_flushed():
            with fenv.kept():
                return self.run(values, outs, out_names, stream, function)
        given = values if outs is None else (*values, *outs)
        key, args = self._glance(given)
        shortcut = self._shortcuts.get(key)
        if shortcut and (results := shortcut(given, outs, args, stream)) is not None:
            return results
        if (
            function
            and (results := call_wrapped(function, values, outs is not None, stream is not None)) is not None
        ):
            return results
        call, gpu, plan = self.read(values, outs, out_names, stream)
        if gpu and call.places:
            results = on_device.run(call, gpu, plan, self._plan)
        else:
            results = self._host_runner(plan, call).run(call, gpu)
        call.note_writes()
        if not shortcut:
            self._add_shortcut(given, call, plan, gpu)
        return results

    def read(
        self,
        values: Sequence[Any],
        outs: list[Any] | None,
        out_names: Sequence[str],
        stream: Any,
        dtypes: Sequence[np.dtype[Any] | None] = (),
    ) -> tuple[Call, Gpu | None, CallPlan]:
        """Check a call. It gets a GPU only if it must run there. Its arrays must have the `dtypes`."""
        call = Call(self._names, values, out_names, outs, stream)
        for name, value, dtype in zip(self._names, call.values, dtypes, strict=False):
            if dtype is not None and not isinstance(value, SCALARS) and value.dtype != dtype:
                raise ArgumentTypeError(
                    f"{name} has dtype {value.dtype}, but had {dtype} when the call was recorded",
                    "Convert it, or capture another graph.",
                )
        gpu = self._required_gpu(call.places)
        plan = self._plan(call.values)
        call.check_outs(plan)
        return call, gpu, plan

    def describe(self, values: Sequence[Any]) -> tuple[CallPlan, list[Any]]:
        """A call's batch and words, on whatever device it would run."""
        call = Call(self._names, values, (), None, None)
        plan, args = self._plan(call.values), list(map(launch_arg, call.values))
        plan.trip_count(args)
        return plan, args

    def _glance(self, values: Sequence[Any]) -> tuple[object, list[Any]]:
        keys: list[object] = []
        args = []
        try:
            for value in values:
                if type(value) is float:
                    key, word = None, value
                else:
                    key, word = self._glances[type(value)](value)
                keys.append(key)
                args.append(word)
        except Exception:  # a type without a glance, or a fault that reading it will name
            return None, args
        return tuple(keys), args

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

    def _plan(self, values: Sequence[Any]) -> CallPlan:
        key = tuple(
            [type(one) if isinstance(one, SCALARS) else (one.dtype, one.shape, one.strides) for one in values]
        )
        if plan := self._plans.get(key):
            return plan
        specialization = self.specialization(
            frozenset(number for number, value in enumerate(values) if is_complex(value))
        )
        plan = CallPlan(specialization, self._names, values, self.dtype, self._reduction)
        return keep(self._plans, key, plan, _LAYOUTS_KEPT)

    def _host_runner(self, plan: CallPlan, call: Call) -> HostRunner:
        if runner := self._host_runners.get(plan):
            return runner
        runner = HostRunner(plan, call.values, self._device == "auto")
        return keep(self._host_runners, plan, runner, _LAYOUTS_KEPT)

    def _add_shortcut(self, given: Sequence[Any], call: Call, plan: CallPlan, gpu: Gpu | None) -> None:
        """If a glance at the values tells all that reading them did."""
        read = [*call.values, *(call.outs or ())]
        arrays = [pair for pair in zip(given, read, strict=True) if type(pair[0]) not in _SCALAR_TYPES]
        if not all(map(is_direct, call.outs or ())):
            return
        shortcut = (
            self._gpu_shortcut(arrays, call, plan, gpu) if gpu else self._cpu_shortcut(arrays, call, plan)
        )
        if shortcut and (key := self._glance(given)[0]) is not None:
            keep(self._shortcuts, key, shortcut, _LAYOUTS_KEPT)

    def _cpu_shortcut(self, arrays: _Arrays, call: Call, plan: CallPlan) -> Shortcut | None:
        is_plain = all(value is array and type(value) is np.ndarray for value, array in arrays)
        if not is_plain or not plan.has_run_on(cpu_target()):  # it would compile a kernel that is not used
            return None
        is_float = plan.dtype == FLOAT64 and not any(map(is_complex, call.values))
        if not arrays and is_float and not self._reduction:
            self.point = point_call(plan.specialization.routine, plan.main, len(call.values))
        self._glances[np.ndarray] = fast_path.glance_at_numpy
        return self._host_runner(plan, call).shortcut()

    def _gpu_shortcut(self, arrays: _Arrays, call: Call, plan: CallPlan, gpu: Gpu) -> Shortcut | None:
        if not call.places or not isinstance(adapter := call.adapter, StreamOrderedAdapter):
            return None
        for value, view in arrays:
            is_its_own = adapter_of(value) is adapter and isinstance(view, GpuView)
            if not is_its_own or not adapter.supports_fast_path(value, view):
                return None
            self._glances[type(value)] = adapter.dispatch_key
        return on_device.shortcut(plan, gpu, adapter, sum(view.memory.nbytes for _, view in arrays))
