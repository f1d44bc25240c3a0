"""Calls on PyTorch's tensors that carry a gradient, or that one of its transformations has wrapped."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from alkajit.arrays.torch import ADAPTER, INTERNALS, carries_gradient, torch_dtype
from alkajit.codegen.elements import BFLOAT16
from alkajit.dispatch.call import Call
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.dispatch.on_device import new_results
from alkajit.errors import UnsupportedError
from alkajit.frontend.transforms import Pullback
from alkajit.integrations.wrapper import Wrapper
from alkajit.runtime.cuda import copies
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.values import without_repeats
from . import torch_operator
from .abstract_call import Arrays, Sizes, Sketch, mapped, without_axis
from .torch_operator import SYMBOLS, TRACED, device_of, sketch_of
from .vjp_jvp import STORING_REDUCTIONS, Passes, reduce_stored

_PLANS_KEPT = 256
_REDUCE = {"prod": torch.prod, "norm": torch.linalg.vector_norm, "min": torch.amin, "max": torch.amax}
_is_in_jit_trace, _is_func_wrapper = INTERNALS.is_in_jit_trace, INTERNALS.is_func_wrapper
_make_fx_mode = INTERNALS.make_fx_mode


class _Tensors(Arrays):
    def call(self, task: FlatFunction, values: Sequence[Any]) -> list[Any]:
        return task(values)

    def zeros(self, form: ShapeDtype, like: Any) -> Any:
        return torch.zeros(form.shape, dtype=torch_dtype(form.dtype), device=like.device)

    def count(self, length: int, dtype: np.dtype[Any], like: Any) -> Any:
        return torch.arange(length, dtype=torch_dtype(dtype), device=like.device)

    def take_rows(self, array: Any, positions: list[int]) -> Any:
        return torch.stack([array[position] for position in positions])

    def add_rows(self, rows: Any, positions: list[int], length: int) -> Any:
        index = torch.tensor(positions, device=rows.device)
        return rows.new_zeros((length, *rows.shape[1:])).index_add(0, index, rows)

    def move_axis(self, array: Any, source: int, destination: int) -> Any:
        return array.movedim(source, destination)


_TENSORS = _Tensors()


@functools.lru_cache(_PLANS_KEPT)
def _planned(task: FlatFunction, sketches: tuple[Sketch, ...]) -> Passes:
    return Passes(_TENSORS, Sizes(task, sketches))


def _passes(task: FlatFunction, values: Sequence[Any]) -> Passes:
    sketches: Any = tuple(map(sketch_of, task.names, values))
    try:
        return _planned(task, sketches)
    except TypeError:  # a symbolic extent has no hash
        return _planned.__wrapped__(task, sketches)


def _run(task: FlatFunction, values: Sequence[Any]) -> tuple[Any, ...]:
    if TRACED.isdisjoint(map(type, values)) and _make_fx_mode() is None:
        return tuple(task.dispatcher.run(values))
    return tuple(torch_operator.record(task, values))


def _save(ctx: Any, task: FlatFunction, values: Sequence[Any]) -> None:
    """The inputs alone: the backward kernel computes the rest again."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    ctx.numbers = [None if isinstance(value, torch.Tensor) else value for value in values]
    ctx.passes = passes = _passes(task, values)
    ctx.wanted = tuple([number for number, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    # To refuse early. Of several results, or of a backward pass, the derivative may never be asked for.
    if len(passes.inexact) == 1 and not (task.transforms and isinstance(task.transforms[-1], Pullback)):
        passes.backward_kernels(ctx.wanted, passes.inexact)


def _saved(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if number is None else number for number in ctx.numbers]


def _given(items: Sequence[Any]) -> dict[int, Any]:
    """PyTorch has two ways to say zero, and the second has no memory."""
    return {n: item for n, item in enumerate(items) if not (item is None or INTERNALS.is_zero_tensor(item))}


class Compiled(torch.autograd.Function):  # type: ignore[misc]
    """Its name shows in each result's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, task: FlatFunction, *values: Any) -> tuple[Any, ...]:
        results = _run(task, values)  # first, so that a GPU works meanwhile
        _save(ctx, task, values)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        values = _saved(ctx)
        found = ctx.passes.backward(values, ctx.wanted, _given(cotangents))
        gradients = [None] * (1 + len(values))
        for argument in ctx.wanted:
            value, gradient = values[argument], found.get(argument)
            gradients[1 + argument] = (
                torch.zeros_like(value) if gradient is None else gradient.to(value.device)
            )
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        passes = ctx.passes
        # PyTorch turns forward mode off here, which would hide this pass from an outer torch.func.jvp.
        with INTERNALS.set_forward_mode(True):
            values = [
                forward_ad.unpack_dual(value, level=0).primal if isinstance(value, torch.Tensor) else value
                for value in _saved(ctx)
            ]
            found = passes.forward(values, _given(tangents))
        like = torch.empty(0, device=device_of(values))
        return tuple(
            found[n] if n in found else _TENSORS.zeros(form, like) if n in passes.inexact else None
            for n, form in enumerate(passes.sizes.results)
        )


class Transformed(Compiled):
    """In the form that torch.func needs, which takes longer to apply."""

    @staticmethod
    def forward(task: FlatFunction, *values: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return _run(task, values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def vmap(info: object, axes: Sequence[int | None], task: FlatFunction, *values: Any) -> tuple[Any, ...]:
        sketches = [
            (without_axis(sketch[0], axis), sketch[1]) if isinstance(sketch, tuple) else sketch
            for sketch, axis in zip(map(sketch_of, task.names, values), axes[1:], strict=True)
        ]
        return tuple(map(tuple, mapped(_TENSORS, Sizes(task, sketches), values, axes[1:])))


class _Autograd(Wrapper):
    description = "a tensor that carries a gradient, or that PyTorch is transforming"

    def claims(self, value: Any) -> bool:
        is_traced = type(value) in TRACED or _is_in_jit_trace() or _make_fx_mode() is not None
        return is_traced or _is_func_wrapper(value) or carries_gradient(value)

    def members(self, name: str, names: Sequence[str | None], value: Any) -> Sequence[Any] | None:
        return value.unbind() if value.shape else None

    def call(self, task: FlatFunction, values: Sequence[Any]) -> list[Any]:
        if _is_in_jit_trace():
            raise UnsupportedError(
                "torch.jit.trace would record the results as constants", "Use torch.compile or torch.export."
            )
        values = [
            value if type(value) is float or isinstance(value, torch.Tensor) else _own(name, value)
            for name, value in zip(task.names, values, strict=True)
        ]
        if not any(map(_may_vary, values)):
            return list(_run(task, values))
        if task.reduction and task.reduction.name in STORING_REDUCTIONS:
            sizes = _passes(task, values).sizes
            return reduce_stored(_TENSORS, sizes, self.call(task.reducing(None), values), _reduce)
        function = Transformed if INTERNALS.may_be_in_torch_func() else Compiled
        return list(function.apply(task, *values))


def _may_vary(value: Any) -> bool:
    """A compiled graph enters forward mode without telling `forward_ad`, so this names the one level."""
    return isinstance(value, torch.Tensor) and (
        _is_func_wrapper(value)
        or carries_gradient(value)
        or forward_ad.unpack_dual(value, level=0).tangent is not None
    )


def _reduce(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    return _REDUCE[name](array.to(torch_dtype(dtype)) if array.dtype == torch.bool else array, dim=-1)


def _own(name: str, value: Any) -> Any:
    """A number, or a copy as a tensor: PyTorch would not notice a change to another library's array."""
    if isinstance(value, SYMBOLS):
        return value
    (array,) = Call([name], [value], (), None, None).values
    if isinstance(array, GpuView):
        gpu = array.memory.gpu
        stream = ADAPTER.current_stream(gpu.ordinal) or LEGACY
        return new_results(
            ADAPTER, [array.form], gpu, stream, lambda new: copies.copy(new[0], array, stream)
        )[0]
    if not isinstance(array, np.ndarray):
        return array
    copy = np.array(without_repeats(array))
    if copy.dtype == BFLOAT16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).expand(array.shape)
    return torch.from_numpy(copy).expand(array.shape)


WRAPPER = _Autograd()
