"""E-graph extraction: find the candidate with the least estimated error on given points."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alkajit.egraph.choices import Choices
from alkajit.ir import Constant, Kind, Node, Op
from alkajit.ir.analysis.error_bounds import ROUNDING, SMALLEST, Floats, with_error
from alkajit.ir.analysis.reach import reached
from .constants import ExactConstants
from .oracle import WORST_BITS
from .pool import CandidatePool, weight

BITS_PER_DOUBLING = 0.3  # the gain for which a candidate may be twice the size
_MIN_GAIN = 0.01
_MAX_SWEEPS = 40
_RUNNERS_UP = 2
_CONSTANT_ROUNDINGS = 8


class _Pick(NamedTuple):
    """An e-node that was chosen for its e-class at some step of extraction, and its operands' choices."""

    eclass: int
    op: Op
    args: Sequence[int]  # earlier picks


class Extractor:
    """Extracts accurate expressions from the e-class `root` of an e-graph, and builds them in `pool`."""

    def __init__(self, choices: Choices, root: int, pool: CandidatePool, constants: ExactConstants) -> None:
        self._choices, self._pool = choices, pool
        # E-classes are numbered in visiting order, since the e-graph's own numbers differ from run to run.
        self._classes, numbers = [root], {root: 0}
        self._leaves: dict[int, Node] = {}
        enodes: dict[Op, list[list[int]]] = defaultdict(list)
        for number, eclass in enumerate(self._classes):
            first = choices.enodes(eclass)[0].head
            if first.op is Op.INPUT or (first.op is Op.CONST and _is_exact(choices, eclass, constants)):
                self._leaves[number] = pool[pool.copy(first, ())]
                continue
            for head, args in choices.enodes(eclass) if first.op is not Op.CONST else ():
                for arg in args:
                    if numbers.setdefault(arg, len(numbers)) == len(self._classes):
                        self._classes.append(arg)
                enodes[head.op].append([number, *map(numbers.__getitem__, args)])
        # By operation, a column for each e-node: its e-class, and below that its operands'.
        self._tables = {op: np.array(table).T for op, table in enodes.items()}
        self._eclass_of: dict[int, int] = {}  # the e-class of each node that was built

    def best(self, points: Floats) -> list[int]:
        """Extract the few expressions with the least estimated error and size at `points`, best last."""
        count = len(self._classes)
        values, errors = np.zeros((2, count, points.shape[1]))
        scores, sizes, chosen = np.full(count, np.inf), np.full(count, weight(Op.INPUT)), np.full(count, -1)
        picks: list[_Pick] = []
        for eclass, leaf in self._leaves.items():
            values[eclass] = points[leaf.number] if leaf.constant is None else float(leaf.constant)
            if leaf.constant is not None and Constant.of(float(leaf.constant)) != leaf.constant:
                errors[eclass] = abs(values[eclass]) * ROUNDING + SMALLEST
            chosen[eclass] = len(picks)
            picks.append(_Pick(eclass, leaf.op, ()))
        changed = chosen >= 0
        for _ in range(_MAX_SWEEPS):  # improve each e-class until a fixed point
            stale, changed = changed, np.zeros(count, bool)
            for op, table in self._tables.items():
                is_due = stale[table[1:]].any(0) & (chosen[table[1:]] >= 0).all(0)
                if not is_due.any():
                    continue
                eclasses, args = table[0, is_due], table[1:, is_due]
                value, error = with_error(op, list(values[args]), list(errors[args]))
                size = sizes[args].sum(0) + weight(op)
                bits = np.fmin(np.log2(1 + error / (abs(value) * (2 * ROUNDING) + SMALLEST)), WORST_BITS)
                score = bits.mean(1) + BITS_PER_DOUBLING * np.log2(size)
                better = np.flatnonzero(score < scores[eclasses] - _MIN_GAIN)
                better = better[np.argsort(score[better], kind="stable")]
                won, firsts = np.unique(eclasses[better], return_index=True)
                enodes = better[firsts]
                operands = chosen[args[:, enodes]].T.tolist()
                chosen[won] = np.arange(len(picks), len(picks) + len(won))
                picks += map(_Pick, won.tolist(), [op] * len(won), operands)
                values[won], errors[won] = value[enodes], error[enodes]
                scores[won], sizes[won] = score[enodes], size[enodes]
                changed[won] = True
            if not changed.any():
                break
        roots = [number for number, pick in enumerate(picks) if pick.eclass == 0]
        return self._built(picks, roots[-1 - _RUNNERS_UP :])

    def shortest(self, position: int) -> int | None:
        """The smallest equivalent of a node that `best` built, or None for any other node."""
        if position not in self._eclass_of:
            return None
        (candidate,) = self._choices.built([self._classes[self._eclass_of[position]]], self._pool.copy)
        return candidate

    def _built(self, picks: Sequence[_Pick], roots: Sequence[int]) -> list[int]:
        built: dict[int, int] = {}
        for number in sorted(reached(roots, lambda number: picks[number].args)):
            eclass, op, args = picks[number]
            node = self._leaves.get(eclass) or Node(op)
            built[number] = self._pool.copy(node, [built[arg] for arg in args])
            self._eclass_of[built[number]] = eclass
        return [built[root] for root in roots]


def enode_cost(head: Node) -> int:
    """The integer cost by which `ProgramEGraph.choices` sorts an e-class's e-nodes. Leaves sort first."""
    return round(4 * weight(head.op))


def _is_exact(choices: Choices, eclass: int, constants: ExactConstants) -> bool:
    """Whether a constant e-class has an exact SymPy value, known already or derived from an e-node."""
    leaf, *others = choices.enodes(eclass)
    if leaf.head.kind is not Kind.REAL:
        return True
    for head, args in others:
        if constants(leaf.head.constant) is not None:
            break
        operands = [choices.enodes(arg)[0].head.constant for arg in args]
        if operands and None not in operands and _rounds_well(head.op, operands):
            constants.derive(leaf.head.constant, head.op, operands)
    return constants(leaf.head.constant) is not None


def _rounds_well(op: Op, operands: Sequence[Constant]) -> bool:
    """Whether `op` on these constants is accurate in float64, in which other evaluators would compute it."""
    values = np.array([[float(operand)] for operand in operands])
    value, error = with_error(op, list(values), list(abs(values) * ROUNDING))
    return bool(error[0] <= _CONSTANT_ROUNDINGS * ROUNDING * abs(value[0]))
