"""Finds the arrays in `out` that a kernel cannot write directly, because it may still have to read them."""

import bisect
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from alkajit.errors import ArgumentValueError
from alkajit.runtime.layout import (
    Described,
    ShapeDtype,
    Strided,
    contiguous_strides,
    is_contiguous,
    span,
    stand_in,
)
from alkajit.runtime.target import LaunchArgs
from alkajit.runtime.values import address_of
from alkajit.support.lru import LruCache
from .operands import View

_MAX_REMEMBERED = 64  # a time stepper goes round a few buffers
_MAX_WORK = 10_000  # of NumPy's exact test, which in rare layouts takes exponential time


class Overlaps:
    """Alias analysis between a call's results and its input `arrays`, which are keyed by argument number.

    `loads_first` says that the kernel loads all of a point's inputs before it stores for that point.
    """

    def __init__(
        self,
        arrays: Mapping[int, View],
        results: Sequence[ShapeDtype],
        shape: tuple[int, ...],
        first_result: int,
        loads_first: bool,
    ) -> None:
        points = math.prod(shape)
        self._results = [
            Described(dtype, shape, contiguous_strides(shape, dtype.itemsize)) for shape, dtype in results
        ]
        self._sizes = [result.nbytes for result in results]
        self._entry_sizes = [points * result.dtype.itemsize for result in results]
        self._arrays = []
        for argument, view in arrays.items():
            extents, strides = (tuple(axis[part] for axis in view.indexed_axes) for part in (0, 1))
            low, high = span(view._replace(shape=extents + view.shape, strides=strides + view.strides))
            is_like_entry = not extents and math.prod(view.shape) == points and is_contiguous(view)
            if low < high:
                self._arrays.append((argument, low, high, loads_first and is_like_entry))

        self._first_result = first_result
        numbers = [*arrays, *range(first_result, first_result + len(results))]
        self._addresses_in: Callable[[LaunchArgs], object] = operator.itemgetter(*numbers) if numbers else len
        self._known_clear = LruCache[bool](_MAX_REMEMBERED).entry

    def is_clear(self, args: LaunchArgs) -> bool:
        """Whether no contiguous result, at its address in `args`, overlaps an input still to be read."""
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
        sizes = self._sizes
        outs = sorted(
            [(start, start + sizes[number], number) for number, start in addresses if sizes[number]]
        )
        found = set()
        for argument, low, high, is_like_entry in self._arrays:
            low, high = args[argument] + low, args[argument] + high
            before = bisect.bisect(outs, (high,))
            while before and outs[before - 1][1] > low:
                before -= 1
                start, _, number = outs[before]
                entry = self._entry_sizes[number]
                # Where an input is one entry of the result, each point overwrites only itself.
                if not is_like_entry or high - low != entry or (low - start) % entry:
                    found.add(number)
        return found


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
