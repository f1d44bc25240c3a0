"""Takes from an e-graph the form whose estimated error is least on given points."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alkajit.egraph.choices import Choices
from alkajit.ir import Constant, Kind, Node, Op
from alkajit.ir.analysis.error_bounds import ROUNDING, SMALLEST, Floats, with_error
from alkajit.ir.analysis.reach import reached
from .names import Names
from .oracle import WORST_BITS
from .pool import Pool, weight

BITS_PER_DOUBLING = 0.3  # what a form must gain to be worth twice the size
_LEAST_GAIN = 0.01
_MOST_SWEEPS = 40
_RUNNERS_UP = 2
_CONSTANT_ROUNDINGS = 8


class _Group(NamedTuple):
    """The rows of one operation."""

    op: Op
    owners: NDArray[np.int_]
    args: NDArray[np.int_]  # by operand, then by row


class _Form(NamedTuple):
    owner: int
    op: Op
    args: Sequence[int]  # earlier forms


class Extractor:
    def __init__(self, choices: Choices, root: int, pool: Pool, names: Names) -> None:
        self._choices, self._pool = choices, pool
        # Classes are numbered as they are met, since the e-graph's own numbers differ from run to run.
        self._classes, numbers = [root], {root: 0}
        self._leaves: dict[int, Node] = {}
        rows: dict[Op, list[list[int]]] = defaultdict(list)
        for number, owner in enumerate(self._classes):
            first = choices.rows(owner)[0].head
            if first.op is Op.INPUT or (first.op is Op.CONST and _is_named(choices, owner, names)):
                self._leaves[number] = pool[pool.copy(first, ())]
                continue
            for head, args in choices.rows(owner) if first.op is not Op.CONST else ():
                for arg in args:
                    if numbers.setdefault(arg, len(numbers)) == len(self._classes):
                        self._classes.append(arg)
                rows[head.op].append([number, *map(numbers.__getitem__, args)])
        tables = {op: np.array(table).T for op, table in rows.items()}
        self._groups = [_Group(op, table[0], table[1:]) for op, table in tables.items()]
        self._owners: dict[int, int] = {}  # of the forms that were built

    def best(self, points: Floats) -> list[int]:
        """The best form and some that it overtook. Each class holds its best so far, until none improves."""
        count = len(self._classes)
        values, errors = np.zeros((2, count, points.shape[1]))
        scores, sizes, chosen = np.full(count, np.inf), np.full(count, weight(Op.INPUT)), np.full(count, -1)
        forms: list[_Form] = []
        for owner, leaf in self._leaves.items():
            values[owner] = points[leaf.number] if leaf.constant is None else float(leaf.constant)
            if leaf.constant is not None and Constant.of(float(leaf.constant)) != leaf.constant:
                errors[owner] = abs(values[owner]) * ROUNDING + SMALLEST
            chosen[owner] = len(forms)
            forms.append(_Form(owner, leaf.op, ()))
        changed = chosen >= 0
        for _ in range(_MOST_SWEEPS):
            stale, changed = changed, np.zeros(count, bool)
            for op, all_owners, all_args in self._groups:
                is_due = stale[all_args].any(0) & (chosen[all_args] >= 0).all(0)
                if not is_due.any():
                    continue
                owners, args = all_owners[is_due], all_args[:, is_due]
                value, error = with_error(op, list(values[args]), list(errors[args]))
                size = sizes[args].sum(0) + weight(op)
                bits = np.fmin(np.log2(1 + error / (abs(value) * (2 * ROUNDING) + SMALLEST)), WORST_BITS)
                score = bits.mean(1) + BITS_PER_DOUBLING * np.log2(size)
                better = np.flatnonzero(score < scores[owners] - _LEAST_GAIN)
                better = better[np.argsort(score[better], kind="stable")]
                won, firsts = np.unique(owners[better], return_index=True)
                rows = better[firsts]
                operands = chosen[args[:, rows]].T.tolist()
                chosen[won] = np.arange(len(forms), len(forms) + len(won))
                forms += (
                    _Form(owner, op, parts) for owner, parts in zip(won.tolist(), operands, strict=True)
                )
                values[won], errors[won] = value[rows], error[rows]
                scores[won], sizes[won] = score[rows], size[rows]
                changed[won] = True
            if not changed.any():
                break
        roots = [number for number, form in enumerate(forms) if form.owner == 0]
        return self._built(forms, roots[-1 - _RUNNERS_UP :])

    def shortest(self, position: int) -> int | None:
        """The shortest form that equals one that `best` built, or a part of it."""
        if position not in self._owners:
            return None
        (form,) = self._choices.built([self._classes[self._owners[position]]], self._pool.copy)
        return form

    def _built(self, forms: Sequence[_Form], roots: Sequence[int]) -> list[int]:
        built: dict[int, int] = {}
        for number in sorted(reached(roots, lambda number: forms[number].args)):
            owner, op, args = forms[number]
            built[number] = self._pool.copy(self._leaves.get(owner) or Node(op), [built[arg] for arg in args])
            self._owners[built[number]] = owner
        return [built[root] for root in roots]


def price(head: Node) -> int:
    """A leaf is the first row of its class."""
    return round(4 * weight(head.op))


def _is_named(choices: Choices, owner: int, names: Names) -> bool:
    """Whether SymPy can hold this constant exactly. The rows that were folded into it may tell how."""
    leaf, *others = choices.rows(owner)
    if leaf.head.kind is not Kind.REAL:
        return True
    for head, args in others:
        if names(leaf.head.constant) is not None:
            break
        operands = [choices.rows(arg)[0].head.constant for arg in args]
        if operands and None not in operands and _rounds_well(head.op, operands):
            names.derive(leaf.head.constant, head.op, operands)
    return names(leaf.head.constant) is not None


def _rounds_well(op: Op, operands: Sequence[Constant]) -> bool:
    """Other evaluators than `lambdify` work out a constant such as 1 - erf(3) in floats."""
    values = np.array([[float(operand)] for operand in operands])
    value, error = with_error(op, list(values), list(abs(values) * ROUNDING))
    return bool(error[0] <= _CONSTANT_ROUNDINGS * ROUNDING * abs(value[0]))
