"""Corrects a power for the rounding error of its constant exponent, which the power would magnify."""

import math
from typing import Any

import numpy as np

from alkajit.codegen.llvm.operators import Number
from alkajit.ir import Constant


def corrected_power(power: Number, exponent: Constant, dtype: np.dtype[Any]) -> Number:
    """Correct `power` for the rounding of its constant exponent, which costs up to |log(power)| ulp.

    The correction needs only a rough log(power), which is read from the bits of `power`.
    """
    rounded, error = exponent.rounded(dtype), exponent.rounding_error(dtype)
    if not rounded or not error:
        return power
    format, per_doubling = power.format, math.log(2) * error / rounded
    bits, shift = power.intrinsic("fabs").bits(), format.width - 32
    doublings = ((bits >> shift).cast("trunc", "i32") if shift else bits).cast("sitofp", power.type.element)
    factor = doublings.fma(per_doubling / 2 ** (format.fraction_bits - shift), -format.bias * per_doubling)
    return power.fma(factor, power).where(power.intrinsic("fabs").compare("oeq", math.inf), power)
