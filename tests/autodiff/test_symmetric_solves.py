"""Derivatives through a symmetric system, which is solved without pivots where it is positive definite."""

import mpmath as mp
import numpy as np
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from sympy.codegen.matrix_nodes import MatrixSolve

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
