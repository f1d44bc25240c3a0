"""Regime inference: combine candidates by branches, so that each runs where it is the most accurate."""

import itertools
import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple

import numpy as np

from alkajit.ir import Constant, Kind, Op, Term
from alkajit.ir.analysis.error_bounds import Floats
from .constants import ExactConstants, as_float
from .intervals import Intervals
from .pool import CandidatePool
from .scoring import Scorer

_MAX_BRANCHES = 4
_BRANCH_BITS = 0.15  # the mean gain that each further branch must bring
_MAX_SELECTORS = 40
_LONGEST_RATIO_BITS = 32  # a boundary beyond is easier to read as a Float
_SLACK_BITS = 6  # the total loss that is accepted to make a boundary a short number
_SELECTOR_BITS = 0.03  # the penalty for each unit of a selector's size, so that a plain input is preferred
_AGREEMENT = 2**-48  # of the size of a formula's terms: a few times their rounding


class _Regimes(NamedTuple):
    """A partition of the branch variable's range into intervals, with the candidate to use on each."""

    choices: Sequence[int]  # indices of candidates
    boundaries: Sequence[Constant]


def infer_regimes(
    scorer: Scorer, candidates: Sequence[int], intervals: Intervals, constants: ExactConstants
) -> int:
    """Return the best candidate, or a better piecewise mix that branches on one node, the selector."""
    pool = scorer.pool
    # Each point's loss includes the size penalty, so that the shorter of two accurate candidates wins.
    losses = np.array([scorer.loss(c) + (scorer.score(c) - scorer.loss(c).mean()) for c in candidates])
    best = min(candidates, key=scorer.score)
    least, winner = scorer.score(best), None
    for selector in _selectors(scorer, candidates):
        values = scorer.values[selector.position]
        if not np.isnan(values).any() and (split := _split(losses, values)).boundaries:
            branches = [pool.term(candidates[number]) for number in split.choices]
            candidate = _branched(selector, branches, split.boundaries)
            if (score := scorer.score(candidate) + _SELECTOR_BITS * pool.size(selector.position)) < least:
                least, winner = score, (selector, split)
    if winner is None:
        return best if best == scorer.formula else intervals.decided(best)
    selector, (choices, boundaries) = winner
    for boundary in boundaries:
        if abs(boundary.magnitude) > _LONGEST_RATIO_BITS:
            constants.define(boundary, as_float(boundary))
    edges = [-math.inf, *map(float, boundaries), math.inf]
    branches = [
        pool.term(intervals.within(selector.position, low, math.nextafter(high, low)).decided(candidates[k]))
        for k, (low, high) in zip(choices, itertools.pairwise(edges), strict=True)
    ]
    return _branched(selector, branches, boundaries)


def cross_checked(pool: CandidatePool, candidate: int, formula: int) -> int:
    """Select `candidate` where it is within the formula's rounding error, and the formula elsewhere."""
    sizes: dict[int, Term] = {}  # of each node, if its terms did not cancel
    for position in pool.subgraph([formula]):
        op, args, _, kind = pool[position]
        if op in (Op.ADD, Op.MUL):
            sizes[position] = sizes[args[0]].apply(op, sizes[args[1]])
        elif op is Op.DIV:
            sizes[position] = sizes[args[0]] / abs(pool.term(args[1]))
        elif kind is Kind.REAL:
            sizes[position] = sizes[args[0]] if op is Op.NEG else abs(pool.term(position))
    new, old = pool.term(candidate), pool.term(formula)
    return (abs(new - old) <= sizes[formula] * _AGREEMENT).choose(new, old).position


def _branched(selector: Term, branches: Sequence[Term], boundaries: Sequence[Constant]) -> int:
    result = branches[-1]
    for branch, boundary in zip(branches[-2::-1], boundaries[::-1], strict=True):
        result = (selector < boundary).choose(branch, result)
    return result.position


