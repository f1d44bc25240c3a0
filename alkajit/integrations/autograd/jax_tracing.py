"""Calls on JAX's tracers: a primitive, with a rule for each transformation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alkajit.arrays import jax_internals
from alkajit.arrays.jax_internals import Zero, as_varying, enable_x64, is_undefined_primal, varying_axes
from alkajit.codegen.elements import BFLOAT16
from alkajit.dispatch.call import Call
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import ArgumentTypeError, UnsupportedError
from alkajit.integrations.wrapper import Wrapper
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.values import FLOAT64, NUMBERS, is_complex, own_dtype, result_dtype
from .abstract_call import Arrays, Sizes, Sketch, mapped, without_axis
from .jax_callback import call_back
from .vjp_jvp import STORING_REDUCTIONS, Passes, reduce_stored

_WHOLE = jax.sharding.PartitionSpec()
_REDUCE = {"prod": jnp.prod, "norm": jnp.linalg.norm, "min": jnp.min, "max": jnp.max}


class _Site:
    """The primitive's parameter. Its operands are arrays, and numbers are kept here."""

    def __init__(self, task: FlatFunction, values: Sequence[Any]) -> None:
        self.task = task
        self._numbers = [value if type(value) in NUMBERS else None for value in values]
        self.arguments = [argument for argument, number in enumerate(self._numbers) if number is None]
        self._key = task, repr(self._numbers)  # since 0.0 == -0.0

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Site) and self._key == other._key

    def __repr__(self) -> str:
        return f"<{self.task.reduction.name if self.task.reduction else 'values'}>"

    def values(self, operands: Sequence[Any]) -> list[Any]:
        rest = iter(operands)
        return [next(rest) if number is None else number for number in self._numbers]

    def sizes(self, operands: Sequence[Any]) -> Sizes:
        return Sizes(self.task, list(map(_sketch_of, self.values(operands))))


class _JaxArrays(Arrays):
    def call(self, task: FlatFunction, values: Sequence[Any]) -> list[Any]:
        site = _Site(task, values)
        operands = [_gathered(values[argument]) for argument in site.arguments]
        # Inside shard_map. The transpose of this cast is what sums a gradient over the devices.
        if everywhere := frozenset[object]().union(*map(varying_axes, operands)):
            operands = [as_varying(one, tuple(everywhere - varying_axes(one))) for one in operands]
        return list(_PRIMITIVE.bind(*operands, site=site))

    def zeros(self, form: ShapeDtype, like: Any) -> Any:
        return jnp.zeros(form.shape, _allowed(form.dtype))

    def count(self, length: int, dtype: np.dtype[Any], like: Any) -> Any:
        return jnp.arange(length, dtype=_allowed(dtype))

    def take_rows(self, array: Any, positions: list[int]) -> Any:
        return array[np.array(positions)]

    def add_rows(self, rows: Any, positions: list[int], length: int) -> Any:
        return jnp.zeros((length, *rows.shape[1:]), rows.dtype).at[np.array(positions)].add(rows)

    def move_axis(self, array: Any, source: int, destination: int) -> Any:
        return jnp.moveaxis(array, source, destination)


_ARRAYS = _JaxArrays()
_allowed: Callable[[Any], np.dtype[Any]] = jax.dtypes.canonicalize_dtype  # narrower, where x64 is off


def _sketch_of(value: Any) -> Sketch:
    return type(value) if type(value) in NUMBERS else (value.shape, value.dtype)


