"""Plans a point's spills, for the number of resident threads that the cost model finds fastest.

With fewer threads, each keeps more of its values on the chip. With more, they hide each other's latencies.
"""

import math
from typing import NamedTuple

from alkajit.codegen.abi import ArgumentReader, Spacing
from alkajit.codegen.gpu.architectures import typical_card
from alkajit.codegen.gpu.floor import floor_of
from alkajit.codegen.ordering.steps import MAX_NODES
from alkajit.codegen.schedule import schedule_point
from alkajit.ir import Op, Program
from . import costs
from .allocation import FETCHED_TOGETHER, Allocation, Span, allocate, evictions, fetch_groups, overflow
from .liveness import liveness

_ASYNC_COPY_CAPABILITY = 80
_SPARE_BYTES = 32  # of the registers, with which ptxas overlaps instructions
_RESIDENT_THREADS = 256, 128  # more would each have fewer registers, and seldom gain
_FETCHED_AHEAD = 64, 32, 16, 8  # inputs
# With more live values, threads are too few to hide a load's latency, and ptxas may keep few loads in flight.
_MANY_LIVE, _FETCHED_IF_FITTING = 64, 32


class SpillPlan(NamedTuple):
    """Where a point's values wait between their uses."""

    allocation: Allocation
    modified: dict[int, list[int]]  # as in `Liveness`


class _Choice(NamedTuple):
    seconds: float
    slots: int
    groups: list[list[Span]]


def plan_spills(
    program: Program, args: ArgumentReader, block: costs.Block, are_preloaded: bool
) -> SpillPlan | None:
    """Plan the use of shared memory, or return None if no value or input needs it."""
    nodes, dtype, size = program.nodes, args.signature.dtype, args.signature.dtype.itemsize
    arrays = {number: array for number in program.inputs if (array := args.operands[number])}
    registers = costs.values_in_registers(dtype) - block.values
    can_fetch = block.capability >= _ASYNC_COPY_CAPABILITY and not are_preloaded
    few = min(registers, _MANY_LIVE) if can_fetch and _mostly_loads(program, args) else registers
    # A longer program is not reordered, so it has far more live values than shared memory holds.
    if len(nodes) > MAX_NODES or program.max_live_values + len(arrays) * are_preloaded <= few:
        return None
    scheduled = schedule_point(program)
    live = liveness(program, scheduled, arrays, are_preloaded)
    if not evictions(live, few):
        return None
    evicted = evictions(live, registers - _SPARE_BYTES // size)
    inputs = [at for at in live.steps[1:] if nodes[at].op is Op.INPUT and at in live.uses]
    fetched = [at for at in inputs if can_fetch and arrays[nodes[at].number].dtype == dtype]

    card = typical_card(block.capability)
    nbytes = sum(array.dtype.itemsize for array in arrays.values()) + size * len(program.outputs)
    floor = floor_of(program, dtype, nbytes, block.capability, card)
    fits = few < registers and not evictions(live, registers)
    if fits and floor.memory < floor.arithmetic:
        return None
    accesses = len(arrays) + len(program.outputs)
    instructions = program.cost + costs.INSTRUCTIONS_PER_ACCESS * accesses + 2 * len(evicted)
    choices = []
    for threads in (threads for threads in _RESIDENT_THREADS if threads % block.threads == 0):
        slots = (costs.shared_bytes(block.capability, threads) - block.shared_bytes // block.threads) // size
        distances = [ahead for ahead in _FETCHED_AHEAD if fetched and ahead + FETCHED_TOGETHER <= slots]
        for ahead in [ahead for ahead in distances if not fits or ahead <= _FETCHED_IF_FITTING] or [0]:
            groups = fetch_groups(live, fetched, ahead) if ahead else []
            # A byte of local memory costs as much as one of an array.
            memory = floor.memory * (1 + 2 * size * overflow(live, evicted, groups, slots) / nbytes)
            memory *= costs.memory_slowdown(threads * size * max(ahead, FETCHED_TOGETHER)) if fetched else 1
            # The three overlap, but not wholly.
            seconds = math.hypot(memory, floor.arithmetic, costs.latency_of(instructions, threads, card))
            choices.append(_Choice(seconds, slots, groups))
    _, slots, groups = min(choices)
    allocation = allocate(live, evicted, groups, slots)
    return SpillPlan(allocation, live.modified) if allocation.shared_slots else None


def _mostly_loads(program: Program, args: ArgumentReader) -> bool:
    """Whether a kernel is elementwise and without loops, and loads more contiguous arrays than it stores."""
    loads = sum(array.spacing is Spacing.NEXT for array in args.operands.values() if array)
    return not args.signature.reduction and not program.counters and loads > len(program.outputs)
