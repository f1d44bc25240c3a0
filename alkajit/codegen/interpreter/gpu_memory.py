"""Emits the loads and stores of the GPU's interpreter, for arrays of any dtype and layout."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alkajit.codegen.abi import WORD
from alkajit.codegen.elements import FLOAT32, FLOAT64, convert
from alkajit.codegen.llvm.values import GLOBAL, I32, I64, ONE, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from .accesses import ELEMENTS, STEP_IN_BUFFER, Access
from .opcodes import INVALID_OFFSET

# Into a kernel's parameter, or into local or global memory. Unlike a POINTER, it is taken to be aligned.
GENERIC = Type("ptr addrspace(0)")
_ACCESS = Type("i32", len(Access._fields))


def load_word(writer: FunctionWriter, words: Value, slot: Value | int, type: Type = I64) -> Value:
    slot = slot if isinstance(slot, Value) else I64.constant(slot)
    return writer.load(type, writer.advance(words, slot, WORD))


class Arrays(NamedTuple):
    """Where a running kernel finds the description of its arrays."""

    buffer: Value
    accesses: Value
    extents: Value  # the address of the number of points, which the extents of all axes but the first follow
    rank: Value


class Points(NamedTuple):
    """A thread's points in a tile. One that is not inside the range stands for the tile's first."""

    first: Value  # the tile's first index, in C order
    distances: list[Value]  # from there, as int32s
    are_inside: list[Value]

    def indices(self, writer: FunctionWriter) -> list[Value]:
        return [writer.binary("add", self.first, writer.cast("zext", one, I64)) for one in self.distances]


class _Array(NamedTuple):
    """An `Access`, as values in generated code."""

    address_slot: Value
    element: Value
    strides_slot: Value
    step: Value
    axes_slot: Value
    axes: Value
    entry: Value
    offset: Value


class ArrayWriter:
    """Emits the accesses of a thread's points."""

    def __init__(self, writer: FunctionWriter, arrays: Arrays) -> None:
        self._writer = writer
        self._arrays = arrays
        self._last_axis = writer.binary("sub", arrays.rank, 1)
        self.count = load_word(writer, arrays.extents, 0)
        self._is_flat = writer.compare("eq", self.count, load_word(writer, arrays.extents, self._last_axis))

    def load(self, access: Value, points: Points, real: Type) -> list[Value]:
        """Load each point's element of an operand. One row that needs no conversion takes a short way."""
        writer, array = self._writer, self._array(access)
        native = I64.constant(ELEMENTS.index(FLOAT64 if real.element == "double" else FLOAT32))
        is_row, addresses = self._row(array, points)

        def write(
            inner: FunctionWriter, access: Value, first: Value, distance: Value, *arrays: Value
        ) -> Value:
            own = ArrayWriter(inner, Arrays(*arrays))
            (address,) = own._addresses(access, Points(first, [distance], []))
            return own._converted(address, own._array(access).element, real)

        def side(is_plain: bool) -> list[Value]:
            if is_plain:
                return [writer.load(real, address) for address in addresses]
            call = functools.partial(writer.call_helper, ("load", real), "load", "noinline", write)
            return [call(access, points.first, distance, *self._arrays) for distance in points.distances]

        return writer.if_else(writer.binary("and", is_row, writer.compare("eq", array.element, native)), side)

    def look_up(self, access: Value, points: Points, offsets: Sequence[Value], real: Type) -> list[Value]:
        """Load the element at an offset in each point's table, or give NaN for INVALID_OFFSET."""
        writer, element = self._writer, self._array(access).element

        def one(table: Value, offset: Value) -> Value:
            is_valid = writer.compare("ne", offset, I64.constant(INVALID_OFFSET))
            with writer.only_if(is_valid) as loaded:
                loaded.append(self._converted(writer.offset(table, offset), element, real))
            return writer.select(is_valid, loaded[0], real.constant(math.nan))

        return list(map(one, self._addresses(access, points), offsets))

    def output_addresses(self, access: Value, points: Points) -> list[Value]:
        writer, binary, array = self._writer, self._writer.binary, self._array(access)
        between_entries = writer.select(
            writer.less(ZERO, array.axes), ZERO, binary("mul", self.count, array.step)
        )
        offset = binary("add", array.offset, binary("mul", array.entry, between_entries))
        with writer.loop(ZERO, array.axes, ONE, [array.entry, offset], may_unroll=False) as axes:
            after = binary("add", array.axes_slot, binary("mul", binary("sub", array.axes, axes.index), 2))
            extent, stride = (self._word(binary("sub", after, back)) for back in (2, 1))
            axes.next = _peel_axis(writer, axes.carried[0], axes.carried[1], extent, stride)
        is_row, addresses = self._row(array, points)
        addresses = writer.if_else(
            is_row, lambda in_row: addresses if in_row else self._addresses(access, points)
        )
        return [writer.offset(address, axes.carried[1]) for address in addresses]

    def is_imaginary(self, access: Value) -> Value:
        return self._writer.less(ZERO, self._array(access).offset)

    def _word(self, slot: Value, type: Type = I64) -> Value:
        return load_word(self._writer, self._arrays.buffer, slot, type)

    def _array(self, access: Value) -> _Array:
        writer = self._writer
        fields = writer.load(
            _ACCESS, writer.advance(self._arrays.accesses, access, 4 * _ACCESS.lanes), align=16
        )
        return _Array(*(writer.cast("sext", writer.lane(fields, n), I64) for n in range(_ACCESS.lanes)))

    def _step(self, array: _Array) -> Value:
        writer = self._writer

        def side(is_in_buffer: bool) -> list[Value]:
            slot = writer.binary("add", array.strides_slot, self._last_axis)
            return [self._word(slot) if is_in_buffer else array.step]

        return writer.if_else(writer.compare("eq", array.step, I64.constant(STEP_IN_BUFFER)), side)[0]

    def _row(self, array: _Array, points: Points) -> tuple[Value, list[Value]]:
        """Tell whether all points lie in one row with a uint32 step, and give their addresses if so."""
        writer, step = self._writer, self._step(array)
        short = writer.binary("and", step, 2**32 - 1)
        first = writer.advance(self._word(array.address_slot, GLOBAL), points.first, short)
        addresses = [writer.advance(first, writer.cast("zext", one, I64), short) for one in points.distances]
        return writer.binary("and", self._is_flat, writer.less(step, 2**32)), addresses

    def _addresses(self, access: Value, points: Points) -> list[Value]:
        """Emit the calls that find each point's element, in a grid of any rank."""

        def write(
            writer: FunctionWriter, access: Value, first: Value, distance: Value, *arrays: Value
        ) -> Value:
            (index,) = Points(first, [distance], []).indices(writer)
            return ArrayWriter(writer, Arrays(*arrays))._unravel(access, index)

        call = functools.partial(self._writer.call_helper, "address", "address", "noinline", write)
        return [call(access, points.first, distance, *self._arrays) for distance in points.distances]

    def _unravel(self, access: Value, index: Value) -> Value:
        writer, binary, array = self._writer, self._writer.binary, self._array(access)
        with writer.loop(ONE, self._arrays.rank, ONE, [index, ZERO, self._step(array)], False) as axes:
            (rest, offset, stride), axis = axes.carried, binary("sub", self._arrays.rank, axes.index)
            outer_stride = self._word(binary("add", array.strides_slot, binary("sub", axis, 1)))
            extent = load_word(writer, self._arrays.extents, axis)
            axes.next = [*_peel_axis(writer, rest, offset, extent, stride), outer_stride]
        rest, offset, stride = axes.carried
        return writer.advance(writer.offset(self._word(array.address_slot, GLOBAL), offset), rest, stride)

    def _converted(self, address: Value, element: Value, real: Type) -> Value:
        write = functools.partial(_load_element, real)
        element = self._writer.cast("trunc", element, I32)
        return self._writer.call_helper(("element", real), "element", "noinline", write, address, element)


def _peel_axis(
    writer: FunctionWriter, index: Value, offset: Value, extent: Value, stride: Value
) -> list[Value]:
    """Split a flat index's last coordinate off, and add it to an offset. Return the index and the offset."""
    rest, coordinate = (writer.binary(opcode, index, extent) for opcode in ("udiv", "urem"))
    return [rest, writer.binary("add", offset, writer.binary("mul", coordinate, stride))]


def _load_element(real: Type, writer: FunctionWriter, address: Value, element: Value) -> Value:
    def case(number: int) -> list[Value]:
        loaded = writer.load(Type.of(ELEMENTS[number]), address)
        return [convert(writer, loaded, ELEMENTS[number], np.dtype(f"f{real.element_bytes}"))]

    return writer.switch(element, {n: functools.partial(case, n) for n in range(len(ELEMENTS))})[0]
