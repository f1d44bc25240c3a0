"""The kernel ABI: a signature, fixed at compile time, and an argument buffer of 8-byte slots.

The buffer holds, in order:

    for each operand, a scalar's value in its precision or an array's address
    the address of each result
    in a reduction, the address of each array that fused calls store, and the fields of `ReductionSizes`
    the number of points, and the extent of each axis but the first
    for each array operand and each strided result:
        unless an earlier array has the same, its strides in bytes, the last only if `Spacing` does not fix it
        the extent and the stride of each indexed axis
    in an elementwise kernel of several axes, the target's description of a tile
    in a reduction, (2**64 - 1) // extent for each axis but the first

The operands are the program's inputs, in the order of their numbers. A complex array is two operands.
A grid row is a run of points along the last axis. A reduction row is the points that reduce to one element.
"""

import copy
import functools
import itertools
import math
import struct
from collections.abc import Sequence
from enum import Enum, IntFlag
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir.routine import Result
from .elements import FLOAT64
from .llvm.values import I64, ZERO, Type, Value
from .llvm.writer import FunctionWriter
from .lookups import Table

WORD = 8
# Up to this many arrays are loaded together before a point's work. More are each loaded at their first use.
MAX_PRELOADED = MAX_PRELOADED_ON_GPU, MAX_PRELOADED_ON_CPU = 32, 256
MAX_OUTPUTS_IN_PLACE = 256  # on a GPU, which may divide more among several blocks
_REDUCTION_SLOTS = 8  # those of `ReductionSizes`
TILE_SLOTS_PER_AXIS = 7


def may_store_early(arrays: int, outputs: int, on_gpu: bool) -> bool:
    """Whether an elementwise kernel may store before it has loaded a point, and so cannot work in place."""
    if on_gpu:
        return arrays > MAX_PRELOADED_ON_GPU or outputs > MAX_OUTPUTS_IN_PLACE
    return arrays > MAX_PRELOADED_ON_CPU


class Spacing(Enum):
    """What a kernel knows at compile time of an array's stride along the last axis."""

    NEXT = "one element"
    SECOND = "two elements, as for the parts of complex numbers"
    THIRD = "three elements, as for the coordinates of points"
    FOURTH = "four elements"
    PREVIOUS = "one element backwards"
    NONE = "zero"
    ANY = "given in the argument buffer"

    __hash__ = object.__hash__  # Enum's own is Python code, and signatures are keys


DENSE = Spacing.NEXT, Spacing.PREVIOUS  # without gaps between the points
ELEMENTS_APART = {
    Spacing.PREVIOUS: -1,
    Spacing.NONE: 0,
    Spacing.NEXT: 1,
    Spacing.SECOND: 2,
    Spacing.THIRD: 3,
    Spacing.FOURTH: 4,
}


class ArrayType(NamedTuple):
    """The properties of an array on which a kernel is specialised."""

    dtype: np.dtype[Any]
    spacing: Spacing
    indexed_axes: int = 0  # of a look-up table, or of a result's entries
    repeats_when_unrolled: bool = False  # whether its stride along the signature's unrolled axis is 0
    is_uniform: bool = False  # whether every point gets the same element, or the same table
    is_table_contiguous: bool = False  # whether the stride of the last indexed axis is one element
    is_table_small: bool = False  # see `Table.is_small`
    strides_of: int | None = None  # the place in `Signature.arrays` of an earlier one with the same strides

    def stride_slots(self, rank: int) -> int:
        return rank - (self.spacing is not Spacing.ANY) if self.strides_of is None else 0

    def layout_slots(self, rank: int) -> int:
        return self.stride_slots(rank) + 2 * self.indexed_axes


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
    """The axis along which an ALL_PAIRS kernel groups rows, and how each operand moves in a group."""

    axis: int  # among the reduced and then the kept axes, before it is moved to the end
    is_reduced: bool  # if so, the kernel treats it as kept, and stores each of its rows as a segment
    moves: tuple[Moves, ...]


