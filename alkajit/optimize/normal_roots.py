"""Flags the float32 reciprocal roots whose operands are never subnormal, as where a softening is added.

A GPU's instruction then gives the library's bits, without the three more that rescale a subnormal number.
"""

import dataclasses

from alkajit.ir import Kind, Op, Program
from alkajit.ir.analysis.sensitivity import ranges_of
from alkajit.ir.program import MathFlag

_LOWEST_OPERAND = 2.0**-120  # with room for the rounding of what leads to it


def flag_normal_roots(program: Program) -> Program:
    ranges, nodes = ranges_of(program), list(program.nodes)
    for position, node in enumerate(nodes):
        if node.op is Op.RSQRT and node.kind is Kind.REAL and ranges[node.args[0]].low >= _LOWEST_OPERAND:
            nodes[position] = node._replace(value=MathFlag.APPROXIMATE)
    return program if tuple(nodes) == program.nodes else dataclasses.replace(program, nodes=tuple(nodes))
