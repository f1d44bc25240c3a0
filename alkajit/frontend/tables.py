"""Look-ups in arguments that are passed whole."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy as sp
from sympy.tensor.array.expressions.array_expressions import ArrayElement, ArraySymbol

from ..errors import TableIndexError, UnsupportedError
from ..ir import Op, Term
from .complex_numbers import Complex, Number
from .context import Context, Place, Probed, Rule, Steps, exactly
from .inputs import declared_extents
from .integers import as_integer, is_whole
from .values import Value, as_real


def look_up(context: Context, table: Any, indices: Sequence[Any], place: Place) -> Steps[Value]:
    if not isinstance(table, sp.IndexedBase | sp.MatrixSymbol | ArraySymbol):
        raise UnsupportedError(
            f"an entry of a {type(table).__name__} is not supported", "Pass the array as an IndexedBase."
        )
    inputs = context.inputs
    argument = inputs.require(table)
    inputs.use(
        argument, (None,) * len(indices) if isinstance(table, sp.IndexedBase) else declared_extents(table)
    )
    terms = list(map(as_real, (yield from exactly(context, indices, place))))
    constants = [
        term.constant for term in terms if term.constant is not None and is_whole(term).is_constant(1)
    ]
    # As in NumPy, A[-1] is the last entry. An index that only works out negative is a mistake.
    from_end = [isinstance(index, sp.Integer) and index < 0 for index in indices]
    if from_end == [bool(constant.negative) for constant in constants]:
        return inputs.entry(argument, tuple(map(int, constants)), place.guarded)
    if any(from_end):
        raise TableIndexError(
            f"{table.name} has a negative index beside one that varies",
            "Count from the start, with the table's length as an argument.",
        )
    context.probes += [Probed(term, place, (argument, axis)) for axis, term in enumerate(terms)]
    return _at(context, inputs.table(argument), terms)


def _at(context: Context, table: Number, indices: Sequence[Term]) -> Number:
    integers = [as_integer(context, index) for index in indices]
    valid = reduce(operator.and_, (integer.valid for integer in integers))

    def read(part: Term) -> Term:
        operands = [part.position, *(integer.value.position for integer in integers)]
        return valid.choose(Term(context.builder, context.builder.structure(Op.LOOKUP, operands)), math.nan)

    return Complex(read(table.re), read(table.im)) if isinstance(table, Complex) else read(table)


RULES: dict[type, Rule] = {
    sp.Indexed: lambda context, expr, place: look_up(context, expr.args[0], expr.args[1:], place),
    ArrayElement: lambda context, expr, place: look_up(context, expr.name, expr.indices, place),
}
