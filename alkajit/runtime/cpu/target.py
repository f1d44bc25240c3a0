"""Runs map kernels on NumPy arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...codegen import cpu_kernel, splitting
from ...codegen.frame import Signature
from ...codegen.host import Host, compile_object, detect_host, math_functions
from ...codegen.results import Placement
from ...ir import Program
from ..target import Kernel, Outputs
from ..values import host_memory, loadable
from .library import Library
from .threads import run_kernel

_CACHE_LINE = 64
_PAGE = 4096
_LONGEST_WHOLE_KERNEL = 8000  # lines of LLVM: a few seconds of compiling
# Rough rates of one core. They only decide how finely work is shared among threads.
_VECTOR_OPERATIONS_PER_SECOND = 3e9
_BYTES_PER_SECOND = 20e9


class CpuTarget(NamedTuple):
    host: Host

    def adopt(self, array: NDArray[Any]) -> NDArray[Any]:
        return loadable(array)

    def address(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def allocate(
        self, placements: Sequence[Placement], pitches: int, batch: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Outputs:
        """Each result starts a cache line, and results never lie whole pages apart, in one cache set."""
        pitch = -(-math.prod(batch) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        if pitch % _PAGE == 0:
            pitch += 2 * _CACHE_LINE
        with host_memory():
            block = np.empty(pitches * pitch + _CACHE_LINE, np.uint8)
        address = block.ctypes.data
        skip = -address % _CACHE_LINE
        arrays = [
            np.ndarray(shape + batch, element, block, skip + start * pitch)
            for element, shape, start in placements
        ]
        return Outputs(arrays, address + skip, pitch)

    def compile(self, program: Program, signature: Signature) -> Kernel:
        kernel = cpu_kernel.map_kernel(program, signature, self.host)
        is_long = len(kernel.lines) > _LONGEST_WHOLE_KERNEL
        code = compile_object(splitting.in_parts(kernel) if is_long else kernel.module_text(), self.host)
        library = Library(code, math_functions(kernel), [cpu_kernel.ENTRY])
        seconds = self._seconds_per_point(program, signature)
        return lambda frame, count, repeats: run_kernel(
            library.addresses[cpu_kernel.ENTRY], frame, count, seconds * repeats
        )

    def _seconds_per_point(self, program: Program, signature: Signature) -> float:
        size = signature.dtype.itemsize
        operations = program.cost * size / self.host.vector_bytes
        nbytes = size * (len(program.outputs) + sum(map(bool, signature.operands)))
        return operations / _VECTOR_OPERATIONS_PER_SECOND + nbytes / _BYTES_PER_SECOND


def cpu_target() -> CpuTarget:
    return CpuTarget(detect_host())
