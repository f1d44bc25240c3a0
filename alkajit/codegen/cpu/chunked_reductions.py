"""The CPU's reduction kernel that serves any function.

It has an elementwise kernel store a chunk of points in scratch memory, and accumulates them from there in the
order of a compiled reduction. Many outputs are cut into groups, each with its own kernel and tasks.
"""

from typing import Generic, NamedTuple, TypeVar

from alkajit.codegen.abi import WORD, ArgumentReader, Signature
from alkajit.codegen.llvm.values import I64, ONE, POINTER, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reduction import ReductionWriter
from .elementwise import open_kernel
from .reductions import TAPE, Accumulators, OutputRange, emit_tasks, heap_memory, load_outputs, load_words
from .rows import grid_rows
from .vectors import CACHE_LINE, VectorAccess

T = TypeVar("T")


class Group(NamedTuple, Generic[T]):
    """How to compute a group of outputs. The tape holds this and an `OutputRange` for each group."""

    tasks: T  # the same for every group
    kernel: T  # whose one result has a real entry for each part of each output
    tape: T
    # The address of the kernel's argument buffer, where each operand is replaced by the slot that holds it.
    template: T
    operands: T
    template_words: T
    longest_chunk: T
    shortest_chunk: T  # even if the points at hand are fewer, since those that follow come next
    pitch: T  # between the result's entries: at least a vector more than the longest chunk


_GROUP_BYTES = WORD * (len(Group._fields) + len(OutputRange._fields))


def reduce_kernel(signature: Signature, parts: int, lanes: int) -> FunctionWriter:
    """Write the kernel for a range of all groups' tasks.

    `signature` has no operands or results, and two axes: the second is the last of the function's grid.
    """
    writer, args, start, stop = open_kernel(signature, ())
    binary = writer.binary
    (tasks,) = load_words(writer, TAPE, 1)
    with writer.loop(start, stop, ZERO) as run:
        number, first = (binary(opcode, run.index, tasks) for opcode in ("udiv", "urem"))
        run.step = writer.intrinsic("umin", binary("sub", tasks, first), binary("sub", stop, run.index))
        address = writer.advance(TAPE, number, _GROUP_BYTES)
        group: Group[Value] = Group._make(load_words(writer, address, len(Group._fields)))
        outputs = load_outputs(writer, writer.offset(address, I64.constant(WORD * len(group))), parts)
        values_bytes = binary("mul", binary("mul", outputs.length, parts), group.pitch)
        nbytes = binary("add", values_bytes, binary("mul", group.template_words, WORD))
        with heap_memory(args, binary("add", nbytes, CACHE_LINE)) as scratch:
            reduction = ReductionWriter(args, outputs, lanes)
            chunks = _Chunks(args, reduction, group, parts, lanes, scratch, values_bytes)
            emit_tasks(args, reduction, lanes, first, binary("add", first, run.step), chunks.emit_points)
    return writer


class _Chunks:
    """Emits the computing of a group's outputs in chunks, and their accumulation.

    The scratch memory holds the range of points in the present chunk, their values, and the kernel's buffer.
    """

    def __init__(
        self,
        args: ArgumentReader,
        reduction: ReductionWriter,
        group: Group[Value],
        parts: int,
        lanes: int,
        scratch: Value,
        values_bytes: Value,
    ) -> None:
        self._writer = writer = args.writer
        self._args, self._reduction, self._group = args, reduction, group
        self._parts, self._real = parts, Type.of(args.signature.dtype, lanes)
        self._first, self._end = scratch, writer.offset(scratch, I64.constant(WORD))
        self._values = writer.offset(scratch, I64.constant(CACHE_LINE))
        self._buffer = writer.offset(self._values, values_bytes)
        writer.store(self._first, ZERO)
        writer.store(self._end, ZERO)
        template = writer.cast("inttoptr", group.template, POINTER)
        with writer.loop(ZERO, group.template_words, ONE, may_unroll=False) as slots:
            word = writer.load(I64, writer.advance(template, slots.index, WORD))
            is_operand = writer.less(slots.index, group.operands)
            operand = writer.cast("ptrtoint", args.result_address(writer.select(is_operand, word, ZERO)), I64)
            writer.store(
                writer.advance(self._buffer, slots.index, WORD), writer.select(is_operand, operand, word)
            )

    def emit_points(self, start: Value, stop: Value, accumulators: Accumulators) -> None:
        writer, reducer, lanes = self._writer, self._reduction.reducer, self._real.lanes
        with (
            grid_rows(self._args, start, stop) as (row, _),
            writer.loop(ZERO, row.step, I64.constant(lanes)) as column,
        ):
            index = writer.binary("add", row.index, column.index)
            count = writer.intrinsic("umin", writer.binary("sub", row.step, column.index), column.step)
            values = self._computed(index, writer.binary("add", index, count), stop)
            memory = VectorAccess(writer, lanes, column.index, row.step)
            positions, accumulate = accumulators(index, memory)
            for output in self._reduction.each(self._reduction.outputs):
                first = writer.binary("mul", output, self._parts)
                entries = [writer.binary("add", first, part) for part in range(self._parts)]
                number = [
                    writer.load(self._real, writer.advance(values, n, self._group.pitch)) for n in entries
                ]
                accumulate(output, reducer.lift(number, positions))

    def _computed(self, start: Value, end: Value, stop: Value) -> Value:
        """Return the address of these points' values. If the chunk lacks any, compute one towards `stop`."""
        writer, binary, group, size = self._writer, self._writer.binary, self._group, self._real.element_bytes
        is_before = writer.less(start, writer.load(I64, self._first))
        with writer.only_if(binary("or", is_before, writer.less(writer.load(I64, self._end), end))):
            wanted = writer.intrinsic("umax", binary("sub", stop, start), group.shortest_chunk)
            end = binary("add", start, writer.intrinsic("umin", wanted, group.longest_chunk))
            end = writer.intrinsic("umin", end, self._args.count)
            writer.store(self._first, start)
            writer.store(self._end, end)
            result = binary("sub", writer.cast("ptrtoint", self._values, I64), binary("mul", start, size))
            writer.store(writer.advance(self._buffer, group.operands, WORD), result)
            kernel, tape = (writer.cast("inttoptr", word, POINTER) for word in (group.kernel, group.tape))
            writer.emit(VOID, f"call void {kernel.name}({self._buffer}, {start}, {end}, {tape})")
        return writer.advance(self._values, binary("sub", start, writer.load(I64, self._first)), size)
