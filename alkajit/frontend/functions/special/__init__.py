"""Specs of SymPy's special functions. They only pick operations: `alkajit.special` has the mathematics."""

from . import bessel, elliptic, gamma, integrals, polynomials

SPECIAL = bessel.SPECS | gamma.SPECS | integrals.SPECS | polynomials.SPECS | elliptic.SPECS
