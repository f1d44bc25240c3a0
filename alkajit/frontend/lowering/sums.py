"""Lowers Sum and Product to loops, or unrolls them."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy as sp

from alkajit.errors import TableIndexError, UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex, choose
from alkajit.frontend.functions.values import Value, as_number, as_real, entries_of, shape_of, shaped
from alkajit.frontend.reading.sympy_dag import is_small
from alkajit.ir import Op, Term
from alkajit.ir.loops import LoopBuilder
from alkajit.support.limits import TERMS
from .context import Context, EnclosingLoop, PendingCheck, Place, Rule, Steps
from .integers import is_countable, is_exact_integer
from .jumps import exactly
from .unrolling import trip_count

# A short loop is unrolled, so that what depends on its index alone becomes constant.
_MAX_UNROLLED_COPIES = 32
_MAX_LIMITS = 64  # each takes a frame of the stack


def _nest(context: Context, expr: Any, place: Place, limits: Sequence[Any] | None = None) -> Steps[Value]:
    """Lower a Sum or Product over `limits` to nested loops, unrolling those that are short."""
    limits = expr.args[1:] if limits is None else limits
    if len(limits) > _MAX_LIMITS:
        raise UnsupportedError(
            f"a {type(expr).__name__} over {len(limits)} variables is not supported",
            f"Use at most {_MAX_LIMITS}, and call .doit() on the inner ones.",
        )
    if not limits:
        value: Value = yield expr.args[0], place
        return as_number(value) if isinstance(expr, sp.Product) else value
    variable, *bounds = limits[-1]
    first, last = map(as_real, (yield from exactly(context, bounds, place)))
    length = _length(first, last, *bounds)
    _check_bounds(expr, variable, first, last, length, place)

    count, key = trip_count(length), (context.structure[expr].identity, len(limits))
    is_short = count * place.scope.copies <= _MAX_UNROLLED_COPIES
    if count and (is_short or count <= context.unrolled.get(key, 0)):
        terms = []
        for step in range(count):
            bindings = {variable: first + step if step else first}
            inside = context.bind(place, bindings, copies=count if is_short else 1)
            terms.append((yield from _nest(context, expr, inside, limits[:-1])))
        entries = [_total(expr, column) for column in zip(*map(entries_of, terms), strict=True)]
        return shaped(entries, shape_of(terms[0]))

    counter = Term(context.builder, context.builder.counter())
    context.host_checks += (
        PendingCheck(length, place, counter=counter.node.number),
        PendingCheck(first, place),
        PendingCheck(last, place),
    )
    valid = is_exact_integer(length) & (abs(length) <= TERMS.most) & is_countable(first) & is_countable(last)
    # A guard on other symbols could make the loop differ among points where it did not.
    if place.guard and not place.guard.free & ~context.structure[expr].free:
        valid &= Term(context.builder, place.guard.holds)
    steps = valid.choose(length.apply(Op.FLOOR), 0)
    never_reversed = context.range(length).low >= 0
    start = first if never_reversed else first + steps.apply(Op.MIN, 0)
    index = counter.apply(Op.TO_REAL)
    loop = EnclosingLoop(counter, length, index if start.is_constant(0) else start + index, key)
    inside = context.bind(place, {variable: loop.variable}, loop)
    term = yield from _nest(context, expr, inside, limits[:-1])
    entries = _accumulate(expr, counter, abs(steps).apply(Op.TO_INT), valid, entries_of(term))
    if not never_reversed:  # as in SymPy, reversed bounds a, b give the inverse of b + 1, a - 1
        inverses = [entry.reciprocal if isinstance(expr, sp.Product) else -entry for entry in entries]
        entries = [choose(length < 0, *pair) for pair in zip(inverses, entries, strict=True)]
    return shaped(entries, shape_of(term))


def _length(first: Term, last: Term, lower: Any, upper: Any) -> Term:
    """The signed number of terms. From x to x + 3 there are four, however x + 3 is rounded."""
    can_subtract = all(isinstance(bound, sp.Expr) and is_small(bound) for bound in (lower, upper))
    if can_subtract and isinstance(distance := upper - lower, sp.Integer):
        return first.lift(int(distance) + 1)
    return last - first + 1


def _accumulate(expr: Any, counter: Term, count: Term, valid: Term, terms: list[Complex]) -> list[Complex]:
    """Build one loop that accumulates all the terms. Its results are NaN where the bounds are not `valid`."""
    loop, is_product = LoopBuilder(counter), isinstance(expr, sp.Product)

    def by_entry(parts: Iterator[Term]) -> list[Complex]:
        return [Complex.of(next(parts)) if z.is_real else Complex(next(parts), next(parts)) for z in terms]

    identities = [part for z in terms for part in (int(is_product), 0)[: 1 if z.is_real else 2]]
    carried = by_entry(loop.carry(valid.choose(part, math.nan)) for part in identities)
    next_values: list[Term] = []
    for so_far, term in zip(carried, terms, strict=True):
        combined = _combine(expr, so_far, term)
        next_values += [combined.re] if term.is_real else [combined.re, combined.im]
    return by_entry(iter(loop.finish(count, next_values)))


def _total(expr: Any, terms: Sequence[Complex]) -> Complex:
    """Combine unrolled terms in order. A long sum goes by blocks, so that rounding errors grow slowly."""
    size, combine = _MAX_UNROLLED_COPIES, functools.partial(_combine, expr)
    while len(terms) > size and isinstance(expr, sp.Sum):
        terms = [functools.reduce(combine, terms[at : at + size]) for at in range(0, len(terms), size)]
    return functools.reduce(combine, terms)


def _combine(expr: Any, so_far: Complex, term: Complex) -> Complex:
    return so_far * term if isinstance(expr, sp.Product) else so_far + term


def _check_bounds(expr: Any, variable: sp.Basic, first: Term, last: Term, length: Term, place: Place) -> None:
    subject = f"the {type(expr).__name__} over {variable}"
    if any(bound.constant is not None and not bound.constant.is_finite for bound in (first, last)):
        raise UnsupportedError(
            f"{subject} is infinite", "Call .doit() for a closed form, or give it a finite bound."
        )
    if place.is_always_reached and length.constant is not None:
        TERMS.check(abs(float(length.constant)), subject)
        if is_exact_integer(length).is_constant(0):
            raise TableIndexError(
                f"{subject} has {float(length.constant):g} terms",
                "Give it bounds that are a whole number apart.",
            )


RULES: dict[type, Rule] = {sp.Sum: _nest, sp.Product: _nest}
