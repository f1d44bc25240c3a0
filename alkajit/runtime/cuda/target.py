"""Runs kernels on one GPU."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from alkajit.codegen.abi import ArgumentPacker, ReductionStrategy, Signature, Spacing
from alkajit.codegen.gpu import elementwise, kernels, pairs, reductions
from alkajit.codegen.gpu.interleave import suits_interleaving
from alkajit.codegen.gpu.kernels import BLOCK
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx.nvptx import nearest_capability
from alkajit.codegen.reduction import ReductionJob
from alkajit.ir import Program
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.layout import Layout
from alkajit.runtime.native.structs import Slot
from alkajit.runtime.queues import Queue
from alkajit.runtime.target import (
    BoundReduction,
    Geometry,
    Kernel,
    LaunchArgs,
    ReductionKernel,
    Run,
    TierCosts,
)
from . import interpreter, partition, tier_costs, tiles
from .device import Gpu
from .module import LaunchStep, Module, load_module, unload_unused

_THREADS_FOR_SINGLE_POINTS = 512  # in a multiprocessor, which runs so many at once
_MIN_BLOCK_BYTES = 5120  # the fastest memory moves so many while a block starts
# Of the calls that a reduction takes in. A thread that loops does their work for dozens of points in a row.
_MAX_FUSED_COST_IN_TILE, _MAX_FUSED_COST_IN_LOOP = 400, 128


@dataclass(frozen=True)
class GpuKernel:
    """A compiled elementwise kernel. Calling it binds it, as for any `Kernel`."""

    bind: Kernel
    # For one axis: takes a packer and its sources, and after them the source of the number of points, which
    # must not be 0. It returns None if the argument buffer would have to be uploaded, or if the outputs
    # are in several groups.
    bind_any_count: Callable[[ArgumentPacker, Sequence[int]], Run | None]

    def __call__(self, packer: ArgumentPacker, sources: Sequence[int], count: int) -> Run:
        return self.bind(packer, sources, count)


@dataclass(frozen=True)
class GpuTarget:
    """The target for one GPU. With `records` set, its launches take a `Recording` in place of a stream."""

    gpu: Gpu
    records: bool = False

    @property
    def _capability(self) -> int:
        return nearest_capability(self.gpu.info.capability)

    def scratch(self, nbytes: int, queue: Queue) -> tuple[object, int]:
        return (block := self.gpu.pool.allocate(nbytes, queue)), block.address

    def arrange(
        self, program: Program, dtype: np.dtype[Any], layout: Layout, itemsizes: Sequence[int]
    ) -> Layout:
        return tiles.arrange(layout, itemsizes)

    def compile(self, hashed: HashedProgram, signature: Signature) -> Kernel:
        signature = signature.for_parameters(self.gpu.largest_parameter)
        text = functools.partial(elementwise.map_kernel, hashed.program, signature, self._capability)
        module = load_module(self.gpu, ("map", hashed.digest, signature), text, kernels.ENTRY)
        shape = elementwise.thread_shape(hashed.program, signature)
        groups = len(elementwise.groups_of(hashed.program, signature, self._capability))
        stored_bytes = len(hashed.program.outputs) * signature.dtype.itemsize
        moving = (one for one in signature.operands if one and one.spacing is not Spacing.NONE)
        loaded_bytes = sum(array.dtype.itemsize for array in moving if not array.repeats_when_unrolled)
        block_bytes = BLOCK * shape.points * (loaded_bytes + stored_bytes)
        is_brief = shape.is_memory_bound and block_bytes < _MIN_BLOCK_BYTES
        # The threads of a block also fetch a long kernel's instructions together.
        wants_large_blocks = is_brief or suits_interleaving(hashed.program)
        allows_large_blocks = not elementwise.transposes_records(hashed.program, signature)
        allows_large_blocks &= not module.thread_shared_bytes
        allows_large_blocks &= 2 * module.resident_blocks(2 * BLOCK) >= module.resident_blocks(BLOCK)
        largest = 2 * BLOCK if allows_large_blocks else BLOCK
        threads = largest if wants_large_blocks else BLOCK
        few = _THREADS_FOR_SINGLE_POINTS * self.gpu.info.multiprocessors if shape.has_two_bodies else 0
        few *= shape.points if shape.shares_loops else 1  # a long loop needs all those threads

        def bind(packer: ArgumentPacker, sources: Sequence[int], count: int) -> Run:
            points, extents = 1 if count <= few else shape.points, packer.extents
            if signature.rank == 1:
                return self._bind(module, packer, sources, groups * -(-count // (points * threads)), threads)
            layout, axis = Layout(extents, packer.strides), signature.unrolled_axis
            most = largest if threads < extents[-1] <= largest else threads  # to take whole rows
            tile = tiles.choose_tile(layout, most, axis, points, shape.is_memory_bound)
            blocks, packer = math.prod(tile.counts(extents)), packer.with_tile(tile.words(extents))
            return self._bind(module, packer, sources, groups * blocks, math.prod(tile.threads))

        def bind_any_count(packer: ArgumentPacker, sources: Sequence[int]) -> Run | None:
            if packer.buffer_size > self.gpu.largest_parameter or groups > 1:
                return None
            buffer, slots = packer.pack([0] * len(packer.slots)), _slots(sources, [*packer.slots, "Q"])
            return module.bind(buffer, 0, threads, slots, points=shape.points, few=few)

        return GpuKernel(bind, bind_any_count)

    def interpret(
        self, hashed: HashedProgram, signature: Signature, successor: object = None
    ) -> Kernel | None:
        unload_unused(self.gpu)  # which the background thread must not, when it loads this kernel
        return None if self.records else interpreter.interpret(self.gpu, hashed.program, signature)

    def tier_costs(self, program: Program, signature: Signature) -> TierCosts:
        return tier_costs.tier_costs(program, signature, self.gpu.info.multiprocessors)

    def strategy(self, job: ReductionJob, geometry: Geometry) -> tuple[ReductionStrategy, bool]:
        if job.has_many_formulas:
            return ReductionStrategy.STRIDED_LOOP, False
        strategy = partition.choose_strategy(job, geometry)
        return strategy, strategy is ReductionStrategy.ALL_PAIRS

    def gains_from_fusing(
        self, job: ReductionJob, geometry: Geometry, signature: Signature, calls: int
    ) -> bool:
        """Whether the fused calls have little arithmetic, since a reduction's kernel runs it more slowly."""
        assert signature.reduction
        is_tiled = signature.reduction.strategy in reductions.TILED_STRATEGIES
        most = _MAX_FUSED_COST_IN_TILE if is_tiled else _MAX_FUSED_COST_IN_LOOP
        return job.computed.cost - job.program.cost <= most

    def interpret_reduction(
        self, job: ReductionJob, signature: Signature, successor: object = None
    ) -> ReductionKernel | None:
        """Interpret only many formulas: a compiled reduction's bits depend on its kernel's occupancy."""
        if not job.has_many_formulas:
            return None
        return interpreter.interpret_reduction(self.gpu, job, signature, self.records)

    def compile_reduction(self, job: ReductionJob, digest: str, signature: Signature) -> ReductionKernel:
        signature = signature.for_parameters(self.gpu.largest_parameter)
        assert signature.reduction
        strategy = signature.reduction.strategy
        is_merge = strategy is ReductionStrategy.MERGE
        kernel: Callable[..., FunctionWriter] = reductions.merge_kernel
        if not is_merge:
            kernel = functools.partial(reductions.reduce_kernel, capability=self._capability)
        kernel = pairs.pairs_kernel if signature.reduction.pairing else kernel
        key = "reduce", None if is_merge else digest, job.distinct, signature
        alone = functools.partial(kernel, job._replace(fused=None), signature)
        module = load_module(self.gpu, key, alone, kernels.ENTRY)
        threads = 1 << (
            pairs.BLOCK_BITS if signature.reduction.pairing else reductions.tile(job, strategy).block_bits
        )
        resident_blocks = module.resident_blocks(threads)  # it decides the partition, and so the bits
        if job.fused:
            signature = job.fused.signature.for_parameters(self.gpu.largest_parameter)
            fused_key = "fused", job.fused.digest, reductions.tile(job, strategy), job.distinct, signature
            text = functools.partial(kernel, job, signature)
            module = load_module(self.gpu, fused_key, text, kernels.ENTRY)

        def bind(packer: ArgumentPacker, geometry: Geometry) -> BoundReduction:
            blocks, segments, *thread_bits = partition.split(job, geometry, strategy, resident_blocks)
            run = self._bind(module, packer, range(len(packer.slots)), blocks, threads, is_merge)
            return BoundReduction(run, segments, thread_bits)

        return bind

    def _bind(
        self,
        module: Module,
        packer: ArgumentPacker,
        sources: Sequence[int],
        blocks: int,
        threads: int,
        uses_pdl: bool = False,  # only for a kernel that always follows one of ours
    ) -> Run:
        fits = packer.buffer_size <= self.gpu.largest_parameter
        if fits and not self.records:
            slots = _slots(sources, packer.slots)
            return module.bind(packer.pack([0] * len(sources)), blocks, threads, slots, uses_pdl)

        def run(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
            buffer = packer.pack([args[source] for source in sources])
            if not fits:
                block = self.gpu.pool.allocate(len(buffer), queue, buffer)
                buffer = struct.pack("=Q", block.address)
            LaunchStep(module, buffer, blocks, threads).launch(queue)

        return run


def _slots(sources: Sequence[int], codes: Sequence[str]) -> list[Slot]:
    return [Slot(source, ord(code)) for source, code in zip(sources, codes, strict=True)]
