"""The kernel ABI: a signature, fixed at compile time, and an argument buffer of 8-byte slots.

The buffer holds, in order:

    for each operand, a scalar's value in its precision or an array's address
    the address of each result
    in a reduction, the fields of `ReductionSizes`
    the number of points, and the extent of each axis but the first
    for each array, its strides in bytes, the last only if its `Spacing` does not fix it,
        and then the extent and the stride of each axis that look-ups index

The operands are the program's inputs, in the order of their numbers. A complex array is two operands.
A grid row is a run of points along the last axis. A reduction row is the points that reduce to one element.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from enum import Enum, IntFlag
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir.routine import Result
from .elements import FLOAT64
from .llvm.writer import I64, ZERO, FunctionWriter, Type, Value
from .lookups import Table

WORD = 8
# Up to this many arrays are loaded together before a point's work. More are each loaded at their first use.
MAX_PRELOADED = MAX_PRELOADED_ON_GPU, MAX_PRELOADED_ON_CPU = 32, 256
_REDUCTION_SLOTS = 8  # those of `ReductionSizes`


class Spacing(Enum):
    """What a kernel knows at compile time of an array's stride along the last axis."""

    NEXT = "one element"
    SECOND = "two elements, as for the parts of complex numbers"
    NONE = "zero"
    ANY = "given in the argument buffer"


ELEMENTS_APART = {Spacing.NONE: 0, Spacing.NEXT: 1, Spacing.SECOND: 2}


class ArrayType(NamedTuple):
    """The properties of an array operand on which a kernel is specialised."""

    dtype: np.dtype[Any]
    spacing: Spacing
    indexed_axes: int = 0  # of a look-up table
    repeats_grid_rows: bool = False  # whether its stride along the last axis but one is 0
    is_uniform: bool = False  # whether every point gets the same element, or the same table
    is_table_contiguous: bool = False  # whether the stride of the last indexed axis is one element

    def layout_slots(self, rank: int) -> int:
        return rank - (self.spacing is not Spacing.ANY) + 2 * self.indexed_axes


class ReductionStrategy(Enum):
    """How a kernel maps reduction rows to threads or SIMD lanes."""

    STRIDED_LOOP = "several threads or SIMD lanes loop over one row"
    THREAD_PER_ROW = "each thread or SIMD lane loops over rows of its own"
    ELEMENTWISE = "as THREAD_PER_ROW, where each row is one point"
    TILE_PER_BLOCK = "as STRIDED_LOOP, without the loop: a block takes one tile"
    TILE_PER_BLOCK_FULL = "as TILE_PER_BLOCK, where there is one row"
    WARP_TRANSPOSED = "a warp loops over one row, and each lane accumulates different outputs"
    ALL_PAIRS = "as THREAD_PER_ROW, where neighbouring rows share the operands that move along a row"
    MERGE = "merges the accumulators of a row's segments"


class Moves(IntFlag):
    """How an operand changes among the points of a group of reduction rows."""

    NEVER = 0
    BY_ROW = 1
    BY_POSITION = 2  # in a row
    BY_BOTH = 3


class Pairing(NamedTuple):
    """The kept axes along which an ALL_PAIRS kernel groups rows, and how each operand moves in a group."""

    axes: range
    moves: tuple[Moves, ...]


class ReductionType(NamedTuple):
    """The properties of a reduction on which a kernel is specialised."""

    name: str
    strategy: ReductionStrategy
    outer_rank: int  # the number of kept axes, which come first; on a CPU with THREAD_PER_ROW, reduced axes
    pairing: Pairing | None = None


class ReductionSizes(NamedTuple):
    """A reduction's launch arguments: its accumulators' addresses, its sizes, and its work partition."""

    merge_input: Value  # the address of the accumulators to merge
    merge_count: Value  # how many of those each row has
    accumulators: Value  # the address at which to store accumulators, or 0 to store the results
    rows: Value
    row_length: Value
    segments: Value  # per row
    split: tuple[Value, ...]  # two slots: a `GpuSplit` or a `CpuSplit`


class GpuSplit(NamedTuple):
    """The position and width of the bits of a GPU thread's index that give its rank in its reduction row."""

    lane_shift: Value
    lane_bits: Value


class CpuSplit(NamedTuple):
    """The size of one CPU task in a reduction."""

    rows_per_task: Value
    segment_length: Value


class Signature(NamedTuple):
    """The types, layouts and reduction that a kernel is specialised on. They fix its buffer's layout."""

    dtype: np.dtype[Any]  # of the arithmetic and the outputs
    rank: int  # 1 when every array is contiguous
    operands: tuple[ArrayType | None, ...]  # None for a scalar
    results: tuple[Result, ...]
    reduction: ReductionType | None = None
    is_buffer_in_memory: bool = False  # passed by address, as it is too large for a GPU kernel's parameter
    double_operands: tuple[int, ...] = ()  # the positions of those that a float32 kernel takes in float64

    def for_parameters(self, max_bytes: int) -> "Signature":
        """Return a copy that passes the argument buffer by address if it is over `max_bytes`."""
        return self._replace(is_buffer_in_memory=self.buffer_size > max_bytes)

    def with_any_rows(self) -> "Signature":
        """Return a copy that does not say which arrays' rows repeat. The buffer's layout is the same."""
        operands = tuple(
            array and array._replace(repeats_grid_rows=False, is_uniform=False) for array in self.operands
        )
        return self._replace(operands=operands)

    def precision(self, position: int) -> np.dtype[Any]:
        return FLOAT64 if position in self.double_operands else self.dtype

    @property
    def call_slots(self) -> int:
        """The number of leading slots in the argument buffer that change from call to call."""
        return len(self.operands) + len(self.results) + (_REDUCTION_SLOTS if self.reduction else 0)

    @property
    def loaded_bytes(self) -> int:
        """The bytes that one point loads."""
        return sum(array.dtype.itemsize for array in self.operands if array)

    @property
    def buffer_size(self) -> int:
        layouts = sum(array.layout_slots(self.rank) for array in self.operands if array)
        return WORD * (self.call_slots + self.rank + layouts)


