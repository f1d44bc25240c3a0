"""Measures `improve`: the bits that formulas lose before and after it, and the time that it takes."""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

import mpmath
import numpy as np
import sympy as sp

import alkajit
from .calls import row, table

PROBLEMS = Path(__file__).with_name("accuracy.json")
SMALLEST_FRACTION = 1e-15  # a range that reaches zero is sampled down to this fraction of its end


def read_problem(problem: dict) -> tuple[sp.Expr, dict[sp.Symbol, tuple[float, float]]]:
    """Parse a formula and its domain. SymPy evaluates the text, so use only files that you trust."""
    symbols = {name: sp.Symbol(name) for name in problem["args"]}
    return sp.sympify(problem["expr"], symbols), {symbols[n]: tuple(problem["domain"][n]) for n in symbols}


def sample(low: float, high: float, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw points from a range, with log-uniform magnitudes."""
    position = random.random(count)
    if low > 0 or high < 0:
        return np.clip(np.sign(low) * abs(low) ** (1 - position) * abs(high) ** position, low, high)
    return random.choice([end for end in (low, high) if end], count) * SMALLEST_FRACTION**position


def exact(symbols: list[sp.Symbol], expr: sp.Expr, columns: list[np.ndarray]) -> np.ndarray:
    """Evaluate reference values at a fixed precision, without `improve`'s code. NaN where one is not real."""
    function = sp.lambdify(
        symbols, expr.xreplace({f: sp.Rational(f) for f in expr.atoms(sp.Float)}), "mpmath"
    )
    with mpmath.workprec(2400):
        values = [mpmath.mpc(function(*map(mpmath.mpf, point))) for point in zip(*columns, strict=True)]
    return np.array([np.nan if value.imag else float(value.real) for value in values])


def lost_bits(function, columns: list[np.ndarray], truth: np.ndarray) -> np.ndarray:
    """The bits lost at each point: log2(1 + error in ulps), and at most 64."""
    with np.errstate(all="ignore"):
        bits = np.log2(1 + abs(function(*columns) - truth) / np.spacing(abs(truth)))
    return np.fmin(bits, 64)[np.isfinite(truth)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="?", type=Path, default=PROBLEMS, help="a JSON file")
    parser.add_argument("--points", type=int, default=500)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--show", action="store_true", help="also print each result")
    options = parser.parse_args()
    titles = "As written", "Improved", "Improved, worst point", "Improved, in NumPy", "CPU seconds"
    table("Mean bits lost.", "Formula", *titles)
    figures = []
    for problem in json.loads(options.problems.read_text(encoding="utf-8")):
        if options.only and problem["name"] not in options.only:
            continue
        expr, domain = read_problem(problem)
        start = time.process_time()
        result = alkajit.improve(expr, domain)
        seconds = time.process_time() - start
        random, symbols = np.random.default_rng(2024), list(domain)
        columns = [sample(*ends, options.points, random) for ends in domain.values()]
        truth = exact(symbols, expr, columns)
        before, after, in_numpy = (
            lost_bits(function, columns, truth)
            for function in (
                alkajit.lambdify(symbols, expr, device="cpu", math="strict"),
                alkajit.lambdify(symbols, result, device="cpu"),
                sp.lambdify(symbols, result, ["scipy", "numpy"]),
            )
        )
        figures.append([before.mean(), after.mean(), after.max(), in_numpy.mean(), seconds])
        row(problem["name"], *(f"{figure:.2f}" for figure in figures[-1]), *[str(result)] * options.show)
    for label, summary in (("Mean", np.mean), ("Largest", np.max)):
        row(label, *(f"{figure:.2f}" for figure in summary(figures, axis=0)))


if __name__ == "__main__":
    main()
