"""The cost model that chooses how many threads share a multiprocessor's registers and shared memory.

With fewer threads, each keeps more of its values on the chip. With more, they hide each other's latencies.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.abi import ArgumentReader
from alkajit.codegen.gpu.floor import Card, floor_of, typical_card
from alkajit.codegen.schedule import schedule
from alkajit.ir import Op, Program
from .allocation import FETCHED_TOGETHER, Allocation, Span, allocate, evictions, fetch_groups, overflow
from .liveness import liveness

# A multiprocessor's shared memory in KiB, if not 100. sm_87 has more, but sm_88 runs its code too.
_SHARED_MEMORY = {75: 64, 80: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_DRIVER_BYTES = 16  # of it for each thread: CUDA takes 1 KiB for a block, which may be of 64
_ASYNC_COPY_CAPABILITY = 80
_REGISTER_FILE, _MAX_REGISTERS = 2**16, 255
_OTHER_REGISTERS = 19  # for addresses, constants and conditions
_SPARE_REGISTERS = 20  # with which ptxas overlaps instructions
_RESIDENT_THREADS = 256, 128
_FETCHED_AHEAD = 32  # inputs
INSTRUCTIONS_PER_ACCESS = 4  # to an array, with its address
CACHED_INSTRUCTIONS = 8192  # 128 KiB of code
# The cycles that a warp takes for each instruction when it runs alone, as measured on an H100.
_CYCLES_IF_CACHED, _CYCLES_IF_FETCHED = 3.5, 6


class Block(NamedTuple):
    """A kernel's block, and what the code around its points takes of a multiprocessor."""

    capability: int
    threads: int
    shared_bytes: int = 0
    values: int = 0  # that each thread holds in registers


class SpillPlan(NamedTuple):
    """Where a point's values wait between their uses."""

    allocation: Allocation
    modified: dict[int, list[int]]  # as in `Liveness`


class _Choice(NamedTuple):
    seconds: float
    evicted: list[Span]
    groups: list[list[Span]]
    slots: int


def values_in_registers(dtype: np.dtype[Any], registers: int = _MAX_REGISTERS) -> int:
    return (registers - _OTHER_REGISTERS) * 4 // dtype.itemsize


def latency_of(instructions: int, threads: int, card: Card) -> float:
    """Estimate the seconds for each point if a multiprocessor's threads are too few to fill its pipes."""
    cycles = _CYCLES_IF_CACHED if instructions <= CACHED_INSTRUCTIONS else _CYCLES_IF_FETCHED
    return instructions * cycles / (threads * card.multiprocessors * card.clock_rate)


def plan_spills(
    program: Program, args: ArgumentReader, block: Block, are_preloaded: bool
) -> SpillPlan | None:
    """Plan the use of shared memory, or return None if the values fit the registers."""
    nodes, signature, size = program.nodes, args.signature, args.signature.dtype.itemsize
    arrays = {number: array for number, array in args.operands.items() if array}

    def values_in(registers: int) -> int:
        return values_in_registers(signature.dtype, registers) - block.values

    if program.max_live_values + len(arrays) * are_preloaded <= values_in(_MAX_REGISTERS):
        return None
    live = liveness(program, schedule(program, dict.fromkeys(program.inputs, 0), 1), arrays, are_preloaded)
    if not evictions(live, values_in(_MAX_REGISTERS)):
        return None
    inputs = [at for at in live.steps[1:] if nodes[at].op is Op.INPUT and at in live.uses]
    fetched = [at for at in inputs if arrays[nodes[at].number].dtype == signature.dtype]
    can_fetch = block.capability >= _ASYNC_COPY_CAPABILITY and not are_preloaded
    card, nbytes = typical_card(block.capability), signature.loaded_bytes + size * len(program.outputs)
    floor = floor_of(program, signature.dtype, nbytes, block.capability, card)
    shared_bytes = 1024 * _SHARED_MEMORY.get(block.capability, 100)

    def choice(threads: int) -> _Choice:
        registers = min(_REGISTER_FILE // threads & -8, _MAX_REGISTERS)
        slots = int(shared_bytes / threads - block.shared_bytes / block.threads - _DRIVER_BYTES) // size
        evicted = evictions(live, values_in(registers - _SPARE_REGISTERS))
        ahead = min(_FETCHED_AHEAD, slots // 2 - FETCHED_TOGETHER)
        groups = fetch_groups(live, fetched, ahead) if can_fetch and ahead > 0 else []
        spilled = 2 * size * overflow(live, evicted, groups, slots)
        accesses = len(arrays) + len(program.outputs)
        instructions = program.cost + INSTRUCTIONS_PER_ACCESS * accesses + 2 * len(evicted)
        latency = latency_of(instructions, threads, card)
        # The three overlap, but not wholly. A byte of local memory costs as much as one of an array.
        seconds = math.hypot(floor.memory * (1 + spilled / nbytes), floor.arithmetic, latency)
        return _Choice(seconds, evicted, groups, slots)

    best = min(choice(threads) for threads in _RESIDENT_THREADS if threads % block.threads == 0)
    allocation = allocate(live, best.evicted, best.groups, best.slots)
    return SpillPlan(allocation, live.modified) if allocation.slots else None
