"""Builds the graph of a call on Dask arrays, in which one task evaluates all outputs of a chunk."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import ArgumentTypeError, ShapeError
from alkajit.integrations.abstract_eval import Axes, eval_checked, eval_unchecked
from alkajit.integrations.wrapper import Wrapper, is_cupy, is_masked
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.reduction_axes import ReductionAxes
from alkajit.runtime.values import NUMBERS, PLAIN_ARRAYS
from . import partials, workers

_Chunks = tuple[int, ...]  # the chunks' sizes along one axis. An unknown size is NaN.

_MERGE_FAN_IN = 16
_SIZES_REMEDY = "Call compute_chunk_sizes() on it first."


class _DaskWrapper(Wrapper):
    description = "a Dask array"

    def claims(self, value: Any) -> bool:
        return type(value) is da.Array

    def accepts(self, value: Any) -> bool:
        return self.claims(value) or is_masked(value) or is_cupy(value)

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        if value.ndim and math.isnan(value.shape[0]):
            raise ShapeError(f"{name} got a Dask array whose first axis has an unknown length", _SIZES_REMEDY)
        return super().members(name, names, value[: len(names) + 1]) if value.ndim else None

    def call(self, function: FlatFunction, given: Sequence[Any]) -> list[Any]:
        values = list(map(self.read, function.names, given))
        meta = _meta(function.names, values)
        abstract, axes = eval_unchecked(function, values)
        rank = len(eval_checked(function, list(map(_with_known_shape, function.names, values, axes))).shape)
        chunks, unknown = _common_chunks(function.names, values, axes, rank)
        shape = tuple(map(sum, chunks))
        rows = ReductionAxes(shape, function.reduction)
        values = [_chunked(*pair, chunks) for pair in zip(values, axes, strict=True)]

        # Batch axes are numbered from 0, and indexed ones and those of matrices have numbers after them.
        others = itertools.count(len(shape))
        pairs: list[Any] = []
        for value, (indexed, batch) in zip(values, axes, strict=True):
            index = (*itertools.islice(others, len(indexed)), *range(len(shape) - len(batch), len(shape)))
            pairs += [value, index if self.claims(value) else None]
        dtypes = tuple([value.dtype if self.claims(value) else None for value in values])
        job = workers.Job(function.reduction, dtypes, unknown)
        pickled = workers.PickledFunction.of(function)
        identities = [value.name if self.claims(value) else repr(value) for value in values]
        token = tokenize(pickled.token, repr(job), identities)
        label = f"alkajit-{function.reduction.name if function.reduction else 'call'}"
        key = f"alkajit-formula-{pickled.token}"
        delayed = Delayed(key, HighLevelGraph.from_collections(key, {key: pickled}))

        def each_chunk(method: Any, index: Sequence[int], sizes: dict[int, _Chunks]) -> Any:
            name = f"{label}-{token}"
            return _blockwise(name, method, index, delayed, None, *pairs, adjust_chunks=sizes, meta=meta)

        kept = {axis: chunks[axis] for axis in rows.kept_axes}
        if all(len(chunks[axis]) == 1 for axis in rows.reduced_axes):
            lists = each_chunk(job.evaluate, rows.kept_axes, kept)
        else:
            assert function.reduction
            ones = {axis: (1,) * len(chunks[axis]) for axis in rows.reduced_axes}
            parts = each_chunk(job.reduce, range(len(shape)), kept | ones)
            finish = functools.partial(workers.finish, [spec.dtype for spec in abstract.results])
            merged = _merged(parts, rows.reduced_axes, label, token)
            name = f"{label}-total-{token}"
            lists = _blockwise(name, finish, rows.kept_axes, merged, tuple(range(len(shape))), meta=meta)

        results = []
        for number, spec in enumerate(abstract.results):
            own = dict(zip(others, spec.shape, strict=False))
            name, pick = f"{label}-result-{tokenize(token, number)}", operator.itemgetter(number)
            index, source = (*own, *rows.kept_axes), (lists, tuple(rows.kept_axes))
            results.append(_blockwise(name, pick, index, *source, new_axes=own, meta=meta, dtype=spec.dtype))
        return results


def _blockwise(
    name: str, function: Any, index: Sequence[int], *pairs: Any, meta: Any, dtype: Any = float, **options: Any
) -> Any:
    """Call `da.blockwise` with a `meta`, so that Dask does not try the function out."""
    meta = meta_from_array(meta, len(index), np.dtype(dtype))
    return da.blockwise(function, tuple(index), *pairs, name=name, meta=meta, align_arrays=False, **options)


def _meta(names: Sequence[str], values: Sequence[Any]) -> Any:
    """An empty array of the kind that the results' chunks will be."""
    kinds = {}
    for name, value in zip(names, values, strict=True):
        chunk = meta_from_array(value) if isinstance(value, da.Array) else value
        if is_cupy(chunk):
            kinds["cupy"] = name, chunk
        elif is_masked(chunk):
            kinds["masked"] = name, np.ma.zeros(0)
        elif type(chunk) not in (*PLAIN_ARRAYS, *NUMBERS):
            raise ArgumentTypeError(
                f"{name} has chunks of type {type(chunk).__name__}",
                "Convert them to arrays of NumPy or CuPy, by map_blocks.",
            )
    if len(kinds) > 1:
        raise ArgumentTypeError(
            f"{kinds['masked'][0]} has a mask, but {kinds['cupy'][0]} is on a GPU",
            "Fill in the masked values first.",
        )
    return next((chunk for _, chunk in kinds.values()), np.zeros(0))


