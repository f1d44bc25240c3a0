"""The transforms that use the forward sweep: Jacobians, Hessians and JVPs."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from alkajit.autodiff.forward import Row
from alkajit.autodiff.jacobian import sparse_jacobian
from alkajit.autodiff.linearization import Linearization
from alkajit.autodiff.partials import EdgePartial
from alkajit.errors import UnsupportedError
from alkajit.ir import Term
from alkajit.ir.routine import Element
from alkajit.support.limits import OUTPUTS
from .functions.complex_numbers import Complex
from .lowering.inputs import Inputs
from .transforms import LoweredResult, has_value, not_scalar, wirtinger
from .variables import Entry, Variables

Pattern = tuple[tuple[int, int], ...]  # the (row, column) of each structural nonzero, in row-major order
_SparseRow = dict[int, Complex]  # by variable or by column


@dataclasses.dataclass
class Jacobian:
    """The transform to the matrix of first derivatives or, with `order` 2, to a scalar's Hessian.

    A sparse one gives the entries of its `pattern`. Its first use, which is for real arguments, sets that.
    """

    order: int
    variables: tuple[tuple[int, Entry], ...]  # (argument, indices), by column
    extents: tuple[tuple[int, tuple[int, ...]], ...]  # that these tables must have
    is_sparse: bool
    pattern: Pattern | None = None

    @property
    def name(self) -> str:
        return "Jacobian" if self.order == 1 else "Hessian"

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        values = self._values(results)
        shape = len(values) if self.order == 1 else len(self.variables), len(self.variables)
        if not self.is_sparse and math.prod(shape) > OUTPUTS.most:
            raise UnsupportedError(
                f"a dense {self.name} of shape {shape} has over {OUTPUTS.most:,} entries, which is the limit",
                "Pass sparse=True.",
            )
        rows = self._rows(values, inputs)
        by_complex = any(argument in inputs.complex_arguments for argument, _ in self.variables)
        is_complex = by_complex or any(result.element is Element.COMPLEX for result, _ in results)
        zero = Complex.of(Term(inputs.builder, inputs.builder.constant(0)))
        if self.is_sparse:
            entries = [rows[row].get(column, zero) for row, column in self._pattern(rows, inputs)]
            return [LoweredResult.of(entries, (len(entries),), is_complex)]
        found = {number * shape[1] + at: row[at] for number, row in enumerate(rows) for at in sorted(row)}
        result, terms = LoweredResult.of(list(found.values()), shape, is_complex)
        return [LoweredResult(result._replace(nonzeros=tuple(found)), terms)]

    def _values(self, results: Sequence[LoweredResult]) -> list[Complex]:
        """The numbers to differentiate, in C order."""
        values: list[Complex] = []
        for result, terms in results:
            if result.element is Element.BOOL:
                raise UnsupportedError(
                    f"a condition has no {self.name}", "Compile the outputs that are numbers on their own."
                )
            is_real = result.element is Element.REAL
            values += map(Complex.of, terms) if is_real else map(Complex, terms[::2], terms[1::2])
        if self.order == 2 and len(values) != 1:
            raise not_scalar("hessian")
        return values

    def _rows(self, values: Sequence[Complex], inputs: Inputs) -> list[_SparseRow]:
        """The matrix's structural nonzeros, by row and column."""
        for argument, extents in self.extents:
            inputs.use(argument, extents)
        variables = Variables(inputs)
        numbers = [variables.fixed(*pair) for pair in self.variables]
        columns: dict[int, list[int]] = {}  # `wrt` may repeat a variable
        for column, number in enumerate(numbers):
            columns.setdefault(number, []).append(column)
        is_complex = {
            n: pair[0] in inputs.complex_arguments for n, pair in zip(numbers, self.variables, strict=True)
        }
        rows, exists = _first_derivatives(values, variables, is_complex)
        if self.order == 2:
            by_variable = _second_derivatives(rows[0], exists[0], variables, is_complex)
            rows = [by_variable.get(number, {}) for number in numbers]
        return [{column: z for number, z in row.items() for column in columns[number]} for row in rows]

    def _pattern(self, rows: Sequence[_SparseRow], inputs: Inputs) -> Pattern:
        found = [(number, column) for number, row in enumerate(rows) for column in sorted(row)]
        if self.pattern is None:
            OUTPUTS.check(len(found), f"the {self.name}")
            self.pattern = tuple(found)
        elif inputs.complex_arguments and (outside := set(found).difference(self.pattern)):
            raise UnsupportedError(
                f"the {self.name}'s entry {min(outside)} is 0 for real arguments, but not for complex ones",
                "`rows` and `columns` leave it out, so use sparse=False.",
            )
        return self.pattern


