"""Completes the functions of a kernel in parts, and gives the texts of their modules."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from . import crossing
from .marks import HELPER_PREFIX, PART_PREFIX
from .values import POINTER, VOID, Type, Value, comma_list
from .writer import digest

_LOCAL_NAME = re.compile(r"%(?!v\d|b\d)[\w.]+")  # of neither a value nor a block
_SYMBOL = re.compile(r"@[\w.]+|!\d+")
_CALLED_HELPER = re.compile(rf"define internal (.* @{HELPER_PREFIX}.* noinline.*) {{\n")
_ATTRIBUTES = "convergent noinline nounwind"  # a part may hold a barrier
_GPU_ATTRIBUTES = f"{_ATTRIBUTES} noimplicitfloat"  # or LLVM tries to vectorise the loads, in quadratic time
_GPU_STACK = Type("ptr addrspace(5)")
_MAX_STACK_BYTES = 2**14  # of a CPU's scratch buffer, since a thread's stack may be small
# A kernel cannot fail, so it takes the stack after all if the heap is full.
_FROM_HEAP = """%scratch.heap = call ptr @malloc(i64 {size})
%scratch.failed = icmp eq ptr %scratch.heap, null
%scratch.size = select i1 %scratch.failed, i64 {size}, i64 0
%scratch.stack = alloca i8, i64 %scratch.size
%scratch.start = select i1 %scratch.failed, ptr %scratch.stack, ptr %scratch.heap
%scratch.padded = getelementptr i8, ptr %scratch.start, i64 {alignment}
%scratch.memory = call ptr @llvm.ptrmask.p0.i64(ptr %scratch.padded, i64 -{alignment})"""
_HEAP_FUNCTIONS = {
    "@malloc": "declare ptr @malloc(i64) nounwind",
    "@free": "declare void @free(ptr) nounwind",
    "@llvm.ptrmask.p0.i64": "declare ptr @llvm.ptrmask.p0.i64(ptr, i64)",
}


@dataclass
class Function:
    """The kernel's entry, or a part. Its lines have gaps for what is known only at the end."""

    prefix: str  # of its values' names
    lines: list[str] = field(default_factory=list)
    allocations: list[str] = field(default_factory=list)
    # By line: the name of the copy, that of the original, and whether the load is volatile.
    loads: dict[int, tuple[str, str, bool]] = field(default_factory=dict)
    calls: dict[int, "Function"] = field(default_factory=dict)  # by line
    boundaries: list[int] = field(default_factory=list)  # of a part: where it begins and ends
    name: str = ""  # of a part that is complete, unless it is empty
    parameters: Sequence[Value] = ()  # those of the kernel that it takes


