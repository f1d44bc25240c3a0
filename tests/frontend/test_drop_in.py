"""Programs written for `sympy.lambdify` that are easy to get wrong. A link names a public report."""

import functools
import threading

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit

x, y, z, a, b, h, m, n, r, t, t0 = sp.symbols("x y z a b h m n r t t0")
k = sp.Symbol("k", integer=True)


@pytest.fixture
def lambdify(device):
    return functools.partial(alkajit.lambdify, device=device)


def f32(*values):
    return np.array(values, np.float32)


def f64(*values):
    return np.array(values, np.float64)


def close(got, want, rtol=1e-12):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=rtol)


# Scalars beside a float32 array


def test_compound_interest(lambdify):
    close(lambdify([x, r, n], x * (1 + r / n) ** n)(f32(1e5), 0.05, 31536000), [105127.1096], 1e-6)


def test_student_t(lambdify):
    scale = sp.gamma((n + 1) / 2) / (sp.sqrt(n * sp.pi) * sp.gamma(n / 2))
    density = lambdify([x, n], scale * (1 + x**2 / n) ** (-(n + 1) / 2))
    close(density(f32(0), 100), [0.39794619], 1e-6)
    close(density.value_and_grad([n])(f32(0), 300)[1], [1.1072438e-6], 1e-6)


def test_tunnelling_in_si_units(lambdify):
    f = lambdify([x, m, a, b, h], sp.exp(-x * sp.sqrt(2 * m * (a - b)) / h))
    close(f(f32(1e-10), 9.1e-31, 3.2e-19, 1.6e-19, 1.05e-34), [0.59813855], 1e-6)


def test_close_timestamps(lambdify):
    f = lambdify([x, t, t0], [x + t - t0, x * sp.sqrt(t - t0), sp.Piecewise((x, t > t0), (0, True))])
    close(f(f32(2), 1.7e9 + 36, 1.7e9), [[38], [12], [2]], 1e-6)


def test_parity_of_a_square(lambdify):
    close(lambdify([x, k], x * sp.Mod(k * k, 2))(f32(3), 4097), [3])


# Sums


def test_order_of_three_terms(lambdify):
    close(lambdify([x, y, z], x - y + z)(f64(1.7e9), f64(1.7e9), f64(1e-7)), [1e-7])


def test_difference_of_equal_terms(lambdify):
    close(lambdify([a, b, m], m * a**2 / 2 - m * b**2 / 2)(f64(7800.1), f64(7800.1), 5.97e24), [0])
    close(lambdify([x, y, a, b], x * y - a * b)(f64(0.1), f64(0.3), f64(0.3), f64(0.1)), [0])


def test_long_float32_sum(lambdify):
    close(lambdify([x, n], sp.Sum(x / k, (k, 1, n)))(f32(1), 10**7), [16.69531137], 1e-6)


def test_expanded_legendre(lambdify):
    close(lambdify(x, sp.legendre(50, x))(f64(0.9)), [float(mp.legendre(50, 0.9))], 1e-11)


# Integers and jumps


def test_nanosecond_timestamps(lambdify):
    close(lambdify([t, t0], t - t0)(np.array([1700000000123456789]), np.array([1700000000123456700])), [89])


def test_congruential_step(lambdify):
    close(lambdify(a, sp.Mod(1103515245 * a + 12345, 2**31))(np.array([2**31 - 5])), [924887064], 0)


def test_floor_around_max(lambdify):
    close(lambdify(x, sp.floor(sp.Max(x / 49, 0)))(f64(49)), [1])


# What `modules` asks for


def test_fifty_digits():
    """https://github.com/sympy/sympy/issues/14974"""
    with mp.workdps(50):
        got = alkajit.lambdify(x, x**2 - sp.Rational(7, 3), "mpmath")(mp.mpf(2))
        assert abs(got - mp.mpf(5) / 3) < 1e-45, repr(got)


def test_cmath_root(lambdify):
    close(lambdify(x, sp.sqrt(x), "cmath")(-4.0), 2j)


# Functions


def test_real_part_of_a_cubic_root(lambdify):
    """https://codewithsundeep.com/discussion/solution/55647168: real roots with complex parts."""
    root = next(one for one in sp.solve(y**3 - 7 * y + a, y) if not one.has(sp.I))
    close(lambdify(a, sp.re(root, evaluate=False))(f64(6)), [-3])


@pytest.mark.slow
def test_airy_far_out(lambdify):
    close(lambdify(x, sp.airyai(x))(f64(-1e22)), [float(mp.airyai(-1e22))], 1e-6)


@pytest.mark.slow
def test_threads_leave_mpmath_alone(lambdify):
    before, kinds = mp.mp.prec, [sp.zeta, lambda v: sp.besselk(1, v), sp.gamma, sp.airyai]
    try:
        for turn in range(4):
            exprs = [kinds[i % 4](sp.Rational(7 * (i + 8 * turn) + 22, 7)) * x for i in range(8)]
            threads = [threading.Thread(target=lambdify, args=(x, e)) for e in exprs]
            for step in (threading.Thread.start, threading.Thread.join):
                list(map(step, threads))
            assert mp.mp.prec == before, f"mp.prec went from {before} to {mp.mp.prec}"
    finally:
        mp.mp.prec = before
