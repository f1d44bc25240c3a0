"""Bessel functions beyond their reference cases: huge orders, overflow, and the branch cut."""

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from reference.case import BOUNDS, a, x
from tests.support import exact


def evaluated(function, device, *values):
    return alkajit.lambdify([a, x], function(a, x), device=device)(*np.array(np.broadcast_arrays(*values)))


@pytest.mark.slow
@pytest.mark.parametrize("order", [1e3, 1e6, 1e9])
def test_the_wronskian_holds_across_the_turning_point(order, device):
    points = order + np.cbrt(order) * np.linspace(-25, 25, 101)
    j, y = (evaluated(kind, device, [[order], [order + 1]], points) for kind in (sp.besselj, sp.bessely))
    wronskian = (j[1] * y[0] - j[0] * y[1]) * points * np.pi / 2
    np.testing.assert_allclose(wronskian, 1, rtol=1e-13 * np.cbrt(order))  # the products cancel that much


@pytest.mark.parametrize("name", ["airyai", "airybi"])
@pytest.mark.parametrize("derivative", [0, 1])
def test_airy_functions_keep_their_phase_at_huge_arguments_or_are_nan(name, derivative, device, dtype):
    end = {"float64": 1e22, "float32": 1e10}[dtype]
    points = -np.geomspace(1e3, end, 40).astype(dtype)
    f = alkajit.lambdify(x, getattr(sp, name + "prime" * derivative)(x), device=device)
    expected = exact(lambda point: getattr(mpmath, name)(point, derivative=derivative), points)
    amplitudes = (-points) ** (derivative / 2 - 0.25)
    assert (abs(f(points) - expected) < 20 * np.finfo(dtype).eps * amplitudes).all()
    assert np.isnan(f(np.array([-1.01 * end, np.finfo(dtype).min], dtype))).all()


def _by_debye(order, point):
    """J from two terms of DLMF 10.19.6, where mpmath's own series would never end."""
    leg = mpmath.sqrt(point**2 - order**2)
    phase, ratio = leg - order * mpmath.acos(order / point) - mpmath.pi / 4, order / leg
    second = (3 * ratio + 5 * ratio**3) / (24 * order)
    return mpmath.sqrt(2 / (mpmath.pi * leg)) * (mpmath.cos(phase) + second * mpmath.sin(phase))


def test_a_large_order_costs_the_phase_no_digits(device, dtype):
    huge = {"float64": [1e10, 1e13, 1e17], "float32": [1e5, 1e6, 1e8]}[dtype]
    for order, oracle in [(500, mpmath.besselj), *((order, _by_debye) for order in huge)]:
        points = (order * np.geomspace(1.2, 8 if order == 500 else 1e4, 12)).astype(dtype)
        orders = np.full_like(points, order)
        errors = evaluated(sp.besselj, device, orders, points) - exact(oracle, orders, points)
        assert (abs(errors) < 50 * np.finfo(dtype).eps / np.sqrt(points)).all(), order
    assert np.isnan(evaluated(sp.besselj, device, *np.array([[1e25], [2e25]], dtype)))


def test_a_large_order_costs_the_exponent_no_digits(device, dtype):
    points = np.array([640, 662.75, 690], dtype)
    got = evaluated(sp.besseli, device, np.array(1000, dtype), points)
    expected = [float(mpmath.besseli(1000, point)) for point in points.tolist()]
    np.testing.assert_allclose(got, expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("function", "oracle", "order", "point"),
    [
        (sp.besselj, mpmath.besselj, -2 - 2**-50, 1e-160),  # Y overflows, but its weight is small
        (sp.besseli, mpmath.besseli, -40 - 2**-45, 4e-7),  # and so does K
        (sp.besseli, mpmath.besseli, 0.25, 713.5),  # and the exponential
        (sp.besselj, mpmath.besselj, 0.5 - 2**-54, 5e-324),
        (sp.jn, lambda *_: 1e-300 / 3, 1, 1e-300),  # J underflows
    ],
)
def test_no_intermediate_overflows_or_underflows(function, oracle, order, point, device):
    got = evaluated(function, device, [float(order)], point)
    np.testing.assert_allclose(got, float(oracle(order, point)), rtol=1e-14)


@pytest.mark.parametrize("function", [sp.besselj, sp.bessely, sp.besseli, sp.besselk])
def test_complex_arithmetic_gives_the_values_on_the_cut(function, device):
    orders, points = np.array([[-2.25, -3, 0.5, 2.25, 2.25], [-3, -3, -3, -3, 3]])
    got = alkajit.lambdify([a, x], function(a, x), dtype=complex, device=device)(orders, points)
    oracle = getattr(mpmath, function.__name__)
    np.testing.assert_allclose(got, list(map(complex, map(oracle, orders, points))), rtol=BOUNDS["float64"])


def test_a_spherical_function_of_constants_has_the_sign_of_its_formula():
    for constant in (sp.jn(2, -3), sp.yn(2, -3), sp.hn1(2, -3)):
        assert alkajit.lambdify(x, constant * x)(1.0) == pytest.approx(complex(sp.expand_func(constant)))
