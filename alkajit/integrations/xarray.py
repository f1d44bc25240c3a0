"""Calls on DataArray, Variable and Dataset. They align and broadcast by name, as in `a + b + c`."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from alkajit.dispatch.flat_function import AbstractResult, FlatFunction
from alkajit.errors import AlkajitError, ArgumentTypeError, AxisError, ShapeError
from alkajit.runtime.reduction_axes import ReductionAxes
from . import labels
from .abstract_eval import eval_unchecked
from .wrapper import Wrapper, check_dtype, is_masked

_WITH_COORDS = (xr.DataArray, xr.Dataset)


class _XarrayWrapper(Wrapper):
    description = "an xarray object"

    def claims(self, value: Any) -> bool:
        return _is_xarray(value)

    def accepts(self, value: Any) -> bool:
        return _is_xarray(value) or _is_duck_array(value)

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        if isinstance(value, xr.Dataset):
            return labels.by_name(name, names, value)
        if not value.ndim:
            return None
        first = value.dims[0]
        if isinstance(value, xr.DataArray):
            labels.check_order(name, names, value.indexes.get(first, ()))
            value = _without_coords_along(value, [first])
        if value.ndim == 1 and not getattr(value, "coords", None):  # no labels are left
            value = value.data
        return [value[row, ...] for row in range(min(value.shape[0], len(names) + 1))]

    def call(self, flat: FlatFunction, given: Sequence[Any]) -> list[Any]:
        values = [
            value if _is_xarray(value) else self.read(name, value)
            for name, value in zip(flat.names, given, strict=True)
        ]
        abstract, axes = eval_unchecked(flat, list(map(_checked, flat.names, values)))
        values = _with_tables_apart(flat.names, abstract, values)
        ours = [number for number, value in enumerate(values) if _is_xarray(value)]
        if all(n in abstract.entries and not axes[n].batch for n in ours) and any(batch for _, batch in axes):
            return flat([arg.data if _is_xarray(arg) else arg for arg in values])  # no axis has a name
        with_coords = {n: value for n, value in enumerate(values) if isinstance(value, _WITH_COORDS)}
        datasets = [number for number, value in with_coords.items() if isinstance(value, xr.Dataset)]
        with_coords = dict.fromkeys(datasets[:1]) | with_coords  # a Dataset always counts as the left operand
        try:
            objects = xr.align(*with_coords.values(), join=xr.get_options()["arithmetic_join"], copy=False)
            coords = _as_in_a_sum([value.coords.to_dataset() for value in objects] or [xr.Dataset()])
        except AlkajitError:
            raise
        except (TypeError, ValueError) as error:
            raise ShapeError(
                f"the xarray objects cannot be aligned: {error}",
                "Give the values dimensions and coordinates that their own arithmetic can align.",
            ) from error
        by_argument = dict(zip(with_coords, objects, strict=True))
        aligned = [by_argument.get(number, value) for number, value in enumerate(values)]
        if datasets:
            return _datasets(flat, values, aligned, coords, len(abstract.results))
        results, reduced = _variables(flat, values, aligned, set(coords.coords))
        if not objects:
            return results
        name = _as_in_a_sum([xr.DataArray(0, name=value.name) for value in objects]).name
        coords = _without_coords_along(coords, reduced).coords
        return [xr.DataArray(result, coords, name=name, attrs=result.attrs) for result in results]


def _is_xarray(value: Any) -> bool:
    """Whether the value is of xarray's own classes. A subclass may carry more than labels."""
    return type(value) in (*_WITH_COORDS, xr.Variable, xr.IndexVariable)


def _is_duck_array(value: Any) -> bool:
    """Whether the value is an array, other than a plain NumPy one, that xarray would hold unconverted."""
    is_duck = hasattr(type(value), "__array_function__") or hasattr(type(value), "__array_namespace__")
    return is_masked(value) or (is_duck and not isinstance(value, np.ndarray | np.generic))