def _split(losses: Floats, values: Floats) -> _Regimes:
    order = np.argsort(values, kind="stable")
    choices, starts = zip(*_runs(losses[:, order], values[order]), strict=True)
    boundaries: list[Constant] = []
    for left, right, stop in zip(choices, choices[1:], [*starts[2:], None], strict=False):
        span = order[:stop]
        span = span[values[span] >= float(boundaries[-1])] if boundaries else span
        if len(span) < 2:
            return _Regimes(choices[:1], [])
        boundaries.append(_boundary(losses[left, span] - losses[right, span], values[span]))
    return _Regimes(choices, boundaries)


def _selectors(scorer: Scorer, candidates: Sequence[int]) -> Iterator[Term]:
    """Yield the nodes to try branching on: small subexpressions, those that overflow, and abs of each."""
    pool = scorer.pool
    overflowing = [
        position
        for position in pool.subgraph(candidates)
        if np.isinf(scorer.values[position]).any()
        if not any(np.isinf(scorer.values[arg]).any() for arg in pool[position].args)
    ]
    nodes = [
        position
        for position in dict.fromkeys([*pool.subgraph([scorer.formula]), *overflowing])
        if pool[position].kind is Kind.REAL and pool[position].op not in (Op.CONST, Op.NEG)
        if all(pool[node].op is not Op.SELECT for node in pool.subgraph([position]))
    ]
    for position in sorted(nodes, key=pool.size)[:_MAX_SELECTORS]:
        yield pool.term(position)
        if scorer.values[position].min() < 0 < scorer.values[position].max():
            yield abs(pool.term(position))


def _runs(losses: Floats, values: Floats) -> list[tuple[int, int]]:
    """Partition the sorted points among candidates for least error, as (candidate, first point) pairs."""
    count = len(values)
    sums = np.concatenate([np.zeros((len(losses), 1)), losses.cumsum(1)], axis=1)
    barred = np.where(np.concatenate([[False], values[:-1] < values[1:], [False]]), 0, np.inf)
    # Dynamic programming: layers[runs - 1][last run's candidate, point] is the least loss before that point.
    layers, entries = [sums], list[Floats]()
    for _ in range(_MAX_BRANCHES - 1):
        entries.append(layers[-1].min(0) + barred + _BRANCH_BITS * count - sums)
        layers.append(np.minimum.accumulate(entries[-1], axis=1) + sums)
    runs, stop = [], count
    for depth in reversed(range(1 + int(np.argmin([layer[:, -1].min() for layer in layers])))):
        candidate = int(layers[depth][:, stop].argmin())
        stop = int(entries[depth - 1][candidate, : stop + 1].argmin()) if depth else 0
        runs.append((candidate, stop))
    return runs[::-1]


def _boundary(advantages: Floats, values: Floats) -> Constant:
    """The shortest decimal at which switching between two candidates is nearly optimal."""
    totals = advantages.cumsum()[:-1]
    good = totals <= totals.min() + _SLACK_BITS
    first = last = int(totals.argmin())
    while first and good[first - 1]:
        first -= 1
    while last + 1 < len(good) and good[last + 1]:
        last += 1
    largest = np.finfo(float).max
    low, high = np.clip([values[first], values[last + 1]], -largest, largest).tolist()
    return Constant.ratio(*_shortest_between(low, high).as_integer_ratio())


def _shortest_between(low: float, high: float) -> Decimal:
    """The decimal with the fewest digits in (low, high]."""
    for plain in (0, 1, -1):
        if low < plain <= high:
            return Decimal(plain)
    middle = math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low) or (low + high) / 2
    power = Decimal(1).scaleb(round(math.log10(abs(middle) or 1))).copy_sign(Decimal(middle))
    rounded = [Context(digits, ROUND_CEILING).create_decimal(low) for digits in range(1, 18)]
    return next((number for number in [power, *rounded] if low < float(number) <= high), Decimal(high))
