"""Moves data between the host and a GPU at the bus's speed, through three pinned staging buffers.

Chunks take turns in the buffers. So while the cores fill or empty one, the others upload, compute and
download.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from alkajit.errors import OutOfMemoryError
from alkajit.runtime.chunks import Chunk
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import check
from alkajit.runtime.values import address_of, host_memory
from alkajit.support.immortal import keep_forever

_BUFFERS = 3
_BUFFER_BYTES = 2**24
_SMALLEST_CHUNK = 2**22  # less is not worth its Python
_CHUNKS_WANTED = 8  # the first upload and the last download overlap with nothing


class StagingBuffer:
    """A pinned `host` buffer and a `device` buffer, with a stream. The GPU's context must be current."""

    def __init__(self, gpu: Gpu, stream: int, host: int, nbytes: int, host_owner: object = None) -> None:
        self.stream = stream
        self.host = host
        self._gpu = gpu
        self._nbytes = nbytes
        self._owners = host_owner, (block := gpu.pool.allocate(nbytes, stream))
        self.device = block.address

    def with_room(self, nbytes: int) -> "StagingBuffer":
        """Return this buffer, or a pageable one if `nbytes` do not fit, as when one point is very large."""
        if nbytes <= self._nbytes:
            return self
        with host_memory():
            pageable = np.empty(nbytes, np.uint8)
        return StagingBuffer(self._gpu, self.stream, address_of(pageable), nbytes, pageable)


# Fills the buffer and queues its work. It may return a function to call once that work has finished.
Start = Callable[[StagingBuffer, Chunk], Callable[[], None] | None]


class StagingRing:
    """A GPU's staging buffers, which are made on demand and last as long as the process."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._free: list[StagingBuffer] = []
        self._turn = threading.RLock()  # one caller already has the cores and the bus

    def run(self, chunks: Iterable[Chunk], start: Start) -> None:
        """Pass each chunk through a buffer. No chunk is still in flight on return, even after an error."""
        busy: deque[StagingBuffer] = deque()
        endings: deque[Callable[[], None] | None] = deque()

        def finish_oldest() -> None:
            self._gpu.wait(busy[0].stream)
            if ending := endings[0]:
                ending()
            endings.popleft()
            self._free.append(busy.popleft())

        with self._gpu, self._turn:
            try:
                for chunk in chunks:
                    if len(busy) == _BUFFERS:
                        finish_oldest()
                    busy.append(self._free.pop() if self._free else self._new_buffer())
                    endings.append(start(busy[-1], chunk))
                while busy:
                    finish_oldest()
            finally:
                for buffer in busy:
                    self._gpu.wait(buffer.stream)
                    self._free.append(buffer)

    def _new_buffer(self) -> StagingBuffer:
        pinned = pin(self._gpu, _BUFFER_BYTES)
        try:
            buffer = StagingBuffer(self._gpu, self._gpu.new_stream(), pinned, _BUFFER_BYTES)
        except BaseException:
            self._gpu.api.cuMemFreeHost(pinned)
            raise
        keep_forever(buffer)  # a forked child must not free it as it exits
        return buffer


_rings: dict[Gpu, StagingRing] = {}


def staging_ring(gpu: Gpu) -> StagingRing:
    return _rings.get(gpu) or _rings.setdefault(gpu, StagingRing(gpu))


def pin(gpu: Gpu, nbytes: int) -> int:
    """Allocate pinned host memory, and return its address."""
    with gpu.relaxed_capture_mode():
        result: tuple[Any, ...] = gpu.api.cuMemHostAlloc(nbytes, 0)
    if result[0] == gpu.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the host has no memory left to pin", 'Free some, or use device="cpu".')
    return int(check("pinning host memory", result))


def chunk_bytes(total: int) -> int:
    return min(max(total // _CHUNKS_WANTED, _SMALLEST_CHUNK), _BUFFER_BYTES)
