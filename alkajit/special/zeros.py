"""Keeps the relative accuracy of a difference beside a simple zero."""

from alkajit.ir import Term
from .toolkit import fitted, high_and_low

REACH = 1 / 16  # relative to the zero. Beyond it, a difference loses about three bits.


def beside_zero(x: Term, zero: str, fit: str, elsewhere: Term) -> Term:
    """`zero` is in decimal, and `fit` is of the function over the distance from it."""
    high, low = high_and_low(x, zero)
    distance = x - high - low
    return (abs(distance) < high * REACH).choose(distance * fitted(fit, distance), elsewhere)
