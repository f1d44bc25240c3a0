"""A GPU's reduction kernels.

A block takes one segment of a few lanes. Each thread folds its share of a lane, and the lane's threads then
combine theirs. How many they are comes with the frame, so one kernel serves every size.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from alkajit.codegen.abi import WORD, ArgumentReader, ReductionStrategy, Signature
from alkajit.codegen.llvm.writer import I64, FunctionWriter, Value
from alkajit.codegen.reducers import Fields
from alkajit.codegen.reduction import Job, ReductionWriter, States
from alkajit.errors import UnsupportedError
from .collectives import WARP, WARP_BITS, Board, Dealer, Threads, pairwise
from .kernels import ENTRY, open_kernel, register
from .points import LIGHT_THREAD_COST, PointLoader, points_per_thread

TILED_STRATEGIES = ReductionStrategy.TILE_PER_BLOCK, ReductionStrategy.TILE_PER_BLOCK_FULL
# Around a loop with more work, LLVM and the assembler fill the registers with what they move out of it.
MOST_MEMORY_BOUND_COST = 40

_BY_LANES = ReductionStrategy.THREAD_PER_ROW, ReductionStrategy.ELEMENTWISE  # a thread has whole lanes
_BLOCK_BITS = 8
_SMALL_BLOCK_BITS = 7  # more of these fit at once, which threads need that soon end or wait on memory
_STATES_MERGED_AT_ONCE = 4
_MOST_POINTS_IN_ONE_PASS = 4
_BYTES_IN_FLIGHT = 32  # of each array
_MOST_ITEMS_AT_ONCE = 16  # more take the registers that the expression needs
# Where a costly expression needs a loop, this leaves room for two blocks, unless it is very long.
_MOST_REGISTERS, _MOST_COST_IN_FEW_REGISTERS = 128, 4096
_MOST_STATE_BYTES = 2**18  # in a thread, half of what CUDA allows
_ZERO, _ONE = I64.constant(0), I64.constant(1)


class Tile(NamedTuple):
    """What one kernel's threads are like."""

    block_bits: int
    lanes: int  # that each takes
    points: int  # of a lane, that each takes at once


