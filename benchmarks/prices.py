"""Measures what each operation costs, in multiply-adds. The e-graph's cost model holds this output."""

from __future__ import annotations

import argparse
import functools

import numpy as np
import sympy as sp
from sympy.codegen import cfunctions

import alkajit
from .calls import row, table
from .machines import MACHINES, Cpu, Gpu, start_machine
from .peers import median_seconds

_TERMS = 24
_OPERATIONS = {
    "DIV": lambda a, b: b / a,
    "SQRT": lambda a, b: sp.sqrt(a),
    "RSQRT": lambda a, b: 1 / sp.sqrt(a),
    "POW": lambda a, b: a**b,
    "HYPOT": cfunctions.hypot,
    "ATAN2": sp.atan2,
    "SIN and COS": lambda a, b: sp.sin(a) + sp.cos(a),
    **{
        name.upper(): lambda a, b, name=name: (getattr(sp, name, None) or getattr(cfunctions, name))(a)
        for name in "exp exp2 log log2 log10 sin tan asin acos atan sinh cosh tanh erf".split()  # noqa: SIM905
    },
}


def seconds(machine: Cpu | Gpu, columns: list[np.ndarray], math: str, operation: object) -> float:
    """Time a kernel that sums the operation over many operands, each of which costs a multiply-add."""
    x, y = sp.symbols("x y", positive=True)
    operands, total = [], 0
    for term in range(_TERMS):
        operands.append((sp.Symbol(f"a{term}"), (operands[-1][0] if term else x) * y + 0.1))
        total = sp.Add(total, operation(operands[-1][0], operands[-2][0] if term else y), evaluate=False)
    f = alkajit.lambdify([x, y], total, cse=lambda _: (operands, total), math=math, effort=0)
    return median_seconds(functools.partial(f, *columns), machine.wait)


def polynomial(a: sp.Expr, b: sp.Expr, degree: int) -> sp.Expr:
    return functools.reduce(lambda total, _: total * a + b, range(degree), a)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.prices", description=__doc__)
    parser.add_argument("--on", choices=MACHINES, help="default: the GPU, if there is one")
    machine = start_machine(parser.parse_args().on or ("gpu" if alkajit.device_count() else "cpu"))
    modes = [
        (dtype, math) for math in ("safe", "fast")[: 1 + isinstance(machine, Gpu)] for dtype in ("f8", "f4")
    ]
    columns = {}
    for dtype, math in modes:
        points = np.random.default_rng(0).uniform(0.1, 0.8, (2, 2**machine.log2_points)).astype(dtype)
        time = functools.partial(seconds, machine, list(map(machine.for_alkajit, points)), math)
        short, long = (time(functools.partial(polynomial, degree=degree)) for degree in (8, 24))
        unit = (long - short) / 16
        columns[f"{np.dtype(dtype)}, {math}"] = [
            (time(one) - short) / unit + 8 for one in _OPERATIONS.values()
        ]
    table(f"{machine.name}: time in multiply-adds.", "Operation", *columns)
    for name, *costs in zip(_OPERATIONS, *columns.values(), strict=True):
        row(name, *(f"{cost:.0f}" for cost in costs))


if __name__ == "__main__":
    main()
