"""All that follows from a call's dtypes, shapes and strides on any target, worked out once for many calls.

What changes from call to call comes as words: for each argument a scalar's value or an array's address,
and then the address of each result.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..codegen.frame import MOST_PRELOADED, Signature
from ..codegen.results import element_dtype
from ..ir.routine import Result
from .boxes import Box, cut
from .cache.programs import Keyed
from .lanes import Lanes, Reduction
from .launch import Operand, bind_launch
from .layout import Form
from .operands import View, view_of, whole_views
from .overlaps import Overlaps
from .probes import run_probes
from .reducing import Reducing
from .target import Kernel, Launch, Target, Words
from .values import is_complex, result_dtype, result_shape
from .variant import Variant

# Takes the words and the handle of a stream.
Run = Callable[[Words, int], None]


class Batch:
    """`values` are scalars, or arrays of dtypes that kernels read. It keeps none of them."""

    def __init__(
        self,
        variant: Variant,
        names: Sequence[str],
        values: Sequence[Any],
        dtype: np.dtype[Any] | None,
        reduction: Reduction | None = None,
    ) -> None:
        self.variant = variant
        self.reduction = reduction
        self._names = names
        routine, program = variant.routine, variant.whole.program
        self.views = whole_views(routine, names, values)
        self.dtype = dtype = result_dtype(values) if dtype is None else dtype
        self.shape = result_shape(names, [view.shape if view else () for view in self.views], routine.results)
        self.points = math.prod(self.shape)
        self.lanes = Lanes(self.shape, reduction)
        self.read_arguments = {routine.sources[number].argument for number in program.inputs}
        self._probed = {
            number: self._operand(number, values)
            for number in routine.probed.inputs
            if not self.views[routine.sources[number].argument]
        }
        self._last_probed: tuple[dict[int, float] | None, dict[int, float]] = (None, {})
        self._runs: dict[Target, Run] = {}

        self._operands = {number: self._operand(number, values) for number in program.inputs}
        uniform = frozenset(number for number, one in self._operands.items() if _is_uniform(one.view))
        *self._once, self.main = (variant.stages(uniform) if self.points > 1 else []) or [variant.whole]
        self._scratch_word = len(values) + (
            1 if reduction and reduction.gives_states else len(routine.results)
        )
        for entry, number in enumerate(range(program.n_inputs, self.main.program.n_inputs)):
            in_scratch = functools.partial(operator.add, entry * dtype.itemsize)
            self._operands[number] = Operand(self._scratch_word, in_scratch, View(0, dtype, (), (), ()))
        operands = self._operands_of(self.main)
        self.reducing = reduction and Reducing(variant, self.main, operands, reduction, self.lanes, dtype)
        self.results = self._result_forms()
        self._counters = self.main.program.counters

    def cut(self, values: Sequence[Any], box: Box) -> list[Any]:
        """The parts of its values that lie in the box."""
        return [
            cut(value, box, len(view.shape)) if view and view.shape else value
            for value, view in zip(values, self.views, strict=True)
        ]

    def with_values(self, values: Sequence[Any], gives_states: bool = False) -> "Batch":
        """Of the same kinds, in other shapes or strides."""
        reduction = self.reduction and self.reduction._replace(gives_states=gives_states)
        return Batch(self.variant, self._names, values, self.dtype, reduction)

    @functools.cached_property
    def overlaps(self) -> Overlaps:
        arrays = sum(bool(self._operands[number].view) for number in self.main.program.inputs)
        read = {argument: view for argument in self.read_arguments if (view := self.views[argument])}
        loads_first = arrays <= MOST_PRELOADED and not self.reduction
        return Overlaps(read, self.results, self.shape, len(self.views), loads_first)

    def repeats(self, words: Words) -> float:
        """About how often a point runs its innermost loop. Raises what is certain to go wrong."""
        return _longest(self._counters, self._probe(words)) if self.variant.routine.probes else 1

    def has_run_on(self, target: Target) -> bool:
        return target in self._runs

    def on(self, target: Target) -> Run:
        return self._runs.get(target) or self._runs.setdefault(target, self._bind(target))

    def _result_forms(self) -> list[Form]:
        if self.reduction and self.reducing:
            states = self.reducing.states(self.lanes.count)
            return [states] if self.reduction.gives_states else self.reducing.forms(self.lanes.shape)
        results = self.variant.routine.results
        forms = {one: Form(one.shape + self.shape, element_dtype(one, self.dtype)) for one in set(results)}
        return list(map(forms.__getitem__, results))

    def _bind(self, target: Target) -> Run:
        routine, first = self.variant.routine, len(self.views)
        if self.reducing:
            main = self.reducing.bind(target, first, self.shape)
        else:
            main = self._launch(target, self.main, routine.results, self.shape, first)
        if not routine.probes and not self._once:
            return main
        probe, counters = self._probe, self._counters
        if not self._once:
            return lambda words, stream: main(words, stream, _longest(counters, probe(words)))
        (loops,) = self._once
        entries, loop_counters = len(loops.program.outputs), loops.program.counters
        once = self._launch(target, loops, (Result(shape=(entries,)),), (), self._scratch_word)

        def run(words: Words, stream: int) -> None:
            passes = probe(words)
            _owner, address = target.scratch(entries * self.dtype.itemsize, stream)
            words = [*words, address]
            once(words, stream, _longest(loop_counters, passes))
            main(words, stream, _longest(counters, passes))

        return run

    def _launch(
        self, target: Target, keyed: Keyed, results: tuple[Result, ...], shape: tuple[int, ...], first: int
    ) -> Launch:
        def kernel_for(signature: Signature) -> Kernel:
            make = functools.partial(target.compile, keyed, signature)
            return self.variant.made_for(target, keyed.digest, signature, make)

        return bind_launch(kernel_for, self._operands_of(keyed), results, first, shape, self.dtype)

    def _operands_of(self, keyed: Keyed) -> list[Operand]:
        return [self._operands[number] for number in keyed.program.inputs]

    def _operand(self, number: int, values: Sequence[Any]) -> Operand:
        routine = self.variant.routine
        source = routine.sources[number]
        argument, whole = source.argument, self.views[source.argument]
        if whole is None:
            part = operator.attrgetter("imag" if source.imaginary else "real")
            return Operand(argument, part if is_complex(values[argument]) else None)
        view = view_of(source, whole, self._names[argument], source in routine.guarded_entries)
        if view is None:
            return Operand(argument, lambda _: math.nan)
        return Operand(argument, functools.partial(operator.add, view.offset) if view.offset else None, view)

    def _probe(self, words: Words) -> dict[int, float]:
        if not self.variant.routine.probes:
            return {}
        scalars = {number: operand.read(words) for number, operand in self._probed.items()}
        last_scalars, passes = self._last_probed
        if scalars != last_scalars:
            passes = run_probes(self.variant.routine, self._names, self.views, scalars, self.dtype)
            self._last_probed = scalars, passes
        return passes


def _longest(counters: Sequence[int], passes: dict[int, float]) -> float:
    return max([passes.get(counter, 1) for counter in counters], default=1)


def _is_uniform(view: View | None) -> bool:
    return not view or all(
        extent == 1 or not stride for extent, stride in zip(view.shape, view.strides, strict=True)
    )
