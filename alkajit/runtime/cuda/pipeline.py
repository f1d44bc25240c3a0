"""Runs calls with host arrays on a GPU, chunk by chunk."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import progress
from ..batch import Batch, Run
from ..boxes import Box, boxes, cut, shape_of
from ..cpu.packer import Packer
from ..layout import Described, broadcast_stride, contiguous_strides
from ..values import address_of, without_repeats, word_of
from .copies import upload
from .driver import LEGACY
from .gpu import Gpu
from .lanes import Lane, chunk_bytes, lanes_of
from .target import GpuTarget, arithmetic_seconds
from .view import ALIGNMENT

_LARGEST_RESENT_TABLE = 2**16  # bytes. A larger one is uploaded once, for all chunks.
_CHUNK_SECONDS = 20e-3  # Ctrl-C waits for the chunks that have started
_FEWEST_POINTS = 2**16  # in each lane, to fill a GPU


class _Chunk(NamedTuple):
    """For boxes of one shape. A lane holds the inputs, and then the results."""

    inputs: Packer
    results: Packer
    run: Run


class Pipeline:
    """For one batch. It keeps none of the values."""

    def __init__(self, gpu: Gpu, batch: Batch, values: Sequence[Any]) -> None:
        self._gpu = gpu
        self._batch = batch
        self._chunks: dict[tuple[int, ...], _Chunk] = {}
        self._sent: list[int] = []
        self._shared: list[int] = []
        axes = tuple(range(-len(batch.shape), 0))
        # The bytes that each point takes, by the axes along which there are more of them.
        self._bytes = {axes: sum(form.nbytes for form in batch.results) // batch.points}
        self._steps = []  # in bytes along each batch axis: of the sent arrays, and then of the results
        for argument in sorted(batch.read_arguments):
            if not (view := batch.views[argument]):
                continue
            steps = [broadcast_stride(view, axis) for axis in axes]
            moving = tuple(axis for axis in axes if steps[axis])
            if not moving and without_repeats(values[argument]).nbytes > _LARGEST_RESENT_TABLE:
                self._shared.append(argument)
                continue
            self._sent.append(argument)
            self._steps.append(steps)
            entries = math.prod(extent for extent, stride in view.indexed_axes if stride)
            self._bytes[moving] = self._bytes.get(moving, 0) + entries * view.dtype.itemsize
        self._steps += [list(contiguous_strides(batch.shape, form.dtype.itemsize)) for form in batch.results]

    def run(self, values: Sequence[Any], results: Sequence[NDArray[Any]], repeats: float) -> None:
        """The results are contiguous. A chunk's inputs are all read before its results are written."""
        gpu, batch = self._gpu, self._batch
        words: list[Any] = [0 if isinstance(value, np.ndarray) else word_of(value) for value in values]
        tables = {argument: upload(gpu, values[argument], LEGACY) for argument in self._shared}
        for argument, table in tables.items():
            words[argument] = table.ptr
            gpu.wait(LEGACY)
        firsts = [*(address_of(values[argument]) for argument in self._sent), *map(address_of, results)]
        done = 0

        def start(lane: Lane, box: Box) -> Callable[[], None]:
            shape, corner = shape_of(box), [part.start for part in box]
            chunk = self._chunks.get(shape) or self._chunks.setdefault(
                shape, self._plan(box, values, results)
            )
            addresses = [
                first + sum(map(operator.mul, corner, steps))
                for first, steps in zip(firsts, self._steps, strict=True)
            ]
            middle = chunk.inputs.nbytes
            lane = lane.with_room(middle + chunk.results.nbytes)
            chunk.inputs.copy(lane.host, addresses[: len(self._sent)], inward=True)
            gpu.upload(lane.device, lane.host, middle, lane.stream)
            for argument, offset in zip(self._sent, chunk.inputs.offsets, strict=True):
                words[argument] = lane.device + offset
            chunk.run(
                words + [lane.device + middle + offset for offset in chunk.results.offsets], lane.stream
            )
            gpu.download(lane.host + middle, lane.device + middle, chunk.results.nbytes, lane.stream)

            def finish() -> None:
                nonlocal done
                chunk.results.copy(lane.host + middle, addresses[len(self._sent) :], inward=False)
                done += math.prod(shape)
                progress.report(done, batch.points)

            return finish

        # What one point needs may serve many, as a row's table does.
        most_bytes = max(chunk_bytes(self._room(batch.shape)), 2 * self._room((1,) * len(batch.shape)))
        most_points = max(_FEWEST_POINTS, _CHUNK_SECONDS / arithmetic_seconds(batch.main.program, repeats))

        def fits(shape: tuple[int, ...]) -> bool:
            return math.prod(shape) <= most_points and self._room(shape) <= most_bytes

        lanes_of(gpu).run(boxes(batch.shape, fits), start)

    def _room(self, shape: tuple[int, ...]) -> int:
        """At least what a box of this shape takes in a lane."""
        sizes = (size * math.prod(shape[axis] for axis in moving) for moving, size in self._bytes.items())
        return sum(sizes) + ALIGNMENT * len(self._steps)

    def _plan(self, box: Box, values: Sequence[Any], results: Sequence[NDArray[Any]]) -> _Chunk:
        parts = self._batch.cut(values, box)
        stored = {argument: without_repeats(parts[argument]) for argument in (*self._sent, *self._shared)}
        for argument, array in stored.items():
            packed = Described(array.dtype, array.shape, contiguous_strides(array.shape, array.itemsize))
            strides = tuple(broadcast_stride(packed, axis) for axis in range(-array.ndim, 0))
            parts[argument] = Described(array.dtype, parts[argument].shape, strides)
        return _Chunk(
            Packer([stored[argument] for argument in self._sent], ALIGNMENT),
            Packer([cut(result, box, len(box)) for result in results], ALIGNMENT),
            self._batch.with_values(parts).on(GpuTarget(self._gpu)),
        )
