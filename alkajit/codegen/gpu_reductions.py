"""A GPU's reduction kernels.

A block takes one segment of a few lanes. Each thread folds its share of a lane into a state, and the lane's
threads then merge theirs. How many they are comes with the frame, so one kernel serves every size.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..errors import UnsupportedError
from ..ir import Program
from .frame import WORD, Signature, Way
from .gpu_kernels import ENTRY, PointLoader, open_kernel, points_per_thread, register
from .reducers import Fields, Reducer
from .reducing import Channels, ReductionWriter, States
from .writer import I32, I64, VOID, FunctionWriter, Type, Value

BLOCK_BITS = 8
PREFETCH = ""
MERGE_BLOCK_BITS = 9  # one block may have to merge the states of all the others
WARP_BITS = 5
STATES_MERGED_AT_ONCE = 4

_WARP = 1 << WARP_BITS
_BYTES_IN_FLIGHT = 32  # of each array
_MOST_ITEMS_AT_ONCE = 16  # more take the registers that the expression needs
_MOST_STATE_BYTES = 2**18  # in a thread, half of what CUDA allows
_ZERO, _ONE = I64.constant(0), I64.constant(1)


def tile(program: Program, signature: Signature) -> tuple[int, int]:
    """The lanes that a thread takes, and the points of each that it takes at once."""
    assert signature.reduction
    most = min(_BYTES_IN_FLIGHT // signature.dtype.itemsize, _MOST_ITEMS_AT_ONCE // len(program.outputs))
    points = points_per_thread(program, signature, most)
    return {Way.ALONG: (1, points), Way.ACROSS: (points, 1), Way.BY_OUTPUTS: (1, 1)}[signature.reduction.way]


def reduce_kernel(program: Program, signature: Signature, channels: Channels) -> FunctionWriter:
    """The blocks of one segment come together. A segment is every so many tiles, so that all are alike."""
    assert signature.reduction
    writer, frame = open_kernel(ENTRY, signature, program.inputs)
    reduction, kept_rank = (
        ReductionWriter(writer, frame, signature, channels, 0),
        signature.reduction.outer_rank,
    )
    reducer, work, binary = reduction.reducer, reduction.work, writer.binary
    threads, (tile_lanes, tile_points) = _Threads(writer, reduction, BLOCK_BITS), tile(program, signature)
    by_outputs = signature.reduction.way is Way.BY_OUTPUTS

    slots = -(-reduction.channel_count // _WARP) if by_outputs else reduction.channel_count
    states = _states_of_thread(writer, reduction, slots, tile_lanes)
    segment, lanes = threads.segment_and_lanes(tile_lanes)
    are_lanes = [writer.less(lane, work.lanes) for lane in lanes]
    lanes = [writer.select(is_lane, lane, _ZERO) for is_lane, lane in zip(are_lanes, lanes, strict=True)]
    lane_coordinates = [frame.coordinates(lane, 0, kept_rank) for lane in lanes]
    loader = PointLoader(writer, program, signature.dtype, frame)

    def absorb(slot: int, column: int, item: Fields) -> None:
        place = I64.constant(slot), I64.constant(column)
        states.store(*place, reducer.absorb(states.load(*place), item))

    def join(channel: int, column: int, item: Fields) -> None:
        (items := waiting[channel, column]).append(item)
        if len(items) == tile_points:
            absorb(channel, column, _pairwise(reducer.join, items))

    waiting: dict[tuple[int, int], list[Fields]] = defaultdict(list)
    dealer = _Dealer(writer, reducer, threads.index, lambda slot, item: absorb(slot, 0, item))
    tile_length = binary("mul", threads.per_lane, I64.constant(tile_points))
    start = binary("add", binary("mul", segment, tile_length), threads.rank)
    # Where a warp's threads exchange items, they all go round as often as its first.
    in_warp = binary("and", threads.index, I64.constant(_WARP - 1))
    start = binary("sub", start, in_warp) if by_outputs else start
    stop = writer.select(are_lanes[0], work.length, _ZERO)
    with writer.loop(start, stop, binary("mul", work.segments, tile_length)) as tiles:
        offsets = [in_warp] if by_outputs else threads.offsets(tile_points)
        points = [
            (column, place, inside, loader.load(coordinates + frame.coordinates(place, kept_rank)))
            for place, inside in _places(writer, tiles.index, offsets, stop)
            for column, coordinates in enumerate(lane_coordinates)
        ]
        if PREFETCH:
            for place, _ in _places(writer, binary("add", tiles.index, tiles.step), offsets, stop):
                loader.prefetch(lane_coordinates[0] + frame.coordinates(place, kept_rank), PREFETCH)
        for column, place, inside, compute in points:
            take = dealer.take if by_outputs else lambda channel, item, at=column: join(channel, at, item)
            compute(reduction.collector(place, inside, take))
        dealer.flush()

    for own in map(I64.constant, range(tile_lanes)):
        for slot in reduction.each(slots):
            states.store(slot, own, threads.merge(states.load(slot, own), WARP_BITS * by_outputs))
    is_first = writer.less(threads.rank, I64.constant(_WARP if by_outputs else 1))
    for number, (lane, is_lane) in enumerate(zip(lanes, are_lanes, strict=True)):
        state_of = functools.partial(states.load, column=I64.constant(number))
        with writer.only_if(binary("and", is_lane, is_first)):
            if not by_outputs:
                reduction.deliver(segment, lane, state_of, writer.store)
                continue
            for slot in reduction.each(slots):
                share = binary("add", binary("mul", slot, I64.constant(_WARP)), in_warp)
                channel = reduction.look_up(dealer.channels(reduction.channel_count), share)
                with writer.only_if(writer.less(channel, I64.constant(reduction.channel_count))):
                    reduction.store_state(segment, channel, lane, state_of(slot), writer.store)
    return writer


def merge_kernel(signature: Signature, channels: Channels) -> FunctionWriter:
    """It treats the items of `ReductionWriter.merged` as lanes, and their segments as points."""
    writer, frame = open_kernel(ENTRY, signature, ())
    reduction = ReductionWriter(writer, frame, signature, channels, 0)
    reducer, threads = reduction.reducer, _Threads(writer, reduction, MERGE_BLOCK_BITS)
    merged = reduction.merged(threads.lanes(register(writer, "ctaid"), 1)[0])
    stop = writer.select(merged.is_item, reduction.work.segments, _ZERO)
    step = writer.binary("mul", threads.per_lane, I64.constant(STATES_MERGED_AT_ONCE))
    with writer.loop(threads.rank, stop, step, reducer.empty()) as tiles:
        places = _places(writer, tiles.index, threads.offsets(STATES_MERGED_AT_ONCE), stop)
        loaded = [(merged.state_in(place), inside) for place, inside in places]
        states = [reducer.choose(inside, one, reducer.empty()) if inside else one for one, inside in loaded]
        tiles.following = reducer.merge(tiles.carried, _pairwise(reducer.merge, states))
    state = threads.merge(tiles.carried)
    with writer.only_if(writer.binary("and", merged.is_item, writer.less(threads.rank, _ONE))):
        merged.deliver(state)
    return writer


def _states_of_thread(writer: FunctionWriter, reduction: ReductionWriter, slots: int, lanes: int) -> States:
    empty = reduction.reducer.empty()
    if (nbytes := WORD * slots * len(empty) * lanes) > _MOST_STATE_BYTES:
        raise UnsupportedError(
            f"a GPU cannot reduce {reduction.channel_count:,} distinct outputs at once along these axes",
            "Compile the outputs as several functions.",
        )
    states = States(writer, reduction.reducer, writer.stack_memory(nbytes), I64.constant(lanes))
    for column in range(lanes):
        for slot in reduction.each(slots):
            states.store(slot, I64.constant(column), empty)
    return states


def _places(
    writer: FunctionWriter, first: Value, offsets: Sequence[Value], stop: Value
) -> list[tuple[Value, Value | None]]:
    """Each with whether it counts, unless that is certain. Past the end, a thread repeats the first."""
    places: list[tuple[Value, Value | None]] = []
    for offset in offsets:
        inside = writer.less(place := writer.binary("add", first, offset), stop)
        places.append((first, None) if offset == _ZERO else (writer.select(inside, place, first), inside))
    return places


def _pairwise(combine: Callable[[Fields, Fields], Fields], items: list[Fields]) -> Fields:
    while len(items) > 1:
        items = [*map(combine, items[::2], items[1::2]), *items[len(items) // 2 * 2 :]]
    return items[0]


def _from_partner(writer: FunctionWriter, fields: Fields, distance: Value) -> Fields:
    """Those of the thread in this warp whose index differs in that bit. The whole warp must call."""
    every_thread, last_thread = I32.constant(-1), I32.constant(_WARP - 1)

    def exchanged(field: Value) -> Value:
        words = writer.cast("bitcast", field, Type("i32", field.type.element_bytes // 4))
        for lane in map(I32.constant, range(words.type.lanes)):
            word = writer.emit(I32, f"extractelement {words}, {lane}")
            word = writer.call(
                I32, "llvm.nvvm.shfl.sync.bfly.i32", [every_thread, word, distance, last_thread]
            )
            words = writer.emit(words.type, f"insertelement {words}, {word}, {lane}")
        return writer.cast("bitcast", words, field.type)

    return list(map(exchanged, fields))


class _Threads:
    """Of one block. A run of bits in a thread's index gives its rank in its lane, and the rest its lane."""

    def __init__(self, writer: FunctionWriter, reduction: ReductionWriter, block_bits: int) -> None:
        self._writer = writer
        self._reducer = reduction.reducer
        self._work = reduction.work
        self._block = 1 << block_bits
        self._shared = writer.shared_memory(WORD * self._block * len(self._reducer.empty()))
        self._first_bit, self._bits = (writer.cast("trunc", word, I32) for word in reduction.work[-2:])
        self.index = register(writer, "tid")
        self._index = writer.cast("trunc", self.index, I32)
        self.per_lane = self._wide(writer.binary("shl", I32.constant(1), self._bits))
        self.rank = self._wide(self._low(writer.binary("lshr", self._index, self._first_bit), self._bits))

    def offsets(self, points: int) -> list[Value]:
        """Of the points that a thread takes at once, which lie apart so that accesses coalesce."""
        return [
            _ZERO,
            *(self._writer.binary("mul", self.per_lane, I64.constant(k)) for k in range(1, points)),
        ]

    def segment_and_lanes(self, count: int) -> tuple[Value, list[Value]]:
        writer = self._writer
        block, blocks = (writer.cast("trunc", register(writer, name), I32) for name in ("ctaid", "nctaid"))
        # A thread with a short lane has no time for a division.
        with writer.only_if(writer.less(_ONE, self._work.segments)) as found:
            groups = writer.binary("udiv", blocks, writer.cast("trunc", self._work.segments, I32))
            segment = writer.binary("udiv", block, groups)
            found += segment, writer.binary("mul", segment, groups)
        return self._wide(found[0]), self.lanes(self._wide(writer.binary("sub", block, found[1])), count)

    def lanes(self, group: Value, count: int) -> list[Value]:
        """This thread's, in the block that has this group of lanes."""
        binary = self._writer.binary
        above = binary("lshr", binary("lshr", self._index, self._first_bit), self._bits)
        own = binary("or", binary("shl", above, self._first_bit), self._low(self._index, self._first_bit))
        pitch = self._wide(binary("lshr", I32.constant(self._block), self._bits))
        first = binary(
            "add", binary("mul", group, binary("mul", pitch, I64.constant(count))), self._wide(own)
        )
        return [binary("add", first, binary("mul", pitch, I64.constant(k))) for k in range(count)]

    def merge(self, state: Fields, skipped_bits: int = 0) -> Fields:
        """Of the lane's threads. The whole block must call."""
        writer, binary = self._writer, self._writer.binary
        shared = States(writer, self._reducer, self._shared, I64.constant(self._block))

        def exchange(in_warp: bool) -> Fields:
            if in_warp:
                return _from_partner(writer, bits.carried, distance)
            shared.store(_ZERO, self.index, bits.carried)
            writer.call(VOID, "llvm.nvvm.barrier0", [])
            other = shared.load(_ZERO, self._wide(binary("xor", self._index, distance)))
            writer.call(VOID, "llvm.nvvm.barrier0", [])
            return other

        start = binary("add", self._first_bit, I32.constant(skipped_bits))
        with writer.loop(start, binary("add", self._first_bit, self._bits), I32.constant(1), state) as bits:
            distance = binary("shl", I32.constant(1), bits.index)
            other = writer.choose(writer.less(bits.index, I32.constant(WARP_BITS)), exchange)
            bits.following = self._reducer.merge(bits.carried, other)
        return bits.carried

    def _low(self, value: Value, bits: Value) -> Value:
        binary = self._writer.binary
        return binary("and", value, binary("sub", binary("shl", I32.constant(1), bits), I32.constant(1)))

    def _wide(self, value: Value) -> Value:
        return self._writer.cast("zext", value, I64)


class _Dealer:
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
        while len(channels) < _WARP and self._waiting and len(self._waiting[-1][0]) == len(channels):
            earlier_channels, earlier = self._waiting.pop()
            is_upper = writer.less(_ZERO, writer.binary("and", self._thread, I64.constant(len(channels))))
            other = _from_partner(writer, choose(is_upper, earlier, item), I32.constant(len(channels)))
            channels, item = (
                earlier_channels + channels,
                self._reducer.join(choose(is_upper, item, earlier), other),
            )
        if len(channels) < _WARP:
            self._waiting.append((channels, item))
        else:
            self._absorb(len(self._dealt) // _WARP, item)
            self._dealt += channels
