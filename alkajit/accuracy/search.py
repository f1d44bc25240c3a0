"""Generate candidates (equivalents of a formula) until one of them is accurate at each sample point."""

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from alkajit.egraph.search import Contradiction, ProgramEGraph
from alkajit.ir import Constant, Kind, Op
from alkajit.ir.analysis.error_bounds import Floats
from .constants import ExactConstants
from .extraction import Extractor, enode_cost
from .fractions import over_one_denominator
from .intervals import Intervals
from .rules import CONDITIONAL, REGROUPING, REWRITING, SIMPLIFYING
from .scoring import CANCELLING_BITS, Scorer
from .taylor import SeriesExpander

_GOOD_BITS = 3  # a point that loses no more needs no other candidate
_NEGLIGIBLE_BITS = 0.05  # on average
_ROUNDS = 3
_MAX_SEEDS = 3
_MAX_SUMS = 12  # that one round multiplies out or expands
_MAX_REGIONS = 5
# The e-graph treats constants of more bits as variables: at first, and after folding has contradicted itself.
_EXTREME_BITS, _PLAIN_BITS = 300, 4
_POINTS_OF_A_REGION = 24
_MAX_BAD_FRACTION = 0.75  # of a region. With more, the same search would only be repeated.
# The rules, the iterations, and the e-nodes that the e-graph may have by then.
_SCHEDULE = (
    ((*SIMPLIFYING, *REWRITING, *REGROUPING), 5, 2000),
    ((*SIMPLIFYING, *REWRITING, *CONDITIONAL), 1, 3000),
    (SIMPLIFYING, 2, 3500),
)


