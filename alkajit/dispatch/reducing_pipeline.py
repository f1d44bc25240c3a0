"""Reduces host arrays on a GPU, chunk by chunk.

A chunk of whole reduction rows gives their results. Longer rows go in groups, each through several chunks,
whose accumulators the CPU merges in order. So only one group's accumulators are ever held.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.planning.binding.reduction import bind_merge
from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.chunks import Chunk, chunks_of, cut, shape_of, start_of
from alkajit.runtime.cpu.packer import Packer
from alkajit.runtime.cpu.target import HostAllocator, cpu_target
from alkajit.runtime.layout import Strided
from alkajit.runtime.values import address_of
from .pipeline import Collect, Fits, Pipeline

# The points of one row in a chunk: enough that accumulators are small beside them, and that they lie in long
# runs whichever axis is contiguous.
_LONGEST_RUN = 4096


class ReducingPipeline(Pipeline):
    def _chunk_slices(self, fits: Fits) -> Iterator[Chunk]:
        axes, shape = self._plan.axes, self._plan.shape
        if fits(shape):
            yield from super()._chunk_slices(fits)
            return

        def fits_with(kept: tuple[int, ...], reduced: tuple[int, ...]) -> bool:
            return fits(axes.merged(kept, reduced))

        one_row, reduced = (1,) * len(axes.shape), axes.reduced(shape)
        run = next(chunks_of(reduced, lambda n: math.prod(n) <= _LONGEST_RUN and fits_with(one_row, n)))
        for group in chunks_of(axes.shape, lambda n: fits_with(n, shape_of(run))):
            for part in chunks_of(reduced, functools.partial(fits_with, shape_of(group))):
                yield axes.merged(group, part)

    def _result_bytes(self) -> int:
        assert self._plan.reduction_plan
        return max(super()._result_bytes(), self._plan.reduction_plan.accumulators(1).nbytes)

    def _outputs(
        self, chunk: Chunk, parts: Sequence[Any], results: Sequence[NDArray[Any]]
    ) -> tuple[CallPlan, Sequence[Strided]]:
        if self._length(chunk) == self._plan.axes.length:
            return super()._outputs(chunk, parts, results)
        plan = self._plan.with_values(parts, is_partial=True)
        return plan, [np.empty(*plan.results[0])]

    def _collector(self, results: Sequence[NDArray[Any]]) -> Collect:
        axes, reduction, whole_rows = self._plan.axes, self._plan.reduction_plan, super()._collector(results)
        assert reduction
        accumulators: NDArray[Any] = np.empty(0)  # of the group so far, and of its latest chunk

        def collect(chunk: Chunk, packer: Packer, address: int) -> None:
            nonlocal accumulators
            if (length := self._length(chunk)) == axes.length:
                whole_rows(chunk, packer, address)
                return
            group, start = axes.kept(chunk), start_of(axes.reduced(chunk), axes.reduced(self._plan.shape))
            count = math.prod(shape_of(group))
            if not start:
                spec = reduction.accumulators(count)
                accumulators = np.empty((2, *spec.shape), spec.dtype)
                packer.copy(address, [address_of(accumulators)], inward=False)
                return
            packer.copy(address, [address_of(accumulators[1])], inward=False)
            if reduction.has_index:
                accumulators[1, :, -1] += start
            is_last = start + length == axes.length
            merge, _ = bind_merge(cpu_target(), reduction, count, 2, not is_last)
            first = address_of(accumulators)
            if not is_last:
                merge([0] * len(results), first, first, 0)
                return
            addresses: list[int] = []
            finished = HostAllocator(reduction.results(shape_of(group)))(addresses)
            for part in finished:  # the merge skips the zeros that a result omits
                part.fill(0)
            merge(addresses, first, 0, 0)
            for result, part in zip(results, finished, strict=True):
                cut(result, group, len(group))[...] = part

        return collect

    def _length(self, chunk: Chunk) -> int:
        return math.prod(shape_of(self._plan.axes.reduced(chunk)))
