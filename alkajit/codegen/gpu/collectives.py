"""How the threads of a GPU's block divide lanes among them, and exchange what they have found."""

import functools
from collections.abc import Callable, Iterator

from alkajit.codegen.abi import WORD
from alkajit.codegen.llvm.writer import I32, I64, VOID, FunctionWriter, Type, Value
from alkajit.codegen.ptx.nvptx import BARRIER, SHUFFLE
from alkajit.codegen.reducers import Fields, Reducer
from alkajit.codegen.reduction import ReductionWriter, States
from .kernels import register

WARP_BITS = 5
WARP = 1 << WARP_BITS

_ZERO = I64.constant(0)


def pairwise(combine: Callable[[Fields, Fields], Fields], items: list[Fields]) -> Fields:
    while len(items) > 1:
        items = [*map(combine, items[::2], items[1::2]), *items[len(items) // 2 * 2 :]]
    return items[0]


class Threads:
    """Of one block. A run of bits in a thread's index gives its rank in its lane, and the rest its lane."""

    def __init__(self, writer: FunctionWriter, reduction: ReductionWriter, block_bits: int) -> None:
        self._writer = writer
        self._reducer = reduction.reducer
        self._segments = reduction.work.segments
        self.block_bits = block_bits
        self._first_bit, self.bits = map(self._narrow, reduction.work[-2:])
        self.index = register(writer, "tid")
        self._index, binary = self._narrow(self.index), writer.binary
        self._per_lane = self._wide(binary("shl", I32.constant(1), self.bits))
        upper = binary("lshr", self._index, self._first_bit)
        self.rank = self._wide(_low(writer, upper, self.bits))
        above = binary("shl", binary("lshr", upper, self.bits), self._first_bit)
        self.lane_in_block = self._wide(binary("or", above, _low(writer, self._index, self._first_bit)))

    def offsets(self, points: int) -> list[Value]:
        """Of the points that a thread takes at once, which lie apart so that accesses coalesce."""
        return [
            _ZERO,
            *(self._writer.binary("mul", self._per_lane, I64.constant(k)) for k in range(1, points)),
        ]

    def segment_and_group(self) -> tuple[Value, Value]:
        """This block's. Neighbouring blocks read neighbouring memory."""
        writer, binary, zero = self._writer, self._writer.binary, I32.constant(0)
        block, blocks = (self._narrow(register(writer, name)) for name in ("ctaid", "nctaid"))
        segments = self._narrow(self._segments)
        has_segments = writer.less(I32.constant(1), segments)

        def side(has_both: bool) -> list[Value]:
            if has_both:
                is_strided = writer.less(zero, self._first_bit)
                run = writer.select(is_strided, binary("udiv", blocks, segments), segments)
                outer, inner = (binary(opcode, block, run) for opcode in ("udiv", "urem"))
                return [writer.select(is_strided, outer, inner), writer.select(is_strided, inner, outer)]
            # A thread with few points has no time for a division.
            return [writer.select(has_segments, block, zero), writer.select(has_segments, zero, block)]

        has_both = binary("and", has_segments, writer.less(segments, blocks))
        segment, group = map(self._wide, writer.choose(has_both, side))
        return segment, group

    def start_and_step(self, segment: Value, points: int) -> tuple[Value, Value]:
        """Of this thread in its lane. A segment is every so many tiles, so that all are alike."""
        binary = self._writer.binary
        tile = binary("mul", self._per_lane, I64.constant(points))
        return binary("add", binary("mul", segment, tile), self.rank), binary("mul", self._segments, tile)

    def lanes(self, group: Value, in_block: Value, count: int = 1) -> list[Value]:
        """Those of one thread, in the block that has this group of lanes."""
        binary = self._writer.binary
        pitch = self._wide(binary("lshr", I32.constant(1 << self.block_bits), self.bits))
        first = binary("add", binary("mul", group, binary("mul", pitch, I64.constant(count))), in_block)
        return [binary("add", first, binary("mul", pitch, I64.constant(k))) for k in range(count)]

    def merge(self, state: Fields, skipped_bits: int = 0) -> Fields:
        """Of the lane's threads. The whole block must call."""
        writer, binary, shared = self._writer, self._writer.binary, self._shared_states

        def exchange(in_warp: bool) -> Fields:
            if in_warp:
                return _from_partner(writer, bits.carried, distance)
            shared.store(_ZERO, self.index, bits.carried)
            _wait_for_block(writer)
            other = shared.load(_ZERO, self._wide(binary("xor", self._index, distance)))
            _wait_for_block(writer)
            return other

        start = binary("add", self._first_bit, I32.constant(skipped_bits))
        with writer.loop(start, binary("add", self._first_bit, self.bits), I32.constant(1), state) as bits:
            distance = binary("shl", I32.constant(1), bits.index)
            other = writer.choose(writer.less(bits.index, I32.constant(WARP_BITS)), exchange)
            bits.following = self._reducer.merge(bits.carried, other)
        return bits.carried

    def shared_rows(self, fields: Fields, channels: int) -> States:
        """With a column for each thread."""
        memory = self._writer.shared_memory(WORD * len(fields) * channels << self.block_bits)
        return States(self._writer, fields, memory, I64.constant(1 << self.block_bits))

    @functools.cached_property
    def _shared_states(self) -> States:
        return self.shared_rows(self._reducer.empty(), 1)

    def _narrow(self, value: Value) -> Value:
        return self._writer.cast("trunc", value, I32)

    def _wide(self, value: Value) -> Value:
        return self._writer.cast("zext", value, I64)


class Board:
    """Each thread posts an item for every channel in shared memory, and one warp joins a channel's.

    A row has a part for each warp of the block. A lane has the same few columns in every part.
    """

    def __init__(self, writer: FunctionWriter, reducer: Reducer, threads: Threads, channels: int) -> None:
        self._writer = writer
        self._reducer = reducer
        self._threads = threads
        self._rows = threads.shared_rows(reducer.nothing(), channels)
        self._warps, binary = 1 << threads.block_bits - WARP_BITS, writer.binary
        self._bits_in_part = binary("sub", threads.bits, I32.constant(threads.block_bits - WARP_BITS))
        bits, rank, lane = self._bits_in_part, threads.rank, threads.lane_in_block
        rank, lane, index = (writer.cast("trunc", value, I32) for value in (rank, lane, threads.index))
        part = binary("shl", binary("lshr", rank, bits), I32.constant(WARP_BITS))
        column = binary("or", part, binary("or", binary("shl", lane, bits), _low(writer, rank, bits)))
        self._column = writer.cast("zext", column, I64)
        self._in_warp = binary("and", index, I32.constant(WARP - 1))

    def post(self, channel: int, item: Fields) -> None:
        self._rows.store(I64.constant(channel), self._column, item)

    def each(self, count: Value) -> Iterator[Value]:
        """Emit the body of a `for` over this for the numbers below `count`, which the warps share out."""
        _wait_for_block(writer := self._writer)
        warp = writer.binary("lshr", self._threads.index, I64.constant(WARP_BITS))
        with writer.loop(warp, count, I64.constant(self._warps)) as loop:
            yield loop.index

    def joined(self, channel: Value) -> tuple[Fields, Value, Value]:
        """A lane's item, that lane's place in the block, and whether this is the first thread to have it."""
        writer, binary, join = self._writer, self._writer.binary, self._reducer.join
        first = writer.cast("zext", self._in_warp, I64)
        columns = [binary("add", first, I64.constant(part * WARP)) for part in range(self._warps)]
        item = pairwise(join, [self._rows.load(channel, column) for column in columns])
        for bit in range(WARP_BITS):  # without a loop, since the block's registers wait for this
            wider = join(item, _from_partner(writer, item, I32.constant(1 << bit)))
            item = self._reducer.choose(writer.less(I32.constant(bit), self._bits_in_part), wider, item)
        lane = writer.cast("zext", binary("lshr", self._in_warp, self._bits_in_part), I64)
        is_first = writer.less(_low(writer, self._in_warp, self._bits_in_part), I32.constant(1))
        return item, lane, is_first


class Dealer:
    """Joins the items of a warp's points, and leaves each of its threads with another channel's.

    Two items become one as neighbours swap one each, so 32 channels take 31 exchanges and one state.
    """

    def __init__(
        self, writer: FunctionWriter, reducer: Reducer, thread: Value, absorb: Callable[[int, Fields], None]
    ) -> None:
        self._writer = writer
        self._reducer = reducer
        self._thread = thread
        self._absorb = absorb
        # Each with the channel that it holds in each of a run of threads. Longer runs come first.
        self._waiting: list[tuple[list[int | None], Fields]] = []
        self._dealt: list[int | None] = []

    def take(self, channel: int, item: Fields) -> None:
        self._push([channel], item)

    def flush(self) -> None:
        while self._waiting:
            channels, item = self._waiting.pop()
            other = _from_partner(self._writer, item, I32.constant(len(channels)))
            self._push(channels + [None] * len(channels), self._reducer.join(item, other))

    def channels(self, none: int) -> tuple[int, ...]:
        """By slot, and then by thread."""
        return tuple(none if channel is None else channel for channel in self._dealt)

    def _push(self, channels: list[int | None], item: Fields) -> None:
        writer, choose = self._writer, self._reducer.choose
        while len(channels) < WARP and self._waiting and len(self._waiting[-1][0]) == len(channels):
            earlier_channels, earlier = self._waiting.pop()
            is_upper = writer.less(_ZERO, writer.binary("and", self._thread, I64.constant(len(channels))))
            other = _from_partner(writer, choose(is_upper, earlier, item), I32.constant(len(channels)))
            channels, item = (
                earlier_channels + channels,
                self._reducer.join(choose(is_upper, item, earlier), other),
            )
        if len(channels) < WARP:
            self._waiting.append((channels, item))
        else:
            self._absorb(len(self._dealt) // WARP, item)
            self._dealt += channels


def _from_partner(writer: FunctionWriter, fields: Fields, distance: Value) -> Fields:
    """Those of the thread in this warp whose index differs in that bit. The whole warp must call."""
    every_thread, last_thread = I32.constant(-1), I32.constant(WARP - 1)

    def exchanged(field: Value) -> Value:
        words = writer.cast("bitcast", field, Type("i32", field.type.element_bytes // 4))
        for lane in map(I32.constant, range(words.type.lanes)):
            word = writer.emit(I32, f"extractelement {words}, {lane}")
            word = writer.call(I32, SHUFFLE, [every_thread, word, distance, last_thread])
            words = writer.emit(words.type, f"insertelement {words}, {word}, {lane}")
        return writer.cast("bitcast", words, field.type)

    return list(map(exchanged, fields))


def _wait_for_block(writer: FunctionWriter) -> None:
    writer.call(VOID, BARRIER, [])


def _low(writer: FunctionWriter, value: Value, bits: Value) -> Value:
    mask = writer.binary("sub", writer.binary("shl", I32.constant(1), bits), I32.constant(1))
    return writer.binary("and", value, mask)
