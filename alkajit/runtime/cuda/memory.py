"""GPU memory, and how work on any stream is ordered with it.

All memory has a home stream, on which it was allocated or on which its owner works. Work on another stream
waits for the home stream first, and the home stream then waits for that work. So the owner's next use, and
the free, come after ours.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import AlkajitError
from ..forever import keep_forever
from . import driver
from .driver import LEGACY, PER_THREAD
from .gpu import Gpu
from .holding import hold
from .streams import Event, order


class Memory:
    def __init__(self, gpu: Gpu, home: int, owner: Any, nbytes: int) -> None:
        self.gpu = gpu
        self.home = home
        self.owner = owner
        self.nbytes = nbytes
        self.is_read_only = False
        self.is_on_legacy_stream_alone = home == LEGACY

    def share(self, stream: int | None) -> None:
        """Make it ready for another library, which starts on this stream."""
        if stream is not None:
            with self.gpu:
                order(self.home, stream)

    def finish_reads(self, stream: int) -> None:
        """Make the stream wait for the reads that `defer_read` took on."""

    def defer_read(self, stream: int) -> bool:
        """Whether it remembers this read, so that the home stream need not wait for it yet."""
        return False

    def needs_holding(self, stream: int) -> bool:
        return False


class Borrowed(Memory):
    """Another library's. `is_stream_ordered` says that it allocates and frees in the home stream's order."""

    def __init__(self, gpu: Gpu, home: int, owner: Any, is_stream_ordered: bool, is_read_only: bool) -> None:
        super().__init__(gpu, home, owner, 0)
        self._is_stream_ordered = is_stream_ordered
        self.is_read_only = is_read_only

    def needs_holding(self, stream: int) -> bool:
        # Where streams are in use, the array may well have been allocated on a third.
        return not (self._is_stream_ordered and stream == self.home == LEGACY)


class Pooled(Memory):
    """Our own. Several streams can read it at once."""

    owner = None

    def __init__(self, gpu: Gpu, nbytes: int, stream: int) -> None:
        self._is_shared = False
        self._reads: dict[int, Event] = {}
        home = gpu.companion(stream)
        buffer, self.address = gpu.allocate(nbytes, home)
        super().__init__(gpu, home, buffer, nbytes)

    def share(self, stream: int | None) -> None:
        self._is_shared = True
        with self.gpu:
            self.finish_reads(self.home)
        super().share(stream)

    def finish_reads(self, stream: int) -> None:
        for event in list(self._reads.values()):
            event.precede(stream)

    def defer_read(self, stream: int) -> bool:
        if self._is_shared or stream == PER_THREAD or self.gpu.companion(stream) == self.home:
            return False
        self.is_on_legacy_stream_alone = False
        (self._reads.get(stream) or self._reads.setdefault(stream, Event())).record(stream)
        return True

    def __del__(self, is_over: Any = driver.process.is_over, leak: Any = keep_forever) -> None:
        if is_over():
            leak(self.owner)
        elif self.owner is not None and (self._is_shared or self._reads):
            # A consumer may use any stream, and its streams may be gone by now.
            try:
                self.gpu.free_after_all_streams(self.owner, self.home)
            except AlkajitError:  # a leak does less harm than a race
                leak(self.owner)


@contextlib.contextmanager
def ordered(gpu: Gpu, stream: int, reads: Sequence[Memory], writes: Sequence[Memory]) -> Iterator[None]:
    """Put this around work on the stream that uses this memory."""
    written = set(writes)
    used = written.union(reads)
    with gpu:
        for home in {memory.home for memory in used}:
            order(home, stream)
        for memory in written:
            memory.finish_reads(stream)
        try:
            yield
        finally:
            away = [memory for memory in used if memory.home != stream]
            for home in {one.home for one in away if one in written or not one.defer_read(stream)}:
                order(stream, home)
            if held := [memory for memory in used if memory.needs_holding(stream)]:
                hold(gpu, stream, held, sum(memory.nbytes for memory in held))
