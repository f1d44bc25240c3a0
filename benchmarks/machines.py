"""The CPU and the GPU as benchmark targets: how each places arrays, waits and measures its bandwidth."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import llvmlite.binding as llvm
import numpy as np

import alkajit
from .heyoka_peer import heyoka_cfunc, heyoka_fast_math
from .peers import CPU_PEERS, GPU_PEERS, Call, core_count, median_seconds
from .symjit_peer import symjit_simd

_COPY_BYTES = 2**29
_CACHE_VARIABLES = (
    "ALKAJIT_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Point every disk cache, of this process and of those that it starts, at a new folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update({name: os.path.join(empty, name) for name in _CACHE_VARIABLES})
        yield


def on_host(output: Any) -> np.ndarray:
    if hasattr(output, "cpu"):
        output = output.cpu()
    for method in ("numpy", "get"):
        if hasattr(output, method):
            return getattr(output, method)()
    return np.asarray(output)


def to_cupy(array: np.ndarray) -> Any:
    import cupy

    return cupy.asarray(array)


def to_torch(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array).cuda()


class Cpu:
    device = "cpu"
    libraries: ClassVar = {"NumPy": np.array}
    peers = CPU_PEERS | {f.__name__: f for f in (heyoka_cfunc, heyoka_fast_math, symjit_simd)}
    reducing_peers = ("numpy_lambdify", "jax_jit")
    log2_points, log2_points_if_large, grid_side = 18, 14, 4096
    left_out = (("jax_jit", "polynomial"),)  # it exhausts 24 GiB, and the process is killed

    def __init__(self) -> None:
        self._threads = core_count()
        self.name = f"{self._threads} thread{'s' * (self._threads > 1)} of a {llvm.get_host_cpu_name()} CPU"
        self._pool = ThreadPoolExecutor(self._threads)

    def for_alkajit(self, array: np.ndarray) -> Any:
        return array

    for_peer = for_alkajit

    def wait(self) -> None:
        """Do nothing: calls on the CPU are synchronous."""

    def free_cached_memory(self) -> None:
        """Do nothing: no peer caches memory on the CPU."""

    def fill(self, size: int) -> Call:
        """A call that writes this many bytes."""
        parts = np.array_split(np.empty(size, np.uint8), self._threads)
        return lambda: tuple(self._pool.map(lambda part: part.fill(1), parts))

    def copy_rate(self) -> float:
        """Bytes read plus bytes written, per second."""
        source, destination = (np.array_split(np.ones(_COPY_BYTES, np.uint8), self._threads) for _ in "ab")
        seconds = median_seconds(
            lambda: tuple(self._pool.map(np.copyto, destination, source)), self.wait, 3, 2
        )
        return 2 * _COPY_BYTES / seconds


class Gpu:
    device = "cuda"
    libraries: ClassVar = {"CuPy": to_cupy, "PyTorch": to_torch, "`DeviceArray`": alkajit.to_device}
    peers = GPU_PEERS
    reducing_peers = ("jax_jit", "torch_compile")
    log2_points, log2_points_if_large, grid_side = 23, 20, 8192
    # It compiles each of these for many minutes.
    left_out = tuple(
        ("torch_compile", name) for name in ("chain", "bssn", "boltzmann", "amplitude", "resultant")
    )

    def __init__(self) -> None:
        from cuda.core import Device

        self._device = Device(0)
        self._device.set_current()
        self.name = self._device.name

    def for_alkajit(self, array: np.ndarray) -> Any:
        return alkajit.to_device(array)

    for_peer = staticmethod(to_cupy)

    def wait(self) -> None:
        self._device.sync()

    def free_cached_memory(self) -> None:
        """Empty CuPy's pool, which after a large model leaves no room for the next contender."""
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()

    def fill(self, size: int) -> Call:
        stream = self._device.default_stream
        buffer = self._device.allocate(size, stream=stream)
        return lambda: buffer.fill(1, stream=stream)

    def copy_rate(self) -> float:
        stream = self._device.default_stream
        source, destination = (self._device.allocate(_COPY_BYTES, stream=stream) for _ in "ab")
        source.fill(1, stream=stream)
        return (
            2 * _COPY_BYTES / median_seconds(lambda: destination.copy_from(source, stream=stream), self.wait)
        )


MACHINES = {"gpu": Gpu, "cpu": Cpu}


def keep_to_one_core() -> None:
    """Hold this process, and those that it starts, to one core. Call it before any pool of threads starts."""
    if not hasattr(os, "sched_setaffinity"):
        raise SystemExit("this system cannot hold a process to one core")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def start_machine(name: str) -> Cpu | Gpu:
    """Create the target. Call it before JAX starts, so that JAX uses it and leaves memory for the others."""
    os.environ.update(JAX_PLATFORMS=MACHINES[name].device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if name == "gpu" and not alkajit.device_count():
        raise SystemExit("there is no GPU; `alkajit doctor` says why")
    return MACHINES[name]()
