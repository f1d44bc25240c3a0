"""Emits look-ups that serve for any values of their leaves, even where an index overflows on the way."""

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from alkajit.codegen.llvm.operators import Number
from alkajit.codegen.llvm.values import Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.lookups import Table, look_up
from alkajit.ir import Op
from alkajit.ir.constants import FLOAT64_BITS
from .arithmetic import Indices, Leaves, LookUp, aligned, all_of, remainder, small_integer, wrapping

_WORD = 2.0**64
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer
_EXACT_CARRY = 2.0**36  # a product's larger carry may be rounded, since it comes from an estimate


class _Index(NamedTuple):
    """The integer `value + carry * 2**64`, where all of `tests` hold."""

    value: Number  # an int64
    carry: Number | None  # a float64, or None if it cannot overflow
    tests: tuple[Number, ...]

    @property
    def fits(self) -> list[Number]:
        """The tests under which it is `value` alone."""
        return [*self.tests, *([self.carry.compare("oeq", 0)] if self.carry else [])]


class Exact:
    """Emits indices for any values of their leaves. What is the same in all lanes stays scalar.

    `bits` bounds the leaves that are integers.
    """

    def __init__(self, indices: Indices, leaves: Leaves, bits: int = 63) -> None:
        self._found = found = dict[int, _Index]()
        bounds = indices.bounds(
            {at: 2 ** (FLOAT64_BITS if leaves[at].type.is_float else bits) for at in indices.leaves}
        )
        for position, (op, args, *_) in indices.nodes.items():
            if op is Op.TO_INDEX:
                found[position] = _leaf(leaves[position])
                continue
            a, b = found[args[0]], found[args[-1]]
            if op is Op.INDEX_MOD:
                found[position] = _remainder(a, b, args[1] in indices.constants)
            elif op in (Op.INDEX_MIN, Op.INDEX_MAX) and (a.carry or b.carry):
                found[position] = _extreme(op, a, b)
            elif op in (Op.INDEX_MIN, Op.INDEX_MAX) or bounds[position] < 2**63:
                found[position] = _Index(wrapping(op, *aligned(a.value, b.value)), None, _tests(a, b))
            else:
                found[position] = _carrying(op, a, b)

    def look_up(self, one: LookUp, lanes: int, *conditions: Number) -> Value:
        """Emit a look-up. It is NaN too where one of the `conditions` fails."""
        indices = [self._found[at] for at in one.indices]
        tests = [*conditions, *(test for index in indices for test in index.fits)]
        writer, values = indices[0].value.writer, [index.value.value for index in indices]
        is_valid = all_of(*tests).value if tests else None
        return look_up(writer, one.table, values, lanes, one.precision, is_valid=is_valid)

    def as_real(self, position: int, element: str) -> Value:
        """Emit an index as a float, which is NaN if it is invalid or overflows."""
        index = self._found[position]
        real = index.value.cast("sitofp", element)
        return real.lift(math.nan).where(all_of(*tests), real).value if (tests := index.fits) else real.value


class Template:
    """A look-up whose table and leaves are parameters, so that one copy of its code serves many."""

    def __init__(self, indices: Indices, leaves: Leaves, one: LookUp) -> None:
        self._one, self._indices = one, indices.behind(one.indices)
        self._indices.constants.clear()  # they differ among the look-ups
        address, dtype, axes, *_ = one.table
        self.operands = [address, *itertools.chain(*axes), *(leaves[at].value for at in self._indices.leaves)]
        types = (operand.type for operand in self.operands)
        # Equal for the look-ups that can share the code.
        self.key: Hashable = self._indices.form(one.indices), dtype, one.precision, *types

    def emit(self, writer: FunctionWriter, *operands: Value) -> Value:
        """Emit the look-up, given the `operands` of any template with this key."""
        one, rest, lanes = self._one, iter(operands), max(operand.type.lanes for operand in operands)
        table = Table(next(rest), one.table.dtype, [(next(rest), next(rest)) for _ in one.indices])
        exact = Exact(self._indices, {at: Number(writer, next(rest)) for at in self._indices.leaves})
        return exact.look_up(one._replace(table=table), lanes)


