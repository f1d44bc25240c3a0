"""Evaluate candidates in float64 on sample points, and score them by error and size."""

import math

import numpy as np
from numpy.typing import NDArray

from alkajit.ir import Op
from alkajit.ir.analysis.error_bounds import FUNCTIONS, ROUNDING, Floats
from .extraction import BITS_PER_DOUBLING
from .oracle import WORST_BITS, lost_bits
from .pool import CandidatePool
from .samples import Samples

CANCELLING_BITS = 2  # a sum that loses more anywhere counts as cancelling
# The extra bits that a candidate may lose at one point without penalty, and the weight of any excess.
_BOLD, _CAUTIOUS = (4, 1), (0, 3)
_BROKEN_BITS = 4 * WORST_BITS  # the penalty for turning a finite value into inf or NaN


class Values:
    """The float64 values of a pool's nodes at fixed points, computed on demand and cached."""

    def __init__(self, pool: CandidatePool, points: Floats) -> None:
        self._pool, self._points = pool, points
        self._known: dict[int, Floats] = {}

    def __getitem__(self, root: int) -> Floats:
        known = self._known
        for position in self._pool.subgraph([root], known):
            node = self._pool[position]
            if node.op is Op.INPUT:
                known[position] = self._points[node.number]
            elif node.constant is not None:
                known[position] = np.full(self._points.shape[1], float(node.constant))
            else:
                known[position] = np.asarray(FUNCTIONS[node.op](*(known[arg] for arg in node.args)), float)
        return known[root]

    def cancelled_bits(self, position: int) -> Floats:
        """How many leading bits cancel at each point, if the node is a sum."""
        if self._pool[position].op is not Op.ADD:
            return np.zeros(self._points.shape[1])
        operand = abs(self[self._pool[position].args[0]])
        bits: Floats = np.fmax(np.log2(operand / np.maximum(abs(self[position]), ROUNDING * operand)), 0)
        return bits


class Scorer:
    """Scores candidates by error and size. `cautious` raises the penalty for exceeding `formula`'s error."""

    def __init__(self, pool: CandidatePool, formula: int, samples: Samples, cautious: bool = False) -> None:
        self._tolerance, self._weight = _CAUTIOUS if cautious else _BOLD
        self.pool, self.formula, self.samples = pool, formula, samples
        self.values = Values(pool, samples.points)
        self._losses: dict[int, Floats] = {}

    def loss(self, candidate: int) -> Floats:
        """The bits lost at each point, plus penalties where the candidate is worse than the formula."""
        if candidate not in self._losses:
            new, old = self.values[candidate], self.values[self.formula]
            bits, before = (lost_bits(values, self.samples.truth) for values in (new, old))
            breaks = np.isfinite(old) & ~np.isfinite(new)
            excess = np.maximum(bits - before - self._tolerance, 0)
            self._losses[candidate] = bits + self._weight * excess + _BROKEN_BITS * breaks
        return self._losses[candidate]

    def score(self, candidate: int, region: NDArray[np.int_] | slice = slice(None)) -> float:
        """The mean loss over a region of the samples, plus a penalty for size. Lower is better."""
        penalty = BITS_PER_DOUBLING * math.log2(1 + self.pool.size(candidate))
        return float(self.loss(candidate)[region].mean()) + penalty