def _with_known_shape(name: str, value: Any, axes: Axes) -> Any:
    """The value, or if it has unknown lengths a `ShapeDtype` with 1 for each, since 1 always broadcasts."""
    if math.isnan(sum(axes.indexed)):
        raise ShapeError(f"{name} is indexed along an axis of unknown length", _SIZES_REMEDY)
    if not math.isnan(sum(axes.batch)):
        return value
    return ShapeDtype(tuple([1 if math.isnan(extent) else extent for extent in value.shape]), value.dtype)


def _common_chunks(
    names: Sequence[str], values: Sequence[Any], axes: Sequence[Axes], rank: int
) -> tuple[list[_Chunks], tuple[workers.UnsizedAxis, ...]]:
    """Unify the values' chunk boundaries on each batch axis. Also list the axes of unknown chunk sizes."""
    common, unknown = [], []
    for axis in range(-rank, 0):
        spans = {
            number: value.chunks[axis] if isinstance(value, da.Array) else (batch[axis],)
            for number, (value, (_, batch)) in enumerate(zip(values, axes, strict=True))
            if len(batch) >= -axis and batch[axis] != 1
        }
        if unsized := [number for number, chunks in spans.items() if math.isnan(sum(chunks))]:
            if other := [number for number in spans if len(spans[number]) != len(spans[unsized[0]])]:
                raise ShapeError(
                    f"{names[unsized[0]]} has chunks of unknown size, "
                    f"which {names[other[0]]} cannot be cut to match",
                    _SIZES_REMEDY,
                )
            common.append(spans[unsized[0]])
            unknown.append(workers.UnsizedAxis(axis, tuple(spans)))
        elif len(distinct := set(spans.values())) > 1:
            ends = sorted({0}.union(*map(itertools.accumulate, distinct)))
            common.append(tuple(map(operator.sub, ends[1:], ends)) or (0,))
        else:
            common.append(distinct.pop() if distinct else (1,))
    return common, tuple(unknown)


def _chunked(value: Any, axes: Axes, common: Sequence[_Chunks]) -> Any:
    """Cut an array into the common chunks, with one chunk along an indexed or broadcast axis."""
    if type(value) in NUMBERS or value is np.ma.masked:
        return value
    is_lazy = isinstance(value, da.Array)
    chunks = list(value.chunks if is_lazy else zip(value.shape))
    chunks[: len(axes.indexed)] = zip(axes.indexed)
    for axis, extent in enumerate(axes.batch, -len(axes.batch)):
        if extent == 1 or not math.isnan(sum(common[axis])):
            chunks[axis] = (1,) if extent == 1 else common[axis]
    if not is_lazy:
        return da.from_array(value, tuple(chunks), asarray=False)
    if not value.size:  # Dask does not rechunk an empty array
        return da.zeros_like(value, chunks=tuple(chunks))
    changed = {axis: new for axis, new in enumerate(chunks) if repr(new) != repr(value.chunks[axis])}
    return value.rechunk(changed) if changed else value


def _merged(parts: Any, axes: Sequence[int], label: str, token: str) -> Any:
    """Merge partial reductions in a tree, one axis at a time, so that each covers a rectangular block."""
    steps = itertools.count()
    for position, axis in reversed(list(enumerate(axes))):
        merge = functools.partial(partials.merged, position)
        while (count := parts.numblocks[axis]) > 1:
            name = f"{label}-merge-{tokenize(token, next(steps))}"
            chunks = list(parts.chunks)
            chunks[axis] = (1,) * math.ceil(count / _MERGE_FAN_IN)
            layer = {}
            for block in np.ndindex(*map(len, chunks)):
                numbers = range(count)[block[axis] * _MERGE_FAN_IN :][:_MERGE_FAN_IN]
                keys = [(parts.name, *block[:axis], number, *block[axis + 1 :]) for number in numbers]
                layer[(name, *block)] = merge, keys
            graph = HighLevelGraph.from_collections(name, layer, [parts])
            parts = da.Array(graph, name, tuple(chunks), float)
    return parts


WRAPPER = _DaskWrapper()
