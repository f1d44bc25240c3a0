"""Whole numbers among the reals."""

from alkajit.ir import Op, Term


def is_whole(x: Term) -> Term:
    return x.apply(Op.FLOOR).equals(x)


def is_odd(n: Term) -> Term:
    return (n * 0.5).apply(Op.FLOOR) < n * 0.5


def parity(n: Term) -> Term:
    """(-1)**n."""
    return is_whole(n * 0.5).choose(1, -1)


def nearest_whole(x: Term) -> tuple[Term, Term]:
    """And the rest."""
    whole = (x + 0.5).apply(Op.FLOOR)
    return whole, x - whole


def is_pole(x: Term) -> Term:
    """Of the gamma function."""
    return (x <= 0) & is_whole(x)
