"""Binds a whole call: its host checks, its prologues and its main kernel."""

import math
from typing import NamedTuple

from alkajit.codegen.results import element_dtype
from alkajit.planning.aliasing import Overlaps
from alkajit.planning.call_plan import USUAL, CallPlan, Regime
from alkajit.planning.hoisted import HoistedPrograms
from alkajit.planning.loop_estimate import LoopEstimate
from alkajit.planning.optimize_options import ScalarRegime
from alkajit.planning.tiers import compiling_at_once
from alkajit.runtime.layout import ResultStrides
from alkajit.runtime.queues import Queue
from alkajit.runtime.target import LaunchArgs, Target
from alkajit.support import progress
from alkajit.support.attributes import cached_property
from alkajit.support.lru import LruCache
from .fills import bind_fills
from .host_prologue import bind_host_prologue
from .launch import Bound, Elementwise, bind_elementwise
from .reduction import bind_reduction

_MAX_RESULT_LAYOUTS = 16

# For the main kernel: the launch arguments with the prologues' outputs, its trip count, and scratch to keep.
Prepared = tuple[LaunchArgs, float, list[object]]


class PrologueKernel(NamedTuple):
    """A bound prologue that writes so many arrays, `pitch` bytes apart, to scratch memory."""

    launch: Bound
    estimate: LoopEstimate
    pitch: int
    arrays: int
    shares: int


class Prologues:
    """The host checks and the prologues that precede a call's main kernel, bound to a target."""

    def __init__(self, plan: CallPlan, programs: HoistedPrograms, target: Target) -> None:
        self.on_host = bind_host_prologue(programs)
        self.kernels: list[PrologueKernel] = []
        derived = plan.specialization.derived
        for hashed, shape, first, results, shares in programs.on_target:
            itemsize = max(element_dtype(result, plan.dtype).itemsize * result.entries for result in results)
            launch = bind_elementwise(target, programs, hashed, results, shape, first)
            estimate, pitch = derived(LoopEstimate, hashed), math.prod(shape) * itemsize
            self.kernels.append(PrologueKernel(launch, estimate, pitch, len(results), shares))
        self._plan, self._target = plan, target
        self._regime = Regime(programs.regime, programs.long_sums)
        self._main_estimate = derived(LoopEstimate, programs.main)

    def run(self, args: LaunchArgs, queue: Queue) -> Prepared | Regime:
        """Run them. If the programs are not right for the scalars, return their regime, and run no kernel."""
        counts, owners = self._plan.run_host_checks(args), []
        if counts and (long_sums := self._plan.long_sums(counts)) != self._regime.long_sums:
            return self._regime._replace(long_sums=long_sums)
        if self.on_host:
            if isinstance(values := self.on_host(args), ScalarRegime):
                return self._regime._replace(scalars=values)
            args = args + values
        for launch, estimate, pitch, count, shares in self.kernels:
            nbytes = pitch * count
            owner, address = self._target.scratch(nbytes, queue)
            owners.append(owner)
            args = [*args, *range(address, address + nbytes, pitch)]
            progress.unreported(launch.run, args, queue, estimate(counts, shares))
        return args, self._main_estimate(counts), owners


class Stages(NamedTuple):
    """The bound parts of a call."""

    prologues: Prologues | None
    fills: list[Elementwise]  # of the results that omit their zeros
    main: Bound


