"""LLVM values with Python's operators, so that an inline lowering serves scalars and vectors alike."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from .values import I32, Type, Value
from .writer import FunctionWriter


class FloatFormat(NamedTuple):
    """An IEEE 754 binary format."""

    width: int
    fraction_bits: int
    code: str  # for `struct`

    @property
    def bias(self) -> int:
        return int(2 ** (self.width - self.fraction_bits - 2)) - 1

    def rounded(self, value: float) -> float:
        return float(struct.unpack(self.code, struct.pack(self.code, value))[0])

    def bits_of(self, value: float) -> int:
        return int.from_bytes(struct.pack(self.code, value), "big")


FORMATS = {"double": FloatFormat(64, 52, ">d"), "float": FloatFormat(32, 23, ">f")}
_LONGEST_CHAIN = 6  # coefficients in one Horner chain on a CPU
_N = TypeVar("_N", bound="Number")


def _operator(on_integers: str, on_floats: str = "") -> Callable[[_N, Number | float], _N]:
    def apply(left: _N, right: Number | float) -> _N:
        opcode = on_floats if left.type.is_float else on_integers
        return left.of(left.writer.binary(opcode, left.value, left.lift(right).value))

    return apply


class Number:
    """A float, integer or boolean LLVM value. Each operator emits one instruction; `>>` is logical."""

    def __init__(self, writer: FunctionWriter, value: Value) -> None:
        self.writer = writer
        self.value = value
        self.type = value.type

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__ = _operator("sdiv", "fdiv")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Number:
        return self.of(self.writer.emit(self.type, f"fneg {self.value}"))

    @property
    def format(self) -> FloatFormat:
        return FORMATS[self.type.element]

    def of(self, value: Value) -> Self:
        return type(self)(self.writer, value)

    def lift(self, other: Number | float) -> Number:
        """Turn a Python number into a constant, rounded to this type. A `Number` is returned as it is."""
        if isinstance(other, Number):
            return other
        return self.of(self.type.constant(self.format.rounded(other) if self.type.is_float else other))

    def cast(self, opcode: str, element: str) -> Number:
        return self.of(self.writer.cast(opcode, self.value, Type(element, self.type.lanes)))

    def bits(self) -> Number:
        return self.cast("bitcast", f"i{self.format.width}")

    def real(self) -> Number:
        """Reinterpret this integer's bits as a float."""
        return self.cast("bitcast", "double" if self.type.element == "i64" else "float")

    def intrinsic(self, name: str, *others: Number | float) -> Number:
        return self.of(self.writer.intrinsic(name, self.value, *(self.lift(other).value for other in others)))

    def fma(self, factor: Number | float, addend: Number | float) -> Number:
        return self.intrinsic("fma", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Number:
        """Evaluate a polynomial at this value, constant term first. Long vector ones use even-odd Horner."""
        if self.type.lanes and len(coefficients) > _LONGEST_CHAIN:  # two short chains hide the latency
            square, leading, rest = self * self, coefficients[:2], coefficients[2:]
            return self._horner([*leading, square._horner(rest[::2]), square._horner(rest[1::2])])
        return self._horner(coefficients)

    def _horner(self, coefficients: Sequence[Number | float]) -> Number:
        return functools.reduce(self.fma, reversed(coefficients[:-1]), self.lift(coefficients[-1]))

    def compare(self, predicate: str, other: Number | float) -> Self:
        return self.of(self.writer.compare(predicate, self.value, self.lift(other).value))

    def compare_high_bits(self, predicate: str, limit: float, *, absolute: bool = False) -> Number:
        """Compare this value with `limit` approximately: a scalar float64 uses only its upper 32 bits.

        Those are compared as a float32, which keeps a GPU's float64 units free. They hold 20 fraction bits,
        and magnitudes from 2**1017 may count as NaN.
        """
        value = self
        if self.type == Type("double"):
            value = (self.bits() >> 32).cast("trunc", "i32").real()
            limit = struct.unpack_from(">f", struct.pack(">d", limit))[0]
        return (value.intrinsic("fabs") if absolute else value).compare(predicate, limit)

    def where(self, condition: Number, replacement: Number | float) -> Number:
        """Select `replacement` where the condition holds, and this value elsewhere."""
        return self.of(self.writer.select(condition.value, self.lift(replacement).value, self.value))

    def pair(self, other: Number) -> Number:
        """Concatenate two values into one vector, which a helper function can return."""
        first, second = (self.writer.with_lanes(n.value, self.type.lanes or 1) for n in (self, other))
        return self.of(self.writer.shuffle(first, second, range(2 * first.type.lanes)))

    def half(self, index: int) -> Number:
        """Extract the first (0) or the second (1) value of a `pair`."""
        lanes = self.type.lanes // 2
        if lanes == 1:
            return self.lane(I32.constant(index))
        return self.of(self.writer.shuffle(self.value, self.value, range(index * lanes, (index + 1) * lanes)))

    def lane(self, index: Value) -> Number:
        return self.of(self.writer.emit(Type(self.type.element), f"extractelement {self.value}, {index}"))


Lowering = Callable[..., Number]  # emits an operation inline, in place of an instruction or a library call


def with_slow_path(is_rare: Number, fast: list[Number], slow: Callable[[], list[Number]]) -> list[Number]:
    """Return `fast`, with the values of `slow()` in the rare lanes. `slow` runs only if some lane is rare."""
    writer = is_rare.writer

    def side(is_taken: bool) -> list[Value]:
        if not is_taken:
            return [number.value for number in fast]
        return [old.where(is_rare, new).value for old, new in zip(fast, slow(), strict=True)]

    return list(map(is_rare.of, writer.if_else(writer.any(is_rare.value), side, is_unlikely=True)))


def helper_function(attributes: str = "alwaysinline") -> Callable[[Lowering], Lowering]:
    """Make a decorator that turns a lowering into a call to one shared LLVM function."""

    def decorate(lowering: Lowering) -> Lowering:
        @functools.wraps(lowering)
        def call(x: Number, *others: Number, **options: Any) -> Number:
            def write(inner: FunctionWriter, *parameters: Value) -> Value:
                return lowering(*(Number(inner, parameter) for parameter in parameters), **options).value

            key, name = (lowering, *options.items()), lowering.__name__.strip("_")
            return x.of(x.writer.call_helper(key, name, attributes, write, *(n.value for n in (x, *others))))

        return call

    return decorate
