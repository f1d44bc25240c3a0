"""Formulas on a GPU's approximate instructions. They take subnormal numbers for 0."""

import math
from collections.abc import Callable

from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.math.elementary import nearest_whole

REGISTERS = {"double": "d", "float": "f"}  # in the constraints of inline assembly


def instruction(name: str, x: Number) -> Number:
    register = REGISTERS[x.type.element]
    text = f'"{name}.approx.ftz.{x.type.mangled} $0, $1;", "={register},{register}"'
    return x.of(
        x.writer.emit(x.type, f"call {x.type} asm {text}({x.value}) nounwind willreturn memory(none)")
    )


def scaled(name: str, before: float = 1, after: float = 1) -> Callable[[Number], Number]:
    """One instruction, with factors for its operand and its result. LLVM drops those that are 1."""
    return lambda x: instruction(name, x * before) * after


def sincos32(x: Number) -> Number:
    """The instructions lose digits outside the first turn. Past 2**24, turns are miscounted."""
    turns, _ = nearest_whole(x, 1 / math.tau)
    high = x.format.rounded(math.tau)
    rest = turns.fma(high - math.tau, turns.fma(-high, x))
    return instruction("sin", rest).pair(instruction("cos", rest))


def tanh32(x: Number) -> Number:
    """tanh.approx has only 11 bits."""
    return instruction("rcp", instruction("ex2", x * (2 / math.log(2))) + 1).fma(-2, 1)


def divide32(a: Number, b: Number) -> Number:
    return a * instruction("rcp", b)


def divide64(a: Number, b: Number) -> Number:
    """The seed has about 20 bits, and one step of third order triples them. Over 2**1022, it is 0."""
    seed = instruction("rcp", b)
    error = (-b).fma(seed, 1)
    return a * error.fma(error, error).fma(seed, seed)


def rsqrt64(x: Number) -> Number:
    seed = instruction("rsqrt", x)
    return _refine_root(seed, (-x).fma(seed * seed, 1))


def sqrt64(x: Number) -> Number:
    seed = instruction("rsqrt", x)
    root = x * seed
    is_zero = x.compare_roughly("olt", 2.0**-1022, by_size=True)
    return _refine_root(root, (-root).fma(seed, 1)).where(is_zero, 0)


def _refine_root(rough: Number, error: Number) -> Number:
    """rough / sqrt(1 - error), to third order."""
    return error.fma(3 / 8, 1 / 2).fma(rough * error, rough)
