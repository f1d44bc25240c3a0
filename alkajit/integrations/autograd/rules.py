"""The VJP, JVP and `vmap` rules of a call, for any library that has those transforms.

Each rule is made of further calls and of the library's own operations, so it can be transformed again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import UnsupportedError
from alkajit.frontend.transforms import MAX_TESTED_ENTRIES, WrtArg
from alkajit.integrations.abstract_eval import AbstractCall, Shape
from alkajit.runtime.reduction_axes import Reduction

# The library differentiates these, on stored values. `sum` and `mean` stay fused; the rest have no gradient.
UNFUSED_REDUCTIONS = frozenset({"prod", "norm", "min", "max"})


class ArrayOps(NamedTuple):
    """The operations that the rules need, as one library spells them."""

    call: Callable[[FlatFunction, Sequence[Any]], list[Any]]  # in a way that the library can transform
    scatter_add_rows: Callable[[Any, list[int], int], Any]  # (rows, positions, number of rows to return)
    move_axis: Callable[[Any, int, int], Any]  # (array, source, destination)
    reduce_last_axis: Callable[[str, Any, np.dtype[Any]], Any]  # (reduction, array, dtype of the result)


class _Part(NamedTuple):
    """One argument whose cotangent a VJP kernel computes."""

    wrt: WrtArg
    positions: list[int] | None = None  # of a table's fixed entries, unless those are all of them in order


class _VjpKernel(NamedTuple):
    function: FlatFunction
    parts: list[_Part]
    later_sums: dict[int, Shape]  # by argument: the axes that it leaves for the library to sum over


class Derivatives:
    """The VJP and JVP of a call that has no reduction, or `sum` or `mean`. It keeps no values."""

    def __init__(self, ops: ArrayOps, call: AbstractCall) -> None:
        self._ops = ops
        self.call = call
        self._is_mean = bool(call.function.reduction and call.function.reduction.name == "mean")
        self.inexact = tuple(n for n, spec in enumerate(call.results) if spec.dtype.kind in "fc")
        self._kernels: dict[object, list[_VjpKernel]] = {}

    def vjp_kernels(self, wrt: tuple[int, ...], used: tuple[int, ...]) -> list[_VjpKernel]:
        """Build a VJP kernel per group of arguments that broadcast alike. Raise for a missing derivative."""
        if (kernels := self._kernels.get((wrt, used))) is None:
            kernels, later = [], self._later_sums(wrt)
            axes_of = {argument: () if argument in later else self._summed_axes(argument) for argument in wrt}
            for parts in self._grouped(axes_of):
                vjp = self.call.function.pullback(tuple(part.wrt for part in parts), used)
                axes = axes_of[parts[0].wrt.argument]
                kernels.append(_VjpKernel(_summed(vjp, axes), parts, later))
            self._kernels[wrt, used] = kernels
        return kernels

    def vjp(self, values: Sequence[Any], wrt: tuple[int, ...], cotangents: dict[int, Any]) -> dict[int, Any]:
        """Compute the nonzero cotangents of the `wrt` arguments. A complex number counts as two reals."""
        call, ops, found = self.call, self._ops, {}
        seeds = list(map(self._per_point, cotangents, cotangents.values()))
        for function, parts, later_sums in self.vjp_kernels(wrt, tuple(cotangents)) if seeds else ():
            results = ops.call(function, [*values, *seeds])
            for ((argument, *_), positions), result in zip(parts, results, strict=True):
                if argument in later_sums:
                    result = result.sum(later_sums[argument])
                if positions is not None:
                    result = ops.scatter_add_rows(result, positions, math.prod(call.indexed[argument]))
                found[argument] = _in_shape(result, call.given[argument])
        return found

    def jvp(self, values: Sequence[Any], tangents: Mapping[int, Any]) -> dict[int, Any]:
        """Compute the tangents of the results that have any, from the arguments' nonzero tangents."""
        function = self.call.function
        if not self.inexact or not tangents:
            return {}
        jvp = function.pushforward(tuple(tangents), self.inexact)
        jvp = jvp.reducing(function.reduction) if function.reduction else jvp
        return dict(zip(self.inexact, self._ops.call(jvp, [*values, *tangents.values()]), strict=True))

    def _grouped(self, axes_of: Mapping[int, Shape]) -> list[list[_Part]]:
        """Group the arguments whose gradients are summed over the same axes, to share a call."""
        groups: dict[Shape, list[_Part]] = {}
        for argument, axes in axes_of.items():
            if (part := self._part(argument)).wrt.entries != ():
                groups.setdefault(axes, []).append(part)
        return list(groups.values())

    def _part(self, argument: int) -> _Part:
        call = self.call
        if argument not in call.entries:
            return _Part(WrtArg(argument))
        if call.entries[argument] is not None:
            entries, positions = call.fixed_entries(argument)
            return _Part(WrtArg(argument, entries), positions)
        whole, extents = WrtArg(argument, is_scattered=True), call.indexed[argument]
        is_large = math.prod(extents) > MAX_TESTED_ENTRIES
        return _Part(whole if is_large else whole.by_entries(tuple(map(int, extents))))

    def _summed_axes(self, argument: int) -> Shape:
        pairs = zip(self.call.padded_batch(argument), self.call.shape, strict=True)
        return tuple(axis for axis, (own, extent) in enumerate(pairs) if own == 1 and extent != 1)

    def _later_sums(self, wrt: tuple[int, ...]) -> dict[int, Shape]:
        """Choose the arguments whose gradients the library sums after the kernel, each with those axes."""
        axes_of = {n: self._summed_axes(n) for n in wrt if n not in self.call.entries}
        broadcast = {argument: axes for argument, axes in axes_of.items() if axes}
        # Beside twice as many that are per point anyway, storing these costs less than a second kernel.
        return broadcast if 2 * len(broadcast) <= len(axes_of) - len(broadcast) else {}

    def _per_point(self, number: int, cotangent: Any) -> Any:
        """Turn the cotangent of a reduced result into one that broadcasts over the points."""
        rows = self.call.rows
        if self._is_mean:
            cotangent = cotangent / rows.length
        if not rows.reduced_axes or not rows.kept_axes:
            return cotangent
        batch = rows.merged(rows.shape, [1] * len(rows.reduced_axes))
        return cotangent.reshape(self.call.per_point[number].shape + batch)


