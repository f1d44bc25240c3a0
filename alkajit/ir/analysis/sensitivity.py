"""Finds the arithmetic that must keep its rounding, because it can land exactly on a singularity.

sqrt(x*x - y*y) is 0 where x equals y. With a fused multiply-add it is NaN half of the time.
"""

import dataclasses
from collections.abc import Container, Iterable, Set
from typing import NamedTuple

from alkajit.ir import Constant, Node, Op, Program, Singularity
from alkajit.ir.loops import carried_sources, plain_sums
from alkajit.ir.program import MathFlag, once_per_program
from .ranges import NONNEGATIVE, Ranges
from .reach import needed_by

# Whether these are negative, zero or positive follows from their operands' signs, however they round.
_SIGN_FOLLOWS = (Op.NEG, Op.ABS, Op.MUL, Op.DIV, Op.SQRT, Op.FENCE, Op.CONVERT)
_POSITIVE = (Op.EXP, Op.EXP2, Op.COSH)


class Sensitivity(NamedTuple):
    """The positions of the nodes whose rounding, or whose infinite values, a rewrite must preserve."""

    no_reassociate: Set[int]  # these must keep their rounding
    absorbed: Set[int]  # an infinity here can still end in a finite output, as in exp(-1/0)


@once_per_program
def ranges_of(program: Program) -> Ranges:
    return Ranges(program.nodes.__getitem__, dict.fromkeys(program.nonnegative_inputs, NONNEGATIVE))


def must_keep_rounding(program: Program) -> Set[int]:
    return sensitivity(program).no_reassociate


def must_keep_rounding_of_sums(program: Program) -> Set[int]:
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
    return _sensitivity(program, harmless, set(program.positions(Op.LOG1P))).no_reassociate


def may_approximate(program: Program) -> set[int]:
    """Find the nodes for which a target may take the hardware's approximation. So floor(6 / 3) stays 2."""
    if program.is_approximate:
        return set(range(len(program.nodes))).difference(must_keep_rounding(program))
    flag = MathFlag.APPROXIMATE
    return {position for position, node in enumerate(program.nodes) if node.value is flag}


def mark_approximations(program: Program) -> Program:
    """Flag each node that may be approximate, so that it keeps that choice in a part of the program."""
    if not program.is_approximate:
        return program
    nodes = list(program.nodes)
    for position in may_approximate(program):
        if (op := nodes[position].op).spec.is_function and op is not Op.ADD:
            nodes[position] = nodes[position]._replace(value=MathFlag.APPROXIMATE)
    return dataclasses.replace(program, nodes=tuple(nodes), is_approximate=False)


@once_per_program
def sensitivity(program: Program) -> Sensitivity:
    """Find the nodes that feed a singularity, by working backwards from each one."""
    return _sensitivity(program, (), ())


def _sensitivity(program: Program, harmless: Container[int], poles: Container[int]) -> Sensitivity:
    """The signs of the `harmless` nodes are taken not to depend on any rounding.

    The singularities of the `poles` count only if an infinity there is absorbed.
    """
    nodes, by_op = program.nodes, program.by_op
    absorbing = [
        arg for op in by_op if op.spec.finite_at_infinity for at in by_op[op] for arg in nodes[at].args
    ]
    absorbed = _with_sources(program, absorbing + [nodes[at].args[1] for at in program.positions(Op.DIV)])
    value_matters: list[int] = []
    sign_matters: list[int] = []
    for op, positions in by_op.items():
        for index, singularity in enumerate(op.spec.singularities):
            if singularity is None:
                continue
            found = value_matters if singularity is Singularity.OTHER else sign_matters
            is_pole, is_power = singularity is Singularity.POLE, op is Op.POW
            for position in positions:
                if position not in absorbed and (is_pole or position in poles):
                    continue
                if not (is_power and _is_positive_integer(program, nodes[position].args[1])):
                    found.append(nodes[position].args[index])
    seen: set[int] = set()
    for position in sign_matters:
        op, args = nodes[position].op, nodes[position].args
        if position in seen or op in _POSITIVE or position in harmless or _avoids_zero(program, position):
            continue
        seen.add(position)
        if op is Op.ABS and nodes[args[0]].op is Op.DIV:
            sign_matters.append(nodes[args[0]].args[0])  # a divisor can only make it infinite
        elif op in _SIGN_FOLLOWS:
            sign_matters += args
        elif op is Op.ADD and all(ranges_of(program)[arg].low >= 0 for arg in args):
            is_positive = ranges_of(program)[position].low > 0  # as 1 + x**2 is, however x is rounded
            sign_matters += [arg for arg in args if not (is_positive and _is_square_or_call(nodes[arg]))]
        elif op is Op.POW:
            sign_matters.append(args[0])
        else:
            value_matters.append(position)
    return Sensitivity(_with_sources(program, value_matters), absorbed)


def _with_sources(program: Program, roots: Iterable[int]) -> set[int]:
    """The roots and all that they depend on, in earlier iterations of loops too."""
    found = needed_by(program, roots)
    sources = carried_sources(program) if found and program.counters else {}
    while earlier := [at for carried in sources.keys() & found for at in sources.pop(carried)]:
        found |= needed_by(program, earlier)
    return found


def _avoids_zero(program: Program, position: int) -> bool:
    """Whether a node is `x if 0 < abs(x) else 1` with a BELOW, by which a value near 0 serves as well."""
    nodes = program.nodes
    if nodes[position].op is not Op.SELECT:
        return False
    test, value, other = nodes[position].args
    if nodes[test].op is not Op.BELOW or nodes[other].constant != Constant.of(1):
        return False
    zero, size = (nodes[arg] for arg in nodes[test].args)
    return zero.constant == Constant.of(0) and size.op is Op.ABS and size.args[0] == value


def _is_square_or_call(node: Node) -> bool:
    return node.args[0] == node.args[1] if node.op is Op.MUL else node.op.spec.is_call


def _is_positive_integer(program: Program, position: int) -> bool:
    constant = program.nodes[position].constant
    return constant is not None and float(constant) > 0 and float(constant).is_integer()
