"""Plans and runs a call that has gradients by whole tables.

An ordinary call gives the other results. The gradients are the totals of a scatter-add.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.elements import FLOAT64
from alkajit.ir import Constant
from alkajit.ir.constants import counting_limit
from alkajit.ir.routine import Element, Result
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.specialization import Specialization
from alkajit.planning.tiers import compiling_at_once
from alkajit.runtime.chunks import Chunk, chunks_of, shape_of
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.queues import Queue
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.scatter import ScatterAdd, load_kernels, terms_at_once
from alkajit.runtime.target import LaunchArgs, Target
from alkajit.runtime.values import SCALARS
from .executable import Executable
from .launch import Bound
from .scatter_terms import LoopNest, Shape, Workspace, rows_of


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

    def extents(self, result: Result) -> Shape:
        """The shape of the table by which a result differentiates. It is empty for other results."""
        view = None if result.table is None else self.views[result.table]
        return tuple([extent for extent, _ in view.indexed_axes]) if view else ()

    def _result_shapes(self) -> list[ShapeDtype]:
        pairs = zip(self.specialization.routine.results, super()._result_shapes(), strict=True)
        return [ShapeDtype(self.extents(result) + shape, dtype) for result, (shape, dtype) in pairs]


class ScatterExecutable(Executable):
    plan: ScatterPlan

    def compile(self, target: Target, args: LaunchArgs) -> None:
        super().compile(target, args)
        with compiling_at_once():
            _ScatterCall(self.plan, target, None).compile(args)

    def _whole(self, target: Target) -> Bound:
        program = self.plan.specialization.routine.program
        has_others = any(result.table is None for result in self.plan.specialization.routine.results)
        has_others |= any(program.nodes[output].constant != Constant.of(0) for output in program.outputs)
        return Bound(_ScatterCall(self.plan, target, super()._whole(target) if has_others else None).run)


class _ScatterCall:
    """Runs a plan on a target. `others` gives the other results, and what is added to all of a table's."""

    def __init__(self, plan: ScatterPlan, target: Target, others: Bound | None) -> None:
        self._plan, self._target, self._others = plan, target, others
        routine, self._width = plan.specialization.routine, 0
        self._tables: list[tuple[int, range, bool]] = []  # launch argument, bins, and whether it is complex
        for number, result in enumerate(routine.results, len(plan.views)):
            if result.table is not None:
                is_complex, start = result.element is Element.COMPLEX, self._width
                self._width += math.prod(plan.extents(result)) << is_complex
                self._tables.append((number, range(start, self._width), is_complex))
        self._extents = [float(extent) for result in routine.results for extent in plan.extents(result)]
        scalars = plan.scalars | dict(enumerate(self._extents, len(plan.views)))
        self._nests = [
            LoopNest(plan, one, scalars) for one in routine.scatters if plan.points and self._width
        ]
        self._divisor = plan.axes.length if plan.reduction and plan.reduction.name == "mean" else 1

    def run(self, args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        plan, target, rows = self._plan, self._target, self._plan.axes.count
        plan.run_host_checks(args)
        offsets, owners = {}, []
        if self._others:
            for number, _, is_complex in self._tables:
                owner, offsets[number] = target.scratch(rows * plan.dtype.itemsize << is_complex, queue)
                owners.append(owner)
            self._others.run([offsets.get(*pair) for pair in enumerate(args)], queue)
        if not rows or not self._width:
            return
        space, trips = self._prepared(args, queue, may_run=True)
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
        space, trips = self._prepared(args, 0, may_run=False)
        load_kernels(self._target, space.dtype, self._plan.dtype)
        for nest, own in zip(self._nests, trips, strict=True):
            nest.compile(space, nest.region(next(self._row_chunks()), own))

    def _prepared(self, args: LaunchArgs, queue: Queue, may_run: bool) -> tuple[Workspace, list[Shape]]:
        """Find the loops' trip counts, and a precision that can count those and the bins."""
        space = Workspace(
            self._target, queue, self._plan.dtype, args[: len(self._plan.views)] + self._extents
        )
        trips = [nest.trip_counts(space, may_run) for nest in self._nests]
        if max([self._width, *itertools.chain(*trips)]) >= counting_limit(space.dtype):
            space = Workspace(self._target, queue, FLOAT64, space.given)
        return space, trips

    def _row_chunks(self) -> Iterator[Chunk]:
        most = terms_at_once(self._target)
        return chunks_of(self._plan.axes.shape, lambda shape: math.prod(shape) * self._width <= most)
