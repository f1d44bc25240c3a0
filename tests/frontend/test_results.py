"""Containers, matrices and matrix expressions as results."""

import itertools
import tracemalloc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.matrices import expressions as mx
from sympy.matrices.expressions.matexpr import MatrixElement

import alkajit
from alkajit import compile_cuda, lambdify
from alkajit.arrays.device_array import unwrap
from tests.support import x, y

i, j = sp.symbols("i j", integer=True)
M, N, v = sp.MatrixSymbol("M", 3, 3), sp.MatrixSymbol("N", 3, 2), sp.MatrixSymbol("v", 3, 1)
inv = np.linalg.inv


def sample(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def test_containers_nest_and_every_entry_has_the_batch_shape(device):
    Pair = namedtuple("Pair", "first second")
    expr = {"a": [x, (1, sp.Tuple(y))], y: Pair(sp.Matrix([[x, 0]]), x > 1), "none": []}
    got = lambdify([x, y], expr, device=device)([1, 2], 5)
    assert list(got) == ["a", y, "none"]
    assert got["none"] == []
    first, (one, last) = got["a"]
    assert [type(part) for part in (got["a"], got["a"][1], last, got[y])] == [list, tuple, tuple, Pair]
    assert_array_equal([first, one, last[0]], [[1, 2], [1, 1], [5, 5]])
    assert_array_equal(got[y].first, np.array([[[1.0, 2], [0, 0]]]), strict=True)
    assert_array_equal(got[y].second, np.array([False, True]), strict=True)


@pytest.mark.parametrize(
    "kind",
    [sp.Matrix, sp.ImmutableMatrix, sp.SparseMatrix, sp.Array, sp.MutableSparseNDimArray, np.array],
    ids=lambda kind: kind.__name__,
)
def test_an_explicit_matrix_is_one_dense_array(kind, device):
    f = lambdify([x, y], kind([[x, 0, 2], [0, x * y, y]]), device=device)
    assert_array_equal(f(3, 5), np.array([[3.0, 0, 2], [0, 15, 5]]), strict=True)
    a, b = np.broadcast_arrays(sample(4, 1), sample(5))
    assert_array_equal(f(a[:, :1], b[0]), np.array([[a, 0 * a, 0 * a + 2], [0 * a, a * b, b]]), strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (2,), (0, 3), (2, 1, 3)], ids=str)
def test_arrays_of_any_rank(shape, device):
    numbers = np.arange(np.prod(shape), dtype=float).reshape(shape)
    expr = sp.Array([x + int(number) for number in numbers.flat], shape)
    assert_array_equal(lambdify(x, expr, device=device)([1, 9]), numbers[..., None] + [1, 9], strict=True)


def test_an_array_of_conditions_is_boolean(device):
    got = lambdify(x, sp.Array([x > 1, x < 3, True]), device=device)([0, 4])
    assert_array_equal(got, np.array([[False, True], [True, False], [True, True]]), strict=True)


def test_the_zeros_of_sparse_complex_and_boolean_results(device, dtype):
    matrix = sp.SparseMatrix(20, 30, {(3, 4): sp.I * x, (19, 29): x, (0, 0): 2})
    flags = np.full(300, sp.false, object)
    flags[7] = x > 1
    values = np.arange(37, dtype=dtype)
    got, got_flags = lambdify(x, [matrix, flags], device=device)(values)
    expected = np.zeros((20, 30, 37), complex)
    expected[3, 4], expected[19, 29], expected[0, 0] = 1j * values, values, 2
    assert np.array_equal(got, expected)
    assert np.array_equal(got_flags, np.outer(np.arange(300) == 7, values > 1))


def test_a_large_sparse_matrix(device):
    matrix = sp.SparseMatrix(60, 61, {(row, row + 1): x + row for row in range(60)})
    assert_array_equal(lambdify(x, matrix, device=device)(1), np.diag(np.arange(1, 61), 1)[:60])


