"""Shares a kernel's points among the cores."""

import ctypes
import functools
import math
import os
import threading
import time
from collections.abc import Callable

from alkajit.codegen.cpu.host import detect_host
from alkajit.runtime.cache import get_or_create
from alkajit.runtime.layout import round_up
from alkajit.runtime.native import helpers
from alkajit.runtime.native.jit import load_jit_module
from alkajit.runtime.native.structs import PoolJob, Worker
from alkajit.runtime.values import no_host_memory
from alkajit.support.cores import is_single_threaded, thread_count
from alkajit.support.immortal import keep_forever

SHORTEST_SHARED_SECONDS = 100e-6  # waking a thread takes tens of microseconds
_SHORTEST_CHUNK_SECONDS = 10e-6
_LONGEST_CHUNK_SECONDS_WITH_LOOPS = 40e-6  # by the estimate, which their lengths may far exceed
_SLICE_SECONDS = 50e-3  # Ctrl-C is heard only between slices
_SAMPLED_SHARE = 1 / 8  # of a call that may be handed over, in its first slice
_SHORTEST_SAMPLE_SECONDS = 3e-3  # a shorter time may be mostly that of waking the threads
_CHUNKS_PER_THREAD = 8  # so that a slow or late core holds up little
_CHUNK_MULTIPLE = 64  # whole vectors and cache lines

_as_function = functools.lru_cache(
    ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
)
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


class _Pool:
    """A pool of native worker threads, which lasts as long as the process."""

    def __init__(self) -> None:
        # Each pool has its own copy of the code, because that holds its state.
        key = ("thread pool",)
        module = load_jit_module(key, lambda: helpers.THREAD_POOL, detect_host(), "start", "run", place=self)
        module.keep_forever()
        self._run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(PoolJob))(module.addresses["run"])
        self._in_use = threading.RLock()  # a signal handler may call, though only between jobs
        self.size = thread_count()
        workers = (Worker * self.size)(*(Worker(0, _new_lock()) for _ in range(self.size)))
        if not all(worker.lock for worker in workers):
            raise no_host_memory(MemoryError("there is no room for the locks of the CPU's threads"))
        keep_forever(workers)
        start = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(module.addresses["start"])
        start(workers, self.size)

    def run(self, job: PoolJob) -> int:
        """Run a job, and return its first unfinished point. It stops early if it overruns its estimate."""
        with self._in_use:  # callers take turns: each already has every core
            undone = self._run(job)
        return int(min(job.start + (job.chunks - undone) * job.chunk_size, job.stop))


_pools: dict[int, _Pool] = {}  # by process, since threads do not survive a fork


def run_kernel(
    kernel: int,
    buffer: bytes,
    count: int,
    seconds_per_point: float,
    finished: Callable[[int, int], None] | None = None,
    has_loops: bool = False,
    multiple: int = _CHUNK_MULTIPLE,
    tape: int = 0,
    start: int = 0,
    hand_over: Callable[[int, float], bool] | None = None,
) -> None:
    """Call the native `kernel(buffer, start, stop, tape)` over range(start, count), without the GIL.

    Long work is shared among the cores, and then reports its progress to `finished`. Between its slices,
    `hand_over` gets the next point and the seconds that the others would take, and says if it has run them.
    """
    if (count * seconds_per_point < SHORTEST_SHARED_SECONDS and not start) or is_single_threaded.get():
        _as_function(kernel)(buffer, start, count, tape)
        return
    pool = _pools.get(os.getpid()) or _start_pool()
    slice_size = round_up(math.ceil(pool.size * _SLICE_SECONDS / seconds_per_point), multiple * pool.size)
    wanted_size = min(count, slice_size) / (pool.size * _CHUNKS_PER_THREAD)
    if has_loops:
        wanted_size = min(wanted_size, _LONGEST_CHUNK_SECONDS_WITH_LOOPS / seconds_per_point)
    chunk_size = round_up(math.ceil(max(wanted_size, _SHORTEST_CHUNK_SECONDS / seconds_per_point)), multiple)
    size, began = slice_size, time.perf_counter()
    if hand_over:
        size = min(size, round_up(math.ceil(count * _SAMPLED_SHARE), chunk_size * pool.size))
    while start < count:
        stop, size = min(start + size, count), slice_size
        chunks = len(range(start, stop, chunk_size))
        start = pool.run(PoolJob(kernel, buffer, tape, start, stop, chunk_size, chunks))
        if finished:
            finished(start, count)
        is_timed = start < count and (spent := time.perf_counter() - began) > _SHORTEST_SAMPLE_SECONDS
        if hand_over and is_timed and hand_over(start, spent * (count - start) / start):
            return


def _start_pool() -> _Pool:
    return get_or_create(_pools, os.getpid(), _Pool)
