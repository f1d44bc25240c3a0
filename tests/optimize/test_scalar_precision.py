"""Beside float32 arrays, work on scalars is float64 and is rounded once."""

import math

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import exact_expression, ulps, x, y, z

a, b, c = sp.symbols("a b c")
k = sp.Symbol("k", integer=True)
NOW = 1.7e9
COLUMN = np.array([0.5, 1, 3], np.float32)
CASES = {
    "a power": (x * (1 + a / b) ** b, 0.05, 31536000, 1),
    "a base near 1": ((1 + a / b) ** (b * x), 0.05, 31536000, 1),
    "a constant base near 1": (sp.Float(1.000001) ** (a * x), 10**6, 1, 1),
    "gamma functions": (x * sp.gamma((a + 1) / 2) / sp.gamma(a / 2), 100, 1, 1),
    "a binomial weight": (x * sp.binomial(a, b) * c**b * (1 - c) ** (a - b), 1000, 300, 0.3),
    "a Bessel function": (x * sp.besselj(0, a), 1e9 + 0.5, 1, 1),
    "a phase": (x * sp.sin(a * b), 2 * math.pi * 50, NOW / 1000 + 0.001, 1),
    "SI units": (x * sp.sqrt(2 * a * b) / c, 9.1e-31, 1.6e-19, 1.05e-34),
    "a product below float32": (sp.log(x * a * b), 9.1e-31, 1.6e-29, 1),
    "a scalar above float32": (sp.sqrt(x * a), 1e50, 1, 1),
    "a constant below float32": (sp.Float(1.1e-68) * x / a, 9.1e-61, 1, 1),
    "a root of a difference": (x * sp.sqrt(a - b), NOW + 36, NOW, 1),
    "a sum under a root": (sp.sqrt(x + a - b), NOW + 36, NOW, 1),
    "scalar terms apart": (a + sp.sin(x) - sp.Abs(b), NOW + 36, NOW, 1),
    "a sum under a floor": (x * sp.floor(x + a - sp.Abs(b)), NOW + 36, NOW, 1),
    "a condition": (sp.Piecewise((x, a > b), (-x, True)), NOW + 1, NOW, 1),
    "a condition with an array": (sp.Piecewise((x, x + a > b), (-x, True)), NOW, NOW + 2, 1),
    "a choice of scalars": (x * (sp.Piecewise((a, x > 0.75), (b, True)) - c), NOW + 36, NOW + 7, NOW),
    "an order near an integer": (sp.besselj(a, x / 128), -2 - 1e-9, 1, 1),
    "a computed order beside a pole": (sp.beta(a - b, x + 2.25), -1.001, 1, 1),
    "a remainder": (x * sp.Mod(a, b), NOW + 36.5, 60, 1),
    "a floor": (x * (sp.floor(a / b) - c), NOW + 36, 10, NOW / 10),
    "a loop of scalars": (x * sp.Sum(sp.sin(a + k), (k, 1, b)), NOW, 100, 1),
    "a loop out of range": (x * sp.Product(k, (k, 1, a)) / sp.Product(k, (k, 1, b)), 60, 58, 1),
    "weights in a loop": (sp.Sum(x * a**k / sp.factorial(k), (k, 0, b)), 50.0, 150, 1),
    "a counter past float32": (sp.Sum(x * (k - a), (k, a, b)), 10**9, 10**9 + 100, 1),
}


def in_mpmath(expr, *scalars):
    """Evaluate the expression in mpmath, with integer bounds in its loops."""
    numbers = {symbol: sp.Rational(value) for symbol, value in zip((a, b, c), scalars, strict=True)}
    bounded = expr.replace(
        lambda sub: isinstance(sub, sp.Sum | sp.Product), lambda loop: loop.xreplace(numbers).doit(deep=False)
    )
    return exact_expression([x, a, b, c], bounded, COLUMN, *([value] * len(COLUMN) for value in scalars))


@pytest.mark.parametrize("name", CASES)
def test_values(device, name):
    expr, *scalars = CASES[name]
    got = alkajit.lambdify([x, a, b, c], expr, device=device)(COLUMN, *scalars)
    assert got.dtype == np.float32
    assert ulps(got, in_mpmath(expr, *scalars)).max() <= 3


@pytest.mark.parametrize("math_mode", ["strict", "fast"])
@pytest.mark.parametrize("name", ["a power", "gamma functions", "SI units", "a condition"])
def test_every_math_mode(device, name, math_mode):
    expr, *scalars = CASES[name]
    got = alkajit.lambdify([x, a, b, c], expr, device=device, math=math_mode)(COLUMN, *scalars)
    assert ulps(got, in_mpmath(expr, *scalars)).max() <= 5


@pytest.mark.parametrize(
    "name", ["a power", "gamma functions", "a root of a difference", "a sum under a root"]
)
def test_gradients_and_their_sums(device, name):
    expr, *scalars = CASES[name]
    f = alkajit.lambdify([x, a, b, c], expr, device=device).value_and_grad([x, a])
    wanted = [in_mpmath(expr.diff(symbol), *scalars) for symbol in (x, a)]
    np.testing.assert_allclose(f(COLUMN, *scalars)[1:], wanted, rtol=1e-5)
    np.testing.assert_allclose(f.sum(COLUMN, *scalars)[1:], np.sum(wanted, axis=1), rtol=1e-5)


STUDENT = sp.gamma((a + 1) / 2) / (sp.sqrt(a * sp.pi) * sp.gamma(a / 2))


