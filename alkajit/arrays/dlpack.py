"""DLPack import and export. `cuda.core` and NumPy own the tensors; this checks what they do not."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from alkajit.codegen.elements import BFLOAT16
from alkajit.errors import ArgumentTypeError, DriverError, ExportError
from alkajit.runtime.cuda.copies import compacted, download
from alkajit.runtime.cuda.device import open_gpu
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.runtime.cuda.memory.ordering import Pooled
from alkajit.runtime.cuda.memory.view import GpuView
from alkajit.runtime.cuda.streams import read_stream
from alkajit.runtime.layout import Described, ShapeDtype, host_view, span
from alkajit.support import locks
from .adapter import Array, borrow

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_UNSIGNED, _BFLOAT = 1, 4
_READ_ONLY, _COPIED = 1, 2
_NO_ORDERING = -1
_VERSION = (1, 3)
_NUMPY_TAKES_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

_CAPSULE_AND_NAME = ctypes.py_object, ctypes.c_char_p
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_AND_NAME)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_AND_NAME)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _DLTensorPrefix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_and_rank", ctypes.c_int32 * 3),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedPrefix(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensorPrefix),
    )


@dataclass
class _Capsule:
    """A DLPack producer that hands on an existing capsule."""

    capsule: object
    device: tuple[int, int]

    def __dlpack__(self, **options: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


@functools.cache
def _cuda_core() -> Any:
    """`cuda.core` with its `utils`, imported at first use."""
    try:
        with locks.IMPORT:
            import cuda.core.utils
    except ImportError as error:  # it refuses cuda-bindings that are too old for it
        raise DriverError(
            f"cuda.core cannot be imported: {error}", "Run `pip install --upgrade cuda-python cuda-core`."
        ) from None
    return cuda.core


def read(name: str, value: Any, stream: int | None, is_read_only: bool = False) -> Array:
    """View an array through DLPack. On a GPU, the producer makes `stream` wait for the values."""
    kind, ordinal = map(int, value.__dlpack_device__())
    if kind not in (_CPU, _PINNED, _CUDA, _MANAGED):
        raise ArgumentTypeError(
            f"{name} is on a device of DLPack's type {kind}", "Move it to the CPU or an NVIDIA GPU."
        )
    gpu = open_gpu(ordinal) if kind in (_CUDA, _MANAGED) else None
    stream = stream or LEGACY
    if gpu and (gpu.is_captured(stream) or gpu.is_captured_here()):
        stream = LEGACY
        with gpu.handover() as handover:  # a captured stream cannot wait for the producer, so the host does
            capsule = _export(value, handover)
    else:
        capsule = _export(value, stream if gpu else None)
    tensor, flags = _unpack(name, capsule)
    is_copy = bool(flags & _COPIED)
    is_read_only |= is_copy or bool(flags & _READ_ONLY)  # what is written to a copy is lost
    code = tensor.code  # to be put back, since a producer may hand out one tensor again and again
    if is_bfloat := (code, tensor.bits) == (_BFLOAT, 16):
        tensor.code = _UNSIGNED  # neither library takes bfloat16 by itself
    checked: Any = _Capsule(capsule, (kind, ordinal))
    if not gpu:
        array = np.from_dlpack(checked)  # NumPy's versions differ in which they take to be read-only
        tensor.code = code
        layout = Described(BFLOAT16 if is_bfloat else array.dtype, array.shape, array.strides)
        return host_view(layout, array.ctypes.data, array, is_read_only)

    view = _cuda_core().utils.StridedMemoryView.from_dlpack(checked, _NO_ORDERING)
    spec = ShapeDtype(view.shape, BFLOAT16 if is_bfloat else view.dtype)
    tensor.code = code
    # The products wrap round to 64 bits, because CuPy divides a negative stride as if it were unsigned.
    strides = view.strides and [ctypes.c_int64(n * spec.dtype.itemsize).value for n in view.strides]
    owner = view, value
    return borrow(
        name, owner, ordinal, stream, view.ptr, spec, strides, is_read_only=is_read_only, is_copy=is_copy
    )


def _export(value: Any, stream: int | None) -> object:
    """Ask for a capsule, a versioned one if both sides can. `stream` is None on the host."""
    options = {"stream": stream} if stream else {}
    newest = {"max_version": _VERSION} if stream or _NUMPY_TAKES_VERSIONS else {}
    try:
        return value.__dlpack__(**options, **newest)
    except TypeError:
        return value.__dlpack__(**options)


def _unpack(name: str, capsule: object) -> tuple[_DLTensorPrefix, int]:
    """The capsule's tensor, and its flags."""
    if not (prefix := _versioned(capsule)):
        return _DLTensorPrefix.from_address(_pointer(capsule, b"dltensor")), 0
    if prefix.version[0] != _VERSION[0]:
        raise ArgumentTypeError(f"{name} has version {prefix.version[0]} of DLPack", "Upgrade alkajit.")
    return prefix.tensor, prefix.flags


def _versioned(capsule: object) -> _VersionedPrefix | None:
    name = b"dltensor_versioned"
    return _VersionedPrefix.from_address(_pointer(capsule, name)) if _is_named(capsule, name) else None


class Exported:
    """A `GpuView` as a DLPack producer."""

    __slots__ = ("_view",)

    def __init__(self, view: GpuView) -> None:
        self._view = view

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._view.memory.gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        view, here = self._view, self.__dlpack_device__()
        device = here if dl_device is None else tuple(dl_device)
        is_reversed = any(stride < 0 for stride in view.strides)  # PyTorch ends the process on those
        if device not in (here, (_CPU, 0)):
            raise ExportError(f"an array on {here} cannot go to the device {device}", "Use its .numpy().")
        if copy is False and (is_reversed or device != here):
            raise ExportError("a reversed array, or one for the host, needs a copy", "Leave out copy=False.")
        if device != here:
            versions: dict[str, Any] = {"max_version": max_version} if _NUMPY_TAKES_VERSIONS else {}
            return _marked_as_copy(download(view).__dlpack__(**versions))
        consumer = None if stream == _NO_ORDERING else read_stream("stream", stream or 0)
        gpu = view.memory.gpu
        if not view.ptr:  # cuda.core finds the device from the address
            with gpu.queue_for(LEGACY) as queue:
                memory = Pooled(gpu, 1, queue)
            view = view._replace(memory=memory, ptr=memory.address, strides=(0,) * len(view.shape))
        elif copy or is_reversed:
            with gpu.queue_for(view.memory.owner_stream) as queue:
                view = compacted(view, queue)
        core = _cuda_core()
        view.memory.share(consumer)
        with gpu:
            buffer = core.Buffer.from_handle(view.ptr, max(span(view)[1], 1), owner=view.memory)
            strides = tuple(stride // view.dtype.itemsize for stride in view.strides)
            exported = core.utils.StridedMemoryView.from_buffer(buffer, view.shape, strides, dtype=view.dtype)
            capsule = exported.__dlpack__(max_version=max_version)
        return _marked_as_copy(capsule) if copy or is_reversed else capsule


def _marked_as_copy(capsule: object) -> object:
    if prefix := _versioned(capsule):
        prefix.flags |= _COPIED
    return capsule
