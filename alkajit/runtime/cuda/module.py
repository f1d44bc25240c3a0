"""A kernel, compiled or taken from the cache, and loaded on one GPU.

This calls the driver itself: `cuda.core.ObjectCode` gives no log when loading fails, and never unloads.
"""

import contextlib
import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from alkajit.codegen.abi import WORD
from alkajit.codegen.gpu import kernels
from alkajit.codegen.gpu.collectives import WARP
from alkajit.codegen.gpu.kernels import BLOCK
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx import libdevice, nvptx, ptxas
from alkajit.codegen.ptx.emission import Part
from alkajit.codegen.ptx.nvptx import Compiled
from alkajit.errors import AlkajitError, LaunchError
from alkajit.runtime.cache import cached
from alkajit.runtime.cache.parts import compile_parts
from alkajit.runtime.native import helpers
from alkajit.runtime.native.builtin import builtin
from alkajit.runtime.native.structs import GpuLaunch, Slot
from alkajit.runtime.queues import Queue, Recording
from alkajit.runtime.target import Run
from alkajit.support import collector
from alkajit.support.compile_status import compile_status
from . import capture_state, linker
from .device import Gpu
from .driver import api, check, functions_of

_MAX_BLOCKS = 2**31 - 1
_HEADER = struct.Struct("=Q")  # of a cache entry: the dynamic shared memory of each thread
_UNLOADED_TOGETHER = 32
# Unloading waits for the whole GPU, since a kernel may still be queued. So no finaliser does it.
_unused: dict[Gpu, list[Any]] = defaultdict(list)


class Module:
    """A kernel loaded on a GPU from `image`, which is a cubin, or PTX that ends in a zero byte."""

    def __init__(self, gpu: Gpu, image: bytes, entry: str) -> None:
        self.gpu = gpu
        cu, log = gpu.api, linker.Log(gpu)
        unload_unused(gpu)
        with gpu.relaxed_capture_mode():
            handle = log.check(cu.cuModuleLoadDataEx(image, *log.options))
            weakref.finalize(self, _unused[gpu].append, handle).atexit = False
            self.function = check("finding the kernel", cu.cuModuleGetFunction(handle, entry.encode()))
        self.thread_shared_bytes = 0  # of dynamic shared memory

    def reserve_shared_memory(self, thread_bytes: int) -> "Module":
        """Give each thread of every launch so much dynamic shared memory. Return the module."""
        self.thread_shared_bytes = thread_bytes
        if thread_bytes:  # a block gets over 48 KiB only on request
            cu, function, action = self.gpu.api, self.function, "reserving shared memory"
            opt_in = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            static = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            dynamic = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.gpu.relaxed_capture_mode():
                most = check(action, cu.cuDeviceGetAttribute(opt_in, self.gpu.info.handle))
                most -= check(action, cu.cuFuncGetAttribute(static, function))
                check(action, cu.cuFuncSetAttribute(function, dynamic, most))
        return self

    def shared_bytes(self, threads: int) -> int:
        """The dynamic shared memory of a block of this size. A partial warp takes as much as a whole one."""
        return self.thread_shared_bytes * (threads + -threads % WARP)

    def resident_blocks(self, threads: int) -> int:
        """The number of blocks of this size that the whole GPU runs at once."""
        with self.gpu.relaxed_capture_mode():
            result = self.gpu.api.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                self.function, threads, self.shared_bytes(threads)
            )
        return max(int(check("sizing the kernel", result)), 1) * self.gpu.info.multiprocessors

    def bind(
        self,
        buffer: bytes,
        blocks: int,
        threads: int,
        slots: Sequence[Slot] = (),
        uses_pdl: bool = False,
        points: int = 0,
        few: int = 0,
    ) -> Run:
        """Make the native function that launches the kernel, after it has filled the buffer's `slots`.

        With `points`, the last slot is a count of points, and it decides the blocks. Each thread then takes
        so many, or one if the count is at most `few`.
        """
        closure = GpuLaunch(
            **functions_of(GpuLaunch),
            context=int(self.gpu.context),
            kernel=int(self.function),
            blocks=_capped(blocks),
            threads=threads,
            shared_bytes=self.shared_bytes(threads),
            points=points,
            few=few,
            uses_pdl=uses_pdl and self.gpu.has_pdl,
            slots=len(slots),
            buffer_words=len(buffer) // WORD,
            raise_error=_raise_launch_error,
            none=None,
        )
        run: Run = builtin(helpers.LAUNCH, closure, b"".join(map(bytes, slots)) + buffer, self)
        return run


