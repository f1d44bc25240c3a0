"""Finds when a point's values are used, in the order in which `Body` emits them.

Time is counted in steps. A step is one node of the outermost region, with the branches or the loop inside it.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from alkajit.codegen.schedule import Schedule, inner_runs
from alkajit.ir import Kind, Op, Program

_MODIFIERS = Op.NEG, Op.ABS  # an instruction applies them to its operands, so they take no register
_TEMPORARIES_OF_CALL = 6


class Liveness(NamedTuple):
    """The uses of the values that take a register: the reals that are neither scalars nor constants."""

    steps: Sequence[int]  # the position of each step's node
    uses: dict[int, list[int]]  # by a value's position: the step that defines it, and those that read it
    modified: dict[int, list[int]]  # by a value's position: its negations and absolute values, in order
    temporaries: list[int]  # by step: the values that live only inside it


def liveness(program: Program, schedule: Schedule, arrays: Container[int], are_preloaded: bool) -> Liveness:
    """Analyse a program with one loop level. Only the inputs in `arrays` take registers."""
    nodes, steps, runs = program.nodes, schedule.levels[0].nodes[::-1], inner_runs(schedule)
    outputs = set(program.outputs)
    holders: dict[int, int] = {}  # by position: the value whose register it is in
    found = Liveness(steps, {}, defaultdict(list), [0] * len(steps))

    def is_held(position: int) -> bool:
        node = nodes[position]
        if node.kind is not Kind.REAL:
            return False
        if node.op is Op.INPUT:
            return node.number in arrays
        return any(nodes[arg].op is not Op.CONST for arg in node.args)

    for step, position in enumerate(steps):
        op, args, *_ = nodes[position]
        if op in _MODIFIERS or (op is Op.INPUT and are_preloaded):
            if op is Op.INPUT and is_held(position):
                holders[position], found.uses[position] = position, [0]
            elif args and args[0] in holders:
                holders[position] = holders[args[0]]
                found.modified[holders[position]].append(position)
            if position in outputs and position in holders and found.uses[holders[position]][-1] != step:
                found.uses[holders[position]].append(step)
            continue
        inside = [position]
        for at in inside:  # which grows
            for run in runs.get(at, ()):
                inside += run
        inside.sort()
        for at in inside:
            for arg in nodes[at].args:
                if arg in holders and (uses := found.uses[holders[arg]])[-1] != step:
                    uses.append(step)
            if is_held(at):
                holders[at], found.uses[at] = at, [step]
        if len(inside) > 1 or op.spec.cost > 1:
            found.temporaries[step] = _TEMPORARIES_OF_CALL + _most_live(
                program, list(filter(is_held, inside))
            )
    return found


def _most_live(program: Program, positions: Sequence[int]) -> int:
    """Count the most of these nodes that are live at once, by their uses of each other."""
    members, live, peak = set(positions), set[int](), 0
    for position in reversed(positions):
        live.discard(position)
        live.update(members.intersection(program.nodes[position].args))
        peak = max(peak, len(live))
    return peak
