"""The special functions' derivatives. Each is made of operations with rows, so that it has its own."""

from . import bessel, elliptic, gamma, integrals, polynomials

ROWS = bessel.ROWS | gamma.ROWS | integrals.ROWS | polynomials.ROWS | elliptic.ROWS
