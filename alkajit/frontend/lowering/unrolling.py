"""Chooses the long sums and products to unroll because their terms index a table that is differentiated by.

As a loop, such a sum would test every entry of the table in every iteration, and hide the sparsity.
"""

import math
from collections.abc import Collection

from alkajit.ir import Op, Term
from alkajit.ir.analysis.reach import reached
from .context import Context, LoopKey

_INDICES_PER_DERIVATIVE = 32  # enough for a stencil in three dimensions


def loops_to_unroll(context: Context, tables: Collection[int], derivatives: int) -> dict[LoopKey, int]:
    """Find the loops whose counters alone decide an index into `tables`, each with its greatest trip count.

    There are none if the code would be much longer than the dense result, which has `derivatives` entries.
    """
    found, indices = dict[LoopKey, int](), 0
    for index, place, table, _ in context.host_checks:
        if table is None or table[0] not in tables:
            continue
        needed, terms = dict[LoopKey, int](), [index]
        longest = max((trip_count(loop.length) for loop in place.loops), default=0)
        for loop in reversed(place.loops):
            if loop.counter.position in _leaves(terms):
                terms += [loop.length, loop.variable]
                needed[loop.key] = trip_count(loop.length) or longest  # as in a sum over a triangle
        if needed and all(context.builder[at].op is not Op.INPUT for at in _leaves(terms)):
            found |= {key: max(trips, found.get(key, 0)) for key, trips in needed.items()}
            indices += math.prod(needed.values())
    return found if indices <= _INDICES_PER_DERIVATIVE * derivatives else {}


def trip_count(length: Term) -> int:
    """A loop's trip count if it is a positive constant, and otherwise 0."""
    return max(int(length.constant), 0) if length.constant is not None and length.constant.is_integer else 0


def _leaves(terms: list[Term]) -> set[int]:
    builder = terms[0].builder
    nodes = reached([term.position for term in terms], lambda at: builder[at].args)
    return {at for at in nodes if not builder[at].args}
