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
from .optimize_options import ScalarRegime, integer_limit, options_for
from .specialization import Specialization

# A stage's values are stored if they are few, or if many points read each point's.
_FEW_VALUES, _FEWEST_READERS_PER_VALUE = 2**17, 16
_MOST_STAGES = 8
_LARGEST_SCALAR = 2.0**128  # so that products of several cannot reach 0 or infinity, and pass for harmless
_LARGEST_VALUE = {4: 2.0**120, 8: 2.0**512}  # that the host may hand on, by the bytes of a number


class Stage(NamedTuple):
    hashed: HashedProgram
    shape: tuple[int, ...]
    first_arg: int  # of its outputs


class Stages:
    """`operands` are by input. A call has `args` words before any stage has run."""

    def __init__(
        self,
        specialization: Specialization,
        operands: Mapping[int, Operand],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        args: int,
        regime: ScalarRegime,
    ) -> None:
        self._specialization = specialization
        self._dtype = dtype
        self._arg_count = args
        self.operands = dict(operands)
        options = options_for(specialization, operands, dtype, regime)
        self.main = specialization.made(
            options, functools.partial(optimized, specialization.written, options, specialization.search)
        )
        for number, low in low_inputs(specialization.written.program.n_inputs, options.integers).items():
            self.operands[low] = _low_word(operands[number])
        integers = frozenset(n for n, one in operands.items() if one.integer_bits and not one.view)
        self._integer_args = [
            operands[number].arg_index for number in integers if regime is ScalarRegime.USUAL
        ]
        self._integer_limit = (
            integer_limit(specialization, integers, options) if self._integer_args else math.inf
        )

        self.on_host: Stage | None = None
        is_single = dtype == np.float32
        has_stage = not options.is_extreme if is_single else bool(options.uniform)
        self._scalars = [number for number in options.scalars if has_stage and not operands[number].view]
        if self._scalars:
            scalars = frozenset(number for number, one in self.operands.items() if not one.view)
            cut = self._specialization.derived(_keyed(hoist_to_host), self.main, scalars, is_single)
            if cut and len(scalars) + len(cut[0].program.outputs) <= MOST_WORDS:
                self.on_host = self._add(cut, (), None)
        sensitive = (
            self._specialization.derived(rounding_sensitive_inputs, self.main)
            if is_single and self._scalars
            else ()
        )
        self._sensitive = [self.operands[number] for number in sensitive if not self.operands[number].view]
        self.on_target: list[Stage] = []
        if math.prod(shape) > 1:
            self._stage_axes(shape, may_add_many=regime is ScalarRegime.USUAL)

    @property
    def arrays(self) -> int:
        """No kernel reads more."""
        return sum(bool(operand.view) for operand in self.operands.values())

    def operands_of(self, hashed: HashedProgram) -> list[Operand]:
        operands, doubles = self.operands, hashed.program.double_inputs
        return [
            operands[n]._replace(is_double=True) if n in doubles else operands[n]
            for n in hashed.program.inputs
        ]

    def host_call(self) -> Callable[[LaunchArgs], list[Any] | ScalarRegime] | None:
        """It gives the host's words, or the care that the scalars need if these stages lack it."""
        if not self._scalars and not self._integer_args:
            return None
        call, read = None, []
        if self.on_host:
            hashed = self.on_host.hashed
            call = self._specialization.made(("host", hashed.digest), functools.partial(scalar_call, hashed))
            read = hashed.program.inputs
        # Those that the host does not read also move to the front of their products.
        read_scalars = reader([self.operands[number] for number in dict.fromkeys([*read, *self._scalars])])
        high = _LARGEST_VALUE[self._dtype.itemsize]
        highest_scalar = min(high, _LARGEST_SCALAR)
        integer_args, largest = self._integer_args, self._integer_limit
        read_sensitive = self._sensitive and reader(self._sensitive)

        def host_args(args: LaunchArgs) -> list[Any] | ScalarRegime:
            for arg_index in integer_args:
                if abs(args[arg_index]) >= largest:
                    return ScalarRegime.LARGE_INTEGERS
            scalars = read_scalars(args)
            values = call(*scalars[: len(read)]) if call else []
            assert values is not None
            if not _are_within(highest_scalar, scalars) or not _are_within(high, values):
                return ScalarRegime.EXTREME
            return (
                ScalarRegime.EXTREME
                if read_sensitive and any(map(loses_float32_precision, read_sensitive(args + values)))
                else values
            )

        return host_args

    def _stage_axes(self, shape: tuple[int, ...], may_add_many: bool) -> None:
        rank, points = len(shape), math.prod(shape)
        all_axes = sum(1 << axis for axis in range(rank) if shape[axis] > 1)

        def axes() -> Axes:
            views = ((number, self.operands[number].view) for number in self.main.program.inputs)
            return tuple((number, _moving_axes(view, rank) if view else 0) for number, view in views)

        found = self._specialization.derived(hoistable_axes, self.main, axes(), all_axes)
        for mask, outputs in list(found.items())[:_MOST_STAGES]:
            part = tuple(extent if mask >> axis & 1 else 1 for axis, extent in enumerate(shape))
            # The call has found where results may overlap arrays, and that depends on their number.
            if not may_add_many and any(
                self.arrays <= most < self.arrays + outputs for most in MOST_PRELOADED
            ):
                continue
            values = outputs * math.prod(part)
            if values <= max(_FEW_VALUES, points / _FEWEST_READERS_PER_VALUE) and (
                cut := self._specialization.derived(
                    _keyed(hoist_along_axes), self.main, axes(), all_axes, mask
                )
            ):
                view = View(0, self._dtype, part, contiguous_strides(part, self._dtype.itemsize), ())
                self.on_target.append(self._add(cut, part, view))

    def _add(self, cut: list[HashedProgram], shape: tuple[int, ...], view: View | None) -> Stage:
        stage, rest = cut
        added = Stage(stage, shape, self._arg_count)
        for number in range(stage.program.n_inputs, rest.program.n_inputs):
            self.operands[number] = Operand(self._arg_count, None, view)
            self._arg_count += 1
        self.main = rest
        return added


@functools.cache
def _keyed(cut: Callable[..., Cut | None]) -> Callable[..., list[HashedProgram]]:
    return lambda *arguments: list(map(HashedProgram.of, cut(*arguments) or ()))


def _low_word(integer: Operand) -> Operand:
    """What rounding to float64 takes from it."""
    if integer.view:
        return integer._replace(view=integer.view._replace(dtype=LOW_WORDS[integer.view.dtype]))
    return Operand(integer.arg_index, lambda value: value - int(float(value)))


def _are_within(high: float, values: list[float]) -> bool:
    """Whether each size is between `high` and its inverse. Zero, infinity and NaN act alike in any order."""
    low, sizes = 1 / high, list(map(abs, values))
    is_plain = not sizes or (low < min(sizes) and max(sizes) < high)
    return is_plain or all(low < size < high for size in sizes if 0 < size < math.inf)


def _moving_axes(view: View, rank: int) -> int:
    return sum(1 << axis for axis in range(rank) if broadcast_stride(view, axis - rank))
