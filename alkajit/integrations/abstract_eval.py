"""Abstract evaluation: infers the shapes and dtypes of a call's results from those of its arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.dispatch.flat_function import AbstractResult, FlatFunction
from alkajit.planning.operands import argument_views
from alkajit.runtime.layout import Described, ShapeDtype
from alkajit.runtime.reduction_axes import ReductionAxes
from alkajit.runtime.values import NUMBERS, result_shape

Shape = tuple[int, ...]
# An array's shape and dtype, or the type of a Python number.
AbstractValue = tuple[Shape, np.dtype[Any]] | type[int] | type[float] | type[complex]


class Axes(NamedTuple):
    """A value's shape, split into the leading axes that the expression indexes and those that broadcast."""

    indexed: Shape
    batch: Shape


def eval_unchecked(function: FlatFunction, values: Sequence[Any]) -> tuple[AbstractResult, list[Axes]]:
    """Evaluate abstractly, and split each value's axes. The shapes need not broadcast yet."""
    specs = list(map(_spec_of, values))
    abstract = function.abstract_eval(specs)
    shapes = [getattr(spec, "shape", ()) for spec in specs]
    return abstract, [Axes(shape[:n], shape[n:]) for shape, n in zip(shapes, abstract.indexed, strict=True)]


def eval_checked(function: FlatFunction, values: Sequence[Any]) -> "AbstractCall":
    """Evaluate abstractly on values whose shapes are known and final."""
    specs = map(_spec_of, values)
    return AbstractCall(function, [spec if isinstance(spec, ShapeDtype) else type(spec) for spec in specs])


def _spec_of(value: Any) -> Any:
    """The value's `ShapeDtype`, in native byte order. A Python number is returned unchanged."""
    return value if type(value) in NUMBERS else ShapeDtype(value.shape, value.dtype.newbyteorder("="))


class AbstractCall:
    """The shapes and dtypes of a call, validated as in a real call. Extents may be symbolic."""

    def __init__(self, function: FlatFunction, avals: Sequence[AbstractValue]) -> None:
        values = [
            Described(aval[1], tuple(aval[0]), (0,) * len(aval[0])) if isinstance(aval, tuple) else aval()
            for aval in avals
        ]
        self.function = function
        self.dtype, _, self.per_point, self.entries = function.abstract_eval(values)
        self.specialization = function.dispatcher.specialization_for(values)
        views = argument_views(self.specialization.routine, function.names, values)
        # By argument: its shape, its indexed axes, and its batch axes.
        self.given: list[Shape] = [getattr(value, "shape", ()) for value in values]
        self.indexed = [tuple(extent for extent, _ in view.indexed_axes) if view else () for view in views]
        self.batches = [view.shape if view else () for view in views]
        self.shape = result_shape(function.names, self.batches, self.specialization.routine.results)
        self.rows = ReductionAxes(self.shape, function.reduction)
        self.results = [ShapeDtype(shape + self.rows.shape, dtype) for shape, dtype in self.per_point]

    def is_ignored(self, argument: int) -> bool:
        """Whether the argument is a table that the expression never indexes, and so has no batch axes."""
        return self.specialization.routine.tables.get(argument, ()) is None

    def padded_batch(self, argument: int) -> Shape:
        """The argument's batch shape, with leading 1s up to the call's number of batch axes."""
        return (1,) * (len(self.shape) - len(self.batches[argument])) + self.batches[argument]

    def fixed_entries(self, argument: int) -> tuple[tuple[Shape, ...], list[int] | None]:
        """A table's entries read at constant indices, and their flat positions (None if all, in order)."""
        extents = tuple(map(int, self.indexed[argument]))
        found = sorted(
            (int(np.ravel_multi_index(entry, extents, mode="wrap")), entry)
            for entry in self.entries[argument] or ()
            if all(-extent <= index < extent for index, extent in zip(entry, extents, strict=True))
        )
        positions = [position for position, _ in found]
        is_complete = len(found) == math.prod(extents) and positions == list(range(len(found)))
        return tuple(entry for _, entry in found), None if is_complete else positions
