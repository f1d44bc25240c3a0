"""Splits a long sum that is the same at every point into shares, which threads and lanes add side by side.

The loop becomes a nest of three: over parts, over the lanes of a part, and over a lane's terms. Each group of
lanes has a run of terms, which they take in turn, so that adjacent lanes read adjacent entries of a table.
The nest alone fixes the order of the additions. `tabulate` then moves its inner levels into kernels.
"""

import dataclasses
import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from alkajit.ir import Kind, Node, Op, Program, Term
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import inside_factors
from alkajit.ir.analysis.reach import reached
from alkajit.ir.analysis.sensitivity import must_keep_rounding_of_sums
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.ir.loops import Loop, LoopBuilder, loops_of
from alkajit.optimize.hoisting import Cut
from alkajit.optimize.precision.accumulators import product_loops
from .body import LoopBody, operation_cost, quotient, remainder, scaled, shifted
from .slots import other_results, replace_results, separable_sums

# The lanes in a group that take terms. It is a prime, so that signs which alternate still cancel in each.
_STRIDE = 31
_GROUP = 32  # with an idle lane, since a vector that spans two groups would need a gather
_GROUPS = 8  # in a part
LANES = _GROUPS * _GROUP


class UniformSum(NamedTuple):
    """An outermost loop of sums that reads only what all points share. Loops are known by their counters."""

    counter: int
    costs: tuple[tuple[int, int], ...]  # of one iteration, for this loop and each one inside it
    nest: tuple[int, int]  # unused counters, for the loops over parts and over lanes


# The sums to split, each with its number of parts.
LongSums = tuple[tuple[UniformSum, int], ...]


def uniform_sums(program: Program, uniform: Container[int]) -> list[UniformSum]:
    nodes, loops, unused = program.nodes, loops_of(program), program.unused_counters()
    masks = dependences(program, lambda number: number not in uniform, 1)
    kept = product_loops(program) | must_keep_rounding_of_sums(program)
    if any(masks[position] & 1 for position in loops):  # f(a) - f(x) needs both in the same steps
        kept |= inside_factors(program)
    found = []
    for position, loop in loops.items():
        if not masks[position] and position not in kept:
            inside = [
                at for at in reached([position], lambda at: nodes[at].args) if masks[at] & masks[loop.counter]
            ]
            costs = {
                nodes[at].number: 0
                for at in (loop.counter, *(loops[at].counter for at in inside if at in loops))
            }
            for at in (at for at in inside if at not in loops):
                costs[max(one for one in costs if masks[at] >> 1 + one & 1)] += operation_cost(
                    nodes[at], nodes.__getitem__
                )
            found.append(
                UniformSum(nodes[loop.counter].number, tuple(costs.items()), (next(unused), next(unused)))
            )
    return found


def share_sums(program: Program, long_sums: LongSums) -> Program:
    chosen = {one.counter: (one.nest, parts) for one, parts in long_sums}
    unused = itertools.count(1 + max(*program.counters, *(one.nest[1] for one, _ in long_sums), 0))

    def rule(_position: int, loop: Loop[Term], _new: Sequence[Term]) -> dict[int, Term]:
        body, split = LoopBody(loop.counter, unused), chosen.get(loop.counter.node.number)
        if not split or not (terms := separable_sums(body, loop, loop.slots)):
            return {}
        return _nest(body, loop, terms, *split) | other_results(body, loop, terms)

    return replace_results(program, rule)


def _nest(
    body: LoopBody, loop: Loop[Term], terms: dict[int, Term], counters: Sequence[int], count: int
) -> dict[int, Term]:
    """Build the three loops for `count` parts, and return the sums by their slots."""
    builder, share = loop.counter.builder, LoopBuilder(loop.counter)
    parts, lanes = (LoopBuilder(Term(builder, builder.counter(number))) for number in counters)
    shares, lane = count * _GROUPS * _STRIDE, remainder(lanes.counter, _GROUP)
    longest = quotient(shifted(loop.trip_count, shares - 1), shares)
    group = scaled(parts.counter, _GROUPS).apply(Op.INT_ADD, quotient(lanes.counter, _GROUP))
    first = scaled(longest, _STRIDE).apply(Op.INT_MUL, group).apply(Op.INT_ADD, lane)
    left = shifted(loop.trip_count, _STRIDE - 1).apply(Op.INT_ADD, scaled(first, -1))
    is_busy = shifted(scaled(quotient(lane, _STRIDE), -1), 1)
    length = quotient(left.apply(Op.INT_MAX, left.lift(0, Kind.INT)), _STRIDE)
    length = length.apply(Op.INT_MIN, longest.apply(Op.INT_MUL, is_busy))
    totals = share.finish(
        length, [share.carry(0) + body.strided(term, first, _STRIDE) for term in terms.values()]
    )
    totals = lanes.finish(LANES, [lanes.carry(0) + total for total in totals])
    sums = [parts.carry(loop.initial[slot]) + total for slot, total in zip(terms, totals, strict=True)]
    return dict(zip(terms, parts.finish(count, sums), strict=True))


def tabulate(program: Program, counters: Sequence[int]) -> Cut | None:
    """Hoist the work in each iteration of the last of some nested loops, which read only uniform inputs.

    The prologue takes the counters as extra inputs. Its outputs become tables, which are the next inputs.
    """
    nodes, masks = program.nodes, dependences(program, lambda _: 0, 0)
    places = {node.number: at for at, node in enumerate(nodes) if node.op is Op.COUNTER}
    if not places.keys() >= set(counters):
        return None
    indices, around = [places[number] for number in counters], sum(1 << number for number in counters)
    carrying: set[int] = set()
    for position, node in enumerate(nodes):
        if (node.op is Op.CARRIED and node.args[0] in indices) or not carrying.isdisjoint(node.args):
            carrying.add(position)
    movable = {
        at
        for at, node in enumerate(nodes)
        if masks[at] == around and at not in carrying and node.kind in (Kind.REAL, Kind.DOUBLE)
    }
    chosen = sorted(movable & reached(program.outputs, lambda at: () if at in movable else nodes[at].args))
    first_table = program.n_inputs + len(counters)

    def replaced(leaves: dict[int, Node], reads: Op, outputs: Sequence[int], n_inputs: int) -> Program:
        """The program in which some nodes `read` a new input instead."""
        new, moved = list[Node](), list[int]()
        for position, node in enumerate(nodes):
            args = [moved[arg] for arg in node.args]
            if position in leaves:
                new.append(leaves[position])
                args = [len(new) - 1, *(moved[at] for at in indices if reads is Op.LOOKUP)]
                node = Node(reads, kind=node.kind)
            new.append(node._replace(args=tuple(args)))
            moved.append(len(new) - 1)
        return dataclasses.replace(program.with_nodes(new, [moved[at] for at in outputs]), n_inputs=n_inputs)

    reals = {at: Node(Op.INPUT, (), number) for number, at in enumerate(indices, program.n_inputs)}
    tables = {at: Node(Op.INPUT, (), number, Kind.TABLE) for number, at in enumerate(chosen, first_table)}
    prologue = replaced(reals, Op.TO_INT, chosen, first_table)
    rest = replaced(tables, Op.LOOKUP, program.outputs, first_table + len(chosen))
    return Cut(
        checkpoint(prologue, Phase.HOISTED, "tabulating (the prologue)"),
        checkpoint(rest, Phase.MIXED, "tabulating (the rest)"),
    )
