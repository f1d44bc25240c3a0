"""Validate a finished SymPy expression against the formula, with both compiled by `lambdify`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import sympy as sp

from alkajit.dispatch.flat_function import evaluate_now
from alkajit.ir import Op, Program
from alkajit.ir.analysis.error_bounds import Floats, with_error
from alkajit.runtime.options import Options
from .oracle import lost_bits, true_values
from .samples import EDGE_CASE, LOG_UNIFORM, UNIFORM, Samples

_MIN_GAIN = 0.3  # bits, on average
# By kind of sample, the extra bits that may be lost on average. Equally good candidates differ that much.
_SLACK_BITS = {LOG_UNIFORM: 0.1, UNIFORM: 0.4, EDGE_CASE: 0.4}
_MAX_SUSPECTS = 512
_REGRESSION_BITS = 10  # the most extra bits that may be lost at any one point
_SUSPECT_RATIO = 2**6  # of a value's distance from the formula's, to the formula's error bound


class Verdict(NamedTuple):
    """How a rewritten expression's accuracy compares with the original formula's."""

    bits: Floats  # lost at each sample
    gains: bool  # whether the mean gain is significant
    is_worse: bool  # on average, for some kind of sample
    regressions: Floats  # the points at which it is much worse

    @property
    def is_better(self) -> bool:
        return self.gains and not self.is_worse and not self.regressions.size


class Validator:
    """Compares an expression's error with the formula's: on average at `samples`, and at each of `points`."""

    def __init__(
        self, formula: sp.Expr, program: Program, symbols: Sequence[sp.Expr], samples: Samples, points: Floats
    ) -> None:
        self._program, self.symbols, self.samples = program, symbols, samples
        self._points = np.concatenate([samples.points, points], axis=1)
        # Both modes count, since "safe" fixes a few cancellations that other evaluators do not.
        self._before = np.array([self._values(formula, "strict"), self._values(formula, "safe")])
        self.written_bits, self._compiled_bits = map(self._bits, self._before)
        self._error_bound = _error_bound(program, self._points)

    def __call__(self, expr: sp.Expr) -> Verdict:
        values = self._values(expr, "safe")
        bits = self._bits(values)
        gained, kinds = self.written_bits - bits, self.samples.kinds
        gains = gained.mean() > max(_MIN_GAIN, 2 * gained.std() / np.sqrt(len(gained)))
        is_worse = any(
            (bits - before)[kinds == kind].mean() > _SLACK_BITS[kind]
            for kind in np.unique(kinds)
            for before in (self.written_bits, self._compiled_bits)
        )
        return Verdict(bits, gains, is_worse, self._regressions(values))

    def before_and_after(self, bits: Floats) -> tuple[Floats, Floats]:
        """Return the errors to report, the formula's and `bits`, at the log-uniform samples if any exist."""
        is_reported = self.samples.kinds == LOG_UNIFORM
        reported = is_reported if is_reported.any() else slice(None)
        return self.written_bits[reported], bits[reported]

    def _regressions(self, values: Floats) -> Floats:
        """Return the points at which `values` are much less accurate than the original formula's."""
        is_broken = np.isfinite(self._before).all(0) & ~np.isfinite(values)
        suspicion = np.where(is_broken, np.inf, abs(values - self._before[0]) / self._error_bound)
        regresses = self._bits(values) > np.maximum(self.written_bits, self._compiled_bits) + _REGRESSION_BITS
        suspicion[: len(regresses)][regresses] = np.inf
        worst = np.argsort(-suspicion, kind="stable")[:_MAX_SUSPECTS]
        worst = worst[suspicion[worst] > _SUSPECT_RATIO]  # only these go to mpmath, which is slow
        truth = true_values(self._program, self._points[:, worst])
        excess = lost_bits(values[worst], truth) - lost_bits(self._before[:, worst], truth).max(0)
        # Just outside the real domain, the formula may be finite only by its rounding.
        return self._points[:, worst[np.isfinite(truth) & (is_broken[worst] | (excess > _REGRESSION_BITS))]]

    def _values(self, expr: sp.Expr, math: Literal["strict", "safe"]) -> Floats:
        values: Floats = evaluate_now(self.symbols, expr, list(self._points), Options("cpu", math=math))
        return values

    def _bits(self, values: Floats) -> Floats:
        return lost_bits(values[: len(self.samples.truth)], self.samples.truth)


def _error_bound(program: Program, points: Floats) -> Floats:
    """A running bound on the absolute error of the program as written, at each point."""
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
