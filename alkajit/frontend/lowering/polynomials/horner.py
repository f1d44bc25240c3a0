"""Expands a polynomial in Horner's form, c0 + x*(c1 + ...), which cancels as badly as the expanded one."""

from typing import Any

import sympy as sp

from alkajit.frontend.lowering.context import Context
from alkajit.frontend.reading.sympy_internals import unevaluated
from .monomials import MAX_DEGREE, MIN_TERMS, Monomials, exact_number


def nested_monomials(context: Context, expr: Any) -> Monomials | None:
    """Expand a polynomial in Horner's form into monomials. None if `expr` is not one, or is inexact."""
    if context.inner_sums and context.structure[expr].identity in context.inner_sums:
        return None  # to expand each would take quadratic time
    steps = []
    while step := _step(context, expr):
        constant, multiplier, expr = step
        steps.append((constant, multiplier))
        context.inner_sums.add(context.structure[expr].identity)
    if not MIN_TERMS - 2 <= len(steps) <= MAX_DEGREE:
        return None
    monomials = Monomials(context, expr.args)
    is_exact = not monomials.others and all(monomials.multiply_add(*step) for step in reversed(steps))
    return monomials if is_exact else None


def _has_sum(term: Any) -> bool:
    return type(term) is sp.Mul and sp.Add in map(type, term.args)


def _step(context: Context, expr: Any) -> tuple[Any, Any, Any] | None:
    """Match `constant + multiplier * inner`, with exact numbers and an inner sum of two terms."""
    structure = context.structure
    if len(expr.args) != 2 or not (structure.definitions or any(map(_has_sum, expr.args))):
        return None
    constant, product = expr.args[::-1] if structure[expr.args[0]].symbols else expr.args
    if structure[constant].symbols:
        return None
    constant, product = structure.resolved(constant), structure.resolved(product)
    if type(product) is not sp.Mul:
        return None
    factors = list(map(structure.resolved, product.args))
    sums = [node for node in factors if type(node) is sp.Add]
    if [len(node.args) for node in sums] != [2]:
        return None
    if any(isinstance(node, sp.Number) and exact_number(node) is None for node in (constant, *factors)):
        return None
    return constant, unevaluated(sp.Mul, [node for node in factors if node is not sums[0]]), sums[0]
