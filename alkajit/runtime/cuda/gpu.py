"""One GPU: its primary context, and its memory."""

import ctypes
import functools
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import AlkajitError, DriverError, OutOfMemoryError
from ..values import host_memory, read_integer
from . import driver
from .driver import STREAM, check

# The share of the GPU's memory that the pool keeps for reuse when arrays are dropped.
_KEPT_SHARE = 0.25

_open_lock = threading.Lock()
_open_gpus: dict[int, "Gpu"] = {}


class Gpu:
    """`with gpu:` makes its context current in this thread, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.info = driver.usable_device(ordinal)
        self.api = driver.api()
        self.stream = self.api.CUstream(STREAM)
        # Never released: the last release would reset the context under other libraries.
        self._context = check(f"opening GPU {ordinal}", self.api.cuDevicePrimaryCtxRetain(self.info.handle))
        with self:
            try:
                self._allocate = self._make_allocator()
            except AlkajitError:
                raise
            except Exception as error:  # cuda.core refuses cuda-bindings that are too old for it
                raise DriverError(
                    f"cuda.core failed on GPU {ordinal}: {error}",
                    "Run `pip install --upgrade cuda-python cuda-core`.",
                ) from None

    def __enter__(self) -> None:
        check("entering the GPU's context", self.api.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def allocate(self, nbytes: int) -> tuple[object, int]:
        """An owner and an address. Dropping the owner frees the memory, after the work queued so far."""
        if not nbytes:
            return None, 0
        if nbytes > self.info.memory:
            raise self._out_of_memory(nbytes)
        with self:
            try:
                buffer = self._allocate(nbytes)
            except Exception as error:  # cuda.core before 1.3 exports no class for its errors
                self.wait()  # a kernel's fault shows up in whichever call comes next
                if "OUT_OF_MEMORY" in str(error):
                    raise self._out_of_memory(nbytes) from None
                raise DriverError(
                    f"allocating on GPU {self.ordinal} failed: {error}", "Run `alkajit doctor`."
                ) from None
        return buffer, int(buffer.handle)

    def upload(self, address: int, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
        """In C order. `array` is free to change on return."""
        with host_memory():
            array = np.ascontiguousarray(array, dtype)
        if array.nbytes:
            with self:
                result = self.api.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream)
                check("copying to the GPU", result)
                self.wait()

    def download(self, array: NDArray[Any], address: int) -> None:
        """`array` is contiguous, and filled on return."""
        if array.nbytes:
            with self:
                result = self.api.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream)
                check("copying from the GPU", result)
                self.wait()

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self:
                check(
                    "copying on the GPU", self.api.cuMemcpyDtoDAsync(destination, source, nbytes, self.stream)
                )

    def wait(self) -> None:
        with self:
            check("waiting for the GPU", self.api.cuStreamSynchronize(self.stream))

    def can_reach(self, address: int) -> bool:
        """Whether the driver knows the address as one that this GPU's kernels can use."""
        attribute = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self:
            return 0 < address < 2**64 and not self.api.cuPointerGetAttribute(attribute, address)[0]

    def _make_allocator(self) -> Any:
        from cuda import core

        device = core.Device(self.ordinal)
        if not device.properties.memory_pools_supported:
            return functools.partial(device.memory_resource.allocate, stream=core.LEGACY_DEFAULT_STREAM)
        # A pool of our own, so that its threshold changes nothing for other libraries.
        pool = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions())
        # It lives as long as the process: destroying it at exit, cuda.core makes a driver call that fails.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
        threshold = self.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = self.api.cuuint64_t(int(self.info.memory * _KEPT_SHARE))
        check("setting up the memory pool", self.api.cuMemPoolSetAttribute(pool.handle, threshold, kept))
        return functools.partial(pool.allocate, stream=core.LEGACY_DEFAULT_STREAM)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"GPU {self.ordinal} has no room for {nbytes / 2**30:.3g} GiB "
            f"(it has {self.info.memory / 2**30:.3g} GiB in all)",
            driver.FREE_MEMORY,
        )


def open_gpu(ordinal: int) -> Gpu:
    ordinal = read_integer("the device's ordinal", ordinal)
    if ordinal in _open_gpus:
        return _open_gpus[ordinal]
    with _open_lock:
        if ordinal not in _open_gpus:
            _open_gpus[ordinal] = Gpu(ordinal)
        return _open_gpus[ordinal]
