"""Times fused reductions against plain calls, a copy and their peers, and graphs against direct calls."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

import alkajit
from .calls import SMALL, X, Y, medians, row, table
from .machines import MACHINES, Cpu, Gpu, on_host, start_machine
from .models import ALL_WORKLOADS
from .peers import Call, Reduction, numpy_lambdify
from .workloads import WORKLOADS, Workload, repeated

WITH_ONE_OUTPUT = ("ripple", "mixture", "polynomial", "orbital")
SQUARE = Workload([X * X], {X: (0, 1)})
PERIOD = 4099  # of the inputs: NumPy evaluates one quickly, and a prime makes neighbouring rows differ
TOLERANCES = {"float64": 1e-11, "float32": 1e-6}
MAX_CHECKED_LANES = 2**16
GRAPH_CALLS = 100


class Case(NamedTuple):
    name: str
    w: Workload
    inputs: list[Any]  # on the host
    reduction: Reduction
    expected: np.ndarray


def check(output: Any, expected: Any, scale: float | None = None) -> None:
    """Compare to a tolerance of `scale`, which by default is the largest expected value."""
    got, lanes = on_host(output), slice(None, None, np.size(expected) // MAX_CHECKED_LANES | 1)
    assert got.shape == np.shape(expected), f"shape {got.shape} instead of {np.shape(expected)}"
    got, expected = np.ravel(got)[lanes], np.ravel(expected)[lanes]
    bound = TOLERANCES[got.dtype.name] * (abs(expected).max() if scale is None else scale)
    np.testing.assert_allclose(got, expected, rtol=0, atol=bound, equal_nan=False)


def placed(place: Callable[[np.ndarray], Any], inputs: list[Any]) -> list[Any]:
    return [place(value) if np.ndim(value) else value for value in inputs]


def microseconds(machine: Cpu | Gpu, calls: Sequence[Call], repeats: int = 10) -> list[float]:
    machine.wait()
    return [seconds * 1e6 for seconds in medians(calls, 7, repeats, machine.wait)]


def power_of_two(size: int) -> str:
    return f"2^{size.bit_length() - 1}" if size > 8 else str(size)


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(power_of_two, shape))


@functools.cache
def one_period(name: str) -> tuple[Workload, list[Any], list[np.ndarray]]:
    """A workload, one period of its inputs, and its outputs there by NumPy."""
    w = ALL_WORKLOADS[name]()
    inputs = w.inputs(PERIOD)
    return w, inputs, [np.broadcast_to(output, PERIOD) for output in numpy_lambdify(w, inputs)()]


def occurrences(points: int) -> np.ndarray:
    """How often each point of the period occurs among this many points."""
    return points // PERIOD + (np.arange(PERIOD) < points % PERIOD)


def workload_case(name: str, shape: tuple[int, ...], reduction: Reduction) -> Case:
    w, inputs, (values,) = one_period(name)
    return Case(name, w, repeated(inputs, shape), reduction, reduction.of(np.resize(values, shape)))


@functools.cache
def square_cases(log2_points: int) -> list[Case]:
    """Sums of `x*x` over one long row, many long rows and very many short ones, on 16 times the points."""
    log2_size, cases = log2_points + 4, []
    # With 12 bits each, the squares are exact in float32, and NumPy's sums of them in float64.
    period = np.random.default_rng(0).integers(2**12, size=PERIOD) / 2**12
    data = np.resize(period, 2**log2_size)
    for rows in (1, 2 ** (log2_size * 10 // 27), data.size // 8):
        x = data.reshape(rows, -1)
        for axis, kept in enumerate("ji"):
            cases.append(
                Case("`x*x`", SQUARE, [x], Reduction("sum", axis), np.einsum(f"ij,ij->{kept}", x, x))
            )
    return cases


def checked(call: Call, case: Case) -> Call:
    (output,) = call()
    check(output, case.expected)
    return call


def fused(machine: Cpu | Gpu, case: Case) -> Call:
    f = alkajit.lambdify(case.w.args, case.w.exprs, device=machine.device)
    method, axis = case.reduction
    values = placed(machine.for_alkajit, case.inputs)
    return checked(functools.partial(getattr(f, method), *values, axis=axis), case)


def sums(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    points = 2**options.log2_points
    table(f"Microseconds per call, {power_of_two(points)} points.", "Workload", "Call", "`sum`", "Ratio")
    weights = occurrences(points)
    for name in options.workloads:
        w, inputs, outputs = one_period(name)
        f = alkajit.lambdify(w.args, w.exprs, device=machine.device)
        values = placed(machine.for_alkajit, repeated(inputs, points))
        calls = [functools.partial(method, *values) for method in (f, f.sum)]
        for stored, total, expected in zip(*(call() for call in calls), outputs, strict=True):
            check(stored[:PERIOD], expected[:points])
            check(total, math.fsum(weights * expected), math.fsum(weights * abs(expected)))
        del stored  # it holds the memory of all outputs
        plain, summed = microseconds(machine, calls)
        row(name, f"{plain:,.0f}", f"{summed:,.0f}", f"{summed / plain:.2f}")


def bandwidth(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    rate = machine.copy_rate()
    title = f"Microseconds per sum of `x*x`, and its bytes per second as a share of {rate / 1e9:,.0f} GB/s"
    table(f"{title}, a copy's rate.", "Shape", "Axis", *(c for dtype in TOLERANCES for c in (dtype, "Share")))
    cases = square_cases(options.log2_points)
    arrays = [cases[0].inputs[0].astype(dtype, copy=False) for dtype in TOLERANCES]
    for case in cases:
        shape, cells = case.inputs[0].shape, []
        calls = [fused(machine, case._replace(inputs=[array.reshape(shape)])) for array in arrays]
        for array, time in zip(arrays, microseconds(machine, calls), strict=True):
            moved_bytes = (array.size + case.expected.size) * array.itemsize
            cells += [f"{time:,.0f}", f"{moved_bytes / (time * 1e-6) / rate:.0%}"]
        row(shape_text(shape), case.reduction.axis, *cells)


def peer_cases(options: argparse.Namespace) -> Iterator[Case]:
    points, columns = 2**options.log2_points, 2 ** (options.log2_points * 10 // 23)
    for name in options.workloads:
        if name in WITH_ONE_OUTPUT:
            yield workload_case(name, (points,), Reduction("sum"))
        if name == "ripple":
            yield workload_case(name, (points,), Reduction("max"))
            yield workload_case(name, (points // columns, columns), Reduction("sum", 1))
    yield from square_cases(options.log2_points)


def peers(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    names = [name for name in machine.reducing_peers if name in options.peers]
    title = "Microseconds per reduction. Lead is the fastest peer's time over alkajit's."
    table(title, "Workload", "Shape", "Reduction", "alkajit", *names, "Lead")
    for case in peer_cases(options):
        calls, cells = {"alkajit": fused(machine, case)}, dict.fromkeys(["alkajit", *names], "left out")
        for name in names:
            if (name, case.name) in machine.left_out:
                continue
            try:
                call = machine.peers[name](case.w, placed(machine.for_peer, case.inputs), case.reduction)
            except ImportError:
                cells[name] = "not installed"
            else:
                calls[name] = checked(call, case)
        ours, *theirs = times = microseconds(machine, list(calls.values()))
        cells |= {name: f"{time:,.0f}" for name, time in zip(calls, times, strict=True)}
        method, axis = case.reduction
        reduction = f"`{method}`" if axis is None else f"`{method}`, axis {axis}"
        speedup = f"{min(theirs) / ours:.2f}" if theirs else ""
        row(case.name, shape_text(case.inputs[0].shape), reduction, *cells.values(), speedup)


def allocating(f: Any, x: Any, y: Any) -> Any:
    for _ in range(GRAPH_CALLS - 1):
        f(x, y)
    return f(x, y)


def in_place(f: Any, x: Any, y: Any) -> Any:
    for _ in range(GRAPH_CALLS):
        f(x, y, out=y)
    return y


def graphs(machine: Cpu | Gpu, options: argparse.Namespace) -> None:
    f, by_numpy = alkajit.lambdify([X, Y], SMALL, device=machine.device), sp.lambdify([X, Y], SMALL, "numpy")
    # Where sin(x) is near 1 the chain converges slowly, so a lost call shows.
    host_x, host_y = np.random.default_rng(0).uniform(0, 1.5, (2, 1000))
    chained = functools.reduce(lambda y, _: by_numpy(host_x, y), range(GRAPH_CALLS), host_y)
    forms = {"allocating": (allocating, by_numpy(host_x, host_y)), "a chain with `out=`": (in_place, chained)}

    def captured(form: Any, x: Any, y: Any) -> tuple[Any, Any]:
        with alkajit.capture() as graph:
            result = form(f, x, y)
        graph.launch()
        return graph, result

    def update_and_sum(x: Any, y: Any) -> list[Call]:
        graph, result = captured(allocating, x, y)
        values = itertools.cycle([(y, x), (x, y)])

        def update() -> None:
            graph.nodes[-1].update(*next(values))

        update()
        graph.launch()
        check(result, by_numpy(host_y, host_x))
        check(f.sum(x, y), math.fsum(by_numpy(host_x, host_y)))
        return [update, functools.partial(f.sum, x, y)]

    libraries = {}
    for name, place in machine.libraries.items():
        try:
            libraries[name] = place, place(host_x)
        except ImportError:
            print(f"{name} is not installed: skipped", file=sys.stderr)

    table(f"Microseconds per {GRAPH_CALLS} calls on 1,000 points.", "Arrays", "Direct", "Graph", "Lead")
    for (name, (place, x)), (label, (form, expected)) in itertools.product(libraries.items(), forms.items()):
        direct = functools.partial(form, f, x, place(host_y))
        check(direct(), expected)
        graph, result = captured(form, x, place(host_y))
        check(result, expected)
        called, replayed = microseconds(machine, [direct, graph.launch])
        row(f"{name}, {label}", f"{called:,.0f}", f"{replayed:,.0f}", f"{called / replayed:.1f}")

    table("Microseconds each, on 1,000 points.", "Arrays", "`node.update`", "`sum`")
    for name, (place, x) in libraries.items():
        row(name, *(f"{time:.1f}" for time in microseconds(machine, update_and_sum(x, place(host_y)), 200)))


PARTS = {part.__name__: part for part in (sums, bandwidth, peers, graphs)}


def main() -> None:
    peer_names = list(dict.fromkeys(Gpu.reducing_peers + Cpu.reducing_peers))
    parser = argparse.ArgumentParser("python -m benchmarks.reductions", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=peer_names, default=peer_names)
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    parser.add_argument(
        "--log2-points", type=int, help="default: 23 on a GPU, 18 on the CPU; `x*x` has 16 times as many"
    )
    options = parser.parse_args()
    machine = start_machine(options.on or ("gpu" if alkajit.device_count() else "cpu"))
    options.log2_points = options.log2_points or machine.log2_points
    print(f"{machine.name}; float64 unless a column says otherwise.")
    for name in options.parts:
        PARTS[name](machine, options)


if __name__ == "__main__":
    main()
