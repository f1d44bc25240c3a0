"""What the passes have in common."""

from collections.abc import Callable
from typing import Protocol

from ..ir import Builder, Op, Program

# Gets the new program's builder, the position of an old node, and the new position of each node
# before it. Returns the node's replacement, or None to keep it.
Rule = Callable[[Builder, int, list[int]], int | None]


def rewrite(program: Program, rule: Rule) -> Program:
    builder = Builder()
    moved: list[int] = []
    for position, node in enumerate(program.nodes):
        new = rule(builder, position, moved)
        moved.append(builder.copy(node, [moved[arg] for arg in node.args]) if new is None else new)
    return builder.replacing(program, [moved[output] for output in program.outputs])


class _Maker(Protocol):
    def apply(self, op: Op, *args: int) -> int: ...


def corrected(builder: _Maker, rough: int, refined: int) -> int:
    """`refined`, unless an infinity made its correction NaN. Then `rough` is right without it."""
    return builder.apply(Op.SELECT, builder.apply(Op.IS_NUMBER, refined), refined, rough)
