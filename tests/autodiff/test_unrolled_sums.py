"""Sums of fixed length over a table that is differentiated by keep their sparsity, and take linear work."""

import numpy as np
import pytest
import scipy.optimize
import sympy as sp

import alkajit
from alkajit.ir import Op

i, j, n = sp.symbols("i j n", integer=True)
SIZE = 80
X, DATA = sp.IndexedBase("X", shape=(SIZE,)), sp.IndexedBase("data")
ROSENBROCK = sp.Sum(100 * (X[i + 1] - X[i] ** 2) ** 2 + (1 - X[i]) ** 2, (i, 0, SIZE - 2))
POINT = np.random.default_rng(0).uniform(0.5, 1.5, SIZE)


def loop_count(f):
    return len(f._function.dispatcher.specialization(frozenset()).routine.program.positions(Op.LOOP))


def test_the_hessian_of_a_sum_over_neighbours_is_banded(device):
    f = alkajit.lambdify([X], ROSENBROCK, device=device)
    h, expected = f.hessian([X], sparse=True), scipy.optimize.rosen_hess(POINT)
    np.testing.assert_array_equal([h.rows, h.columns], np.nonzero(expected))
    np.testing.assert_allclose(h(POINT), expected[h.rows, h.columns], 1e-13)


def test_its_gradient_has_no_loop(device):
    g = alkajit.lambdify([X], ROSENBROCK, device=device).value_and_grad([X])
    value, gradient = g(POINT)
    assert loop_count(g) == 0
    assert value == pytest.approx(scipy.optimize.rosen(POINT), 1e-14)
    np.testing.assert_allclose(gradient, scipy.optimize.rosen_der(POINT), 1e-12)


def test_a_triangular_nest_with_a_periodic_index_is_unrolled():
    size = 36
    table = sp.IndexedBase("T", shape=(size,))
    total = sp.Sum(table[i] * table[sp.Mod(j - 1, size)], (j, i, size - 1), (i, 0, size - 1))
    expected = np.zeros((size, size))
    for first, second in zip(*np.triu_indices(size), strict=True):
        expected[first, (second - 1) % size] += 1
    h = alkajit.lambdify([table], total).hessian([table])
    assert loop_count(h) == 0
    np.testing.assert_array_equal(h(POINT[:size]), expected + expected.T)


def test_the_loop_over_the_data_stays():
    total = sp.Sum(sp.sin(sp.Sum(DATA[i, j] * X[j], (j, 0, SIZE - 1))), (i, 0, n - 1))
    g, data = (
        alkajit.lambdify([X, DATA, n], total).jacobian([X]),
        np.sin(np.arange(5.0 * SIZE)).reshape(5, -1),
    )
    assert loop_count(g) == 1
    np.testing.assert_allclose(g(POINT, data, 5)[0], np.cos(data @ POINT) @ data, 1e-12)


def test_a_sum_far_longer_than_its_table_stays_a_loop():
    table = sp.IndexedBase("T", shape=(3,))
    h = alkajit.lambdify([table], sp.Sum(table[sp.Mod(i, 3)] ** 2, (i, 1, 30_000))).hessian([table])
    assert loop_count(h) == 1
    np.testing.assert_array_equal(h(POINT[:3]), 20_000 * np.eye(3))
