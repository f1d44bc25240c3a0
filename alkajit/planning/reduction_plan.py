"""Plans a reduction on one layout: its geometry, and the order in which it walks the axes."""

import math
from collections.abc import Sequence

import numpy as np

from alkajit.codegen.abi import WORD, Moves, Pairing
from alkajit.codegen.reduction import ReductionJob, reduced_dtype
from alkajit.runtime.layout import Described, Layout, ShapeDtype, Strided, broadcast_stride, collapse
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes
from alkajit.runtime.target import Geometry, Pairs
from .hoisted import HoistedPrograms

_FAR_STRIDE = 128  # all longer strides are alike
_SCATTERED_STORE_COST = 8  # in loads
_MIN_POINTS_TO_SHARE_LOOPS = 2**19  # with fewer, each needs a thread of its own to fill a GPU


class ReductionPlan:
    """The reduction of a call's main program over some axes of the batch `shape`."""

    def __init__(
        self, programs: HoistedPrograms, reduction: Reduction, axes: ReductionAxes, shape: tuple[int, ...]
    ) -> None:
        self.specialization = programs.specialization
        self.digest = programs.main.digest
        self.operands = programs.operands_of(programs.main)
        self.is_partial = reduction.is_partial
        self.axes = axes
        self._shape = shape
        self._arrays = [operand.view for operand in self.operands if operand.view]
        distinct, loaded_bytes = self.specialization.distinct, sum(one.dtype.itemsize for one in self._arrays)
        self.job = ReductionJob(reduction.name, programs.main.program, distinct, programs.dtype, loaded_bytes)
        if self.job.program.counters and math.prod(shape) >= _MIN_POINTS_TO_SHARE_LOOPS:
            self.job = self.job._replace(varying_inputs=self._varying_inputs())
        self.has_index = (reducer := self.job.reducer).has_index
        self._accumulator_shape = len(distinct.outputs), len(reducer.empty())

    def accumulators(self, rows: int) -> ShapeDtype:
        """The shape and dtype of the array that holds one segment's accumulators for `rows` rows."""
        return ShapeDtype((*self._accumulator_shape, rows), np.dtype(f"i{WORD}"))

    def results(self, shape: tuple[int, ...]) -> list[ShapeDtype]:
        """The arrays of the results, where the kept axes have this shape."""
        results = self.specialization.routine.results
        dtypes = {result: reduced_dtype(self.job.name, result, self.job.dtype) for result in set(results)}
        return [ShapeDtype(result.shape + shape, dtypes[result]) for result in results]

    def layouts_of(self, arrays: Sequence[Strided]) -> tuple[Layout, Layout]:
        """Collapse the kept and the reduced axes for any arrays, in the order that suits the operands."""
        axes, shape = self.axes, self._shape
        own, strides = (
            [[broadcast_stride(array, axis) for axis in range(-len(shape), 0)] for array in group]
            for group in (self._arrays, arrays)
        )
        order = axes.reduced_axes
        if not self.has_index:  # any order will do, so take that of memory
            order = sorted(order, key=lambda axis: -max((abs(steps[axis]) for steps in own), default=0))

        def layout(chosen: Sequence[int]) -> Layout:
            extents = tuple(shape[axis] for axis in chosen)
            parts = [
                Described(array.dtype, extents, tuple(steps[axis] for axis in chosen))
                for array, steps in zip(arrays, strides, strict=True)
            ]
            return collapse(extents, parts)

        return layout(axes.kept_axes), layout(order)

    def layouts(self) -> tuple[Layout, Layout, Geometry]:
        """Return the collapsed layouts of the kept and the reduced axes, and the reduction's `Geometry`."""
        axes, (kept, reduced) = self.axes, self.layouts_of(self._arrays)
        is_strided = axes.count > 1 and (axes.length == 1 or _bytes_per_step(kept) < _bytes_per_step(reduced))
        geometry = Geometry(axes.count, axes.length, kept.extents[-1], reduced.extents[-1], is_strided)
        return kept, reduced, geometry._replace(pairs=self._pairs(kept, reduced))

    def _varying_inputs(self) -> frozenset[int]:
        axes = range(-len(self._shape), 0)
        return frozenset(
            number
            for number, operand in zip(self.job.program.inputs, self.operands, strict=True)
            if operand.view and any(broadcast_stride(operand.view, axis) for axis in axes)
        )

    def _pairs(self, kept: Layout, reduced: Layout) -> Pairs | None:
        """Find the kept axis along which rows share the most loads, if it parts targets from sources."""
        if min(self.axes.count, self.axes.length) < 2 or self.job.program.counters:
            return None

        def moves_along(axis: int) -> list[Moves]:
            return [
                Moves(Moves.BY_ROW * bool(across[axis]) | Moves.BY_POSITION * any(along))
                for across, along in zip(kept.strides, reduced.strides, strict=True)
            ]

        def accesses_per_point(axis: int) -> float:
            moves, is_scattered = moves_along(axis), axis < len(kept.extents) - 1
            by_row = moves.count(Moves.BY_ROW) + _SCATTERED_STORE_COST * is_scattered
            shared = moves.count(Moves.BY_POSITION) / kept.extents[axis] + by_row / self.axes.length
            return moves.count(Moves.BY_BOTH) + shared

        axis = min(reversed(range(len(kept.extents))), key=accesses_per_point)
        moves = moves_along(axis)
        own = [place for place, one in enumerate(moves) if one is Moves.BY_BOTH]
        if Moves.BY_ROW not in moves or Moves.BY_POSITION not in moves or (own and len(reduced.extents) > 1):
            return None
        if any(array.indexed_axes and one for array, one in zip(self._arrays, moves, strict=True)):
            return None
        across = Layout([], [[kept.strides[place][axis]] for place in own])
        along = Layout([], [reduced.strides[place] for place in own])
        remaining = iter(moves)
        pairing = Pairing(axis, tuple(next(remaining) if one.view else Moves.NEVER for one in self.operands))
        return Pairs(pairing, kept.extents[axis], _bytes_per_step(across) <= _bytes_per_step(along))


def _bytes_per_step(layout: Layout) -> int:
    """Estimate the bytes that one step along the last axis loads into the hardware's cache."""
    return sum(min(abs(strides[-1]), _FAR_STRIDE) for strides in layout.strides)
