"""Calls on Series, DataFrame and Index. They align as in `a + b + c`, and `pd.NA` counts as masked."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import ArgumentTypeError, ArgumentValueError, ShapeError
from alkajit.runtime.reduction_axes import ReductionAxes
from . import labels
from .abstract_eval import eval_unchecked
from .wrapper import Wrapper, check_dtype, is_masked

_AXIS_NAMES = ("index", "columns")


class _Storage(IntEnum):
    """The kind of array that backs a column. Arithmetic on two kinds gives the greater."""

    NUMPY = 0
    NULLABLE = 1
    ARROW = 2


@dataclass
class _Operand:
    """A pandas object, and its numbers as a NumPy array."""

    name: str
    source: Any
    array: Any  # masked where a value is NA
    storages: NDArray[Any]  # by column of a DataFrame, and otherwise one

    @classmethod
    def of(cls, name: str, source: Any) -> "_Operand":
        is_frame = isinstance(source, pd.DataFrame)
        dtypes = list(source.dtypes) if is_frame else [source.dtype]
        kinds = {dtype: _storage_and_dtype(name, dtype) for dtype in set(dtypes)}
        by_column = np.array([kinds[dtype][0] for dtype in dtypes], int)
        storages = by_column if is_frame else by_column[0]
        plain = {dtype for _, dtype in kinds.values()}
        common = plain.pop() if len(plain) == 1 else np.result_type(np.float64, *plain)
        if not storages.any():
            return cls(name, source, source.to_numpy(common), storages)
        columns = [column for _, column in source.items()] if is_frame else [source]
        parts = [_numbers(column, common, kind) for column, kind in zip(columns, by_column, strict=True)]
        array = np.ma.stack(parts, axis=1) if is_frame else parts[0]
        return cls(name, source, array if array.mask.any() else array.data, storages)

    def take(self, axis: int, positions: NDArray[Any]) -> None:
        """Reindex along an axis that counts from the end. The position -1 stands for a missing label."""
        array, is_missing = self.array, positions < 0
        if is_missing.any():  # -1 takes the last entry, so append a missing value
            dtype = array.dtype if array.dtype.kind in "fc" else np.float64
            shape = list(array.shape)
            shape[axis] = 1
            data = np.concatenate([np.ma.getdata(array), np.full(shape, np.nan, dtype)], axis)
            if self.storages.any():
                is_na = np.broadcast_to(self.storages > 0 if axis == -array.ndim else False, shape)
                data = np.ma.MaskedArray(data, np.concatenate([np.ma.getmaskarray(array), is_na], axis))
            array = data
        self.array = array.take(positions, axis)
        if axis == -1 and array.ndim == 2:
            self.storages = np.append(self.storages, _Storage.NUMPY)[positions]


class _PandasWrapper(Wrapper):
    description = "a pandas object"

    def claims(self, value: Any) -> bool:
        """Whether the value is of pandas' own classes. A subclass may carry more than labels."""
        return type(value) in (pd.Series, pd.DataFrame) or isinstance(value, pd.Index)

    def accepts(self, value: Any) -> bool:
        return self.claims(value) or is_masked(value)

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any]:
        if isinstance(value, pd.DataFrame):
            return labels.by_name(name, names, value)
        if isinstance(value, pd.Series):
            labels.check_order(name, names, value.index)
        array = _Operand.of(name, value).array
        return [array[row, ...] for row in range(min(len(array), len(names) + 1))]

    def call(self, flat: FlatFunction, given: Sequence[Any]) -> list[Any]:
        named = list(enumerate(zip(flat.names, given, strict=True)))
        operands = {number: _Operand.of(name, value) for number, (name, value) in named if self.claims(value)}
        values = [operands[n].array if n in operands else self.read(*pair) for n, pair in named]
        abstract, axes = eval_unchecked(flat, values)
        tables = [(operands.pop(n), abstract.indexed[n]) for n in abstract.entries if n in operands]
        _check_tables(tables)
        labelled = {n: operand for n, operand in operands.items() if not isinstance(operand.source, pd.Index)}
        if not labelled:
            if flat.reduction or not operands:
                return flat(values)
            return [_as_index(result, list(operands.values())) for result in flat(values)]

        indexes, moved = _align(list(labelled.values()))
        shape = tuple(map(len, indexes))
        for number, name in enumerate(flat.names):
            if number in labelled:
                values[number] = labelled[number].array
            else:
                labels.check_unlabelled(name, axes[number].batch, shape, moved)
        storages = np.full(shape[1:], max((arg.storages.max(initial=0) for arg, _ in tables), default=0))
        for operand in operands.values():
            storages = np.maximum(storages, operand.storages)
        if flat.reduction:
            flat = flat.reducing(labels.with_axis_numbers(flat.reduction, _AXIS_NAMES[: len(shape)]))
            indexes = list(ReductionAxes(shape, flat.reduction).kept(indexes))
        sources = [operand.source for operand in operands.values()]
        return [_labelled(result, indexes, storages, sources) for result in flat(values)]


