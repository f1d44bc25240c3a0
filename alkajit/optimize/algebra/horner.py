"""Takes common factors out of sums, and gathers what changes least often into coefficients."""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

from alkajit.ir import Constant, Node
from alkajit.ir.constants import add
from .forms import ONE, Forms, Item, Monomial, fold
from .variable_order import search_order

_Variable = tuple[int, bool]  # a base, and whether it divides: x and 1/x are different variables
_LARGEST_INTEGER_BITS = 53


def factor_sums(forms: Forms) -> Forms:
    old_ranks = {base: rank for rank, base in enumerate(search_order(forms))}
    ranks: dict[int, int] = {}

    def rule(new: Forms, number: int, item: Item) -> Monomial:
        if isinstance(item, Node):
            result = Monomial.of(new.add(item, forms.levels[number]))
        else:
            result = _Factoring(new, ranks).total(item)
        if number in old_ranks and result.factors:
            ranks[result.factors[-1][0]] = old_ranks[number]
        return result

    return forms.rewritten(rule)


class _Factoring:
    """Its methods call one another once for each factor of a term, and a term has few."""

    def __init__(self, forms: Forms, ranks: dict[int, int]) -> None:
        self._forms = forms
        self._ranks = ranks

    def total(self, terms: Sequence[Monomial]) -> Monomial:
        if not any(term.factors for term in terms):
            coefficients = [term.coefficient for term in terms]
            return self._forms.number(functools.reduce(functools.partial(fold, add), coefficients))
        if len(terms) > 1:
            return self._closed(self._factored(terms))
        if self._forms.is_tight and all(exponent < 0 for _, exponent in terms[0].factors):
            return terms[0]  # a divisor may be in range where the reciprocals' product is not
        coefficient, rest = self._split(terms[0], self._top_level(terms))
        return self._forms.whole(coefficient).times(rest)

    def _factored(self, terms: Sequence[Monomial]) -> list[Monomial]:
        """What all terms have goes first, then what the search chose, and then the most frequent variable."""
        if len(terms) == 1:
            return list(terms)
        levels, top = self._forms.levels, self._top_level(terms)
        holders: dict[_Variable, list[int]] = defaultdict(list)
        for index, term in enumerate(terms):
            for base, exponent in term.factors:
                if levels[base] == top:
                    holders[base, exponent < 0].append(index)

        def priority(variable: _Variable) -> tuple[bool, float, int, _Variable]:
            count = len(holders[variable])
            return count < len(terms), self._ranks.get(variable[0], math.inf), -count, variable

        left, result = dict(enumerate(terms)), []
        queue = sorted(priority(variable) for variable, indices in holders.items() if len(indices) > 1)
        while queue:
            variable = (old := heapq.heappop(queue))[-1]
            holders[variable] = indices = [index for index in holders[variable] if index in left]
            if len(indices) < 2:
                continue
            if (new := priority(variable)) != old:
                heapq.heappush(queue, new)
            elif len(indices) > 2 or not _is_one_fused_operation(*map(left.__getitem__, indices)):
                result.append(self._nested(variable[0], [left.pop(index) for index in indices]))
        return [*left.values(), *result]

    def _nested(self, base: int, terms: list[Monomial]) -> Monomial:
        """Horner's rule in one variable, which every term has."""
        by_exponent = defaultdict(list)
        for term in terms:
            rest = dict(term.factors)
            exponent = rest.pop(base)
            by_exponent[exponent].append(Monomial(tuple(rest.items()), term.size, term.is_negative))
        exponents, inner = sorted(by_exponent, key=abs, reverse=True), list[Monomial]()
        for exponent, lower in zip(exponents, [*exponents[1:], 0], strict=True):
            total = self._closed([*self._factored(by_exponent[exponent]), *inner])
            power = Monomial.of(base, exponent - lower)
            cancels = (base, lower - exponent) in total.factors  # as in x/(x + y) + y/(x + y)
            inner = [self._forms.product_apart(total, power) if cancels else power.times(total)]
        return inner[0]

    def _closed(self, terms: list[Monomial]) -> Monomial:
        """Their sum as a factor. Without the common divisor of whole coefficients, more sums are equal."""
        if len(terms) == 1:
            return terms[0]
        if all(t.factors and t.size.is_whole and t.size.magnitude <= _LARGEST_INTEGER_BITS for t in terms):
            sizes = [term.size.mantissa << term.size.exponent for term in terms]
            if (divisor := math.gcd(*sizes)) > 1:
                terms = [
                    t._replace(size=Constant.of(n // divisor)) for t, n in zip(terms, sizes, strict=True)
                ]
                return self._gathered(terms).times(Monomial((), Constant.of(divisor)))
        return self._gathered(terms)

    def _gathered(self, terms: Sequence[Monomial]) -> Monomial:
        """Their sum, with the slower terms added first, and each coefficient multiplied once."""
        forms, top = self._forms, self._top_level(terms)
        slower: list[Monomial] = []
        by_coefficient: dict[Monomial, list[Monomial]] = defaultdict(list)
        for term in terms:
            coefficient, rest = self._split(term, top)
            if rest.factors:
                by_coefficient[coefficient].append(rest)
            else:
                slower.append(term)
        result = [forms.whole(self.total(slower))] if slower else []
        for coefficient, parts in by_coefficient.items():
            result += [forms.whole(coefficient).times(forms.total(parts))] if coefficient.parts else parts
        return forms.total(result)

    def _top_level(self, terms: Sequence[Monomial]) -> int:
        levels = self._forms.levels
        return max([levels[base] for term in terms for base, _ in term.factors], default=0)

    def _split(self, term: Monomial, top: int) -> tuple[Monomial, Monomial]:
        """The coefficient, and the factors of the top level with the sign."""
        levels = self._forms.levels
        slower = tuple([factor for factor in term.factors if levels[factor[0]] < top])
        rest = tuple([factor for factor in term.factors if factor not in slower]) if slower else term.factors
        return Monomial(slower, term.size), Monomial(rest, ONE, term.is_negative)


def _is_one_fused_operation(*terms: Monomial) -> bool:
    """As x + x*y is, where x*(1 + y) is two."""
    bare, other = sorted(terms, key=lambda term: term.parts)
    return bare.parts == 1 == bare.factors[0][1] and len(other.factors) > 1
