"""Writes one LLVM function as text, which is several times quicker than building it as objects."""

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    @classmethod
    def of(cls, dtype: np.dtype[Any], lanes: int = 0) -> "Type":
        if dtype.kind == "f":
            return cls({8: "double", 4: "float", 2: "half"}[dtype.itemsize], lanes)
        return cls(f"i{8 * dtype.itemsize}", lanes)

    @property
    def mangled(self) -> str:
        """As in the names of intrinsics."""
        element = {"double": "f64", "float": "f32"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    @property
    def element_bytes(self) -> int:
        return {"double": 8, "float": 4}.get(self.element) or int(self.element[1:]) // 8

    def constant(self, value: float) -> "Value":
        """`value` must be one that the type holds exactly."""
        floating = self.element in ("double", "float")
        text = "0x" + struct.pack(">d", value).hex() if floating else str(int(value))
        return Value(self, f"splat ({self.element} {text})" if self.lanes else text)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


class Value(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


I32, I64, POINTER, VOID = Type("i32"), Type("i64"), Type("ptr"), Type("void")
GLOBAL = Type("ptr addrspace(1)")  # to a GPU's memory
# Comments that open and close a branch or a loop as a whole, and each block of statements inside one.
STATEMENT, LOOP, BLOCK, END = "; branch", "; loop", "; block", "; end"
OWN = "own_"  # begins the name of each function that a kernel brings with it
_LONGEST_INLINED = 40  # lines


@dataclass
class Loop:
    index: Value
    step: Value  # the loop's body may replace it
    carried: list[Value]  # as each pass begins, and so also after the last
    following: list[Value]  # the body sets these to what the next pass carries


@dataclass
class _OwnFunction:
    result: Type
    name: str
    parameters: Sequence[Value]
    attributes: str | None
    lines: list[str]
    calls: int = 0

    @property
    def text(self) -> str:
        is_inlined = self.calls == 1 or len(self.lines) <= _LONGEST_INLINED
        attributes = self.attributes or ("alwaysinline" if is_inlined else "noinline")
        signature = f"{self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        return "\n".join([f"define internal {signature} {attributes} nounwind {{", *self.lines])


class FunctionWriter:
    def __init__(self, header: str) -> None:
        self.declarations: dict[str, str] = {}  # by the name of the function called
        self.opening = [f"define {header} nounwind {{", "entry:"]
        self.lines: list[str] = []
        self._tables: list[str] = []
        self._own: dict[Hashable, _OwnFunction] = {}
        self.parameters: list[Value] = []
        self.types: dict[str, Type] = {}  # by name
        self._block = "entry"
        self._numbers = itertools.count()

    def module_text(self, functions: Sequence[Sequence[str]] = ()) -> str:
        """`functions` are lines to use in place of this one's, each up to its `ret`."""
        bodies = (
            line for lines in functions or [self.opening + self.lines] for line in (*lines, "ret void", "}")
        )
        own = (function.text for function in self._own.values())
        return "\n".join([*bodies, *own, *self.declarations.values(), *self._tables, ""])

    def table(self, values: Sequence[Value], pointer: Type) -> Value:
        name, space = f"@table{len(self._tables)}", pointer.element.removeprefix("ptr")
        entries = ", ".join(map(str, values))
        self._tables.append(
            f"{name} = private{space} constant [{len(values)} x {values[0].type}] [{entries}]"
        )
        return Value(pointer, name)

    def shared_memory(self, nbytes: int) -> Value:
        """Of a GPU's block of threads."""
        name = f"@table{len(self._tables)}"
        self._tables.append(f"{name} = internal addrspace(3) global [{nbytes} x i8] undef, align 8")
        return Value(Type("ptr addrspace(3)"), name)

    def stack_memory(self, nbytes: int, name: str = "stack") -> Value:
        """It counts as a parameter, so that every part of a long function gets it."""
        self.opening.append(f"%{name} = alloca [{nbytes} x i8], align 8")
        return self.parameter(POINTER, f"%{name}")

    def parameter(self, type: Type, name: str) -> Value:
        """One that the header declares."""
        self.parameters.append(Value(type, name))
        return self.parameters[-1]

    def emit(self, type: Type, instruction: str) -> Value:
        if type == VOID:
            self.lines.append(instruction)
            return Value(VOID, "")
        name = f"%v{next(self._numbers)}."  # the dot keeps a name from being the start of another
        self.types[name] = type
        self.lines.append(f"{name} = {instruction}")
        return Value(type, name)

    def call(self, result: Type, name: str, arguments: Sequence[Value]) -> Value:
        if name not in self.declarations:
            types = ", ".join(str(argument.type) for argument in arguments)
            self.declarations[name] = f"declare {result} @{name}({types}) nounwind"
        return self.emit(result, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def call_own(
        self,
        key: Hashable,
        name: str,
        attributes: str | None,
        write: Callable[..., Value],
        *arguments: Value,
    ) -> Value:
        """The first call with this key and these types defines the function.

        `write` gets its writer and its parameters. Without `attributes`, a short or lone call is inlined.
        """
        if (key := (key, *(argument.type for argument in arguments))) not in self._own:
            inner = FunctionWriter("")
            inner.declarations, inner._tables, inner._own = self.declarations, self._tables, self._own
            parameters = [Value(argument.type, f"%x{number}") for number, argument in enumerate(arguments)]
            result = write(inner, *parameters)
            lines = ["entry:", *inner.lines, f"ret {result}", "}"]
            self._own[key] = _OwnFunction(
                result.type, f"{OWN}{name}_{len(self._own)}", parameters, attributes, lines
            )
        function = self._own[key]
        function.calls += 1
        return self.emit(
            function.result, f"call {function.result} @{function.name}({', '.join(map(str, arguments))})"
        )

    def binary(self, opcode: str, left: Value, right: Value) -> Value:
        return self.emit(left.type, f"{opcode} {left}, {right.name}")

    def cast(self, opcode: str, value: Value, type: Type) -> Value:
        return self.emit(type, f"{opcode} {value} to {type}")

    def less(self, left: Value, right: Value) -> Value:
        return self.emit(Type("i1", left.type.lanes), f"icmp ult {left}, {right.name}")

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        """Of reals."""
        return self.emit(Type("i1", left.type.lanes), f"fcmp {predicate} {left}, {right.name}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def any(self, condition: Value) -> Value:
        if not condition.type.lanes:
            return condition
        return self.call(Type("i1"), f"llvm.vector.reduce.or.{condition.type.mangled}", [condition])

    def load(self, type: Type, address: Value, is_invariant: bool = False) -> Value:
        """Host arrays may be misaligned. Those on a GPU, which have an address space, never are.

        A load of what the kernel never writes may move ahead of its stores.
        """
        notes = ", align 1" * (address.type == POINTER) + ", !invariant.load !{}" * is_invariant
        return self.emit(type, f"load {type}, {address}{notes}")

    def store(self, address: Value, value: Value) -> None:
        """On a GPU, the address is aligned for the whole value."""
        alignment = f", align {value.type.element_bytes}" if address.type == POINTER else ""
        self.emit(VOID, f"store {value}, {address}{alignment}")

    def gather(self, addresses: Value, mask: Value, otherwise: Value) -> Value:
        name = f"llvm.masked.gather.{otherwise.type.mangled}.v{mask.type.lanes}p0"
        return self.call(otherwise.type, name, [addresses, mask, otherwise])

    def offset(self, pointer: Value, nbytes: Value) -> Value:
        return self.emit(
            Type(pointer.type.element, nbytes.type.lanes), f"getelementptr i8, {pointer}, {nbytes}"
        )

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(Type(first.type.element, len(lanes)), f"shufflevector {first}, {second}, {mask}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        type = Type(scalar.type.element, lanes)
        vector = self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
        return self.shuffle(vector, vector, [0] * lanes)

    def interleave(self, first: Value, second: Value) -> Value:
        """Of two scalars, a vector of two."""
        first, second = (value if value.type.lanes else self.splat(value, 1) for value in (first, second))
        lanes = first.type.lanes
        return self.shuffle(first, second, [lane + start for lane in range(lanes) for start in (0, lanes)])

    def with_element(self, value: Value, type: Type) -> Value:
        """A float or a vector of floats, in the precision of `type`."""
        if value.type.element == type.element:
            return value
        is_wider = value.type.element == "half" or type.element == "double"
        return self.cast("fpext" if is_wider else "fptrunc", value, Type(type.element, value.type.lanes))

    def with_lanes(self, value: Value, lanes: int) -> Value:
        """A vector of a scalar, or the scalar of a vector whose lanes are all equal."""
        if value.type.lanes == lanes:
            return value
        if lanes:
            return self.splat(value, lanes)
        return self.lane(value, 0)

    def lane(self, vector: Value, lane: int) -> Value:
        return self.emit(Type(vector.type.element), f"extractelement {vector}, i32 {lane}")

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = Value(Type(scalars[0].type.element, len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def choose(
        self, condition: Value, side: Callable[[bool], Sequence[Value]], is_rare: bool = False
    ) -> list[Value]:
        """Branch to what `side(True)` or `side(False)` emits, and merge the values that they return."""
        if_true, if_false, join = self._labels(3)
        with self._marked(STATEMENT):
            self._branch(condition, if_true, if_false)
            if is_rare:
                self.lines[-1] += ', !prof !{!"branch_weights", i32 1, i32 2000}'
            sides = []
            for label in (if_true, if_false):
                self._begin(label)
                with self._marked(BLOCK):
                    values = side(label == if_true)
                sides.append([(value.type, f"[{value.name}, %{self._block}]") for value in values])
                self.lines.append(f"br label %{join}")
            self._begin(join)
            return [self.emit(type, f"phi {type} {a}, {b}") for (type, a), (_, b) in zip(*sides, strict=True)]

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[list[Value]]:
        """Values that the block adds to the list can be used after it. They are 0 if it is skipped."""
        before, (inside, after) = self._block, self._labels(2)
        values: list[Value] = []
        with self._marked(STATEMENT):
            self._branch(condition, inside, after)
            self._begin(inside)
            with self._marked(BLOCK):
                yield values
            last = self._block
            self._enter(after)
            values[:] = [
                self.emit(type, f"phi {type} [{name}, %{last}], [zeroinitializer, %{before}]")
                for type, name in values
            ]

    @contextmanager
    def loop(self, start: Value, stop: Value, step: Value, initial: Sequence[Value] = ()) -> Iterator[Loop]:
        before, (head, inside, latch, after) = self._block, self._labels(4)
        with self._marked(LOOP):
            self._enter(head)
            first_phi = len(self.lines)
            index, *carried = (
                self.emit(type, f"phi {type} [{name}, %{before}]") for type, name in (start, *initial)
            )
            loop = Loop(index, step, carried, [])
            self._branch(self.less(index, stop), inside, after)
            self._begin(inside)
            with self._marked(BLOCK):
                yield loop
            self._enter(latch)
            for line, value in enumerate([self.binary("add", index, loop.step), *loop.following], first_phi):
                self.lines[line] += f", [{value.name}, %{latch}]"
            self.lines.append(f"br label %{head}")
            self._begin(after)

    @contextmanager
    def _marked(self, comment: str) -> Iterator[None]:
        self.lines.append(comment)
        yield
        self.lines.append(END)

    def _branch(self, condition: Value, if_true: str, if_false: str) -> None:
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _enter(self, label: str) -> None:
        self.lines.append(f"br label %{label}")
        self._begin(label)

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label
