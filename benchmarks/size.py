"""Measures very large expressions from `lambdify` to the first result: `python -m benchmarks.size cpu sines`.

Each family of expressions takes a rough number of operations. With `--native`, the first result waits for
the compiled kernel. `python -m benchmarks.size cpu growth` measures each dimension of docs/limits.md at a
usual size and at ten times that. Memory is read from Linux's /proc, and includes the worker processes'.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import io
import itertools
import math
import mmap
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

import alkajit
from alkajit.cli.main import main
from .machines import empty_caches
from .workloads import WARM_UP, Workload

x, y = sp.symbols("x y")
add, mul, sin = (functools.partial(kind, evaluate=False) for kind in (sp.Add, sp.Mul, sp.sin))
RANGE = (0.5, 0.9)
POINTS = 2
SAMPLING_SECONDS = 0.01


def deep(operations: int = 20_000) -> Workload:
    expr = x
    for _ in range(operations // 2):
        expr = add(sin(expr), x)
    return Workload([expr], {x: RANGE})


def sines(operations: int = 400_000) -> Workload:
    terms = (mul(sp.Rational(1, k), sin(mul(k, x))) for k in range(1, operations // 4 + 1))
    return Workload([add(*terms)], {x: RANGE})


def polynomial(operations: int = 302_000) -> Workload:
    powers = itertools.product(range(math.isqrt(operations // 3)), repeat=2)
    terms = (mul(sp.Rational(1, 1 + i + 2 * j), x**i, y**j) for i, j in powers)
    return Workload([add(*terms)], {x: RANGE, y: RANGE})


def arguments(operations: int = 10_000) -> Workload:
    symbols = sp.symbols(f"p:{operations // 2}")
    return Workload([add(*itertools.starmap(mul, enumerate(symbols)))], dict.fromkeys(symbols, RANGE))


def sparse(operations: int = 100_000) -> Workload:
    """A polynomial in 16 variables, of which each term has four."""
    rng, symbols = random.Random(0), sp.symbols("p:16")
    terms = (
        mul(rng.random(), *(symbol ** rng.randint(1, 5) for symbol in rng.sample(symbols, 4)))
        for _ in range(operations // 5)
    )
    return Workload([add(*terms)], dict.fromkeys(symbols, RANGE))


def recurrence(operations: int = 100_000) -> Workload:
    """A recurrence in which three later values use each one. It contracts, so errors do not grow."""
    rng, values = random.Random(0), [x, y] * 4
    for _ in range(operations // 6):
        wave = sin(add(mul(values[-1], values[-2]), rng.random()))
        values.append(add(mul(0.2, wave), mul(rng.uniform(0.1, 0.5), values[-rng.randint(3, 8)])))
    return Workload([values[-1]], {x: RANGE, y: RANGE})


def outputs(operations: int = 100_000) -> Workload:
    """One output for each 100 operations: quadratic forms in as many shared sines."""
    rng, symbols = random.Random(0), sp.symbols("p:16")
    shared = [sin(mul(rng.random(), *rng.sample(symbols, 2))) for _ in range(operations // 100)]
    exprs = [add(*(mul(rng.random(), *rng.choices(shared, k=2)) for _ in range(33))) for _ in shared]
    return Workload(exprs, dict.fromkeys(symbols, RANGE))


FAMILIES = {f.__name__: f for f in (deep, sines, polynomial, arguments, sparse, recurrence, outputs)}


class Job(NamedTuple):
    run: Callable[[], Any]  # from the expression to its first result
    exact: Callable[[], Any]


def evaluation(
    family: Callable[..., Workload], device: str, *operations: int, is_native: bool = False
) -> Job:
    w = family(*operations)
    inputs = w.inputs(POINTS)
    return Job(lambda: first_result(w, inputs, device, is_native), lambda: w.exact(inputs, range(POINTS)))


def text(device: str, characters: int) -> Job:
    """Text that repeats a few products many times, as SymPy prints a DAG with shared subexpressions."""
    rng = random.Random(0)
    terms = [
        (rng.randint(1, 9), rng.randint(1, 9)) for _ in range(characters // len("sin(1*x)*cos(x + 1) + "))
    ]
    formula = " + ".join(f"sin({a}*x)*cos(x + {b})" for a, b in terms)

    def run() -> float:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["eval", formula, "x=0.1", "--device", device])
        return float(output.getvalue())

    return Job(run, lambda: math.fsum(math.sin(a * 0.1) * math.cos(0.1 + b) for a, b in terms))


def many_outputs(count: int) -> Workload:
    return Workload([mul(y, add(x, k)) for k in range(count)], {x: RANGE, y: RANGE})


def loop(device: str, terms: int) -> Job:
    k = sp.Symbol("k", integer=True)
    expr = sp.Sum(sp.floor(k * x) - sp.floor((k - 1) * x), (k, 1, terms))
    return Job(lambda: alkajit.lambdify(x, expr, device=device)([0.5]), lambda: terms // 2)


def gradient(device: str, parameters: int) -> Job:
    """The gradient of the squared error of a sum of waves, with respect to their frequencies."""
    symbols, values = sp.symbols(f"p:{parameters}"), np.linspace(*RANGE, parameters)
    expr = sp.Pow(add(*(sin(mul(symbol, x)) for symbol in symbols)), 2, evaluate=False)
    total = math.fsum(np.sin(values / 2))

    def run() -> Any:
        f = alkajit.lambdify([x, *symbols], expr, device=device)
        return np.ravel(f.value_and_grad(symbols)([0.5], *values.tolist()))

    return Job(run, lambda: [total**2, *(total * np.cos(values / 2))])


def piecewise(device: str, pieces: int) -> Job:
    pairs = [(sin(mul(k, x)), sp.Lt(x, k, evaluate=False)) for k in range(1, pieces + 1)]
    expr, points = sp.Piecewise(*pairs, evaluate=False), np.array([0.5, pieces - 0.5])
    return Job(
        lambda: alkajit.lambdify(x, expr, device=device)(points), lambda: np.sin(np.ceil(points) * points)
    )


JOBS: dict[str, Callable[..., Job]] = {
    **{f.__name__: functools.partial(evaluation, f) for f in (*FAMILIES.values(), many_outputs)},
    **{f"native {name}": functools.partial(evaluation, f, is_native=True) for name, f in FAMILIES.items()},
    **{f.__name__: f for f in (text, loop, gradient, piecewise)},
}
# What grows, with its job and its usual size.
DIMENSIONS = {
    "Characters of text": ("text", 30_000),
    "Operations, all nested": ("deep", 4000),
    "Operations of a recurrence": ("recurrence", 5000),
    "Operations on 500 or 5,000 arguments": ("arguments", 1000),
    "Outputs": ("many_outputs", 500),
    "Terms of a `Sum`": ("loop", 10**8),
    "Parameters of `value_and_grad`": ("gradient", 300),
    "Pieces of a `Piecewise`": ("piecewise", 300),
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # which other work on the machine changes less
    peak_bytes: int  # over what the process held before


def resident_bytes(pid: int) -> int:
    """The resident memory of a process and all its descendants. Files that several have mapped count once."""
    processes = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has ended
            fields = path.read_text(errors="replace").rpartition(")")[2].split()
            processes.append((int(path.parent.name), int(fields[1])))
    family, private, mapped = [pid], 0, 0
    for member in family:
        family += [process for process, parent in processes if parent == member]
        with contextlib.suppress(OSError, ValueError):
            resident, shared = map(int, Path(f"/proc/{member}/statm").read_text().split()[1:3])
            private, mapped = private + resident - shared, max(mapped, shared)
    return mmap.PAGESIZE * (private + mapped)


def first_result(w: Workload, inputs: list[Any], device: str, is_native: bool = False) -> Any:
    f = alkajit.lambdify(w.args, w.exprs, device=device)
    return (f.compile(*inputs) if is_native else f)(*inputs)


def clocks() -> np.ndarray:
    """The time, and the CPU time of this process and its children."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def compile_and_check(pipe: Connection, device: str, build: Callable[..., Job], *arguments: Any) -> None:
    job = build(device, *arguments)
    first_result(WARM_UP, WARM_UP.inputs(POINTS), device)
    gc.collect()
    pipe.send(resident_bytes(multiprocessing.current_process().pid))
    start = clocks()
    got = job.run()
    pipe.send(clocks() - start)
    pipe.recv()  # the oracle's memory must not be sampled
    np.testing.assert_allclose(got, job.exact(), rtol=1e-11)


