"""Transforms of a function's lowered results: gradients, VJPs and masking."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from alkajit.errors import UnsupportedError
from alkajit.ir import Op, Term
from alkajit.ir.analysis.taint import tainted
from alkajit.ir.routine import Element, Result
from .functions.complex_numbers import Complex, Number, plus
from .lowering.inputs import Inputs
from .variables import Entry, Variables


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


class Transform(Protocol):
    """A step from a function's results to others. It may add arguments, and its `repr` identifies it."""

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]: ...


class Block(NamedTuple):
    """One array of a gradient: its shape, and the variable (argument, indices) for each of its elements."""

    shape: tuple[int, ...]
    variables: tuple[tuple[int, Entry], ...]


class Gradient(NamedTuple):
    """The transform of a scalar into its value and gradient. For a complex z it gives Wirtinger's d/dz."""

    blocks: tuple[Block, ...]
    extents: tuple[tuple[int, tuple[int, ...]], ...] = ()  # that these tables must have

    @property
    def variables(self) -> tuple[tuple[int, Entry], ...]:
        return tuple(variable for block in self.blocks for variable in block.variables)

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        if len(results) != 1 or results[0].result.shape or results[0].result.element is Element.BOOL:
            raise not_scalar()
        ((result, terms),) = results
        for argument, extents in self.extents:
            inputs.use(argument, extents)
        variables = Variables(inputs)
        numbers = [[variables.fixed(*pair) for pair in block.variables] for block in self.blocks]
        linear = variables.linearize(terms)
        gradients = [linear.pull_back([(part, part.lift(1))]) for part in linear.outputs]
        of_re, of_im = gradients[0], gradients[1] if len(terms) > 1 else {}
        zero_or_nan = has_value(linear.outputs).choose(0, math.nan)

        def derivative(number: int, is_complex: bool) -> Complex:
            z = wirtinger(of_re, of_im, number, zero_or_nan.lift(0), is_complex)
            return Complex(plus(z.re, zero_or_nan), plus(z.im, zero_or_nan))

        transformed = [LoweredResult(result, linear.outputs)]
        for block, row in zip(self.blocks, numbers, strict=True):
            kinds = [argument in inputs.complex_arguments for argument, _ in block.variables]
            is_complex = len(terms) > 1 or any(kinds)
            transformed.append(LoweredResult.of(list(map(derivative, row, kinds)), block.shape, is_complex))
        return transformed


class WrtArg(NamedTuple):
    """An argument by which a VJP differentiates. For a table, the cotangent has a row for each of `entries`.

    If the table's indices are computed at run time, `axes` is their number, and the VJP is by one entry at a
    time. Two extra arguments per axis select that entry: its index, and its index minus the axis's extent.
    """

    argument: int
    entries: tuple[Entry, ...] | None = None
    axes: int = 0


class Pullback(NamedTuple):
    """The transform to a vector-Jacobian product, from cotangents of `used` results to `wanted` arguments.

    Each result's cotangent becomes a new argument, and the arguments for `WrtArg.axes` follow them. A complex
    number counts as two real ones, as in PyTorch.
    """

    wanted: tuple[WrtArg, ...]
    used: tuple[int, ...]

    def of(self, results: list[LoweredResult], inputs: Inputs) -> list[LoweredResult]:
        terms: list[Term] = []
        seeds: list[Term] = []
        for result, parts in map(results.__getitem__, self.used):
            cotangents = inputs.add_argument(result.shape)
            if result.element is not Element.BOOL:
                terms += parts
                seeds += LoweredResult.of(cotangents, (), result.element is Element.COMPLEX).terms
        variables = Variables(inputs)
        numbers = [
            [variables.indexed(argument, axes)]
            if axes
            else [
                variables.fixed(argument, at, is_literal=True)
                for at in ([()] if entries is None else entries)
            ]
            for argument, entries, axes in self.wanted
        ]
        found: dict[int, Term] = {}
        if terms:
            linear = variables.linearize(terms)
            found = linear.pull_back(list(zip(linear.outputs, seeds, strict=True)))
        zero = Term(inputs.builder, inputs.builder.constant(0))
        return [
            LoweredResult.of(
                [Complex(found.get(number, zero), found.get(number - 1, zero)) for number in row],
                () if entries is None else (len(entries),),
                argument in inputs.complex_arguments,
            )
            for (argument, entries, _), row in zip(self.wanted, numbers, strict=True)
        ]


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
