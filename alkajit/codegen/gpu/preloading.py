"""Decides whether a thread loads all its arrays before it begins a point's work.

A load that comes after stores waits behind them, and ptxas moves no load ahead of a branch.
"""

from collections.abc import Collection

from alkajit.codegen.abi import MAX_PRELOADED_ON_GPU, Signature
from alkajit.codegen.ordering.steps import MAX_NODES
from alkajit.codegen.schedule import schedule_point
from alkajit.ir import Program
from .spilling.allocation import evictions
from .spilling.costs import values_in_registers
from .spilling.liveness import liveness

_MAX_COST_PER_ACCESS = 20  # more arithmetic needs the threads for which the inputs would leave no room


def should_preload(program: Program, arrays: Collection[int], signature: Signature) -> bool:
    """Whether the arrays are few, or else the work is mostly stores, and the registers hold the inputs."""
    if len(arrays) <= MAX_PRELOADED_ON_GPU:
        return True
    room = values_in_registers(signature.dtype)
    is_plain = not signature.reduction and not program.counters  # the others may take several points at once
    is_memory_bound = program.cost <= _MAX_COST_PER_ACCESS * (len(arrays) + len(program.outputs))
    if not is_plain or not is_memory_bound or len(program.nodes) > MAX_NODES:
        return False
    if len(arrays) > min(room, len(program.outputs)):
        return False
    scheduled = schedule_point(program)
    return not evictions(liveness(program, scheduled, arrays, are_preloaded=True), room)
