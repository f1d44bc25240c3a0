"""All that follows from a call's dtypes, shapes and strides, worked out once for many calls."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codegen.frame import ArrayType, FramePacker, Signature
from ..codegen.results import place
from ..ir import Op, Program
from ..ir.routine import Result
from .layout import collapse, step_of
from .operands import View, view_of, whole_views
from .probes import run_probes
from .target import Outputs, Target
from .values import SCALARS, result_dtype, result_shape
from .variant import Variant


class _Operand(NamedTuple):
    """One of the words that a run is given, plus an offset."""

    word: int
    offset: float
    view: View | None = None  # None for a scalar


class _Launch:
    """One kernel on one layout. `operands` are by the number of the input."""

    def __init__(
        self,
        target: Target,
        variant: Variant,
        program: Program,
        operands: Mapping[int, _Operand],
        results: tuple[Result, ...],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._target = target
        self._allocation = (*place(results, dtype), shape, dtype)
        self._operands = [operands[number] for number in program.inputs]
        self._counters = [node.number for node in program.nodes if node.op is Op.COUNTER]
        self._points = math.prod(shape) if program.outputs else 0
        if self._points:
            views = [operand.view for operand in self._operands]
            arrays = list(filter(None, views))
            layout = collapse(shape, arrays)
            steps = iter(map(step_of, arrays, layout.strides))
            types = tuple(
                view and ArrayType(view.dtype, next(steps), len(view.indexed_axes)) for view in views
            )
            signature = Signature(dtype, len(layout.extents), types, results)
            self._kernel = variant.kernel(target, program, signature)
            self._packer = FramePacker(signature, *layout, [view.indexed_axes for view in arrays])

    def __call__(self, words: Sequence[float], passes: Mapping[int, float]) -> Outputs:
        outputs = self._target.allocate(*self._allocation)
        if self._points:
            operands = [words[word] + offset for word, offset, _ in self._operands]
            repeats = max([passes.get(counter, 1) for counter in self._counters], default=1)
            self._kernel(self._packer.pack(outputs.address, outputs.pitch, operands), self._points, repeats)
        return outputs


class Plan:
    """`values` are scalars, or arrays that the target has adopted."""

    def __init__(
        self,
        target: Target,
        variant: Variant,
        names: Sequence[str],
        values: Sequence[Any],
        dtype: np.dtype[Any] | None,
    ) -> None:
        routine, program = variant.routine, variant.program
        self._routine = routine
        self._names = names
        self._views = whole_views(routine, names, values)
        self._dtype = dtype = result_dtype(values) if dtype is None else dtype
        shape = result_shape(names, [view.shape if view else () for view in self._views], routine.results)
        self._probed_words = {
            number: self._operand(number).word
            for number in routine.probed.inputs
            if isinstance(values[routine.sources[number].argument], SCALARS)
        }
        self._last_probed: tuple[dict[int, float] | None, dict[int, float]] = (None, {})

        operands = {number: self._operand(number) for number in program.inputs}
        uniform = frozenset(number for number, operand in operands.items() if _is_uniform(operand.view))
        self._once: _Launch | None = None
        if math.prod(shape) > 1 and (stages := variant.stages(uniform)):
            loops, rest = stages
            self._once = _Launch(
                target, variant, loops, operands, (Result(shape=(len(loops.outputs),)),), (), dtype
            )
            for entry, number in enumerate(range(program.n_inputs, rest.n_inputs)):
                operands[number] = _Operand(-1, entry * dtype.itemsize, View(0, dtype, (), (), ()))
            program = rest
        self._launch = _Launch(target, variant, program, operands, routine.results, shape, dtype)

    def run(self, words: Sequence[float]) -> list[Any]:
        """Two words for each argument: a scalar's real and imaginary parts, or an array's address and 0."""
        passes = self._probe(words) if self._routine.probes else {}
        if self._once:
            shared = self._once(words, passes)  # held until the kernel that reads it is queued
            words = [*words, shared.address]
        return self._launch(words, passes).arrays

    def _operand(self, number: int) -> _Operand:
        source = self._routine.sources[number]
        word, whole = 2 * source.argument, self._views[source.argument]
        if whole is None:
            return _Operand(word + source.imaginary, -0.0)  # adding this changes no float
        view = view_of(source, whole, self._names[source.argument], source in self._routine.guarded_entries)
        return _Operand(word, view.offset if view else math.nan, view)

    def _probe(self, words: Sequence[float]) -> dict[int, float]:
        scalars = {number: words[word] for number, word in self._probed_words.items()}
        last_scalars, passes = self._last_probed
        if scalars != last_scalars:
            passes = run_probes(self._routine, self._names, self._views, scalars, self._dtype)
            self._last_probed = scalars, passes
        return passes


def _is_uniform(view: View | None) -> bool:
    return not view or all(
        extent == 1 or not stride for extent, stride in zip(view.shape, view.strides, strict=True)
    )
