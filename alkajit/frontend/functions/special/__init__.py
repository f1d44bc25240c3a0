"""SymPy's special functions, by its names. A row only picks operations: `special` has the mathematics."""

from . import bessel, elliptic, gamma, integrals, polynomials

SPECIAL = bessel.SPECS | gamma.SPECS | integrals.SPECS | polynomials.SPECS | elliptic.SPECS
