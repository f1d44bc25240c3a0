"""Lambert's W_0 (`principal`) and W_-1 (`lower`): a fitted guess, and a fifth-order step (DLMF 4.13)."""

import math

from alkajit.ir import Op, Term
from alkajit.ir.constants import evaluate, mp
from .toolkit import cases, fitted, high_and_low, mul_add, polynomial

NEAR = 0.35  # below this sqrt(1 + e x), a correction would magnify its own roundings
PRINCIPAL_SHIFT, LOWER_SHIFT = 8, 2  # they make the guesses' polynomials shortest
_SMALL = 2**-10  # below it, x - x**2 is the better guess


def principal(x: Term) -> Term:
    root = _root(x)
    logarithm = mul_add(root, 0.5, 0.5).apply(Op.LOG)
    guess = logarithm * fitted("lambert.principal_guess", 1 / (logarithm + PRINCIPAL_SHIFT))
    guess = (abs(x) < _SMALL).choose(mul_add(-x, x, x), guess)
    return cases(
        (x.equals(0) | x.equals(math.inf), x),
        (root < NEAR, mul_add(root, fitted("lambert.principal_rise", root), -1)),
        otherwise=_corrected(guess, (x / guess).apply(Op.LOG) - guess),
    )


def lower(x: Term) -> Term:
    root, logarithm = _root(x), (-x).apply(Op.LOG)
    guess = logarithm * fitted("lambert.lower_guess", 1 / ((-1 - logarithm).apply(Op.SQRT) + LOWER_SHIFT))
    return cases(
        (x.equals(0), -math.inf),
        (root < NEAR, mul_add(root, fitted("lambert.lower_rise", root), -1)),
        otherwise=_corrected(guess, (logarithm - guess) - (-guess).apply(Op.LOG)),
    )


def _root(x: Term) -> Term:
    """sqrt(1 + e x), which measures the distance from the branch point. The float nearest -1/e gives 0."""
    high, low = high_and_low(x, evaluate(lambda: mp.exp(-1)))
    distance = x + high
    return distance.equals(0).choose(0, distance + low).apply(Op.SQRT) * math.sqrt(math.e)


def _corrected(guess: Term, residual: Term) -> Term:
    """Refine a guess of W by one fifth-order step. `residual` is log(x / guess) - guess."""
    a = 1 / (1 + guess)
    step = residual * a
    higher = [a.lift(0.5), mul_add(a, 0.5, -1 / 3), polynomial(a, [1 / 4, -5 / 6, 5 / 8])]
    relative = mul_add(step * step, a * polynomial(step, higher), step)
    return mul_add(guess, relative, guess)
