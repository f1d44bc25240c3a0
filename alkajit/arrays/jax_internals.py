"""Every experimental or version-dependent name of JAX that alkajit uses.

Each is looked up as it is imported from here, so plain calls work with a JAX that lacks what tracing needs.
"""

import contextlib
import importlib
from typing import Any

import jax

from alkajit.errors import UnsupportedError

_NAMES_BY_MODULE = {  # the first module that has a name wins
    "jax": ("enable_x64",),  # from JAX 0.8
    "jax.experimental": ("enable_x64",),
    "jax.experimental.buffer_callback": ("buffer_callback",),
    "jax.extend.core": ("Primitive",),
    "jax.interpreters.ad": ("Zero", "is_undefined_primal", "primitive_jvps", "primitive_transposes"),
    "jax.interpreters.batching": ("fancy_primitive_batchers",),
    "jax.interpreters.mlir": ("lower_fun", "register_lowering"),
}


def __getattr__(name: str) -> Any:
    if not (modules := [module for module, names in _NAMES_BY_MODULE.items() if name in names]):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    raise _missing(f"{modules[0]}.{name}")


def varying_axes(array: Any) -> Any:
    """The mesh axes along which the array differs among the devices, inside `shard_map`."""
    aval = jax.typeof(array)
    with contextlib.suppress(AttributeError):
        return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
    raise _missing("an array type's varying mesh axes")


def as_varying(array: Any, axes: tuple[object, ...]) -> Any:
    """Mark the array as differing among the devices along these mesh axes."""
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    if hasattr(jax.lax, "pvary"):  # before JAX 0.8.2
        return jax.lax.pvary(array, axes)
    raise _missing("jax.lax.pcast")


def _missing(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"JAX {jax.__version__} lacks {name}", "Upgrade alkajit, or install another JAX from 0.7.2 on."
    )
