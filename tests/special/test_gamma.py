"""Gamma and zeta functions beyond their reference cases: exact results, zeros and principal values."""

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from reference.case import BOUNDS
from tests.support import x, y


def assert_exact(expr, exact, points, device, dtype):
    limit = 2 << np.finfo(dtype).nmant
    rows = [(*point, int(exact(*point))) for point in points]
    *arguments, expected = np.array([row for row in rows if abs(row[-1]) <= limit], dtype).T
    got = alkajit.lambdify([x, y][: len(arguments)], expr, device=device)(*arguments)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "most"), [(sp.binomial, 64), (sp.rf, 20), (sp.ff, 20)])
def test_integer_results_of_two_arguments_are_exact(function, most, device, dtype):
    points = [(n, k) for n in [*range(-30, 64), 1000] for k in range(most)]
    assert_exact(function(x, y), function, points, device, dtype)


@pytest.mark.parametrize("function", [sp.catalan, sp.factorial2])
def test_integer_results_of_one_argument_are_exact(function, device, dtype):
    assert_exact(function(x), function, [(n,) for n in range(40)], device, dtype)


@pytest.mark.parametrize(
    ("expr", "values", "exact"),
    [
        (sp.loggamma(x), [1 - 1e-12, 1 + 1e-9, 2 - 1e-14], mpmath.loggamma),
        (sp.digamma(x), [1.4616321449683623, 1.46163214], mpmath.digamma),
        (sp.zeta(x), [-2 + 1e-13, -40 - 1e-11], mpmath.zeta),
        (sp.zeta(x, 0.25), [-1e-17, -1 + 1e-16, -1e-7], lambda s: mpmath.zeta(s, 0.25)),
        (sp.binomial(x, 500), [1000, 1029], lambda n: mpmath.binomial(n, 500)),
        (sp.beta(x, 1e-3), [1e20, -1000.0009], lambda a: mpmath.beta(a, 1e-3)),
        (sp.rf(x, 250.5), [1e-250], lambda a: mpmath.rf(a, 250.5)),
        (sp.ff(x, 1 - 2**-53), [-1e-300], lambda a: mpmath.ff(a, 1 - 2**-53)),
        (
            sp.polygamma(100, x),
            [5000],
            lambda a: -mpmath.factorial(100) * sum((a + k) ** -101 for k in range(4000)),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, sp.Expr) else "",
)
def test_relative_accuracy_near_zeros_and_despite_overflowing_factors(expr, values, exact, device):
    with mpmath.workdps(60):
        expected = [float(exact(mpmath.mpf(value))) for value in values]
    got = alkajit.lambdify([x], expr, device=device)(np.array(values, float))
    np.testing.assert_allclose(got, expected, rtol=2e-14)


@pytest.mark.parametrize(
    "expr",
    [sp.loggamma(x), sp.zeta(3, x), sp.harmonic(x, 2), *(sp.polylog(n, x) for n in (-2, 1, 2, 5))],
    ids=str,
)
def test_principal_values_beside_complex_ones(expr, device):
    values = np.array([-7.25, -0.5, 0.75, 1.25, 30.5])
    got = alkajit.lambdify([x], expr + sp.I, device=device)(values)
    expected = [complex(expr.subs(x, value).evalf()) + 1j for value in values]
    np.testing.assert_allclose(got, expected, rtol=BOUNDS["float64"])


@pytest.mark.parametrize(("turns", "sign"), [(1, -1), (2, 1)])
def test_polar_arguments_of_polylog(turns, sign, device):
    """SymPy produces these arguments when it integrates log(1 + x)/x and log(1 - x)/x."""
    values, expr = np.array([-0.75, 0.5]), sp.polylog(2, x * sp.exp_polar(turns * sp.pi * sp.I))
    expected = [float(mpmath.polylog(2, sign * value)) for value in values]
    np.testing.assert_allclose(alkajit.lambdify([x], expr, device=device)(values), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (sp.polygamma(-2, x), "polygamma of order -2"),
        (sp.polygamma(0.5, x), "polygamma of order 0.5"),
        (sp.I * sp.zeta(2.5, x), "zeta may not be real"),
        (sp.I * sp.harmonic(x, y), "harmonic may not be real"),
        (sp.I * sp.polylog(y, x), "polylog may not be real"),
    ],
    ids=str,
)
def test_refusals(expr, message):
    with pytest.raises(alkajit.UnsupportedError, match=message):
        alkajit.lambdify([x, y], expr)
