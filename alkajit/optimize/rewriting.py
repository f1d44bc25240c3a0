"""Helpers that the passes share: rebuilding a program node by node, and ordering a DAG."""

from collections.abc import Callable, Sequence

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding

# A rule takes the new program's builder, the position of an old node, and the new position of each node
# before it. It returns the node's replacement, or None to keep the node.
NodeRule = Callable[[Builder, int, list[int]], int | None]
# By position: a function that builds the node's replacement, and the positions of its operands.
Replacements = dict[int, tuple[Callable[..., Term], Sequence[int]]]


def rewrite(program: Program, rule: NodeRule) -> Program:
    """Rebuild the program, replacing each node for which the rule returns a position."""
    builder = Builder()
    moved: list[int] = []
    for position, node in enumerate(program.nodes):
        new = rule(builder, position, moved)
        moved.append(builder.copy(node, [moved[arg] for arg in node.args]) if new is None else new)
    return builder.replacing(program, [moved[output] for output in program.outputs])


def apply_replacements(program: Program, replacements: Replacements) -> Program:
    """Apply the replacements, except at nodes that must keep their rounding."""
    if not replacements:
        return program
    no_reassoc = must_keep_rounding(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if position not in replacements or position in no_reassoc:
            return None
        build, operands = replacements[position]
        return build(*(Term(builder, moved[operand]) for operand in operands)).position

    return rewrite(program, rule)


def refined_unless_nan(apply: Callable[..., int], rough: int, refined: int) -> int:
    """Select `refined`, unless an infinity made its correction NaN. `rough` then needs no correction."""
    return apply(Op.SELECT, apply(Op.IS_NUMBER, refined), refined, rough)


def post_order(roots: Sequence[int], operands: Callable[[int], Sequence[int]]) -> list[int]:
    """List the nodes that the roots reach, each after its operands, depth first from left to right."""
    order, seen = [], set()
    pending = [*reversed(roots)]  # ~number stands for a node whose operands are done
    while pending:
        if (number := pending.pop()) < 0:
            order.append(~number)
        elif number not in seen:
            seen.add(number)
            pending.append(~number)
            pending += operands(number)[::-1]
    return order
