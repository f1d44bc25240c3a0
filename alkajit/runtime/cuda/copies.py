"""Copies to, from and within a GPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...codegen import gpu_kernels
from ..boxes import Box, boxes, cut
from ..layout import Form, collapse, contiguous_strides, is_contiguous
from ..values import address_of, host_memory, without_repeats
from .gpu import Gpu
from .lanes import Lane, lanes_of
from .memory import ordered
from .module import Module, load_module
from .streams import Stream
from .view import GpuView, new_views

_LARGEST_QUEUED_UPLOAD = 2**16  # the driver takes a copy of so much at once, without waiting for the stream


def upload(gpu: Gpu, array: NDArray[Any], stream: Stream) -> GpuView:
    """A new array, in which a broadcast axis still takes no memory."""
    stored = without_repeats(array)
    (view,) = new_views(gpu, [Form(stored.shape, stored.dtype)], stream)
    write(view, stored)
    return view if stored.shape == array.shape else view.broadcast_to(array.shape)


def write(destination: GpuView, array: NDArray[Any]) -> None:
    """The destination is contiguous, and has the array's shape. The array is free to change on return."""
    memory, nbytes = destination.memory, destination.form.nbytes
    stream = memory.home.handle

    def send(lane: Lane, box: Box, staged: NDArray[Any], address: int) -> None:
        np.copyto(staged, cut(array, box, array.ndim), "unsafe")
        lane.upload(address, 0, staged.nbytes)

    with ordered(memory.gpu, stream, [], [memory]):
        if nbytes > _LARGEST_QUEUED_UPLOAD:
            _in_chunks(destination, send)
        elif nbytes:
            pageable = np.array(array, destination.dtype, order="C")  # pinned memory would be read later
            memory.gpu.upload(destination.ptr, address_of(pageable), nbytes, stream)


def download(source: GpuView) -> NDArray[Any]:
    with host_memory():
        array = np.empty(source.shape, source.dtype)

    def fetch(lane: Lane, box: Box, staged: NDArray[Any], address: int) -> None:
        lane.download(address, 0, staged.nbytes)
        np.copyto(cut(array, box, array.ndim), staged)

    if array.size:
        _in_chunks(source if is_contiguous(source) else compacted(source, source.memory.home), fetch)
    return array


def compacted(source: GpuView, stream: Stream) -> GpuView:
    """A contiguous copy."""
    (result,) = new_views(source.memory.gpu, [source.form], stream)
    copy(result, source, stream)
    return result


def copy(destination: GpuView, source: GpuView, stream: Stream) -> None:
    """They have one GPU, shape and dtype, and may overlap."""
    if not (count := math.prod(source.shape)):
        return
    if destination.may_overlap(source):
        source = compacted(source, stream)
    gpu = source.memory.gpu
    with ordered(gpu, stream.handle, [source.memory], [destination.memory]):
        if is_contiguous(destination) and is_contiguous(source):
            gpu.copy(destination.ptr, source.ptr, source.form.nbytes, stream.handle)
            return
        if source.dtype.kind == "c":  # it may be aligned only as its parts are
            destination, source, count = _as_pairs(destination), _as_pairs(source), 2 * count
        extents, strides = collapse(source.shape, [destination, source])
        axes = reversed(list(zip(extents, *strides, strict=True)))
        words = [count, destination.ptr, source.ptr, *(word for axis in axes for word in axis)]
        _copy_kernel(gpu, len(extents), source.dtype.itemsize).launch_words(words, count, stream.handle)


@functools.cache
def _copy_kernel(gpu: Gpu, rank: int, itemsize: int) -> Module:
    kernel = functools.partial(gpu_kernels.copy_kernel, rank, itemsize)
    return load_module(gpu, ("copy", rank, itemsize), kernel, gpu_kernels.COPY_ENTRY)


def _in_chunks(view: GpuView, move: Callable[[Lane, Box, NDArray[Any], int], None]) -> None:
    """`move` also gets the box's place in the lane's pinned memory, and its address on the GPU."""
    gpu, itemsize = view.memory.gpu, view.dtype.itemsize
    strides, most = contiguous_strides(view.shape, itemsize), lanes_of(gpu).chunk_bytes(view.form.nbytes)

    def work(lane: Lane, box: Box) -> None:
        staged = np.ndarray([part.stop - part.start for part in box], view.dtype, lane.host)
        move(lane, box, staged, view.ptr + sum(part.start * n for part, n in zip(box, strides, strict=True)))

    gpu.wait(view.memory.home.handle)
    lanes_of(gpu).run(boxes(view.shape, lambda shape: math.prod(shape) * itemsize <= most), work)


def _as_pairs(view: GpuView) -> GpuView:
    part = np.finfo(view.dtype).dtype
    return view._replace(dtype=part, shape=(*view.shape, 2), strides=(*view.strides, part.itemsize))
