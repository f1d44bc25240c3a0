"""Emits a CPU's look-ups as plain vector loads, where the lanes' indices are consecutive. Gathers are slow.

One leaf, `t`, is expected to count up along the lanes, and the others to be the same in all. A look-up's
window is the range of `t` in which its element lies at a fixed address plus `t` elements: there no remainder
wraps, no clamp sets in, and the table goes on. Finding it takes only scalars, once for each grid row.
"""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.writer import I64, ONE, ZERO, FunctionWriter, Type, Value
from alkajit.ir import Op
from .arithmetic import (
    MIN_LEAF_BITS,
    Exact,
    Indices,
    Leaves,
    LookUp,
    all_of,
    remainder,
    small_integer,
    wrapping,
)

MAX_LANES = 64  # their mask is one integer
_MAX_SINGLE_LOADS = 4  # for the lanes outside a window. A gather is faster for more.
_SPARE_BITS = 8  # for the sums of offsets and bounds
_TRUE = Type("i1").constant(1)


class _Line(NamedTuple):
    """An index that is `t + offset`, where `t` is at least each of `starts` and below each of `stops`."""

    offset: Number
    starts: tuple[Number, ...] = ()
    stops: tuple[Number, ...] = ()


class _Window(NamedTuple):
    """Where a look-up reads consecutive elements."""

    along_axis: LookUp  # the same look-up, in the one row of its table that `t` moves along
    is_valid: Number  # if not, the other fields mean nothing
    origin: Value  # the address for `t` = 0
    start: Number
    stop: Number
    is_whole_row: bool  # so outside the window lies only NaN


def rising_leaf(indices: Indices, look_ups: Sequence[LookUp], varying: Collection[int]) -> int | None:
    """Choose the leaf `t`: one that each look-up follows at a slope of 1, best on its contiguous axis."""
    if indices.leaf_bits(64 - _SPARE_BITS) < MIN_LEAF_BITS:
        return None
    first = look_ups[0]
    is_last_contiguous = first.table.axes[-1][1] == I64.constant(first.table.dtype.itemsize)
    for index in reversed(first.indices) if is_last_contiguous else first.indices:
        for leaf in indices.behind([index]).leaves:
            rising = _rising_nodes(indices, leaf) if leaf in varying else set()
            if all(sum(at in rising for at in one.indices) == 1 for one in look_ups):
                return leaf
    return None


def _rising_nodes(indices: Indices, leaf: int) -> set[int]:
    """Find the nodes that depend on a leaf, or none if one of them has no window in which its slope is 1."""
    rising = {leaf}
    for position, (op, args, *_) in indices.nodes.items():
        if op is not Op.TO_INDEX and (count := sum(arg in rising for arg in args)):
            if count > 1 or op in (Op.INDEX_NEG, Op.INDEX_MUL) or (op is Op.INDEX_MOD and args[1] in rising):
                return set()
            rising.add(position)
    return rising


