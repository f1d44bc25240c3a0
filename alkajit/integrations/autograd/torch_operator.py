"""The custom operator that represents a call in PyTorch's traced graphs. It runs below autograd."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from alkajit.arrays.torch import DTYPES, INTERNALS, check, torch_dtype
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import UnsupportedError
from alkajit.integrations.abstract_eval import AbstractCall, AbstractValue
from alkajit.ir.encoding import encode

TRACED = INTERNALS.traced_types()
SYMBOLS = (torch.SymFloat, torch.SymInt)  # Python numbers that change from call to call
_TENSOR, _SYMBOL = "tensor", "symbol"
_SCHEMA = "(str key, Tensor[] tensors) -> Tensor[]"


class _Recorded(NamedTuple):
    """The non-tensor part of a traced call: its function and its constant arguments."""

    function: FlatFunction
    slots: list[Any]  # by argument: a number, or what the operator's next tensor stands for

    def values(self, tensors: Sequence[Any], to_number: Any) -> list[Any]:
        rest = iter(tensors)
        return [
            next(rest) if slot is _TENSOR else to_number(next(rest)) if slot is _SYMBOL else slot
            for slot in self.slots
        ]


_recorded: dict[str, _Recorded] = {}  # never freed: nothing tells when the last graph with a key is gone


def aval_of(name: str, value: Any) -> AbstractValue:
    if isinstance(value, torch.Tensor):
        if value.dtype not in DTYPES:
            check(name, value)
        return value.shape, DTYPES[value.dtype]
    if isinstance(value, np.generic):
        return (), value.dtype
    return complex if type(value) is complex else float


def device_of(values: Sequence[Any]) -> Any:
    """The device of a call's results: that of the first tensor that is not on the CPU, if any."""
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def record(function: FlatFunction, values: Sequence[Any]) -> list[Any]:
    """Add a call to the graph that is being traced, and return its results."""
    values = [int(value) if _is_beyond_int64(value) else value for value in values]
    slots = [
        _TENSOR if isinstance(value, torch.Tensor) else _SYMBOL if isinstance(value, SYMBOLS) else value
        for value in values
    ]
    operands = [value for value in values if isinstance(value, (torch.Tensor, *SYMBOLS))]
    tensors = [_as_tensor(value) if isinstance(value, SYMBOLS) else value for value in operands]
    key = _key(AbstractCall(function, list(map(aval_of, function.names, values))), slots)
    _recorded.setdefault(key, _Recorded(function, slots))
    return list(torch.ops.alkajit.call(key, tensors))


def _is_beyond_int64(value: Any) -> bool:
    """Whether the value is a `SymInt` too large for an int64 tensor, and so must be a graph constant."""
    return isinstance(value, torch.SymInt) and not -(2**63) <= value < 2**63


def _as_tensor(symbol: Any) -> Any:
    """Wrap a `SymInt` or `SymFloat` in a tensor. Any other use makes PyTorch recompile for each value."""
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * symbol


def _key(call: AbstractCall, slots: list[Any]) -> str:
    """Hash everything that determines the call's results, as PyTorch's disk caches outlive the process."""
    function, routine = call.function, call.specialization.routine
    options = function.options, function.reduction
    program = call.specialization.written.digest, routine.sources, routine.results, routine.tables
    guarded = sorted(map(repr, routine.guarded_entries))
    checks = guarded, routine.host_checks, encode(routine.host_program), function.names
    numbers = [(type(slot), slot.item() if isinstance(slot, np.generic) else slot) for slot in slots]
    return hashlib.sha256(repr((program, checks, numbers, *options)).encode()).hexdigest()


def _find(key: str) -> _Recorded:
    if key not in _recorded:
        raise UnsupportedError(
            "the graph calls a compiled function of another process", "Trace the model again in this one."
        )
    return _recorded[key]


def _run(key: str, tensors: Sequence[Any]) -> list[Any]:
    recorded = _find(key)
    with torch.no_grad():
        return recorded.function.dispatcher.run(recorded.values(tensors, torch.Tensor.item))


def _empty_results(key: str, tensors: Sequence[Any]) -> list[Any]:
    recorded = _find(key)
    function, values = recorded.function, recorded.values(tensors, lambda _: 0.0)
    call, device = AbstractCall(function, list(map(aval_of, function.names, values))), device_of(values)
    return [torch.empty(shape, dtype=torch_dtype(dtype), device=device) for shape, dtype in call.results]


# Inductor's CUDA graphs would replay a symbol's first value, and forbid holding tensors for a kernel.
_OPERATOR = torch.library.custom_op(
    "alkajit::call", _run, mutates_args=(), schema=_SCHEMA, **INTERNALS.no_cuda_graph_options
)
_OPERATOR.register_fake(_empty_results)
