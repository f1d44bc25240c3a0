"""Series, DataFrame and Index. They align as in `a + b + c`, and a missing value of theirs is a mask."""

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
from .abstract_eval import outline_of
from .wrapper import Wrapper, check_dtype, is_masked

_AXIS_NAMES = ("index", "columns")


class _Storage(IntEnum):
    """In arithmetic, the later wins."""

    NUMPY = 0
    NULLABLE = 1
    ARROW = 2


@dataclass
class _Operand:
    name: str
    source: Any
    array: Any  # masked where a value is NA
    storages: NDArray[Any]  # by column of a DataFrame, and otherwise one

    @classmethod
    def of(cls, name: str, source: Any) -> "_Operand":
        is_frame = isinstance(source, pd.DataFrame)
        dtypes = list(source.dtypes) if is_frame else [source.dtype]
        kinds = {dtype: _kind(name, dtype) for dtype in set(dtypes)}
        storages = np.array([kinds[dtype][0] for dtype in dtypes], int)
        plain = {dtype for _, dtype in kinds.values()}
        common = plain.pop() if len(plain) == 1 else np.result_type(np.float64, *plain)
        if not storages.any():
            return cls(name, source, source.to_numpy(common), storages if is_frame else storages[0])
        columns = [column for _, column in source.items()] if is_frame else [source]
        parts = [_numbers(column, common, storage) for column, storage in zip(columns, storages, strict=True)]
        array = np.ma.stack(parts, axis=1) if is_frame else parts[0]
        return cls(
            name, source, array if array.mask.any() else array.data, storages if is_frame else storages[0]
        )

    def take(self, axis: int, places: NDArray[Any]) -> None:
        """Along an axis that counts from the end. A place of -1 is a label that it lacks."""
        array, lacks = self.array, places < 0
        if lacks.any():  # it takes the last, so add one that is missing
            dtype = array.dtype if array.dtype.kind in "fc" else np.float64
            shape = list(array.shape)
            shape[axis] = 1
            data = np.concatenate([np.ma.getdata(array), np.full(shape, np.nan, dtype)], axis)
            if self.storages.any():
                is_na = np.broadcast_to(self.storages > 0 if axis == -array.ndim else False, shape)
                data = np.ma.MaskedArray(data, np.concatenate([np.ma.getmaskarray(array), is_na], axis))
            array = data
        self.array = array.take(places, axis)
        if axis == -1 and array.ndim == 2:
            self.storages = np.append(self.storages, _Storage.NUMPY)[places]


class _Pandas(Wrapper):
    description = "a pandas object"

    def claims(self, value: Any) -> bool:
        """Subclasses are left out, since they may carry more than labels."""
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

    def call(self, task: FlatFunction, given: Sequence[Any]) -> list[Any]:
        named = list(enumerate(zip(task.names, given, strict=True)))
        ours = {number: _Operand.of(name, value) for number, (name, value) in named if self.claims(value)}
        values = [ours[number].array if number in ours else self.read(*pair) for number, pair in named]
        outline, axes = outline_of(task, values)
        tables = [(ours.pop(n), outline.indexed[n]) for n in outline.entries if n in ours]
        _check_tables(tables)
        labelled = {n: one for n, one in ours.items() if not isinstance(one.source, pd.Index)}
        if not labelled:
            results = task(values)
            return [
                _as_index(one, list(ours.values())) if ours and not task.reduction else one for one in results
            ]

        indexes, moved = _align(list(labelled.values()))
        shape = tuple(map(len, indexes))
        for number, name in enumerate(task.names):
            if number in labelled:
                values[number] = labelled[number].array
            else:
                labels.check_unlabelled(name, axes[number].batch, shape, moved)
        storages = np.full(shape[1:], max((one.storages.max(initial=0) for one, _ in tables), default=0))
        for operand in ours.values():
            storages = np.maximum(storages, operand.storages)
        if task.reduction:
            task = task.reducing(labels.numbered(task.reduction, _AXIS_NAMES[: len(shape)]))
            indexes = list(ReductionAxes(shape, task.reduction).kept(indexes))
        sources = [operand.source for operand in ours.values()]
        return [_labelled(result, indexes, storages, sources) for result in task(values)]


