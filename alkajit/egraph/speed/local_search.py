"""Extraction by the price of the shared graph: a local search, in which the e-graph proposes the moves.

Each node is replaced at most once, by a form that is cheaper beside all the others and that serves as well.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from alkajit.egraph.choices import Choices, Row
from alkajit.ir import Constant, Kind, Node, Op
from alkajit.ir.analysis.ranges import ANY, Range
from alkajit.ir.analysis.sensitivity import ranges_of, sensitivity
from .cost_model import PARTNERS, Prices
from .dag import Draft
from .sample_points import serves

_MOST_RANKINGS = 128  # each relaxes the costs of the whole e-graph
_MOST_NEW_NODES, _MOST_ROWS_TRIED, _MOST_PROBED = 16, 12, 4  # for one node


class Moves:
    """`choices_given` ranks the rows for when some classes cost nothing."""

    def __init__(
        self,
        draft: Draft,
        choices_given: Callable[[Iterable[int]], Choices],
        prices: Prices,
        dtype: np.dtype[Any],
    ) -> None:
        self._draft, self._choices_given = draft, choices_given
        self._prices, self._dtype = prices, dtype
        self._ranges = ranges_of(draft.first)
        self._fixed, self._absorbed = sensitivity(draft.first)
        self._given_all = choices_given(draft.classes)
        self._rankings = 0

    def make_all(self) -> None:
        draft = self._draft
        for old, node in enumerate(draft.first.nodes):
            is_work = node.args and node.kind is Kind.REAL and draft.uses[old] and draft.masks[old]
            if is_work and old not in self._fixed:
                self._move(old)

    def _move(self, old: int) -> None:
        draft, size, owner = self._draft, len(self._draft.nodes), self._draft.classes[old]
        # To use a node of another branch would take it out of that.
        usable = (draft.outside_branches() | draft.below([old])) - draft.above(old)
        choices = self._choices(old, usable)
        built = [self._build(row, owner, usable, choices) for row in choices.rows(owner)[:_MOST_ROWS_TRIED]]
        options = [
            *(at for at in draft.members(owner) if at in usable),
            *(at for at in built if at is not None),
        ]
        sines = [position for position in draft.living() if draft.nodes[position].op in PARTNERS]
        gains = {new: gain for new in options if (gain := self._gain(old, new, sines))}
        for new in sorted(gains, key=lambda new: -gains[new])[:_MOST_PROBED]:
            if serves(draft, old, new, self._range, self._dtype, old in self._absorbed):
                self._absorbed |= draft.below([new])  # the new form may rely on their infinities
                draft.replace(old, new)
                return
        draft.truncate(size)

    def _choices(self, old: int, usable: set[int]) -> Choices:
        """What only this node needs is not free to it. That matters where some of it is costly."""
        draft = self._draft
        with draft.trying(old, None) as (_, saved):
            is_costly = any(
                draft.masks[at] and draft.nodes[at].op.spec.cost >= Op.DIV.spec.cost for at in saved
            )
        if not is_costly or self._rankings == _MOST_RANKINGS:
            return self._given_all
        self._rankings += 1
        return self._choices_given(draft.classes[position] for position in usable.difference(saved))

    def _build(self, row: Row, owner: int, usable: set[int], choices: Choices) -> int | None:
        """Append the nodes of a row that are missing, unless they are too many."""
        draft, first_new, made = self._draft, len(self._draft.nodes), dict[int, int]()

        def existing(owner: int) -> int | None:
            return made.get(owner, next((at for at in draft.members(owner) if at in usable), None))

        path = [(owner, row)]
        while len(path) + len(made) <= _MOST_NEW_NODES:
            current, (head, args) = path[-1]
            if None in (operands := list(map(existing, args))):
                missing = args[operands.index(None)]
                path.append((missing, choices.rows(missing)[0]))
                continue
            node = head._replace(args=tuple(operands))
            made[current] = draft.append(self._fused(node, first_new), current)
            path.pop()
            if not path:
                return made[owner]
        return None

    def _fused(self, node: Node, first_new: int) -> Node:
        """The e-graph holds MULADD and RSQRT as their parts."""
        if not self._prices.is_finished:
            return node
        nodes = self._draft.nodes
        for at, other in (node.args, node.args[::-1]) if node.op is Op.ADD else ():
            if at >= first_new and nodes[at].op is Op.MUL and self._draft.masks[at]:
                return Node(Op.MULADD, (*nodes[at].args, other))
        if node.op is Op.DIV and node.args[1] >= first_new:
            numerator, root = (nodes[arg] for arg in node.args)
            if root.op is Op.SQRT and numerator.constant == Constant.of(1):
                return Node(Op.RSQRT, root.args)
        return node

    def _gain(self, old: int, new: int, sines: Iterable[int]) -> int:
        """0 if either target loses, or would on a grid, where nodes with fewer inputs are all but free."""
        nodes, masks, total = self._draft.nodes, self._draft.masks, self._prices.total
        with self._draft.trying(old, new) as (born, dead):
            kept = {nodes[position] for position in sines if position not in dead}
        gains = [
            total(nodes, filter(counts, dead), kept) - total(nodes, filter(counts, born), kept)
            for counts in (masks.__getitem__, lambda position: masks[position] == masks[old])
        ]
        return int(gains[0].sum()) if np.min(gains) >= 0 else 0

    def _range(self, position: int) -> Range:
        return self._ranges[position] if position < len(self._draft.first.nodes) else ANY
