"""Lowering rules for arithmetic, the numeric functions, and nodes that only wrap another expression."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from alkajit.frontend.functions.arithmetic import product, total
from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.table import ELEMENTARY
from alkajit.frontend.functions.values import (
    Value,
    add,
    are_real,
    as_number,
    as_real,
    has_matrix,
    multiply,
)
from alkajit.ir import Op, Term
from alkajit.support import lazy
from .complex_differences import with_difference_marked
from .context import Context, Place, Rule, Steps, each, on_operands, spec_of
from .jumps import as_quotient, exactly, needs_division, with_divisions
from .printed_order import factors_of

if TYPE_CHECKING:
    from . import matrices
else:
    matrices = lazy.module(".matrices", __package__)

_MAX_TERMS_AS_PRINTED, _MAX_TERMS_WITH_PRINTED_FACTORS = 32, 8
_MAX_MIXED_TERMS = 1024


def _sum(context: Context, expr: Any, place: Place) -> Steps[Value]:
    order, terms = context.printed_order, expr.args
    if len(terms) > _MAX_TERMS_WITH_PRINTED_FACTORS:
        order.keep_order(terms)
    if len(terms) > _MAX_TERMS_AS_PRINTED:
        # Each of the other terms brings a rounding error as large as any order does.
        order.meet(terms)
        others = yield from _by_shared_factors(list(itertools.filterfalse(_is_plain, terms)), place)
        terms = [*order.terms(list(filter(_is_plain, terms))), *others]
    elif len(terms) > 2:
        terms = order.terms(terms)
    if needs_division(context, expr, terms) and (value := (yield from with_divisions(context, terms, place))):
        return value
    values = yield from each(terms, place)
    if are_real(values):
        return total(values)
    if has_matrix(values):
        return matrices.matrix_sum(*values)
    numbers = yield from with_difference_marked(context, terms, list(map(as_number, values)), place)
    context.complex_steps.note_sum(numbers, result := add(numbers), terms)
    return result


def _is_plain(term: Any) -> bool:
    """Whether a sum's term is a single value, scaled at most by a power of two, and so is not rounded."""
    factors = factors_of(term)
    for scale in factors[:-1]:
        if not isinstance(scale, sp.Rational) or (scale.p * scale.q).bit_count() != 1:
            return False
    return type(factors[-1]) is not sp.Pow


def _by_shared_factors(terms: Sequence[sp.Basic], place: Place) -> Steps[list[sp.Basic]]:
    """Sort terms so that those with equal leading factors are adjacent, which shortens live ranges."""
    ranks: dict[object, int] = {}
    keys = []
    for term in terms:
        factors = [factor for factor in factors_of(term) if not factor.is_Number]
        values = yield from each(factors, place)
        positions = [value.position if type(value) is Term else None for value in values]
        # A very long sum is first grouped by the classes of its factors, for loop rerolling.
        kinds = tuple(map(type, factors)) if len(terms) > _MAX_MIXED_TERMS else ()
        keys.append([ranks.setdefault(part, len(ranks)) for part in (kinds, *positions)])
    return [terms[index] for index in sorted(range(len(terms)), key=keys.__getitem__)]


def _product(context: Context, expr: Any, place: Place) -> Steps[Value]:
    if needs_division(context, expr, [expr]) and (
        value := (yield from with_divisions(context, [expr], place))
    ):
        return value
    values = yield from each(expr.args, place)
    if not are_real(values) and has_matrix(values):
        return (yield from matrices.matrix_product(context, expr, place))
    if len(values) > 2:  # another order could leave the range
        values = [values[index] for index in context.printed_order.of_factors(expr)]
    if are_real(values):
        return product(values)
    context.complex_steps.note_product(numbers := list(map(as_number, values)), result := multiply(numbers))
    return result


def function(name: str, context: Context, expr: Any, place: Place) -> Steps[Value]:
    """Lower a call of the numeric function of this name."""
    steps = exactly(context, expr.args, place) if spec_of(name).jumps else each(expr.args, place)
    return context.call(name, (yield from steps), place)


def _rounding(context: Context, expr: Any, place: Place) -> Steps[Value]:
    return context.call(type(expr).__name__, [(yield from as_quotient(context, expr.args[0], place))], place)


def _part(context: Context, expr: Any, place: Place) -> Steps[Value]:
    """Lower re, im or arg, whose operand is computed in complex arithmetic."""
    name, inside = type(expr).__name__, place._replace(is_complex=True)
    value = Complex.of(as_number((yield expr.args[0], inside)))
    part = as_real(context.call(name, [value.simplest], inside))
    if not context.has_complex_values:
        return part
    # Complex arithmetic makes NaN of an infinity, through which real arithmetic reaches a limit.
    outside = place._replace(is_complex=False)
    in_reals = as_real(context.call(name, [(yield expr.args[0], outside)], outside))
    return (value.re.apply(Op.IS_NUMBER) & value.im.apply(Op.IS_NUMBER)).choose(part, in_reals)


def _conjugate(context: Context, expr: Any, place: Place) -> Steps[Value]:
    value = yield expr.args[0], place
    if isinstance(value, np.ndarray):
        return matrices.conjugated(value.T if isinstance(expr, sp.adjoint) else value)
    return context.call("conjugate", [value], place)


def _kronecker_delta(context: Context, expr: Any, place: Place) -> Steps[Value]:
    indices = yield from exactly(context, expr.args[:2], place)
    delta = context.call("KroneckerDelta", indices, place)
    if len(expr.args) == 2:
        return delta
    index, (low, high) = as_real(indices[0]), map(as_real, (yield from each(expr.args[2], place)))
    return ((index < low) | (index > high)).choose(0, as_real(delta))


def _substitution(context: Context, expr: Any, place: Place) -> Steps[Value]:
    body, variables, point = expr.args
    values = yield from each(point, place)
    (value,) = yield from each([body], context.bind(place, dict(zip(variables, values, strict=True))))
    context.mark_exact(itertools.compress(point, map(context.is_exact, variables)))
    return value


def _converted(context: Context, expr: Any, place: Place) -> Steps[Any]:
    return (yield expr.as_expr(), place)


# By exact class: a user's function or subclass that is merely called `sin` is something else.
RULES: dict[type, Rule] = {
    **{
        kind: partial(function, name)
        for name in ELEMENTARY
        if isinstance(kind := getattr(sp, name, None), type)
    },
    sp.Add: _sum,
    sp.Mul: _product,
    sp.Pow: partial(function, "pow"),
    **dict.fromkeys([sp.re, sp.im, sp.arg], _part),
    **dict.fromkeys([sp.floor, sp.ceiling, sp.frac], _rounding),
    **dict.fromkeys([sp.conjugate, sp.adjoint], _conjugate),
    sp.transpose: on_operands(lambda value: value.T if isinstance(value, np.ndarray) else value),
    sp.KroneckerDelta: _kronecker_delta,
    sp.UnevaluatedExpr: on_operands(lambda value: value),
    sp.Subs: _substitution,
    **dict.fromkeys([sp.Poly, sp.PurePoly, sp.AlgebraicNumber], _converted),
}
