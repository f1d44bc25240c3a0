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
from .reverse import Graph, Vertex, reverse_sweep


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


def forward_sweep(
    graph: Graph, rows: Sequence[Row], carriers: Collection[Vertex]
) -> list[dict[int, Tangent]]:
    """Find each row's structural nonzeros, by variable. `carriers` are the vertices that get tangents."""
    unit = Tangent(one := rows[0].seed.lift(1))
    tangents: dict[Vertex, dict[int, Tangent]] = {}  # for the carriers so far

    def differentiate(start: Vertex, seed: Term, last_variable: int | None) -> dict[int, Tangent]:
        sums: dict[int, GuardedTerms] = {}
        local = reverse_sweep(graph, [(start, seed)], lambda at: at[0] < 0 or at in tangents)
        for end, terms in local.items():
            guard, partial = guarded_sum(terms)
            guard = guard.where(partial.mask)
            for variable, tangent in (tangents[end] if end[0] >= 0 else {end[0]: unit}).items():
                if last_variable is None or variable >= last_variable:
                    products = sums.setdefault(variable, {}).setdefault(guard.where(tangent.mask), [])
                    products.append(times(tangent.value, partial.value, may_divide=False))
        return {variable: _total(terms) for variable, terms in sums.items()}

    for carrier in sorted(carriers):
        tangents[carrier] = differentiate(carrier, one, None)
    keys = [(row.output.position, row.seed.position, row.last_variable) for row in rows]
    found = {
        key: differentiate((row.output.position, False), row.seed, row.last_variable)
        for key, row in dict(zip(keys, rows, strict=True)).items()
    }
    return [found[key] for key in keys]  # equal rows, as in a symmetric matrix, were swept once


def _total(terms: GuardedTerms) -> Tangent:
    guard, total = guarded_sum(terms)
    return Tangent(total.value, guard.where(total.mask).holds)
