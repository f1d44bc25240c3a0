"""Masks each branch's contribution to an adjoint with a select, since 0 times a NaN would be NaN."""

import functools
import operator
from typing import NamedTuple

from alkajit.ir import Kind, Op, Term

# Up to here, sums are nested as the value's own branches are, and so share them. That takes a select for each
# level and variable, which would be quadratic in a long Piecewise.
_MAX_MIRRORED_DEPTH = 8


class Guard:
    """A conjunction of nested branch conditions, as a node of their tree. The root has no condition."""

    def __init__(self, parent: "Guard | None" = None, condition: Term | None = None) -> None:
        self.parent: Guard = parent or self
        self.root: Guard = parent.root if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        self.condition = condition
        self.holds: Term | None = _both(parent.holds, condition) if parent else None
        self._children: dict[int, Guard] = {}

    def where(self, condition: Term | None) -> "Guard":
        if condition is None or condition.is_constant(1):
            return self
        if condition.position not in self._children:
            self._children[condition.position] = Guard(self, condition)
        return self._children[condition.position]

    @property
    def sibling(self) -> "Guard | None":
        assert self.condition
        return self.parent._children.get((~self.condition).position)


GuardedTerms = dict[Guard, list[Term]]  # the terms of a sum, by where they count


class Adjoint(NamedTuple):
    """The derivative of the outputs by a node."""

    value: Term
    mask: Term | None = None  # where any term of it counts, or None for everywhere. Elsewhere it is 0.


def guarded_sum(terms: GuardedTerms, up_to_root: bool = False) -> tuple[Guard, Adjoint]:
    """Sum an adjoint's terms, each masked by its guard. Return their innermost common guard and the sum."""
    if len(terms) == 1 and not up_to_root:  # a fast path
        ((guard, values),) = terms.items()
        return guard, Adjoint(functools.reduce(operator.add, values))
    levels: dict[int, dict[Guard, Adjoint]] = {}

    def add(guard: Guard, adjoint: Adjoint) -> None:
        level = levels.setdefault(guard.depth, {})
        if earlier := level.get(guard):
            adjoint = Adjoint(earlier.value + adjoint.value, either(earlier.mask, adjoint.mask))
        level[guard] = adjoint

    for guard, values in terms.items():
        add(guard, Adjoint(functools.reduce(operator.add, values)))
    while True:
        level = levels.pop(depth := max(levels))
        if not levels and len(level) == 1 and not (up_to_root and depth):
            return level.popitem()
        while level:
            guard, adjoint = level.popitem()
            if depth > _MAX_MIRRORED_DEPTH:
                add(guard.root, _selected(guard.holds, adjoint, None))
            else:
                other = level.pop(sibling, None) if (sibling := guard.sibling) else None
                add(guard.parent, _selected(guard.condition, adjoint, other))


def either(a: Term | None, b: Term | None) -> Term | None:
    """The disjunction of two conditions, with None for true."""
    return None if a is None or b is None else a if a.position == b.position else a | b


def _both(a: Term | None, b: Term | None) -> Term | None:
    return b if a is None else a if b is None else a & b


def _selected(condition: Term | None, if_true: Adjoint, if_false: Adjoint | None) -> Adjoint:
    assert condition
    mask = _both(condition, if_true.mask)
    if if_false:
        is_covered = if_true.mask is None and if_false.mask is None
        mask = None if is_covered else either(mask, _both(~condition, if_false.mask))
    sides = [if_true.value, if_false.value if if_false else condition.lift(0, Kind.REAL)]
    if condition.node.op is Op.NOT:  # the branch is known by the plain condition
        condition, sides = ~condition, sides[::-1]
    return Adjoint(condition.choose(*sides), mask)
