"""Multiplies a factor back into a sum, where its products with the terms' factors serve many such sums.

In a matrix product with a scale, Horner's rule scales each result. It is cheaper to scale the entries.
"""

from collections import Counter
from collections.abc import Iterator

from .sum_of_products import Monomial, SumOfProducts

_MAX_NEW_PRODUCTS = 1 / 3  # for each one that is saved, since the new ones stay live for long


def distribute_factors(dag: SumOfProducts) -> None:
    """Replace a*(b*x + c*y) by (a*b)*x + (a*c)*y, in place, where a*b and a*c recur often enough."""
    found = [] if dag.is_range_tight else list(_scaled_sums(dag))
    counts = Counter(
        (outer, factor)
        for _, _, outer, inner in found
        for term in dag.terms(inner)
        for factor in term.factors
    )
    opened: dict[int, dict[int, list[Monomial]]] = {}  # by sum and index: the terms that replace one
    for number, index, outer, inner in found:
        if inner in opened or index in opened.get(number, ()):
            continue
        terms = dag.terms(inner)
        partners = [max(term.factors, key=lambda factor: counts[outer, factor]) for term in terms]
        if sum(1 / counts[outer, partner] for partner in partners) <= _MAX_NEW_PRODUCTS:
            is_negative = dag.terms(number)[index].is_negative
            opened.setdefault(number, {})[index] = new = []
            for (factors, scale, sign), partner in zip(terms, partners, strict=True):
                rest = Monomial(tuple([f for f in factors if f != partner]), scale, sign != is_negative)
                new.append(dag.product(dag.as_factor(dag.product(outer, Monomial((partner,)))), rest))
    for number, new_terms in opened.items():
        terms = tuple([new for at, old in enumerate(dag.terms(number)) for new in new_terms.get(at, [old])])
        dag.replace(number, terms, [base for term in terms for base, _ in term.factors])


def _scaled_sums(dag: SumOfProducts) -> Iterator[tuple[int, int, Monomial, int]]:
    """Find the sums of products that one term uses: its sum and index, its other factors, and the sum."""
    uses = Counter([*dag.outputs, *(base for number in dag.reachable() for base in dag.operands[number])])
    for number, terms in dag.sums():
        for index, term in enumerate(terms):
            for base, exponent in term.factors:
                if dag.lengths[base] < 2 or uses[base] > 1 or dag.levels[base] != dag.levels[number]:
                    continue
                if exponent == 1 and all(inner.n_operands > 1 for inner in dag.terms(base)):
                    outer = Monomial(tuple([f for f in term.factors if f[0] != base]), term.scale)
                    # A divisor or an extreme constant stays where it is known to keep the range.
                    if (
                        outer.n_operands
                        and all(n > 0 for _, n in outer.factors)
                        and not dag.range_span([outer])
                    ):
                        yield number, index, outer, base
