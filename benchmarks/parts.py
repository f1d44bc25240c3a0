"""Times long kernels in parts, against the same work in one function: `python -m benchmarks.parts gpu`."""

from __future__ import annotations

import argparse
import functools
import hashlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import alkajit
from alkajit.codegen.llvm import parts
from . import size
from .machines import MACHINES, empty_caches, on_host, start_machine
from .models import amplitude, bssn, chain
from .peers import median_seconds
from .workloads import WARM_UP, repeated

OPERATIONS = 20_000  # more would take minutes to compile as one function
MODELS = {
    **{model.__name__: model for model in (amplitude, bssn, chain)},
    **{f.__name__: functools.partial(f, OPERATIONS) for f in (size.recurrence, size.sparse, size.outputs)},
}


class Timing(NamedTuple):
    compile_seconds: float
    call_seconds: float
    digest: str  # of the results


def measure(target: str, name: str, is_whole: bool) -> Timing:
    """Time a model, whether or not its length would have it cut. Call this in a new process."""
    parts.ON_CPU.whole = parts.ON_GPU.whole = sys.maxsize if is_whole else 0
    machine, w = start_machine(target), MODELS[name]()
    alkajit.lambdify(WARM_UP.args, WARM_UP.exprs, device=machine.device).compile(*WARM_UP.inputs(8))
    inputs = repeated(w.inputs(4096), 2**machine.log2_points_if_large)
    inputs = [
        machine.for_alkajit(value) if number < len(w.arrays) else value for number, value in enumerate(inputs)
    ]
    start = time.perf_counter()
    f = alkajit.lambdify(w.args, w.exprs).compile(*inputs)
    seconds, out = time.perf_counter() - start, f(*inputs)
    digest = hashlib.sha256(b"".join(on_host(one)[:4096].tobytes() for one in out)).hexdigest()
    return Timing(seconds, median_seconds(lambda: f(*inputs, out=out), machine.wait, calls=3), digest)


def in_new_process(target: str, name: str, is_whole: bool) -> Timing:
    with empty_caches(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, target, name, is_whole).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.parts", description=__doc__)
    parser.add_argument("target", choices=MACHINES)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    print(
        "| Model | Whole, µs | In parts | Ratio | Seconds to compile whole | In parts |\n" + "|---" * 6 + "|"
    )
    for name in options.only:
        whole, cut = (in_new_process(options.target, name, is_whole) for is_whole in (True, False))
        assert whole.digest == cut.digest, f"the parts of {name} changed its results"
        print(
            f"| `{name}` | {1e6 * whole.call_seconds:,.0f} | {1e6 * cut.call_seconds:,.0f} "
            f"| {cut.call_seconds / whole.call_seconds:.2f} "
            f"| {whole.compile_seconds:.1f} | {cut.compile_seconds:.1f} |",
            flush=True,
        )
