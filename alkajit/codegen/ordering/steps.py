"""Turns a program into ordering problems: one for each loop's body, and one for the work outside loops."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from alkajit.codegen.schedule import schedule_point
from alkajit.ir import Kind, Op, Program
from alkajit.ir.program import once_per_program
from .graph import Graph

MAX_NODES = 40_000  # which take two seconds. A longer program's parts compile side by side in less.
OUTSIDE = -1  # in place of a loop's position
MODIFIERS = frozenset({Op.NEG, Op.ABS, Op.NOT})  # part of the instruction that reads them
_WEIGHTS = {Kind.BOOL: 0.5, Kind.DOUBLE: 2.0}


class Scope(NamedTuple):
    """The steps of one loop's body, or of the work outside loops."""

    loop: int
    steps: list[list[int]]  # the positions of the nodes in each
    graph: Graph
    accesses: Mapping[int, set[int]]  # by the position of a value, the steps that compute or read it


def scopes(program: Program, arrays: Container[int]) -> Iterator[Scope]:
    """Yield the scopes, inner ones first. A loop is one step of the scope around it.

    Leaves and modifiers are in no step. Of the leaves, only the inputs in `arrays` take registers, from their
    first use on. A value that is live throughout a loop does not count inside it.
    """
    nodes, holders, outer_operands = program.nodes, holders_of(program), dict[int, set[int]]()
    for loop, positions in _members(program).items():
        steps: list[list[int]] = []
        predecessors: list[set[int]] = []
        step_of, accesses = dict[int, int](), defaultdict[int, set[int]](set)
        angles: dict[tuple[int, ...], int] = {}
        inside, outer = set(positions), outer_operands.setdefault(loop, set())
        for position in positions:
            op, args, _, _ = nodes[position]
            if not args or op in MODIFIERS:
                continue
            step = len(steps)
            if op in (Op.SIN, Op.COS):  # they are computed together
                step = angles.setdefault(args, step)
            elif op is Op.LOOKUP and steps and nodes[steps[-1][-1]].op is op:  # and so is a batch
                step -= 1
            if step == len(steps):
                steps.append([])
                predecessors.append(set())
            steps[step].append(position)
            for arg in (*args, *outer_operands[position]) if position in outer_operands else args:
                if (value := holders[arg]) in step_of:
                    accesses[value].add(step)
                    if step_of[value] != step:
                        predecessors[step].add(step_of[value])
                elif value not in inside:
                    outer.add(value)
                elif nodes[value].op is Op.INPUT and nodes[value].number in arrays:
                    accesses[value].add(step)
            step_of[position], accesses[position] = step, {step}
        shared = {value: readers for value, readers in accesses.items() if len(readers) > 1}
        if shared:
            weights = [_WEIGHTS.get(nodes[value].kind, 1.0) for value in shared]
            yield Scope(loop, steps, Graph(predecessors, list(shared.values()), weights), accesses)


@once_per_program
def holders_of(program: Program) -> list[int]:
    """By position, the node whose register holds the value."""
    holders = list(range(len(program.nodes)))
    for position in program.positions(*MODIFIERS):
        holders[position] = holders[program.nodes[position].args[0]]
    return holders


def by_holder(program: Program, positions: Iterable[int]) -> Mapping[int, Sequence[int]]:
    """Group nodes by the one whose register holds them."""
    holders, found = holders_of(program), defaultdict(list)
    for position in positions:
        found[holders[position]].append(position)
    return dict(found)


def _members(program: Program) -> Mapping[int, Sequence[int]]:
    """By a loop's position, the nodes that are computed in its body and in no loop inside it."""
    if not program.counters:
        return {OUTSIDE: range(len(program.nodes))}
    tree = schedule_point(program)
    loops = {tree.inner[loop][0]: loop for loop in program.positions(Op.LOOP)} | {tree.levels[0]: OUTSIDE}
    members: dict[int, list[int]] = {loop: [] for loop in loops.values()}
    for region in tree.within(tree.levels[0]):
        members[loops[region.loop]] += region.nodes
    return {loop: sorted(positions) for loop, positions in members.items()}
