"""Runs map kernels on NumPy arrays."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...codegen import cpu_kernel, splitting
from ...codegen.frame import FramePacker, Signature
from ...codegen.host import Host, detect_host
from ...ir import Program
from ..cache.programs import Keyed
from ..layout import Form, contiguous_strides, round_up
from ..progress import report
from ..target import Kernel, Launch, Words
from ..values import MOST_AXES, address_of, no_host_memory
from .library import Library, load_library
from .threads import run_kernel

_CACHE_LINE = 64
_PAGE = 4096
_LONGEST_WHOLE_KERNEL = 8000  # lines of LLVM: a few seconds of compiling
# Rough rates of one core.
_VECTOR_OPERATIONS_PER_SECOND = 3e9
_BYTES_PER_SECOND = 20e9


class CpuTarget(NamedTuple):
    host: Host

    def scratch(self, nbytes: int, stream: int) -> tuple[object, int]:
        block = np.empty(nbytes, np.uint8)
        return block, address_of(block)

    def compile(self, keyed: Keyed, signature: Signature) -> Kernel:
        library, program = self.load(keyed, signature), keyed.program
        nbytes = signature.dtype.itemsize * (len(program.outputs) + sum(map(bool, signature.operands)))
        seconds = self.arithmetic_seconds(program, signature.dtype) + nbytes / _BYTES_PER_SECOND

        def bind(packer: FramePacker, sources: Sequence[int], count: int) -> Launch:
            finished = report if count > 1 else None  # one point may be a stage of a larger call

            read = operator.itemgetter(*sources) if len(sources) > 1 else lambda words: [words[sources[0]]]

            def launch(words: Words, stream: int, repeats: float = 1) -> None:
                frame = packer.pack(read(words))
                run_kernel(library.addresses[cpu_kernel.ENTRY], frame, count, seconds * repeats, finished)

            return launch

        return bind

    def load(self, keyed: Keyed, signature: Signature) -> Library:
        def text() -> str:
            kernel = cpu_kernel.map_kernel(keyed.program, signature, self.host)
            is_long = len(kernel.lines) > _LONGEST_WHOLE_KERNEL
            return splitting.in_parts(kernel) if is_long else kernel.module_text()

        return load_library(("map", keyed.digest, signature), text, self.host, cpu_kernel.ENTRY)

    def arithmetic_seconds(self, program: Program, dtype: np.dtype[Any]) -> float:
        """For one point on one core."""
        return program.cost * dtype.itemsize / self.host.vector_bytes / _VECTOR_OPERATIONS_PER_SECOND


def cpu_target() -> CpuTarget:
    return CpuTarget(detect_host())


class HostAllocator:
    """One block for all results. Each starts a cache line, and none lie whole pages apart, in one set."""

    def __init__(self, forms: Sequence[Form]) -> None:
        # A run of equal arrays is made as the rows of one, which is several times quicker.
        self._runs, self._size = [], 0
        for form, equals in itertools.groupby(forms):
            pitch = round_up(form.nbytes, _CACHE_LINE)
            pitch += 0 if pitch % _PAGE else 2 * _CACHE_LINE
            count = len(list(equals))
            self._runs.append((*form, self._size, count, pitch))
            self._size += count * pitch

    def __call__(self, addresses: list[Any]) -> list[NDArray[Any]]:
        """It appends each array's address to the list."""
        try:
            block = np.empty(self._size + _CACHE_LINE, np.uint8)
        except (MemoryError, ValueError) as error:
            raise no_host_memory(error) from None
        address = address_of(block)
        skip = -address % _CACHE_LINE
        arrays: list[NDArray[Any]] = []
        for shape, dtype, start, count, pitch in self._runs:
            start += skip
            addresses += range(address + start, address + start + count * pitch, pitch)
            if count > 2 and 0 < len(shape) < MOST_AXES:
                strides = pitch, *contiguous_strides(shape, dtype.itemsize)
                arrays.extend(np.ndarray((count, *shape), dtype, block, start, strides))
            else:
                for offset in range(start, start + count * pitch, pitch):
                    arrays.append(np.ndarray(shape, dtype, block, offset))
        return arrays
