"""One step of the chain rule."""

from typing import NamedTuple

from alkajit.ir import Op, Term


class EdgePartial(NamedTuple):
    """How a node depends on an earlier one, or on a variable, whose number is negative."""

    operand: int
    slope: Term | None = None  # None for 1
    where: Term | None = None  # None for everywhere
    is_logarithmic: bool = False  # whether the slope is by the operand's logarithm


def times(value: Term, slope: Term | None) -> Term:
    if slope is None or slope.is_constant(1):
        return value
    if value.is_constant(1):
        return slope
    if slope.is_constant(-1):
        return -value
    if slope.node.op is Op.DIV and slope.operands[0].is_constant(1):
        return value / slope.operands[1]
    return value * slope
