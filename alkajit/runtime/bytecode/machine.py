"""Writes the LLVM function that runs bytecode. It has the signature of Python's vectorcall protocol.

Bytecode is an array of 64-bit words: a `Header`, and then instructions, each an opcode and its operands.
It holds several forms of a call. An instruction whose check fails goes on to the next form, and after the
last the call goes to the object's `__call__`. Pointers are integers here, and floats are their bits.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import llvmlite.binding as llvm

from alkajit.codegen.abi import WORD
from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.script import Operand, Script, Word, Words
from alkajit.codegen.llvm.values import I64, POINTER, VOID, Type, Value, comma_list

ENTRY = "call"
OBJECT_HEADER = object.__basicsize__  # its last word is the object's type
TUPLE_ITEMS, _BYTES_DATA = tuple.__basicsize__, bytes.__basicsize__ - 1  # offsets in such objects
_FLUSHING = 0x8040  # the bits of x86's MXCSR that make subnormal results and operands 0
_STACK_WORDS = 512  # a larger frame is on the heap

# Emits the code of one instruction, given the `Machine` and a `Word` for each operand.
Instruction = Callable[..., None]


class Header(NamedTuple):
    """The constants of all the forms."""

    frame_words: object  # room for the registers, and for the references that a form owns
    blockers: object  # a dict. Unless it is empty, Python takes every call.
    call_name: object = "__call__"
    list_type: object = list
    tuple_type: object = tuple
    min_normal: object = sys.float_info.min


class Machine(Script):
    """Emits the loop over instructions, and gives each of them the registers and the ways out."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        super().__init__(f"i64 @{ENTRY}(i64 %self, i64 %arguments, i64 %flagged, i64 %keywords)", False)
        self._call = [Word(self, Value(I64, f"%{name}")) for name in ("arguments", "flagged", "keywords")]
        self.arguments, flagged, self.keywords = self._call
        self.positional = flagged & (2**63 - 1)
        self._self = Word(self, Value(I64, "%self"))
        stack, self._state = self.stack(_STACK_WORDS), self.at(self.stack(2))

        # Another thread may replace the program while this one runs it.
        self._program = self.at(self._self + OBJECT_HEADER)[0]
        self.api("Py_IncRef", self._program)
        self._code = self.at(self._program + TUPLE_ITEMS)[0] + _BYTES_DATA
        words, frame = self.constant("frame_words"), self.variable(stack)
        with self.if_then(~(words < _STACK_WORDS)):
            frame.set(self.api("PyMem_Malloc", words * WORD))
        self._stack, self.frame = stack, self.word(frame)
        self._variables.clear()
        self.registers, self._frame_end = self.at(self.frame), self.frame + (words - 1) * WORD
        self._state[0] = self._frame_end  # owned references lie from here to the frame's last word

        is_free = self.api("PyDict_Size", self.constant("blockers")).equals(0) & self.frame.differs(0)
        self._loop(instructions, is_free & self._keeps_subnormals())

    def text(self) -> str:
        return "\n".join([*self.opening, *self.lines, "}", *self.declarations.values(), ""])

    def constant(self, name: str) -> Word:
        return self.at(self._code)[Header._fields.index(name)]

    def at(self, address: Word) -> Words:
        return Words(self, self.pointer(address))

    def read(self, type: str, address: Word) -> Number:
        return Number(self, self.load(Type(type), self.pointer(address)))

    def widened(self, number: Number, opcode: str = "zext") -> Word:
        return Word(self, self.cast(opcode, number.value, I64))

    def stack(self, words: int) -> Word:
        name = f"%stack{len(self.opening)}"
        self.opening.append(f"{name} = alloca [{words} x i64]")
        return Word(self, self.cast("ptrtoint", Value(POINTER, name), I64))

    def type_of(self, item: Word) -> Word:
        return self.at(item + (OBJECT_HEADER - WORD))[0]

    def length_of(self, sequence: Word) -> Word:
        return self.at(sequence + OBJECT_HEADER)[0]

    def api(self, function: str | Word, *arguments: Operand) -> Word:
        """Call a C function, by name or by address. Ignore the result if it has none."""
        values = [self.word(argument).value for argument in arguments]
        if isinstance(function, str):
            return Word(self, self.call(I64, function, values))
        return Word(self, self.emit(I64, f"call i64 {self.pointer(function).name}({comma_list(values)})"))

    def begin_form(self, following: Word) -> None:
        """Note the offset in bytes of the form to try if this one fails."""
        self._state[1] = self._code + following

    def require(self, condition: Number) -> None:
        """Go on to the next form unless the condition holds."""
        (passed,) = self._labels(1)
        self._branch(condition.value, passed, "next_form")
        self._begin(passed)

    def allocated(self, item: Word) -> Word:
        """Check that an object was made. If not, Python takes the call, and reports the lack of memory."""
        with self.if_then(item.equals(0)):
            self.api("PyErr_Clear")
            self.decline()
        return item

    def own(self, item: Word) -> Word:
        """Keep a reference on the stack of those that are released when the form ends."""
        self._state[0] = top = self._state[0] - WORD
        self.at(top)[0] = item
        return item

    def reference(self, item: Word) -> Word:
        """Get a reference to give away. Taking the last that is owned saves two calls."""
        is_last = self.at(top := self._state[0])[0].equals(item)
        self._state[0] = top + is_last.select(WORD, 0)
        with self.if_then(~is_last):
            self.api("Py_IncRef", item)
        return item

    def finish(self, result: Operand) -> None:
        """Return a new reference, or 0 after an error."""
        self._release()
        self._free()
        self._return(self.word(result))

    def decline(self) -> None:
        """Hand the call to Python."""
        self._jump("decline")

    def _keeps_subnormals(self) -> Word:
        if not llvm.get_process_triple().startswith("x86_64"):
            return Word(self, (self.constant("min_normal").real() * 0.5).compare("one", 0).value)
        # Making a subnormal number takes these processors a hundred cycles.
        self.call(VOID, "llvm.x86.sse.stmxcsr", [self.pointer(status := self.stack(1))])
        return (self.widened(self.read("i32", status)) & _FLUSHING).equals(0)

    def _loop(self, instructions: Sequence[Instruction], may_start: Word) -> None:
        self._branch(may_start.value, "start", "decline")
        self._begin("start")
        self.at(self._frame_end)[0] = 0
        edges = [(self._block, (self._code + WORD * len(Header._fields)).value)]
        self.emit(VOID, "br label %fetch")

        self._begin("next_form")
        self._release()
        edges.append((self._block, self._state[1].value))
        self.emit(VOID, "br label %fetch")

        self._begin("decline")
        self._release()
        method = self.api("PyObject_GetAttr", self._self, self.constant("call_name"))
        self._free()
        with self.if_then(method.equals(0)):
            self._return(method)
        result = self.api("PyObject_Vectorcall", method, *self._call)
        self.api("Py_DecRef", method)
        self._return(result)
        self.emit(VOID, "unreachable")

        place, labels = Word(self, Value(I64, "%place")), self._labels(len(instructions))
        for label, instruction in zip(labels, instructions, strict=True):
            self._begin(label)
            count, words = operand_count(instruction), self.at(place)
            instruction(self, *(words[1 + number] for number in range(count)))
            self._variables.clear()
            edges.append((self._block, (place + WORD * (1 + count)).value))
            self.emit(VOID, "br label %fetch")

        self._begin("fetch")
        self.emit(VOID, "%place = phi i64 " + comma_list(f"[{to.name}, %{block}]" for block, to in edges))
        cases = " ".join(f"i64 {opcode}, label %{label}" for opcode, label in enumerate(labels))
        self.emit(VOID, f"switch {self.at(place)[0].value}, label %decline [{cases}]")

    def _release(self) -> None:
        with self.for_range(self._state[0], self._frame_end, WORD) as address:
            self.api("Py_DecRef", self.at(address)[0])
        self._variables.clear()
        self._state[0] = self._frame_end

    def _free(self) -> None:
        with self.if_then(self.frame.differs(self._stack)):
            self.api("PyMem_Free", self.frame)
        self.api("Py_DecRef", self._program)

    def _return(self, result: Word) -> None:
        self.emit(VOID, f"ret {result.value}")
        self._begin(*self._labels(1))

    def _jump(self, label: str) -> None:
        self.emit(VOID, f"br label %{label}")
        self._begin(*self._labels(1))


def operand_count(instruction: Instruction) -> int:
    return len(inspect.signature(instruction).parameters) - 1
