"""Finds the arrays in `out` that a kernel cannot write directly, because it may still have to read them."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from ..errors import ArgumentValueError
from .layout import Form, is_contiguous, span
from .operands import View
from .target import Words


class Overlaps:
    """`arrays` are the arguments that are read, by number.

    `loads_first` says that the kernel loads all of a point's inputs before it stores for that point.
    """

    def __init__(
        self, arrays: Mapping[int, View], results: Sequence[Form], shape: tuple[int, ...], loads_first: bool
    ) -> None:
        points = math.prod(shape)
        self._sizes = [result.nbytes for result in results]
        self._entry_sizes = [points * result.dtype.itemsize for result in results]
        self._arrays = []
        for argument, view in arrays.items():
            extents, strides = (tuple(axis[part] for axis in view.indexed_axes) for part in (0, 1))
            low, high = span(view._replace(shape=extents + view.shape, strides=strides + view.strides))
            is_like_entry = not extents and math.prod(view.shape) == points and is_contiguous(view)
            if low < high:
                self._arrays.append((argument, low, high, loads_first and is_like_entry))

    def clashing(self, words: Words, addresses: Iterable[tuple[int, int]]) -> set[int]:
        """`addresses` are those of contiguous arrays, each after the number of its result."""
        sizes = self._sizes
        outs = sorted(
            [(start, start + sizes[number], number) for number, start in addresses if sizes[number]]
        )
        for (_, stop, first), (start, _, second) in itertools.pairwise(outs):
            if start < stop:
                raise ArgumentValueError(
                    f"arrays {min(first, second)} and {max(first, second)} of out overlap",
                    "Give each result its own memory.",
                )
        found = set()
        for argument, low, high, is_like_entry in self._arrays:
            low, high = words[argument] + low, words[argument] + high
            before = bisect.bisect(outs, (high,))
            while before and outs[before - 1][1] > low:
                before -= 1
                start, _, number = outs[before]
                entry = self._entry_sizes[number]
                # Where an input is one entry of the result, each point overwrites only itself.
                if not is_like_entry or high - low != entry or (low - start) % entry:
                    found.add(number)
        return found
