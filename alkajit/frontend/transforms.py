"""Transforms of a function's lowered results: gradients, VJPs and masking."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from alkajit.errors import UnsupportedError
from alkajit.ir import Op, Term
from alkajit.ir.analysis.taint import tainted
from alkajit.ir.routine import Element, Result, Source
from alkajit.support import lazy
from .functions.complex_numbers import Complex, Number, plus
from .lowering.inputs import Inputs
from .reading.outputs import checked_shape
from .variables import Entry, Variables

if TYPE_CHECKING:
    from . import table_results
else:
    table_results = lazy.module(".table_results", __package__)

# In a table of no more entries, it is quicker to compare each look-up with each entry than to scatter.
MAX_TESTED_ENTRIES = 32
_MAX_TESTED_WITHOUT_LOOPS = 96  # in `value_and_grad`, whose one kernel is then quicker on a GPU
_MAX_TESTED_PER_POINT = 256  # without a sum, each point stores every entry anyway
_MAX_UNROLLED_ENTRIES = 1024  # of a table whose Sums may be unrolled, so that they read fixed entries


class LoweredResult(NamedTuple):
    """A result array's description, and the terms that fill it."""

    result: Result
    terms: list[Term]

    @classmethod
    def of(cls, numbers: Sequence[Number], shape: tuple[int, ...], is_complex: bool) -> "LoweredResult":
        if is_complex:
            parts = [part for z in map(Complex.of, numbers) for part in (z.re, z.im)]
        else:
            parts = [z if isinstance(z, Term) else z.re for z in numbers]
        return cls(Result(Element.COMPLEX if is_complex else Element.REAL, shape), parts)

    @classmethod
    def by_table(cls, table: int, parts: Sequence[Sequence[Term]]) -> "LoweredResult":
        """A gradient by a whole table. `table_results.py` describes the terms of each part."""
        element = Element.COMPLEX if len(parts) > 1 else Element.REAL
        return cls(Result(element, table=table), [term for part in parts for term in part])

    @property
    def outputs(self) -> list[Term]:
        """The terms that the routine's program computes."""
        return self.terms if self.result.table is None else self.terms[:: table_results.TERMS_PER_PART]


class Transform(Protocol):
    """A step from a function's results to others. It may add arguments, and its `repr` identifies it."""

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]: ...


@runtime_checkable
class DerivativeMatrix(Transform, Protocol):
    """A Jacobian or a Hessian, as the modules that do not import `jacobians.py` know it."""

    order: int
    variables: tuple[tuple[int, Entry], ...]
    pattern: tuple[tuple[int, int], ...] | None


class Block(NamedTuple):
    """One array of a gradient: its shape, and the variable (argument, indices) for each of its elements.

    For all entries of a large table there is one variable, without indices.
    """

    shape: tuple[int, ...]
    variables: tuple[tuple[int, Entry], ...]

    @property
    def table(self) -> int | None:
        """The argument, if one variable stands for all its entries."""
        return self.variables[0][0] if len(self.variables) == 1 < math.prod(self.shape) else None

    def by_entries(self, table: int | None) -> "Block":
        """The block that lists each entry of this table. Without one, it stays as it is."""
        if table is None:
            return self
        return Block(self.shape, tuple((table, entry) for entry in np.ndindex(checked_shape(self.shape))))


