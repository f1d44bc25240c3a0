"""The custom operator that represents a call in PyTorch's traced graphs. It runs below autograd."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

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
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


class Operation(NamedTuple):
    """What the operator does with a list of tensors and numbers."""

    identity: object  # its repr must determine the results, as PyTorch's disk caches outlive the process
    run: Callable[[list[Any]], list[Any]]
    empty_results: Callable[[list[Any]], list[Any]]


class _Recorded(NamedTuple):
    """The non-tensor part of a traced operation, with its constant arguments."""

    operation: Operation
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


def record_call(function: FlatFunction, values: Sequence[Any]) -> list[Any]:
    """Add a call to the graph that is being traced, and return its results."""
    identity = _identity(_abstract_call(function, values))
    empty_results = functools.partial(_empty_results, function)
    return record(Operation(identity, function.dispatcher.run, empty_results), values)


def record(operation: Operation, values: Sequence[Any]) -> list[Any]:
    """Add an operation to the graph that is being traced, and return its results."""
    values = [int(value) if _is_beyond_int64(value) else value for value in values]
    slots = [
        _TENSOR if isinstance(value, torch.Tensor) else _SYMBOL if isinstance(value, SYMBOLS) else value
        for value in values
    ]
    operands = [value for value in values if isinstance(value, (torch.Tensor, *SYMBOLS))]
    tensors = [_as_tensor(value) if isinstance(value, SYMBOLS) else value for value in operands]
    numbers = [(type(slot), slot.item() if isinstance(slot, np.generic) else slot) for slot in slots]
    key = hashlib.sha256(repr((operation.identity, numbers)).encode()).hexdigest()
    _recorded.setdefault(key, _Recorded(operation, slots))
    return list(_OPERATOR(key, tensors))


def _is_beyond_int64(value: Any) -> bool:
    """Whether the value is a `SymInt` too large for an int64 tensor, and so must be a graph constant."""
    return isinstance(value, torch.SymInt) and not -(2**63) <= value < 2**63


def _as_tensor(symbol: Any) -> Any:
    """Wrap a `SymInt` or `SymFloat` in a tensor. Any other use makes PyTorch recompile for each value."""
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * symbol


def _abstract_call(function: FlatFunction, values: Sequence[Any]) -> AbstractCall:
    return AbstractCall(function, list(map(aval_of, function.names, values)))


def _identity(call: AbstractCall) -> object:
    """Everything but the values that determines the call's results."""
    function, routine = call.function, call.specialization.routine
    program = call.specialization.written.digest, routine.sources, routine.results, routine.tables
    guarded = sorted(map(repr, routine.guarded_entries))
    checks = guarded, routine.host_checks, encode(routine.host_program), function.names
    return program, list(map(encode, routine.programs[1:])), checks, function.options, function.reduction


def _empty_results(function: FlatFunction, values: Sequence[Any]) -> list[Any]:
    specs, device = _abstract_call(function, values).results, device_of(values)
    return [torch.empty(shape, dtype=torch_dtype(dtype), device=device) for shape, dtype in specs]


def _find(key: str) -> _Recorded:
    if key not in _recorded:
        raise UnsupportedError(
            "the graph calls a compiled function of another process", "Trace the model again in this one."
        )
    return _recorded[key]


def _run(key: str, tensors: Sequence[Any]) -> list[Any]:
    recorded = _find(key)
    return recorded.operation.run(recorded.values(tensors, torch.Tensor.item))


def _run_on_fakes(key: str, tensors: Sequence[Any]) -> list[Any]:
    recorded = _find(key)
    return recorded.operation.empty_results(recorded.values(tensors, lambda _: 0.0))


def _refuse_backward(ctx: object, cotangents: object) -> NoReturn:
    raise UnsupportedError(
        "a graph of torch.export or make_fx has no derivative for a compiled function",
        "Differentiate the original model, with or without torch.compile.",
    )


def _is_plain(tensors: Sequence[Any]) -> bool:
    """Whether PyTorch's dispatcher would do no more than pass these tensors on to `_run`."""
    return (
        not (
            INTERNALS.count_dispatch_modes()
            or INTERNALS.may_be_in_torch_func()
            or INTERNALS.is_in_jit_trace()
        )
        and _PLAIN.issuperset(map(type, tensors))
        and not torch.overrides.has_torch_function(tensors)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and all(map(torch.Tensor.data_ptr, tensors))  # lazy zeros and meta tensors have none
    )


def _skipping(dispatch: Callable[..., Any], key: str, tensors: Sequence[Any]) -> Any:
    """Run the operator without PyTorch's dispatcher if possible, as that takes longer than a launch."""
    return _run(key, tensors) if _is_plain(tensors) else dispatch(key, tensors)


_LIBRARY = torch.library.Library("alkajit", "FRAGMENT")
# Inductor's CUDA graphs would replay a symbol's first value, and forbid holding tensors for a kernel.
_TAGS = [torch.Tag.pt2_compliant_tag, *INTERNALS.no_cuda_graph_tags]
_LIBRARY.define("call(str key, Tensor[] tensors) -> Tensor[]", tags=_TAGS)
_OPERATOR = torch.ops.alkajit.call.default
INTERNALS.wrap_dispatch(_OPERATOR, _skipping)
_LIBRARY.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake(_OPERATOR, _run_on_fakes, lib=_LIBRARY)
torch.library.register_autograd(_OPERATOR, _refuse_backward, lib=_LIBRARY)
