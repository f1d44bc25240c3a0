"""The passes that run only when a kernel is compiled, and their order.

They keep every bit of the results, and the numbers of the inputs and outputs. They may depend on the target.
"""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Program
from .ordering import reorder

GPU_REGISTER_BYTES = 4 * 255  # of one thread, on every architecture
# The live values, for each register, up to which the order hardly matters. A GPU runs more threads the fewer
# registers each takes. A CPU's spills are cheap until they fill its first cache.
_FEW_ON_GPU, _FEW_ON_CPU = 0.25, 12


class Machine(NamedTuple):
    """What these passes know of the target and of the kernel's arguments."""

    is_gpu: bool
    registers: int  # how many values of `dtype` they hold
    dtype: np.dtype[Any]
    arrays: Set[int]  # the numbers of the inputs that are loaded for each point. The rest are scalars.

    @staticmethod
    def gpu(dtype: np.dtype[Any], arrays: Set[int]) -> "Machine":
        return Machine(True, GPU_REGISTER_BYTES // dtype.itemsize, dtype, arrays)


def prepare(program: Program, machine: Machine) -> Program:
    """Rewrite an optimised program for `Body` to emit. A pass that cannot help returns its argument."""
    few = machine.registers * (_FEW_ON_GPU if machine.is_gpu else _FEW_ON_CPU)
    return reorder(program, machine.arrays, few)
