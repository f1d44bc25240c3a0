"""Runs map kernels on one GPU."""

import ctypes
from typing import NamedTuple

from ...codegen import gpu_kernels
from ...codegen.frame import Signature
from ...ir import Program
from ..cache.programs import Keyed
from ..target import Kernel
from .gpu import Gpu
from .module import load_module

_OPERATIONS_PER_SECOND = 4e12  # roughly, between a desktop card in float64 and a server's


class GpuTarget(NamedTuple):
    gpu: Gpu

    def scratch(self, nbytes: int, stream: int) -> tuple[object, int]:
        return self.gpu.allocate(nbytes, stream)

    def compile(self, keyed: Keyed, signature: Signature) -> Kernel:
        gpu, program = self.gpu, keyed.program
        module = load_module(
            gpu,
            ("map", keyed.digest, signature),
            lambda: gpu_kernels.map_kernel(program, signature),
            gpu_kernels.MAP_ENTRY,
        )
        points, launch = gpu_kernels.points_per_thread(program, signature), module.launch

        def with_frame_inline(frame: bytes, count: int, repeats: float, stream: int) -> None:
            pointer = ctypes.c_char_p(frame)
            launch(ctypes.addressof(pointer), -(-count // points), stream)

        def with_frame_uploaded(frame: bytes, count: int, repeats: float, stream: int) -> None:
            _owner, address = gpu.allocate(len(frame), stream)
            gpu.upload(address, frame, len(frame), stream)
            module.launch_words([address], -(-count // points), stream)

        is_inline = signature.frame_size <= gpu_kernels.LARGEST_INLINE_FRAME
        return with_frame_inline if is_inline else with_frame_uploaded


def arithmetic_seconds(program: Program, repeats: float) -> float:
    """For one point among very many."""
    return max(program.cost * repeats, 1) / _OPERATIONS_PER_SECOND
