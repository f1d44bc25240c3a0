"""Binds the kernels that write the zeros which a sparse result omits. Each fills its whole array."""

import functools
from typing import Any

import numpy as np

from alkajit.codegen.elements import FLOAT64
from alkajit.codegen.reducers import REDUCERS
from alkajit.ir import Builder, Kind
from alkajit.ir.routine import Element, Result
from alkajit.planning.call_plan import CallPlan
from alkajit.planning.signature import describe_elementwise
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.layout import ResultStrides
from alkajit.runtime.target import Target
from .launch import Elementwise


def bind_fills(plan: CallPlan, strides: ResultStrides, target: Target) -> list[Elementwise]:
    """Bind a kernel for each result that omits zeros. Every element of the array is one of its points."""
    specialization, reduction, fills = plan.specialization, plan.reduction, []
    if not specialization.routine.omits_zeros or (reduction and reduction.is_partial):
        return []
    # Every reduction of one or more zeros is 0.
    value = REDUCERS[reduction.name].of_no_points if reduction and not plan.axes.length else 0
    all_strides = strides or [None] * len(plan.results)
    results = zip(specialization.routine.results, plan.results, all_strides, strict=True)
    for number, (result, (shape, dtype), steps) in enumerate(results, len(plan.views)):
        if result.nonzeros is not None and 0 not in shape:
            hashed, element, real = _constant(value, dtype)
            arrange = functools.partial(target.arrange, hashed.program, real)
            own_strides = (steps,) if steps else ()
            signature, packer = describe_elementwise([], shape, (element,), real, arrange, own_strides)
            tiered = specialization.kernel(target, hashed, signature)
            fills.append(Elementwise(tiered, packer, [], range(number, number + 1)))
    return fills


@functools.cache
def _constant(value: float, dtype: np.dtype[Any]) -> tuple[HashedProgram, Result, np.dtype[Any]]:
    """Make the program that gives this value in this dtype. Return it with its result and its precision."""
    builder = Builder()
    if dtype.kind == "b":
        element, outputs = Element.BOOL, [builder.constant(value, Kind.BOOL)]
    elif dtype.kind == "c":
        element, outputs = Element.COMPLEX, [builder.constant(value), builder.constant(0 * value)]
    else:  # an integer is stored as the float64 with its bits
        bits = np.array(value, dtype).view(FLOAT64).item() if dtype.kind == "i" else value
        element, outputs = Element.REAL, [builder.constant(bits)]
    real = np.finfo(dtype).dtype if dtype.kind in "fc" else FLOAT64
    return HashedProgram(builder.finish(outputs, 0)), Result(element), real