@pytest.mark.parametrize(
    "expr",
    [
        STUDENT * (1 + (x / 10**4) ** 2 / a) ** (-(a + 1) / 2),
        STUDENT * sp.exp(-x),
        (STUDENT * sp.sin(x) + x) ** 2,
        sp.cos(x * sp.sqrt(a**2 + b) / (a + c)),
        sp.Piecewise((x * STUDENT, x < 2), (x**2 * sp.tanh(a / 50), True)),
        x * sp.log(sp.sqrt(a + b) - sp.sqrt(a)) + x * sp.log(a) / 2,
    ],
    ids=range(6),
)
@pytest.mark.parametrize("value", [60.0, 300.0])
def test_the_terms_of_a_derivative_cancel_in_float64(device, expr, value):
    _, got = alkajit.lambdify([x, a, b, c], expr, device=device).value_and_grad([a])(COLUMN, value, 1.0, 0.01)
    np.testing.assert_allclose(got, in_mpmath(expr.diff(a), value, 1.0, 0.01), rtol=3e-6)


def value_beside_gradient(expr, device, columns, scalar):
    """Return the value from `value_and_grad`, whose like terms are collected as the gradient's are."""
    f = alkajit.lambdify([x, y, z, a], expr, device=device).value_and_grad([x])
    return f(*np.float32(columns)[:, None], scalar)[0]


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("other", [sp.exp, sp.tan])
def test_collected_terms_keep_their_range_and_may_vanish(device, other, value):
    shared = sp.UnevaluatedExpr(x / z) * sp.UnevaluatedExpr(y / z)
    got = value_beside_gradient(shared * sp.sin(a) + shared * other(a), device, [2e30, 3e30, 1e30], value)
    np.testing.assert_allclose(got, 6 * float(sp.sin(value) + other(value)), rtol=1e-6)


@pytest.mark.parametrize("value", [75.0, -75.0])
def test_a_collected_term_may_underflow(device, value):
    got = value_beside_gradient(x * y * sp.exp(a) + x * y * sp.exp(-a), device, [2.0**-30] * 3, value)
    np.testing.assert_allclose(got, 2.0**-60 * math.exp(75), rtol=1e-6)


def test_collecting_leaves_the_other_terms_their_order(device):
    expr = sp.exp(a) * (x - y + z * sp.sin(a)) + z * sp.cos(a)
    got = value_beside_gradient(expr, device, [1e9, 1e9, 1], 1.0)
    np.testing.assert_allclose(got, math.e * math.sin(1) + math.cos(1), rtol=1e-6)


@pytest.mark.parametrize("name", ["a power", "SI units", "a sum under a root", "a condition", "a remainder"])
def test_a_scalar_in_an_array_of_float64(device, name):
    expr, *scalars = CASES[name]
    table = sp.IndexedBase("table")
    entries = expr.xreplace({a: table[0], b: table[1], c: table[2]})
    got = alkajit.lambdify([x, table], entries, device=device, dtype="float32")(COLUMN, np.array(scalars))
    assert ulps(got, in_mpmath(expr, *scalars)).max() <= 3


def test_a_scalar_in_an_array_of_integers(device):
    table = sp.IndexedBase("table")
    f = alkajit.lambdify([x, table], x * (table[0] - table[1]), device=device, dtype="float32")
    np.testing.assert_array_equal(f(COLUMN, np.array([2**62 + 89, 2**62])), 89 * COLUMN, strict=True)


def test_numpy_scalars_alone_give_float32_that_is_rounded_once(device):
    got = alkajit.lambdify([a, b], (1 + a / b) ** b, device=device)(np.float32(0.5), np.float32(2**25))
    assert got.dtype == np.float32
    assert got == np.float32(float((1 + mp.mpf(2) ** -26) ** 2**25))


GUARDED = [
    sp.Piecewise((sp.sqrt(x + a - b), x + a - b >= 0), (0, True)),
    sp.Piecewise((1, sp.Eq(x - a, 0)), (sp.sin(x - a) / (x - a), True)),
    sp.Piecewise((sp.log(x - a), x - a > 0), (0, True)),
    sp.log(sp.Abs(x - a) + c) + sp.sqrt(x - a + c).subs(x, sp.Max(x, a)),
]


def test_a_guard_agrees_with_what_it_guards(device):
    f = alkajit.lambdify([x, a, b, c], GUARDED, device=device)
    for first, second in np.random.default_rng(0).uniform(0, 9, (50, 2)).tolist():
        edges = np.float32([second - first, first])
        column = np.ravel([edges, np.nextafter(edges, np.float32(-9)), np.nextafter(edges, np.float32(9))])
        assert np.isfinite(f(column, first, second, 1e-12)).all(axis=1).tolist() == [True] * len(GUARDED)
    assert alkajit.lambdify([x, a, b], x + a >= b, device=device)(np.float32([math.inf]), 1.0, math.inf)


def test_a_tiny_divisor_is_not_inverted(device):
    f = alkajit.lambdify([x, a, b, c], sp.atan(c) + b / (2 * a * x), device=device)
    np.testing.assert_allclose(
        f(np.float32([1.5e-6]), 6.6e-34, np.float32([4e-8]), 0.3), 2.0202e31, rtol=1e-4
    )


def test_a_tiny_divisor_is_not_inverted_in_a_difference(device):
    y, tiny = sp.Symbol("y"), np.float32([2.0**-110])
    f = alkajit.lambdify([x, y, a, b], a * b - x / (a * y), device=device)
    assert f(tiny, tiny, 2.0**-30, 2.0**40) == 2**10 - 2**30


def test_a_scalar_equals_its_rounded_value(device):
    f = alkajit.lambdify([x, a], [sp.sign(x - a), sp.Heaviside(x - a)], device=device)
    for value in (0.1, 0.7):
        assert np.ravel(f(np.float32([value]), value)).tolist() == [0, 0.5]
