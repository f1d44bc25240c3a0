"""Seeded sample points of a domain, and their true values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.ir import Program
from alkajit.ir.analysis.error_bounds import SMALLEST, Floats
from alkajit.ir.analysis.ranges import Range
from .oracle import true_values

Domain = Sequence[Range]  # by input

LOG_UNIFORM, UNIFORM, EDGE_CASE = range(3)
_KINDS = (LOG_UNIFORM, UNIFORM, LOG_UNIFORM, EDGE_CASE)
_OCTAVES_TOWARDS_ZERO = 64  # sampled below 1, or below the end if that is less, in a range that holds 0
_LANDMARKS = (0, 1, math.pi / 2, math.pi, 2 * math.pi)


class Samples(NamedTuple):
    """Points at which a formula has a finite true value."""

    points: Floats  # a row for each input
    kinds: NDArray[np.int_]
    truth: Floats

    @classmethod
    def of(cls, program: Program, domain: Domain, count: int, seed: int) -> "Samples":
        return cls.at(program, *draw(program, domain, count, seed))

    @classmethod
    def at(cls, program: Program, points: Floats, kinds: NDArray[np.int_]) -> "Samples":
        truth = true_values(program, points)
        is_finite = np.isfinite(truth)
        return cls(points[:, is_finite], kinds[is_finite], truth[is_finite])

    def joined(self, other: "Samples") -> "Samples":
        return Samples(*(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))


def draw(program: Program, domain: Domain, count: int, seed: int) -> tuple[Floats, NDArray[np.int_]]:
    """Draw random points (a row per input), and return each one's kind: log-uniform, uniform or edge case."""
    random, kinds = np.random.default_rng(seed), np.resize(_KINDS, count)
    constants = [float(node.constant) for node in program.nodes if node.constant]
    columns: list[Floats] = []
    for span in domain:
        t = random.random(count)
        log_uniform, uniform = _log_uniform(span, random, count), span.low * (1 - t) + span.high * t
        edge = _edge_cases(span, constants, columns, random, count)
        # With several inputs, trouble in one must meet ordinary values of the others.
        is_inside = (span.low <= edge) & (edge <= span.high)
        is_taken = is_inside & (random.random(count) < 0.5 + 0.5 / len(domain))
        column = np.choose(kinds, [log_uniform, uniform, np.where(is_taken, edge, log_uniform)])
        columns.append(np.clip(np.round(column) if span.is_integer else column, span.low, span.high))
    return np.array(columns), kinds


def with_extremes(domain: Domain, points: Floats, seed: int) -> Floats:
    """Copy the points, with most coordinates moved to a domain bound, next to 0, or to a random magnitude."""
    random, count = np.random.default_rng(seed), points.shape[1]
    columns = []
    for span, column in zip(domain, points, strict=True):
        ends = random.choice([span.low, span.high, -SMALLEST, SMALLEST], count)
        anywhere = _log_uniform(span, random, count, -math.log2(SMALLEST))
        moved = np.choose(random.integers(3, size=count), [column, ends, anywhere])
        columns.append(np.clip(np.round(moved) if span.is_integer else moved, span.low, span.high))
    return np.array(columns)


def _log_uniform(
    span: Range, random: np.random.Generator, count: int, below_one: float = _OCTAVES_TOWARDS_ZERO
) -> Floats:
    if span.low > 0 or span.high < 0:
        first, last = abs(span.low), abs(span.high)
        t = random.random(count)
        # The logarithms' own rounding would leave few distinct points in a narrow range.
        is_narrow = 0.5 < first / last < 2
        size = first * (last / first) ** t if is_narrow else first ** (1 - t) * last**t
        return np.asarray(np.copysign(size, span.low))
    ends = random.choice([end for end in span[:2] if end] or [0.0], count)
    top = np.log2(abs(ends))
    octaves = np.maximum(top, 0) + (0 if span.is_integer else below_one)
    return np.asarray(np.copysign(np.exp2(top - octaves * random.random(count)), ends))


def _edge_cases(
    span: Range, constants: Sequence[float], others: Sequence[Floats], random: np.random.Generator, count: int
) -> Floats:
    """Draw values near a bound of `span`, a constant such as pi, or another input. Some may lie outside."""
    marks = {sign * mark for mark in (*_LANDMARKS, *constants) for sign in (1, -1)}
    inside = sorted({span.low, span.high, *(mark for mark in marks if span.low < mark < span.high)})
    centres = random.choice(inside, count)
    if others:
        other = np.array(others)[random.integers(len(others), size=count), np.arange(count)]
        other *= random.choice([1, 1, -1], count)
        is_inside = (span.low <= other) & (other <= span.high)
        centres = np.where(is_inside & (random.random(count) < 0.5), other, centres)
    depth = random.random(count)
    distances = np.where(centres == 0, np.exp2(-1000 * depth**2), abs(centres) * np.exp2(-52 * depth))
    nearby = centres + distances * random.choice([-1, -1, 0, 1, 1], count)
    return np.asarray(np.where((nearby < span.low) | (nearby > span.high), 2 * centres - nearby, nearby))
