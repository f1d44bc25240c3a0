"""Differentiates by a whole table: each read of it gives one term, the entry's position and its adjoint.

A read in a loop gives a term for each iteration. So the loop's counter becomes an input, and the program is
differentiated by the read of that iteration alone. In a Sum that takes only a copy of the loop's body. Any
other loop, such as a Product, runs again for each of its iterations.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from alkajit.ir import Builder, Kind, Node, Op, Program, Term
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.reach import needed_by
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.ir.loops import Loop, loops_of
from alkajit.ir.routine import Scatter, Source
from .linearization import Linearization
from .partials import EdgePartial

Nest = tuple[int, ...]  # the positions of nested loops, outermost first


class TableResult(NamedTuple):
    """A result that has an entry for each of a table's."""

    argument: int
    rank: int
    # For each part of an entry, two outputs. It is the sum of the first's derivative by the real part of the
    # table's entry, and the second's by the imaginary part.
    outputs: Sequence[Sequence[int]]


def scatters_of(program: Program, sources: Sequence[Source], results: Sequence[TableResult]) -> list[Scatter]:
    """Find the terms of these results, by loop nest. The program must have its custom derivatives."""
    nodes, masks, loops = program.nodes, dependences(program, lambda _: 0, 0), loops_of(program)

    def nest_of(position: int) -> Nest:
        inner = next((at for at, loop in loops.items() if masks[loop.counter] & masks[position]), None)
        nest = []
        while inner is not None:
            nest.append(inner)
            inner = next((at for at, loop in loops.items() if masks[loop.counter] & masks[nest[-1]]), None)
        return tuple(reversed(nest))

    tables, reads = {result.argument for result in results}, dict[Nest, dict[int, Source]]()
    for position in program.positions(Op.INPUT, Op.LOOKUP):
        node = nodes[position]
        origin = nodes[node.args[0]] if node.args else node
        if node.kind is Kind.REAL and origin.op is Op.INPUT and sources[origin.number].argument in tables:
            reads.setdefault(nest_of(position), {})[position] = sources[origin.number]
    nests = {position: nest_of(position) for position in loops}
    found = (_Iteration(program, masks, nests, nest, own, results).scatter() for nest, own in reads.items())
    return [scatter for scatter in found if scatter]


