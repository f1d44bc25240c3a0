"""The last word: a SymPy expression against the formula, as `lambdify` computes both."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import sympy as sp

from alkajit.dispatch.flat_function import evaluate_now
from alkajit.ir import Op, Program
from alkajit.ir.analysis.error_bounds import Floats, with_error
from alkajit.runtime.options import Options
from .oracle import lost_bits, true_values
from .samples import AWKWARD, LOGARITHMIC, UNIFORM
from .trial import Samples

_LEAST_GAIN = 0.3  # bits, on average
# By kind of sample, how much more a form may lose on average. Equally good forms differ by about that.
_SLACK_BITS = {LOGARITHMIC: 0.1, UNIFORM: 0.4, AWKWARD: 0.4}
_MOST_HARMS_CHECKED = 512
_HARMFUL_BITS = 10  # more than the formula loses, at any one point
_SUSPECT_RATIO = 2**6  # of a form's distance from the formula to the formula's own bound of error


class Verdict(NamedTuple):
    bits: Floats  # lost at each sample
    gains: bool  # beyond doubt
    is_worse: bool  # on one kind of samples
    harmed: Floats  # points at which it must not be used

    @property
    def is_better(self) -> bool:
        return self.gains and not self.is_worse and not self.harmed.size


class Judge:
    """Errors count on the `samples`. The many more `probes` show only whether a form does harm."""

    def __init__(
        self, formula: sp.Expr, program: Program, symbols: Sequence[sp.Expr], samples: Samples, probes: Floats
    ) -> None:
        self._program, self._symbols, self.samples = program, symbols, samples
        self._points = np.concatenate([samples.points, probes], axis=1)
        # "safe" mends a few things itself, which other evaluators do not.
        self._before = np.array([self._values(formula, "strict"), self._values(formula, "safe")])
        self.written_bits, self._compiled_bits = map(self._bits, self._before)
        self._error_bound = _error_bound(program, self._points)

    def __call__(self, expr: sp.Expr) -> Verdict:
        values = self._values(expr, "safe")
        bits = self._bits(values)
        gained, kinds = self.written_bits - bits, self.samples.kinds
        gains = gained.mean() > max(_LEAST_GAIN, 2 * gained.std() / np.sqrt(len(gained)))
        is_worse = any(
            (bits - before)[kinds == kind].mean() > _SLACK_BITS[kind]
            for kind in np.unique(kinds)
            for before in (self.written_bits, self._compiled_bits)
        )
        return Verdict(bits, gains, is_worse, self._harmed(values))

    def reported(self, bits: Floats) -> Floats:
        """Those of the samples whose magnitudes are spread evenly."""
        is_reported = self.samples.kinds == LOGARITHMIC
        return bits[is_reported] if is_reported.any() else bits

    def _harmed(self, values: Floats) -> Floats:
        """The true value is costly, so of the probes only those get one that are far from the formula's."""
        is_broken = np.isfinite(self._before).all(0) & ~np.isfinite(values)
        suspicion = np.where(is_broken, np.inf, abs(values - self._before[0]) / self._error_bound)
        is_harmed = self._bits(values) > np.maximum(self.written_bits, self._compiled_bits) + _HARMFUL_BITS
        suspicion[: len(is_harmed)][is_harmed] = np.inf
        worst = np.argsort(-suspicion, kind="stable")[:_MOST_HARMS_CHECKED]
        worst = worst[suspicion[worst] > _SUSPECT_RATIO]
        truth = true_values(self._program, self._points[:, worst])
        excess = lost_bits(values[worst], truth) - lost_bits(self._before[:, worst], truth).max(0)
        # Just outside the real domain, the formula may be finite only by its rounding.
        return self._points[:, worst[np.isfinite(truth) & (is_broken[worst] | (excess > _HARMFUL_BITS))]]

    def _values(self, expr: sp.Expr, math: Literal["strict", "safe"]) -> Floats:
        values: Floats = evaluate_now(self._symbols, expr, list(self._points), Options("cpu", math=math))
        return values

    def _bits(self, values: Floats) -> Floats:
        return lost_bits(values[: len(self.samples.truth)], self.samples.truth)


def _error_bound(program: Program, points: Floats) -> Floats:
    """Of the absolute error of a program as it is written."""
    values, errors = list[Floats](), list[Floats]()
    for node in program.nodes:
        if node.op is Op.INPUT:
            value, error = points[node.number], np.zeros(points.shape[1])
        elif node.constant is not None:
            value = np.full(points.shape[1], float(node.constant))
            error = np.full_like(value, abs(node.constant.rounding_error(value.dtype)))
        else:
            operands = [values[arg] for arg in node.args]
            value, error = with_error(node.op, operands, [errors[arg] for arg in node.args])
        values.append(value)
        errors.append(error)
    return errors[program.outputs[0]]
