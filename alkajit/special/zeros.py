"""Relative accuracy near a simple zero, where the usual formula of a function cancels."""

from alkajit.ir import Term
from .toolkit import fitted, high_and_low

RADIUS = 1 / 16  # relative to the zero. Beyond it, a difference loses about three bits.


def near_zero(x: Term, zero: str, fit: str, elsewhere: Term) -> Term:
    """A function near its root `zero` (a decimal string), as (x - zero) * `fit`; otherwise `elsewhere`."""
    high, low = high_and_low(x, zero)
    distance = x - high - low
    return (abs(distance) < high * RADIUS).choose(distance * fitted(fit, distance), elsewhere)
