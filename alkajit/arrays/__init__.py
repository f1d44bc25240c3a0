"""Reads other libraries' arrays. A library's adapter is imported only when one of its arrays appears."""

import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from alkajit.codegen.elements import BFLOAT16, FLOAT32
from alkajit.errors import AlkajitError, ArgumentTypeError
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.values import PLAIN_ARRAYS, host_memory, own_dtype, read_host_array
from alkajit.support import locks
from .adapter import Array, ArrayAdapter, StreamOrderedAdapter
from .protocols import PROTOCOLS, has_protocol

# By the module that defines an `ADAPTER`: the library, and the class of its arrays.
REGISTRY = {".cupy": ("cupy", "ndarray"), ".torch": ("torch", "Tensor"), ".jax": ("jax", "Array")}
_CAPTURABLE = (".torch", ".cupy")
_by_type: dict[type, ArrayAdapter] = {}


@dataclass(frozen=True)
class Imported:
    """Another library's array as a `GpuView` or NumPy array, with its adapter and the original object."""

    adapter: ArrayAdapter
    array: Array
    source: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __getitem__(self, index: Any) -> "Imported":
        """Index the array without copying. The library's own indexing might copy, or not exist."""
        view = self.array.select(index) if isinstance(self.array, GpuView) else self.array[index]
        return Imported(self.adapter, view, self.source)

    def __iter__(self) -> Iterator["Imported"]:
        return (self[row, ...] for row in range(self.shape[0]))


def import_array(name: str, value: Any, stream: int | None = None) -> Imported | None:
    """View another library's array, or else return None. `stream` is where it will be used, if known."""
    if isinstance(value, Imported):
        return value
    is_numpy = type(value) in PLAIN_ARRAYS or isinstance(value, np.generic)
    if is_numpy and own_dtype(value.dtype) != value.dtype:  # the bfloat16 of ml_dtypes
        return Imported(PROTOCOLS, np.asarray(value).view(BFLOAT16), value)
    if not (adapter := adapter_of(value)):
        return None
    try:
        return Imported(adapter, adapter.read(name, value, stream), value)
    except AlkajitError:
        raise
    except Exception as error:  # it ran the other library's code
        raise ArgumentTypeError(
            f"{name}, of type {type(value).__name__}, cannot be read: {error}",
            "Pass a dense array of numbers that lies on one device.",
        ) from error


def read_array(name: str, value: Any) -> Array:
    """Read any library's array as a `GpuView` or a NumPy array. On the host, bfloat16 becomes float32."""
    if not (imported := import_array(name, value)):
        return read_host_array(name, value)
    if isinstance(array := imported.array, GpuView) or array.dtype != BFLOAT16:
        return array
    with host_memory():
        return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(FLOAT32)


def adapter_of(value: Any) -> ArrayAdapter | None:
    """The adapter for an array, or None for NumPy's arrays and for what is no array."""
    if adapter := _by_type.get(type(value)):
        return adapter
    if isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        return None
    if hasattr(type(value), "_alkajit_adapter"):  # DeviceArray, whose module imports this one
        return _by_type.setdefault(type(value), value._alkajit_adapter)
    for module, (library, array_class) in REGISTRY.items():
        if isinstance(value, getattr(sys.modules.get(library), array_class, ())):
            return _by_type.setdefault(type(value), _load(module))
    return PROTOCOLS if has_protocol(value) else None


def adapters_on_gpus() -> dict[StreamOrderedAdapter, int]:
    """Map the adapters of CuPy and PyTorch, if they are using a GPU, to that GPU's ordinal."""
    loaded = (_load(module) for module in _CAPTURABLE if sys.modules.get(REGISTRY[module][0]))
    return {adapter: ordinal for adapter in loaded if (ordinal := adapter.current_gpu()) is not None}


def _load(module: str) -> Any:
    with locks.IMPORT:
        return importlib.import_module(module, __name__).ADAPTER
