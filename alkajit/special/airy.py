"""Airy functions: series about zero (DLMF 9.4), and beyond it those of Bessel (DLMF 9.6)."""

import functools
import math

from alkajit.ir import Constant, Op, Term
from alkajit.ir.constants import mp
from .bessel_moderate import DECAY_FROM, WAVES_FROM, decay, rotated, turned, waves
from .bessel_series import hypergeometric
from .double_word import two_product, two_sum
from .toolkit import cases, exactly, fitted, mul_add, precision_of

GROWTH_FROM = 12  # the exponent 2/3 x**1.5 from which Bi is fitted
# For float64 and float32: the -x up to which two words hold the phase, and up to which three do.
_TWO_WORDS_TO, _THREE_WORDS_TO = (1e11, 1e5), (1e22, 1e10)


def airy(x: Term, *, is_second: bool, is_derivative: bool, is_moderate: bool = False) -> Term:
    """If x `is_moderate`, the code for a huge phase is left out, and with it its registers."""
    precision = precision_of(x)
    high, low, _ = _exponent(abs(x).apply(Op.MIN, precision.largest**0.6))  # lest it overflow
    root = abs(x).apply(Op.SQRT).apply(Op.SQRT)
    size, inverse = (root if is_derivative else 1 / root) * (1 / math.sqrt(math.pi)), 1 / high
    order = x.lift(Constant.ratio(1 + is_derivative, 3))

    half_root = x.lift(math.sqrt(0.5))
    pair = turned(turned(rotated(waves(order, inverse), half_root, -half_root), low), high)

    def part(real: Term, imaginary: Term) -> Term:
        return (real if is_second else imaginary) if is_derivative else (-imaginary if is_second else real)

    lowest = _exponent(-x)[2]  # anew, so that the usual path holds no registers for it
    beyond = math.nan if is_derivative else x.equals(-math.inf).choose(0, math.nan)
    far_wave = (x < -precision.pick(*_THREE_WORDS_TO)).choose(beyond, part(*turned(pair, lowest)))
    wave = part(*pair) if is_moderate else (x < -precision.pick(*_TWO_WORDS_TO)).choose(far_wave, part(*pair))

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


def _exponent(x: Term) -> tuple[Term, Term, Term]:
    """2/3 x**1.5 in three words. The first two take no division."""
    root = x.apply(Op.SQRT)
    residual, (power, power_low) = (-root).apply(Op.FMA, root, x), two_product(x, root)
    high = power * (2 / 3)
    remainder = high.apply(Op.FMA, -1.5, power)
    low = (remainder + mul_add(residual, root * 0.5, power_low)) * (2 / 3)

    slope = 0.5 / root
    root_low = residual * slope
    root_lowest = mul_add(-root_low, root_low, (root * -2).apply(Op.FMA, root_low, residual)) * slope
    middle, lost = two_product(x, root_low)
    for term in (power_low, remainder):
        middle, error = two_sum(middle, term)
        lost = lost + error
    return high, low, (low.apply(Op.FMA, -1.5, middle) + mul_add(x, root_lowest, lost)) * (2 / 3)


ai, ai_prime, bi, bi_prime = (
    functools.partial(airy, is_second=is_second, is_derivative=is_derivative)
    for is_second in (False, True)
    for is_derivative in (False, True)
)
