"""Directed rewrites: IR in, IR out."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..ir import Program
from .algebra import regroup
from .definitions import write_out_definitions
from .identities import apply_identities
from .near_one import keep_small_arguments
from .powers import multiply_out_powers
from .rolling import roll_up_sums


class Setting(NamedTuple):
    """All that shapes the optimiser's result."""

    math: str
    dtype: np.dtype[Any]
    uniform: tuple[int, ...] = ()  # the inputs that are the same at every point
    may_regroup: bool = True
    unchecked: tuple[int, ...] = ()  # those that are the same too, but may be of any size


def optimize(program: Program, setting: Setting) -> Program:
    is_strict = setting.math == "strict"
    regroups = setting.may_regroup and not is_strict
    largest_magnitude = np.finfo(setting.dtype).maxexp // 8
    uniform, unchecked = frozenset(setting.uniform), frozenset(setting.unchecked)
    passes: list[tuple[Callable[[Program], Program], bool]] = [
        (roll_up_sums, True),
        (apply_identities, not is_strict),
        (keep_small_arguments, not is_strict),
        (lambda one: regroup(one, uniform, unchecked, largest_magnitude), regroups),
        (lambda one: multiply_out_powers(one, sensitive_only=is_strict or regroups), True),
        (write_out_definitions, True),
    ]
    for run_pass, applies in passes:
        program = run_pass(program) if applies else program
    return dataclasses.replace(program, is_approximate=setting.math == "fast")
