"""DataArray, Variable and Dataset. They align and broadcast by name, as in `a + b + c`."""

import contextlib
import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from alkajit.dispatch.flat_function import AbstractResult, FlatFunction
from alkajit.errors import AlkajitError, ArgumentTypeError, AxisError, ShapeError
from alkajit.runtime.reduction_axes import ReductionAxes
from . import labels
from .abstract_eval import outline_of
from .wrapper import Wrapper, check_dtype, is_masked

_WITH_COORDS = (xr.DataArray, xr.Dataset)


class _Xarray(Wrapper):
    description = "an xarray object"

    def claims(self, value: Any) -> bool:
        return _is_ours(value)

    def accepts(self, value: Any) -> bool:
        return _is_ours(value) or _is_duck_array(value)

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

    def call(self, task: FlatFunction, given: Sequence[Any]) -> list[Any]:
        values = [
            value if _is_ours(value) else self.read(name, value)
            for name, value in zip(task.names, given, strict=True)
        ]
        outline, axes = outline_of(task, list(map(_checked, task.names, values)))
        values = _with_tables_apart(task.names, outline, values)
        ours = [number for number, value in enumerate(values) if _is_ours(value)]
        if all(n in outline.entries and not axes[n].batch for n in ours) and any(one.batch for one in axes):
            return task([value.data if _is_ours(value) else value for value in values])  # no axis has a name
        having = {number: one for number, one in enumerate(values) if isinstance(one, _WITH_COORDS)}
        datasets = [number for number, one in having.items() if isinstance(one, xr.Dataset)]
        having = dict.fromkeys(datasets[:1]) | having  # a Dataset always counts as the left operand
        with _aligning():
            objects = xr.align(*having.values(), join=xr.get_options()["arithmetic_join"], copy=False)
            coords = _as_in_a_sum([one.coords.to_dataset() for one in objects] or [xr.Dataset()])
        aligned = [dict(zip(having, objects, strict=True)).get(n, one) for n, one in enumerate(values)]
        if datasets:
            return _datasets(task, values, aligned, coords, len(outline.results))
        results, reduced = _variables(task, values, aligned, set(coords.coords))
        if not objects:
            return results
        name = _as_in_a_sum([xr.DataArray(0, name=one.name) for one in objects]).name
        coords = _without_coords_along(coords, reduced).coords
        return [xr.DataArray(result, coords, name=name, attrs=result.attrs) for result in results]


def _is_ours(value: Any) -> bool:
    """Subclasses may carry more than labels."""
    return type(value) in (*_WITH_COORDS, xr.Variable, xr.IndexVariable)


def _is_duck_array(value: Any) -> bool:
    """One that xarray would hold as it is."""
    is_duck = hasattr(type(value), "__array_function__") or hasattr(type(value), "__array_namespace__")
    return is_masked(value) or (is_duck and not isinstance(value, np.ndarray | np.generic))


def _as_in_a_sum(parts: Sequence[Any]) -> Any:
    """xarray's own arithmetic settles coordinates, names and attrs, on objects that hold nothing else."""
    return functools.reduce(operator.add, parts, 0)


def _without_coords_along(value: Any, dims: Sequence[Hashable]) -> Any:
    return value.drop_vars([name for name, coord in value.coords.items() if set(dims) & set(coord.dims)])


@contextlib.contextmanager
def _aligning() -> Iterator[None]:
    try:
        yield
    except AlkajitError:
        raise
    except (TypeError, ValueError) as error:
        raise ShapeError(
            f"the xarray objects cannot be aligned: {error}",
            "Give the values dimensions and coordinates that their own arithmetic can align.",
        ) from error


def _with_tables_apart(names: Sequence[str], outline: AbstractResult, values: Sequence[Any]) -> list[Any]:
    """The indexed dimensions lose their coordinates and get names of their own, so they never align."""
    apart = list(values)
    seen: dict[Hashable, tuple[str, Any]] = {}
    for number in outline.entries:
        name, table = names[number], values[number]
        if isinstance(table, xr.Dataset):
            raise ArgumentTypeError(f"{name} is indexed, but got a Dataset", "Pass one of its variables.")
        if not _is_ours(table):
            continue
        indexed = table.dims[: outline.indexed[number]]
        dims = [
            *(f"axis {axis} of argument {number}" for axis in range(len(indexed))),
            *table.dims[len(indexed) :],
        ]
        if not isinstance(table, xr.DataArray):
            apart[number] = xr.Variable(dims, table.data)
            continue
        for dim in set(indexed) & set(table.indexes):
            labels.check_tables(*seen.setdefault(dim, (name, table.indexes[dim])), name, table.indexes[dim])
        coords = _without_coords_along(table, indexed).coords
        apart[number] = xr.DataArray(table.data, coords, dims, table.name, table.attrs)
    return apart


