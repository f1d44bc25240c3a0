"""The order of a sum's terms, differences of equal terms, and long Sums and Products."""

import itertools
import math
import random

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import ulps, x, y, z

a, b, m = sp.symbols("a b m")
k, n = sp.symbols("k n", integer=True)


def wide_columns(count, dtype="float64", points=200):
    """Random columns of widely varying size, whose sums depend on the order and often cancel."""
    rng = np.random.default_rng(count)
    return rng.choice([1e-7, 0.3, 5.0, 1.7e9, 3e17], (count, points)).astype(dtype)


@pytest.mark.parametrize("count", [3, 4, 7, 40])
def test_plain_terms_are_added_as_sympy_prints_them(device, dtype, count):
    rng, symbols = random.Random(count), sp.symbols(f"v:{count}")
    forms = [lambda v: v, lambda v: -v, lambda v: -2 * v, abs, lambda v: -sp.floor(v)]
    exprs = [sum(rng.choice(forms)(v) for v in symbols) + constant for constant in (0, 0, 1, -3)]
    columns = wide_columns(count, dtype)
    got = alkajit.lambdify(symbols, exprs, device=device)(*columns)
    np.testing.assert_array_equal(got, sp.lambdify(symbols, exprs, "numpy")(*columns))


def test_strict_math_adds_any_terms_as_sympy_prints_them(device):
    rng, symbols = random.Random(0), sp.symbols("x y z B t0 t")
    forms = [
        lambda u, v: u * v,
        lambda u, v: u**2,
        lambda u, v: 1 / u,
        lambda u, v: sp.sqrt(u + v),
        lambda u, v: u,
    ]
    terms = (rng.choice([1, -1]) * rng.choice(forms)(*rng.sample(symbols, 2)) for _ in itertools.count())
    exprs = [sum(itertools.islice(terms, 5)) + 1 for _ in range(40)]
    exprs = [
        expr
        for expr in exprs
        if not any(isinstance(term, sp.Mul) and term.args[0] not in (-1, *symbols) for term in expr.args)
    ]
    assert len(exprs) > 20
    columns = wide_columns(len(symbols))
    got = alkajit.lambdify(symbols, exprs, device=device, math="strict")(*columns)
    np.testing.assert_array_equal(got, sp.lambdify(symbols, exprs, "numpy")(*columns))


@pytest.mark.parametrize("is_array", list(itertools.product([False, True], repeat=3)))
def test_no_term_is_lost_wherever_the_scalars_stand(device, dtype, is_array):
    big = float(np.float32(1.7e9))
    values = [
        np.full(3, v, dtype) if flag else v for v, flag in zip((big, big, 2.0**-30), is_array, strict=True)
    ]
    assert np.all(alkajit.lambdify([x, y, z], x - y + z, device=device)(*values) == 2.0**-30)


def test_scalar_terms_are_added_before_they_meet_an_array(device, dtype):
    f = alkajit.lambdify([a, y, z], [a + y - z, a * a + y - z, a + y - 1700000000], device=device)
    column = np.array([1e-7, 3], dtype)
    np.testing.assert_array_equal(f(column, 1.7e9, 1.7e9), [column, column * column, column])
    assert np.isposinf(f(column, math.inf, 1.0)).all()


def test_complex_terms_keep_their_order(device):
    f = alkajit.lambdify([x, y, z], x - y + z, device=device)
    assert f(np.array([1.7e9 + 1j]), np.array([1.7e9 + 1j]), np.array([1e-7])) == 1e-7


SHAPES = [
    lambda u, v: u * v,
    lambda u, v: m * u**2 / 2,
    lambda u, v: u**3 * v / 7,
    lambda u, v: u / v,
    lambda u, v: 5.67e-8 * m * u**4,
    lambda u, v: m * u ** sp.Rational(3, 2),
    lambda u, v: u * v / m,
    lambda u, v: m / u**2,
    lambda u, v: u * sp.sin(v) * sp.exp(-u * v),
    lambda u, v: sp.atan(u),
    lambda u, v: sp.erf(u / v) * u,
    lambda u, v: (u + v) ** 2 * v,
]


