"""sin(pi x) and cos(pi x), exact at the multiples of 1/2 and accurate near their zeros."""

from alkajit.ir import Op, Term
from .toolkit import cases, fitted, mul_add, with_sign_of


def sinpi(x: Term) -> Term:
    r = _abs_mod_two(x)
    sine = _sine(cases((r < 0.5, r), (r < 1.5, 1 - r), otherwise=r - 2))
    return with_sign_of(x, sine)


def cospi(x: Term) -> Term:
    r = _abs_mod_two(x)
    return _sine((r < 1).choose(0.5 - r, r - 1.5))


def _abs_mod_two(x: Term) -> Term:
    return mul_add((abs(x) * 0.5).apply(Op.FLOOR), -2, abs(x))


def _sine(x: Term) -> Term:
    """sin(pi x) for |x| <= 1/2, by a polynomial fit."""
    square = x * x
    return x * mul_add(0.25 - square, fitted("half_turns.sine", square), 2)
