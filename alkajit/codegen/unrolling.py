"""Chooses which loops get a fast version without bounds checks, and how far that is unrolled."""

from typing import NamedTuple

from alkajit.ir import Node, Op, Program
from alkajit.ir.loops import loops_of
from .bounds import HoistedChecks
from .schedule import Region, Schedule

_MAX_FACTOR = 8
_MAX_COPIED_NODES = 2000  # for all of a program's loops, which bounds the time to compile


class Unrolling(NamedTuple):
    """A target's limits on the fast versions of loops."""

    max_cost: int = 128  # of the iterations that run at a time
    # A CPU makes the checks while its vector units work on a call, and does not inline many copies of one.
    allows_calls: bool = False


class FastVersion(NamedTuple):
    """A copy of a loop that runs `factor` iterations at a time, if its checks pass beforehand."""

    checks: HoistedChecks
    factor: int


def fast_versions(program: Program, schedule: Schedule, limits: Unrolling) -> dict[int, FastVersion]:
    """Plan a fast version of each innermost loop over a table, by its position."""
    nodes, versions, nodes_left = program.nodes, {}, _MAX_COPIED_NODES
    for position, loop in loops_of(program).items():
        body = schedule.inner[position][0]
        inside = sorted(at for region in schedule.within(body) for at in region.nodes)
        if loop.condition is not None or not all(_may_copy(nodes[at].op, limits) for at in inside):
            continue
        if (
            len(inside) > nodes_left
            or _is_remainder(program, nodes[loop.trip_count])
            or _is_fallback(program, body)
        ):
            continue
        if (checks := HoistedChecks(program, loop.counter, inside)).covered:
            factor = _MAX_FACTOR
            while factor > 1 and (factor * body.cost > limits.max_cost or factor * len(inside) > nodes_left):
                factor //= 2
            versions[position] = FastVersion(checks, factor)
            nodes_left -= factor * len(inside)
    return versions


def _may_copy(op: Op, limits: Unrolling) -> bool:
    """Whether to copy a body that holds this operation. An expansion is inlined only if it is called once."""
    return op is not Op.LOOP and not op.spec.expansion and (limits.allows_calls or not op.spec.is_call)


def _is_remainder(program: Program, trip_count: Node) -> bool:
    """Whether a trip count is that of the few iterations which an unrolled loop leaves."""
    divisor = program.nodes[trip_count.args[1]].constant if trip_count.op is Op.INT_REM else None
    return divisor is not None and int(divisor) <= _MAX_FACTOR


def _is_fallback(program: Program, body: Region) -> bool:
    """Whether a loop lies in an arm of a select, beside a loop that always runs."""
    arm = body.parent
    return not arm.bit and any(program.nodes[at].op is Op.LOOP for at in arm.parent.nodes)
