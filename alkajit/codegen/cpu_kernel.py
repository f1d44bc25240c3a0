"""The loops that surround the body on the CPU: over rows, and over vectors within a row."""

from collections.abc import Sequence

from ..ir import Program
from .body import Body, Dialect, Table
from .frame import Array, Frame, Signature, Step
from .host import Host
from .results import ResultWriter
from .schedule import schedule
from .writer import I64, POINTER, VOID, FunctionWriter, Type, Value

ENTRY = "alkajit_map"
# Independent registers hide each other's latency.
_REGISTERS_IN_FLIGHT = 2


def map_kernel(program: Program, signature: Signature, host: Host) -> FunctionWriter:
    """`alkajit_map(frame, start, stop)` computes that range of points."""
    lanes = _REGISTERS_IN_FLIGHT * host.vector_bytes // signature.dtype.itemsize
    writer = FunctionWriter(f"void @{ENTRY}(ptr %frame, i64 %start, i64 %stop)")
    frame = Frame(writer, Value(POINTER, "%frame"), signature, program.inputs, POINTER)
    moving = {number: array for number, array in frame.arrays.items() if array.type.step is not Step.NONE}
    stages = dict.fromkeys(frame.scalars, 0) | dict.fromkeys(frame.arrays, 1) | dict.fromkeys(moving, 2)
    body = Body(
        writer, program, schedule(program, stages, 3), signature.dtype, Dialect(lanes, host.call_library)
    )
    body.bind({number: writer.splat(value, lanes) for number, value in frame.scalars.items()})
    stop = Value(I64, "%stop")

    with writer.loop(Value(I64, "%start"), stop, I64.constant(0)) as row:
        coordinates = frame.coordinates(row.index)
        row.step = writer.binary("sub", stop, row.index)
        if frame.inner_extents:
            rest_of_row = writer.binary("sub", frame.inner_extents[-1], coordinates[-1])
            row.step = writer.call(I64, "llvm.umin.i64", [row.step, rest_of_row])
        starts = {number: frame.element(array, coordinates) for number, array in frame.arrays.items()}
        held: dict[int, Value | Table] = {}
        for number in frame.arrays.keys() - moving.keys():
            array, start = frame.arrays[number], starts[number]
            if array.axes:
                held[number] = array.table_at(start)
            else:
                element = writer.load(Type.of(array.type.dtype), start)
                held[number] = writer.splat(body.convert(element, array.type.dtype), lanes)
        body.bind(held)

        with writer.loop(I64.constant(0), row.step, I64.constant(lanes)) as column:
            memory = _VectorAccess(writer, lanes, column.index, row.step)
            inputs: dict[int, Value | Table] = {
                number: array.table_at(memory.addresses(array, starts[number]))
                for number, array in moving.items()
                if array.axes
            }
            plain = [number for number in moving if number not in inputs]
            for number, vector in zip(
                plain, memory.load([(moving[n], starts[n]) for n in plain]), strict=True
            ):
                inputs[number] = body.convert(vector, moving[number].type.dtype)
            index = writer.binary("add", row.index, column.index)
            results = ResultWriter(writer, program, signature, frame, index, memory.store)
            body.bind(inputs, results.store, memory.mask(whole=False))
    return writer


class _VectorAccess:
    """Loads and stores that stop at the end of the row.

    Masks are slow on many processors, so only the last vector of a row takes the masked branch.
    It shares the body with the others: a point's result never depends on where it lies.
    """

    def __init__(self, writer: FunctionWriter, lanes: int, column: Value, row_length: Value) -> None:
        self._writer = writer
        self._lanes = lanes
        self._column = column
        self._points_left = writer.binary("sub", row_length, column)
        self._is_whole = writer.less(I64.constant(lanes - 1), self._points_left)
        self._lane_numbers = Value(Type("i64", lanes), f"<{', '.join(f'i64 {k}' for k in range(lanes))}>")

    def load(self, rows: Sequence[tuple[Array, Value]]) -> list[Value]:
        """One vector from each array, given the address of its row."""

        def side(whole: bool) -> list[Value]:
            mask = self.mask(whole)
            return [self._load(array, start, mask) for array, start in rows]

        return self._writer.choose(self._is_whole, side)

    def store(self, address: Value, value: Value) -> None:
        """`value` has one element for each point, or two."""

        def side(whole: bool) -> list[Value]:
            mask, parts = self.mask(whole), value.type.lanes // self._lanes
            mask = self._writer.interleave(mask, mask) if parts == 2 else mask
            self._writer.call(VOID, f"llvm.masked.store.{value.type.mangled}.p0", [value, address, mask])
            return []

        self._writer.choose(self._is_whole, side)

    def addresses(self, array: Array, row_start: Value) -> Value:
        """Of each lane's element. Idle lanes get the first lane's."""
        writer, stride = self._writer, array.strides[-1]
        lanes = writer.select(self.mask(whole=False), self._lane_numbers, self._lane_numbers.type.constant(0))
        columns = writer.binary("add", lanes, writer.splat(self._column, self._lanes))
        return writer.offset(row_start, writer.binary("mul", columns, writer.splat(stride, self._lanes)))

    def mask(self, whole: bool) -> Value:
        """LLVM turns an access whose mask is constantly true into a plain one."""
        if whole:
            return Type("i1", self._lanes).constant(1)
        return self._writer.less(self._lane_numbers, self._writer.splat(self._points_left, self._lanes))

    def _load(self, array: Array, row_start: Value, mask: Value) -> Value:
        writer, stride = self._writer, array.strides[-1]
        address = writer.offset(row_start, writer.binary("mul", self._column, stride))
        if array.type.step is Step.SECOND:
            mask = writer.interleave(mask, mask.type.constant(0))
        # Idle lanes hold 1, which keeps most library functions off their slow paths.
        idle = Type.of(array.type.dtype, mask.type.lanes).constant(1)
        if array.type.step is Step.ANY:
            offsets = writer.binary("mul", self._lane_numbers, writer.splat(stride, self._lanes))
            return writer.gather(writer.offset(address, offsets), mask, idle)
        loaded = writer.call(idle.type, f"llvm.masked.load.{idle.type.mangled}.p0", [address, mask, idle])
        if array.type.step is Step.SECOND:
            return writer.shuffle(loaded, loaded, range(0, 2 * self._lanes, 2))
        return loaded
