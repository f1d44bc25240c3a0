"""Rematerialisation: computes a cheap value again at a distant use, where registers are short in between."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.sensitivity import mark_approximations
from alkajit.ir.program import renumbered
from .steps import MAX_NODES, MODIFIERS, Scope, by_holder, holders_of, scopes

_CHEAP = frozenset({Op.ADD, Op.MUL, Op.MULADD, Op.FMA})
_MIN_GAP = 64  # steps
_MAX_EXTENSION = 0.3  # of the operands' live ranges, as a part of the gap
_MANY_USES = 8  # an input with more is kept for recomputing, since it will serve many values
_TAGS = 64  # of opaque constants. With more, they would overflow the constant cache.


class Offer(NamedTuple):
    """How many operations may be spent to free a register, where over `live` are in use."""

    operations: int
    live: float


def recompute(program: Program, arrays: Container[int], offers: Sequence[Offer]) -> Program:
    """Repeat nodes so that fewer values are live. The cheapest offer comes first."""
    if len(program.nodes) > MAX_NODES or all(program.max_live_values <= offer.live for offer in offers):
        return program
    repeats = defaultdict[int, list[int]](list)  # by the position that they precede
    for scope in scopes(program, arrays):
        ranges = _LiveRanges(program, scope)
        for offer in offers:
            ranges.split(offer)
        for value, step in sorted(ranges.repeats):
            repeats[scope.steps[step][0]].append(value)
    if not repeats:
        return program
    # A copy may be another operation than its original, which would change what may be approximate.
    longer = _with_repeats(mark_approximations(program), repeats)
    return longer if len(longer.nodes) <= MAX_NODES else program  # a longer one could not spill well


class _LiveRanges:
    """The live ranges of a scope's values, and the gaps between uses across which they are not kept."""

    def __init__(self, program: Program, scope: Scope) -> None:
        self._nodes, self._holders = program.nodes, holders_of(program)
        self._accesses = {value: sorted(steps) for value, steps in scope.accesses.items()}
        self._pressure = scope.graph.pressure(np.arange(scope.graph.size))
        self.repeats: set[tuple[int, int]] = set()  # a value, and the step before which it is computed again

    def split(self, offer: Offer) -> None:
        """Drop values across their gaps, the longest first, as far as the offer pays for it."""
        if self._pressure.max() <= offer.live:
            return
        gaps = [
            gap
            for value, steps in self._accesses.items()
            if len(steps) > 2 and self._is_cheap(value)
            for gap in self._gaps(value, steps[1:])
        ]
        heapq.heapify(gaps)
        while gaps:
            _, value, start, stop = heapq.heappop(gaps)
            steps = self._accesses[value]
            within = steps[bisect_left(steps, start) : bisect_left(steps, stop) + 1]
            if len(within) > 2:  # it has since become an operand of another repeat
                for gap in self._gaps(value, within):
                    heapq.heappush(gaps, gap)
            elif (value, stop) not in self.repeats and self._pressure[start:stop].max() > offer.live:
                self._drop(value, start, stop, offer.operations)

    def _gaps(self, value: int, steps: Sequence[int]) -> list[tuple[int, int, int, int]]:
        pairs = itertools.pairwise(steps)
        return [(start - stop, value, start, stop) for start, stop in pairs if stop - start >= _MIN_GAP]

    def _drop(self, value: int, start: int, stop: int, most: int) -> None:
        """Drop a value between two steps, if `most` operations give it from values that are at hand."""
        repeated, kept, slack = [value], dict[int, int](), _MAX_EXTENSION * (stop - start)
        for position in repeated:
            for operand in map(self._holders.__getitem__, self._nodes[position].args):
                if operand not in self._accesses or operand in kept or operand in repeated:
                    continue
                last = self._live_until(operand, stop)
                is_shared = not self._nodes[operand].args and len(self._accesses[operand]) > _MANY_USES
                if stop - last <= slack or is_shared:
                    kept[operand], slack = last, max(slack - (stop - last), 0)
                elif len(repeated) < most and self._is_cheap(operand):
                    repeated.append(operand)
                else:
                    return
        self._pressure[start:stop] -= 1
        self.repeats.update((position, stop) for position in repeated)
        for last in kept.values():
            self._pressure[last:stop] += 1
        for operand in *kept, *repeated:
            if stop not in (steps := self._accesses[operand]):
                insort(steps, stop)

    def _live_until(self, value: int, step: int) -> int:
        """Return the last step, up to this one, at which a value is in a register."""
        steps = self._accesses[value]
        if (index := bisect_left(steps, step)) < len(steps) and (
            steps[index] == step or (value, steps[index]) not in self.repeats
        ):
            return step
        return steps[index - 1]

    def _is_cheap(self, position: int) -> bool:
        return (node := self._nodes[position]).op in _CHEAP and node.kind is Kind.REAL


def _with_repeats(program: Program, repeats: Mapping[int, Sequence[int]]) -> Program:
    """Insert the repeats. Each later node reads the latest copy of its operand.

    LLVM and ptxas would merge a copy with an equal node, so an opaque 0 or 1 then sets it apart.
    """
    nodes, latest, known = list[Node](), list[int](), set[Node]()
    modifiers = by_holder(program, program.positions(*MODIFIERS))

    def add(node: Node) -> int:
        nodes.append(node)
        known.add(node)
        return len(nodes) - 1

    def opaque(value: int) -> int:
        tag = len(latest) // _MIN_GAP % _TAGS
        return add(Node(Op.OPAQUE, tuple(add(Node(Op.CONST, (), Constant.of(n))) for n in (value, tag))))

    def disguised(node: Node) -> Node:
        first, *rest = node.args
        if node.op is Op.MUL:  # adding -0 changes no number, not even a zero's sign
            return Node(Op.FMA, (*node.args, add(Node(Op.NEG, (opaque(0),)))))
        if node.op is Op.ADD:
            return Node(Op.FMA, (first, opaque(1), *rest))
        return node._replace(args=(add(Node(Op.MUL, (first, opaque(1)))), *rest))

    originals = []
    for position, node in enumerate(program.nodes):
        for value in repeats.get(position, ()):
            copy = renumbered(program.nodes[value], latest)
            latest[value] = add(disguised(copy) if copy in known else copy)
            for modifier in modifiers.get(value, ()):
                if modifier < position:
                    latest[modifier] = add(renumbered(program.nodes[modifier], latest))
        latest.append(add(renumbered(node, latest)))
        originals.append(latest[-1])
    return program.with_nodes(nodes, [originals[output] for output in program.outputs])
