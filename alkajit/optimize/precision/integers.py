"""Finds the arithmetic on integers, and how large its inputs may be before float64 rounds it."""

from collections.abc import Collection, Mapping

import numpy as np

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.error_bounds import Floats
from alkajit.ir.constants import FLOAT64_BITS, MAX_DEGREE, MAX_INTEGER
from alkajit.ir.loops import plain_sums
from alkajit.support.limits import TERMS

# The inputs that are integers, each with the bits of its largest size.
Integers = tuple[tuple[int, int], ...]

COMPARISONS = (Op.LT, Op.LE, Op.EQ)
COUNTER_BITS = TERMS.most.bit_length()
REMAINDERS, ROUNDINGS, FUSED = (Op.MOD, Op.FMOD), (Op.FLOOR, Op.CEIL), (Op.MULADD, Op.FMA)
# These give an integer if, and here only if, all their operands are integers.
_CLOSED = frozenset({Op.ADD, Op.MUL, Op.NEG, Op.ABS, Op.FENCE, Op.MIN, Op.MAX, Op.FMOD, *FUSED})
_INPUT_SIZES: Floats = np.exp2(np.arange(65, dtype=np.float64))
_ONES: Floats = np.ones_like(_INPUT_SIZES)


def size_bounds(program: Program, integers: Collection[int]) -> dict[int, Floats]:
    """Map each integer-valued node to bounds on its magnitude: entry b holds if inputs have b bits."""
    found: dict[int, Floats] = {}
    with np.errstate(over="ignore"):
        for position, operands in _integer_arithmetic(program, integers).items():
            node = program.nodes[position]
            if operands:
                found[position] = _bound(program, node, [found[operand] for operand in operands])
            elif node.constant is not None:
                size = abs(float(node.constant))
                found[position] = _ONES * size if size > 1 else _ONES
            else:
                found[position] = _INPUT_SIZES
    return found


def integer_nodes(program: Program, integers: Integers) -> set[int]:
    return set(_integer_arithmetic(program, dict(integers)))


def integer_nodes_and_sums(program: Program, integers: Integers) -> set[int]:
    """The `integer_nodes`, the results of the loops that add them up, and the arithmetic on those."""
    found, sums = integer_nodes(program, integers), plain_sums(program)
    first = min(
        (at for at, operands in sums.items() if found.issuperset(operands)), default=len(program.nodes)
    )
    for position, node in enumerate(program.nodes[first:], first):
        operands = sums.get(position) or integer_operands(program, node)
        if node.kind is Kind.REAL and operands and found.issuperset(operands):
            found.add(position)
    return found


def _integer_arithmetic(program: Program, integers: Collection[int]) -> dict[int, tuple[int, ...]]:
    """Map each integer-valued node to the integers that it is computed from, in the order of the nodes."""
    nodes, found, real = program.nodes, dict[int, tuple[int, ...]](), Kind.REAL
    leaves = {at for at in program.positions(Op.INPUT) if nodes[at].number in integers}
    leaves.update([at for at in program.positions(Op.LOOKUP) if nodes[at].args[0] in leaves])
    leaves.update(program.positions(Op.TO_REAL))
    leaves.update(at for at in program.positions(Op.FLOOR) if is_integer_total(program, nodes[at]))
    for position in program.positions(Op.CONST):
        # NaN stands for an entry outside a table.
        value = nodes[position].constant
        if value and (abs(float(value)) <= MAX_INTEGER if value.is_integer else value.is_nan):
            leaves.add(position)
    for position, node in enumerate(nodes):
        if node.kind is not real:
            continue
        if position in leaves:
            found[position] = ()
        elif node.args and (node.args[-1] in found or node.op in ROUNDINGS):
            operands = integer_operands(program, node)
            if operands and all(map(found.__contains__, operands)):
                found[position] = operands
    return found


def is_integer_total(program: Program, node: Node) -> bool:
    """Whether a node is floor(a loop's result), which marks the high or low word of an integer Sum."""
    return node.op is Op.FLOOR and program.nodes[node.args[0]].op is Op.RESULT


def is_parity(program: Program, node: Node) -> bool:
    """Whether a node is a power of -1."""
    return node.op is Op.POW and program.nodes[node.args[0]].constant == Constant.of(-1)


def is_modular_power(program: Program, node: Node) -> bool:
    """Whether a node is Mod(a**n, m) with a variable n."""
    power = program.nodes[node.args[0]] if node.op is Op.MOD else node
    return node.op is Op.MOD and power.op is Op.POW and program.nodes[power.args[1]].constant is None


def integer_operands(program: Program, node: Node) -> tuple[int, ...]:
    """The operands which, if all are integers, make the node an integer; or () if there is no such rule."""
    op, args = node.op, node.args
    if op in _CLOSED:
        return args
    if is_integer_total(program, node):
        return ()
    if is_parity(program, node):
        return args[1:]
    if is_modular_power(program, node):
        return *program.nodes[args[0]].args, args[1]
    if op in ROUNDINGS and (inner := program.nodes[args[0]]).op is Op.DIV:
        return inner.args
    if op is Op.POW:
        exponent = program.nodes[args[1]].constant
        return args[:1] if exponent and exponent.is_integer and 0 < float(exponent) <= MAX_DEGREE else ()
    if op is Op.SELECT:
        return args[1:]
    return args if op is Op.MOD or op in ROUNDINGS else ()


def largest_exact_input(program: Program, integers: Collection[int]) -> float:
    """The magnitude of the integer inputs below which plain float64 arithmetic on them is exact."""
    bits = exact_input_bits(program, size_bounds(program, integers))
    return float(2**bits) if bits >= 0 else 0


def exact_input_bits(program: Program, bounds: Mapping[int, Floats]) -> int:
    """The most bits that inputs may have for every node in `bounds` to be exact in float64, or -1."""
    largest = _INPUT_SIZES
    for position, bound in bounds.items():
        if is_modular_power(program, program.nodes[position]):
            return -1
        constant = program.nodes[position].constant
        largest = largest if constant and constant.bits <= FLOAT64_BITS else np.maximum(largest, bound)
    return int((largest < 2**FLOAT64_BITS).sum()) - 1


def _bound(program: Program, node: Node, operands: list[Floats]) -> Floats:
    a, b = operands[0], operands[-1]
    if is_parity(program, node):
        return _ONES
    if node.op is Op.POW:
        return a ** float(program.nodes[node.args[1]].constant or 0)
    if node.op in FUSED:
        return a * operands[1] + b
    if node.op in REMAINDERS:
        return b
    return a + b if node.op is Op.ADD else a * b if node.op is Op.MUL else np.maximum(a, b)
