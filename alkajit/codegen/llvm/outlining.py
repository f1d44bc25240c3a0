"""Outlines runs of a long LLVM function into short ones: LLVM and ptxas are superlinear in function length.

It works on the lines of a `FunctionWriter`, whose comments mark the nesting. Each outlined part is a
single-entry, single-exit run of statements. Values pass between parts through a scratch buffer.
"""

import bisect
import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from alkajit.errors import UnsupportedError
from .writer import BLOCK, BRANCH, END, LOOP, FunctionWriter, Type

_PART_LINES = 400
_MAX_SLOTS = 2**15  # 4 MiB of a CPU thread's stack, or 256 KiB for each GPU thread
_NAME = re.compile(r"%v\d+\.")
_INCOMING = re.compile(r"\[(%v\d+\.), %(\w+)\]")


class _Use(NamedTuple):
    """One use of an SSA value."""

    name: str
    needed_at: int  # the line itself, or for a phi the branch that leads to it
    line: int
    text: str  # the use's own text in the line


@dataclass
class _NestingLevel:
    """The state of one enclosing branch, loop or block, while `_choose_parts` scans the lines."""

    may_cut: bool
    start: int  # the first line that is not yet in a part
    pending: int = 0  # the lines from there on, without those of nested parts
    calls: int = 0  # the parts outlined so far


def outline(writer: FunctionWriter, is_convergent: bool = False, only_in_blocks: bool = False) -> str:
    """Split the function into short ones, and return the module. `only_in_blocks` spares the top level."""
    lines = [*writer.lines, "; return"]
    stops = _choose_parts(lines, only_in_blocks)
    owners = _enclosing_parts(len(lines), stops)
    definitions = {line[: line.index(" ")]: index for index, line in enumerate(lines) if line[0] == "%"}
    loads = [use for use in _uses(lines) if owners[definitions[use.name]] != owners[use.line]]
    offsets, size = _allocate_slots(writer, definitions, loads)

    before: dict[int, list[str]] = defaultdict(list)  # by line
    after: dict[int, list[str]] = defaultdict(list)
    edited = list(lines)

    def slot(name: str, copy: str) -> tuple[str, str]:
        locate = f"{copy}.slot = getelementptr i8, ptr %scratch, i64 {offsets[name]}"
        return locate, f"ptr {copy}.slot, align 8"

    for name in offsets:
        index = definitions[name]
        while " = phi " in lines[index + 1]:  # nothing may come between a block's phis
            index += 1
        locate, address = slot(name, name)
        after[index] += locate, f"store {writer.types[name]} {name}, {address}"
    for number, (name, index, user, text) in enumerate(loads):
        locate, address = slot(name, copy := f"%loaded{number}")
        before[index] += locate, f"{copy} = load {writer.types[name]}, {address}"
        edited[user] = edited[user].replace(text, text.replace(name, copy))
    for index in before.keys() | after.keys():
        edited[index] = "\n".join([*before[index], edited[index], *after[index]])
    return _assemble(writer, edited, stops, size, "convergent " * is_convergent + "noinline nounwind")


def _choose_parts(lines: Sequence[str], only_in_blocks: bool) -> dict[int, int]:
    """Choose the line ranges to outline, as a map from start to stop. The ranges may nest."""
    stops: dict[int, int] = {}
    levels = [_NestingLevel(not only_in_blocks, 0)]
    for index, line in enumerate(lines):
        level = levels[-1]
        if level.may_cut and level.pending >= _PART_LINES:
            stops[level.start] = index
            level.start, level.pending, level.calls = index, 0, level.calls + 1
        if line == END:
            levels.pop()
            levels[-1].pending += level.pending + level.calls
        elif line in (BRANCH, LOOP, BLOCK):
            levels.append(_NestingLevel(line == BLOCK, index + 1))
        else:
            level.pending += 1
    return stops


def _enclosing_parts(count: int, stops: dict[int, int]) -> list[int]:
    """List, for each line, the start of the innermost outlined range that contains it, or -1."""
    owners, open_parts = [], [-1]
    for index in range(count):
        if stops.get(open_parts[-1]) == index:
            open_parts.pop()
        if index in stops:
            open_parts.append(index)
        owners.append(open_parts[-1])
    return owners


