"""What a target tells the code generator, and the code for one operation that follows from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from alkajit.ir import Op
from .llvm.operators import Lowering
from .llvm.values import Type, Value
from .llvm.writer import FunctionWriter

Lowerings = Mapping[str, Mapping[Op, Lowering]]  # by the element's type


class TargetHooks(NamedTuple):
    """The properties and callbacks through which `Body` emits code for one target."""

    lanes: int  # 0 for one point at a time
    pointer: Type
    # Calls the math library, given a function's C name (`sin`, `sinf`).
    call_library: Callable[[FunctionWriter, str, Sequence[Value]], Value]
    lowerings: Lowerings  # inline lowerings, in place of an operation's instruction or library function
    approximations: Lowerings  # these replace those in turn, in an approximate program
    # Keeps LLVM from computing a value later than here. It is called before each library call.
    pin: Callable[[FunctionWriter, Value], object] | None = None
    has_libdevice: bool = False
    max_unrolled_cost: int = 128  # of the iterations that a loop runs at a time
    has_32_bit_registers: bool = False
    # Chooses the nodes that call a shared function, and gives their lowerings.
    share: Callable[..., Mapping[int, Lowering]] | None = None

    def lowering(self, op: Op, element: str, is_approximate: bool) -> Lowering | None:
        """Find an operation's inline lowering for results of this type, if it has one."""
        exact = self.lowerings.get(element, {}).get(op)
        return self.approximations.get(element, {}).get(op, exact) if is_approximate else exact


def emit_operation(
    writer: FunctionWriter, op: Op, operands: Sequence[Value], type: Type, hooks: TargetHooks
) -> Value:
    """Emit an operation as its instruction, its intrinsic, or a call to the math library."""
    spec = op.spec
    if op is Op.CONVERT:
        return writer.with_element(operands[0], type)
    if spec.instruction:
        return writer.emit(type, spec.instruction.format(*operands, b=operands[-1].name, type=type))
    if spec.intrinsic:
        return writer.call(type, f"llvm.{spec.intrinsic}.{type.mangled}", operands)
    return hooks.call_library(writer, spec.libm_name + ("f" if type.element == "float" else ""), operands)
