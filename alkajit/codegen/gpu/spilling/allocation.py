"""Divides a point's values among the registers and the slots of shared memory, by Belady's rule.

Between two uses, a value waits in a register if there is room. If not, the one whose next use is furthest
moves to a slot. The same rule shares out the slots, and leaves what fits neither to ptxas.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .liveness import Liveness

FETCHED_TOGETHER = 8  # inputs, for which a thread waits at once


class Span(NamedTuple):
    """A value's stay in one place, during the steps from `start` to just before `stop`."""

    start: int
    stop: int
    value: int  # its position


class Move(NamedTuple):
    """A copy of a value to or from a slot."""

    value: int
    slot: int


class Allocation(NamedTuple):
    """The copies to make before each step, in the order of these fields, by the position of its node."""

    loads: dict[int, list[Move]]
    stores: dict[int, list[Move]]
    fetches: dict[int, list[list[Move]]]  # groups of inputs to start copying from their arrays
    slots: int  # how many are used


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
    """Give slots to the inputs that are being fetched, and then to as many evicted values as fit."""
    fetched = list(itertools.chain(*groups))
    kept = _share_out(evicted, _room_left(live, slots, fetched))[0]
    spans = sorted([*fetched, *kept], key=lambda span: (span.value, span.start))
    # A value that keeps its slot until it is evicted again need not be stored again.
    pairs = itertools.pairwise(spans)
    between = [Span(one.stop, other.start, one.value) for one, other in pairs if one.value == other.value]
    bridges = {(span.value, span.stop) for span in _share_out(between, _room_left(live, slots, spans))[0]}
    stays: list[list[Span]] = []
    for span in spans:
        if (span.value, span.start) not in bridges:
            stays.append([])
        stays[-1].append(span)

    loads, stores, slot_of = defaultdict(list), defaultdict(list), {}
    are_fetched, busy, count = set(fetched), list[tuple[int, int]](), 0
    for stay in sorted(stays):
        if busy and busy[0][0] <= stay[0].start:
            slot = heapq.heappop(busy)[1]
        else:
            slot, count = count, count + 1
        heapq.heappush(busy, (stay[-1].stop, slot))
        move = slot_of[stay[0]] = Move(stay[0].value, slot)
        if stay[0] not in are_fetched:
            stores[live.steps[stay[0].start]].append(move)
        for span in stay:
            loads[live.steps[span.stop]].append(move)
    fetches = defaultdict(list)
    for group in groups:
        fetches[live.steps[group[0].start]].append([slot_of[span] for span in group])
    return Allocation(dict(loads), dict(stores), dict(fetches), count)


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
