"""The operator that stands for a call in the graphs that PyTorch traces. Autograd has been at work before."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from alkajit.arrays.torch import DTYPES, INTERNALS, check, torch_dtype
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import UnsupportedError
from alkajit.ir.encoding import encode
from .abstract_call import Sizes, Sketch

TRACED = INTERNALS.traced_types()
SYMBOLS = (torch.SymFloat, torch.SymInt)  # Python numbers that change from call to call
_TENSOR, _SYMBOL = "tensor", "symbol"
_SCHEMA = "(str key, Tensor[] tensors) -> Tensor[]"


class _Recorded(NamedTuple):
    task: FlatFunction
    slots: list[Any]  # by argument: a number, or what the operator's next tensor stands for

    def values(self, tensors: Sequence[Any], number_in: Any) -> list[Any]:
        rest = iter(tensors)
        return [
            next(rest) if slot is _TENSOR else number_in(next(rest)) if slot is _SYMBOL else slot
            for slot in self.slots
        ]


_recorded: dict[str, _Recorded] = {}  # for good: nothing tells when the last graph with a key is gone


def sketch_of(name: str, value: Any) -> Sketch:
    if isinstance(value, torch.Tensor):
        if value.dtype not in DTYPES:
            check(name, value)
        return value.shape, DTYPES[value.dtype]
    if isinstance(value, np.generic):
        return (), value.dtype
    return complex if type(value) is complex else float


def device_of(values: Sequence[Any]) -> Any:
    """Of a call's results."""
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def record(task: FlatFunction, values: Sequence[Any]) -> list[Any]:
    values = [int(value) if _is_beyond_int64(value) else value for value in values]
    slots = [
        _TENSOR if isinstance(value, torch.Tensor) else _SYMBOL if isinstance(value, SYMBOLS) else value
        for value in values
    ]
    tensors = [
        _as_tensor(value) if slot is _SYMBOL else value
        for value, slot in zip(values, slots, strict=True)
        if isinstance(slot, str)
    ]
    key = _key(Sizes(task, list(map(sketch_of, task.names, values))), slots)
    _recorded.setdefault(key, _Recorded(task, slots))
    return list(torch.ops.alkajit.call(key, tensors))


def _is_beyond_int64(value: Any) -> bool:
    """Whether it is a symbolic integer that no tensor holds, so that it must be a constant of the graph."""
    return isinstance(value, torch.SymInt) and not -(2**63) <= value < 2**63


def _as_tensor(symbol: Any) -> Any:
    """Any other use of a symbolic number makes PyTorch compile again for each of its values."""
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * symbol


def _key(sizes: Sizes, slots: list[Any]) -> str:
    """It tells all that the call computes, because PyTorch's caches on disk outlive the process."""
    task, routine = sizes.task, sizes.specialization.routine
    program = sizes.specialization.written.digest, routine.sources, routine.results, routine.tables
    checks = (
        sorted(map(repr, routine.guarded_entries)),
        routine.host_checks,
        encode(routine.host_program),
        task.names,
    )
    numbers = [(type(slot), slot.item() if isinstance(slot, np.generic) else slot) for slot in slots]
    return hashlib.sha256(repr((program, checks, numbers, task.options, task.reduction)).encode()).hexdigest()


def _find(key: str) -> _Recorded:
    if key not in _recorded:
        raise UnsupportedError(
            "the graph calls a compiled function of another process", "Trace the model again in this one."
        )
    return _recorded[key]


def _run(key: str, tensors: Sequence[Any]) -> list[Any]:
    recorded = _find(key)
    with torch.no_grad():
        return recorded.task.dispatcher.run(recorded.values(tensors, torch.Tensor.item))


def _empty_results(key: str, tensors: Sequence[Any]) -> list[Any]:
    recorded = _find(key)
    task, values = recorded.task, recorded.values(tensors, lambda _: 0.0)
    forms, device = Sizes(task, list(map(sketch_of, task.names, values))).results, device_of(values)
    return [torch.empty(shape, dtype=torch_dtype(dtype), device=device) for shape, dtype in forms]


# Inductor's CUDA graphs would replay a symbol's first value, and forbid holding tensors for a kernel.
_OPERATOR = torch.library.custom_op(
    "alkajit::call", _run, mutates_args=(), schema=_SCHEMA, **INTERNALS.no_cuda_graph_options
)
_OPERATOR.register_fake(_empty_results)
