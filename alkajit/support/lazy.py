"""Imports that wait for their first use, and the lock that keeps a fork from splitting one.

A child would wait for ever on a module that another thread of its parent was importing. So whatever is
imported late is imported under `lock`, and no module may take it while it is itself being imported.

Whatever may make SymPy evaluate a constant takes it too. SymPy saves, changes and restores the precision of
`mpmath.mp`, so two threads would leave it changed.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

lock = threading.RLock()  # compiling takes it too
# In the order in which they are taken. An import may add one while a fork waits for the first.
locks_held_by_forks: list[AbstractContextManager[Any]] = [lock]
_held = ExitStack()


def attributes(
    package: str, names_by_module: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that imports each of these names at its first use."""
    namespace = vars(sys.modules[package])
    homes = {name: module for module, names in names_by_module.items() for name in names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with lock:
            namespace[name] = getattr(importlib.import_module(homes[name], package), name)
        return namespace[name]

    def listed() -> list[str]:
        return [*namespace["__all__"], *(name for name in namespace if name.startswith("__"))]

    return get, listed


def _take_locks() -> None:
    for one in locks_held_by_forks:
        _held.enter_context(one)


def _release_locks() -> None:
    _held.pop_all().close()  # emptied first, since another thread's fork may be waiting


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
