"""Finds the values that may be subnormal though their inputs are ordinary: sums of decaying exponentials."""

from collections.abc import Iterable

from alkajit.ir import Op, Program
from .reach import needed_by

DECAYING_OPS = (Op.EXP, Op.EXP2, Op.ERFC)
_MAX_COMPARED = 8  # exponentials of one sum


def may_be_subnormal(program: Program) -> set[int]:
    """Find the exponentials, their multiples, and the sums of those.

    A sum that has both exp(a) and exp(-a), as a hyperbolic function does, is left out: one is at least 1.
    """
    nodes, calls = program.nodes, program.positions(*DECAYING_OPS)
    numbers = _signed_numbers(program, [nodes[at].args[0] for at in calls])
    # For each value found, some of the calls whose multiples it sums.
    terms = {at: {(nodes[at].op, numbers[nodes[at].args[0]])} for at in calls}
    for position in range(min(calls, default=len(nodes)), len(nodes)):
        op, args, *_ = nodes[position]
        if terms.keys().isdisjoint(args):
            continue
        found = [terms[arg] for arg in args if arg in terms]
        if op in (Op.NEG, Op.MUL) or (op is Op.DIV and args[0] in terms):
            terms[position] = found[0] if len(found) == 1 else set()
        elif op is Op.ADD and len(found) == 2:
            first, second = found
            if not any((call, -number) in second for call, number in first):
                terms[position] = first | second if len(first) + len(second) <= _MAX_COMPARED else first
    return set(terms)


def _signed_numbers(program: Program, roots: Iterable[int]) -> dict[int, int]:
    """Number the roots and their sources, so that values that differ only in sign get opposite numbers."""
    numbers, magnitudes = dict[int, int](), dict[object, int]()
    for position in sorted(needed_by(program, roots)):
        node = program.nodes[position]
        operands = [numbers[arg] for arg in node.args]
        if node.op is Op.NEG:
            numbers[position] = -operands[0]
            continue
        key: object = position
        is_negative = False
        if (constant := node.constant) is not None:
            key, is_negative = constant._replace(negative=False), bool(constant.negative)
        elif node.op in (Op.ADD, Op.MUL, Op.DIV):
            a, b = operands if node.op is Op.DIV else sorted(operands, key=abs)
            signs_differ = (a < 0) != (b < 0)
            key = node.op, abs(a), abs(b), node.op is Op.ADD and signs_differ
            is_negative = a < 0 if node.op is Op.ADD else signs_differ
        number = magnitudes.setdefault(key, len(magnitudes) + 1)
        numbers[position] = -number if is_negative else number
    return numbers
