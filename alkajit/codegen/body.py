"""The work for one point, or one vector of points: the same on every target."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import Kind, Node, Op, Program
from .schedule import Region, Schedule
from .writer import I64, FunctionWriter, Type, Value

Store = Callable[[int, Value], object]  # gets an output's number and value


class Dialect(NamedTuple):
    """All that the body needs to know of a target."""

    lanes: int  # 0 for one point at a time
    # Calls the math library, given a function's C name (`sin`, `sinf`).
    call_library: Callable[[FunctionWriter, str, Sequence[Value]], Value]
    # Keeps LLVM from computing a value later than here. It is asked for before each library call.
    pin: Callable[[FunctionWriter, Value], object] | None = None


class Table(NamedTuple):
    address: Value  # a vector of addresses where each point has its own table
    dtype: np.dtype[Any]
    axes: Sequence[tuple[Value, Value]]  # extents, and strides in bytes


Read = Callable[[int], Value | Table]  # gets an input's number


class Body:
    """Call `bind` once for each stage of the schedule, inside that stage's loop."""

    def __init__(
        self,
        writer: FunctionWriter,
        program: Program,
        schedule: Schedule,
        dtype: np.dtype[Any],
        dialect: Dialect,
    ) -> None:
        self._writer = writer
        self._program = program
        self._schedule = schedule
        self._stages = iter(schedule.stages)
        self._dtype = dtype
        self._dialect = dialect
        self._real = Type.of(dtype, dialect.lanes)
        self._read: Read | None = None
        self._tables: dict[int, Table] = {}
        self._values: dict[int, Value] = {}
        self._carried: dict[int, list[Value]] = {}  # by the position of the counter, and of the loop
        self._unread: dict[int, Value] = {}  # real results since the last library call that nothing uses yet
        self._active: Value | None = None  # the lanes whose results count, if not all

    def bind(self, read: Read, store: Store | None = None, active: Value | None = None) -> None:
        """Emit the next stage. In the last, store each output as soon as it is known."""
        self._read = read
        self._active = active
        outputs_at = defaultdict(list)
        for number, position in enumerate(self._program.outputs if store else ()):
            outputs_at[position].append(number)

        def store_outputs(position: int) -> None:
            for number in outputs_at.pop(position, ()):
                assert store
                store(number, self._values[position])

        for position in reversed(next(self._stages).nodes):
            # Each yields the regions inside it, where it needs them emitted.
            pending = [self._emit_region([position])]
            while pending:
                if region := next(pending[-1], None):
                    pending.append(self._emit_region(region.nodes))
                else:
                    pending.pop()
            store_outputs(position)
        for position in list(outputs_at):
            store_outputs(position)

    def convert(self, value: Value, dtype: np.dtype[Any]) -> Value:
        """From an element of an input array to the kernel's precision."""
        writer, real = self._writer, Type.of(self._dtype, value.type.lanes)
        if dtype.kind == "b":
            value = writer.less(value.type.constant(0), value)  # any byte but 0 is true
        if dtype.kind != "f":
            return writer.cast("sitofp" if dtype.kind == "i" else "uitofp", value, real)
        if dtype == self._dtype:
            return value
        return writer.cast("fpext" if dtype.itemsize < self._dtype.itemsize else "fptrunc", value, real)

    def _emit_region(self, positions: Sequence[int]) -> Iterator[Region]:
        for position in reversed(positions):
            node = self._program.nodes[position]
            if node.op is Op.SELECT:
                yield from self._select(position, node)
            elif node.op is Op.LOOP:
                yield from self._loop(position, node)
            elif node.op is Op.INPUT:
                assert self._read
                if isinstance(value := self._read(node.number), Table):
                    self._tables[position] = value
                else:
                    self._values[position] = value
            elif node.op in (Op.CARRIED, Op.RESULT):
                self._values[position] = self._carried[node.args[0]][node.number]
            elif node.op is Op.LOOKUP:
                self._values[position] = self._look_up(position, node)
            elif node.op is not Op.COUNTER:
                self._compute(position, node, [self._values[arg] for arg in node.args])

    def _compute(self, position: int, node: Node, operands: Sequence[Value]) -> None:
        writer, spec, type = self._writer, node.op.spec, self._type(position, node)
        for arg in node.args:
            self._unread.pop(arg, None)
        operands = [writer.with_lanes(operand, type.lanes) for operand in operands]
        if node.constant is not None:
            value = type.constant(
                node.constant.rounded(self._dtype) if node.kind is Kind.REAL else int(node.constant)
            )
        elif spec.instruction:
            value = writer.emit(type, spec.instruction.format(*operands, b=operands[-1].name, type=type))
        elif spec.intrinsic:
            value = writer.call(type, f"llvm.{spec.intrinsic}.{type.mangled}", operands)
        else:
            self._pin_unread()
            name = spec.library + ("f" if self._dtype == np.float32 else "")
            value = self._dialect.call_library(writer, name, operands)
        self._values[position] = value
        if node.args and node.kind is Kind.REAL:
            self._unread[position] = value

    def _type(self, position: int, node: Node) -> Type:
        if node.kind is Kind.INT:
            return Type("i64", self._lanes_of(position))
        return self._real if node.kind is Kind.REAL else Type("i1", self._dialect.lanes)

    def _lanes_of(self, position: int) -> int:
        """An index that all lanes share is one integer, and its look-up one load."""
        return self._dialect.lanes if position in self._schedule.varying else 0

    def _pin_unread(self) -> None:
        while self._dialect.pin and self._unread:
            self._dialect.pin(self._writer, self._unread.popitem()[1])

    def _select(self, position: int, node: Node) -> Iterator[Region]:
        writer, active, condition = self._writer, self._active, self._values[node.args[0]]
        operands = [condition]
        for side, arg, is_true in zip(
            self._schedule.inner[position], node.args[1:], (True, False), strict=True
        ):
            if not side.is_worth_a_branch:
                yield side
                operands.append(self._values[arg])
                continue
            self._pin_unread()
            taken = self._restrict(
                condition if is_true else writer.binary("xor", condition, condition.type.constant(1))
            )
            with writer.only_if(writer.any(taken)) as merged:
                yield side
                merged.append(self._values[arg])
            operands += merged
            self._active, self._unread = active, {}
        self._compute(position, node, operands)

    def _loop(self, position: int, node: Node) -> Iterator[Region]:
        """Lanes that have finished, or that do not count, keep their values while the others go on."""
        writer, active = self._writer, self._active
        counter, count, *state = node.args
        counts = longest = self._values[count]
        if counts.type.lanes:
            counts = writer.select(active, counts, counts.type.constant(0)) if active else counts
            longest = writer.call(I64, f"llvm.vector.reduce.umax.{counts.type.mangled}", [counts])
        self._pin_unread()
        initial = [self._values[arg] for arg in state[: len(state) // 2]]
        with writer.loop(I64.constant(0), longest, I64.constant(1), initial) as loop:
            self._values[counter] = loop.index
            self._carried[counter] = self._carried[position] = loop.carried
            if counts.type.lanes:
                self._active = writer.less(writer.splat(loop.index, counts.type.lanes), counts)
            running = self._active if counts.type.lanes else None
            yield self._schedule.inner[position][0]
            loop.following = [
                writer.select(running, self._values[arg], old) if running else self._values[arg]
                for arg, old in zip(state[len(initial) :], loop.carried, strict=True)
            ]
        self._active, self._unread = active, {}

    def _restrict(self, condition: Value) -> Value:
        if condition.type.lanes:
            condition = self._writer.binary("and", self._active, condition) if self._active else condition
            self._active = condition
        return condition

    def _look_up(self, position: int, node: Node) -> Value:
        writer, lanes = self._writer, self._lanes_of(position)
        table = self._tables[node.args[0]]
        address, inside = writer.with_lanes(table.address, lanes), Type("i1", lanes).constant(1)
        for arg, axis in zip(node.args[1:], table.axes, strict=True):
            index, extent, stride = (writer.with_lanes(value, lanes) for value in (self._values[arg], *axis))
            inside = writer.binary("and", inside, writer.less(index, extent))  # a negative index is huge
            address = writer.offset(address, writer.binary("mul", index, stride))
        type = Type.of(table.dtype, lanes)
        if lanes:
            loaded = [writer.gather(address, inside, type.constant(0))]
        else:
            with writer.only_if(inside) as loaded:
                loaded.append(writer.load(type, address))
        value = self.convert(loaded[0], table.dtype)
        return writer.with_lanes(
            writer.select(inside, value, value.type.constant(math.nan)), self._dialect.lanes
        )
