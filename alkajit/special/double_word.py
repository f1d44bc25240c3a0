"""Error-free transformations, and double-word arithmetic on pairs of a rounded value and its error."""

from alkajit.ir import Op, Term
from alkajit.ir.terms import Operand

Pair = tuple[Term, Term]


def two_sum(a: Term, b: Operand) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (-part + b)


def product_error(a: Term, b: Operand, product: Term) -> Term:
    return a.apply(Op.FMA, b, -product)


def division_remainder(a: Term, b: Term, quotient: Term) -> Term:
    return (-quotient).apply(Op.FMA, b, a)


def two_product(a: Term, b: Operand) -> Pair:
    product = a * b
    return product, product_error(a, b, product)


def plus(a: Pair, b: Operand) -> Pair:
    high, low = two_sum(a[0], b)
    return two_sum(high, low + a[1])


def times(a: Pair, b: Pair) -> Pair:
    high, low = two_product(a[0], b[0])
    return high, a[0].apply(Op.MULADD, b[1], a[1].apply(Op.MULADD, b[0], low))


def over(a: Pair, b: Term) -> Pair:
    quotient = a[0] / b
    return quotient, (division_remainder(a[0], b, quotient) + a[1]) / b