ALGEBRA = [
    (x * M * N - N / x, lambda m, n, u: 2 * m @ n - n / 2),
    (M.T + sp.Identity(3) + sp.OneMatrix(3, 3), lambda m, n, u: m.T + np.eye(3) + 1),
    (sp.Trace(N * N.T) * sp.Determinant(M), lambda m, n, u: np.trace(n @ n.T) * np.linalg.det(m)),
    (M**5 + M**-2, lambda m, n, u: np.linalg.matrix_power(m, 5) + inv(m @ m)),
    (v.T * M.I * N, lambda m, n, u: u.T @ inv(m) @ n),
    (MatrixSolve(M, v), lambda m, n, u: inv(m) @ u),
    (sp.Matrix([[x, 1, 0]]) * M, lambda m, n, u: [[2, 1, 0]] @ m),
    (N.adjoint() * M.conjugate(), lambda m, n, u: n.conj().T @ m.conj()),
    (mx.HadamardProduct(M, M.T) + mx.HadamardPower(M, 2), lambda m, n, u: m * m.T + m * m),
    (mx.KroneckerProduct(N, v), lambda m, n, u: np.kron(n, u)),
    (mx.DotProduct(v, M * v), lambda m, n, u: (u.T @ m @ u)[0, 0]),
    (M[1:, :2].applyfunc(sp.exp), lambda m, n, u: np.exp(m[1:, :2])),
    (sp.BlockMatrix([[N, v]]), lambda m, n, u: np.hstack([n, u])),
    (mx.DiagMatrix(v) * mx.DiagonalOf(M), lambda m, n, u: u * np.diag(m)[:, None]),
    (sp.FunctionMatrix(2, 2, sp.Lambda((i, j), x * M[j, i])), lambda m, n, u: 2 * m[:2, :2].T),
    (MatrixElement(M.I, -1, 0), lambda m, n, u: inv(m)[-1, 0]),
    ((v.T * M * v).diff(v), lambda m, n, u: (m + m.T) @ u),
    (sp.Sum(i * M, (i, 1, 100)), lambda m, n, u: 5050 * m),
]


@pytest.mark.parametrize("unit", [0, 1j], ids=["real", "complex"])
def test_matrix_algebra(unit, device):
    values = [
        sample(*s.shape, 5, seed=n) + unit * sample(*s.shape, 5, seed=9) for n, s in enumerate((M, N, v))
    ]
    results = lambdify([M, N, v, x], [expr for expr, _ in ALGEBRA], device=device)(*values, 2)
    for got, (expr, reference) in zip(results, ALGEBRA, strict=True):
        expected = np.stack([reference(*(value[..., point] for value in values)) for point in range(5)], -1)
        assert got.shape == expected.shape, expr
        assert_allclose(got, expected, rtol=1e-10, err_msg=str(expr))


def test_each_point_picks_its_own_pivots(device, dtype):
    # Without a swap, each of the tiny entries would be a pivot that ruins the result.
    base = np.array([[1e-20, 2, 1], [0, 1e-20, 3], [4, 1, 1]])
    stack = np.array([base[list(order)] for order in itertools.permutations(range(3))])
    f = lambdify([M, v], [M.I, sp.Determinant(M), M.I * v], device=device)
    inverse, determinant, solution = f(np.moveaxis(stack, 0, -1).astype(dtype), np.array([1, 2, 3], dtype))
    tolerance = 20 * np.finfo(dtype).eps
    assert inverse.dtype == dtype
    assert_allclose(np.moveaxis(inverse, -1, 0), inv(stack), atol=tolerance)
    assert_allclose(determinant, np.linalg.det(stack), rtol=tolerance)
    assert_allclose(solution[:, 0].T, inv(stack) @ [1, 2, 3], atol=tolerance)


def test_a_constant_zero_where_the_first_pivot_would_be(device):
    matrix = sp.ImmutableMatrix([[0, x], [y, 1]])
    inverse, determinant = lambdify([x, y], [sp.Inverse(matrix), sp.Determinant(matrix)], device=device)(2, 4)
    assert_array_equal(inverse, [[-0.125, 0.25], [0.5, 0]])
    assert determinant == -8


