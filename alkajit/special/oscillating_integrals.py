"""Si, Ci and the Fresnel integrals: polynomial fits near 0, auxiliary functions beyond (DLMF 6.2, 7.2)."""

import math

import numpy as np

from alkajit.ir import Op, Term
from .double_word import two_product
from .toolkit import fitted, mul_add, precision_of, with_sign_of
from .zeros import near_zero

CI_ZEROS = "0.6165054856207162337971104041001727475395", "3.38418042255118642639785114640206043536"
SERIES_TO, SHIFT = 4, 3
FRESNEL_SERIES_TO = 1.625


def si(x: Term) -> Term:
    f, g, sine, cosine = _auxiliary(abs(x))
    far = math.pi / 2 - mul_add(f, cosine, g * sine)
    return (abs(x) < SERIES_TO).choose(x * fitted("integrals.si", x * x), with_sign_of(x, far))


def ci(x: Term) -> Term:
    f, g, sine, cosine = _auxiliary(x)
    square = x * x
    near = mul_add(square, fitted("integrals.ci", square), x.apply(Op.LOG) + np.euler_gamma)
    for number, zero in enumerate(CI_ZEROS):
        near = near_zero(x, zero, f"integrals.ci zero {number}", near)
    return (x < SERIES_TO).choose(near, mul_add(f, sine, -(g * cosine)))


def fresnel_s(x: Term) -> Term:
    f, g, sine, cosine = _fresnel_auxiliary(abs(x))
    square = x * x
    near = x * square * fitted("integrals.fresnel s", square * square)
    return (abs(x) < FRESNEL_SERIES_TO).choose(near, with_sign_of(x, 0.5 - mul_add(f, cosine, g * sine)))


def fresnel_c(x: Term) -> Term:
    f, g, sine, cosine = _fresnel_auxiliary(abs(x))
    square = x * x
    near = x * fitted("integrals.fresnel c", square * square)
    return (abs(x) < FRESNEL_SERIES_TO).choose(near, with_sign_of(x, 0.5 + mul_add(f, sine, -(g * cosine))))


def _auxiliary(x: Term) -> tuple[Term, Term, Term, Term]:
    inverse = 1 / (x + SHIFT)
    phase = (x < math.inf).choose(x, 0)
    f, g = (fitted(f"integrals.{name}", inverse) * inverse for name in "fg")
    return f, g * inverse, phase.apply(Op.SIN), phase.apply(Op.COS)


def _fresnel_auxiliary(x: Term) -> tuple[Term, Term, Term, Term]:
    """The Fresnel auxiliary functions f and g, and the sine and cosine of pi x**2/2, reduced exactly."""
    inverse = 1 / x
    square = inverse * inverse
    f, g = (fitted(f"integrals.fresnel {name}", square) * inverse for name in "fg")
    x = x.apply(Op.MIN, 2 ** precision_of(x).bits)  # larger floats are all even
    parts = two_product(x * 0.5, x)
    first, second = (mul_add(mul_add(part, 0.5, 0.5).apply(Op.FLOOR), -2, part) for part in parts)
    return f, g * square, (first + second).apply(Op.SINPI), (first + second).apply(Op.COSPI)
