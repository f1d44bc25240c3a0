"""The CUDA driver, loaded at first use, with its results turned into exceptions."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from alkajit.errors import AlkajitError, CaptureError, DriverError, LaunchError, OutOfMemoryError
from alkajit.support import lazy, locks
from . import capture_state

if TYPE_CHECKING:
    from alkajit.codegen.ptx import nvptx
else:
    nvptx = lazy.module("alkajit.codegen.ptx.nvptx")

# The handles of CUDA's two default streams.
LEGACY, PER_THREAD = 1, 2


@dataclass
class _Process:
    has_started: bool = False  # the driver
    is_forked: bool = False  # from one that had, so that the driver must not be called

    def note_fork(self) -> None:
        self.is_forked = self.has_started

    def is_over(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
        """Whether finalisers must leave the driver alone. At exit, no global name can be relied on."""
        return self.is_forked or is_finalizing()


process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.note_fork)


class NoGpuError(DriverError):
    """The machine has no GPU to use, as opposed to a broken one."""


FREE_MEMORY = "Drop device arrays that you no longer need, or work on the data in parts."
_RESTART = "CUDA cannot recover from this: check any pointers that you passed, and restart the process."
_WATCHDOG = "A GPU with a display ends long kernels. Restart the process, and work on the data in parts."
MATCH_BINDINGS = 'Update the NVIDIA driver, or run `pip install "cuda-python<13"`.'
_SPAWN = (
    'A forked process cannot use CUDA: start workers with "spawn" or "forkserver". Or keep the parent from '
    'starting CUDA, which a large call does unless it has device="cpu".'
)
_BY_RESULT: dict[str, tuple[type[AlkajitError], str]] = {
    "CUDA_ERROR_OUT_OF_MEMORY": (OutOfMemoryError, FREE_MEMORY),
    "CUDA_ERROR_NO_DEVICE": (NoGpuError, "Check nvidia-smi and CUDA_VISIBLE_DEVICES."),
    "CUDA_ERROR_NOT_INITIALIZED": (DriverError, _SPAWN),
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": (DriverError, "Update the NVIDIA driver, or name an older arch."),
    "CUDA_ERROR_STUB_LIBRARY": (DriverError, "Take the CUDA toolkit's folder of stubs off the library path."),
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (DriverError, "Restart the machine, or install the driver again."),
    "CUDA_ERROR_DEVICE_UNAVAILABLE": (DriverError, "Check the GPU's compute mode and users with nvidia-smi."),
    "CUDA_ERROR_LAUNCH_TIMEOUT": (LaunchError, _WATCHDOG),
    "CUDA_ERROR_ILLEGAL_ADDRESS": (LaunchError, _RESTART),
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": (LaunchError, _RESTART),
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": (LaunchError, _RESTART),
    "CUDA_ERROR_HARDWARE_STACK_ERROR": (LaunchError, _RESTART),
    "CUDA_ERROR_MISALIGNED_ADDRESS": (LaunchError, _RESTART),
    "CUDA_ERROR_LAUNCH_FAILED": (LaunchError, _RESTART),
}
# The driver's functions that native helpers call, by the names of the fields that hold them.
_NATIVE_FUNCTIONS = {
    "get_context": b"cuCtxGetCurrent",
    "push_context": b"cuCtxPushCurrent",
    "pop_context": b"cuCtxPopCurrent",
    "launch_kernel": b"cuLaunchKernelEx",
    "get_stream_context": b"cuStreamGetCtx",
    "is_capturing": b"cuStreamIsCapturing",
    "create_event": b"cuEventCreate",
    "record_event": b"cuEventRecord",
    "wait_for_event": b"cuStreamWaitEvent",
    "destroy_event": b"cuEventDestroy",
}


class DeviceInfo(NamedTuple):
    handle: Any
    name: str
    capability: int  # 90 for compute capability 9.0
    memory: int  # bytes
    multiprocessors: int
    reads_any_host_memory: bool  # so that a copy from it need not be staged before the call returns


def api() -> Any:
    """Return `cuda.bindings.driver`, and initialise it at the first call."""
    if process.is_forked:
        raise DriverError("this process was forked after CUDA had started", _SPAWN)
    if process.has_started:
        return _start()
    with locks.IMPORT:  # a fork waits for this lock, and so never splits the import or the start
        return _start()


@functools.cache
def _start() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DriverError(
            f"no GPU: cuda-python is missing ({error})", "Run `pip install cuda-python`."
        ) from None
    try:
        result = driver.cuInit(0)
    except (OSError, RuntimeError):
        raise NoGpuError(
            "no GPU: the NVIDIA driver's library was not found, or is older than CUDA 12",
            'Install the driver, or choose the device "cpu".',
        ) from None
    check("no GPU: starting the driver", result)
    process.has_started = True
    return driver


def check(action: str, result: tuple[Any, ...], otherwise: type[AlkajitError] = DriverError) -> Any:
    """Raise if a driver call failed, or else return the last item of its result."""
    status = result[0]
    if status:
        error, remedy = _BY_RESULT.get(status.name, (otherwise, "Run `alkajit doctor`."))
        if "_CAPTURE" in status.name:
            error, remedy = CaptureError, capture_state.RULES
        raise error(f"{action} failed with {status.name}", remedy)
    return result[-1]


@functools.cache
def functions_of(closure: type[ctypes.Structure]) -> dict[str, int]:
    """The addresses of the driver's functions that a native helper's closure holds, by field."""
    as_of_cuda_12 = 12000
    return {
        field: int(check("finding the driver's code", api().cuGetProcAddress(name, as_of_cuda_12, 0)[:2]))
        for field, name in _NATIVE_FUNCTIONS.items()
        if hasattr(closure, field)
    }


def version() -> int:
    """The newest CUDA version that the driver supports: 12030 for 12.3."""
    return int(check("asking for the driver's version", api().cuDriverGetVersion()))


def has_later_bindings() -> bool:
    """Whether cuda-bindings has a later major version than the driver, and so may need missing functions."""
    return bool(version() // 1000 < api().CUDA_VERSION // 1000)


def is_running() -> bool:
    """Whether any library has started CUDA in this process. Asking does not start it."""
    if process.has_started:
        return not process.is_forked
    try:
        with locks.IMPORT:  # so that no fork splits the import
            from cuda.bindings import driver
        return not driver.cuCtxGetCurrent()[0]
    except (ImportError, OSError, RuntimeError):
        return False


def devices() -> tuple[DeviceInfo, ...]:
    """Every visible GPU, by ordinal. This creates no context."""
    return tuple(map(_describe, range(check("counting GPUs", api().cuDeviceGetCount()))))


def usable_capabilities() -> list[int]:
    try:
        return [device.capability for device in devices() if device.capability >= nvptx.CAPABILITIES[0]]
    except DriverError:
        return []


def device_count() -> int:
    """The number of GPUs, or 0 where none is usable. Never raises."""
    try:
        return len(devices()) if usable_capabilities() else 0
    except Exception:  # a broken driver or bindings can raise anything
        return 0


def device_of(address: int) -> int | None:
    """The ordinal of the GPU that has this memory, or that pinned it. Asking creates no context."""
    cu = api()
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = cu.cuPointerGetAttribute(attribute, address) if 0 < address < 2**64 else (True, 0)
    return None if status or ordinal < 0 else int(ordinal)


def usable_device(ordinal: int) -> DeviceInfo:
    if not 0 <= ordinal < len(devices()):
        raise DriverError(
            f"there is no GPU {ordinal}: the driver sees {len(devices())}",
            "Use an ordinal below alkajit.device_count(), and check CUDA_VISIBLE_DEVICES.",
        )
    device = devices()[ordinal]
    if device.capability < nvptx.CAPABILITIES[0]:
        raise DriverError(
            f"GPU {ordinal} ({device.name}) is sm_{device.capability}, older than sm_{nvptx.CAPABILITIES[0]}",
            'Use a newer GPU, or choose the device "cpu".',
        )
    return device


def clock_rate_and_bandwidth(device: DeviceInfo) -> tuple[float, float]:
    """A GPU's highest clock rate in Hz, and its memory's nominal bytes a second. Either may be 0: unknown."""
    cu = api()
    clock, memory_clock, bus_bits = (
        check("querying a GPU", cu.cuDeviceGetAttribute(attribute, device.handle))
        for attribute in (
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    return 1e3 * clock, 2 * 1e3 * memory_clock * bus_bits / 8  # in kHz, with two transfers in a cycle


@functools.cache
def _describe(ordinal: int) -> DeviceInfo:
    cu, action = api(), f"querying GPU {ordinal}"
    handle = check(action, cu.cuDeviceGet(ordinal))
    major, minor, multiprocessors, uses_page_tables = (
        check(action, cu.cuDeviceGetAttribute(attribute, handle))
        for attribute in (
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
        )
    )
    name = check(action, cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(errors="replace")
    memory = check(action, cu.cuDeviceTotalMem(handle))
    return DeviceInfo(handle, name, 10 * major + minor, memory, multiprocessors, bool(uses_page_tables))
