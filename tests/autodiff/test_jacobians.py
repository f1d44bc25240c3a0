"""The values of `jacobian` and `hessian`, against mpmath. `--rounds` lengthens the random test."""

import functools
import itertools
import random

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support.random_programs import RandomProgram
from tests.support.tiers import same_bits

x, y, z, t = sp.symbols("x y z t", real=True)
k, n = sp.symbols("k n", integer=True)
SEEDS = 60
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
