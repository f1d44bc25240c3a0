"""sin(pi x) and cos(pi x), exact at the multiples of 1/2 and accurate beside their zeros."""

from alkajit.ir import Op, Term
from .toolkit import cases, fitted, mul_add, with_sign_of


def sinpi(x: Term) -> Term:
    rest = _within_a_turn(x)
    sine = _sine(cases((rest < 0.5, rest), (rest < 1.5, 1 - rest), otherwise=rest - 2))
    return with_sign_of(x, sine)


def cospi(x: Term) -> Term:
    rest = _within_a_turn(x)
    return _sine((rest < 1).choose(0.5 - rest, rest - 1.5))


def _within_a_turn(x: Term) -> Term:
    return mul_add((abs(x) * 0.5).apply(Op.FLOOR), -2, abs(x))


def _sine(x: Term) -> Term:
    """Between -1/2 and 1/2."""
    square = x * x
    return x * mul_add(0.25 - square, fitted("half_turns.sine", square), 2)
