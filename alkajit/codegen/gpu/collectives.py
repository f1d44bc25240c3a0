"""How the threads of a GPU block divide reduction rows among them, and combine their partial results."""

import functools
from collections.abc import Callable, Iterator

from alkajit.codegen.abi import WORD, GpuSplit
from alkajit.codegen.llvm.values import I32, I64, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx.nvptx import BARRIER, SHUFFLE, WARP_BARRIER
from alkajit.codegen.reducers import Fields, pairwise
from alkajit.codegen.reduction import FieldArrays, ReductionWriter
from .kernels import special_register

WARP_BITS = 5
WARP = 1 << WARP_BITS
ALL_LANES = I32.constant(-1)


class BlockLayout:
    """Assigns a block's threads to reduction rows. A thread's rank in its row is a bit field of its index."""

    def __init__(self, writer: FunctionWriter, reduction: ReductionWriter, block_bits: int) -> None:
        self.writer = writer
        self.reducer = reduction.reducer
        self.block_bits = block_bits
        self._segments = reduction.sizes.segments
        self.split = shift, bits = GpuSplit(*map(self.narrow, reduction.sizes.split))
        self.index = special_register(writer, "tid")
        self._index, binary = self.narrow(self.index), writer.binary
        self._threads_per_row = self.widen(binary("shl", I32.constant(1), bits))
        upper = binary("lshr", self._index, shift)
        self.rank = self.widen(_low_bits(writer, upper, bits))
        above = binary("shl", binary("lshr", upper, bits), shift)
        self.row_in_block = self.widen(binary("or", above, _low_bits(writer, self._index, shift)))

    def offsets(self, points: int) -> list[Value]:
        """Return the offsets along its row of a thread's points in one tile, spaced for coalescing."""
        return [ZERO, *(self.writer.binary("mul", self._threads_per_row, k) for k in range(1, points))]

    def segment_and_group(self) -> tuple[Value, Value]:
        """Compute which segment and group of rows this block takes. Adjacent blocks get adjacent memory."""
        writer, binary, zero = self.writer, self.writer.binary, I32.constant(0)
        block, blocks = (self.narrow(special_register(writer, name)) for name in ("ctaid", "nctaid"))
        segments = self.narrow(self._segments)
        has_segments = writer.less(I32.constant(1), segments)

        def side(has_both: bool) -> list[Value]:
            if has_both:
                is_strided = writer.less(zero, self.split.lane_shift)
                run = writer.select(is_strided, binary("udiv", blocks, segments), segments)
                outer, inner = (binary(opcode, block, run) for opcode in ("udiv", "urem"))
                return [writer.select(is_strided, outer, inner), writer.select(is_strided, inner, outer)]
            # A thread with few points cannot afford a division.
            return [writer.select(has_segments, block, zero), writer.select(has_segments, zero, block)]

        has_both = binary("and", has_segments, writer.less(segments, blocks))
        segment, group = map(self.widen, writer.if_else(has_both, side))
        return segment, group

    def start_and_step(self, segment: Value, points: int) -> tuple[Value, Value]:
        """Return the start and step of this thread's loop along its row. Tiles go to segments cyclically."""
        binary = self.writer.binary
        tile = binary("mul", self._threads_per_row, points)
        return binary("add", binary("mul", segment, tile), self.rank), binary("mul", self._segments, tile)

    def rows(self, group: Value, row_in_block: Value, count: int = 1) -> list[Value]:
        """Return the indices of the `count` rows that a thread reduces, given its block's row group."""
        binary = self.writer.binary
        pitch = self.widen(binary("lshr", I32.constant(1 << self.block_bits), self.split.lane_bits))
        first = binary("add", binary("mul", group, binary("mul", pitch, count)), row_in_block)
        return [binary("add", first, binary("mul", pitch, k)) for k in range(count)]

    def merge(self, acc: Fields, skipped_bits: int = 0) -> Fields:
        """Merge the accumulators of a row's threads, by a butterfly all-reduce. The whole block must call."""
        writer, binary, shared = self.writer, self.writer.binary, self._shared_accumulators

        def exchange(in_warp: bool) -> Fields:
            if in_warp:
                return _shuffle_xor(writer, bits.carried, distance)
            shared.store(ZERO, self.index, bits.carried)
            writer.call(VOID, BARRIER, [])
            other = shared.load(ZERO, self.widen(binary("xor", self._index, distance)))
            writer.call(VOID, BARRIER, [])
            return other

        start = binary("add", self.split.lane_shift, skipped_bits)
        with writer.loop(start, binary("add", *self.split), I32.constant(1), acc) as bits:
            distance = binary("shl", I32.constant(1), bits.index)
            other = writer.if_else(writer.less(bits.index, WARP_BITS), exchange)
            bits.next = self.reducer.merge(bits.carried, other)
        return bits.carried

    def shared_arrays(self, fields: Fields, outputs: int) -> FieldArrays:
        """Allocate shared memory for these fields of each output, with an element for each thread."""
        memory = self.writer.shared_memory(WORD * len(fields) * outputs << self.block_bits)
        return FieldArrays(self.writer, fields, memory, I64.constant(1 << self.block_bits))

    @functools.cached_property
    def _shared_accumulators(self) -> FieldArrays:
        return self.shared_arrays(self.reducer.empty(), 1)

    def narrow(self, value: Value) -> Value:
        return self.writer.cast("trunc", value, I32)

    def widen(self, value: Value) -> Value:
        return self.writer.cast("zext", value, I64)


