"""Copies to, from and within a GPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...codegen import gpu_kernels
from ..boxes import Box, boxes, cut
from ..cpu.packer import Packer, touch_pages
from ..layout import Form, collapse, is_contiguous
from ..values import address_of, host_memory, without_repeats
from .gpu import Gpu
from .lanes import Lane, Start, chunk_bytes, lanes_of
from .memory import ordered
from .module import Module, load_module
from .view import GpuView, new_views

_MOST_PAGEABLE_BYTES = 2**16  # the driver takes a copy of so much at once, without waiting for the stream


def upload(gpu: Gpu, array: NDArray[Any], stream: int) -> GpuView:
    """A new array, in which a broadcast axis still takes no memory."""
    stored = without_repeats(array)
    (view,) = new_views(gpu, [Form(stored.shape, stored.dtype)], stream)
    write(view, stored)
    return view if stored.shape == array.shape else view.broadcast_to(array.shape)


def write(destination: GpuView, array: NDArray[Any]) -> None:
    """The destination is contiguous, and has the array's shape. The array is free to change on return."""
    memory, nbytes = destination.memory, destination.form.nbytes
    gpu, stream, is_small = memory.gpu, memory.home, nbytes <= _MOST_PAGEABLE_BYTES
    if is_small or array.dtype != destination.dtype:
        with host_memory():
            array = np.array(array, destination.dtype, order="C")  # the driver would read pinned memory later

    def send(lane: Lane, box: Box) -> None:
        part = cut(array, box, array.ndim)
        Packer([part]).copy(lane.host, [address_of(part)], inward=True)
        gpu.upload(_corner(destination, box), lane.host, part.nbytes, lane.stream)

    with ordered(gpu, stream, [], [memory]):
        if is_small:
            gpu.upload(destination.ptr, address_of(array), nbytes, stream)
        else:
            _in_chunks(destination, send)


def download(source: GpuView) -> NDArray[Any]:
    gpu, home = source.memory.gpu, source.memory.home
    source = source if is_contiguous(source) else compacted(source, home)
    with host_memory():
        array = np.empty(source.shape, source.dtype)

    def fetch(lane: Lane, box: Box) -> Callable[[], None]:
        part = cut(array, box, array.ndim)
        gpu.download(lane.host, _corner(source, box), part.nbytes, lane.stream)
        return lambda: Packer([part]).copy(lane.host, [address_of(part)], inward=False)

    if array.nbytes <= _MOST_PAGEABLE_BYTES:
        gpu.download(address_of(array), source.ptr, array.nbytes, home)
        gpu.wait(home)
    else:
        touch_pages(array)
        _in_chunks(source, fetch)
    return array


def compacted(source: GpuView, stream: int) -> GpuView:
    """A contiguous copy."""
    (result,) = new_views(source.memory.gpu, [source.form], stream)
    copy(result, source, stream)
    return result


def copy(destination: GpuView, source: GpuView, stream: int) -> None:
    """They have one GPU, shape and dtype, and may overlap."""
    if not (count := math.prod(source.shape)):
        return
    if destination.may_overlap(source):
        source = compacted(source, stream)
    gpu = source.memory.gpu
    with ordered(gpu, stream, [source.memory], [destination.memory]):
        if is_contiguous(destination) and is_contiguous(source):
            gpu.copy(destination.ptr, source.ptr, source.form.nbytes, stream)
            return
        if source.dtype.kind == "c":  # it may be aligned only as its parts are
            destination, source, count = _as_pairs(destination), _as_pairs(source), 2 * count
        extents, strides = collapse(source.shape, [destination, source])
        axes = reversed(list(zip(extents, *strides, strict=True)))
        words = [count, destination.ptr, source.ptr, *(word for axis in axes for word in axis)]
        _copy_kernel(gpu, len(extents), source.dtype.itemsize).launch(words, count, stream)


@functools.cache
def _copy_kernel(gpu: Gpu, rank: int, itemsize: int) -> Module:
    kernel = functools.partial(gpu_kernels.copy_kernel, rank, itemsize)
    return load_module(gpu, ("copy", rank, itemsize), kernel, gpu_kernels.COPY_ENTRY)


def _in_chunks(view: GpuView, start: Start) -> None:
    gpu, most = view.memory.gpu, chunk_bytes(view.form.nbytes) // view.dtype.itemsize
    gpu.wait(view.memory.home)
    lanes_of(gpu).run(boxes(view.shape, lambda shape: math.prod(shape) <= most), start)


def _corner(view: GpuView, box: Box) -> int:
    return view.ptr + sum(part.start * stride for part, stride in zip(box, view.strides, strict=True))


def _as_pairs(view: GpuView) -> GpuView:
    part = np.finfo(view.dtype).dtype
    return view._replace(dtype=part, shape=(*view.shape, 2), strides=(*view.strides, part.itemsize))
