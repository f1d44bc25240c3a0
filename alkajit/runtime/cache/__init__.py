"""Caches compiled code: the most recent in memory, and more on disk. It may miss, but is never stale."""

import contextlib
import contextvars
import hashlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
import mpmath

from alkajit.support import fenv, locks
from alkajit.support.contexts import setting
from alkajit.support.headroom import require_memory
from alkajit.support.sources import Sources
from . import disk

T = TypeVar("T")

_MAX_ENTRIES = 128
_MAX_BYTES = 2**24  # of their stored forms


_VERSIONS = sys.version, llvmlite.__version__, llvm.llvm_version_info, mpmath.__version__
# Taken at import: the files may be upgraded under a running process. Without a digest the disk is not used.
_SOURCES = Sources(str(Path(__file__).parents[2]))
_recent: OrderedDict[tuple[str, object], tuple[Any, int]] = OrderedDict()
_recent_lock = threading.RLock()
_may_build = contextvars.ContextVar("may_build", default=True)


class _Miss(BaseException):
    """Leaves a `without_building` block."""


@contextlib.contextmanager
def without_building() -> Iterator[None]:
    """Leave the block, without an error, at the first product that is not cached."""
    with setting(_may_build, False), contextlib.suppress(_Miss):
        yield


def cached(
    key: tuple[object, ...],
    build: Callable[[], tuple[T, bytes]],
    load: Callable[[bytes], T],
    place: object = None,
) -> T:
    """Return compiled code from the memory cache or the disk cache, or else compile it with `build`.

    `build` also returns the bytes from which `load` makes the product again. The `repr` of `key` must
    cover all else that shapes those bytes. Each `place`, such as a GPU, loads its own product.
    """
    name = entry_name(key)
    with locks.of_thread(), locks.of_key(name), fenv.kept():
        if not (entry := _recent.get((name, place))):
            require_memory()  # for a clear error, before Python itself runs out
            product, data = _load_or_build(name, build, load)
            entry = product, len(data)
        _note_use((name, place), entry)
    found: T = entry[0]
    return found


def get_or_create(memo: dict[Any, T], key: object, create: Callable[[], T]) -> T:
    """Memoise `create()` in a dict. Of the threads that race for one key, only the first calls it."""
    try:
        return memo[key]
    except KeyError:
        pass
    with locks.of_thread(), locks.of_key((id(memo), key)), fenv.kept():
        return memo[key] if key in memo else memo.setdefault(key, create())


def sources_digest() -> bytes:
    """The digest of alkajit's files as they were at its import. It is empty if they cannot be read."""
    return _SOURCES.digest


def entry_name(key: tuple[object, ...]) -> str:
    return hashlib.sha256(_SOURCES.digest + repr((_VERSIONS, key)).encode()).hexdigest()


def read_entry(name: str) -> bytes | None:
    return disk.read(name) if _SOURCES.digest else None


def may_write() -> bool:
    """Whether the names of entries still identify the code that is running."""
    return bool(_SOURCES.digest) and _SOURCES.are_unchanged()


def _note_use(key: tuple[str, object], entry: tuple[Any, int]) -> None:
    """Make an entry the most recently used, and evict the least recently used ones that do not fit."""
    evicted = []  # freed after the lock, since unloading code waits for any compile in LLVM
    with _recent_lock:
        _recent[key] = entry
        _recent.move_to_end(key)
        while len(_recent) > _MAX_ENTRIES or sum(size for _, size in _recent.values()) > _MAX_BYTES:
            evicted.append(_recent.popitem(last=False))


def _load_or_build(
    name: str, build: Callable[[], tuple[T, bytes]], load: Callable[[bytes], T]
) -> tuple[T, bytes]:
    if (data := read_entry(name)) is not None:
        # A driver or a linker may refuse what another accepted. `build` meets any other fault again.
        with contextlib.suppress(Exception):
            return load(data), data
    if not _may_build.get():
        raise _Miss
    product, data = build()
    if may_write():
        disk.write(name, data)
    return product, data
