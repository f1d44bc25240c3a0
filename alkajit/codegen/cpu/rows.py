"""The CPU's loop over the rows of a grid, which divides only to find the first."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from alkajit.codegen.abi import ArgumentReader
from alkajit.codegen.llvm.values import I64, ZERO, Value
from alkajit.codegen.llvm.writer import Loop


@contextmanager
def grid_rows(args: ArgumentReader, start: Value, stop: Value) -> Iterator[tuple[Loop, list[Value]]]:
    """Emit the `with` block for each run of points along the last axis, in a range of points.

    It gets the loop, whose step is the run's length, and the coordinates of the run's first point.
    An elementwise kernel cuts the last axis into strips, and numbers the points strip by strip.
    """
    writer = args.writer
    if not args.inner_extents:
        with writer.loop(start, stop, writer.binary("sub", stop, start)) as row:
            yield row, [row.index]
        return
    # An empty grid has an extent of 0, which must not divide.
    with writer.only_if(writer.less(start, stop)), _in_strips(args, start, stop) as found:
        yield found


@contextmanager
def _in_strips(args: ArgumentReader, start: Value, stop: Value) -> Iterator[tuple[Loop, list[Value]]]:
    writer, binary, umin = args.writer, args.writer.binary, functools.partial(args.writer.intrinsic, "umin")
    *extents, columns = args.inner_extents
    if args.signature.tile_slots:
        width, rows = args.tile_word(0), binary("udiv", args.count, columns)
        strip = binary("mul", binary("udiv", start, binary("mul", rows, width)), width)  # its first column
        in_strip, own_width = (
            binary("sub", start, binary("mul", strip, rows)),
            umin(width, binary("sub", columns, strip)),
        )
        outer = args.coordinates(binary("udiv", in_strip, own_width), 0, len(args.inner_extents))
        first = [*outer, binary("add", strip, binary("urem", in_strip, own_width))]
        first_extent = functools.reduce(functools.partial(binary, "udiv"), extents, rows)
    else:
        width, strip, first, first_extent = columns, ZERO, args.coordinates(start), args.count
    with writer.loop(start, stop, ZERO, [*first, strip]) as row:
        *outer, column, strip = row.carried
        next_strip = binary("add", strip, width)
        row.step = umin(binary("sub", stop, row.index), binary("sub", umin(next_strip, columns), column))
        yield row, [*outer, column]
        carry = I64.constant(1)
        for axis, extent in reversed(list(enumerate([first_extent, *extents]))):
            wraps = writer.compare("eq", following := binary("add", outer[axis], carry), extent)
            outer[axis], carry = writer.select(wraps, ZERO, following), writer.cast("zext", wraps, I64)
        strip = writer.select(wraps, next_strip, strip)
        row.next = [*outer, strip, strip]