class Windows:
    """Emits a batch of look-ups. The constructor finds their windows, and needs every leaf but `t`."""

    def __init__(
        self, writer: FunctionWriter, indices: Indices, leaves: Leaves, look_ups: Sequence[LookUp], t: int
    ) -> None:
        self._writer = writer
        self._indices = indices
        self._look_ups = look_ups
        self._t = t
        self._bits = indices.leaf_bits(64 - _SPARE_BITS)
        self._fixed: dict[int, Number] = {}  # the nodes that do not depend on `t`
        self._lines = {t: _Line(Number(writer, ZERO))}
        self._tests = [Number(writer, _TRUE)]  # for both kinds
        for position, (op, args, *_) in indices.nodes.items():
            if op is not Op.TO_INDEX:
                self._add_node(position, op, args)
            elif position in indices.constants:
                self._fixed[position] = leaves[position]
            elif position != t:
                first = Number(writer, writer.with_lanes(leaves[position].value, 0))
                self._fixed[position], is_small = small_integer(first, self._bits)
                self._tests.append(is_small)
        self._stride_tests: list[Number] = []
        self._windows = self._find_windows()
        starts, stops = [one.start for one in self._windows], [one.stop for one in self._windows]
        self._start = _extreme("smax", starts)
        self._stop = self._start.where(
            all_of(*(one.is_valid for one in self._windows)), _extreme("smin", stops)
        )

    def load(self, leaves: Leaves, active: Value) -> list[Value]:
        """Emit the look-ups for the active lanes."""
        writer, lanes = self._writer, active.type.lanes
        first, is_linear = self._first_lane(leaves, active)
        mask = Number(writer, writer.cast("bitcast", active, Type(f"i{lanes}"))).cast("zext", "i64")
        end = first + 64 - mask.of(writer.intrinsic("ctlz", mask.value, Type("i1").constant(0)))

        def holds(start: Number, stop: Number) -> Number:
            return start.compare("sle", first) & end.compare("sle", stop)

        def at_an_edge(window: _Window) -> list[Value]:
            def side(is_whole: bool) -> list[Value]:
                if is_whole:
                    return [self._load(window, first, active), _TRUE]
                return self._load_part(window, leaves, first, mask, lanes)

            return writer.if_else((window.is_valid & holds(window.start, window.stop)).value, side)

        def path(is_inside: bool) -> list[Value]:
            if is_inside:
                return [self._load(window, first, active) for window in self._windows]
            with writer.only_if(is_linear.value) as tried:
                tried += [value for window in self._windows for value in at_an_edge(window)]
            return self._gather_the_rest(leaves, tried[::2], tried[1::2])

        return writer.if_else((is_linear & holds(self._start, self._stop)).value, path)

    def _add_node(self, position: int, op: Op, args: Sequence[int]) -> None:
        fixed = self._fixed
        if op is Op.INDEX_MOD:
            self._tests.append(fixed[args[1]].compare("sgt", 0))
        if self._lines.keys().isdisjoint(args):
            a, b = fixed[args[0]], fixed[args[-1]]
            fixed[position] = remainder(a, b, False) if op is Op.INDEX_MOD else wrapping(op, a, b)
            return
        (offset, starts, stops), other = (
            (self._lines[args[0]], fixed[args[1]])
            if args[0] in self._lines
            else (self._lines[args[1]], fixed[args[0]])
        )
        if op is Op.INDEX_ADD:
            offset += other
        elif op is Op.INDEX_MAX:
            starts += (other - offset,)
        elif op is Op.INDEX_MIN:
            stops += (other - offset + 1,)
        else:
            # SymPy writes Mod(j - 1, 8) as Mod(j + 7, 8), which mostly wraps.
            offset = offset.where((offset * 2).compare("sgt", other), offset - other)
            starts, stops = (*starts, offset * -1), (*stops, other - offset)
        self._lines[position] = _Line(offset, starts, stops)

    def _find_windows(self) -> list[_Window]:
        writer, is_sound = self._writer, all_of(*self._tests)

        # The look-ups of a stencil share most of this work, and LLVM does not optimise a CPU's kernel.
        @functools.cache
        def row(address: Value, *axes: tuple[int, tuple[Value, Value]]) -> tuple[Value, Number]:
            if not axes:
                return address, is_sound
            (start, is_valid), (offset, is_inside) = row(address, *axes[:-1]), along(*axes[-1])
            return writer.offset(start, offset.value), is_valid & is_inside

        @functools.cache
        def along(position: int, axis: tuple[Value, Value]) -> tuple[Number, Number]:
            index = self._fixed[position]
            return index * index.of(axis[1]), index.compare("ult", index.of(axis[0]))

        @functools.cache
        def ends(position: int, extent: Value) -> tuple[Number, Number]:
            offset, starts, stops = self._lines[position]
            return _extreme("smax", [offset * -1, *starts]), _extreme(
                "smin", [offset.of(extent) - offset, *stops]
            )

        windows = []
        for one in self._look_ups:
            ((index, axis),) = (pair for pair in one.by_axis if pair[0] in self._lines)
            address, is_valid = row(one.table.address, *(pair for pair in one.by_axis if pair[0] != index))
            size, line = one.table.dtype.itemsize, self._lines[index]
            if axis[1] != I64.constant(size):
                self._stride_tests.append(Number(writer, axis[1]).compare("eq", size))
            along_axis = LookUp(one.table._replace(address=address, axes=[axis]), [index], one.precision)
            origin, is_whole_row = (
                writer.advance(address, line.offset.value, size),
                not line.starts + line.stops,
            )
            windows.append(_Window(along_axis, is_valid, origin, *ends(index, axis[0]), is_whole_row))
        return windows

    def _first_lane(self, leaves: Leaves, active: Value) -> tuple[Number, Number]:
        """Emit `t` in the first lane, and the test that the strides and the active lanes are as expected."""
        writer, lanes, strays = self._writer, active.type.lanes, []
        for position, leaf in leaves.items():
            if leaf.type.lanes:
                expected = leaf.of(writer.splat(writer.lane(leaf.value, 0), lanes))
                if position == self._t:
                    expected += leaf.of(leaf.type.lane_numbers())
                strays.append(leaf.compare("une" if leaf.type.is_float else "ne", expected))
        t = leaves[self._t]
        # A float must hold the other lanes exactly too.
        bits = min(self._bits, t.format.fraction_bits) if t.type.is_float else self._bits
        first, is_small = small_integer(t.of(writer.lane(t.value, 0)), bits)
        any_strays = writer.any((functools.reduce(operator.or_, strays) & t.of(active)).value)
        return first, all_of(*self._stride_tests, is_small, t.of(any_strays) ^ 1)

    def _load(self, window: _Window, first: Number, mask: Value) -> Value:
        writer, (table, _, precision) = self._writer, window.along_axis
        address = writer.advance(window.origin, first.value, table.dtype.itemsize)
        idle = Type.of(table.dtype, mask.type.lanes).constant(1)
        loaded = writer.masked_load(address, mask, idle)
        return convert(writer, loaded, table.dtype, precision)

    def _load_part(
        self, window: _Window, leaves: Leaves, first: Number, active: Number, lanes: int
    ) -> list[Value]:
        """Load the lanes in a window, and a few others one by one. Also return whether that was all."""
        writer, zero = self._writer, first.lift(0)

        def lanes_below(bound: Number) -> Number:
            count = (bound - first).intrinsic("smax", 0).intrinsic("smin", lanes)
            return zero.where(count.compare("ne", 0), zero.lift(-1) >> (zero.lift(64) - count))

        def as_mask(bits: Number) -> Value:
            return writer.cast("bitcast", bits.cast("trunc", f"i{lanes}").value, Type("i1", lanes))

        inside = zero.where(
            window.is_valid, active & lanes_below(window.stop) & (lanes_below(window.start) ^ -1)
        )
        values = self._load(window, first, mask := as_mask(inside))
        if window.is_whole_row:
            return [writer.select(mask, values, values.type.constant(math.nan)), window.is_valid.value]
        count = (active ^ inside).intrinsic("ctpop")
        is_done = window.is_valid & count.compare("ule", _MAX_SINGLE_LOADS)
        carried = [values, (active ^ inside).value]
        with writer.loop(ZERO, zero.where(is_done, count).value, ONE, carried, may_unroll=False) as loop:
            values, left = loop.carried[0], first.of(loop.carried[1])
            lane, others = first.of(writer.intrinsic("cttz", left.value, _TRUE)), left & (left - 1)
            exact = Exact(
                self._indices.behind(window.along_axis.indices), {**self._fixed, self._t: first + lane}
            )
            value = writer.splat(exact.look_up(window.along_axis, 0), lanes)
            loop.next = [writer.select(as_mask(left ^ others), value, values), others.value]
        return [loop.carried[0], is_done.value]

    def _gather_the_rest(self, leaves: Leaves, values: list[Value], are_done: list[Value]) -> list[Value]:
        writer = self._writer

        def gather(is_needless: bool) -> list[Value]:
            if is_needless:
                return values
            exact = Exact(self._indices, leaves)

            def side(one: LookUp, value: Value, is_done: bool) -> list[Value]:
                return [value if is_done else exact.look_up(one, value.type.lanes)]

            return [
                writer.if_else(is_done, functools.partial(side, one, value))[0]
                for one, value, is_done in zip(self._look_ups, values, are_done, strict=True)
            ]

        return writer.if_else(functools.reduce(functools.partial(writer.binary, "and"), are_done), gather)


def _extreme(name: str, numbers: Collection[Number]) -> Number:
    return functools.reduce(lambda a, b: a.intrinsic(name, b), dict.fromkeys(numbers))