class CandidateSearch:
    """Grows a list of candidates by equality saturation, extraction and series expansion."""

    def __init__(self, scorer: Scorer, intervals: Intervals, constants: ExactConstants) -> None:
        self._scorer, self._intervals, self._constants = scorer, intervals, constants
        self._pool = scorer.pool
        self._candidates = [scorer.formula]
        self._hides = _is_extreme  # in the latest e-graph

    def explore(self) -> list[int]:
        """Return the candidates found by rounds of equality saturation, and then by series expansion."""
        tried: list[list[int]] = []
        egraph = ProgramEGraph()
        while len(tried) < _ROUNDS and not self._is_solved and (seeds := self._seeds()) not in tried:
            tried.append(seeds)
            egraph = self._saturated(seeds)  # a new one each round
            self._extract(egraph)
        if not self._is_solved:
            self._add_equal(egraph, self._scorer.formula, *(seeds := self._seeds()))
            self._add_series(egraph, seeds)
            self._extract(egraph)
        return self._candidates

    def _saturated(self, seeds: Sequence[int]) -> ProgramEGraph:
        for hides in (_is_extreme, _is_not_plain):
            egraph, self._hides = ProgramEGraph(), hides
            self._add_equal(egraph, self._scorer.formula, *seeds, *map(self._intervals.decided, seeds))
            for position in self._suspects(seeds):
                if (fraction := over_one_denominator(self._pool, position)) is not None:
                    self._add_equal(egraph, position, fraction)
            # Folding has a finite precision: sin(pi) is not quite 0, and expm1(-5000) + 1 is.
            with contextlib.suppress(Contradiction):
                for rules, iterations, enodes in _SCHEDULE:
                    egraph.saturate(rules, iterations, enodes)
                return egraph
        return ProgramEGraph()

    @property
    def _least_loss(self) -> Floats:
        return np.asarray(np.min(list(map(self._scorer.loss, self._candidates)), axis=0))

    @property
    def _is_solved(self) -> bool:
        """Whether choosing the best candidate at each sample point would leave a negligible error."""
        return bool(np.maximum(self._least_loss - _GOOD_BITS, 0).mean() < _NEGLIGIBLE_BITS)

    def _seeds(self) -> list[int]:
        """Pick the next e-graph's starting candidates: the best, then those most accurate where it fails."""
        loss = self._scorer.loss
        seeds = [min(self._candidates, key=self._scorer.score)]
        while len(seeds) < _MAX_SEEDS:
            least = np.min([loss(seed) for seed in seeds], axis=0)
            gains = [np.maximum(least - loss(c) - _GOOD_BITS, 0).mean() for c in self._candidates]
            if max(gains) < _NEGLIGIBLE_BITS:
                break
            seeds.append(self._candidates[int(np.argmax(gains))])
        return seeds

    def _add_equal(self, egraph: ProgramEGraph, *candidates: int) -> int:
        """Add equal candidates to the e-graph, merge their e-classes, and return a handle for them."""
        nodes, program = self._pool.subgraph(candidates), self._pool.program(*candidates, hides=self._hides)
        facts = {
            number: self._intervals.fact(position)
            for number, position in enumerate(nodes)
            if program.nodes[number].kind is Kind.REAL and program.nodes[number].op is not Op.CONST
        }
        first, *others = map(egraph.add_program(program, facts).__getitem__, program.outputs)
        for other in others:
            egraph.union(first, other)
        return first

    def _suspects(self, seeds: Sequence[int]) -> list[int]:
        """The nodes most worth rewriting: the whole formula, and the sums with the worst cancellation."""
        nodes = self._pool.subgraph([self._scorer.formula, *seeds])
        lost = {position: self._scorer.values.cancelled_bits(position) for position in nodes}
        sums = [position for position in nodes if lost[position].max() > CANCELLING_BITS]
        sums.sort(key=lambda position: -lost[position].mean())
        return list(dict.fromkeys([self._scorer.formula, *sums[:_MAX_SUMS]]))

    def _add_series(self, egraph: ProgramEGraph, seeds: Sequence[int]) -> None:
        values, expander = self._scorer.values, SeriesExpander(self._pool, self._intervals, self._constants)
        loss = self._least_loss
        for position in self._suspects(seeds):
            is_root = position == self._scorer.formula
            lost = loss if is_root else np.minimum(loss, values.cancelled_bits(position))
            worst = np.argsort(-lost, kind="stable")[: np.count_nonzero(lost > _GOOD_BITS)]
            dominators, candidates = expander.dominators(position), list[int]()
            for variable in dict.fromkeys(dominators[:1] + dominators[-1:]):
                candidates += expander.around(position, variable, values[variable][worst])
            if len(worst) and not dominators and self._pool[position].op is Op.ADD:
                candidates += expander.with_tails(position, values, worst[0])
            self._add_equal(egraph, position, *candidates)

    def _extract(self, egraph: ProgramEGraph) -> None:
        """Extract a candidate for all the samples, then more for the subsets that remain inaccurate."""
        root = self._add_equal(egraph, self._scorer.formula)
        choices, points = egraph.choices(enode_cost), self._scorer.samples.points
        extractor = Extractor(choices, choices.class_of(root), self._pool, self._constants)
        regions = [np.arange(points.shape[1])]
        for region in itertools.islice(regions, _MAX_REGIONS):  # the list grows meanwhile
            stride = -(-len(region) // _POINTS_OF_A_REGION)
            # A stratified sample by loss, so that few points represent the region.
            few = region[np.argsort(-self._least_loss[region], kind="stable")][::stride]
            if candidates := extractor.best(points[:, few]):
                best = min(candidates, key=lambda candidate: self._scorer.score(candidate, region))
                if (best := self._pruned(extractor, best, region)) not in self._candidates:
                    self._candidates.append(best)
            bad = region[self._least_loss[region] > _GOOD_BITS]
            if self._is_solved:
                break
            if len(bad) > _MAX_BAD_FRACTION * len(region):
                regions += _halves(bad, points)
            elif len(bad):
                regions.append(bad)

    def _pruned(self, extractor: Extractor, candidate: int, region: NDArray[np.int_]) -> int:
        """Replace subexpressions by their smallest equivalents wherever that improves the score."""
        original, replacements = candidate, dict[int, int]()
        for position in reversed(self._pool.subgraph([candidate])):
            shortest = extractor.shortest(position)
            if shortest not in (None, position) and self._has_exact_constants(shortest):
                other = self._pool.replaced(original, {**replacements, position: shortest})
                if self._scorer.score(other, region) < self._scorer.score(candidate, region):
                    candidate, replacements[position] = other, shortest
        return candidate

    def _has_exact_constants(self, candidate: int) -> bool:
        nodes = self._pool.program(candidate).nodes
        return all(self._constants(node.constant) is not None for node in nodes if node.constant)


def _is_extreme(constant: Constant) -> bool:
    return not constant.is_finite or abs(constant.magnitude) > _EXTREME_BITS


def _is_not_plain(constant: Constant) -> bool:
    return not constant.is_finite or max(abs(constant.magnitude), constant.bits) > _PLAIN_BITS


def _halves(region: NDArray[np.int_], points: Floats) -> list[NDArray[np.int_]]:
    """Split the samples in `region` in two, at the median of the input whose magnitude varies most."""
    columns = points[:, region]
    widest = columns[np.ptp(np.frexp(columns)[1], axis=1).argmax()]
    return np.array_split(region[np.argsort(widest, kind="stable")], 2) if len(region) > 1 else []
