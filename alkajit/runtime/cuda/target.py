"""Runs map kernels on one GPU."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...codegen import gpu_kernels
from ...codegen.frame import FramePacker, Signature
from ...ir import Program
from ..cache.programs import Keyed
from ..target import Kernel, Launch, Words
from .gpu import Gpu
from .module import load_module

_OPERATIONS_PER_SECOND = 4e12  # roughly, between a desktop card in float64 and a server's


class GpuTarget(NamedTuple):
    gpu: Gpu

    def scratch(self, nbytes: int, stream: int) -> tuple[object, int]:
        return self.gpu.allocate(nbytes, stream)

    def compile(self, keyed: Keyed, signature: Signature) -> Kernel:
        gpu, text = self.gpu, functools.partial(gpu_kernels.map_kernel, keyed.program, signature)
        module = load_module(gpu, ("map", keyed.digest, signature), text, gpu_kernels.MAP_ENTRY)
        points = gpu_kernels.points_per_thread(keyed.program, signature)

        def bind(packer: FramePacker, sources: Sequence[int], count: int) -> Launch:
            threads = -(-count // points)
            if signature.frame_size <= gpu_kernels.LARGEST_INLINE_FRAME:
                return module.bind_frame(packer, sources, threads)

            def with_frame_uploaded(words: Words, stream: int, repeats: float = 1) -> None:
                frame = packer.pack([words[source] for source in sources])
                _owner, address = gpu.allocate(len(frame), stream)
                gpu.upload(address, frame, len(frame), stream)
                module.launch([address], threads, stream)

            return with_frame_uploaded

        return bind


def arithmetic_seconds(program: Program, repeats: float) -> float:
    """For one point among very many."""
    return max(program.cost * repeats, 1) / _OPERATIONS_PER_SECOND
