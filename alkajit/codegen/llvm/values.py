"""The types, registers and constants of LLVM text."""

import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    """An LLVM scalar or vector type. There are few, so what each instruction asks of them is cached."""

    element: str
    lanes: int = 0  # 0 for a scalar

    @classmethod
    @functools.cache
    def of(cls, dtype: np.dtype[Any], lanes: int = 0) -> "Type":
        if dtype.kind == "f":
            return cls({8: "double", 4: "float", 2: "half"}[dtype.itemsize], lanes)
        return cls(f"i{8 * dtype.itemsize}", lanes)

    @property
    @functools.cache  # noqa: B019
    def mangled(self) -> str:
        """The type's suffix in the names of intrinsics, such as `v4f64`."""
        element = {"double": "f64", "float": "f32"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    @property
    def element_bytes(self) -> int:
        return {"double": 8, "float": 4, "half": 2}.get(self.element) or int(self.element[1:]) // 8

    @property
    def is_float(self) -> bool:
        return self.element in ("double", "float")

    def constant(self, value: float) -> "Value":
        """Return a constant of this type, splat if it is a vector. The type must hold `value` exactly."""
        text = "0x" + struct.pack(">d", value).hex() if self.is_float else str(int(value))
        return new_value((self, f"splat ({self.element} {text})" if self.lanes else text))

    def lane_numbers(self) -> "Value":
        """Return the constant vector 0, 1, 2 and so on."""
        return constant_vector(self.element, range(self.lanes))

    @functools.cache  # noqa: B019
    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


class Value(NamedTuple):
    """A typed LLVM register or constant. It prints as an operand, such as `i64 %v3`."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type!s} {self.name}"


# Makes a value of a tuple of both fields, twice as fast as `Value` does.
new_value: Callable[[tuple[Type, str]], Value] = functools.partial(tuple.__new__, Value)

I32, I64, POINTER, VOID = Type("i32"), Type("i64"), Type("ptr"), Type("void")
GLOBAL = Type("ptr addrspace(1)")  # a pointer to a GPU's global memory
ZERO, ONE = I64.constant(0), I64.constant(1)


def comma_list(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def constant_vector(element: str, values: Sequence[int]) -> Value:
    return _constant_vector(element, *values)


@functools.lru_cache  # a long kernel repeats a few masks
def _constant_vector(element: str, *values: int) -> Value:
    return Value(Type(element, len(values)), f"<{comma_list(map(Type(element).constant, values))}>")
