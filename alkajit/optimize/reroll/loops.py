"""Builds the loops that take the place of runs of steps."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.reach import reached
from alkajit.ir.loops import Loop
from alkajit.ir.program import renumbered
from alkajit.optimize.rewriting import post_order
from .shapes import INVARIANT, SLOT, Shape, Step


class Run(NamedTuple):
    """Consecutive steps, of which each iteration of a loop does `period`.

    Where those at one place in the period have several shapes, a table tells the iterations which to take.
    """

    steps: Sequence[Step]
    period: int = 1

    @property
    def phases(self) -> list[Sequence[Step]]:
        """The steps at each place in the period."""
        return [self.steps[start :: self.period] for start in range(self.period)]


def with_loops(program: Program, runs: Sequence[Run], places: Mapping[int, int] | None = None) -> Program:
    """Replace runs by loops. `places` maps a scalar input's number to its place in the argument buffer."""
    if not runs:
        return program
    nodes, numbers = list(program.nodes), program.unused_counters()
    moved, bodies = list(range(len(nodes))), dict[int, range]()
    for run in runs:
        start = len(nodes)
        loop, results = _LoopWriter(nodes, next(numbers), places or {}).write(run)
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
    """Appends one loop to a list of nodes. A `Builder` would merge the work of alternative shapes."""

    def __init__(self, nodes: list[Node], number: int, places: Mapping[int, int]) -> None:
        self._nodes, self._places = nodes, places
        self._counter = self._add(Node(Op.COUNTER, (), number, Kind.INT))
        self._columns: dict[tuple[Node, ...], int] = {}
        self._inputs = {node: at for at, node in enumerate(nodes) if node.op is Op.INPUT} if places else {}

    def write(self, run: Run) -> tuple[int, dict[int, int]]:
        """Return the position of the loop, and the RESULT that replaces each value that the run leaves."""
        values, last = dict[int, int](), dict[int, int]()  # by slot
        for step in run.steps:
            for slot, position in step.reads:
                if slot not in last:
                    values[slot] = position
            last.update(step.writes)
        kinds = {slot: self._nodes[position].kind for slot, position in last.items()}
        initial = [values[slot] if slot in values else self._constant(0, kinds[slot]) for slot in last]
        for index, slot in enumerate(last):
            values[slot] = self._add(Node(Op.CARRIED, (self._counter,), index, kinds[slot]))
        for steps in run.phases:
            values = self._phase(steps, values)
        count = self._constant(len(run.steps) // run.period, Kind.INT)
        operands = Loop(self._counter, count, initial, [values[slot] for slot in last]).operands
        loop = self._add(Node(Op.LOOP, operands, None, Kind.LOOP))
        results = (Node(Op.RESULT, (loop,), index, kinds[slot]) for index, slot in enumerate(last))
        return loop, dict(zip(last.values(), map(self._add, results), strict=True))

    def _phase(self, steps: Sequence[Step], values: dict[int, int]) -> dict[int, int]:
        """Add the code for one step of each iteration, and return the slots' values after it."""
        counts = Counter(step.shape for step in steps if step.shape)
        shapes = [shape for shape, _ in counts.most_common()]
        entries = self._entries(steps, shapes)
        cases = [values | self._code(shape, entries[shape], values) for shape in shapes]
        values = cases.pop()
        if cases:
            numbers = {shape: Node(Op.CONST, (), Constant.of(n)) for n, shape in enumerate(shapes)}
            chosen = self._column(tuple(numbers[step.shape] for step in steps if step.shape))
        while cases:
            case = cases.pop()
            is_it = self._add(Node(Op.BELOW, (chosen, self._constant(len(cases) + 1)), None, Kind.BOOL))
            for slot, value in case.items():
                if value != values[slot]:
                    kind = self._nodes[value].kind
                    values[slot] = self._add(Node(Op.SELECT, (is_it, value, values[slot]), None, kind))
        return values

    def _entries(self, steps: Sequence[Step], shapes: Sequence[Shape]) -> dict[Shape, list[int]]:
        """Add the look-ups of each shape's constants and scalars. Shapes share the tables."""
        tables: dict[object, list[Node]] = {}
        sources: dict[Shape, list[Any]] = {}  # a table's key, or an entry that never changes
        for shape in shapes:
            rows = [number for number, step in enumerate(steps) if step.shape is shape]
            keys, numbers = dict[tuple[Node, ...], object](), defaultdict[object, Any](itertools.count)
            columns = list(zip(*(steps[row].entries for row in rows), strict=True))
            for column in dict.fromkeys(columns):
                if column.count(first := column[0]) == len(column):
                    keys[column] = first
                    continue
                keys[column] = key = first.op, first.kind, next(numbers[first.op, first.kind])
                table = tables.setdefault(key, [first] * len(steps))
                for row, entry in zip(rows, column, strict=True):
                    table[row] = entry
            sources[shape] = [keys[column] for column in columns]
        found = {key: self._column(tuple(table)) for key, table in tables.items()}
        return {
            shape: [found[key] if key in found else self._leaf(key) for key in keys]
            for shape, keys in sources.items()
        }

    def _code(self, shape: Shape, entries: Sequence[int], values: Mapping[int, int]) -> dict[int, int]:
        """Add a shape's nodes, and return the values that it writes, by slot."""
        placed, entry = list[int](), iter(entries)
        for node in shape.nodes:
            if node.op in (SLOT, INVARIANT):
                placed.append(values[node.number] if node.op is SLOT else node.number)
            else:
                placed.append(self._add(renumbered(node, placed)) if node.args else next(entry))
        return {slot: placed[index] for slot, index in shape.writes}

    def _column(self, entries: tuple[Node, ...]) -> int:
        """The entry of the current iteration."""
        if (position := self._columns.get(entries)) is None:
            values: list[Any] = [entry.value for entry in entries]
            if entries[0].op is Op.CONST:
                table = Node(Op.CONSTANTS, (), tuple(values), Kind.TABLE)
            else:
                table = Node(Op.SCALARS, (), tuple(map(self._places.__getitem__, values)), Kind.TABLE)
            look_up = Node(Op.LOOKUP, (self._add(table), self._counter), None, entries[0].kind)
            position = self._columns[entries] = self._add(look_up)
        return position

    def _leaf(self, node: Node) -> int:
        return self._inputs[node] if node.op is Op.INPUT else self._add(node)

    def _constant(self, value: int, kind: Kind = Kind.REAL) -> int:
        return self._add(Node(Op.CONST, (), Constant.of(value), kind))

    def _add(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1
