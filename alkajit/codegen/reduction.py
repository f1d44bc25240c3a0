"""What the reduction kernels of both targets share: their channels, their states, and their results.

A lane is the set of points that give one element of a result. Where lanes are cut into segments, the first
kernel stores a state for each, and a second merges those.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Program
from alkajit.ir.routine import Element, Result
from .abi import WORD, ArgumentReader, ReductionSizes, Signature
from .body import Store
from .llvm.writer import I32, I64, FunctionWriter, Type, Value
from .reducers import REDUCERS, Fields, Gives, Reducer
from .results import element_dtype

Put = Callable[[Value, Value], object]  # stores at an address
# So many channels or entries are written out one by one, which keeps their states in registers.
_MOST_UNROLLED = 32


class Channels(NamedTuple):
    """The distinct values that a program's entries take. Each is reduced once."""

    parts: int  # 2 if the numbers are complex
    outputs: tuple[range, ...]  # by channel
    of_entries: tuple[int, ...]  # through all results, in order

    @classmethod
    def of(cls, program: Program, results: Sequence[Result]) -> "Channels":
        found: dict[tuple[int, ...], tuple[int, range]] = {}
        of_entries, start = [], 0
        for result in results:
            parts = 2 if result.element is Element.COMPLEX else 1
            for first in range(start, start := start + parts * result.entries, parts):
                new = len(found), range(first, first + parts)
                of_entries.append(found.setdefault(program.outputs[first : first + parts], new)[0])
        outputs = tuple(outputs for _, outputs in found.values())
        return cls(max(map(len, outputs), default=1), outputs, tuple(of_entries))


class Job(NamedTuple):
    """What is known of a reduction before its way is chosen."""

    name: str
    program: Program
    channels: Channels
    dtype: np.dtype[Any]  # of the arithmetic
    loaded_bytes: int  # of one point

    @property
    def reducer(self) -> Reducer:
        """To ask about its states."""
        return REDUCERS[self.name].make(FunctionWriter(""), self.dtype, self.channels.parts, 0)

    @property
    def state_words(self) -> int:
        """Of all channels."""
        return len(self.channels.outputs) * len(self.reducer.empty())


