"""The process-wide locks, which a fork waits for so that its child finds no work half done.

A thread may take them only in this order: `SYMPY`, `of_thread`, `of_key`, `LLVM`, `IMPORT`. All are plain
locks for a `with` statement, since Ctrl-C could stop Python code before it had released one.
"""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Lock = AbstractContextManager[Any]

# Held wherever SymPy may evaluate a constant. It saves, changes and restores the precision of `mpmath.mp`,
# so two threads would leave that changed.
SYMPY = threading.RLock()
# Held for a sequence of calls into LLVM. llvmlite locks only single calls.
LLVM = threading.RLock()
# Held for a lazy import, since a child would wait for ever on a module that its parent was importing.
IMPORT = threading.RLock()
# A fork takes these after `IMPORT`. An import may add one while the fork waits.
of_libraries: list[Lock] = []

_local = threading.local()
_thread_locks, _thread_locks_guard = weakref.WeakSet[Lock](), threading.RLock()
_key_locks, _key_locks_guard = weakref.WeakValueDictionary[object, Lock](), threading.RLock()
_held_by_fork = ExitStack()


def of_thread() -> Lock:
    """The lock that this thread holds while it compiles. Only a fork competes for it."""
    if not hasattr(_local, "lock"):
        with _thread_locks_guard:
            _thread_locks.add(new := threading.RLock())
            _local.lock = new
    lock: Lock = _local.lock
    return lock


def of_key(key: object) -> Lock:
    """The lock to hold, inside `of_thread`, while building one cached value. Other keys have their own."""
    with _key_locks_guard:
        return _key_locks.setdefault(key, threading.RLock())


def _before_fork() -> None:
    for locks in ([SYMPY, _thread_locks_guard], _thread_locks, [LLVM, IMPORT], of_libraries):
        for lock in locks:
            _held_by_fork.enter_context(lock)


def _after_fork() -> None:
    _held_by_fork.pop_all().close()  # emptied first, since another thread's fork may be waiting


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
