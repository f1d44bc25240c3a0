"""Checks that the process may still allocate the memory that compiling needs, and gives it back."""

import ctypes
import mmap
import sys
import threading

from alkajit.errors import OutOfMemoryError

_MIN_BYTES = 16 * 2**20
# glibc needs this much to give another thread a heap. Without one, each small allocation takes a page.
_THREAD_HEAP_BYTES = 128 * 2**20


def require_memory(extra_bytes: int = 0) -> None:
    """Raise OutOfMemoryError unless there is room to work. LLVM ends the process if an allocation fails."""
    is_main = threading.current_thread() is threading.main_thread()
    nbytes = _MIN_BYTES + extra_bytes + (0 if is_main else _THREAD_HEAP_BYTES)
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()  # private, as the heap is; no page is touched
    except (MemoryError, OSError):
        raise OutOfMemoryError(
            f"the host is out of memory: compiling needs up to {nbytes / 2**20:,.0f} MiB",
            "Drop arrays that you no longer need, or raise the process's limit (`ulimit -v`).",
        ) from None


def release_free_memory() -> None:
    """Make glibc return the memory that has been freed, which it would keep for later allocations."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
