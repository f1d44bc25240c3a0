"""Builds the loops that take the place of runs of steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.reach import reached
from alkajit.ir.loops import Loop
from alkajit.ir.program import renumbered
from alkajit.optimize.rewriting import post_order
from .shapes import INVARIANT, SLOT, Shape, Step, negated


class Run(NamedTuple):
    """Consecutive steps whose shapes recur with a period. Each iteration of their loop is one period."""

    steps: Sequence[Step]
    period: int = 1

    @property
    def shapes(self) -> list[Shape]:
        """Those of one period."""
        return [step.shape for step in self.steps[: self.period] if step.shape]

    def columns(self, phase: int) -> list[tuple[Node, ...]]:
        """For each entry of the shape at this place in the period, its constants or scalars by iteration."""
        return list(zip(*(step.entries for step in self.steps[phase :: self.period]), strict=True))


def with_loops(program: Program, runs: Sequence[Run], places: Mapping[int, int] | None = None) -> Program:
    """Replace runs by loops. `places` maps a scalar input's number to its place in the argument buffer."""
    if not runs:
        return program
    nodes, numbers = list(program.nodes), program.unused_counters()
    moved, bodies = list(range(len(nodes))), dict[int, range]()
    inputs = {nodes[position]: position for position in program.positions(Op.INPUT)}
    for run in runs:
        start = len(nodes)
        loop, results = _LoopWriter(nodes, next(numbers), inputs, places or {}).write(run)
        bodies[loop] = range(start, loop)
        for old, new in results.items():
            moved[old] = new
    moved += range(len(moved), len(nodes))

    def operands(position: int) -> list[int]:
        return [moved[arg] for arg in nodes[position].args]

    outputs = [moved[output] for output in program.outputs]
    needed = reached(outputs, operands)
    # The rest keeps its order, but for what has to come before a loop.
    order = post_order(
        [at for at in moved[: len(program.nodes)] if at in needed],
        lambda at: [*filter(needed.__contains__, bodies.get(at, ())), *operands(at)],
    )
    placed = {position: index for index, position in enumerate(order)}
    new_nodes = [renumbered(renumbered(nodes[position], moved), placed) for position in order]
    return program.with_nodes(new_nodes, [placed[output] for output in outputs])


class _LoopWriter:
    """Appends one loop to a list of nodes."""

    def __init__(
        self, nodes: list[Node], number: int, inputs: Mapping[Node, int], places: Mapping[int, int]
    ) -> None:
        self._nodes, self._inputs, self._places = nodes, inputs, places
        self._counter = self._add(Node(Op.COUNTER, (), number, Kind.INT))
        self._entries: dict[tuple[Node, ...], int] = {}

    def write(self, run: Run) -> tuple[int, dict[int, int]]:
        """Return the position of the loop, and the RESULT that replaces each value that the run leaves."""
        values, last = dict[int, int](), dict[int, int]()  # by slot
        for step in run.steps[: run.period]:
            values |= {slot: position for slot, position in step.reads if slot not in last}
            last.update(step.writes)
        for step in run.steps[-run.period :]:
            last.update(step.writes)
        kinds = {slot: self._nodes[position].kind for slot, position in last.items()}
        initial = [values[slot] if slot in values else self._constant(0, kinds[slot]) for slot in last]
        for index, slot in enumerate(last):
            values[slot] = self._add(Node(Op.CARRIED, (self._counter,), index, kinds[slot]))
        for phase, shape in enumerate(run.shapes):
            values |= self._code(shape, list(map(self._entry, run.columns(phase))), values)
        count = self._constant(len(run.steps) // run.period, Kind.INT)
        operands = Loop(self._counter, count, initial, [values[slot] for slot in last]).operands
        loop = self._add(Node(Op.LOOP, operands, None, Kind.LOOP))
        results = (Node(Op.RESULT, (loop,), index, kinds[slot]) for index, slot in enumerate(last))
        return loop, dict(zip(last.values(), map(self._add, results), strict=True))

    def _code(self, shape: Shape, entries: Sequence[int], values: Mapping[int, int]) -> dict[int, int]:
        """Add a shape's nodes, and return the values that it writes, by slot."""
        placed, entry = list[int](), iter(entries)
        for node in shape.nodes:
            if node.op in (SLOT, INVARIANT):
                placed.append(values[node.number] if node.op is SLOT else node.number)
            else:
                placed.append(self._add(renumbered(node, placed)) if node.args else next(entry))
        return {slot: placed[index] for slot, index in shape.writes}

    def _entry(self, column: tuple[Node, ...]) -> int:
        """The constant or the scalar of the current iteration."""
        if column in self._entries:
            return self._entries[column]
        first, values = column[0], list[Any](entry.value for entry in column)
        if column.count(first) == len(column):
            position = self._inputs[first] if first.op is Op.INPUT else self._add(first)
        elif first.op is Op.CONST and (opposite := tuple(map(negated, column))) in self._entries:
            # The optimiser can then see that c*x - c*y is a difference of like terms.
            position = self._add(Node(Op.NEG, (self._entries[opposite],), None, first.kind))
        else:
            if first.op is Op.CONST:
                table = Node(Op.CONSTANTS, (), tuple(values), Kind.TABLE)
            else:
                table = Node(Op.SCALARS, (), tuple(map(self._places.__getitem__, values)), Kind.TABLE)
            position = self._add(Node(Op.LOOKUP, (self._add(table), self._counter), None, first.kind))
        self._entries[column] = position
        return position

    def _constant(self, value: int, kind: Kind) -> int:
        return self._add(Node(Op.CONST, (), Constant.of(value), kind))

    def _add(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1
