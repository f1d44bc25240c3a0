"""Runs the CPU's reductions: their tasks in either tier, and the merge of their segments."""

import ctypes
import dataclasses
import itertools
import math
import struct
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from alkajit.codegen.abi import (
    WORD,
    ArgumentPacker,
    ArrayType,
    ReductionStrategy,
    ReductionType,
    Signature,
    Spacing,
)
from alkajit.codegen.cpu import chunked_reductions, reductions
from alkajit.codegen.cpu.chunked_reductions import Group
from alkajit.codegen.cpu.elementwise import ENTRY
from alkajit.codegen.cpu.host import Host
from alkajit.codegen.cpu.reductions import OutputRange
from alkajit.codegen.cpu.vectors import CACHE_LINE
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reduction import DistinctOutputs, Entries, ReductionJob, entry_tables
from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.formulas import subprogram
from alkajit.runtime.cache import get_or_create
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.layout import contiguous_strides
from alkajit.runtime.native.jit import JitModule, load_jit_module
from alkajit.runtime.queues import Queue
from alkajit.runtime.target import BoundReduction, Geometry, LaunchArgs, ReductionKernel, Successor
from alkajit.runtime.values import no_host_memory
from alkajit.support.progress import report
from .kernel import CpuKernel
from .partition import CpuPartition, group_size
from .threads import run_kernel

_SECONDS_PER_MERGE = 4e-9
_SCRATCH_BYTES = 2**18  # of a chunk's values, so that they stay in the L2 cache
_CHUNK_SIZES = 2048, 1024, 512, 256, 128, 64  # in points
_SHORTEST_CHUNK_SECONDS = 1e-6  # what a chunk computes past the end of a thread's tasks is lost
_LONGEST_VECTOR = 2 * CACHE_LINE

Build = Callable[[HashedProgram, Signature], CpuKernel]
_modules: dict[object, JitModule] = {}  # the kernels that serve any function, which the cache may evict


