"""Plans and runs a call that has gradients by whole tables.

An ordinary call gives the other results, and the gradients are the totals of a scatter-add. But where it
costs less, one ordinary call gives all the results, by comparing each look-up with each entry.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.elements import FLOAT64
from alkajit.ir import Constant
from alkajit.ir.constants import counting_limit
from alkajit.ir.routine import Element
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.specialization import Specialization
from alkajit.planning.tiers import compiling_at_once
from alkajit.runtime.chunks import Chunk, chunks_of, shape_of
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.queues import Queue
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.scatter import ScatterAdd, load_kernels, may_wait, terms_at_once
from alkajit.runtime.target import LaunchArgs, Target
from alkajit.runtime.values import SCALARS
from alkajit.support.attributes import cached_property
from .executable import Executable
from .launch import Bound
from .scatter_costs import is_comparing_cheaper
from .scatter_terms import LoopNest, Shape, Workspace, rows_of

_MAX_CAPTURED_BINS = 4096  # that are compared because a call cannot wait. More would hardly compile.


class ScatterPlan(CallPlan):
    """The plan of such a call. Without a reduction it sums over no axes, so its results are contiguous."""

    def __init__(
        self,
        specialization: Specialization,
        names: Sequence[str],
        values: Sequence[Any],
        dtype: np.dtype[Any] | None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(specialization, names, values, dtype, reduction or Reduction("sum", ()))
        routine = specialization.routine
        self.scalars = {n: type(value)(0) for n, value in enumerate(values) if isinstance(value, SCALARS)}
        self.read_arguments |= {source.argument for source in routine.sources}

    def extents(self, table: int | None) -> Shape:
        """The shape of an argument's indexed axes. It is empty for None."""
        view = None if table is None else self.views[table]
        return tuple([extent for extent, _ in view.indexed_axes]) if view else ()

    def by_entries(self) -> CallPlan:
        """Plan the same call with an output for each entry. Its results have the same layout."""
        extents = tuple(map(self.extents, range(len(self.views))))
        values = [view.whole if view else self.scalars[number] for number, view in enumerate(self.views)]
        reduction = self.reduction if self.axes.reduced_axes else None
        return CallPlan(self.specialization.by_entries(extents), self.names, values, self.dtype, reduction)

    def _result_shapes(self) -> list[ShapeDtype]:
        pairs = zip(self.specialization.routine.results, super()._result_shapes(), strict=True)
        return [ShapeDtype(self.extents(result.table) + shape, dtype) for result, (shape, dtype) in pairs]


class ScatterExecutable(Executable):
    plan: ScatterPlan

    def compile(self, target: Target, args: LaunchArgs) -> None:
        with compiling_at_once():
            _ScatterCall(self.plan, target).compile(args)

    def _whole(self, target: Target) -> Bound:
        return Bound(_ScatterCall(self.plan, target).run)


class _ScatterCall:
    """Runs a plan on a target. The call alone decides which way, so equal calls give equal bits."""

    def __init__(self, plan: ScatterPlan, target: Target) -> None:
        self._plan, self._target = plan, target
        routine, self._width = plan.specialization.routine, 0
        self._tables: list[tuple[int, range, bool]] = []  # launch argument, bins, and whether it is complex
        for number, result in enumerate(routine.results, len(plan.views)):
            if result.table is not None:
                is_complex, start = result.element is Element.COMPLEX, self._width
                self._width += math.prod(plan.extents(result.table)) << is_complex
                self._tables.append((number, range(start, self._width), is_complex))
        self._extents = [float(extent) for one in routine.results for extent in plan.extents(one.table)]
        scalars = plan.scalars | dict(enumerate(self._extents, len(plan.views)))
        self._nests = [
            LoopNest(plan, one, scalars) for one in routine.scatters if plan.points and self._width
        ]
        self._divisor = plan.axes.length if plan.reduction and plan.reduction.name == "mean" else 1
        is_cheaper = functools.partial(is_comparing_cheaper, plan, target, self._width, self._nests)
        self._is_comparing_cheaper = functools.lru_cache(2)(is_cheaper)  # for a guess, and the true counts

    def run(self, args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        plan, target, rows = self._plan, self._target, self._plan.axes.count
        space = self._workspace(args, queue)
        if (trips := self._trip_counts(space, may_run=True)) is None:
            self._by_entries.on(target).run(args, queue)
            return
        offsets, owners = {}, []
        if self._others:
            for number, _, is_complex in self._tables:
                owner, offsets[number] = target.scratch(rows * plan.dtype.itemsize << is_complex, queue)
                owners.append(owner)
            self._others.on(target).run([offsets.get(*pair) for pair in enumerate(args)], queue)
        if not rows or not self._width:
            return
        space = self._widened(space, trips)
        for kept in self._row_chunks():
            regions = [(nest, nest.region(kept, own)) for nest, own in zip(self._nests, trips, strict=True)]
            terms = sum([nest.terms(shape_of(region)) for nest, region in regions])
            totals = ScatterAdd(
                target, queue, (space.dtype, plan.dtype), rows_of(kept, plan), self._width, terms
            )
            for nest, region in regions:
                nest.add(totals, space, region)
            for number, bins, is_complex in self._tables:
                totals.write(args[number], rows, bins, is_complex, self._divisor, offsets.get(number, 0))

    def compile(self, args: LaunchArgs) -> None:
        plan, target = self._plan, self._target
        space = self._workspace(args, 0)
        if (trips := self._trip_counts(space, may_run=False)) is None:
            self._by_entries.compile(target, args)
            return
        if self._others:
            self._others.compile(target, args)
        space = self._widened(space, trips)
        load_kernels(target, space.dtype, plan.dtype)
        for nest, own in zip(self._nests, trips, strict=True):
            nest.compile(space, nest.region(next(self._row_chunks()), own))

    @cached_property
    def _others(self) -> Executable | None:
        """The call that gives the other results, and what is added to all of a table's entries."""
        routine = self._plan.specialization.routine
        has_others = any(result.table is None for result in routine.results) or any(
            routine.program.nodes[output].constant != Constant.of(0) for output in routine.program.outputs
        )
        return Executable(self._plan) if has_others else None

    @cached_property
    def _by_entries(self) -> Executable:
        return Executable(self._plan.by_entries())

    def _workspace(self, args: LaunchArgs, queue: Queue) -> Workspace:
        plan = self._plan
        plan.run_host_checks(args)
        return Workspace(self._target, queue, plan.dtype, args[: len(plan.views)] + self._extents)

    def _trip_counts(self, space: Workspace, may_run: bool) -> list[Shape] | None:
        """Find each nest's trip counts. None if the call should compare entries, and scatter nothing."""
        must_wait = any(nest.must_wait for nest in self._nests)
        if must_wait and not may_wait(self._target) and self._width <= _MAX_CAPTURED_BINS:
            return None
        # A small call is not worth the wait, so a guess comes first.
        for is_exact in (False, True) if must_wait and may_run else (False,):
            trips = [nest.trip_counts(space, is_exact) for nest in self._nests]
            if self._is_comparing_cheaper(tuple(trips)):
                return None
        return trips

    def _widened(self, space: Workspace, trips: Sequence[Shape]) -> Workspace:
        """A workspace whose precision can count the bins and the iterations."""
        if max([self._width, *itertools.chain(*trips)]) < counting_limit(space.dtype):
            return space
        return Workspace(space.target, space.queue, FLOAT64, space.given)

    def _row_chunks(self) -> Iterator[Chunk]:
        most = terms_at_once(self._target)
        return chunks_of(self._plan.axes.shape, lambda shape: math.prod(shape) * self._width <= most)
