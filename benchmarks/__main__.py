"""Checks alkajit and its peers against mpmath, times them in one run, and prints a table."""

from __future__ import annotations

import argparse
import functools
import gc
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

import alkajit
from .calls import row, table
from .machines import MACHINES, Cpu, Gpu, empty_caches, keep_to_one_core, on_host, start_machine
from .models import ALL_WORKLOADS
from .peers import Call, median_seconds
from .workloads import WARM_UP, WORKLOADS, Workload

CHECKED_POINTS = 16
TOLERANCES = {"float64": 1e-11, "float32": 2e-5}  # of the largest value of each output
ZERO = 1e-25  # of the largest output. A smaller one cancels to 0, and is judged by the largest.


class Timing(NamedTuple):
    seconds: float
    cold_seconds: float


Results = dict[str, Timing | str]  # by contender: its timing, or why there is none


def alkajit_call(w: Workload, inputs: list[Any], math: str = "safe") -> Call:
    f = alkajit.lambdify(w.args, w.exprs, math=math).compile(*inputs)
    return lambda: f(*inputs)


def checked_points(inputs: list[Any]) -> np.ndarray:
    return np.linspace(0, inputs[0].size - 1, CHECKED_POINTS).astype(int)


def mismatch(outputs: Any, inputs: list[Any], exact: np.ndarray) -> str | None:
    """Say what is wrong with the outputs, or return None if they match `exact`."""
    dtype, points, largest = inputs[0].dtype, checked_points(inputs), abs(exact).max()
    for output, expected in zip(outputs, exact, strict=True):
        values = on_host(output).squeeze()
        if values.ndim and values.dtype != dtype:
            return f"not {dtype}"
        errors = abs(np.broadcast_to(values, inputs[0].size)[points] - expected)
        scale = abs(expected if abs(expected).max() > ZERO * largest else exact).max()
        if not np.all(errors <= TOLERANCES[dtype.name] * scale):
            return "WRONG"
    return None


def measure(
    machine: Cpu | Gpu, contender: Any, w: Workload, inputs: list[Any], exact: np.ndarray | None = None
) -> Timing | str:
    """Check and time a contender, or say why not. `exact` has the outputs at `checked_points`, if known."""
    exact = w.exact(inputs, checked_points(inputs)) if exact is None else exact
    place = machine.for_peer if contender in machine.peers.values() else machine.for_alkajit
    gc.collect()
    machine.free_cached_memory()
    try:
        placed = [place(x) if np.ndim(x) else x for x in inputs]
        machine.wait()
        start = time.perf_counter()
        call = contender(w, placed)
        outputs = call()
        getattr(outputs[0], "block_until_ready", machine.wait)()
        cold_seconds = time.perf_counter() - start
        if reason := mismatch(outputs, inputs, exact):
            return reason
        del outputs
        gc.collect()
        return Timing(median_seconds(call, machine.wait), cold_seconds)
    except ImportError:
        return "not installed"
    except NotImplementedError:
        return "unsupported"
    except Exception as error:  # each peer has its own errors for its limits
        print(f"{type(error).__name__}: {error!s:.500}", file=sys.stderr)
        return f"failed: {type(error).__name__}"


def speedup(results: Results, peers: Iterable[str], field: str = "seconds") -> float | None:
    """The fastest peer's time divided by alkajit's, or None if either is missing."""
    times = {name: getattr(result, field) for name, result in results.items() if isinstance(result, Timing)}
    theirs = [times[name] for name in peers if name in times]
    return min(theirs) / times["alkajit"] if theirs and "alkajit" in times else None


def floor_seconds(machine: Cpu | Gpu, w: Workload, inputs: list[Any], math: str, copy_rate: float) -> float:
    """The time for the bytes at the measured copy rate or, if that is longer, for a GPU's arithmetic."""
    report = alkajit.lambdify(w.args, w.exprs, math=math).explain(*inputs)
    moving = report.bytes_per_point * inputs[0].size / copy_rate
    return max(moving, report.arithmetic_seconds) if machine.device == "cuda" else moving


