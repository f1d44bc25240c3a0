"""Emits the dispatch loop of the GPU's interpreter, which runs a tape for a few points of each thread.

A warp's threads are always at the same instruction. Every value is held as a word of 64 bits.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import WORD
from alkajit.codegen.gpu.collectives import ALL_LANES
from alkajit.codegen.gpu.hooks import HOOKS
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import I32, I64, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx.nvptx import VOTE
from alkajit.ir import Kind, Op
from .arithmetic import emit_arithmetic, emit_offset, type_of
from .gpu_code import INSTRUCTION, LOADS, REGISTER_BITS, STORES, Form
from .gpu_memory import Arrays, ArrayWriter, Points, load_word
from .opcodes import Handler, TapeOp

POINTS = 4  # of a thread, which share the work of decoding
REGISTER_BYTES = WORD * POINTS
_REGISTER_MASK = (1 << REGISTER_BITS) - 1
_BOOL, _TWO_WORDS = Type("i1"), Type("i64", 2)

Column = list[Value]  # a value for each of the thread's points


class RegisterFile(NamedTuple):
    """Where a thread's registers lie."""

    address: Value
    pitch: Value  # the bytes from one to the next


class _Instruction(NamedTuple):
    """The instruction that is being run, and the accumulator that it finds."""

    offset: Value  # in the image
    b: Value
    immediate: Value
    accumulator: Column


