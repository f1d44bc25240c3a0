"""Emits look-ups: loads from a table that give NaN where an index is out of bounds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Node, Op
from .elements import convert
from .llvm.values import I32, I64, Type, Value
from .llvm.writer import FunctionWriter


class Table(NamedTuple):
    """An array in memory that look-ups index."""

    address: Value  # a vector of addresses where each point has its own table
    dtype: np.dtype[Any]
    axes: Sequence[tuple[Value, Value]]  # extents, and strides in bytes
    is_small: bool = False  # whether it has elements, and 32 bits hold its extents and their offsets
    is_aligned: bool = False  # whether it is so even on the host, or at a GPU's generic address
    places: Value | None = None  # for scattered scalars: the address of their 32-bit offsets from `address`


def fixed_table(writer: FunctionWriter, node: Node, dtype: np.dtype[Any], pointer: Type) -> Table:
    """Define the table of a CONSTANTS or a SCALARS node."""
    axes = [(I64.constant(len(node.entries)), I64.constant(dtype.itemsize))]
    if node.op is Op.CONSTANTS:
        entries = [Type.of(dtype).constant(entry.rounded(dtype)) for entry in node.entries]
        return Table(writer.table(entries, pointer), dtype, axes)
    buffer = writer.parameters[0]  # of a kernel with scalars: its argument buffer
    if buffer.type != pointer:  # a GPU's parameter. Read as constants, they would thrash a cache of 2 KiB.
        buffer = writer.emit(buffer.type, f'call {buffer.type} asm "mov.b64 $0, $1;", "=l,l"({buffer})')
    offsets = [8 * place for place in node.entries]
    if len(strides := {after - before for before, after in itertools.pairwise(offsets)}) == 1:
        axes = [(axes[0][0], I64.constant(strides.pop()))]
        return Table(writer.offset(buffer, I64.constant(offsets[0])), dtype, axes, is_aligned=True)
    places = writer.table(list(map(I32.constant, offsets)), pointer)
    return Table(buffer, dtype, axes, is_aligned=True, places=places)


def look_up(
    writer: FunctionWriter,
    table: Table,
    indices: Sequence[Value],
    lanes: int,
    precision: np.dtype[Any],
    is_in_bounds: bool = False,
    is_valid: Value | None = None,
    active: Value | None = None,
) -> Value:
    """Load an element of a table as a float of `precision`. With 0 `lanes` it is one scalar load.

    `is_in_bounds` says that the caller has checked every index in every lane, so the load is a plain one.
    Where `is_valid` is false, the element is NaN too. Given the `active` lanes, the others do not count,
    and a vector is tested for consecutive indices, which need no gather.
    """
    align = table.dtype.itemsize * table.is_aligned
    if table.places:  # the index is a loop's counter, and so in bounds
        offset = writer.load(I32, writer.advance(table.places, indices[0], 4))
        address = writer.offset(table.address, writer.cast("zext", offset, I64))
        return writer.load(Type.of(table.dtype), address, align)
    address, inside = table.address, Type("i1").constant(1)
    # Scalars come first, so that they stay scalar.
    for index, axis in sorted(zip(indices, table.axes, strict=True), key=lambda pair: pair[0].type.lanes):
        width = min(index.type.lanes, lanes)
        index, extent, stride = (writer.with_lanes(value, width) for value in (index, *axis))
        if not is_in_bounds:  # a negative index is huge
            inside = writer.binary("and", writer.with_lanes(inside, width), writer.less(index, extent))
        offset = writer.with_lanes(writer.binary("mul", index, stride), max(width, address.type.lanes))
        row, address = address, writer.offset(address, offset)
    address, inside = (writer.with_lanes(value, lanes) for value in (address, inside))
    inside = writer.binary("and", inside, writer.with_lanes(is_valid, lanes)) if is_valid else inside
    type = Type.of(table.dtype, lanes)
    if active and width and not row.type.lanes and axis[1] == I64.constant(table.dtype.itemsize):
        first, mask = writer.lane(index, 0), writer.binary("and", inside, active)
        consecutive = writer.binary("add", writer.splat(first, lanes), index.type.lane_numbers())
        strays = writer.binary("and", writer.compare("ne", index, consecutive), active)

        def side(is_scattered: bool) -> list[Value]:
            if is_scattered:
                return [writer.gather(address, inside, type.constant(0))]
            return [writer.masked_load(writer.advance(row, first, axis[1]), mask, type.constant(1))]

        loaded = writer.if_else(writer.any(strays), side)
    elif lanes:
        loaded = [writer.gather(address, inside, type.constant(0))]
    elif is_in_bounds:
        loaded = [writer.load(type, address, align)]
    else:
        with writer.only_if(inside) as loaded:
            loaded.append(writer.load(type, address, align))
    value = convert(writer, loaded[0], table.dtype, precision)
    return value if is_in_bounds else writer.select(inside, value, value.type.constant(math.nan))
