"""The VJP, JVP and `vmap` rules of a call, for any library that has those transforms.

Each rule is made of further calls and of the library's own operations, so it can be transformed again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import UnsupportedError
from alkajit.frontend.transforms import WrtArg
from alkajit.integrations.abstract_eval import AbstractCall, Shape
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.reduction_axes import Reduction

# The library differentiates these, on stored values. `sum` and `mean` stay fused; the rest have no gradient.
UNFUSED_REDUCTIONS = frozenset({"prod", "norm", "min", "max"})


class ArrayOps(NamedTuple):
    """The operations that the rules need, as one library spells them. A new array goes where `like` is."""

    call: Callable[[FlatFunction, Sequence[Any]], list[Any]]  # in a way that the library can transform
    zeros: Callable[[Shape, np.dtype[Any], Any], Any]  # (shape, dtype, like)
    arange: Callable[[int, np.dtype[Any], Any], Any]  # (length, dtype, like)
    take_rows: Callable[[Any, list[int]], Any]  # (array, positions)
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
            for parts in self._grouped(wrt, axes_of.__getitem__):
                first = parts[0].wrt
                vjp = self.call.function.pullback(tuple(part.wrt for part in parts), used)
                axes = tuple(first.axes + axis for axis in axes_of[first.argument])
                kernels.append(_VjpKernel(_summed(vjp, axes), parts, later))
            self._kernels[wrt, used] = kernels
        return kernels

    def vjp(self, values: Sequence[Any], wrt: tuple[int, ...], cotangents: dict[int, Any]) -> dict[int, Any]:
        """Compute the nonzero cotangents of the `wrt` arguments. A complex number counts as two reals."""
        call, ops, found = self.call, self._ops, {}
        seeds = list(map(self._per_point, cotangents, cotangents.values()))
        for function, parts, later_sums in self.vjp_kernels(wrt, tuple(cotangents)) if seeds else ():
            results = ops.call(function, [*values, *seeds, *self._indices(parts[0].wrt, seeds[0])])
            for ((argument, _, _), positions), result in zip(parts, results, strict=True):
                if argument in later_sums:
                    result = result.sum(later_sums[argument])
                if positions is not None:
                    result = ops.scatter_add_rows(result, positions, math.prod(call.indexed[argument]))
                found[argument] = _in_shape(result, call.given[argument])
        return found

    def jvp(self, values: Sequence[Any], tangents: Mapping[int, Any]) -> dict[int, Any]:
        """Compute the results' nonzero tangents from the arguments' tangents, by transposing the VJP.

        The VJP is linear in its cotangents, so its own VJP with respect to them is the JVP, at any value.
        """
        call, used, totals = self.call, self.inexact, dict[int, Any]()
        for parts in self._grouped(tuple(tangents), lambda _: ()) if used else ():
            first, specs = parts[0].wrt, [call.per_point[number] for number in used]
            like = tangents[first.argument]
            by_cotangents = [WrtArg(n, _all_entries(spec.shape)) for n, spec in enumerate(specs, len(values))]
            vjp = call.function.pullback(tuple(part.wrt for part in parts), used)
            jvp = vjp.pullback(tuple(by_cotangents), tuple(range(len(parts))))
            axes = (*range(first.axes), *(first.axes + axis for axis in call.rows.reduced_axes))
            vjp_values = [*values, *(self._zero(spec, like) for spec in specs), *self._indices(first, like)]
            seeds = [self._as_cotangent(part, tangents[part.wrt.argument]) for part in parts]
            results = self._ops.call(_summed(jvp, axes), vjp_values + seeds)
            for number, result in zip(used, results, strict=True):
                result = _in_shape(result, call.results[number].shape)
                totals[number] = totals[number] + result if number in totals else result
        return {n: total / call.rows.length for n, total in totals.items()} if self._is_mean else totals

    def _grouped(self, arguments: tuple[int, ...], key: Callable[[int], Shape]) -> list[list[_Part]]:
        """Group arguments with equal `key` to share a kernel. A table with computed indices gets its own."""
        call, groups = self.call, dict[object, list[_Part]]()
        for argument in arguments:
            if argument not in call.entries:
                groups.setdefault(key(argument), []).append(_Part(WrtArg(argument)))
            elif call.entries[argument] is None:  # its kernel runs once per entry
                groups[argument] = [_Part(WrtArg(argument, axes=len(call.indexed[argument])))]
            else:
                entries, positions = call.fixed_entries(argument)
                if entries:
                    groups.setdefault(key(argument), []).append(_Part(WrtArg(argument, entries), positions))
        return list(groups.values())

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

    def _indices(self, wrt: WrtArg, like: Any) -> list[Any]:
        """Build the VJP's index arguments, which enumerate a table's entries on new leading axes."""
        call, indices = self.call, []
        for axis, extent in enumerate(call.indexed[wrt.argument][: wrt.axes]):
            later = wrt.axes - axis - 1 + len(call.shape)
            index = self._ops.arange(extent, call.dtype, like).reshape((extent, *[1] * later))
            indices += [index, index - extent]
        return indices

    def _zero(self, spec: ShapeDtype, like: Any) -> Any:
        return self._ops.zeros(*spec, like) if spec.shape else 0j if spec.dtype.kind == "c" else 0.0

    def _as_cotangent(self, part: _Part, tangent: Any) -> Any:
        """Reshape an argument's tangent to the layout in which the VJP kernel returns its cotangent."""
        (argument, entries, axes), indexed = part.wrt, self.call.indexed[part.wrt.argument]
        if axes:
            return tangent.reshape(indexed + self.call.padded_batch(argument))
        if entries is None:
            return tangent
        rows = tangent.reshape((math.prod(indexed), *self.call.batches[argument]))
        return rows if part.positions is None else self._ops.take_rows(rows, part.positions)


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


def _all_entries(shape: Shape) -> tuple[Shape, ...] | None:
    return tuple(np.ndindex(shape)) if shape else None
