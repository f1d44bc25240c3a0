"""The backward and the forward pass of a call, for any library that differentiates.

Each is made of further calls and of the library's own operations, so it can be differentiated again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.errors import UnsupportedError
from alkajit.frontend.transforms import WrtArg
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.reduction_axes import Reduction
from .abstract_call import Arrays, Shape, Sizes

# These are differentiated through their stored values. `sum` and `mean` stay fused, and the rest are flat.
STORING_REDUCTIONS = frozenset({"prod", "norm", "min", "max"})


class _Part(NamedTuple):
    """One argument's share of a kernel."""

    wanted: WrtArg
    positions: list[int] | None = None  # of a table's listed entries, unless they are all of them in turn


class _Kernel(NamedTuple):
    task: Any
    parts: list[_Part]
    later_sums: dict[int, Shape]  # by argument: the axes that it leaves for the library to sum over


class Passes:
    """For a call without a reduction, or with `sum` or `mean`. It keeps no values."""

    def __init__(self, arrays: Arrays, sizes: Sizes) -> None:
        self._arrays = arrays
        self.sizes = sizes
        self._is_mean = bool(sizes.task.reduction and sizes.task.reduction.name == "mean")
        self.inexact = tuple(n for n, form in enumerate(sizes.results) if form.dtype.kind in "fc")
        self._kernels: dict[object, list[_Kernel]] = {}

    def backward_kernels(self, wanted: tuple[int, ...], used: tuple[int, ...]) -> list[_Kernel]:
        """Arguments that are broadcast alike share one. This refuses a derivative that is not available."""
        if (kernels := self._kernels.get((wanted, used))) is None:
            kernels, later = [], self._later_sums(wanted)
            axes_of = {
                argument: () if argument in later else self._summed_axes(argument) for argument in wanted
            }
            for parts in self._grouped(wanted, axes_of.__getitem__):
                first = parts[0].wanted
                task = self.sizes.task.pullback(tuple(part.wanted for part in parts), used)
                axes = tuple(first.axes + axis for axis in axes_of[first.argument])
                kernels.append(_Kernel(task.reducing(Reduction("sum", axes)) if axes else task, parts, later))
            self._kernels[wanted, used] = kernels
        return kernels

    def backward(
        self, values: Sequence[Any], wanted: tuple[int, ...], cotangents: Mapping[int, Any]
    ) -> dict[int, Any]:
        """From the cotangents of some results to those of the wanted arguments, less any that are zero.

        A complex number counts as two real ones.
        """
        sizes, arrays, found = self.sizes, self._arrays, {}
        seeds = list(map(self._spread, cotangents, cotangents.values()))
        for task, parts, later_sums in self.backward_kernels(wanted, tuple(cotangents)) if seeds else ():
            results = arrays.call(task, [*values, *seeds, *self._indices(parts[0].wanted, seeds[0])])
            for ((argument, _, _), positions), result in zip(parts, results, strict=True):
                if argument in later_sums:
                    result = result.sum(later_sums[argument])
                if positions is not None:
                    result = arrays.add_rows(result, positions, math.prod(sizes.indexed[argument]))
                found[argument] = _in_shape(result, sizes.given[argument])
        return found

    def forward(self, values: Sequence[Any], tangents: Mapping[int, Any]) -> dict[int, Any]:
        """From the tangents of some arguments to those of the results, less any that are zero.

        A pullback is linear in its cotangents, so its own pullback by them is this, whatever their values.
        """
        sizes, used, totals = self.sizes, self.inexact, dict[int, Any]()
        for parts in self._grouped(tuple(tangents), lambda _: ()) if used else ():
            first, forms = parts[0].wanted, [sizes.per_point[number] for number in used]
            like = tangents[first.argument]
            by_cotangents = tuple(
                WrtArg(len(values) + number, _all_entries(form.shape)) for number, form in enumerate(forms)
            )
            task = sizes.task.pullback(tuple(part.wanted for part in parts), used)
            task = task.pullback(by_cotangents, tuple(range(len(parts))))
            axes = (*range(first.axes), *(first.axes + axis for axis in sizes.lanes.reduced_axes))
            results = self._arrays.call(
                task.reducing(Reduction("sum", axes)) if axes else task,
                [
                    *values,
                    *(self._zero(form, like) for form in forms),
                    *self._indices(first, like),
                    *(self._rows(part, tangents[part.wanted.argument]) for part in parts),
                ],
            )
            for number, result in zip(used, results, strict=True):
                result = _in_shape(result, sizes.results[number].shape)
                totals[number] = totals[number] + result if number in totals else result
        return {n: one / sizes.lanes.length for n, one in totals.items()} if self._is_mean else totals

    def _grouped(self, arguments: tuple[int, ...], key: Callable[[int], Shape]) -> list[list[_Part]]:
        """A table with look-ups stays alone, since its kernel runs once for each of its entries."""
        sizes, groups = self.sizes, dict[object, list[_Part]]()
        for argument in arguments:
            if argument not in sizes.entries:
                groups.setdefault(key(argument), []).append(_Part(WrtArg(argument)))
            elif sizes.entries[argument] is None:
                groups[argument] = [_Part(WrtArg(argument, axes=len(sizes.indexed[argument])))]
            else:
                entries, positions = sizes.listed(argument)
                if entries:
                    groups.setdefault(key(argument), []).append(_Part(WrtArg(argument, entries), positions))
        return list(groups.values())

    def _summed_axes(self, argument: int) -> Shape:
        pairs = zip(self.sizes.aligned(argument), self.sizes.shape, strict=True)
        return tuple(axis for axis, (own, extent) in enumerate(pairs) if own == 1 and extent != 1)

    def _later_sums(self, wanted: tuple[int, ...]) -> dict[int, Shape]:
        """Beside twice as many gradients per point, to store these too costs less than a second kernel."""
        axes_of = {n: self._summed_axes(n) for n in wanted if n not in self.sizes.entries}
        broadcast = {argument: axes for argument, axes in axes_of.items() if axes}
        return broadcast if 2 * len(broadcast) <= len(axes_of) - len(broadcast) else {}

    def _spread(self, number: int, cotangent: Any) -> Any:
        """As that of each point, by broadcasting."""
        lanes = self.sizes.lanes
        if self._is_mean:
            cotangent = cotangent / lanes.length
        if not lanes.reduced_axes or not lanes.kept_axes:
            return cotangent
        batch = lanes.whole(lanes.shape, [1] * len(lanes.reduced_axes))
        return cotangent.reshape(self.sizes.per_point[number].shape + batch)

    def _indices(self, wanted: WrtArg, like: Any) -> list[Any]:
        """They run over a table's entries, on new axes before the batch's."""
        sizes, indices = self.sizes, []
        for axis, extent in enumerate(sizes.indexed[wanted.argument][: wanted.axes]):
            later = wanted.axes - axis - 1 + len(sizes.shape)
            index = self._arrays.count(extent, sizes.dtype, like).reshape((extent, *[1] * later))
            indices += [index, index - extent]
        return indices

    def _zero(self, form: ShapeDtype, like: Any) -> Any:
        return self._arrays.zeros(form, like) if form.shape else 0j if form.dtype.kind == "c" else 0.0

    def _rows(self, part: _Part, tangent: Any) -> Any:
        """In the shape that the pullback gives the argument's cotangent."""
        (argument, entries, axes), indexed = part.wanted, self.sizes.indexed[part.wanted.argument]
        if axes:
            return tangent.reshape(indexed + self.sizes.aligned(argument))
        if entries is None:
            return tangent
        rows = tangent.reshape((math.prod(indexed), *self.sizes.batches[argument]))
        return rows if part.positions is None else self._arrays.take_rows(rows, part.positions)


def reduce_stored(
    arrays: Arrays, sizes: Sizes, stored: Sequence[Any], reduce: Callable[..., Any]
) -> list[Any]:
    """One of `STORING_REDUCTIONS`. `reduce(name, array, dtype of the result)` does it along the last axis."""
    task, lanes, results = sizes.task, sizes.lanes, []
    assert task.reduction
    name = task.reduction.name
    if name in ("min", "max") and any(form.dtype.kind == "c" for form in sizes.results):
        raise UnsupportedError(
            f"the {name} of complex values has no derivative", "Reduce their real parts, or their sizes."
        )
    for array, form in zip(stored, sizes.results, strict=True):
        first = array.ndim - len(sizes.shape)
        for axis in reversed(lanes.reduced_axes):
            array = arrays.move_axis(array, first + axis, -1)
        results.append(reduce(name, array.reshape((*form.shape, lanes.length)), form.dtype))
    return results


def _in_shape(array: Any, shape: Shape) -> Any:
    return array if array.shape == shape else array.reshape(shape)


def _all_entries(shape: Shape) -> tuple[Shape, ...] | None:
    return tuple(np.ndindex(shape)) if shape else None
