"""Writes a long kernel as several functions, its parts, in modules that compile separately.

`codegen/partition.py` chooses the parts. The code that fills them need not know of them: any value may be
used in any function. `crossing.py` then finds it a place, in the registers of the calls or in memory.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from .crossing import LiveRanges
from .marks import ARGUMENT_MARK
from .modules import Function, ModuleWriter
from .values import POINTER, Type, Value
from .writer import FunctionWriter, T

_VALUE = re.compile(r"%v\d+_\d+")  # with the number of its function, and its own
_CONSTRAINTS = {"double": "d", "float": "f"}  # of inline assembly. Other arguments are 64-bit integers.


@dataclass
class Limits:
    """The lengths of code that suit a target's compilers, in simple instructions."""

    is_gpu: bool
    whole: int  # the longest kernel that is left in one function
    part: int  # the longest part
    module: int  # shorter parts share a module
    inlined: int  # a division, or a function of the math library
    called: int  # such an operation, where it calls a shared copy
    copies: int  # how many loaded values a part keeps, rather than load them again
    passed_bytes: int  # how many a call passes in registers


ON_CPU = Limits(False, whole=8000, part=2500, module=500, inlined=5, called=5, copies=32, passed_bytes=0)
# ptxas 13.0 fails on some functions whose parameters take over 576 bytes.
ON_GPU = Limits(True, whole=40_000, part=6000, module=500, inlined=30, called=6, copies=64, passed_bytes=512)


@dataclass
class _OpenFunction(Function):
    """A function, with the state of the writer in it."""

    block: str = "entry"
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    # The recently used values of other functions, oldest first, each with its copy and that copy's block.
    copies: dict[str, tuple[str, str]] = field(default_factory=dict)
    evicted: set[str] = field(default_factory=set)  # from those


class KernelWriter(FunctionWriter):
    """Writes a kernel. The code between `begin_part` and `end_part` becomes a function of its own."""

    def __init__(self, header: str, limits: Limits) -> None:
        super().__init__(header)
        self.limits = limits
        self._live = LiveRanges()
        self._open = [_OpenFunction("%v0_")]  # the entry, and the parts that are being written
        self._parts: list[Function] = []  # each comes after those that it calls
        self._arguments: dict[str, tuple[Type, Value, int]] = {}  # by name: as for `load_argument`
        self._resume()

    @property
    def has_parts(self) -> bool:
        return bool(self._parts)

    def begin_part(self) -> None:
        """Begin a part. It must end in the same branch or loop body."""
        self._open[-1].block = self._block
        prefix = f"%v{len(self._open) + len(self._parts)}_"
        self._open.append(_OpenFunction(prefix, boundaries=[self._live.boundary()]))
        self._resume()

    def end_part(self) -> None:
        self._parts.append(part := self._open.pop())
        part.boundaries.append(self._live.boundary())
        self._resume()
        self._open[-1].calls[len(self.lines)] = part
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
        if value.name:
            self._live.define(value.name, type)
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
        """Yield each module's text as soon as it is known, so that its compile can start."""
        if not self.has_parts:
            yield from super().modules()
            return
        (entry,), places = self._open, self._live.place(self.limits.passed_bytes)
        writer = ModuleWriter(places, self.parameters, self._symbols(), self.limits.is_gpu)
        yield from writer.helpers()
        yield from writer.parts(self._parts, self.limits.module)
        yield writer.entry(entry, self.opening)

    def _resume(self) -> None:
        function = self._open[-1]
        self._prefix, self._block, self._numbers = function.prefix, function.block, function.numbers
        self.lines = function.lines

    def _repeating(self) -> AbstractContextManager[None]:
        return self._live.loop()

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

    def _load_copy(self, name: str, function: _OpenFunction) -> str:
        if name in self._arguments:
            return self.load_argument(*self._arguments[name]).name
        self._live.load(name)
        copy = f"{self._prefix}{next(self._numbers)}"
        # LLVM would merge a plain load with the one before it, and the copy would then be spilled.
        function.loads[len(self.lines)] = copy, name, name in function.evicted
        self.lines.append("")
        return copy