def reduced_dtype(name: str, result: Result, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` is the kernel's precision."""
    row = REDUCERS[name]
    gives = row.of_conditions if result.element is Element.BOOL else row.of_numbers
    fixed = {Gives.REAL: dtype, Gives.INTEGER: np.dtype(np.int64), Gives.TRUTH: np.dtype(bool)}
    return element_dtype(result, dtype) if gives is Gives.NUMBER else fixed[gives]


class States:
    """In memory. Each field of each channel has a row with room for `width` words, and fills its start."""

    def __init__(self, writer: FunctionWriter, fields: Fields, address: Value, width: Value) -> None:
        self._writer = writer
        self._types = [field.type for field in fields]
        self._address = address
        self._row_bytes = writer.binary("mul", width, I64.constant(WORD))

    def load(self, channel: Value, column: Value) -> Fields:
        return [
            self._writer.emit(type, f"load {type}, {address}, align {type.element_bytes}")
            for type, address in zip(self._types, self._addresses(channel, column), strict=True)
        ]

    def store(self, channel: Value, column: Value, state: Fields, put: Put | None = None) -> None:
        for address, field in zip(self._addresses(channel, column), state, strict=True):
            (put or self._writer.store)(address, field)

    def _addresses(self, channel: Value, column: Value) -> Iterator[Value]:
        writer, binary = self._writer, self._writer.binary
        first_row = binary("mul", channel, I64.constant(len(self._types)))
        for field, type in enumerate(self._types):
            row = binary("mul", binary("add", first_row, I64.constant(field)), self._row_bytes)
            inside = binary("mul", column, I64.constant(type.element_bytes))
            yield writer.offset(self._address, binary("add", row, inside))


class ReductionWriter:
    """The parts of one kernel, on vectors of `vector` lanes or on scalars."""

    def __init__(
        self,
        writer: FunctionWriter,
        frame: ArgumentReader,
        signature: Signature,
        channels: Channels,
        vector: int,
    ) -> None:
        assert signature.reduction
        self._writer = writer
        self._frame = frame
        self._channels = channels
        self._row = REDUCERS[signature.reduction.name]
        self._real = Type.of(signature.dtype, vector)
        self.reducer = self._row.make(writer, signature.dtype, channels.parts, vector)
        self.work: ReductionSizes[Value] = frame.work()
        self.channel_count = len(channels.outputs)
        results = signature.results
        # By entry.
        self._results = tuple(number for number, result in enumerate(results) for _ in range(result.entries))
        self._places = tuple(place for result in results for place in range(result.entries))
        self._are_conditions = tuple(int(results[number].element is Element.BOOL) for number in self._results)
        self._tables: dict[tuple[int, ...], Value] = {}

    def each(self, count: int) -> Iterator[Value]:
        """Emit the body of a `for` over this for every number below `count`."""
        if count <= _MOST_UNROLLED:
            yield from map(I64.constant, range(count))
            return
        with self._writer.loop(I64.constant(0), I64.constant(count), I64.constant(1)) as loop:
            yield loop.index

    def collector(self, index: Value, active: Value | None, take: Callable[[int, Fields], object]) -> Store:
        """It hands on each channel's item as soon as the body has computed it."""
        writer, reducer = self._writer, self.reducer
        known: dict[int, Value] = {}

        def store(output: int, value: Value) -> None:
            if (channel := self._channel_of_output.get(output)) is None:
                return
            known[output] = writer.cast("uitofp", value, self._real) if value.type.element == "i1" else value
            if all(part in known for part in self._channels.outputs[channel]):
                number = [known[part] for part in self._channels.outputs[channel]]
                number += [self._real.constant(0)] * (self._channels.parts - len(number))
                item = reducer.lift(number, index)
                take(channel, reducer.choose(active, item, reducer.nothing()) if active else item)

        return store

    def deliver(self, segment: Value, lane: Value, state_of: Callable[[Value], Fields], put: Put) -> None:
        """Store every channel's state if the call wants those, and otherwise the results."""

        entries = self._channels.of_entries

        def side(wants_states: bool) -> list[Value]:
            for number in self.each(self.channel_count if wants_states else len(entries)):
                if wants_states:
                    self.store_state(segment, number, lane, state_of(number), put)
                else:
                    self._store_entry(number, lane, state_of(self.look_up(entries, number)), put)
            return []

        self._writer.choose(self._wants_states(), side)

    def store_state(self, segment: Value, channel: Value, lane: Value, state: Fields, put: Put) -> None:
        self._states_at(self.work.states).store(self._in_segment(segment, channel), lane, state, put)

    def wanted_count(self) -> Value:
        """Of what the call wants of each lane: every channel's state, or else every entry."""
        counts = map(I64.constant, (self.channel_count, len(self._results)))
        return self._writer.select(self._wants_states(), *counts)

    def wanted_channel(self, number: Value) -> Value:
        return self._writer.select(
            self._wants_states(), number, self.look_up(self._channels.of_entries, number)
        )

    def store_wanted(self, number: Value, segment: Value, lane: Value, state: Fields) -> None:
        def side(wants_states: bool) -> list[Value]:
            if wants_states:
                self.store_state(segment, number, lane, state, self._writer.store)
            else:
                self._store_entry(number, lane, state, self._writer.store)
            return []

        self._writer.choose(self._wants_states(), side)

    def merged(self, item: Value) -> "Merged":
        """For the merging kernel, whose items are the lanes of all that is wanted."""
        writer, partials = self._writer, self._states_at(self.work.partials)
        is_item = writer.less(item, writer.binary("mul", self.wanted_count(), self.work.lanes))
        item = writer.select(is_item, item, I64.constant(0))
        number, lane = (writer.binary(opcode, item, self.work.lanes) for opcode in ("udiv", "urem"))
        channel = self.wanted_channel(number)
        return Merged(
            is_item,
            lambda segment: partials.load(self._in_segment(segment, channel), lane),
            lambda segment, state: self.store_wanted(number, segment, lane, state),
        )

    def look_up(self, numbers: tuple[int, ...], index: Value) -> Value:
        """A table is made only where no arithmetic will do."""
        if index.name.isdigit() or len(set(numbers)) == 1:
            return I64.constant(numbers[int(index.name) if index.name.isdigit() else 0])
        if numbers == tuple(range(len(numbers))):
            return index
        writer = self._writer
        if numbers not in self._tables:
            self._tables[numbers] = writer.table(list(map(I32.constant, numbers)), self._frame.pointer)
        address = writer.offset(self._tables[numbers], writer.binary("mul", index, I64.constant(4)))
        return writer.cast("zext", writer.load(I32, address), I64)

    @functools.cached_property
    def _channel_of_output(self) -> dict[int, int]:
        return {part: channel for channel, parts in enumerate(self._channels.outputs) for part in parts}

    def _wants_states(self) -> Value:
        return self._writer.less(I64.constant(0), self.work.states)

    def _states_at(self, word: Value) -> States:
        address = self._writer.cast("inttoptr", word, self._frame.pointer)
        return States(self._writer, self.reducer.empty(), address, self.work.lanes)

    def _in_segment(self, segment: Value, channel: Value) -> Value:
        first = self._writer.binary("mul", segment, I64.constant(self.channel_count))
        return self._writer.binary("add", first, channel)

    def _store_entry(self, entry: Value, lane: Value, state: Fields, put: Put) -> None:
        writer = self._writer
        result = self._frame.result(self.look_up(self._results, entry))
        element = writer.binary("mul", self.look_up(self._places, entry), self.work.lanes)
        element = writer.binary("add", element, lane)

        def side(is_condition: bool) -> list[Value]:
            parts = self._finish(self._row.of_conditions if is_condition else self._row.of_numbers, state)
            size = I64.constant(len(parts) * parts[0].type.element_bytes)
            value = writer.interleave(*parts) if len(parts) == 2 else parts[0]
            put(writer.offset(result, writer.binary("mul", element, size)), value)
            return []

        if (is_condition := self.look_up(self._are_conditions, entry)).name.isdigit():
            side(is_condition.name == "1")
        else:
            writer.choose(writer.less(I64.constant(0), is_condition), side)

    def _finish(self, gives: Gives, state: Fields) -> Fields:
        if gives is Gives.INTEGER:
            return [self.reducer.integer(state, self.work.length)]
        number = self.reducer.number(state, self.work.length)
        if gives is Gives.TRUTH:
            is_true = self._writer.compare("une", number[0], self._real.constant(0))
            return [self._writer.cast("zext", is_true, Type("i8", self._real.lanes))]
        return number if gives is Gives.NUMBER else number[:1]


class Merged(NamedTuple):
    is_item: Value
    state_in: Callable[[Value], Fields]  # a segment
    deliver: Callable[[Value, Fields], None]  # for a segment of the merging kernel's own
