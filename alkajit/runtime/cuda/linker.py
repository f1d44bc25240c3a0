"""Joins the modules of a kernel in parts into one cubin, with the driver's linker."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from alkajit.codegen.llvm.toolchain import REPORT_BUG
from alkajit.codegen.ptx import calls
from alkajit.codegen.ptx.emission import Part
from alkajit.errors import AlkajitError, CompileError
from alkajit.support import background, cores
from .device import Gpu
from .driver import check

_LOG_BYTES = 4096
_MAX_THREADS = 8  # each leaves a heap of tens of megabytes in this process
_POLL_SECONDS = 0.05


class Log:
    """A buffer for the error log of the driver's assembler."""

    def __init__(self, gpu: Gpu) -> None:
        self._text, self._invalid = bytearray(_LOG_BYTES), gpu.api.CUresult.CUDA_ERROR_INVALID_PTX
        option = gpu.api.CUjit_option
        names = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        self.options = len(names), names, [self._text, _LOG_BYTES]

    def check(self, result: tuple[Any, ...]) -> Any:
        if result[0] == self._invalid:
            reason = self._text.partition(b"\0")[0].decode(errors="replace")
            raise CompileError(f"the driver rejected the PTX: {reason}", REPORT_BUG)
        return check("loading the kernel", result)


def link_cubins(gpu: Gpu, cubins: Sequence[bytes]) -> bytes:
    with _linking(gpu) as linker:
        for cubin in cubins:
            linker.add_cubin(cubin)
        return linker.complete()


def link_ptx(gpu: Gpu, parts: Sequence[Part]) -> bytes:
    """Have the driver assemble the parts too."""
    if os.getenv("CUDA_CACHE_DISABLE", "0") == "0":
        _assemble_ahead(gpu, list(parts))
    with _linking(gpu) as linker:
        for part in parts:
            background.stop_if_cancelled()
            linker.add_ptx(part)
        return linker.complete()


def _assemble_ahead(gpu: Gpu, pending: list[Part]) -> None:
    """Fill the driver's own cache from several threads. One link assembles only one part at a time."""

    def assemble() -> None:
        with contextlib.suppress(IndexError, AlkajitError):  # the real link meets any fault again
            while True:
                with _linking(gpu) as linker:
                    linker.add_ptx(pending.pop())

    count, threads = min(cores.compiling_cores(), len(pending), _MAX_THREADS), []
    try:
        with contextlib.suppress(RuntimeError):  # there is no thread to spare
            for _ in range(count if count > 1 else 0):
                (thread := threading.Thread(target=assemble, name="alkajit assembler", daemon=True)).start()
                threads.append(thread)
        for thread in threads:
            while thread.is_alive():
                background.stop_if_cancelled()
                thread.join(_POLL_SECONDS)
    finally:
        pending.clear()
        for thread in threads:
            thread.join()


class _Linker:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._log = gpu, Log(gpu)
        self.state = self._log.check(gpu.api.cuLinkCreate(*self._log.options))

    def add_cubin(self, cubin: bytes) -> None:
        self._add(self._gpu.api.CUjitInputType.CU_JIT_INPUT_CUBIN, cubin)

    def add_ptx(self, part: Part) -> None:
        cu, ptx = self._gpu.api, calls.tuned(part.ptx, self._gpu.driver_version)
        self._add(cu.CUjitInputType.CU_JIT_INPUT_PTX, ptx.encode() + b"\0")

    def complete(self) -> bytes:
        result = self._gpu.api.cuLinkComplete(self.state)
        return ctypes.string_at(int(self._log.check(result[:2])), result[2])

    def _add(self, kind: Any, data: bytes) -> None:
        self._log.check(self._gpu.api.cuLinkAddData(self.state, kind, data, len(data), b"kernel", 0, [], []))


@contextlib.contextmanager
def _linking(gpu: Gpu) -> Iterator[_Linker]:
    with gpu:
        linker = _Linker(gpu)
        try:
            yield linker
        finally:
            gpu.api.cuLinkDestroy(linker.state)