def _storage_and_dtype(name: str, dtype: Any) -> tuple[_Storage, np.dtype[Any]]:
    if isinstance(dtype, np.dtype):
        check_dtype(name, dtype)
        return _Storage.NUMPY, dtype
    if isinstance(dtype, pd.SparseDtype):
        return _storage_and_dtype(name, dtype.subtype)
    plain = getattr(dtype, "numpy_dtype", None)
    if not type(dtype).__module__.startswith("pandas") or plain is None or plain.kind not in "fiub":
        raise ArgumentTypeError(f"{name} has dtype {dtype}", "Convert it to float64 or float32.")
    return _Storage.ARROW if isinstance(dtype, pd.ArrowDtype) else _Storage.NULLABLE, plain


def _numbers(column: Any, dtype: np.dtype[Any], storage: int) -> Any:
    if storage == _Storage.NUMPY:
        return np.ma.MaskedArray(column.to_numpy(dtype), False)
    zero = column.dtype.numpy_dtype.type(0).item()
    return np.ma.MaskedArray(column.to_numpy(dtype, na_value=zero), np.asarray(column.isna()))


def _check_tables(tables: Sequence[tuple[_Operand, int]]) -> None:
    """Raise if pandas would take a table's `A[k]` as a label. Each comes with its count of indexed axes."""
    seen: list[tuple[str, Any]] = []
    for table, indexed in tables:
        if isinstance(table.source, pd.Index):
            continue
        axes = table.source.axes
        if indexed < len(axes) or any(
            axis.dtype.kind in "iuf" and not axis.equals(pd.RangeIndex(len(axis))) for axis in axes
        ):
            raise ArgumentValueError(
                f"{table.name} is indexed by position, where pandas would go by its labels",
                "Pass .to_numpy() if positions are meant.",
            )
        for axis in axes:
            for other_name, other in seen:
                if other_name != table.name and axis.isin(other).any():
                    labels.check_tables(other_name, other, table.name, axis)
            seen.append((table.name, axis))


def _align(operands: Sequence[_Operand]) -> tuple[list[Any], list[tuple[int, int]]]:
    """Align the operands in place. Return each axis's labels, and (axis, old length) for each reindexing."""
    indexes, moved = [], []
    for axis in range(-max(operand.source.ndim for operand in operands), 0):
        # A Series beside a DataFrame lies along the columns.
        spanning = [operand for operand in operands if operand.source.ndim >= -axis]
        index, all_positions = _joined(spanning, axis)
        indexes.append(index)
        for operand, positions in zip(spanning, all_positions, strict=True):
            length = operand.source.shape[axis]
            if positions is not None and not np.array_equal(positions, np.arange(length)):
                operand.take(axis, positions)
                moved.append((axis, length))
    return indexes, moved


