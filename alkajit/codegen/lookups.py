"""Emits look-ups: loads from a table that give NaN where an index is out of bounds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .elements import convert
from .llvm.writer import FunctionWriter, Type, Value


class Table(NamedTuple):
    """An array in memory that look-ups index."""

    address: Value  # a vector of addresses where each point has its own table
    dtype: np.dtype[Any]
    axes: Sequence[tuple[Value, Value]]  # extents, and strides in bytes


def look_up(
    writer: FunctionWriter,
    table: Table,
    indices: Sequence[Value],
    lanes: int,
    precision: np.dtype[Any],
    is_in_bounds: bool = False,
) -> Value:
    """Load an element of a table as a float of `precision`. With 0 `lanes` it is one scalar load.

    `is_in_bounds` says that the caller has checked every index in every lane, so the load is a plain one.
    """
    address, inside = writer.with_lanes(table.address, lanes), Type("i1", lanes).constant(1)
    for index, axis in zip(indices, table.axes, strict=True):
        index, extent, stride = (writer.with_lanes(value, lanes) for value in (index, *axis))
        if not is_in_bounds:
            inside = writer.binary("and", inside, writer.less(index, extent))  # a negative index is huge
        address = writer.advance(address, index, stride)
    type = Type.of(table.dtype, lanes)
    if lanes:
        loaded = [writer.gather(address, inside, type.constant(0))]
    elif is_in_bounds:
        loaded = [writer.load(type, address)]
    else:
        with writer.only_if(inside) as loaded:
            loaded.append(writer.load(type, address))
    value = convert(writer, loaded[0], table.dtype, precision)
    return value if is_in_bounds else writer.select(inside, value, value.type.constant(math.nan))
