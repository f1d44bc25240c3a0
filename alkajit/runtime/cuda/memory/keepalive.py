"""Keeps other libraries' arrays alive until the kernels that use them have run.

Their allocators know nothing of our work, and would give the memory of a dropped array to the next.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass, field

from alkajit.runtime.cuda import capture_state
from alkajit.runtime.cuda.device import Gpu
from alkajit.runtime.cuda.driver import PER_THREAD
from alkajit.runtime.cuda.streams import Event

# Past this share of the GPU's memory, a call waits for the earlier ones on its stream. Otherwise a loop
# that runs ahead of the GPU would hold all of its temporaries at once.
_MAX_HELD_SHARE = 1 / 16
_SECONDS_BETWEEN_LOOKS = 0.002


@dataclass
class _Group:
    """Consecutive calls that share one event, since an event for each call would slow them."""

    event: Event = field(default_factory=Event)
    owners: list[object] = field(default_factory=list)
    nbytes: int = 0


@dataclass
class _Queue:
    groups: deque[_Group] = field(default_factory=deque)
    is_open: bool = False  # whether a call may join the last group
    nbytes: int = 0

    def add(self, stream: int, owners: object, nbytes: int) -> None:
        group = self.groups[-1] if self.is_open else _Group()
        group.event.record(stream)
        group.owners.append(owners)
        group.nbytes += nbytes
        self.nbytes += nbytes
        if not self.is_open:
            self.groups.append(group)
        self.is_open = stream != PER_THREAD  # which is another stream in each thread

    def pop_finished(self) -> list[_Group]:
        self.is_open, finished = False, []
        while self.groups and not self.groups[0].event.is_pending():
            self.nbytes -= self.groups[0].nbytes
            finished.append(self.groups.popleft())
        return finished


_lock = threading.RLock()
_queues: dict[tuple[Gpu, int], _Queue] = {}  # by stream
_is_watched = threading.Event()


def keep_alive(gpu: Gpu, stream: int, owners: object, nbytes: int) -> None:
    """Hold a reference to `owners` until the work now queued on the stream has finished."""
    with gpu:
        with _lock:
            queue = _queues.get((gpu, stream)) or _queues.setdefault((gpu, stream), _Queue())
            earlier = None
            if queue.groups and queue.nbytes + nbytes > _MAX_HELD_SHARE * gpu.info.memory:
                earlier, queue.is_open = queue.groups[-1].event, False
            queue.add(stream, owners, nbytes)
            if not _is_watched.is_set():
                try:
                    threading.Thread(target=_watch, name="alkajit-keep-alive", daemon=False).start()
                    _is_watched.set()
                except RuntimeError:  # Python is exiting, or has no thread to spare
                    earlier, queue.is_open = queue.groups[-1].event, False
        if earlier:
            with gpu.relaxed_capture_mode():
                earlier.wait()
            _release_finished()


def _watch() -> None:
    """Release finished work, in a thread that ends when none is left, so that Python can exit."""
    capture_state.this_thread.is_background = True
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        with _lock:
            _is_watched.clear()  # if this ends, by an error too, the next call starts another
            finished = _release_finished()
            for key in [key for key, queue in _queues.items() if not queue.groups]:
                del _queues[key]
            if not _queues:
                return
            _is_watched.set()
        del finished


def _release_finished() -> list[_Group]:
    """Remove the finished groups. Drop them outside the lock, as an owner's finaliser may do anything."""
    with _lock:
        finished = []
        for (gpu, _), queue in list(_queues.items()):
            with gpu.relaxed_capture_mode():
                finished += queue.pop_finished()
        return finished
