"""Measures very large expressions from `lambdify` to the first result: `python -m benchmarks.size cpu sines`.

Each family of expressions takes a rough number of operations. Memory is read from Linux's /proc.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import math
import mmap
import multiprocessing
import random
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

import alkajit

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
    """Each value is used by three later ones. The map contracts, so rounding errors do not grow."""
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


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # over what the process held before


def resident_bytes(pid: int) -> int:
    """Of a process and all its descendants."""
    processes = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has ended
            fields = path.read_text(errors="replace").rpartition(")")[2].split()
            processes.append((int(path.parent.name), int(fields[1]), int(fields[21])))
    family = [pid]
    for member in family:
        family += [process for process, parent, _ in processes if parent == member]
    return mmap.PAGESIZE * sum(pages for process, _, pages in processes if process in family)


def first_result(w: Workload, inputs: list[Any], device: str) -> Any:
    return alkajit.lambdify(w.args, w.exprs, device=device)(*inputs)


def compile_and_check(pipe: Connection, device: str, family: str, *operations: int) -> None:
    w = FAMILIES[family](*operations)
    inputs = w.inputs(POINTS)
    first_result(WARM_UP, WARM_UP.inputs(POINTS), device)
    gc.collect()
    pipe.send(resident_bytes(multiprocessing.current_process().pid))
    start = time.perf_counter()
    got = first_result(w, inputs, device)
    pipe.send(time.perf_counter() - start)
    pipe.recv()  # the oracle's memory must not be sampled
    np.testing.assert_allclose(got, w.exact(inputs, range(POINTS)), rtol=1e-11)


def compile_cost(device: str, family: str, *operations: int) -> Cost:
    """Measured in a new process with empty caches, and sampled from this one."""
    context = multiprocessing.get_context("spawn")
    pipe, their_end = context.Pipe()
    process = context.Process(target=compile_and_check, args=(their_end, device, family, *operations))
    with empty_caches(), pipe:
        process.start()
        their_end.close()
        samples = [pipe.recv()] * 2
        while not pipe.poll(SAMPLING_SECONDS):
            samples.append(resident_bytes(process.pid))
        seconds = pipe.recv()
        pipe.send(None)
        process.join()
    assert process.exitcode == 0, f"{family} failed its check"
    # A peak must last two samples, since a child that is starting shows its parent's memory as its own.
    return Cost(seconds, max(map(min, itertools.pairwise(samples))) - samples[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.size", description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("family", choices=FAMILIES)
    options = parser.parse_args()
    cost = compile_cost(options.device, options.family)
    print(f"{options.family} on {options.device}: {cost.seconds:.1f} s, {cost.peak_bytes / 1e6:,.0f} MB")