class _Iteration:
    """A copy of a program in which the `reads` vary, but only in the iteration of `nest` that inputs name."""

    def __init__(
        self,
        program: Program,
        masks: Sequence[int],
        nests: dict[int, Nest],
        nest: Nest,
        reads: dict[int, Source],
        results: Sequence[TableResult],
    ) -> None:
        self._program, self._nest, self._reads, self._results = program, nest, reads, results
        self._builder, numbers = Builder(), itertools.count(program.n_inputs)
        self._extents = [[self._input(next(numbers)) for _ in range(result.rank)] for result in results]
        self._counters = [self._input(next(numbers)) for _ in nest]
        self._variables = dict(zip(reads, numbers, strict=False))
        self._n_inputs = min(self._variables.values())
        loops = loops_of(program)
        self._loops = [loops[position] for position in nest]
        self._are_sums = [_only_adds(program, loop) for loop in self._loops]
        # The counters in each loop of the nest: its own, and those of the loops inside it.
        inside = [[at for at in loops if outer == at or outer in nests[at]] for outer in nest]
        bodies = [sum(masks[loops[at].counter] for at in group) for group in inside]
        # Each node's copies by depth. At depth d, the counters of the d outermost loops are inputs.
        self._copies: list[list[int]] = []
        self._unused_counters = program.unused_counters()
        for position, node in enumerate(program.nodes):
            self._copies.append(copies := [0] * (1 + sum(bool(masks[position] & body) for body in bodies)))
            for depth in reversed(range(len(copies))):
                copies[depth] = self._copy(position, node, depth).position

    def scatter(self) -> Scatter | None:
        is_running, trip_counts = Term(self._builder, self._builder.constant(1, Kind.BOOL)), []
        for depth, (loop, counter) in enumerate(zip(self._loops, self._counters, strict=True)):
            trip_counts.append(is_running.choose(self._at(loop.trip_count, depth).apply(Op.TO_REAL), 0))
            is_running = counter < trip_counts[-1]
        bins, wanted, first_bin = [], [], is_running.lift(0)
        for result, extents in zip(self._results, self._extents, strict=True):
            parts = len(result.outputs)
            for position, source in self._reads.items():
                for part, pair in enumerate(result.outputs if source.argument == result.argument else ()):
                    is_inside, entry = self._entry(position, extents)
                    bins.append(is_inside.choose(entry * parts + (first_bin + part), -1))
                    wanted.append((pair[source.imaginary], -1 - self._variables[position]))
            first_bin += functools.reduce(operator.mul, extents) * parts

        outputs = [self._at(output, 0) for output in self._program.outputs]
        linear = Linearization(
            [is_running, *trip_counts, *bins, *outputs],
            set(self._variables.values()),
            lambda read: [EdgePartial(-1 - read.node.number)],
        )
        rebuilt = iter(linear.outputs)
        is_running = next(rebuilt)
        trip_counts, bins, outputs = (
            list(itertools.islice(rebuilt, len(old))) for old in (trip_counts, bins, outputs)
        )
        adjoints = {n: linear.pull_back([(outputs[n], outputs[n].lift(1))]) for n in dict(wanted)}
        terms = [
            (bin, is_running.choose(adjoints[output][variable], 0))
            for bin, (output, variable) in zip(bins, wanted, strict=True)
            if variable in adjoints[output]
        ]
        if not terms:
            return None
        program = self._finish([pair[column] for column in (0, 1) for pair in terms])
        return Scatter(tuple([self._finish([count]) for count in trip_counts]), *self._staged(program))

    def _copy(self, position: int, node: Node, depth: int) -> Term:
        builder, counters = self._builder, [loop.counter for loop in self._loops]
        if position in counters[:depth]:
            return self._counters[counters.index(position)].apply(Op.TO_INT)
        if node.op is Op.COUNTER:
            return Term(builder, builder.counter(next(self._unused_counters) if depth else node.number))
        if node.op is Op.CARRIED and node.args[0] in counters[:depth]:
            return Term(builder, builder.constant(0))  # no derivative of a sum depends on it, nor any index
        copy = Term(builder, builder.copy(node, [self._at(arg, depth).position for arg in node.args]))
        if depth == len(counters):
            is_read = position in self._reads
            return _varying_as(copy, self._input(self._variables[position])) if is_read else copy
        loop, inner = self._loops[depth], self._nest[depth + 1 : depth + 2]
        if self._are_sums[depth]:
            if node.op is Op.RESULT and node.args == (self._nest[depth],):
                return _varying_as(copy, self._at(loop.next[node.number], depth + 1))
        elif (node.op is Op.RESULT and node.args == inner) if inner else position in self._reads:
            is_named = self._at(loop.counter, depth).apply(Op.TO_REAL).equals(self._counters[depth])
            return _varying_as(copy, is_named.choose(self._at(position, depth + 1), 0))
        return copy

    def _entry(self, position: int, extents: Sequence[Term]) -> tuple[Term, Term]:
        """Whether a read lies inside its table, and its entry's position in C order."""
        looked_up = (self._at(arg, len(self._nest)) for arg in self._program.nodes[position].args[1:])
        is_inside, entry = extents[0].lift(1, Kind.BOOL), None
        for fixed, extent in itertools.zip_longest(self._reads[position].entry, extents):
            if fixed is None:
                index = next(looked_up)
                index = (
                    index.apply(Op.TO_REAL) if index.node.kind is Kind.INT else index.structure(Op.FROM_INDEX)
                )
            else:
                index = extent + fixed if fixed < 0 else extent.lift(fixed)
            is_inside &= (index >= 0) & (index < extent)
            entry = index if entry is None else entry * extent + index
        assert entry
        return is_inside, entry

    def _staged(self, program: Program) -> tuple[tuple[Program, ...], Program]:
        """Move each loop that some counters do not affect to a stage, which runs before those start."""
        first = self._n_inputs - len(self._nest)
        masks = dependences(
            program, lambda number: 1 << number - first if number >= first else 0, len(self._nest)
        )
        depths = {at: masks[at].bit_length() for at in program.positions(Op.RESULT)}
        depths = {at: depth for at, depth in depths.items() if depth < len(self._nest)}
        needed, by_depth = needed_by(program, program.outputs, depths), list[list[int]]()
        for depth in reversed(range(len(self._nest))):
            by_depth.insert(0, [at for at in depths if depths[at] == depth and at in needed])
            needed |= needed_by(program, by_depth[0], {at for at in depths if depths[at] < depth})
        nodes, n_inputs, programs = list(program.nodes), self._n_inputs, []
        for outputs in by_depth:
            programs.append(program.with_nodes(nodes, outputs, n_inputs))
            for position in outputs:
                nodes[position], n_inputs = Node(Op.INPUT, (), n_inputs), n_inputs + 1
        programs.append(program.with_nodes(nodes, program.outputs, n_inputs))
        *stages, terms = (checkpoint(one, Phase.SOURCE, "staging a scatter") for one in programs)
        return tuple(stages), terms

    def _at(self, position: int, depth: int) -> Term:
        copies = self._copies[position]
        return Term(self._builder, copies[min(depth, len(copies) - 1)])

    def _input(self, number: int) -> Term:
        return Term(self._builder, self._builder.input(number))

    def _finish(self, outputs: Sequence[Term]) -> Program:
        positions = [output.position for output in outputs]
        return self._builder.finish(positions, self._n_inputs, self._program.nonnegative_inputs)


def _only_adds(program: Program, loop: Loop[int]) -> bool:
    """Whether every slot either adds up terms that no slot affects, or is a flag."""
    nodes, is_affected = program.nodes, list[bool]()
    for node in nodes:
        is_carried = node.op is Op.CARRIED and node.args == (loop.counter,)
        is_affected.append(is_carried or any(is_affected[arg] for arg in node.args))
    for slot, position in enumerate(loop.next):
        is_set = nodes[position].constant is not None  # a flag that every iteration sets
        while not is_set and (node := nodes[position]) != Node(Op.CARRIED, (loop.counter,), slot):
            affected = [arg for arg in node.args if is_affected[arg]]
            is_flag = node.op is Op.SELECT and nodes[node.args[1]].constant and position == loop.next[slot]
            if len(affected) != 1 or not (node.op is Op.ADD or (is_flag and node.args[2] in affected)):
                return False
            (position,) = affected
    return loop.condition is None


def _varying_as(value: Term, other: Term) -> Term:
    """A new node that equals `value`, and has the derivatives of `other`."""
    return value.apply(Op.FENCE).with_derivative([other], _one)


def _one(index: int, operands: Sequence[Term]) -> Term:
    return operands[index].lift(1)
