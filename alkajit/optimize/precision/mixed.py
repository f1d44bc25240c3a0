"""The mixed-precision pass: decides which values of a float32 program are float64, and adds conversions.

Work on scalars and counters alone is float64 and is rounded once, as Python's numbers are beside a float32
array. So are arithmetic on integer arrays, the accumulators of loops, and the whole of a Product.
"""

import math
from collections.abc import Container, Sequence
from enum import IntEnum

import numpy as np

from alkajit.ir import Constant, Kind, Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.analysis.differences import beside_scalars
from alkajit.ir.analysis.reach import reached
from alkajit.optimize.rewriting import rewrite
from .accumulators import product_loops

_SCALINGS = (Op.MUL, Op.DIV, Op.MULADD)
# These round nothing, so each user gets them in its own precision.
_COPIED = (Op.CONST, Op.COUNTING_LIMIT, Op.TO_REAL, Op.NEG, Op.SELECT)
_READS = (Op.INPUT, Op.LOOKUP)
_RANGE = range(np.finfo(np.float32).minexp + 1, np.finfo(np.float32).maxexp + 1)  # of a normal magnitude
_MAX_RELATIVE_ERROR = 2.0**-17  # of a value's distance from a multiple of 1/2


class _Source(IntEnum):
    """The least exact kind of input that a value is computed from. Later members are less exact."""

    CONSTANTS = 0
    SCALARS = 1  # or counters
    INTEGERS = 2  # arrays of them, or scalars between which each point chooses
    ARRAYS = 3


def has_extreme_constant(program: Program, scalars: Container[int]) -> bool:
    """Whether arithmetic on arrays uses a constant outside the normal range of float32."""
    nodes, varies = program.nodes, dependences(program, lambda number: number not in scalars, 1)
    found = (
        nodes[arg].constant
        for node, mask in zip(nodes, varies, strict=True)
        if mask and node.op in (Op.ADD, Op.MUL, Op.DIV)
        for arg in node.args
    )
    return any(value and value.mantissa and value.magnitude not in _RANGE for value in found)


def loses_float32_precision(value: float) -> bool:
    """Whether float32 loses digits of a value's distance from a multiple of 1/2, where poles may lie."""
    if not 0 < abs(value) < 2.0**127:
        return False
    return abs(value - float(np.float32(value))) > _MAX_RELATIVE_ERROR * abs(math.remainder(value, 0.5))


def rounding_sensitive_inputs(program: Program) -> set[int]:
    """The inputs that a float32 operation uses directly as an operand whose rounding error it amplifies."""
    nodes = program.nodes
    operands = {arg for node in nodes if node.kind is Kind.REAL for arg in _sensitive_operands(node)}
    sizes = (nodes[nodes[arg].args[0]] if nodes[arg].op is Op.NEG else nodes[arg] for arg in operands)
    return {node.number for node in sizes if node.op is Op.INPUT}


def _sensitive_operands(node: Node) -> Sequence[int]:
    """The operands whose rounding error a node amplifies: a special function's, or a base (1.000001**t)."""
    if node.op is Op.POW:
        return node.args[:1]
    return node.args if node.op.spec.expansion and len(node.args) > 1 else ()


def without_narrowing(program: Program) -> Program:
    """Remove the NARROW nodes, which mean nothing in float64."""
    operands = {at: node.args[0] for at, node in enumerate(program.nodes) if node.op is Op.NARROW}
    return rewrite(program, operands, lambda position, new: new[operands[position]])


def in_float64(program: Program) -> Program:
    """Make every value float64, and round only the outputs to float32."""
    return _typed(program, range(len(program.nodes)), ())


