"""exp(x) - 1 and log(1 + x) lose the digits of a small x. expm1 and log1p keep them."""

import functools

from alkajit.ir import Constant, Op, Program, Term
from .rewriting import Formulas, replace_unless_fixed

_UNITS = Constant.of(1), Constant.of(-1)


def keep_small_arguments(program: Program) -> Program:
    nodes = program.nodes
    # By position: the operand beside a 1 or a -1, and that number.
    shifted = {
        position: (other, float(constant))
        for position, node in enumerate(nodes)
        if node.op is Op.ADD
        for one, other in (node.args, node.args[::-1])
        if (constant := nodes[one].constant) and constant in _UNITS
    }
    found: Formulas = {}
    for position, (other, shift) in shifted.items():
        inner = nodes[other].args[0] if shift > 0 and nodes[other].op is Op.NEG else other
        if nodes[inner].op is Op.EXP and (shift < 0 or inner != other):
            found[position] = functools.partial(_expm1, -shift), nodes[inner].args
    # log(1 - exp(x)) is better served by expm1 where x is small. In log(u)/(u - 1), the errors of u cancel.
    kept = found.keys() | {other for other, shift in shifted.values() if shift < 0}
    for position, node in enumerate(nodes if shifted else ()):
        beside = shifted.get(node.args[0]) if node.op is Op.LOG else None
        if beside and beside[1] > 0 and node.args[0] not in kept:
            found[position] = lambda x: x.apply(Op.LOG1P), beside[:1]
    return replace_unless_fixed(program, found)


def _expm1(sign: float, x: Term) -> Term:
    value = x.apply(Op.EXPM1)
    return (value if sign > 0 else -value) + 0  # a difference of equal values is +0