def _gathered(array: Any) -> Any:
    """XLA cannot share out a call, so each device makes all of it. An explicit sharding must say so."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=_WHOLE)) if any(sharding.spec) else array


def _as_array(operand: Any) -> Any:
    """JAX has other types for the literals of a program."""
    return operand if is_undefined_primal(operand) else jnp.asarray(operand)


def _results(*operands: Any, site: _Site) -> list[Any]:
    whole = operands[0].sharding.update(spec=_WHOLE)
    return [
        operands[0].update(shape=shape, dtype=_allowed(dtype), weak_type=False, sharding=whole)
        for shape, dtype in site.sizes(operands).results
    ]


def _evaluate(*operands: Any, site: _Site) -> list[Any]:
    arrays = list(map(_as_array, operands))
    if any(len(array.devices()) > 1 for array in arrays):
        with jax.disable_jit(False):
            return list(jax.jit(_PRIMITIVE.bind, static_argnames="site")(*arrays, site=site))
    results = site.task.dispatcher.run(site.values(arrays))
    return [jnp.asarray(result, _allowed(result.dtype)) for result in results]


def _lower(context: Any, *lowered: Any, site: _Site) -> Any:
    """Kernels store results of 64 bits even where x64 is off. XLA then narrows them."""

    def call(*operands: Any) -> list[Any]:
        results = call_back(site.task, site.values, operands, site.sizes(operands).results)
        return [result.astype(kind.dtype) for result, kind in zip(results, context.avals_out, strict=True)]

    with enable_x64(True):
        return jax_internals.lower_fun(call, multiple_results=True)(context, *lowered)


def _map(axis_data: object, operands: Sequence[Any], axes: Sequence[int | None], *, site: _Site) -> Any:
    operands = list(map(_as_array, operands))
    each = [
        ShapeDtype(without_axis(one.shape, axis), one.dtype) for one, axis in zip(operands, axes, strict=True)
    ]
    by_argument, values = dict(zip(site.arguments, axes, strict=True)), site.values(operands)
    return mapped(_ARRAYS, site.sizes(each), values, list(map(by_argument.get, range(len(values)))))


def _differentiate(operands: Sequence[Any], tangents: Sequence[Any], *, site: _Site) -> Any:
    operands = list(map(_as_array, operands))
    sizes, values = site.sizes(operands), site.values(operands)
    given = {n: one for n, one in zip(site.arguments, tangents, strict=True) if type(one) is not Zero}
    if site.task.reduction and site.task.reduction.name in STORING_REDUCTIONS:

        def reduced(varied: dict[int, Any]) -> list[Any]:
            stored = _ARRAYS.call(site.task.reducing(None), [varied.get(*one) for one in enumerate(values)])
            return reduce_stored(_ARRAYS, sizes, stored, _reduce)

        return jax.jvp(reduced, [{argument: values[argument] for argument in given}], [given])
    results, found = _ARRAYS.call(site.task, values), Passes(_ARRAYS, sizes).forward(values, given)
    zeros = (Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [found.get(*one) for one in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, site: _Site) -> list[Any]:
    """Of a forward pass. That is linear in the undefined operands, so any value can stand in for them."""
    operands = tuple(map(_as_array, operands))
    sizes = site.sizes([one.aval if is_undefined_primal(one) else one for one in operands])
    values = site.values(operands)
    wanted = tuple(argument for argument in site.arguments if is_undefined_primal(values[argument]))
    others = np.broadcast_shapes(*(sizes.batches[n] for n in site.arguments if n not in wanted))
    for argument in wanted:
        shape, dtype = values[argument].aval.shape, values[argument].aval.dtype
        needs_axes = argument in sizes.entries or others != sizes.shape
        values[argument] = jnp.zeros(shape, dtype) if needs_axes else dtype.type(0).item()
    # JAX's cotangent of a complex number is the conjugate of that of its two parts.
    given = {n: one.conj() for n, one in enumerate(cotangents) if type(one) is not Zero}
    found = Passes(_ARRAYS, sizes).backward(values, wanted, given)
    return [
        found[argument].conj().astype(operand.aval.dtype) if argument in found else None
        for argument, operand in zip(site.arguments, operands, strict=True)
    ]


def _reduce(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    return _REDUCE[name](array.astype(_allowed(dtype)), axis=-1)


_PRIMITIVE = jax_internals.Primitive("alkajit")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(_results)
_PRIMITIVE.def_impl(_evaluate)
jax_internals.register_lowering(_PRIMITIVE, _lower)
jax_internals.fancy_primitive_batchers[_PRIMITIVE] = _map
jax_internals.primitive_jvps[_PRIMITIVE] = _differentiate
jax_internals.primitive_transposes[_PRIMITIVE] = _transpose


class _Tracers(Wrapper):
    description = "being traced by JAX"

    def call(self, task: FlatFunction, values: Sequence[Any]) -> list[Any]:
        values = list(map(_read, task.names, values))
        real = _precision(task, values)
        operands = [_operand(*pair, real) for pair in zip(task.names, values, strict=True)]
        if task.dispatcher.dtype is None and real == np.float32 and result_dtype(operands) != real:
            task = task.in_precision(real)
        return _ARRAYS.call(task, operands)


def _operand(name: str, value: Any, real: np.dtype[Any]) -> Any:
    """In the call's precision, unless it holds integers or is a scalar, which that could round."""
    if type(value) in NUMBERS:
        return value
    if value.dtype.kind not in "iu":
        real = FLOAT64 if not value.ndim and value.dtype in (np.float64, np.complex128) else real
        return jnp.asarray(
            value, _allowed(np.promote_types(real, np.complex64) if is_complex(value) else real)
        )
    if not isinstance(value, jax.Array) and np.any(value != value.astype(_allowed(value.dtype))):
        raise UnsupportedError(
            f"{name} has integers of over 32 bits, which JAX cannot trace while x64 is off",
            'Call jax.config.update("jax_enable_x64", True).',
        )
    return jnp.asarray(value, _allowed(value.dtype))


def _read(name: str, value: Any) -> Any:
    """JAX takes another library's array as a constant of the trace."""
    if isinstance(value, jax.Array):
        if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != bool:
            raise ArgumentTypeError(f"{name} has dtype {value.dtype}", "Convert it to float64 or float32.")
        return value
    (array,) = Call([name], [value], (), None, None).values
    if isinstance(array, GpuView):
        raise UnsupportedError(
            f"{name} is another library's array on a GPU, which JAX cannot keep in a trace",
            "Convert it with jax.dlpack.from_dlpack.",
        )
    return array.view(jnp.bfloat16) if getattr(array, "dtype", None) == BFLOAT16 else array


def _precision(task: FlatFunction, values: Sequence[Any]) -> np.dtype[Any]:
    """That of a plain call. A weak type was a Python number, and so does not count."""
    if (dtype := task.dispatcher.dtype) is None:
        typed = (one for one in values if hasattr(one, "dtype") and not getattr(one, "weak_type", False))
        return result_dtype([ShapeDtype((), own_dtype(one.dtype)) for one in typed])
    if _allowed(dtype) != dtype:
        raise UnsupportedError(
            f"the function computes in {dtype}, which JAX cannot trace while x64 is off",
            'Call jax.config.update("jax_enable_x64", True), or compile it with dtype="float32".',
        )
    return dtype


WRAPPER = _Tracers()
