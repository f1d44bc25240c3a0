"""Finds the arithmetic that must keep its rounding, because it can land exactly on a singularity.

sqrt(x*x - y*y) is 0 where x equals y. With a fused multiply-add it is NaN half of the time.
"""

import dataclasses
from typing import NamedTuple

from alkajit.ir import Op, Program, Singularity
from alkajit.ir.loops import carried_sources
from alkajit.ir.program import MathFlag
from .ranges import NONNEGATIVE, Ranges

# Whether these are negative, zero or positive follows from their operands' signs, however they round.
_SIGN_FOLLOWS = (Op.NEG, Op.ABS, Op.MUL, Op.DIV, Op.SQRT, Op.FENCE, Op.CONVERT)
_POSITIVE = (Op.EXP, Op.EXP2, Op.COSH)


class Sensitivity(NamedTuple):
    """The positions of the nodes whose rounding, or whose infinite values, a rewrite must preserve."""

    no_reassociate: set[int]  # these must keep their rounding
    absorbed: set[int]  # an infinity here can still end in a finite output, as in exp(-1/0)


def ranges_of(program: Program) -> Ranges:
    return Ranges(program.nodes.__getitem__, dict.fromkeys(program.nonnegative_inputs, NONNEGATIVE))


def must_keep_rounding(program: Program) -> set[int]:
    return sensitivity(program).no_reassociate


def may_approximate(program: Program) -> set[int]:
    """Find the nodes for which a target may take the hardware's approximation. So floor(6 / 3) stays 2."""
    if program.is_approximate:
        return set(range(len(program.nodes))) - must_keep_rounding(program)
    return {position for position, node in enumerate(program.nodes) if node.value is MathFlag.APPROXIMATE}


def mark_approximations(program: Program) -> Program:
    """Flag each node that may be approximate, so that it keeps that choice in a part of the program."""
    if not program.is_approximate:
        return program
    nodes = list(program.nodes)
    for position in may_approximate(program):
        if (op := nodes[position].op).spec.is_function and op is not Op.ADD:
            nodes[position] = nodes[position]._replace(value=MathFlag.APPROXIMATE)
    return dataclasses.replace(program, nodes=tuple(nodes), is_approximate=False)


def sensitivity(program: Program) -> Sensitivity:
    """Find the nodes that feed a singularity, by a backward dataflow analysis run to a fixed point."""
    found, ranges, sources = Sensitivity(set(), set()), ranges_of(program), carried_sources(program)
    while True:  # each round goes back through one more iteration of the loops
        _mark_operands(program, ranges, *found)
        size = sum(map(len, found))
        for marked in found:
            marked.update(*(sources[position] for position in sources.keys() & marked))
        if sum(map(len, found)) == size:
            return found


def _mark_operands(program: Program, ranges: Ranges, value_matters: set[int], absorbed: set[int]) -> None:
    sign_matters: set[int] = set()
    for position, node in reversed(list(enumerate(program.nodes))):
        op, args = node.op, node.args
        if position in sign_matters and op not in _POSITIVE:
            cannot_cancel = op is Op.ADD and all(ranges[arg].low >= 0 for arg in args)
            if op in _SIGN_FOLLOWS or cannot_cancel:
                sign_matters.update(args)
            elif op is Op.POW:
                sign_matters.add(args[0])
            else:
                value_matters.add(position)
        if position in value_matters:
            value_matters.update(args)
        if position in absorbed or op.spec.finite_at_infinity:
            absorbed.update(args)
        elif op is Op.DIV:
            absorbed.add(args[1])
        if op is Op.POW and _is_positive_integer(program, args[1]):
            continue
        for arg, singularity in zip(args, op.spec.singularities, strict=False):
            if singularity is Singularity.OTHER:
                value_matters.add(arg)
            elif singularity is Singularity.ZERO or (
                singularity is Singularity.POLE and position in absorbed
            ):
                sign_matters.add(arg)


def _is_positive_integer(program: Program, position: int) -> bool:
    constant = program.nodes[position].constant
    return constant is not None and float(constant) > 0 and float(constant).is_integer()
