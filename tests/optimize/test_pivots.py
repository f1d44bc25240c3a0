"""A linear solve's elimination is reassociated, and a determinant's is not."""

import numpy as np
import sympy as sp

import alkajit

A, b = sp.MatrixSymbol("A", 5, 5), sp.MatrixSymbol("b", 5, 1)


def test_a_solve_shares_each_pivots_reciprocal_and_stays_backward_stable(device, dtype):
    rng = np.random.default_rng(0)
    matrices, sides = rng.normal(size=(5, 5, 200)).astype(dtype), rng.normal(size=(5, 1, 200)).astype(dtype)
    f = alkajit.lambdify([A, b], A.I * b, device=device)
    solutions = f(matrices, sides).astype(np.longdouble)
    residuals = np.einsum("ijp,jkp->ikp", matrices, solutions) - sides
    scales = abs(matrices).sum(1).max(0) * abs(solutions).max((0, 1))
    assert (abs(residuals) <= 2 * np.finfo(dtype).eps * scales).all()
    assert f.explain(matrices, sides).counts_after["div"] < 2 * 5


def test_a_determinant_with_two_equal_rows_is_exactly_zero(device, dtype):
    matrices = np.random.default_rng(1).integers(1, 50, (5, 5, 200)).astype(dtype)
    matrices[3] = matrices[1]
    assert not alkajit.lambdify([A], sp.Determinant(A), device=device)(matrices).any()
