"""Checks, shared by pandas and xarray, that matching values by position does not contradict their labels."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from alkajit.errors import ArgumentValueError, AxisError, ShapeError
from alkajit.runtime.reduction_axes import Reduction
from .abstract_eval import Shape


def with_axis_numbers(reduction: Reduction, names: Sequence[Hashable]) -> Reduction:
    """Replace the reduction's axis names by their positions in `names`."""
    if reduction.axes is None:
        return reduction
    for axis in reduction.axes:
        if isinstance(axis, str) and axis not in names:
            raise AxisError(f"there is no axis {axis!r}", f"The values' axes are {tuple(names)}.")
    axes = [names.index(axis) if isinstance(axis, str) else axis for axis in reduction.axes]
    return reduction._replace(axes=tuple(axes))


def check_unlabelled(name: str, shape: Shape, labelled: Shape, moved: Iterable[tuple[int, int]]) -> None:
    """Check that an unlabelled array can be matched by position to the aligned, labelled values.

    `moved` lists the axes that alignment changed, each as its negative index and its former length.
    """
    extents = dict(enumerate(shape, -len(shape)))
    if len(shape) > len(labelled) or any(n not in (1, labelled[axis]) for axis, n in extents.items()):
        raise ShapeError(
            f"{name} has shape {shape} and no labels, but the labelled values align to shape {labelled}",
            f"Give {name} labels too, or a shape that broadcasts to that.",
        )
    if any(extents.get(axis) == length > 1 for axis, length in moved):
        raise ArgumentValueError(
            f"{name} has no labels, and the values that have them differ in their order",
            f"Give {name} the labels of the value that it belongs with.",
        )


def check_order(name: str, members: Sequence[str | None], labels: Iterable[Any]) -> None:
    """Raise if `labels` name a group's members out of order, since a group unpacks by position."""
    for member, label in zip(members, labels, strict=False):
        if str(label) != member and str(label) in members:
            raise ArgumentValueError(
                f"{name} unpacks by position, but has the label {label} in the place of {member}",
                "Put the labels in the group's order.",
            )


def by_name(name: str, members: Sequence[str | None], columns: Any) -> list[Any]:
    """Match a group's members by name to a DataFrame's or Dataset's columns, whose order is unreliable."""
    labels = list(columns)
    texts = list(map(str, labels))
    for member in members:
        if member is None or texts.count(member) != 1 or members.count(member) != 1:
            raise ArgumentValueError(
                f"{name} got a {type(columns).__name__}, which is matched to it by name, but nothing in it "
                f"belongs to {member or 'the inner group'} alone",
                "Name what it holds as the symbols are named, or pass a list with one value for each.",
            )
    return [columns[labels[texts.index(str(member))]] for member in members]


def check_tables(name: str, labels: Any, other_name: str, other_labels: Any) -> None:
    """Check that two tables' labels agree. Aligning tables would change what an index means."""
    shared = min(len(labels), len(other_labels))
    if not labels[:shared].equals(other_labels[:shared]):
        raise ArgumentValueError(
            f"{name} and {other_name} are indexed by position, but their labels differ",
            "Align them first, or pass plain arrays.",
        )
