"""Drops functions that undo each other, and those that the sign of their operand makes idle."""

from collections.abc import Callable

from alkajit.ir import Op, Program, Term
from alkajit.ir.analysis.sensitivity import ranges_of
from .rewriting import Formulas, replace_unless_fixed

# By the outer operation and the inner: whether the inner's operand must not be negative, and the result.
# A MUL here is a square.
_IDENTITIES: dict[tuple[Op, Op], tuple[bool, Callable[..., Term]]] = {
    (Op.MUL, Op.HYPOT): (False, lambda a, b: a * a + b * b),
    (Op.MUL, Op.ABS): (False, lambda a: a * a),
    (Op.MUL, Op.SQRT): (True, abs),
    (Op.SQRT, Op.MUL): (False, lambda a, _: abs(a)),
    (Op.LOG, Op.EXP): (False, lambda a: a),
    (Op.EXP, Op.LOG): (True, abs),
}


def apply_identities(program: Program) -> Program:
    nodes, ranges = program.nodes, ranges_of(program)

    def kind(position: int) -> Op | None:
        op, args = nodes[position][:2]
        return op if args and (op is not Op.MUL or args[0] == args[1]) else None

    found: Formulas = {}
    for position, node in enumerate(nodes):
        if (outer := kind(position)) and (inner := kind(node.args[0])) and (outer, inner) in _IDENTITIES:
            needs_sign, result = _IDENTITIES[outer, inner]
            operands = nodes[node.args[0]].args
            if not needs_sign or ranges[operands[0]].low >= 0:
                found[position] = result, operands
        elif node.op is Op.ABS and ranges[node.args[0]].low > 0:
            found[position] = lambda a: a, node.args
    return replace_unless_fixed(program, found)