def vmap(
    ops: ArrayOps, call: AbstractCall, values: Sequence[Any], axes: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    """Map `call` over an extra axis of the values. Return the results, and where each has that axis."""
    function, moved, is_mapped = call.function, list(values), False
    for argument, axis in enumerate(axes):
        if axis is not None and not call.is_ignored(argument):
            last = ops.move_axis(values[argument], axis, -1)
            padded = last.reshape((*call.indexed[argument], *call.padded_batch(argument), last.shape[-1]))
            moved[argument], is_mapped = ops.move_axis(padded, -1, len(call.indexed[argument])), True
    if is_mapped and (reduction := function.reduction):
        function = function.reducing(reduction._replace(axes=tuple(n + 1 for n in call.rows.reduced_axes)))
    return ops.call(function, moved), [len(spec.shape) if is_mapped else None for spec in call.per_point]


def without_axis(shape: Sequence[int], axis: int | None) -> Shape:
    return tuple(extent for number, extent in enumerate(shape) if number != axis)


def reduce_stored(ops: ArrayOps, call: AbstractCall, stored: Sequence[Any]) -> list[Any]:
    """Have the library apply the call's reduction, one of `UNFUSED_REDUCTIONS`, to its stored values."""
    assert call.function.reduction
    name, rows, results = call.function.reduction.name, call.rows, []
    if name in ("min", "max") and any(spec.dtype.kind == "c" for spec in call.results):
        raise UnsupportedError(
            f"the {name} of complex values has no derivative", "Reduce their real parts, or their magnitudes."
        )
    for array, spec in zip(stored, call.results, strict=True):
        first = array.ndim - len(call.shape)
        for axis in reversed(rows.reduced_axes):
            array = ops.move_axis(array, first + axis, -1)
        results.append(ops.reduce_last_axis(name, array.reshape((*spec.shape, rows.length)), spec.dtype))
    return results


def _summed(function: FlatFunction, axes: Shape) -> FlatFunction:
    return function.reducing(Reduction("sum", axes)) if axes else function


def _in_shape(array: Any, shape: Shape) -> Any:
    return array if array.shape == shape else array.reshape(shape)
