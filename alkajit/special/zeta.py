"""The Riemann zeta and Dirichlet eta functions, by fits, Euler's product and reflection (DLMF 25.2, 25.4)."""

import math

from alkajit.ir import Op, Term
from . import stirling
from .toolkit import cases, fitted, mul_add, precision_of

NEAR_FROM, MIDDLE_FROM, PRODUCT_FROM = -1, 7, 16
_STIRLING_FROM = 24


def zeta(s: Term) -> Term:
    is_left = s < NEAR_FROM
    right = _right(is_left.choose(1 - s, s))
    return is_left.choose(_reflected(-s, right), right)


def eta(s: Term) -> Term:
    value = s.apply(Op.ZETA)
    weight = -((1 - s) * math.log(2)).apply(Op.EXPM1)
    return cases((s.equals(1), math.log(2)), (value.equals(0), 0), otherwise=weight * value)


def _right(s: Term) -> Term:
    near = mul_add(s, fitted("zeta.near", s), 1 / (s - 1) + 0.5)
    # Euler's product, less 1. Further primes would change nothing.
    excess = (-s).apply(Op.EXP2)
    for prime in precision_of(s).pick((3, 5, 7), ()):
        excess = mul_add((s * -math.log(prime)).apply(Op.EXP), 1 - excess, excess)
    return cases(
        (s < MIDDLE_FROM, near), (s < PRODUCT_FROM, fitted("zeta.middle", s)), otherwise=1 / (1 - excess)
    )


def _reflected(y: Term, mirrored: Term) -> Term:
    """zeta(-y) by the functional equation, given `mirrored` = zeta(1 + y)."""
    sine = (y * 0.5).apply(Op.SINPI) * mirrored * (-1 / math.pi)
    near = y * y.apply(Op.GAMMA) * y.lift(2 * math.pi).apply(Op.POW, -y)
    root = (y * (1 / (2 * math.pi * math.e))).apply(Op.POW, y * 0.5)
    rest = y.apply(Op.SQRT) * stirling.correction(y).apply(Op.EXP) * math.sqrt(2 * math.pi)
    return cases((sine.equals(0), 0), (y < _STIRLING_FROM, sine * near), otherwise=sine * rest * root * root)
