"""Lowering rules for indexing: into table arguments, and into explicit matrices and arrays."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.tensor.array.expressions.array_expressions import ArrayElement, ArraySymbol

from alkajit.errors import ShapeError, TableIndexError
from alkajit.frontend.functions.complex_numbers import Complex, Number, choose
from alkajit.frontend.functions.values import Value, as_real, shape_of
from alkajit.ir import Kind, Op, Term
from alkajit.ir.indices import as_index
from .context import Context, PendingCheck, Place, Rule, Steps
from .inputs import declared_extents
from .integers import as_integer, is_exact_integer, is_integer_arithmetic
from .jumps import exactly


def _look_up(context: Context, expr: Any, place: Place) -> Steps[Value]:
    table = context.structure.resolved(expr.args[0])
    indices = expr.indices if isinstance(expr, ArrayElement) else expr.args[1:]
    terms = list(map(as_real, (yield from exactly(context, indices, place))))
    # As in NumPy, A[-1] is the last entry. An index that is negative only once evaluated is an error.
    fixed = [
        int(term.constant)
        if term.constant is not None
        and is_exact_integer(term).is_constant(1)
        and (isinstance(index, sp.Integer) or not term.constant.negative)
        else None
        for index, term in zip(indices, terms, strict=True)
    ]
    if not isinstance(table, sp.IndexedBase | sp.MatrixSymbol | ArraySymbol):
        return _selected((yield table, place), terms, fixed, place)

    inputs = context.inputs
    argument = inputs.require(table)
    extents = (None,) * len(indices) if isinstance(table, sp.IndexedBase) else declared_extents(table)
    inputs.use(argument, extents)
    if None in fixed:  # rows share one input, but only the host knows where the end is
        fixed = [index if index is not None and index < 0 else None for index in fixed]
    context.host_checks += [
        PendingCheck(term, place, (argument, axis))
        for axis, (term, index) in enumerate(zip(terms, fixed, strict=True))
        if index is None or (place.loops and index >= 0)
    ]
    found = inputs.entry(argument, tuple(fixed), place.is_always_reached)
    varying = [term for term, index in zip(terms, fixed, strict=True) if index is None]
    return _at(context, found, varying, place) if varying else found


def _selected(array: Value, indices: Sequence[Term], fixed: Sequence[int | None], place: Place) -> Number:
    """Index a computed array by a chain of selects, since it is not in memory."""
    shape = shape_of(array)
    if len(shape) != len(indices):
        raise ShapeError(
            f"a value of shape {shape} has {len(indices)} indices", "Give it one index for each axis."
        )
    nan = Complex.of(indices[0].lift(math.nan))
    entries: Any = array
    for term, index, extent in zip(indices, fixed, shape, strict=True):
        if index is not None and -extent <= index < extent:
            entries = entries[index]
            continue
        if term.constant is not None and place.is_always_reached:
            raise TableIndexError(
                f"the index {float(term.constant):g} lies outside a matrix or array of shape {shape}",
                "Indices start at 0, and a Sum includes its upper bound.",
            )
        chosen = np.full(entries.shape[1:], nan, object)
        for (position, *rest), entry in np.ndenumerate(entries):
            chosen[tuple(rest)] = choose(term.equals(position), entry, chosen[tuple(rest)])
        entries = chosen[()]
    return Complex.of(entries).simplest


def _at(context: Context, table: Number, indices: Sequence[Term], place: Place) -> Number:
    if place.loops:
        integers = [as_integer(context, index, place) for index in indices]
        values = [integer.value for integer in integers]
        valid = reduce(operator.and_, (integer.valid for integer in integers))
    else:
        values = [as_index(index, partial(is_integer_arithmetic, context)) for index in indices]
        valid = indices[0].lift(1, Kind.BOOL)  # each index carries its own validity

    def read(part: Term) -> Term:
        return valid.choose(part.structure(Op.LOOKUP, *values), math.nan)

    return Complex(read(table.re), read(table.im)) if isinstance(table, Complex) else read(table)


RULES: dict[type, Rule] = dict.fromkeys([sp.Indexed, MatrixElement, ArrayElement], _look_up)
