"""The frontend's entry point: checks what `lambdify` is given, and lowers it to routines."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from alkajit.ir import Builder, Program, Term
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.ir.routine import NO_PROGRAM, ComplexSource, Element, HostCheck, Result, Routine, is_sparse
from alkajit.support import collector, fenv, lazy
from .functions.complex_numbers import Complex
from .functions.values import Truth, Value, are_real, as_number, entries_of
from .lowering.complex_steps import ComplexPass, Lowered
from .lowering.context import Context, LoopKey, NeedsComplex
from .lowering.inputs import Inputs
from .lowering.unrolling import loops_to_unroll
from .lowering.walk import Walk
from .reading.arguments import read_arguments
from .reading.assignments import define, run_cse
from .reading.custom_functions import CustomFunctions
from .reading.outputs import read_outputs
from .reading.size import checked_size
from .reading.sympy_dag import ARITHMETIC, Structure
from .transforms import (
    DerivativeMatrix,
    Gradient,
    LoweredResult,
    MaskedReads,
    MaskToIdentity,
    Transform,
    without_scatters,
)

if TYPE_CHECKING:
    from . import table_results
    from . import wrt as wrt_reader
else:
    table_results = lazy.module(".table_results", __package__)
    wrt_reader = lazy.module(".wrt", __package__)

_MASKS = frozenset({MaskedReads, MaskToIdentity})  # every other transform differentiates
_FEW_OPERATIONS = 64  # with no more, finding equal subexpressions takes longer than lowering them again
_MAX_KEPT_SUMMARIES = 20_000  # for the next lowering, which they speed up by a fifth. Each takes 400 bytes.
_ALWAYS_LOWER_OPERANDS = ARITHMETIC | {sp.exp, sp.Abs, sp.conjugate, sp.re, sp.im}


class Formula:
    """A function's checked arguments and SymPy outputs, ready to be lowered."""

    def __init__(self, args: Any, expr: Any, custom: CustomFunctions | None = None, cse: Any = False) -> None:
        self._structure = Structure()
        self.arguments = read_arguments(args, self._structure)
        self.custom = custom or CustomFunctions()
        assignments, reduced = run_cse(cse, expr)
        outputs, self.arrange = read_outputs(reduced)
        entries = [entry for output in outputs for entry in output.entries]
        self.size = checked_size([value for _, value in assignments] + entries if assignments else entries)
        self.outputs = define(self._structure, assignments, outputs) if assignments else outputs
        self.assignments = self._structure.definitions  # in order, and each symbol only once

    @fenv.keeping
    @collector.pausing
    def lower(
        self,
        complex_arguments: Collection[int] = (),
        is_complex: bool = False,
        transforms: Sequence[Transform] = (),
        math: str = "strict",
        is_differentiable: bool = False,
    ) -> Routine:
        """Lower the formula to IR. It is complex if `is_complex`, or if it has a complex argument or value.

        The `transforms`, such as a gradient, are applied to the results in order, and may add arguments.
        Unless `math` is strict, polynomials whose terms cancel are factored. With `is_differentiable`, the
        routine also keeps a copy of the program that has its custom derivatives.
        """
        if complex_arguments:
            is_complex |= min(complex_arguments) < len(self.arguments.symbols)
        context, walked = self._walk(complex_arguments, is_complex, math, transforms)
        values = iter(walked)
        arrays = [_as_array([next(values) for _ in entries], shape) for entries, shape in self.outputs]
        has_complex = Complex in [type(entry) for entries, _ in arrays for entry in entries]
        results = [_lowered_result(entries, shape, has_complex) for entries, shape in arrays]
        inputs, builder = context.inputs, context.builder
        is_regroupable = math != "strict" and context.complex_steps.are_worth_regrouping
        complex_source = _complex_source(context, results, transforms) if is_regroupable else None
        # Regrouping may find other zeros, so its outputs must include them.
        results = _transformed(results, transforms, inputs, may_omit_zeros=not complex_source)

        outputs = [term.position for result in results for term in result.outputs]
        has_tables = any(lowered.result.table is not None for lowered in results)
        host_checks, host_program = _host_checks(context) if context.host_checks else ((), NO_PROGRAM)
        signature = outputs, len(inputs.numbers), _nonnegative(inputs)

        def by_entries(extents: Sequence[tuple[int, ...]]) -> Routine:
            steps = [without_scatters(step, extents) for step in transforms]
            return self.lower(complex_arguments, is_complex, steps, math)

        return Routine(
            checkpoint(builder.finish(*signature), Phase.SOURCE, "the frontend"),
            tuple(inputs.numbers),
            tuple([lowered.result for lowered in results]),
            inputs.tables,
            frozenset([source for source in inputs.numbers if source.entry]) - inputs.required_entries,
            host_checks,
            host_program,
            not _MASKS.issuperset(map(type, transforms)),
            builder.finish_differentiable(*signature) if is_differentiable else None,
            complex_source,
            table_results.scatters(results, inputs, signature[-1]) if has_tables else (),
            by_entries if has_tables else None,
        )

    def gradient(self, wrt: Any) -> Gradient:
        """Build the transform that differentiates by `wrt`, as the user gave it to `value_and_grad`."""
        return wrt_reader.read_gradient(wrt, Inputs(Builder(), self.arguments, self._structure, ()))

    def _walk(
        self, complex_arguments: Collection[int], is_complex: bool, math: str, transforms: Sequence[Transform]
    ) -> tuple[Context, list[Value]]:
        """Lower all outputs, restarting if they prove complex or stale, or have long loops to unroll."""
        exprs, exact = [entry for output in self.outputs for entry in output.entries], set[int]()
        is_complex = is_complex or self._is_sure_to_be_complex(exprs)
        structure, unrolled = self._structure.copy(), dict[LoopKey, int]()
        while True:
            context = Context(self.arguments, structure, complex_arguments, is_complex, math, exact)
            context.unrolled = unrolled
            context.is_for_jacobian = any(isinstance(one, DerivativeMatrix) for one in transforms)
            try:
                values = Walk(context, self.custom, self.size.operations > _FEW_OPERATIONS).values(exprs)
            except NeedsComplex:
                is_complex, exact = True, set()
                continue
            if transforms and not unrolled and (unrolled := _loops_to_unroll(context, values, transforms)):
                continue
            if not context.is_stale:
                if structure.size <= _MAX_KEPT_SUMMARIES:
                    self._structure = structure
                return context, values
            exact = context.exact

    def _is_sure_to_be_complex(self, exprs: Sequence[Any]) -> bool:
        """Whether lowering must meet `I`, so that a try in real arithmetic would be wasted."""
        if not self.size.has_imaginary_unit or self.custom.has_names:
            return False
        kinds = _ALWAYS_LOWER_OPERANDS.difference(map(type, self.arguments.symbols))
        pending, seen = list(exprs), set()
        while pending:
            if (expr := pending.pop()) is sp.I:
                return True
            if type(expr) in kinds and id(expr) not in seen:
                seen.add(id(expr))
                pending += expr.args
        return False


