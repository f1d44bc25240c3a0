"""Reference values from mpmath, at a precision that rises until two successive results are nearly equal."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from alkajit.ir import Constant, Kind, Op, Program
from alkajit.ir.analysis.error_bounds import Floats
from alkajit.ir.constants import evaluate, mp

_PRECISIONS = (96, 160, 320, 640, 1280, 2560, 5120)
_AGREEING_BITS = 60
_MAX_MAGNITUDE = 1100  # of an operand, past which mpmath may never finish
# Zero from one of these may be all that is left of an operand whose small part was rounded away.
_CANCELLING = (Op.ADD, Op.LOG, Op.LOG2, Op.LOG10, Op.ACOS, Op.ACOSH)
WORST_BITS = 64


def true_values(program: Program, points: Floats) -> Floats:
    """The true values at `points`, rounded to float64. NaN where one is not real or did not converge."""
    exact_points = (list(map(Constant.of, point)) for point in points.T.tolist())
    return np.array([float(true_value(program, point)) for point in exact_points])


def true_value(program: Program, point: Sequence[Constant]) -> Constant:
    return evaluate(functools.partial(_converged, program), point)


def lost_bits(values: Floats, truth: Floats) -> Floats:
    """The error of each value in bits: log2(1 + its error in ulps), capped at `WORST_BITS`."""
    ulps = abs(values - truth) / np.spacing(abs(truth))
    return np.fmin(np.log2(1 + ulps), WORST_BITS)


def _converged(program: Program, *point: Any) -> Any:
    previous = None
    for precision in _PRECISIONS:
        with mp.workprec(precision):
            value, is_suspect = _run(program, point)
        if previous is not None and (not is_suspect or precision == _PRECISIONS[-1]):
            if mp.isnan(value) and mp.isnan(previous):
                break
            if value == previous or abs(value - previous) < mp.ldexp(abs(value), -_AGREEING_BITS):
                return value
        previous = value
    return math.nan


def _run(program: Program, point: Sequence[Any]) -> tuple[Any, bool]:
    """Evaluate the program in mpmath. Also return whether a step may have cancelled all its digits."""
    values: list[Any] = []
    is_suspect = False  # if so, two precisions could give the same wrong value
    for node in program.nodes:
        if node.op is Op.INPUT:
            value = point[node.number]
        elif node.constant is not None:
            value = mp.make_mpf(tuple(node.constant))
        else:
            value = _applied(node.op, [values[arg] for arg in node.args])
            if (not value and node.op in _CANCELLING) or (node.op is Op.ATANH and mp.isinf(value)):
                is_suspect |= any(program.nodes[arg].args for arg in node.args)
        values.append(value)
    return values[program.outputs[0]], is_suspect


def _applied(op: Op, operands: Sequence[Any]) -> Any:
    if op is Op.ADD:
        return operator.add(*operands)  # the IR's exact sum flushes a tiny difference to 0
    exact = op.spec.exact
    assert exact
    if op not in (Op.MUL, Op.NEG, Op.SELECT):
        if any(map(mp.isnan, operands)):
            return mp.nan if op.spec.result is Kind.REAL else False
        if op.spec.slow_when_huge and _MAX_MAGNITUDE < mp.mag(operands[-1]) < mp.inf:
            return mp.nan
    try:
        value = exact(*operands)
    except ZeroDivisionError:  # as in floats, where exp(-1/x) has a value at 0
        return mp.inf * (operands[0] if op is Op.DIV else 1)
    except (ArithmeticError, ValueError):
        return mp.nan
    return mp.nan if isinstance(value, mp.mpc) else value
