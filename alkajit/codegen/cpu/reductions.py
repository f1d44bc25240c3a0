"""The CPU's reduction kernels. Each works through a range of tasks: a segment of one lane, or of a few."""

from collections.abc import Iterator
from contextlib import contextmanager

from alkajit.codegen.abi import WORD, ArgumentReader, ReductionStrategy, Signature
from alkajit.codegen.body import Store
from alkajit.codegen.llvm.writer import I64, POINTER, VOID, FunctionWriter, Value
from alkajit.codegen.reducers import Fields
from alkajit.codegen.reduction import Channels, ReductionWriter, States
from alkajit.ir import Program
from .elementwise import PointLoops, VectorAccess, open_kernel, vector_lanes
from .host import Host

CACHE_LINE = 64
_ZERO, _ONE = I64.constant(0), I64.constant(1)


def reduce_kernel(program: Program, signature: Signature, channels: Channels, host: Host) -> FunctionWriter:
    """Behind its frame comes the address of a word, which it sets to 1 if there is no memory for its work."""
    assert signature.reduction
    writer, frame, start, stop = open_kernel(signature, program.inputs)
    vector, is_across = (
        vector_lanes(host, signature.dtype),
        signature.reduction.strategy is ReductionStrategy.THREAD_PER_ROW,
    )
    reduction = ReductionWriter(writer, frame, signature, channels, vector)
    reducer, work, binary = reduction.reducer, reduction.work, writer.binary
    *_, task_lanes, segment_length = work
    loops = PointLoops(writer, program, signature.dtype, frame, host)

    def end_of(first: Value, most: Value, limit: Value) -> Value:
        return writer.call(I64, "llvm.umin.i64", [binary("add", first, most), limit])

    def absorb(channel: int, column: Value, item: Fields) -> None:
        state = states.load(I64.constant(channel), column)
        states.store(I64.constant(channel), column, reducer.absorb(state, item))

    def along() -> None:
        origin = binary("mul", first_lane, work.length)

        def storer(index: Value, memory: VectorAccess) -> Store:
            places = binary("add", writer.splat(binary("sub", index, origin), vector), memory.lane_numbers)
            active = memory.mask(whole=False)
            return reduction.collector(places, active, lambda channel, item: absorb(channel, _ZERO, item))

        loops.emit(binary("add", origin, first_place), binary("add", origin, end_place), storer)
        for channel in reduction.each(reduction.channel_count):
            state = states.load(channel, _ZERO)
            for bit in reversed(range(vector.bit_length() - 1)):
                partners = [lane ^ 1 << bit for lane in range(vector)]
                state = reducer.merge(state, [writer.shuffle(field, field, partners) for field in state])
            states.store(channel, _ZERO, state)

    def across() -> None:
        with writer.loop(first_place, end_place, _ONE) as place:
            origin = binary("add", binary("mul", place.index, work.lanes), first_lane)
            places = writer.splat(place.index, vector)

            def storer(index: Value, memory: VectorAccess) -> Store:
                column, active = binary("sub", index, origin), memory.mask(whole=False)
                return reduction.collector(
                    places, active, lambda channel, item: absorb(channel, column, item)
                )

            loops.emit(origin, binary("add", origin, lane_count), storer)

    # A row of points may end inside a vector, so the last vector of states may start at any lane.
    width = binary("add", task_lanes, I64.constant(vector)) if is_across else I64.constant(vector)
    row_count = reduction.channel_count * len(reducer.empty())
    with _heap_memory(writer, binary("mul", width, I64.constant(WORD * row_count)), frame) as address:
        states = States(writer, reducer.empty(), address, width)
        with writer.loop(start, stop, _ONE) as task:
            group, segment = (binary(opcode, task.index, work.segments) for opcode in ("udiv", "urem"))
            first_lane, first_place = binary("mul", group, task_lanes), binary("mul", segment, segment_length)
            lane_count = binary("sub", end_of(first_lane, task_lanes, work.lanes), first_lane)
            end_place = end_of(first_place, segment_length, work.length)
            with writer.loop(_ZERO, width, I64.constant(vector)) as columns:
                for channel in reduction.each(reduction.channel_count):
                    states.store(channel, columns.index, reducer.empty())
            (across if is_across else along)()
            with writer.loop(_ZERO, lane_count, I64.constant(vector)) as columns:
                put = VectorAccess(writer, vector, columns.index, lane_count).store
                lane = binary("add", first_lane, columns.index)
                reduction.deliver(segment, lane, lambda channel: states.load(channel, columns.index), put)
    return writer


def merge_kernel(signature: Signature, channels: Channels) -> FunctionWriter:
    """Its tasks are the items of `ReductionWriter.merged`."""
    writer, frame, start, stop = open_kernel(signature, ())
    reduction = ReductionWriter(writer, frame, signature, channels, 0)
    with writer.loop(start, stop, _ONE) as item:
        merged = reduction.merged(item.index)
        with writer.loop(_ONE, reduction.work.partial_count, _ONE, merged.state_in(_ZERO)) as segments:
            segments.following = reduction.reducer.merge(segments.carried, merged.state_in(segments.index))
        merged.deliver(_ZERO, segments.carried)
    return writer


@contextmanager
def _heap_memory(writer: FunctionWriter, nbytes: Value, frame: ArgumentReader) -> Iterator[Value]:
    """The states of thousands of outputs would not fit on a thread's stack. Without it, nothing is run."""
    block = writer.call(POINTER, "malloc", [writer.binary("add", nbytes, I64.constant(CACHE_LINE))])
    address = writer.cast("ptrtoint", block, I64)
    with writer.only_if(writer.less(address, _ONE)):
        writer.emit(VOID, f"store atomic {_ONE}, {frame.address_behind()} monotonic, align {WORD}")
    with writer.only_if(writer.less(_ZERO, address)):
        below = writer.binary("sub", _ZERO, address)
        yield writer.offset(block, writer.binary("and", below, I64.constant(CACHE_LINE - 1)))
        writer.call(VOID, "free", [block])
