"""A long sum that is the same at every point is shared among threads, with the same bits in any call."""

import math

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import ulps, x, y

j, k, n = sp.symbols("j k n", integer=True)
c = sp.IndexedBase("c")
SIZE = 2**18 + 77


def over_k(term):
    return sp.Sum(term, (k, 0, n - 1))


def entries(dtype):
    return np.random.default_rng(0).uniform(0.5, 2, SIZE).astype(dtype)


def is_shared(f, *values):
    return "in an earlier kernel of shape (8, 256)" in str(f.explain(*values))


def test_lengths_on_both_sides_of_each_threshold(device, dtype):
    f, table = alkajit.lambdify([x, c, n], x / over_k(c[k] ** 2), device=device), entries(dtype)
    xs = np.linspace(1, 2, 5, dtype=dtype)
    for length in 100, 248 * 8 * 20, SIZE, 30001, 100:
        got = f(xs, table, length)
        assert ulps(got, xs.astype(float) / math.fsum(table[:length].astype(float) ** 2)).max() <= 2
        assert f(xs[3:4], table, length) == got[3]
    assert [is_shared(f, xs, table, length) for length in (100, 30001)] == [False, True]


def test_a_call_of_tables_and_scalars_with_sums_that_need_each_other(device, dtype):
    mean, table = over_k(c[k]) / n, entries(dtype)
    exprs = [sp.Sum((c[j] - mean) ** 2, (j, 0, n - 1)), over_k(c[k] * y**k), over_k((-1) ** k * c[k] * k)]
    got = alkajit.lambdify([y, c, n], exprs, device=device)(-0.9999, table, SIZE)
    wide, ks = table.astype(float), np.arange(SIZE)
    terms = (wide - wide.mean()) ** 2, wide * (-0.9999) ** ks, (-1) ** ks * wide * ks
    for found, summed in zip(got, terms, strict=True):
        assert abs(found - math.fsum(summed)) <= 16 * np.finfo(dtype).eps * max(
            abs(found), np.linalg.norm(summed)
        )


def test_nested_sums_and_derivatives(device):
    loop = over_k(sp.Sum(sp.exp(-y * c[j] * c[k]), (j, 0, k)))
    f, table = alkajit.lambdify([y, c, n], loop, device=device).value_and_grad([y]), entries("f8")[:300]
    products = np.outer(table, table)[np.tril_indices(300)]
    expected = math.fsum(np.exp(-products / 2)), math.fsum(-products * np.exp(-products / 2))
    assert ulps(np.array(f(0.5, table, 300)), expected).max() <= 2


def test_integers_stay_exact_and_a_reduction_takes_the_sum(device):
    table = np.random.default_rng(1).integers(-(2**30), 2**30, 30000)
    high, low = divmod(sum(int(entry) ** 2 for entry in table), 2**30)
    f = alkajit.lambdify([x, c, j, n], x * (over_k(c[k] ** 2) - j * 2**30), device=device)
    assert f.sum(np.ones(3), table, high, 30000) == 3 * low
    assert is_shared(f, np.ones(3), table, high, 30000)


def test_a_sum_that_must_keep_its_rounding_is_not_shared(device):
    loop, table = over_k(c[k] * sp.sqrt(k + y)), entries("f8")
    exprs = sp.sqrt(over_k((c[k] - y) ** 2) / n), sp.floor(loop), loop.subs(y, x) - loop
    functions = [alkajit.lambdify([x, y, c, n], expr, device=device) for expr in exprs]
    values = np.full(3, 0.3), 0.3, table, 30000
    assert [is_shared(f, *values) for f in functions] == [True, False, False]
    np.testing.assert_array_equal(functions[2](*values), 0)


def test_nan_and_reversed_bounds(device):
    f, table = alkajit.lambdify([c, j, n], sp.Sum(c[k], (k, j, n)), device=device), entries("f8")
    assert f(table, 40000, 9) == pytest.approx(-math.fsum(table[10:40000]), rel=1e-15)
    table[39999] = math.nan
    assert np.isnan(f(table, 0, 39999))
    assert np.isfinite(f(table, 0, 39998))


def test_a_graph_gives_the_bits_of_separate_calls_at_any_length(device):
    f, g = (alkajit.lambdify([x, c, n], expr, device=device) for expr in (x / over_k(c[k] ** 2), x + 1))
    arrays = [np.linspace(1, 2, 5), entries("f8"), np.zeros(5), np.zeros(5)]
    xs, table, between, out = map(alkajit.to_device, arrays) if device == "cuda" else arrays
    with alkajit.capture() as graph:
        g(f(xs, table, 100, out=between), table, 0, out=out)
    for length in SIZE, 100:
        graph.nodes[0].update(xs, table, length, out=between)
        graph.launch()
        got = between.numpy() if device == "cuda" else between
        np.testing.assert_array_equal(got, f(*arrays[:2], length))
