"""Thread coarsening: interleaves the work of several points, so that each constant is fetched once."""

import dataclasses
from collections.abc import Container

from alkajit.ir import Node, Op, Program

_MAX_LIVE_VALUES = 24  # for one point
_LENGTHS = range(512, 4096)  # in nodes


def suits_interleaving(program: Program) -> bool:
    """Whether `interleave` pays: the program has cheap operations, many constants and few live values."""
    nodes = program.nodes
    return (
        len(nodes) in _LENGTHS
        and len(nodes) <= 4 * sum(node.op is Op.CONST for node in nodes)
        and all(node.op.spec.cost <= 1 for node in nodes)
        and program.max_live_values <= _MAX_LIVE_VALUES
    )


def interleave(program: Program, arrays: Container[int], points: int) -> Program:
    """Build one program that computes `points` points of a loop-free one, alternating their operations.

    Input or output n of point k becomes number n * points + k. Only the inputs in `arrays` vary by point.
    """
    nodes: list[Node] = []
    copies: list[list[int]] = []  # by position and point
    for node in program.nodes:
        is_input = node.op is Op.INPUT
        differs = node.number in arrays if is_input else any(copies[a][0] != copies[a][-1] for a in node.args)
        copies.append([len(nodes) + point * differs for point in range(points)])
        for point in range(points if differs else 1):
            value = node.number * points + point if is_input else node.value
            nodes.append(Node(node.op, tuple([copies[arg][point] for arg in node.args]), value, node.kind))
    outputs = tuple(position for output in program.outputs for position in copies[output])
    nonnegative = frozenset(n * points + point for n in program.nonnegative_inputs for point in range(points))
    n_inputs = program.n_inputs * points
    return dataclasses.replace(
        program, nodes=tuple(nodes), outputs=outputs, n_inputs=n_inputs, nonnegative_inputs=nonnegative
    )
