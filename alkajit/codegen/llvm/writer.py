"""Writes one LLVM function as text, which is several times quicker than building it as objects."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from .marks import HELPER_PREFIX
from .values import I64, POINTER, VOID, Type, Value, comma_list, constant_vector, new_value

T = TypeVar("T")

NO_UNROLLING = "llvm.loop.unroll.disable"  # marks the loops that we have unrolled, and what they leave
_LONGEST_INLINED = 40  # lines
_FOLDED = {"add": operator.add, "mul": operator.mul}


def digest(text: str) -> str:
    """Make a symbol's suffix from its definition, so that it does not depend on what else is defined."""
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


@dataclass
class Loop:
    """The induction variable and the loop-carried values of a loop that is being emitted."""

    index: Value
    step: Value  # the loop's body may replace it
    carried: list[Value]  # phis: the values at the start of an iteration, and after the last
    next: list[Value]  # the body sets these to the values for the next iteration


@dataclass
class _Helper:
    """An internal function that the kernel calls, defined in the same module."""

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
        signature = f"{self.result} @{self.name}({comma_list(self.parameters)})"
        return "\n".join([f"define internal {signature} {attributes} nounwind {{", *self.lines])


class FunctionWriter:
    """Builds the text of one LLVM function and of its module, an instruction at a time."""

    def __init__(self, header: str) -> None:
        self.declarations: dict[str, str] = {}  # by the name of the function called
        self.opening = [f"define {header} nounwind {{", "entry:"]
        self.lines: list[str] = []
        self._globals: dict[str, str] = {}  # the definitions of data and metadata, by symbol
        self._helpers: dict[Hashable, _Helper] = {}
        self.parameters: list[Value] = []
        # By the name of a float: the integer that it was converted from, and whether that is signed.
        self.integer_sources: dict[str, tuple[Value, bool]] = {}
        self.is_cold = False  # whether the code being written rarely runs, so that its calls are not inlined
        self.thread_shared_bytes = 0  # of dynamic shared memory, for each thread of a GPU block
        self._block = "entry"
        self._prefix = "%v"  # of the values' names
        self._numbers = itertools.count()

    def module_text(self) -> str:
        return "\n".join([*self.opening, *self.lines, "ret void", "}", *self._symbols().values(), ""])

    def modules(self) -> Iterable[str]:
        """Give the texts of the modules to compile and link. This function lies in the last."""
        return [self.module_text()]

    def _symbols(self) -> dict[str, str]:
        """Return the definition or the declaration of each symbol that the function may use."""
        helpers = {f"@{helper.name}": helper.text for helper in self._helpers.values()}
        return helpers | {f"@{name}": text for name, text in self.declarations.items()} | self._globals

    def table(self, values: Sequence[Value], pointer: Type) -> Value:
        """Define a constant array in the address space of `pointer`, and return its address."""
        type, space = f"[{len(values)} x {values[0].type}]", pointer.element.removeprefix("ptr")
        definition = f"private{space} constant {type} [{comma_list(values)}]"
        name = f"@table_{digest(definition)}"
        self._globals[name] = f"{name} = {definition}"
        return Value(pointer, name)

    def shared_memory(self, nbytes: int) -> Value:
        """Declare a buffer in the shared memory of a GPU block, and return its address."""
        name = f"@buffer{len(self._globals)}"
        self._globals[name] = f"{name} = internal addrspace(3) global [{nbytes} x i8] undef, align 16"
        return Value(Type("ptr addrspace(3)"), name)

    def dynamic_shared_memory(self, thread_bytes: int) -> Value:
        """Return the address of the shared memory that each launch must give a block, by its threads."""
        self.thread_shared_bytes = max(self.thread_shared_bytes, thread_bytes)
        self._globals["@dynamic"] = "@dynamic = external addrspace(3) global [0 x i8], align 16"
        return Value(Type("ptr addrspace(3)"), "@dynamic")

    def stack_memory(self, nbytes: int, name: str = "stack", align: int = 8) -> Value:
        """Allocate a stack buffer. It is listed as a parameter, so that a kernel's parts receive it."""
        self.opening.append(f"%{name} = alloca [{nbytes} x i8], align {align}")
        return self.parameter(POINTER, f"%{name}")

    def parameter(self, type: Type, name: str) -> Value:
        """Register a parameter that the header declares, and return its value."""
        self.parameters.append(Value(type, name))
        return self.parameters[-1]

    def emit(self, type: Type, instruction: str) -> Value:
        if type == VOID:
            self.lines.append(instruction)
            return Value(VOID, "")
        name = f"{self._prefix}{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return new_value((type, name))

    def load_argument(self, type: Type, buffer: Value, offset: int, is_invariant: bool = False) -> Value:
        """Load a word from a buffer that is a parameter, and that the kernel never writes."""
        return self.load(type, self.offset(buffer, I64.constant(offset)), 8, is_invariant)

    def each_in_parts(self, items: Iterable[T]) -> Iterable[T]:
        """Iterate over items whose code may be long. A `KernelWriter` then moves it into parts."""
        return items

    def call(self, result: Type, name: str, arguments: Sequence[Value]) -> Value:
        if name not in self.declarations:
            types = comma_list(argument.type for argument in arguments)
            self.declarations[name] = f"declare {result} @{name}({types}) nounwind"
        return self.emit(result, self._call_text(result, name, arguments))

    def call_helper(
        self, key: Hashable, name: str, attributes: str | None, write: Callable[..., Value], *arguments: Value
    ) -> Value:
        """Emit a call to an internal function, which is defined once for each key and argument types.

        `write` takes the function's writer and parameters, and returns its result. Without `attributes`, the
        function is inlined if it is short or called once.
        """
        if (key := (key, *(argument.type for argument in arguments))) not in self._helpers:
            inner = FunctionWriter("")
            inner.declarations, inner._globals = self.declarations, self._globals
            inner._helpers = self._helpers
            parameters = [Value(argument.type, f"%x{number}") for number, argument in enumerate(arguments)]
            result = write(inner, *parameters)
            lines = ["entry:", *inner.lines, f"ret {result}", "}"]
            name = f"{HELPER_PREFIX}{name}_{digest(repr((parameters, attributes, lines)))}"
            equal = (helper for helper in self._helpers.values() if helper.name == name)
            self._helpers[key] = next(equal, _Helper(result.type, name, parameters, attributes, lines))
        helper = self._helpers[key]
        helper.calls += 1
        return self.emit(helper.result, self._call_text(helper.result, helper.name, arguments))

    def _call_text(self, result: Type, name: str, arguments: Sequence[Value]) -> str:
        attribute = " noinline" if self.is_cold and not name.startswith("llvm.") else ""
        return f"call {result!s} @{name}({comma_list(arguments)}){attribute}"

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Call an overloaded LLVM intrinsic, such as `umin`, whose result has its first operand's type."""
        return self.call(operands[0].type, f"llvm.{name}.{operands[0].type.mangled}", operands)

    def binary(self, opcode: str, left: Value, right: Value | int) -> Value:
        right = right if isinstance(right, Value) else left.type.constant(right)
        # Without its optimiser, LLVM computes a constant offset at run time if that crosses a block.
        if left.name.isdigit() and right.name.isdigit() and opcode in _FOLDED and left.type == I64:
            return I64.constant(_FOLDED[opcode](int(left.name), int(right.name)) % 2**64)
        return self.emit(left.type, f"{opcode} {left}, {right.name}")

    def cast(self, opcode: str, value: Value, type: Type) -> Value:
        """Convert a value to `type`, unless it has that type already."""
        result = value if value.type == type else self.emit(type, f"{opcode} {value} to {type}")
        if opcode in ("sitofp", "uitofp"):
            self.integer_sources[result.name] = value, opcode == "sitofp"
        return result

    def less(self, left: Value, right: Value | int) -> Value:
        """Emit the unsigned integer comparison `left < right`."""
        return self.compare("ult", left, right if isinstance(right, Value) else left.type.constant(right))

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        opcode = "fcmp" if left.type.is_float else "icmp"
        return self.emit(Type("i1", left.type.lanes), f"{opcode} {predicate} {left}, {right.name}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def any(self, condition: Value) -> Value:
        if not condition.type.lanes:
            return condition
        return self.call(Type("i1"), f"llvm.vector.reduce.or.{condition.type.mangled}", [condition])

    def load(self, type: Type, address: Value, align: int = 0, is_invariant: bool = False) -> Value:
        """Emit a load. By default it is unaligned on the host, where arrays may be. GPU arrays never are.

        `is_invariant` says that the kernel never writes there, so the load may move ahead of stores.
        """
        align = align or int(address.type == POINTER)
        suffix = f", align {align}" * bool(align) + ", !invariant.load !{}" * is_invariant
        return self.emit(type, f"load {type}, {address}{suffix}")

    def store(self, address: Value, value: Value) -> None:
        """Emit a store. On a GPU, the address must be aligned for the whole value."""
        alignment = f", align {value.type.element_bytes}" if address.type == POINTER else ""
        self.emit(VOID, f"store {value}, {address}{alignment}")

    def masked_load(self, address: Value, mask: Value, otherwise: Value) -> Value:
        name = f"llvm.masked.load.{otherwise.type.mangled}.p0"
        return self.call(otherwise.type, name, [address, mask, otherwise])

    def gather(self, addresses: Value, mask: Value, otherwise: Value) -> Value:
        name = f"llvm.masked.gather.{otherwise.type.mangled}.v{mask.type.lanes}p0"
        return self.call(otherwise.type, name, [addresses, mask, otherwise])

    def offset(self, pointer: Value, nbytes: Value) -> Value:
        type = Type(pointer.type.element, nbytes.type.lanes)
        return self.emit(type, f"getelementptr i8, {pointer}, {nbytes}")

    def advance(self, pointer: Value, index: Value, stride: Value | int) -> Value:
        """Return the address `pointer + index * stride`, with the stride in bytes."""
        return self.offset(pointer, self.binary("mul", index, stride))

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        mask = constant_vector("i32", lanes)
        return self.emit(Type(first.type.element, len(lanes)), f"shufflevector {first}, {second}, {mask}")

    def concatenate(self, low: Value, high: Value) -> Value:
        return self.shuffle(low, high, range(2 * low.type.lanes))

    def splat(self, scalar: Value, lanes: int) -> Value:
        type = Type(scalar.type.element, lanes)
        vector = self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
        vector = self.shuffle(vector, vector, [0] * lanes)
        if scalar.name in self.integer_sources:
            self.integer_sources[vector.name] = self.integer_sources[scalar.name]
        return vector

    def interleave(self, first: Value, second: Value) -> Value:
        """Alternate the lanes of two vectors. Two scalars give a vector of two."""
        first, second = (value if value.type.lanes else self.splat(value, 1) for value in (first, second))
        lanes = first.type.lanes
        return self.shuffle(first, second, [lane + start for lane in range(lanes) for start in (0, lanes)])

    def with_element(self, value: Value, type: Type) -> Value:
        """Extend or truncate a float, or a vector of floats, to the precision of `type`."""
        is_wider = value.type.element == "half" or type.element == "double"
        return self.cast("fpext" if is_wider else "fptrunc", value, Type(type.element, value.type.lanes))

    def with_lanes(self, value: Value, lanes: int) -> Value:
        """Splat a scalar to `lanes` lanes, or with 0 lanes take the scalar from a uniform vector."""
        if value.type.lanes == lanes:
            return value
        return self.splat(value, lanes) if lanes else self.lane(value, 0)

    def lane(self, vector: Value, lane: int) -> Value:
        return self.emit(Type(vector.type.element), f"extractelement {vector}, i32 {lane}")

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = Value(Type(scalars[0].type.element, len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def if_else(
        self, condition: Value, side: Callable[[bool], Sequence[Value] | None], is_unlikely: bool = False
    ) -> list[Value]:
        """Emit an if-else whose arms `side(True)` and `side(False)` write. Return phis of their results."""
        if_true, if_false, join = self._labels(3)
        self._branch(condition, if_true, if_false)
        if is_unlikely:
            self.lines[-1] += ', !prof !{!"branch_weights", i32 1, i32 2000}'
        sides = []
        for label in (if_true, if_false):
            self._begin(label)
            sides.append(self._leaving(side(label == if_true) or ()))
            self.lines.append(f"br label %{join}")
        self._begin(join)
        return [self._phi(*incoming) for incoming in zip(*sides, strict=True)]

    def switch(self, selector: Value, cases: Mapping[int, Callable[[], Sequence[Value]]]) -> list[Value]:
        """Emit a jump to the case that `selector` names, which must exist. Return phis of their results."""
        selector = self._local(selector)
        *labels, never, join = self._labels(len(cases) + 2)
        targets = (f"{selector.type.constant(n)}, label %{at}" for n, at in zip(cases, labels, strict=True))
        self.lines += [f"switch {selector}, label %{never} [{' '.join(targets)}]", f"{never}:", "unreachable"]
        results = []
        for label, case in zip(labels, cases.values(), strict=True):
            self._begin(label)
            results.append(self._leaving(case()))
            self.lines.append(f"br label %{join}")
        self._begin(join)
        return [self._phi(*incoming) for incoming in zip(*results, strict=True)]

    def do_while(
        self, initial: Sequence[Value], iteration: Callable[[list[Value]], tuple[list[Value], Value]]
    ) -> None:
        """Emit a loop that runs at least once. `iteration` gives the next values, and whether to go on."""
        entering, (head, after) = self._leaving(initial), self._labels(2)
        with self._repeating():
            self._enter(head)
            first_phi = len(self.lines)
            following, condition = iteration(list(map(self._phi, entering)))
            self._close_phis(first_phi, following)
            self._branch(condition, head, after)
        self._begin(after)

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[list[Value]]:
        """Emit the `with` block as an if-then. Values put in the yielded list become phis, 0 if skipped."""
        before, (inside, after) = self._block, self._labels(2)
        values: list[Value] = []
        self._branch(condition, inside, after)
        self._begin(inside)
        yield values
        taken = self._leaving(values)
        self._enter(after)
        values[:] = [self._phi(edge, (before, Value(edge[1].type, "zeroinitializer"))) for edge in taken]

    @contextmanager
    def loop(
        self, start: Value, stop: Value, step: Value, initial: Sequence[Value] = (), may_unroll: bool = True
    ) -> Iterator[Loop]:
        """Emit the `with` block as a loop over an unsigned range, carrying values that start at `initial`."""
        entering, (head, inside, latch, after) = self._leaving([start, *initial]), self._labels(4)
        with self._repeating():
            self._enter(head)
            first_phi = len(self.lines)
            index, *carried = map(self._phi, entering)
            loop = Loop(index, step, carried, [])
            self._branch(self.less(index, stop), inside, after)
            self._begin(inside)
            yield loop
            self._enter(latch)
            self._close_phis(first_phi, [self.binary("add", index, loop.step), *loop.next])
        self.lines.append(f"br label %{head}" + ("" if may_unroll else self._no_unrolling()))
        self._begin(after)

    def _no_unrolling(self) -> str:
        """Define the metadata that keeps LLVM and ptxas from unrolling a loop, and return its attachment."""
        self._globals["!0"] = f'!0 = distinct !{{!0, !{{!"{NO_UNROLLING}"}}}}'
        return ", !llvm.loop !0"

    def _repeating(self) -> AbstractContextManager[None]:
        """Enclose the code of a loop, for a `KernelWriter` to know."""
        return nullcontext()

    def _local(self, value: Value) -> Value:
        """Make a value available in this function. A `KernelWriter` may have defined it in another."""
        return value

    def _leaving(self, values: Iterable[Value]) -> list[tuple[str, Value]]:
        """Return the operands of the phis that take these values from the current block."""
        return [(self._block, self._local(value)) for value in values]

    def _close_phis(self, first_line: int, values: Iterable[Value]) -> None:
        """Add the back edge from the current block to a loop's phis."""
        for line, (block, value) in enumerate(self._leaving(values), first_line):
            self.lines[line] += f", [{value.name}, %{block}]"

    def _phi(self, *incoming: tuple[str, Value]) -> Value:
        """Emit a phi, given each predecessor block with its value."""
        type = incoming[0][1].type
        return self.emit(type, f"phi {type} " + comma_list(f"[{v.name}, %{block}]" for block, v in incoming))

    def _branch(self, condition: Value, if_true: str, if_false: str) -> None:
        condition = self._local(condition)
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _enter(self, label: str) -> None:
        self.lines.append(f"br label %{label}")
        self._begin(label)

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label
