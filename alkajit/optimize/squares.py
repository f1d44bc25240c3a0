"""hypot(a, b)**2, which is how Abs(z)**2 arrives, needs no square root."""

from ..ir import Builder, Op, Program, Term
from .rewriting import rewrite
from .sensitivity import must_keep_rounding


def square_without_root(program: Program) -> Program:
    nodes, fixed = program.nodes, must_keep_rounding(program)

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = nodes[position]
        is_square = node.op is Op.MUL and node.args[0] == node.args[1]
        if not is_square or nodes[node.args[0]].op is not Op.HYPOT or position in fixed:
            return None
        a, b = (Term(builder, moved[arg]) for arg in nodes[node.args[0]].args)
        return (a * a + b * b).position

    return rewrite(program, rule)
