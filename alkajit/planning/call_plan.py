"""Plans a call: all that follows from its dtypes, shapes and strides, on any target."""

import copy
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import may_store_early
from alkajit.codegen.results import element_dtype
from alkajit.ir.routine import Result
from alkajit.optimize.loops.sharing import LongSums, uniform_sums
from alkajit.optimize.precision.integers import largest_exact_input
from alkajit.runtime.chunks import Chunk, cut
from alkajit.runtime.layout import Described, ResultStrides, ShapeDtype, contiguous_strides
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes
from alkajit.runtime.target import LaunchArgs
from alkajit.runtime.values import integer_bits, is_complex, result_dtype, result_shape
from alkajit.support.limits import POINTS
from .aliasing import Overlaps
from .hoisted import HoistedPrograms
from .host_checks import run_host_checks
from .long_sums import long_sums
from .loop_estimate import LoopEstimate
from .operands import Operand, argument_views, resized, view_of
from .optimize_options import ScalarRegime
from .reduction_plan import ReductionPlan
from .specialization import Specialization


class Regime(NamedTuple):
    """What the values of a call's scalars decide about its programs."""

    scalars: ScalarRegime = ScalarRegime.USUAL
    long_sums: LongSums = ()


USUAL = Regime()
_SHAPES_KEPT = 8  # for all functions, since many are called on the same arrays
_PARTS = operator.attrgetter("real"), operator.attrgetter("imag")


