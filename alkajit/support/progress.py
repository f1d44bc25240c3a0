"""Tells the caller how far a long call has come."""

import contextvars
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from alkajit.errors import ArgumentTypeError

Listener = Callable[[int, int], object]  # gets the points done, and the points in all

_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 0.1
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)


def report(done: int, total: int) -> None:
    """Call this from the caller's thread."""
    if listener := _listener.get():
        unreported(listener, done, total)  # it may call a compiled function itself


def unreported(function: Callable[..., object], *arguments: object) -> None:
    token = _listener.set(None)
    try:
        function(*arguments)
    finally:
        _listener.reset(token)


@contextmanager
def reporting(progress: object) -> Iterator[None]:
    """True draws a line on standard error."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise ArgumentTypeError(
            f"progress is of type {type(progress).__name__}", "Pass True, or a function of (done, total)."
        )
    line = _Line()
    token = _listener.set(progress if callable(progress) else line.draw if progress else None)
    try:
        yield
    finally:
        _listener.reset(token)
        line.end()


class _Line:
    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        self._is_drawn = False

    def draw(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due or (self._is_drawn and done == total):
            self._due, self._is_drawn = time.monotonic() + _SECONDS_BETWEEN_LINES, True
            print(
                f"\ralkajit: {100 * done // total:3}% of {total:,} points",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def end(self) -> None:
        if self._is_drawn:
            print(file=sys.stderr)
