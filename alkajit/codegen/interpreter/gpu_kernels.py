"""The kernels of the GPU's interpreter: one that stores each point's results, and one for each reduction.

Their parameter has a fixed size. It begins with the argument buffer and the image, if those fit, and ends
with a `Header`. The image holds the accesses, the tapes' code and a directory of `TapeEntry`s.
A block takes one task after another: a tape, and some points for it.

Each comes in two versions. Most tapes need only the common instructions, which take a third as long to build.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from alkajit.codegen.abi import WORD, ArgumentReader, ReductionStrategy, ReductionType, Signature
from alkajit.codegen.gpu.collectives import WARP, WARP_BITS, BlockLayout
from alkajit.codegen.gpu.kernels import BLOCK, ENTRY, special_register, thread_index
from alkajit.codegen.llvm.values import GLOBAL, I32, I64, ONE, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx.nvptx import SMALL_PARAMETER
from alkajit.codegen.reducers import Fields, pairwise
from alkajit.codegen.reduction import LoadedOutputs, ReductionWriter
from .gpu_code import forms
from .gpu_loop import POINTS, REGISTER_BYTES, Column, DispatchLoop, RegisterFile
from .gpu_memory import GENERIC, Arrays, ArrayWriter, Points, load_word

T = TypeVar("T")

PARAMETER_BYTES = SMALL_PARAMETER
# With the frames of the functions that the kernel calls, these fit the 1 KiB of stack that the driver has
# reserved for each thread. For more, it would wait for the whole GPU and reserve that for all.
LOCAL_REGISTERS = 20
MAX_REGISTERS = 72  # of the hardware. Uncapped, rare functions would halve the occupancy.


class Header(NamedTuple, Generic[T]):
    """The last words of the parameter. An address below `PARAMETER_BYTES` is an offset in the parameter."""

    buffer: T
    image: T
    scratch: T  # for the registers of all threads, or 0 if they are local
    registers: T
    pitch: T  # the bytes between two of a thread's registers
    accesses: T  # an offset in the image, as is the next
    directory: T
    tapes: T
    tasks_per_tape: T
    call_slots: T
    rank: T


class TapeEntry(NamedTuple, Generic[T]):
    """Where a tape's code lies in the image. The other words serve a reduction, as in `LoadedOutputs`."""

    start: T
    stop: T
    output: T
    entry_count: T
    entries: T  # an offset in the image


HEADER_OFFSET = PARAMETER_BYTES - WORD * len(Header._fields)