def _as_in_a_sum(parts: Sequence[Any]) -> Any:
    """Merge coordinates, names and attrs by xarray's own rules, by summing placeholders that carry them."""
    return functools.reduce(operator.add, parts, 0)


def _without_coords_along(value: Any, dims: Sequence[Hashable]) -> Any:
    return value.drop_vars([name for name, coord in value.coords.items() if set(dims) & set(coord.dims)])


def _with_tables_apart(names: Sequence[str], abstract: AbstractResult, values: Sequence[Any]) -> list[Any]:
    """Rename the tables' indexed dimensions and drop their coordinates, so that xarray never aligns them."""
    apart = list(values)
    seen: dict[Hashable, tuple[str, Any]] = {}
    for number in abstract.entries:
        name, table = names[number], values[number]
        if isinstance(table, xr.Dataset):
            raise ArgumentTypeError(f"{name} is indexed, but got a Dataset", "Pass one of its variables.")
        if not _is_xarray(table):
            continue
        indexed = table.dims[: abstract.indexed[number]]
        dims = [f"axis {axis} of argument {number}" for axis in range(len(indexed))]
        dims += table.dims[len(indexed) :]
        if not isinstance(table, xr.DataArray):
            apart[number] = xr.Variable(dims, table.data)
            continue
        for dim in set(indexed) & set(table.indexes):
            labels.check_tables(*seen.setdefault(dim, (name, table.indexes[dim])), name, table.indexes[dim])
        coords = _without_coords_along(table, indexed).coords
        apart[number] = xr.DataArray(table.data, coords, dims, table.name, table.attrs)
    return apart


def _checked(name: str, value: Any) -> Any:
    """Check a value's dtype, and return it for abstract evaluation. A Dataset, checked later, becomes 0."""
    if isinstance(value, xr.Dataset):
        return 0.0
    if _is_xarray(value):
        check_dtype(name, value.dtype)
    return value


def _datasets(
    flat: FlatFunction, values: Sequence[Any], aligned: Sequence[Any], coords: Any, count: int
) -> list[Any]:
    """Call the function per data variable. A variable that a Dataset lacks is NaN, if the join keeps it."""
    reduction, datasets = flat.reduction, [value for value in aligned if isinstance(value, xr.Dataset)]
    dims = list(dict.fromkeys(dim for value in aligned if _is_xarray(value) for dim in value.dims))
    reduced: Sequence[Any] = () if not reduction else dims if reduction.axes is None else reduction.axes
    if any(axis not in dims for axis in reduced):
        raise AxisError(f"axis={reduced} must name dimensions of the Dataset", f"Those are {tuple(dims)}.")
    keys = _as_in_a_sum([xr.Dataset(dict.fromkeys(value.data_vars, 0)) for value in datasets]).data_vars
    by_key, taken = {}, {*coords.coords, *dims, *keys}
    for key in keys:
        before, after = ([_variable_of(value, key) for value in args] for args in (values, aligned))
        own = flat
        if reduction and reduction.axes is not None:
            present = {dim for value in after if _is_xarray(value) for dim in value.dims}
            own = flat.reducing(reduction._replace(axes=tuple(filter(present.__contains__, reduction.axes))))
        by_key[key] = _variables(own, before, after, taken)[0]
    attrs = _as_in_a_sum([xr.Dataset(attrs=value.attrs) for value in aligned if _is_xarray(value)]).attrs
    coords = _without_coords_along(coords, reduced).coords
    return [xr.Dataset({key: by_key[key][n] for key in keys}, coords, attrs) for n in range(count)]


def _variable_of(value: Any, key: Hashable) -> Any:
    if not isinstance(value, xr.Dataset):
        return value
    return value[key] if key in value.data_vars else math.nan


