"""Regrouped complex arithmetic: its values, its range, what it saves, and what it must leave alone."""

import functools
import operator
import random

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from sympy import I

import alkajit
from alkajit.frontend.lowering import complex_steps
from alkajit.runtime.cache import programs
from tests.support import x, y, z

w, u, v = sp.symbols("w u v")


@pytest.fixture
def always(monkeypatch):
    """Regroup even the shortest formula."""
    monkeypatch.setattr(complex_steps, "_MIN_PRODUCTS", 1)


def as_complex(values, dtype):
    return np.array(values, np.result_type(dtype, np.complex64))


def exact(args, exprs, values):
    """The outputs by mpmath, in shape (outputs, points)."""
    f = sp.lambdify(args, exprs, "mpmath", cse=True)
    with mp.workdps(40):
        points = zip(*np.broadcast_arrays(*values), strict=True)
        return np.array([f(*(mp.mpmathify(part.item()) for part in point)) for point in points], complex).T


def squared_modulus(value):
    return sp.Pow(sp.Abs(value, evaluate=False), 2, evaluate=False)


@functools.cache
def resonances(count=4):
    """An intensity in x and the angle y, and its scalars. Its roots are imaginary below their thresholds."""
    scalars, lines = {}, []
    for k in range(count):
        mass, width = sp.symbols(f"m{k} g{k}", positive=True)
        scalars |= {mass: 0.75 + k / 4, width: 0.25}
        phase_space = sp.sqrt(x - 1) / sp.sqrt(mass**2 - 1 + x / 8)
        lines.append(mass * width / (mass**2 - x - I * width * phase_space - I / 8))
    couplings = {(k, m): sp.Symbol(f"c{k}{m}") for k in range(count) for m in (1, 2)}
    scalars |= {c: complex(k - 1.5, 1 / m) for (k, m), c in couplings.items()}
    amplitudes = [
        sp.Add(*(c * lines[k] * sp.exp(I * m * turn * y) * y**m for (k, m), c in couplings.items()))
        for turn in (1, -1, 2)
    ]
    return sp.Add(*map(squared_modulus, amplitudes)), scalars


def test_an_amplitude_takes_one_reciprocal_for_each_resonance(device, dtype):
    intensity, scalars = resonances()
    args, values = [x, y, *scalars], [*np.linspace([0.25, 0.5], [3, 2], 9, dtype=dtype).T, *scalars.values()]
    f = alkajit.lambdify(args, intensity, device=device)
    np.testing.assert_allclose(
        f(*values), exact(args, [intensity], values)[0].real, 100 * np.finfo(dtype).eps
    )
    report = f.explain(*values)
    assert report.counts_after["normal_div"] == 4
    assert report.operations_after < report.operations_before * (0.45 if dtype == "float64" else 0.7)


def test_the_gradient_is_that_of_the_regrouped_amplitude(device):
    intensity, scalars = resonances()
    args, point = [x, y, *scalars], [0.625, 1.25, *scalars.values()]
    wrt = [0, 1, 2, 5, len(args) - 1]
    f = alkajit.lambdify(args, intensity, device=device).value_and_grad([args[at] for at in wrt])
    values = [np.array(point[:1]), np.array(point[1:2]), *point[2:]]
    oracle = sp.lambdify(args, intensity, "mpmath", cse=True)

    def slope(at, direction):
        return mp.diff(lambda t: oracle(*point[:at], point[at] + t * direction, *point[at + 1 :]), 0)

    with mp.workdps(30):
        expected = [slope(at, 1) for at in wrt[:-1]] + [(slope(wrt[-1], 1) - 1j * slope(wrt[-1], 1j)) / 2]
    np.testing.assert_allclose(np.ravel(f(*values)[1:]), np.array(expected, complex), 1e-12)
    report = f.explain(*values)
    assert report.operations_after < 0.45 * report.operations_before


def random_outputs(rng, args):
    pool = list(args)

    def term():
        factors = [rng.choice(pool) ** rng.choice([1, 1, 1, -1, 2]) for _ in range(rng.randint(1, 3))]
        return sp.Mul(rng.choice([1, -1, I, sp.Rational(1, 3)]), *factors)

    for _ in range(5):
        total = sp.Add(*(term() for _ in range(rng.randint(2, 4))))
        function = rng.choice([sp.conjugate, sp.re, sp.Abs, None, None, None])
        pool.append(function(total, evaluate=False) if function else total)
    return pool[-2:]


@pytest.mark.parametrize("seed", range(8))
def test_random_sums_of_products(seed, always, device):
    rng, args = random.Random(seed), [z, w, u, x, y]
    exprs, (real, imaginary) = random_outputs(rng, args), np.random.default_rng(seed).normal(size=(2, 5, 8))
    columns = [*(real + 1j * imaginary)[:3], *real[3:]]
    values = [columns[0], *(rng.choice([column, column[0].item()]) for column in columns[1:])]
    got = np.broadcast_arrays(*alkajit.lambdify(args, exprs, device=device)(*values))
    np.testing.assert_allclose(got, exact(args, exprs, values), 1e-11)


def test_quotients_by_one_divisor_keep_the_whole_range(always, device, dtype):
    info = np.finfo(dtype)
    sizes = [*map(float, [info.smallest_subnormal * 64, info.tiny * 9, info.tiny**0.5, 1, info.max / 2])]
    turns = [0.9375 - 0.875j, -1, 1j + 2**-40]
    points = [(a * (1.25 + 1j), b * turn) for a in sizes for b in sizes for turn in turns]
    a, b = as_complex([*points, (info.max * (0.625 + 0.625j), 0.75 + 0.75j)], dtype).T
    exprs, values = [z / w, u / w], [a, b, a.conj()]
    f = alkajit.lambdify([z, w, u], exprs, device=device)
    assert f.explain(*values).counts_after["normal_div"] == 1
    got, expected = np.array(f(*values)), exact([z, w, u], exprs, values)
    with np.errstate(all="ignore"):
        fits = np.isfinite(as_complex(expected, dtype))
        error = abs(got - expected) / np.maximum(abs(expected * float(info.eps)), info.smallest_subnormal)
    assert error[fits].max() <= 6
    assert not np.isfinite(got[~fits]).any()


