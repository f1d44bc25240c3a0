"""PTX loaded on one GPU.

This calls the driver itself: `cuda.core.ObjectCode` gives no log when loading fails, and never unloads.
"""

import array
import contextlib
import struct
import weakref
from typing import Any

from ...codegen.nvptx import Compiled
from ...codegen.toolchain import REPORT_BUG
from ...errors import AlkajitError, CompileError, LaunchError
from .driver import check
from .gpu import Gpu

_BLOCK = 128  # smaller blocks are bound by their launch rate; larger ones waste registers
_LOG_BYTES = 4096
# cuLaunchKernel's `extra` list and the size that it points to. The parameters follow them.
_EXTRA = struct.Struct("=6Q")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0


class Module:
    """It is unloaded when the last reference goes."""

    def __init__(self, gpu: Gpu, code: Compiled, entry: str) -> None:
        self._gpu = gpu
        cu, log, ptx = gpu.api, bytearray(_LOG_BYTES), code.ptx.encode() + b"\0"
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ]

        def loading(result: tuple[Any, ...]) -> Any:
            if result[0] == cu.CUresult.CUDA_ERROR_INVALID_PTX:
                reason = log.partition(b"\0")[0].decode(errors="replace")
                raise CompileError(f"the driver rejected the PTX: {reason}", REPORT_BUG)
            return check("loading the kernel", result)

        with gpu:
            if code.in_parts:  # the linker assembles each function by itself
                linker = loading(cu.cuLinkCreate(len(options), options, [log, len(log)]))
                try:
                    kind = cu.CUjitInputType.CU_JIT_INPUT_PTX
                    loading(cu.cuLinkAddData(linker, kind, ptx, len(ptx), b"kernel", 0, [], []))
                    handle = loading(cu.cuModuleLoadData(loading(cu.cuLinkComplete(linker)[:2])))
                finally:
                    cu.cuLinkDestroy(linker)
            else:
                handle = loading(cu.cuModuleLoadDataEx(ptx, len(options), options, [log, len(log)]))
            weakref.finalize(self, _unload, gpu, handle).atexit = False
            self._function = check("finding the kernel", cu.cuModuleGetFunction(handle, entry.encode()))

    def launch(self, parameters: bytes, threads: int) -> None:
        """Queue at least this many threads. `parameters` are laid out as the kernel declares them."""
        block = array.array("Q", bytes(_EXTRA.size) + parameters)
        extra = block.buffer_info()[0]
        start = extra + _EXTRA.size
        _EXTRA.pack_into(block, 0, _BUFFER_POINTER, start, _BUFFER_SIZE, start - 8, _END, len(parameters))
        gpu, blocks = self._gpu, -(-threads // _BLOCK)
        with gpu:
            result = gpu.api.cuLaunchKernel(
                self._function, blocks, 1, 1, _BLOCK, 1, 1, 0, gpu.stream, 0, extra
            )
        check("launching the kernel", result, LaunchError)


def _unload(gpu: Gpu, handle: Any) -> None:
    # Statuses are ignored: a finaliser has no caller to tell, and a broken context fails its next call.
    cu = gpu.api
    with contextlib.suppress(AlkajitError), gpu:
        cu.cuStreamSynchronize(gpu.stream)  # the kernel may still be queued
        cu.cuModuleUnload(handle)
