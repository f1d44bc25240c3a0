"""The inline lowering of UNIT_SCALE, which works on the bits of its operands' exponents."""

from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import Type

_WORD = 32


def unit_scale(x: Number, y: Number) -> Number:
    """Compute the power of two that takes the larger magnitude into [1/4, 1/2), or the nearest normal one."""
    bias, dropped = x.format.bias, _WORD if x.type == Type("double") else 0  # a GPU has 32-bit registers
    one = 1 << x.format.fraction_bits - dropped

    def exponent(value: Number) -> Number:
        bits = (value.bits() >> dropped).cast("trunc", "i32") if dropped else value.bits()
        return bits & (2 * bias + 1) * one

    larger = exponent(x).intrinsic("smax", exponent(y)).intrinsic("smin", (2 * bias - 3) * one)
    scale = larger.lift((2 * bias - 2) * one) - larger
    return (scale.cast("zext", "i64") << dropped if dropped else scale).real()
