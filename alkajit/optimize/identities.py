"""Removes functions that undo each other, and `abs` of a value that is known to be positive."""

from collections.abc import Callable

from alkajit.ir import Op, Program, Term
from alkajit.ir.analysis.sensitivity import ranges_of
from .rewriting import Replacements, apply_replacements

# (outer op, inner op) -> (whether its operand must be nonnegative, replacement). MUL stands for a square.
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

    def op_at(position: int) -> Op | None:
        op, args = nodes[position][:2]
        return op if args and (op is not Op.MUL or args[0] == args[1]) else None

    replacements: Replacements = {}
    for position, node in enumerate(nodes):
        if (outer := op_at(position)) and (inner := op_at(node.args[0])) and (outer, inner) in _IDENTITIES:
            needs_sign, result = _IDENTITIES[outer, inner]
            operands = nodes[node.args[0]].args
            if not needs_sign or ranges[operands[0]].low >= 0:
                replacements[position] = result, operands
        elif node.op is Op.ABS and ranges[node.args[0]].low > 0:
            replacements[position] = lambda a: a, node.args
    return apply_replacements(program, replacements)
