"""Corrects a power for the rounding error of its constant exponent, which the power would magnify."""

import math
from typing import Any

import numpy as np

from alkajit.codegen.llvm.operators import FORMATS, Number
from alkajit.codegen.llvm.values import Type
from alkajit.ir import Constant


def power_correction(exponent: Constant, dtype: np.dtype[Any]) -> tuple[float, float] | None:
    """Compute the coefficients of `corrected_power`, rounded to `dtype`. An exact exponent needs none."""
    rounded, error = exponent.rounded(dtype), exponent.rounding_error(dtype)
    if not rounded or not error:
        return None
    format, per_doubling = FORMATS[Type.of(dtype).element], math.log(2) * error / rounded
    slope = per_doubling / 2 ** (format.fraction_bits - (format.width - 32))
    return format.rounded(slope), format.rounded(-format.bias * per_doubling)


def corrected_power(power: Number, slope: Number | float, intercept: Number | float) -> Number:
    """Correct `power` for the rounding of its constant exponent, which costs up to |log(power)| ulp.

    The correction needs only a rough log(power), which is read from the upper 32 bits of `power`.
    """
    bits, shift = power.intrinsic("fabs").bits(), power.format.width - 32
    doublings = ((bits >> shift).cast("trunc", "i32") if shift else bits).cast("sitofp", power.type.element)
    factor = doublings.fma(slope, intercept)
    return power.fma(factor, power).where(power.intrinsic("fabs").compare("oeq", math.inf), power)
