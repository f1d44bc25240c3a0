"""One reduction on one layout: the kernel that suits it, and the one that merges its segments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.codegen.abi import WORD, ArgumentPacker, ReductionStrategy, ReductionType, Signature
from alkajit.codegen.reduction import Job, reduced_dtype
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.layout import Described, Layout, ShapeDtype, broadcast_stride, collapse
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes
from alkajit.runtime.target import Geometry, Launch, LaunchArgs, Target
from .launch import Operand, describe, reader
from .specialization import Specialization

_FAR_STRIDE = 128  # all longer strides are alike

# Takes the addresses of the results, of the states to merge and of those to store (or 0), and the stream.
Merge = Callable[[Sequence[int], int, int, int], None]


class ReductionPlan:
    """For one batch shape. `hashed` is the variant's last stage."""

    def __init__(
        self,
        specialization: Specialization,
        hashed: HashedProgram,
        operands: Sequence[Operand],
        reduction: Reduction,
        lanes: ReductionAxes,
        dtype: np.dtype[Any],
    ) -> None:
        self._specialization = specialization
        self._digest = hashed.digest
        self._operands = operands
        self._gives_states = reduction.gives_states
        self._lanes = lanes
        self._results = specialization.routine.results
        self._arrays = [operand.view for operand in operands if operand.view]
        channels = specialization.channels
        loaded_bytes = sum(array.dtype.itemsize for array in self._arrays)
        self._job = Job(reduction.name, hashed.program, channels, dtype, loaded_bytes)
        reducer = self._job.reducer
        self.has_index = reducer.has_index
        self._state_shape = len(channels.outputs), len(reducer.empty())

    def states(self, lanes: int) -> ShapeDtype:
        """Of one segment, as `codegen.reducing.States` lays them out."""
        return ShapeDtype((*self._state_shape, lanes), np.dtype(f"i{WORD}"))

    def forms(self, shape: tuple[int, ...]) -> list[ShapeDtype]:
        """Of the results, where the kept axes have this shape."""
        dtypes = {one: reduced_dtype(self._job.name, one, self._job.dtype) for one in set(self._results)}
        return [ShapeDtype(result.shape + shape, dtypes[result]) for result in self._results]

    def bind(self, target: Target, first_result: int, shape: tuple[int, ...]) -> Launch:
        lanes, operands, count = self._lanes, self._operands, len(self._results)
        if not lanes.count or not self._job.channels.outputs:
            return lambda *_: None
        kept, reduced = self._layouts(shape)
        geometry = Geometry(
            lanes.count,
            lanes.length,
            kept.extents[-1],
            reduced.extents[-1],
            lanes.count > 1 and (lanes.length == 1 or _spread(kept) < _spread(reduced)),
        )
        strategy, is_kept_last = target.strategy(self._job, geometry)
        outer, inner = (reduced, kept) if is_kept_last else (kept, reduced)
        layout = Layout(outer.extents + inner.extents, list(map(list.__add__, outer.strides, inner.strides)))
        kind = ReductionType(self._job.name, strategy, len(outer.extents))
        signature, packer = describe(operands, layout, self._results, self._job.dtype, kind)
        kernel, *shares = self._kernel(target, signature)(packer, geometry)
        segments, gives_states = shares[0], self._gives_states
        merge, scratch_bytes = None, 0
        if segments > 1 or strategy is ReductionStrategy.WARP_TRANSPOSED:
            merge, scratch_bytes = self.merger(target, lanes.count, segments, gives_states)
        sizes, read_operands = (lanes.count, lanes.length, *shares), reader(operands)

        def launch(args: LaunchArgs, stream: int, trip_count: float = 1) -> None:
            read = read_operands(args)
            results = [0] * count if gives_states else args[first_result : first_result + count]
            states = args[first_result] if gives_states else 0
            if not merge:
                kernel([*read, *results, 0, 0, states, *sizes], stream, trip_count)
                return
            _owner, partials = target.scratch(scratch_bytes, stream)
            kernel([*read, *results, 0, 0, partials, *sizes], stream, trip_count)
            merge(results, partials, states, stream)

        return launch

    def merger(self, target: Target, lanes: int, count: int, gives_states: bool) -> tuple[Merge, int]:
        """For so many of the batch's lanes, each with `count` states, and the bytes that it needs at those.

        A GPU merges very many in steps, and stores each step's states behind the last's.
        """
        kernel, segments = self._merge_step(target, lanes, count, True)
        nbytes = count * self.states(lanes).nbytes
        if segments == 1:
            return kernel if gives_states else self._merge_step(target, lanes, count, False)[0], nbytes
        rest, further_bytes = self.merger(target, lanes, segments, gives_states)

        def merge(results: Sequence[int], partials: int, states: int, stream: int) -> None:
            kernel(results, partials, partials + nbytes, stream)
            rest(results, partials + nbytes, states, stream)

        return merge, nbytes + further_bytes

    def _merge_step(self, target: Target, lanes: int, count: int, gives_states: bool) -> tuple[Merge, int]:
        """With the number of states that it leaves for each lane."""
        kind = ReductionType(self._job.name, ReductionStrategy.MERGE, 1)
        signature = Signature(self._job.dtype, 1, (), self._results, kind)
        channels = self._job.channels
        items = lanes * len(channels.outputs if gives_states else channels.of_entries)
        geometry = Geometry(items, count, lanes, count, lanes > 1, may_be_cut=gives_states)
        kernel, *shares = self._kernel(target, signature)(
            ArgumentPacker(signature, [items], [], []), geometry
        )

        def merge(results: Sequence[int], partials: int, states: int, stream: int) -> None:
            kernel([*results, partials, count, states, lanes, self._lanes.length, *shares], stream)

        return merge, shares[0]

    def _kernel(self, target: Target, signature: Signature) -> Any:
        make = functools.partial(target.compile_reduction, self._job, self._digest, signature)
        return self._specialization.made((target, self._digest, signature), make)

    def _layouts(self, shape: tuple[int, ...]) -> tuple[Layout, Layout]:
        """Of the kept axes, and of the reduced ones."""
        arrays = self._arrays
        strides = [[broadcast_stride(array, axis) for axis in range(-len(shape), 0)] for array in arrays]
        reduced = self._lanes.reduced_axes
        if not self.has_index:  # any order will do, so take that of memory
            reduced = sorted(reduced, key=lambda axis: -max((abs(row[axis]) for row in strides), default=0))

        def layout(axes: Sequence[int]) -> Layout:
            extents = tuple(shape[axis] for axis in axes)
            parts = [
                Described(array.dtype, extents, tuple(row[axis] for axis in axes))
                for array, row in zip(arrays, strides, strict=True)
            ]
            return collapse(extents, parts)

        return layout(self._lanes.kept_axes), layout(reduced)


def _spread(layout: Layout) -> int:
    """The new bytes that one step along the last axis brings in."""
    return sum(min(abs(strides[-1]), _FAR_STRIDE) for strides in layout.strides)
