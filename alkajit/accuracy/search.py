"""Finds forms that equal a formula, and that between them are accurate on all of a trial's points."""

import contextlib
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from alkajit.egraph.search import Contradiction, Search
from alkajit.ir import Constant, Kind, Op
from alkajit.ir.analysis.error_bounds import Floats
from .expansions import Expansions
from .extraction import Extractor, price
from .fractions import over_one_denominator
from .names import Names
from .rules import CONDITIONAL, REGROUPING, REWRITING, SIMPLIFYING
from .signs import Signs
from .tails import with_tails
from .trial import Trial
from .values import CANCELLING_BITS

_GOOD_BITS = 3  # a point that loses no more needs no other form
_NEGLIGIBLE_BITS = 0.05  # on average
_ROUNDS = 3
_MOST_SEEDS = 3
_MOST_SUMS = 12  # of a round, that are multiplied out or expanded
_MOST_REGIONS = 5
# The e-graph takes larger constants for variables: at first, and after folding has contradicted itself.
_EXTREME_BITS, _PLAIN_BITS = 300, 4
_POINTS_OF_A_REGION = 24
_LARGEST_BAD_SHARE = 0.75  # of a region. With more, the same search would only be repeated.
# The rules, the iterations, and the rows that the graph may have by then.
_SCHEDULE = (
    ((*SIMPLIFYING, *REWRITING, *REGROUPING), 5, 2000),
    ((*SIMPLIFYING, *REWRITING, *CONDITIONAL), 1, 3000),
    (SIMPLIFYING, 2, 3500),
)