class SharedMemoryReduce:
    """A block-wide reduction through shared memory, in which each output is reduced by a single warp.

    An output's array has one 32-element slice per warp. A row occupies the same elements of every slice.
    """

    def __init__(self, block: BlockLayout, outputs: int) -> None:
        self._block = block
        self._arrays = block.shared_arrays(block.reducer.identity(), outputs)
        self._warps, binary = 1 << block.block_bits - WARP_BITS, block.writer.binary
        self._bits_in_slice = bits = binary("sub", block.split.lane_bits, block.block_bits - WARP_BITS)
        rank, row, index = map(block.narrow, (block.rank, block.row_in_block, block.index))
        slice_start = binary("shl", binary("lshr", rank, bits), WARP_BITS)
        in_slice = binary("or", binary("shl", row, bits), _low_bits(block.writer, rank, bits))
        self._element = block.widen(binary("or", slice_start, in_slice))
        self._lane = binary("and", index, WARP - 1)

    def store(self, output: int, partial: Fields) -> None:
        self._arrays.store(I64.constant(output), self._element, partial)

    def each(self, count: Value) -> Iterator[Value]:
        """Emit a barrier and a loop that divides `range(count)` among the warps. Yield the loop's index."""
        (writer := self._block.writer).call(VOID, BARRIER, [])
        warp = writer.binary("lshr", self._block.index, WARP_BITS)
        with writer.loop(warp, count, I64.constant(self._warps)) as loop:
            yield loop.index

    def join(self, output: Value) -> tuple[Fields, Value, Value]:
        """Reduce all the block's partial results for one output, using the current warp.

        Return the result for this lane's row, that row's index in the block, and whether the lane leads it.
        """
        writer, reducer, bits = self._block.writer, self._block.reducer, self._bits_in_slice
        lane = self._block.widen(self._lane)
        elements = [writer.binary("add", lane, warp * WARP) for warp in range(self._warps)]
        partial = pairwise(reducer.join, [self._arrays.load(output, element) for element in elements])
        for bit in range(WARP_BITS):  # unrolled, since the block holds its registers until this ends
            wider = reducer.join(partial, _shuffle_xor(writer, partial, I32.constant(1 << bit)))
            partial = reducer.select(writer.less(I32.constant(bit), bits), wider, partial)
        row = self._block.widen(writer.binary("lshr", self._lane, bits))
        return partial, row, writer.less(_low_bits(writer, self._lane, bits), 1)


