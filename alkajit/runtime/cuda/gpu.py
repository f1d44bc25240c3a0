"""One GPU: its primary context, its pool of memory, and its copy engines. Streams are given by handle."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

from ...errors import AlkajitError, ArgumentValueError, DriverError, OutOfMemoryError
from ..cache import keep, made_once
from ..forever import keep_forever
from ..values import read_integer
from . import captures, driver
from .driver import LEGACY, PER_THREAD, check
from .streams import Event, order

# The share of the GPU's memory that the pool keeps for reuse when arrays are dropped.
_KEPT_SHARE = 0.25
# The driver takes longer to allocate and free than to launch, so a few small blocks are not given back.
_MOST_SPARE_BLOCKS, _LARGEST_SPARE_BLOCK = 8, 2**22
_MOST_COMPANIONS = 32  # further streams share them, which orders their work more than it needs
_MOST_STREAMS_KNOWN = 1024
_EARLY_START_CAPABILITY, _EARLY_START_DRIVER = 90, 12030

_ANY_CONTEXT = contextlib.nullcontext()  # for a stream that knows its own
_open_gpus: dict[int, "Gpu"] = {}


class Gpu:
    """`with gpu:` makes its context current in this thread, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.info = driver.usable_device(ordinal)
        self.api = driver.api()
        self._companions: dict[int, int] = {}
        self._spare_streams: deque[int] = deque()  # the longest unassigned first
        self._handovers: set[int] = set()  # that no thread is using
        self._lasting = {LEGACY}  # the streams on which memory may be freed at any time
        self._spare_blocks: OrderedDict[tuple[int, int], int] = OrderedDict()  # by stream and size
        self._postponed: deque[tuple[int, int, bool]] = deque()  # the arguments of `free`
        self.starts_kernels_early = (
            self.info.capability >= _EARLY_START_CAPABILITY
            and self.api.cuDriverGetVersion()[1] >= _EARLY_START_DRIVER
        )
        # Never released: the last release would reset the context under other libraries.
        self.context = check(f"opening GPU {ordinal}", self.api.cuDevicePrimaryCtxRetain(self.info.handle))
        self._freeing = self.new_stream()
        self.aside = self.new_stream()  # for what a graph needs before its first launch
        with self.despite_captures():
            try:
                from cuda import core

                self._pool = self._make_pool(core)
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

    def new_stream(self, may_be_captured: bool = False) -> int:
        """It is not ordered against the legacy stream, and lasts as long as the process."""
        with self:
            flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = int(check("making a stream", self.api.cuStreamCreate(flags)))
        if not may_be_captured:
            self._lasting.add(stream)
        return stream

    def companion(self, stream: int) -> int:
        """A stream of ours to stand for a caller's, which may be destroyed before memory is freed on it."""
        if stream in self._lasting:
            return stream
        if not (found := self._companions.get(stream)):
            if len(self._spare_streams) < _MOST_COMPANIONS:
                self._spare_streams.appendleft(self.new_stream())
            self._spare_streams.rotate(-1)
            found = keep(self._companions, stream, self._spare_streams[-1], _MOST_STREAMS_KNOWN)
        return found

    def allocate(self, nbytes: int, stream: int) -> "Block":
        """It is ready in the stream's order. For a graph: on return, and freed on the legacy stream."""
        if nbytes > self.info.memory:
            raise self.out_of_memory(nbytes)
        captures.release_retained()
        self.free_postponed()
        cu, ready_on = self.api, stream
        if captures.here.plan or captures.recorder():
            ready_on, stream = self.aside, LEGACY
        if not nbytes:
            return Block(self, 0, 0, ready_on, stream)
        if ready_on != self.aside and (spare := self._spare_blocks.pop((stream, nbytes), None)):
            return Block(self, spare, nbytes, ready_on, stream)
        with self.despite_captures():
            result = (
                cu.cuMemAllocFromPoolAsync(nbytes, self._pool.handle, ready_on)
                if self._pool
                else cu.cuMemAlloc(nbytes)
            )
            if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise self.out_of_memory(nbytes)
            address = int(check(f"allocating on GPU {self.ordinal}", result))
            block = Block(self, address, nbytes, ready_on, stream)
            if ready_on == self.aside:
                self.wait(ready_on)
        if plan := captures.here.plan:
            plan.scratch.append(block)
        return block

    def reuse(self, address: int, nbytes: int, stream: int) -> None:
        """Keep it for the stream's next block of this size, or else free it."""
        spares, may_stay = self._spare_blocks, nbytes <= _LARGEST_SPARE_BLOCK and stream in self._lasting
        if not may_stay or spares.setdefault((stream, nbytes), address) != address:
            self.free(address, stream, False)
        elif len(spares) > _MOST_SPARE_BLOCKS:
            with contextlib.suppress(KeyError):  # other threads have taken them all
                (stream, _), address = spares.popitem(last=False)
                self.free(address, stream, False)

    def free(self, address: int, stream: int, after_all_streams: bool) -> None:
        """Nothing waits for it. It is put off where it would spoil a capture."""
        with self.despite_captures():
            if after_all_streams:
                is_done = self._free_after_all_streams(address, stream)
            elif is_done := not self._is_blocked(stream):
                self._free_on(address, stream)
        if not is_done:
            self._postponed.append((address, stream, after_all_streams))

    def free_postponed(self) -> None:
        if self._postponed and not self.may_be_capturing():
            with contextlib.suppress(IndexError):  # another thread may be at it too
                for _ in range(len(self._postponed)):
                    self.free(*self._postponed.popleft())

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
        with self.despite_captures():
            check("waiting for the GPU", self.api.cuStreamSynchronize(stream))

    def check_stream(self, stream: int) -> None:
        if stream in (LEGACY, PER_THREAD):
            return
        with self:
            if check("looking up the stream", self.api.cuStreamGetCtx(stream)) != self.context:
                raise ArgumentValueError(
                    f"the stream is not one of GPU {self.ordinal}", "Make it on the GPU that has the arrays."
                )

    def is_captured(self, stream: int) -> bool:
        if stream == LEGACY:
            return False
        with self if stream == PER_THREAD else _ANY_CONTEXT:
            return bool(check("looking up the stream", self.api.cuStreamIsCapturing(stream)))

    def is_blocked(self, stream: int) -> bool:
        """Whether it is the legacy stream, and one that it would wait for is being captured."""
        with self:
            return self._is_blocked(stream)

    def is_captured_here(self) -> bool:
        """Whether this thread is recording a graph, as far as can be known."""
        return bool(captures.recorder()) or any(map(self.is_captured, captures.library_streams(self.ordinal)))

    def may_be_capturing(self) -> bool:
        """In any thread."""
        is_known = captures.streams or captures.here.plan or captures.here.is_blind
        return bool(is_known) or self.is_captured_here() or self.is_blocked(LEGACY)

    def refuse_in_capture(self, action: str) -> None:
        if self.is_captured_here():
            raise captures.waiting_error(action)

    def despite_captures(self) -> "_Relaxed":
        """As `with gpu`. Outside it, allocating, loading or waiting can spoil any thread's capture."""
        return _Relaxed(self)

    @contextlib.contextmanager
    def handover(self) -> Iterator[int]:
        """A stream for a producer to order after its work. The block's end waits, unless that is captured."""
        spare = self._handovers
        with captures.beginning:
            stream = next((one for one in spare if not self.is_captured(one)), None)
            spare.discard(stream := stream or self.new_stream(may_be_captured=True))
        try:
            yield stream
            if not self.is_captured(stream):
                self.wait(stream)
        finally:
            with captures.beginning:
                spare.add(stream)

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

    def _is_blocked(self, stream: int) -> bool:
        return stream == LEGACY and bool(self.api.cuStreamIsCapturing(stream)[0])

    def _free_after_all_streams(self, address: int, home: int) -> bool:
        with captures.beginning:
            if self.may_be_capturing():
                return False
            order(home, self._freeing)  # compute-sanitizer does not follow the next event
            Event().record_all_streams(self.context).precede(self._freeing)
        self._free_on(address, self._freeing)
        return True

    def _free_on(self, address: int, stream: int) -> None:
        if self._pool:
            check("freeing memory", self.api.cuMemFreeAsync(address, stream))
        else:
            self.wait(stream)
            check("freeing memory", self.api.cuMemFree(address))

    def _make_pool(self, core: Any) -> Any:
        device = core.Device(self.ordinal)
        if not device.properties.memory_pools_supported:
            return None
        # A pool of our own, so that its threshold changes nothing for other libraries.
        pool = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions())
        # It lives as long as the process: destroying it at exit, cuda.core makes a driver call that fails.
        keep_forever(pool)
        threshold = self.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = self.api.cuuint64_t(int(self.info.memory * _KEPT_SHARE))
        check("setting up the memory pool", self.api.cuMemPoolSetAttribute(pool.handle, threshold, kept))
        return pool


