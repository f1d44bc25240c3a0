"""Brings together the terms of a sum that can be added more exactly than the others: scalars, or integers.

In x + t - t0, the rounding of x + t would drop the digits that the difference is about. But in x - y + z, the
small z must not be added to y first.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from alkajit.ir import Builder, Constant, Op, Program, Term
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.optimize.rewriting import rewrite
from .double_words import DoubleWord, fenced
from .integers import COMPARISONS, Integers, integer_nodes

_ZERO = Constant.of(0)
_LEAST_CANCELLATION = 4  # how many times a scalar must exceed the sum of all, to be moved
# From the members of a sum, the values that take their places.
_Gather = Callable[[list[Term]], list[Term]]


class _Link(NamedTuple):
    """One addition of a chain that goes from left to right."""

    before: int
    term: int
    length: int
    members: int  # among the terms so far


def gather_integers(program: Program, integers: Integers) -> Program:
    """Their rounded sum takes the place of the first, and what that lacks the place of the last."""

    def gather(terms: list[Term]) -> list[Term]:
        so_far, zeros = functools.reduce(operator.add, terms[:-1]), [terms[0].lift(0)] * (len(terms) - 2)
        # The integer pass makes this the error of the whole sum.
        return [fenced(so_far + terms[-1]), *zeros, so_far.apply(Op.SUM_ERROR, terms[-1])]

    return _gathered(program, _Chains(program, integer_nodes(program, integers), ()), gather, (), ())


def gather_scalars(program: Program, scalars: Container[int], integers: Integers, is_single: bool) -> Program:
    """Those that cancel one another move to the place of the first. The others stay, as in NumPy.

    In float64, what feeds a jump stays as written. In float32, scalars also cancel across a comparison.
    """
    members: set[int] = set()
    for position, node in enumerate(program.nodes):
        is_given = node.op is Op.CONST or (node.op is Op.INPUT and node.number in scalars)
        if is_given or (node.op.spec.is_function and members.issuperset(node.args)):
            members.add(position)

    def gather(terms: list[Term]) -> list[Term]:
        limit = abs(functools.reduce(operator.add, terms)) * _LEAST_CANCELLATION
        moves = [limit.below(abs(term)) for term in terms[1:]]
        moved = [terms[0], *(move.choose(term, 0) for move, term in zip(moves, terms[1:], strict=True))]
        first = functools.reduce(DoubleWord.plus, map(DoubleWord.of, moved)).normalized.high
        return [first, *(move.choose(0, term) for move, term in zip(moves, terms[1:], strict=True))]

    chains = _Chains(program, members, integer_nodes(program, integers) if integers else ())
    if is_single:
        return _gathered(program, chains, gather, (), COMPARISONS)
    return _gathered(program, chains, gather, must_keep_rounding(program), ())


def _gathered(
    program: Program, chains: "_Chains", gather: _Gather, kept: Container[int], comparisons: Container[Op]
) -> Program:
    nodes, uses = program.nodes, program.use_counts()
    continued = Counter(link.before for link in chains.links.values())
    sides: dict[int, tuple[int, ...]] = {}  # by position: a sum, or the two that are compared
    for position, node in enumerate(nodes):
        if position in chains.links and uses[position] > continued[position] and position not in kept:
            sides[position] = (position,)
        elif node.op in comparisons and position not in chains.members and not chains.are_exact(node.args):
            sides[position] = node.args
    sides = {position: roots for position, roots in sides.items() if chains.is_scattered(roots)}

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if position not in sides:
            return None
        written = list(map(chains.terms, sides[position]))
        sums = [[Term(builder, moved[term]) for term in terms] for terms in written]
        places = [
            (side, place)
            for side, terms in enumerate(written)
            for place, term in enumerate(terms)
            if term in chains.members
        ]
        values = gather([-sums[side][place] if side else sums[side][place] for side, place in places])
        for (side, place), value in zip(places, values, strict=True):
            sums[side][place] = -value if side else value
        totals = [
            functools.reduce(operator.add, (t for t in terms if not t.is_constant(0) or len(terms) == 1))
            for terms in sums
        ]
        return (totals[0] if len(totals) == 1 else totals[0].apply(nodes[position].op, totals[1])).position

    return rewrite(program, rule) if sides else program


class _Chains:
    """The sums that have terms other than the members. One that is `exact` counts as a single term."""

    def __init__(self, program: Program, members: Container[int], exact: Container[int]) -> None:
        self._nodes = program.nodes
        self.members = members
        self._exact = exact
        self.links: dict[int, _Link] = {}
        for position, node in enumerate(program.nodes):
            if node.op is Op.ADD and position not in members and position not in exact:
                before, term = sorted(node.args, key=lambda arg: -self._length(arg))
                count = self._count(before) + (term in members)
                self.links[position] = _Link(before, term, self._length(before) + 1, count)

    def terms(self, position: int) -> list[int]:
        return list(self._backwards(position))[::-1]

    def are_exact(self, positions: Sequence[int]) -> bool:
        return all(position in self._exact for position in positions)

    def is_scattered(self, roots: Sequence[int]) -> bool:
        """Whether these sums have members to gather. Not if one is taken away again, as in a two-sum."""
        if sum(map(self._count, roots)) < 2:
            return False
        terms = (term for root in roots for term in self._backwards(root))
        found = [term for term in terms if term in self.members and self._nodes[term].constant != _ZERO]
        sizes = {self._nodes[term].args[0] if self._nodes[term].op is Op.NEG else term for term in found}
        return 1 < len(sizes) == len(found) and any(self._nodes[term].op is not Op.CONST for term in found)

    def _backwards(self, position: int) -> Iterator[int]:
        while link := self.links.get(position):
            yield link.term
            position = link.before
        yield position

    def _length(self, position: int) -> int:
        return self.links[position].length if position in self.links else 1

    def _count(self, position: int) -> int:
        return self.links[position].members if position in self.links else position in self.members