def compile_cost(device: str, build: Callable[..., Job], *arguments: Any) -> Cost:
    """Measure a job in a new process with empty caches, sampling its memory from this one."""
    context = multiprocessing.get_context("spawn")
    pipe, their_end = context.Pipe()
    process = context.Process(target=compile_and_check, args=(their_end, device, build, *arguments))
    with empty_caches(), pipe:
        process.start()
        their_end.close()
        samples = [pipe.recv()] * 2
        while not pipe.poll(SAMPLING_SECONDS):
            samples.append(resident_bytes(process.pid))
        seconds = pipe.recv()
        pipe.send(None)
        process.join()
    assert process.exitcode == 0, "the job failed its check"
    # A peak must last two samples, since a child that is starting shows its parent's memory as its own.
    return Cost(*seconds, max(map(min, itertools.pairwise(samples))) - samples[0])


def print_growth(device: str) -> None:
    print("| What grows | Usual size | CPU seconds | Ratio | Added MB | Ratio |\n|---|---|---|---|---|---|")
    for dimension, (name, usual) in DIMENSIONS.items():
        small, large = (compile_cost(device, JOBS[name], size) for size in (usual, 10 * usual))
        print(
            f"| {dimension} | {usual:,} | {small.cpu_seconds:.2f}, {large.cpu_seconds:.1f} "
            f"| {large.cpu_seconds / small.cpu_seconds:.1f} "
            f"| {small.peak_bytes / 1e6:.0f}, {large.peak_bytes / 1e6:.0f} "
            f"| {large.peak_bytes / max(small.peak_bytes, 1e6):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.size", description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("family", choices=[*FAMILIES, "growth"])
    parser.add_argument("--native", action="store_true", help="compile the kernel, rather than interpret it")
    options = parser.parse_args()
    if options.family == "growth":
        print_growth(options.device)
    else:
        name = "native " * options.native + options.family
        cost = compile_cost(options.device, JOBS[name])
        print(
            f"{name} on {options.device}: {cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU seconds, "
            f"{cost.peak_bytes / 1e6:,.0f} MB"
        )
