"""Decides which of a call's sums are long enough to be shared among threads, from their lengths alone."""

from collections.abc import Mapping, Sequence

from alkajit.optimize.loops.sharing import LongSums, UniformSum

_MIN_WORK = 2**18  # in additions. Less does not repay three more launches.
_MIN_TERMS = 32
MAX_PARTS = 256
_PARTS = {2**21: MAX_PARTS, 2**17: 64, _MIN_TERMS: 8}  # from so many terms on. Each size compiles anew.


def long_sums(sums: Sequence[UniformSum], trip_counts: Mapping[int, float]) -> LongSums:
    return tuple(
        (one, next(parts for least, parts in _PARTS.items() if terms >= least))
        for one in sums
        if (terms := trip_counts.get(one.counter, 0)) >= _MIN_TERMS
        and sum(trip_counts.get(counter, 0) * cost for counter, cost in one.costs) >= _MIN_WORK
    )
