"""Where an e-graph's arrays lie and its kernels run: one core of the CPU, or a GPU."""

import contextlib
import functools
import re
import struct
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.codegen.cpu.host import detect_host
from alkajit.errors import OutOfMemoryError
from alkajit.runtime.cache import get_or_create
from alkajit.runtime.cpu.threads import run_kernel
from alkajit.runtime.cuda.device import Gpu, open_gpu
from alkajit.runtime.cuda.driver import check
from alkajit.runtime.cuda.module import LaunchStep, load_module
from alkajit.runtime.native.jit import load_jit_module
from .kernels import ENTRY, KERNELS, LEADING_WORDS, WORDS, Kernel, matching, write_kernels

U32, U64 = np.dtype(np.uint32), np.dtype(np.uint64)
SMALLER_BUDGET = "The graph is as it was. Run with a smaller budget of rows, or fewer rules."
_MIN_CHECKED_BYTES = 2**27


class Buffer(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    size: int
    memory: Any  # keeps it alive


class Processor(ABC):
    """Allocates an e-graph's arrays on one device, and launches its kernels there."""

    name: str
    max_lane_bits: int  # log2 of the warp lanes that may share the matches of one e-node
    # Indices in one launch. Between launches, an interrupt gets through.
    _wave: int
    _wave_of_matches: int

    @abstractmethod
    def zeros(self, size: int, dtype: np.dtype[Any]) -> Buffer: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Buffer:
        """Make a buffer with the array's contents. The caller must not use the array again."""

    @abstractmethod
    def download(self, buffer: Buffer, size: int | None = None) -> NDArray[Any]:
        """Return the first `size` elements on the host, as an array that must only be read."""

    def launch(self, kernel: Kernel, count: int, *arguments: Buffer | int) -> None:
        assert len(arguments) == kernel.__code__.co_argcount - 1
        words = [one.address if isinstance(one, Buffer) else one for one in arguments]
        words += [0] * (WORDS - LEADING_WORDS - len(words))
        wave = self._wave_of_matches if kernel is matching.match else self._wave
        for start in range(0, count, wave):
            self._run(KERNELS.index(kernel), start, min(start + wave, count), words)

    @abstractmethod
    def _run(self, number: int, start: int, stop: int, words: list[int]) -> None: ...


class Cpu(Processor):
    name, max_lane_bits, _wave, _wave_of_matches = "cpu", 0, 2**22, 2**8

    def __init__(self) -> None:
        self._module = load_jit_module(
            ("egraph",), lambda: write_kernels(is_for_gpu=False).module_text(), detect_host(), ENTRY
        )

    def zeros(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        nbytes = size * dtype.itemsize
        # Linux grants any amount, and ends the process when that is used. Other arrays are not yet touched.
        if nbytes < _MIN_CHECKED_BYTES or 2 * nbytes < _available_bytes():
            with contextlib.suppress(MemoryError):
                return self.upload(np.zeros(size, dtype))
        raise OutOfMemoryError(
            f"the host has no room for {nbytes / 2**30:.3g} GiB more of e-graph", SMALLER_BUDGET
        )

    def upload(self, array: NDArray[Any]) -> Buffer:
        return Buffer(array.ctypes.data, array.dtype, array.size, array)

    def download(self, buffer: Buffer, size: int | None = None) -> NDArray[Any]:
        array: NDArray[Any] = buffer.memory.reshape(-1)[:size]
        return array

    def _run(self, number: int, start: int, stop: int, words: list[int]) -> None:
        buffer = struct.pack(f"={WORDS}q", number, start, stop, *words)
        run_kernel(self._module.addresses[ENTRY], buffer, stop - start, seconds_per_point=0)  # on this thread


class Cuda(Processor):
    max_lane_bits, _wave, _wave_of_matches = 5, 2**28, 2**24

    def __init__(self, gpu: Gpu) -> None:
        self.name = f"cuda:{gpu.ordinal}"
        self._gpu = gpu
        self._module = load_module(gpu, ("egraph",), lambda: write_kernels(is_for_gpu=True), ENTRY)
        self._stream = gpu.new_stream()

    def zeros(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        buffer, gpu = self._allocate(size, dtype), self._gpu
        if size:
            with gpu:
                cleared = gpu.api.cuMemsetD8Async(buffer.address, 0, size * dtype.itemsize, self._stream)
            check("clearing memory", cleared)
        return buffer

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self._allocate(array.size, array.dtype)
        with self._gpu.relaxed_capture_mode():
            self._gpu.upload(buffer.address, array.ctypes.data, array.nbytes, self._stream)
        return buffer

    def download(self, buffer: Buffer, size: int | None = None) -> NDArray[Any]:
        array = np.empty(buffer.size if size is None else size, buffer.dtype)
        with self._gpu.relaxed_capture_mode():
            self._gpu.download(array.ctypes.data, buffer.address, array.nbytes, self._stream)
        self._gpu.wait(self._stream)
        return array

    def _allocate(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        self._gpu.refuse_in_capture("an e-graph's work")
        try:
            block = self._gpu.pool.allocate(size * dtype.itemsize, self._stream)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(error.args[0], SMALLER_BUDGET) from None
        return Buffer(block.address, dtype, size, block)

    def _run(self, number: int, start: int, stop: int, words: list[int]) -> None:
        if start:
            self._gpu.wait(self._stream)
        LaunchStep.of_integers(self._module, [number, start, stop, *words], stop - start).launch(self._stream)


_processors: dict[Gpu | None, Processor] = {}


def processor(ordinal: int | None) -> Processor:
    """Return the processor for the GPU with this ordinal, or with None for the CPU."""
    if ordinal is None:
        return get_or_create(_processors, None, Cpu)
    return get_or_create(_processors, gpu := open_gpu(ordinal), functools.partial(Cuda, gpu))


def _available_bytes() -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text()):
            return 1024 * int(found[1])
    return float("inf")