class Pushforward(NamedTuple):
    """The transform to a Jacobian-vector product: from tangents of `wanted` arguments to `used` results'.

    Each tangent becomes a new argument, which is indexed as its own is. A complex number counts as two reals.
    """

    wanted: tuple[int, ...]
    used: tuple[int, ...]

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        sources, shadows = list(inputs.numbers), {one: inputs.add_shadow(one) for one in self.wanted}

        def edges_of_read(read: Term) -> list[EdgePartial]:
            source = sources[(read.operands or [read])[0].node.number]
            return [
                EdgePartial(-1, inputs.read_like(read, source._replace(argument=shadows[source.argument])))
            ]

        used = [results[number] for number in self.used]
        if not (terms := [term for result in used for term in result.terms]):
            return used
        varied = {number for number, source in enumerate(sources) if source.argument in shadows}
        linear = Linearization(terms, varied, edges_of_read)
        rows = sparse_jacobian(linear, [Row(output, output.lift(1)) for output in linear.outputs])
        tangents = (row[-1].masked() if row else terms[0].lift(0) for row in rows)
        return [LoweredResult(result, list(itertools.islice(tangents, len(old)))) for result, old in used]


def _first_derivatives(
    values: Sequence[Complex], variables: Variables, is_complex: dict[int, bool]
) -> tuple[list[_SparseRow], list[Term]]:
    """Each value's derivatives, which are NaN where it is, and the condition that it is not."""
    if not values:
        return [], []
    linear = variables.linearize([part for z in values for part in (z.re, z.im)])
    values = list(map(Complex, linear.outputs[::2], linear.outputs[1::2]))
    exists = [has_value([z.re] if z.is_real else [z.re, z.im]) for z in values]
    # As a seed, the NaN takes no operation for each entry.
    seeds = [condition.choose(1, math.nan) for condition in exists]
    rows = [Row(part, seed) for z, seed in zip(values, seeds, strict=True) for part in (z.re, z.im)]
    return _complex_rows(linear, rows, exists, is_complex), exists


def _second_derivatives(
    gradient: _SparseRow, exists: Term, variables: Variables, is_complex: dict[int, bool]
) -> dict[int, _SparseRow]:
    """The Hessian by pairs of variables. Only its lower triangle is computed."""
    linear = variables.linearize([exists, *(part for z in gradient.values() for part in (z.re, z.im))])
    exists, *parts = linear.outputs
    last = [number - 1 for number in gradient for _ in range(2)]  # with the imaginary part
    rows = [Row(part, part.lift(1), number) for part, number in zip(parts, last, strict=True)]
    lower = _complex_rows(linear, rows, [exists] * len(gradient), is_complex) if rows else []
    hessian: dict[int, _SparseRow] = {}
    for first, row in zip(gradient, lower, strict=True):
        for second, z in row.items():
            hessian.setdefault(first, {})[second] = hessian.setdefault(second, {})[first] = z
    return hessian


def _complex_rows(
    linear: Linearization, rows: Sequence[Row], exists: Sequence[Term], is_complex: dict[int, bool]
) -> list[_SparseRow]:
    """Differentiate values, each given as two rows for its real and imaginary part."""
    found, combined = sparse_jacobian(linear, rows), []
    for condition, *pair in zip(exists, found[::2], found[1::2], strict=True):
        zero, zero_or_nan = condition.lift(0), condition.choose(0, math.nan)
        of_re, of_im = ({at: tangent.masked(zero_or_nan) for at, tangent in row.items()} for row in pair)
        numbers = sorted({part | 1 for part in (*of_re, *of_im)}, reverse=True)  # those of real parts are odd
        combined.append({at: wirtinger(of_re, of_im, at, zero, is_complex[at]) for at in numbers})
    return combined
