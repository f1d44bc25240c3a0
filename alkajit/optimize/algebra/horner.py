"""Factors sums by the multivariate Horner scheme, treating loop-invariant factors as coefficients."""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

from alkajit.ir import Constant, Node
from alkajit.ir.constants import FLOAT64_BITS, add
from .sum_of_products import ONE, Item, Monomial, SumOfProducts, fold
from .variable_order import search_order

_Indeterminate = tuple[int, bool]  # a base, and whether it divides: x and 1/x are different variables


def factor_sums(dag: SumOfProducts) -> SumOfProducts:
    old_ranks = {base: rank for rank, base in enumerate(search_order(dag))}
    ranks: dict[int, int] = {}

    def rule(new: SumOfProducts, number: int, item: Item) -> Monomial:
        if isinstance(item, Node):
            result = Monomial.of(new.add(item, dag.levels[number]))
        else:
            result = _Factoring(new, ranks).sum_of(item)
        if number in old_ranks and result.factors:
            ranks[result.factors[-1][0]] = old_ranks[number]
        return result

    return dag.rewritten(rule)


class _Factoring:
    """Greedy Horner factorisation of sums. It recurses once for each factor of a term, and terms have few."""

    def __init__(self, dag: SumOfProducts, ranks: dict[int, int]) -> None:
        self._dag = dag
        self._ranks = ranks

    def sum_of(self, terms: Sequence[Monomial]) -> Monomial:
        if not any(term.factors for term in terms):
            coefficients = [term.coefficient for term in terms]
            return self._dag.constant_term(functools.reduce(functools.partial(fold, add), coefficients))
        if len(terms) > 1:
            return self._primitive_sum(self._factored(terms))
        if self._dag.is_range_tight and all(exponent < 0 for _, exponent in terms[0].factors):
            return terms[0]  # a divisor may be in range where the reciprocals' product is not
        coefficient, rest = self._split(terms[0], self._top_level(terms))
        return self._dag.as_factor(coefficient).times(rest)

    def _factored(self, terms: Sequence[Monomial]) -> list[Monomial]:
        """Greedily factor variables out of a sum: common ones first, then by `ranks`, then by frequency."""
        if len(terms) == 1:
            return list(terms)
        levels, top = self._dag.levels, self._top_level(terms)
        users: dict[_Indeterminate, list[int]] = defaultdict(list)
        for index, term in enumerate(terms):
            for base, exponent in term.factors:
                if levels[base] == top:
                    users[base, exponent < 0].append(index)

        def priority(variable: _Indeterminate) -> tuple[bool, float, int, _Indeterminate]:
            count = len(users[variable])
            return count < len(terms), self._ranks.get(variable[0], math.inf), -count, variable

        remaining, result = dict(enumerate(terms)), []
        queue = sorted(priority(variable) for variable, indices in users.items() if len(indices) > 1)
        while queue:
            variable = (old := heapq.heappop(queue))[-1]
            users[variable] = indices = [index for index in users[variable] if index in remaining]
            if len(indices) < 2:
                continue
            if (new := priority(variable)) != old:
                heapq.heappush(queue, new)
            elif len(indices) > 2 or not _is_one_fused_operation(*map(remaining.__getitem__, indices)):
                result.append(self._horner(variable[0], [remaining.pop(index) for index in indices]))
        return [*remaining.values(), *result]

    def _horner(self, base: int, terms: list[Monomial]) -> Monomial:
        """Apply Horner's rule in `base`, which every term contains."""
        by_exponent = defaultdict(list)
        for term in terms:
            rest = dict(term.factors)
            exponent = rest.pop(base)
            by_exponent[exponent].append(Monomial(tuple(rest.items()), term.scale, term.is_negative))
        exponents, inner = sorted(by_exponent, key=abs, reverse=True), list[Monomial]()
        for exponent, lower in zip(exponents, [*exponents[1:], 0], strict=True):
            total = self._primitive_sum([*self._factored(by_exponent[exponent]), *inner])
            power = Monomial.of(base, exponent - lower)
            cancels = (base, lower - exponent) in total.factors  # as in x/(x + y) + y/(x + y)
            inner = [self._dag.unmerged_product(total, power) if cancels else power.times(total)]
        return inner[0]

    def _primitive_sum(self, terms: list[Monomial]) -> Monomial:
        """Sum the terms, factoring out the GCD of integer coefficients so that more sums become equal."""
        if len(terms) == 1:
            return terms[0]
        if all(t.factors and t.scale.is_integer and t.scale.magnitude <= FLOAT64_BITS for t in terms):
            ints = [term.scale.mantissa << term.scale.exponent for term in terms]
            if (gcd := math.gcd(*ints)) > 1:
                terms = [t._replace(scale=Constant.of(n // gcd)) for t, n in zip(terms, ints, strict=True)]
                return self._sum_by_level(terms).times(Monomial((), Constant.of(gcd)))
        return self._sum_by_level(terms)

    def _sum_by_level(self, terms: Sequence[Monomial]) -> Monomial:
        """Sum the terms as one factor, with all that is invariant in their innermost loop grouped."""
        dag, top = self._dag, self._top_level(terms)
        invariant: list[Monomial] = []
        by_coefficient: dict[Monomial, list[Monomial]] = defaultdict(list)
        for term in terms:
            coefficient, rest = self._split(term, top)
            if rest.factors:
                by_coefficient[coefficient].append(rest)
            else:
                invariant.append(term)
        result = [dag.as_factor(self.sum_of(invariant))] if invariant else []
        for coefficient, group in by_coefficient.items():
            is_scaled = coefficient.n_operands > 0
            result += [dag.as_factor(coefficient).times(dag.sum_of(group))] if is_scaled else group
        return dag.sum_of(result)

    def _top_level(self, terms: Sequence[Monomial]) -> int:
        levels = self._dag.levels
        return max([levels[base] for term in terms for base, _ in term.factors], default=0)

    def _split(self, term: Monomial, top: int) -> tuple[Monomial, Monomial]:
        """Split a term into a coefficient that is invariant at loop level `top`, and the signed rest."""
        levels = self._dag.levels
        invariant = tuple([factor for factor in term.factors if levels[factor[0]] < top])
        rest = tuple([f for f in term.factors if f not in invariant]) if invariant else term.factors
        return Monomial(invariant, term.scale), Monomial(rest, ONE, term.is_negative)


def _is_one_fused_operation(*terms: Monomial) -> bool:
    """Whether two terms add up in one multiply-add, as in x + x*y. Factored, x*(1 + y) takes two steps."""
    bare, other = sorted(terms, key=lambda term: term.n_operands)
    return bare.n_operands == 1 == bare.factors[0][1] and len(other.factors) > 1
