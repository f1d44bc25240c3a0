"""Constant exponents and orders that the kernel's precision does not hold."""

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import exact, exact_expression, ulps, x

R = sp.Rational
EXPONENTS = [
    [R(1, 3)],
    [R(-7, 3)],
    [sp.E],
    [R(1, 3), R(4, 3), R(-2, 3), R(5, 7)],
]  # the last share a logarithm


@pytest.mark.parametrize("math", ["strict", "safe"])
@pytest.mark.parametrize("exponents", EXPONENTS, ids=str)
def test_a_power_keeps_its_digits_over_the_whole_range(exponents, math, device, dtype):
    end = np.finfo(dtype).max ** (0.9 / max(1, *(abs(float(one)) for one in exponents)))
    points, powers = np.geomspace(1 / end, end, 101).astype(dtype), [x**one for one in exponents]
    f = alkajit.lambdify(x, powers, device=device, math=math)
    for got, power in zip(f(points), powers, strict=True):
        assert ulps(got, exact_expression([x], power, points)).max() <= 4, power
    ends = np.array([0, 1, np.inf, -1], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(f(ends), [ends ** float(one) for one in exponents])


@pytest.mark.parametrize("degree", [3, 5])
def test_an_integer_root_that_feeds_a_jump_is_exact(degree, device, dtype):
    roots = np.arange(int(2 ** (np.finfo(dtype).nmant / degree)), dtype=dtype)
    powers, root = (roots.astype(np.int64) ** degree).astype(dtype), x ** R(1, degree)
    f = alkajit.lambdify(x, [sp.floor(root), sp.ceiling(root)], device=device)
    np.testing.assert_array_equal(f(powers), [roots, roots])


TINY = R(1, 10**9)
BESIDE_INTEGER_ORDERS = [
    (sp.besselj, mpmath.besselj, -2 - TINY),
    (sp.bessely, mpmath.bessely, R(-5, 2) + TINY),
    (sp.besseli, mpmath.besseli, R(-2001, 1000)),
    (sp.zeta, mpmath.zeta, 1 + TINY),
    (sp.beta, mpmath.beta, R(-2001, 1000)),
    (sp.lowergamma, lambda a, b: mpmath.gammainc(a, 0, b), -1 + TINY),
]


@pytest.mark.slow
def test_float32_does_not_round_a_constant_order_onto_an_integer(device, assemble):
    points = np.array([0.01, 0.3, 2.5], np.float32)
    exprs = [function(order, x) for function, _, order in BESIDE_INTEGER_ORDERS]
    for got, (_, oracle, order) in zip(
        alkajit.lambdify(x, exprs, device=device)(points), BESIDE_INTEGER_ORDERS, strict=True
    ):
        assert got.dtype == np.float32
        assert ulps(got, exact(oracle, [order] * 3, points)).max() <= 4, oracle
    assemble(alkajit.compile_cuda([*exprs, sp.cbrt(x)], [x], arch="sm_75", dtype="float32").ptx, "sm_75")


@pytest.mark.slow
def test_many_such_orders_share_one_function(device):
    points, orders = np.array([0.01], np.float32), [-n - TINY for n in range(1, 5)] + [R(1, 2)]
    got = alkajit.lambdify(x, [sp.besselj(order, x) for order in orders], device=device)(points)
    assert ulps(np.ravel(got), exact(mpmath.besselj, orders, [points[0]] * 5)).max() <= 4


def test_an_ordinary_order_stays_in_float32():
    ptx = alkajit.compile_cuda(sp.besselj(R(103, 10), x), [x], arch="sm_75", dtype="float32").ptx
    assert "fma.rn.f64" not in ptx