def test_an_infinite_divisor_gives_zero_and_a_pole_no_number(always, device, dtype):
    divisors = as_complex([complex(np.inf, 1), complex(2, -np.inf), 0, complex(np.inf, np.nan)], dtype)
    got = alkajit.lambdify([z, w], z / w, device=device)(np.full_like(divisors, 3 + 1j), divisors)
    assert list(got[:2]) == [0, 0]
    assert not np.isfinite(got[2:]).any()
    # A resistor in parallel with a resistor and a capacitor, at frequency 0.
    assert alkajit.lambdify(x, 1 / (0.5 + 1 / (3 + 1 / (I * x))), device=device)(np.zeros(1, dtype)) == 2


def test_what_feeds_a_discontinuity_keeps_its_rounding(always, device):
    divisors = np.random.default_rng(0).integers(2**40, 2**41, 200).astype(complex)
    got, _ = alkajit.lambdify([z, w], [sp.floor(z / w), z * w / (z + w)], device=device)(
        3 * divisors, divisors
    )
    assert (got == 3).all()


def test_a_difference_of_like_terms_is_zero_where_they_are_equal(always, device):
    a, b = np.random.default_rng(0).normal(size=(2, 50, 2)).view(complex)[..., 0]
    shapes = [operator.mul, operator.truediv, lambda p, q: p**3 * q, lambda p, q: (p + 2 * q) / (p * q + 1)]
    exprs = [[shape(z, w) + sign * shape(u, v) for shape in shapes] for sign in (-1, 1)]
    f = alkajit.lambdify([z, w, u, v], exprs, device=device)
    assert not np.any(f(a, b, a, b)[0])
    assert not np.array(f(a, b, a[7].item(), b[7].item())[0])[:, 7].any()


@pytest.mark.parametrize("threshold", [1, 10**6])
def test_a_difference_is_zero_whatever_the_signs_and_order_of_its_factors(threshold, monkeypatch, device):
    monkeypatch.setattr(complex_steps, "_MIN_PRODUCTS", threshold)
    first, last, shared = sp.symbols("a b m")
    a, b = np.random.default_rng(0).normal(size=(2, 50, 2)).view(complex)[..., 0]
    for shape in z * (shared - z), 2 * w / z, shared * z * w, 1 / (shared * z), 1 / ((shared + z) * (z - w)):
        difference = shape - shape.xreplace({z: first, w: last})
        f = alkajit.lambdify([z, w, first, last, shared], difference, device=device)
        assert not f(a, b, a, b, 2 + 0.3j).any(), shape


def test_real_divisors_are_multiplied_before_they_divide(always, device):
    f = alkajit.lambdify([z, x, y], z / (x * y), device=device)
    got = f(np.complex64([1e23 + 2e23j]), np.float32([1e-30]), np.float32([1e30]))
    np.testing.assert_allclose(got, 1e23 + 2e23j, 1e-6)


def test_real_factors_and_reciprocals_keep_the_range_as_written(always, device):
    exprs = [x * z * w, 1 / (z * u), 1 / (u * (z + 1))]
    f = alkajit.lambdify([z, w, u, x], exprs, device=device)
    values = [np.array([value]) for value in (1e200 + 2e200j, 3e-200j + 1e-200, 2.0**-1040 * (1 + 1j), 1e250)]
    np.testing.assert_allclose(f(*values), exact([z, w, u, x], exprs, values), 1e-14)


def test_a_sum_of_exponentials_may_be_a_subnormal_divisor(always, device):
    expr = z / (sp.exp(x) + sp.exp(y)) + z / (sp.exp(w) + sp.exp(u))
    values = [np.array([value]) for value in (1e-300 + 2e-300j, -712 + 1j, -713 + 0.5j, -711.0, -712.5)]
    got = alkajit.lambdify([z, w, u, x, y], expr, device=device)(*values)
    np.testing.assert_allclose(got, exact([z, w, u, x, y], [expr], values)[0], 1e-11)


def test_a_cached_program_is_found_without_regrouping(always, monkeypatch):
    monkeypatch.setattr(programs, "MIN_CACHED_NODES", 0)
    expr, values = z * w / (z + 5 * w), np.array([[1 + 2j], [3 - 1j]])
    alkajit.lambdify([z, w], expr)(*values)
    monkeypatch.setattr(programs, "with_complex_values_regrouped", None)
    np.testing.assert_allclose(alkajit.lambdify([z, w], expr)(*values), (5 + 5j) / (16 - 3j), 1e-15)


def test_the_flat_kernel_is_regrouped():
    intensity, scalars = resonances()
    assert "rcp.approx" in alkajit.compile_cuda(intensity, [x, y, *scalars], arch="sm_90").ptx


def test_a_value_may_be_used_before_it_is_seen_as_a_product(always, device):
    first = sp.Trace(sp.MatMul(sp.Matrix([[z]]), sp.Matrix([[w]]), evaluate=False))
    values = [np.array([value]) for value in (1 + 2j, 3 - 1j, 0.5j + 2)]
    got = alkajit.lambdify([z, w, u], [first * u + u * z, z * w], device=device)(*values)
    np.testing.assert_allclose(got, exact([z, w, u], [z * w * u + u * z, z * w], values), 1e-15)
