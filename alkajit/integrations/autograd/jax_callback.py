"""Runs a call from inside a program of XLA's: on its buffers and its stream, without copies."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from alkajit.arrays.jax_internals import buffer_callback
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.layout import ShapeDtype

_DLPACK_CPU = 1


def call_back(
    task: FlatFunction,
    values_of: Callable[[list[Any]], list[Any]],
    operands: Sequence[Any],
    results: Sequence[ShapeDtype],
) -> list[Any]:
    """`values_of` turns the operands' arrays into the task's values."""
    forms = [ShapeDtype(operand.shape, operand.dtype) for operand in operands]
    names = [f"result {number}" for number in range(len(results))]

    def run(context: Any, outs: list[Any], *buffers: Any) -> None:
        arrays = [_array(context, *pair) for pair in zip([*buffers, *outs], [*forms, *results], strict=True)]
        task.dispatcher.run(values_of(arrays[: len(forms)]), arrays[len(forms) :], names)

    return list(buffer_callback(run, [jax.ShapeDtypeStruct(*form) for form in results])(*operands))


def _array(context: Any, buffer: Any, form: ShapeDtype) -> Any:
    if buffer.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.asarray(buffer).reshape(-1).view(form.dtype).reshape(form.shape)
    interface = {
        "version": 3,
        "shape": form.shape,
        "typestr": form.dtype.str,
        "data": (buffer.__cuda_array_interface__["data"][0], not buffer.writeable),
        "stream": context.stream or LEGACY,
    }
    return SimpleNamespace(__cuda_array_interface__=interface)
