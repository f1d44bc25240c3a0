"""Reports how far a long call has come, to the caller's function or to a tqdm bar."""

import contextvars
import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from alkajit.errors import ArgumentTypeError
from . import locks

Listener = Callable[[int, int], object]  # gets the points done, and the points in all

_QUIET_SECONDS = 0.5
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)


def report(done: int, total: int) -> None:
    """Pass progress to the `progress=` listener of this thread's current call, if it has one."""
    if listener := _listener.get():
        unreported(listener, done, total)  # it may call a compiled function itself


def unreported(function: Callable[..., object], *arguments: object) -> None:
    """Call a function with progress reporting turned off."""
    token = _listener.set(None)
    try:
        function(*arguments)
    finally:
        _listener.reset(token)


@contextmanager
def reporting(progress: object) -> Iterator[None]:
    """Send the block's reports to the `progress=` of a call. True shows a bar, if the call takes long."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise ArgumentTypeError(
            f"progress is of type {type(progress).__name__}", "Pass True, or a function of (done, total)."
        )
    bar, due = None, time.monotonic() + _QUIET_SECONDS

    def draw(done: int, total: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.update(done - bar.n)
        elif time.monotonic() >= due:
            bar = bar_class()(desc="alkajit", initial=done, total=total, unit=" points", unit_scale=True)

    token = _listener.set(progress if callable(progress) else draw if progress else None)
    try:
        yield
    finally:
        _listener.reset(token)
        if bar is not None:
            bar.close()


@functools.cache
def bar_class() -> Any:
    """tqdm's widget in a notebook that has ipywidgets, or else its text bar. It is slow to import."""
    with locks.IMPORT, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

        # tqdm's own lock would fix multiprocessing's start method, and its monitor is a thread that stays.
        bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
        bar.set_lock(lock := threading.RLock())
        locks.of_libraries.append(lock)
    return bar
