"""Shows what a long compile is doing, in a terminal or a notebook. Logs and pipes get nothing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 0.5


@contextlib.contextmanager
def compile_status(label: str) -> Iterator[None]:
    """A thread draws the line, since the work is mostly one call into LLVM or ptxas. Its end erases it."""
    has_ended, drawer = threading.Event(), None
    if _is_watched():
        with contextlib.suppress(RuntimeError):  # there is no thread to spare
            (thread := threading.Thread(target=_draw, args=(label, has_ended), daemon=True)).start()
            drawer = thread
    try:
        yield
    finally:
        has_ended.set()
        if drawer:
            drawer.join()


def _is_watched() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # it is None, or closed
        return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    return False


def _draw(label: str, has_ended: threading.Event) -> None:
    start, line = time.monotonic(), ""
    with contextlib.suppress(OSError, ValueError):
        while not has_ended.wait(_SECONDS_BETWEEN_LINES if line else _QUIET_SECONDS):
            line = f"alkajit: {label} ({time.monotonic() - start:.0f} s)"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
