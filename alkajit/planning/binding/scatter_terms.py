"""Computes the terms of a `Scatter` by ordinary calls, in which each loop counter is one more batch axis.

They are stored a chunk at a time. Along an axis where the bins stay the same, as all points share `c[k]`, a
reduction sums the values first.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.ir import Program
from alkajit.ir.routine import Result, Scatter
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.chunks import Chunk, chunks_of, shape_of, start_of
from alkajit.runtime.cpu.target import cpu_target
from alkajit.runtime.layout import Described, broadcast_stride, contiguous_strides, round_up
from alkajit.runtime.queues import Queue
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.scatter import Reordering, ScatterAdd, count_up, read_counts, terms_at_once
from alkajit.runtime.target import LaunchArgs, Target
from alkajit.support import progress
from alkajit.support.lru import LruCache
from .executable import Executable
from .launch import Bound

Shape = tuple[int, ...]
Axes = frozenset[int]
_BINDINGS_KEPT = 256
_ALIGNMENT = 256
_MAX_PADDING = 4  # the longest loop over the mean one. Beyond it, finding shorter parts repays itself.
_USUAL_TRIP_COUNT = 8  # assumed before a call runs, if only its arrays can tell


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


class Workspace:
    """Where one call's steps run, and the scratch memory that holds the latest results of each."""

    def __init__(
        self, target: Target, queue: Queue, dtype: np.dtype[Any], given: LaunchArgs, owner: object = None
    ) -> None:
        self.target, self.queue, self.dtype, self.given = target, queue, dtype, given
        self._owner = owner  # of any copies among `given`
        self._blocks: dict[int, tuple[object, range]] = {}  # by the `id` of a step
        self._cuts: dict[int, list[slice]] = {}

    def results_of(self, step: _Step, chunk: Chunk) -> tuple[range, bool]:
        """The addresses for a step's results, and whether those hold them already."""
        key, cut = id(step), [chunk[axis] for axis in step.axes]
        pitch = round_up(step.stored(shape_of(chunk)) * self.dtype.itemsize, _ALIGNMENT)
        if key not in self._blocks or self._blocks[key][1].step < pitch:
            owner, address = self.target.scratch(nbytes := len(step.results) * pitch, self.queue)
            self._blocks[key] = owner, range(address, address + nbytes, pitch)
        is_known, self._cuts[key] = self._cuts.get(key) == cut, cut
        return self._blocks[key][1], is_known


