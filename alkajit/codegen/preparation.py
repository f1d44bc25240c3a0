"""The passes that run only when a kernel is compiled, and their order.

They keep every bit of the results, and the numbers of the inputs and outputs. They may depend on the target.
A scalar that moves into a table is no longer among the program's `inputs`.
"""

from alkajit.ir import Program
from .machine import Machine
from .ordering import reorder
from .rerolling import reroll

# The live values, for each register, up to which the order hardly matters. A GPU runs more threads the fewer
# registers each takes. A CPU's spills are cheap until they fill its first cache.
_FEW_ON_GPU, _FEW_ON_CPU = 0.25, 12


def prepare(program: Program, machine: Machine) -> Program:
    """Rewrite an optimised program for `Body` to emit. A pass that cannot help returns its argument."""
    program = reroll(program, machine)
    few = machine.registers * (_FEW_ON_GPU if machine.is_gpu else _FEW_ON_CPU)
    return reorder(program, machine.arrays, few)