@pytest.mark.parametrize("are_scalars", [False, True])
def test_a_difference_of_equal_terms_is_zero(device, dtype, are_scalars):
    differences = [shape(x, y) - shape(a, b) for shape in SHAPES]
    # Other uses of the parts would tempt the optimiser to compute the two terms differently.
    f = alkajit.lambdify([x, y, a, b, m], [differences, [1 / y + x / y**2, x * y * m]], device=device)
    for u, v in np.random.default_rng(0).uniform(0.1, 3, (20, 2, 1)).astype(dtype):
        got, _ = f(u, v, *((u.item(), v.item()) if are_scalars else (u, v)), 5.97e24)
        assert np.ravel(got).tolist() == [0] * len(SHAPES)


def test_a_difference_of_equal_complex_quotients_is_zero(device):
    u, v = np.random.default_rng(2).normal(size=(2, 50, 2)) @ [1, 1j]
    f = alkajit.lambdify([x, y, a, b, m], [x / y - a / b, m / y - m / b, x * y - a * b], device=device)
    assert not np.any(f(u, v, u, v, 2 + 1j))


def test_a_quotient_of_equal_values_is_one(device, dtype):
    column = np.arange(1, 200, dtype=dtype)
    f = alkajit.lambdify([x, y, a], [x / y - 1, 3 - 3 * x**2 / y**2, 1 - x / a, a / y], device=device)
    got = f(column, column, 49.0)
    assert (set(got[0]), set(got[1]), got[2][48]) == ({0}, {0}, 0)


def test_a_plain_term_follows_the_products_before_it(device):
    exprs = [
        a * b - m + z,
        a**2 - b**2 + y + z,
        a * b - m * x + y + z,
        sp.Sum(k * a**2 - k * b**2, (k, 1, 3)),
    ]
    values = np.array([[1.7e9 + 0.1], [1.7e9 + 0.1], [1.7e9 + 0.1], [1.7e9 + 0.1], [2.0**-30], [2.0**-30]])
    f = alkajit.lambdify([a, b, m, x, y, z], exprs, device=device)
    assert np.ravel(f(*values)[1:]).tolist() == [2.0**-29, 2.0**-29, 0]
    assert f(*np.array([[1.7e9], [1], [1.7e9], [0], [0], [1e-7]]))[0] == 1e-7


@pytest.mark.parametrize("factor", [1 - x / k, 1 - k / x, 1 - k**2 / x**2], ids=str)
def test_a_product_with_a_factor_of_zero(device, dtype, factor):
    f = alkajit.lambdify([x, n], [sp.Product(factor, (k, 1, last)) for last in (n, 7)], device=device)
    looped, unrolled = f(np.array([3, 7, 49], dtype), 60)
    assert looped.tolist() + unrolled[:2].tolist() == [0] * 5


def test_factors_are_multiplied_as_sympy_prints_them(device):
    values = np.float32([[1e25], [1e-25], [1e-30]])
    f = alkajit.lambdify([a, x, y], sp.sqrt(a) * a * x * y * sp.sqrt(x), device=device)
    np.testing.assert_allclose(f(*values), 1e-30, rtol=1e-6)


def test_a_difference_stays_in_range(device):
    f = alkajit.lambdify([a, b, m, x, y], a * b * m - a * x * y, device=device)
    np.testing.assert_allclose(f(*np.float32([[1e-25], [2e24], [1e24], [1e24], [1e24]])), 1e23, rtol=1e-6)
    np.testing.assert_allclose(f(1e-25, 2e24, np.float32([1e24]), 1e24, np.float32([1e24])), 1e23, rtol=1e-6)


