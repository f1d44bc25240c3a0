"""Polynomials as SymPy leaves them: written out, differentiated, and inside sums."""

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import x, y

n = sp.Symbol("n", integer=True)
POINTS = np.array([-0.9, -0.2, 0.4, 0.95])
FAMILIES = [
    *(kind(n, x) for kind in (sp.legendre, sp.chebyshevt, sp.chebyshevu, sp.laguerre)),
    *(kind(n, x) for kind in (sp.hermite, sp.hermite_prob)),
    sp.assoc_laguerre(n, 2, x),
    sp.gegenbauer(n, 2, x),
    sp.jacobi(n, 1, 2, x),
]
WRITTEN_OUT = [
    *(kind(3, x) for kind in (sp.bernoulli, sp.euler, sp.bell, sp.fibonacci, sp.tribonacci, sp.genocchi)),
    sp.assoc_legendre(3, 1, x),
    sp.jacobi_normalized(3, 1, 2, x),
    *(kind(2, m, x, y) for kind in (sp.Ynm, sp.Znm) for m in (-1, 0, 1)),
    sp.Ynm(2, 2, x, y).diff(x),
]


@pytest.mark.parametrize("expr", WRITTEN_OUT, ids=str)
def test_a_constant_degree(expr, device):
    expected = [complex(expr.evalf(30, subs={x: point, y: 2})) for point in POINTS]
    np.testing.assert_allclose(alkajit.lambdify([x, y], expr, device=device)(POINTS, 2.0), expected, 1e-13)


@pytest.mark.parametrize("expr", FAMILIES, ids=str)
def test_a_derivative_holds_down_to_degree_zero(expr, device):
    degrees = np.arange(4)
    expected = [[float(expr.subs(n, k).diff(x).subs(x, point)) for point in POINTS] for k in degrees]
    got = alkajit.lambdify([n, x], expr.diff(x), device=device)(degrees[:, None], POINTS)
    np.testing.assert_allclose(got, expected, 1e-13)


def test_a_series_sums_to_its_generating_function(device):
    series = alkajit.lambdify([x, y], sp.Sum(sp.legendre(n, x) * y**n, (n, 0, 80)), device=device)
    np.testing.assert_allclose(series(POINTS, 0.5), (1.25 - POINTS) ** -0.5, 1e-14)


def test_harmonics_of_a_degree_whose_factorials_overflow(device, dtype):
    """The sum of |Ynm|**2 over m is the same at every point (DLMF 14.30.9)."""
    m, degree = sp.Symbol("m"), 3000
    harmonic = alkajit.lambdify([n, m, x], sp.Ynm(n, m, x, 0), device=device)
    values = harmonic(
        degree, np.arange(-degree, degree + 1, dtype=dtype)[:, None], (POINTS + 1).astype(dtype)
    )
    total = (abs(values).astype(float) ** 2).sum(axis=0)
    np.testing.assert_allclose(total, (2 * degree + 1) / (4 * np.pi), degree * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "parameters"), [(sp.gegenbauer, [0.3]), (sp.jacobi, [0.3, 1.7])])
def test_roundings_do_not_add_up_at_a_high_degree(kind, parameters, device):
    degree, point = 20000, 2.0**-27
    with mpmath.workprec(100):
        expected = float(
            getattr(mpmath, kind.__name__)(degree, *parameters, point, maxterms=10**6, maxprec=10**5)
        )
    got = alkajit.lambdify([n, x], kind(n, *parameters, x), device=device)(degree, np.array([point]))
    np.testing.assert_allclose(got, expected, 1e-13)