class ReductionType(NamedTuple):
    """The properties of a reduction on which a kernel is specialised."""

    name: str
    strategy: ReductionStrategy
    outer_rank: int  # the number of kept axes, or of reduced axes where those come first
    pairing: Pairing | None = None
    shares_loops: bool = False  # whether the job has `varying_inputs`
    # For a merge whose accumulators are not in C order: the kept axes, in the order in which those lie.
    kept_order: tuple[int, ...] = ()
    has_many_outputs: bool = False  # as the job says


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
    # One for each result, or none if all are contiguous. In a reduction, the arrays that fused calls store.
    strided_results: tuple[ArrayType, ...] = ()
    unrolled_axis: int = 0  # along which the points of one GPU thread lie
    is_one_point: bool = False  # whether an elementwise call has no batch axes

    def for_parameters(self, max_bytes: int) -> "Signature":
        """Return a GPU's copy, which passes the argument buffer by address if it is over `max_bytes`."""
        return self._replace(is_buffer_in_memory=self.buffer_size > max_bytes, is_one_point=False)

    def without_unrolling(self) -> "Signature":
        """Return a copy without what only a GPU's unrolled threads use. The buffer's layout is the same."""
        operands = tuple(
            array and array._replace(repeats_when_unrolled=False, is_uniform=False) for array in self.operands
        )
        return self._replace(operands=operands, unrolled_axis=0)

    def for_subprogram(self, places: Sequence[int], outputs: int) -> "Signature":
        """Return the elementwise signature of a part that reads these operands and gives so many reals."""
        operands = map(self.operands.__getitem__, places)
        return Signature(
            self.dtype,
            self.rank,
            tuple([array and array._replace(strides_of=None) for array in operands]),
            (Result(shape=(outputs,)),),
            double_operands=tuple([n for n, place in enumerate(places) if place in self.double_operands]),
        )

    @property
    def arrays(self) -> list[ArrayType]:
        """The arrays whose strides are in the argument buffer: operands, and then results."""
        return [*filter(None, self.operands), *self.strided_results]

    @property
    def tile_slots(self) -> int:
        return TILE_SLOTS_PER_AXIS * self.rank if self.rank > 1 and not self.reduction else 0

    def precision(self, position: int) -> np.dtype[Any]:
        return FLOAT64 if position in self.double_operands else self.dtype

    @property
    def call_slots(self) -> int:
        """The number of leading slots in the argument buffer that change from call to call."""
        further = len(self.strided_results) + _REDUCTION_SLOTS if self.reduction else 0
        return len(self.operands) + len(self.results) + further

    @property
    def loaded_bytes(self) -> int:
        """The bytes that one point loads."""
        return sum(array.dtype.itemsize for array in self.operands if array)

    @property
    def buffer_size(self) -> int:
        layouts = sum(array.layout_slots(self.rank) for array in self.arrays)
        reciprocals = self.rank - 1 if self.reduction else 0
        return WORD * (self.call_slots + self.rank + layouts + self.tile_slots + reciprocals)


