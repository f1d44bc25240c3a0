"""Saturates n leaves under commutativity and associativity, against the egglog package on one core."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import time

import llvmlite.binding as llvm
import sympy as sp

import alkajit
from alkajit.egraph import EGraph, Rule
from .calls import row, table
from .machines import Gpu

_SECONDS_OF_REPEATS = 1.0
_EGGLOG_RULES = """
(datatype Term (Leaf i64) (F Term Term))
(rewrite (F a b) (F b a))
(rewrite (F a (F b c)) (F (F a b) c))
"""


def operator_nodes(leaves: int) -> int:
    """The number of e-nodes in the saturated graph, not counting the leaves."""
    return 3**leaves - 2 ** (leaves + 1) + 1


def ours(device: str, leaves: int) -> float:
    f, (a, b, c) = sp.Function("f"), map(sp.Wild, "abc")
    rules = [Rule(f(a, b), f(b, a)), Rule(f(a, f(b, c)), f(f(a, b), c))]
    term = functools.reduce(lambda rest, leaf: f(leaf, rest), sp.symbols(f"x:{leaves}"))
    start = time.perf_counter()
    graph = EGraph(device)
    graph.add(term)
    graph.run(rules, rows=4 * operator_nodes(leaves) + leaves)
    assert (graph.class_count, graph.row_count) == (2**leaves - 1, operator_nodes(leaves) + leaves)
    return time.perf_counter() - start


def egglog(leaves: int) -> float:
    """Time egglog through its text interface, which has none of the Python layer's overhead."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    from egglog import bindings

    term = functools.reduce(lambda rest, leaf: f"(F (Leaf {leaf}) {rest})", range(1, leaves), "(Leaf 0)")
    start = time.perf_counter()
    graph = bindings.EGraph()
    program = f"{_EGGLOG_RULES} {term} (run-schedule (saturate (run))) (print-size F)"
    size = graph.run_program(*graph.parse_program(program))[-1].size
    assert size == operator_nodes(leaves)
    return time.perf_counter() - start


def median_seconds(measure: functools.partial[float]) -> float:
    times = [measure()]
    while sum(times) < _SECONDS_OF_REPEATS:
        times.append(measure())
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.saturation", description=__doc__)
    parser.add_argument("--leaves", nargs="+", type=int, default=[6, 7, 8, 10, 12])
    options = parser.parse_args()
    contenders = {"egglog": egglog, "CPU": functools.partial(ours, "cpu")}
    if alkajit.device_count():
        contenders[Gpu().name] = functools.partial(ours, "cuda")
    for contender in contenders.values():
        contender(3)  # imports, and compiles the kernels
    speedups = [f"egglog / {name}" for name in list(contenders)[1:]]
    title = f"Milliseconds to saturate. The CPU is one core of a {llvm.get_host_cpu_name()}."
    table(title, "Leaves", "Rows", *contenders, *speedups)
    for leaves in options.leaves:
        peer, *times = (median_seconds(functools.partial(one, leaves)) for one in contenders.values())
        cells = (f"{seconds * 1e3:,.1f}" for seconds in (peer, *times))
        row(
            str(leaves),
            f"{operator_nodes(leaves) + leaves:,}",
            *cells,
            *(f"{peer / one:.1f}" for one in times),
        )


if __name__ == "__main__":
    main()
