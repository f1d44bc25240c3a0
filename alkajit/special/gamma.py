"""The gamma function, 1/gamma and log|gamma|, by recurrence, Stirling's formula and reflection (DLMF 5)."""

import math

from alkajit.ir import Op, Term
from . import stirling
from .integers import is_integer, is_pole, nearest_integer
from .toolkit import bounded, cases, fitted, iterate, mul_add, precision_of

_MAX_DIMENSIONS = 1000


def gamma(x: Term) -> Term:
    """gamma(x). NaN at the poles, except at ±0, whose sign picks the infinity."""
    numer, denom = by_recurrence(x)
    first, second = _stirling_factors(abs(x))
    reflected = is_pole(x).choose(math.nan, 1 / (second * _reflection_factor(x)) / first)
    return cases(
        (fits_recurrence(x), (is_pole(x) & (x < 0)).choose(math.nan, numer / denom)),
        (x < 0, reflected),
        otherwise=first * second,
    )


def reciprocal(x: Term) -> Term:
    numer, denom = by_recurrence(x)
    first, second = _stirling_factors(abs(x))
    return cases(
        (fits_recurrence(x), denom / numer),
        (x < 0, second * _reflection_factor(x) * first),
        otherwise=1 / second / first,
    )


def log_size(x: Term) -> Term:
    """log|gamma(x)|, with full relative accuracy near its zeros at 1 and 2."""
    integer, frac = nearest_integer(x)
    abs_x, is_near = abs(x), abs(x) < stirling.FROM
    # Recur to 2 + frac, where the fit keeps the zero of the logarithm.
    logarithm = abs(is_near.choose(_steps(x, integer, 2, stirling.FROM), x)).apply(Op.LOG)
    near = mul_add(frac, fitted("gamma.logarithm", frac), (integer < 2).choose(-logarithm, logarithm))
    far = mul_add(abs_x - 0.5, logarithm - 1, stirling.correction(abs_x) + (math.log(2 * math.pi) - 1) / 2)
    reflected = is_pole(x).choose(math.inf, -abs(_reflection_factor(x)).apply(Op.LOG) - far)
    return cases((is_near, near), (x < 0, reflected), otherwise=far)


def multigamma(x: Term, order: Term) -> Term:
    def step(k: Term, product: Term) -> list[Term]:
        return [product * mul_add(k, -0.5, x).apply(Op.GAMMA) * x.lift(math.pi).apply(Op.POW, k * 0.5)]

    (product,) = iterate(bounded(order, _MAX_DIMENSIONS), [x.lift(1)], step)
    return (is_integer(order) & (order >= 1) & (order <= _MAX_DIMENSIONS)).choose(product, math.nan)


def fits_recurrence(x: Term) -> Term:
    return abs(x) < _max_steps(x)


def by_recurrence(x: Term) -> tuple[Term, Term]:
    """gamma(x) as (numerator, denominator), by recurrence from a fit near 1. Needs `fits_recurrence(x)`."""
    integer, frac = nearest_integer(x)
    steps = _steps(x, integer, 1, _max_steps(x))
    inverse = mul_add(frac, fitted("gamma.reciprocal", frac), 1)
    return (integer < 1).choose(1, steps), (integer < 1).choose(inverse * steps, inverse)


def _max_steps(x: Term) -> int:
    """The limit on |x| for gamma's recurrence. It covers every factorial that the precision holds exactly."""
    return int(precision_of(x).pick(48, 24))


def _steps(x: Term, integer: Term, goal: int, limit: int) -> Term:
    """The product of the factors by which gamma's recurrence takes x to x - integer + goal."""
    is_lesser = integer < goal
    first, direction = is_lesser.choose(x, x - 1), is_lesser.choose(1, -1)
    count = bounded(abs(integer - goal), limit + goal)
    return iterate(count, [x.lift(1), first], lambda _, product, at: [product * at, at + direction])[0]


def _stirling_factors(x: Term) -> tuple[Term, Term]:
    """gamma(x) as two factors, which are finite wherever gamma(x) or gamma(-x) is in range."""
    x = x.apply(Op.MIN, precision_of(x).pick(200, 45))
    root = x.apply(Op.POW, mul_add(x, 0.5, -0.25))
    return root, root * (-x).apply(Op.EXP) * (stirling.correction(x).apply(Op.EXP) * math.sqrt(2 * math.pi))


def _reflection_factor(x: Term) -> Term:
    """1 / (gamma(x) gamma(-x)), by DLMF 5.5.3."""
    return x.apply(Op.SINPI) * (x * (-1 / math.pi))
