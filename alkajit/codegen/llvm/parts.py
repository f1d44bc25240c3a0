"""Writes a long kernel as several functions, its parts, in modules that compile separately.

`codegen/partition.py` chooses the parts. The code that fills them need not know of them: any value may be
used in any function. It is stored in the scratch buffer where it is defined, and loaded where it is used.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from . import scratch
from .marks import ARGUMENT_MARK, PART_PREFIX
from .writer import POINTER, VOID, FunctionWriter, T, Type, Value, comma_list, digest

MAX_INLINED_CALLS = 128  # of helper functions in a GPU kernel: ptxas takes most of a minute for 700
_VALUE = re.compile(r"%v\d+_\d+")  # with the number of its function, and its own
_PARAMETER = re.compile(r"%(?!v\d|b\d)[\w.]+")
_SYMBOL = re.compile(r"@[\w.]+|!\d+")
_ATTRIBUTES = "convergent noinline nounwind"  # a part may hold a barrier
_GPU_ATTRIBUTES = f"{_ATTRIBUTES} noimplicitfloat"  # or LLVM tries to vectorise the loads, in quadratic time
_LOCAL = Type("ptr addrspace(5)")  # a pointer to a GPU thread's stack
_CONSTRAINTS = {"double": "d", "float": "f"}  # of inline assembly. Other arguments are 64-bit integers.


@dataclass
class Limits:
    """The lengths of code that suit a target's compilers, in simple instructions."""

    is_gpu: bool
    whole: int  # the longest kernel that is left in one function
    part: int  # the longest part
    module: int  # shorter parts share a module
    inlined: int  # a division, or a function of the math library
    called: int  # such a function, in a kernel that calls it too often to inline it
    copies: int  # how many loaded values a part keeps, rather than load them again


ON_CPU = Limits(False, whole=8000, part=2500, module=500, inlined=5, called=5, copies=32)
ON_GPU = Limits(True, whole=40_000, part=3000, module=500, inlined=30, called=6, copies=64)


@dataclass
class _Function:
    """The kernel's entry, or a part. Its lines have gaps for what is known only at the end."""

    prefix: str  # of its values' names
    lines: list[str] = field(default_factory=list)
    block: str = "entry"
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    allocations: list[str] = field(default_factory=list)
    # By line: the copy, the original, and the instruction.
    loads: dict[int, tuple[str, str, str]] = field(default_factory=dict)
    calls: dict[int, str] = field(default_factory=dict)  # by line: the part's prefix
    # The recently used values of other functions, oldest first, each with its copy and that copy's block.
    copies: dict[str, tuple[str, str]] = field(default_factory=dict)
    evicted: set[str] = field(default_factory=set)  # from those