def print_means(rows: list[Results], peers: Iterable[str]) -> None:
    means = {
        "the lead": (peers, "seconds"),
        "the cold time of the quicker of JAX and PyTorch over ours": (
            ("jax_jit", "torch_compile"),
            "cold_seconds",
        ),
        "the cold time of CUDA C over ours": (("cuda_c",), "cold_seconds"),
    }
    print()
    for label, rivals in means.items():
        if ratios := [ratio for results in rows if (ratio := speedup(results, *rivals))]:
            mean = statistics.geometric_mean(ratios)
            print(f"Geometric mean of {label}: {mean:.2f} ({len(ratios)} of {len(rows)} rows)")


def run(
    machine: Cpu | Gpu, workloads: dict[str, Callable[[], Workload]], options: argparse.Namespace
) -> bool:
    """Print one machine's table, and say whether alkajit's results were all right."""
    peers = {name: peer for name, peer in machine.peers.items() if name in (options.peers or machine.peers)}
    contenders = {"alkajit": functools.partial(alkajit_call, math=options.math), **peers}
    for name, contender in list(contenders.items()):
        result = measure(machine, contender, WARM_UP, WARM_UP.inputs(1000, dtype=options.dtype))
        if name in peers and result == "not installed":
            print(f"{name} is not installed: skipped", file=sys.stderr)
            del contenders[name]

    rate, rows, over_floor = machine.copy_rate(), [], []
    usual, if_large = (options.log2_points or n for n in (machine.log2_points, machine.log2_points_if_large))
    title = (
        f"{machine.name}, copying {rate / 1e9:,.0f} GB/s; 2^{usual} points (2^{if_large} in large models), "
        f'{options.dtype}, math="{options.math}".\n'
        "Microseconds per call (seconds to the first result, cold)."
    )
    table(title, "Workload", "Floor", *contenders, "alkajit / floor", "Fastest peer / alkajit")
    for name, build in workloads.items():
        w = build()
        inputs = w.inputs(2 ** (usual if name in WORKLOADS else if_large), dtype=options.dtype)
        exact = w.exact(inputs, checked_points(inputs))
        results = {
            label: "left out"
            if (label, name) in machine.left_out
            else measure(machine, contender, w, inputs, exact)
            for label, contender in contenders.items()
        }
        rows.append(results)
        floor = floor_seconds(machine, w, inputs, options.math, rate)
        cells = [
            r if isinstance(r, str) else f"{r.seconds * 1e6:,.0f} ({r.cold_seconds:.2f})"
            for r in results.values()
        ]
        ours = results["alkajit"]
        ratios = [isinstance(ours, Timing) and ours.seconds / floor, speedup(results, peers)]
        row(name, f"{floor * 1e6:,.0f}", *cells, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios))
        over_floor += filter(None, ratios[:1])
    print_means(rows, peers)
    if over_floor:
        mean = statistics.geometric_mean(over_floor)
        print(f"Geometric mean of our time over the floor: {mean:.2f} (at most {max(over_floor):.2f})")
    return all(isinstance(results["alkajit"], Timing) for results in rows)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--on", choices=MACHINES, help="default: both, if there is a GPU")
    parser.add_argument("--workloads", nargs="+", help=f"of {', '.join(ALL_WORKLOADS)}, or of --models")
    parser.add_argument(
        "--models", metavar="FILE", help="a script whose dict MODELS has functions that return a Workload"
    )
    parser.add_argument("--peers", nargs="+", choices=Gpu.peers | Cpu.peers)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float64")
    parser.add_argument("--math", choices=("strict", "safe", "fast"), default="safe", help="of alkajit")
    parser.add_argument(
        "--log2-points", type=int, help="default: 23 on a GPU and 18 on the CPU, or 20 and 14 in large models"
    )
    parser.add_argument("--one-core", action="store_true", help="hold every contender to one CPU core")
    options = parser.parse_args()
    models = runpy.run_path(options.models)["MODELS"] if options.models else WORKLOADS
    known = ALL_WORKLOADS | models
    if unknown := set(options.workloads or ()) - set(known):
        parser.error(f"no workload is named {min(unknown)}")
    workloads = {name: known[name] for name in options.workloads or models}
    if options.one_core:
        keep_to_one_core()
    if not options.on:
        # A process each, since JAX keeps to the platform that it starts on.
        names = MACHINES if alkajit.device_count() else ["cpu"]
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--on"]
        return int(any([subprocess.call([*command, name]) for name in names]))  # noqa: C419 (run them all)
    with empty_caches():
        return 0 if run(start_machine(options.on), workloads, options) else 1


if __name__ == "__main__":
    sys.exit(main())
