"""Collects the terms of a sum that differ only in their scalar factors, so that those cancel in float64.

A derivative by a scalar is such a sum: the reverse sweep makes a*f(n) + a*g(n) of a*(f(n) + g(n)). Regrouping
would not find it, since it opens no shared product. Only products move, which are rounded anyway.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import like_terms
from alkajit.ir.analysis.sensitivity import must_keep_rounding
from alkajit.optimize.rewriting import rewrite

_MOST_PARTS, _MOST_FACTORS = 256, 64  # that are read of one sum, and of one product
_SCALAR, _VARYING = 1, 2

_Factors = tuple[tuple[int, int], ...]  # the position and the exponent of each


class _Product(NamedTuple):
    is_negated: bool
    coefficient: _Factors  # of scalars and constants
    monomial: _Factors


class _Part(NamedTuple):
    """A term of a sum, or of a sum inside it that only a coefficient multiplies."""

    position: int
    parents: tuple[int, ...]  # the numbers of the parts that hold it, outermost first


def collect_coefficients(program: Program, scalars: Container[int]) -> Program:
    sums = _Sums(program, scalars)
    inner = Counter(arg for node in program.nodes if node.op is Op.ADD for arg in node.args)
    uses = program.use_counts()

    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        if not sums.is_open(position) or uses[position] == inner[position]:
            return None
        total = sums.collected(position, lambda at: Term(builder, moved[at]))
        return None if total is None else total.position

    return rewrite(program, rule)


class _Sums:
    def __init__(self, program: Program, scalars: Container[int]) -> None:
        self._nodes = program.nodes
        self._sources = dependences(program, lambda number: _SCALAR if number in scalars else _VARYING, 2)
        self._kept = must_keep_rounding(program) | {term for pair in like_terms(program) for term in pair}
        self._product = functools.cache(self._read_product)

    def is_open(self, position: int) -> bool:
        """Whether it is a sum whose terms may move."""
        return self._nodes[position].op is Op.ADD and self._may_change(position)

    def collected(self, root: int, term: Callable[[int], Term]) -> Term | None:
        """The sum with its like terms last, or None if it has none. `term` gives an earlier node's value."""
        parts = self._parts(root)
        if not (groups := self._groups(parts)):
            return None
        rest: dict[int, Term | None] = {number: None for group in groups for number in group}
        for number in sorted({parent for one in rest for parent in parts[one].parents}, reverse=True):
            inside = [
                rest.get(child, term(part.position))
                for child, part in enumerate(parts)
                if part.parents[-1:] == (number,)
            ]
            left = _total(one for one in inside if one is not None)
            rest[number] = left and self._scaled(left, parts[number].position, term)
        terms = [rest[0]] if rest[0] else []
        return _total([*terms, *(self._joined([parts[at] for at in group], parts, term) for group in groups)])

    def _joined(self, group: list[_Part], parts: list[_Part], term: Callable[[int], Term]) -> Term:
        """The sum of like terms, with the coefficients of the parts that hold them."""
        values = [term(part.position) for part in group]
        own = [self._scaled(values[0].lift(1), part.position, term) for part in group]
        weights = [
            functools.reduce(
                lambda value, at: self._scaled(value, parts[at].position, term), part.parents, one
            )
            for part, one in zip(group, own, strict=True)
        ]
        total = functools.reduce(operator.add, weights)
        match self._product(group[0].position).monomial:
            case [(factor, 1)]:
                return total * term(factor)
        # Several factors could leave the range in another order, so the largest term is scaled instead.
        value, coefficient, size = values[0], own[0], abs(weights[0])
        for other, its_coefficient, weight in zip(values[1:], own[1:], weights[1:], strict=True):
            is_larger = size.below(abs(weight))
            value, coefficient = (
                is_larger.choose(other, value),
                is_larger.choose(its_coefficient, coefficient),
            )
            size = is_larger.choose(abs(weight), size)
        is_ordinary = size.lift(0).below(size) & size.below(math.inf)
        return value * is_ordinary.choose(total / coefficient, total * coefficient)

    def _may_change(self, position: int) -> bool:
        return self._sources[position] >= _VARYING and position not in self._kept

    def _parts(self, root: int) -> list[_Part]:
        parts = [_Part(root, ())]
        for number, (position, parents) in enumerate(parts):
            if len(parts) >= _MOST_PARTS:
                break
            monomial = self._product(position).monomial
            inside: Iterable[int] = self._nodes[position].args if self.is_open(position) else ()
            if len(monomial) == 1 and (only := monomial[0][0]) != position and monomial[0][1] == 1:
                inside = [only] if self.is_open(only) else ()
            parts += [_Part(one, (*parents, number)) for one in inside]
        return parts

    def _groups(self, parts: list[_Part]) -> list[list[int]]:
        """The numbers of parts with one monomial, whose coefficients have scalars. None holds another."""
        alike: dict[_Factors, list[int]] = {}
        for number, part in enumerate(parts):
            _, coefficient, monomial = self._product(part.position)
            if monomial and any(self._sources[factor] for factor, _ in coefficient):
                alike.setdefault(monomial, []).append(number)
        groups, taken = [], set[int]()
        for monomial in sorted(alike, key=lambda one: one[-1], reverse=True):  # a sum before its own terms
            group = [number for number in alike[monomial] if taken.isdisjoint(parts[number].parents)]
            if len(group) > 1:
                groups.append(group)
                taken.update(group)
        return groups

    def _read_product(self, root: int) -> _Product:
        pending, exponents, is_negated = [(root, 1)], Counter[int](), False
        for position, exponent in pending:
            op, args, *_ = self._nodes[position]
            if op in (Op.NEG, Op.MUL, Op.DIV) and self._may_change(position) and len(pending) < _MOST_FACTORS:
                pending += zip(args, (exponent, -exponent if op is Op.DIV else exponent), strict=False)
                is_negated ^= op is Op.NEG
            else:
                exponents[position] += exponent
        factors = sorted(pair for pair in exponents.items() if pair[1])
        monomial = tuple(pair for pair in factors if self._sources[pair[0]] >= _VARYING)
        coefficient = tuple(pair for pair in factors if pair not in monomial)
        return _Product(is_negated, coefficient, monomial)

    def _scaled(self, value: Term, position: int, term: Callable[[int], Term]) -> Term:
        """The value times the coefficient of the node at this position."""
        product = self._product(position)
        for factor, exponent in product.coefficient:
            for _ in range(abs(exponent)):
                value = value * term(factor) if exponent > 0 else value / term(factor)
        return -value if product.is_negated else value


def _total(terms: Iterable[Term]) -> Term | None:
    listed = list(terms)
    return functools.reduce(operator.add, listed) if listed else None
