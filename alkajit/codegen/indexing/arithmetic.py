"""Describes the indices of look-ups, and emits their single operations."""

import bisect
import functools
import math
import operator
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.llvm.operators import Number, with_slow_path
from alkajit.codegen.llvm.values import I64, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.lookups import Table
from alkajit.ir import Node, Op
from alkajit.ir.analysis.reach import reached
from alkajit.ir.constants import FLOAT64_BITS

MIN_LEAF_BITS = 9  # if leaves may have fewer, a fast path would mostly fail
_ADJUSTING = (Op.TO_INDEX, Op.CONVERT, Op.ADD, Op.MIN, Op.MAX)

Leaves = Mapping[int, Number]  # the values of TO_INDEX nodes, by position


class LookUp(NamedTuple):
    """A LOOKUP node whose indices are not yet emitted."""

    table: Table
    indices: Sequence[int]  # their positions
    precision: np.dtype[Any]

    @property
    def by_axis(self) -> list[tuple[int, tuple[Value, Value]]]:
        return list(zip(self.indices, self.table.axes, strict=True))


class Indices:
    """The nodes that compute some indices, each after its operands. The leaves are the TO_INDEX nodes."""

    def __init__(self, nodes: Sequence[Node], roots: Iterable[int]) -> None:
        self._all = nodes
        self._roots = list(roots)
        found = reached(self._roots, lambda at: () if nodes[at].op is Op.TO_INDEX else nodes[at].args)
        self.nodes = {at: nodes[at] for at in sorted(found)}
        self.leaves = [at for at, node in self.nodes.items() if node.op is Op.TO_INDEX]
        known = {at: constant_index(nodes[nodes[at].args[0]]) for at in self.leaves}
        self.constants = {at: value for at, value in known.items() if value is not None}

    @property
    def are_shared(self) -> bool:
        """Whether some unknown leaf serves several indices, as in a stencil but not in a plain gather."""
        return len(self._roots) > len(self.leaves) - len(self.constants)

    def follow_data(self, varying: Container[int]) -> bool:
        """Whether a varying leaf is rounded or looked up, as in an interpolation. No grid is likely then."""
        nodes = self._all
        found = reached(self.leaves, lambda at: nodes[at].args if nodes[at].op in _ADJUSTING else ())
        return any(nodes[at].op in (Op.FLOOR, Op.CEIL, Op.LOOKUP) for at in found if at in varying)

    def behind(self, roots: Iterable[int]) -> "Indices":
        """Keep only what these nodes need."""
        return Indices(self._all, roots)

    def form(self, roots: Iterable[int]) -> Hashable:
        """A key that is equal for indices that differ only in the values of their leaves."""
        numbers = {position: number for number, position in enumerate(self.nodes)}
        return *((op, *map(numbers.get, args)) for op, args, *_ in self.nodes.values()), *map(
            numbers.get, roots
        )

    def bounds(self, limits: Mapping[int, int]) -> dict[int, int]:
        """Bound each node's magnitude, up to 2**64, given the limits of the unknown leaves."""
        bounds: dict[int, int] = {}
        for position, (op, args, *_) in self.nodes.items():
            if op is Op.TO_INDEX:
                bounds[position] = abs(self.constants.get(position, limits[position]))
            else:
                combine = {Op.INDEX_ADD: operator.add, Op.INDEX_MUL: operator.mul}.get(op, max)
                bounds[position] = min(functools.reduce(combine, map(bounds.__getitem__, args)), 2**64)
        return bounds

    def leaf_bits(self, width: int) -> int:
        """The most bits that unknown leaves may have, so that `width` bits hold the sum of any two nodes."""

        def is_too_many(bits: int) -> bool:
            return bool(max(self.bounds(dict.fromkeys(self.leaves, 2**bits)).values()) >= 2 ** (width - 2))

        return bisect.bisect(range(width), False, key=is_too_many) - 1


def constant_index(real: Node) -> int | None:
    """The value of a real that is a constant and a valid index."""
    constant = real.constant
    return int(constant) if constant and constant.is_integer and constant.magnitude <= FLOAT64_BITS else None


