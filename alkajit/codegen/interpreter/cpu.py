"""The CPU's interpreter: a kernel that runs any tape of one precision, a block of points at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from alkajit.codegen.abi import WORD
from alkajit.codegen.cpu.host import Host
from alkajit.codegen.cpu.vectors import CACHE_LINE
from alkajit.codegen.elements import FLOAT64
from alkajit.codegen.llvm.values import I64, ONE, POINTER, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.lookups import Table, look_up
from alkajit.ir import Kind
from . import cpu_memory
from .accesses import ELEMENTS, Access
from .arithmetic import emit_arithmetic, emit_offset, type_of
from .cpu_layout import ENTRY, HEADER_BYTES, Header, register_bytes
from .cpu_memory import Strided, load_int32
from .opcodes import INSTRUCTION_WORDS, Handler, TapeOp, handlers

_MAX_RANK = 64
_ON_ARRAYS = (TapeOp.LOAD, TapeOp.OFFSET, TapeOp.LOOKUP)

_Place = tuple[Strided, Kind]  # a register, and the kind of its value


def interpreter(dtype: np.dtype[Any], lanes: int, host: Host) -> FunctionWriter:
    """Write the interpreter. With 0 lanes it computes one point of scalars, as `scalar_kernel` does."""
    writer = FunctionWriter(f"void @{ENTRY}(ptr %buffer, i64 %start, i64 %stop, ptr %tape)")
    _Interpreter(writer, dtype, lanes, host).emit(Value(I64, "%start"), Value(I64, "%stop"))
    return writer


class _Interpreter:
    """Emits the loops over blocks and over instructions, and each handler."""

    def __init__(self, writer: FunctionWriter, dtype: np.dtype[Any], lanes: int, host: Host) -> None:
        self._writer = writer
        self._dtype = dtype
        self._lanes = lanes
        self._hooks = host.hooks(lanes)
        self._buffer, self._tape = Value(POINTER, "%buffer"), Value(POINTER, "%tape")
        self._coordinates = writer.stack_memory(WORD * _MAX_RANK, "coordinates")  # of the block's first point
        # The vectors of the block that no jump has left out: the number of the first, and their count.
        self._running = writer.stack_memory(2 * WORD, "running")
        self._points = ONE  # in the block
        self._uniform_base = self._running_base = self._pitch = ZERO  # from which registers are found
        self._words = ZERO  # the address of the current instruction
        self._fields: list[Value] = []  # its d, a, b and c
        self._registers: list[Strided] = []  # that those name

    def emit(self, start: Value, stop: Value) -> None:
        writer, lanes = self._writer, self._lanes
        if not lanes:
            with self._frame(ONE) as (frame, _):
                self._run(frame)
            return
        binary, umin = writer.binary, functools.partial(writer.intrinsic, "umin")
        wanted = umin(self._vectors(binary("sub", stop, start)), self._header("vectors"))
        with self._frame(wanted) as (frame, vectors), writer.loop(start, stop, ZERO) as block:
            left = umin(binary("sub", stop, block.index), self._unravel(block.index))
            block.step = self._points = umin(left, binary("mul", vectors, lanes))
            self._set_running(self._running, ZERO, self._vectors(self._points))
            self._run(frame)

    @contextmanager
    def _frame(self, vectors: Value) -> Iterator[tuple[Value, Value]]:
        """Allocate the registers. Yield the address of register 0, and the vectors that there is room for.

        A kernel cannot fail. So without memory, the threads take turns with the tape's spare frame.
        """
        writer, binary, uniform_bytes = self._writer, self._writer.binary, self._header("uniform_bytes")
        nbytes = binary("add", binary("mul", vectors, self._header("pitch")), uniform_bytes)
        heap = writer.call(POINTER, "malloc", [binary("add", nbytes, CACHE_LINE)])
        has_failed = writer.less(writer.cast("ptrtoint", heap, I64), 1)
        lock = self._header_address("is_spare_taken")
        with writer.loop(ZERO, writer.cast("zext", has_failed, I64), ZERO) as waiting:
            waiting.step = binary("xor", writer.emit(I64, f"atomicrmw xchg {lock}, {ONE} acquire"), 1)
        memory = writer.select(has_failed, writer.offset(self._tape, self._header("spare_frame")), heap)
        padding = binary("and", binary("sub", ZERO, writer.cast("ptrtoint", memory, I64)), CACHE_LINE - 1)
        base = writer.offset(memory, binary("add", padding, uniform_bytes))
        yield base, writer.select(has_failed, ONE, vectors)
        with writer.only_if(has_failed):
            writer.emit(VOID, f"store atomic {ZERO}, {lock} release, align {WORD}")
        writer.call(VOID, "free", [heap])

    def _unravel(self, index: Value) -> Value:
        """Note a point's coordinates, in C order. Return how many points its grid row has from there."""
        writer, binary, count_slot = self._writer, self._writer.binary, self._header("count_slot")
        last = binary("sub", self._header("rank"), 1)
        with writer.loop(ZERO, last, ONE, [index]) as axes:
            axis = binary("sub", last, axes.index)
            (rest,), extent = axes.carried, self._slot(binary("add", count_slot, axis))
            writer.store(writer.advance(self._coordinates, axis, WORD), binary("urem", rest, extent))
            axes.next = [binary("udiv", rest, extent)]
        writer.store(self._coordinates, axes.carried[0])
        column = writer.load(I64, writer.advance(self._coordinates, last, WORD))
        in_row = binary("sub", self._slot(binary("add", count_slot, last)), column)
        return writer.select(writer.less(ZERO, last), in_row, I64.constant(-1))

    def _run(self, frame: Value) -> None:
        """Emit the loop over the instructions. Decoding is common to all, which keeps the handlers short."""
        writer, lanes = self._writer, self._lanes
        self._uniform_base, self._pitch = frame, self._header("pitch")
        code = writer.offset(self._tape, I64.constant(HEADER_BYTES))
        with writer.loop(ZERO, self._header("instructions"), ONE) as instructions:
            self._words = writer.advance(code, instructions.index, 4 * INSTRUCTION_WORDS)
            opcode, *self._fields = (load_int32(writer, self._words, n) for n in range(INSTRUCTION_WORDS))
            first = writer.load(I64, self._running) if lanes else ZERO
            self._running_base = writer.advance(frame, first, self._pitch)
            self._registers = list(map(self._register, self._fields))
            wanted = (one for one in handlers(self._dtype) if lanes or one.op not in _ON_ARRAYS)
            cases = {one.opcode: functools.partial(self._handle, one, instructions.index) for one in wanted}
            (instructions.step,) = writer.switch(opcode, cases)

    def _register(self, number: Value) -> Strided:
        """Find a register's running vectors. A uniform register has one, and so a step of 0."""
        writer, is_uniform = self._writer, self._writer.compare("slt", number, ZERO)
        base = writer.select(is_uniform, self._uniform_base, self._running_base)
        address = writer.advance(base, number, register_bytes(self._lanes))
        return Strided(address, writer.select(is_uniform, ZERO, self._pitch))

    def _handle(self, handler: Handler, number: Value) -> list[Value]:
        """Emit a handler for the instruction of this number, and return the distance to the next."""
        writer, d, c = self._writer, self._registers[0], self._fields[3]
        real = Kind.DOUBLE if handler.is_double else Kind.REAL
        precision = FLOAT64 if handler.is_double else self._dtype
        match handler.op:
            case TapeOp.JUMP:
                return [c]
            case TapeOp.JUMP_IF_NONE:
                return [writer.select(self._narrow(), ONE, c)]
            case TapeOp.STOP:
                return [self._header("instructions")]
            case TapeOp.CALL:
                writer.store(d.address, writer.binary("add", number, 1))
                return [c]
            case TapeOp.RETURN:
                return [writer.binary("sub", writer.load(I64, d.address), number)]
            case TapeOp.ENTER:
                self._set_running(d.address, *self._get_running(self._running))
            case TapeOp.LEAVE:
                self._set_running(self._running, *self._get_running(d.address))
            case TapeOp.CONSTANT:
                writer.store(d.address, writer.with_lanes(writer.load(I64, self._constant(c)), self._lanes))
            case TapeOp.SCALAR:
                scalar = writer.load(Type.of(precision), writer.advance(self._buffer, c, WORD))
                writer.store(d.address, writer.with_lanes(scalar, self._lanes))
            case TapeOp.LOAD:
                self._load(precision)
            case TapeOp.LOOKUP:
                self._look_up(precision)
            case TapeOp.STORE | TapeOp.STORE_BOOL:
                self._store(Kind.BOOL if handler.op is TapeOp.STORE_BOOL else real)
            case TapeOp.OFFSET:
                self._offset()
            case TapeOp.LOOKUP_CONSTANT:
                self._look_up_constant(real, precision)
            case _:
                return [self._compute(handler)]
        return [ONE]

    def _compute(self, handler: Handler) -> Value:
        """Emit a handler that only computes. Return the distance to the next instruction."""
        places = [[place] for place in zip(self._registers, handler.kinds, strict=False)]
        for number, place in enumerate(places):
            if place[0][1] is Kind.INDEX:
                carry = self._register(load_int32(self._writer, self._words, INSTRUCTION_WORDS + 1 + number))
                place.append((carry, Kind.DOUBLE))
        if handler.op is TapeOp.SINCOS:
            places[0].append((self._registers[2], handler.kinds[0]))

        def compute(*operands: Value) -> list[Value]:
            return emit_arithmetic(self._writer, handler, operands, self._dtype, self._hooks)

        self._map(places[0], list(itertools.chain(*places[1:])), compute)
        return I64.constant(2 if handler.kinds[0] is Kind.INDEX else 1)

    def _map(
        self, results: list[_Place], operands: list[_Place], compute: Callable[..., list[Value]]
    ) -> None:
        """Compute each running vector of the results from the operands."""
        writer, registers = self._writer, [register for register, _ in (*results, *operands)]

        def one_vector(*addresses: Value) -> None:
            sources = zip(addresses[len(results) :], operands, strict=True)
            values = compute(*[self._read(address, kind) for address, (_, kind) in sources])
            for address, (_, kind), value in zip(addresses, results, values, strict=False):
                writer.store(address, writer.cast("sext", value, self._held(kind)))

        if not self._lanes:
            one_vector(*(register.address for register in registers))
            return
        end = registers[0].at(writer, self._get_running(self._running)[1])  # its start, if it is uniform

        def iteration(addresses: list[Value]) -> tuple[list[Value], Value]:
            one_vector(*addresses)
            following = [writer.offset(at, one.step) for at, one in zip(addresses, registers, strict=True)]
            return following, writer.compare("ne", following[0], end)

        writer.do_while([register.address for register in registers], iteration)

    def _held(self, kind: Kind) -> Type:
        """Return the type in a register. A condition is a mask, as wide as a real."""
        if kind is Kind.BOOL:
            return Type(f"i{8 * self._dtype.itemsize}", self._lanes)
        return type_of(kind, self._dtype, self._lanes)

    def _read(self, address: Value, kind: Kind) -> Value:
        value = self._writer.load(self._held(kind), address)
        return self._writer.compare("slt", value, value.type.constant(0)) if kind is Kind.BOOL else value

    def _narrow(self) -> Value:
        """Stop running the vectors at either end in which d is all false. Return whether any is left."""
        writer, d = self._writer, self._registers[0]
        if not self._lanes:
            return self._read(d.address, Kind.BOOL)
        first, count = self._get_running(self._running)
        is_uniform = writer.compare("slt", self._fields[0], ZERO)
        with writer.loop(ZERO, writer.select(is_uniform, ONE, count), ONE, [count, ZERO]) as vectors:
            (low, high), number = vectors.carried, vectors.index
            is_needed = writer.any(self._read(d.at(writer, number), Kind.BOOL))
            vectors.next = [
                writer.select(is_needed, writer.intrinsic("umin", low, number), low),
                writer.select(is_needed, writer.binary("add", number, 1), high),
            ]
        low, high = vectors.carried
        is_any = writer.less(low, high)
        with writer.only_if(writer.binary("and", is_any, writer.binary("xor", is_uniform, 1))):
            first, count = writer.binary("add", first, low), writer.binary("sub", high, low)
            self._set_running(self._running, first, count)
        return is_any

    def _load(self, precision: np.dtype[Any]) -> None:
        writer, lanes, d = self._writer, self._lanes, self._registers[0]
        (array, element, points), type = self._running_part(), Type.of(precision, lanes)
        is_native = writer.compare("eq", element, I64.constant(ELEMENTS.index(precision)))

        def copy(number: Value, address: Value) -> None:
            writer.store(d.at(writer, number), writer.load(type, address))

        is_repeated = writer.compare("eq", array.step, ZERO)
        vectors, points = self._vectors(points), writer.select(is_repeated, ONE, points)
        copied = writer.select(is_native, points, ZERO)
        whole = cpu_memory.copy_contiguous(writer, array, precision.itemsize, lanes, copied, copy)
        done, zeros = writer.binary("mul", whole, lanes), Strided(writer.table([ZERO] * lanes, POINTER), ZERO)
        with writer.only_if(writer.less(done, points)):
            rest = d._replace(address=d.at(writer, whole)), array._replace(address=array.at(writer, done))
            left = writer.binary("sub", points, done)
            cpu_memory.load(writer, precision, lanes, *rest, zeros, element, left)
        with writer.loop(ONE, writer.select(is_repeated, vectors, ZERO), ONE) as others:
            copy(others.index, d.address)

    def _look_up(self, precision: np.dtype[Any]) -> None:
        (d, offsets, *_), (array, element, points) = self._registers, self._running_part()
        cpu_memory.load(self._writer, precision, self._lanes, d, array, offsets, element, points)

    def _look_up_constant(self, kind: Kind, precision: np.dtype[Any]) -> None:
        writer, (d, a, *_), words = self._writer, self._registers, self._constant(self._fields[3])
        axis = writer.load(I64, words), I64.constant(WORD)
        table = Table(writer.offset(words, I64.constant(WORD)), FLOAT64, [axis])
        self._map(
            [(d, kind)], [(a, Kind.INT)], lambda *at: [look_up(writer, table, at, self._lanes, precision)]
        )

    def _offset(self) -> None:
        writer, binary, slot = self._writer, self._writer.binary, self._fields[3]
        extent, stride = (writer.splat(self._slot(binary("add", slot, n)), self._lanes) for n in (0, 1))
        result, *operands = ((register, Kind.INT) for register in self._registers[:3])
        self._map(
            [result], operands, lambda offset, index: [emit_offset(writer, offset, index, extent, stride)]
        )

    def _store(self, kind: Kind) -> None:
        writer, d, held = self._writer, self._registers[0], self._held(kind)
        if self._lanes:
            stored = Type("i8") if kind is Kind.BOOL else held
            cpu_memory.store(writer, held, stored, d, self._locate()[0], self._points)
        else:
            slot = load_int32(writer, self._access(), Access._fields.index("address_slot"))
            writer.store(self._slot(slot, POINTER), writer.load(held, d.address))

    def _running_part(self) -> tuple[Strided, Value, Value]:
        """Find the running points of access c, or one if d is uniform. Give their element and count too."""
        writer, binary = self._writer, self._writer.binary
        array, element = self._locate()
        skipped, most = (binary("mul", vectors, self._lanes) for vectors in self._get_running(self._running))
        most = writer.select(writer.compare("slt", self._fields[0], ZERO), ONE, most)
        points = writer.intrinsic("umin", binary("sub", self._points, skipped), most)
        return array._replace(address=array.at(writer, skipped)), element, points

    def _locate(self) -> tuple[Strided, Value]:
        """Find the block's points in the array of access c, and the number of their element."""
        access, sizes = self._access(), map(self._header, ("rank", "count_slot"))
        array = cpu_memory.locate(self._writer, access, self._buffer, self._coordinates, *sizes)
        return array, load_int32(self._writer, access, Access._fields.index("element"))

    def _access(self) -> Value:
        accesses = self._writer.offset(self._tape, self._header("accesses"))
        return self._writer.advance(accesses, self._fields[3], 4 * len(Access._fields))

    def _constant(self, number: Value) -> Value:
        return self._writer.advance(self._writer.offset(self._tape, self._header("constants")), number, WORD)

    def _get_running(self, address: Value) -> list[Value]:
        writer = self._writer
        return [writer.load(I64, writer.offset(address, I64.constant(at))) for at in (0, WORD) if self._lanes]

    def _set_running(self, address: Value, *words: Value) -> None:
        for number, word in enumerate(words):
            self._writer.store(self._writer.offset(address, I64.constant(number * WORD)), word)

    def _vectors(self, points: Value) -> Value:
        return self._writer.binary("udiv", self._writer.binary("add", points, self._lanes - 1), self._lanes)

    def _header_address(self, name: str) -> Value:
        return self._writer.offset(self._tape, I64.constant(WORD * Header._fields.index(name)))

    def _header(self, name: str) -> Value:
        return self._writer.load(I64, self._header_address(name))

    def _slot(self, number: Value, type: Type = I64) -> Value:
        return self._writer.load(type, self._writer.advance(self._buffer, number, WORD))
