"""Finds what keeps a compiled elementwise kernel from its floor, for `explain`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from alkajit.codegen.abi import DENSE, Signature, Spacing
from alkajit.codegen.code_size import GPU_CACHE
from alkajit.codegen.ptx.nvptx import Compiled
from alkajit.codegen.ptx.ptxas import INSTRUCTION_BYTES, Resources
from alkajit.ir import Program
from .architectures import Card
from .elementwise import groups_of
from .floor import Floor
from .output_groups import code_length
from .points import varying_inputs
from .spilling import costs

_LAUNCH_SECONDS = 3e-6  # on the GPU, for a kernel that does nothing
_NOTABLE = 0.75  # of the floor. A shorter delay mostly overlaps the rest of the work.
_OWN_SPILL = re.compile(r"st\.local\.f(\d+)")


class KernelFacts(NamedTuple):
    """All that is known of a kernel and its call without running it."""

    program: Program
    signature: Signature
    code: Compiled
    resources: Resources | None  # None without ptxas
    capability: int
    card: Card
    floor: Floor
    points: int

    @property
    def spilled_bytes(self) -> int:
        """The bytes that a thread stores in local memory for want of registers, by our choice or ptxas's."""
        ours = sum(int(bits) // 8 for bits in _OWN_SPILL.findall(self.code.ptx))
        ours *= bool(self.code.thread_shared_bytes)  # we spill there only once shared memory is full
        return ours + (self.resources.spilled_bytes if self.resources else 0)

    @property
    def spill_seconds(self) -> float:
        """The time for one point's spills, if they reach the GPU's memory."""
        return self.spilled_bytes / self.card.bandwidth


def find_obstacles(kernel: KernelFacts) -> Iterator[str]:
    """Yield a sentence for each likely cause of a time well above the floor."""
    notable = _NOTABLE * max(kernel.floor)
    if kernel.points * notable < _LAUNCH_SECONDS:
        yield "Too few points: starting the kernel takes a few microseconds."
    if kernel.spill_seconds > notable:
        yield f"Spills: with so many live values, each point keeps {kernel.spilled_bytes:,} bytes in memory."
    if kernel.resources:
        yield from _of_resources(kernel, kernel.resources, notable)
    if kernel.code.has_parts:
        yield f"Parts: the kernel is cut into {len(kernel.code.parts):,} functions, which pass values on."
    spacings = (array.spacing for array in kernel.signature.arrays if not array.indexed_axes)
    strided = sum(spacing not in (*DENSE, Spacing.NONE) for spacing in spacings)
    if strided and kernel.floor.memory > notable:
        yield f"Strides: {strided:,} array(s) have gaps between points, so more bytes may move than are used."
    if kernel.program.counters:
        yield "Loops: the floor counts a body once, unless its trip count is fixed."


def _of_resources(kernel: KernelFacts, resources: Resources, notable: float) -> Iterator[str]:
    shared_bytes, instructions = kernel.code.thread_shared_bytes, resources.code_bytes // INSTRUCTION_BYTES
    threads = costs.resident_threads(kernel.capability, resources.registers, shared_bytes)
    # The code may also hold cold paths, and copies for several points.
    program, signature = kernel.program, kernel.signature
    executed = min(instructions, code_length(program, varying_inputs(program, signature), signature.dtype))
    if costs.latency_of(executed, threads, kernel.card) > notable:
        shared = f" and {shared_bytes:,} bytes of shared memory" if shared_bytes else ""
        yield (
            f"Occupancy: with {resources.registers} registers{shared} each, only {threads:,} threads run "
            "on a multiprocessor, too few to hide each other's latency."
        )
    groups = groups_of(program, signature, kernel.capability)  # each of which fits the cache
    if instructions > GPU_CACHE and len(groups) == 1:
        yield (
            f"Instruction fetch: the code has {instructions:,} instructions, "
            f"and the cache holds about {GPU_CACHE:,}."
        )
