"""Joins forms by conditions, where each serves another part of the domain."""

import itertools
import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple

import numpy as np

from alkajit.ir import Constant, Kind, Op, Term
from alkajit.ir.analysis.error_bounds import Floats
from .names import Names, as_float
from .pool import Pool
from .signs import Signs
from .trial import Trial

_MOST_BRANCHES = 4
_BRANCH_BITS = 0.15  # what one more must gain, on average
_MOST_SUBJECTS = 40
_LONGEST_RATIO_BITS = 32  # a boundary beyond is easier to read as a Float
_SLACK_BITS = 6  # in all, that a boundary may give up for being a short number
_SUBJECT_BITS = 0.03  # for each unit of its size, so that a plain input is preferred
_AGREEMENT = 2**-48  # of the size of a formula's terms: a few times their rounding


class _Split(NamedTuple):
    choices: Sequence[int]  # the numbers of the forms
    boundaries: Sequence[Constant]


def joined(trial: Trial, forms: Sequence[int], signs: Signs, names: Names) -> int:
    """The best form, or the best choice among them by the value of one subject."""
    pool = trial.pool
    # With the price of its size at each point, so that the shorter form wins where several serve.
    losses = np.array([trial.loss(form) + (trial.score(form) - trial.loss(form).mean()) for form in forms])
    best = min(forms, key=trial.score)
    least, winner = trial.score(best), None
    for subject in _subjects(trial, forms):
        values = trial.values[subject.position]
        if not np.isnan(values).any() and (split := _split(losses, values)).boundaries:
            form = _branched(
                subject, [pool.term(forms[number]) for number in split.choices], split.boundaries
            )
            if (score := trial.score(form) + _SUBJECT_BITS * pool.size(subject.position)) < least:
                least, winner = score, (subject, split)
    if winner is None:
        return best if best == trial.formula else signs.decided(best)
    subject, (choices, boundaries) = winner
    for boundary in boundaries:
        if abs(boundary.magnitude) > _LONGEST_RATIO_BITS:
            names.define(boundary, as_float(boundary))
    edges = [-math.inf, *map(float, boundaries), math.inf]
    branches = [
        pool.term(signs.within(subject.position, low, math.nextafter(high, low)).decided(forms[number]))
        for number, (low, high) in zip(choices, itertools.pairwise(edges), strict=True)
    ]
    return _branched(subject, branches, boundaries)


def cross_checked(pool: Pool, form: int, formula: int) -> int:
    """The form where it lies within the formula's rounding errors, and the formula elsewhere."""
    sizes: dict[int, Term] = {}  # of each part, if its terms did not cancel
    for position in pool.parts([formula]):
        op, args, _, kind = pool[position]
        if op in (Op.ADD, Op.MUL):
            sizes[position] = sizes[args[0]].apply(op, sizes[args[1]])
        elif op is Op.DIV:
            sizes[position] = sizes[args[0]] / abs(pool.term(args[1]))
        elif kind is Kind.REAL:
            sizes[position] = sizes[args[0]] if op is Op.NEG else abs(pool.term(position))
    new, old = pool.term(form), pool.term(formula)
    return (abs(new - old) <= sizes[formula] * _AGREEMENT).choose(new, old).position


def _branched(subject: Term, branches: Sequence[Term], boundaries: Sequence[Constant]) -> int:
    result = branches[-1]
    for branch, boundary in zip(branches[-2::-1], boundaries[::-1], strict=True):
        result = (subject < boundary).choose(branch, result)
    return result.position


def _split(losses: Floats, values: Floats) -> _Split:
    order = np.argsort(values, kind="stable")
    choices, starts = zip(*_runs(losses[:, order], values[order]), strict=True)
    boundaries: list[Constant] = []
    for left, right, stop in zip(choices, choices[1:], [*starts[2:], None], strict=False):
        span = order[:stop]
        span = span[values[span] >= float(boundaries[-1])] if boundaries else span
        if len(span) < 2:
            return _Split(choices[:1], [])
        boundaries.append(_boundary(losses[left, span] - losses[right, span], values[span]))
    return _Split(choices, boundaries)


def _subjects(trial: Trial, forms: Sequence[int]) -> Iterator[Term]:
    """The inputs, the formula's smallest parts, the parts of other forms that overflow, and their sizes."""
    pool = trial.pool
    overflowing = [
        position
        for position in pool.parts(forms)
        if np.isinf(trial.values[position]).any()
        if not any(np.isinf(trial.values[arg]).any() for arg in pool[position].args)
    ]
    parts = [
        position
        for position in dict.fromkeys([*pool.parts([trial.formula]), *overflowing])
        if pool[position].kind is Kind.REAL and pool[position].op not in (Op.CONST, Op.NEG)
        if all(pool[part].op is not Op.SELECT for part in pool.parts([position]))
    ]
    for position in sorted(parts, key=pool.size)[:_MOST_SUBJECTS]:
        yield pool.term(position)
        if trial.values[position].min() < 0 < trial.values[position].max():
            yield abs(pool.term(position))


def _runs(losses: Floats, values: Floats) -> list[tuple[int, int]]:
    """The form and the first point of each run, so that the loss is least. The points are in order."""
    count = len(values)
    sums = np.concatenate([np.zeros((len(losses), 1)), losses.cumsum(1)], axis=1)
    barred = np.where(np.concatenate([[False], values[:-1] < values[1:], [False]]), 0, np.inf)
    # By the form of the last run, the least loss before each point. One layer for each number of runs.
    layers, entries = [sums], list[Floats]()
    for _ in range(_MOST_BRANCHES - 1):
        entries.append(layers[-1].min(0) + barred + _BRANCH_BITS * count - sums)
        layers.append(np.minimum.accumulate(entries[-1], axis=1) + sums)
    runs, stop = [], count
    for depth in reversed(range(1 + int(np.argmin([layer[:, -1].min() for layer in layers])))):
        form = int(layers[depth][:, stop].argmin())
        stop = int(entries[depth - 1][form, : stop + 1].argmin()) if depth else 0
        runs.append((form, stop))
    return runs[::-1]


def _boundary(advantages: Floats, values: Floats) -> Constant:
    """The shortest number among the places where switching from one form to the other costs about least."""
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
    """Above `low`, and up to `high`."""
    for plain in (0, 1, -1):
        if low < plain <= high:
            return Decimal(plain)
    middle = math.copysign(math.sqrt(abs(low)) * math.sqrt(abs(high)), low) or (low + high) / 2
    power = Decimal(1).scaleb(round(math.log10(abs(middle) or 1))).copy_sign(Decimal(middle))
    rounded = [Context(digits, ROUND_CEILING).create_decimal(low) for digits in range(1, 18)]
    return next((number for number in [power, *rounded] if low < float(number) <= high), Decimal(high))
