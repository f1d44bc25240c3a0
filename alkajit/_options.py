"""Checks the options of the public functions."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .codegen import nvptx
from .errors import ArgumentValueError
from .frontend.node_table import plain_text
from .ir.ranges import Range
from .runtime.cuda.driver import usable_capabilities
from .runtime.values import FLOAT32, FLOAT64

MATH_MODES = ("strict", "safe", "fast")


def read_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | int) or value not in choices:
        raise ArgumentValueError(
            f"{name}={value!r} is unknown", f"Use one of {', '.join(map(repr, choices))}."
        )
    return value


def read_device(device: object) -> str | int:
    """The ordinal if one is named, and otherwise the word."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,9}))?", device) if isinstance(device, str) else None
    if not match:
        raise ArgumentValueError(f"device={device!r} is unknown", 'Use "auto", "cpu", "cuda" or "cuda:N".')
    return int(match[1]) if match[1] else match[0]


def read_dtype(dtype: DTypeLike) -> tuple[np.dtype[Any], bool]:
    """The dtype of the reals, and whether a complex one was named."""
    remedy = 'Use "float64", "float32", "complex128" or "complex64".'
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentValueError(f"dtype={dtype!r} is unknown", remedy) from None
    if parsed not in (FLOAT32, FLOAT64, np.complex64, np.complex128):
        raise ArgumentValueError(f"kernels cannot compute in {parsed}", remedy)
    return FLOAT32 if parsed in (FLOAT32, np.complex64) else FLOAT64, parsed.kind == "c"


def complex_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """The complex dtype of this precision, or by default of Python's."""
    return np.result_type(FLOAT64 if dtype is None else read_dtype(dtype)[0], np.complex64)


def refuse_without_kernel(library: str, device: str, dtype: DTypeLike | None, math: str, effort: int) -> None:
    """Raises for an option that only a kernel can follow, where this library is to do the arithmetic."""
    for name, value, needs_kernel in (
        ("device", device, read_device(device) not in ("auto", "cpu")),
        ("dtype", dtype, dtype is not None),
        ("math", math, math != "safe"),
        ("effort", effort, effort != 1),
    ):
        if needs_kernel:
            raise ArgumentValueError(
                f"{name}={value!r} needs a kernel, and a kernel lacks the arithmetic of {library}",
                f"Leave {name} out to compute with {library}, or modules and printer to get a kernel.",
            )


def read_arch(arch: str | None) -> int:
    """A compute capability. By default, the newest that every GPU here can run."""
    if arch is not None:
        return nvptx.read_architecture(arch)
    return nvptx.nearest_capability(min(usable_capabilities(), default=nvptx.CAPABILITIES[0]))


def plain(options: Mapping[str, Any]) -> dict[str, str | int | None]:
    """Checked ones, in built-in types alone, as a pickle holds them."""
    return {name: None if value is None else _plain_value(name, value) for name, value in options.items()}


def _plain_value(name: str, value: Any) -> str | int:
    if name == "dtype":
        value = np.dtype(value).name
    return plain_text(value) if isinstance(value, str) else int(value)


def checked_range(name: str, low: float, high: float, remedy: str) -> Range:
    if not math.isfinite(low) or not math.isfinite(high):
        raise ArgumentValueError(f"the range of {name} is from {low} to {high}, which is not finite", remedy)
    if low > high:
        raise ArgumentValueError(
            f"the range of {name} is empty: {low} is above {high}", "Put the low end first."
        )
    return Range(low, high)
