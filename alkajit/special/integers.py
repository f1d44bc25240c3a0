"""Predicates and rounding for floats that hold integers, and integer powers."""

import operator
from collections.abc import Callable
from typing import TypeVar

from alkajit.ir import Op, Term

T = TypeVar("T")


def is_integer(x: Term) -> Term:
    return x.apply(Op.FLOOR).equals(x)


def is_odd(n: Term) -> Term:
    return (n * 0.5).apply(Op.FLOOR) < n * 0.5


def parity(n: Term) -> Term:
    """(-1)**n."""
    return is_integer(n * 0.5).choose(1, -1)


def nearest_integer(x: Term) -> tuple[Term, Term]:
    """The integer nearest to x, and the remainder."""
    integer = (x + 0.5).apply(Op.FLOOR)
    return integer, x - integer


def is_pole(x: Term) -> Term:
    """Whether x is a pole of the gamma function: 0, -1, -2 and so on."""
    return (x <= 0) & is_integer(x)


def reflected_degree(n: Term) -> Term:
    """n, or -1 - n if n is negative: Legendre functions of these two degrees are equal."""
    return (n < 0).choose(-1 - n, n)


def by_squaring(base: T, degree: int, times: Callable[[T, T], T] = operator.mul) -> T:
    """Raise to a positive power by binary exponentiation."""
    if degree == 1:
        return base
    half = by_squaring(base, degree // 2, times)
    return times(times(half, half), base) if degree % 2 else times(half, half)
