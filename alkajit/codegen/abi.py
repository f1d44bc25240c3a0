"""How a call reaches a kernel: a signature, fixed at compile time, and a frame of 8-byte words.

The frame holds, in order:

    for each operand, a scalar's value in its precision or an array's address
    the address of each result
    in a reduction, the words of `ReductionSizes`
    the number of points, and the extent of each axis but the first
    for each array, its strides in bytes, the last only if its spacing is ANY,
        and then the extent and the stride of each axis that look-ups index

The operands are the program's inputs, in the order of their numbers. A complex array is two operands.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from alkajit.ir.routine import Result
from .body import Table
from .elements import FLOAT64
from .llvm.writer import I64, FunctionWriter, Type, Value

T = TypeVar("T")

WORD = 8
# So many arrays are loaded together before a point's work. More are each loaded at their first use.
MOST_PRELOADED = MOST_PRELOADED_ON_GPU, MOST_PRELOADED_ON_CPU = 32, 256


class Spacing(Enum):
    """How an array moves along the last axis."""

    NEXT = "to the next element"
    SECOND = "to the next but one, as the parts of complex numbers do"
    NONE = "not at all"
    ANY = "by a stride in the frame"


ELEMENTS_APART = {Spacing.NONE: 0, Spacing.NEXT: 1, Spacing.SECOND: 2}


class ArrayType(NamedTuple):
    dtype: np.dtype[Any]
    spacing: Spacing
    indexed_axes: int = 0  # of a table
    repeats_by_row: bool = False  # whether it stays along the last axis but one

    def layout_words(self, rank: int) -> int:
        return rank - (self.spacing is not Spacing.ANY) + 2 * self.indexed_axes


class ReductionStrategy(Enum):
    """How a reduction's kernel shares out its work."""

    STRIDED_LOOP = "a vector, or the points that a thread takes at once, lie in one lane"
    THREAD_PER_ROW = "they lie in neighbouring lanes"
    ELEMENTWISE = "as ACROSS, where each lane is one point"
    TILE_PER_BLOCK = "as ALONG, without a loop: a block takes one tile"
    TILE_PER_BLOCK_FULL = "as ONE_PASS, where there is one lane"
    WARP_TRANSPOSED = (
        "a warp's points lie in one lane, and each of its threads keeps the state of other outputs"
    )
    MERGE = "it merges the states of segments"


class ReductionType(NamedTuple):
    name: str
    strategy: ReductionStrategy
    outer_rank: int  # the kept axes come first, but last where the CPU's vectors run across lanes


class ReductionSizes(NamedTuple, Generic[T]):
    """The sizes of a reduction, and how it is shared out."""

    partials: T  # the address of the states to merge
    partial_count: T  # of those, for each lane
    states: T  # the address at which to store states, or 0 to store the results
    lanes: T
    length: T  # of a lane
    segments: T  # of a lane
    # On a GPU, the first and the number of the bits of a thread's index that tell a lane's threads apart.
    # On the CPU, the lanes of a task, and the length of a segment.
    first_share: T
    second_share: T


class Signature(NamedTuple):
    dtype: np.dtype[Any]  # of the arithmetic and the outputs
    rank: int  # 1 when every array is contiguous
    operands: tuple[ArrayType | None, ...]  # None for a scalar
    results: tuple[Result, ...]
    reduction: ReductionType | None = None
    is_buffer_in_memory: bool = False  # of a GPU, for whose parameters it is too large
    double_operands: tuple[int, ...] = ()  # the places of those that a float32 kernel takes in float64

    def precision(self, place: int) -> np.dtype[Any]:
        """The dtype in which the kernel takes this operand."""
        return FLOAT64 if place in self.double_operands else self.dtype

    def for_parameters(self, most_bytes: int) -> "Signature":
        return self._replace(is_buffer_in_memory=self.buffer_size > most_bytes)

    def with_any_rows(self) -> "Signature":
        """Its kernel takes the same frames, and serves whether or not rows repeat."""
        return self._replace(
            operands=tuple(one and one._replace(repeats_by_row=False) for one in self.operands)
        )

    @property
    def integer_slots(self) -> int:
        """Those after the operands."""
        return len(self.results) + (len(ReductionSizes._fields) if self.reduction else 0)

    @property
    def loaded_bytes(self) -> int:
        """Of one point."""
        return sum(array.dtype.itemsize for array in self.operands if array)

    @property
    def buffer_size(self) -> int:
        layouts = sum(array.layout_words(self.rank) for array in self.operands if array)
        return WORD * (len(self.operands) + self.integer_slots + self.rank + layouts)


