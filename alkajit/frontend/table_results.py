"""Gradients by whole tables, as transforms hand them on: not yet differentiated.

Each part of such a result has three terms. Its entry is the first term, plus the second's derivative by the
real part of the table's entry, plus the third's by the imaginary part. That is linear in the terms, so masks
and JVPs treat them like any others.
"""

from collections.abc import Sequence

from alkajit.autodiff.linearization import Linearization
from alkajit.autodiff.partials import EdgePartial
from alkajit.autodiff.scatters import TableResult, scatters_of
from alkajit.ir import Term
from alkajit.ir.routine import Result, Scatter, Source
from .functions.complex_numbers import plus
from .lowering.inputs import Inputs

TERMS_PER_PART = 3


def with_dot(terms: list[Term], start: int, table: int, weights: Source, inputs: Inputs) -> list[Term]:
    """Replace the part that begins at `start` by its inner product with a part of another table, and zeros.

    The other terms are rebuilt, since they may share its loops.
    """
    sources = list(inputs.numbers)

    def edges_of_read(read: Term) -> list[EdgePartial]:
        source = sources[(read.operands or [read])[0].node.number]
        return [
            EdgePartial(-1 - source.imaginary, inputs.read_like(read, weights._replace(entry=source.entry)))
        ]

    linear = Linearization(
        terms, {n for n, source in enumerate(sources) if source.argument == table}, edges_of_read
    )
    terms, zero = linear.outputs, terms[0].lift(0)
    functions = terms[start + 1 : start + TERMS_PER_PART]  # the first term is 0 or NaN, and has no derivative
    by_re, by_im = (
        linear.pull_back([(one, one.lift(1))]).get(-1 - n, zero) for n, one in enumerate(functions)
    )
    return [*terms[:start], plus(by_re, by_im), zero, zero, *terms[start + TERMS_PER_PART :]]


def scatters(
    results: Sequence[tuple[Result, list[Term]]], inputs: Inputs, nonnegative: frozenset[int]
) -> tuple[Scatter, ...]:
    """Differentiate the gradients by whole tables among these results."""
    outputs, tables = list[int](), []
    for result, terms in results:
        if result.table is not None:
            starts = range(len(outputs), len(outputs) + len(terms), TERMS_PER_PART)
            rank = len(inputs.tables[result.table] or ())
            tables.append(TableResult(result.table, rank, [(start + 1, start + 2) for start in starts]))
            outputs += [term.position for term in terms]
    program = inputs.builder.finish_differentiable(outputs, len(inputs.numbers), nonnegative)
    return tuple(scatters_of(program, list(inputs.numbers), tables))
