"""Finds a program's inputs in a call's values: whole arguments, parts of complex ones, entries of tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from alkajit.errors import ShapeError, TableIndexError
from alkajit.ir.routine import Routine, Source
from alkajit.runtime.layout import Described, contiguous_strides
from alkajit.runtime.target import LaunchArgs
from alkajit.runtime.values import SCALARS


class View(NamedTuple):
    """A strided view of an argument's real elements. `shape` and `strides` are those of the batch axes."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    indexed_axes: tuple[tuple[int, int], ...]  # extents and strides

    @property
    def points(self) -> int:
        """The number of distinct elements along the batch axes. A broadcast axis counts as length 1."""
        return math.prod(extent for extent, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def nbytes(self) -> int:
        """The bytes of the distinct elements that it can reach."""
        entries = math.prod([extent for extent, stride in self.indexed_axes if stride])
        return entries * self.points * self.dtype.itemsize

    @property
    def whole(self) -> Described:
        """All the elements that the view can reach: the indexed axes, and then the batch axes."""
        extents, strides = (tuple(axis[part] for axis in self.indexed_axes) for part in (0, 1))
        return Described(self.dtype, extents + self.shape, strides + self.strides)

    def resized(self, shape: tuple[int, ...]) -> "View":
        """The view in a flat layout of another shape."""
        if math.prod(self.shape) == 1:
            return self
        strides = self.strides if len(shape) == 1 else contiguous_strides(shape, self.strides[-1])
        return View(self.offset, self.dtype, shape, strides, ())


class Operand(NamedTuple):
    """A kernel input, and how to compute it from a call's launch arguments."""

    arg_index: int
    adjust: Callable[[Any], float] | None  # gives an entry's address, or a part of a scalar
    view: View | None = None  # None for a scalar
    integer_bits: int = 0  # of the largest size, if it is an integer
    is_double: bool = False  # whether a float32 kernel takes it in float64

    def read(self, args: LaunchArgs) -> Any:
        return self.adjust(args[self.arg_index]) if self.adjust else args[self.arg_index]


def resized(operands: Mapping[int, Operand], shape: tuple[int, ...]) -> dict[int, Operand]:
    """The operands in a flat layout of another shape."""
    return {
        number: Operand(one.arg_index, one.adjust, one.view.resized(shape), *one[3:]) if one.view else one
        for number, one in operands.items()
    }


def reader(operands: Sequence[Operand]) -> Callable[[LaunchArgs], list[Any]]:
    """Make a function that reads all these operands from the launch arguments."""
    if any(operand.adjust for operand in operands):
        return lambda args: [operand.read(args) for operand in operands]
    numbers = [operand.arg_index for operand in operands]
    return lambda args: [args[number] for number in numbers]


def argument_views(routine: Routine, names: Sequence[str], values: Sequence[Any]) -> list[View | None]:
    """View each array argument, with its axes split into indexed and batch axes. None for a scalar."""
    views = [
        None if isinstance(value, SCALARS) else View(0, value.dtype, value.shape, value.strides, ())
        for value in values
    ]
    for argument in sorted(routine.tables):
        views[argument] = _as_table(views[argument], routine.tables[argument], names[argument])
    return views


def _as_table(view: View | None, wanted: tuple[int | None, ...] | None, name: str) -> View | None:
    axes = list(zip(view.shape, view.strides, strict=True)) if view else []
    if wanted is None:
        wanted = (None,) * len(axes)
    indexed, batch = indexed_axes(axes, wanted), axes[len(wanted) :]
    if len(indexed) < len(wanted) or any(
        w not in (None, n) for w, (n, _) in zip(wanted, indexed, strict=False)
    ):
        extents = ", ".join("any" if extent is None else str(extent) for extent in wanted)
        raise ShapeError(
            f"{name} has shape {view.shape if view else ()}, but is indexed as ({extents})",
            "Pass an array that starts with those axes. Further ones broadcast with the other values.",
        )
    shape, strides = (tuple(axis[part] for axis in batch) for part in (0, 1))
    return view and View(0, view.dtype, shape, strides, indexed)


def indexed_axes(
    axes: Sequence[tuple[int, int]], wanted: Sequence[int | None] | None
) -> tuple[tuple[int, int], ...]:
    """Those of an array's (extent, stride) pairs that are indexed, in a table with the `wanted` extents."""
    if wanted and len(axes) == 1 and len(wanted) == 2 and 1 in wanted:  # a vector for one row or column
        return ((1, 0), axes[0]) if wanted[0] == 1 else (axes[0], (1, 0))
    return tuple(axes if wanted is None else axes[: len(wanted)])


def view_of(source: Source, whole: View, name: str, guarded: bool) -> View | None:
    """View the part of an argument that one input reads. None for an out-of-range entry under a guard."""
    dtype = np.finfo(whole.dtype).dtype if whole.dtype.kind == "c" else whole.dtype
    offset = dtype.itemsize if source.imaginary else 0
    axes, exists = [], True
    for axis, ((extent, stride), index) in enumerate(zip_longest(whole.indexed_axes, source.entry)):
        if index is None:
            axes.append((extent, stride))
        elif -extent <= index < extent:
            offset += index % extent * stride
        elif guarded:
            exists = False
        else:
            raise outside_table(name, axis, extent, index)
    if not exists and not axes:
        return None
    # A row that does not exist is an empty table.
    return View(offset, dtype, whole.shape, whole.strides, tuple(axes if exists else [(0, 0)] * len(axes)))


def outside_table(name: str, axis: int, extent: int, index: int) -> TableIndexError:
    return TableIndexError(
        f"the index {index} lies outside {name}, whose axis {axis} has {extent} entries",
        "Indices start at 0, and a Sum includes its upper bound. Check the bounds, or pass a longer table.",
    )