def test_a_singular_matrix_spoils_only_its_own_point(device):
    stack = np.stack([np.zeros((3, 3)), [[1, 2, 4], [2, 4, 8], [0, 1, 1]], 2 * np.eye(3)], -1)
    determinant, inverse = lambdify([M], [sp.Determinant(M), M.I], device=device)(stack)
    assert_array_equal(determinant, [0, 0, 8])
    assert np.isfinite(inverse).all(axis=(0, 1)).tolist() == [False, False, True]


def test_batch_axes_follow_a_matrixs_own_and_broadcast(device):
    matrices, scales = sample(3, 3, 4, 1), sample(5)
    got = lambdify([M, v, x], x * M * v, device=device)(matrices, [1, 2, 3], scales)
    assert got.shape == (3, 1, 4, 5)
    assert_allclose(got[:, 0], np.einsum("ijab,j->iab", matrices, [1, 2, 3]) * scales, rtol=1e-13)


def test_the_flat_kernel_takes_conditions_sums_and_matrices(assemble):
    kernel = compile_cuda([sp.Matrix([[x, 1]]), x > y, sp.Sum(x**i, (i, 0, y))], [x, y], arch="sm_90")
    assert (kernel.n_inputs, kernel.n_outputs) == (2, 4)
    assemble(kernel.ptx, "sm_90")


@pytest.mark.gpu
def test_the_flat_kernels_results():
    columns = np.array([[2.0, 3, 1], [3, 1, 0]])
    listed = compile_cuda([x > y, sp.Sum(x * i, (i, 0, y))], [x, y]).call_batch(columns)
    assert_array_equal(listed, [[0, 1, 1], [12, 3, 0]])
    matrix = compile_cuda(sp.Matrix([[x, 1], [0, y]]), [x, y]).call_batch(columns)
    assert_array_equal(matrix, [[columns[0], [1] * 3], [[0] * 3, columns[1]]])


@pytest.mark.gpu
@pytest.mark.parametrize("unit", [0, 1j], ids=["real", "complex"])
def test_device_arrays_give_matrices_and_booleans_on_the_device(unit):
    matrices, vector = sample(3, 3, 7) + unit * sample(3, 3, 7, seed=1), sample(3)
    f = lambdify([M, v], [M * v, sp.re(M[0, 1]) > 0])
    product, is_positive = f(alkajit.to_device(matrices), alkajit.to_device(vector))
    assert_allclose(product.numpy(), np.einsum("ijn,j->in", matrices, vector)[:, None], rtol=1e-12)
    assert_array_equal(is_positive.numpy(), matrices[0, 1].real > 0, strict=True)


def test_keeping_one_large_result_frees_the_others(device):
    f, points = lambdify(x, [k * x for k in range(1, 9)], device=device), np.arange(10.0**6)
    f(points)
    tracemalloc.start()
    try:
        kept = f(points)[2]
        held, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.5 * points.nbytes < most / 5
    assert_array_equal(kept, 3 * points)


def test_large_results_start_at_different_places_in_a_page():
    """Otherwise their stores would compete for one set of the cache."""
    array = np.arange(2.0**20)
    results = lambdify(x, [x > 5, x, -x, x * x, 2 * x])(array)
    assert len({result.ctypes.data % 4096 for result in results}) == 5
    assert all(result.ctypes.data % 64 == 0 for result in results)
    for result, expected in zip(results, [array > 5, array, -array, array**2, 2 * array], strict=True):
        assert_array_equal(result, expected)


@pytest.mark.gpu
def test_keeping_one_large_device_array_frees_the_others():
    points = np.arange(2.0**23 + 1)
    results = lambdify(x, [x > 1, x > 2, 2 * x, 3 * x])(alkajit.to_device(points))
    for number, expected in enumerate([points > 1, points > 2, 2 * points, 3 * points]):
        assert_array_equal(results[number].numpy(), expected)
    memories = [weakref.ref(unwrap(result).memory) for result in results]
    del results[:-1]
    assert [memory() is not None for memory in memories] == [False, False, False, True]