class Executable:
    """A plan and the strides of its results, bound to each target on which it is asked to run."""

    def __init__(self, plan: CallPlan, strides: ResultStrides = ()) -> None:
        self.plan = plan
        self.strides = strides
        self.bound: dict[Target, Bound] = {}
        self._stages: dict[Target, Stages] = {}
        self._resizable: dict[Target, Stages] = {}  # the first that were bound, for this shape or another

    def on(self, target: Target) -> Bound:
        if not (bound := self.bound.get(target)):
            bound = self.bound.setdefault(target, self._whole(target))
        return bound

    def stages(self, target: Target) -> Stages:
        """The kernels that a call runs on a target, if its scalars are usual."""
        if stages := self._stages.get(target):
            return stages
        plan = self.plan
        if not (other := self._resizable.get(target)):
            stages = _bind(plan, self.strides, target, USUAL)
        else:
            if isinstance(other.main, Elementwise):
                main: Bound = other.main.resized(plan.points)
            else:
                main = _bind_main(plan, self.strides, target, USUAL)
            stages = Stages(other.prologues, bind_fills(plan, self.strides, target), main)
        self._resizable.setdefault(target, stages)
        return self._stages.setdefault(target, stages)

    def resized(self, shape: tuple[int, ...]) -> "Executable":
        """The executable for a flat layout that differs only in its shape. The results must be contiguous."""
        if shape == self.plan.shape:
            return self
        other = type(self)(self.plan.resized(shape))
        other._resizable = self._resizable
        return other

    def compile(self, target: Target, args: LaunchArgs) -> None:
        """Compile every kernel that a call with these scalars launches, and run none."""
        self.on(target)
        with compiling_at_once():  # its kernels are those of all other bindings too
            _bind(self.plan, self.strides, target, regime_for(self.plan, args))

    def with_strides(self, strides: ResultStrides) -> "Executable":
        """The executable of the same plan for results with other strides. A reduction has none."""
        if strides == self.strides:
            return self
        return self._others.get_or_create(strides, lambda: type(self)(self.plan, strides))

    def _whole(self, target: Target) -> Bound:
        return _joined(self.plan, self.strides, target, self.stages(target))

    @cached_property
    def overlaps_on_gpu(self) -> Overlaps:
        return self.plan.overlaps(self.strides, on_gpu=True)

    @cached_property
    def overlaps_on_host(self) -> Overlaps:
        return self.plan.overlaps(self.strides, on_gpu=False)

    @cached_property
    def _others(self) -> "LruCache[Executable]":
        return LruCache(_MAX_RESULT_LAYOUTS)


def regime_for(plan: CallPlan, args: LaunchArgs) -> Regime:
    """Find the regime of the scalars in `args`, which need no result addresses."""
    regime = Regime(long_sums=plan.long_sums(plan.run_host_checks(args)))
    args = [*args, *[0] * len(plan.results)]
    while prologue := bind_host_prologue(plan.for_regime(regime)[0]):
        if not isinstance(found := prologue(args), ScalarRegime):
            break
        regime = regime._replace(scalars=found)
    return regime


def bind_prologues(plan: CallPlan, programs: HoistedPrograms, target: Target) -> Prologues | None:
    """Bind the host checks and the prologues that precede a call's main kernel. None if there are none."""
    has_host_work = plan.specialization.routine.host_checks or programs.has_host_prologue
    return Prologues(plan, programs, target) if has_host_work or programs.on_target else None


def _bind(plan: CallPlan, strides: ResultStrides, target: Target, regime: Regime) -> Stages:
    main = _bind_main(plan, strides, target, regime)
    prologues = bind_prologues(plan, plan.for_regime(regime)[0], target)
    return Stages(prologues, bind_fills(plan, strides, target), main)


def _bind_main(plan: CallPlan, strides: ResultStrides, target: Target, regime: Regime) -> Bound:
    results, first_result = plan.specialization.routine.results, len(plan.views)
    programs, reduction = plan.for_regime(regime)
    if reduction:
        return bind_reduction(target, reduction, first_result)
    return bind_elementwise(target, programs, programs.main, results, plan.shape, first_result, strides)


def _after(fills: list[Elementwise], main: Bound) -> Bound:
    def run(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        for fill in fills:
            progress.unreported(fill.run, args, queue, 1)
        main.run(args, queue, trip_count)

    return Bound(run)


def _joined(plan: CallPlan, strides: ResultStrides, target: Target, stages: Stages) -> Bound:
    """Join the stages into a whole call, which binds others if its scalars are of another regime."""
    prologues, fills, main = stages
    main = _after(fills, main) if fills else main
    if not prologues:
        return main
    prepare, others = prologues.run, dict[Regime, Bound]()

    def run(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        if not isinstance(prepared := prepare(args, queue), Regime):
            return main.run(prepared[0], queue, prepared[1])
        return bound_for(prepared).run(args, queue)

    def bound_for(regime: Regime) -> Bound:
        if regime not in others:
            others[regime] = _joined(plan, strides, target, _bind(plan, strides, target, regime))
        return others[regime]

    on_host = prologues.on_host
    if not on_host or prologues.kernels or plan.specialization.routine.host_checks:
        return Bound(run)

    def run_after_host(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        """The same with fewer steps, for a call that has only work on its scalars."""
        if isinstance(values := on_host(args), list):
            return main.run(args + values, queue)
        return bound_for(Regime(values)).run(args, queue)

    return Bound(run_after_host)
