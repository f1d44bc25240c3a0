"""The passes that run only when a kernel is compiled, and their order.

They keep every bit of the results, and the numbers of the inputs and outputs. They may depend on the target.
A scalar that moves into a table is no longer among the program's `inputs`.
"""

from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Program
from .ordering import reorder
from .rerolling import reroll

GPU_REGISTER_BYTES = 4 * 255  # of one thread, on every architecture
_NONE: Mapping[int, int] = MappingProxyType({})
# The live values, for each register, up to which the order hardly matters. A GPU runs more threads the fewer
# registers each takes. A CPU's spills are cheap until they fill its first cache.
_FEW_ON_GPU, _FEW_ON_CPU = 0.25, 12


class Machine(NamedTuple):
    """What these passes know of the target and of the kernel's arguments."""

    is_gpu: bool
    registers: int  # how many values of `dtype` they hold
    dtype: np.dtype[Any]
    arrays: Set[int]  # the numbers of the inputs that are loaded for each point. The rest are scalars.
    places: Mapping[int, int] = _NONE  # by its number, the slot of each input that the argument buffer holds

    @staticmethod
    def gpu(dtype: np.dtype[Any], arrays: Set[int], places: Mapping[int, int] = _NONE) -> "Machine":
        return Machine(True, GPU_REGISTER_BYTES // dtype.itemsize, dtype, arrays, places)


def prepare(program: Program, machine: Machine) -> Program:
    """Rewrite an optimised program for `Body` to emit. A pass that cannot help returns its argument."""
    program = reroll(program, machine.dtype, machine.is_gpu, machine.arrays, machine.places)
    few = machine.registers * (_FEW_ON_GPU if machine.is_gpu else _FEW_ON_CPU)
    return reorder(program, machine.arrays, few)
