"""Sums and products with their rounding errors: each is a rounded value and what it lacks."""

from ..ir import Op, Term
from ..ir.terms import Operand


def two_sum(a: Term, b: Operand) -> tuple[Term, Term]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (-part + b)


def two_product(a: Term, b: Operand) -> tuple[Term, Term]:
    product = a * b
    return product, a.apply(Op.FMA, b, -product)