class Explorer:
    def __init__(self, trial: Trial, signs: Signs, names: Names) -> None:
        self._trial, self._signs, self._names = trial, signs, names
        self._pool = trial.pool
        self._forms = [trial.formula]
        self._hides = _is_extreme  # in the latest e-graph

    def explore(self) -> list[int]:
        """Each round starts a new e-graph from the best forms so far. Series come last, as they are long."""
        tried: list[list[int]] = []
        search = Search()
        while len(tried) < _ROUNDS and not self._is_solved and (seeds := self._seeds()) not in tried:
            tried.append(seeds)
            search = self._saturated(seeds)
            self._extract(search)
        if not self._is_solved:
            self._unite(search, self._trial.formula, *(seeds := self._seeds()))
            self._add_series(search, seeds)
            self._extract(search)
        return self._forms

    def _saturated(self, seeds: Sequence[int]) -> Search:
        for hides in (_is_extreme, _is_not_plain):
            search, self._hides = Search(), hides
            self._unite(search, self._trial.formula, *seeds, *map(self._signs.decided, seeds))
            for position in self._suspects(seeds):
                if (fraction := over_one_denominator(self._pool, position)) is not None:
                    self._unite(search, position, fraction)
            # Folding has a finite precision: sin(pi) is not quite 0, and expm1(-5000) + 1 is.
            with contextlib.suppress(Contradiction):
                for rules, iterations, rows in _SCHEDULE:
                    search.run(rules, iterations=iterations, rows=rows)
                return search
        return Search()

    @property
    def _least_loss(self) -> Floats:
        least: Floats = np.min([self._trial.loss(form) for form in self._forms], axis=0)
        return least

    @property
    def _is_solved(self) -> bool:
        """Whether the forms, each where it is best, leave next to nothing to gain."""
        return bool(np.maximum(self._least_loss - _GOOD_BITS, 0).mean() < _NEGLIGIBLE_BITS)

    def _seeds(self) -> list[int]:
        """The best form, and those that add most to it."""
        loss = self._trial.loss
        seeds = [min(self._forms, key=self._trial.score)]
        while len(seeds) < _MOST_SEEDS:
            least = np.min([loss(seed) for seed in seeds], axis=0)
            gains = [np.maximum(least - loss(form) - _GOOD_BITS, 0).mean() for form in self._forms]
            if max(gains) < _NEGLIGIBLE_BITS:
                break
            seeds.append(self._forms[int(np.argmax(gains))])
        return seeds

    def _unite(self, search: Search, *forms: int) -> int:
        """Add equal forms, and give their handle."""
        parts, program = self._pool.parts(forms), self._pool.program(*forms, hides=self._hides)
        facts = {
            number: self._signs.fact(position)
            for number, position in enumerate(parts)
            if program.nodes[number].kind is Kind.REAL and program.nodes[number].op is not Op.CONST
        }
        first, *others = map(search.add(program, facts).__getitem__, program.outputs)
        for other in others:
            search.union(first, other)
        return first

    def _suspects(self, seeds: Sequence[int]) -> list[int]:
        """The whole formula, and the sums that cancel most."""
        parts = self._pool.parts([self._trial.formula, *seeds])
        lost = {position: self._trial.values.cancelled_bits(position) for position in parts}
        sums = [position for position in parts if lost[position].max() > CANCELLING_BITS]
        sums.sort(key=lambda position: -lost[position].mean())
        return list(dict.fromkeys([self._trial.formula, *sums[:_MOST_SUMS]]))

    def _add_series(self, search: Search, seeds: Sequence[int]) -> None:
        values, expansions = self._trial.values, Expansions(self._pool, self._signs, self._names)
        loss = self._least_loss
        for position in self._suspects(seeds):
            is_whole = position == self._trial.formula
            lost = loss if is_whole else np.minimum(loss, values.cancelled_bits(position))
            worst = np.argsort(-lost, kind="stable")[: np.count_nonzero(lost > _GOOD_BITS)]
            gates, forms = expansions.gates(position), list[int]()
            for variable in dict.fromkeys(gates[:1] + gates[-1:]):
                forms += expansions.around(position, variable, values[variable][worst])
            if len(worst) and not gates and self._pool[position].op is Op.ADD:
                forms += with_tails(self._pool, expansions, position, values, worst[0])
            self._unite(search, position, *forms)

    def _extract(self, search: Search) -> None:
        """For all points, then for those still served badly, and then for halves of those."""
        root = self._unite(search, self._trial.formula)
        choices, points = search.choices(price), self._trial.samples.points
        extractor = Extractor(choices, choices.class_of(root), self._pool, self._names)
        regions = deque([np.arange(points.shape[1])])
        for _ in range(_MOST_REGIONS):
            if not regions:
                break
            region = regions.popleft()
            stride = -(-len(region) // _POINTS_OF_A_REGION)
            # In the order of their loss, so that few points stand for all.
            few = region[np.argsort(-self._least_loss[region], kind="stable")][::stride]
            if forms := extractor.best(points[:, few]):
                best = min(forms, key=lambda form: self._trial.score(form, region))
                self._forms = list(dict.fromkeys([*self._forms, self._pruned(extractor, best, region)]))
            bad = region[self._least_loss[region] > _GOOD_BITS]
            if self._is_solved:
                break
            if len(bad) > _LARGEST_BAD_SHARE * len(region):
                regions += _halves(bad, points)
            elif len(bad):
                regions.append(bad)

    def _pruned(self, extractor: Extractor, form: int, region: NDArray[np.int_]) -> int:
        """With the shortest form for each part whose error does not reach the result."""
        original, replacements = form, dict[int, int]()
        for position in reversed(self._pool.parts([form])):
            shortest = extractor.shortest(position)
            if shortest not in (None, position) and self._is_named(shortest):
                other = self._pool.replaced(original, {**replacements, position: shortest})
                if self._trial.score(other, region) < self._trial.score(form, region):
                    form, replacements[position] = other, shortest
        return form

    def _is_named(self, form: int) -> bool:
        nodes = self._pool.program(form).nodes
        return all(self._names(node.constant) is not None for node in nodes if node.constant)


def _is_extreme(constant: Constant) -> bool:
    return not constant.is_finite or abs(constant.magnitude) > _EXTREME_BITS


def _is_not_plain(constant: Constant) -> bool:
    return not constant.is_finite or max(abs(constant.magnitude), constant.bits) > _PLAIN_BITS


def _halves(region: NDArray[np.int_], points: Floats) -> list[NDArray[np.int_]]:
    """Split at the median of the input whose magnitude varies most."""
    columns = points[:, region]
    widest = columns[np.ptp(np.frexp(columns)[1], axis=1).argmax()]
    return np.array_split(region[np.argsort(widest, kind="stable")], 2) if len(region) > 1 else []
