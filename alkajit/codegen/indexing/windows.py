"""Emits a CPU's look-ups as plain vector loads, where the lanes' indices are consecutive. Gathers are slow.

One leaf, `t`, is expected to count up along the lanes, and the others to be the same in all. A look-up's
window is the range of `t` in which its element lies at a fixed address plus `t` elements: there no remainder
wraps, no clamp sets in, and the table goes on. Finding it takes only scalars, once for each grid row.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from alkajit.codegen.elements import convert
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import I64, ONE, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.ir import Op
from .arithmetic import (
    MIN_LEAF_BITS,
    Indices,
    Leaves,
    LookUp,
    all_of,
    remainder,
    small_integer,
    wrapping,
)
from .exact import Exact, Template

MAX_LANES = 64  # their mask is one integer
_MAX_SINGLE_LOADS = 4  # for the lanes outside a window. A gather is faster for more.
_MAX_INLINE_GATHERS = 16  # in a batch. More would take most of the time to compile.
_SPARE_BITS = 8  # for the sums of offsets and bounds
_FALSE, _TRUE = map(Type("i1").constant, (0, 1))

_Gather = Callable[[LookUp], Value]


class _Line(NamedTuple):
    """An index that is `t + offset`, where `t` is at least each of `starts` and below each of `stops`."""

    offset: Number
    starts: tuple[Number, ...] = ()
    stops: tuple[Number, ...] = ()


class _Row(NamedTuple):
    """The row of a table along which `t` moves a look-up."""

    number: int  # of the look-up in its batch
    along: LookUp  # the same look-up, in that row alone
    exists: Number  # whether the other indices are in bounds
    origin: Value  # the address for `t` = 0


class _Window(NamedTuple):
    """The range of `t` in which an index is consecutive and in bounds, and the rows that it indexes."""

    position: int  # of the index
    start: Number
    stop: Number
    rows: list[_Row]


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
        self._tests = [Number(writer, _TRUE)]  # under which both kinds are right
        for position, (op, args, *_) in indices.nodes.items():
            if op is not Op.TO_INDEX:
                self._add_node(position, op, args)
            elif position in indices.constants:
                self._fixed[position] = leaves[position]
            elif position != t:
                first = Number(writer, writer.with_lanes(leaves[position].value, 0))
                self._fixed[position], is_small = small_integer(first, self._bits)
                self._tests.append(is_small)
        self._windows = self._find_windows()
        self._is_sound = all_of(*self._tests)
        self._rows = sorted(
            (row for window in self._windows for row in window.rows), key=lambda row: row.number
        )
        # The part that all windows share, which is empty if a row does not exist.
        self._start = _extreme("smax", [window.start for window in self._windows])
        stop = _extreme("smin", [window.stop for window in self._windows])
        self._stop = self._start.where(all_of(*(row.exists for row in self._rows)), stop)

    def load(self, leaves: Leaves, active: Value) -> list[Value]:
        """Emit the look-ups for the active lanes."""
        writer, lanes = self._writer, active.type.lanes
        first, is_linear = self._first_lane(leaves, active)
        mask = Number(writer, writer.cast("bitcast", active, Type(f"i{lanes}"))).cast("zext", "i64")
        end = first + 64 - mask.of(writer.intrinsic("ctlz", mask.value, _FALSE))

        def holds(start: Number, stop: Number) -> Number:
            return start.compare("sle", first) & end.compare("sle", stop)

        def at_an_edge(window: _Window) -> list[Value]:
            def side(is_whole: bool) -> list[Value]:
                if is_whole:
                    return [_TRUE, *(self._load(row, first, active) for row in window.rows)]
                return self._load_part(window, first, mask, lanes)

            is_whole = all_of(holds(window.start, window.stop), *(row.exists for row in window.rows))
            return writer.if_else(is_whole.value, side)

        def path(is_inside: bool) -> list[Value]:
            if is_inside:
                return [self._load(row, first, active) for row in self._rows]
            with writer.only_if(is_linear.value) as tried:
                tried += [value for window in self._windows for value in at_an_edge(window)]
            rest = iter(tried)
            parts = [(next(rest), [next(rest) for _ in window.rows]) for window in self._windows]
            return self._gather_the_rest(leaves, parts)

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
        writer, is_true = self._writer, Number(self._writer, _TRUE)

        # The look-ups of a stencil share most of this work, and LLVM does not optimise a CPU's kernel.
        @functools.cache
        def row(address: Value, *axes: tuple[int, tuple[Value, Value]]) -> tuple[Value, Number]:
            if not axes:
                return address, is_true
            (start, is_valid), (offset, is_inside) = row(address, *axes[:-1]), along(*axes[-1])
            return writer.offset(start, offset.value), is_valid & is_inside

        @functools.cache
        def along(position: int, axis: tuple[Value, Value]) -> tuple[Number, Number]:
            index = self._fixed[position]
            return index * index.of(axis[1]), index.compare("ult", index.of(axis[0]))

        windows: dict[tuple[int, Value], _Window] = {}
        for number, one in enumerate(self._look_ups):
            ((index, (extent, stride)),) = (pair for pair in one.by_axis if pair[0] in self._lines)
            size, (offset, starts, stops) = one.table.dtype.itemsize, self._lines[index]
            if stride != I64.constant(size):
                self._tests.append(Number(writer, stride).compare("eq", size))
            if (index, extent) not in windows:
                start = _extreme("smax", [offset * -1, *starts])
                stop = _extreme("smin", [offset.of(extent) - offset, *stops])
                windows[index, extent] = _Window(index, start, stop, [])
            address, exists = row(one.table.address, *(pair for pair in one.by_axis if pair[0] != index))
            table = one.table._replace(address=address, axes=[(extent, stride)])
            origin = writer.advance(address, offset.value, size)
            windows[index, extent].rows.append(
                _Row(number, LookUp(table, [index], one.precision), exists, origin)
            )
        return list(windows.values())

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
        return first, all_of(self._is_sound, is_small, t.of(any_strays) ^ 1)

    def _load(self, row: _Row, first: Number, mask: Value) -> Value:
        writer, (table, _, precision) = self._writer, row.along
        address = writer.advance(row.origin, first.value, table.dtype.itemsize)
        loaded = writer.masked_load(address, mask, Type.of(table.dtype, mask.type.lanes).constant(1))
        return convert(writer, loaded, table.dtype, precision)

    def _load_part(self, window: _Window, first: Number, active: Number, lanes: int) -> list[Value]:
        """Load the lanes in a window, and a few others one by one. First return whether that was all."""
        writer, zero = self._writer, first.lift(0)

        def lanes_below(bound: Number) -> Number:
            count = (bound - first).intrinsic("smax", 0).intrinsic("smin", lanes)
            return zero.where(count.compare("ne", 0), zero.lift(-1) >> (zero.lift(64) - count))

        def as_mask(bits: Number) -> Value:
            return writer.cast("bitcast", bits.cast("trunc", f"i{lanes}").value, Type("i1", lanes))

        inside, values = active & lanes_below(window.stop) & (lanes_below(window.start) ^ -1), []
        for row in window.rows:
            loaded = self._load(row, first, mask := as_mask(zero.where(row.exists, inside)))
            values.append(writer.select(mask, loaded, loaded.type.constant(math.nan)))
        _, starts, stops = self._lines[window.position]
        if not starts and not stops:  # the other lanes lie outside the table
            return [_TRUE, *values]
        count = (outside := active ^ inside).intrinsic("ctpop")
        is_done = count.compare("ule", _MAX_SINGLE_LOADS)
        with writer.loop(ZERO, zero.where(is_done, count).value, ONE, [outside.value, *values]) as loop:
            left = first.of(loop.carried[0])
            lane, others = first.of(writer.intrinsic("cttz", left.value, _TRUE)), left & (left - 1)
            exact = Exact(
                self._indices.behind([window.position]),
                {**self._fixed, self._t: first + lane},
                self._bits + 1,
            )
            mask, loop.next = as_mask(left ^ others), [others.value]
            for row, old in zip(window.rows, loop.carried[1:], strict=True):
                value = exact.look_up(row.along, 0, row.exists)
                loop.next.append(writer.select(mask, writer.splat(value, lanes), old))
        return [is_done.value, *loop.carried[1:]]

    def _gather_the_rest(self, leaves: Leaves, parts: list[tuple[Value, list[Value]]]) -> list[Value]:
        """Finish the look-ups, given for each window whether it is done, and its rows' values if so."""
        writer = self._writer

        def finish(is_all_done: bool) -> list[Value]:
            gather, found = None if is_all_done else self._gatherer(leaves), dict[int, Value]()
            for window, (is_done, values) in zip(self._windows, parts, strict=True):
                numbers = [row.number for row in window.rows]
                if gather:
                    values = writer.if_else(is_done, functools.partial(redo, gather, numbers, values))
                found |= zip(numbers, values, strict=True)
            return [found[number] for number in sorted(found)]

        def redo(gather: _Gather, numbers: list[int], values: list[Value], is_done: bool) -> list[Value]:
            return values if is_done else [gather(self._look_ups[n]) for n in numbers]

        are_done = (Number(writer, is_done) for is_done, _ in parts)
        return writer.if_else(all_of(*are_done).value, finish)

    def _gatherer(self, leaves: Leaves) -> _Gather:
        """Make the function that emits a look-up for any values. Many look-ups share their code."""

        def call(one: LookUp) -> Value:
            shared = Template(self._indices, leaves, one)
            return self._writer.call_helper(shared.key, "look_up", "noinline", shared.emit, *shared.operands)

        if len(self._look_ups) > _MAX_INLINE_GATHERS:
            return call
        return functools.partial(Exact(self._indices, leaves).look_up, lanes=leaves[self._t].type.lanes)


def _extreme(name: str, numbers: Collection[Number]) -> Number:
    return functools.reduce(lambda a, b: a.intrinsic(name, b), dict.fromkeys(numbers))
