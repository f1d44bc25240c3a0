"""Emits the arithmetic of one handler, through the code that emits it in a compiled kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.codegen.body import PAIRED
from alkajit.codegen.elements import FLOAT64
from alkajit.codegen.indexing.exact import on_pairs
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.math.powers import corrected_power
from alkajit.codegen.target_hooks import TargetHooks, emit_operation
from alkajit.ir import Kind, Op
from .opcodes import INVALID_OFFSET, ON_INDICES, Handler, TapeOp


def type_of(kind: Kind, dtype: np.dtype[Any], lanes: int) -> Type:
    """Return the type in which a handler takes or gives a value."""
    if kind in (Kind.REAL, Kind.DOUBLE):
        return Type.of(FLOAT64 if kind is Kind.DOUBLE else dtype, lanes)
    return Type("i1" if kind is Kind.BOOL else "i64", lanes)


def emit_arithmetic(
    writer: FunctionWriter,
    handler: Handler,
    operands: Sequence[Value],
    dtype: np.dtype[Any],
    hooks: TargetHooks,
) -> list[Value]:
    """Emit the results of a handler that has `kinds`: one, or for SINCOS the sine and the cosine.

    An index is two operands or results: an i64, and its carry as a double.
    """
    op, type = handler.op, type_of(handler.kinds[0], dtype, hooks.lanes)
    numbers = [Number(writer, operand) for operand in operands]
    if op in ON_INDICES:
        return [number.value for number in on_pairs(op, *numbers)]
    if op is TapeOp.CORRECT_POWER:
        return [corrected_power(*numbers).value]
    if op is TapeOp.INT_BELOW:
        return [writer.less(*operands)]
    if op in (Op.INT_DIV, Op.INT_REM):  # a lane that is not needed may hold anything, and must not trap
        operands = operands[0], numbers[1].intrinsic("smax", 1).value
    ops = (op,) if isinstance(op, Op) else PAIRED
    lowering = hooks.lowering(ops[0], type.element, handler.is_approximate)
    if not lowering:
        return [emit_operation(writer, one, operands, type, hooks) for one in ops]
    result = lowering(*numbers)
    return [(result.half(PAIRED.index(one)) if one in PAIRED else result).value for one in ops]


def emit_offset(writer: FunctionWriter, offset: Value, index: Value, extent: Value, stride: Value) -> Value:
    """Emit OFFSET: the offset moved along one axis, or INVALID_OFFSET if any index so far is out of range."""
    binary, invalid = writer.binary, offset.type.constant(INVALID_OFFSET)
    is_valid = binary("and", writer.less(index, extent), writer.compare("ne", offset, invalid))
    return writer.select(is_valid, binary("add", offset, binary("mul", index, stride)), invalid)