class KernelWriter(FunctionWriter):
    """Writes a kernel. The code between `begin_part` and `end_part` becomes a function of its own."""

    def __init__(self, header: str, limits: Limits) -> None:
        super().__init__(header)
        self.limits = limits
        self._scratch = scratch.Scratch()
        self._stack = _LOCAL if limits.is_gpu else POINTER  # the type of the scratch buffer's address
        self._open = [_Function("%v0_")]  # the entry, and the parts that are being written
        self._parts: list[_Function] = []  # each comes after those that it calls
        self._arguments: dict[str, tuple[Type, Value, int]] = {}  # by name: as for `load_argument`
        self._resume()

    def begin_part(self) -> None:
        """Begin a part. It must end in the same branch or loop body."""
        self._open[-1].block = self._block
        self._open.append(_Function(f"%v{len(self._open) + len(self._parts)}_"))
        self._resume()

    def end_part(self) -> None:
        self._parts.append(part := self._open.pop())
        self._resume()
        self._open[-1].calls[len(self.lines)] = part.prefix
        self.lines.append("")

    def each_in_parts(self, items: Iterable[T]) -> Iterator[T]:
        is_in_part, end = False, len(self.lines) + max(self.limits.whole, self.limits.part)
        for item in items:
            if len(self.lines) > end:
                if is_in_part:
                    self.end_part()
                self.begin_part()
                is_in_part, end = True, self.limits.part
            yield item
        if is_in_part:
            self.end_part()

    def emit(self, type: Type, instruction: str) -> Value:
        if instruction.count("%v") != instruction.count(self._prefix):
            instruction = _VALUE.sub(lambda found: self._local_name(found[0]), instruction)
        value = super().emit(type, instruction)
        if type != VOID:
            self._scratch.define(value.name, type)
        return value

    def load_argument(self, type: Type, buffer: Value, offset: int, is_invariant: bool = False) -> Value:
        is_in_part = len(self._open) > 1
        if is_in_part and self.limits.is_gpu and buffer.type == POINTER:
            load = f"ld.b{32 if type.element == 'float' else 64} $0, [$1+{offset}]; {ARGUMENT_MARK}"
            constraints = f"={_CONSTRAINTS.get(type.element, 'l')},l"
            call = f'call {type} asm "{load}", "{constraints}"({buffer})'
            value = self.emit(type, f"{call} nounwind memory(none)")
        else:
            value = super().load_argument(type, buffer, offset, is_invariant or is_in_part)
        self._arguments[value.name] = type, buffer, offset
        return value

    def shared_memory(self, nbytes: int) -> Value:
        buffer = super().shared_memory(nbytes)  # the entry's module defines it, and passes on its address
        self.opening.append(f"%{buffer.name[1:]} = bitcast {buffer} to {buffer.type}")
        return self.parameter(buffer.type, f"%{buffer.name[1:]}")

    def stack_memory(self, nbytes: int, name: str = "stack", align: int = 8) -> Value:
        """Allocate a stack buffer. One that a part allocates is for that part alone."""
        if len(self._open) == 1:
            return super().stack_memory(nbytes, name, align)
        self._open[-1].allocations.append(f"%own.{name} = alloca [{nbytes} x i8], align {align}")
        return Value(POINTER, f"%own.{name}")

    def modules(self) -> Iterator[str]:
        """Yield each module's text as soon as it is known, so that its compile can start.

        A part is named by its text, so equal parts are defined once.
        """
        if not self._parts:
            yield from super().modules()
            return
        (entry,), (offsets, size), stack = self._open, self._scratch.lay_out(), self._stack
        calls: dict[str, str] = {}  # by the part's prefix
        symbols, group, group_lines = self._symbols(), dict[str, str](), 0
        attributes = _GPU_ATTRIBUTES if self.limits.is_gpu else _ATTRIBUTES
        for part in self._parts:
            body = self._body(part, offsets, calls)
            used = set(_PARAMETER.findall(body))
            parameters = [one for one in self.parameters if one.name in used]
            signature = f"({comma_list([f'{stack} noalias %scratch', *parameters])})"
            name = f"@{PART_PREFIX}{digest(signature + body)}"
            calls[part.prefix] = f"call void {name}{signature}" if body else ""
            if body and name not in symbols:
                symbols[name] = f"declare void {name}{signature} {attributes}"
                group[name] = f"define void {name}{signature} {attributes} {{\nentry:\n{body}\nret void\n}}"
                group_lines += group[name].count("\n")
            if group and (group_lines >= self.limits.module or part is self._parts[-1]):
                yield _module(group, symbols)
                group, group_lines = {}, 0
        buffer = f"%scratch.memory = alloca [{size} x i8], align {scratch.ALIGNMENT}"
        opcode = "bitcast" if stack == POINTER else "addrspacecast"
        cast = f"%scratch = {opcode} ptr %scratch.memory to {stack}"
        lines = [*self.opening, buffer, cast, self._body(entry, offsets, calls), "ret void", "}"]
        yield _module({"": "\n".join(lines)}, symbols)

    def _resume(self) -> None:
        function = self._open[-1]
        self._prefix, self._block, self._numbers = function.prefix, function.block, function.numbers
        self.lines = function.lines

    def _repeating(self) -> AbstractContextManager[None]:
        return self._scratch.loop()

    def _local(self, value: Value) -> Value:
        return Value(value.type, self._local_name(value.name)) if _VALUE.match(value.name) else value

    def _local_name(self, name: str) -> str:
        """Return the name of a value in this function, after loading it if another function defined it."""
        if name.startswith(self._prefix):
            return name
        function = self._open[-1]
        copy, block = function.copies.pop(name, ("", ""))
        if block != self._block:
            copy = self._load_copy(name, function)
        function.copies[name] = copy, self._block
        if len(function.copies) > self.limits.copies:
            function.evicted.add(oldest := next(iter(function.copies)))
            del function.copies[oldest]
        return copy

    def _load_copy(self, name: str, function: _Function) -> str:
        if name in self._arguments:
            return self.load_argument(*self._arguments[name]).name
        self._scratch.load(name)
        copy = super().emit(self._scratch.types[name], "").name
        # LLVM would merge a plain load with the one before it, and the copy would then be spilled.
        load = "load volatile" if name in function.evicted else "load"
        function.loads[len(self.lines) - 1] = copy, name, load
        return copy

    def _body(self, function: _Function, offsets: Mapping[str, int], calls: Mapping[str, str]) -> str:
        """Return a function's instructions, with the calls of parts and the scratch buffer's accesses."""
        lines, types, stack = function.lines.copy(), self._scratch.types, self._stack

        def access(copy: str, name: str) -> tuple[str, str]:
            locate = f"{copy}.slot = getelementptr inbounds i8, {stack} %scratch, i32 {offsets[name]}"
            return locate, f"{stack} {copy}.slot, align {scratch.alignment(types[name])}"

        for index, line in enumerate(function.lines):
            if (name := line.partition(" ")[0]) in offsets:
                while index + 1 < len(lines) and " = phi " in lines[index + 1]:  # phis must stay together
                    index += 1
                locate, address = access(name, name)
                lines[index] += f"\n{locate}\nstore {types[name]} {name}, {address}"
        for index, (copy, name, load) in function.loads.items():
            locate, address = access(copy, name)
            lines[index] = f"{locate}\n{copy} = {load} {types[name]}, {address}"
        for index, part in function.calls.items():
            lines[index] = calls[part]
        return "\n".join([*function.allocations, *filter(None, lines)]).replace(function.prefix, "%v")


def _module(functions: Mapping[str, str], symbols: Mapping[str, str]) -> str:
    """Return the text of a module with these functions, and all the symbols that they need."""
    texts, known = list(functions.values()), set(functions)
    for text in texts:  # which grows
        for name in dict.fromkeys(_SYMBOL.findall(text)):
            if name in symbols and name not in known:
                known.add(name)
                texts.append(symbols[name])
    return "\n".join([*texts, ""])
