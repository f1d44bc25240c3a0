"""Runs a call with host arrays on a GPU, chunk by chunk."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import progress
from ..batch import Batch
from ..boxes import Box, boxes, cut, cut_values
from ..layout import broadcast_stride, round_up
from ..values import without_repeats, word_of
from .copies import upload
from .driver import LEGACY
from .gpu import Gpu
from .lanes import Lane, lanes_of
from .streams import LEGACY_STREAM
from .target import GpuTarget, arithmetic_seconds
from .view import ALIGNMENT, GpuView

_LARGEST_RESENT_TABLE = 2**16  # bytes. A larger one is uploaded once, for all chunks.
_CHUNK_SECONDS = 20e-3  # Ctrl-C waits for the chunks that have started
_FEWEST_POINTS = 2**14  # with all lanes at work, so many fill a GPU


def run_in_chunks(
    gpu: Gpu,
    batch: Batch,
    batch_of: Callable[[Sequence[Any]], Batch],
    values: Sequence[Any],
    results: Sequence[NDArray[Any]],
    repeats: float,
) -> None:
    """A chunk's inputs are all read before its results are written."""
    values = [_as_sent(gpu, batch, argument, value) for argument, value in enumerate(values)]
    if any(type(value) is GpuView for value in values):
        gpu.wait(LEGACY)
    target, rank = GpuTarget(gpu), len(batch.shape)
    bytes_in = _bytes_in(batch, values, results)
    most_bytes = lanes_of(gpu).chunk_bytes(bytes_in(batch.shape))
    most_points = max(_FEWEST_POINTS, _CHUNK_SECONDS / arithmetic_seconds(batch.main.program, repeats))

    def work(lane: Lane, box: Box) -> None:
        lane = lane.with_room(bytes_in(tuple(part.stop - part.start for part in box)))
        words: list[Any] = []
        used = 0

        def stage(array: NDArray[Any]) -> NDArray[Any]:
            nonlocal used
            staged = np.ndarray(array.shape, array.dtype, lane.host, used)
            words.append(lane.address + used)
            used += round_up(array.nbytes, ALIGNMENT)
            return staged

        chunk = cut_values(values, batch.views, box)
        for argument, value in enumerate(chunk):
            if isinstance(value, np.ndarray):
                stored = without_repeats(value)
                np.copyto(staged := stage(stored), stored)
                chunk[argument] = (
                    staged if staged.shape == value.shape else np.broadcast_to(staged, value.shape)
                )
            else:
                words.append(value.ptr if type(value) is GpuView else word_of(value))
        inputs_end = used
        lane.upload(lane.address, 0, inputs_end)
        parts = [cut(result, box, rank) for result in results]
        staged_parts = list(map(stage, parts))
        batch_of(chunk).on(target)(words, lane.stream)
        lane.download(lane.address + inputs_end, inputs_end, used)
        for part, staged in zip(parts, staged_parts, strict=True):
            np.copyto(part, staged)

    chunks = boxes(
        batch.shape, lambda shape: math.prod(shape) <= most_points and bytes_in(shape) <= most_bytes
    )
    lanes_of(gpu).run(chunks, work, lambda done: progress.report(done, batch.points))


def _as_sent(gpu: Gpu, batch: Batch, argument: int, value: Any) -> Any:
    if not (view := batch.views[argument]):
        return value
    if argument not in batch.read_arguments:  # only its shape counts
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    is_shared = not view.shape and without_repeats(value).nbytes > _LARGEST_RESENT_TABLE
    return upload(gpu, value, LEGACY_STREAM) if is_shared else value


def _bytes_in(
    batch: Batch, values: Sequence[Any], results: Sequence[NDArray[Any]]
) -> Callable[[tuple[int, ...]], int]:
    """At least the room that a box of a given shape takes in a lane."""
    axes = tuple(range(-len(batch.shape), 0))
    per_point = {axes: sum(result.nbytes for result in results) // batch.points}  # by the axes that count
    for value, view in zip(values, batch.views, strict=True):
        if view and isinstance(value, np.ndarray):
            moving = tuple(axis for axis in axes if broadcast_stride(view, axis))
            entries = math.prod(extent for extent, stride in view.indexed_axes if stride)
            per_point[moving] = per_point.get(moving, 0) + entries * view.dtype.itemsize
    padding = ALIGNMENT * (len(values) + len(results))
    return lambda shape: (
        padding + sum(size * math.prod(shape[axis] for axis in moving) for moving, size in per_point.items())
    )
