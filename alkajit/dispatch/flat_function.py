"""A function as the libraries that wrap arrays see it: one value for each argument, and a list of results."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from alkajit.codegen.reduction import reduced_dtype
from alkajit.codegen.results import element_dtype
from alkajit.egraph.speed import Speed
from alkajit.frontend.formula import Formula
from alkajit.frontend.transforms import Gradient, MaskedReads, MaskToIdentity, Pullback, Transform, WrtArg
from alkajit.frontend.variables import Entry
from alkajit.ir import Kind, Op
from alkajit.ir.routine import Routine
from alkajit.planning.operands import indexed_axes
from alkajit.planning.specialization import specializer
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.options import Options, read_device, read_dtype
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.values import result_dtype
from alkajit.support import fenv, lazy
from alkajit.support.compile_status import compile_status
from alkajit.support.lru import LruCache
from . import dry_run
from .dispatcher import Dispatcher

if TYPE_CHECKING:
    from alkajit.frontend import jacobians
    from alkajit.frontend.serialize import formula_state
else:
    jacobians = lazy.module("alkajit.frontend.jacobians")
    formula_state = lazy.module("alkajit.frontend.serialize.formula_state")

_RELATIVES_KEPT = 64
_QUICK_SIZE = 200  # operations. With fewer, the status line's thread would be much of the wait.

# Lets another library take over a call, given whether that has `out` and `stream`. None if no library does.
Intercept = Callable[["FlatFunction", Sequence[Any], bool, bool], list[Any] | None]


class AbstractResult(NamedTuple):
    """The result of abstract evaluation: what follows from the dtypes and ranks of a call's values."""

    dtype: np.dtype[Any]  # of the reals that it computes with
    indexed: list[int]  # by argument: its leading axes that the expression indexes. The others broadcast.
    results: list[ShapeDtype]  # with the shape that comes before the batch axes
    entries: dict[int, tuple[Entry, ...] | None]  # by table: those that it reads, or None if it looks some up


