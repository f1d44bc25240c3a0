"""How a call reaches a map kernel: a signature, fixed at compile time, and a frame of 8-byte words.

The frame holds, in order:

    the address of the results, and their pitch: at least the bytes in one real array of the batch's shape
    for each operand, a scalar's value in the kernel's precision or an array's address
    the number of points, and the extent of each axis but the first
    for each array, its strides in bytes, the last only if its step is ANY,
        and then the extent and the stride of each axis that look-ups index

The operands are the program's inputs, in the order of their numbers. A complex array is two operands.
"""

import ctypes
import itertools
import math
import struct
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..ir.routine import Result
from .body import Table
from .writer import I64, FunctionWriter, Type, Value

WORD = 8
ELEMENT_DTYPES = frozenset(
    np.dtype(code) for code in ["f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"]
)


class Step(Enum):
    """How an array moves along the last axis."""

    NEXT = "to the next element"
    SECOND = "to the next but one, as the parts of complex numbers do"
    NONE = "not at all"
    ANY = "by a stride in the frame"


ELEMENTS_PER_STEP = {Step.NONE: 0, Step.NEXT: 1, Step.SECOND: 2}


class ArrayType(NamedTuple):
    dtype: np.dtype[Any]
    step: Step
    indexed_axes: int = 0  # of a table


class Signature(NamedTuple):
    dtype: np.dtype[Any]  # of the arithmetic and the outputs
    rank: int  # 1 when every array is contiguous
    operands: tuple[ArrayType | None, ...]  # None for a scalar
    results: tuple[Result, ...]

    @property
    def frame_size(self) -> int:
        arrays = [operand for operand in self.operands if operand]
        strides = sum(self.rank - (array.step is not Step.ANY) + 2 * array.indexed_axes for array in arrays)
        return WORD * (3 + self.rank - 1 + len(self.operands) + strides)


class FramePacker:
    """Packs frames for one layout. `strides` and `indexed_axes` have an item for each array."""

    def __init__(
        self,
        signature: Signature,
        extents: Sequence[int],
        strides: Sequence[Sequence[int]],
        indexed_axes: Sequence[Sequence[tuple[int, int]]],
    ) -> None:
        words = [math.prod(extents), *extents[1:]]
        for array, steps, axes in zip(filter(None, signature.operands), strides, indexed_axes, strict=True):
            words += steps if array.step is Step.ANY else steps[:-1]
            words += itertools.chain(*axes)
        self._layout = struct.pack(f"={len(words)}q", *words)
        self._single = signature.dtype == np.float32
        scalar = "f4x" if self._single else "d"
        self._head = struct.Struct("=QQ" + "".join("Q" if array else scalar for array in signature.operands))

    def pack(self, out: int, pitch: int, operands: Sequence[float]) -> bytes:
        """A scalar is a float, and an address an int."""
        if self._single:  # `struct` would raise on overflow, where the cast gives infinity
            operands = [ctypes.c_float(word).value if type(word) is float else word for word in operands]
        return self._head.pack(out, pitch, *operands) + self._layout


class Array(NamedTuple):
    type: ArrayType
    address: Value
    strides: list[Value]
    axes: list[tuple[Value, Value]]  # as in a `Table`

    def table_at(self, address: Value) -> Table:
        return Table(address, self.type.dtype, self.axes)


class Frame:
    """A frame, read by generated code."""

    def __init__(
        self, writer: FunctionWriter, frame: Value, signature: Signature, inputs: Sequence[int], pointer: Type
    ) -> None:
        offsets = itertools.count(0, WORD)

        def read(type: Type) -> Value:
            return writer.emit(
                type, f"load {type}, {writer.offset(frame, I64.constant(next(offsets)))}, align 8"
            )

        self._writer = writer
        self.out, self.pitch = read(pointer), read(I64)
        words = [read(pointer if array else Type.of(signature.dtype)) for array in signature.operands]
        self.count = read(I64)
        self.inner_extents = [read(I64) for _ in range(signature.rank - 1)]
        self.scalars: dict[int, Value] = {}
        self.arrays: dict[int, Array] = {}
        for number, array, word in zip(inputs, signature.operands, words, strict=True):
            if array is None:
                self.scalars[number] = word
                continue
            strides = [read(I64) for _ in self.inner_extents]
            known = array.dtype.itemsize * ELEMENTS_PER_STEP.get(array.step, 0)
            strides.append(read(I64) if array.step is Step.ANY else I64.constant(known))
            self.arrays[number] = Array(
                array, word, strides, [(read(I64), read(I64)) for _ in range(array.indexed_axes)]
            )

    def coordinates(self, index: Value) -> list[Value]:
        """Of the point with this index in C order."""
        inner = []
        for extent in reversed(self.inner_extents):
            inner.append(self._writer.binary("urem", index, extent))
            index = self._writer.binary("udiv", index, extent)
        return [index, *reversed(inner)]

    def element(self, array: Array, coordinates: Sequence[Value]) -> Value:
        address = array.address
        for coordinate, stride in zip(coordinates, array.strides, strict=True):
            address = self._writer.offset(address, self._writer.binary("mul", coordinate, stride))
        return address
