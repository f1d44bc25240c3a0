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
    min_points: int  # fewer take as long


_ON_CPU = _Costs(call=60e-6, term=4e-9, operation=0.3e-9, comparison=1.5e-9, min_points=8)
_ON_GPU = _Costs(call=80e-6, term=50e-12, operation=0.1e-12, comparison=0.5e-12, min_points=2**14)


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
    comparisons, scattering = bins, costs.call + plan.axes.count * bins * costs.term
    for nest, own, count in zip(nests, trips, reads, strict=True):
        program, iterations = nest.scatter.terms, math.prod(own)
        comparisons += iterations * count * bins
        # A term that has a loop, as in a Product, runs all of it.
        work = plan.points * iterations * program.cost * (max(own, default=1) if program.counters else 1)
        terms = nest.terms(plan.axes.shape + plan.axes.reduced(plan.shape) + own)
        calls = 1 + len(own) * (1 + nest.must_wait)
        scattering += calls * costs.call + work * costs.operation + terms * costs.term
    return max(plan.points, costs.min_points) * comparisons * costs.comparison < scattering
