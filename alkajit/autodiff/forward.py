"""The forward sweep: propagates sparse tangents along the edges of a linearisation, from the variables up.

Only some nodes get tangents. A short reverse sweep from each gives its partials by the nearest such nodes
below it (preaccumulation), so the nodes in between cost the same for any number of variables.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from alkajit.ir import Term
from alkajit.ir.terms import Operand
from .guards import GuardedTerms, guarded_sum
from .partials import times
from .reverse import Graph, reverse_sweep


class Tangent(NamedTuple):
    """A node's derivative by one variable. Where `mask` is false, it is 0 whatever `value` is."""

    value: Term
    mask: Term | None = None  # None for everywhere

    def masked(self, elsewhere: Operand = 0) -> Term:
        return self.value if self.mask is None else self.mask.choose(self.value, elsewhere)


class Row(NamedTuple):
    """A row of a Jacobian that is asked for."""

    output: Term
    seed: Term  # it multiplies the row
    last_variable: int | None = None  # the columns of later variables, which have lower numbers, are left out


def forward_sweep(graph: Graph, rows: Sequence[Row], carriers: Collection[int]) -> list[dict[int, Tangent]]:
    """Find each row's structural nonzeros, by variable. `carriers` are the nodes that get tangents."""
    unit = Tangent(one := rows[0].seed.lift(1))
    tangents: dict[int, dict[int, Tangent]] = {}  # by position, for the carriers so far

    def differentiate(row: Row) -> dict[int, Tangent]:
        sums: dict[int, GuardedTerms] = {}
        local = reverse_sweep(graph, [(row.output, row.seed)], lambda at: at < 0 or at in tangents)
        for position, terms in local.items():
            guard, partial = guarded_sum(terms)
            guard = guard.where(partial.mask)
            for variable, tangent in (tangents[position] if position >= 0 else {position: unit}).items():
                if row.last_variable is None or variable >= row.last_variable:
                    products = sums.setdefault(variable, {}).setdefault(guard.where(tangent.mask), [])
                    products.append(times(tangent.value, partial.value))
        return {variable: _total(terms) for variable, terms in sums.items()}

    for position in sorted(carriers):
        tangents[position] = differentiate(Row(Term(one.builder, position), one))
    keys = [(row.output.position, row.seed.position, row.last_variable) for row in rows]
    found = {key: differentiate(row) for key, row in dict(zip(keys, rows, strict=True)).items()}
    return [found[key] for key in keys]  # equal rows, as in a symmetric matrix, were swept once


def _total(terms: GuardedTerms) -> Tangent:
    guard, total = guarded_sum(terms)
    return Tangent(total.value, guard.where(total.mask).holds)
