"""Predicates and rounding for floats that hold integers."""

from alkajit.ir import Op, Term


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
