"""The digamma function and harmonic numbers, by recurrence or an asymptotic form (DLMF 5.5, 5.11.2)."""

import math

import numpy as np

from alkajit.ir import Op, Term
from .integers import is_pole
from .toolkit import bounded, cases, fitted, iterate, mul_add, precision_of

FAR = 8  # the least argument of the asymptotic form
# The positive zero less 1, as a high and a low word.
ZERO, _ZERO_LOW = 0.46163214496836236, -1.5522348162858677e-17


def digamma(x: Term) -> Term:
    """psi(x), by reflection for x < 0. NaN at the poles, except at ±0, whose sign picks the infinity."""
    positive = _digamma_positive((x < 0).choose(1 - x, x))
    reflected = is_pole(x).choose(math.nan, positive - math.pi * x.apply(Op.COSPI) / x.apply(Op.SINPI))
    return (x < 0).choose(reflected, positive)


def harmonic(x: Term) -> Term:
    near_zero = x * fitted("digamma.harmonic", x)
    return cases(
        (abs(x) < 0.125, near_zero),
        (x.equals(1), 1),
        otherwise=(x + 1).apply(Op.DIGAMMA) + np.euler_gamma,
    )


def _digamma_positive(x: Term) -> Term:
    floor = x.apply(Op.FLOOR)
    frac = x - floor
    high = float(np.dtype(precision_of(x).name).type(ZERO))
    from_zero = (frac - high) - ((ZERO - high) + _ZERO_LOW)
    # The recurrence from 1 + frac carries a numerator and a denominator, and so needs one division.
    numer, denom = from_zero * fitted("digamma.near", frac), frac + 1

    def step(_: Term, numer: Term, denom: Term, at: Term) -> list[Term]:
        return [mul_add(numer, at, denom), denom * at, at + 1]

    raised = iterate(bounded(floor - 1, FAR - 2), [numer, denom, frac + 1], step)
    near = (x < 1).choose(mul_add(numer, x, -denom), raised[0]) / (x < 1).choose(denom * x, raised[1])
    inverse = 1 / x
    far = x.apply(Op.LOG) - inverse * mul_add(inverse, fitted("digamma.far", inverse * inverse), 0.5)
    return (x < FAR).choose(near, far)
