"""What the wrappers of labels, masks and chunks must know of a call before they make it."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from alkajit.arrays import adapter_of
from alkajit.errors import ArgumentTypeError
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.values import NUMBERS, read_host_array, read_number
from .autograd.abstract_call import Shape, Sizes
from .registry import wrapper_of

if TYPE_CHECKING:
    from alkajit.dispatch.flat_function import AbstractResult, FlatFunction


class Axes(NamedTuple):
    """Of one value."""

    indexed: Shape
    batch: Shape


def read_beside(what: str, name: str, value: Any, is_welcome: bool = False) -> Any:
    """A value that is passed with `what`. Unless it is welcome as it is, a number or a NumPy array."""
    if is_welcome:
        check_dtype(name, value.dtype)
        return value
    if wrapper_of(value) or adapter_of(value):
        raise ArgumentTypeError(
            f"{name} is of type {type(value).__name__}, which cannot be mixed with {what}",
            "Convert one of them to the other's library, or to a NumPy array.",
        )
    return read_host_array(name, value) if (number := read_number(name, value)) is None else number


def check_dtype(name: str, dtype: Any) -> None:
    if not isinstance(dtype, np.dtype) or dtype.kind not in "fiubc":
        raise ArgumentTypeError(f"{name} has dtype {dtype}", "Convert it to float64 or float32.")


def outline_of(task: "FlatFunction", values: Sequence[Any]) -> tuple["AbstractResult", list[Axes]]:
    """Each value is a Python number, or has a `shape` and a NumPy `dtype`. Nothing is checked."""
    forms = list(map(_form_of, values))
    outline = task.abstract_eval(forms)
    shapes = [getattr(form, "shape", ()) for form in forms]
    return outline, [Axes(shape[:n], shape[n:]) for shape, n in zip(shapes, outline.indexed, strict=True)]


def sizes_of(task: "FlatFunction", values: Sequence[Any]) -> Sizes:
    """Of values whose shapes are known and final."""
    return Sizes(task, [one if isinstance(one, ShapeDtype) else type(one) for one in map(_form_of, values)])


def _form_of(value: Any) -> Any:
    return value if type(value) in NUMBERS else ShapeDtype(value.shape, value.dtype.newbyteorder("="))


def is_masked(value: Any) -> bool:
    """Subclasses may carry more than a mask."""
    return type(value) is np.ma.MaskedArray or value is np.ma.masked


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
