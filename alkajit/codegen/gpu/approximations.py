"""Inline lowerings built on a GPU's approximate instructions, which flush subnormal numbers to 0."""

import math
from collections.abc import Callable

from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.math.elementary import nearest_integer

REGISTERS = {"double": "d", "float": "f"}  # the constraint letters of inline assembly


def instruction(name: str, x: Number) -> Number:
    """Emit the PTX instruction `name.approx.ftz` on x."""
    return assembly(f"{name}.approx.ftz", x)


def assembly(opcode: str, x: Number) -> Number:
    """Emit a PTX instruction on x, as inline assembly."""
    return _inline(f"{opcode}.{x.type.mangled} $0, $1;", x)


def opaque(constant: Number, tag: Number) -> Number:
    """Load 0 or 1 from the constant bank, where ptxas does not look. LLVM merges loads with the same tag."""
    type, value = constant.type.mangled, float(constant.value == constant.type.constant(1.0))
    return _inline(f"{{ .const .{type} opaque = {value}; ld.const.{type} $0, [opaque]; }}", tag)


def _inline(text: str, x: Number) -> Number:
    register = REGISTERS[x.type.element]
    call = f'call {x.type} asm "{text}", "={register},{register}"({x.value}) nounwind willreturn memory(none)'
    return x.of(x.writer.emit(x.type, call))


def scaled(name: str, before: float = 1, after: float = 1) -> Callable[[Number], Number]:
    """Make the lowering `name(x * before) * after` for one instruction. LLVM drops factors of 1."""
    return lambda x: instruction(name, x * before) * after


def sincos32(x: Number) -> Number:
    """Approximate sin(x) and cos(x), as a `Number.pair`. Range reduction fails for |x| above 2**24."""
    turns, _ = nearest_integer(x, 1 / math.tau)  # the instructions lose digits outside the first turn
    high = x.format.rounded(math.tau)
    reduced = turns.fma(high - math.tau, turns.fma(-high, x))
    return instruction("sin", reduced).pair(instruction("cos", reduced))


def tanh32(x: Number) -> Number:
    """Approximate tanh through ex2 and rcp, since tanh.approx has only 11 bits."""
    return instruction("rcp", instruction("ex2", x * (2 / math.log(2))) + 1).fma(-2, 1)


def divide32(a: Number, b: Number) -> Number:
    return a * instruction("rcp", b)


def divide64(a: Number, b: Number) -> Number:
    """Approximate a / b by refining rcp's 20 bits with one third-order step. |b| > 2**1022 gives 0."""
    seed = instruction("rcp", b)
    error = (-b).fma(seed, 1)
    return a * error.fma(error, error).fma(seed, seed)


def rsqrt64(x: Number) -> Number:
    seed = instruction("rsqrt", x)
    return _refine_root(seed, (-x).fma(seed * seed, 1))


def sqrt64(x: Number) -> Number:
    seed = instruction("rsqrt", x)
    root = x * seed
    is_zero = x.compare_high_bits("olt", 2.0**-1022, absolute=True)
    return _refine_root(root, (-root).fma(seed, 1)).where(is_zero, 0)


def _refine_root(estimate: Number, error: Number) -> Number:
    """Compute `estimate / sqrt(1 - error)` to third order."""
    return error.fma(3 / 8, 1 / 2).fma(estimate * error, estimate)
