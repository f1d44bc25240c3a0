"""The ordering problem: steps, the dependences among them, and the values that they share."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.intp]  # the steps' numbers, in the order in which they run


class Graph:
    """A hypergraph of steps, numbered in a valid order. A value is live from its first step to its last.

    `values` gives the steps that compute or read each value, and `weights` the registers that it takes.
    """

    def __init__(
        self, predecessors: Sequence[Collection[int]], values: Sequence[Collection[int]], weights: list[float]
    ) -> None:
        self.size = len(predecessors)
        self.predecessors = predecessors
        self.weights = np.array(weights)
        self.sources, self.targets = _flattened(predecessors)  # of each dependence
        self.steps, self.values = _flattened(values)  # of each access, by value
        self.starts = np.searchsorted(self.values, np.arange(len(values)))  # of each value's accesses

    def times(self, order: Order) -> NDArray[np.intp]:
        """Invert an order: return each step's place in it."""
        times = np.empty_like(order)
        times[order] = np.arange(self.size)
        return times

    def live_ranges(self, order: Order) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the times of each value's first and last steps."""
        times = self.times(order)[self.steps]
        return np.minimum.reduceat(times, self.starts), np.maximum.reduceat(times, self.starts)

    def growth(self, order: Order) -> NDArray[np.float64]:
        """Return, by time, how many registers the step takes, less those that it frees."""
        first, last = (np.bincount(times, self.weights, self.size) for times in self.live_ranges(order))
        return np.subtract(first, last, dtype=np.float64)

    def pressure(self, order: Order) -> NDArray[np.float64]:
        """Return, by time, the registers that are in use after the step."""
        return self.growth(order).cumsum()


def _flattened(groups: Sequence[Collection[int]]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the members of all groups, and the number of each one's group."""
    members = np.array([member for group in groups for member in group], np.intp)
    return members, np.repeat(np.arange(len(groups)), list(map(len, groups)))
