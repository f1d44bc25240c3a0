"""Finds the arrays in `out` that a kernel cannot write directly, because it may still have to read them."""

import bisect
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from alkajit.errors import ArgumentValueError
from alkajit.runtime.layout import Described, Strided, broadcast_stride, span, stand_in
from alkajit.runtime.target import LaunchArgs
from alkajit.runtime.values import address_of
from alkajit.support.lru import LruCache
from .operands import View

_MAX_REMEMBERED = 64  # a time stepper goes round a few buffers
_MAX_REMEMBERED_PAIRS = 4096
_ORIGIN = 2**62  # an address for stand-ins, with room on both sides
_MAX_WORK = 10_000  # of NumPy's exact test, which in rare layouts takes exponential time


class Overlaps:
    """Alias analysis between a call's results and its input `arrays`, which are keyed by argument number.

    `in_place_shape` is the shape of the points, if the kernel loads all of a point's inputs before it stores
    for that point. An input may then be one entry of a result.
    """

    def __init__(
        self,
        arrays: Mapping[int, View],
        results: Sequence[Described],
        first_result: int,
        in_place_shape: tuple[int, ...] | None,
    ) -> None:
        self._results = results
        self._spans = list(map(functools.cache(span), results))
        self._arrays = []
        for argument, view in arrays.items():
            if 0 not in (whole := view.whole).shape:
                shape = None if view.indexed_axes else in_place_shape
                self._arrays.append((argument, whole, *span(whole), shape))

        self._first_result = first_result
        numbers = [*arrays, *range(first_result, first_result + len(results))]
        self._addresses_in: Callable[[LaunchArgs], object] = operator.itemgetter(*numbers) if numbers else len
        self._known_clear = LruCache[bool](_MAX_REMEMBERED).entry

    def is_clear(self, args: LaunchArgs) -> bool:
        """Whether no result, at its address in `args`, overlaps an input still to be read."""
        if not (known := self._known_clear(self._addresses_in(args))):
            starts = args[self._first_result :]
            if len(starts) > 1:
                check_apart(self._results, starts)
            if self.clashing(args, enumerate(starts)):
                return False
            known.append(True)
        return True

    def clashing(self, args: LaunchArgs, addresses: Iterable[tuple[int, int]]) -> set[int]:
        """Find the results that overlap an input, among pairs of a result's number and its address."""
        spans = self._spans
        outs = sorted((start + spans[n][0], start + spans[n][1], start, n) for n, start in addresses)
        reaches = list(itertools.accumulate((high for _, high, _, _ in outs), max))  # results may interleave
        found = set()
        for argument, array, low, high, shape in self._arrays:
            address = args[argument]
            before = bisect.bisect(outs, (address + high,))
            while before and reaches[before - 1] > address + low:
                before -= 1
                _, _, start, number = outs[before]
                if _clashes(array, self._results[number], address - start, shape):
                    found.add(number)
        return found


@functools.lru_cache(maxsize=_MAX_REMEMBERED_PAIRS)
def _clashes(array: Described, out: Described, offset: int, in_place_shape: tuple[int, ...] | None) -> bool:
    """Whether an input that starts `offset` bytes after a result may have to be read once that is written."""
    if in_place_shape is not None and _is_entry(array, out, offset, in_place_shape):
        return False  # each point overwrites only itself
    return may_share_memory(array, out, offset)


def may_share_memory(array: Strided, other: Strided, offset: int) -> bool:
    """Whether an array that starts `offset` bytes after another may have a byte in common with it."""
    try:
        return np.shares_memory(stand_in(array, _ORIGIN + offset), stand_in(other, _ORIGIN), _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _is_entry(array: Described, out: Described, offset: int, shape: tuple[int, ...]) -> bool:
    """Whether an input, broadcast to the points' shape, is exactly one entry of a result."""
    axes, count = range(-len(shape), 0), len(out.shape) - len(shape)
    if any(broadcast_stride(array, axis) != broadcast_stride(out, axis) for axis in axes):
        return False
    starts = np.zeros(1, np.int64)
    for extent, stride in zip(out.shape[:count], out.strides, strict=False):
        starts = np.add.outer(starts, stride * np.arange(extent))
    return array.dtype.itemsize == out.dtype.itemsize and offset in starts


def check_apart(outs: Sequence[Strided], addresses: Sequence[int]) -> None:
    """Raise if two arrays of `out` share an element. They may interleave, as a matrix's columns do."""
    _check_apart(tuple(Described(out.dtype, out.shape, out.strides) for out in outs), tuple(addresses))


@functools.lru_cache(maxsize=_MAX_REMEMBERED)  # every pair of interleaved arrays is tried
def _check_apart(layouts: tuple[Described, ...], addresses: tuple[int, ...]) -> None:
    outs = list(map(stand_in, layouts, addresses))
    reaching: list[tuple[int, int]] = []  # the end and the number of those that start lower
    for (low, high), number in sorted(
        ([address_of(out) + offset for offset in span(out)], number) for number, out in enumerate(outs)
    ):
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            with contextlib.suppress(np.exceptions.TooHardError):
                if np.shares_memory(outs[number], outs[other], _MAX_WORK):  # type: ignore[arg-type]
                    raise ArgumentValueError(
                        f"arrays {min(number, other)} and {max(number, other)} of out overlap",
                        "Give each result its own memory.",
                    )
        reaching.append((high, number))