def bind_tasks(
    kernel: CpuKernel,
    pack: Callable[[LaunchArgs, bytes], bytes],
    geometry: Geometry,
    partition: CpuPartition,
    repeats: int = 1,
    successor: Successor[Any] | None = None,
) -> BoundReduction:
    """Bind a kernel that runs the partition's tasks `repeats` times. `pack` takes its appended address.

    `successor` gives the compiled reduction that was bound here, whose tasks are the same.
    """
    tasks, points = repeats * partition.groups * partition.segments, geometry.rows * geometry.length

    def finished(done: int, total: int) -> None:
        report(points * done // total, points)

    def launch(args: LaunchArgs, queue: Queue, trip_count: float = 1, start: int = 0) -> None:
        def hand_over(start: int, seconds: float) -> bool:
            if native := successor and successor(seconds):
                native.run(args, queue, trip_count, start)
            return bool(native)

        each, has_failed = kernel.seconds_per_point * trip_count * points / tasks, ctypes.c_int64()
        buffer = pack(args, struct.pack("=Q", ctypes.addressof(has_failed)))
        run_kernel(
            kernel.address,
            buffer,
            tasks,
            each,
            finished,
            kernel.has_loops,
            multiple=1,
            tape=kernel.tape,
            start=start,
            hand_over=successor and hand_over,
        )
        if has_failed:
            raise no_host_memory(MemoryError("a reduction has no room for its running values"))

    return BoundReduction(launch, partition.segments, partition[2:])


def load_merge(signature: Signature, distinct: DistinctOutputs, host: Host) -> ReductionKernel:
    """Load the kernel that merges segments, and give it the function's outputs."""
    own, parts, count = signature._replace(results=()), distinct.parts, len(signature.results)
    module = _load(("merge", own, parts), lambda: reductions.merge_kernel(own, parts), host)
    (entries,) = entry_tables(distinct, signature.results, own.buffer_size // WORD, len(distinct.outputs))
    tape = array("q", _output_range(0, len(distinct.outputs), distinct, entries))

    def bind(packer: ArgumentPacker, geometry: Geometry) -> BoundReduction:
        pack_sizes, pack_results = (
            ArgumentPacker(own, packer.extents, [], []).pack,
            struct.Struct(f"={count}Q"),
        )
        merge = CpuKernel(module.addresses[ENTRY], _address(tape), (module, tape, entries), 0, 1, False)

        def launch(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
            buffer = pack_sizes(args[count:]) + pack_results.pack(*args[:count])
            each = _SECONDS_PER_MERGE * geometry.length
            run_kernel(merge.address, buffer, geometry.rows, each, tape=merge.tape)

        return BoundReduction(launch)

    return bind


class _Group(NamedTuple):
    """Distinct outputs that are computed together."""

    outputs: range
    kernel: CpuKernel
    signature: Signature
    places: list[int]  # of its operands among the function's


def reduce_in_chunks(
    job: ReductionJob,
    signature: Signature,
    host: Host,
    build: Build,
    split: Callable[[Geometry], CpuPartition],
    successor: Successor[ReductionKernel] | None,
) -> ReductionKernel:
    """Prepare a reduction of what elementwise kernels compute. `build` makes one for each group."""
    assert signature.reduction
    groups = _groups(job, signature, build)
    strategy, parts = signature.reduction.strategy, job.distinct.parts
    own = Signature(
        job.dtype, 2, (), (), ReductionType(job.name, strategy, 1, has_many_outputs=job.has_many_outputs)
    )
    kind = own, parts, reductions.reduction_lanes(job, host)
    module = _load(("chunks", *kind), lambda: chunked_reductions.reduce_kernel(*kind), host)
    # The function's argument buffer follows the kernel's own, and its appended address.
    first_operand = own.buffer_size // WORD + 1
    first_result = first_operand + len(signature.operands)
    tables = entry_tables(job.distinct, signature.results, first_result, group_size(job))
    seconds = sum(group.kernel.seconds_per_point for group in groups)

    def bind(packer: ArgumentPacker, geometry: Geometry) -> BoundReduction:
        partition, tape, templates = split(geometry), array("q"), []
        is_in_order = strategy is ReductionStrategy.STRIDED_LOOP or partition.groups == 1
        tasks = partition.groups * partition.segments
        for group, entries in zip(groups, tables, strict=True):
            kernel, (longest, shortest, pitch) = group.kernel, _chunk_sizes(group)
            templates.append(template := _template(group, signature, packer, first_operand, pitch))
            buffer = _address(template), len(group.places), len(template)
            tape.extend(
                Group(tasks, kernel.address, kernel.tape, *buffer, longest, shortest * is_in_order, pitch)
            )
            tape.extend(_output_range(group.outputs.start, len(group.outputs), job.distinct, entries))
        *outer, columns = packer.extents
        own_packer = ArgumentPacker(own, [math.prod(outer), columns], [], [])

        def pack(args: LaunchArgs, appended: bytes) -> bytes:
            return own_packer.pack(args[-own.call_slots :]) + appended + packer.pack(args)

        def bound_successor(seconds: float) -> BoundReduction | None:
            native = successor and successor(seconds)
            return native(packer, geometry) if native else None

        owner = module, groups, tables, templates, tape
        kernel = CpuKernel(
            module.addresses[ENTRY], _address(tape), owner, seconds, 1, bool(job.program.counters)
        )
        return bind_tasks(kernel, pack, geometry, partition, len(groups), successor and bound_successor)

    return bind


def _load(key: tuple[object, ...], write: Callable[[], FunctionWriter], host: Host) -> JitModule:
    def text() -> str:
        return write().module_text()

    return get_or_create(_modules, (key, host), lambda: load_jit_module(key, text, host, ENTRY))


def _groups(job: ReductionJob, signature: Signature, build: Build) -> list[_Group]:
    """Cut the distinct outputs into groups, and build each one's kernel."""
    program, parts, size = _with_real_outputs(job), job.distinct.parts, group_size(job)
    place_of = {number: place for place, number in enumerate(job.program.inputs)}
    signature = signature.without_unrolling()
    scratch, groups = ArrayType(job.dtype, Spacing.NEXT, indexed_axes=1), []
    for first in range(0, count := len(job.distinct.outputs), size):
        outputs = range(first, min(first + size, count))
        own = subprogram(program, program.outputs[parts * outputs.start : parts * outputs.stop])
        places = [place_of[number] for number in own.inputs]
        elementwise = signature.for_subprogram(places, len(own.outputs))._replace(strided_results=(scratch,))
        groups.append(_Group(outputs, build(HashedProgram(own), elementwise), elementwise, places))
    return groups


def _with_real_outputs(job: ReductionJob) -> Program:
    """The program with a real output for each part of each distinct output. Some nodes may be unneeded."""
    program, parts = job.program, job.distinct.parts
    zero, one = len(program.nodes), len(program.nodes) + 1
    nodes, outputs = [*program.nodes, *(Node(Op.CONST, (), Constant.of(value)) for value in (0, 1))], []
    for numbers in job.distinct.outputs:
        own = [program.outputs[number] for number in numbers]
        if nodes[own[0]].kind is Kind.BOOL:
            nodes.append(Node(Op.SELECT, (own[0], one, zero)))
            own = [len(nodes) - 1]
        outputs += [*own, zero][:parts]
    return dataclasses.replace(program, nodes=tuple(nodes), outputs=tuple(outputs))


def _chunk_sizes(group: _Group) -> tuple[int, int, int]:
    """Choose the most and the fewest points in a chunk, and the bytes between two outputs' values."""
    kernel, size, entries = group.kernel, group.signature.dtype.itemsize, group.signature.results[0].entries
    longest = next((n for n in _CHUNK_SIZES if n * entries * size <= _SCRATCH_BYTES), _CHUNK_SIZES[-1])
    shortest = (
        0 if kernel.has_loops else min(int(_SHORTEST_CHUNK_SECONDS / kernel.seconds_per_point), longest)
    )
    return longest, shortest, longest * size + _LONGEST_VECTOR + CACHE_LINE  # an odd number of lines


def _template(
    group: _Group, signature: Signature, packer: ArgumentPacker, first_operand: int, pitch: int
) -> "array[int]":
    """Make the argument buffer of a group's kernel, with each operand's slot in place of the operand."""
    arrays = list(itertools.accumulate(map(bool, signature.operands), initial=0))
    chosen = [arrays[place] for place in group.places if signature.operands[place]]
    steps = list(contiguous_strides(tuple(packer.extents), signature.dtype.itemsize))
    own = ArgumentPacker(
        group.signature,
        packer.extents,
        [*(packer.strides[number] for number in chosen), steps],
        [*(packer.indexed_axes[number] for number in chosen), [(group.signature.results[0].entries, pitch)]],
    )
    template = array("q", own.with_tile(packer.extents[-1:]).pack([0] * len(own.slots)))
    template[: len(group.places)] = array("q", [first_operand + place for place in group.places])
    return template


def _output_range(
    first: int, length: int, distinct: DistinctOutputs, entries: "array[int]"
) -> OutputRange[int]:
    count = len(entries) // len(Entries._fields)
    return OutputRange(first, length, len(distinct.outputs), count, _address(entries))


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]
