"""The programs that one call runs: on the host for its scalars, on parts of its grid, and on every point.

Each stage appends the words of its outputs to the call's: values from the host, or else addresses.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import MOST_PRELOADED
from alkajit.codegen.elements import LOW_WORDS
from alkajit.optimize.hoisting import Axes, Cut, hoist_along_axes, hoist_to_host, hoistable_axes
from alkajit.optimize.precision.exact_integers import low_inputs
from alkajit.optimize.precision.mixed import loses_float32_precision, rounding_sensitive_inputs
from alkajit.runtime.cache.programs import HashedProgram, optimized
from alkajit.runtime.cpu.scalar_call import MOST_WORDS, scalar_call
from alkajit.runtime.layout import broadcast_stride, contiguous_strides
from alkajit.runtime.target import LaunchArgs
from .launch import Operand, reader
from .operands import View
from .settings import Care, integer_limit, setting_for
from .variant import Specialization

# A stage's values are stored if they are few, or if many points read each point's.
_FEW_VALUES, _FEWEST_READERS_PER_VALUE = 2**17, 16
_MOST_STAGES = 8
_LARGEST_SCALAR = 2.0**128  # so that products of several cannot reach 0 or infinity, and pass for harmless
_LARGEST_VALUE = {4: 2.0**120, 8: 2.0**512}  # that the host may hand on, by the bytes of a number


class Stage(NamedTuple):
    keyed: HashedProgram
    shape: tuple[int, ...]
    first_word: int  # of its outputs


class Stages:
    """`operands` are by input. A call has `words` words before any stage has run."""

    def __init__(
        self,
        specialization: Specialization,
        operands: Mapping[int, Operand],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        words: int,
        care: Care,
    ) -> None:
        self._variant = specialization
        self._dtype = dtype
        self._words = words
        self.operands = dict(operands)
        setting = setting_for(specialization, operands, dtype, care)
        self.main = specialization.made(
            setting, functools.partial(optimized, specialization.written, setting, specialization.search)
        )
        for number, low in low_inputs(specialization.written.program.n_inputs, setting.integers).items():
            self.operands[low] = _low_word(operands[number])
        integers = frozenset(n for n, one in operands.items() if one.integer_bits and not one.view)
        self._integer_words = [operands[number].word for number in integers if care is Care.USUAL]
        self._integer_limit = (
            integer_limit(specialization, integers, setting) if self._integer_words else math.inf
        )

        self.on_host: Stage | None = None
        is_single = dtype == np.float32
        has_stage = not setting.is_extreme if is_single else bool(setting.uniform)
        self._scalars = [number for number in setting.scalars if has_stage and not operands[number].view]
        if self._scalars:
            scalars = frozenset(number for number, one in self.operands.items() if not one.view)
            cut = self._variant.derived(_keyed(hoist_to_host), self.main, scalars, is_single)
            if cut and len(scalars) + len(cut[0].program.outputs) <= MOST_WORDS:
                self.on_host = self._add(cut, (), None)
        delicate = (
            self._variant.derived(rounding_sensitive_inputs, self.main) if is_single and self._scalars else ()
        )
        self._delicate = [self.operands[number] for number in delicate if not self.operands[number].view]
        self.on_target: list[Stage] = []
        if math.prod(shape) > 1:
            self._stage_axes(shape, may_add_many=care is Care.USUAL)

    @property
    def arrays(self) -> int:
        """No kernel reads more."""
        return sum(bool(operand.view) for operand in self.operands.values())

    def operands_of(self, keyed: HashedProgram) -> list[Operand]:
        operands, doubles = self.operands, keyed.program.double_inputs
        return [
            operands[n]._replace(is_double=True) if n in doubles else operands[n]
            for n in keyed.program.inputs
        ]

    def host_call(self) -> Callable[[LaunchArgs], list[Any] | Care] | None:
        """It gives the host's words, or the care that the scalars need if these stages lack it."""
        if not self._scalars and not self._integer_words:
            return None
        call, read = None, []
        if self.on_host:
            keyed = self.on_host.keyed
            call = self._variant.made(("host", keyed.digest), functools.partial(scalar_call, keyed))
            read = keyed.program.inputs
        # Those that the host does not read also move to the front of their products.
        read_scalars = reader([self.operands[number] for number in dict.fromkeys([*read, *self._scalars])])
        high = _LARGEST_VALUE[self._dtype.itemsize]
        highest_scalar = min(high, _LARGEST_SCALAR)
        integer_words, largest = self._integer_words, self._integer_limit
        read_delicate = self._delicate and reader(self._delicate)

        def host_words(words: LaunchArgs) -> list[Any] | Care:
            for word in integer_words:
                if abs(words[word]) >= largest:
                    return Care.LARGE_INTEGERS
            scalars = read_scalars(words)
            values = call(*scalars[: len(read)]) if call else []
            assert values is not None
            if not _are_within(highest_scalar, scalars) or not _are_within(high, values):
                return Care.EXTREME
            return (
                Care.EXTREME
                if read_delicate and any(map(loses_float32_precision, read_delicate(words + values)))
                else values
            )

        return host_words

    def _stage_axes(self, shape: tuple[int, ...], may_add_many: bool) -> None:
        rank, points = len(shape), math.prod(shape)
        all_axes = sum(1 << axis for axis in range(rank) if shape[axis] > 1)

        def axes() -> Axes:
            views = ((number, self.operands[number].view) for number in self.main.program.inputs)
            return tuple((number, _moving_axes(view, rank) if view else 0) for number, view in views)

        found = self._variant.derived(hoistable_axes, self.main, axes(), all_axes)
        for mask, outputs in list(found.items())[:_MOST_STAGES]:
            part = tuple(extent if mask >> axis & 1 else 1 for axis, extent in enumerate(shape))
            # The call has found where results may overlap arrays, and that depends on their number.
            if not may_add_many and any(
                self.arrays <= most < self.arrays + outputs for most in MOST_PRELOADED
            ):
                continue
            values = outputs * math.prod(part)
            if values <= max(_FEW_VALUES, points / _FEWEST_READERS_PER_VALUE) and (
                cut := self._variant.derived(_keyed(hoist_along_axes), self.main, axes(), all_axes, mask)
            ):
                view = View(0, self._dtype, part, contiguous_strides(part, self._dtype.itemsize), ())
                self.on_target.append(self._add(cut, part, view))

    def _add(self, cut: list[HashedProgram], shape: tuple[int, ...], view: View | None) -> Stage:
        stage, rest = cut
        added = Stage(stage, shape, self._words)
        for number in range(stage.program.n_inputs, rest.program.n_inputs):
            self.operands[number] = Operand(self._words, None, view)
            self._words += 1
        self.main = rest
        return added


@functools.cache
def _keyed(cut: Callable[..., Cut | None]) -> Callable[..., list[HashedProgram]]:
    return lambda *arguments: list(map(HashedProgram.of, cut(*arguments) or ()))


def _low_word(integer: Operand) -> Operand:
    """What rounding to float64 takes from it."""
    if integer.view:
        return integer._replace(view=integer.view._replace(dtype=LOW_WORDS[integer.view.dtype]))
    return Operand(integer.word, lambda value: value - int(float(value)))


def _are_within(high: float, values: list[float]) -> bool:
    """Whether each size is between `high` and its inverse. Zero, infinity and NaN act alike in any order."""
    low, sizes = 1 / high, list(map(abs, values))
    is_plain = not sizes or (low < min(sizes) and max(sizes) < high)
    return is_plain or all(low < size < high for size in sizes if 0 < size < math.inf)


def _moving_axes(view: View, rank: int) -> int:
    return sum(1 << axis for axis in range(rank) if broadcast_stride(view, axis - rank))
