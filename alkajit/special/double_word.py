"""Sums and products with their rounding errors: each is a rounded value and what it lacks."""

from alkajit.ir import Op, Term
from alkajit.ir.terms import Operand

Pair = tuple[Term, Term]


def two_sum(a: Term, b: Operand) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (-part + b)


def two_product(a: Term, b: Operand) -> Pair:
    product = a * b
    return product, a.apply(Op.FMA, b, -product)


def plus(a: Pair, b: Operand) -> Pair:
    high, low = two_sum(a[0], b)
    return two_sum(high, low + a[1])


def times(a: Pair, b: Pair) -> Pair:
    high, low = two_product(a[0], b[0])
    return high, a[0].apply(Op.MULADD, b[1], a[1].apply(Op.MULADD, b[0], low))


def over(a: Pair, b: Term) -> Pair:
    quotient = a[0] / b
    return quotient, ((-quotient).apply(Op.FMA, b, a[0]) + a[1]) / b