def _variables(
    flat: FlatFunction, before: Sequence[Any], aligned: Sequence[Any], taken: set[Hashable]
) -> tuple[list[Any], Sequence[Hashable]]:
    """Call the function, and return its results as Variables, with the names of the reduced dimensions."""
    abstract, axes = eval_unchecked(flat, list(map(_checked, flat.names, aligned)))
    own = {n: value.dims[abstract.indexed[n] :] for n, value in enumerate(aligned) if _is_xarray(value)}
    attrs = _as_in_a_sum([xr.Variable((), 0, aligned[n].attrs) for n in own] or [xr.Variable((), 0)]).attrs
    sizes = _sizes(flat.names, own, aligned)
    dims, shape = tuple(sizes), tuple(sizes.values())
    values = list(aligned)
    for number, value in enumerate(aligned):
        if number in own:
            values[number] = _laid_out(value, own[number], dims)
        elif axes[number].batch:
            moved = [pair for n in own for pair in _moved(before[n], aligned[n], own[n], dims)]
            labels.check_unlabelled(flat.names[number], axes[number].batch, shape, moved)
    reduced: Sequence[Hashable] = ()
    if flat.reduction:
        flat = flat.reducing(labels.with_axis_numbers(flat.reduction, dims))
        rows = ReductionAxes(shape, flat.reduction)
        dims, reduced = rows.kept(dims), rows.reduced(dims)
    return [
        xr.Variable((*_entry_dims(len(spec.shape), taken | set(sizes)), *dims), result, dict(attrs))
        for result, spec in zip(flat(values), abstract.results, strict=True)  # a matrix's dims avoid `taken`
    ], reduced


def _sizes(names: Sequence[str], own: dict[int, Any], values: Sequence[Any]) -> dict[Hashable, int]:
    """The length of each batch dimension, in order of appearance."""
    found: dict[Hashable, tuple[str, int]] = {}
    for number, dims in own.items():
        if len(set(dims)) < len(dims):
            raise ShapeError(f"{names[number]} has a dimension twice: {dims}", "Rename one of them.")
        for dim in dims:
            size = values[number].sizes[dim]
            other, other_size = found.setdefault(dim, (names[number], size))
            if size != other_size and not (math.isnan(size) and math.isnan(other_size)):
                raise ShapeError(
                    f"the dimension {dim!r} has length {other_size} in {other} and {size} in {names[number]}",
                    "Give it one length, or two names.",
                )
    if not xr.get_options().get("arithmetic_broadcast", True) and len(set(own.values())) > 1:
        raise ShapeError(
            "the values' dimensions differ, and xarray's arithmetic_broadcast is off",
            "Broadcast them first, by xarray.broadcast.",
        )
    return {dim: size for dim, (_, size) in found.items()}


def _laid_out(value: Any, own: Sequence[Hashable], dims: Sequence[Hashable]) -> Any:
    """The value's data, transposed to have its indexed axes first and then an axis for each of `dims`."""
    if not own:
        return value.data
    indexed = value.dims[: value.ndim - len(own)]
    if len(own) > 1:
        value = value.transpose(*indexed, *(dim for dim in dims if dim in own))
    with_new_axes = (..., *(slice(None) if dim in own else None for dim in dims))
    return value.data[with_new_axes] if len(own) < len(dims) else value.data


def _moved(
    before: Any, after: Any, own: Sequence[Hashable], dims: Sequence[Hashable]
) -> list[tuple[int, int]]:
    """List (axis, old length) for each of the value's axes that alignment moved or relabelled."""
    old, new = (getattr(value, "indexes", {}) for value in (before, after))
    return [
        (axis, before.sizes[dim])
        for axis, dim in enumerate(own, -len(own))
        if dims[axis] != dim or (dim in old and not old[dim].equals(new[dim]))
    ]


def _entry_dims(count: int, taken: set[Hashable]) -> list[str]:
    prefix = "entry_"
    while taken & set(names := [f"{prefix}{axis}" for axis in range(count)]):
        prefix += "_"
    return names


WRAPPER = _XarrayWrapper()
