"""A kernel, compiled or taken from the cache, and loaded on one GPU.

This calls the driver itself: `cuda.core.ObjectCode` gives no log when loading fails, and never unloads.
"""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from alkajit.codegen.abi import WORD, ArgumentPacker
from alkajit.codegen.gpu import kernels
from alkajit.codegen.llvm.toolchain import REPORT_BUG
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx import libdevice, nvptx, ptxas
from alkajit.codegen.ptx.nvptx import Compiled
from alkajit.errors import AlkajitError, CompileError, LaunchError
from alkajit.runtime.cache import cached
from alkajit.runtime.native import helpers
from alkajit.runtime.native.builtin import builtin
from alkajit.runtime.target import Launch
from alkajit.support.compile_status import compile_status
from . import capture_state
from .device import Gpu
from .driver import api, check

BLOCK = 128  # smaller blocks are bound by their launch rate; larger ones waste registers
_MOST_BLOCKS = 2**31 - 1
_SLOT_KINDS = "Qdf"  # as the native launch numbers them
_LOG_BYTES = 4096
_UNLOADED_TOGETHER = 32
# Unloading waits for the whole GPU, since a kernel may still be queued. So no finaliser does it.
_unused: dict[Gpu, list[Any]] = defaultdict(list)


class Module:
    """`image` is machine code, or PTX that ends in a zero byte."""

    follows_ours = False  # whether each launch comes after a kernel of ours, and so may start early

    def __init__(self, gpu: Gpu, image: bytes, entry: str) -> None:
        self.gpu = gpu
        cu, log = gpu.api, _Log(gpu)
        with gpu.relaxed_capture_mode():
            _unload_unused(gpu)
            handle = log.check(cu.cuModuleLoadDataEx(image, *log.options))
            weakref.finalize(self, _unused[gpu].append, handle).atexit = False
            self.function = check("finding the kernel", cu.cuModuleGetFunction(handle, entry.encode()))

    def resident_blocks(self, threads: int) -> int:
        """How many of this size the whole GPU runs at once."""
        with self.gpu.relaxed_capture_mode():
            result = self.gpu.api.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, threads, 0)
        return max(int(check("sizing the kernel", result)), 1) * self.gpu.info.multiprocessors

    def bind_frame(self, packer: ArgumentPacker, sources: Sequence[int], blocks: int, threads: int) -> Launch:
        """The only parameter is a frame, whose slots take the words with these numbers."""
        frame = packer.pack([0] * len(sources))
        recipe = [
            *_native_functions(),
            *(int(self.gpu.context), int(self.function)),
            *(_capped(blocks), threads, len(frame) // WORD, len(sources)),
            *(id(_raise_launch_error), id(None), int(self.follows_ours and self.gpu.has_pdl)),
        ]
        for source, code in zip(sources, packer.slots, strict=True):
            recipe += source, _SLOT_KINDS.index(code)
        launch: Launch = builtin(helpers.LAUNCH_CALL, recipe, (self, _raise_launch_error), frame)
        return launch


class Step(NamedTuple):
    """One launch, as a value."""

    module: Module
    parameters: tuple[bytes, ...]
    blocks: int
    threads: int  # in each block

    @classmethod
    def of_words(cls, module: Module, args: Sequence[int], blocks: int, threads: int = BLOCK) -> "Step":
        """Each parameter is one 64-bit integer."""
        return cls(module, tuple(struct.pack("=q", word) for word in args), blocks, threads)

    def launch(self, stream: int, uses_pdl: bool = False) -> None:
        gpu, function, pointers = self.module.gpu, self.module.function, self._pointers()
        cu, config = gpu.api, self._sized(gpu.api.CUlaunchConfig())
        config.hStream = stream
        if uses_pdl:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        with gpu:
            result = cu.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0)
        check("launching the kernel", result, LaunchError)

    def describe(self, action: str, *calls: Callable[[Any], Any]) -> Any:
        """Hand the driver's functions the parameters of a graph's node, and give the last one's result."""
        parameters, pointers = self._sized(self.module.gpu.api.CUDA_KERNEL_NODE_PARAMS()), self._pointers()
        parameters.func, parameters.kernelParams = self.module.function, ctypes.addressof(pointers)
        return [check(action, call(parameters), LaunchError) for call in calls].pop()

    def _pointers(self) -> Any:
        return (ctypes.c_char_p * len(self.parameters))(*self.parameters)

    def _sized(self, launch: Any) -> Any:
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = _capped(self.blocks), 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self.threads, 1, 1
        return launch


def _capped(blocks: int) -> int:
    return min(blocks, _MOST_BLOCKS + 1)  # which the driver refuses


@functools.cache
def _native_functions() -> list[int]:
    names = b"cuCtxGetCurrent", b"cuCtxPushCurrent", b"cuCtxPopCurrent", b"cuLaunchKernelEx"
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

    @compile_status("generating code for the GPU")
    def compile() -> Compiled:
        return kernels.compile_kernel(kernel(), capability)

    return load_compiled(gpu, (*key, libdevice.version()), compile, entry)


def load_compiled(gpu: Gpu, key: tuple[object, ...], compile: Callable[[], Compiled], entry: str) -> Module:
    @compile_status("assembling code for the GPU")
    def assemble(code: Compiled) -> tuple[Module, bytes]:
        ptx = code.ptx.encode() + b"\0"
        if code.in_parts:
            return Module(gpu, linked := _link(gpu, ptx), entry), linked
        if cubin := ptxas.assemble(code.ptx, gpu.info.capability):
            with contextlib.suppress(AlkajitError):  # ptxas may be of a later CUDA than the driver
                return Module(gpu, cubin, entry), cubin
        return Module(gpu, ptx, entry), ptx

    tools = gpu.info.capability, gpu.driver_version, ptxas.version()
    return cached(
        (*key, *tools), lambda: assemble(compile()), lambda image: Module(gpu, image, entry), place=gpu
    )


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
    if len(unused := _unused[gpu]) < _UNLOADED_TOGETHER:
        return
    with capture_state.beginning:
        if not gpu.may_be_capturing():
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
