"""The IR's operations in NumPy, with an estimate of the error that each passes on."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.ir.ops import Kind, Op

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

ROUNDING = 2.0**-53
SMALLEST = math.ulp(0.0)
_EXACT = (Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.FLOOR, Op.CEIL, Op.MOD, Op.FMOD)
_MIN_STEP = 16 * ROUNDING  # a difference quotient with a shorter relative step is noise


def _gamma(x: float) -> float:
    with contextlib.suppress(OverflowError, ValueError):
        return math.gamma(x)
    return math.inf if x > 0 else math.nan


# A condition is 0 or 1.
FUNCTIONS: dict[Op, Callable[..., Any]] = {
    **{op: getattr(np, name) for op in Op if hasattr(np, name := op.spec.libm_name or op.spec.intrinsic)},
    **{Op[f"A{name.upper()}"]: getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{Op[f"A{name.upper()}"]: getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    Op.NEG: np.negative,
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.NORMAL_DIV: np.divide,
    Op.UNIT_SCALE: lambda a, b: np.ldexp(0.5, -np.clip(np.frexp(np.maximum(abs(a), abs(b)))[1], -1022, 1021)),
    Op.RSQRT: lambda a: 1 / np.sqrt(a),
    Op.POW: np.power,
    Op.MOD: np.mod,
    Op.FMA: lambda a, b, c: a * b + c,
    Op.ERF: np.vectorize(math.erf, [float]),
    Op.ERFC: np.vectorize(math.erfc, [float]),
    Op.GAMMA: np.vectorize(_gamma, [float]),
    Op.EQ: np.equal,
    Op.LT: np.less,
    Op.BELOW: np.less,
    Op.LE: np.less_equal,
    Op.NOT: np.logical_not,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.XOR: np.logical_xor,
    Op.SELECT: np.where,
}


def with_error(
    op: Op,
    operands: Sequence[Floats],
    errors: Sequence[Floats],
    rounding: float = ROUNDING,
    smallest: float = SMALLEST,
) -> tuple[Floats, Floats]:
    """Evaluate an operation, and propagate its operands' absolute errors. An infinite error may be NaN."""
    function = FUNCTIONS[op]
    value = np.asarray(function(*operands), float)
    if op.spec.result is Kind.BOOL:
        return value, np.zeros_like(value)
    if op is Op.SELECT:
        return value, np.where(operands[0], *errors[1:])
    size = abs(value)
    if op in (Op.ADD, Op.NEG, Op.ABS):
        propagated = sum(errors[1:], errors[0])
    elif op is Op.MUL:
        propagated = (abs(operands[0]) + errors[0]) * errors[1] + abs(operands[1]) * errors[0]
    elif op is Op.DIV:
        propagated = (errors[0] + size * errors[1]) / np.maximum(abs(operands[1]) - errors[1], 0)
    else:
        propagated = np.zeros_like(value)
        for index, (operand, error) in enumerate(zip(operands, errors, strict=True)):
            step = np.maximum(error, _MIN_STEP * abs(operand) + SMALLEST)
            up, down = (
                abs(function(*operands[:index], moved, *operands[index + 1 :]) - value)
                for moved in (operand + step, operand - step)
            )
            propagated += np.where(error == 0, 0, np.fmax(up, down) * (error / step))
    if op is Op.MUL:
        size *= ~(_is_power_of_two(operands[0]) | _is_power_of_two(operands[1]))
    return value, propagated if op in _EXACT else propagated + (size * rounding + smallest)


def _is_power_of_two(values: Floats) -> Mask:
    return ~(values.view(np.uint64) << 12).astype(bool)
