"""Moves data between the host and a GPU at the bus's speed, in bounded memory.

A lane is a stream with a pinned buffer and a device buffer. A thread takes one chunk all the way through a
lane, and with several threads at work, host copies, uploads, kernels and downloads overlap by themselves.
"""

import ctypes
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OutOfMemoryError
from ..boxes import Box, points_in
from ..cpu.threads import thread_count
from ..values import address_of, host_memory
from .driver import check
from .gpu import Gpu
from .streams import new_stream

_LANE_BYTES = 2**24
_SMALLEST_CHUNK = 2**21  # less is not worth a thread
_FEWEST_LANES, _MOST_LANES = 3, 12  # enough to overlap, and enough to fill the bus


class Lane:
    """`host` and the memory at `address` mirror each other. The GPU's context must be current."""

    def __init__(self, gpu: Gpu, stream: int, host: NDArray[np.uint8]) -> None:
        self._gpu = gpu
        self.stream = stream
        self.host = host
        self._host_address = address_of(host)
        self._owner, self.address = gpu.allocate(host.size, stream)

    def with_room(self, nbytes: int) -> "Lane":
        """Itself, unless one point needs more than it holds."""
        if nbytes <= self.host.size:
            return self
        with host_memory():
            return Lane(self._gpu, self.stream, np.empty(nbytes, np.uint8))

    def upload(self, address: int, start: int, stop: int) -> None:
        """That range of `host`."""
        self._gpu.upload(address, self._host_address + start, stop - start, self.stream)

    def download(self, address: int, start: int, stop: int) -> None:
        """To that range of `host`, and wait for it."""
        self._gpu.download(self._host_address + start, address, stop - start, self.stream)


class Lanes:
    """They are made as they are needed, and last as long as the process."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._count = lane_count()
        self._free: list[Lane] = []
        self._turns = threading.Semaphore(self._count)
        self._threads = ThreadPoolExecutor(self._count, "alkajit-lane")

    def chunk_bytes(self, total: int) -> int:
        return min(max(total // (2 * self._count), _SMALLEST_CHUNK), _LANE_BYTES)

    def run(
        self,
        boxes: Iterator[Box],
        work: Callable[[Lane, Box], None],
        finished: Callable[[int], None] = lambda points: None,
    ) -> None:
        """`finished` gets the points done so far. However this ends, no chunk is still at work."""
        first = list(itertools.islice(boxes, 2))
        pending: deque[Future[int]] = deque()
        done = 0
        try:
            for box in itertools.chain(first, boxes):
                pending.append(self._start(work, box, threaded=len(first) > 1))
                if len(pending) > 2 * self._count:
                    finished(done := done + pending[0].result())
                    pending.popleft()
            while pending:
                finished(done := done + pending[0].result())
                pending.popleft()
        except BaseException:
            wait([future for future in pending if not future.cancel()])
            raise

    def _start(self, work: Callable[[Lane, Box], None], box: Box, threaded: bool) -> Future[int]:
        if threaded and threading.main_thread().is_alive():  # no thread starts while Python exits
            return self._threads.submit(self._take_through, work, box)
        future: Future[int] = Future()
        future.set_result(self._take_through(work, box))
        return future

    def _take_through(self, work: Callable[[Lane, Box], None], box: Box) -> int:
        with self._gpu, self._turns:
            try:
                lane = self._free.pop()
            except IndexError:
                lane = self._new_lane()
            try:
                work(lane, box)
            finally:
                self._gpu.wait(lane.stream)
                self._free.append(lane)
        return points_in(box)

    def _new_lane(self) -> Lane:
        cu = self._gpu.api
        result: tuple[Any, ...] = cu.cuMemHostAlloc(_LANE_BYTES, 0)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError("the host has no memory left to pin", 'Free some, or use device="cpu".')
        pinned = (ctypes.c_uint8 * _LANE_BYTES).from_address(int(check("pinning host memory", result)))
        try:
            return Lane(self._gpu, new_stream(), np.ctypeslib.as_array(pinned))
        except BaseException:
            cu.cuMemFreeHost(result[1])
            raise


_lanes: dict[Gpu, Lanes] = {}


def lanes_of(gpu: Gpu) -> Lanes:
    return _lanes.get(gpu) or _lanes.setdefault(gpu, Lanes(gpu))


def lane_count() -> int:
    return min(max(thread_count(), _FEWEST_LANES), _MOST_LANES)
