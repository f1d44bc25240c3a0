"""Estimates whether a gradient by tables is quicker by a scatter-add, or by comparing entries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from alkajit.planning.call_plan import CallPlan
from alkajit.runtime.cpu.target import CpuTarget
from alkajit.runtime.target import Target
from .scatter_terms import LoopNest, Shape

# More take too long to compile. Loops and reductions carry a value for each bin.
_MAX_COMPARISONS, _MAX_CARRIED_BINS = 1024, 256


class _Costs(NamedTuple):
    """Seconds on a target. They are constants, since a measured choice would change the bits between runs."""

    call: float  # for each call of a scatter's program
    term: float  # to store and add a term, or to clear and write a bin
    operation: float  # for each unit of `Program.cost`
    comparison: float  # of a look-up with an entry, with the addition
    comparison_in_loop: float  # whose sums do not fit in registers
    min_points: int  # fewer take as long


_ON_CPU = _Costs(60e-6, 4e-9, 0.3e-9, comparison=1e-9, comparison_in_loop=1.5e-9, min_points=8)
_ON_GPU = _Costs(100e-6, 50e-12, 0.2e-12, comparison=0.5e-12, comparison_in_loop=10e-12, min_points=2**13)


def is_comparing_cheaper(
    plan: CallPlan, target: Target, bins: int, nests: Sequence[LoopNest], trips: Sequence[Shape]
) -> bool:
    """Compare the two ways for so many bins in each row, and these trip counts of each nest."""
    costs = _ON_CPU if isinstance(target, CpuTarget) else _ON_GPU
    reads = [len(nest.scatter.terms.outputs) // 2 for nest in nests]
    are_carried = any(trips) or plan.axes.reduced_axes
    if not 0 < bins * sum(reads) <= _MAX_COMPARISONS or (are_carried and bins > _MAX_CARRIED_BINS):
        return False
    if costs is _ON_GPU and any(nest.must_wait for nest in nests):
        return True  # which keeps the call asynchronous, and its bits those of a captured one
    comparing, scattering = bins * costs.comparison, costs.call + plan.axes.count * bins * costs.term
    for nest, own, count in zip(nests, trips, reads, strict=True):
        program, iterations = nest.scatter.terms, math.prod(own)
        comparing += iterations * count * bins * (costs.comparison_in_loop if own else costs.comparison)
        # A term that has a loop, as in a Product, runs all of it.
        work = plan.points * iterations * program.cost * (max(own, default=1) if program.counters else 1)
        terms = nest.terms(plan.axes.shape + plan.axes.reduced(plan.shape) + own)
        calls = 1 + len(own) * (1 + nest.must_wait)
        scattering += calls * costs.call + work * costs.operation + terms * costs.term
    return max(plan.points, costs.min_points) * comparing < scattering
