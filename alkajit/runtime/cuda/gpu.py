"""One GPU: its primary context, its pool of memory, and its copy engines. Streams are given by handle."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from ...errors import AlkajitError, ArgumentValueError, DriverError, OutOfMemoryError
from ..cache import made_once
from ..forever import keep_forever
from ..values import read_integer
from . import driver
from .driver import LEGACY, PER_THREAD, check
from .streams import Event, order

# The share of the GPU's memory that the pool keeps for reuse when arrays are dropped.
_KEPT_SHARE = 0.25
_MOST_COMPANIONS = 32  # further streams share them, which orders their work more than it needs
_MOST_STREAMS_KNOWN = 1024

_open_gpus: dict[int, "Gpu"] = {}


class Gpu:
    """`with gpu:` makes its context current in this thread, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.info = driver.usable_device(ordinal)
        self.api = driver.api()
        self._companions: dict[int, int] = {}
        self._spare_streams: deque[int] = deque()  # the longest unassigned first
        # Never released: the last release would reset the context under other libraries.
        self.context = check(f"opening GPU {ordinal}", self.api.cuDevicePrimaryCtxRetain(self.info.handle))
        with self:
            try:
                from cuda import core

                self._core = core
                self._pool = self._make_pool()
                # Those that last as long as the process, as cuda.core knows them.
                self._lasting = {LEGACY: core.LEGACY_DEFAULT_STREAM}
                self._freeing = self.new_stream()
            except AlkajitError:
                raise
            except Exception as error:  # cuda.core refuses cuda-bindings that are too old for it
                raise DriverError(
                    f"cuda.core failed on GPU {ordinal}: {error}",
                    "Run `pip install --upgrade cuda-python cuda-core`.",
                ) from None

    def __enter__(self) -> None:
        check("entering the GPU's context", driver.api().cuCtxPushCurrent(self.context))

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def new_stream(self) -> int:
        """It is not ordered against the legacy stream, and lasts as long as the process."""
        with self:
            flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = int(check("making a stream", self.api.cuStreamCreate(flags)))
            self._lasting[stream] = self._wrap(stream)
        keep_forever(self._lasting[stream])
        return stream

    def companion(self, stream: int) -> int:
        """A stream of ours to stand for a caller's, which may be destroyed before memory is freed on it."""
        if stream in self._lasting:
            return stream
        if not (found := self._companions.get(stream)):
            if len(self._companions) >= _MOST_STREAMS_KNOWN:
                self._companions.clear()
            if len(self._spare_streams) < _MOST_COMPANIONS:
                self._spare_streams.appendleft(self.new_stream())
            self._spare_streams.rotate(-1)
            found = self._companions.setdefault(stream, self._spare_streams[-1])
        return found

    def allocate(self, nbytes: int, stream: int) -> tuple[Any, int]:
        """An owner and an address. Dropping the owner frees the memory, after the work on the stream."""
        if not nbytes:
            return None, 0
        if nbytes > self.info.memory:
            raise self.out_of_memory(nbytes)
        with self:
            try:
                buffer = self._pool.allocate(nbytes, stream=self._wrap(stream))
            except Exception as error:  # cuda.core before 1.3 exports no class for its errors
                self.wait(stream)  # a kernel's fault shows up in whichever call comes next
                if "OUT_OF_MEMORY" in str(error):
                    raise self.out_of_memory(nbytes) from None
                raise DriverError(
                    f"allocating on GPU {self.ordinal} failed: {error}", "Run `alkajit doctor`."
                ) from None
        return buffer, int(buffer.handle)

    def free_after_all_streams(self, buffer: Any, home: int) -> None:
        """Neither the host nor any other stream waits for that."""
        with self:
            order(home, self._freeing)  # compute-sanitizer does not follow the next event
            Event().record_all_streams(self.context).precede(self._freeing)
            buffer.close(self._wrap(self._freeing))

    def upload(self, address: int, source: int | bytes, nbytes: int, stream: int) -> None:
        if nbytes:
            with self:
                check("copying to the GPU", self.api.cuMemcpyHtoDAsync(address, source, nbytes, stream))

    def download(self, destination: int, address: int, nbytes: int, stream: int) -> None:
        if nbytes:
            with self:
                check(
                    "copying from the GPU", self.api.cuMemcpyDtoHAsync(destination, address, nbytes, stream)
                )

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        with self:
            check("copying on the GPU", self.api.cuMemcpyDtoDAsync(destination, source, nbytes, stream))

    def wait(self, stream: int) -> None:
        with self:
            check("waiting for the GPU", self.api.cuStreamSynchronize(stream))

    def check_stream(self, stream: int) -> None:
        if stream in (LEGACY, PER_THREAD):
            return
        with self:
            if check("looking up the stream", self.api.cuStreamGetCtx(stream)) != self.context:
                raise ArgumentValueError(
                    f"the stream is not one of GPU {self.ordinal}", "Make it on the GPU that has the arrays."
                )

    def is_capturing(self, stream: int) -> bool:
        """The context must be current."""
        return bool(check("looking up the stream", self.api.cuStreamIsCapturing(stream)))

    @contextlib.contextmanager
    def despite_captures(self) -> Iterator[None]:
        """Without this, asking about an event would spoil a graph that another thread is capturing."""
        exchange = self.api.cuThreadExchangeStreamCaptureMode
        before = exchange(self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)[1]
        try:
            yield
        finally:
            if before is not None:
                exchange(before)

    def can_reach(self, address: int) -> bool:
        """Whether the driver knows the address as one that this GPU's kernels can use."""
        attribute = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self:
            return 0 < address < 2**64 and not self.api.cuPointerGetAttribute(attribute, address)[0]

    def out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"GPU {self.ordinal} has no room for {nbytes / 2**30:.3g} GiB "
            f"(it has {self.info.memory / 2**30:.3g} GiB in all)",
            driver.FREE_MEMORY,
        )

    def _wrap(self, stream: int) -> Any:
        if stream == PER_THREAD:
            return self._core.PER_THREAD_DEFAULT_STREAM
        return self._lasting[stream] if stream in self._lasting else self._core.Stream.from_handle(stream)

    def _make_pool(self) -> Any:
        device = self._core.Device(self.ordinal)
        if not device.properties.memory_pools_supported:
            return device.memory_resource
        # A pool of our own, so that its threshold changes nothing for other libraries.
        pool = self._core.DeviceMemoryResource(device, self._core.DeviceMemoryResourceOptions())
        # It lives as long as the process: destroying it at exit, cuda.core makes a driver call that fails.
        keep_forever(pool)
        threshold = self.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = self.api.cuuint64_t(int(self.info.memory * _KEPT_SHARE))
        check("setting up the memory pool", self.api.cuMemPoolSetAttribute(pool.handle, threshold, kept))
        return pool


def open_gpu(ordinal: int) -> Gpu:
    ordinal = read_integer("the device's ordinal", ordinal)
    driver.api()  # a forked child inherits the open ones
    return made_once(_open_gpus, ordinal, lambda: Gpu(ordinal))


def is_open(ordinal: int) -> bool:
    return ordinal in _open_gpus
