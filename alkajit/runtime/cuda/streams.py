"""Streams, by their handles, and the events that order them. The GPU's context must be current."""

import contextlib
import numbers
from typing import Any

from alkajit.errors import AlkajitError, ArgumentTypeError, ArgumentValueError
from . import driver
from .driver import LEGACY, PER_THREAD, check

_HANDLES = range(2**16, 2**63, 8)  # any other handle is an aligned address, which the driver would follow


def read_stream(name: str, value: Any) -> int:
    remedy = "Pass a stream of CuPy, PyTorch, Numba or cuda.core, or the integer handle of one."
    if not isinstance(value, type) and (protocol := getattr(value, "__cuda_stream__", None)):
        described = protocol() if callable(protocol) else protocol
        handle = described[1] if isinstance(described, tuple | list) and len(described) == 2 else None
    elif type(value).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(value)
    elif type(value).__name__.endswith("Stream"):  # older PyTorch, and older CuPy
        handle = getattr(value, "cuda_stream", getattr(value, "ptr", None))
    else:
        handle = value
    if not isinstance(handle, numbers.Integral) or isinstance(handle, bool):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}", remedy)
    if int(handle) not in (0, LEGACY, PER_THREAD) and int(handle) not in _HANDLES:
        raise ArgumentValueError(f"{name} is {handle}, which is no stream's handle", remedy)
    return int(handle) or LEGACY


def order(first: int, then: int) -> None:
    """Make all later work on the stream `then` wait for the work so far on `first`."""
    if first != then:
        Event().record(first).precede(then)


class Event:
    _handle = None

    def __init__(self) -> None:
        self._api = cu = driver.api()
        self._handle = check("making an event", cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def record(self, stream: int) -> "Event":
        check("recording an event", self._api.cuEventRecord(self._handle, stream))
        return self

    def record_all_streams(self, context: Any) -> "Event":
        with contextlib.suppress(AlkajitError, RuntimeError):
            check("recording an event", self._api.cuCtxRecordEvent(context, self._handle))
            return self
        check("waiting for the GPU", self._api.cuCtxSynchronize())  # drivers before CUDA 12.5
        return self

    def precede(self, stream: int) -> None:
        check("ordering streams", self._api.cuStreamWaitEvent(stream, self._handle, 0))

    def is_pending(self) -> bool:
        return bool(self._api.cuEventQuery(self._handle)[0] == self._api.CUresult.CUDA_ERROR_NOT_READY)

    def wait(self) -> None:
        check("waiting for the GPU", self._api.cuEventSynchronize(self._handle))

    def __del__(self, is_over: Any = driver.process.is_over) -> None:
        if self._handle is not None and not is_over():
            self._api.cuEventDestroy(self._handle)
