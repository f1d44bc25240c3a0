"""Incomplete gamma and beta functions, exponential and trigonometric integrals, and error functions."""

import math

from alkajit.autodiff.rules.toolkit import pi
from alkajit.errors import UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.spec import FunctionSpec, direct
from alkajit.ir import Op, Term
from alkajit.ir.analysis.ranges import ANY, NONNEGATIVE, UNIT, Range
from alkajit.special.integers import is_integer

_ZERO_TO_ONE = Range(0, 1)


def half_turn_where_negative(x: Term) -> Term:
    return (x < 0).choose(pi(x), x.apply(Op.IS_NUMBER).choose(0, math.nan))


def _like_log(op: Op) -> FunctionSpec:
    """Make the spec of Ci or Chi: log(x) plus an even function, so the imaginary part is pi for x < 0."""
    spec = direct(op, real_on=NONNEGATIVE)
    return spec._replace(continued=lambda x: Complex(abs(x).apply(op), half_turn_where_negative(x)))


def _expint(order: Term, x: Term) -> Term:
    return x.apply(Op.E1) if order.is_constant(1) else order.apply(Op.EXPINT, x)


def _continued_expint(order: Term, x: Term) -> Complex:
    if not order.is_constant(1):
        raise UnsupportedError(
            "expint may not be real at these arguments, and only order 1 has its complex values supported",
            "Declare its symbols positive=True, or hold them in its real domain by Max.",
        )
    return Complex(-(-x).apply(Op.EI), -half_turn_where_negative(x))


def _continued_lower_gamma(a: Term, x: Term) -> Complex:
    is_real, size = (x >= 0) | is_integer(a), a.apply(Op.GROWING_GAMMA, -x)
    return Complex(
        is_real.choose(a.apply(Op.LOWER_GAMMA, x), size * a.apply(Op.COSPI)),
        is_real.choose(0, size * a.apply(Op.SINPI)),
    )


SPECS: dict[str, FunctionSpec] = {
    "lowergamma": direct(Op.LOWER_GAMMA, real_on=[ANY, NONNEGATIVE], continued=_continued_lower_gamma),
    "uppergamma": direct(Op.UPPER_GAMMA, real_on=[ANY, NONNEGATIVE]),
    "betainc": direct(Op.INCOMPLETE_BETA, real_on=[ANY, ANY, _ZERO_TO_ONE, _ZERO_TO_ONE]),
    "betainc_regularized": direct(Op.REGULARIZED_BETA, real_on=[ANY, ANY, _ZERO_TO_ONE, _ZERO_TO_ONE]),
    "expint": FunctionSpec(_expint, None, [ANY, NONNEGATIVE], (2,), continued=_continued_expint),
    "E1": direct(Op.E1),  # for text alone: SymPy's is expint(1, x)
    "Ei": direct(Op.EI),
    "li": direct(Op.LI, real_on=NONNEGATIVE),
    "Li": direct(Op.OFFSET_LI, real_on=NONNEGATIVE),
    "Si": direct(Op.SI),
    "Ci": _like_log(Op.CI),
    "Shi": direct(Op.SHI),
    "Chi": _like_log(Op.CHI),
    "fresnels": direct(Op.FRESNEL_S),
    "fresnelc": direct(Op.FRESNEL_C),
    "erfi": direct(Op.ERFI),
    "erf2": direct(Op.ERF_DIFFERENCE),
    "erfinv": direct(Op.ERFINV, real_on=UNIT),
    "erfcinv": direct(Op.ERFCINV, real_on=Range(0, 2)),
    "erf2inv": direct(Op.ERF_DIFFERENCE_INVERSE),
}
