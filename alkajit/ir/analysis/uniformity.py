"""Uniformity analysis: the nodes whose values may differ from point to point."""

from collections import defaultdict
from collections.abc import Iterable

from alkajit.ir.loops import loops_of
from alkajit.ir.ops import Op
from alkajit.ir.program import Program
from .reach import reached


def varying_nodes(program: Program, sources: Iterable[int]) -> set[int]:
    """Find the nodes that may differ among points, given the positions of those that are known to.

    A LOOP varies if the points may leave it at different iterations. Otherwise each slot varies or not alone.
    """
    loops, users = loops_of(program), defaultdict[int, list[int]](list)
    if not loops:  # one pass then suffices, which is several times quicker
        varying = set(sources)
        for position, node in enumerate(program.nodes):
            if not varying.isdisjoint(node.args):
                varying.add(position)
        return varying
    by_counter = {loop.counter: position for position, loop in loops.items()}
    for position, node in enumerate(program.nodes):
        operands = node.args
        if node.op is Op.LOOP:
            operands = (loops[position].trip_count,)
        elif node.op is Op.CARRIED or node.op is Op.RESULT:
            owner = by_counter[operands[0]] if node.op is Op.CARRIED else operands[0]
            operands = owner, loops[owner].initial[node.number], loops[owner].next[node.number]
        for operand in operands:
            users[operand].append(position)
    with_exits = [position for position, loop in loops.items() if loop.condition is not None]
    return reached([*sources, *with_exits], users.__getitem__)
