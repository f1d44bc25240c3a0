"""The interpreter's instruction set, which follows from the table of operations.

An instruction is five 32-bit words: its opcode, and the fields d, a, b and c. One for an `Op` computes
register d from as many of the registers a, b and c as it has operands. An index takes two registers: its
integer, which is named so, and its carry, which is in the same field of five further words.
"""

from collections.abc import Container
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Kind, Op

INSTRUCTION_WORDS = 5


class TapeOp(Enum):
    """The instructions that are no operation of the IR. A jump counts instructions from its own."""

    STOP = "ends the run. Subroutines follow it"
    CONSTANT = "d = word c of the tape's constants"
    SCALAR = "d = the scalar in slot c of the argument buffer"
    LOAD = "d = the point's element of access c"
    STORE = "the point's element of access c = d"
    STORE_BOOL = "as STORE, of a condition"
    SINCOS = "d = sin(a) and b = cos(a)"
    CORRECT_POWER = "d = the power a, corrected with the coefficients b and c"
    INT_BELOW = "d = whether a < b, as unsigned integers"
    OFFSET = "d = a + b * stride, or INVALID_OFFSET. Slots c and c + 1 hold the axis's extent and stride"
    LOOKUP = "d = the element a bytes after the point's in access c, or NaN if a is INVALID_OFFSET"
    LOOKUP_CONSTANT = "d = entry a of a table of constants, or NaN. Word c is its length, and float64s follow"
    JUMP = "jumps by c"
    JUMP_IF_NONE = "jumps by c if d is false in every lane. Until the next LEAVE, only the others need be run"
    ENTER = "saves in d which lanes are being run"
    LEAVE = "runs the lanes again that d has saved"
    CALL = "saves in d the number of the next instruction, and jumps by c"
    RETURN = "jumps to the instruction whose number d has saved"

    __hash__ = object.__hash__  # as for `Op`


INVALID_OFFSET = -(2**63)
_ON_REALS = (
    *(TapeOp.SCALAR, TapeOp.LOAD, TapeOp.STORE, TapeOp.SINCOS, TapeOp.CORRECT_POWER),
    *(TapeOp.LOOKUP, TapeOp.LOOKUP_CONSTANT),
)
ON_INDICES = [op for op in Op if op.spec.result is Kind.INDEX]
_OPS: list[Op | TapeOp] = [
    *TapeOp,
    Op.CONVERT,
    *ON_INDICES,
    *(op for op in Op if op.spec.instruction or op.spec.intrinsic or op.spec.libm_name),
    *(op for op in Op if op.spec.is_lowered_by_target),
]
# An opcode is the operation's number here, plus the flags that apply.
NUMBERS = {op: number for number, op in enumerate(_OPS)}
DOUBLE_FLAG, APPROXIMATE_FLAG = len(_OPS), 2 * len(_OPS)
# For a target without libdevice, which calls an operation's expansion if it has one.
NUMBERS_WITHOUT_LIBDEVICE = {
    op: number for op, number in NUMBERS.items() if isinstance(op, TapeOp) or not op.spec.expansion
}


class Handler(NamedTuple):
    """What one opcode does."""

    op: Op | TapeOp
    is_double: bool = False  # whether its reals are float64 in a float32 program. For CONVERT, its result.
    is_approximate: bool = False

    @property
    def opcode(self) -> int:
        return NUMBERS[self.op] + DOUBLE_FLAG * self.is_double + APPROXIMATE_FLAG * self.is_approximate

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of the result and the operands, or none if the instruction does more than compute."""
        real, other = (Kind.DOUBLE, Kind.REAL) if self.is_double else (Kind.REAL, Kind.DOUBLE)
        if self.op is Op.CONVERT:
            return real, other
        if isinstance(self.op, Op):
            kinds = self.op.spec.result, *self.op.spec.operands
            return tuple(real if kind is Kind.REAL else kind for kind in kinds)
        return {
            TapeOp.SINCOS: (real, real),
            TapeOp.CORRECT_POWER: (real,) * 4,
            TapeOp.INT_BELOW: (Kind.BOOL, Kind.INT, Kind.INT),
        }.get(self.op, ())


def handlers(
    dtype: np.dtype[Any], has_libdevice: bool = False, approximated: Container[Op] = ()
) -> list[Handler]:
    """List all that a tape of this precision may hold, on a target with these approximations."""
    found = []
    for op in NUMBERS if has_libdevice else NUMBERS_WITHOUT_LIBDEVICE:
        has_reals = op in _ON_REALS or Kind.REAL in Handler(op).kinds
        has_approximation = (Op.SIN if op is TapeOp.SINCOS else op) in approximated
        found += [
            Handler(op, is_double, is_approximate)
            for is_double in (False, True)[: 1 + (has_reals and dtype == np.float32)]
            for is_approximate in (False, True)[: 1 + has_approximation]
        ]
    return found
