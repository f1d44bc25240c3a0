"""Decides where each node is computed: in which loop, and behind which branch.

A node goes into the innermost region that covers all its uses, and from there out of every loop that it
does not depend on. The loops of the kernel itself, over rows and points, are its loop levels.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from alkajit.ir import Kind, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.reach import reached
from alkajit.ir.analysis.uniformity import varying_nodes
from alkajit.ir.loops import Loop, loops_of

# A side of a select that costs more is worth a branch. A library call does; a division does not.
_BRANCH_COST = 24

_CONST, _SELECT, _LOOP, _TABLE = Op.CONST, Op.SELECT, Op.LOOP, Kind.TABLE  # slow to look up
Run = Sequence[int]  # the positions of nodes that are emitted one after another


class Region:
    """A scope that holds nodes: a loop of the kernel, a loop's body in the IR, or one arm of a select."""

    def __init__(self, parent: "Region | None", bit: int = 0) -> None:
        self.nodes: list[int] = []  # last first
        self.cost = 0  # of the regions inside it too
        self.bit = bit  # a loop's bit in the nodes' dependence masks; 0 for an arm
        self.parent: Region = parent or self
        self.depth: int = parent.depth + 1 if parent else 0
        self.loop: Region = self if bit or not parent else parent.loop
        # A farther ancestor, spaced so that searches take logarithmic time in a long Piecewise.
        self.skip: Region = self.parent
        if parent and parent.depth - parent.skip.depth == parent.skip.depth - parent.skip.skip.depth:
            self.skip = parent.skip.skip

    @property
    def is_worth_a_branch(self) -> bool:
        return self.cost > _BRANCH_COST

    def around(self, other: "Region") -> "Region":
        """Return the innermost region that contains both this one and `other`."""
        a, b = (self, other) if self.depth >= other.depth else (other, self)
        while a.depth > b.depth:
            a = a.skip if a.skip.depth >= b.depth else a.parent
        while a is not b:
            a, b = (a.parent, b.parent) if a.skip is b.skip else (a.skip, b.skip)
        return a


class Schedule(NamedTuple):
    """The tree of regions that holds a program's nodes."""

    levels: list[Region]  # the loop levels, outermost first
    inner: dict[int, list[Region]]  # by the position of a loop or a select: its body, or its two sides
    varying: set[int]  # the nodes that may differ among the points of the innermost level
    cold: set[int]  # the nodes behind a branch, in a loop whose time goes to another loop inside it

    def within(self, region: Region) -> set[Region]:
        """Return a region, and all those inside it."""
        return reached([region], lambda one: [part for at in one.nodes for part in self.inner.get(at, ())])


def schedule(
    program: Program, level_of_input: Mapping[int, int], level_count: int, uniform: Container[int] = ()
) -> Schedule:
    """Place each node in a region, given the loop level at which each input becomes known.

    The `uniform` inputs are the same at every point, whatever their level.
    """
    nodes, innermost = program.nodes, 1 << level_count - 1
    masks = dependences(program, lambda number: 1 << level_of_input[number], level_count)
    depends = [mask | 1 for mask in masks]  # everything lies inside the outermost level
    by_point = (at for at in program.positions(Op.INPUT) if depends[at] & innermost)
    varying = varying_nodes(program, (at for at in by_point if nodes[at].number not in uniform))

    levels = [Region(None, 1)]
    while len(levels) < level_count:
        levels.append(Region(levels[-1], 1 << len(levels)))
    inner: dict[int, list[Region]] = {}
    sides: dict[tuple[Region, int], list[Region]] = {}  # the parts of a complex value share their branch
    wanted = dict.fromkeys(program.outputs, levels[-1])

    def want(args: Iterable[int], place: Region) -> None:
        for arg in args:
            if (other := wanted.setdefault(arg, place)) is not place:
                wanted[arg] = other.around(place)

    for position in reversed(range(len(nodes))):
        (op, args, _, kind), region = nodes[position], wanted.pop(position)
        while not region.loop.bit & depends[position]:
            region = region.loop.parent
        if op is _CONST or kind is _TABLE:  # no work, and so nothing to carry out of a branch
            region = region.loop
        region.nodes.append(position)
        region.cost += op.spec.cost
        if op is _SELECT:
            if (region, args[0]) not in sides:
                sides[region, args[0]] = [Region(region), Region(region)]
            inner[position] = if_true, if_false = sides[region, args[0]]
            want(args[:1], region)
            want(args[1:2], if_true)
            want(args[2:], if_false)
        elif op is _LOOP:
            loop = Loop.of(args)
            inner[position] = [body := Region(region, depends[loop.counter] & ~1)]
            want(loop.on_entry, region)
            want((loop.counter, *loop.per_iteration), body)
        elif args:
            want(args, region)
    for region in reversed(dict.fromkeys(region for regions in inner.values() for region in regions)):
        region.parent.cost += region.cost
    found = Schedule(levels, inner, varying, set())
    for body in (inner[position][0] for position in loops_of(program)):
        if any(nodes[position].op is Op.LOOP for position in body.nodes):
            arms = {arm for at in body.nodes if nodes[at].op is Op.SELECT for arm in inner[at]}
            found.cold.update(*(region.nodes for arm in arms for region in found.within(arm)))
    return found


def schedule_point(program: Program, uniform: Container[int] = ()) -> Schedule:
    """Schedule the work of one point, with a single loop level."""
    return schedule(program, dict.fromkeys(program.inputs, 0), 1, uniform)


def inner_runs(schedule: Schedule) -> dict[int, list[Run]]:
    """Map each loop and select, in ascending order, to the nodes of its body or of its two sides."""
    waiting: dict[Region, list[int]] = {}  # selects on one condition share their regions
    found: dict[int, list[Run]] = {}
    for position, regions in sorted(schedule.inner.items()):
        found[position] = []
        for region in regions:
            if region not in waiting:
                waiting[region] = region.nodes.copy()
            nodes, run = waiting[region], []
            while nodes and nodes[-1] < position:
                run.append(nodes.pop())
            found[position].append(run)
    return found
