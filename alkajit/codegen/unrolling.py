"""Chooses which loops get a fast version without bounds checks, and how far that is unrolled."""

from typing import NamedTuple

from alkajit.ir import Op, Program
from alkajit.ir.loops import Loop, loops_of
from .bounds import HoistedChecks
from .schedule import Schedule
from .vector_loads import WIDTH

_MAX_FACTOR = 8
_MAX_COPIED_NODES = 2000  # for all of a program's loops, which bounds the time to compile
_NODES_PER_CALL = 20  # once it is inlined


class FastVersion(NamedTuple):
    """A copy of a loop that runs `factor` iterations at a time, if its checks pass beforehand."""

    checks: HoistedChecks
    factor: int
    adjacent: dict[int, list[int]]  # for a look-up, those that one vector load can serve with it, in order


def fast_versions(program: Program, schedule: Schedule, max_cost: int) -> dict[int, FastVersion]:
    """Plan a fast version of each innermost loop over a table, by its position.

    It is unrolled as far as `max_cost` allows.
    """
    nodes, varying, versions, nodes_left = program.nodes, schedule.varying, {}, _MAX_COPIED_NODES
    for position, loop in loops_of(program).items():
        if loop.condition is not None or is_cold_or_remainder(program, schedule, position):
            continue
        body = schedule.inner[position][0]
        ops = [nodes[at].op for region in schedule.within(body) for at in region.nodes]
        size = len(ops) + _NODES_PER_CALL * sum(op.spec.is_call for op in ops)
        # An expansion is inlined only if it is called once.
        if size > nodes_left or any(op is Op.LOOP or op.spec.expansion for op in ops):
            continue
        checks = HoistedChecks(program, schedule, loop.counter, body)
        if lookups := [at for at in sorted(checks.covered) if nodes[at].op is Op.LOOKUP]:
            # A body that is unrolled already needs more copies only to keep a point's own loads in flight.
            copies = checks.most_offsets if varying.isdisjoint(lookups) else 1
            most = min(max_cost // body.cost, nodes_left // size, _MAX_FACTOR // copies)
            factor = 1 << max(most, 1).bit_length() - 1
            along_rows = [at for at in lookups if at in varying and nodes[at].args[-1] not in varying]
            adjacent = {at: group for group in checks.adjacent(along_rows, WIDTH) for at in group}
            versions[position] = FastVersion(checks, factor, adjacent)
            nodes_left -= factor * size
    return versions


def is_cold_or_remainder(program: Program, schedule: Schedule, position: int) -> bool:
    """Whether a loop is cold, or runs only the few iterations that an unrolled loop leaves."""
    count = program.nodes[Loop.of(program.nodes[position].args).trip_count]
    divisor = program.nodes[count.args[1]].constant if count.op is Op.INT_REM else None
    return position in schedule.cold or (divisor is not None and int(divisor) <= _MAX_FACTOR)
