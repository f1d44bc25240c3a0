"""Rewrites exp(x) - 1 to expm1 and log(1 + x) to log1p, which keep the digits of a small x."""

import functools

from alkajit.ir import Constant, Op, Program, Term
from .rewriting import Replacements, apply_replacements

_UNITS = Constant.of(1), Constant.of(-1)


def keep_small_arguments(program: Program) -> Program:
    nodes = program.nodes
    # By position of each sum x + 1 or x - 1: the position of x, and the shift.
    shifted = {
        position: (other, float(constant))
        for position, node in enumerate(nodes)
        if node.op is Op.ADD
        for unit, other in (node.args, node.args[::-1])
        if (constant := nodes[unit].constant) and constant in _UNITS
    }
    replacements: Replacements = {}
    for position, (other, shift) in shifted.items():
        inner = nodes[other].args[0] if shift > 0 and nodes[other].op is Op.NEG else other
        if nodes[inner].op is Op.EXP and (shift < 0 or inner != other):
            replacements[position] = functools.partial(_expm1, -shift), nodes[inner].args
    # log(1 - exp(x)) gains more from expm1 where x is small. In log(u)/(u - 1), the errors of u cancel.
    kept = replacements.keys() | {other for other, shift in shifted.values() if shift < 0}
    for position, node in enumerate(nodes if shifted else ()):
        operand = shifted.get(node.args[0]) if node.op is Op.LOG else None
        if operand and operand[1] > 0 and node.args[0] not in kept:
            replacements[position] = lambda x: x.apply(Op.LOG1P), operand[:1]
    return apply_replacements(program, replacements)


def _expm1(sign: float, x: Term) -> Term:
    value = x.apply(Op.EXPM1)
    return (value if sign > 0 else -value) + 0  # a difference of equal values is +0
