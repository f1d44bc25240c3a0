"""Checks alkajit and its peers against mpmath, times them in one run, and prints a table."""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

import alkajit

from .machines import MACHINES, Cpu, Gpu, on_host, start_machine
from .models import ALL_WORKLOADS
from .peers import Call, median_seconds
from .workloads import WORKLOADS, Workload

CHECKED_POINTS = 16
TOLERANCE = 1e-11  # of the largest value of each output
CACHE_VARIABLES = (
    "ALKAJIT_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


class Timing(NamedTuple):
    seconds: float
    cold_seconds: float


def product(w: Workload, inputs: list[Any]) -> Call:
    f = alkajit.lambdify(w.args, w.exprs)
    return lambda: f(*inputs)


def measure(machine: Cpu | Gpu, contender: Any, w: Workload, inputs: list[Any]) -> Timing | str:
    """The timing, or why there is none."""
    place = machine.for_alkajit if contender is product else machine.for_peer
    count = inputs[0].size
    try:
        placed = [place(x) if np.ndim(x) else x for x in inputs]
        machine.wait()
        start = time.perf_counter()
        call = contender(w, placed)
        outputs = call()
        getattr(outputs[0], "block_until_ready", machine.wait)()
        cold_seconds = time.perf_counter() - start
    except ImportError:
        return "not installed"
    except NotImplementedError:
        return "unsupported"
    points = np.linspace(0, count - 1, CHECKED_POINTS).astype(int)
    for output, exact in zip(outputs, w.exact(inputs, points), strict=True):
        got = np.broadcast_to(on_host(output).squeeze(), count)[points]
        if not np.all(abs(got - exact) <= TOLERANCE * abs(exact).max()):
            return "WRONG"
    del outputs, output
    gc.collect()
    return Timing(median_seconds(call, machine.wait), cold_seconds)


def run(machine: Cpu | Gpu, options: argparse.Namespace) -> bool:
    """Print one machine's table, and say whether alkajit's results were all right."""
    peers = {name: peer for name, peer in machine.peers.items() if name in (options.peers or machine.peers)}
    contenders = {"alkajit": product, **peers}
    # Imports and start-up are not part of any cold time.
    x = sp.Symbol("x")
    warm_up = Workload([sp.exp(x) + 1], {x: (0, 1)})
    for name in list(contenders):
        if measure(machine, contenders[name], warm_up, warm_up.inputs(1000)) == "not installed":
            print(f"{name} is not installed: skipped", file=sys.stderr)
            del contenders[name]

    log2_points = options.log2_points or machine.log2_points
    rate = machine.copy_rate()
    print(f"\n{machine.name}, copying {rate / 1e9:,.0f} GB/s; 2^{log2_points} points, float64.")
    print("Microseconds per call (seconds to the first result, cold).\n")
    columns = ["Workload", "Floor", *contenders, "Fastest peer / alkajit"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    leads, right = [], True
    for name in options.workloads or WORKLOADS:
        w = ALL_WORKLOADS[name]()
        inputs = w.inputs(2**log2_points)
        ours, *theirs = results = [
            "left out" if (label, name) in machine.left_out else measure(machine, contender, w, inputs)
            for label, contender in contenders.items()
        ]
        right &= ours != "WRONG"
        floor = 8 * 2**log2_points * (len(w.arrays) + len(w.exprs)) / rate
        cells = [
            r if isinstance(r, str) else f"{r.seconds * 1e6:,.0f} ({r.cold_seconds:.2f})" for r in results
        ]
        lead = ""
        if isinstance(ours, Timing) and (times := [r.seconds for r in theirs if isinstance(r, Timing)]):
            leads.append(min(times) / ours.seconds)
            lead = f"{leads[-1]:.2f}"
        print(f"| {name} | {floor * 1e6:,.0f} | {' | '.join(cells)} | {lead} |", flush=True)
    if leads:
        print(f"\nGeometric mean of the last column: {statistics.geometric_mean(leads):.2f}")
    return right


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--on", choices=MACHINES, help="default: both, if there is a GPU")
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=Gpu.peers | Cpu.peers)
    parser.add_argument("--log2-points", type=int, help="default: 23 on a GPU, 18 on the CPU")
    options = parser.parse_args()
    if not options.on:
        # A process each, since JAX keeps to the platform that it starts on.
        names = MACHINES if alkajit.device_count() else ["cpu"]
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--on"]
        return int(any([subprocess.call([*command, name]) for name in names]))  # noqa: C419 (run them all)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update({name: os.path.join(empty, name) for name in CACHE_VARIABLES})
        return 0 if run(start_machine(options.on), options) else 1


if __name__ == "__main__":
    sys.exit(main())
