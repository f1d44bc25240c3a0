"""A function as the libraries that wrap arrays see it: one value for each argument, and a list of results."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alkajit.codegen.reduction import reduced_dtype
from alkajit.codegen.results import element_dtype
from alkajit.egraph.speed import Speed
from alkajit.frontend.formula import Formula
from alkajit.frontend.serialize.formula_state import read_formula, state_of
from alkajit.frontend.transforms import MaskedReads, MaskToIdentity, Pullback, Transform, WrtArg
from alkajit.frontend.variables import Entry
from alkajit.ir import Kind, Op
from alkajit.ir.routine import Routine
from alkajit.runtime.cache import keep
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.options import Options, read_device, read_dtype
from alkajit.runtime.reduction_axes import Reduction
from alkajit.runtime.values import is_complex, result_dtype
from alkajit.support.compile_status import compile_status
from .dispatcher import Dispatcher

_RELATIVES_KEPT = 64


class AbstractResult(NamedTuple):
    """What follows from the dtypes and the numbers of axes of a call's values."""

    dtype: np.dtype[Any]  # of the reals that it computes with
    indexed: list[int]  # by argument: its leading axes that the expression indexes. The others broadcast.
    results: list[ShapeDtype]  # with the shape that comes before the batch axes
    entries: dict[int, tuple[Entry, ...] | None]  # by table: those that it reads, or None if it looks some up


class FlatFunction:
    """Calling it gives wrapped values to their libraries again, so wrappers nest."""

    def __init__(
        self,
        formula: Formula,
        options: Options,
        transforms: tuple[Transform, ...],
        names: Sequence[str],
        dispatcher: Dispatcher,
        reduction: Reduction | None = None,
    ) -> None:
        self.formula = formula
        self.options = options
        self.transforms = transforms
        self.names = names
        self.dispatcher = dispatcher
        self.reduction = reduction
        self._relatives: dict[object, FlatFunction] = {}

    @classmethod
    def of(
        cls,
        formula: Formula,
        options: Options,
        transforms: tuple[Transform, ...] = (),
        names: Sequence[str] | None = None,
    ) -> "FlatFunction":
        """This raises whatever is wrong with the formula."""
        place, math = read_device(options.device), options.math
        dtype, in_complex = (None, False) if options.dtype is None else read_dtype(options.dtype)
        with compile_status("reading the expression"):
            for_reals = formula.lower((), in_complex, transforms, math)

        def lower(complex_arguments: frozenset[int]) -> Routine:
            if not complex_arguments:
                return for_reals
            return formula.lower(complex_arguments, in_complex, transforms, math)

        names = formula.arguments.names if names is None else names
        dispatcher = Dispatcher(lower, names, place, dtype, math, Speed(options.effort, place))
        return cls(formula, options, transforms, names, dispatcher)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self.dispatcher.run(values, function=self)

    def reducing(self, reduction: Reduction | None) -> "FlatFunction":
        """With this reduction in place of its own."""
        if not (other := self._relatives.get(reduction)):
            dispatcher = self.dispatcher.reducing(reduction)
            other = FlatFunction(
                self.formula, self.options, self.transforms, self.names, dispatcher, reduction
            )
            keep(self._relatives, reduction, other, _RELATIVES_KEPT)
        return other

    def in_precision(self, dtype: np.dtype[Any]) -> "FlatFunction":
        """With this precision, whatever the dtypes of its values."""
        if not (other := self._relatives.get(key := ("precision", dtype))):
            other = FlatFunction.of(
                self.formula, self.options._replace(dtype=dtype.name), self.transforms, self.names
            )
            other = other.reducing(self.reduction) if self.reduction else other
            keep(self._relatives, key, other, _RELATIVES_KEPT)
        return other

    def pullback(self, wanted: tuple[WrtArg, ...], used: tuple[int, ...]) -> "FlatFunction":
        """Of its values at each point, whatever its reduction. `Pullback` says what it takes and gives."""
        step = Pullback(wanted, used)
        if not (other := self._relatives.get(("pullback", step))):
            names = [*self.names, *(f"the cotangent of result {number}" for number in used)]
            names += [
                f"an index of {self.names[one.argument]}" for one in wanted for _ in range(2 * one.axes)
            ]
            other = FlatFunction.of(self.formula, self.options, (*self.transforms, step), names)
            keep(self._relatives, ("pullback", step), other, _RELATIVES_KEPT)
        return other

    def mask_to_identity(self, neutral: float, dtype: np.dtype[Any]) -> "FlatFunction":
        """See `MaskToIdentity`. It has no reduction, and the precision `dtype`."""
        return self._with_masks(MaskToIdentity(neutral), 1, dtype)

    def masked_reads(self, tables: tuple[int, ...], dtype: np.dtype[Any]) -> "FlatFunction":
        """See `MaskedReads`. It has no reduction, and the precision `dtype`."""
        return self._with_masks(MaskedReads(tables), len(tables), dtype)

    def _with_masks(self, step: Transform, count: int, dtype: np.dtype[Any]) -> "FlatFunction":
        if not (other := self._relatives.get(key := ("masks", step, dtype))):
            # The masks would make it float64.
            options = self.options._replace(dtype=self.options.dtype or dtype.name)
            other = FlatFunction.of(
                self.formula, options, (*self.transforms, step), [*self.names, *["a mask"] * count]
            )
            keep(self._relatives, key, other, _RELATIVES_KEPT)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """For Dask's workers, which run the same release. It is no stored format."""
        return _load, (state_of(self.formula), self.options, self.transforms, self.names, self.reduction)

    def abstract_eval(self, values: Sequence[Any]) -> AbstractResult:
        """Each value is a Python number, or has a `shape` and a NumPy `dtype`."""
        routine = self.dispatcher.specialization(
            frozenset(n for n, one in enumerate(values) if is_complex(one))
        ).routine
        dtype = result_dtype(values) if self.dispatcher.dtype is None else self.dispatcher.dtype
        extents = [routine.tables.get(number, ()) for number in range(len(values))]
        shapes = [getattr(value, "shape", ()) for value in values]
        indexed = [len(shape if one is None else one) for shape, one in zip(shapes, extents, strict=True)]
        dtype_of = functools.partial(reduced_dtype, self.reduction.name) if self.reduction else element_dtype
        results = [ShapeDtype(result.shape, dtype_of(result, dtype)) for result in routine.results]
        return AbstractResult(dtype, indexed, results, _entries_read(routine))


def _load(state: Any, options: Any, transforms: Any, names: Any, reduction: Any) -> FlatFunction:
    return FlatFunction.of(read_formula(state), options, transforms, names).reducing(reduction)


def _entries_read(routine: Routine) -> dict[int, tuple[Entry, ...] | None]:
    read: dict[int, dict[Any, None]] = {argument: {} for argument in routine.tables}
    looked_up = set()
    for node in routine.program.nodes:
        if node.op is Op.INPUT and (source := routine.sources[node.number]).argument in read:
            read[source.argument][source.entry] = None
            looked_up |= {source.argument} if node.kind is Kind.TABLE else set()
    return {argument: None if argument in looked_up else tuple(entries) for argument, entries in read.items()}


def evaluate_now(args: Any, expr: Any, values: Sequence[Any], options: Options) -> Any:
    """Evaluate one expression for alkajit's own use. Unlike a call, this is never recorded by `capture`."""
    (result,) = FlatFunction.of(Formula(args, expr), options)(values)
    return result