class LaunchStep(NamedTuple):
    """One launch with all its arguments, which can be queued or recorded."""

    module: Module
    buffer: bytes
    blocks: int
    threads: int  # in each block

    @classmethod
    def of_integers(cls, module: Module, words: Sequence[int], count: int) -> "LaunchStep":
        """A launch of at least `count` threads, for a kernel whose parameters are all 64-bit integers."""
        return cls(module, struct.pack(f"={len(words)}q", *words), -(-count // BLOCK), BLOCK)

    def launch(self, queue: Queue, uses_pdl: bool = False) -> None:
        if isinstance(queue, Recording):
            queue.steps.append(self)
            return
        with self.module.gpu:
            self.module.bind(self.buffer, self.blocks, self.threads, (), uses_pdl)([], queue)

    def describe(self, action: str, *calls: Callable[[Any], Any]) -> Any:
        """Call each of `calls` on this launch's `CUDA_KERNEL_NODE_PARAMS`, and return the last result."""
        buffer = ctypes.create_string_buffer(self.buffer)
        words = range(ctypes.addressof(buffer), ctypes.addressof(buffer) + len(self.buffer), WORD)
        node, pointers = self.module.gpu.api.CUDA_KERNEL_NODE_PARAMS(), (ctypes.c_void_p * len(words))(*words)
        node.func, node.kernelParams = self.module.function, ctypes.addressof(pointers)
        node.gridDimX, node.gridDimY, node.gridDimZ = _capped(self.blocks), 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self.threads, 1, 1
        node.sharedMemBytes = self.module.shared_bytes(self.threads)
        return [check(action, call(node), LaunchError) for call in calls].pop()


def _capped(blocks: int) -> int:
    return min(blocks, _MAX_BLOCKS + 1)  # which the driver refuses


def _raise_launch_error(status: int) -> None:
    check("launching the kernel", (api().CUresult(status),), LaunchError)


def load_module(
    gpu: Gpu, key: tuple[object, ...], kernel: Callable[[], FunctionWriter], entry: str
) -> Module:
    """Compile a kernel for a GPU, or take it from the cache, and load it. `key` must identify its code."""
    capability = nvptx.nearest_capability(gpu.info.capability)

    @compile_status("generating code for the GPU")
    def compile() -> Compiled:
        written, assembler = collector.pausing(kernel)(), ptxas.assembler(gpu.info.capability)
        return kernels.compile_kernel(
            written, capability, run=compile_parts, assembler=assembler, driver_version=gpu.driver_version
        )

    return load_compiled(gpu, (*key, libdevice.version()), compile, entry)


def load_compiled(gpu: Gpu, key: tuple[object, ...], compile: Callable[[], Compiled], entry: str) -> Module:
    @compile_status("assembling code for the GPU")
    def assemble(code: Compiled) -> tuple[Module, bytes]:
        if code.has_parts:
            return _load_parts(gpu, code.parts, entry)
        if cubin := ptxas.assemble(code.ptx, gpu.info.capability):
            with contextlib.suppress(AlkajitError):  # ptxas may be of a later CUDA than the driver
                return Module(gpu, cubin, entry), cubin
        return Module(gpu, ptx := code.ptx.encode() + b"\0", entry), ptx

    def build() -> tuple[Module, bytes]:
        module, image = assemble(code := compile())
        module.reserve_shared_memory(code.thread_shared_bytes)
        return module, _HEADER.pack(code.thread_shared_bytes) + image

    def load(data: bytes) -> Module:
        return Module(gpu, data[_HEADER.size :], entry).reserve_shared_memory(*_HEADER.unpack_from(data))

    tools = gpu.info.capability, gpu.driver_version, ptxas.version()
    return cached((*key, *tools), build, load, place=gpu)


def _load_parts(gpu: Gpu, parts: Sequence[Part], entry: str) -> tuple[Module, bytes]:
    """Link and load a kernel's modules. If ptxas fails on any, the driver assembles all."""
    cubins = [part.cubin for part in parts]
    if not all(cubins) and (assembler := ptxas.assembler(gpu.info.capability)):
        missing = (part for part in parts if not part.cubin)
        made = compile_parts(ptxas.Assembly(part.ptx, assembler) for part in missing)
        cubins = [cubin or made.pop(0) for cubin in cubins]
    if all(cubins):  # the two may differ in their calling convention
        with contextlib.suppress(AlkajitError):  # ptxas may be of a later CUDA than the driver
            return Module(gpu, linked := linker.link_cubins(gpu, [*filter(None, cubins)]), entry), linked
    return Module(gpu, linked := linker.link_ptx(gpu, parts), entry), linked


def unload_unused(gpu: Gpu) -> None:
    """Unload the kernels that nothing holds, if they are many and no graph may be being captured."""
    if len(unused := _unused[gpu]) < _UNLOADED_TOGETHER:
        return
    with capture_state.begin_lock, gpu.relaxed_capture_mode():
        if not gpu.may_be_capturing():
            handles = [unused.pop() for _ in range(len(unused))]
            check("waiting for the GPU", gpu.api.cuCtxSynchronize())
            for handle in handles:
                check("unloading a kernel", gpu.api.cuModuleUnload(handle))
