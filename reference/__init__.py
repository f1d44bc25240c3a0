"""Every numeric function, with its mpmath oracle and test regions, for the tests, benchmarks and docs."""

from . import bessel, elementary, elliptic, gamma, integrals, polynomials

FAMILIES = {
    "Elementary functions": elementary.CASES,
    "Gamma and zeta functions": gamma.CASES,
    "Incomplete functions and integrals": integrals.CASES,
    "Bessel and Airy functions": bessel.CASES,
    "Polynomials and spherical harmonics": polynomials.CASES,
    "Elliptic integrals and Lambert's W": elliptic.CASES,
}
CASES = [case for family in FAMILIES.values() for case in family]