class ArgumentPacker:
    """Packs a kernel's argument buffers, for fixed extents and fixed strides of each array operand."""

    def __init__(
        self,
        signature: Signature,
        extents: Sequence[int],
        strides: Sequence[Sequence[int]],
        indexed_axes: Sequence[Sequence[tuple[int, int]]],
    ) -> None:
        self.buffer_size = signature.buffer_size
        self.extents = list(extents)
        layout = [math.prod(extents), *extents[1:]]
        for array, steps, axes in zip(filter(None, signature.operands), strides, indexed_axes, strict=True):
            layout += steps if array.spacing is Spacing.ANY else steps[:-1]
            layout += itertools.chain(*axes)
        self._layout = struct.pack(f"={len(layout)}q", *layout)
        codes = ["Q" if array else signature.precision(n).char for n, array in enumerate(signature.operands)]
        self.slots = codes + ["Q"] * (signature.call_slots - len(codes))  # the `struct` code of each
        self._pack = struct.Struct("=" + "".join(self.slots).replace("f", "f4x")).pack

    def pack(self, args: Sequence[float]) -> bytes:
        """Build an argument buffer from one value for each of `slots`. Scalars must fit their precision."""
        return self._pack(*args) + self._layout


class ArrayOperand(NamedTuple):
    """An array's address and layout, as values in generated code."""

    type: ArrayType
    address: Value
    strides: list[Value]
    axes: list[tuple[Value, Value]]  # the extent and the stride of each indexed axis

    def table_at(self, address: Value) -> Table:
        return Table(address, self.type.dtype, self.axes)


class ArgumentReader:
    """Emits the loads from a kernel's argument buffer. An operand is read on request, by its input number."""

    def __init__(
        self, writer: FunctionWriter, base: Value, signature: Signature, inputs: Sequence[int], pointer: Type
    ) -> None:
        self.writer = writer
        self.signature = signature
        self.pointer = pointer
        self.operands = dict(zip(inputs, signature.operands, strict=True))
        self._base = base
        self._slots = dict(zip(inputs, itertools.count()))
        first = signature.call_slots
        self.count, *self.inner_extents = (self._read(I64, first + axis) for axis in range(signature.rank))
        lengths = [array.layout_slots(signature.rank) if array else 0 for array in signature.operands]
        starts = itertools.accumulate(lengths, initial=first + signature.rank)
        self._layouts = dict(zip(inputs, starts, strict=False))

    def scalar(self, number: int) -> Value:
        return self._read(Type.of(self.precision(number)), self._slots[number])

    def precision(self, number: int) -> np.dtype[Any]:
        return self.signature.precision(self._slots[number])

    def result_address(self, number: Value) -> Value:
        slot = self.writer.binary("add", number, len(self.operands))
        return self.writer.load(self.pointer, self.writer.advance(self._base, slot, WORD), align=WORD)

    def reduction_sizes(self) -> ReductionSizes:
        first = self.signature.call_slots - _REDUCTION_SLOTS
        *sizes, second_last, last = (self._read(I64, first + slot) for slot in range(_REDUCTION_SLOTS))
        return ReductionSizes._make([*sizes, (second_last, last)])

    def appended_address(self) -> Value:
        """Load the address that the caller has appended to the argument buffer."""
        return self._read(self.pointer, self.signature.buffer_size // WORD)

    def array(self, number: int) -> ArrayOperand:
        type = self.operands[number]
        assert type
        layout = (self._read(I64, slot) for slot in itertools.count(self._layouts[number]))
        strides = [next(layout) for _ in self.inner_extents]
        if type.is_uniform:
            strides = [ZERO] * len(strides)
        if type.repeats_grid_rows:
            strides[-1] = ZERO
        known = ELEMENTS_APART.get(type.spacing)
        strides.append(next(layout) if known is None else I64.constant(known * type.dtype.itemsize))
        axes = [(next(layout), next(layout)) for _ in range(type.indexed_axes)]
        if type.is_table_contiguous:
            axes[-1] = axes[-1][0], I64.constant(type.dtype.itemsize)
        return ArrayOperand(type, self._read(self.pointer, self._slots[number]), strides, axes)

    def coordinates(self, index: Value, first_axis: int = 0, end_axis: int | None = None) -> list[Value]:
        """Unravel a flat index, in C order, into coordinates along this range of axes."""
        inner = []
        for extent in reversed(self.inner_extents[first_axis : (end_axis or self.signature.rank) - 1]):
            inner.append(self.writer.binary("urem", index, extent))
            index = self.writer.binary("udiv", index, extent)
        return [index, *reversed(inner)]

    def element_address(self, array: ArrayOperand, coordinates: Sequence[Value]) -> Value:
        address = array.address
        for coordinate, stride in zip(coordinates, array.strides, strict=True):
            address = self.writer.advance(address, coordinate, stride)
        return address

    def _read(self, type: Type, slot: int) -> Value:
        return self.writer.load(type, self.writer.offset(self._base, I64.constant(slot * WORD)), align=WORD)
