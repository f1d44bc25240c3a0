"""Calls on JAX's tracers: a primitive, with a rule for each transform."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alkajit.arrays import jax_internals
from alkajit.arrays.jax_internals import Zero, as_varying, enable_x64, is_undefined_primal, varying_axes
from alkajit.codegen.elements import BFLOAT16, FLOAT64
from alkajit.dispatch.call import Call
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.errors import ArgumentTypeError, UnsupportedError
from alkajit.integrations.abstract_eval import AbstractCall, eval_checked
from alkajit.integrations.wrapper import Wrapper
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.layout import ShapeDtype
from alkajit.runtime.values import NUMBERS, is_complex, own_dtype, result_dtype
from .rules import UNFUSED_REDUCTIONS, ArrayOps, Derivatives, reduce_stored, vmap, without_axis

_DLPACK_CPU = 1
_REPLICATED = jax.sharding.PartitionSpec()
_REDUCE = {"prod": jnp.prod, "norm": jnp.linalg.norm, "min": jnp.min, "max": jnp.max}
_canonical: Callable[[Any], np.dtype[Any]] = jax.dtypes.canonicalize_dtype  # narrower, where x64 is off


class _Site:
    """The JAX primitive's static parameter: the function, and its arguments that are Python numbers."""

    def __init__(self, function: FlatFunction, values: Sequence[Any]) -> None:
        self.function = function
        self._numbers = [value if type(value) in NUMBERS else None for value in values]
        self.arguments = [argument for argument, number in enumerate(self._numbers) if number is None]
        self._key = function, repr(self._numbers)  # since 0.0 == -0.0

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Site) and self._key == other._key

    def __repr__(self) -> str:
        return f"<{self.function.reduction.name if self.function.reduction else 'values'}>"

    def values(self, operands: Sequence[Any]) -> list[Any]:
        """Interleave the primitive's operands with the numbers."""
        rest = iter(operands)
        return [next(rest) if number is None else number for number in self._numbers]

    def abstract_call(self, operands: Sequence[Any]) -> AbstractCall:
        return eval_checked(self.function, self.values(operands))


def _bind(function: FlatFunction, values: Sequence[Any]) -> list[Any]:
    site = _Site(function, values)
    operands = [_replicated(values[argument]) for argument in site.arguments]
    # Inside shard_map. The transpose of this cast is what sums a gradient over the devices.
    if mesh_axes := frozenset[object]().union(*map(varying_axes, operands)):
        operands = [as_varying(array, tuple(mesh_axes - varying_axes(array))) for array in operands]
    return list(_PRIMITIVE.bind(*operands, site=site))


def _scatter_add_rows(rows: Any, positions: list[int], length: int) -> Any:
    return jnp.zeros((length, *rows.shape[1:]), rows.dtype).at[np.array(positions)].add(rows)


_OPS = ArrayOps(
    call=_bind,
    scatter_add_rows=_scatter_add_rows,
    move_axis=jnp.moveaxis,
    reduce_last_axis=lambda name, array, dtype: _REDUCE[name](array.astype(_canonical(dtype)), axis=-1),
)


def _replicated(array: Any) -> Any:
    """Replicate an explicitly sharded array. XLA cannot partition a call, so each device runs all of it."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=_REPLICATED)) if any(sharding.spec) else array


def _as_array(operand: Any) -> Any:
    """Convert an operand to an array, since a jaxpr's literals have other types."""
    return operand if is_undefined_primal(operand) else jnp.asarray(operand)


def _abstract_eval(*operands: Any, site: _Site) -> list[Any]:
    sharding = operands[0].sharding.update(spec=_REPLICATED)
    return [
        operands[0].update(shape=shape, dtype=_canonical(dtype), weak_type=False, sharding=sharding)
        for shape, dtype in site.abstract_call(operands).results
    ]


def _impl(*operands: Any, site: _Site) -> list[Any]:
    arrays = list(map(_as_array, operands))
    if any(len(array.devices()) > 1 for array in arrays):
        with jax.disable_jit(False):
            return list(jax.jit(_PRIMITIVE.bind, static_argnames="site")(*arrays, site=site))
    results = site.function.dispatcher.run(site.values(arrays))
    return [jnp.asarray(result, _canonical(result.dtype)) for result in results]


def _lower(context: Any, *lowered: Any, site: _Site) -> Any:
    """Lower the primitive to a callback. Where x64 is off, XLA narrows the kernel's 64-bit results."""

    def call(*operands: Any) -> list[Any]:
        results = _call_back(site, operands)
        return [result.astype(aval.dtype) for result, aval in zip(results, context.avals_out, strict=True)]

    with enable_x64(True):
        return jax_internals.lower_fun(call, multiple_results=True)(context, *lowered)


def _call_back(site: _Site, operands: Sequence[Any]) -> Any:
    """Trace a callback that runs the call inside XLA's program: on its buffers and stream, without copies."""
    specs = [ShapeDtype(operand.shape, operand.dtype) for operand in operands]
    results = site.abstract_call(operands).results
    names = [f"result {number}" for number in range(len(results))]

    def run(context: Any, outs: list[Any], *buffers: Any) -> None:
        arrays = [_view(context, *pair) for pair in zip([*buffers, *outs], [*specs, *results], strict=True)]
        site.function.dispatcher.run(site.values(arrays[: len(specs)]), arrays[len(specs) :], names)

    return jax_internals.buffer_callback(run, [jax.ShapeDtypeStruct(*spec) for spec in results])(*operands)


