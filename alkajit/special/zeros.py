"""Keeps the relative accuracy of a difference beside a simple zero."""

import struct
from typing import Any

from ..ir import Term
from ..ir.constants import mp
from .toolkit import exactly, fitted, precision_of

REACH = 1 / 16  # relative to the zero. Beyond it, a difference loses about three bits.


def beside_zero(x: Term, zero: str, fit: str, elsewhere: Term) -> Term:
    """`zero` is in decimal, and `fit` is of the function over the distance from it."""
    code = precision_of(x).pick("d", "f")
    high: float = struct.unpack(code, struct.pack(code, float(zero)))[0]

    def low() -> Any:
        return mp.mpf(zero) - high

    distance = x - high - exactly(low)
    return (abs(distance) < high * REACH).choose(distance * fitted(fit, distance), elsewhere)