def leaf_value(writer: FunctionWriter, operand: Node, real: Value, lanes: int) -> Value:
    """Emit what stands for a TO_INDEX node: the int64 that its operand came from, or else the float."""
    if operand.constant is not None:
        constant = constant_index(operand)
        return Type("double").constant(math.nan) if constant is None else I64.constant(constant)
    integer, is_signed = writer.integer_sources.get(real.name, (None, False))
    if integer is None or (not is_signed and integer.type.element == "i64"):
        return writer.with_lanes(real, lanes)
    wide = writer.cast("sext" if is_signed else "zext", integer, Type("i64", integer.type.lanes))
    return writer.with_lanes(wide, lanes)


def all_of(*conditions: Number) -> Number:
    """Emit the conjunction of conditions. The scalar ones are combined first."""
    ordered = sorted(dict.fromkeys(conditions), key=lambda condition: condition.type.lanes)
    return functools.reduce(lambda a, b: operator.and_(*aligned(a, b)), ordered)


def aligned(*numbers: Number) -> list[Number]:
    """Splat the scalars among some numbers, if any of them is a vector."""
    lanes = max(number.type.lanes for number in numbers)
    return [number.of(number.writer.with_lanes(number.value, lanes)) for number in numbers]


def small_integer(leaf: Number, bits: int, element: str = "i64") -> tuple[Number, Number]:
    """Convert a leaf to an integer type. Also test that it is an exact integer of at most this many bits."""
    if not leaf.type.is_float:
        return leaf.cast("trunc", element), (leaf + 2**bits).compare("ult", 2 ** (bits + 1))
    is_small = leaf.intrinsic("fabs").compare("olt", 2 ** min(bits, leaf.format.fraction_bits + 1))
    integer = leaf.cast("fptosi", element)
    integer = integer.of(leaf.writer.emit(integer.type, f"freeze {integer.value}"))  # poison, if not small
    return integer, is_small & leaf.intrinsic("floor").compare("oeq", leaf)


def wrapping(op: Op, a: Number, b: Number) -> Number:
    """Emit an operation other than the remainder, with no test for overflow."""
    if op in (Op.INDEX_MIN, Op.INDEX_MAX):
        return a.intrinsic("smin" if op is Op.INDEX_MIN else "smax", b)
    return a.lift(0) - a if op is Op.INDEX_NEG else a + b if op is Op.INDEX_ADD else a * b


def near_remainder(dividend: Number, divisor: Number) -> tuple[Number, Number]:
    """Emit a remainder without a division, for a dividend at most one period away.

    Also emit a limit: the remainder is right where it is below that, as an unsigned number.
    """
    # A negative number is huge.
    rest = dividend.intrinsic("umin", dividend + divisor).intrinsic("umin", dividend - divisor)
    return rest, divisor.where(divisor.compare("uge", 2 ** (8 * divisor.type.element_bytes - 2)), 0)


def divided_remainder(dividend: Number, divisor: Number) -> Number:
    """Emit the remainder with the divisor's sign, by a division. For a divisor of 0 it means nothing."""
    safe = divisor.where((divisor + 1).compare("ult", 2), 1)  # dividing by 0 traps, and by -1 may
    rest = dividend.of(dividend.writer.binary("srem", dividend.value, safe.value))
    return rest.where(rest.compare("ne", 0) & (rest ^ divisor).compare("slt", 0), rest + divisor)


def remainder(dividend: Number, divisor: Number, is_constant: bool) -> Number:
    """Emit the same remainder, but divide only if some lane is over a period away."""

    def divide(writer: FunctionWriter, *operands: Value) -> Value:
        return divided_remainder(*(Number(writer, operand) for operand in operands)).value

    def slow() -> list[Number]:
        if is_constant or not dividend.type.lanes:  # a vector's division is one for each lane
            return [divided_remainder(dividend, divisor)]
        operands = dividend.value, divisor.value
        return [
            dividend.of(dividend.writer.call_helper(Op.INDEX_MOD, "remainder", "noinline", divide, *operands))
        ]

    rest, limit = near_remainder(dividend, divisor)
    return with_slow_path(rest.compare("uge", limit), [rest], slow)[0]
