"""Joins optimised programs into one, in which each computes exactly what it would alone."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.sensitivity import mark_approximations
from alkajit.ir.checkpoints import Phase, checkpoint


class Output(NamedTuple):
    """An output of one of the programs, both by number."""

    program: int
    number: int


# By input number, what a program reads: an input of the joined program, or an earlier program's output.
InputSources = Mapping[int, int | Output]


def join(programs: Sequence[Program], wirings: Sequence[InputSources], outputs: Sequence[Output]) -> Program:
    """Concatenate the programs, and drop what `outputs` do not need. No operation changes or is shared."""
    nodes: list[Node] = []
    leaves: dict[Node, int] = {}
    found: list[list[int]] = []  # by program, the positions of its outputs
    counters = itertools.count()

    def add(node: Node) -> int:
        if node.op in (Op.INPUT, Op.CONST) and leaves.setdefault(node, len(nodes)) < len(nodes):
            return leaves[node]
        nodes.append(node)
        return len(nodes) - 1

    def forward(source: Output, kind: Kind) -> int:
        """Add the value that storing an output and loading it again would give."""
        position = found[source.program][source.number]
        if nodes[position].kind is Kind.BOOL:
            one, zero = (add(Node(Op.CONST, (), Constant.of(value))) for value in (1, 0))
            position = add(Node(Op.SELECT, (position, one, zero)))
        position = add(Node(Op.FENCE, (position,)))  # or a constant would be folded into its readers
        return position if kind is Kind.REAL else add(Node(Op.CONVERT, (position,), None, kind))

    for program, wiring in zip(map(mark_approximations, programs), wirings, strict=True):
        moved: list[int] = []
        for position, (op, args, value, kind) in enumerate(program.nodes):
            if op is Op.INPUT:
                if isinstance(source := wiring[program.nodes[position].number], Output):
                    moved.append(forward(source, kind))
                    continue
                value = source
            elif op is Op.COUNTER:
                value = next(counters)
            moved.append(add(Node(op, tuple([moved[arg] for arg in args]), value, kind)))
        found.append([moved[output] for output in program.outputs])
    n_inputs = 1 + max((node.number for node in leaves if node.op is Op.INPUT), default=-1)
    positions = [found[program][number] for program, number in outputs]
    forwarded_values = sum(isinstance(source, Output) for wiring in wirings for source in wiring.values())
    joined = Program((), (), n_inputs, frozenset(), forwarded_values=forwarded_values).with_nodes(
        nodes, positions
    )
    return checkpoint(joined, Phase.MIXED, "joining")


def constant_operands(program: Program) -> dict[Op, set[tuple[Constant | None, ...]]]:
    """For each operation that has an expansion, the distinct lists of constants among its operands."""
    found = defaultdict(set)
    for node in program.nodes:
        if node.op.spec.expansion:
            found[node.op].add(tuple(program.nodes[arg].constant for arg in node.args))
    return dict(found)
