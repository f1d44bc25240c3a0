"""exp(x) - 1 and log(1 + x) lose the digits of a small x. expm1 and log1p keep them."""

from ..ir import Builder, Op, Program, Term
from .rewriting import rewrite
from .sensitivity import must_keep_rounding


def keep_small_arguments(program: Program) -> Program:
    nodes = program.nodes
    # By position: the operand beside a 1 or a -1, and that number.
    shifted = {
        position: (other, float(constant))
        for position, node in enumerate(nodes)
        if node.op is Op.ADD
        for one, other in (node.args, node.args[::-1])
        if (constant := nodes[one].constant) and constant[1:] == (1, 0, 1)
    }
    found: dict[int, tuple[Op, int, float]] = {}  # the function, its argument, and the result's sign
    for position, (other, shift) in shifted.items():
        inner = nodes[other].args[0] if shift > 0 and nodes[other].op is Op.NEG else other
        if nodes[inner].op is Op.EXP and (shift < 0 or inner != other):
            found[position] = Op.EXPM1, nodes[inner].args[0], -shift
    # log(1 - exp(x)) is better served by expm1 where x is small. In log(u)/(u - 1), the errors of u cancel.
    kept = found.keys() | {other for other, shift in shifted.values() if shift < 0}
    for position, node in enumerate(nodes if shifted else ()):
        beside = shifted.get(node.args[0]) if node.op is Op.LOG else None
        if beside and beside[1] > 0 and node.args[0] not in kept:
            found[position] = Op.LOG1P, beside[0], 1
    if not found:
        return program
    fixed = must_keep_rounding(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if position not in found or position in fixed:
            return None
        op, argument, sign = found[position]
        result = Term(builder, moved[argument]).apply(op)
        if op is Op.EXPM1:  # a difference of equal values is +0
            result = (result if sign > 0 else -result) + 0
        return result.position

    return rewrite(program, rule)