class ArgumentPacker:
    """Packs frames for one layout. `strides` and `indexed_axes` have an item for each array."""

    def __init__(
        self,
        signature: Signature,
        extents: Sequence[int],
        strides: Sequence[Sequence[int]],
        indexed_axes: Sequence[Sequence[tuple[int, int]]],
    ) -> None:
        self.buffer_size = signature.buffer_size
        self.extents = list(extents)
        words = [math.prod(extents), *extents[1:]]
        for array, steps, axes in zip(filter(None, signature.operands), strides, indexed_axes, strict=True):
            words += steps if array.spacing is Spacing.ANY else steps[:-1]
            words += itertools.chain(*axes)
        self._layout = struct.pack(f"={len(words)}q", *words)
        # The code that `struct` has for each word that changes from call to call.
        self.slots = [
            "Q" if array else signature.precision(n).char for n, array in enumerate(signature.operands)
        ]
        self.slots += ["Q"] * signature.integer_slots
        self._pack = struct.Struct("=" + "".join(self.slots).replace("f", "f4x")).pack

    def pack(self, words: Sequence[float]) -> bytes:
        """One for each slot: an address, or a scalar that its precision holds."""
        return self._pack(*words) + self._layout


class Array(NamedTuple):
    type: ArrayType
    address: Value
    strides: list[Value]
    axes: list[tuple[Value, Value]]  # as in a `Table`

    def table_at(self, address: Value) -> Table:
        return Table(address, self.type.dtype, self.axes)


class ArgumentReader:
    """A frame, read by generated code. An operand is read on request, by its input's number."""

    def __init__(
        self, writer: FunctionWriter, frame: Value, signature: Signature, inputs: Sequence[int], pointer: Type
    ) -> None:
        self._writer = writer
        self._frame = frame
        self._signature = signature
        self.pointer = pointer
        self.operands = dict(zip(inputs, signature.operands, strict=True))
        self._words = dict(zip(inputs, itertools.count()))
        first = len(inputs) + signature.integer_slots
        self.count = self._read(I64, first)
        self.inner_extents = [self._read(I64, first + axis) for axis in range(1, signature.rank)]
        lengths = [array.layout_words(signature.rank) if array else 0 for array in signature.operands]
        self._layouts = dict(
            zip(inputs, itertools.accumulate(lengths, initial=first + signature.rank), strict=False)
        )

    def scalar(self, number: int) -> Value:
        return self._read(Type.of(self.precision(number)), self._words[number])

    def precision(self, number: int) -> np.dtype[Any]:
        return self._signature.precision(self._words[number])

    def result(self, number: Value) -> Value:
        word = self._writer.binary("add", number, I64.constant(len(self.operands)))
        return self._read_at(self.pointer, self._writer.binary("mul", word, I64.constant(WORD)))

    def work(self) -> ReductionSizes[Value]:
        first = len(self.operands) + len(self._signature.results)
        return ReductionSizes(
            *(self._read(I64, first + field) for field in range(len(ReductionSizes._fields)))
        )

    def address_behind(self) -> Value:
        """For a kernel whose caller appends one to the frame."""
        return self._read(self.pointer, self._signature.buffer_size // WORD)

    def array(self, number: int) -> Array:
        type = self.operands[number]
        assert type
        words = (self._read(I64, word) for word in itertools.count(self._layouts[number]))
        strides = [next(words) for _ in self.inner_extents]
        if type.repeats_by_row:
            strides[-1] = I64.constant(0)
        known = ELEMENTS_APART.get(type.spacing)
        strides.append(next(words) if known is None else I64.constant(known * type.dtype.itemsize))
        axes = [(next(words), next(words)) for _ in range(type.indexed_axes)]
        return Array(type, self._read(self.pointer, self._words[number]), strides, axes)

    def _read(self, type: Type, word: int) -> Value:
        return self._read_at(type, I64.constant(word * WORD))

    def _read_at(self, type: Type, offset: Value) -> Value:
        return self._writer.emit(type, f"load {type}, {self._writer.offset(self._frame, offset)}, align 8")

    def coordinates(self, index: Value, first_axis: int = 0, end_axis: int | None = None) -> list[Value]:
        """Of the point with this index in C order, among these axes."""
        inner = []
        for extent in reversed(self.inner_extents[first_axis : (end_axis or self._signature.rank) - 1]):
            inner.append(self._writer.binary("urem", index, extent))
            index = self._writer.binary("udiv", index, extent)
        return [index, *reversed(inner)]

    def element(self, array: Array, coordinates: Sequence[Value]) -> Value:
        address = array.address
        for coordinate, stride in zip(coordinates, array.strides, strict=True):
            address = self._writer.offset(address, self._writer.binary("mul", coordinate, stride))
        return address
