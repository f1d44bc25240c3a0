"""Polynomials of a degree given at the call, and spherical harmonics."""

import math

from alkajit.frontend.functions.complex_numbers import Complex
from alkajit.frontend.functions.spec import FunctionSpec, direct
from alkajit.ir import Op, Term
from alkajit.ir.analysis.ranges import ANY, UNIT


def _harmonic(n: Term, m: Term, polar: Term, azimuth: Term) -> Complex:
    amplitude, phase = n.apply(Op.HARMONIC_AMPLITUDE, m, polar), m * azimuth
    if m.is_constant(0):
        return Complex.of(amplitude)
    return Complex(amplitude * phase.apply(Op.COS), amplitude * phase.apply(Op.SIN))


def _real_harmonic(n: Term, m: Term, polar: Term, azimuth: Term) -> Term:
    value = _harmonic(n, m, polar, azimuth)
    return (m < 0).choose(value.im, value.re) * m.equals(0).choose(1, math.sqrt(2))


SPECS: dict[str, FunctionSpec] = {
    "legendre": direct(Op.LEGENDRE),
    "assoc_legendre": direct(Op.ASSOCIATED_LEGENDRE, real_on=[ANY, ANY, UNIT]),
    "chebyshevt": direct(Op.CHEBYSHEV_T),
    "chebyshevu": direct(Op.CHEBYSHEV_U),
    "hermite": direct(Op.HERMITE),
    "hermite_prob": direct(Op.HERMITE_PROBABILISTS),
    "laguerre": FunctionSpec(lambda n, x: n.apply(Op.LAGUERRE, 0, x), arities=(2,)),
    "assoc_laguerre": direct(Op.LAGUERRE),
    "gegenbauer": direct(Op.GEGENBAUER),
    "jacobi": direct(Op.JACOBI),
    "Ynm": FunctionSpec(None, arities=(4,), continued=_harmonic),
    "Znm": FunctionSpec(_real_harmonic, arities=(4,)),
}
