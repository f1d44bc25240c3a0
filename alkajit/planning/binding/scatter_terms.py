"""Computes the terms of a `Scatter` by ordinary calls, in which each loop counter is one more batch axis.

They are stored a chunk at a time. Along an axis where the slots stay the same, as all points share `c[k]`, a
reduction sums the values first.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Program
from alkajit.ir.routine import Result, Scatter
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.chunks import Chunk, chunks_of, shape_of, start_of
from alkajit.runtime.cpu.target import cpu_target
from alkajit.runtime.layout import Described, broadcast_stride, contiguous_strides
from alkajit.runtime.queues import Queue
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.scatter import ScatterAdd, count_up, read_number, terms_at_once
from alkajit.runtime.target import LaunchArgs, Target
from alkajit.support import progress
from alkajit.support.lru import LruCache
from .executable import Executable
from .launch import Bound

Shape = tuple[int, ...]
Axes = frozenset[int]
_BINDINGS_KEPT = 64
_USUAL_TRIP_COUNT = 8  # for which kernels are compiled ahead of a call, if only its arrays can tell


class _Step(NamedTuple):
    """A program that runs over some axes, and may reduce some. Without one, it is a loop's counter."""

    program: Program | None
    axes: Axes
    results: tuple[Result, ...] = (Result(),)
    reduction: str = ""
    reduced: Axes = frozenset()

    def stored(self, shape: Shape) -> int:
        """The numbers in each of its results, for a chunk of this shape."""
        return self.results[0].entries * math.prod([shape[axis] for axis in self.axes - self.reduced])


