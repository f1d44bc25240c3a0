"""Shortens live ranges by gradient descent, as analytical placement shortens a chip's wires.

Each step has a real time between 0 and 1. A live range's length is smoothed by log-sum-exp, less so with each
iteration, and a Lagrange multiplier pushes each step after its predecessors. Sorting then spreads the times.
"""

import numpy as np
from numpy.typing import NDArray

from alkajit.optimize.rewriting import post_order
from .graph import Graph, Order

_MOMENTUM = 0.9
_PENALTY, _MULTIPLIER_RATE = 0.3, 0.05  # for a broken dependence. Larger ones oscillate.
# A spilled value costs the same however long it waits, so a range weighs less once it is about so long.
_LONG_RANGE, _REWEIGHING_PERIOD = 0.05, 10


def relax(graph: Graph, start: Order, iterations: int, smoothing: tuple[float, float]) -> Order:
    """Return a valid order with short live ranges, found from one that need not be valid.

    `smoothing` gives the first and the last iteration's scale, which must be over 0.003 lest `exp` overflow.
    """
    size, steps, values = graph.size, graph.steps, graph.values
    sources, targets, weights = graph.sources, graph.targets, graph.weights
    slots = np.linspace(0, 1, size)
    times, velocity, multipliers = slots[graph.times(start)], np.zeros(size), np.zeros(len(sources))
    rates = 1 / np.maximum(np.bincount(steps, weights[values], size), 1)
    for iteration, scale in enumerate(np.geomspace(*smoothing, iterations), 1):
        if not iteration % _REWEIGHING_PERIOD:
            first, last = graph.live_ranges(np.argsort(times))
            weights = graph.weights / np.sqrt(1 + (last - first) / (_LONG_RANGE * size))
        ahead = (np.clip(times + _MOMENTUM * velocity, -0.25, 1.25) - 0.5) / scale
        late = np.exp(ahead)[steps]
        early = 1 / late
        late *= (weights / np.bincount(values, late))[values]
        early *= (weights / np.bincount(values, early))[values]
        overlaps = ahead[sources] - ahead[targets]
        multipliers = np.maximum(multipliers + _MULTIPLIER_RATE * overlaps, 0)
        forces = np.maximum(multipliers + _PENALTY * overlaps, 0)
        gradient = np.bincount(steps, late - early, size)
        gradient = gradient + np.bincount(sources, forces, size) - np.bincount(targets, forces, size)
        spread = np.empty(size)
        spread[np.argsort(ahead - rates * gradient)] = slots
        times, velocity = spread, spread - times
    return _nearest_valid(graph, times)


def depth_first(graph: Graph) -> Order:
    """Return the order in which each step runs only when the next final step needs it."""
    final = np.flatnonzero(np.bincount(graph.sources, minlength=graph.size) == 0)
    return np.array(post_order(final.tolist(), lambda step: sorted(graph.predecessors[step])))


def latest_first(graph: Graph) -> Order:
    """Return the order in which each step runs as late as it could, if any number ran at once."""
    return np.argsort(_hastened(graph, np.zeros(graph.size), 1), kind="stable")


def _nearest_valid(graph: Graph, times: NDArray[np.float64]) -> Order:
    """Sort the steps by time, after the two ends of each broken dependence have met halfway."""
    delayed = times.tolist()
    for source, target in zip(graph.sources.tolist(), graph.targets.tolist(), strict=True):
        if delayed[target] < delayed[source]:
            delayed[target] = delayed[source]
    # A tie goes to the lower number, which is the predecessor.
    return np.argsort(np.add(delayed, _hastened(graph, times, 0)), kind="stable")


def _hastened(graph: Graph, times: NDArray[np.float64], gap: int) -> list[float]:
    """Move each step forwards until it is at least `gap` before those that depend on it."""
    moved: list[float] = times.tolist()
    for source, target in zip(graph.sources[::-1].tolist(), graph.targets[::-1].tolist(), strict=True):
        if moved[source] > moved[target] - gap:
            moved[source] = moved[target] - gap
    return moved