class DispatchLoop:
    """Emits the loop. `store` emits the store of an output, given its access and its values.

    It returns what the accumulator is to hold, which must be those values if more instructions may follow.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        dtype: np.dtype[Any],
        image: Value,
        arrays: Arrays,
        file: RegisterFile,
        points: Points,
        store: Callable[[ArrayWriter, Value, Column], Column],
    ) -> None:
        self._writer = writer
        self._dtype = dtype
        self._buffer, self._image = arrays.buffer, image
        self._arrays = ArrayWriter(writer, arrays)
        self._file = file
        self._points = points
        self._store = store

    def emit(self, table: Sequence[Form], start: Value, stop: Value) -> Column:
        """Run the instructions between these offsets in the image. Return the accumulator as reals."""
        writer, binary = self._writer, self._writer.binary
        with writer.loop(start, stop, I32.constant(0), [ZERO] * POINTS, may_unroll=False) as loop:
            address = writer.offset(self._image, writer.cast("zext", loop.index, I64))
            words = writer.load(Type("i32", 4), address)
            head, registers = writer.lane(words, 0), writer.lane(words, 1)
            immediate = writer.lane(writer.cast("bitcast", words, _TWO_WORDS), 1)
            accumulator = writer.if_else(
                writer.less(I32.constant(0), binary("and", head, LOADS)),
                lambda loads: self._read(binary("and", registers, _REGISTER_MASK)) if loads else loop.carried,
            )
            instruction = _Instruction(
                loop.index, binary("lshr", registers, REGISTER_BITS), immediate, accumulator
            )
            cases = {n: functools.partial(self._handle, form, instruction) for n, form in enumerate(table)}
            loop.step, *loop.next = writer.switch(binary("and", head, LOADS - 1), cases)
            with writer.only_if(writer.less(I32.constant(0), binary("and", head, STORES))):
                self._write(binary("lshr", head, REGISTER_BITS), loop.next)
        return [self._of_word(word, Type.of(self._dtype)) for word in loop.carried]

    def _handle(self, form: Form, instruction: _Instruction) -> list[Value]:
        """Emit a handler. Return the bytes to the next instruction, and the accumulator."""
        writer, op, step = self._writer, form.handler.op, I32.constant(INSTRUCTION.size)
        if op in (TapeOp.JUMP, TapeOp.JUMP_IF_NONE, TapeOp.CALL, TapeOp.RETURN):
            return self._jump(op, instruction)
        parts = (writer.binary("lshr", instruction.immediate, REGISTER_BITS * n) for n in range(3))
        further = (writer.binary("and", writer.cast("trunc", part, I32), _REGISTER_MASK) for part in parts)
        registers = itertools.chain([instruction.b], further)
        fixed = {"A": instruction.accumulator, "I": [instruction.immediate] * POINTS}
        fetch = {"R": self._read, "M": self._read_memory}
        operands = [fixed.get(source) or fetch[source](next(registers)) for source in form.sources]
        if not form.handler.kinds:
            return [step, *map(self._as_word, self._move(form.handler, operands, instruction))]
        result, *others = self._compute(form.handler, operands)
        for column in others:
            self._write(next(registers), column)
        return [step, *result]

    def _jump(self, op: Op | TapeOp, instruction: _Instruction) -> list[Value]:
        writer, step, accumulator = self._writer, I32.constant(INSTRUCTION.size), instruction.accumulator
        distance = writer.cast("trunc", instruction.immediate, I32)
        if op is TapeOp.JUMP_IF_NONE:
            conditions = (self._of_word(word, _BOOL) for word in accumulator)
            any_point = functools.reduce(functools.partial(writer.binary, "or"), conditions)
            distance = writer.select(writer.call(_BOOL, VOTE, [ALL_LANES, any_point]), step, distance)
        elif op is TapeOp.CALL:
            accumulator = [self._as_word(writer.binary("add", instruction.offset, step))] * POINTS
        elif op is TapeOp.RETURN:
            distance = writer.binary("sub", self._of_word(accumulator[0], I32), instruction.offset)
        return [distance, *accumulator]

    def _compute(self, handler: Handler, operands: Sequence[Column]) -> list[Column]:
        parts = ((Kind.INT, Kind.DOUBLE) if kind is Kind.INDEX else (kind,) for kind in handler.kinds[1:])
        writer, types = self._writer, [type_of(kind, self._dtype, 0) for kind in itertools.chain(*parts)]
        # The points call one copy of each function, which keeps the kernel quick to build.
        writer.is_cold = True
        results = [
            emit_arithmetic(writer, handler, list(map(self._of_word, words, types)), self._dtype, HOOKS)
            for words in zip(*operands, strict=True)
        ]
        writer.is_cold = False
        return [list(map(self._as_word, column)) for column in zip(*results, strict=True)]

    def _move(self, handler: Handler, operands: Sequence[Column], instruction: _Instruction) -> Column:
        """Emit an instruction that reads or writes memory."""
        writer, op = self._writer, handler.op
        kind = Kind.DOUBLE if handler.is_double else Kind.REAL
        real = type_of(kind, self._dtype, 0)
        c = writer.cast("zext", writer.cast("trunc", instruction.immediate, I32), I64)
        if op is TapeOp.CONSTANT:  # loaded again, or ptxas would copy it before the jump to every handler
            address = writer.offset(self._image, writer.cast("zext", instruction.offset, I64))
            return [
                writer.emit(I64, f"load volatile i64, {writer.offset(address, I64.constant(WORD))}")
            ] * POINTS
        if op is TapeOp.SCALAR:
            return [load_word(writer, self._buffer, c, real)] * POINTS
        if op is TapeOp.LOAD:
            return self._load(writer.cast("trunc", c, I32), kind)
        if op is TapeOp.OFFSET:
            extent, stride = (load_word(writer, self._buffer, writer.binary("add", c, n)) for n in (0, 1))
            return [
                emit_offset(writer, offset, index, extent, stride)
                for offset, index in zip(*operands, strict=True)
            ]
        if op is TapeOp.LOOKUP:
            return self._arrays.look_up(c, self._points, operands[0], real)
        if op is TapeOp.LOOKUP_CONSTANT:
            return [self._entry(writer.offset(self._image, c), index, real) for index in operands[0]]
        type = _BOOL if op is TapeOp.STORE_BOOL else real
        return self._store(self._arrays, c, [self._of_word(word, type) for word in operands[0]])

    def _read_memory(self, operand: Value) -> Column:
        return list(map(self._as_word, self._load(operand, Kind.REAL)))

    def _load(self, operand: Value, kind: Kind) -> Column:
        """Load a memory operand, as `Form` describes it."""
        writer, real = self._writer, type_of(kind, self._dtype, 0)
        access, bits = (
            writer.cast("zext", writer.binary("lshr", operand, 1), I64),
            Type(f"i{8 * real.element_bytes}"),
        )
        sign = writer.binary("shl", writer.cast("zext", operand, bits), 8 * real.element_bytes - 1)
        values = (Number(writer, value) for value in self._arrays.load(access, self._points, real))
        return [(value.bits() ^ value.of(sign)).real().value for value in values]

    def _entry(self, table: Value, index: Value, real: Type) -> Value:
        writer = self._writer
        is_valid = writer.less(index, load_word(writer, table, 0))
        entry = load_word(
            writer, table, writer.select(is_valid, writer.binary("add", index, 1), ZERO), Type("double")
        )
        return writer.select(is_valid, writer.with_element(entry, real), real.constant(math.nan))

    def _addresses(self, register: Value) -> list[Value]:
        """Return the addresses of a register's pairs of words."""
        writer = self._writer
        factors = (writer.cast("zext", factor, I64) for factor in (register, self._file.pitch))
        first = writer.advance(self._file.address, *factors)
        return [writer.offset(first, I64.constant(offset)) for offset in range(0, REGISTER_BYTES, 2 * WORD)]

    def _read(self, register: Value) -> Column:
        pairs = [self._writer.load(_TWO_WORDS, address) for address in self._addresses(register)]
        return [self._writer.lane(pair, lane) for pair in pairs for lane in range(2)]

    def _write(self, register: Value, words: Column) -> None:
        for address, *pair in zip(self._addresses(register), words[::2], words[1::2], strict=True):
            self._writer.store(address, self._writer.vector(pair))

    def _of_word(self, word: Value, type: Type) -> Value:
        if type == _BOOL:
            return self._writer.less(I32.constant(0), self._writer.cast("trunc", word, I32))
        bits = self._writer.cast("trunc", word, Type(f"i{8 * type.element_bytes}"))
        return self._writer.cast("bitcast", bits, type)

    def _as_word(self, value: Value) -> Value:
        if value.type.is_float:
            value = self._writer.cast("bitcast", value, Type(f"i{8 * value.type.element_bytes}"))
        return self._writer.cast("zext", value, I64)
