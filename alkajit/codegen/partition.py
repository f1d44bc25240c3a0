"""Partitions a long program where few values are live: LLVM and ptxas are superlinear in a function's length.

A part is a run of consecutive nodes in one region of the schedule, with the loops and branches inside them.
A long loop body or arm is partitioned first, and then counts only for its calls. So parts may nest.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from alkajit.ir import Constant, Op, Program
from .llvm.parts import Limits
from .schedule import Run, Schedule, inner_runs

# Lengths, in simple instructions.
_ACCESS = 10  # a load or a store, with its address and its masks
_LENGTHS = {Op.CONST: 0, Op.INPUT: _ACCESS, Op.LOOKUP: 2 * _ACCESS, Op.SELECT: 3, Op.LOOP: 20}
_CALL_OF_PART = 2
_RELOAD, _FAR = 1, 500  # an operand that lies so many nodes back is likely to be loaded
# Where more values are live, parts are shorter. Nearly all values are in memory there anyway, and both LLVM
# and ptxas take twice the time for each instruction.
_CROWDED = 512
_COST_OF_CUT = 16  # as if so many more values were live there
_ANCHOR_MODULUS, _ANCHOR_DISCOUNT = 29, 0.7


class Partition(NamedTuple):
    """The positions of the first and the last node of each part."""

    firsts: Set[int] = frozenset()
    lasts: Set[int] = frozenset()


def partition(program: Program, schedule: Schedule, limits: Limits, shared: Iterable[int] = ()) -> Partition:
    """Choose the parts of a program. A short one has none. The `shared` nodes are calls."""
    lengths = _lengths(program, limits)
    if sum(lengths) <= limits.whole:
        return Partition()
    for position in shared:
        lengths[position] -= limits.inlined - limits.called
    levels, inner = [level.nodes[::-1] for level in schedule.levels], inner_runs(schedule)
    live = _live_counts(program, levels, inner)
    factor = 2 if limits.is_gpu else 3
    lengths = [factor * own if count > _CROWDED else own for own, count in zip(lengths, live, strict=True)]
    costs = [count + _COST_OF_CUT for count in live]
    for position in _anchors(program):
        costs[position] = int(_ANCHOR_DISCOUNT * costs[position])
    firsts, lasts = set[int](), set[int]()

    def shorten(run: Run) -> int:
        """Cut a run into parts if it is too long for one, and return the length that is left of it."""
        own = [lengths[position] for position in run]
        if sum(own) <= limits.part:
            return sum(own)
        cuts = cheapest_cuts(own, [costs[position] for position in run], limits.part)
        firsts.update(run[start] for start in cuts[:-1])
        lasts.update(run[stop - 1] for stop in cuts[1:])
        return _CALL_OF_PART * len(cuts)

    for position, runs in inner.items():
        lengths[position] += sum(map(shorten, runs))
    for run in levels:
        shorten(run)
    return Partition(firsts, lasts)


def cheapest_cuts(lengths: Sequence[int], costs: Sequence[int], longest: int) -> list[int]:
    """Cut a sequence into pieces no longer than `longest`, or of one item. Return the pieces' bounds.

    `costs` gives the cost of a cut after each item. Dynamic programming finds their least sum in linear time.
    """
    ends = list(itertools.accumulate(lengths, initial=0))
    totals, previous = [0], [0]  # by bound: the least cost up to there, and the bound before it
    starts = deque([0])  # where the current piece may start, by rising total
    for stop, cost in enumerate(costs, 1):
        while ends[stop] - ends[starts[0]] > longest and starts[0] < stop - 1:
            starts.popleft()
        previous.append(starts[0])
        totals.append(total := totals[starts[0]] + cost)
        while starts and totals[starts[-1]] > total:
            starts.pop()
        starts.append(stop)
    bounds = [len(lengths)]
    while bounds[-1]:
        bounds.append(previous[bounds[-1]])
    return bounds[::-1]


def _lengths(program: Program, limits: Limits) -> list[int]:
    """Estimate the length of each node's own code, with its reloads and the stores of its outputs."""
    by_op = {op: limits.inlined if op.spec.is_call or op in (Op.DIV, Op.SQRT) else 1 for op in program.by_op}
    by_op |= _LENGTHS
    lengths, zero = [by_op[node.op] for node in program.nodes], Constant.of(0)
    for position, count in Counter(program.outputs).items():
        if program.nodes[position].constant != zero:  # a loop fills a sparse result with zeros
            lengths[position] += _ACCESS * count
    for position, node in enumerate(program.nodes[_FAR:], _FAR):
        for arg in node.args:
            if arg < position - _FAR and lengths[arg]:
                lengths[position] += _RELOAD
    return lengths


def _live_counts(program: Program, levels: Sequence[Run], inner: Mapping[int, Sequence[Run]]) -> list[int]:
    """Count the computed values that are live just after each node, in the order of emission."""
    nodes, counts, live = program.nodes, [0] * len(program.nodes), set[int]()
    pending = list(itertools.chain(*levels))
    while pending:
        counts[position := pending.pop()] = len(live)
        live.discard(position)
        for arg in nodes[position].args:
            if nodes[arg].args:
                live.add(arg)
        if position in inner:
            pending += itertools.chain(*inner[position])
    return counts


def _anchors(program: Program) -> list[int]:
    """Pick a few nodes by their constants alone, as content-defined chunking does.

    Cuts prefer them, and so stay in place when a model is edited elsewhere. Its other parts stay cached.
    """
    nodes, uses = program.nodes, program.use_counts
    constants = ((at, nodes[at].constant) for at in program.positions(Op.CONST) if uses[at] == 1)
    chosen = {at for at, constant in constants if constant and constant.mantissa % _ANCHOR_MODULUS == 0}
    return [position for position, node in enumerate(nodes) if not chosen.isdisjoint(node.args)]
