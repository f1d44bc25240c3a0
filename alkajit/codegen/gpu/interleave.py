"""Thread coarsening: interleaves the work of several points, so that they share constants and tables.

A loop that all points run alike becomes one loop for them all, which is known as unroll and jam.
"""

import dataclasses
from collections.abc import Container

from alkajit.ir import Kind, Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.reach import reached
from alkajit.ir.analysis.uniformity import varying_nodes
from alkajit.ir.loops import Loop, loops_of

_MAX_LIVE_VALUES = 24  # for one point
_LENGTHS = range(512, 4096)  # in nodes
_SHARING_WEIGHT = 3  # two points pay if they share over a third as much work as each has of its own
_MAX_JAMMED_POINTS = 8
_MAX_JAMMED_COST = 4000  # of all the points
_MAX_JAMMED_LIVE = 192  # 3 values that live through a loop for each of 8 points, 12 for 4, or 48 for 2


def suits_interleaving(program: Program) -> bool:
    """Whether `interleave` pays: the program has cheap operations, many constants and few live values."""
    nodes = program.nodes
    return (
        len(nodes) in _LENGTHS
        and len(nodes) <= 4 * sum(node.op is Op.CONST for node in nodes)
        and all(node.op.spec.cost <= 1 for node in nodes)
        and program.max_live_values <= _MAX_LIVE_VALUES
    )


def jammed_points(program: Program, arrays: Container[int]) -> int:
    """Choose how many points to run through each loop together, sharing its uniform work.

    Only the inputs in `arrays` vary by point.
    """
    if not program.counters:
        return 1
    nodes, copied = program.nodes, _copied_nodes(program, arrays)
    masks, points, most_live = dependences(program, lambda _: 0, 0), 1, 0
    for loop in (loop for position, loop in loops_of(program).items() if position not in copied):
        inside = {position for position, mask in enumerate(masks) if mask & masks[loop.counter]}
        if any(nodes[position].op is Op.LOOP for position in inside):
            continue
        saved = sum(
            nodes[at].op.spec.cost for at in inside - copied if nodes[at].kind in (Kind.REAL, Kind.DOUBLE)
        )
        # A point's own look-ups count against sharing, since more rows at once would overrun the cache.
        saved -= sum(Op.LOOKUP.spec.cost for at in inside & copied if nodes[at].op is Op.LOOKUP)
        work = sum(nodes[position].op.spec.cost for position in inside & copied)
        # Each doubling saves half as much as the last, and takes twice as many registers.
        while points < _MAX_JAMMED_POINTS and points**2 * max(work, 1) < _SHARING_WEIGHT * saved:
            points *= 2
        invariants = {arg for at in inside for arg in nodes[at].args if not masks[arg] & masks[loop.counter]}
        most_live = max(most_live, len(invariants & copied) + len(loop.slots))
    cost = sum(nodes[position].op.spec.cost for position in copied if nodes[position].op is not Op.LOOP)
    while points > 1 and (points * cost > _MAX_JAMMED_COST or points**2 * most_live > _MAX_JAMMED_LIVE):
        points //= 2
    return points


def interleave(program: Program, arrays: Container[int], points: int) -> Program:
    """Build one program that computes `points` points of another, alternating their operations.

    Input or output n of point k becomes number n * points + k. Only the inputs in `arrays` vary by point.
    """
    copied, loops = _copied_nodes(program, arrays), loops_of(program)
    # By the position of a shared loop, and of its counter: the old slot and the point of each new slot.
    slots: dict[int, list[tuple[int, int]]] = {}
    for position in loops.keys() - copied:
        loop = loops[position]
        are_copied = (not copied.isdisjoint(pair) for pair in zip(loop.initial, loop.next, strict=True))
        pairs = [(slot, k) for slot, each in enumerate(are_copied) for k in range(points if each else 1)]
        slots[position] = slots[loop.counter] = pairs

    nodes: list[Node] = []
    copies: list[list[int]] = []  # by position and point
    for position, node in enumerate(program.nodes):
        differs = position in copied
        copies.append([len(nodes) + point * differs for point in range(points)])
        for point in range(points if differs else 1):
            args, value = tuple([copies[arg][point] for arg in node.args]), node.value
            if node.op in (Op.INPUT, Op.COUNTER):
                value = node.number * points + point
            elif node.op in (Op.CARRIED, Op.RESULT) and node.args[0] in slots:
                value = slots[node.args[0]].index((node.number, point))
            elif node.op is Op.LOOP and not differs:
                old, new = loops[position], Loop.of(args)
                initial = [copies[old.initial[slot]][k] for slot, k in slots[position]]
                following = [copies[old.next[slot]][k] for slot, k in slots[position]]
                args = new._replace(initial=initial, next=following).operands
            nodes.append(Node(node.op, args, value, node.kind))
    outputs = tuple(position for output in program.outputs for position in copies[output])
    nonnegative = frozenset(n * points + point for n in program.nonnegative_inputs for point in range(points))
    n_inputs = program.n_inputs * points
    return dataclasses.replace(
        program, nodes=tuple(nodes), outputs=outputs, n_inputs=n_inputs, nonnegative_inputs=nonnegative
    )


def _copied_nodes(program: Program, arrays: Container[int]) -> set[int]:
    """Find the nodes of which each point needs its own copy. They include any loop that a point may skip."""
    nodes, loops = program.nodes, loops_of(program)
    sources = {at for at, node in enumerate(nodes) if node.op is Op.INPUT and node.number in arrays}

    def read_by_all(at: int) -> tuple[int, ...]:
        op, args, *_ = nodes[at]
        if op is Op.SELECT and args[0] in copied:
            return args[:1]
        return tuple(loops[at].on_entry) if op is Op.LOOP and at in copied else args

    while True:
        copied = varying_nodes(program, sources)
        private = (loops.keys() & copied) | (loops.keys() - reached(program.outputs, read_by_all))
        found = {*private, *(loops[at].counter for at in private)}
        if found <= sources:
            return copied
        sources |= found
