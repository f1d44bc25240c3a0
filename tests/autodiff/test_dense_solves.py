"""Derivatives through dense systems: ill-conditioned ones, and definite ones, which need no pivots."""

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.matrices.expressions.matexpr import MatrixElement

import alkajit
from tests.support import x, y

SIZE = 5
# Definite, indefinite, with a first pivot of 0, with one that would lose every digit, and negative definite.
POINTS = np.array([[3.0, 0.5], [0.25, 1.5], [0.0, 2.0], [1e-18, 1.0], [-9.0, 0.5]])


def system(x, y):
    def entry(i, j):
        return x + i / 4 * y * y if i == j else y / (i + j)

    return [[entry(i, j) for j in range(SIZE)] for i in range(SIZE)], [x * y + i for i in range(SIZE)]


def exact(unknown, orders):
    def solution(*point):
        return mp.lu_solve(*map(mp.matrix, system(*point)))[unknown]

    with mp.workdps(40):
        return [float(mp.diff(solution, tuple(map(mp.mpf, point)), orders)) for point in POINTS]


def test_each_point_pivots_only_if_it_must(device):
    solve = MatrixSolve(*map(sp.ImmutableMatrix, system(x, y)))
    jacobian = alkajit.lambdify([x, y], solve, device=device).jacobian([x, y])
    got = jacobian(*POINTS.T)
    assert_allclose(got, [[exact(n, orders) for orders in ((1, 0), (0, 1))] for n in range(SIZE)], 1e-11)
    assert_array_equal(jacobian(*POINTS[[0, 0]].T), got[..., [0, 0]])  # where no lane pivots
    second = jacobian.jacobian([y])(*POINTS.T)[-2:, 0]
    assert_allclose(second, [exact(SIZE - 1, orders) for orders in ((1, 1), (0, 2))], 1e-10)


@pytest.mark.auto_tier
@pytest.mark.parametrize("kind", ["definite", "indefinite", "unsymmetric"])
def test_errors_grow_with_the_condition_number_and_not_with_its_square(device, kind):
    condition, rng = 1e10, np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(2, 20, SIZE, SIZE)))[0]
    spectrum = np.geomspace(1, 1 / condition, SIZE) * (1 if kind == "definite" else -1) ** np.arange(SIZE)
    matrices = left * spectrum @ (right if kind == "unsymmetric" else left).transpose(0, 2, 1)
    a, b = sp.MatrixSymbol("a", SIZE, SIZE), sp.MatrixSymbol("b", SIZE, 1)
    matrix = sp.ImmutableMatrix(
        SIZE, SIZE, lambda *at: x * a[at if kind == "unsymmetric" else (*sorted(at),)]
    )
    # The solution is `unknowns / x`.
    unknowns = rng.normal(size=(20, SIZE, 1))
    values = np.moveaxis(matrices, 0, -1), np.moveaxis(matrices @ unknowns, 0, -1), np.ones(20)
    solve, expected = MatrixSolve(matrix, b), unknowns[..., 0].T
    jacobian = alkajit.lambdify([a, b, x], solve, device=device).jacobian([x])
    hessian = alkajit.lambdify([a, b, x], MatrixElement(solve, 0, 0), device=device).hessian([b, x])
    bound = 20 * condition * np.finfo(float).eps
    assert_allclose(jacobian(*values)[:, 0], -expected, 0, bound)
    assert_allclose(jacobian.jacobian([x])(*values)[:, 0], 2 * expected, 0, 2 * bound)
    assert_allclose(hessian(*values)[-1, -1], 2 * expected[0], 0, 2 * bound)


@pytest.mark.auto_tier
def test_the_units_of_the_unknowns_do_not_decide_the_pivots(device):
    matrix, units = np.random.default_rng(1).normal(size=(SIZE, SIZE)), np.array([1e14, 1, 1, 1, 1])
    matrix[0, 0] = 1e-12
    a, b = sp.MatrixSymbol("a", SIZE, SIZE), sp.MatrixSymbol("b", SIZE, 1)
    jacobian = alkajit.lambdify([a, b], MatrixSolve(a, b), device=device).jacobian([b])
    got = jacobian(matrix * units, np.ones(SIZE)) * units[:, None]
    assert_allclose(got, np.linalg.inv(matrix), 0, 1e-12)
