"""`Case`, the samplers that describe its regions, and the error measure.

A sampler is a function (rng, count, dtype) that returns `count` values.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mpmath
import numpy as np
import sympy as sp

import alkajit

INF, NAN = math.inf, math.nan
BOUNDS = {"float64": 1e-13, "float32": 2e-5}
n, m, a, b, x, y, z = SYMBOLS = sp.symbols("n m a b x y z")


def uniform(low, high):
    return lambda rng, count, dtype: rng.uniform(low, high, count)


def log_uniform(low, high):
    """A log-uniform sampler with the sign of the ends, clipped to the normal range of the dtype."""

    def draw(rng, count, dtype):
        most = 300 if dtype == "float64" else 34
        ends = np.clip(np.log10([abs(low), abs(high)]), -most, most)
        return math.copysign(1, low) * 10 ** rng.uniform(*sorted(ends), count)

    return draw


def near(center, low, high):
    """A sampler of `center` plus a log-uniform offset from `low` to `high`."""
    return lambda *where: center + log_uniform(low, high)(*where)


def integers(low, high):
    return lambda rng, count, dtype: rng.integers(low, high + 1, count).astype(float)


@dataclass(frozen=True, eq=False)
class Case:
    """One function to test. Its arguments are the expression's symbols, in the order of `SYMBOLS`.

    A region is a list with a sampler for each argument, or one sampler that returns a list of all of them.
    The first region holds the usual arguments, on which the benchmark runs.
    """

    expr: sp.Expr
    exact: Callable  # on mpmath numbers. A value that is not real stands for NaN, unless the case is complex.
    domain: str  # for the docs
    regions: Sequence
    edges: Sequence = ()  # tuples (*arguments, value) for limits, poles and NaN
    peer: Callable | None = None  # the benchmark's rival: gets SciPy's or CuPy's `special`, and the arguments
    integer_args: Sequence = ()  # the symbols that are integers, and so have no rounding error
    is_complex: bool = False
    slack: float = 1  # the factor by which the error may exceed `BOUNDS`
    reason: str = ""  # why the slack is needed

    def __str__(self):
        return str(self.expr)

    @property
    def args(self):
        return [symbol for symbol in SYMBOLS if symbol in self.expr.free_symbols]

    def compiled(self, device):
        return alkajit.lambdify(self.args, self.expr, device=device)

    def draw(self, region, count, dtype, seed=0):
        rng = np.random.default_rng([seed, self.regions.index(region)])
        columns = (
            region(rng, count, dtype)
            if callable(region)
            else [sampler(rng, count, dtype) for sampler in region]
        )
        return np.array(columns, dtype)

    def errors(self, device, dtype, count, seed=0):
        """`count` points from each region, with a row for each argument, and the error at each point."""
        points, references = _references(self, dtype, count, seed)
        got = self.compiled(device)(*points)
        return points, np.array([_error(*pair, dtype) for pair in zip(got.tolist(), references, strict=True)])

    def reference(self, point):
        """The true value at a point, and the scale that an error is divided by.

        The scale is |f|, plus for each argument x the change over min(|x|, 1), which is the amplitude near a
        zero, and over |x|/100, which allows for a few roundings of x.
        """
        values = list(map(mpmath.mpf, point))
        with mpmath.workprec(120):
            value = mpmath.mpmathify(self.exact(*values))
            scale = abs(value)
            for index, symbol in enumerate(self.args):
                if (
                    symbol not in self.integer_args
                    and (size := abs(values[index]))
                    and mpmath.isfinite(value)
                ):
                    step = min(size, max(1, size / 2**30)) / 2**70
                    moved = self.exact(*values[:index], values[index] + step, *values[index + 1 :])
                    scale += abs(moved - value) / step * (min(size, 1) + size / 100)
        return (value, scale) if self.is_complex or not value.imag else (mpmath.nan, 1)


@functools.cache
def _references(case, dtype, count, seed):
    points = np.hstack([case.draw(region, count, dtype, seed) for region in case.regions])
    return points, [case.reference(point) for point in points.T.tolist()]


def _error(got, reference, dtype):
    (value, scale), info = reference, np.finfo(dtype)
    if mpmath.isnan(value) or got != got:
        return 0 if mpmath.isnan(value) and got != got else INF
    # An infinity stands for any value past the largest, and tiny values need only be tiny.
    largest = float(info.max)
    parts = [(number.real, number.imag) for number in (got, value)]
    gaps = [
        max(-largest, min(p, largest)) - max(-largest, min(q, largest)) for p, q in zip(*parts, strict=True)
    ]
    floor = 1e4 * float(info.tiny) / BOUNDS[dtype]
    return float(mpmath.norm(gaps) / max(min(scale, 1e3 * largest) if abs(value) > largest else scale, floor))
