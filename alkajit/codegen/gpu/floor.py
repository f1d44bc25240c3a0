"""The floor of a kernel's time: what its bytes take at the copy rate, or its arithmetic at the peak rate."""

from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.schedule import Region, schedule_point
from alkajit.ir import Kind, Node, Op, Program
from alkajit.ir.analysis.sensitivity import may_approximate
from alkajit.ir.loops import Loop
from alkajit.optimize.costs import CostModel
from .architectures import BY_CAPABILITY, Card

_COPY_EFFICIENCY = 0.88  # of the memory's nominal bandwidth, as measured on an H100 and an H200
# Other units do these, or they are free.
_NOT_ARITHMETIC = Op.SELECT, Op.ABS, Op.UNIT_SCALE, Op.LOOKUP, Op.RESULT


class Floor(NamedTuple):
    """Two lower bounds on the seconds for one point."""

    memory: float
    arithmetic: float


def floor_of(program: Program, dtype: np.dtype[Any], nbytes: int, capability: int, card: Card) -> Floor:
    """Estimate the floor of a point that runs this program and moves so many bytes."""
    singles, doubles = (_instructions(program, dtype, itemsize) for itemsize in (4, 8))
    return floor_of_counts(singles, doubles, nbytes, capability, card)


def floor_of_counts(singles: float, doubles: float, nbytes: int, capability: int, card: Card) -> Floor:
    """Return the floor of so many float32 and float64 instructions, and so many bytes."""
    architecture = BY_CAPABILITY[capability]
    cycles = max(singles / architecture.float32_lanes, doubles / architecture.float64_lanes)
    return Floor(
        nbytes / (_COPY_EFFICIENCY * card.bandwidth), cycles / (card.multiprocessors * card.clock_rate)
    )


def _instructions(program: Program, dtype: np.dtype[Any], itemsize: int) -> float:
    """Count a point's instructions on floats of this size.

    Only the cheaper side of a branch counts, and a loop's body counts once unless its trip count is fixed.
    """
    nodes, scheduled = program.nodes, schedule_point(program)
    prices = CostModel(np.dtype(f"f{itemsize}"), "fast" if may_approximate(program) else "safe", ())

    def is_counted(node: Node) -> bool:
        kind = nodes[node.args[0]].kind if node.kind is Kind.BOOL and node.args else node.kind
        size = {Kind.REAL: dtype.itemsize, Kind.DOUBLE: 8}.get(kind)
        return size == itemsize and node.op not in _NOT_ARITHMETIC

    # Selects on one condition share their sides, which count for one of them.
    owners = {region: position for position, regions in scheduled.inner.items() for region in regions}
    counts: dict[Region, float] = {}
    for region in [*reversed(owners), *scheduled.levels]:  # innermost first
        count: float = prices.total(nodes, (at for at in region.nodes if is_counted(nodes[at])))[1]
        for position in region.nodes:
            inner = [one for one in scheduled.inner.get(position, ()) if owners[one] == position]
            if nodes[position].op is Op.LOOP:
                loop = Loop.of(nodes[position].args)
                trip_count = nodes[loop.trip_count].constant if loop.condition is None else None
                count += counts[inner[0]] * float(trip_count or 1)
            elif inner:
                branches = [counts[side] for side in inner if side.is_worth_a_branch]
                count += sum(counts[side] for side in inner) - max(branches, default=0)
        counts[region] = count
    return counts[scheduled.levels[0]]
