"""What the wrappers of labels, masks and chunks must know of a call before they make it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from alkajit.dispatch.flat_function import AbstractResult, FlatFunction
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.values import NUMBERS
from .autograd.abstract_call import Shape, Sizes


class Axes(NamedTuple):
    """Of one value."""

    indexed: Shape
    batch: Shape


def outline_of(task: FlatFunction, values: Sequence[Any]) -> tuple[AbstractResult, list[Axes]]:
    """Each value is a Python number, or has a `shape` and a NumPy `dtype`. Nothing is checked."""
    forms = list(map(_form_of, values))
    outline = task.abstract_eval(forms)
    shapes = [getattr(form, "shape", ()) for form in forms]
    return outline, [Axes(shape[:n], shape[n:]) for shape, n in zip(shapes, outline.indexed, strict=True)]


def sizes_of(task: FlatFunction, values: Sequence[Any]) -> Sizes:
    """Of values whose shapes are known and final."""
    return Sizes(task, [one if isinstance(one, ShapeDtype) else type(one) for one in map(_form_of, values)])


def _form_of(value: Any) -> Any:
    return value if type(value) in NUMBERS else ShapeDtype(value.shape, value.dtype.newbyteorder("="))
