"""Orders a program's work so that few values are live at once.

It minimises the total length of the live ranges: by a continuous relaxation, and then by exact moves.
"""

from collections.abc import Container

import numpy as np

from alkajit.ir import Program
from alkajit.ir.program import renumbered
from alkajit.optimize.rewriting import post_order
from .graph import Graph, Order
from .merging import merge_runs
from .relaxation import depth_first, latest_first, relax
from .steps import MAX_NODES, OUTSIDE, by_holder, scopes

_COARSE, _FINE = (0.15, 0.02), (0.05, 0.004)  # the ranges of the smoothing
_COARSE_ITERATIONS, _FINE_ITERATIONS = 40, 80
_MIN_GAIN = 0.15  # of the cost. The given order stores outputs in turn, which is worth a few registers.


def reorder(program: Program, arrays: Container[int], few: float) -> Program:
    """Reorder each scope in which more than `few` values are live. Only the inputs in `arrays` count."""
    if len(program.nodes) > MAX_NODES or program.max_live_values <= few:
        return program
    nodes, stored = program.nodes, by_holder(program, program.outputs)
    sequences: dict[int, list[int]] = {}  # by loop
    is_changed = False
    for loop, steps, graph, _ in scopes(program, arrays):
        order = given = np.arange(graph.size)
        if graph.pressure(given).max() > few:
            order = _best_order(graph)
        is_changed |= not np.array_equal(order, given)
        sequence = sequences[loop] = []
        for step in map(steps.__getitem__, order.tolist()):
            if len(step) > 1:  # no leaf may come between the look-ups of a batch
                sequence += [arg for position in step for arg in nodes[position].args]
            for position in step:
                sequence += position, *stored.get(position, ())
    if not is_changed:
        return program
    roots = [*sequences.get(OUTSIDE, ()), *program.outputs]
    placed = post_order(roots, lambda at: (*sequences.get(at, ()), *nodes[at].args))
    moved = {old: new for new, old in enumerate(placed)}
    return program.with_nodes(
        [renumbered(nodes[at], moved) for at in moved], [moved[at] for at in program.outputs]
    )


def _best_order(graph: Graph) -> Order:
    def cost(order: Order) -> float:
        return float(np.square(graph.pressure(order)).sum())  # the peaks count most

    given = np.arange(graph.size)
    # The descent cannot turn a sweep through the graph around, so it starts in several directions.
    starts = given, given[::-1], depth_first(graph), latest_first(graph)
    coarse = min((relax(graph, start, _COARSE_ITERATIONS, _COARSE) for start in starts), key=cost)
    fine = min(given, coarse, relax(graph, coarse, _FINE_ITERATIONS, _FINE), key=cost)
    best = merge_runs(graph, fine)
    return best if cost(best) < (1 - _MIN_GAIN) * cost(given) else given