class LoopNest:
    """A `Scatter`, bound to a plan. Its axes are the kept axes, the reduced axes, and one for each counter.

    Its calls take the plan's arguments, any further `scalars`, and the results of all earlier steps. If
    arrays decide its trip counts, a call `must_wait` for those.
    """

    def __init__(self, plan: CallPlan, scatter: Scatter, scalars: Mapping[int, Any]) -> None:
        self._plan, self._scalars, self.scatter = plan, scalars, scatter
        batch, depth = plan.axes.kept_axes + plan.axes.reduced_axes, len(scatter.stages)
        self._kept, self._batch = len(plan.axes.kept_axes), len(batch)
        counters = range(len(batch), len(batch) + depth)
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

        trips = [(program, self._moving(program)) for program in scatter.trip_counts]
        self._longest = [_Step(program, axes, reduction="max", reduced=axes) for program, axes in trips]
        if trips:
            self._mean, total = (self._longest[-1]._replace(reduction=name) for name in ("mean", "sum"))
            self._totals_along = {axis: total._replace(reduced=total.axes - {axis}) for axis in total.axes}
        read = sorted({number for program, _ in trips for number in self._arguments(program)})
        self.must_wait = any(plan.views[number] for number in read if number < len(plan.views))
        self._read_scalars = [number for number in read if number in scalars]
        self._last_counts: tuple[object, Shape] = None, ()

        self._steps = self._counters.copy()
        for program in (program for program in scatter.stages if program.outputs):
            self._steps.append(_Step(program, self._moving(program), (Result(),) * len(program.outputs)))
            self._axes += [self._steps[-1].axes] * len(program.outputs)
        terms, every, count = scatter.terms, frozenset(self._order), len(scatter.terms.outputs) // 2
        bins, values = (terms.with_nodes(terms.nodes, terms.outputs[at : at + count]) for at in (0, count))
        long = {*counters, *(axis for axis in range(self._kept, len(batch)) if plan.shape[batch[axis]] > 1)}
        half = (Result(shape=(count,)),)
        if summed := frozenset(long - self._moving(bins)):
            self._steps += _Step(bins, every - summed, half), _Step(values, every, half, "sum", summed)
        else:
            self._steps.append(_Step(terms, every, half * 2))
        self._bindings = LruCache[tuple[Bound, int]](_BINDINGS_KEPT)

    def trip_counts(self, space: Workspace, may_run: bool = True) -> Shape:
        """Find the most iterations of each loop. If that needs arrays and must not run, guess them."""
        if not self._counters:
            return ()
        points = self.region(tuple([slice(0, extent) for extent in self._plan.axes.shape]), ())
        if self.must_wait:
            return self._counted(space, points) if may_run else (_USUAL_TRIP_COUNT,) * len(self._counters)
        scalars, (last, counts) = [space.given[number] for number in self._read_scalars], self._last_counts
        if scalars != last:
            counts = self._counted(Workspace(cpu_target(), 0, space.dtype, space.given), points)
            self._last_counts = scalars, counts
        return counts

    def region(self, rows: Chunk, trip_counts: Shape) -> Chunk:
        """All the points and iterations of these rows."""
        return _extended(rows, self._plan.axes.reduced(self._plan.shape) + trip_counts)

    def terms(self, shape: Shape) -> int:
        """The number of terms to add for a chunk of this shape."""
        return self._steps[-1].stored(shape)

    def add(self, totals: ScatterAdd, space: Workspace, region: Chunk) -> None:
        """Add the terms of a region to the totals."""
        per_point = self._steps[-1].results[0].entries
        if uneven := self._uneven_axes(space, region):
            space = self._sorted(space, region, uneven[-1])
        for part in self._dense_parts(space, region) if uneven else [region]:
            for chunk in self._chunks(space.target, part):
                *_, bins, values = self._run(self._steps, space, chunk)
                rows, count = rows_of(chunk[: self._kept], self._plan), self.terms(shape_of(chunk))
                totals.add(bins, values, count, rows, count // len(rows) // per_point)

    def compile(self, space: Workspace, region: Chunk) -> None:
        for shape in set(map(shape_of, self._chunks(space.target, region))):
            for step in self._steps[len(self._counters) :]:
                self._bind(step, space, shape)

    def _counted(self, space: Workspace, points: Chunk) -> Shape:
        counts = [1] * len(self._longest)
        for depth, step in enumerate(self._longest):
            count = self._read(step, space, _extended(points, counts)).item() if 0 not in counts else 0
            counts[depth] = int(count * (1 + np.finfo(space.dtype).eps.item()))  # it may be rounded down
        return tuple(counts)

    def _read(self, step: _Step, space: Workspace, region: Chunk) -> NDArray[Any]:
        """Run a step that reduces trip counts, and wait for its result."""
        address = self._run([*self._counters, step], space, region)[-1]
        return read_counts(space.target, space.queue, space.dtype, address, step.stored(shape_of(region)))

    def _uneven_axes(self, space: Workspace, region: Chunk) -> list[int]:
        """The batch axes along which loops differ in length, if a large region would be mostly padding."""
        shape = shape_of(region)
        if not self._longest or math.prod(shape) * _MAX_PADDING <= terms_at_once(space.target):
            return []
        axes = [axis for axis in range(self._batch) if shape[axis] > 1 and axis in self._mean.axes]
        return axes if axes and self._read(self._mean, space, region)[0] * _MAX_PADDING <= shape[-1] else []

    def _sorted(self, space: Workspace, region: Chunk, axis: int) -> Workspace:
        """Sort the points along an axis by their loops' lengths, if its arrays have no other axis."""
        views = {n: self._plan.views[n] for n, strides in self._strides.items() if strides[axis]}
        plain = {
            n: one for n, one in views.items() if one and not one.indexed_axes and len(self._axes[n]) == 1
        }
        if axis < self._kept or len(plain) < len(views):
            return space
        # Exponents are precise enough, and are sorted in linear time.
        exponents = np.frexp(self._read(self._totals_along[axis], space, region))[1].astype(np.int8)
        reordering = Reordering(space.target, space.queue, space.dtype, np.argsort(exponents, kind="stable"))
        given = space.given.copy()
        for number, view in plain.items():
            given[number] = reordering.copy(given[number], self._strides[number][axis], view.dtype.itemsize)
        return Workspace(space.target, space.queue, space.dtype, given, reordering)

    def _dense_parts(self, space: Workspace, region: Chunk) -> Iterator[Chunk]:
        """Halve a region while it is large, and its loops are mostly far shorter than the longest."""
        pending = [region]
        while pending:
            shape = shape_of(region := pending.pop())
            if not (uneven := self._uneven_axes(space, region)):
                yield region
                continue
            # Rows must stay consecutive, so the kept axes are cut in order.
            axes = [axis for axis in range(self._kept) if shape[axis] > 1] + uneven
            axis, cut = axes[0], region[axes[0]]
            middle = cut.start + shape[axis] // 2
            for half in slice(middle, cut.stop), slice(cut.start, middle):
                points = *region[:axis], half, *region[axis + 1 : self._batch]
                # Powers of two, so that few shapes need a plan.
                counts = [count and 1 << (count - 1).bit_length() for count in self._counted(space, points)]
                pending.append(_extended(points, list(map(min, counts, shape[self._batch :]))))

    def _chunks(self, target: Target, region: Chunk) -> Iterator[Chunk]:
        most, whole = terms_at_once(target), shape_of(region)

        def fits(shape: Shape) -> bool:
            stored = max([len(step.results) * step.stored(shape) for step in self._steps])
            return stored <= 2 * most and self.terms(shape) <= most

        for chunk in () if 0 in whole else chunks_of(whole, fits):
            pairs = zip(chunk, region, strict=True)
            yield tuple([slice(outer.start + part.start, outer.start + part.stop) for part, outer in pairs])

    def _run(self, steps: list[_Step], space: Workspace, chunk: Chunk) -> LaunchArgs:
        """Run the steps on a chunk. Return its arguments, and then the addresses of all their results."""
        args, shape = space.given.copy(), shape_of(chunk)
        for number, strides in self._strides.items():
            args[number] += sum([part.start * stride for part, stride in zip(chunk, strides, strict=True)])
        for step in steps:
            results, is_known = space.results_of(step, chunk)
            if not is_known and step.program:
                bind = functools.partial(self._bind, step, space, shape)
                bound, count = self._bindings.get_or_create((id(step), space.dtype, shape), bind)
                progress.unreported(bound.run, [*args[:count], 0, *results], space.queue)
            elif not is_known:
                (axis,) = step.axes
                count_up(space.target, space.queue, space.dtype, results[0], chunk[axis])
            args += results
        return args

    def _bind(self, step: _Step, space: Workspace, shape: Shape) -> tuple[Bound, int]:
        """Bind a step's call on a chunk of this shape, and count the arguments that it takes."""
        assert step.program
        plan, order, dtype = self._plan, self._order, space.dtype
        count = len(plan.views) + step.program.n_inputs - len(plan.specialization.routine.sources)

        def extents(axes: Axes) -> Shape:
            return tuple([shape[axis] if axis in axes & step.axes else 1 for axis in order])

        def value(number: int) -> Any:
            own = extents(self._axes[number])
            if number in self._scalars:
                return self._scalars[number]
            if not (view := plan.views[number] if number < len(plan.views) else None):
                return Described(dtype, own, contiguous_strides(own, dtype.itemsize))
            if strides := self._strides.get(number):
                view = view._replace(shape=own, strides=tuple([strides[axis] for axis in order]))
            return view.whole

        # The last is never read, but gives the call its shape.
        values = [*map(value, range(count)), Described(dtype, extents(step.axes), (0,) * len(order))]
        names = [*plan.names, *["a loop's value"] * (len(values) - len(plan.names))]
        reduction = Reduction(step.reduction, tuple(map(order.index, step.reduced)))
        part = plan.specialization.part(step.program, step.results, len(plan.views))
        own_plan = CallPlan(part, names, values, dtype, reduction if step.reduction else None)
        return Executable(own_plan).on(space.target), count

    def _arguments(self, program: Program) -> list[int]:
        """The numbers of the arguments that a program reads."""
        sources, first = self._plan.specialization.routine.sources, len(self._plan.views)
        return [sources[n].argument if n < len(sources) else first + n - len(sources) for n in program.inputs]

    def _moving(self, program: Program) -> Axes:
        return frozenset[int]().union(*map(self._axes.__getitem__, self._arguments(program)))


def _extended(chunk: Chunk, extents: Sequence[int]) -> Chunk:
    """The chunk with further axes, which it spans."""
    return *chunk, *(slice(0, extent) for extent in extents)


def rows_of(kept: Chunk, plan: CallPlan) -> range:
    """The reduction rows in a chunk of the kept axes."""
    first = start_of(kept, plan.axes.shape)
    return range(first, first + math.prod(shape_of(kept)))