def on_pairs(op: Op, *operands: Number) -> list[Number]:
    """Emit TO_INDEX of a float, or an operation on indices that are each an integer and its carry.

    Return the result as such a pair. An invalid index has a carry of NaN.
    """
    if op is Op.TO_INDEX:
        result = _leaf(*operands)
    else:
        a, b = (
            _Index(value, carry, (carry.compare("ord", carry),))
            for value, carry in (operands[:2], operands[-2:])
        )
        is_extreme = op in (Op.INDEX_MIN, Op.INDEX_MAX)
        result = (
            _remainder(a, b, False)
            if op is Op.INDEX_MOD
            else (_extreme if is_extreme else _carrying)(op, a, b)
        )
    invalid = result.value.of(Type("double", result.value.type.lanes).constant(math.nan))
    return [result.value, invalid.where(all_of(*result.tests), result.carry or 0)]


def _leaf(leaf: Number) -> _Index:
    if not leaf.type.is_float:
        return _Index(leaf, None, ())
    value, is_valid = small_integer(leaf, FLOAT64_BITS)
    return _Index(value, None, (is_valid,))


def _tests(a: _Index, b: _Index, *others: Number) -> tuple[Number, ...]:
    tests = [*a.tests, *b.tests, *others]
    return (all_of(*tests),) if tests else ()


def _parts(a: _Index, b: _Index) -> list[Number]:
    """Both values, and then both carries, with as many lanes each."""
    zero = a.value.of(Type("double").constant(0))
    return aligned(a.value, b.value, a.carry or zero, b.carry or zero)


def _carrying(op: Op, a: _Index, b: _Index) -> _Index:
    """Emit a negation, a sum or a product that may overflow."""
    x, y, carry_x, carry_y = _parts(a, b)
    value, constant, tests = wrapping(op, x, y), carry_x.lift, []
    is_negative = value.compare("slt", 0)
    if op is Op.INDEX_NEG:
        carry = constant(0).where(x.compare("eq", -(2**63)), 1) - carry_x
    elif op is Op.INDEX_ADD:
        overflows = ((x ^ value) & (y ^ value)).compare("slt", 0)
        carry = constant(0).where(overflows, constant(-1).where(is_negative, 1))
        carry = sum((own for index, own in ((a, carry_x), (b, carry_y)) if index.carry), carry)
        if a.carry and b.carry:  # rounded carries must not cancel
            tests.append(
                carry_x.intrinsic("fabs").compare("olt", (carry.intrinsic("fabs") + 1) * _EXACT_CARRY)
            )
    else:
        left, right = aligned(_estimate(a), _estimate(b))
        # The value is within a quarter of a word of plus or minus a quarter, so this rounds to the carry.
        carry = left * right * (1 / _WORD) - constant(0.25).where(is_negative, -0.25)
        carry = carry + _ROUNDER - _ROUNDER
    return _Index(value, carry, _tests(a, b, *tests))


def _estimate(index: _Index) -> Number:
    value = index.value.cast("sitofp", "double")
    return value + index.carry * _WORD if index.carry else value


def _extreme(op: Op, a: _Index, b: _Index) -> _Index:
    x, y, carry_x, carry_y = _parts(a, b)
    is_less = carry_x.compare("olt", carry_y) | (carry_x.compare("oeq", carry_y) & x.compare("slt", y))
    takes_y = is_less if op is Op.INDEX_MAX else is_less ^ 1
    return _Index(x.where(takes_y, y), carry_x.where(takes_y, carry_y), _tests(a, b))


def _remainder(a: _Index, b: _Index, is_by_constant: bool) -> _Index:
    """Emit a remainder, which is valid for a dividend of 65 bits and a divisor of 64."""
    dividend, divisor = aligned(a.value, b.value)
    tests = [*b.fits, b.value.compare("ne", 0)]
    if a.carry:
        # A multiple of the divisor that has its top bit set takes an overflowed dividend back into range.
        writer, false = b.value.writer, Type("i1").constant(0)
        size = b.value.of(writer.intrinsic("abs", b.value.value, false))
        multiple = size << size.of(writer.intrinsic("ctlz", (size | 1).value, false))
        dividend, multiple, carry = aligned(dividend, multiple, a.carry)
        is_negative, fits = dividend.compare("slt", 0), carry.compare("oeq", 0)
        tests.append(fits | carry.compare("oeq", carry.lift(-1).where(is_negative, 1)))
        dividend = (dividend + multiple).where(is_negative, dividend - multiple).where(fits, dividend)
    return _Index(remainder(dividend, divisor, is_by_constant), None, _tests(a, b, *tests))