class CallPlan:
    """The plan that calls with one argument layout share: result shapes, operands and programs.

    `values` are scalars, or arrays of dtypes that kernels read. The plan keeps none of them.
    """

    def __init__(
        self,
        specialization: Specialization,
        names: Sequence[str],
        values: Sequence[Any],
        dtype: np.dtype[Any] | None,
        reduction: Reduction | None = None,
    ) -> None:
        self.specialization = specialization
        self.reduction = reduction
        self.names = names
        routine, program = specialization.routine, specialization.routine.program
        self.views = argument_views(routine, names, values)
        self.dtype = result_dtype(values) if dtype is None else dtype
        shapes = [view.shape if view else () for view in self.views]
        distinct = {*shapes} - {()}  # one alone needs no broadcasting, and no name for an error
        if len(distinct) > 1:
            self.shape = result_shape(names, shapes, routine.results)
        else:
            self.shape = _checked_shape(tuple(distinct), routine.results)
        self.points = math.prod(self.shape)
        self._axes = reduction and ReductionAxes(self.shape, reduction)
        self._operands = {number: self._operand(number, values) for number in program.inputs}
        self.read_arguments = {operand.arg_index for operand in self._operands.values()}
        self.checked_scalars: dict[int, Operand] = {}  # that the host checks read
        for number in routine.host_program.inputs if routine.host_checks else ():
            if not self.views[routine.sources[number].argument]:
                self.checked_scalars[number] = self._operand(number, values)
        self._last_check: tuple[dict[int, float] | None, dict[int, float]] = (None, {})

        self._sums = []
        if program.counters and specialization.math != "strict":
            same = (number for number, one in self._operands.items() if not one.view or not one.view.shape)
            self._sums = specialization.derived(uniform_sums, specialization.written, frozenset(same))
        self._by_regime: dict[Regime, tuple[HoistedPrograms, ReductionPlan | None]] = {}
        self.programs, self.reduction_plan = self.for_regime(USUAL)
        self.main = self.programs.main
        self.results = self._result_shapes()

    @property
    def axes(self) -> ReductionAxes:
        self._axes = self._axes or ReductionAxes(self.shape, self.reduction)
        return self._axes

    def resized(self, shape: tuple[int, ...]) -> "CallPlan":
        """The plan for a flat layout that differs from this one's only in its shape."""
        plan = copy.copy(self)
        plan.shape, plan.points, plan._axes = shape, math.prod(shape), None
        POINTS.check(plan.points, f"the broadcast shape {shape}")
        plan.views = [view and view.resized(shape) for view in self.views]
        plan._operands = resized(self._operands, shape)
        plan._by_regime = {USUAL: plan._with_reduction(self.programs.resized(shape))}
        plan.programs, plan.reduction_plan = plan._by_regime[USUAL]
        plan.results = plan._result_shapes()
        return plan

    def for_regime(self, regime: Regime) -> tuple[HoistedPrograms, ReductionPlan | None]:
        """The programs, and any reduction's plan, for the calls of one regime."""
        if not (known := self._by_regime.get(regime)):
            compiled, reduction = self.specialization, self.reduction
            results = 1 if reduction and reduction.is_partial else len(compiled.routine.results)
            arg_count = len(self.views) + results
            programs = HoistedPrograms(compiled, self._operands, self.shape, self.dtype, arg_count, *regime)
            known = self._by_regime[regime] = self._with_reduction(programs)
        return known

    def cut(self, values: Sequence[Any], chunk: Chunk) -> list[Any]:
        """Slice the values to one chunk of the batch."""
        return [
            cut(value, chunk, len(view.shape)) if view and view.shape else value
            for value, view in zip(values, self.views, strict=True)
        ]

    def with_values(self, values: Sequence[Any], is_partial: bool = False) -> "CallPlan":
        """Plan the same call for values of other shapes or strides."""
        reduction = self.reduction and self.reduction._replace(is_partial=is_partial)
        return type(self)(self.specialization, self.names, values, self.dtype, reduction)

    def run_host_checks(self, args: LaunchArgs) -> dict[int, float]:
        """Check indices and loop lengths on the host. Return each loop's trip count, by counter number."""
        if not self.specialization.routine.host_checks:
            return {}
        scalars = {number: float(operand.read(args)) for number, operand in self.checked_scalars.items()}
        last_scalars, trip_counts = self._last_check
        if scalars != last_scalars:
            trip_counts = run_host_checks(self.specialization.routine, self.names, self.views, scalars)
            self._last_check = scalars, trip_counts
        return trip_counts

    def long_sums(self, trip_counts: dict[int, float]) -> LongSums:
        """The sums that are shared among threads, given what the host checks return."""
        return long_sums(self._sums, trip_counts) if self._sums else ()

    def trip_count(self, args: LaunchArgs) -> float:
        """Run the host checks, and estimate the factor by which loops multiply a point's cost."""
        counts = self.run_host_checks(args)
        return self.specialization.derived(LoopEstimate, self.main)(counts) if counts else 1

    def limit_of_integers_as_floats(self) -> float:
        """The magnitude below which it changes nothing whether any scalar is an integer or a float."""
        written, operands = self.specialization.written, self._operands
        if written.program.counters or any(one.view and one.integer_bits for one in operands.values()):
            return 0.0
        scalars = frozenset(number for number, one in operands.items() if not one.view)
        return float(self.specialization.derived(largest_exact_input, written, scalars))

    def loads_first(self, on_gpu: bool) -> bool:
        """Whether the kernel loads all of a point's inputs before it stores for that point."""
        # A GPU computes many formulas in different blocks.
        program, routine = self.main.program, self.specialization.routine
        is_one_pass = not (self.reduction or program.has_many_formulas or routine.omits_zeros)
        return is_one_pass and not may_store_early(self.programs.arrays, len(program.outputs), on_gpu)

    def overlaps(self, strides: ResultStrides, on_gpu: bool) -> Overlaps:
        """Prepare the alias analysis for results with these strides."""
        read = {argument: view for argument in self.read_arguments if (view := self.views[argument])}
        in_place_shape = self.shape if self.loads_first(on_gpu) else None
        results = [
            Described(dtype, shape, steps or contiguous_strides(shape, dtype.itemsize))
            for (shape, dtype), steps in zip(self.results, strides or [None] * len(self.results), strict=True)
        ]
        return Overlaps(read, results, len(self.views), in_place_shape)

    def _with_reduction(self, programs: HoistedPrograms) -> tuple[HoistedPrograms, ReductionPlan | None]:
        return programs, self.reduction and ReductionPlan(programs, self.reduction, self.axes, self.shape)

    def _result_shapes(self) -> list[ShapeDtype]:
        if plan := self.reduction_plan:
            return [plan.accumulators(self.axes.count)] if plan.is_partial else plan.results(self.axes.shape)
        return list(_elementwise_results(self.specialization.routine.results, self.shape, self.dtype))

    def _operand(self, number: int, values: Sequence[Any]) -> Operand:
        routine = self.specialization.routine
        source = routine.sources[number]
        argument, whole = source.argument, self.views[source.argument]
        if whole and whole.dtype.kind == "f" and not whole.indexed_axes:  # the usual case
            return Operand(argument, None, whole)
        bits = integer_bits(values[argument])
        if whole is None:
            part = _PARTS[source.imaginary] if is_complex(values[argument]) else None
            return Operand(argument, part, None, bits)
        view = view_of(source, whole, self.names[argument], source in routine.guarded_entries)
        if view is None:
            return Operand(argument, lambda _: math.nan)
        adjust = functools.partial(operator.add, view.offset) if view.offset else None
        return Operand(argument, adjust, view, bits)


@functools.lru_cache(_SHAPES_KEPT)
def _checked_shape(shapes: tuple[tuple[int, ...], ...], results: tuple[Result, ...]) -> tuple[int, ...]:
    """`result_shape` for at most one shape."""
    return result_shape((), shapes, results)


@functools.lru_cache(_SHAPES_KEPT)
def _elementwise_results(
    results: tuple[Result, ...], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[ShapeDtype, ...]:
    shapes = {one: ShapeDtype(one.shape + shape, element_dtype(one, dtype)) for one in set(results)}
    return tuple(map(shapes.__getitem__, results))
