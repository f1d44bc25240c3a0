"""Seeded points of a domain."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from alkajit.ir.analysis.error_bounds import SMALLEST, Floats
from alkajit.ir.analysis.ranges import Range

Box = Sequence[Range]  # by input

LOGARITHMIC, UNIFORM, AWKWARD = range(3)
_KINDS = (LOGARITHMIC, UNIFORM, LOGARITHMIC, AWKWARD)
_OCTAVES_TOWARDS_ZERO = 64  # of a range that reaches it, below 1 or its end
_LANDMARKS = (0, 1, math.pi / 2, math.pi, 2 * math.pi)


def draw(box: Box, constants: Sequence[float], count: int, seed: int) -> tuple[Floats, NDArray[np.int_]]:
    """A row for each input, and the kind of each point. The formula's `constants` are awkward places."""
    random = np.random.default_rng(seed)
    kinds = np.resize(_KINDS, count)
    columns: list[Floats] = []
    for side in box:
        share = random.random(count)
        logarithmic, uniform = _logarithmic(side, random, count), side.low * (1 - share) + side.high * share
        awkward = _awkward(side, constants, columns, random, count)
        # With several inputs, trouble in one must meet ordinary values of the others.
        is_taken = (
            (side.low <= awkward) & (awkward <= side.high) & (random.random(count) < 0.5 + 0.5 / len(box))
        )
        column = np.choose(kinds, [logarithmic, uniform, np.where(is_taken, awkward, logarithmic)])
        columns.append(np.clip(np.round(column) if side.is_integer else column, side.low, side.high))
    return np.array(columns), kinds


def with_extremes(box: Box, points: Floats, seed: int) -> Floats:
    """The points with most of their inputs moved: to an end, next to 0, or to any magnitude down to that."""
    random, count = np.random.default_rng(seed), points.shape[1]
    columns = []
    for side, column in zip(box, points, strict=True):
        ends = random.choice([side.low, side.high, -SMALLEST, SMALLEST], count)
        anywhere = _logarithmic(side, random, count, -math.log2(SMALLEST))
        moved = np.choose(random.integers(3, size=count), [column, ends, anywhere])
        columns.append(np.clip(np.round(moved) if side.is_integer else moved, side.low, side.high))
    return np.array(columns)


def _logarithmic(
    side: Range, random: np.random.Generator, count: int, below_one: float = _OCTAVES_TOWARDS_ZERO
) -> Floats:
    if side.low > 0 or side.high < 0:
        first, last = abs(side.low), abs(side.high)
        share = random.random(count)
        # The logarithms' own rounding would leave few distinct points in a narrow range.
        is_narrow = 0.5 < first / last < 2
        size = first * (last / first) ** share if is_narrow else first ** (1 - share) * last**share
        return np.asarray(np.copysign(size, side.low))
    ends = random.choice([end for end in side[:2] if end] or [0.0], count)
    top = np.log2(abs(ends))
    octaves = np.maximum(top, 0) + (0 if side.is_integer else below_one)
    return np.asarray(np.copysign(np.exp2(top - octaves * random.random(count)), ends))


def _awkward(
    side: Range, constants: Sequence[float], others: Sequence[Floats], random: np.random.Generator, count: int
) -> Floats:
    """At or beside an end, a landmark or the value of another input. Some fall outside the range."""
    marks = {sign * mark for mark in (*_LANDMARKS, *constants) for sign in (1, -1)}
    inside = sorted({side.low, side.high, *(mark for mark in marks if side.low < mark < side.high)})
    centres = random.choice(inside, count)
    if others:
        other = np.array(others)[random.integers(len(others), size=count), np.arange(count)]
        other *= random.choice([1, 1, -1], count)
        centres = np.where(
            (side.low <= other) & (other <= side.high) & (random.random(count) < 0.5), other, centres
        )
    depth = random.random(count)
    distances = np.where(centres == 0, np.exp2(-1000 * depth**2), abs(centres) * np.exp2(-52 * depth))
    beside = centres + distances * random.choice([-1, -1, 0, 1, 1], count)
    return np.asarray(np.where((beside < side.low) | (beside > side.high), 2 * centres - beside, beside))
