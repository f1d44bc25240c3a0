"""Finds the arithmetic that must keep its rounding, because it can land exactly on a singularity.

sqrt(x*x - y*y) is 0 where x equals y. With a fused multiply-add it is NaN half of the time.
"""

import dataclasses
from collections.abc import Container
from typing import NamedTuple

from alkajit.ir import Op, Program, Singularity
from alkajit.ir.loops import carried_sources, plain_sums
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


def must_keep_rounding_of_sums(program: Program) -> set[int]:
    """Like `must_keep_rounding`, but it stops at the values that no rounding takes across a boundary.

    So sqrt(a**2 + b**2) leaves the sums a and b free, and so does the root of a sum of squares.
    """
    nodes, ranges, sums = program.nodes, ranges_of(program), plain_sums(program)
    nonnegative: set[int] = set()  # even if multiplied out, unlike 1 - cos(x)
    harmless: set[int] = set()
    for position, (op, args, *_) in enumerate(nodes):
        operands = args[1:] if op is Op.SELECT else sums.get(position, args)
        is_square = op is Op.MUL and args[0] == args[1]
        if position in sums or (op in (Op.ADD, Op.MUL, Op.DIV, Op.SELECT) and not is_square):
            is_nonnegative = nonnegative.issuperset(operands)
        else:
            is_nonnegative = op is not Op.NEG and ranges[position].low >= 0
        if is_nonnegative:
            nonnegative.add(position)
        if is_nonnegative or (op in (Op.NEG, Op.SELECT) and harmless.issuperset(operands)):
            harmless.add(position)  # reversed bounds negate a sum
    # The pole of log(1 + x) counts no more than that of log(x).
    poles = {position for position, node in enumerate(nodes) if node.op is Op.LOG1P}
    return sensitivity(program, harmless, poles).no_reassociate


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


def sensitivity(program: Program, harmless: Container[int] = (), poles: Container[int] = ()) -> Sensitivity:
    """Find the nodes that feed a singularity, by a backward dataflow analysis run to a fixed point.

    The signs of the `harmless` nodes are taken not to depend on any rounding. The singularities of the
    `poles` count only if an infinity there is absorbed.
    """
    found, ranges, sources = Sensitivity(set(), set()), ranges_of(program), carried_sources(program)
    while True:  # each round goes back through one more iteration of the loops
        _mark_operands(program, ranges, harmless, poles, *found)
        size = sum(map(len, found))
        for marked in found:
            marked.update(*(sources[position] for position in sources.keys() & marked))
        if sum(map(len, found)) == size:
            return found


def _mark_operands(
    program: Program,
    ranges: Ranges,
    harmless: Container[int],
    poles: Container[int],
    value_matters: set[int],
    absorbed: set[int],
) -> None:
    sign_matters: set[int] = set()
    for position, node in reversed(list(enumerate(program.nodes))):
        op, args = node.op, node.args
        if position in sign_matters and op not in _POSITIVE and position not in harmless:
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
        if position in poles and position not in absorbed:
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
