"""The cores and the memory that this process may use."""

import contextlib
import contextvars
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .contexts import setting

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of Linux's control groups: the limit, the use, and the use that can be reclaimed.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]

is_single_threaded = contextvars.ContextVar("is_single_threaded", default=False)


def single_threaded() -> contextlib.AbstractContextManager[None]:
    """Run and compile this thread's kernels on it alone, for when another scheduler uses the cores."""
    return setting(is_single_threaded, True)


def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_threads() -> int:
    """Estimate how many threads a long kernel gets if this thread launches it."""
    return 1 if is_single_threaded.get() else _first_thread_count()


_first_thread_count = functools.cache(thread_count)  # which saves a system call


def compiling_cores() -> int:
    """The cores that this thread may keep busy for seconds, within any container's quota."""
    count = 1 if is_single_threaded.get() else thread_count()
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max") or _numbers(
            *(group / f"cpu.cfs_{x}_us" for x in ("quota", "period"))
        ):
            case [quota, period] if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def spare_bytes() -> int:
    """The memory that is available, within any container's limit. Only Linux tells: elsewhere it is ample."""
    spare = 1024 * _field(_PROC / "meminfo", "MemAvailable:") or sys.maxsize
    for group in _groups("memory"):
        for limit_file, use_file, reclaimable in _MEMORY_FILES:
            match _numbers(group / limit_file, group / use_file):
                case [limit, use]:
                    spare = min(spare, limit - use + _field(group / "memory.stat", reclaimable))
    return spare


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and of their ancestors, whose limits hold too."""
    for controllers, path in re.findall(r"^\d+:(.*?):/(.*)$", _read(_PROC / "self/cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / group for group in (Path(path), *Path(path).parents))


def _numbers(*paths: Path) -> list[int]:
    return [int(number) for path in paths for number in re.findall(r"-?\d+", _read(path))]


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
