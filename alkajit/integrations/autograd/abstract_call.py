"""A call as a library with transformations plans it: from dtypes and shapes, without values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.planning.operands import whole_views
from alkajit.runtime.layout import Described, ShapeDtype
from alkajit.runtime.reduction_axes import ReductionAxes
from alkajit.runtime.values import is_complex, result_shape

Shape = tuple[int, ...]
# An array's shape and dtype, or the type of a Python number.
Sketch = tuple[Shape, np.dtype[Any]] | type[int] | type[float] | type[complex]


class Arrays(ABC):
    """What the libraries spell differently. A new array lies where `like` does."""

    @abstractmethod
    def call(self, task: FlatFunction, values: Sequence[Any]) -> list[Any]:
        """So that the library can transform this call too."""

    @abstractmethod
    def zeros(self, form: ShapeDtype, like: Any) -> Any: ...

    @abstractmethod
    def count(self, length: int, dtype: np.dtype[Any], like: Any) -> Any:
        """0, 1, 2 and so on."""

    @abstractmethod
    def take_rows(self, array: Any, positions: list[int]) -> Any: ...

    @abstractmethod
    def add_rows(self, rows: Any, positions: list[int], length: int) -> Any:
        """An array of so many rows, each the sum of those given for its position."""

    @abstractmethod
    def move_axis(self, array: Any, source: int, destination: int) -> Any: ...


class Sizes:
    """It raises what a call would raise about them. Extents may be a tracer's symbols."""

    def __init__(self, task: FlatFunction, sketches: Sequence[Sketch]) -> None:
        values = [
            Described(one[1], tuple(one[0]), (0,) * len(one[0])) if isinstance(one, tuple) else one()
            for one in sketches
        ]
        self.task = task
        self.dtype, _, self.per_point, self.entries = task.abstract_eval(values)
        self.specialization = task.dispatcher.specialization(
            frozenset(n for n, one in enumerate(values) if is_complex(one))
        )
        views = whole_views(self.specialization.routine, task.names, values)
        # By argument: its shape, its indexed axes, and its batch axes.
        self.given: list[Shape] = [getattr(value, "shape", ()) for value in values]
        self.indexed = [tuple(extent for extent, _ in view.indexed_axes) if view else () for view in views]
        self.batches = [view.shape if view else () for view in views]
        self.shape = result_shape(task.names, self.batches, self.specialization.routine.results)
        self.lanes = ReductionAxes(self.shape, task.reduction)
        self.results = [ShapeDtype(shape + self.lanes.shape, dtype) for shape, dtype in self.per_point]

    def is_ignored(self, argument: int) -> bool:
        """Whether it is a table that the expression never indexes, and that so has no batch axes."""
        return self.specialization.routine.tables.get(argument, ()) is None

    def aligned(self, argument: int) -> Shape:
        """Its batch axes, with as many as the call has."""
        return (1,) * (len(self.shape) - len(self.batches[argument])) + self.batches[argument]

    def listed(self, argument: int) -> tuple[tuple[Shape, ...], list[int] | None]:
        """The entries read of a table without look-ups, and their places in C order: None for all in turn."""
        extents = tuple(map(int, self.indexed[argument]))
        found = sorted(
            (int(np.ravel_multi_index(entry, extents, mode="wrap")), entry)
            for entry in self.entries[argument] or ()
            if all(-extent <= index < extent for index, extent in zip(entry, extents, strict=True))
        )
        positions = [position for position, _ in found]
        is_whole = len(found) == math.prod(extents) and positions == list(range(len(found)))
        return tuple(entry for _, entry in found), None if is_whole else positions


def mapped(
    arrays: Arrays, sizes: Sizes, values: Sequence[Any], axes: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    """For `vmap`: the results of values that have one more axis each, and where the results have it.

    `sizes` are those without it. It becomes the first batch axis.
    """
    task, moved, is_mapped = sizes.task, list(values), False
    for argument, axis in enumerate(axes):
        if axis is not None and not sizes.is_ignored(argument):
            last = arrays.move_axis(values[argument], axis, -1)
            whole = last.reshape((*sizes.indexed[argument], *sizes.aligned(argument), last.shape[-1]))
            moved[argument], is_mapped = arrays.move_axis(whole, -1, len(sizes.indexed[argument])), True
    if is_mapped and task.reduction:
        task = task.reducing(task.reduction._replace(axes=tuple(n + 1 for n in sizes.lanes.reduced_axes)))
    return arrays.call(task, moved), [len(form.shape) if is_mapped else None for form in sizes.per_point]


def without_axis(shape: Sequence[int], axis: int | None) -> Shape:
    return tuple(extent for number, extent in enumerate(shape) if number != axis)
