"""Computes a fused chain's sines and cosines without their branches for huge angles, and checks once after.

Each such branch ends a basic block, after which ptxas loads the constants again: a fifth of the work.
"""

from typing import Any

import numpy as np

from alkajit.codegen.body import Body, Read, Store
from alkajit.codegen.llvm.operators import Lowering, Number, helper_function
from alkajit.codegen.llvm.values import Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.math import elementary
from alkajit.codegen.schedule import schedule_point
from alkajit.ir import Op, Program
from alkajit.ir.analysis.sensitivity import may_approximate
from .approximations import assembly
from .hooks import HOOKS

_TRIGONOMETRIC = Op.SIN, Op.COS
_BRANCHING = Op.SELECT, Op.LOOP, Op.LOOKUP
_ANGLES = range(4, 128)  # more would overflow the instruction cache, and so share one copy
_MAX_OUTPUTS = 8  # they all stay in registers until the check


def suits_speculation(program: Program) -> bool:
    """Whether a program is a chain of fused calls with many angles, and has no branch or loop of its own."""
    if not program.forwarded_values or len(program.outputs) > _MAX_OUTPUTS:
        return False
    # An expansion is a function of its own, whose angles the kernel's check cannot see.
    if any(node.op in _BRANCHING or node.op.spec.expansion for node in program.nodes):
        return False
    approximate = may_approximate(program)
    exact = (node for position, node in enumerate(program.nodes) if position not in approximate)
    return len({node.args for node in exact if node.op in _TRIGONOMETRIC}) in _ANGLES


def emit_speculatively(
    writer: FunctionWriter, program: Program, dtype: np.dtype[Any], read: Read, store: Store
) -> None:
    """Emit a point's work as if no angle were huge, and again in full for the case that one was."""
    any_huge = Number(writer, Type("i1").constant(0))
    scheduled = schedule_point(program)

    def unchecked(x: Number) -> Number:
        nonlocal any_huge
        any_huge |= elementary.is_huge_angle(x)
        return elementary.sincos(x, is_approximate=True)

    def outputs(sincos: Lowering) -> list[Value]:
        own, values = dict.fromkeys(_TRIGONOMETRIC, sincos) | {Op.NEG: _negate}, dict[int, Value]()
        lowerings = {key: {**table, **own} for key, table in HOOKS.lowerings.items()}
        hooks = HOOKS._replace(lowerings=lowerings, share=None)  # `unchecked` must be inline
        Body(writer, program, scheduled, dtype, hooks).emit_level(read, values.__setitem__)
        return [values[number] for number in range(len(values))]

    def side(is_huge: bool) -> list[Value]:
        return outputs(_shared_sincos) if is_huge else fast

    fast = outputs(unchecked)
    for number, value in enumerate(writer.if_else(any_huge.value, side, is_unlikely=True)):
        store(number, value)


def _negate(x: Number) -> Number:
    """Negate by the instruction that ptxas folds into its user. LLVM would flip a sine's sign bit instead."""
    return assembly("neg", x)


@helper_function("noinline cold")
def _shared_sincos(x: Number) -> Number:
    return elementary.sincos(x)
