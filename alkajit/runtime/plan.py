"""All that follows from a call's dtypes, shapes and strides, worked out once for many calls."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..codegen.frame import ArrayType, FramePacker, Signature
from ..codegen.results import place
from ..ir import Op, Program
from ..ir.routine import Routine
from .layout import collapse, step_of
from .operands import View, view_of, whole_views
from .probes import run_probes
from .target import Kernel, Target
from .values import SCALARS, result_dtype, result_shape


class Plan:
    """`program` is the routine's, optimised. `values` are scalars, or arrays that the target has adopted."""

    def __init__(
        self,
        target: Target,
        routine: Routine,
        program: Program,
        names: Sequence[str],
        values: Sequence[Any],
        dtype: np.dtype[Any] | None,
        compile: Callable[[Signature], Kernel],
    ) -> None:
        self._target = target
        self._routine = routine
        self._names = names
        self._views = whole_views(routine, names, values)
        self._shape = result_shape(names, [view.shape if view else () for view in self._views])
        self._dtype = result_dtype(values) if dtype is None else dtype
        self._points = math.prod(self._shape)
        self._placements, self._pitches = place(routine.results, self._dtype)
        self._probed_inputs = [
            (node.number, 2 * source.argument + source.imaginary)
            for node in routine.probed.nodes
            if node.op is Op.INPUT
            and isinstance(values[(source := routine.sources[node.number]).argument], SCALARS)
        ]
        self._last_probed: tuple[list[float] | None, float] = (None, 1)

        # Each operand is one of the words that `run` is given, plus an offset. -0.0 changes no scalar.
        self._reads: list[tuple[int, float]] = []
        operands: list[View | None] = []
        for source in (routine.sources[number] for number in program.inputs):
            whole, word = self._views[source.argument], 2 * source.argument
            view = whole and view_of(source, whole, names[source.argument], source in routine.guarded_entries)
            operands.append(view)
            self._reads.append(
                (word, view.offset)
                if view
                else (word, math.nan)
                if whole
                else (word + source.imaginary, -0.0)
            )

        self._launch: tuple[Kernel, FramePacker] | None = None
        if self._points and program.outputs:
            arrays = list(filter(None, operands))
            layout = collapse(self._shape, arrays)
            steps = iter(map(step_of, arrays, layout.strides))
            types = tuple(
                view and ArrayType(view.dtype, next(steps), len(view.indexed_axes)) for view in operands
            )
            signature = Signature(self._dtype, len(layout.extents), types, routine.results)
            self._launch = (
                compile(signature),
                FramePacker(signature, *layout, [view.indexed_axes for view in arrays]),
            )

    def run(self, words: Sequence[float]) -> list[Any]:
        """Two words for each argument: a scalar's real and imaginary parts, or an array's address and 0."""
        repeats = self._probe(words) if self._routine.probes else 1
        outputs = self._target.allocate(self._placements, self._pitches, self._shape, self._dtype)
        if self._launch:
            kernel, packer = self._launch
            operands = [words[word] + offset for word, offset in self._reads]
            kernel(packer.pack(outputs.address, outputs.pitch, operands), self._points, repeats)
        return outputs.arrays

    def _probe(self, words: Sequence[float]) -> float:
        given = [words[word] for _, word in self._probed_inputs]
        last_given, repeats = self._last_probed
        if given != last_given:
            scalars = {number: words[word] for number, word in self._probed_inputs}
            repeats = run_probes(self._routine, self._names, self._views, scalars, self._dtype)
            self._last_probed = given, repeats
        return repeats
