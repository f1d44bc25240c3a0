"""Allocates and frees a GPU's memory in stream order, and never so as to invalidate a capture."""

import contextlib
from collections import deque
from typing import Any

from alkajit.errors import AlkajitError
from alkajit.runtime.queues import Queue, Recording
from . import capture_state, driver
from .context import GpuContext
from .driver import LEGACY, check
from .streams import Event

# The share of the GPU's memory that is kept for reuse when arrays are dropped.
_KEPT_SHARE = 0.25
# Of the bytes that several results share. A kernel takes longer to fill more than the driver to allocate it.
MAX_SHARED_BLOCK = 64 * 2**20
# The driver takes longer to allocate and free than to launch, so a few such blocks are not given back.
_MAX_SPARE_BLOCKS, _MAX_SPARE_SHARE = 16, 1 / 32


class Pool:
    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        # The stream, size and address of each, oldest first. A finaliser may change the list at any moment.
        self._spares: list[tuple[int, int, int]] = []
        self._largest_spare = min(MAX_SHARED_BLOCK, gpu.info.memory * _MAX_SPARE_SHARE / _MAX_SPARE_BLOCKS)
        self._postponed: deque[tuple[int, int, bool]] = deque()  # the arguments of `_free`
        self._free_stream = gpu.new_stream()
        self._setup_stream = gpu.new_stream()  # for what a graph needs before its first launch
        with gpu.relaxed_capture_mode():
            self.handle = _make_drivers_pool(gpu)

    def allocate(self, nbytes: int, queue: Queue, contents: bytes = b"") -> "Block":
        """Allocate in stream order. A recording's memory is ready at once, and freed on the legacy stream."""
        gpu = self._gpu
        if nbytes > gpu.info.memory:
            raise gpu.out_of_memory(nbytes)
        if capture_state.retained or self._postponed:
            capture_state.release_retained()
            self.free_postponed()
        ready_on, owner_stream = (queue, queue) if isinstance(queue, int) else (self._setup_stream, LEGACY)
        if not nbytes:
            return Block(self, 0, 0, owner_stream)
        address = self._take_spare(nbytes, ready_on) or self._new_address(nbytes, ready_on)
        block = Block(self, address, nbytes, owner_stream)
        if contents:
            gpu.upload(address, contents, len(contents), ready_on)
        if isinstance(queue, Recording):
            gpu.wait(ready_on)
            queue.scratch.append(block)
        elif contents and gpu.info.reads_any_host_memory:
            gpu.wait(ready_on)
        return block

    def release(self, block: "Block") -> None:
        address, stream = block.address, block.stream
        if block.is_shared or block.nbytes > self._largest_spare or stream not in self._gpu.permanent_streams:
            self._free(address, stream, block.is_shared)
            return
        self._spares.append((stream, block.nbytes, address))
        if len(self._spares) > _MAX_SPARE_BLOCKS:
            self._free_oldest_spare()

    def free_postponed(self) -> None:
        if self._postponed and not self._gpu.may_be_capturing():
            with contextlib.suppress(IndexError):  # another thread may be at it too
                for _ in range(len(self._postponed)):
                    self._free(*self._postponed.popleft())

    def _take_spare(self, nbytes: int, stream: int) -> int | None:
        for spare in self._spares[::-1]:
            if spare[1] == nbytes and spare[0] == stream:
                try:
                    self._spares.remove(spare)
                except ValueError:  # another thread was quicker
                    continue
                return spare[2]
        return None

    def _new_address(self, nbytes: int, stream: int) -> int:
        gpu, cu = self._gpu, self._gpu.api
        with gpu.relaxed_capture_mode():
            result = (
                cu.cuMemAlloc(nbytes)
                if self.handle is None
                else cu.cuMemAllocFromPoolAsync(nbytes, self.handle, stream)
            )
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            if not self._free_oldest_spare():
                raise gpu.out_of_memory(nbytes)
            return self._new_address(nbytes, stream)
        return int(check(f"allocating on GPU {gpu.ordinal}", result))

    def _free_oldest_spare(self) -> bool:
        try:
            stream, _, address = self._spares.pop(0)
        except IndexError:
            return False
        self._free(address, stream, False)
        return True

    def _free(self, address: int, stream: int, after_all_streams: bool) -> None:
        """Free memory after the stream's work, or put that off if it would invalidate a capture."""
        if self.handle is None:  # a plain free may wait for the whole GPU anyway
            stream, after_all_streams = LEGACY, True
        with self._gpu.relaxed_capture_mode():
            if after_all_streams:
                is_done = self._free_after_all_streams(address, stream)
            elif is_done := not self._gpu.is_blocked(stream):
                self._free_on(address, stream)
        if not is_done:
            self._postponed.append((address, stream, after_all_streams))

    def _free_after_all_streams(self, address: int, owner_stream: int) -> bool:
        with capture_state.begin_lock:
            if self._gpu.may_be_capturing():
                return False
            Event().record(owner_stream).precede(self._free_stream)  # compute-sanitizer misses the next
            Event().record_all_streams(self._gpu.context).precede(self._free_stream)
        self._free_on(address, self._free_stream)
        return True

    def _free_on(self, address: int, stream: int) -> None:
        if self.handle is None:
            self._gpu.wait(stream)
            check("freeing memory", self._gpu.api.cuMemFree(address))
        else:
            check("freeing memory", self._gpu.api.cuMemFreeAsync(address, stream))


class Block:
    """An allocation from the pool. Dropping it frees the memory, after the work on `stream`."""

    __slots__ = ("_pool", "address", "is_shared", "nbytes", "stream")

    def __init__(self, pool: Pool, address: int, nbytes: int, stream: int) -> None:
        self._pool = pool
        self.address = address
        self.nbytes = nbytes
        self.stream = stream
        self.is_shared = False  # with streams that we do not know, and that may be gone by then

    def __del__(self, is_over: Any = driver.process.is_over) -> None:
        if self.address and not is_over():
            try:
                self._pool.release(self)
            except AlkajitError:  # a leak does less harm than a race
                return


def _make_drivers_pool(gpu: GpuContext) -> Any:
    """Create a pool for the life of the process. It returns the handle, or None if the GPU has no pools.

    This calls the driver itself: `cuda.core`'s pool fails on drivers before CUDA 12.5.
    """
    cu, action = gpu.api, "setting up the memory pool"
    has_pools = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    if not check(action, cu.cuDeviceGetAttribute(has_pools, gpu.info.handle)):
        return None
    # A pool of our own, so that its threshold changes nothing for other libraries.
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.ordinal
    handle = check(action, cu.cuMemPoolCreate(properties))
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    kept = cu.cuuint64_t(int(gpu.info.memory * _KEPT_SHARE))
    check(action, cu.cuMemPoolSetAttribute(handle, threshold, kept))
    return handle