def _uses(lines: Sequence[str]) -> list[_Use]:
    branches, label = {}, "entry"
    for index, line in enumerate(lines):
        if line.endswith(":"):
            label = line[:-1]
        elif line.startswith("br "):
            branches[label] = index
    uses = []
    for index, line in enumerate(lines):
        if " = phi " in line:
            uses += [_Use(edge[1], branches[edge[2]], index, edge[0]) for edge in _INCOMING.finditer(line)]
        else:
            uses += [_Use(name, index, index, name) for name in dict.fromkeys(_NAME.findall(line, 1))]
    return uses


def _allocate_slots(
    writer: FunctionWriter, definitions: dict[str, int], loads: list[_Use]
) -> tuple[dict[str, int], int]:
    """Assign scratch offsets by linear scan to the values that cross functions. Also return the size."""
    live_until = _live_range_ends(writer.lines, definitions, loads)
    offsets: dict[str, int] = {}
    busy: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by size: heaps of (live until, offset)
    size = 0
    for name in sorted(live_until, key=definitions.__getitem__):
        slots = busy[nbytes := _slot_bytes(writer.types[name])]
        if slots and slots[0][0] < definitions[name]:
            offsets[name] = heapq.heappop(slots)[1]
        else:
            offsets[name] = -(-size // nbytes) * nbytes
            size = offsets[name] + nbytes
        heapq.heappush(slots, (live_until[name], offsets[name]))
    if (count := sum(map(len, busy.values()))) > _MAX_SLOTS:
        raise UnsupportedError(
            f"the expression holds {count:,} intermediate values at once, and the limit is {_MAX_SLOTS:,}",
            "Compile its outputs as several functions, or write its long sums as Sum.",
        )
    return offsets, size


def _slot_bytes(type: Type) -> int:
    """The room for a value in the scratch buffer: at least a word, and at least a byte for each lane."""
    element_bytes = 8 if type.element.startswith("ptr") else type.element_bytes
    return max(8, max(type.lanes, 1) * max(element_bytes, 1))


def _live_range_ends(lines: Sequence[str], definitions: dict[str, int], loads: list[_Use]) -> dict[str, int]:
    """Find the last line on which each value is live. A value live into a loop lives until its end."""
    needed_at = defaultdict(list)
    for use in loads:
        needed_at[use.needed_at].append(use.name)
    last: dict[str, int] = {}
    opened: list[str] = []
    loop_starts: list[int] = []
    live_through: list[set[str]] = []
    for index, line in enumerate(lines):
        for name in needed_at.get(index, ()):
            last[name] = index
            if (outermost := bisect.bisect(loop_starts, definitions[name])) < len(live_through):
                live_through[outermost].add(name)
        if line in (BRANCH, LOOP, BLOCK):
            opened.append(line)
            if line == LOOP:
                loop_starts.append(index)
                live_through.append(set())
        elif line == END and opened.pop() == LOOP:
            loop_starts.pop()
            last |= dict.fromkeys(live_through.pop(), index)
    return last


def _assemble(
    writer: FunctionWriter, lines: Sequence[str], stops: dict[int, int], size: int, attributes: str
) -> str:
    """Replace each outlined range by a call to a new function, and return the module's text."""
    parameters = "".join(f", {parameter}" for parameter in writer.parameters)
    functions = [[*writer.opening, f"%scratch = alloca [{size} x i8], align 64"]]
    texts, open_parts, label = [functions[0]], [(-1, "entry")], "entry"
    for index, line in enumerate(lines):
        if stops.get(open_parts[-1][0]) == index:
            texts.pop()
            if open_parts.pop()[1] != label:
                texts[-1] += f"br label %{label}", f"{label}:"
        if index in stops:
            texts[-1].append(f"call void @part{index}(ptr %scratch{parameters})")
            header = f"define internal void @part{index}(ptr noalias %scratch{parameters}) {attributes} {{"
            functions.append([header, f"{label}:"])  # a divided block keeps its label, so no phi changes
            texts.append(functions[-1])
            open_parts.append((index, label))
        if line.endswith(":"):
            label = line[:-1]
        texts[-1].append(line)
    return writer.module_text(functions)