def in_mixed_precision(program: Program, scalars: Container[int], integers: Container[int]) -> Program:
    nodes = program.nodes
    imprecise = {
        position
        for position, node in enumerate(nodes)
        if any(loses_float32_precision(float(nodes[arg].constant or 0)) for arg in _sensitive_operands(node))
    }
    if not (scalars or integers or program.counters or imprecise):
        return program
    sources = _sources(program, scalars, integers)
    roots = product_loops(program) | {varying for _, varying in beside_scalars(program, scalars)}
    double = reached(roots, lambda at: () if nodes[at].op in (Op.NARROW, Op.TO_INT) else nodes[at].args)
    double |= _range_tests(program, double) | imprecise
    carrying: set[int] = set()
    unbounded: set[int] = set()  # the host does not check that float32 holds them
    in_loop = dependences(program, lambda _: 0, 0)
    for position, (op, args, *_) in enumerate(nodes):
        is_call = op.spec.is_call and op is not Op.FMOD
        is_exact = sources[position] <= (_Source.SCALARS if is_call else _Source.INTEGERS)
        if op is Op.CARRIED or (op not in (Op.LOOP, Op.NARROW) and not carrying.isdisjoint(args)):
            carrying.add(position)
        if op is Op.NARROW and not is_exact:
            continue
        is_scaled = op in (Op.NEG, Op.SELECT, *_SCALINGS) and not unbounded.isdisjoint(args)
        if is_exact or is_scaled or position in carrying or op in (Op.LOOP, Op.RESULT):
            double.add(position)
            can_grow = (is_call or op in _SCALINGS) and not _is_reciprocal(program, position)
            if (in_loop[position] and can_grow) or op is Op.RESULT or not unbounded.isdisjoint(args):
                unbounded.add(position)
    # A float64 division is slow, and float32 gives 1/k to within two roundings.
    copied = {at for at, node in enumerate(nodes) if node.op in _COPIED}
    copied |= {at for at, mask in enumerate(in_loop) if mask and _is_reciprocal(program, at)}
    return _typed(program, double, copied - carrying - unbounded)


def _range_tests(program: Program, double: Container[int]) -> set[int]:
    """The tests of a magnitude against a constant, for loops' results and the `double` values."""
    nodes, found = program.nodes, set[int]()
    for position, node in enumerate(nodes if program.counters else ()):
        if node.op is Op.BELOW and any(nodes[arg].op is Op.CONST for arg in node.args):
            for size in (arg for arg in node.args if nodes[arg].op is Op.ABS):
                if (value := nodes[size].args[0]) in double or nodes[value].op is Op.RESULT:
                    found |= {position, size}
    return found


def _is_reciprocal(program: Program, position: int) -> bool:
    op, args, *_ = program.nodes[position]
    return op is Op.DIV and program.nodes[args[0]].constant == Constant.of(1)


def _sources(program: Program, scalars: Container[int], integers: Container[int]) -> list[_Source]:
    sources: list[_Source] = []
    for node in program.nodes:
        source = max(map(sources.__getitem__, node.args), default=_Source.CONSTANTS)
        if node.op is Op.INPUT:
            source = _Source.INTEGERS if node.number in integers else _Source.ARRAYS
            source = _Source.SCALARS if node.number in scalars else source
        elif node.op is Op.COUNTER:
            source = _Source.SCALARS
        elif node.op is Op.SELECT:
            chosen = max(sources[arg] for arg in node.args[1:])
            source = min(source, _Source.INTEGERS) if _Source.CONSTANTS < chosen < _Source.ARRAYS else source
        sources.append(source)
    return sources


def _typed(program: Program, double: Container[int], copied: Container[int]) -> Program:
    """Make the `double` nodes float64, clone the `copied` ones per precision used, and add conversions."""
    nodes = program.nodes
    wanted: list[set[Kind]] = [set() for _ in nodes]
    for output in program.outputs:
        wanted[output].add(Kind.REAL)

    def precisions(position: int) -> list[Kind]:
        node = nodes[position]
        if node.op is Op.NARROW or (node.kind is Kind.REAL and position in copied):
            return [kind for kind in (Kind.REAL, Kind.DOUBLE) if kind in wanted[position]]
        is_double = Kind.DOUBLE in wanted[position] if node.op in _READS else position in double
        return [Kind.DOUBLE if is_double else Kind.REAL]

    for position in reversed(range(len(nodes))):
        for arg in nodes[position].args:
            wanted[arg].update(precisions(position))

    new: list[Node] = []
    moved: dict[tuple[int, Kind], int] = {}

    def add(position: int, kinds: Sequence[Kind], node: Node) -> None:
        moved.update({(position, kind): len(new) for kind in kinds})
        new.append(node)

    for position, node in enumerate(nodes):
        if node.op is Op.NARROW:
            moved.update({(position, kind): moved[node.args[0], kind] for kind in wanted[position]})
            continue
        for kind in (own := precisions(position)):
            typed = node._replace(args=tuple([moved[arg, kind] for arg in node.args]))
            if node.kind is Kind.REAL:
                add(position, [kind], typed._replace(kind=kind))
            else:
                add(position, [Kind.REAL, Kind.DOUBLE], typed)
        for kind in wanted[position].difference(own) if node.kind is Kind.REAL else ():
            add(position, [kind], Node(Op.CONVERT, (len(new) - 1,), None, kind))
    return program.with_nodes(new, [moved[output, Kind.REAL] for output in program.outputs])
