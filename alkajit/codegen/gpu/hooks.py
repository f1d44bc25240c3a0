"""The GPU's target hooks: libdevice calls, inline lowerings, and the approximations of fast math."""

import math
from collections.abc import Sequence
from functools import partial

from alkajit.codegen.llvm.operators import Lowering
from alkajit.codegen.llvm.values import GLOBAL, VOID, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.math import elementary
from alkajit.codegen.math.scaling import unit_scale
from alkajit.codegen.ptx import libdevice
from alkajit.codegen.target_hooks import TargetHooks
from alkajit.ir import Op
from . import approximations
from .approximations import REGISTERS, assembly, scaled
from .sharing import shared_lowerings

# LLVM folds nothing through inline assembly, so a copy in it is a fence.
_COMMON: dict[Op, Lowering] = {
    Op.SIN: elementary.sincos,
    Op.COS: elementary.sincos,
    Op.FENCE: partial(assembly, "mov"),
    Op.OPAQUE: approximations.opaque,
    Op.UNIT_SCALE: unit_scale,
}
_LOWERINGS: dict[str, dict[Op, Lowering]] = {
    "double": {
        Op.LOG: partial(elementary.log, divide=approximations.divide64),
        Op.NORMAL_DIV: approximations.divide64,
        **_COMMON,
    },
    "float": {
        Op.LOG: partial(elementary.log, divide=approximations.divide32),
        Op.NORMAL_DIV: approximations.divide32,
        **_COMMON,
    },
}
_APPROXIMATIONS: dict[str, dict[Op, Lowering]] = {
    "double": {
        Op.DIV: approximations.divide64,
        Op.SQRT: approximations.sqrt64,
        Op.RSQRT: approximations.rsqrt64,
        Op.EXP: partial(elementary.exp, is_approximate=True),
        **dict.fromkeys([Op.SIN, Op.COS], partial(elementary.sincos, is_approximate=True)),
    },
    "float": {
        Op.DIV: approximations.divide32,
        Op.SQRT: scaled("sqrt"),
        Op.RSQRT: scaled("rsqrt"),
        Op.EXP: scaled("ex2", before=1 / math.log(2)),
        Op.EXP2: scaled("ex2"),
        Op.LOG: scaled("lg2", after=math.log(2)),
        Op.LOG10: scaled("lg2", after=math.log10(2)),
        Op.SIN: approximations.sincos32,
        Op.COS: approximations.sincos32,
        Op.TANH: approximations.tanh32,
    },
}


def _call_libdevice(writer: FunctionWriter, name: str, operands: Sequence[Value]) -> Value:
    return writer.call(operands[0].type, libdevice.PREFIX + name, operands)


def _pin(writer: FunctionWriter, value: Value) -> Value:
    """Force a value to be computed here, since LLVM sinks arithmetic past the branches in libdevice.

    A sum of many calls would be added up after the last one, with every term held in a register.
    """
    return writer.emit(VOID, f'call void asm sideeffect "", "{REGISTERS[value.type.element]}"({value})')


HOOKS = TargetHooks(
    0,
    GLOBAL,
    _call_libdevice,
    _LOWERINGS,
    _APPROXIMATIONS,
    _pin,
    has_libdevice=True,
    max_unrolled_cost=400,
    has_32_bit_registers=True,
    share=shared_lowerings,
)
SPILLING_HOOKS = HOOKS._replace(share=partial(shared_lowerings, has_few_threads=True))
