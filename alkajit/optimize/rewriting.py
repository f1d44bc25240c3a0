"""What the passes have in common."""

from collections.abc import Callable, Sequence
from typing import Protocol

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding

# Gets the new program's builder, the position of an old node, and the new position of each node
# before it. Returns the node's replacement, or None to keep it.
Rule = Callable[[Builder, int, list[int]], int | None]
Formulas = dict[int, tuple[Callable[..., Term], Sequence[int]]]  # by position, each with its operands


def rewrite(program: Program, rule: Rule) -> Program:
    builder = Builder()
    moved: list[int] = []
    for position, node in enumerate(program.nodes):
        new = rule(builder, position, moved)
        moved.append(builder.copy(node, [moved[arg] for arg in node.args]) if new is None else new)
    return builder.replacing(program, [moved[output] for output in program.outputs])


def replace_unless_fixed(program: Program, formulas: Formulas) -> Program:
    """What must keep its rounding stays."""
    if not formulas:
        return program
    fixed = must_keep_rounding(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if position not in formulas or position in fixed:
            return None
        formula, operands = formulas[position]
        return formula(*(Term(builder, moved[operand]) for operand in operands)).position

    return rewrite(program, rule)


class _Maker(Protocol):
    def apply(self, op: Op, *args: int) -> int: ...


def corrected(builder: _Maker, rough: int, refined: int) -> int:
    """`refined`, unless an infinity made its correction NaN. Then `rough` is right without it."""
    return builder.apply(Op.SELECT, builder.apply(Op.IS_NUMBER, refined), refined, rough)
