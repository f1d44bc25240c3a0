"""Which reduction a call asks for, and how its axes divide the points into reduction rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from alkajit.codegen.reducers import REDUCERS
from alkajit.errors import ArgumentTypeError, AxisError, ShapeError

T = TypeVar("T")


class Reduction(NamedTuple):
    """A reduction as a call requests it."""

    name: str
    axes: tuple[int | str, ...] | None  # as they were given. Labelled arrays turn names into numbers.
    is_partial: bool = False  # whether to return the accumulators, in one array, instead of the results


def read_axes(axis: Any) -> tuple[int | str, ...]:
    """Check a reduction's `axis` argument, and return it as a tuple."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    for item in axes:
        if not isinstance(item, int | np.integer | str) or isinstance(item, bool):
            raise ArgumentTypeError(
                f"an axis is of type {type(item).__name__}", "Pass None, an integer, or a tuple of integers."
            )
    return tuple([item if isinstance(item, str) else int(item) for item in axes])


class ReductionAxes:
    """A shape's axes, split into kept and reduced: `count` reduction rows of `length` points each.

    Without a reduction, each row is one point.
    """

    def __init__(self, shape: tuple[int, ...], reduction: Reduction | None) -> None:
        rank = len(shape)
        given = () if not reduction else range(rank) if reduction.axes is None else reduction.axes
        remedy = f"The values broadcast to {shape}. A matrix's own axes do not count."
        reduced = set()
        for axis in given:
            if isinstance(axis, str):
                raise ArgumentTypeError(
                    f"an axis is of type str, but no axis of the values is named {axis!r}",
                    "Pass None, an integer, or a tuple of integers. Names need pandas or xarray objects.",
                )
            if not -rank <= axis < rank:
                raise AxisError(f"there is no axis {axis} among {rank}", remedy)
            reduced.add(axis % rank)
        if len(reduced) < len(given):
            raise AxisError(f"axis={given} names an axis twice", remedy)
        self.reduced_axes = sorted(reduced)
        self.kept_axes = [axis for axis in range(rank) if axis not in reduced]
        self.shape = self.kept(shape)
        self.count, self.length = math.prod(self.shape), math.prod(self.reduced(shape))
        if reduction and REDUCERS[reduction.name].needs_points and not self.length:
            raise ShapeError(
                f"{reduction.name} has no value over an empty axis, and the values broadcast to {shape}",
                "Reduce over axes that have points.",
            )

    def kept(self, by_axis: Sequence[T]) -> tuple[T, ...]:
        return tuple([by_axis[axis] for axis in self.kept_axes])

    def reduced(self, by_axis: Sequence[T]) -> tuple[T, ...]:
        return tuple([by_axis[axis] for axis in self.reduced_axes])

    def merged(self, kept: Sequence[T], reduced: Sequence[T]) -> tuple[T, ...]:
        """Interleave the items for the kept and the reduced axes back into the order of the axes."""
        by_axis = dict(zip(self.kept_axes + self.reduced_axes, [*kept, *reduced], strict=True))
        return tuple([by_axis[axis] for axis in range(len(by_axis))])
