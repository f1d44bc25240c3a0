"""Reduces host arrays on a GPU, chunk by chunk.

A chunk of whole lanes gives their results. Longer lanes go in groups, each through several chunks, whose
states the CPU merges in order. So only one group's states are ever held.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.chunks import Chunk, chunks_of, cut, shape_of, start_of
from alkajit.runtime.cpu.packer import Packer
from alkajit.runtime.cpu.target import HostAllocator, cpu_target
from alkajit.runtime.layout import Strided
from alkajit.runtime.values import address_of
from .pipeline import Collect, Fits, Pipeline

# Of a lane's points in a chunk: enough that states are small beside them, and that they lie in long runs
# whichever axis is contiguous.
_LONGEST_RUN = 4096


class ReducingPipeline(Pipeline):
    def _boxes(self, fits: Fits) -> Iterator[Chunk]:
        lanes, shape = self._batch.lanes, self._batch.shape
        if fits(shape):
            yield from super()._boxes(fits)
            return

        def fits_with(kept: tuple[int, ...], reduced: tuple[int, ...]) -> bool:
            return fits(lanes.whole(kept, reduced))

        one_lane, reduced = (1,) * len(lanes.shape), lanes.reduced(shape)
        run = next(chunks_of(reduced, lambda n: math.prod(n) <= _LONGEST_RUN and fits_with(one_lane, n)))
        for group in chunks_of(lanes.shape, lambda n: fits_with(n, shape_of(run))):
            for part in chunks_of(reduced, functools.partial(fits_with, shape_of(group))):
                yield lanes.whole(group, part)

    def _result_bytes(self) -> int:
        assert self._batch.reducing
        return max(super()._result_bytes(), self._batch.reducing.states(1).nbytes)

    def _outputs(
        self, box: Chunk, parts: Sequence[Any], results: Sequence[NDArray[Any]]
    ) -> tuple[CallPlan, Sequence[Strided]]:
        if self._length(box) == self._batch.lanes.length:
            return super()._outputs(box, parts, results)
        batch = self._batch.with_values(parts, gives_states=True)
        return batch, [np.empty(*batch.results[0])]

    def _collector(self, results: Sequence[NDArray[Any]]) -> Collect:
        lanes, reducing, whole_lanes = self._batch.lanes, self._batch.reducing, super()._collector(results)
        assert reducing
        states: NDArray[Any] = np.empty(0)  # of the group so far, and of its latest chunk

        def collect(box: Chunk, packer: Packer, address: int) -> None:
            nonlocal states
            if (length := self._length(box)) == lanes.length:
                whole_lanes(box, packer, address)
                return
            group, start = lanes.kept(box), start_of(lanes.reduced(box), lanes.reduced(self._batch.shape))
            count = math.prod(shape_of(group))
            if not start:
                form = reducing.states(count)
                states = np.empty((2, *form.shape), form.dtype)
                packer.copy(address, [address_of(states)], inward=False)
                return
            packer.copy(address, [address_of(states[1])], inward=False)
            if reducing.has_index:
                states[1, :, -1] += start
            is_last = start + length == lanes.length
            (merge, _), first = reducing.merger(cpu_target(), count, 2, not is_last), address_of(states)
            if not is_last:
                merge([0] * len(results), first, first, 0)
                return
            addresses: list[int] = []
            finished = HostAllocator(reducing.forms(shape_of(group)))(addresses)
            merge(addresses, first, 0, 0)
            for result, part in zip(results, finished, strict=True):
                cut(result, group, len(group))[...] = part

        return collect

    def _length(self, box: Chunk) -> int:
        return math.prod(shape_of(self._batch.lanes.reduced(box)))
