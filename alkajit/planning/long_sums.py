"""Decides which of a call's sums are long enough to be shared among threads, from their lengths alone."""

from collections.abc import Mapping, Sequence

from alkajit.optimize.loops.sharing import LongSums, UniformSum

_MIN_WORK = 2**17  # in additions. Less does not repay three more launches.
_MIN_TERMS = 32
_FEW_PARTS, MAX_PARTS, _MIN_TERMS_FOR_MAX_PARTS = 8, 256, 2**18


def long_sums(sums: Sequence[UniformSum], trip_counts: Mapping[int, float]) -> LongSums:
    return tuple(
        (one, MAX_PARTS if terms >= _MIN_TERMS_FOR_MAX_PARTS else _FEW_PARTS)
        for one in sums
        if (terms := trip_counts.get(one.counter, 0)) >= _MIN_TERMS
        and sum(trip_counts.get(counter, 0) * cost for counter, cost in one.costs) >= _MIN_WORK
    )
