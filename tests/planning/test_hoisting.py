"""Work on scalars and on some axes of a grid is hoisted, and the values stay right."""

import numpy as np
import pytest
import sympy as sp
from scipy.special import gamma

import alkajit
from alkajit.planning.hoisted import HoistedPrograms
from tests.support import x, y, z

a, b, c = sp.symbols("a b c")
i, n = sp.symbols("i n", integer=True)
table = sp.IndexedBase("table")

WITH_SCALARS = [
    sp.exp(-a * b) * x + sp.sin(a) * x / b + y / sp.sqrt(a + b),
    sp.Piecewise((x * a, a > b), (y / b, True)) + sp.floor(a / b),
]
ON_A_GRID = [sp.sin(x) * sp.exp(y) + sp.cos(x * y) * sp.log(1 + z * a), sp.atan(z) + x * sp.gamma(a + 1)]


@pytest.fixture
def hoisted(monkeypatch):
    """The hoisted work that the test's calls have planned so far."""
    planned, initialise = [], HoistedPrograms.__init__

    def recording(self, *args):
        initialise(self, *args)
        planned.append(self)

    monkeypatch.setattr(HoistedPrograms, "__init__", recording)
    return planned


def uniform(dtype, *shape):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(dtype)


def point_by_point(args, exprs, *values):
    function = sp.lambdify(args, exprs, "math")
    points = np.broadcast(*values)
    return np.transpose([function(*map(float, point)) for point in points]).reshape(-1, *points.shape)


def assert_close(got, expected, dtype):
    np.testing.assert_allclose(got, expected, rtol=100 * np.finfo(dtype).eps)


def test_the_host_works_on_the_scalars_of_each_call(device, dtype, hoisted):
    f = alkajit.lambdify([x, y, a, b], WITH_SCALARS, device=device)
    columns = uniform(dtype, 2, 37)
    for scalars in [(1.5, 0.75), (0.25, 2), (0.0, 1.0), (1.5, 0.75)]:
        assert_close(
            f(*columns, *scalars), point_by_point([x, y, a, b], WITH_SCALARS, *columns, *scalars), dtype
        )
    assert np.isnan(f(*columns, np.nan, 1.0)).all()
    assert all(one.on_host for one in hoisted)


def test_a_grid_gives_the_same_bits_as_its_flattened_points(device, dtype, hoisted):
    f = alkajit.lambdify([x, y, z, a], ON_A_GRID, device=device)
    axes = [uniform(dtype, 5, 1, 1, 1), uniform(dtype, 3, 1, 1), uniform(dtype, 2, 19)]
    parameter = np.array(1.25, dtype)
    got = np.array(f(*axes, parameter))
    shapes = {prologue.shape for prologue in hoisted[0].on_target}
    assert shapes - {(1, 1, 1, 1)} == {(5, 1, 1, 1), (1, 3, 1, 1), (5, 3, 1, 1), (1, 1, 2, 19)}
    assert_close(got, point_by_point([x, y, z, a], ON_A_GRID, *axes, parameter), dtype)
    rows = [axis.flatten() for axis in np.broadcast_arrays(*axes)]
    np.testing.assert_array_equal(np.reshape(f(*rows, parameter), got.shape), got)


def test_hoisting_works_with_reductions_and_an_output_that_is_an_input(device, hoisted):
    expr = sp.sin(x) * sp.exp(a * b) + sp.exp(y) * z / b
    f = alkajit.lambdify([x, y, z, a, b], expr, device=device)
    values = [uniform(float, 7, 1), uniform(float, 33), uniform(float, 7, 33), 0.5, 1.5]
    (expected,) = point_by_point([x, y, z, a, b], [expr], *values)
    assert_close(f.sum(*values, axis=1), expected.sum(axis=1), float)
    assert f.argmax(*values) == expected.argmax()
    f(*values, out=values[2])
    assert_close(values[2], expected, float)
    assert hoisted[0].on_host
    assert len(hoisted[0].on_target) == 2


def test_a_sum_over_a_table_is_done_once_and_follows_the_table(device, hoisted):
    f = alkajit.lambdify([x, table, n], x * sp.Sum(sp.sin(table[i]), (i, 0, n)) + table[1], device=device)
    column, entries = uniform(float, 21), uniform(float, 9)
    for last in (8, 3):
        entries /= 2
        assert_close(f(column, entries, last), column * np.sin(entries[: last + 1]).sum() + entries[1], float)
    assert [prologue.shape for prologue in hoisted[0].on_target] == [(1,)]


