"""Times each special function against SciPy's on one core, or against CuPy's on a GPU."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import re
import statistics
import time

import numpy as np

import alkajit
from reference import CASES
from .calls import row, table
from .machines import MACHINES, start_machine
from .peers import Call, median_seconds

_LOG2_POINTS = {"gpu": 23, "cpu": 15}


def least_cpu_seconds(call: Call) -> float:
    times = []
    for _ in range(5):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.special", description=__doc__)
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the expressions")
    options = parser.parse_args()
    on = options.on or ("gpu" if alkajit.device_count() else "cpu")
    if on == "cpu":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    machine, points, speedups = start_machine(on), 2 ** _LOG2_POINTS[on], []
    special = importlib.import_module("cupyx.scipy.special" if on == "gpu" else "scipy.special")
    seconds = (
        functools.partial(median_seconds, wait=machine.wait, rounds=3) if on == "gpu" else least_cpu_seconds
    )
    title = f"{machine.name}, float64. Picoseconds per point."
    table(title, "Function", "alkajit", special.__name__, "Peer / alkajit")
    for case in (case for case in CASES if case.peer and re.search(options.only, str(case))):
        columns = list(map(machine.for_peer, case.draw(case.regions[0], points, "float64")))
        calls = (
            functools.partial(case.compiled(machine.device), *columns),
            functools.partial(case.peer, special, *columns),
        )
        try:
            theirs = calls[1]()
        except (AttributeError, NotImplementedError):  # the peer lacks it
            continue
        if np.isclose(calls[0](), theirs, rtol=1e-8, atol=1e-12, equal_nan=True).mean() < 0.99:
            row(f"`{case}`", "", "", "the values differ")
            continue
        ours, peer = map(seconds, calls)
        speedups.append(peer / ours)
        row(f"`{case}`", *(f"{one / points * 1e12:,.1f}" for one in (ours, peer)), f"{speedups[-1]:.2f}")
    mean = statistics.geometric_mean(speedups)
    print(f"\nGeometric mean {mean:.2f}, least {min(speedups):.2f}, of {len(speedups)}.")


if __name__ == "__main__":
    main()
