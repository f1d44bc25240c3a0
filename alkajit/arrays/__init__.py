"""Arrays of other libraries. A library's file is imported only when one of its arrays appears."""

import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from alkajit.codegen.elements import BFLOAT16
from alkajit.errors import AlkajitError, ArgumentTypeError
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.values import FLOAT32, PLAIN_ARRAYS, host_memory, own_dtype, read_host_array
from alkajit.support import lazy
from .adapter import Array, ArrayAdapter, StreamOrderedAdapter
from .protocols import PROTOCOLS, has_protocol

# By the name of the file here: the library, and the class of its arrays.
_CLASSES = {
    "device_array_adapter": ("alkajit", "DeviceArray"),
    "cupy": ("cupy", "ndarray"),
    "torch": ("torch", "Tensor"),
    "jax": ("jax", "Array"),
}
_CAPTURED = ("torch", "cupy")
_libraries: dict[type, ArrayAdapter] = {}


@dataclass(frozen=True)
class Imported:
    """Our view of another library's array, in place wherever that is possible."""

    adapter: ArrayAdapter
    array: Array
    source: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __getitem__(self, index: Any) -> "Imported":
        """A view, which the library itself might copy or lack."""
        array = self.array
        return Imported(
            self.adapter, array.select(index) if isinstance(array, GpuView) else array[index], self.source
        )

    def __iter__(self) -> Iterator["Imported"]:
        return (self[row, ...] for row in range(self.shape[0]))


def import_array(name: str, value: Any, stream: int | None = None) -> Imported | None:
    """None for what is no array, or one of NumPy's own. `stream` is where it will be used, if known."""
    if isinstance(value, Imported):
        return value
    if (type(value) in PLAIN_ARRAYS or isinstance(value, np.generic)) and own_dtype(
        value.dtype
    ) != value.dtype:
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
    """Any library's. On the host, bfloat16 becomes float32."""
    if not (imported := import_array(name, value)):
        return read_host_array(name, value)
    if isinstance(array := imported.array, GpuView) or array.dtype != BFLOAT16:
        return array
    with host_memory():
        return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(FLOAT32)


def adapter_of(value: Any) -> ArrayAdapter | None:
    if adapter := _libraries.get(type(value)):
        return adapter
    if isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        return None
    for name, (package, array_class) in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(package), array_class, ())):
            return _libraries.setdefault(type(value), _load(name))
    return PROTOCOLS if has_protocol(value) else None


def adapters_on_gpus() -> dict[StreamOrderedAdapter, int]:
    """Those whose work a capture could record, each with its current GPU."""
    loaded = (_load(name) for name in _CAPTURED if sys.modules.get(_CLASSES[name][0]))
    ordinals = {
        adapter: adapter.current_gpu() for adapter in loaded if isinstance(adapter, StreamOrderedAdapter)
    }
    return {adapter: ordinal for adapter, ordinal in ordinals.items() if ordinal is not None}


def _load(name: str) -> ArrayAdapter:
    with lazy.lock:
        adapter: ArrayAdapter = importlib.import_module(f"{__name__}.{name}").ADAPTER
    return adapter
