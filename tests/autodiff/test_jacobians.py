"""The values of `jacobian` and `hessian`, against mpmath. `--rounds` lengthens the random test."""

import functools
import itertools
import random

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.matrices.expressions.matexpr import MatrixElement

import alkajit
from tests.support.random_programs import RandomProgram
from tests.support.tiers import same_bits

x, y, z, t = sp.symbols("x y z t", real=True)
k, n = sp.symbols("k n", integer=True)
SEEDS = 24
interpreted = pytest.mark.auto_tier  # for tests of many functions, which would take long to compile


def check_random_program(seed, device):
    rng, order = random.Random(seed), 1 + seed % 2
    scalars, outputs = rng.choice([2, 3, 6]), 1 if order == 2 else rng.choice([1, 2, 7])
    program = RandomProgram(seed, scalars, outputs, rng.choice([3, 6, 12]), is_complex=rng.random() < 0.3)
    wrt = rng.choices(range(len(program.variables)), k=rng.randint(1, 8 // order))
    math, dtype = rng.choice(["safe", "strict", "fast"]), rng.choice(["float64", "float64", "float32"])
    f = program.compiled(device=device, math=math, dtype=dtype)
    matrix = functools.partial(f.hessian if order == 2 else f.jacobian, [program.variables[at] for at in wrt])

    dense, sparse = matrix()(*program.values), matrix(sparse=True)
    expected = program.derivatives(order, wrt).reshape(dense.shape)
    errors = abs(dense - expected) / (1 + abs(expected).max((0, 1)))
    assert errors.max() < (1e-10 if dtype == "float64" else 1e-3), seed
    assert order == 1 or same_bits(dense, dense.swapaxes(0, 1)).all(), seed

    scattered = np.zeros_like(dense)
    scattered[sparse.rows, sparse.columns] = sparse(*program.values)
    assert same_bits(scattered, dense).all(), seed
    assert (np.diff(sparse.rows * len(wrt) + sparse.columns) > 0).all(), seed


@interpreted
def test_random_programs(device, rounds):
    for seed in range(SEEDS * rounds):
        check_random_program(seed, device)


def test_random_programs_in_both_tiers(device, rounds):
    for seed in range(-8 * rounds, 0):
        check_random_program(seed % 2**20, device)


def derivatives(function, point, order):
    """The array (outputs, variables**order) for an mpmath function that returns a list."""
    evaluate = functools.cache(lambda _, *values: mp.matrix(function(*values)))

    @functools.cache
    def by(*counts):
        return np.array(list(mp.diff(lambda *values: evaluate(mp.mp.prec, *values), point, counts)), complex)

    choices = itertools.product(range(len(point)), repeat=order)
    return np.transpose([by(*map(choice.count, range(len(point)))) for choice in choices])


def gaussians(count):
    return sum(z * sp.exp(-((t - x + number / 10) ** 2) / (2 * y**2)) / y for number in range(count))


@interpreted
@pytest.mark.parametrize(
    ("expr", "in_float64", "in_float32"),
    [
        (sp.log(gaussians(1)), 35, 12),
        (sp.log(gaussians(8)), 35, 12),
        (z * sp.log(sp.erfc((t - x) / y)), 25, 9),
        (sp.log(sp.besseli(0, t * x * y * z)), 500, 60),
        (sp.log(sp.besseli(0, t * x)), 500, 60),
    ],
    ids=["gaussian", "mixture", "probit", "von Mises", "one variable"],
)
def test_the_square_of_a_density_may_leave_the_range(expr, in_float64, in_float32, device, dtype):
    event = in_float64 if dtype == "float64" else in_float32
    hessian = alkajit.lambdify([t, x, y, z], expr, device=device).hessian([x, y, z])
    got = hessian(np.array([event], dtype), 1, 1, 1).ravel()
    (expected,) = derivatives(sp.lambdify([x, y, z], [expr.subs(t, event)], "mpmath"), [1, 1, 1], 2)
    assert abs(got - expected).max() < 20 * event**2 * np.finfo(dtype).eps * (1 + abs(expected).max())


@interpreted
@pytest.mark.parametrize(
    "expr",
    [
        1 / (1 + y * sp.exp(y * x)),
        y / (sp.exp(x / y) - 1),
        1 / (sp.exp(x) + sp.exp(-y * x)),
        x / sp.sinh(y * x),
        y / (1 + sp.exp(x)) ** 0.75,
        1 / sp.sqrt(1 + y * sp.exp(5 * x / 4)),
    ],
    ids=str,
)
def test_the_tail_of_a_quotient_by_exponentials_keeps_its_digits(expr, device, dtype):
    far = 400 if dtype == "float64" else 50
    got = alkajit.lambdify([x, y], expr, device=device).hessian([x, y])(np.array([far], dtype), 1)[..., 0]
    expected = np.array(sp.hessian(expr, [x, y]).subs({x: far, y: 1}).evalf(30, maxn=1000), float)
    assert abs(got - expected).max() < 10 * far * np.finfo(dtype).eps * abs(expected).max()


@interpreted
@pytest.mark.parametrize(
    ("expr", "point", "expected"),
    [
        (sp.Max(x, 0) ** 3 * y, (-1, 2), [0, 0, 0]),
        (sp.Max(x, 0) ** 3 * y, (0, 2), [0, 0, 0]),
        (sp.Max(x, 0) ** 3 * y, (1, 2), [12, 3, 0]),
        (sp.sqrt(sp.Max(x, 0)) * y, (-1, 2), [0, 0, 0]),
        (sp.Max(x, y) ** 2, (1, 1), [0.5, 0.5, 0.5]),
        (sp.Pow(sp.Abs(x - y), 2, evaluate=False), (1, 1), [2, -2, 2]),
        (sp.Abs(x + sp.I * y, evaluate=False) ** 2, (0, 0), [2, 0, 2]),
        (x**y, (0, 2), [2, 0, 0]),
        (x**y, (0, 1), [0, -np.inf, 0]),
        (sp.Sum(y * x**k, (k, 0, n)), (0, 2), [4, 1, 0]),
        (sp.Product(x - k * y, (k, 0, n)), (1, 1), [-2, 8, -14]),
        (sp.Sum(sp.sqrt(-x * k), (k, n + 1, n)) + x * y, (1, 1), [0, 1, 0]),
    ],
    ids=str,
)
def test_hessians_at_kinks_and_zeros(device, expr, point, expected):
    hessian = alkajit.lambdify([x, y, n], expr, device=device).hessian([x, y])(*point, 3)
    assert hessian[np.triu_indices(2)].tolist() == expected


def test_where_an_output_is_nan_so_is_its_row_except_for_structural_zeros(device):
    def nans(function):
        return np.isnan(function(np.array([-1.0, 1]), 2, 3)).transpose(2, 0, 1).astype(int).tolist()

    f = alkajit.lambdify([x, y, z], [sp.log(x) + y, x * z, sp.Piecewise((z, x > 0))], device=device)
    assert nans(f.jacobian([x, y, z])) == [[[1, 1, 0], [0, 0, 0], [0, 0, 1]], [[0] * 3] * 3]
    g = alkajit.lambdify([x, y, z], sp.log(x) + y * z, device=device)
    assert nans(g.hessian([x, y, z])) == [[[1, 0, 0], [0, 0, 1], [0, 1, 0]], [[0] * 3] * 3]


DENSE = sp.Matrix([[x, y, 1, z], [y * z, 2, -x, 1], [1, sp.sin(z), y, x], [z, x * y, 3, -y]])
SYSTEMS = {  # at x = 0, most need a row swap
    "small": sp.Matrix([[x, y], [z, 1]]),
    "dense": DENSE,
    "indefinite": DENSE + DENSE.T,
    "definite": DENSE + DENSE.T + 9 * sp.eye(4),
    "one varying entry": DENSE.subs({y: 2, z: 3}).subs(sp.sin(3), 1) + sp.diag(0, y, 0, 0),
    "blocks": sp.diag(DENSE, z),
    "tridiagonal": sp.Matrix(5, 5, lambda i, j: {0: x + i, 1: y, -1: z * z}.get(i - j, 0)),
    "complex": DENSE + sp.diag(sp.I * y, 0, sp.I, 0),
}
POINT = 0, 1.5, -0.75


@interpreted
@pytest.mark.parametrize("name", SYSTEMS)
def test_solves_inverses_and_determinants(device, name):
    matrix = sp.ImmutableMatrix(SYSTEMS[name])
    right_side = sp.ImmutableMatrix([y, 0, x * z, 1, 0][: matrix.rows])
    numeric = sp.lambdify([x, y, z], [matrix, right_side], "mpmath")

    def exact(*point):
        a, b = numeric(*point)
        return [*mp.lu_solve(a, b), (a**-1)[1, 0], mp.det(a)]

    outputs = [
        MatrixSolve(matrix, right_side),
        MatrixElement(sp.Inverse(matrix), 1, 0),
        sp.Determinant(matrix),
    ]
    f = alkajit.lambdify([x, y, z], outputs, device=device)
    for order in (1, 2, 3) if name in ("small", "dense") else (1, 2):
        f, expected = f.jacobian([x, y, z]), derivatives(exact, POINT, order)
        assert abs(f(*POINT).reshape(expected.shape) - expected).max() < 1e-12 * abs(expected).max()


def test_a_solve_in_a_branch_in_a_sum(device):
    shifted, right_side = DENSE + sp.sqrt(k * y - 2) * sp.eye(4), sp.ImmutableMatrix([y, 0, z, 1])
    unknown = MatrixElement(MatrixSolve(sp.ImmutableMatrix(shifted), right_side), 2, 0)
    total = sp.Sum(sp.Piecewise((unknown, k * y > 2), (x * z, True)), (k, 1, n))
    f = alkajit.lambdify([x, y, z, n], total, device=device)
    numeric = sp.lambdify([k, x, y, z], [shifted, right_side], "mpmath")

    def exact(*point):
        return [point[0] * point[2] + sum(mp.lu_solve(*numeric(index, *point))[2] for index in (2, 3))]

    first, second = (derivatives(exact, POINT, order) for order in (1, 2))
    np.testing.assert_allclose(f.value_and_grad([(x, y, z)])(*POINT, 3)[1], first[0], 1e-12)
    np.testing.assert_allclose(f.hessian([x, y, z])(*POINT, 3).ravel(), second[0], 1e-12)


def test_the_blocks_of_a_system_stay_apart():
    matrix = sp.ImmutableMatrix(sp.diag(DENSE.subs({y: x, z: 2}), DENSE.subs({x: y})))
    jacobian = alkajit.lambdify([x, y, z], MatrixSolve(matrix, sp.ImmutableMatrix([1] * 8))).jacobian(
        [x, y, z], sparse=True
    )
    assert jacobian.columns.tolist() == [0] * 4 + [1, 2] * 4
