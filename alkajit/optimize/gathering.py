"""Brings together the terms of a sum that can be added more exactly than the others: scalars, or integers.

In x + t - t0, the rounding of x + t would drop the digits that the difference is about. The gathered terms
take the place of their first, and their rounding error is added last, so no term is lost in x - y + z either.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from ..ir import Builder, Kind, Op, Program, Term
from .double_words import DoubleWord, fenced, finite_or_zero
from .integers import Integers, integer_nodes
from .rewriting import rewrite
from .sensitivity import must_keep_rounding

_COMPARISONS = (Op.LT, Op.LE, Op.EQ)
_Adder = Callable[[list[Term]], DoubleWord]


class _Link(NamedTuple):
    """One addition of a chain that goes from left to right."""

    before: int
    term: int
    length: int
    members: int  # among the terms so far


def gather_integers(program: Program, integers: Integers) -> Program:
    def add(terms: list[Term]) -> DoubleWord:
        # The integer pass gives the error of the whole sum.
        so_far = functools.reduce(operator.add, terms[:-1])
        return DoubleWord(fenced(so_far + terms[-1]), so_far.apply(Op.SUM_ERROR, terms[-1]))

    return _gathered(program, integer_nodes(program, integers), add, (), False)


def gather_scalars(program: Program, scalars: Container[int], integers: Integers, is_single: bool) -> Program:
    """In float64, what feeds a jump stays as written. In float32 its scalars would be rounded one by one."""
    members: set[int] = set()
    for position, node in enumerate(program.nodes):
        is_given = node.op is Op.CONST or (node.op is Op.INPUT and node.number in scalars)
        if is_given or (node.op.spec.is_function and members.issuperset(node.args)):
            members.add(position)

    def add(terms: list[Term]) -> DoubleWord:
        high, low = functools.reduce(DoubleWord.plus, map(DoubleWord.of, terms)).normalized
        if is_single:
            excess = finite_or_zero(_beyond_float32(high))
            high, low = fenced(high - excess), low + excess
        return DoubleWord(high, finite_or_zero(low))

    kept = integer_nodes(program, integers) if integers else set()
    return _gathered(
        program, members, add, kept if is_single else kept | must_keep_rounding(program), is_single
    )


def _beyond_float32(x: Term) -> Term:
    """What is left of x without its leading 24 bits, by Veltkamp's splitting."""
    scaled, spread = fenced(x * 2.0**-29), fenced(x * (1 + 2.0**-29))
    return fenced(x - fenced(fenced(spread - fenced(spread - scaled)) * 2**29))


def _gathered(
    program: Program, members: Container[int], add: _Adder, kept: Container[int], moves_across: bool
) -> Program:
    """If terms move across a comparison, it stays in agreement with a gathered sum that it guards."""
    nodes, chains = program.nodes, _Chains(program, members)
    continued, uses = Counter(link.before for link in chains.links.values()), program.use_counts()
    sides: dict[int, tuple[int, ...]] = {}  # by position: what is added, and then what is subtracted
    for position, node in enumerate(nodes):
        if position in chains.links and uses[position] > continued[position] and position not in kept:
            sides[position] = (position,)
        elif moves_across and node.op in _COMPARISONS and position not in members:
            sides[position] = () if all(arg in kept for arg in node.args) else node.args
    sides = {position: roots for position, roots in sides.items() if chains.is_scattered(roots)}

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if position not in sides:
            return None
        terms = [
            (term in members, -Term(builder, moved[term]) if side else Term(builder, moved[term]))
            for side, root in enumerate(sides[position])
            for term in chains.terms(root)
        ]
        high, low = add([term for is_member, term in terms if is_member])
        others = [term for is_member, term in terms if not is_member]
        others.insert([is_member for is_member, _ in terms].index(True), high)
        total, node = functools.reduce(operator.add, others) + low, nodes[position]
        if node.kind is Kind.REAL:
            return total.position
        # Equal infinities have no difference.
        as_written = Term(builder, builder.copy(node, [moved[arg] for arg in node.args]))
        return (total.apply(node.op, 0) | (~total.apply(Op.IS_NUMBER) & as_written)).position

    return rewrite(program, rule) if sides else program


class _Chains:
    """The sums that have terms other than the members."""

    def __init__(self, program: Program, members: Container[int]) -> None:
        self._nodes = program.nodes
        self._members = members
        self.links: dict[int, _Link] = {}
        for position, node in enumerate(program.nodes):
            if node.op is Op.ADD and position not in members:
                before, term = sorted(node.args, key=lambda arg: -self._length(arg))
                count = self._count(before) + (term in members)
                self.links[position] = _Link(before, term, self._length(before) + 1, count)

    def terms(self, position: int) -> list[int]:
        return list(self._backwards(position))[::-1]

    def is_scattered(self, roots: Sequence[int]) -> bool:
        """Whether these sums have members to gather. Not if one is taken away again, as in a two-sum."""
        if sum(map(self._count, roots)) < 2:
            return False
        found = [term for root in roots for term in self._backwards(root) if term in self._members]
        sizes = {self._nodes[term].args[0] if self._nodes[term].op is Op.NEG else term for term in found}
        return len(sizes) == len(found) and any(self._nodes[term].op is not Op.CONST for term in found)

    def _backwards(self, position: int) -> Iterator[int]:
        while link := self.links.get(position):
            yield link.term
            position = link.before
        yield position

    def _length(self, position: int) -> int:
        return self.links[position].length if position in self.links else 1

    def _count(self, position: int) -> int:
        return self.links[position].members if position in self.links else position in self._members
