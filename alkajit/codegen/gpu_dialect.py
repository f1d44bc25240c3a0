"""How the body is written for a GPU."""

from collections.abc import Sequence

from . import libdevice
from .body import Dialect
from .writer import GLOBAL, VOID, FunctionWriter, Value


def _call_libdevice(writer: FunctionWriter, name: str, operands: Sequence[Value]) -> Value:
    return writer.call(operands[0].type, libdevice.PREFIX + name, operands)


def _pin(writer: FunctionWriter, value: Value) -> Value:
    """libdevice's functions branch, and LLVM sinks arithmetic past branches.

    A sum of many calls would be added up after the last one, with every term held in a register.
    """
    register = "d" if value.type.element == "double" else "f"
    return writer.emit(VOID, f'call void asm sideeffect "", "{register}"({value})')


DIALECT = Dialect(0, GLOBAL, _call_libdevice, _pin)
