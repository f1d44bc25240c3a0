"""The digamma function, and the harmonic numbers (DLMF 5.5, 5.11.2)."""

import math

import numpy as np

from alkajit.ir import Op, Term
from .integers import is_pole
from .toolkit import bounded, cases, fitted, iterate, mul_add, precision_of

FAR = 8  # from where the asymptotic form serves
# The positive zero less 1, and what that lacks.
ZERO, _ZERO_REST = 0.46163214496836236, -1.5522348162858677e-17


def digamma(x: Term) -> Term:
    """NaN at the poles, but for the sign that a zero has."""
    right = _right((x < 0).choose(1 - x, x))
    reflected = is_pole(x).choose(math.nan, right - math.pi * x.apply(Op.COSPI) / x.apply(Op.SINPI))
    return (x < 0).choose(reflected, right)


def harmonic(x: Term) -> Term:
    near_zero = x * fitted("digamma.harmonic", x)
    return cases(
        (abs(x) < 0.125, near_zero),
        (x.equals(1), 1),
        otherwise=(x + 1).apply(Op.DIGAMMA) + np.euler_gamma,
    )


def _right(x: Term) -> Term:
    whole = x.apply(Op.FLOOR)
    rest = x - whole
    high = float(np.dtype(precision_of(x).name).type(ZERO))
    from_zero = (rest - high) - ((ZERO - high) + _ZERO_REST)
    # The recurrence from 1 + rest keeps one fraction, and so needs one division.
    above, below = from_zero * fitted("digamma.near", rest), rest + 1

    def step(_: Term, above: Term, below: Term, at: Term) -> list[Term]:
        return [mul_add(above, at, below), below * at, at + 1]

    raised = iterate(bounded(whole - 1, FAR - 2), [above, below, rest + 1], step)
    near = (x < 1).choose(mul_add(above, x, -below), raised[0]) / (x < 1).choose(below * x, raised[1])
    inverse = 1 / x
    far = x.apply(Op.LOG) - inverse * mul_add(inverse, fitted("digamma.far", inverse * inverse), 0.5)
    return (x < FAR).choose(near, far)
