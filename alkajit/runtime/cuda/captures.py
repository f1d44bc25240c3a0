"""Which CUDA graphs are being captured. A wait for the GPU, or some frees, would spoil them."""

import contextlib
import ctypes
import sys
import threading
from typing import TYPE_CHECKING, Any

from ...errors import CaptureError

if TYPE_CHECKING:
    from .plan import Plan

RULES = (
    "While a graph is captured, nothing may wait for the GPU or use the legacy default stream, and "
    'only mode="relaxed" lets other libraries ask the driver for memory.'
)


class _Here(threading.local):
    plan: "Plan | None" = None  # that this thread is making
    is_blind = False  # to the captures of the threads that it works for


here = _Here()
recorders: dict[int, Any] = {}  # by thread
streams: set[int] = set()  # that those have begun to capture
beginning = threading.RLock()  # held to add to `streams`, and to do what no capture can bear
# By the number of another library's capture: a word that CUDA sets once that graph is gone, and what it uses.
retained: dict[int, tuple[ctypes.c_int64, list[object]]] = {}


def release_retained() -> None:
    for number in [number for number, (is_gone, _) in list(retained.items()) if is_gone] if retained else ():
        retained.pop(number, None)


def recorder() -> Any:
    """That of the `capture` block which this thread is in, if any."""
    return recorders.get(threading.get_ident())


def library_streams(ordinal: int) -> list[int]:
    """This thread's current ones: other libraries capture those. Finalisers call this."""
    found = []
    with contextlib.suppress(Exception):  # a library is absent, still being imported, or without this GPU
        found.append(sys.modules.get("cupy").cuda.get_current_stream(ordinal).ptr)  # type: ignore[union-attr]
    with contextlib.suppress(Exception):
        cuda = sys.modules.get("torch").cuda  # type: ignore[union-attr]
        found += [cuda.current_stream(ordinal).cuda_stream] if cuda.is_initialized() else []
    return list(filter(None, found))


def waiting_error(action: str) -> CaptureError:
    return CaptureError(
        f"{action} cannot be part of a graph, and one is being captured",
        "Do that before the capture, or after a launch.",
    )
