"""Calls on PyTorch's tensors that carry a gradient, or that one of its transforms has wrapped."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from alkajit.arrays.torch import ADAPTER, INTERNALS, carries_gradient, torch_dtype
from alkajit.codegen.elements import BFLOAT16
from alkajit.dispatch.call import Call
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.dispatch.on_device import new_results
from alkajit.errors import UnsupportedError
from alkajit.frontend.transforms import Pullback
from alkajit.integrations.abstract_eval import AbstractCall, AbstractValue
from alkajit.integrations.wrapper import Wrapper
from alkajit.runtime.cuda import copies
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.values import without_repeats
from . import torch_backward, torch_operator
from .rules import UNFUSED_REDUCTIONS, ArrayOps, Derivatives, reduce_stored, vmap, without_axis
from .torch_operator import SYMBOLS, TRACED, aval_of, device_of

_DERIVATIVES_KEPT = 256
_REDUCE = {"prod": torch.prod, "norm": torch.linalg.vector_norm, "min": torch.amin, "max": torch.amax}
_is_in_jit_trace, _is_func_wrapper = INTERNALS.is_in_jit_trace, INTERNALS.is_func_wrapper
_make_fx_mode = INTERNALS.make_fx_mode


def _scatter_add_rows(rows: Any, positions: list[int], length: int) -> Any:
    index = torch.tensor(positions, device=rows.device)
    return rows.new_zeros((length, *rows.shape[1:])).index_add(0, index, rows)


def _reduce_last_axis(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    return _REDUCE[name](array.to(torch_dtype(dtype)) if array.dtype == torch.bool else array, dim=-1)


_OPS = ArrayOps(
    call=lambda function, values: function(values),
    scatter_add_rows=_scatter_add_rows,
    move_axis=torch.movedim,
    reduce_last_axis=_reduce_last_axis,
)


@functools.lru_cache(_DERIVATIVES_KEPT)
def _cached_derivatives(function: FlatFunction, avals: tuple[AbstractValue, ...]) -> Derivatives:
    return Derivatives(_OPS, AbstractCall(function, avals))


def _derivatives(function: FlatFunction, values: Sequence[Any]) -> Derivatives:
    avals: Any = tuple(map(aval_of, function.names, values))
    try:
        return _cached_derivatives(function, avals)
    except TypeError:  # a symbolic extent has no hash
        return _cached_derivatives.__wrapped__(function, avals)


def _run(function: FlatFunction, values: Sequence[Any]) -> tuple[Any, ...]:
    """Run the call, or record it as an operator if PyTorch is tracing."""
    if TRACED.isdisjoint(map(type, values)) and _make_fx_mode() is None:
        return tuple(function.dispatcher.run(values))
    return tuple(torch_operator.record_call(function, values))


def _save(ctx: Any, function: FlatFunction, values: Sequence[Any]) -> None:
    """Save the inputs for the VJP and JVP, whose kernels recompute all intermediate values."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    ctx.numbers = [None if isinstance(value, torch.Tensor) else value for value in values]
    ctx.derivatives = derivatives = _derivatives(function, values)
    ctx.wrt = tuple([number for number, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    # Refuse a missing derivative now, unless it may never be asked for: of several results, or of a VJP.
    is_vjp = function.transforms and isinstance(function.transforms[-1], Pullback)
    if len(derivatives.inexact) == 1 and not is_vjp:
        derivatives.vjp_kernels(ctx.wrt, derivatives.inexact)


def _saved(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if number is None else number for number in ctx.numbers]


def _nonzero(items: Sequence[Any]) -> dict[int, Any]:
    """The nonzero tangents or cotangents, by position. Zero is None, or a tensor without memory."""
    return {n: item for n, item in enumerate(items) if not (item is None or INTERNALS.is_zero_tensor(item))}


class Compiled(torch.autograd.Function):  # type: ignore[misc]
    """The autograd node of a call. Its name shows in each result's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, function: FlatFunction, *values: Any) -> tuple[Any, ...]:
        results = _run(function, values)  # first, so that a GPU works meanwhile
        _save(ctx, function, values)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        values, nonzero = _saved(ctx), _nonzero(cotangents)
        if torch_backward.is_traced() and not any(map(_may_vary, [*values, *nonzero.values()])):
            found = torch_backward.record(ctx.derivatives, _derivatives, values, ctx.wrt, nonzero)
        else:
            found = torch_backward.gradients(ctx.derivatives, values, ctx.wrt, nonzero)
        return None, *map(dict(zip(ctx.wrt, found, strict=True)).get, range(len(values)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        derivatives = ctx.derivatives
        # PyTorch turns forward mode off here, which would hide this JVP from an outer torch.func.jvp.
        with INTERNALS.set_forward_mode(True):
            values = [
                unpack_dual(value, level=0).primal if isinstance(value, torch.Tensor) else value
                for value in _saved(ctx)
            ]
            found = derivatives.jvp(values, _nonzero(tangents))
        for n in set(derivatives.inexact).difference(found):
            shape, dtype = derivatives.call.results[n]
            found[n] = torch.zeros(shape, dtype=torch_dtype(dtype), device=device_of(values))
        return tuple(map(found.get, range(len(derivatives.call.results))))


class Transformed(Compiled):
    """The autograd node in the form that `torch.func` needs, which takes longer to apply."""

    @staticmethod
    def forward(function: FlatFunction, *values: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return _run(function, values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def vmap(info: object, axes: Sequence[int | None], function: FlatFunction, *values: Any) -> Any:
        avals = [
            (without_axis(aval[0], axis), aval[1]) if isinstance(aval, tuple) else aval
            for aval, axis in zip(map(aval_of, function.names, values), axes[1:], strict=True)
        ]
        return tuple(map(tuple, vmap(_OPS, AbstractCall(function, avals), values, axes[1:])))


class _AutogradWrapper(Wrapper):
    description = "a tensor that carries a gradient, or that PyTorch is transforming"

    def claims(self, value: Any) -> bool:
        is_traced = type(value) in TRACED or _is_in_jit_trace() or _make_fx_mode() is not None
        return is_traced or _is_func_wrapper(value) or carries_gradient(value)

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        return value.unbind() if value.shape else None

    def call(self, function: FlatFunction, values: Sequence[Any]) -> list[Any]:
        if _is_in_jit_trace():
            raise UnsupportedError(
                "torch.jit.trace would record the results as constants", "Use torch.compile or torch.export."
            )
        values = [
            value if type(value) is float or isinstance(value, torch.Tensor) else _as_operand(name, value)
            for name, value in zip(function.names, values, strict=True)
        ]
        if not any(map(_may_vary, values)):
            return list(_run(function, values))
        if function.reduction and function.reduction.name in UNFUSED_REDUCTIONS:
            call = _derivatives(function, values).call
            return reduce_stored(_OPS, call, self.call(function.reducing(None), values))
        node = Transformed if INTERNALS.may_be_in_torch_func() else Compiled
        return list(node.apply(function, *values))


def _may_vary(value: Any) -> bool:
    """Whether a derivative may flow through the value."""
    # A compiled graph enters forward mode without telling `forward_ad`, so this names the only level.
    return isinstance(value, torch.Tensor) and (
        _is_func_wrapper(value) or carries_gradient(value) or unpack_dual(value, level=0).tangent is not None
    )


def _as_operand(name: str, value: Any) -> Any:
    """Convert a value to a number or a tensor. Arrays are copied, as PyTorch cannot see them change."""
    if isinstance(value, SYMBOLS):
        return value
    (array,) = Call([name], [value], (), None, None).values
    if isinstance(array, GpuView):
        gpu = array.memory.gpu
        with gpu.queue_for(ADAPTER.current_stream(gpu.ordinal) or LEGACY) as queue:
            (new,) = new_results(
                ADAPTER, [array.spec], gpu, queue, lambda out: copies.copy(out[0], array, queue)
            )
        return new
    if not isinstance(array, np.ndarray):
        return array
    copy = np.array(without_repeats(array))
    if copy.dtype == BFLOAT16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).expand(array.shape)
    return torch.from_numpy(copy).expand(array.shape)


WRAPPER = _AutogradWrapper()
