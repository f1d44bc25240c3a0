"""Compares the LLVM and PTX that two versions of alkajit generate for the benchmark's workloads.

    python -m tools.compare_kernels OLD [NEW] [--only ripple greeks] [--keep FOLDER]

A version is a commit, or a folder that holds an `alkajit` package. NEW is by default the working tree. The
status is 1 if any code differs. Only public names are called, so the two may be laid out in any way.
The kernels of a GPU's reductions are compared only where there is a GPU.
"""

import argparse
import difflib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import sympy as sp

import alkajit
from benchmarks.models import ALL_WORKLOADS
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload

ROOT = Path(__file__).parent.parent
_POINTS = 4096
_MAX_DIFF_LINES = 40
_HAND_WRITTEN = "define ptr @call("  # in the built-in functions for Python, which a process compiles once


def loops() -> Workload:
    """Loops, branches and special functions, which the benchmark's workloads lack."""
    x, y, a, n = sp.symbols("x y a n")
    j, k = sp.symbols("j k", integer=True)
    series = sp.Sum(sp.sin(k * x) * sp.Sum(y**j / (j + k), (j, 0, k)), (k, 1, n))
    special = sp.besselj(2, a * x) + sp.elliptic_k(y) + sp.LambertW(x) + sp.legendre(n, y)
    branch = sp.Piecewise((sp.Product(1 + x / k**2, (k, 1, n)), x < y), (sp.exp(x) + y, True))
    return Workload([series + special + branch], {x: (0.1, 2), y: (0.1, 0.9)}, {a: 1.5, n: 6})


_ALL = ALL_WORKLOADS | {"loops": loops}


def jobs(name: str, workload: Workload) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The calls whose code is compared, by name. Each compiles kernels that no earlier one has."""
    devices = ["cpu", "cuda"] if alkajit.device_count() else ["cpu"]
    for dtype in ("float64", "float32"):
        values = workload.inputs(_POINTS, dtype=dtype)

        def function(device: str = "cpu", exprs: Any = workload.exprs) -> Any:
            return alkajit.lambdify(workload.args, exprs, device=device)

        yield f"{dtype}.cpu", lambda values=values: function()(*values)
        yield f"{dtype}.gpu", lambda values=values: function().explain(*values, arch="sm_90").ptx
        if name not in WORKLOADS and name != "loops":
            continue
        for device in devices:
            yield f"{dtype}.sum.{device}", lambda v=values, device=device: function(device).sum(*v)
        wrt = list(workload.arrays)[:2]
        gradient = function(exprs=workload.exprs[0]).value_and_grad(wrt)
        yield f"{dtype}.gradient", lambda f=gradient, v=values: f.explain(*v, arch="sm_90").ptx
        yield (
            f"{dtype}.flat",
            lambda d=dtype: alkajit.compile_cuda(workload.exprs, workload.args, dtype=d).ptx,
        )


def dump(folder: str, *names: str) -> None:
    """Write a file for each job, with all the text that it gives LLVM, and its PTX if it has any."""
    sys.setrecursionlimit(100_000)  # SymPy builds the large models recursively
    # This compiles the runtime's own helpers, which would otherwise count for the first workload.
    warm_up = alkajit.lambdify(WARM_UP.args, WARM_UP.exprs, device="cpu")
    warm_up(np.ones(2**22))
    alkajit.egraph.EGraph("cpu").add(WARM_UP.exprs[0])
    for name in names:
        for job, run in jobs(name, _ALL[name]()):
            with mock.patch.object(llvm, "parse_assembly", wraps=llvm.parse_assembly) as parse:
                result = run()
            texts = [call.args[0] for call in parse.call_args_list if _HAND_WRITTEN not in call.args[0]]
            texts += [result] if isinstance(result, str) else []
            assert texts, f"{name}.{job} compiled nothing"
            Path(folder, f"{name}.{job}.txt").write_text("\n".join(texts), encoding="utf-8")


def code_of(version: str, names: list[str], folder: Path) -> dict[str, list[str]]:
    """The lines of each job's code, from a process that imports this version."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(version).resolve()
        if not (tree / "alkajit").is_dir():
            command = ["git", "archive", version, "alkajit", "libdevice_locator"]
            archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extractall(tree := Path(scratch), filter="data")
        # The version's package is imported first. The workloads are the working tree's for both.
        code = (
            "import sys; sys.path.insert(0, sys.argv[1]); import alkajit; sys.path[0] = sys.argv[2]; "
            "from tools.compare_kernels import dump; dump(*sys.argv[3:])"
        )
        environment = os.environ | {"ALKAJIT_CACHE_DIR": str(Path(scratch, "cache"))}
        subprocess.run([sys.executable, "-c", code, tree, ROOT, folder, *names], env=environment, check=True)
    paths = (path for name in names for path in sorted(folder.glob(f"{name}.*.txt")))
    return {path.stem: path.read_text(encoding="utf-8").splitlines() for path in paths}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default=str(ROOT))
    parser.add_argument("--only", nargs="+", choices=_ALL, default=list(_ALL), metavar="WORKLOAD")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the code, in old/ and new/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        folder = options.keep or Path(scratch)
        old, new = pool.map(
            lambda side: code_of(getattr(options, side), options.only, folder / side), ("old", "new")
        )
    differing = [job for job in old if old[job] != new[job]]
    for job in differing:
        lines = list(difflib.unified_diff(old[job], new[job], f"old/{job}", f"new/{job}", n=1, lineterm=""))
        print(*lines[:_MAX_DIFF_LINES], sep="\n")
    print(f"{len(old) - len(differing)} of {len(old)} are identical.", *differing)
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