class ModuleWriter:
    """Writes the modules of one kernel. `symbols` has the text of all that its functions refer to."""

    def __init__(
        self, places: crossing.Places, parameters: Sequence[Value], symbols: Mapping[str, str], is_gpu: bool
    ) -> None:
        self._places = places
        self._parameters = parameters
        self._symbols = dict(symbols)
        self._is_gpu = is_gpu
        self._scratch = Value(_GPU_STACK if is_gpu else POINTER, "%scratch")
        self._in_registers = set(itertools.chain(*places.passed))

    def helpers(self) -> Iterator[str]:
        """Yield a GPU kernel's one module of the helpers that are not inlined. Call this first.

        Warps run different parts at once, so a copy for each part would overflow the instruction cache.
        """
        shared = {}
        for name, text in self._symbols.items() if self._is_gpu else ():
            if header := _CALLED_HELPER.match(text):
                shared[name] = text.replace("internal ", "", 1)
                self._symbols[name] = f"declare {header[1]}"
        if shared:
            yield self._module(shared)

    def parts(self, parts: Sequence[Function], least_lines: int) -> Iterator[str]:
        """Yield modules of at least so many lines. Each part must come after those that it calls."""
        group, lines = dict[str, str](), 0
        for part in parts:
            if text := self._definition(part):
                group[part.name], lines = text, lines + text.count("\n")
            if group and (lines >= least_lines or part is parts[-1]):
                yield self._module(group)
                group, lines = {}, 0

    def entry(self, entry: Function, opening: Sequence[str]) -> str:
        opcode, size = "addrspacecast" if self._is_gpu else "bitcast", self._places.size
        if self._is_gpu or size <= _MAX_STACK_BYTES:
            scratch = [f"%scratch.memory = alloca [{size} x i8], align {crossing.ALIGNMENT}"]
        else:
            scratch = [_FROM_HEAP.format(size=size + crossing.ALIGNMENT, alignment=crossing.ALIGNMENT)]
            entry = replace(entry, lines=[*entry.lines, "call void @free(ptr %scratch.heap)"])
            self._symbols |= _HEAP_FUNCTIONS
        scratch.append(f"%scratch = {opcode} ptr %scratch.memory to {self._scratch.type}")
        return self._module({"": "\n".join([*opening, *scratch, self._body(entry, [], []), "}"])})

    def _definition(self, part: Function) -> str:
        """Name a part by its text, and return that. It is empty if the part is, or equals an earlier one."""
        if not any(part.lines) and not any(callee.name for callee in part.calls.values()):
            return ""
        arguments, results = self._passed(part)
        body = self._body(part, arguments, results)
        used = set(_LOCAL_NAME.findall(body))
        part.parameters = [one for one in self._parameters if one.name in used]
        own = (f"{self._places.types[name]} %in{number}" for number, name in enumerate(arguments))
        parameters = comma_list([f"{self._scratch.type} noalias %scratch", *part.parameters, *own])
        part.name = f"@{PART_PREFIX}{digest(parameters + body)}"
        if part.name in self._symbols:
            return ""
        attributes = _GPU_ATTRIBUTES if self._is_gpu else _ATTRIBUTES
        header = f"{self._struct(results)} {part.name}({parameters}) {attributes}"
        self._symbols[part.name] = f"declare {header}"
        return f"define {header} {{\nentry:\n{body}\n}}"

    def _body(self, function: Function, arguments: Sequence[str], results: Sequence[str]) -> str:
        """Return a function's instructions, with its gaps filled.

        A value that is passed in registers has a stack variable in each function, which LLVM then removes.
        """
        lines, types, offsets = function.lines.copy(), self._places.types, self._places.offsets
        variables: dict[str, str] = {}

        def access(name: str, own: str, template: str) -> str:
            """Complete a load or a store of the value `name`, which this function knows as `own`."""
            if name not in offsets:
                return template.format("ptr " + variables.setdefault(name, f"%variable{len(variables)}"))
            locate = f"{own}.slot = getelementptr inbounds i8, {self._scratch}, i32 {offsets[name]}\n"
            address = f"{self._scratch.type} {own}.slot, align {crossing.alignment(types[name])}"
            return locate + template.format(address)

        def load(name: str, own: str, is_volatile: bool = False) -> str:
            opcode = "load volatile" if is_volatile and name in offsets else "load"
            return access(name, own, f"{own} = {opcode} {types[name]}, {{}}")

        def store(name: str, own: str) -> str:
            return access(name, own, f"store {types[name]} {own}, {{}}")

        def call(part: Function, result: str) -> Iterator[str]:
            arguments, results = self._passed(part)
            own = [Value(types[name], f"{result}.in{number}") for number, name in enumerate(arguments)]
            yield from (load(name, value.name) for name, value in zip(arguments, own, strict=True))
            struct, operands = self._struct(results), comma_list([self._scratch, *part.parameters, *own])
            yield f"{result} = " * bool(results) + f"call {struct} {part.name}({operands})"
            for number, name in enumerate(results):
                yield f"{result}.out{number} = extractvalue {struct} {result}, {number}"
                yield store(name, f"{result}.out{number}")

        first = [store(name, f"%in{number}") for number, name in enumerate(arguments)]
        for index, line in enumerate(function.lines):
            if (name := line.partition(" ")[0]) in offsets or name in self._in_registers:
                while index + 1 < len(lines) and " = phi " in lines[index + 1]:  # phis must stay together
                    index += 1
                lines[index] += "\n" + store(name, name)
        for index, (copy, name, is_volatile) in function.loads.items():
            lines[index] = load(name, copy, is_volatile)
        for index, part in function.calls.items():
            lines[index] = "\n".join(call(part, f"%call{index}")) if part.name else ""
        struct, returned = self._struct(results), "poison"
        for number, name in enumerate(results):
            lines.append(load(name, own := f"%out{number}"))
            lines.append(f"{own}.all = insertvalue {struct} {returned}, {types[name]} {own}, {number}")
            returned = f"{own}.all"
        lines.append(f"ret {struct} {returned}" if results else "ret void")
        allocations = (f"{variable} = alloca {types[name]}" for name, variable in variables.items())
        text = "\n".join([*function.allocations, *allocations, *first, *filter(None, lines)])
        return text.replace(function.prefix, "%v")

    def _passed(self, part: Function) -> list[list[str]]:
        """Return the values that a part takes in registers, and those that it returns."""
        return [self._places.passed[boundary] for boundary in part.boundaries]

    def _struct(self, names: Sequence[str]) -> str:
        return f"{{{comma_list(map(self._places.types.get, names))}}}" if names else str(VOID)

    def _module(self, functions: Mapping[str, str]) -> str:
        """Return the text of a module with these functions, and all the symbols that they need."""
        texts, known = list(functions.values()), set(functions)
        for text in texts:  # which grows
            for name in dict.fromkeys(_SYMBOL.findall(text)):
                if name in self._symbols and name not in known:
                    known.add(name)
                    texts.append(self._symbols[name])
        return "\n".join([*texts, ""])