def _view(context: Any, buffer: Any, spec: ShapeDtype) -> Any:
    """View one of XLA's buffers as an array that a call can read or write."""
    if buffer.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.asarray(buffer).reshape(-1).view(spec.dtype).reshape(spec.shape)
    interface = {
        "version": 3,
        "shape": spec.shape,
        "typestr": spec.dtype.str,
        "data": (buffer.__cuda_array_interface__["data"][0], not buffer.writeable),
        "stream": context.stream or LEGACY,
    }
    return SimpleNamespace(__cuda_array_interface__=interface)


def _vmap(axis_data: object, operands: Sequence[Any], axes: Sequence[int | None], *, site: _Site) -> Any:
    operands = list(map(_as_array, operands))
    pairs = zip(operands, axes, strict=True)
    call = site.abstract_call([ShapeDtype(without_axis(arg.shape, axis), arg.dtype) for arg, axis in pairs])
    by_argument, values = dict(zip(site.arguments, axes, strict=True)), site.values(operands)
    return vmap(_OPS, call, values, list(map(by_argument.get, range(len(values)))))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, site: _Site) -> Any:
    operands = list(map(_as_array, operands))
    call, values = site.abstract_call(operands), site.values(operands)
    given = {n: dot for n, dot in zip(site.arguments, tangents, strict=True) if type(dot) is not Zero}
    if site.function.reduction and site.function.reduction.name in UNFUSED_REDUCTIONS:

        def reduced(varied: dict[int, Any]) -> list[Any]:
            stored = _bind(site.function.reducing(None), [varied.get(*pair) for pair in enumerate(values)])
            return reduce_stored(_OPS, call, stored)

        return jax.jvp(reduced, [{argument: values[argument] for argument in given}], [given])
    results, found = _bind(site.function, values), Derivatives(_OPS, call).jvp(values, given)
    zeros = (Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [found.get(*pair) for pair in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, site: _Site) -> list[Any]:
    """The primitive's transpose rule. A JVP is linear in its undefined operands, so zeros replace them."""
    operands = tuple(map(_as_array, operands))
    call = site.abstract_call([arg.aval if is_undefined_primal(arg) else arg for arg in operands])
    values = site.values(operands)
    wrt = tuple(argument for argument in site.arguments if is_undefined_primal(values[argument]))
    others = np.broadcast_shapes(*(call.batches[n] for n in site.arguments if n not in wrt))
    for argument in wrt:
        shape, dtype = values[argument].aval.shape, values[argument].aval.dtype
        needs_axes = argument in call.entries or others != call.shape
        values[argument] = jnp.zeros(shape, dtype) if needs_axes else dtype.type(0).item()
    # JAX's cotangent of a complex number is the conjugate of that of its two parts.
    given = {n: cotangent.conj() for n, cotangent in enumerate(cotangents) if type(cotangent) is not Zero}
    found = Derivatives(_OPS, call).vjp(values, wrt, given)
    return [
        found[argument].conj().astype(operand.aval.dtype) if argument in found else None
        for argument, operand in zip(site.arguments, operands, strict=True)
    ]


_PRIMITIVE = jax_internals.Primitive("alkajit")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_abstract_eval(_abstract_eval)
_PRIMITIVE.def_impl(_impl)
jax_internals.register_lowering(_PRIMITIVE, _lower)
jax_internals.fancy_primitive_batchers[_PRIMITIVE] = _vmap
jax_internals.primitive_jvps[_PRIMITIVE] = _jvp
jax_internals.primitive_transposes[_PRIMITIVE] = _transpose


class _TracerWrapper(Wrapper):
    description = "being traced by JAX"

    def call(self, function: FlatFunction, values: Sequence[Any]) -> list[Any]:
        values = list(map(_read, function.names, values))
        real = _precision(function, values)
        operands = [_operand(*pair, real) for pair in zip(function.names, values, strict=True)]
        if function.dispatcher.dtype is None and real == np.float32 and result_dtype(operands) != real:
            function = function.in_precision(real)
        return _bind(function, operands)


def _operand(name: str, value: Any, real: np.dtype[Any]) -> Any:
    """Cast an operand to the call's precision, except integers and float64 scalars, which could round."""
    if type(value) in NUMBERS:
        return value
    if value.dtype.kind not in "iu":
        real = FLOAT64 if not value.ndim and value.dtype in (np.float64, np.complex128) else real
        dtype = np.promote_types(real, np.complex64) if is_complex(value) else real
        return jnp.asarray(value, _canonical(dtype))
    if not isinstance(value, jax.Array) and np.any(value != value.astype(_canonical(value.dtype))):
        raise UnsupportedError(
            f"{name} has integers of over 32 bits, which JAX cannot trace while x64 is off",
            'Call jax.config.update("jax_enable_x64", True).',
        )
    return jnp.asarray(value, _canonical(value.dtype))


def _read(name: str, value: Any) -> Any:
    """Check a JAX array, or read another library's host array as a constant of the trace."""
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


def _precision(function: FlatFunction, values: Sequence[Any]) -> np.dtype[Any]:
    """The real dtype that a plain call would compute in. Weak types, like Python numbers, do not count."""
    if (dtype := function.dispatcher.dtype) is None:
        typed = (arg for arg in values if hasattr(arg, "dtype") and not getattr(arg, "weak_type", False))
        return result_dtype([ShapeDtype((), own_dtype(arg.dtype)) for arg in typed])
    if _canonical(dtype) != dtype:
        raise UnsupportedError(
            f"the function computes in {dtype}, which JAX cannot trace while x64 is off",
            'Call jax.config.update("jax_enable_x64", True), or compile it with dtype="float32".',
        )
    return dtype


WRAPPER = _TracerWrapper()
