"""E1, Ei, li, Li, Shi and Chi (DLMF 6): polynomial fits near 0, and exponentially scaled fits beyond."""

import numpy as np

from alkajit.ir import Op, Term
from .toolkit import cases, fitted, mul_add, with_sign_of
from .zeros import near_zero

EI_ZERO = "0.3725074107813666344619918665801191335357"
LI_ZERO = "1.451369234883381050283968485892027449493"
CHI_ZERO = "0.5238225713898644064509582943832556676152"
E1_SHIFT = 3  # moves the singularity at 0 about as far from the fit's interval as the one at infinity
EI_SERIES_TO, EI_FAR_FROM = 8, 24

_LI_OF_TWO = 1.0451637801174928
_OVERFLOWED = 1000  # a clamp on arguments, which avoids inf * 0


def e1(x: Term) -> Term:
    return (x <= 1).choose(_e1_series(x), (-x).apply(Op.EXP) * _scaled_e1(x))


def ei(x: Term) -> Term:
    return cases(
        (x <= 0, -(-x).apply(Op.E1)),
        (x < EI_SERIES_TO, near_zero(x, EI_ZERO, "integrals.ei zero", _ei_series(x))),
        otherwise=_large_ei(x, 1),
    )


def li(x: Term) -> Term:
    """li(x) = Ei(log(x)). It uses x itself for exp(log(x)), so the logarithm's rounding matters little."""
    u = x.apply(Op.LOG)
    return cases(
        (u < -1, -x * _scaled_e1(-u)),
        (u <= 0, -_e1_series(-u)),
        (u < EI_SERIES_TO, near_zero(x, LI_ZERO, "integrals.li zero", _ei_series(u))),
        otherwise=x * _scaled_ei(u.apply(Op.MIN, _OVERFLOWED)),
    )


def offset_li(x: Term) -> Term:
    return near_zero(x, "2", "integrals.offset li zero", li(x) - _LI_OF_TWO)


def shi(x: Term) -> Term:
    far = _hyperbolic(abs(x), 1)
    return (abs(x) < EI_SERIES_TO).choose(x * fitted("integrals.shi", x * x), with_sign_of(x, far))


def chi(x: Term) -> Term:
    square = x * x
    near = mul_add(square, fitted("integrals.chi", square), x.apply(Op.LOG) + np.euler_gamma)
    return (x < EI_SERIES_TO).choose(near_zero(x, CHI_ZERO, "integrals.chi zero", near), _hyperbolic(x, -1))


def _e1_series(x: Term) -> Term:
    return fitted("integrals.e1 near", x) - x.apply(Op.LOG)


def _ei_series(x: Term) -> Term:
    return mul_add(x, fitted("integrals.ei near", x), x.apply(Op.LOG) + np.euler_gamma)


def _scaled_e1(x: Term) -> Term:
    """exp(x) E1(x), for x >= 1."""
    inverse = 1 / (x + E1_SHIFT)
    return inverse * fitted("integrals.e1 far", inverse)


def _scaled_ei(x: Term) -> Term:
    """exp(-x) Ei(x), for x >= `EI_SERIES_TO`."""
    inverse = 1 / x
    middle, far = (fitted(f"integrals.ei {name}", inverse) for name in ("middle", "far"))
    return inverse * (x < EI_FAR_FROM).choose(middle, far)


def _large_ei(x: Term, factor: float) -> Term:
    """factor Ei(x) for large x. exp is applied in halves, since it overflows before the result does."""
    x = x.apply(Op.MIN, _OVERFLOWED)
    root = (x * 0.5).apply(Op.EXP)
    return root * (root * _scaled_ei(x) * factor)


def _hyperbolic(x: Term, sign: int) -> Term:
    """(Ei(x) + sign E1(x)) / 2, which is Shi(x) or Chi(x)."""
    return mul_add(x.apply(Op.E1), sign / 2, _large_ei(x, 0.5))
