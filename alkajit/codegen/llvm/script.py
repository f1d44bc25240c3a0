"""A small DSL for integer LLVM code with variables, loops and atomics, written with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from .operators import Number
from .values import GLOBAL, I32, I64, POINTER, VOID, Type, Value
from .writer import FunctionWriter

_Edge = tuple[str, list[Value]]  # a CFG edge: its source block, and the value of each variable there


def _comparison(predicate: str) -> Callable[[Word, Operand], Word]:
    return lambda word, other: word.compare(predicate, other)


class Word(Number):
    """An unsigned i64 or a boolean (i1) LLVM value, with Python's operators, for use in a `Script`."""

    writer: Script

    __lt__, __ge__ = _comparison("ult"), _comparison("uge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def __invert__(self) -> Word:
        return self ^ -1

    def select(self, if_true: Operand, if_false: Operand) -> Word:
        sides = (self.writer.word(side).value for side in (if_true, if_false))
        return self.of(self.writer.select(self.value, *sides))

    def umin(self, other: Operand) -> Word:
        return (self < other).select(self, other)

    def umax(self, other: Operand) -> Word:
        return (self < other).select(other, self)


Operand = Word | int


class Variable(Word):
    """A mutable `Word`. It is in scope until the end of the `with` block that declares it."""

    def set(self, operand: Operand) -> None:
        self.value = self.lift(operand).value


class Words:
    """An array of i64. Elements that another thread may write meanwhile need the atomic methods."""

    element: ClassVar[Type] = I64

    def __init__(self, writer: Script, pointer: Value) -> None:
        self.writer = writer
        self._pointer = pointer

    def __getitem__(self, index: Operand) -> Word:
        return self._result(f"load {self.element}, {self._address(index)}")

    def __setitem__(self, index: Operand, operand: Operand) -> None:
        self.writer.emit(VOID, f"store {self._narrowed(operand)}, {self._address(index)}")

    def atomic_load(self, index: Operand) -> Word:
        return self._result(f"load atomic {self.element}, {self._address(index)} {self._ordering()}")

    def atomic_store(self, index: Operand, operand: Operand) -> None:
        instruction = f"store atomic {self._narrowed(operand)}, {self._address(index)} {self._ordering()}"
        self.writer.emit(VOID, instruction)

    def atomic_rmw(self, opcode: str, index: Operand, operand: Operand) -> Word:
        """Emit an atomic read-modify-write, and return the old value."""
        operands = f"{self._address(index)}, {self._narrowed(operand)}"
        return self._result(f"atomicrmw {opcode} {operands} {self._ordering()}")

    def compare_and_swap(self, index: Operand, operand: Operand) -> Word:
        """Store `operand` if the element is 0, atomically, and return the old value."""
        operands = f"{self._address(index)}, {self.element} 0, {self._narrowed(operand)}"
        instruction = f"cmpxchg {operands} {self._ordering('monotonic monotonic')}"
        pair = self.writer.emit(Type(f"{{{self.element}, i1}}"), instruction)
        return self._result(f"extractvalue {pair}, 0")

    def prefetch(self, index: Operand) -> None:
        if not self.writer.is_for_gpu:
            to_read_soon = map(I32.constant, (0, 3, 1))
            self.writer.call(VOID, "llvm.prefetch.p0", [self._address(index), *to_read_soon])

    def _ordering(self, name: str = "monotonic") -> str:
        scope = 'syncscope("device") ' if self.writer.is_for_gpu else ""
        return f"{scope}{name}, align {self.element.element_bytes}"

    def _address(self, index: Operand) -> Value:
        instruction = f"getelementptr {self.element}, {self._pointer}, {self.writer.word(index).value}"
        return self.writer.emit(self._pointer.type, instruction)

    def _narrowed(self, operand: Operand) -> Value:
        return self.writer.cast("trunc", self.writer.word(operand).value, self.element)

    def _result(self, instruction: str) -> Word:
        return Word(self.writer, self.writer.cast("zext", self.writer.emit(self.element, instruction), I64))


class Ids(Words):
    """An array of i32, whose elements are loaded and stored as words."""

    element = I32


class Script(FunctionWriter):
    """Writes a function with structured control flow. Variables become phi nodes, so it needs no mem2reg."""

    def __init__(self, header: str, is_for_gpu: bool) -> None:
        super().__init__(header)
        self.is_for_gpu = is_for_gpu
        self._variables: list[Variable] = []
        self._exits: list[tuple[str, list[_Edge]]] = []  # for each open loop: its exit label and edges

    def word(self, operand: Operand) -> Word:
        """Convert an integer to a word, or read a variable's current value."""
        return Word(self, operand.value if isinstance(operand, Word) else I64.constant(operand))

    def variable(self, operand: Operand) -> Variable:
        self._variables.append(Variable(self, self.word(operand).value))
        return self._variables[-1]

    def pointer(self, address: Word) -> Value:
        return self.cast("inttoptr", address.value, GLOBAL if self.is_for_gpu else POINTER)

    @contextmanager
    def if_then(self, condition: Word) -> Iterator[None]:
        (inside, after), skipping = self._labels(2), self._edge()
        self._branch(condition.value, inside, after)
        self._begin(inside)
        yield
        edges = [skipping, self._edge()]
        self._enter(after)
        self._join(edges, len(skipping[1]))

    @contextmanager
    def while_true(self) -> Iterator[None]:
        """Emit the block as a loop that only `break_if` ends."""
        (head, after), entering = self._labels(2), self._edge()
        self._enter(head)
        first_phi = len(self.lines)
        for variable in self._variables:
            variable.value = self._phi((entering[0], variable.value))
        self._exits.append((after, []))
        yield
        for line, value in enumerate(self._edge()[1][: len(entering[1])], first_phi):
            self.lines[line] += f", [{value.name}, %{self._block}]"
        self.lines.append(f"br label %{head}")
        self._begin(after)
        self._join(self._exits.pop()[1], len(entering[1]))

    def break_if(self, condition: Word) -> None:
        (after, edges), (staying,) = self._exits[-1], self._labels(1)
        edges.append(self._edge())
        self._branch(condition.value, after, staying)
        self._begin(staying)

    @contextmanager
    def for_range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Word]:
        index = self.variable(start)
        with self.while_true():
            self.break_if(index >= stop)
            yield self.word(index)
            index.set(index + step)

    def _edge(self) -> _Edge:
        return self._block, [variable.value for variable in self._variables]

    def _join(self, edges: list[_Edge], n_variables: int) -> None:
        del self._variables[n_variables:]
        for number, variable in enumerate(self._variables):
            incoming = [(block, values[number]) for block, values in edges]
            is_same = len({value for _, value in incoming}) == 1
            variable.value = incoming[0][1] if is_same else self._phi(*incoming)
