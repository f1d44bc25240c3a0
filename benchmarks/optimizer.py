"""Measures the optimiser: a broadcast grid against a fill, how compiling scales, and operations saved."""

from __future__ import annotations

import argparse
import functools

import numpy as np

import alkajit
from .calls import row, table
from .machines import MACHINES, Cpu, Gpu, start_machine
from .models import ALL_WORKLOADS
from .peers import numpy_lambdify
from .reductions import check, microseconds, placed
from .size import FAMILIES, JOBS, compile_cost
from .workloads import ripple


def grid(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    w, side = ripple(), machine.grid_side
    x, y = w.inputs(side)
    inputs = [x.reshape(side, 1), y.reshape(1, side)]
    (expected,) = numpy_lambdify(w, inputs)()
    f = alkajit.lambdify(w.args, w.exprs[0], device=machine.device)
    allocating = functools.partial(f, *placed(machine.for_alkajit, inputs))
    out = machine.for_alkajit(np.zeros_like(expected))
    calls = {"Allocating": allocating, "`out=`": functools.partial(allocating, out=out)}
    for call in calls.values():
        check(call(), expected)
    fill, *times = microseconds(machine, [machine.fill(expected.nbytes), *calls.values()])
    table(f"Microseconds for `ripple` on a grid of {side} x {side}.", "Call", "alkajit", "Fill", "Ratio")
    for label, time in zip(calls, times, strict=True):
        row(label, f"{time:,.0f}", f"{fill:,.0f}", f"{time / fill:.2f}")


def scaling(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    title = "From `lambdify` to the first result, and the peak of added memory, by the number of operations."
    columns = [f"{unit}, {size:,}" for unit in ("Seconds", "MB") for size in options.sizes]
    table(title, "Family", *columns, "Ratio of times", "Ratio of memory")
    for family in options.families:
        small, large = costs = [compile_cost(machine.device, JOBS[family], size) for size in options.sizes]
        row(
            family,
            *(f"{cost.seconds:.2f}" for cost in costs),
            *(f"{cost.peak_bytes / 1e6:,.0f}" for cost in costs),
            f"{large.seconds / small.seconds:.1f}",
            f"{large.peak_bytes / small.peak_bytes:.1f}" if small.peak_bytes else "",
        )


def operations(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    table(
        "Operations, before and after optimising.",
        "Workload",
        "Columns",
        "Outputs",
        "Before",
        "After",
        "Ratio",
    )
    for name in options.workloads:
        w = ALL_WORKLOADS[name]()
        report = alkajit.lambdify(w.args, w.exprs).explain(*w.inputs(1000))
        before, after = report.operations_before, report.operations_after
        row(name, len(w.arrays), len(w.exprs), f"{before:,}", f"{after:,}", f"{before / after:.2f}")


PARTS = {part.__name__: part for part in (grid, scaling, operations)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.optimizer", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    parser.add_argument(
        "--families", nargs="+", choices=FAMILIES, default=["sparse", "recurrence", "outputs"]
    )
    parser.add_argument(
        "--sizes", nargs=2, type=int, default=[10**4, 10**5], help="of each family, in operations"
    )
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    options = parser.parse_args()
    machine = start_machine(options.on or ("gpu" if alkajit.device_count() else "cpu"))
    print(f"{machine.name}; float64.")
    for name in options.parts:
        PARTS[name](machine, options)


if __name__ == "__main__":
    main()
