"""Runs kernels on NumPy arrays."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.codegen.abi import ArgumentPacker, ReductionStrategy, Signature
from alkajit.codegen.cpu import elementwise
from alkajit.codegen.cpu.host import Host, detect_host
from alkajit.codegen.cpu.vectors import CACHE_LINE
from alkajit.codegen.elements import FLOAT64
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reduction import ReductionJob
from alkajit.ir import Program
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.layout import Layout, ShapeDtype, contiguous_strides, group_by_size, round_up
from alkajit.runtime.native.jit import JitModule, load_jit_module
from alkajit.runtime.queues import Queue
from alkajit.runtime.target import BoundReduction, Geometry, Kernel, ReductionKernel, Successor, TierCosts
from alkajit.runtime.values import MAX_AXES, address_of, no_host_memory
from alkajit.support import collector, lazy
from alkajit.support.cores import thread_count
from . import tier_costs, tiles
from .interpreter import interpreted
from .kernel import CpuKernel
from .packer import PAGE, touch_pages
from .threads import SHORTEST_SHARED_SECONDS

if TYPE_CHECKING:
    from alkajit.codegen.cpu import pairs, reductions
    from . import partition
    from . import reductions as reducing
else:
    pairs = lazy.module("alkajit.codegen.cpu.pairs")
    reductions = lazy.module("alkajit.codegen.cpu.reductions")
    partition = lazy.module(".partition", __package__)
    reducing = lazy.module(".reductions", __package__)

# Rough rates of one core.
_VECTOR_OPERATIONS_PER_SECOND = 3e9
_BYTES_PER_SECOND = 20e9
_SECONDS_PER_PAIR = 0.1e-9
_INTERPRETED_FACTOR = 2  # on those estimates, to share the points among threads
_ASSUMED_TRIP_COUNT = 16  # when axes are ordered, which is before any loop's length is known
# A short call runs on one core anyway, so a fused reduction's task may be as long as several.
_MAX_UNSHARED_CALLS = 8
# malloc reuses one block of up to this size. Several go back to the system, and are faulted in at each call.
_MAX_REUSED_BLOCK = 32 * 2**20
_LARGE_RESULT = 4 * 2**20  # from which NumPy asks for huge pages, so that a block of its own costs little
_HUGE_PAGE = 2 * 2**20

# Equal arrays are made as the rows of one, which is several times quicker: shape, dtype, start, count, pitch.
_Run = tuple[tuple[int, ...], np.dtype[Any], int, int, int]


class CpuTarget(NamedTuple):
    host: Host

    def scratch(self, nbytes: int, queue: Queue) -> tuple[object, int]:
        block = _new_bytes(nbytes)
        return block, address_of(block)

    def arrange(
        self, program: Program, dtype: np.dtype[Any], layout: Layout, itemsizes: Sequence[int]
    ) -> Layout:
        cost = program.cost * (_ASSUMED_TRIP_COUNT if program.counters else 1)
        return tiles.arrange(layout, itemsizes, cost, elementwise.vector_lanes(self.host, dtype))

    def compile(self, hashed: HashedProgram, signature: Signature) -> CpuKernel:
        signature = signature.without_unrolling()  # only a GPU's threads share loads among rows
        text = functools.partial(elementwise.map_kernel, hashed.program, signature, self.host)
        module = self._load(("map", hashed.digest, signature), text)
        seconds = self._seconds(hashed.program, signature)
        lanes, has_loops = elementwise.vector_lanes(self.host, signature.dtype), bool(hashed.program.counters)
        return CpuKernel(module.addresses[elementwise.ENTRY], 0, module, seconds, lanes, has_loops)

    def interpret(
        self, hashed: HashedProgram, signature: Signature, successor: Successor[Kernel] | None = None
    ) -> CpuKernel:
        lanes = elementwise.vector_lanes(self.host, signature.dtype)
        seconds = _INTERPRETED_FACTOR * self._seconds(hashed.program, signature)
        kernel = interpreted(hashed.program, signature, lanes, self.host, seconds)
        kernel.successor = successor
        return kernel

    def compile_scalar(self, hashed: HashedProgram) -> CpuKernel:
        """Compile a kernel for one point of float64 scalars."""
        text = functools.partial(elementwise.scalar_kernel, hashed.program, self.host)
        module, has_loops = self._load(("scalar", hashed.digest), text), bool(hashed.program.counters)
        seconds = self.arithmetic_seconds(hashed.program, FLOAT64)
        return CpuKernel(module.addresses[elementwise.ENTRY], 0, module, seconds, 1, has_loops)

    def interpret_scalar(self, hashed: HashedProgram) -> CpuKernel:
        """Stand in for the kernel of `compile_scalar`."""
        program, lag = hashed.program, tier_costs.scalar_tier_costs(hashed.program).lag_per_point
        seconds = self.arithmetic_seconds(program, FLOAT64) + lag
        return interpreted(program, elementwise.scalar_signature(program), 0, self.host, seconds)

    def tier_costs(self, program: Program, signature: Signature) -> TierCosts:
        return tier_costs.tier_costs(program, signature, self.host)

    def strategy(self, job: ReductionJob, geometry: Geometry) -> tuple[ReductionStrategy, bool]:
        strategy = partition.choose_strategy(job, geometry, elementwise.vector_lanes(self.host, job.dtype))
        return strategy, strategy is not ReductionStrategy.STRIDED_LOOP

    def gains_from_fusing(
        self, job: ReductionJob, geometry: Geometry, signature: Signature, calls: int
    ) -> bool:
        """Whether the reduction has enough tasks to share the fused calls' work among the cores."""
        assert job.fused
        groups, segments, *_ = self._split(job, geometry, signature)
        seconds = geometry.rows * geometry.length * self._seconds(job.computed, job.fused.signature)
        seconds *= _ASSUMED_TRIP_COUNT if job.computed.counters else 1
        longest_task = SHORTEST_SHARED_SECONDS * min(calls, _MAX_UNSHARED_CALLS)
        return groups * segments >= min(seconds / longest_task, 2 * thread_count() - 1)

    def compile_reduction(self, job: ReductionJob, digest: str, signature: Signature) -> ReductionKernel:
        assert signature.reduction
        if signature.reduction.strategy is ReductionStrategy.MERGE:
            return reducing.load_merge(signature, job.distinct, self.host)
        if job.has_many_formulas:  # in small kernels, which are faster than one that overflows the caches
            return self._in_chunks(job, signature, self.compile)
        program, digest, own_signature = job.fused or (job.program, digest, signature)
        lanes = reductions.reduction_lanes(job, self.host)
        text = functools.partial(
            reductions.reduce_kernel, program, own_signature, job.distinct, self.host, lanes
        )
        if signature.reduction.strategy is ReductionStrategy.ALL_PAIRS:
            text = functools.partial(pairs.pairs_kernel, job, signature, self.host)
        module = self._load(("reduce", digest, job.distinct, own_signature, lanes), text)
        seconds = self._seconds(program, own_signature)
        kernel = CpuKernel(module.addresses[elementwise.ENTRY], 0, module, seconds, 1, bool(program.counters))

        def bind(packer: ArgumentPacker, geometry: Geometry) -> BoundReduction:
            parts = self._split(job, geometry, signature)
            return reducing.bind_tasks(
                kernel, lambda args, appended: packer.pack(args) + appended, geometry, parts
            )

        return bind

    @collector.pausing
    def interpret_reduction(
        self, job: ReductionJob, signature: Signature, successor: Successor[ReductionKernel] | None = None
    ) -> ReductionKernel | None:
        assert signature.reduction
        if signature.reduction.strategy in (ReductionStrategy.MERGE, ReductionStrategy.ALL_PAIRS):
            return None
        return self._in_chunks(job, signature, self.interpret, successor)

    def _in_chunks(
        self,
        job: ReductionJob,
        signature: Signature,
        build: Callable[[HashedProgram, Signature], CpuKernel],
        successor: Successor[ReductionKernel] | None = None,
    ) -> ReductionKernel:
        split = functools.partial(self._split, job, signature=signature)
        return reducing.reduce_in_chunks(job, signature, self.host, build, split, successor)

    def _split(self, job: ReductionJob, geometry: Geometry, signature: Signature) -> "partition.CpuPartition":
        assert signature.reduction
        strategy, lanes = signature.reduction.strategy, elementwise.vector_lanes(self.host, signature.dtype)
        return partition.split(job, geometry, strategy, lanes, self._seconds(job.program, signature))

    def _load(self, key: tuple[object, ...], write: Callable[[], FunctionWriter]) -> JitModule:
        return load_jit_module(
            key, lambda: collector.pausing(write)().modules(), self.host, elementwise.ENTRY
        )

    def _seconds(self, program: Program, signature: Signature) -> float:
        """Estimate one point's time on one core, with its loads and stores."""
        if signature.reduction and signature.reduction.pairing:  # its operands stay in the cache
            return self.arithmetic_seconds(program, signature.dtype) + _SECONDS_PER_PAIR
        nbytes = signature.dtype.itemsize * (len(program.outputs) + sum(map(bool, signature.operands)))
        return self.arithmetic_seconds(program, signature.dtype) + nbytes / _BYTES_PER_SECOND

    def arithmetic_seconds(self, program: Program, dtype: np.dtype[Any]) -> float:
        """Estimate the time of one point's arithmetic on one core."""
        return program.cost * dtype.itemsize / self.host.vector_bytes / _VECTOR_OPERATIONS_PER_SECOND