class ArgumentPacker:
    """Packs a kernel's argument buffers, for fixed extents and fixed strides of `Signature.arrays`."""

    def __init__(
        self,
        signature: Signature,
        extents: Sequence[int],
        strides: list[list[int]],
        indexed_axes: Sequence[Sequence[tuple[int, int]]],
    ) -> None:
        self.extents, self.strides, self.indexed_axes = list(extents), strides, indexed_axes
        layout = [math.prod(extents), *extents[1:]]
        for array, steps, axes in zip(signature.arrays, strides, indexed_axes, strict=True):
            if array.strides_of is None:
                layout += steps[: array.stride_slots(signature.rank)]
            for axis in axes:
                layout += axis
        self._layout = struct.pack(f"={len(layout)}q", *layout)
        if signature.reduction:
            self._layout += b"".join(struct.pack("=Q", (2**64 - 1) // max(n, 1)) for n in extents[1:])
        self._tile_bytes = WORD * signature.tile_slots
        codes = ["Q" if array else signature.precision(n).char for n, array in enumerate(signature.operands)]
        self.slots = codes + ["Q"] * (signature.call_slots - len(codes))  # the `struct` code of each
        self._pack = struct.Struct("=" + "".join(self.slots).replace("f", "f4x")).pack
        self.buffer_size = WORD * len(self.slots) + len(self._layout) + self._tile_bytes

    def pack(self, args: Sequence[float]) -> bytes:
        """Build an argument buffer from one value for each of `slots`. Scalars must fit their precision."""
        return self._pack(*args) + self._layout

    def with_points(self, count: int) -> "ArgumentPacker":
        """Return a copy for another number of points, which must lie along one axis."""
        packer = copy.copy(self)
        packer.extents, packer._layout = [count], struct.pack("=q", count) + self._layout[WORD:]
        return packer

    def with_tile(self, words: Sequence[int]) -> "ArgumentPacker":
        """Return a copy whose buffers end in this description of a tile, as those of a grid must."""
        packer = copy.copy(self)
        packer._layout += struct.pack(f"={len(words)}q", *words).ljust(self._tile_bytes, b"\0")
        return packer


class ArrayOperand(NamedTuple):
    """An array's address and layout, as values in generated code."""

    type: ArrayType
    address: Value
    strides: list[Value]
    axes: list[tuple[Value, Value]]  # the extent and the stride of each indexed axis

    def table_at(self, address: Value) -> Table:
        return Table(address, self.type.dtype, self.axes, self.type.is_table_small)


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
        self._arrays = signature.arrays
        self._places = dict(zip(filter(self.operands.get, inputs), itertools.count()))  # in `_arrays`
        lengths = (array.layout_slots(signature.rank) for array in self._arrays)
        *self._layouts, self._tile = itertools.accumulate(lengths, initial=first + signature.rank)

    def of_inputs(self, numbers: Sequence[int]) -> "ArgumentReader":
        """Return a reader for a subprogram, which has only these inputs. It must read nothing else."""
        reader = copy.copy(self)
        reader.operands = {number: self.operands[number] for number in numbers}
        reader.signature = self.signature._replace(operands=tuple(reader.operands.values()))
        return reader

    @property
    def scalar_places(self) -> dict[int, int]:
        """Each scalar's slot in the buffer, by its input number."""
        return {number: self._slots[number] for number, array in self.operands.items() if not array}

    def scalar(self, number: int) -> Value:
        return self._read(Type.of(self.precision(number)), self._slots[number])

    def precision(self, number: int) -> np.dtype[Any]:
        return self.signature.precision(self._slots[number])

    def result_address(self, number: Value) -> Value:
        if number.name.isdigit():
            return self._read(self.pointer, len(self.operands) + int(number.name))
        slot = self.writer.binary("add", number, len(self.operands))
        return self.writer.load(self.pointer, self.writer.advance(self._base, slot, WORD), align=WORD)

    def reduction_sizes(self) -> ReductionSizes:
        first = self.signature.call_slots - _REDUCTION_SLOTS
        *sizes, second_last, last = (self._read(I64, first + slot) for slot in range(_REDUCTION_SLOTS))
        return ReductionSizes._make([*sizes, (second_last, last)])

    def appended_address(self) -> Value:
        """Load the address that the caller has appended to the argument buffer."""
        return self._read(self.pointer, self.signature.buffer_size // WORD)

    def tile_word(self, index: int, type: Type = I64) -> Value:
        return self.writer.cast("trunc", self._read(I64, self._tile + index), type)

    def array(self, number: int) -> ArrayOperand:
        return self._array(self._places[number], self._slots[number])

    def strided_result(self, number: int) -> ArrayOperand:
        first = len(self.operands) + (len(self.signature.results) if self.signature.reduction else 0)
        return self._array(len(self._places) + number, first + number)

    def coordinates(self, index: Value, first_axis: int = 0, end_axis: int | None = None) -> list[Value]:
        """Unravel a flat index, in C order, into coordinates along this range of axes."""
        inner = []
        for axis in reversed(range(first_axis + 1, end_axis or self.signature.rank)):
            index, coordinate = self._divide(index, axis)
            inner.append(coordinate)
        return [index, *reversed(inner)]

    def element_offset(self, array: ArrayOperand, coordinates: Sequence[Value]) -> Value:
        """Return the bytes from an array's first element to the one at these coordinates."""
        terms = (self.writer.binary("mul", *pair) for pair in zip(coordinates, array.strides, strict=True))
        return functools.reduce(functools.partial(self.writer.binary, "add"), terms)

    def element_address(self, array: ArrayOperand, coordinates: Sequence[Value]) -> Value:
        return self.writer.offset(array.address, self.element_offset(array, coordinates))

    def _divide(self, index: Value, axis: int) -> tuple[Value, Value]:
        """Divide by an axis's extent, with remainder. A reduction multiplies by the reciprocal instead."""
        writer, binary, extent = self.writer, self.writer.binary, self.inner_extents[axis - 1]
        if not self.signature.reduction:
            return binary("udiv", index, extent), binary("urem", index, extent)
        factors = index, self._read(I64, self._tile + axis - 1)
        product = binary("mul", *(writer.cast("zext", factor, Type("i128")) for factor in factors))
        quotient = writer.cast("trunc", binary("lshr", product, 64), I64)  # exact, or too small by 1
        remainder = binary("sub", index, binary("mul", quotient, extent))
        is_exact = writer.less(remainder, extent)
        return (
            writer.select(is_exact, quotient, binary("add", quotient, 1)),
            writer.select(is_exact, remainder, binary("sub", remainder, extent)),
        )

    def _array(self, place: int, address_slot: int) -> ArrayOperand:
        type = self._arrays[place]
        first = self._layouts[place if type.strides_of is None else type.strides_of]
        words = (self._read(I64, slot) for slot in itertools.count(first))
        strides = [next(words) for _ in self.inner_extents]
        known = ELEMENTS_APART.get(type.spacing)
        strides.append(next(words) if known is None else I64.constant(known * type.dtype.itemsize))
        if type.is_uniform:
            strides = [ZERO] * len(strides)
        if type.repeats_when_unrolled:
            strides[self.signature.unrolled_axis] = ZERO
        first = self._layouts[place] + type.stride_slots(self.signature.rank)
        words = (self._read(I64, slot) for slot in itertools.count(first))
        axes = [(next(words), next(words)) for _ in range(type.indexed_axes)]
        if type.is_table_contiguous:
            axes[-1] = axes[-1][0], I64.constant(type.dtype.itemsize)
        return ArrayOperand(type, self._read(self.pointer, address_slot), strides, axes)

    def _read(self, type: Type, slot: int) -> Value:
        return self.writer.load_argument(type, self._base, slot * WORD)
