"""`alkajit doctor`: what was found, and how to fix what was not."""

import os
import platform
import textwrap
from collections.abc import Callable
from functools import partial
from importlib import metadata

import llvmlite.binding as llvm
import numpy as np
import sympy as sp

from alkajit import __version__
from alkajit.api.compile_cuda import compile_cuda
from alkajit.codegen.cpu.host import detect_host
from alkajit.codegen.llvm.toolchain import REPORT_BUG
from alkajit.codegen.ptx import emission, libdevice, ptxas
from alkajit.dispatch.flat_function import evaluate_now
from alkajit.errors import AlkajitError, CompileError
from alkajit.runtime.cache import disk
from alkajit.runtime.cuda import driver
from alkajit.runtime.options import Options
from alkajit.support.cores import thread_count

_PACKAGES = ("sympy", "numpy", "llvmlite", "cuda-bindings", "cuda-core", "cuda-pathfinder")
_LABEL_WIDTH = 11


def report() -> int:
    """Print the report, and return the exit status. Having no GPU is no failure; any other fault is."""
    checks: dict[str, Callable[[], str]] = {
        "alkajit": lambda: f"{__version__} on Python {platform.python_version()}, {platform.platform()}",
        "packages": lambda: ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "LLVM": _llvm,
        "CPU": _cpu,
        "libdevice": _libdevice,
        "ptxas": _ptxas,
        "cache": _cache,
    }
    errors = [_show(label, check) for label, check in checks.items()] + [_show("driver", _driver)]
    if errors[-1] is None:
        errors += [_show(f"GPU {number}", partial(_gpu, number)) for number in range(len(driver.devices()))]
    return int(any(error and not isinstance(error, driver.NoGpuError) for error in errors))


def _show(label: str, check: Callable[[], str]) -> AlkajitError | None:
    try:
        text, failure = check(), None
    except AlkajitError as error:
        text, failure = str(error), error
    print(label.ljust(_LABEL_WIDTH) + textwrap.indent(text, " " * _LABEL_WIDTH).lstrip())
    return failure


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(missing)"


def _llvm() -> str:
    emission.find_target()
    return f"{'.'.join(map(str, llvm.llvm_version_info))}, with the NVPTX target"


def _cpu() -> str:
    host = detect_host()
    library = "libmvec" if host.libmvec_letter else "scalar libm"
    vectors = f"{8 * host.vector_bytes}-bit vectors"
    return f"{host.cpu}, {vectors}, {library}, {thread_count()} threads; {_run_test('cpu')}"


def _libdevice() -> str:
    x = sp.Symbol("x")
    compile_cuda(sp.tan(x), [x])
    return f"{libdevice.locate()}; it links"


def _ptxas() -> str:
    return ptxas.locate() or "missing, so new processes assemble again: run `pip install nvidia-cuda-nvcc`"


def _cache() -> str:
    """Describe the disk cache. A broken one is no failure, since it only costs time."""
    remedy = "set ALKAJIT_CACHE_DIR to a folder of your own"
    try:
        summary = disk.summary()
    except OSError as error:
        return f"{error}: {remedy}"
    is_working = not disk.limit() or (disk.folder().is_dir() and os.access(disk.folder(), os.W_OK))
    return summary if is_working else f"{summary}; it cannot be written: {remedy}"


def _driver() -> str:
    version = driver.version()
    found = f"CUDA {version // 1000}.{version % 1000 // 10}, {len(driver.devices())} GPU(s)"
    if driver.has_later_bindings():
        return f"{found}; cuda-bindings is for a later CUDA. {driver.MATCH_BINDINGS}"
    return found


def _gpu(ordinal: int) -> str:
    info = driver.usable_device(ordinal)
    return f"{info.name}, sm_{info.capability}, {info.memory / 2**30:.0f} GiB; {_run_test(f'cuda:{ordinal}')}"


def _run_test(device: str) -> str:
    x, values = sp.Symbol("x"), np.linspace(0, 1, 101)
    sines = evaluate_now([x], sp.sin(x), [values], Options(device))
    if not np.allclose(sines, np.sin(values), rtol=1e-14, atol=0):
        raise CompileError(f"a test kernel gave wrong values on {device}", REPORT_BUG)
    return "a test kernel ran"