class WarpReduceScatter:
    """A warp-level reduce-scatter: each lane ends with the warp's partial result for a different output.

    It uses recursive halving, so 32 outputs take 31 shuffles, and one accumulator per lane.
    """

    def __init__(self, block: BlockLayout, accumulate: Callable[[int, Fields], None]) -> None:
        self._block = block
        self._accumulate = accumulate  # takes a slot, which serves 32 outputs, and this lane's partial
        # Each partial, with the output that it holds in each of a run of lanes. Longer runs come first.
        self._pending: list[tuple[list[int | None], Fields]] = []
        self.outputs: list[int | None] = []  # by slot and then by lane; None for an idle lane

    def push(self, outputs: list[int | None], partial: Fields) -> None:
        """Queue a partial result whose lanes cycle through `outputs`, and combine those of equal length."""
        writer, select, join = self._block.writer, self._block.reducer.select, self._block.reducer.join
        while len(outputs) < WARP and self._pending and len(self._pending[-1][0]) == len(outputs):
            earlier_outputs, earlier = self._pending.pop()
            is_upper = writer.less(ZERO, writer.binary("and", self._block.index, len(outputs)))
            other = _shuffle_xor(writer, select(is_upper, earlier, partial), I32.constant(len(outputs)))
            outputs, partial = earlier_outputs + outputs, join(select(is_upper, partial, earlier), other)
        if len(outputs) < WARP:
            self._pending.append((outputs, partial))
        else:
            self._accumulate(len(self.outputs) // WARP, partial)
            self.outputs += outputs

    def flush(self) -> None:
        while self._pending:
            outputs, partial = self._pending.pop()
            other = _shuffle_xor(self._block.writer, partial, I32.constant(len(outputs)))
            self.push(outputs + [None] * len(outputs), self._block.reducer.join(partial, other))


class SharedMemoryTranspose:
    """The first steps of a `WarpReduceScatter`, taken through shared memory for `GROUP` outputs at a time.

    A float64 output then takes a store and a load, instead of two shuffles and four selects.
    """

    GROUP = 8
    _PITCH = WARP + 1  # an odd number of words avoids bank conflicts

    def __init__(self, block: BlockLayout, scatter: WarpReduceScatter) -> None:
        self._block, self._scatter = block, scatter
        writer, binary = block.writer, block.writer.binary
        memory = writer.shared_memory(self.shared_bytes(block.block_bits))
        own = writer.advance(memory, binary("lshr", block.index, WARP_BITS), self.shared_bytes(WARP_BITS))
        self._cells = FieldArrays(writer, block.reducer.identity(), own, I64.constant(self._PITCH))
        self._lane = binary("and", block.index, WARP - 1)
        self._waiting: list[int] = []

    @classmethod
    def shared_bytes(cls, block_bits: int) -> int:
        return WORD * cls.GROUP * cls._PITCH << block_bits - WARP_BITS

    def push(self, output: int, partial: Fields) -> None:
        self._cells.store(I64.constant(len(self._waiting)), self._lane, partial)
        self._waiting.append(output)
        if len(self._waiting) == self.GROUP:
            self.flush()

    def flush(self) -> None:
        """Have each lane join one output's values for `GROUP` points. Lanes past the last output are idle."""
        if not self._waiting:
            return
        writer, binary, group = self._block.writer, self._block.writer.binary, self.GROUP
        row, first = binary("and", self._lane, group - 1), binary("and", self._lane, WARP - group)
        writer.call(VOID, WARP_BARRIER, [ALL_LANES])
        partials = [self._cells.load(row, binary("add", first, k)) for k in range(group)]
        writer.call(VOID, WARP_BARRIER, [ALL_LANES])
        idle = [None] * (group - len(self._waiting))
        self._scatter.push([*self._waiting, *idle], pairwise(self._block.reducer.join, partials))
        self._waiting = []


def _shuffle_xor(writer: FunctionWriter, fields: Fields, distance: Value) -> Fields:
    """Fetch the fields of the lane whose index is this lane's xor `distance`. The whole warp must call."""
    return [shuffle(writer, SHUFFLE, field, distance) for field in fields]


def shuffle(writer: FunctionWriter, intrinsic: str, value: Value, lane: Value) -> Value:
    """Fetch another lane's value by one of NVVM's shuffles, 32 bits at a time. The whole warp must call."""
    words = writer.cast("bitcast", value, Type("i32", value.type.element_bytes // 4))
    for k in range(words.type.lanes):
        word = writer.call(I32, intrinsic, [ALL_LANES, writer.lane(words, k), lane, I32.constant(WARP - 1)])
        words = writer.emit(words.type, f"insertelement {words}, {word}, i32 {k}")
    return writer.cast("bitcast", words, value.type)


def _low_bits(writer: FunctionWriter, value: Value, count: Value) -> Value:
    return writer.binary("and", value, writer.binary("sub", writer.binary("shl", I32.constant(1), count), 1))