class _Kernel:
    """Writes what the kernels have in common."""

    def __init__(self, dtype: np.dtype[Any], is_complete: bool) -> None:
        parameter = f'ptr byval([{PARAMETER_BYTES // WORD} x i64]) align 16 "nvvm.grid_constant"'
        limit = f'"nvvm.maxnreg"="{MAX_REGISTERS}"'
        self.writer = writer = FunctionWriter(f"ptx_kernel void @{ENTRY}({parameter} %frame) {limit}")
        self.dtype = dtype
        self._forms = forms(dtype, is_complete)
        self._frame = writer.parameter(GENERIC, "%frame")
        slots = range(HEADER_OFFSET // WORD, PARAMETER_BYTES // WORD)
        self.header = header = Header(*(load_word(writer, self._frame, slot) for slot in slots))
        self.buffer, self.image = self._pointer(header.buffer), self._pointer(header.image)
        extents = writer.advance(self.buffer, header.call_slots, WORD)
        self.arrays = Arrays(self.buffer, writer.offset(self.image, header.accesses), extents, header.rank)
        self.threads, self.thread = special_register(writer, "ntid"), special_register(writer, "tid")
        self.tile = writer.binary("mul", self.threads, POINTS)
        self._file = self._register_file()

    def tasks(self) -> Iterator[tuple[TapeEntry[Value], Value]]:
        """Emit the loop over the block's tasks. Yield the tape, and the task's number among its own."""
        writer, binary, header = self.writer, self.writer.binary, self.header
        block, blocks = special_register(writer, "ctaid"), special_register(writer, "nctaid")
        with writer.loop(block, binary("mul", header.tapes, header.tasks_per_tape), blocks) as tasks:
            tape, task = (binary(opcode, tasks.index, header.tasks_per_tape) for opcode in ("udiv", "urem"))
            fields = len(TapeEntry._fields)
            entry = writer.advance(writer.offset(self.image, header.directory), tape, WORD * fields)
            yield TapeEntry(*(load_word(writer, entry, field) for field in range(fields))), task

    def points(self, first: Value, stop: Value) -> Points:
        """Return the thread's points of the tile that begins at `first`, which is below `stop`."""
        writer, binary = self.writer, self.writer.binary
        left = writer.intrinsic("umin", binary("sub", stop, first), self.tile)
        left, thread, threads = (writer.cast("trunc", one, I32) for one in (left, self.thread, self.threads))
        distances = [binary("add", thread, binary("mul", threads, k)) for k in range(POINTS)]
        are_inside = [writer.less(distance, left) for distance in distances]
        return Points(
            first, list(map(writer.select, are_inside, distances, [I32.constant(0)] * POINTS)), are_inside
        )

    def run(
        self, tape: TapeEntry[Value], points: Points, store: Callable[[ArrayWriter, Value, Column], Column]
    ) -> Column:
        loop = DispatchLoop(self.writer, self.dtype, self.image, self.arrays, self._file, points, store)
        return loop.emit(
            self._forms, *(self.writer.cast("trunc", offset, I32) for offset in (tape.start, tape.stop))
        )

    def _pointer(self, address: Value) -> Value:
        writer = self.writer
        is_inline = writer.less(address, PARAMETER_BYTES)
        inline = writer.offset(self._frame, address)
        return writer.select(is_inline, inline, writer.cast("inttoptr", address, GENERIC))

    def _register_file(self) -> RegisterFile:
        """Find the thread's registers. In scratch memory, those of a warp's threads lie side by side."""
        writer, binary, header = self.writer, self.writer.binary, self.header
        local = Value(GENERIC, writer.stack_memory(REGISTER_BYTES * LOCAL_REGISTERS, align=16).name)
        warp, lane = binary("lshr", thread_index(writer), WARP_BITS), binary("and", self.thread, WARP - 1)
        first = binary("add", binary("mul", warp, binary("mul", header.registers, WARP)), lane)
        scratch = writer.advance(writer.cast("inttoptr", header.scratch, GENERIC), first, REGISTER_BYTES)
        is_local = writer.less(header.scratch, 1)
        return RegisterFile(writer.select(is_local, local, scratch), writer.cast("trunc", header.pitch, I32))


def map_kernel(dtype: np.dtype[Any], is_complete: bool) -> FunctionWriter:
    """Write the kernel that stores the results of every point. A task is one tile of the points."""
    kernel = _Kernel(dtype, is_complete)
    writer = kernel.writer

    def store(arrays: ArrayWriter, access: Value, values: Column) -> Column:
        addresses = arrays.output_addresses(access, points)
        for address, value, is_inside in zip(addresses, values, points.are_inside, strict=True):
            with writer.only_if(is_inside):
                writer.store(
                    address, value if value.type.is_float else writer.cast("zext", value, Type("i8"))
                )
        return values

    for tape, task in kernel.tasks():
        count = load_word(writer, kernel.arrays.extents, 0)
        points = kernel.points(writer.binary("mul", task, kernel.tile), count)
        kernel.run(tape, points, store)
    return writer


def reduce_kernel(dtype: np.dtype[Any], is_complete: bool, name: str, parts: int) -> FunctionWriter:
    """Write the kernel in which each tape computes one distinct output. A task is one segment of a row.

    Given accumulators to merge, it reduces those instead.
    """
    kernel = _Kernel(dtype, is_complete)
    writer, binary = kernel.writer, kernel.writer.binary
    signature = Signature(dtype, 1, (), (), ReductionType(name, ReductionStrategy.STRIDED_LOOP, 1))
    # With no operands or results in the signature, its sizes come first.
    sizes_slot = binary("sub", kernel.header.call_slots, signature.call_slots)
    args, at_sizes = (
        ArgumentReader(writer, writer.advance(kernel.buffer, slot, WORD), signature, (), GLOBAL)
        for slot in (ZERO, sizes_slot)
    )
    for tape, task in kernel.tasks():
        entries = writer.offset(kernel.image, tape.entries)
        outputs = LoadedOutputs(parts, tape.output, ONE, kernel.header.tapes, tape.entry_count, entries)
        reduction = ReductionWriter(args, outputs, 0)
        reduction.sizes = at_sizes.reduction_sizes()
        _Segment(kernel, reduction, task, parts).reduce(tape)
    return writer


class _Segment:
    """Writes a block's reduction of one segment of a row. Tiles go to segments cyclically."""

    def __init__(self, kernel: _Kernel, reduction: ReductionWriter, task: Value, parts: int) -> None:
        self._writer = writer = kernel.writer
        self._kernel = kernel
        self._reduction = reduction
        self._row, self._segment = (
            writer.binary(name, task, reduction.sizes.segments) for name in ("udiv", "urem")
        )
        self._parts = parts

    def reduce(self, tape: TapeEntry[Value]) -> None:
        writer, reduction = self._writer, self._reduction
        is_merge = writer.less(ZERO, reduction.sizes.merge_count)
        acc = writer.if_else(is_merge, lambda merges: self._merged() if merges else self._accumulated(tape))
        acc = BlockLayout(writer, reduction, BLOCK.bit_length() - 1).merge(acc)
        with writer.only_if(writer.less(self._kernel.thread, 1)):
            reduction.store_row(self._segment, self._row, lambda _: acc, writer.store)

    def _merged(self) -> Fields:
        kernel, reduction = self._kernel, self._reduction
        load, reducer = reduction.merge_task(self._row).load, reduction.reducer
        count = reduction.sizes.merge_count
        with self._writer.loop(
            kernel.thread, count, kernel.threads, reducer.empty(), may_unroll=False
        ) as loop:
            loop.next = reducer.merge(loop.carried, load(loop.index))
        return loop.carried

    def _accumulated(self, tape: TapeEntry[Value]) -> Fields:
        writer, binary, kernel = self._writer, self._writer.binary, self._kernel
        reducer, sizes = self._reduction.reducer, self._reduction.sizes
        first = binary("mul", self._row, sizes.row_length)
        start = binary("add", first, binary("mul", self._segment, kernel.tile))
        stop, step = binary("add", first, sizes.row_length), binary("mul", sizes.segments, kernel.tile)
        with writer.loop(start, stop, step, reducer.empty(), may_unroll=False) as tiles:
            points, partials = kernel.points(tiles.index, stop), []
            parts = self._computed(tape, points)
            for index, is_inside, *number in zip(
                points.indices(writer), points.are_inside, *parts, strict=True
            ):
                partial = reducer.lift(number, binary("sub", index, first))
                partials.append(reducer.select(is_inside, partial, reducer.identity()))
            tiles.next = reducer.accumulate(tiles.carried, pairwise(reducer.join, partials))
        return tiles.carried

    def _computed(self, tape: TapeEntry[Value], points: Points) -> list[Column]:
        """Run the tape, and return its output's parts. A single one ends in the accumulator."""
        writer, real = self._writer, Type.of(self._kernel.dtype)

        def as_reals(values: Column) -> Column:
            cast = (
                writer.with_element if values[0].type.is_float else functools.partial(writer.cast, "uitofp")
            )
            return [cast(value, real) for value in values]

        if self._parts == 1:
            return [self._kernel.run(tape, points, lambda _, __, values: as_reals(values))]
        memory, column = writer.stack_memory(2 * REGISTER_BYTES, "parts"), Type(real.element, POINTS)
        addresses = [memory, writer.offset(memory, I64.constant(REGISTER_BYTES))]

        def store(arrays: ArrayWriter, access: Value, values: Column) -> Column:
            writer.store(
                writer.select(arrays.is_imaginary(access), *addresses[::-1]), writer.vector(as_reals(values))
            )
            return values

        writer.store(addresses[1], column.constant(0))  # a real output stores no imaginary part
        self._kernel.run(tape, points, store)
        parts = [writer.load(column, address, align=WORD) for address in addresses]
        return [[writer.lane(part, k) for k in range(POINTS)] for part in parts]
