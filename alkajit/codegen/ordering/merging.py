"""Shortens live ranges by moving whole runs of steps, by Horn's rule for scheduling with precedences.

While each value keeps its first and last step, the live ranges' total length is a weighted sum of the steps'
times. It never grows if the run that frees most registers for each step moves up to its latest predecessor.
"""

from heapq import heapify, heappop, heappush, heapreplace

import numpy as np
from numpy.typing import NDArray

from .graph import Graph, Order


def merge_runs(graph: Graph, order: Order) -> Order:
    """Improve a valid order by moving runs earlier, and then by moving them later."""
    order = order[_merged(graph, order, graph.sources, graph.targets)][::-1]
    return order[_merged(graph, order, graph.targets, graph.sources)][::-1]


def _merged(graph: Graph, order: Order, sources: NDArray[np.intp], targets: NDArray[np.intp]) -> list[int]:
    """Return the new order of the old times. A run goes by its first step's time; the last is the start."""
    size = graph.size
    waits = _constraints(graph, order, sources, targets)
    growths, lengths = graph.growth(order).tolist(), [1] * size
    owners, following = [*range(size), -1], [-1] * (size + 1)
    tails = owners.copy()
    queue = list(zip(growths, range(size), lengths, strict=True))
    heapify(queue)
    while queue:
        _, run, length = heappop(queue)
        if length != lengths[run]:
            continue
        heap, host = waits[run], -1
        while heap:
            owner = time = -heap[0]
            while owners[owner] != owner:
                owners[owner] = owners[owners[owner]]
                owner = owners[owner]
            if owner == time != run:
                host = owner
                break
            if owner in (run, -1):
                heappop(heap)
            else:
                heapreplace(heap, -owner)
        following[tails[host]], tails[host], owners[run], lengths[run] = run, tails[run], host, 0
        if host >= 0:
            if len(other := waits[host]) > len(heap):
                heap, other = other, heap
            for entry in other:
                heappush(heap, entry)
            waits[host] = heap
            growths[host] += growths[run]
            lengths[host] += length
            heappush(queue, (growths[host] / lengths[host], host, lengths[host]))
    times = [following[-1]]
    while len(times) < size:
        times.append(following[times[-1]])
    return times


def _constraints(
    graph: Graph, order: Order, sources: NDArray[np.intp], targets: NDArray[np.intp]
) -> list[list[int]]:
    """By time, a heap of the negated times of the steps that must stay earlier."""
    times, size = graph.times(order), graph.size
    accesses, (first, last) = times[graph.steps], graph.live_ranges(order)
    earlier = np.concatenate([times[sources], first[graph.values], accesses])
    later = np.concatenate([times[targets], accesses, last[graph.values]])
    pairs = np.sort(((later + 1) * size - 1 - earlier)[earlier < later])
    later, earlier = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], size)
    negated, bounds = (earlier + 1 - size).tolist(), np.searchsorted(later, np.arange(size + 1)).tolist()
    return list(map(negated.__getitem__, map(slice, bounds, bounds[1:])))
