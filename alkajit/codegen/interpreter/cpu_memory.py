"""The CPU interpreter's loads and stores, between the arrays and a register."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import WORD
from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.values import I32, I64, ONE, POINTER, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from .accesses import ELEMENTS, STEP_IN_BUFFER, Access
from .opcodes import INVALID_OFFSET


class Strided(NamedTuple):
    """Places in memory that are `step` bytes apart: a register's vectors, or an array's points."""

    address: Value
    step: Value

    def at(self, writer: FunctionWriter, index: Value) -> Value:
        return writer.advance(self.address, index, self.step)


def load_int32(writer: FunctionWriter, address: Value, number: int) -> Value:
    return writer.cast("sext", writer.load(I32, writer.offset(address, I64.constant(4 * number))), I64)


def locate(
    writer: FunctionWriter, access: Value, buffer: Value, coordinates: Value, rank: Value, count_slot: Value
) -> Strided:
    """Find the points of an `Access` that lie along a grid row, from these coordinates on."""
    found = writer.call_helper(
        locate, "locate", "noinline", _locate, access, buffer, coordinates, rank, count_slot
    )
    return Strided(writer.cast("inttoptr", writer.lane(found, 0), POINTER), writer.lane(found, 1))


def _locate(
    writer: FunctionWriter, fields: Value, buffer: Value, coordinates: Value, rank: Value, count_slot: Value
) -> Value:
    field = {name: load_int32(writer, fields, number) for number, name in enumerate(Access._fields)}
    binary, last = writer.binary, writer.binary("sub", rank, 1)

    def slot(name: str, index: Value = ZERO) -> Value:
        return word(buffer, binary("add", field[name], index))

    def word(base: Value, number: Value) -> Value:
        return writer.load(I64, writer.advance(base, number, WORD))

    def moved(address: Value, index: Value, stride: Value) -> Value:
        return binary("add", address, binary("mul", index, stride))

    is_in_buffer = writer.compare("eq", field["step"], I64.constant(STEP_IN_BUFFER))
    (step,) = writer.if_else(
        is_in_buffer, lambda is_in: [slot("strides_slot", last) if is_in else field["step"]]
    )
    address = moved(binary("add", slot("address_slot"), field["offset"]), word(coordinates, last), step)
    with writer.loop(ZERO, last, ONE, [address]) as axes:
        axes.next = [moved(axes.carried[0], word(coordinates, axes.index), slot("strides_slot", axes.index))]
    with writer.only_if(writer.less(ZERO, field["entry"])) as offsets:
        # The first indexed axis takes what the others leave of the entry, since it may stand for several.
        with writer.loop(ONE, field["axes"], ONE, [ZERO, field["entry"]]) as inner:
            (offset, entry), pair = inner.carried, binary("mul", binary("sub", field["axes"], inner.index), 2)
            extent, stride = slot("axes_slot", pair), slot("axes_slot", binary("add", pair, 1))
            inner.next = [moved(offset, binary("urem", entry, extent), stride), binary("udiv", entry, extent)]
        flat, has_axes = binary("mul", word(buffer, count_slot), step), writer.less(ZERO, field["axes"])
        (stride,) = writer.if_else(has_axes, lambda has: [slot("axes_slot", ONE) if has else flat])
        offsets.append(moved(inner.carried[0], inner.carried[1], stride))
    return writer.vector([binary("add", axes.carried[0], offsets[0]), step])


def load(
    writer: FunctionWriter,
    dtype: np.dtype[Any],
    lanes: int,
    register: Strided,
    array: Strided,
    offsets: Strided,
    element: Value,
    points: Value,
) -> None:
    """Load an element for each point, at its offset in a register, and convert it from `ELEMENTS[element]`.

    The idle lanes of the last vector copy its first lane, so they need no mask in any later instruction.
    """

    def write(writer: FunctionWriter, *parameters: Value) -> Value:
        register, array, offsets = (Strided(*parameters[first : first + 2]) for first in (0, 2, 4))
        (element, points), type = parameters[6:], Type.of(dtype, lanes)
        is_native = writer.compare("eq", element, I64.constant(ELEMENTS.index(dtype)))
        whole = writer.select(is_native, writer.binary("udiv", points, lanes), ZERO)
        steps = writer.binary("mul", writer.splat(array.step, lanes), Type("i64", lanes).lane_numbers())
        with writer.loop(ZERO, whole, ONE) as vectors:
            own = writer.load(Type("i64", lanes), offsets.at(writer, vectors.index))
            is_valid = writer.compare("ne", own, own.type.constant(INVALID_OFFSET))
            first = array.at(writer, writer.binary("mul", vectors.index, lanes))
            addresses = writer.offset(first, writer.binary("add", steps, own))
            gathered = writer.gather(addresses, is_valid, type.constant(math.nan))
            writer.store(register.at(writer, vectors.index), gathered)
        with writer.loop(writer.binary("mul", whole, lanes), points, ONE) as rest:
            offset = writer.load(I64, _lane(writer, offsets, rest.index, lanes, WORD))
            value = _element(writer, array.at(writer, rest.index), offset, element, dtype)
            writer.store(_lane(writer, register, rest.index, lanes, dtype.itemsize), value)
        with writer.only_if(writer.less(ZERO, busy := writer.binary("urem", points, lanes))):
            last = register.at(writer, writer.binary("udiv", points, lanes))
            vector = writer.load(type, last)
            is_busy = writer.less(Type("i64", lanes).lane_numbers(), writer.splat(busy, lanes))
            writer.store(last, writer.select(is_busy, vector, writer.splat(writer.lane(vector, 0), lanes)))
        return ZERO

    writer.call_helper((load, dtype), "load", "noinline", write, *register, *array, *offsets, element, points)


def copy_contiguous(
    writer: FunctionWriter,
    array: Strided,
    size: int,
    lanes: int,
    points: Value,
    copy: Callable[[Value, Value], None],
) -> Value:
    """Emit `copy(vector's number, address)` for each whole vector of adjacent elements. Count those."""
    is_contiguous = writer.compare("eq", array.step, I64.constant(size))
    whole = writer.select(is_contiguous, writer.binary("udiv", points, lanes), ZERO)
    with writer.loop(ZERO, whole, ONE) as vectors:
        copy(vectors.index, writer.advance(array.address, vectors.index, size * lanes))
    return whole


def store(
    writer: FunctionWriter, held: Type, stored: Type, register: Strided, array: Strided, points: Value
) -> None:
    """Store a register's points. A condition is `held` as a mask, and `stored` as a byte."""
    lanes = held.lanes

    def copy(source: Value, address: Value, lanes: int) -> None:
        value = writer.load(held._replace(lanes=lanes), source)
        if not held.is_float:
            value = writer.binary("and", writer.cast("trunc", value, stored._replace(lanes=lanes)), 1)
        writer.store(address, value)

    def copy_vector(number: Value, address: Value) -> None:
        copy(register.at(writer, number), address, lanes)

    whole = copy_contiguous(writer, array, stored.element_bytes, lanes, points, copy_vector)
    with writer.loop(writer.binary("mul", whole, lanes), points, ONE) as rest:
        copy(_lane(writer, register, rest.index, lanes, held.element_bytes), array.at(writer, rest.index), 0)


def _lane(writer: FunctionWriter, register: Strided, point: Value, lanes: int, size: int) -> Value:
    vector = register.at(writer, writer.binary("udiv", point, lanes))
    return writer.advance(vector, writer.binary("urem", point, lanes), size)


def _element(
    writer: FunctionWriter, base: Value, offset: Value, element: Value, precision: np.dtype[Any]
) -> Value:
    """Load one element of any dtype. An invalid offset gives NaN."""

    def read(dtype: np.dtype[Any]) -> list[Value]:
        return [convert(writer, writer.load(Type.of(dtype), address), dtype, precision)]

    address, is_invalid = (
        writer.offset(base, offset),
        writer.compare("eq", offset, I64.constant(INVALID_OFFSET)),
    )
    cases = {number: functools.partial(read, dtype) for number, dtype in enumerate(ELEMENTS[:-1])}
    selector = writer.select(is_invalid, I64.constant(len(cases)), element)
    return writer.switch(selector, {**cases, len(cases): lambda: [Type.of(precision).constant(math.nan)]})[0]