def _loops_to_unroll(
    context: Context, values: list[Value], transforms: Sequence[Transform]
) -> dict[LoopKey, int]:
    tables, derivatives = set[int](), sum(getattr(value, "size", 1) for value in values)
    for transform in (one for one in transforms if isinstance(one, Gradient | DerivativeMatrix)):
        if entries := [argument for argument, entry in transform.variables if entry]:
            tables.update(entries)
            derivatives *= len(entries) ** (1 if isinstance(transform, Gradient) else transform.order)
    return loops_to_unroll(context, tables, derivatives)


def _complex_source(
    context: Context, results: Sequence[LoweredResult], transforms: Sequence[Transform]
) -> ComplexSource | None:
    """Keep what was lowered, for a pass that must know the call but run before the transforms."""
    inputs, steps = context.inputs.copy_for(context.builder), list(context.complex_steps.by_result.values())
    outputs = tuple([term.position for result in results for term in result.terms])
    program = Program(tuple(context.builder.nodes), outputs, len(inputs.numbers), _nonnegative(inputs))
    numbers = context.inputs.numbers  # with those that the transforms are about to add
    lowered = Lowered(program, context.builder.custom_derivatives.copy(), steps)

    @fenv.keeping
    @collector.pausing
    def run(complex_pass: ComplexPass) -> Program:
        own = inputs.copy_for(builder := Builder())
        own.numbers = numbers.copy()
        terms = (Term(builder, position) for position in complex_pass(lowered, builder))
        new = [LoweredResult(result, [next(terms) for _ in old]) for result, old in results]
        first = len(builder)
        new = _transformed(new, transforms, own, may_omit_zeros=False)
        builder.make_fusible(first)  # the derivatives of complex products are complex products too
        positions = [term.position for result in new for term in result.outputs]
        finished = builder.finish(positions, len(own.numbers), _nonnegative(own))
        return checkpoint(finished, Phase.SOURCE, "regrouping complex values")

    return (
        None
        if program.counters
        else ComplexSource(run, lambda: lowered.encoded() + repr(transforms).encode())
    )