def cpu_target() -> CpuTarget:
    return CpuTarget(detect_host())


def _new_bytes(count: int) -> NDArray[np.uint8]:
    try:
        return np.empty(count, np.uint8)
    except (MemoryError, ValueError) as error:
        raise no_host_memory(error) from None


class HostAllocator:
    """Allocates a call's results on the host, each aligned to a cache line and none in another's cache set.

    Those of a small call share one block. A large call's are split up, so that keeping one frees the rest.
    """

    def __init__(self, specs: Sequence[ShapeDtype]) -> None:
        self._blocks: list[tuple[int, int, list[_Run]]] = []  # the size, the place in a page, and the arrays
        sizes, groups, end = [spec.nbytes for spec in specs], [specs], 0
        self._alignment = CACHE_LINE
        if sum(sizes) > _MAX_REUSED_BLOCK:
            self._alignment = _HUGE_PAGE
            block_bytes = 2 * _LARGE_RESULT if max(sizes) >= _LARGE_RESULT else _MAX_REUSED_BLOCK
            groups[:] = group_by_size(specs, block_bytes)
        for group in groups:
            runs, size = [], 0
            for spec, equals in itertools.groupby(group):
                pitch = round_up(spec.nbytes, CACHE_LINE)
                pitch += 0 if pitch % PAGE else 2 * CACHE_LINE
                count = len(list(equals))
                runs.append((*spec, size, count, pitch))
                size += count * pitch
            self._blocks.append((size, end % PAGE, runs))
            end += size

    def __call__(self, addresses: list[Any], touches_pages: bool = False) -> list[NDArray[Any]]:
        """Allocate the arrays, and append each one's address to the list."""
        arrays: list[NDArray[Any]] = []
        for size, place, runs in self._blocks:
            block = _new_bytes(size + self._alignment)
            address = address_of(block)
            skip = (place - address) % self._alignment
            if touches_pages:
                touch_pages(block[skip : skip + size])
            for shape, dtype, start, count, pitch in runs:
                start += skip
                if count == 1:  # the usual case, and quicker without ranges
                    addresses.append(address + start)
                    arrays.append(np.ndarray(shape, dtype, block, start))
                    continue
                addresses += range(address + start, address + start + count * pitch, pitch)
                if count > 2 and 0 < len(shape) < MAX_AXES:
                    strides = pitch, *contiguous_strides(shape, dtype.itemsize)
                    arrays.extend(np.ndarray((count, *shape), dtype, block, start, strides))
                else:
                    for offset in range(start, start + count * pitch, pitch):
                        arrays.append(np.ndarray(shape, dtype, block, offset))
        return arrays
