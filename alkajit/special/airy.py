"""Airy functions: series about zero (DLMF 9.4), and beyond it those of Bessel (DLMF 9.6)."""

import functools
import math

from ..ir import Constant, Op, Term
from ..ir.constants import mp
from .bessel_moderate import DECAY_FROM, WAVES_FROM, decay, rotated, turned, waves
from .bessel_series import hypergeometric
from .toolkit import cases, exactly, fitted, mul_add, precision_of

GROWTH_FROM = 12  # the exponent 2/3 x**1.5 from which Bi is fitted


def _airy(x: Term, *, is_second: bool, is_derivative: bool) -> Term:
    precision = precision_of(x)
    # The phase has no digits left long before this, where it would overflow.
    high, low = _exponent(abs(x).apply(Op.MIN, precision.largest**0.6))
    root = abs(x).apply(Op.SQRT).apply(Op.SQRT)
    size, inverse = (root if is_derivative else 1 / root) * (1 / math.sqrt(math.pi)), 1 / high
    order = x.lift(Constant.ratio(1 + is_derivative, 3))

    half_root = x.lift(math.sqrt(0.5))
    real, imaginary = turned(turned(rotated(waves(order, inverse), half_root, -half_root), low), high)
    wave = (real if is_second else imaginary) if is_derivative else (-imaginary if is_second else real)
    if is_derivative:
        wave = (x > -math.inf).choose(wave, math.nan)

    correction = (abs(low) < 2**-10).choose(low, 0)
    if is_second:
        half = (high * 0.5).apply(Op.EXP)
        far = half * size * fitted(f"bessel.growth{int(is_derivative)}", inverse) * (1 + correction) * half
    else:
        far = size * decay(order, inverse) * (1 - correction) * (-high).apply(Op.EXP)
        far = far * ((-1 if is_derivative else 1) / math.sqrt(2 * math.pi))
    end = GROWTH_FROM if is_second else DECAY_FROM
    return cases(
        (x < -_argument(WAVES_FROM), size * wave),
        (x < _argument(end), _series(x, max(end, WAVES_FROM), is_second, is_derivative)),
        (x.equals(math.inf), math.inf if is_second else 0),
        otherwise=far,
    )


def _argument(exponent: float) -> float:
    return float((1.5 * exponent) ** (2 / 3))


def _series(x: Term, exponent: float, is_second: bool, is_derivative: bool) -> Term:
    value = exactly(lambda: (mp.airybi if is_second else mp.airyai)(0))
    slope = exactly(lambda: (mp.airybi if is_second else mp.airyai)(0, derivative=1))
    square = x * x

    def part(thirds: int) -> Term:
        return hypergeometric(thirds / 3, square * x * (1 / 9), exponent**2 / 4, -1)

    if is_derivative:
        return mul_add(square * 0.5 * value, part(5), part(1) * slope)
    return mul_add(x * slope, part(4), part(2) * value)


def _exponent(x: Term) -> tuple[Term, Term]:
    """2/3 x**1.5, and what rounding took from it."""
    root = x.apply(Op.SQRT)
    power = x * root
    lost = mul_add((-root).apply(Op.FMA, root, x), root * 0.5, x.apply(Op.FMA, root, -power))
    high = power * (2 / 3)
    return high, (high.apply(Op.FMA, -1.5, power) + lost) * (2 / 3)


ai, ai_prime, bi, bi_prime = (
    functools.partial(_airy, is_second=is_second, is_derivative=is_derivative)
    for is_second in (False, True)
    for is_derivative in (False, True)
)
