"""The edges of the linearised computational graph, along which the chain rule is applied."""

from typing import NamedTuple

from alkajit.ir import Op, Term


class EdgePartial(NamedTuple):
    """An edge with a node's partial derivative by `operand`: a position, or if negative a variable."""

    operand: int
    partial: Term | None = None  # None for 1
    where: Term | None = None  # None for everywhere
    is_logarithmic: bool = False  # whether the partial is by the operand's logarithm


def is_reciprocal(partial: Term | None) -> bool:
    return partial is not None and partial.node.op is Op.DIV and partial.operands[0].is_constant(1)


def times(value: Term, partial: Term | None, may_divide: bool = True) -> Term:
    """Multiply by a partial derivative, without needless operations. One that is a reciprocal may divide."""
    if partial is None or partial.is_constant(1):
        return value
    if value.is_constant(1):
        return partial
    if partial.is_constant(-1):
        return -value
    if may_divide and is_reciprocal(partial):
        return value / partial.operands[1]
    return value * partial
