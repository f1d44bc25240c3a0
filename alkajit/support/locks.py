"""The process-wide locks, which a fork waits for so that its child finds no work half done.

A thread may take them only in this order: `SYMPY`, `building`, `LLVM`, `IMPORT`.
"""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

# Held wherever SymPy may evaluate a constant. It saves, changes and restores the precision of `mpmath.mp`,
# so two threads would leave that changed.
SYMPY = threading.RLock()
# Held for a sequence of calls into LLVM. llvmlite locks only single calls.
LLVM = threading.RLock()
# Held for a lazy import, since a child would wait for ever on a module that its parent was importing.
IMPORT = threading.RLock()
# A fork takes these after `IMPORT`. An import may add one while the fork waits.
of_libraries: list[AbstractContextManager[Any]] = []

_key_locks: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_key_locks_guard = threading.RLock()
_builders: list[int] = []  # a thread's id for each `building` block that it is in
_turnstile = threading.RLock()  # a fork holds it, so that no further thread starts to build
_held_by_fork = ExitStack()


@contextmanager
def building(key: object) -> Iterator[None]:
    """Hold the lock of one key while its value is built. Threads that build other values do not wait."""
    thread = threading.get_ident()
    with ExitStack() as stack:
        with nullcontext() if thread in _builders else _turnstile:
            _builders.append(thread)
            stack.callback(_builders.remove, thread)
        with _key_locks_guard:
            lock = _key_locks.setdefault(key, threading.RLock())
        with lock:
            yield


def _before_fork() -> None:
    for lock in (SYMPY, _turnstile):
        _held_by_fork.enter_context(lock)
    while set(_builders) - {threading.get_ident()}:
        time.sleep(0.001)
    for lock in (LLVM, IMPORT):
        _held_by_fork.enter_context(lock)
    for other in of_libraries:
        _held_by_fork.enter_context(other)


def _after_fork() -> None:
    _held_by_fork.pop_all().close()  # emptied first, since another thread's fork may be waiting


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
