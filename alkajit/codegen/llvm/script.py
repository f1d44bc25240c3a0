"""Integer code with variables, loops and atomics, written with Python's operators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from .writer import GLOBAL, I32, I64, POINTER, VOID, FunctionWriter, Type, Value

_TRUTH = Type("i1")
_Edge = tuple[str, list[Value]]  # the block that it leaves, and what each variable then holds


class Word:
    """An unsigned 64-bit value, or a truth."""

    def __init__(self, script: Script, value: Value) -> None:
        self.script = script
        self.value = value

    def lift(self, operand: Operand) -> Value:
        return operand.value if isinstance(operand, Word) else self.value.type.constant(operand)

    def _apply(self, opcode: str, other: Operand, type: Type | None = None) -> Word:
        instruction = f"{opcode} {self.value}, {self.lift(other).name}"
        return Word(self.script, self.script.emit(type or self.value.type, instruction))

    def __add__(self, other: Operand) -> Word:
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> Word:
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> Word:
        return self._apply("mul", other)

    def __and__(self, other: Operand) -> Word:
        return self._apply("and", other)

    def __or__(self, other: Operand) -> Word:
        return self._apply("or", other)

    def __xor__(self, other: Operand) -> Word:
        return self._apply("xor", other)

    def __lshift__(self, other: Operand) -> Word:
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> Word:
        return self._apply("lshr", other)

    def __invert__(self) -> Word:
        return self ^ -1

    def __lt__(self, other: Operand) -> Word:
        return self._apply("icmp ult", other, _TRUTH)

    def __ge__(self, other: Operand) -> Word:
        return self._apply("icmp uge", other, _TRUTH)

    def equals(self, other: Operand) -> Word:
        return self._apply("icmp eq", other, _TRUTH)

    def differs(self, other: Operand) -> Word:
        return self._apply("icmp ne", other, _TRUTH)

    def choose(self, if_true: Operand, if_false: Operand) -> Word:
        sides = (self.script.word(side).value for side in (if_true, if_false))
        return Word(self.script, self.script.select(self.value, *sides))

    def least(self, other: Operand) -> Word:
        return (self < other).choose(self, other)

    def greatest(self, other: Operand) -> Word:
        return (self < other).choose(other, self)


Operand = Word | int


class Variable(Word):
    def set(self, operand: Operand) -> None:
        self.value = self.lift(operand)


class Words:
    """An array. What another thread may write at the same time takes the atomic methods."""

    element: ClassVar[Type] = I64

    def __init__(self, script: Script, pointer: Value) -> None:
        self.script = script
        self._pointer = pointer

    def __getitem__(self, index: Operand) -> Word:
        return self._result(f"load {self.element}, {self._address(index)}")

    def __setitem__(self, index: Operand, operand: Operand) -> None:
        self.script.emit(VOID, f"store {self._narrowed(operand)}, {self._address(index)}")

    def peek(self, index: Operand) -> Word:
        return self._result(f"load atomic {self.element}, {self._address(index)} {self._ordering()}")

    def poke(self, index: Operand, operand: Operand) -> None:
        instruction = f"store atomic {self._narrowed(operand)}, {self._address(index)} {self._ordering()}"
        self.script.emit(VOID, instruction)

    def update(self, opcode: str, index: Operand, operand: Operand) -> Word:
        """Gives what was there."""
        operands = f"{self._address(index)}, {self._narrowed(operand)}"
        return self._result(f"atomicrmw {opcode} {operands} {self._ordering()}")

    def claim(self, index: Operand, operand: Operand) -> Word:
        """Stores where there is 0, and gives what was there."""
        operands = f"{self._address(index)}, {self.element} 0, {self._narrowed(operand)}"
        both = self.script.emit(
            Type(f"{{{self.element}, i1}}"), f"cmpxchg {operands} {self._ordering('monotonic monotonic')}"
        )
        return self._result(f"extractvalue {both}, 0")

    def prefetch(self, index: Operand) -> None:
        if not self.script.is_for_gpu:
            to_read_soon = map(I32.constant, (0, 3, 1))
            self.script.call(VOID, "llvm.prefetch.p0", [self._address(index), *to_read_soon])

    def _ordering(self, name: str = "monotonic") -> str:
        scope = 'syncscope("device") ' if self.script.is_for_gpu else ""
        return f"{scope}{name}, align {self.element.element_bytes}"

    def _address(self, index: Operand) -> Value:
        position = self.script.word(index).value
        return self.script.emit(
            self._pointer.type, f"getelementptr {self.element}, {self._pointer}, {position}"
        )

    def _narrowed(self, operand: Operand) -> Value:
        value = self.script.word(operand).value
        return value if self.element == I64 else self.script.cast("trunc", value, self.element)

    def _result(self, instruction: str) -> Word:
        value = self.script.emit(self.element, instruction)
        return Word(self.script, value if self.element == I64 else self.script.cast("zext", value, I64))


class Ids(Words):
    element = I32


class Script(FunctionWriter):
    """A variable lasts to the end of its block. Phi nodes carry it, so the host needs no optimiser."""

    def __init__(self, header: str, is_for_gpu: bool) -> None:
        super().__init__(header)
        self.is_for_gpu = is_for_gpu
        self._variables: list[Variable] = []
        self._exits: list[tuple[str, list[_Edge]]] = []  # of each open loop

    def word(self, operand: Operand) -> Word:
        """Of a variable, its present value."""
        return Word(self, operand.value if isinstance(operand, Word) else I64.constant(operand))

    def variable(self, operand: Operand) -> Variable:
        self._variables.append(Variable(self, self.word(operand).value))
        return self._variables[-1]

    def pointer(self, address: Word) -> Value:
        return self.cast("inttoptr", address.value, GLOBAL if self.is_for_gpu else POINTER)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        (inside, after), skipping = self._labels(2), self._edge()
        self._branch(condition.value, inside, after)
        self._begin(inside)
        yield
        edges = [skipping, self._edge()]
        self._enter(after)
        self._join(edges, len(skipping[1]))

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """Until `leave_if`."""
        (head, after), entering = self._labels(2), self._edge()
        self._enter(head)
        first_phi = len(self.lines)
        for variable in self._variables:
            variable.value = self._phi([(entering[0], variable.value)])
        self._exits.append((after, []))
        yield
        for line, value in enumerate(self._edge()[1][: len(entering[1])], first_phi):
            self.lines[line] += f", [{value.name}, %{self._block}]"
        self.lines.append(f"br label %{head}")
        self._begin(after)
        self._join(self._exits.pop()[1], len(entering[1]))

    def leave_if(self, condition: Word) -> None:
        """The innermost loop."""
        (after, edges), (staying,) = self._exits[-1], self._labels(1)
        edges.append(self._edge())
        self._branch(condition.value, after, staying)
        self._begin(staying)

    @contextmanager
    def each(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Word]:
        index = self.variable(start)
        with self.repeat():
            self.leave_if(index >= stop)
            yield self.word(index)
            index.set(index + step)

    def _edge(self) -> _Edge:
        return self._block, [variable.value for variable in self._variables]

    def _join(self, edges: list[_Edge], kept: int) -> None:
        del self._variables[kept:]
        for number, variable in enumerate(self._variables):
            incoming = [(block, values[number]) for block, values in edges]
            is_same = len({value for _, value in incoming}) == 1
            variable.value = incoming[0][1] if is_same else self._phi(incoming)

    def _phi(self, incoming: list[tuple[str, Value]]) -> Value:
        type = incoming[0][1].type
        return self.emit(type, f"phi {type} " + ", ".join(f"[{v.name}, %{block}]" for block, v in incoming))
