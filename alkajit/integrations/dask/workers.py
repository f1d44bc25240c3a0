"""What runs on Dask's workers, and how the function gets there."""

import contextlib
import hashlib
import pickle
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import ArgumentTypeError, ShapeError
from alkajit.runtime.reduction_axes import Reduction
from alkajit.support import cores, locks
from alkajit.support.lru import LruCache
from . import partials

_loaded = LruCache[FlatFunction](64)  # by token, so that kernels outlast a computation
_pickles: "weakref.WeakKeyDictionary[object, bytes]" = weakref.WeakKeyDictionary()


class PickledFunction:
    """A function's pickle, without its reduction. Workers unpickle it, and the scheduler never does."""

    def __init__(self, data: bytes, function: FlatFunction | None = None) -> None:
        self.token = hashlib.sha256(data).hexdigest()[:32]
        self._data = data
        self._function = function

    @classmethod
    def of(cls, function: FlatFunction) -> "PickledFunction":
        plain = function.reducing(None) if function.reduction else function
        if plain not in _pickles:
            try:
                _pickles[plain] = cloudpickle.dumps(plain)
            except (TypeError, pickle.PicklingError) as error:
                raise ArgumentTypeError(
                    f"Dask needs the function's pickle, which failed: {error}",
                    "Use classes and dict keys that can be pickled.",
                ) from error
        return cls(_pickles[plain], plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledFunction, (self._data,)

    def __sizeof__(self) -> int:
        return len(self._data)

    def load(self) -> FlatFunction:
        if self._function is None:
            with locks.SYMPY:
                self._function = _loaded.get_or_create(self.token, lambda: pickle.loads(self._data))
        return self._function


class UnsizedAxis(NamedTuple):
    """An axis whose chunks have unknown sizes, counted from the end, and the arguments that span it."""

    axis: int
    arguments: tuple[int, ...]


class Job(NamedTuple):
    """The tasks of one call. Each method takes one chunk of each value."""

    reduction: Reduction | None
    dtypes: tuple[np.dtype[Any] | None, ...]  # of the Dask arrays
    unknown: tuple[UnsizedAxis, ...]

    def evaluate(self, pickled: PickledFunction, *chunks: Any) -> list[Any]:
        function, values = self._read(pickled, chunks)
        with _thread_limit():
            return function(values)

    def reduce(self, pickled: PickledFunction, *chunks: Any) -> partials.Partial:
        function, values = self._read(pickled, chunks)
        with _thread_limit():
            return partials.of_chunk(function, values)

    def _read(self, pickled: PickledFunction, chunks: Sequence[Any]) -> tuple[FlatFunction, list[Any]]:
        function = pickled.load()
        values = [
            chunk if dtype is None else _as_declared(name, chunk, dtype)
            for name, chunk, dtype in zip(function.names, map(_only, chunks), self.dtypes, strict=True)
        ]
        for axis, arguments in self.unknown:
            # A chunk that happens to have one point must not broadcast.
            if len(set(sizes := [values[number].shape[axis] for number in arguments])) > 1:
                raise ShapeError(
                    f"chunks of {', '.join(function.names[n] for n in arguments)} have sizes {sizes}",
                    "Call compute_chunk_sizes() on the arrays first, so that they can be cut alike.",
                )
        return function.reducing(self.reduction) if self.reduction else function, values


def finish(dtypes: Sequence[np.dtype[Any]], partial: Any) -> list[Any]:
    return partials.finished(_only(partial), dtypes)


def _as_declared(name: str, chunk: Any, dtype: np.dtype[Any]) -> Any:
    """Widen a chunk to its Dask array's declared dtype, which Dask does not enforce but the results use."""
    if type(chunk) in (bool, int, float, complex):
        chunk = np.asarray(chunk, dtype if np.can_cast(type(chunk), dtype, "same_kind") else None)
    if not isinstance(found := getattr(chunk, "dtype", None), np.dtype) or found == dtype:
        return chunk
    if found.kind == "c" and dtype.kind != "c":
        raise ArgumentTypeError(
            f"{name} is a Dask array of dtype {dtype}, but has a chunk of dtype {found}",
            "Declare the true dtype where the array is made, as in map_blocks(..., dtype=complex).",
        )
    # Real chunks of a complex array must give complex results, as for sqrt(-1).
    is_widened = np.can_cast(found, dtype) or (dtype.kind == "c" and found.kind in "fiub")
    return chunk.astype(dtype) if is_widened else chunk


def _only(chunk: Any) -> Any:
    """Extract the single chunk from the nested lists that `da.blockwise` passes for contracted axes."""
    while isinstance(chunk, list):
        (chunk,) = chunk
    return chunk


def _thread_limit() -> contextlib.AbstractContextManager[None]:
    """Use one thread in a cluster's worker, since the thread pools of its processes would compete."""
    if distributed := sys.modules.get("distributed"):
        with contextlib.suppress(ValueError):  # outside a worker
            distributed.get_worker()
            return cores.single_threaded()
    return contextlib.nullcontext()