class Gradient(NamedTuple):
    """The transform of a scalar into its value and gradient. For a complex z it gives Wirtinger's d/dz."""

    blocks: tuple[Block, ...]
    extents: tuple[tuple[int, tuple[int, ...]], ...] = ()  # that these tables must have
    most_tested: float = _MAX_TESTED_PER_POINT  # a table of more entries is scattered, if it is looked up

    @property
    def variables(self) -> tuple[tuple[int, Entry], ...]:
        """The variables that may get outputs of their own."""
        blocks = (
            block
            for block in self.blocks
            if block.table is None or math.prod(block.shape) <= _MAX_UNROLLED_ENTRIES
        )
        return tuple(variable for block in blocks for variable in block.by_entries(block.table).variables)

    @property
    def has_whole_tables(self) -> bool:
        return any(block.table is not None for block in self.blocks)

    def for_reduction(self, name: str) -> "Gradient":
        """The form that suits this reduction. Only a sum can be taken of scattered terms."""
        most = MAX_TESTED_ENTRIES if name in ("sum", "mean") else math.inf
        sizes = [math.prod(block.shape) for block in self.blocks if block.table is not None]
        is_same = all((size > most) == (size > self.most_tested) for size in sizes)
        return self if is_same else self._replace(most_tested=most)

    def by_entries(self) -> "Gradient":
        return self._replace(blocks=tuple([block.by_entries(block.table) for block in self.blocks]))

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        if len(results) != 1 or results[0].result.shape or results[0].result.element is Element.BOOL:
            raise not_scalar()
        ((result, terms),) = results
        for argument, extents in self.extents:
            inputs.use(argument, extents)
        variables = Variables(inputs)
        scattered = self._scattered(inputs) if self.has_whole_tables else set()
        blocks = [one if one.table in scattered else one.by_entries(one.table) for one in self.blocks]
        numbers = [
            [variables.fixed(*pair) for pair in block.variables if block.table is None] for block in blocks
        ]
        linear = variables.linearize(terms)
        gradients = [linear.pull_back([(part, part.lift(1))]) for part in linear.outputs]
        of_re, of_im = gradients[0], gradients[1] if len(terms) > 1 else {}
        zero_or_nan = has_value(linear.outputs).choose(0, math.nan)
        zero = zero_or_nan.lift(0)

        def derivative(number: int, is_complex: bool) -> Complex:
            z = wirtinger(of_re, of_im, number, zero, is_complex)
            return Complex(plus(z.re, zero_or_nan), plus(z.im, zero_or_nan))

        def by_table(table: int) -> LoweredResult:
            parts = [(zero_or_nan, part, zero) for part in linear.outputs]
            if table in inputs.complex_arguments:
                re, im = (part * 0.5 for part in [*linear.outputs, zero][:2])
                parts = [(zero_or_nan, re, im), (zero_or_nan, im, -re)]
            return LoweredResult.by_table(table, parts)

        transformed = [LoweredResult(result, linear.outputs)]
        for block, row in zip(blocks, numbers, strict=True):
            kinds = [argument in inputs.complex_arguments for argument, _ in block.variables]
            if block.table is None:
                entries = list(map(derivative, row, kinds))
                transformed.append(LoweredResult.of(entries, block.shape, len(terms) > 1 or any(kinds)))
            else:
                transformed.append(by_table(block.table))
        return transformed

    def _scattered(self, inputs: Inputs) -> set[int]:
        has_loops = any(node.op is Op.LOOP for node in inputs.builder.nodes)
        most = max(self.most_tested, 0 if has_loops else _MAX_TESTED_WITHOUT_LOOPS)
        return {table for table, extents in self.extents if math.prod(extents) > most} & inputs.looked_up


class WrtArg(NamedTuple):
    """An argument by which a VJP differentiates.

    A table's cotangent has the table's shape if it `is_scattered`, or if its `extents` are given. Otherwise
    it has a row for each of `entries`, which match indices only as written: -1 is not n - 1.
    """

    argument: int
    entries: tuple[Entry, ...] | None = None
    extents: tuple[int, ...] = ()
    is_scattered: bool = False

    def by_entries(self, extents: tuple[int, ...]) -> "WrtArg":
        """The same table, with an output for each of its entries."""
        return WrtArg(self.argument, tuple(np.ndindex(extents)), extents)


