"""The reverse sweep: propagates adjoints along the edges of a linearisation, from outputs to operands."""

import heapq
from collections.abc import Callable, Iterable

from alkajit.ir import Term
from .guards import Adjoint, Guard, GuardedTerms, guarded_sum
from .partials import EdgePartial, times

Graph = Callable[[int, bool], list[EdgePartial]]  # `Linearization.edges`
Vertex = tuple[int, bool]  # a position or a variable, and whether its logarithm is meant


def adjoints(
    graph: Graph, seeds: Iterable[tuple[Term, Term]], is_end: Callable[[int], bool]
) -> dict[int, Adjoint]:
    """Sweep from nodes and their cotangents to the nodes where `is_end` holds, and return their adjoints."""
    starts = [((node.position, False), seed) for node, seed in seeds]
    found = reverse_sweep(graph, starts, lambda vertex: not vertex[1] and is_end(vertex[0]))
    return {position: guarded_sum(terms, up_to_root=True)[1] for (position, _), terms in found.items()}


def reverse_sweep(
    graph: Graph, seeds: Iterable[tuple[Vertex, Term]], is_end: Callable[[Vertex], bool]
) -> dict[Vertex, GuardedTerms]:
    """Sweep from the seeds to the vertices where `is_end` holds, and return the terms of their adjoints."""
    terms: dict[Vertex, GuardedTerms] = {}
    pending: list[tuple[int, int]] = []  # a node's logarithm comes before the node

    def add(position: int, is_logarithmic: bool, guard: Guard, value: Term) -> None:
        if (position, is_logarithmic) not in terms:
            heapq.heappush(pending, (-position, -is_logarithmic))
        terms.setdefault((position, is_logarithmic), {}).setdefault(guard, []).append(value)

    root, found = Guard(), {}
    for vertex, seed in seeds:
        add(*vertex, root, seed)
    while pending:
        first = heapq.heappop(pending)
        own = terms.pop(vertex := (-first[0], bool(first[1])))
        if is_end(vertex):
            found[vertex] = own
            continue
        guard, adjoint = guarded_sum(own)
        guard = guard.where(adjoint.mask)
        for operand, partial, where, is_logarithmic in graph(*vertex):
            add(operand, is_logarithmic, guard.where(where), times(adjoint.value, partial))
    return found