def test_a_softmax_of_subnormal_terms(device, dtype):
    total, low = sp.exp(x) + sp.exp(y), math.log(np.finfo(dtype).tiny) - 3
    f = alkajit.lambdify([x, y], [sp.exp(x) / total, sp.exp(y) / total], device=device)
    got = f(np.array([round(low)], dtype), np.array([round(low) - 1], dtype))
    np.testing.assert_allclose(np.ravel(got), [1 / (1 + 1 / math.e), 1 / (1 + math.e)], rtol=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "is_hyperbolic"),
    [
        (x, -x, True),
        (x / y, -x / y, True),
        (2.5 * x * y, -2.5 * x * y, True),
        (x - y, y - x, True),
        (x - y, -x - y, False),
        (x / y, -y / x, False),
        (2 * x, 3 * x, False),
    ],
)
def test_quotients_by_a_hyperbolic_function_share_a_reciprocal(first, second, is_hyperbolic):
    exprs = [top / (sp.exp(first) + 3 * sp.exp(second)) for top in (x, y, z)]
    f, columns = alkajit.lambdify([x, y, z], exprs), np.random.default_rng(0).uniform(0.5, 9, (3, 20))
    report = f.explain(*columns)
    assert (report.counts_after["div"] < report.counts_before["div"]) == is_hyperbolic
    np.testing.assert_allclose(f(*columns), sp.lambdify([x, y, z], exprs)(*columns), rtol=1e-13)


def test_cross_products_determinants_and_discriminants_vanish(device, dtype):
    v, w = sp.Matrix(sp.symbols("v:3")), sp.Matrix(sp.symbols("w:3"))
    exprs = [*v.cross(w), v[0] * w[1] - v[1] * w[0] + z, (2 * v[0]) ** 2 - 4 * w[0] * v[0]]
    columns = np.random.default_rng(1).uniform(0.1, 9, (3, 100)).astype(dtype)
    got = alkajit.lambdify([v, w, z], exprs, device=device)(columns, columns, 2.0**-60)
    assert [set(result) for result in got] == [{0}, {0}, {0}, {2.0**-60}, {0}]


LONG = 10**6
LOOPS = {
    sp.Sum(x / k, (k, 1, n)): lambda x: x * mp.harmonic(LONG),
    sp.Sum(x + 1 / k**2, (k, 1, n)): lambda x: x * LONG + mp.zeta(2) - mp.zeta(2, LONG + 1),
    sp.Sum(sp.Sum(x, (m, 1, 1000)), (k, 1, n / 1000)): lambda x: x * LONG,
    sp.Product(1 + x / n, (k, 1, n)): lambda x: (1 + x / LONG) ** LONG,
    sp.Product(1 + x / k, (k, 1, n)): lambda x: mp.binomial(LONG + x, LONG),
    sp.Product(1 - x**2 / k**2, (k, 1, n)): lambda x: (
        mp.binomial(LONG + x, LONG) * mp.binomial(LONG - x, LONG)
    ),
}


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_a_loop_loses_no_digits_to_its_length(device, dtype, loop):
    column = np.array([0.1, 0.3], dtype)
    f = alkajit.lambdify([x, n], loop, device=device)
    value, derivative = f.value_and_grad([x])(column, LONG)
    with mp.workdps(40):
        values = [float(LOOPS[loop](mp.mpf(float(v)))) for v in column]
        derivatives = [float(mp.diff(LOOPS[loop], mp.mpf(float(v)))) for v in column]
    assert ulps(f(column, LONG), values).max() <= 2
    assert ulps(value, values).max() <= 2
    assert ulps(derivative, derivatives).max() <= 8


def test_a_complex_product_loses_no_digits(device, dtype):
    got = alkajit.lambdify([x, n], sp.Product(1 + sp.I * x / n, (k, 1, n)), device=device)(
        np.ones(1, dtype), LONG
    )
    with mp.workdps(40):
        assert abs(got[0] - complex((1 + mp.mpc(0, 1) / LONG) ** LONG)) <= 2 * np.finfo(dtype).eps


def test_loops_that_reach_zero_or_infinity(device, dtype):
    loops = [
        sp.Product(x - k / 10, (k, 1, n)),
        sp.Product(1e30 * x, (k, 1, n)),
        sp.Sum(x / (k - 7), (k, 1, n)),
    ]
    got = alkajit.lambdify([x, n], loops, device=device)(np.ones(1, dtype), 11)
    assert np.ravel(got).tolist() == [0, math.inf, math.inf]
