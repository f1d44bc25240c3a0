"""Each mapping of points to threads, at sizes that leave a thread or a block part-filled."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import alkajit
from alkajit.codegen.abi import MAX_PRELOADED_ON_GPU
from tests.support import x, y
from tests.support.libraries import each, put, read

GRIDS = [(2, 100_003), (7, 40_001), (63, 4099), (64, 4096), (1001, 301), (90_001, 3), (5, 301, 211), (3, 2)]


def test_every_point_of_a_grid_gets_its_own_row_and_column(device, dtype):
    f, rng = alkajit.lambdify([x, y], 4096 * x + y, device=device), np.random.default_rng(0)
    for shape in GRIDS:
        rows, columns = (rng.integers(0, 4096, part).astype(dtype) for part in (shape[:-1], shape[-1]))
        rows = np.repeat(rows, 2, 0)[::2, ..., None]  # so that the outer axes do not merge
        assert_array_equal(f(rows, columns), 4096 * rows + columns)


@each("numpy", "alkajit")
def test_a_grid_is_updated_in_place(library, dtype):
    f, rng = alkajit.lambdify([x, y], 2 * x + y), np.random.default_rng(0)
    for shape in GRIDS:
        grid, row = (rng.integers(0, 4096, part).astype(dtype) for part in (shape, shape[-1]))
        state = put(library, grid)
        assert_array_equal(read(f(state, put(library, row), out=state)), 2 * grid + row)


@pytest.mark.slow
def test_interleaved_points_keep_their_own_values(device, dtype):
    coefficients = np.random.default_rng(1).uniform(0.1, 1, (25, 25))
    expr = sp.Add(*(sp.Float(c) * x**i * y**j for (i, j), c in np.ndenumerate(coefficients)))
    f = alkajit.lambdify([x, y], [expr, x - y], device=device)
    for shape in (1,), (257,), (100_001,), (33, 129):
        xs, ys = np.random.default_rng(2).uniform(0, 1, (2, *shape)).astype(dtype)[..., ::-1]
        total, difference = f(xs, ys)
        expected = np.polynomial.polynomial.polyval2d(xs.astype(float), ys, coefficients)
        np.testing.assert_allclose(total, expected, 20 * np.finfo(dtype).eps)
        assert_array_equal(difference, xs - ys)
    assert "Points in each thread: 2" in str(f.explain(xs, ys))


def test_warps_synchronize_stores_though_some_threads_have_no_point(device):
    symbols = sp.symbols("p:12")
    branch = sp.Piecewise((sp.exp(x), x > 50), (x, True))
    f = alkajit.lambdify(
        [x, symbols], [branch, *(a * b for a in symbols[:3] for b in symbols)], device=device
    )
    for count in 1, 33, 130, 100_003:
        xs, *columns = np.random.default_rng(0).integers(0, 80, (13, count)).astype("float32")
        first, *products = f(xs, columns)
        np.testing.assert_allclose(first, np.where(xs > 50, np.exp(xs), xs), 1e-6)
        assert_array_equal(products, [a * b for a in columns[:3] for b in columns])
    assert "barrier.sync" in f.explain(xs, columns).ptx


@each("numpy", "alkajit")
@pytest.mark.parametrize("count", [MAX_PRELOADED_ON_GPU, MAX_PRELOADED_ON_GPU + 1])
def test_many_columns_are_rotated_in_place(library, count):
    symbols = sp.symbols(f"p:{count}")
    f = alkajit.lambdify([symbols], sp.Array([2 * p for p in (*symbols[1:], symbols[0])]))
    values = np.arange(count * 1001.0).reshape(count, -1)
    state = put(library, values)
    f(state, out=state)
    assert_array_equal(read(state), 2 * np.roll(values, -1, 0))
