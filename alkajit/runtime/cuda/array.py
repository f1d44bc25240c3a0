"""GPU memory that needs no other GPU library."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import ArgumentTypeError
from ..values import host_memory, loadable, read_host_array
from .driver import STREAM
from .gpu import Gpu, open_gpu


class DeviceArray:
    """A C-contiguous array on a GPU. `to_device` and compiled functions make them."""

    __slots__ = ("__weakref__", "_dtype", "_gpu", "_owner", "_ptr", "_shape")
    _gpu: Gpu
    _owner: object
    _ptr: int
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise ArgumentTypeError("a DeviceArray cannot be made directly", "Use alkajit.to_device(array).")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ptr(self) -> int:
        """The address on the device, valid while this array is referenced. 0 if it is empty."""
        return self._ptr

    @property
    def device(self) -> int:
        """The ordinal of the GPU."""
        return self._gpu.ordinal

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return _contiguous_strides(self._shape, self._dtype.itemsize)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """Wait for the values, and copy them to the host."""
        with host_memory():
            array = np.empty(self._shape, self._dtype)
        self._gpu.download(array, self._ptr)
        return array

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.str,
            "data": (self._ptr, False),
            "strides": None,
            "stream": STREAM,
        }

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        # Without this, NumPy would wrap the handle in an array of objects.
        raise ArgumentTypeError("a DeviceArray is never copied to the host unasked", "Call .numpy() on it.")

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a DeviceArray cannot be pickled or copied", "Use the result of .numpy().")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self._shape}, dtype={self._dtype}, device={self.device})"


def to_device(array: ArrayLike, device: int = 0) -> DeviceArray:
    """Copy a host array to the GPU with this ordinal."""
    if isinstance(array, DeviceArray):
        raise ArgumentTypeError(f"{array!r} is already on a GPU", "To copy it, pass its .numpy().")
    return upload(open_gpu(device), read_host_array("the array", array))


def upload(gpu: Gpu, array: NDArray[Any]) -> DeviceArray:
    array = loadable(array)
    result = empty(gpu, array.shape, array.dtype)
    gpu.upload(result.ptr, array, array.dtype)
    return result


def empty(gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
    return array_at(gpu, *gpu.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)


def array_at(
    gpu: Gpu, owner: object, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> DeviceArray:
    array = object.__new__(DeviceArray)
    array._gpu, array._owner, array._shape, array._dtype = gpu, owner, shape, dtype
    array._ptr = 0 if 0 in shape else address
    return array


def rows(array: DeviceArray) -> Iterator[DeviceArray]:
    """Views along the first axis."""
    starts = (array.ptr + row * array.strides[0] for row in range(array.shape[0]))
    return (array_at(array._gpu, array._owner, start, array.shape[1:], array.dtype) for start in starts)


@functools.lru_cache(maxsize=64)
def _contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