class FlatFunction:
    """A compiled function that takes a flat list of arguments and returns a flat list of results.

    It holds a formula, options, transforms and any reduction. `intercept` may take over any call that has no
    fast path, and may call the function again, so wrappers nest.
    """

    def __init__(
        self,
        formula: Formula,
        options: Options,
        transforms: tuple[Transform, ...],
        dispatcher: Dispatcher,
        intercept: Intercept | None,
    ) -> None:
        self.formula = formula
        self.options = options
        self.transforms = transforms
        self.dispatcher = dispatcher
        self.names, self.reduction = dispatcher.names, dispatcher.reduction
        self._intercept = intercept
        self._relatives: LruCache[FlatFunction] = LruCache(_RELATIVES_KEPT)

    @classmethod
    def of(
        cls,
        formula: Formula,
        options: Options,
        intercept: Intercept | None = None,
        transforms: tuple[Transform, ...] = (),
        names: Sequence[str] | None = None,
    ) -> "FlatFunction":
        """Lower the formula for real arguments, which raises whatever is wrong with it."""
        device, math = read_device(options.device), options.math
        dtype, in_complex = (None, False) if options.dtype is None else read_dtype(options.dtype)
        is_quick = formula.size.operations <= _QUICK_SIZE
        first_lower = formula.lower if is_quick else compile_status("reading the expression")(formula.lower)
        for_reals = first_lower((), in_complex, transforms, math)

        def lower(complex_arguments: frozenset[int]) -> Routine:
            if not complex_arguments:
                return for_reals
            return formula.lower(complex_arguments, in_complex, transforms, math)

        specialization = specializer(lower, math, Speed(options.effort, device))
        dispatcher = Dispatcher(specialization, names or formula.arguments.names, device, dtype)
        return cls(formula, options, transforms, dispatcher, intercept)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        results = None if dry_run.is_on() else self.dispatcher.fast_paths.call(values, None, None)
        return results or self.slow_path(values)

    def slow_path(
        self,
        values: Sequence[Any],
        outs: list[Any] | None = None,
        out_names: Sequence[str] = (),
        stream: Any = None,
    ) -> list[Any]:
        """Run a call that has no fast path. Unlike the dispatcher's own, this takes wrapped arrays too."""
        if fenv.are_flushed():
            with fenv.kept():
                return self.slow_path(values, outs, out_names, stream)
        results = self._intercept and self._intercept(self, values, outs is not None, stream is not None)
        return self.dispatcher.slow_path(values, outs, out_names, stream) if results is None else results

    def reducing(self, reduction: Reduction | None) -> "FlatFunction":
        """The same function with this reduction in place of its own."""
        if not (known := self._relatives.entry(reduction)):
            base = self._suited_to(reduction.name) if reduction else self
            dispatcher = base.dispatcher.reducing(reduction)
            known.append(
                FlatFunction(self.formula, self.options, base.transforms, dispatcher, self._intercept)
            )
        return known[0]

    def in_precision(self, dtype: np.dtype[Any]) -> "FlatFunction":
        """The same function in this precision, whatever the dtypes of its values."""
        other = self.transformed(dtype=dtype.name)
        return other.reducing(self.reduction) if self.reduction else other

    def pullback(self, wanted: tuple[WrtArg, ...], used: tuple[int, ...]) -> "FlatFunction":
        """The function's pointwise VJP, without any reduction. `Pullback` describes the added arguments."""
        cotangents = (f"the cotangent of result {number}" for number in used)
        return self.transformed(Pullback(wanted, used), names=cotangents)

    def pushforward(self, wanted: tuple[int, ...], used: tuple[int, ...]) -> "FlatFunction":
        """The function's pointwise JVP, without any reduction. It also takes the tangents of `wanted`."""
        names = (f"the tangent of {self.names[argument]}" for argument in wanted)
        return self.transformed(jacobians.Pushforward(wanted, used), names=names)

    def mask_to_identity(self, neutral: float, dtype: np.dtype[Any]) -> "FlatFunction":
        """The function with an added mask argument: masked points give `neutral`, a reduction's identity."""
        # The precision is fixed, since the mask would otherwise make it float64.
        return self.transformed(
            MaskToIdentity(neutral), names=["a mask"], dtype=self.options.dtype or dtype.name
        )

    def masked_reads(self, tables: tuple[int, ...], dtype: np.dtype[Any]) -> "FlatFunction":
        """The function that tells which points read a masked table entry. The masks are added arguments."""
        names = ["a mask"] * len(tables)
        return self.transformed(MaskedReads(tables), names=names, dtype=self.options.dtype or dtype.name)

    def transformed(
        self, *steps: Transform, names: Iterable[str] = (), dtype: str | None = None
    ) -> "FlatFunction":
        """The function with further transforms and no reduction. `names` names the arguments they add."""

        def create() -> FlatFunction:
            options = self.options._replace(dtype=dtype or self.options.dtype)
            transforms = self.transforms + steps
            return FlatFunction.of(self.formula, options, self._intercept, transforms, [*self.names, *names])

        # The transforms are tuples, so those of two classes may be equal.
        return self._relatives.get_or_create((dtype, *map(type, steps), *steps), create)

    def _suited_to(self, reduction: str) -> "FlatFunction":
        """The same function, with any gradient in the form for this reduction."""
        first = self.transforms[0] if self.transforms else None
        if not isinstance(first, Gradient) or (suited := first.for_reduction(reduction)) is first:
            return self
        steps = suited, *self.transforms[1:]
        create = functools.partial(
            FlatFunction.of, self.formula, self.options, self._intercept, steps, self.names
        )
        return self._relatives.get_or_create(suited.most_tested, create)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it for Dask's workers, which run the same release. This is no stored format."""
        rest = self.options, self._intercept, self.transforms, self.names
        return _load, (formula_state.state_of(self.formula), self.reduction, *rest)

    def abstract_eval(self, values: Sequence[Any]) -> AbstractResult:
        """Find the results' shapes and dtypes. A value is a number, or has a `shape` and a NumPy `dtype`."""
        routine = self.dispatcher.specialization_for(values).routine
        dtype = result_dtype(values) if self.dispatcher.dtype is None else self.dispatcher.dtype
        extents = [routine.tables.get(number, ()) for number in range(len(values))]
        shapes = [getattr(value, "shape", ()) for value in values]
        indexed = [len(shape if one is None else one) for shape, one in zip(shapes, extents, strict=True)]

        def table_shape(argument: int) -> tuple[int, ...]:
            return tuple(
                [extent for extent, _ in indexed_axes([(n, 0) for n in shapes[argument]], extents[argument])]
            )

        dtype_of = functools.partial(reduced_dtype, self.reduction.name) if self.reduction else element_dtype
        results = [
            ShapeDtype(one.shape if one.table is None else table_shape(one.table), dtype_of(one, dtype))
            for one in routine.results
        ]
        return AbstractResult(dtype, indexed, results, _entries_read(routine))


def _load(state: Any, reduction: Reduction | None, *rest: Any) -> FlatFunction:
    return FlatFunction.of(formula_state.read_formula(state), *rest).reducing(reduction)


def _entries_read(routine: Routine) -> dict[int, tuple[Entry, ...] | None]:
    read: dict[int, dict[Any, None]] = {argument: {} for argument in routine.tables}
    looked_up = set()
    for program in routine.programs:
        for node in map(program.nodes.__getitem__, program.positions(Op.INPUT)):
            if (
                node.number < len(routine.sources)
                and (source := routine.sources[node.number]).argument in read
            ):
                read[source.argument][source.entry] = None
                looked_up |= {source.argument} if node.kind is Kind.TABLE else set()
    return {argument: None if argument in looked_up else tuple(entries) for argument, entries in read.items()}


def evaluate_now(args: Any, expr: Any, values: Sequence[Any], options: Options) -> Any:
    """Evaluate one expression for alkajit's own use. Unlike a call, this is never recorded by `capture`."""
    (result,) = FlatFunction.of(Formula(args, expr), options)(values)
    return result