def _kind(name: str, dtype: Any) -> tuple[_Storage, np.dtype[Any]]:
    if isinstance(dtype, np.dtype):
        check_dtype(name, dtype)
        return _Storage.NUMPY, dtype
    if isinstance(dtype, pd.SparseDtype):
        return _kind(name, dtype.subtype)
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
    """With the number of axes that are indexed. pandas itself would look `A[k]` up by its label."""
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
    """The labels of each axis, and the axes that moved.

    A Series beside a DataFrame lies along the columns.
    """
    indexes, moved = [], []
    for axis in range(-max(one.source.ndim for one in operands), 0):
        spanning = [one for one in operands if one.source.ndim >= -axis]
        index, all_places = _joined(spanning, axis)
        indexes.append(index)
        for operand, places in zip(spanning, all_places, strict=True):
            length = operand.source.shape[axis]
            if places is not None and not np.array_equal(places, np.arange(length)):
                operand.take(axis, places)
                moved.append((axis, length))
    return indexes, moved


def _joined(operands: Sequence[_Operand], axis: int) -> tuple[Any, list[NDArray[Any] | None]]:
    """With the place of each label in each operand. pandas aligns the places, so its rules hold."""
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
        left, right = (pd.Series(np.arange(len(one)), one) for one in pair)
        try:
            aligned = left.align(right)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ShapeError(
                f"the labels of {operand.name} cannot be aligned with those before it: {error}",
                "Give the values labels that their own arithmetic can align.",
            ) from error
        earlier, own = (one.fillna(-1).to_numpy(np.intp) for one in aligned[::order])
        found = [earlier if one is None else np.append(one, -1)[earlier] for one in found] + [own]
        index = aligned[0].index
    return index, found


def _labelled(result: Any, indexes: Sequence[Any], storages: NDArray[Any], sources: Sequence[Any]) -> Any:
    """A matrix's own axes become levels of the columns, so that `result[i, j]` is still an entry."""
    own = np.shape(result)[: np.ndim(result) - len(indexes)]
    if not indexes:
        if own:
            return _filled(result) if is_masked(result) and not result.mask.any() else result
        return (pd.NA if storages.any() else np.float64("nan")) if result is np.ma.masked else result
    if len(indexes) == 1 and not own:
        made = pd.Series(_column(result, storages.max(initial=0)), indexes[0], copy=False)
    else:
        columns = _columns(own, indexes[1:])
        table = result.transpose(len(own), *range(len(own)), *range(len(own) + 1, result.ndim))
        table = table.reshape(len(indexes[0]), len(columns))
        if storages.any() and len(columns):
            each = np.resize(storages if len(indexes) == 2 else storages.max(), len(columns))
            made = pd.DataFrame({n: _column(table[:, n], storage) for n, storage in enumerate(each)})
            made.index, made.columns = indexes[0], columns
        else:
            made = pd.DataFrame(_filled(table), indexes[0], columns, copy=False)
    for source in sources:
        if source.ndim == max(one.ndim for one in sources):
            made = made.__finalize__(source)  # attrs and flags
    if made.ndim == 1:
        made.name = _common_name(sources)
    return made


def _columns(own: tuple[int, ...], labelled: Sequence[Any]) -> Any:
    if not own:
        return labelled[0]
    if len(own) == 1 and not labelled:
        return pd.RangeIndex(own[0])
    places = np.indices((*own, *map(len, labelled))).reshape(len(own) + len(labelled), -1)
    levels = [
        one.get_level_values(level).take(places[-1]) for one in labelled for level in range(one.nlevels)
    ]
    return pd.MultiIndex.from_arrays([*places[: len(own)], *levels])


def _as_index(result: Any, operands: Sequence[_Operand]) -> Any:
    """An Index is an array with a name. Results of more axes stay arrays."""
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
    """With NaN for what is masked. A condition or an integer has no NaN, so it becomes real."""
    if not is_masked(array) or not array.mask.any():
        return np.ma.getdata(array)
    return (array if array.dtype.kind in "fc" else array.astype(np.float64)).filled(np.nan)


WRAPPER = _Pandas()
