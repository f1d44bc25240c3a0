"""Plans a reduction on one layout: its geometry, and the order in which it walks the axes."""

from collections.abc import Sequence

import numpy as np

from alkajit.codegen.abi import WORD
from alkajit.codegen.reduction import ReductionJob, reduced_dtype
from alkajit.runtime.layout import Described, Layout, ShapeDtype, broadcast_stride, collapse
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes
from alkajit.runtime.target import Geometry
from .hoisted import HoistedPrograms

_FAR_STRIDE = 128  # all longer strides are alike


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

    def layouts(self) -> tuple[Layout, Layout, Geometry]:
        """Return the collapsed layouts of the kept and the reduced axes, and the reduction's `Geometry`."""
        arrays, axes, shape = self._arrays, self.axes, self._shape
        strides = [[broadcast_stride(array, axis) for axis in range(-len(shape), 0)] for array in arrays]
        order = axes.reduced_axes
        if not self.has_index:  # any order will do, so take that of memory
            order = sorted(order, key=lambda axis: -max((abs(steps[axis]) for steps in strides), default=0))

        def layout(chosen: Sequence[int]) -> Layout:
            extents = tuple(shape[axis] for axis in chosen)
            parts = [
                Described(array.dtype, extents, tuple(steps[axis] for axis in chosen))
                for array, steps in zip(arrays, strides, strict=True)
            ]
            return collapse(extents, parts)

        kept, reduced = layout(axes.kept_axes), layout(order)
        is_strided = axes.count > 1 and (axes.length == 1 or _bytes_per_step(kept) < _bytes_per_step(reduced))
        geometry = Geometry(axes.count, axes.length, kept.extents[-1], reduced.extents[-1], is_strided)
        return kept, reduced, geometry


def _bytes_per_step(layout: Layout) -> int:
    """Estimate the bytes that one step along the last axis loads into the hardware's cache."""
    return sum(min(abs(strides[-1]), _FAR_STRIDE) for strides in layout.strides)
