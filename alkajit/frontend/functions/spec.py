"""The entry type of the table of functions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from alkajit.ir import Op, Term
from alkajit.ir.analysis.ranges import ANY, Range
from .complex_numbers import Number


class FunctionSpec(NamedTuple):
    """A numeric function's real and complex lowerings, and the domain on which it is real."""

    real: Callable[..., Term] | None  # None if real operands give a complex value
    complex: Callable[..., Number] | None = None  # takes `Complex` operands
    # Real operands in this range, or each in its own, give a real value. A dictionary is by arity.
    real_on: Range | list[Range] | dict[int, list[Range]] = ANY
    arities: Sequence[int] = (1,)
    jumps: bool = False  # whether it has jump discontinuities
    continued: Callable[..., Number] | None = None  # the principal value at real operands, real or not

    def range_of(self, operand: int, arity: int) -> Range:
        ranges = self.real_on[arity] if isinstance(self.real_on, dict) else self.real_on
        return ranges if isinstance(ranges, Range) else ranges[operand]


def direct(
    op: Op, complex: Callable[..., Number] | None = None, real_on: Range | list[Range] = ANY, **more: Any
) -> FunctionSpec:
    """Make the spec of a function whose real form is one IR operation."""
    arities = (len(op.spec.operands),)
    return FunctionSpec(lambda first, *others: first.apply(op, *others), complex, real_on, arities, **more)
