"""Lowers a difference of two complex terms so that it is exactly 0 where their factors are equal."""

from collections.abc import Sequence
from typing import Any

from alkajit.frontend.functions.complex_numbers import Complex, Number
from alkajit.frontend.functions.values import as_number, has_matrix, multiply
from .complex_steps import has_minus, has_two_parts, key_of, without_sign
from .context import Context, Place, Steps, each
from .printed_order import factors_of


def with_difference_marked(
    context: Context, terms: Sequence[Any], values: Sequence[Number], place: Place
) -> Steps[Sequence[Number]]:
    """Return the values of a sum's terms. If the first two form a complex difference, mark its nodes."""
    pair = values[:2]
    if context.is_strict or sum(map(has_two_parts, pair)) < 2 or has_minus(terms[0]) == has_minus(terms[1]):
        return values
    if min(len(factors_of(term)) for term in terms[:2]) > 1:
        pair = (yield from _aligned_products(context, terms[:2], place)) or pair
    difference = Complex.of(pair[0]) + pair[1]
    for part in difference.re, difference.im:
        context.builder.mark_difference(without_sign(part)[0])
    return [*pair, *values[2:]]


def _aligned_products(context: Context, terms: Sequence[Any], place: Place) -> Steps[list[Number]]:
    """Multiply two terms anew if their factors may be in different orders, as in m*x*y - a*b*m."""
    sides = []
    for term in terms:
        if has_matrix(values := (yield from each(term.args, place))):
            return []
        sides.append([as_number(values[index]) for index in context.printed_order.of_factors(term)])
    left, right = ([factor for factor in side if isinstance(factor, Complex)] for side in sides)
    n_divisors = sum(map(_divides, left))
    kinds = [sorted((has_two_parts(z), _divides(z)) for z in side) for side in (left, right)]
    if kinds[0] != kinds[1]:
        return []
    shared = set(map(key_of, left)) & set(map(key_of, right))
    if n_divisors < 2 and (not shared or len(left) - n_divisors < 3):  # two factors commute
        return []

    def rank(factor: Number) -> tuple[Any, ...]:
        """Divisors go first, and shared factors after the others, which keep their order."""
        key = key_of(factor)
        return not _divides(factor), key in shared, key if key in shared else ()

    products = []
    for side in sides:
        factors = sorted(side, key=rank)
        if n_divisors > 1:  # divisions do not commute, but products of reciprocals do
            factors = [Complex(z.re, z.im) if isinstance(z, Complex) else z for z in factors]
        products.append(multiply(factors))
        context.complex_steps.note_product(factors, products[-1])
    return products


def _divides(factor: Number) -> bool:
    return isinstance(factor, Complex) and factor.inverse_of is not None
