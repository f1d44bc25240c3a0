"""The optimiser: the passes that rewrite a program, and their order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from alkajit.ir import Program
from alkajit.ir.analysis.formulas import are_many_formulas
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.ir.routine import Routine
from alkajit.support import lazy
from .algebra import regroup
from .costs import CostModel
from .expand import inline_expansions
from .identities import apply_identities, skip_tested_calls
from .indices import batch_look_ups, keep_indices_in_integers
from .loops.sharing import LongSums, share_sums
from .near_one import keep_small_arguments
from .normal_roots import flag_normal_roots
from .powers import round_powers_once
from .precision.accumulators import compensate
from .precision.exact_integers import low_inputs, make_integers_exact
from .precision.gathering import gather_integers, gather_scalars
from .precision.integers import Integers
from .precision.mixed import has_extreme_constant, in_float64, in_mixed_precision, without_narrowing
from .reroll import reroll_sums
from .shared_calls import share_exponentials, share_powers, share_reciprocal_roots

if TYPE_CHECKING:
    from . import complex_algebra, formulas
    from .loops import dead_slots, running_powers, sums
    from .precision import coefficients
else:
    complex_algebra = lazy.module(".complex_algebra", __package__)
    formulas = lazy.module(".formulas", __package__)
    dead_slots = lazy.module(".loops.dead_slots", __package__)
    running_powers = lazy.module(".loops.running_powers", __package__)
    sums = lazy.module(".loops.sums", __package__)
    coefficients = lazy.module(".precision.coefficients", __package__)

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
# Of a coefficient that may move.
_MAX_EXPONENTS = {dtype: np.finfo(dtype).maxexp // 8 for dtype in (_SINGLE, _DOUBLE)}


class OptimizeOptions(NamedTuple):
    """All that determines the optimiser's result, apart from the program and the search."""

    math: str
    dtype: np.dtype[Any]
    uniform: tuple[int, ...] = ()  # the inputs that are the same at every point, if gathering them pays
    is_extreme: bool = False  # whether values are known to come near the ends of the range
    scalars: tuple[int, ...] = ()  # the inputs that are one number for all points, to be worked on in float64
    integers: Integers = ()
    has_derivatives: bool = False
    long_sums: LongSums = ()

    @property
    def is_range_tight(self) -> bool:
        """Whether the range is nearly used up, as by SI units."""
        return self.is_extreme or self.dtype == _SINGLE

    def cost_model(self, is_final: bool = True) -> CostModel:
        return CostModel(self.dtype, self.math, frozenset(self.uniform), is_final)


Pass = Callable[[Program], Program]


class Search(Protocol):
    """A callback that seeks a cheaper program than `regroup` makes. Caches know it only by its `effort`."""

    @property
    def effort(self) -> int: ...

    def __call__(self, program: Program, regroup: Pass, options: OptimizeOptions, /) -> Program: ...


def with_complex_values_regrouped(routine: Routine, options: OptimizeOptions) -> Program:
    """The program to optimise for a routine: its own, or one whose complex arithmetic is reassociated."""
    if not routine.complex_source or are_many_formulas(routine.program):
        return routine.program
    limits = _MAX_EXPONENTS[options.dtype], options.is_range_tight
    regroup_complex = functools.partial(complex_algebra.regroup_complex, frozenset(options.uniform), *limits)
    program = routine.complex_source.rebuilt(regroup_complex)
    # An input that cancels as written, as in (x + I*y) - x, is not passed to the kernel.
    return program if set(program.inputs) <= set(routine.program.inputs) else routine.program


def optimize(program: Program, options: OptimizeOptions, search: Search | None = None) -> Program:
    program = checkpoint(program, Phase.SOURCE, "the frontend").without_derivatives()
    may_rewrite, scalars, integers = options.math != "strict", frozenset(options.scalars), options.integers
    is_widened = options.dtype == _SINGLE and (options.is_extreme or has_extreme_constant(program, scalars))
    options = options._replace(dtype=_DOUBLE) if is_widened else options
    is_single, n_inputs = options.dtype == _SINGLE, program.n_inputs
    is_many = are_many_formulas(program)
    has_sums = bool(program.counters)  # as opposed to the loops that rerolling makes

    def run(a_pass: Callable[..., Program], *arguments: Any, phase: Phase = Phase.OPTIMIZED) -> None:
        nonlocal program
        if (result := a_pass(program, *arguments)) is not program:
            program = checkpoint(result, phase, a_pass.__name__)

    def regrouped(program: Program) -> Program:
        limits = _MAX_EXPONENTS[options.dtype], options.is_range_tight
        return regroup(program, frozenset(options.uniform), *limits, options.dtype, options.has_derivatives)

    def reassociate(program: Program) -> Program:
        if is_many:
            return formulas.rewrite_formulas(program, regrouped, options.has_derivatives)
        return search(program, regrouped, options) if search else regrouped(program)

    def with_lows(inputs: Collection[int]) -> set[int]:
        lows = low_inputs(n_inputs, integers)
        return {*inputs, *(lows[number] for number in inputs if number in lows)}

    if integers:
        run(keep_indices_in_integers, integers)
    if options.long_sums:
        run(share_sums, options.long_sums)
    if has_sums and options.has_derivatives:
        run(dead_slots.remove_dead_slots)
    run(reroll_sums)
    if may_rewrite:
        run(apply_identities)
        run(skip_tested_calls)
        run(keep_small_arguments)
        run(share_powers, scalars, integers, options.dtype)
        if options.has_derivatives and is_single and scalars:
            run(coefficients.collect_coefficients, scalars)
        if program.counters:
            run(sums.sum_in_blocks, integers, options.dtype)
        if integers:
            run(gather_integers, integers)
        if scalars:
            run(gather_scalars, scalars, integers, is_single)
        run(compensate, integers, is_single)
        run(share_exponentials, options.has_derivatives)
        run(reassociate)
        if options.has_derivatives:
            run(share_reciprocal_roots)
    if integers or has_sums:
        run(make_integers_exact, integers)
    if may_rewrite and program.counters:
        run(running_powers.carry_powers, is_single)
    run(round_powers_once)
    run(inline_expansions)
    run(batch_look_ups)
    if is_single:
        run(in_mixed_precision, with_lows(scalars), with_lows(dict(integers)), phase=Phase.MIXED)
        run(flag_normal_roots, phase=Phase.MIXED)
    elif has_sums:
        run(without_narrowing)
    if is_widened:
        run(in_float64, phase=Phase.MIXED)
    if is_many or options.math == "fast":
        return dataclasses.replace(program, is_approximate=options.math == "fast", has_many_formulas=is_many)
    return program
