"""What the cases of the Bessel functions do not reach: huge orders, the ends of the range, and the cut."""

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit

from .special_cases.case import BOUNDS, a, x


def evaluated(function, device, *values):
    return alkajit.lambdify([a, x], function(a, x), device=device)(*np.array(np.broadcast_arrays(*values)))


@pytest.mark.parametrize("order", [1e3, 1e6, 1e9])
def test_the_wronskian_holds_across_the_turning_point(order, device):
    points = order + np.cbrt(order) * np.linspace(-25, 25, 101)
    j, y = (evaluated(one, device, [[order], [order + 1]], points) for one in (sp.besselj, sp.bessely))
    wronskian = (j[1] * y[0] - j[0] * y[1]) * points * np.pi / 2
    np.testing.assert_allclose(wronskian, 1, rtol=1e-13 * np.cbrt(order))  # the products cancel that much


def test_a_large_order_costs_the_exponent_no_digits(device, dtype):
    points = np.array([640, 662.75, 690], dtype)
    got = evaluated(sp.besseli, device, np.array(1000, dtype), points)
    expected = [float(mpmath.besseli(1000, point)) for point in points.tolist()]
    np.testing.assert_allclose(got, expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("function", "exact", "order", "point"),
    [
        (sp.besselj, mpmath.besselj, -2 - 2**-50, 1e-160),  # Y overflows, but its weight is small
        (sp.besseli, mpmath.besseli, -40 - 2**-45, 4e-7),  # and so does K
        (sp.besseli, mpmath.besseli, 0.25, 713.5),  # and the exponential
        (sp.besselj, mpmath.besselj, 0.5 - 2**-54, 5e-324),
        (sp.jn, lambda *_: 1e-300 / 3, 1, 1e-300),  # J underflows
    ],
)
def test_no_step_leaves_the_range_before_the_result(function, exact, order, point, device):
    got = evaluated(function, device, [float(order)], point)
    np.testing.assert_allclose(got, float(exact(order, point)), rtol=1e-14)


@pytest.mark.parametrize("function", [sp.besselj, sp.bessely, sp.besseli, sp.besselk])
def test_complex_arithmetic_gives_the_values_on_the_cut(function, device):
    orders, points = np.array([[-2.25, -3, 0.5, 2.25, 2.25], [-3, -3, -3, -3, 3]])
    got = alkajit.lambdify([a, x], function(a, x), dtype=complex, device=device)(orders, points)
    exact = getattr(mpmath, function.__name__)
    np.testing.assert_allclose(got, list(map(complex, map(exact, orders, points))), rtol=BOUNDS["float64"])


def test_a_spherical_function_of_constants_has_the_sign_of_its_formula():
    for constant in (sp.jn(2, -3), sp.yn(2, -3), sp.hn1(2, -3)):
        assert alkajit.lambdify(x, constant * x)(1.0) == pytest.approx(complex(sp.expand_func(constant)))
