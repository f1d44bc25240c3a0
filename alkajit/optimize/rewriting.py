"""Helpers that the passes share: rebuilding a program node by node, and ordering a DAG."""

from collections.abc import Callable, Collection, Sequence

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding

# A rule takes the position of an old node, and the new term of each node before it. It returns the node's
# replacement, or None to keep the node.
NodeRule = Callable[[int, Sequence[Term]], Term | None]
# By position: a function that builds the node's replacement, and the positions of its operands.
Replacements = dict[int, tuple[Callable[..., Term], Sequence[int]]]


def rewrite(program: Program, positions: Collection[int], rule: NodeRule) -> Program:
    """Rebuild the program, applying the rule at these positions. Without any, return the program itself."""
    if not positions:
        return program
    builder, new = Builder(), list[Term]()
    for position, node in enumerate(program.nodes):
        replacement = rule(position, new) if position in positions else None
        new.append(replacement or Term(builder, builder.copy(node, [new[arg].position for arg in node.args])))
    return builder.replacing(program, [new[output].position for output in program.outputs])


def apply_replacements(program: Program, replacements: Replacements) -> Program:
    """Apply the replacements, except at nodes that must keep their rounding."""
    no_reassoc = must_keep_rounding(program) if replacements else ()

    def rule(position: int, new: Sequence[Term]) -> Term | None:
        build, operands = replacements[position]
        return None if position in no_reassoc else build(*(new[operand] for operand in operands))

    return rewrite(program, replacements, rule)


def refined_unless_nan(apply: Callable[..., int], rough: int, refined: int) -> int:
    """Select the error-compensated `refined`, or `rough` where an infinity has made `refined` NaN."""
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