class LoopNest:
    """A `Scatter`, bound to a plan. Its axes are the kept axes, the reduced axes, and one for each counter.

    Its calls take the plan's arguments, any further `scalars`, and the results of all earlier steps.
    """

    def __init__(self, plan: CallPlan, target: Target, scatter: Scatter, scalars: Mapping[int, Any]) -> None:
        self._plan, self._target, self._scalars = plan, target, scalars
        batch, depth = plan.axes.kept_axes + plan.axes.reduced_axes, len(scatter.stages)
        self._kept, counters = len(plan.axes.kept_axes), range(len(batch), len(batch) + depth)
        # In its arrays the counters come before the reduced axes, which are usually longer.
        self._order = [*range(self._kept), *counters, *range(self._kept, len(batch))]
        self._strides = {
            number: [broadcast_stride(view, axis - len(batch)) for axis in batch] + [0] * depth
            for number, view in enumerate(plan.views)
            if view and view.shape
        }
        self._axes = [  # along which each argument moves
            frozenset([axis for axis, stride in enumerate(self._strides.get(number, ())) if stride])
            for number in range(max(len(plan.views), 1 + max(scalars)))
        ]
        self._counters = [_Step(None, frozenset([axis])) for axis in counters]
        self._axes += [counter.axes for counter in self._counters]
        self._trips = [
            _Step(one, axes := self._moving(one), (Result(),), "max", axes) for one in scatter.trip_counts
        ]
        self._steps = self._counters.copy()
        for program in (program for program in scatter.stages if program.outputs):
            self._steps.append(_Step(program, self._moving(program), (Result(),) * len(program.outputs)))
            self._axes += [self._steps[-1].axes] * len(program.outputs)

        terms, every, count = scatter.terms, frozenset(self._order), len(scatter.terms.outputs) // 2
        slots, values = (terms.with_nodes(terms.nodes, terms.outputs[at : at + count]) for at in (0, count))
        long = {*counters, *(axis for axis in range(self._kept, len(batch)) if plan.shape[batch[axis]] > 1)}
        half = (Result(shape=(count,)),)
        if summed := frozenset(long - self._moving(slots)):
            self._steps += _Step(slots, every - summed, half), _Step(values, every, half, "sum", summed)
        else:
            self._steps.append(_Step(terms, every, half * 2))
        self._bindings = LruCache[tuple[Bound, int]](_BINDINGS_KEPT)

    def trip_counts(self, given: LaunchArgs, queue: Queue | None) -> Shape:
        """Find the most iterations of each loop. Without a queue, guess those that depend on arrays."""
        plan, counts, dtype = self._plan, list[int](), self._plan.dtype
        for step in self._trips:
            reads_arrays = any(n < len(plan.views) and plan.views[n] for n in self._arguments(step.program))
            if 0 in counts or (reads_arrays and queue is None):
                counts.append(0 if 0 in counts else _USUAL_TRIP_COUNT)
                continue
            target, own_queue = (self._target, queue or 0) if reads_arrays else (cpu_target(), 0)
            rows = tuple([slice(0, extent) for extent in plan.axes.shape])
            region = self.region(rows, (*counts, *[1] * (len(self._trips) - len(counts))))
            memory: dict[int, Any] = {}
            results = self._run([*self._counters, step], target, own_queue, dtype, given, region, memory)
            count = read_number(target, own_queue, dtype, results[-1])
            counts.append(int(count * (1 + np.finfo(dtype).eps.item())))  # it may have been rounded down
        return tuple(counts)

    def region(self, rows: Chunk, trip_counts: Shape) -> Chunk:
        """All the points and iterations of these rows."""
        extents = self._plan.axes.reduced(self._plan.shape) + trip_counts
        return *rows, *(slice(0, extent) for extent in extents)

    def terms(self, shape: Shape) -> int:
        """The number of terms to add for a chunk of this shape."""
        return self._steps[-1].stored(shape)

    def add(
        self, totals: ScatterAdd, dtype: np.dtype[Any], given: LaunchArgs, region: Chunk, queue: Queue
    ) -> None:
        """Add the terms of a region to the totals."""
        memory: dict[int, Any] = {}
        for chunk in self._chunks(region):
            *_, slots, values = self._run(self._steps, self._target, queue, dtype, given, chunk, memory)
            rows, count = rows_of(chunk[: self._kept], self._plan), self.terms(shape_of(chunk))
            totals.add(slots, values, count, rows, count // len(rows) // self._steps[-1].results[0].entries)

    def compile(self, dtype: np.dtype[Any], region: Chunk) -> None:
        for shape in set(map(shape_of, self._chunks(region))):
            for step in self._steps[len(self._counters) :]:
                self._bind(step, self._target, dtype, shape)

    def _chunks(self, region: Chunk) -> Iterator[Chunk]:
        most, whole = terms_at_once(self._target), shape_of(region)

        def fits(shape: Shape) -> bool:
            return (
                all(len(step.results) * step.stored(shape) <= 2 * most for step in self._steps)
                and self.terms(shape) <= most
            )

        for chunk in () if 0 in whole else chunks_of(whole, fits):
            pairs = zip(chunk, region, strict=True)
            yield tuple([slice(outer.start + part.start, outer.start + part.stop) for part, outer in pairs])

    def _run(
        self,
        steps: list[_Step],
        target: Target,
        queue: Queue,
        dtype: np.dtype[Any],
        given: LaunchArgs,
        chunk: Chunk,
        memory: dict[int, Any],
    ) -> LaunchArgs:
        """Run the steps on a chunk. Return the arguments and all results, which lie in `memory`."""
        args, shape = given.copy(), shape_of(chunk)
        for number, strides in self._strides.items():
            args[number] += sum([part.start * stride for part, stride in zip(chunk, strides, strict=True)])
        for number, step in enumerate(steps):
            pitch, own = (
                -(-step.stored(shape) // 64) * 64 * dtype.itemsize,
                [chunk[axis] for axis in step.axes],
            )
            last, room, block = memory.get(number, (None, 0, None))
            if pitch > room:
                block, room = target.scratch(len(step.results) * pitch, queue), pitch
            results, memory[number] = (
                range(block[1], block[1] + len(step.results) * room, room),
                (own, room, block),
            )
            if own != last and step.program:
                bound, count = self._bindings.get_or_create(
                    (id(step), dtype, shape),
                    lambda: self._bind(step, target, dtype, shape),  # noqa: B023 (called at once)
                )
                progress.unreported(bound.run, [*args[:count], 0, *results], queue)
            elif own != last:
                count_up(target, queue, dtype, results[0], range(own[0].start, own[0].stop))
            args += results
        return args

    def _bind(self, step: _Step, target: Target, dtype: np.dtype[Any], shape: Shape) -> tuple[Bound, int]:
        """Bind a step's call on a chunk of this shape, and count its arguments."""
        assert step.program
        plan, order, whole = self._plan, self._order, self._plan.specialization
        values: list[Any] = []
        for number, axes in enumerate(
            self._axes[: len(plan.views) + step.program.n_inputs - len(whole.routine.sources)]
        ):
            extents = tuple([shape[axis] if axis in axes & step.axes else 1 for axis in order])
            if number in self._scalars:
                values.append(self._scalars[number])
            elif number >= len(plan.views):
                values.append(Described(dtype, extents, contiguous_strides(extents, dtype.itemsize)))
            elif (view := plan.views[number]) and number in self._strides:
                strides = tuple([self._strides[number][axis] for axis in order])
                values.append(view._replace(shape=extents, strides=strides).whole)
            else:
                values.append(view and view.whole)
        # An array that is never read gives the call its shape.
        extents = tuple([shape[axis] if axis in step.axes else 1 for axis in order])
        values.append(Described(dtype, extents, (0,) * len(order)))
        reduction = (
            Reduction(step.reduction, tuple(map(order.index, step.reduced))) if step.reduction else None
        )
        names = [*plan.names, *["a loop's value"] * (len(values) - len(plan.names))]
        part = whole.part(step.program, step.results, len(plan.views))
        return Executable(CallPlan(part, names, values, dtype, reduction)).on(target), len(values) - 1

    def _arguments(self, program: Program | None) -> list[int]:
        """The numbers of the arguments that a program reads."""
        assert program
        sources, first = self._plan.specialization.routine.sources, len(self._plan.views)
        return [sources[n].argument if n < len(sources) else first + n - len(sources) for n in program.inputs]

    def _moving(self, program: Program) -> Axes:
        return frozenset[int]().union(*map(self._axes.__getitem__, self._arguments(program)))


def rows_of(kept: Chunk, plan: CallPlan) -> range:
    """The reduction rows in a chunk of the kept axes."""
    first = start_of(kept, plan.axes.shape)
    return range(first, first + math.prod(shape_of(kept)))
