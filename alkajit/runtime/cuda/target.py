"""Runs kernels on one GPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from alkajit.codegen.abi import ArgumentPacker, ReductionStrategy, Signature
from alkajit.codegen.gpu import elementwise, kernels, reductions
from alkajit.codegen.gpu.interleave import suits_interleaving
from alkajit.codegen.reduction import Job
from alkajit.ir import Program
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.target import Geometry, Kernel, Launch, LaunchArgs, ReductionKernel
from . import partition
from .device import Gpu
from .module import BLOCK, Module, Step, load_module

_THREADS_FOR_SINGLE_POINTS = 512  # in a multiprocessor, which runs so many at once
_FEWEST_BLOCK_BYTES = 5120  # the fastest memory moves so many while a block starts
_OPERATIONS_PER_SECOND = 4e12  # roughly, between a desktop card in float64 and a server's


@dataclass(frozen=True)
class GpuTarget:
    gpu: Gpu

    def scratch(self, nbytes: int, stream: int) -> tuple[object, int]:
        return (block := self.gpu.pool.allocate(nbytes, stream)), block.address

    def compile(self, hashed: HashedProgram, signature: Signature) -> Kernel:
        signature = signature.for_parameters(self.gpu.largest_parameter)
        text = functools.partial(elementwise.map_kernel, hashed.program, signature)
        module = load_module(self.gpu, ("map", hashed.digest, signature), text, kernels.ENTRY)
        shape, threads = elementwise.thread_shape(hashed.program, signature), BLOCK
        stored_bytes = len(hashed.program.outputs) * signature.dtype.itemsize
        is_brief = (
            shape.is_memory_bound
            and BLOCK * shape.points * (signature.loaded_bytes + stored_bytes) < _FEWEST_BLOCK_BYTES
        )
        # The threads of a block also fetch a long kernel's instructions together.
        if (is_brief or suits_interleaving(hashed.program)) and 2 * module.resident_blocks(
            2 * BLOCK
        ) >= module.resident_blocks(BLOCK):
            threads = 2 * BLOCK
        few = _THREADS_FOR_SINGLE_POINTS * self.gpu.info.multiprocessors if shape.is_memory_bound else 0

        def bind(packer: ArgumentPacker, sources: Sequence[int], count: int) -> Launch:
            needed = count if count <= few else elementwise.threads_needed(packer.extents, shape.points)
            return self._bind(module, packer, sources, -(-needed // threads), threads)

        return bind

    def strategy(self, job: Job, geometry: Geometry) -> tuple[ReductionStrategy, bool]:
        return partition.choose_strategy(job, geometry), False

    def compile_reduction(self, job: Job, digest: str, signature: Signature) -> ReductionKernel:
        signature = signature.for_parameters(self.gpu.largest_parameter)
        assert signature.reduction
        strategy = signature.reduction.strategy
        kernel = reductions.merge_kernel if strategy is ReductionStrategy.MERGE else reductions.reduce_kernel
        key = "reduce", job.channels if strategy is ReductionStrategy.MERGE else digest, signature
        module = load_module(self.gpu, key, functools.partial(kernel, job, signature), kernels.ENTRY)
        module.follows_ours = strategy is ReductionStrategy.MERGE
        threads = 1 << reductions.tile(job, strategy).block_bits
        resident_blocks = module.resident_blocks(threads)

        def bind(packer: ArgumentPacker, geometry: Geometry) -> tuple[Launch, int, int, int]:
            blocks, segments, first_bit, lane_bits = partition.share(job, geometry, strategy, resident_blocks)
            launch = self._bind(module, packer, range(len(packer.slots)), blocks, threads)
            return launch, segments, first_bit, lane_bits

        return bind

    def _bind(
        self, module: Module, packer: ArgumentPacker, sources: Sequence[int], blocks: int, threads: int
    ) -> Launch:
        if packer.buffer_size <= self.gpu.largest_parameter:
            return module.bind_frame(packer, sources, blocks, threads)
        return self._bind_step(module, packer, sources, blocks, threads, Step.launch)

    def _bind_step(
        self,
        module: Module,
        packer: ArgumentPacker,
        sources: Sequence[int],
        blocks: int,
        threads: int,
        issue: Callable[[Step, int], None],
    ) -> Launch:
        def launch(args: LaunchArgs, stream: int, trip_count: float = 1) -> None:
            frame = packer.pack([args[source] for source in sources])
            if len(frame) <= self.gpu.largest_parameter:
                issue(Step(module, (frame,), blocks, threads), stream)
                return
            block = self.gpu.pool.allocate(len(frame), stream, frame)
            issue(Step.of_words(module, [block.address], blocks, threads), stream)

        return launch


def arithmetic_seconds(program: Program, trip_count: float) -> float:
    """For one point among very many."""
    return max(program.cost * trip_count, 1) / _OPERATIONS_PER_SECOND