def _transformed(
    results: list[LoweredResult], transforms: Sequence[Transform], inputs: Inputs, may_omit_zeros: bool
) -> list[LoweredResult]:
    """Apply the transforms. Each takes terms for all entries, but may give them only for the nonzeros."""
    for number, transform in enumerate(transforms, 1):
        may_stay_sparse = may_omit_zeros and number == len(transforms)
        results = [_with_zeros(one, inputs.builder, may_stay_sparse) for one in transform.of(results, inputs)]
    return results


def _with_zeros(lowered: LoweredResult, builder: Builder, may_stay_sparse: bool) -> LoweredResult:
    result, nonzero_terms = lowered
    if result.nonzeros is None or (may_stay_sparse and is_sparse(len(result.nonzeros), result.entries)):
        return lowered
    parts = 2 if result.element is Element.COMPLEX else 1
    terms = [Term(builder, builder.constant(0))] * (parts * result.entries)
    for number, entry in enumerate(result.nonzeros):
        terms[parts * entry : parts * (entry + 1)] = nonzero_terms[parts * number : parts * (number + 1)]
    return LoweredResult(result._replace(nonzeros=None), terms)


def _nonnegative(inputs: Inputs) -> frozenset[int]:
    return frozenset([number for number, promise in inputs.promises.items() if promise.low >= 0])


def _as_array(values: list[Value], shape: tuple[int, ...] | None) -> tuple[list[Value], tuple[int, ...]]:
    if shape is None and isinstance(values[0], np.ndarray):
        return [entry.simplest for entry in entries_of(values[0])], values[0].shape
    return values, shape or ()


def _lowered_result(entries: list[Value], shape: tuple[int, ...], is_complex: bool) -> LoweredResult:
    if not is_complex and are_real(entries):
        return LoweredResult(Result(Element.REAL, shape), entries)
    if entries and all(isinstance(entry, Truth) for entry in entries):
        conditions = [entry.holds for entry in entries if isinstance(entry, Truth)]
        return LoweredResult(Result(Element.BOOL, shape), conditions)
    return LoweredResult.of(list(map(as_number, entries)), shape, is_complex)


def _host_checks(context: Context) -> tuple[tuple[HostCheck, ...], Program]:
    """Deduplicate the index and loop-bound checks that run before a launch, and build what they read."""
    n_inputs, numbers = len(context.inputs.numbers), dict[int, int]()

    def number(term: Term) -> int:
        return numbers.setdefault(term.position, len(numbers))

    host_checks = [
        HostCheck(
            number(value),
            tuple((number(loop.counter), number(loop.length)) for loop in place.loops),
            place.guarded,
            table,
            counter,
        )
        for value, place, table, counter in context.host_checks
    ]
    program = checkpoint(context.builder.finish(list(numbers), n_inputs), Phase.HOST_CHECKS, "the frontend")
    return tuple(dict.fromkeys(host_checks)), program