def _joined(operands: Sequence[_Operand], axis: int) -> tuple[Any, list[NDArray[Any] | None]]:
    """Join the labels of an axis by pandas' own rules, and find their positions in each operand."""
    index, rank = operands[0].source.axes[axis], operands[0].source.ndim
    found: list[NDArray[Any] | None] = [None]
    for operand in operands[1:]:
        other = operand.source.axes[axis]
        order = -1 if operand.source.ndim > rank else 1  # a DataFrame always counts as the left operand
        rank = max(rank, operand.source.ndim)
        pair = [index, other][::order]
        if index.equals(other):
            index = pair[0]
            found.append(None)
            continue
        left, right = (pd.Series(np.arange(len(side)), side) for side in pair)
        try:
            aligned = left.align(right)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ShapeError(
                f"the labels of {operand.name} cannot be aligned with those before it: {error}",
                "Give the values labels that their own arithmetic can align.",
            ) from error
        earlier, own = (side.fillna(-1).to_numpy(np.intp) for side in aligned[::order])
        found = [earlier if old is None else np.append(old, -1)[earlier] for old in found] + [own]
        index = aligned[0].index
    return index, found


def _labelled(result: Any, indexes: Sequence[Any], storages: NDArray[Any], sources: Sequence[Any]) -> Any:
    """Wrap a result as a Series or DataFrame. A matrix's axes become column levels, so `[i, j]` works."""
    own = np.shape(result)[: np.ndim(result) - len(indexes)]
    if not indexes:
        if own:
            return _filled(result) if is_masked(result) and not result.mask.any() else result
        return (pd.NA if storages.any() else np.float64("nan")) if result is np.ma.masked else result
    if len(indexes) == 1 and not own:
        wrapped = pd.Series(_column(result, storages.max(initial=0)), indexes[0], copy=False)
    else:
        columns = _columns(own, indexes[1:])
        table = result.transpose(len(own), *range(len(own)), *range(len(own) + 1, result.ndim))
        table = table.reshape(len(indexes[0]), len(columns))
        if storages.any() and len(columns):
            each = np.resize(storages if len(indexes) == 2 else storages.max(), len(columns))
            wrapped = pd.DataFrame({n: _column(table[:, n], storage) for n, storage in enumerate(each)})
            wrapped.index, wrapped.columns = indexes[0], columns
        else:
            wrapped = pd.DataFrame(_filled(table), indexes[0], columns, copy=False)
    for source in sources:
        if source.ndim == max(other.ndim for other in sources):
            wrapped = wrapped.__finalize__(source)  # attrs and flags
    if wrapped.ndim == 1:
        wrapped.name = _common_name(sources)
    return wrapped


def _columns(own: tuple[int, ...], labelled: Sequence[Any]) -> Any:
    if not own:
        return labelled[0]
    if len(own) == 1 and not labelled:
        return pd.RangeIndex(own[0])
    positions = np.indices((*own, *map(len, labelled))).reshape(len(own) + len(labelled), -1)
    levels = [axis.get_level_values(n).take(positions[-1]) for axis in labelled for n in range(axis.nlevels)]
    return pd.MultiIndex.from_arrays([*positions[: len(own)], *levels])


def _as_index(result: Any, operands: Sequence[_Operand]) -> Any:
    """Wrap a one-dimensional result as a `pd.Index`. A result of any other rank stays an array."""
    if result.ndim != 1:
        return result
    column = _column(result, max(operand.storages.max() for operand in operands))
    return pd.Index(column, name=_common_name([operand.source for operand in operands]), copy=False)


def _common_name(sources: Sequence[Any]) -> Any:
    if any(source.ndim == 2 for source in sources):
        return None
    first, *others = (pd.Series([], dtype=float, name=source.name) for source in sources)
    return sum(others, first).name


def _column(array: Any, storage: int) -> Any:
    if storage == _Storage.NUMPY or array.dtype.kind == "c":
        return _filled(array)
    column = pd.array(np.ma.getdata(array))
    column[np.ma.getmaskarray(array)] = pd.NA
    return column.astype(f"{array.dtype}[pyarrow]") if storage == _Storage.ARROW else column


def _filled(array: Any) -> Any:
    """Replace masked values by NaN. Booleans and integers have no NaN, so they become floats."""
    if not is_masked(array) or not array.mask.any():
        return np.ma.getdata(array)
    return (array if array.dtype.kind in "fc" else array.astype(np.float64)).filled(np.nan)


WRAPPER = _PandasWrapper()