class Pullback(NamedTuple):
    """The transform to a vector-Jacobian product, from cotangents of `used` results to `wanted` arguments.

    Each result's cotangent becomes a new argument. A complex number counts as two real ones, as in PyTorch.
    """

    wanted: tuple[WrtArg, ...]
    used: tuple[int, ...]

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        terms, seeds = self._seeded(results, inputs)
        variables, numbers = Variables(inputs), []
        for argument, entries, extents, is_scattered in self.wanted:
            if extents:
                inputs.use(argument, extents)
            listed = () if is_scattered else [()] if entries is None else entries
            numbers.append([variables.fixed(argument, at, is_literal=not extents) for at in listed])
        zero, found, seeded = Term(inputs.builder, inputs.builder.constant(0)), dict[int, Term](), []
        if terms:
            linear = variables.linearize(terms)
            found = linear.pull_back(seeded := list(zip(linear.outputs, seeds, strict=True)))

        def cotangent(wrt: WrtArg, row: list[int]) -> LoweredResult:
            is_complex = wrt.argument in inputs.complex_arguments
            if wrt.is_scattered:
                total = functools.reduce(plus, itertools.starmap(operator.mul, seeded), zero)
                return LoweredResult.by_table(
                    wrt.argument, [(zero, total, zero), (zero, zero, total)][: 1 + is_complex]
                )
            entries = [Complex(found.get(number, zero), found.get(number - 1, zero)) for number in row]
            return LoweredResult.of(
                entries, () if wrt.entries is None else wrt.extents or (len(row),), is_complex
            )

        return list(map(cotangent, self.wanted, numbers))

    def _seeded(self, results: list[LoweredResult], inputs: Inputs) -> tuple[list[Term], list[Term]]:
        """Add the cotangents as arguments. Return the terms to differentiate, and the cotangent of each."""
        terms, seeds, dots = list[Term](), list[Term](), []
        for result, parts in map(results.__getitem__, self.used):
            if result.table is not None:
                weights, starts = inputs.add_shadow(result.table), range(len(terms), len(terms) + len(parts))
                for part, start in enumerate(starts[:: table_results.TERMS_PER_PART]):
                    dots.append((start, result.table, Source(weights, imaginary=bool(part))))
                terms += parts
                seeds += [part.lift(1) for part in parts]
                continue
            cotangents = inputs.add_argument(result.shape)
            if result.element is not Element.BOOL:
                terms += parts
                seeds += LoweredResult.of(cotangents, (), result.element is Element.COMPLEX).terms
        for dot in dots:
            terms = table_results.with_dot(terms, *dot, inputs)
        return terms, seeds


class MaskToIdentity(NamedTuple):
    """A transform that adds a mask argument, and gives masked points a reduction's identity, `neutral`."""

    neutral: float

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        is_kept = Complex.of(inputs.add_argument()[0]).re.equals(0)
        parts = self.neutral, self.neutral if math.isinf(self.neutral) else 0

        def masked(element: Element, number: int, term: Term) -> Term:
            if element is Element.BOOL:
                return term | ~is_kept if self.neutral > 0 else term & is_kept
            return is_kept.choose(term, parts[number % 2 if element is Element.COMPLEX else 0])

        return [
            LoweredResult(result, [masked(result.element, at, term) for at, term in enumerate(terms)])
            for result, terms in results
        ]


class MaskedReads(NamedTuple):
    """A transform that adds a mask argument per table, and returns whether a point reads a masked entry."""

    tables: tuple[int, ...]

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        sources, masks = list(inputs.numbers), {table: inputs.add_shadow(table) for table in self.tables}

        def marks_of(number: int) -> Term | None:
            argument, entry, _ = sources[number]
            return Complex.of(inputs.entry(masks[argument], entry, False)).re if argument in masks else None

        outputs = [term.position for result in results for term in result.terms]
        return [LoweredResult(Result(Element.BOOL), [tainted(inputs.builder, outputs, marks_of)])]


def without_scatters(step: Transform, extents: Sequence[tuple[int, ...]]) -> Transform:
    """The same transform with an output for each entry of its tables, whose extents are given by argument."""
    if isinstance(step, Pullback):
        wanted = [one.by_entries(extents[one.argument]) if one.is_scattered else one for one in step.wanted]
        return step._replace(wanted=tuple(wanted))
    return step.by_entries() if isinstance(step, Gradient) else step


def wirtinger(
    of_re: Mapping[int, Term], of_im: Mapping[int, Term], number: int, zero: Term, is_complex: bool
) -> Complex:
    """A value's derivative by the variable `number`, from those of its parts by the variable's parts."""
    by_re, by_im = (Complex(of_re.get(part, zero), of_im.get(part, zero)) for part in (number, number - 1))
    return (by_re - by_im.times_i) * 0.5 if is_complex else by_re


def has_value(parts: Sequence[Term]) -> Term:
    """Whether a value is no NaN. One that is has no derivative, though its formula may."""
    return functools.reduce(operator.and_, (part.apply(Op.IS_NUMBER) for part in parts))


def not_scalar(method: str = "value_and_grad") -> UnsupportedError:
    return UnsupportedError(
        f"{method} needs a function of one number, not of a condition, a matrix or a list",
        "Compile that number alone: `matrix[0, 0]`, say, or with `list=False` for sympy.cse. "
        "For the derivatives of several numbers, use `jacobian`.",
    )
