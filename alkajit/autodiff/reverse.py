"""The reverse sweep: propagates adjoints along the edges of a linearisation, from outputs to operands."""

import heapq
from collections.abc import Callable, Iterable

from alkajit.ir import Term
from .guards import Adjoint, Guard, GuardedTerms, guarded_sum
from .partials import EdgePartial, times

Graph = Callable[[int, bool], list[EdgePartial]]  # `Linearization.edges`
Seeds = Iterable[tuple[Term, Term]]  # nodes, with their cotangents


def adjoints(graph: Graph, seeds: Seeds, is_end: Callable[[int], bool]) -> dict[int, Adjoint]:
    """Sweep from the seeds to the nodes where `is_end` holds, and return their adjoints."""
    found = reverse_sweep(graph, seeds, is_end)
    return {position: guarded_sum(terms, up_to_root=True)[1] for position, terms in found.items()}


def reverse_sweep(graph: Graph, seeds: Seeds, is_end: Callable[[int], bool]) -> dict[int, GuardedTerms]:
    """Sweep from the seeds to the nodes where `is_end` holds, and return the terms of their adjoints."""
    # By position, and by whether they are derivatives by its logarithm. Those are handled first.
    terms: dict[tuple[int, bool], GuardedTerms] = {}
    pending: list[tuple[int, int]] = []

    def add(position: int, guard: Guard, value: Term, is_logarithmic: bool = False) -> None:
        if (position, is_logarithmic) not in terms:
            heapq.heappush(pending, (-position, -is_logarithmic))
        terms.setdefault((position, is_logarithmic), {}).setdefault(guard, []).append(value)

    root, found = Guard(), {}
    for output, seed in seeds:
        add(output.position, root, seed)
    while pending:
        first = heapq.heappop(pending)
        position, is_logarithmic = -first[0], bool(first[1])
        own = terms.pop((position, is_logarithmic))
        if not is_logarithmic and is_end(position):
            found[position] = own
            continue
        guard, adjoint = guarded_sum(own)
        guard = guard.where(adjoint.mask)
        for operand, partial, where, is_by_logarithm in graph(position, is_logarithmic):
            add(operand, guard.where(where), times(adjoint.value, partial), is_by_logarithm)
    return found
