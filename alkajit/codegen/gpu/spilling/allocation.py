"""Divides a point's values among the registers and slots in memory, by Belady's rule.

Between two uses, a value waits in a register if there is room. If not, the one whose next use is furthest
moves to a slot. The same rule shares out the slots of shared memory, and the rest go to local memory.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .liveness import Liveness

FETCHED_TOGETHER = 8  # inputs, for which a thread waits at once
_LOCAL_LOAD_AHEAD = 150  # steps, which cover the latency of the L2 cache


class Span(NamedTuple):
    """A value's stay in one place, during the steps from `start` to just before `stop`."""

    start: int
    stop: int
    value: int  # its position


class Move(NamedTuple):
    """A copy of a value to or from a slot."""

    value: int
    slot: int
    is_local: bool  # whether the slot is in local memory, and not in shared memory


class Allocation(NamedTuple):
    """The copies to make before each step, in the order of these fields, by the position of its node."""

    loads: dict[int, list[Move]]
    stores: dict[int, list[Move]]
    fetches: dict[int, list[list[Move]]]  # groups of inputs to start copying from their arrays
    shared_slots: int  # how many are used
    local_slots: int


def evictions(live: Liveness, registers: int) -> list[Span]:
    """Find the waits between two uses of a value for which the registers have no room."""
    room = [registers - count for count in live.temporaries]
    waits = []
    for value, uses in live.uses.items():
        for step in uses:
            room[step] -= 1
        waits += [Span(last + 1, step, value) for last, step in itertools.pairwise(uses) if last + 1 < step]
    return _share_out(waits, room)[1]


def fetch_groups(live: Liveness, inputs: Iterable[int], ahead: int) -> list[list[Span]]:
    """Group inputs by their first use. Each is fetched while the `ahead` inputs before it are consumed."""
    ordered = sorted((live.uses[value][0], value) for value in inputs)
    return [
        [
            Span(ordered[first - ahead][0] if first >= ahead else 0, step, value)
            for step, value in ordered[first : first + FETCHED_TOGETHER]
        ]
        for first in range(0, len(ordered), FETCHED_TOGETHER)
    ]


def overflow(live: Liveness, evicted: Sequence[Span], groups: Sequence[Sequence[Span]], slots: int) -> int:
    """Count the evictions for which so many slots have no room."""
    return len(_share_out(evicted, _room_left(live, slots, itertools.chain(*groups)))[1])


def allocate(
    live: Liveness, evicted: Sequence[Span], groups: Sequence[Sequence[Span]], slots: int
) -> Allocation:
    """Give shared slots to the inputs that are being fetched, and then to as many evicted values as fit."""
    fetched = list(itertools.chain(*groups))
    kept, rest = _share_out(evicted, _room_left(live, slots, fetched))
    early = [span._replace(stop=max(span.start + 1, span.stop - _LOCAL_LOAD_AHEAD)) for span in rest]
    shared = _assign_slots(live, [*fetched, *kept], slots)
    local = _assign_slots(live, early, -min(_room_left(live, 0, early)))
    counts = (1 + max((slot for slot, _ in stays), default=-1) for stays in (shared, local))
    found, awaited = Allocation(defaultdict(list), defaultdict(list), defaultdict(list), *counts), {}
    are_fetched = set(fetched)
    for is_local, stays in (False, shared), (True, local):
        for slot, spans in stays:
            move = Move(spans[0].value, slot, is_local)
            if spans[0] in are_fetched:
                awaited[spans[0]] = move
            else:
                found.stores[live.steps[spans[0].start]].append(move)
            for span in spans:
                found.loads[live.steps[span.stop]].append(move)
    for group in groups:
        found.fetches[live.steps[group[0].start]].append([awaited[span] for span in group])
    return found


def _assign_slots(live: Liveness, spans: Iterable[Span], slots: int) -> list[tuple[int, list[Span]]]:
    """Number the slots for spans that fit them. Return each slot with the spans that one store there serves.

    Where there is room, a value keeps its slot until it is evicted again.
    """
    spans = sorted(spans, key=lambda span: (span.value, span.start))
    pairs = itertools.pairwise(spans)
    between = [Span(one.stop, other.start, one.value) for one, other in pairs if one.value == other.value]
    kept = {(span.value, span.stop) for span in _share_out(between, _room_left(live, slots, spans))[0]}
    stays: list[list[Span]] = []
    for span in spans:
        if (span.value, span.start) not in kept:
            stays.append([])
        stays[-1].append(span)
    assigned, busy = [], list[tuple[int, int]]()  # a heap of the step at which each slot is free again
    for stay in sorted(stays):
        slot = heapq.heappop(busy)[1] if busy and busy[0][0] <= stay[0].start else len(busy)
        heapq.heappush(busy, (stay[-1].stop, slot))
        assigned.append((slot, stay))
    return assigned


def _room_left(live: Liveness, slots: int, spans: Iterable[Span]) -> list[int]:
    """Count the slots that these spans leave free in each step."""
    changes = [slots] + [0] * len(live.steps)
    for start, stop, _ in spans:
        changes[start] -= 1
        changes[stop] += 1
    return list(itertools.accumulate(changes))


def _share_out(spans: Iterable[Span], room: Sequence[int]) -> tuple[list[Span], list[Span]]:
    """Split spans into the most that fit each step's room, and the rest: those that would stop last."""
    waiting, rejected = sorted(spans, reverse=True), []
    accepted, stopping, count = list[tuple[int, Span]](), [0] * (len(room) + 1), 0
    for step, limit in enumerate(room):
        count -= stopping[step]
        while waiting and waiting[-1].start == step:
            span = waiting.pop()
            heapq.heappush(accepted, (-span.stop, span))
            stopping[span.stop] += 1
            count += 1
        while count > limit and count:
            rejected.append(span := heapq.heappop(accepted)[1])
            stopping[span.stop] -= 1
            count -= 1
    return [span for _, span in accepted], rejected
