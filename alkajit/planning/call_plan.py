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

from alkajit.codegen.abi import MOST_PRELOADED_ON_CPU, MOST_PRELOADED_ON_GPU, Signature
from alkajit.codegen.results import element_dtype
from alkajit.ir import Program
from alkajit.ir.routine import Result
from alkajit.runtime.cache import get_or_create
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.chunks import Chunk, cut
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.reduction_axes import Reduction, ReductionAxes
from alkajit.runtime.target import Kernel, Launch, LaunchArgs, Target
from alkajit.runtime.values import integer_bits, is_complex, result_dtype, result_shape
from alkajit.support import progress
from .aliasing import Overlaps
from .hoisted import Stages
from .host_checks import run_probes
from .launch import Operand, bind_launch
from .operands import view_of, whole_views
from .optimize_options import ScalarRegime
from .reduction_plan import ReductionPlan
from .specialization import Specialization

# Takes the words and the handle of a stream.
Run = Callable[[LaunchArgs, int], None]


class CallPlan:
    """`values` are scalars, or arrays of dtypes that kernels read. It keeps none of them."""

    def __init__(
        self,
        specialization: Specialization,
        names: Sequence[str],
        values: Sequence[Any],
        dtype: np.dtype[Any] | None,
        reduction: Reduction | None = None,
    ) -> None:
        self.specialization = specialization
        self.reduction = reduction
        self._names = names
        routine, program = specialization.routine, specialization.routine.program
        self.views = whole_views(routine, names, values)
        self.dtype = dtype = result_dtype(values) if dtype is None else dtype
        self.shape = result_shape(names, [view.shape if view else () for view in self.views], routine.results)
        self.points = math.prod(self.shape)
        self.lanes = ReductionAxes(self.shape, reduction)
        self.read_arguments = {routine.sources[number].argument for number in program.inputs}
        self._probed = {
            number: self._operand(number, values)
            for number in routine.host_program.inputs
            if not self.views[routine.sources[number].argument]
        }
        self._last_probed: tuple[dict[int, float] | None, dict[int, float]] = (None, {})
        self._runs: dict[Target, Run] = {}

        self._operands = {number: self._operand(number, values) for number in program.inputs}
        self._arg_count = len(values) + (1 if reduction and reduction.gives_states else len(routine.results))
        self._by_regime: dict[ScalarRegime, tuple[Stages, ReductionPlan | None]] = {}
        self.stages, self.reducing = self._staged(ScalarRegime.USUAL)
        self.main = self.stages.main
        self.results = self._result_forms()

    def cut(self, values: Sequence[Any], chunk: Chunk) -> list[Any]:
        """The parts of its values that lie in the box."""
        return [
            cut(value, chunk, len(view.shape)) if view and view.shape else value
            for value, view in zip(values, self.views, strict=True)
        ]

    def with_values(self, values: Sequence[Any], gives_states: bool = False) -> "CallPlan":
        """Of the same kinds, in other shapes or strides."""
        reduction = self.reduction and self.reduction._replace(gives_states=gives_states)
        return CallPlan(self.specialization, self._names, values, self.dtype, reduction)

    @functools.cached_property
    def overlaps_on_gpu(self) -> Overlaps:
        return self._overlaps(MOST_PRELOADED_ON_GPU)

    @functools.cached_property
    def overlaps_on_host(self) -> Overlaps:
        return self._overlaps(MOST_PRELOADED_ON_CPU)

    def _overlaps(self, most_preloaded: int) -> Overlaps:
        read = {argument: view for argument in self.read_arguments if (view := self.views[argument])}
        loads_first = self.stages.arrays <= most_preloaded and not self.reduction
        return Overlaps(read, self.results, self.shape, len(self.views), loads_first)

    def trip_count(self, args: LaunchArgs) -> float:
        """About how often a point runs its innermost loop. Raises what is certain to go wrong."""
        return (
            _longest(self.main.program, self._probe(args)) if self.specialization.routine.host_checks else 1
        )

    def stages_for(self, args: LaunchArgs) -> Stages:
        """Those that a call with these scalars runs."""
        stages, args = self.stages, [*args, *[0] * len(self.results)]  # the host's values follow those
        while (host_args := stages.host_call()) and isinstance(regime := host_args(args), ScalarRegime):
            stages, _ = self._staged(regime)
        return stages

    def has_run_on(self, target: Target) -> bool:
        return target in self._runs

    def on(self, target: Target) -> Run:
        return self._runs.get(target) or self._runs.setdefault(
            target, self._bind(target, self.stages, self.reducing)
        )

    def _result_forms(self) -> list[ShapeDtype]:
        if self.reduction and self.reducing:
            states = self.reducing.states(self.lanes.count)
            return [states] if self.reduction.gives_states else self.reducing.forms(self.lanes.shape)
        results = self.specialization.routine.results
        forms = {
            one: ShapeDtype(one.shape + self.shape, element_dtype(one, self.dtype)) for one in set(results)
        }
        return list(map(forms.__getitem__, results))

    def _staged(self, regime: ScalarRegime) -> tuple[Stages, ReductionPlan | None]:
        def make() -> tuple[Stages, ReductionPlan | None]:
            stages = Stages(
                self.specialization, self._operands, self.shape, self.dtype, self._arg_count, regime
            )
            if not self.reduction:
                return stages, None
            operands = stages.operands_of(stages.main)
            return stages, ReductionPlan(
                self.specialization, stages.main, operands, self.reduction, self.lanes, self.dtype
            )

        return get_or_create(self._by_regime, regime, make)

    def _bind(self, target: Target, stages: Stages, reducing: ReductionPlan | None) -> Run:
        routine, first, program = self.specialization.routine, len(self.views), stages.main.program
        if reducing:
            main = reducing.bind(target, first, self.shape)
        else:
            main = self._launch(target, stages, stages.main, routine.results, self.shape, first)
        host_args, probe, itemsize = stages.host_call(), self._probe, self.dtype.itemsize
        if not routine.host_checks and not host_args and not stages.on_target:
            return main
        earlier = [
            (
                self._launch(
                    target, stages, hashed, (Result(),) * len(hashed.program.outputs), shape, arg_index
                ),
                hashed.program,
                math.prod(shape) * itemsize,
            )
            for hashed, shape, arg_index in stages.on_target
        ]
        run_with = functools.cache(lambda regime: self._bind(target, *self._staged(regime)))

        def run(args: LaunchArgs, stream: int) -> None:
            trip_counts, owners = probe(args), []
            if host_args:
                if isinstance(values := host_args(args), ScalarRegime):
                    return run_with(values)(args, stream)
                args = args + values
            for launch, stage, pitch in earlier:
                nbytes = pitch * len(stage.outputs)
                owner, address = target.scratch(nbytes, stream)
                owners.append(owner)
                args = [*args, *range(address, address + nbytes, pitch)]
                progress.unreported(launch, args, stream, _longest(stage, trip_counts) if trip_counts else 1)
            return main(args, stream, _longest(program, trip_counts) if trip_counts else 1)

        return run

    def _launch(
        self,
        target: Target,
        stages: Stages,
        hashed: HashedProgram,
        results: tuple[Result, ...],
        shape: tuple[int, ...],
        first: int,
    ) -> Launch:
        def kernel_for(signature: Signature) -> Kernel:
            make = functools.partial(target.compile, hashed, signature)
            return self.specialization.made((target, hashed.digest, signature), make)

        return bind_launch(kernel_for, stages.operands_of(hashed), results, first, shape, self.dtype)

    def _operand(self, number: int, values: Sequence[Any]) -> Operand:
        routine = self.specialization.routine
        source = routine.sources[number]
        argument, whole = source.argument, self.views[source.argument]
        bits = integer_bits(values[argument])
        if whole is None:
            part = operator.attrgetter("imag" if source.imaginary else "real")
            return Operand(argument, part if is_complex(values[argument]) else None, None, bits)
        view = view_of(source, whole, self._names[argument], source in routine.guarded_entries)
        if view is None:
            return Operand(argument, lambda _: math.nan)
        adjust = functools.partial(operator.add, view.offset) if view.offset else None
        return Operand(argument, adjust, view, bits)

    def _probe(self, args: LaunchArgs) -> dict[int, float]:
        if not self.specialization.routine.host_checks:
            return {}
        scalars = {number: float(operand.read(args)) for number, operand in self._probed.items()}
        last_scalars, trip_counts = self._last_probed
        if scalars != last_scalars:
            trip_counts = run_probes(self.specialization.routine, self._names, self.views, scalars)
            self._last_probed = scalars, trip_counts
        return trip_counts


def _longest(program: Program, trip_counts: dict[int, float]) -> float:
    return max([trip_counts.get(counter, 1) for counter in program.counters], default=1)
