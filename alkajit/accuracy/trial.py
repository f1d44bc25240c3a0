"""Points with their true values, on which forms are scored."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.ir import Program
from alkajit.ir.analysis.error_bounds import Floats, Mask
from .extraction import BITS_PER_DOUBLING
from .oracle import WORST_BITS, lost_bits, true_values
from .pool import Pool
from .samples import Box, draw
from .values import Values

# By how many bits a form may be worse than the formula at one point, and the weight of what is beyond that.
_BOLD, _CAUTIOUS = (4, 1), (0, 3)
_BROKEN_BITS = 4 * WORST_BITS  # for a value that was finite


class Samples(NamedTuple):
    points: Floats  # a row for each input
    kinds: NDArray[np.int_]
    truth: Floats

    @classmethod
    def of(cls, program: Program, box: Box, count: int, seed: int) -> "Samples":
        return cls.at(program, *points_for(program, box, count, seed))

    @classmethod
    def at(cls, program: Program, points: Floats, kinds: NDArray[np.int_]) -> "Samples":
        """Without the points where float64 holds no true value."""
        truth = true_values(program, points)
        return cls(points, kinds, truth).where(np.isfinite(truth))

    def where(self, mask: Mask) -> "Samples":
        return Samples(self.points[:, mask], self.kinds[mask], self.truth[mask])

    def joined(self, other: "Samples") -> "Samples":
        return Samples(*(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))


def points_for(program: Program, box: Box, count: int, seed: int) -> tuple[Floats, NDArray[np.int_]]:
    return draw(box, [float(node.constant) for node in program.nodes if node.constant], count, seed)


class Trial:
    def __init__(self, pool: Pool, formula: int, samples: Samples, is_cautious: bool = False) -> None:
        self._tolerance, self._weight = _CAUTIOUS if is_cautious else _BOLD
        self.pool, self.formula, self.samples = pool, formula, samples
        self.values = Values(pool, samples.points)
        self._losses: dict[int, Floats] = {}

    def loss(self, form: int) -> Floats:
        """The bits lost at each point. Doing worse than the formula there weighs more."""
        if form not in self._losses:
            new, old = (self.values[one] for one in (form, self.formula))
            bits, before = (lost_bits(values, self.samples.truth) for values in (new, old))
            breaks = np.isfinite(old) & ~np.isfinite(new)
            excess = np.maximum(bits - before - self._tolerance, 0)
            self._losses[form] = bits + self._weight * excess + _BROKEN_BITS * breaks
        return self._losses[form]

    def score(self, form: int, region: NDArray[np.int_] | slice = slice(None)) -> float:
        return float(self.loss(form)[region].mean()) + BITS_PER_DOUBLING * math.log2(1 + self.pool.size(form))