def _checked(name: str, value: Any) -> Any:
    """As `outline_of` takes it. A Dataset's variables are checked one by one."""
    if isinstance(value, xr.Dataset):
        return 0.0
    if _is_ours(value):
        check_dtype(name, value.dtype)
    return value


def _datasets(
    task: FlatFunction, values: Sequence[Any], aligned: Sequence[Any], coords: Any, count: int
) -> list[Any]:
    """Variable by variable. One that a Dataset lacks is NaN there, if the join keeps it."""
    reduction, datasets = task.reduction, [one for one in aligned if isinstance(one, xr.Dataset)]
    dims = list(dict.fromkeys(dim for one in aligned if _is_ours(one) for dim in one.dims))
    reduced: Sequence[Any] = () if not reduction else dims if reduction.axes is None else reduction.axes
    if any(axis not in dims for axis in reduced):
        raise AxisError(f"axis={reduced} must name dimensions of the Dataset", f"Those are {tuple(dims)}.")
    keys = _as_in_a_sum([xr.Dataset(dict.fromkeys(one.data_vars, 0)) for one in datasets]).data_vars
    by_key, taken = {}, {*coords.coords, *dims, *keys}
    for key in keys:
        before, after = ([_variable_of(one, key) for one in row] for row in (values, aligned))
        own = task
        if reduction and reduction.axes is not None:
            present = {dim for one in after if _is_ours(one) for dim in one.dims}
            own = task.reducing(reduction._replace(axes=tuple(filter(present.__contains__, reduction.axes))))
        by_key[key] = _variables(own, before, after, taken)[0]
    attrs = _as_in_a_sum([xr.Dataset(attrs=one.attrs) for one in aligned if _is_ours(one)]).attrs
    coords = _without_coords_along(coords, reduced).coords
    return [
        xr.Dataset({key: results[number] for key, results in by_key.items()}, coords, attrs)
        for number in range(count)
    ]


def _variable_of(value: Any, key: Hashable) -> Any:
    if not isinstance(value, xr.Dataset):
        return value
    return value[key] if key in value.data_vars else math.nan


def _variables(
    task: FlatFunction, before: Sequence[Any], aligned: Sequence[Any], taken: set[Hashable]
) -> tuple[list[Any], Sequence[Hashable]]:
    """The results, and the dimensions that were reduced. A matrix's own get names that are not `taken`."""
    outline, axes = outline_of(task, list(map(_checked, task.names, aligned)))
    own = {n: one.dims[outline.indexed[n] :] for n, one in enumerate(aligned) if _is_ours(one)}
    attrs = _as_in_a_sum(
        [xr.Variable((), 0, aligned[number].attrs) for number in own] or [xr.Variable((), 0)]
    ).attrs
    sizes = _sizes(task.names, own, aligned)
    dims, shape = tuple(sizes), tuple(sizes.values())
    values = list(aligned)
    for number, value in enumerate(aligned):
        if number in own:
            values[number] = _laid_out(value, own[number], dims)
        elif axes[number].batch:
            moved = [pair for n in own for pair in _moved(before[n], aligned[n], own[n], dims)]
            labels.check_unlabelled(task.names[number], axes[number].batch, shape, moved)
    reduced: Sequence[Hashable] = ()
    if task.reduction:
        task = task.reducing(labels.numbered(task.reduction, dims))
        lanes = ReductionAxes(shape, task.reduction)
        dims, reduced = lanes.kept(dims), lanes.reduced(dims)
    return [
        xr.Variable((*_entry_dims(len(form.shape), taken | set(sizes)), *dims), result, dict(attrs))
        for result, form in zip(task(values), outline.results, strict=True)
    ], reduced


def _sizes(names: Sequence[str], own: dict[int, Any], values: Sequence[Any]) -> dict[Hashable, int]:
    """Of the batch dimensions, in the order in which they appear."""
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
    """Its array, with an axis for each of `dims` after those that are indexed."""
    if not own:
        return value.data
    indexed = value.dims[: value.ndim - len(own)]
    array = (
        value.transpose(*indexed, *(dim for dim in dims if dim in own)).data if len(own) > 1 else value.data
    )
    return (
        array[(..., *(slice(None) if dim in own else None for dim in dims))]
        if len(own) < len(dims)
        else array
    )


def _moved(
    before: Any, after: Any, own: Sequence[Hashable], dims: Sequence[Hashable]
) -> list[tuple[int, int]]:
    """Its axes that have another place or other labels in the result."""
    old, new = (getattr(one, "indexes", {}) for one in (before, after))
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


WRAPPER = _Xarray()
