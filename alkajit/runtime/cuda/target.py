"""Runs map kernels on one GPU."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen import gpu_kernels, nvptx
from ...codegen.frame import Signature
from ...codegen.results import Placement
from ...ir import Program
from ..target import Kernel, Outputs
from ..values import without_repeats
from .array import DeviceArray, array_at, upload
from .gpu import Gpu
from .module import Module

_ALIGNMENT = 256  # of each result, so that a warp's stores fill whole cache lines


class _Uploaded(NamedTuple):
    """A host array on the GPU, where its broadcast axes still take no memory."""

    stored: DeviceArray
    ptr: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class GpuTarget(NamedTuple):
    gpu: Gpu

    def adopt(self, array: Any) -> DeviceArray | _Uploaded:
        if type(array) is DeviceArray:
            return array
        stored = upload(self.gpu, without_repeats(array))
        strides = tuple(new if old else 0 for old, new in zip(array.strides, stored.strides, strict=True))
        return _Uploaded(stored, stored.ptr, stored.dtype, array.shape, strides)

    def address(self, array: DeviceArray | _Uploaded) -> int:
        return array.ptr

    def allocate(
        self, placements: Sequence[Placement], pitches: int, batch: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Outputs:
        pitch = -(-math.prod(batch) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        owner, address = self.gpu.allocate(pitches * pitch)
        arrays = [
            array_at(self.gpu, owner, address + start * pitch, shape + batch, element)
            for element, shape, start in placements
        ]
        return Outputs(arrays, address, pitch)

    def compile(self, program: Program, signature: Signature) -> Kernel:
        gpu = self.gpu
        capability = nvptx.nearest_capability(gpu.info.capability)
        code = nvptx.compile_ptx(gpu_kernels.map_kernel(program, signature), capability)
        module = Module(gpu, code, gpu_kernels.MAP_ENTRY)
        points = gpu_kernels.points_per_thread(program, signature)

        def launch(frame: bytes, count: int, repeats: float) -> None:
            if len(frame) > gpu_kernels.LARGEST_INLINE_FRAME:
                table = upload(gpu, np.frombuffer(frame, np.uint8))
                frame = struct.pack("=Q", table.ptr)
            module.launch(frame, -(-count // points))

        return launch