def tile(job: Job, strategy: ReductionStrategy) -> Tile:
    if strategy is ReductionStrategy.MERGE:
        return Tile(_BLOCK_BITS, 1, _STATES_MERGED_AT_ONCE)
    if strategy is ReductionStrategy.WARP_TRANSPOSED:
        return Tile(_BLOCK_BITS, 1, 1)
    program, is_one_pass = job.program, strategy in TILED_STRATEGIES
    most = _MOST_POINTS_IN_ONE_PASS if is_one_pass else _BYTES_IN_FLIGHT // job.dtype.itemsize
    points = points_per_thread(
        program, job.loaded_bytes, min(most, _MOST_ITEMS_AT_ONCE // len(program.outputs))
    )
    if strategy in _BY_LANES:
        return Tile(_SMALL_BLOCK_BITS, points, 1)
    is_brief = is_one_pass and program.cost <= LIGHT_THREAD_COST
    return Tile(_SMALL_BLOCK_BITS if is_brief else _BLOCK_BITS, 1, points)


def reduce_kernel(job: Job, signature: Signature) -> FunctionWriter:
    assert signature.reduction
    without_loop = dict.fromkeys(TILED_STRATEGIES, _Kernel.in_one_pass) | {
        ReductionStrategy.ELEMENTWISE: _Kernel.alone
    }
    write = without_loop.get(signature.reduction.strategy)
    is_capped = not write and MOST_MEMORY_BOUND_COST < job.program.cost <= _MOST_COST_IN_FEW_REGISTERS
    writer, frame = open_kernel(ENTRY, signature, job.program.inputs, _MOST_REGISTERS if is_capped else None)
    (write or _Kernel.in_a_loop)(_Kernel(writer, frame, job, signature))
    return writer


def merge_kernel(job: Job, signature: Signature) -> FunctionWriter:
    """It treats the items of `ReductionWriter.merged` as lanes, and their partial states as points."""
    writer, frame = open_kernel(ENTRY, signature, ())
    reduction = ReductionWriter(writer, frame, signature, job.channels, 0)
    reducer, threads = reduction.reducer, Threads(writer, reduction, _BLOCK_BITS)
    segment, group = threads.segment_and_group()
    merged = reduction.merged(*threads.lanes(group, threads.lane_in_block))
    start, step = threads.start_and_step(segment, _STATES_MERGED_AT_ONCE)
    stop = writer.select(merged.is_item, reduction.work.partial_count, _ZERO)
    with writer.loop(start, stop, step, reducer.empty()) as tiles:
        places = _places(writer, tiles.index, threads.offsets(_STATES_MERGED_AT_ONCE), stop)
        loaded = [(merged.state_in(place), inside) for place, inside in places]
        states = [reducer.choose(inside, one, reducer.empty()) if inside else one for one, inside in loaded]
        tiles.following = reducer.merge(tiles.carried, pairwise(reducer.merge, states))
    state = threads.merge(tiles.carried)
    with writer.only_if(writer.binary("and", merged.is_item, writer.less(threads.rank, _ONE))):
        merged.deliver(segment, state)
    return writer


# In a lane, each with whether it counts, unless that is certain.
_Places = Sequence[tuple[Value, Value | None]]
_Take = Callable[[int, int, Fields], object]  # gets a channel, which of the thread's lanes, and an item


class _Kernel:
    """Making it finds the thread's lanes. One of its public methods then writes the rest."""

    def __init__(self, writer: FunctionWriter, frame: ArgumentReader, job: Job, signature: Signature) -> None:
        assert signature.reduction
        self._writer = writer
        self._frame = frame
        _, self._way, self._kept_rank = signature.reduction
        self._reduction = reduction = ReductionWriter(writer, frame, signature, job.channels, 0)
        self._reducer = reduction.reducer
        self._tile = tile(job, self._way)
        self._loader = PointLoader(writer, job.program, signature.dtype, frame)
        self._shares_lanes, is_whole = (
            self._way not in _BY_LANES,
            self._way is ReductionStrategy.TILE_PER_BLOCK_FULL,
        )
        # What the way itself tells spares each thread some arithmetic.
        if not self._shares_lanes:
            reduction.work = reduction.work._replace(segments=_ONE, first_share=_ZERO, second_share=_ZERO)
        elif is_whole:
            bits = I64.constant(self._tile.block_bits)
            reduction.work = reduction.work._replace(lanes=_ONE, first_share=_ZERO, second_share=bits)
        self._threads = threads = Threads(writer, reduction, self._tile.block_bits)
        self._segment, self._group = (
            (register(writer, "ctaid"), _ZERO) if is_whole else threads.segment_and_group()
        )
        lanes = threads.lanes(self._group, threads.lane_in_block, self._tile.lanes)
        self._are_lanes = [writer.less(lane, reduction.work.lanes) for lane in lanes]
        self._lanes = list(map(writer.select, self._are_lanes, lanes, [_ZERO] * len(lanes)))
        self._lane_coordinates = [frame.coordinates(lane, 0, self._kept_rank) for lane in self._lanes]
        self._start, self._step = threads.start_and_step(self._segment, self._tile.points)

    def alone(self) -> None:
        states = self._states(self._reduction.channel_count)

        def take(channel: int, column: int, item: Fields) -> None:
            states.store(I64.constant(channel), I64.constant(column), self._reducer.state_of(item))

        self._compute_once([(_ZERO, None)], take)
        self._deliver(states)

    def in_one_pass(self) -> None:
        """A segment is one tile."""
        writer, reduction, threads = self._writer, self._reduction, self._threads
        board = Board(writer, self._reducer, threads, reduction.channel_count)
        places = [writer.binary("add", self._start, offset) for offset in threads.offsets(self._tile.points)]
        are_inside = [writer.less(place, reduction.work.length) for place in places]
        places = list(map(writer.select, are_inside, places, [_ZERO] * len(places)))
        self._compute_once(
            list(zip(places, are_inside, strict=True)), lambda channel, _, item: board.post(channel, item)
        )
        for number in board.each(reduction.wanted_count()):
            item, in_block, is_first = board.joined(reduction.wanted_channel(number))
            (lane,) = threads.lanes(self._group, in_block)
            with writer.only_if(writer.binary("and", is_first, writer.less(lane, reduction.work.lanes))):
                reduction.store_wanted(number, self._segment, lane, self._reducer.state_of(item))

    def in_a_loop(self) -> None:
        writer, reduction, threads = self._writer, self._reduction, self._threads
        by_outputs, binary = self._way is ReductionStrategy.WARP_TRANSPOSED, writer.binary
        slots = -(-reduction.channel_count // WARP) if by_outputs else reduction.channel_count
        states = self._states(slots)

        def absorb(slot: int, column: int, item: Fields) -> None:
            place = I64.constant(slot), I64.constant(column)
            states.store(*place, self._reducer.absorb(states.load(*place), item))

        dealer = Dealer(writer, self._reducer, threads.index, lambda slot, item: absorb(slot, 0, item))
        # Where a warp's threads exchange items, they all go round as often as its first.
        in_warp = binary("and", threads.index, I64.constant(WARP - 1))
        start = binary("sub", self._start, in_warp) if by_outputs else self._start
        stop = writer.select(self._are_lanes[0], reduction.work.length, _ZERO)
        with writer.loop(start, stop, self._step) as tiles:
            offsets = [in_warp] if by_outputs else threads.offsets(self._tile.points)
            take = (lambda channel, _, item: dealer.take(channel, item)) if by_outputs else absorb
            self._compute(_places(writer, tiles.index, offsets, stop), take)
            dealer.flush()
        for slot in reduction.each(slots) if self._shares_lanes else ():
            states.store(slot, _ZERO, threads.merge(states.load(slot, _ZERO), WARP_BITS * by_outputs))
        if not by_outputs:
            self._deliver(states)
            return
        with writer.only_if(binary("and", self._are_lanes[0], writer.less(threads.rank, I64.constant(WARP)))):
            for slot in reduction.each(slots):
                share = binary("add", binary("mul", slot, I64.constant(WARP)), in_warp)
                channel = reduction.look_up(dealer.channels(reduction.channel_count), share)
                with writer.only_if(writer.less(channel, I64.constant(reduction.channel_count))):
                    state = states.load(slot, _ZERO)
                    reduction.store_state(self._segment, channel, self._lanes[0], state, writer.store)

    def _compute_once(self, places: _Places, take: _Take) -> None:
        """Outside a loop, only a branch keeps invariant loads behind the wait for the kernel before."""
        if self._loader.loads_at_once:
            self._compute(places, take)
            return
        with self._writer.only_if(self._writer.less(_ZERO, self._reduction.work.length)):  # always taken
            self._compute(places, take)

    def _compute(self, places: _Places, take: _Take) -> None:
        """`take` gets the items of all these places in a lane, joined."""
        frame, waiting = self._frame, defaultdict[tuple[int, int], list[Fields]](list)

        def join(column: int, channel: int, item: Fields) -> None:
            (items := waiting[channel, column]).append(item)
            if len(items) == len(places):
                take(channel, column, pairwise(self._reducer.join, items))

        points = [(place, inside, column) for place, inside in places for column in range(len(self._lanes))]
        compute = self._loader.load(
            [
                self._loader.at(self._lane_coordinates[column] + frame.coordinates(place, self._kept_rank))
                for place, _, column in points
            ]
        )
        collector = self._reduction.collector
        compute(
            [collector(place, inside, functools.partial(join, column)) for place, inside, column in points]
        )

    def _states(self, slots: int) -> States:
        """The thread's own, empty: a column for each of its lanes."""
        writer, empty, lanes = self._writer, self._reducer.empty(), len(self._lanes)
        if (nbytes := WORD * slots * len(empty) * lanes) > _MOST_STATE_BYTES:
            raise UnsupportedError(
                f"a GPU cannot reduce {self._reduction.channel_count:,} distinct outputs along these axes",
                "Compile the outputs as several functions.",
            )
        states = States(writer, empty, writer.stack_memory(nbytes), I64.constant(lanes))
        for column in range(lanes):
            for slot in self._reduction.each(slots):
                states.store(slot, I64.constant(column), empty)
        return states

    def _deliver(self, states: States) -> None:
        writer = self._writer
        is_first = writer.less(self._threads.rank, _ONE)
        for column, (lane, is_lane) in enumerate(zip(self._lanes, self._are_lanes, strict=True)):
            state_of = functools.partial(states.load, column=I64.constant(column))
            with writer.only_if(writer.binary("and", is_lane, is_first)):
                self._reduction.deliver(self._segment, lane, state_of, writer.store)


def _places(writer: FunctionWriter, first: Value, offsets: Sequence[Value], stop: Value) -> _Places:
    """Past the end, a thread repeats the first."""
    places: list[tuple[Value, Value | None]] = []
    for offset in offsets:
        inside = writer.less(place := writer.binary("add", first, offset), stop)
        places.append((first, None) if offset == _ZERO else (writer.select(inside, place, first), inside))
    return places
