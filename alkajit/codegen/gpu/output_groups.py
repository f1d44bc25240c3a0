"""Divides a long kernel's outputs into groups, each of which is computed by blocks of its own.

A GPU starts blocks in order, so one group's code runs at a time, and that fits the instruction cache. The
price is that each group loads and computes again what it shares with the others.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import Signature, may_store_early
from alkajit.codegen.body import PAIRED
from alkajit.codegen.code_size import GPU_CACHE, CodeSize
from alkajit.codegen.ordering.steps import MAX_NODES
from alkajit.codegen.results import StorePlan, plan_stores
from alkajit.codegen.versions import Constants, versions
from alkajit.ir import Op, Program
from alkajit.ir.analysis.formulas import subprogram
from alkajit.ir.analysis.reach import needed_by
from alkajit.ir.analysis.sensitivity import mark_approximations
from .architectures import typical_card
from .floor import floor_of_counts
from .spilling.costs import INSTRUCTIONS_PER_ACCESS, latency_of

MAX_LENGTH = 85 * GPU_CACHE // 100  # of a group's code. The same cache holds the arguments.
_MAX_GROWTH = 2  # of the code, which takes time to compile
_RESIDENT_THREADS = 256
# A kernel that misses the cache also moves its bytes more slowly, since each miss waits behind its stores.
_SLOWDOWN_BY_MISSES = 1.3


class OutputGroup(NamedTuple):
    """The program that computes some of a kernel's outputs, and their numbers in the whole."""

    program: Program
    numbers: Sequence[int]

    @classmethod
    def of_all(cls, program: Program) -> "OutputGroup":
        return cls(program, range(len(program.outputs)))


def output_groups(program: Program, signature: Signature, capability: int) -> list[OutputGroup]:
    """Group the outputs. There is only one group, unless several are likely to be faster."""
    whole, dtype = [OutputGroup.of_all(program)], signature.dtype
    arrays = {number for number, array in zip(program.inputs, signature.operands, strict=True) if array}
    if len(program.nodes) > MAX_NODES:  # it compiles slowly enough without repeating work
        return whole
    if program.counters or not may_store_early(len(arrays), len(program.outputs), on_gpu=True):
        return whole
    length = code_length(program, arrays, dtype)
    # The zeros of a sparse result must be stored before its other entries.
    if length <= GPU_CACHE or (plan := plan_stores(program, signature)).cleared:
        return whole
    if not (filled := _fill(program, plan, _lengths(program, arrays, dtype), _MAX_GROWTH * length)):
        return whole
    # The bits depend on two choices that are made for the whole program: approximations, and versions.
    marked, all_versions = mark_approximations(program), _versions(program, dtype)
    groups = [
        OutputGroup(subprogram(marked, [marked.outputs[n] for n in numbers]), numbers) for numbers in filled
    ]
    if any(_versions(group.program, dtype) - all_versions for group in groups):
        return whole

    def seconds(part: Program) -> float:
        loads, card = len(arrays.intersection(part.inputs)), typical_card(capability)
        nbytes = (loads + len(part.outputs)) * dtype.itemsize
        singles, doubles = (0, part.cost) if dtype.itemsize == 8 else (part.cost, 0)
        floor = floor_of_counts(singles, doubles, nbytes, capability, card)
        instructions = code_length(part, arrays, dtype)
        slowdown = _SLOWDOWN_BY_MISSES if instructions > GPU_CACHE else 1
        latency = latency_of(instructions, _RESIDENT_THREADS, card)
        return math.hypot(slowdown * floor.memory, floor.arithmetic, latency)

    return groups if sum(seconds(group.program) for group in groups) < seconds(program) else whole


def code_length(program: Program, arrays: Container[int], dtype: np.dtype[Any]) -> int:
    """Estimate the machine instructions for one point. Only the inputs in `arrays` are loaded."""
    return sum(_lengths(program, arrays, dtype)) + INSTRUCTIONS_PER_ACCESS * len(program.outputs)


def _versions(program: Program, dtype: np.dtype[Any]) -> set[tuple[Op, Constants]]:
    return {(program.nodes[at].op, constants) for at, constants in versions(program, dtype).items()}


def _lengths(program: Program, arrays: Container[int], dtype: np.dtype[Any]) -> list[int]:
    """Estimate the instructions of each node. A scalar or a constant takes one at each use."""
    sizes, angles = CodeSize.of(program, dtype).sizes, set[int]()
    lengths, is_fetched = list[int](), list[bool]()
    for node in program.nodes:
        op, args, _, kind = node
        is_array = op is Op.INPUT and node.number in arrays
        fetches = sum([is_fetched[arg] for arg in args])
        is_fetched.append(fetches > 0 if op is Op.NEG else not args and not is_array)
        is_free = not args or op is Op.NEG or (op in PAIRED and args[0] in angles)
        lengths.append(INSTRUCTIONS_PER_ACCESS * is_array if is_free else sizes[op, kind] + fetches)
        angles.update(args if op in PAIRED else ())
    return lengths


def _fill(program: Program, plan: StorePlan, lengths: list[int], budget: int) -> list[list[int]]:
    """Fill one group after another with outputs' numbers. Return none if their code would exceed `budget`.

    Outputs are taken in the order in which they are computed, since neighbours there share the most.
    """
    entries = dict.fromkeys(numbers for _, _, numbers in plan.stored.values())  # both parts, if complex
    groups, computed, room = list[list[int]](), set[int](), 0

    def addition(numbers: range) -> tuple[set[int], int]:
        new = needed_by(program, [program.outputs[n] for n in numbers], computed) - computed
        return new, sum([lengths[at] for at in new]) + INSTRUCTIONS_PER_ACCESS * len(numbers)

    for numbers in sorted(entries, key=lambda numbers: max(program.outputs[n] for n in numbers)):
        new, length = addition(numbers)
        if length > room:
            groups.append([])
            computed, room = set(), MAX_LENGTH
            new, length = addition(numbers)
        room, budget = room - length, budget - length
        if min(room, budget) < 0:
            return []
        groups[-1] += numbers
        computed |= new
    return groups
