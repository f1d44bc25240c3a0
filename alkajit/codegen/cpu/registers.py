"""Splits a kernel's vectors for the functions and instructions that take one register at a time."""

from collections.abc import Callable, Sequence

from alkajit.codegen.llvm.values import Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reducers import pairwise


def by_register(
    writer: FunctionWriter, call: Callable[[list[Value]], Value], operands: Sequence[Value], width: int
) -> Value:
    """Apply `call` to each run of `width` lanes of the operands, and concatenate the results."""
    parts = [
        call([writer.shuffle(operand, operand, range(start, start + width)) for operand in operands])
        for start in range(0, operands[0].type.lanes, width)
    ]
    return pairwise(writer.concatenate, parts)
