"""The gamma function, its reciprocal, and the logarithm of its size (DLMF 5)."""

import math

from alkajit.ir import Op, Term
from . import stirling
from .integers import is_pole, is_whole, nearest_whole
from .toolkit import bounded, cases, fitted, iterate, mul_add, precision_of

_MOST_DIMENSIONS = 1000


def gamma(x: Term) -> Term:
    """NaN at the poles, but for the sign that a zero has."""
    above, below = stepped(x)
    first, second = _stirling_factors(abs(x))
    reflected = is_pole(x).choose(math.nan, 1 / (second * _reflector(x)) / first)
    return cases(
        (is_stepped(x), (is_pole(x) & (x < 0)).choose(math.nan, above / below)),
        (x < 0, reflected),
        otherwise=first * second,
    )


def reciprocal(x: Term) -> Term:
    above, below = stepped(x)
    first, second = _stirling_factors(abs(x))
    return cases(
        (is_stepped(x), below / above),
        (x < 0, second * _reflector(x) * first),
        otherwise=1 / second / first,
    )


def log_size(x: Term) -> Term:
    whole, rest = nearest_whole(x)
    size, is_near = abs(x), abs(x) < stirling.FROM
    # Steps to 2 + rest, where the logarithm has a zero that the fit keeps.
    logarithm = abs(is_near.choose(_steps(x, whole, 2, stirling.FROM), x)).apply(Op.LOG)
    near = mul_add(rest, fitted("gamma.logarithm", rest), (whole < 2).choose(-logarithm, logarithm))
    far = mul_add(size - 0.5, logarithm - 1, stirling.correction(size) + (math.log(2 * math.pi) - 1) / 2)
    reflected = is_pole(x).choose(math.inf, -abs(_reflector(x)).apply(Op.LOG) - far)
    return cases((is_near, near), (x < 0, reflected), otherwise=far)


def multigamma(x: Term, order: Term) -> Term:
    def step(k: Term, product: Term) -> list[Term]:
        return [product * mul_add(k, -0.5, x).apply(Op.GAMMA) * x.lift(math.pi).apply(Op.POW, k * 0.5)]

    (product,) = iterate(bounded(order, _MOST_DIMENSIONS), [x.lift(1)], step)
    return (is_whole(order) & (order >= 1) & (order <= _MOST_DIMENSIONS)).choose(product, math.nan)


def is_stepped(x: Term) -> Term:
    return abs(x) < _most_steps(x)


def stepped(x: Term) -> tuple[Term, Term]:
    """gamma(x) as a fraction, by the recurrence."""
    whole, rest = nearest_whole(x)
    steps = _steps(x, whole, 1, _most_steps(x))
    inverse = mul_add(rest, fitted("gamma.reciprocal", rest), 1)
    return (whole < 1).choose(1, steps), (whole < 1).choose(inverse * steps, inverse)


def _most_steps(x: Term) -> int:
    """Enough to make every factorial that the precision holds an exact product."""
    return int(precision_of(x).pick(48, 24))


def _steps(x: Term, whole: Term, goal: int, most: int) -> Term:
    """gamma(x) over gamma(x - whole + goal), or the reciprocal if x is the lesser of the two."""
    is_lesser = whole < goal
    first, direction = is_lesser.choose(x, x - 1), is_lesser.choose(1, -1)
    count = bounded(abs(whole - goal), most + goal)
    return iterate(count, [x.lift(1), first], lambda _, product, at: [product * at, at + direction])[0]


def _stirling_factors(x: Term) -> tuple[Term, Term]:
    """Two finite factors of gamma(x), wherever that or its reflection is in range."""
    x = x.apply(Op.MIN, precision_of(x).pick(200, 45))
    root = x.apply(Op.POW, mul_add(x, 0.5, -0.25))
    return root, root * (-x).apply(Op.EXP) * (stirling.correction(x).apply(Op.EXP) * math.sqrt(2 * math.pi))


def _reflector(x: Term) -> Term:
    """1 / (gamma(x) gamma(-x)), by DLMF 5.5.3."""
    return x.apply(Op.SINPI) * (x * (-1 / math.pi))