@pytest.mark.parametrize("expr", [x * (a - b), x / (a - b), x * abs(b - a), x / (1 - b / a)], ids=str)
def test_float32_keeps_the_digits_of_close_scalars(device, expr):
    values = np.array([1, 3], "float32"), 1.7e9 + 60, 1.7e9
    got = alkajit.lambdify([x, a, b], expr, device=device)(*values)
    np.testing.assert_allclose(got, sp.lambdify([x, a, b], expr, "numpy")(*values), 1e-6)


# Each case is in range as written, but its scalars leave the range if they are multiplied together.
GATHERED = sp.Mul(x, a, b, c, evaluate=False) + y * sp.cos(a / b)
EXTREMES = {
    "float32": [(1e-30, 1e15), (1e30, 1e-16), (1e-35, 1e21)],
    "float64": [(1e-250, 1e120), (1e250, 1e-120), (1e-300, 1e160)],
}


def test_extreme_scalars_are_not_grouped(device, dtype):
    f = alkajit.lambdify([x, y, a, b, c], GATHERED, device=device)
    for size, scalar in [(1, 2.0), *EXTREMES[dtype], (1, 3.0)]:
        column = (size * uniform(float, 11)).astype(dtype)
        values = column, np.zeros_like(column), scalar, scalar, scalar
        expected = column.astype(float) * scalar * scalar * scalar
        assert_close(f(*values), expected, dtype)
        assert_close(f.sum(*values), expected.sum(), dtype)


def test_an_extreme_scalar_that_the_host_does_not_need_counts_too(device):
    expr = sp.Mul(x, y, c, evaluate=False) + y * sp.cos(a / b)
    f = alkajit.lambdify([x, y, a, b, c], expr, device=device)
    assert_close(f(np.float32([1e15, 1e-20]), np.float32([1e-20, 1e15]), 1, 1, 1e30), 1e25, "float32")


def test_a_graph_can_be_updated_to_extreme_scalars_and_back(device):
    f = alkajit.lambdify([x, y, a, b, c], GATHERED, device=device)
    column = 1e-30 * uniform("float32", 11)
    arrays = [column, np.zeros_like(column), np.zeros_like(column)]
    first, second, out = map(alkajit.to_device, arrays) if device == "cuda" else arrays
    with alkajit.capture() as graph:
        f(first, second, 2.0, 2.0, 2.0, out=out)
    for scalar in (1e15, 3.0):
        graph.nodes[0].update(first, second, scalar, scalar, scalar, out=out)
        graph.launch()
        assert_close(out.numpy() if device == "cuda" else out, column.astype(float) * scalar**3, "float32")


@pytest.mark.parametrize("points", [(5,), (3, 5)], ids=["flat", "grid"])
def test_a_loop_is_hoisted_where_later_work_needs_its_float64_value(points, device, dtype, hoisted):
    mean = sp.Sum(table[i], (i, 0, n - 1)) / n
    series = sp.Sum(sp.sin(i * y) / i, (i, 1, 50))
    exprs = [x - mean, sp.Sum(x * i + mean, (i, 1, n)), x * series, x + sp.gamma(y)]
    f = alkajit.lambdify([x, y, table, n], exprs, device=device)
    xs, ys, entries = uniform(dtype, *points), uniform(dtype, *points[:-1], 1), uniform(dtype, 50) - 2
    got = f(xs, ys, entries, 50)
    assert len(hoisted[0].main.program.counters) == 2  # the blocks and the rest of the sum that depends on x

    wide_x, wide_y, terms = xs.astype(float), ys.astype(float), np.arange(1, 51)
    average, sines = entries.astype(float).mean(), (np.sin(terms * wide_y[..., None]) / terms).sum(-1)
    expected = [wide_x - average, 1275 * wide_x + 50 * average, wide_x * sines, wide_x + gamma(wide_y)]
    assert_close(got, expected, dtype)
    assert_close(f.sum(xs, ys, entries, 50), [one.sum() for one in expected], dtype)
    assert np.array_equal(got, f(xs, np.broadcast_to(ys, points).copy(), entries, 50))


def test_a_loop_with_a_scalar_bound_is_hoisted_along_its_axis(device, hoisted):
    f = alkajit.lambdify([x, y, n], x * sp.Sum(y**i, (i, 0, n - 1)), device=device)
    xs, ys = uniform("f8", 4, 5), uniform("f8", 4, 1)
    assert_close(f(xs, ys, 50), xs * (1 - ys**50) / (1 - ys), "f8")
    assert not hoisted[0].main.program.counters
