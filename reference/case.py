"""A case, and the measure of its error."""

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


def between(low, high):
    return lambda rng, count, dtype: rng.uniform(low, high, count)


def sized(low, high):
    """Evenly in the logarithm, with the sign of the ends, within the ordinary range of the precision."""

    def draw(rng, count, dtype):
        most = 300 if dtype == "float64" else 34
        ends = np.clip(np.log10([abs(low), abs(high)]), -most, most)
        return math.copysign(1, low) * 10 ** rng.uniform(*sorted(ends), count)

    return draw


def near(center, low, high):
    """At a distance from `sized(low, high)`."""
    return lambda *where: center + sized(low, high)(*where)


def whole(low, high):
    return lambda rng, count, dtype: rng.integers(low, high + 1, count).astype(float)


@dataclass(frozen=True, eq=False)
class Case:
    """The arguments are the expression's symbols in the order of `SYMBOLS`.

    A region has for each argument a way to draw it, or is a function that draws all of them as a list. The
    first region is the usual one, on which the benchmark runs.
    """

    expr: sp.Expr
    exact: Callable  # on mpmath numbers. A value that is not real stands for NaN, unless the case is complex.
    domain: str  # for the docs
    regions: Sequence
    edges: Sequence = ()  # each the arguments and then the value: limits, poles and NaN
    peer: Callable | None = None  # gets `scipy.special` or CuPy's, and the arguments
    counts: Sequence = ()  # the symbols that are whole, and so have no error
    is_complex: bool = False
    leeway: float = 1  # the factor by which the error may pass `BOUNDS`
    reason: str = ""  # for the leeway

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
            region(rng, count, dtype) if callable(region) else [one(rng, count, dtype) for one in region]
        )
        return np.array(columns, dtype)

    def errors(self, device, dtype, count, seed=0):
        """The points, a row for each argument, with `count` from each region, and the error at each."""
        points, references = _references(self, dtype, count, seed)
        got = self.compiled(device)(*points)
        return points, np.array([_error(*pair, dtype) for pair in zip(got.tolist(), references, strict=True)])

    def reference(self, point):
        """The value, and what an error is measured against.

        That is the value's size, plus for each argument x the change over min(|x|, 1), which is the amplitude
        near a zero, and over |x|/100, which allows for a few roundings of x.
        """
        values = list(map(mpmath.mpf, point))
        with mpmath.workprec(120):
            value = mpmath.mpmathify(self.exact(*values))
            scale = abs(value)
            for index, symbol in enumerate(self.args):
                if symbol not in self.counts and (size := abs(values[index])) and mpmath.isfinite(value):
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
    parts = [(one.real, one.imag) for one in (got, value)]
    gaps = [
        max(-largest, min(p, largest)) - max(-largest, min(q, largest)) for p, q in zip(*parts, strict=True)
    ]
    floor = 1e4 * float(info.tiny) / BOUNDS[dtype]
    return float(mpmath.norm(gaps) / max(min(scale, 1e3 * largest) if abs(value) > largest else scale, floor))
