"""A kernel, compiled or taken from the cache, and loaded on one GPU.

This calls the driver itself: `cuda.core.ObjectCode` gives no log when loading fails, and never unloads.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ...codegen import libdevice, nvptx, ptxas
from ...codegen.nvptx import Compiled
from ...codegen.toolchain import REPORT_BUG
from ...codegen.writer import FunctionWriter
from ...errors import AlkajitError, CompileError, LaunchError
from ..cache import cached
from .driver import check
from .gpu import Gpu

_BLOCK = 128  # smaller blocks are bound by their launch rate; larger ones waste registers
_LOG_BYTES = 4096
_UNLOADED_TOGETHER = 32
# Unloading waits for the whole GPU, since a kernel may still be queued. So no finaliser does it.
_unused: dict[Gpu, list[Any]] = defaultdict(list)


class Module:
    """`image` is machine code, or PTX that ends in a zero byte."""

    def __init__(self, gpu: Gpu, image: bytes, entry: str) -> None:
        self._gpu = gpu
        self._current_context, self._launch_kernel = gpu.api.cuCtxGetCurrent, gpu.api.cuLaunchKernel
        cu, log = gpu.api, _Log(gpu)
        with gpu:
            _unload_unused(gpu)
            handle = log.check(cu.cuModuleLoadDataEx(image, *log.options))
            weakref.finalize(self, _unused[gpu].append, handle).atexit = False
            self._function = check("finding the kernel", cu.cuModuleGetFunction(handle, entry.encode()))

    def launch(self, parameters: int, threads: int, stream: int) -> None:
        """Queue at least this many threads. `parameters` is the address of a pointer to each parameter."""
        if self._current_context()[1] != self._gpu.context:
            with self._gpu:
                return self.launch(parameters, threads, stream)
        blocks = -(-threads // _BLOCK)
        result = self._launch_kernel(self._function, blocks, 1, 1, _BLOCK, 1, 1, 0, stream, parameters, 0)
        if result[0]:
            check("launching the kernel", result, LaunchError)
        return None

    def launch_words(self, words: Sequence[int], threads: int, stream: int) -> None:
        """Each parameter is one 64-bit integer."""
        values = (ctypes.c_int64 * len(words))(*words)
        start = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(words))(*range(start, start + ctypes.sizeof(values), 8))
        self.launch(ctypes.addressof(pointers), threads, stream)


def load_module(
    gpu: Gpu, key: tuple[object, ...], kernel: Callable[[], FunctionWriter], entry: str
) -> Module:
    """`key` tells all that shapes the kernel."""
    capability = nvptx.nearest_capability(gpu.info.capability)
    key = (*key, libdevice.version())
    return load_compiled(gpu, key, lambda: nvptx.compile_ptx(kernel(), capability), entry)


def load_compiled(gpu: Gpu, key: tuple[object, ...], compile: Callable[[], Compiled], entry: str) -> Module:
    def build() -> tuple[Module, bytes]:
        code = compile()
        ptx = code.ptx.encode() + b"\0"
        try:
            if cubin := _link(gpu, ptx) if code.in_parts else ptxas.assemble(code.ptx, gpu.info.capability):
                return Module(gpu, cubin, entry), cubin
        except AlkajitError:  # ptxas may be of a later CUDA than the driver
            if code.in_parts:
                raise
        return Module(gpu, ptx, entry), ptx

    tools = gpu.info.capability, gpu.api.cuDriverGetVersion()[1], ptxas.version()
    return cached((*key, *tools), build, lambda image: Module(gpu, image, entry), place=gpu)


def _link(gpu: Gpu, ptx: bytes) -> bytes:
    """The driver's linker assembles each function by itself: far sooner, but into slower code."""
    cu, log = gpu.api, _Log(gpu)
    with gpu:
        linker = log.check(cu.cuLinkCreate(*log.options))
        try:
            kind = cu.CUjitInputType.CU_JIT_INPUT_PTX
            log.check(cu.cuLinkAddData(linker, kind, ptx, len(ptx), b"kernel", 0, [], []))
            result = cu.cuLinkComplete(linker)
            return ctypes.string_at(int(log.check(result[:2])), result[2])
        finally:
            cu.cuLinkDestroy(linker)


def _unload_unused(gpu: Gpu) -> None:
    if len(unused := _unused[gpu]) >= _UNLOADED_TOGETHER:
        handles = [unused.pop() for _ in range(len(unused))]
        check("waiting for the GPU", gpu.api.cuCtxSynchronize())
        for handle in handles:
            check("unloading a kernel", gpu.api.cuModuleUnload(handle))


class _Log:
    """What the driver's assembler has to say."""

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