class _Relaxed:
    """A class, since every allocation takes one and a generator costs more."""

    __slots__ = ("_before", "_gpu")

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        cu = self._gpu.api
        self._gpu.__enter__()
        self._before = cu.cuThreadExchangeStreamCaptureMode(
            cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )[1]

    def __exit__(self, *exception: object) -> None:
        if self._before is not None:
            self._gpu.api.cuThreadExchangeStreamCaptureMode(self._before)
        self._gpu.__exit__()


class Block:
    """Memory of the pool. Dropping it frees that, after the work on `stream`."""

    __slots__ = ("_gpu", "_nbytes", "_ready_on", "address", "is_shared", "stream")

    def __init__(self, gpu: Gpu, address: int, nbytes: int, ready_on: int, stream: int) -> None:
        self._gpu = gpu
        self._nbytes = nbytes
        self._ready_on = ready_on
        self.address = address
        self.stream = stream
        self.is_shared = False  # with streams that we do not know, and that may be gone by then

    def fill(self, data: bytes) -> None:
        """While it is new. It is then ready as it was before."""
        self._gpu.upload(self.address, data, len(data), self._ready_on)
        if self._ready_on == self._gpu.aside:
            self._gpu.wait(self._ready_on)

    def __del__(self, is_over: Any = driver.process.is_over) -> None:
        if self.address and not is_over():
            with contextlib.suppress(AlkajitError):  # a leak does less harm than a race
                if self.is_shared:
                    self._gpu.free(self.address, self.stream, True)
                else:
                    self._gpu.reuse(self.address, self._nbytes, self.stream)


def open_gpu(ordinal: int) -> Gpu:
    ordinal = read_integer("the device's ordinal", ordinal)
    driver.api()  # a forked child inherits the open ones
    return made_once(_open_gpus, ordinal, lambda: Gpu(ordinal))


def gpu_of_stream(stream: int) -> Gpu:
    cu, action = driver.api(), "looking up the stream"
    if stream == PER_THREAD:
        return open_gpu(int(cu.cuCtxGetDevice()[1] or 0))
    check(action, cu.cuCtxPushCurrent(check(action, cu.cuStreamGetCtx(stream))))
    device = cu.cuCtxGetDevice()
    cu.cuCtxPopCurrent()
    gpu = open_gpu(int(check(action, device)))
    gpu.check_stream(stream)
    return gpu


def is_open(ordinal: int) -> bool:
    return ordinal in _open_gpus
