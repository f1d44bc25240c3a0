"""A kernel, compiled or taken from the cache, and loaded on one GPU.

This calls the driver itself: `cuda.core.ObjectCode` gives no log when loading fails, and never unloads.
"""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ...codegen import helpers, libdevice, nvptx, ptxas
from ...codegen.frame import WORD, FramePacker
from ...codegen.nvptx import Compiled
from ...codegen.toolchain import REPORT_BUG
from ...codegen.writer import FunctionWriter
from ...errors import AlkajitError, CompileError, LaunchError
from ..cache import cached
from ..cpu.builtin import builtin
from ..target import Launch
from .driver import api, check
from .gpu import Gpu

_BLOCK = 128  # smaller blocks are bound by their launch rate; larger ones waste registers
_MOST_BLOCKS = 2**31 - 1
_SLOT_KINDS = "Qdf"  # as the native launch numbers them
_LOG_BYTES = 4096
_UNLOADED_TOGETHER = 32
# Unloading waits for the whole GPU, since a kernel may still be queued. So no finaliser does it.
_unused: dict[Gpu, list[Any]] = defaultdict(list)


class Module:
    """`image` is machine code, or PTX that ends in a zero byte."""

    def __init__(self, gpu: Gpu, image: bytes, entry: str) -> None:
        self._gpu = gpu
        cu, log = gpu.api, _Log(gpu)
        with gpu:
            _unload_unused(gpu)
            handle = log.check(cu.cuModuleLoadDataEx(image, *log.options))
            weakref.finalize(self, _unused[gpu].append, handle).atexit = False
            self._function = check("finding the kernel", cu.cuModuleGetFunction(handle, entry.encode()))

    def launch(self, words: Sequence[int], threads: int, stream: int) -> None:
        """Queue at least this many threads. Each parameter is one 64-bit integer."""
        values = (ctypes.c_int64 * len(words))(*words)
        start = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(words))(*range(start, start + ctypes.sizeof(values), WORD))
        with self._gpu:
            result = self._gpu.api.cuLaunchKernel(
                self._function, _blocks(threads), 1, 1, _BLOCK, 1, 1, 0, stream, ctypes.addressof(pointers), 0
            )
        check("launching the kernel", result, LaunchError)

    def bind_frame(self, packer: FramePacker, sources: Sequence[int], threads: int) -> Launch:
        """The only parameter is a frame, whose slots take the words with these numbers."""
        frame = packer.pack([0] * len(sources))
        recipe = [
            *_native_functions(),
            *(int(self._gpu.context), int(self._function)),
            *(_blocks(threads), _BLOCK, len(frame) // WORD, len(sources)),
            *(id(_raise_launch_error), id(None)),
        ]
        for source, code in zip(sources, packer.slots, strict=True):
            recipe += source, _SLOT_KINDS.index(code)
        launch: Launch = builtin(helpers.LAUNCH_CALL, recipe, (self, _raise_launch_error), frame)
        return launch


def _blocks(threads: int) -> int:
    return min(-(-threads // _BLOCK), _MOST_BLOCKS + 1)  # which the driver refuses


@functools.cache
def _native_functions() -> list[int]:
    names = b"cuCtxGetCurrent", b"cuCtxPushCurrent", b"cuCtxPopCurrent", b"cuLaunchKernel"
    as_of_cuda_12 = 12000
    return [
        int(check("finding the driver's code", api().cuGetProcAddress(name, as_of_cuda_12, 0)[:2]))
        for name in names
    ]


def _raise_launch_error(status: int) -> None:
    check("launching the kernel", (api().CUresult(status),), LaunchError)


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
