"""Directed rewrites: IR in, IR out."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from alkajit.ir import Program
from .algebra import regroup
from .expand import inline_expansions
from .identities import apply_identities
from .near_one import keep_small_arguments
from .powers import round_powers_once
from .precision.accumulators import compensate
from .precision.coefficients import collect_coefficients
from .precision.exact_integers import low_inputs, make_integers_exact
from .precision.gathering import gather_integers, gather_scalars
from .precision.integers import Integers
from .precision.mixed import has_extreme_constant, in_float64, in_mixed_precision
from .reroll import roll_up_sums


class OptimizeOptions(NamedTuple):
    """All that shapes the optimiser's result."""

    math: str
    dtype: np.dtype[Any]
    uniform: tuple[int, ...] = ()  # the inputs that are the same at every point, if gathering them pays
    is_extreme: bool = False  # whether values are known to come near the ends of the range
    scalars: tuple[int, ...] = ()  # the inputs that are one number for all points, to be worked on in float64
    integers: Integers = ()
    has_derivatives: bool = False


Pass = Callable[[Program], Program]


class Search(Protocol):
    """Looks for a cheaper program than `regroup` makes. Its effort alone shapes the result."""

    @property
    def effort(self) -> int: ...

    def __call__(self, program: Program, regroup: Pass, setting: OptimizeOptions) -> Program: ...


def optimize(program: Program, setting: OptimizeOptions, search: Search | None = None) -> Program:
    is_strict, scalars, integers = setting.math == "strict", frozenset(setting.scalars), setting.integers
    is_widened = setting.dtype == np.float32 and (
        setting.is_extreme or has_extreme_constant(program, scalars)
    )
    setting = setting._replace(dtype=np.dtype(np.float64)) if is_widened else setting
    is_single = setting.dtype == np.float32
    largest_magnitude = np.finfo(setting.dtype).maxexp // 8  # of a coefficient that may move
    is_tight = setting.is_extreme or is_single  # which SI units fill
    collects = setting.has_derivatives and is_single and bool(scalars) and not is_strict
    lows = low_inputs(program.n_inputs, integers)

    def regrouped(one: Program) -> Program:
        return regroup(one, frozenset(setting.uniform), largest_magnitude, is_tight, setting.dtype)

    def with_lows(inputs: Collection[int]) -> set[int]:
        return {*inputs, *(lows[number] for number in inputs if number in lows)}

    passes: list[tuple[Pass, bool]] = [
        (roll_up_sums, True),
        (apply_identities, not is_strict),
        (keep_small_arguments, not is_strict),
        (lambda one: collect_coefficients(one, scalars), collects),
        (lambda one: gather_integers(one, integers), bool(integers) and not is_strict),
        (lambda one: gather_scalars(one, scalars, integers, is_single), bool(scalars) and not is_strict),
        (lambda one: compensate(one, integers, is_single), not is_strict),
        (lambda one: search(one, regrouped, setting) if search else regrouped(one), not is_strict),
        (lambda one: make_integers_exact(one, integers), bool(integers or program.counters)),
        (round_powers_once, True),
        (inline_expansions, True),
        (lambda one: in_mixed_precision(one, with_lows(scalars), with_lows(dict(integers))), is_single),
        (in_float64, is_widened),
    ]
    for run_pass, applies in passes:
        program = run_pass(program) if applies else program
    return dataclasses.replace(program, is_approximate=setting.math == "fast")
