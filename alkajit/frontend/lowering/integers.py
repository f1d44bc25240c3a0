"""Turns reals into the integers that count loops and index tables."""

import operator
from functools import reduce
from typing import NamedTuple

from alkajit.ir import Kind, Op, Term
from alkajit.ir.analysis.reach import reached
from alkajit.ir.constants import FLOAT32_BITS, FLOAT64_BITS
from alkajit.special.integers import is_integer
from .context import Context, Place

_INT_BITS = 62
_SMALL_BITS = 32
_EXACT = (Op.NEG, Op.ADD, Op.MUL, Op.MOD)


class IntegerTerm(NamedTuple):
    """A real converted to an integer, with the condition under which the conversion is valid."""

    value: Term  # of kind INT
    valid: Term  # where this is false, the value means nothing
    bits: int  # a bound on its bit length


def is_countable(x: Term) -> Term:
    """Emit a test that every integer up to abs(x) is representable in the kernel's floating-point type."""
    if x.constant is not None and x.constant.is_finite and x.constant.magnitude <= FLOAT32_BITS:
        return x.lift(1, Kind.BOOL)
    return abs(x) < Term(x.builder, x.builder.structure(Op.COUNTING_LIMIT, ()))


def is_exact_integer(x: Term) -> Term:
    """Emit a test that x is an integer, and small enough that no rounding can have changed it."""
    # A constant is not rounded, so it may be larger.
    return is_integer(x) & (is_countable(x) if x.constant is None else abs(x) < 1 << FLOAT64_BITS)


def is_integer_arithmetic(context: Context, x: Term) -> bool:
    """Whether x is an operation on integers, which can be redone in integers."""
    return x.node.op in _EXACT and context.range(x).is_integer


def as_integer(context: Context, root: Term, place: Place) -> IntegerTerm:
    """Convert a real to an integer, redoing integer-valued arithmetic in integers: faster, and exact."""
    done: dict[int, IntegerTerm] = {}
    pending = [root]
    while pending:
        term = pending.pop()
        if term.position in done:
            continue
        if not is_integer_arithmetic(context, term) and not _is_shift(context, term, place):
            done[term.position] = _converted(term)
        elif missing := [operand for operand in term.operands if operand.position not in done]:
            pending += [term, *missing]
        else:
            done[term.position] = _computed(term, [done[arg] for arg in term.node.args])
    return done[root.position]


def _is_shift(context: Context, x: Term, place: Place) -> bool:
    """Whether x is a small integer exactly if one operand is, such as n - k for a counter k and any n."""
    if x.node.op is Op.ADD:
        return any(_is_small_integer(context, operand, place) for operand in x.operands)
    return x.node.op is Op.NEG


def _is_small_integer(context: Context, x: Term, place: Place) -> bool:
    """Whether x is an integer made of loop variables and small constants, so it cannot cancel a huge one."""
    if not context.range(x).is_integer:
        return False
    builder, variables = x.builder, {loop.variable.position for loop in place.loops}
    parts = reached([x.position], lambda at: () if at in variables else builder[at].args) - variables
    return all(
        node.constant.magnitude <= _SMALL_BITS if node.constant else node.op in _EXACT
        for node in map(builder.__getitem__, parts)
    )


def _converted(x: Term) -> IntegerTerm:
    if x.node.op is Op.TO_REAL:
        return IntegerTerm(x.operands[0], x.lift(1, Kind.BOOL), FLOAT64_BITS)
    valid = is_exact_integer(x)
    value = valid.choose(x, 0).apply(Op.TO_INT)
    bits = FLOAT64_BITS if value.constant is None else int(value.constant).bit_length()
    return IntegerTerm(value, valid, bits)


def _computed(real: Term, operands: list[IntegerTerm]) -> IntegerTerm:
    a, b = operands[0], operands[-1]
    valid = reduce(operator.and_, (operand.valid for operand in operands))
    match real.node.op:
        case Op.NEG:
            value, bits = a.value.apply(Op.INT_MUL, real.lift(-1, Kind.INT)), a.bits
        case Op.ADD:
            value, bits = a.value.apply(Op.INT_ADD, b.value), max(a.bits, b.bits) + 1
        case Op.MUL:
            value, bits = a.value.apply(Op.INT_MUL, b.value), a.bits + b.bits
        case _:
            # Mod(a, b) is -Mod(-a, -b), and the remainder needs a divisor above 0.
            sign = (real.operands[1] < 0).choose(-1, 1).apply(Op.TO_INT)
            dividend, divisor = (operand.value.apply(Op.INT_MUL, sign) for operand in operands)
            divisor = divisor.apply(Op.INT_MAX, real.lift(1, Kind.INT))
            value = dividend.apply(Op.INT_REM, divisor).apply(Op.INT_ADD, divisor).apply(Op.INT_REM, divisor)
            value, bits = value.apply(Op.INT_MUL, sign), b.bits
            valid &= abs(real.operands[1]) > 0
    if bits > _INT_BITS:  # it may have wrapped around
        valid, bits = valid & (abs(real) < 2 ** (FLOAT64_BITS - 1)), FLOAT64_BITS
    return IntegerTerm(value, valid, bits)
