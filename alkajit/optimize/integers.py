"""Finds the arithmetic on integers, and how large its inputs may be before float64 rounds it."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._limits import TERMS
from ..ir import Kind, Node, Op, Program

# The inputs that are integers, each with the bits of its largest size.
Integers = tuple[tuple[int, int], ...]

EXACT_BITS = 53
COUNTER_BITS = TERMS.most.bit_length()
_CONSTANT_BITS = 65  # a larger one stands for a float, such as a mass in kilograms
_LARGEST_DEGREE = 64
_CHOICES = (Op.NEG, Op.ABS, Op.FENCE, Op.MIN, Op.MAX, Op.FLOOR, Op.CEIL)
REMAINDERS, ROUNDINGS, FUSED = (Op.MOD, Op.FMOD), (Op.FLOOR, Op.CEIL), (Op.MULADD, Op.FMA)


class Growth(NamedTuple):
    """A bound on a polynomial in values of b bits: it has at most `bits + degree * b`."""

    bits: float
    degree: int

    def times(self, other: "Growth") -> "Growth":
        return Growth(self.bits + other.bits, self.degree + other.degree)

    def plus(self, other: "Growth") -> "Growth":
        low, high = sorted((self.bits, other.bits))
        return Growth(high + math.log2(1 + 2 ** (low - high)), max(self.degree, other.degree))

    def either(self, other: "Growth") -> "Growth":
        return Growth(max(self.bits, other.bits), max(self.degree, other.degree))


def growths(program: Program, integers: Collection[int]) -> dict[int, Growth]:
    """By position, of the nodes that are integers where these inputs are."""
    nodes, found = program.nodes, dict[int, Growth]()
    for position, node in enumerate(nodes):
        if node.kind is not Kind.REAL:
            continue
        read = nodes[node.args[0]] if node.op is Op.LOOKUP else node
        if node.op is Op.TO_REAL or (read.op is Op.INPUT and read.number in integers):
            found[position] = Growth(0, 1)
        elif node.constant is not None:
            if node.constant.is_whole and node.constant.magnitude <= _CONSTANT_BITS:
                found[position] = Growth(math.log2(max(abs(int(node.constant)), 1)), 0)
            elif math.isnan(node.constant):  # as outside a table
                found[position] = Growth(0, 0)
        elif (operands := integer_operands(program, node)) and all(map(found.__contains__, operands)):
            found[position] = _grown(program, node, [found[operand] for operand in operands])
    return found


def integer_nodes(program: Program, integers: Integers) -> set[int]:
    return set(growths(program, dict(integers)))


def integer_operands(program: Program, node: Node) -> tuple[int, ...]:
    """Those that make it an integer if they are. None do for most operations."""
    op, args = node.op, node.args
    if op in ROUNDINGS and (inner := program.nodes[args[0]]).op is Op.DIV:
        return inner.args
    if op is Op.POW:
        exponent = program.nodes[args[1]].constant
        return args[:1] if exponent and exponent.is_whole and 0 < float(exponent) <= _LARGEST_DEGREE else ()
    if op is Op.SELECT:
        return args[1:]
    return args if op in (Op.ADD, Op.MUL, *_CHOICES, *REMAINDERS, *FUSED) else ()


def largest_exact_input(program: Program, integers: Collection[int]) -> float:
    """Below this size of these inputs, plain arithmetic on them is exact."""
    return math.pow(2, exact_input_bits(program, growths(program, integers)))


def exact_input_bits(program: Program, found: Mapping[int, Growth]) -> float:
    """The most that inputs may have, for float64 to hold the values at these positions."""
    most: float = EXACT_BITS
    for position, (bits, degree) in found.items():
        if bits > EXACT_BITS and program.nodes[position].op is not Op.CONST:
            return -math.inf
        most = min(most, (EXACT_BITS - bits) / degree) if degree else most
    return most


def _grown(program: Program, node: Node, operands: list[Growth]) -> Growth:
    a, b = operands[0], operands[-1]
    if node.op is Op.POW:
        degree = int(program.nodes[node.args[1]].constant or 0)
        return Growth(a.bits * degree, a.degree * degree)
    if node.op in FUSED:
        return a.times(operands[1]).plus(b)
    if node.op in REMAINDERS:
        return b
    return a.plus(b) if node.op is Op.ADD else a.times(b) if node.op is Op.MUL else a.either(b)
