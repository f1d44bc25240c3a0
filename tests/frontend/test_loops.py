"""Sum, Product, and look-ups in tables."""

import numpy as np
import pytest
import sympy as sp
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal
from sympy import Mod, Piecewise, Product, Sum
from sympy.tensor.array.expressions import ArraySymbol

import alkajit
from alkajit import TableIndexError, lambdify
from tests.support import x

i, j, k, m, n = sp.symbols("i j k m n", integer=True)
A, B = sp.IndexedBase("A"), sp.IndexedBase("B")
ROW = np.array([2.0, 3, 5, 7, 11])
GRID = np.arange(12.0).reshape(3, 4) ** 2


def written_out(expr):
    """Expand loops with numeric bounds, by the rule in SymPy's documentation for reversed ones."""
    if isinstance(expr, Sum | Product):
        *inner, (variable, *bounds) = expr.limits
        first, last = map(written_out, bounds)
        body, is_reversed = expr.func(expr.function, *inner) if inner else expr.function, last < first
        steps = range(last + 1, first) if is_reversed else range(first, last + 1)
        terms = [written_out(body.subs(variable, step)) for step in steps]
        sign = -1 if is_reversed else 1
        return sign * sp.Add(*terms) if isinstance(expr, Sum) else sp.Mul(*terms) ** sign
    return expr.func(*map(written_out, expr.args)) if expr.args else expr


LOOPS = {
    "sum": Sum(x * k**2 + 1, (k, m, n)),
    "product": Product(x + k, (k, m, n)),
    "invariant": Sum(x, (k, m, n)) + Product(x, (k, 1, n)),
    "triangular": Sum(x * j + k, (j, m, k), (k, 0, n)),
    "mixed": Sum(Product(x + j, (j, 1, k)), (k, m, n)),
    "shadowed": Sum(k * Sum(k + x, (k, m, k)), (k, 0, n)),
    "bound by a sum": Sum(x + k, (k, 0, Sum(j, (j, m, n)))),
    "branch inside": Sum(Piecewise((x / k, k > 0), (1, True)), (k, m, n)),
    "complex": Product(x + sp.I * k, (k, m, n)) + Sum(1 / (k + sp.I), (k, m, n)),
}


@pytest.mark.parametrize("expr", LOOPS.values(), ids=LOOPS)
def test_bounds_fixed_or_scalar_or_per_point(expr, device):
    bounds = [(0, 3), (2, 2), (1, 0), (4, 0), (-2, 1), (0, -3)]
    fixed = [expr.subs({m: first, n: last}) for first, last in bounds]
    expected = np.array([complex(written_out(one.subs(x, sp.S(3) / 8))) for one in fixed])
    f = lambdify([m, n, x], expr, device=device)
    assert_allclose([f(first, last, 0.375) for first, last in bounds], expected, rtol=1e-13)
    assert_allclose(f(*np.tile(bounds, (3, 1)).T, 0.375), np.tile(expected, 3), rtol=1e-13)
    assert_allclose(lambdify(x, fixed, device=device)(0.375), expected, rtol=1e-13)


def test_a_long_sum(device, dtype):
    points, steps = np.linspace(0, 1, 37, dtype=dtype), np.arange(1, 501)[:, None]
    got = lambdify(x, Sum(sp.cos(k * x) / k**2, (k, 1, 500)), device=device)(points)
    assert got.dtype == dtype
    assert_allclose(got, np.sum(np.cos(steps * points) / steps**2, 0), rtol=200 * np.finfo(dtype).eps)


def test_an_empty_loop_ignores_its_term(device):
    f = lambdify([x, n], [Sum(x, (k, 1, n)), Product(x, (k, 1, n)), Sum(x, (k, 1, 0))], device=device)
    assert f(nan, 0) == [0, 1, 0]


def test_bounds_that_are_not_integers_may_be_an_integer_apart(device):
    assert lambdify(x, Sum(k, (k, x, x + 3)), device=device)(1.1) == pytest.approx(10.4)


def test_a_bad_trip_count_is_an_error_for_a_scalar_and_nan_for_a_point(device):
    f, bad = lambdify(n, Sum(k, (k, 0, n)), device=device), [2.5, nan, np.inf, 1e300]
    assert_array_equal(f([*bad, 3]), [nan] * 4 + [6])
    for value in bad:
        with pytest.raises(TableIndexError, match="length"):
            f(value)


def test_a_condition_on_the_bounds_holds_back_a_loop_that_is_shared_or_hoisted(device):
    harmonic, xs = Sum(1 / k, (k, 1, n)), np.array([1.0, 2.0])
    expr = Piecewise((harmonic * x, n < 3), (harmonic + x, n < 100), (x * sp.log(n), True))
    f = lambdify([n, x], expr, device=device)
    assert_allclose([f(2, xs), f(3, xs), f(1e15, xs)], [1.5 * xs, 11 / 6 + xs, xs * np.log(1e15)])
    assert_allclose(f([2, 1e15], 2), [3, 2 * np.log(1e15)])


def test_a_loop_that_is_the_same_at_every_point_runs_once(device, dtype):
    table = sp.IndexedBase("table")
    mean = Sum(table[k], (k, 0, n - 1)) / n
    exprs = [x - mean, Sum((table[k] - mean) ** 2, (k, 0, n - 1)), Sum(x * k + mean, (k, 1, 40))]
    data = (np.arange(2**21) % 4).astype(dtype)  # at every point, this would take 10**12 steps
    got = lambdify([x, table, n], exprs, device=device)(data, data, 2**21)
    assert np.array_equal(got, [data - 1.5, np.full(2**21, 1.25 * 2**21), 820 * data + 60])


@pytest.mark.parametrize("bounds", [(2**24 - 50, 2**24 + 50), (n, 2**24 + 1), (n, n + 99)], ids=str)
def test_float32_counts_past_its_own_integers(bounds, device):
    first, last = (int(sp.sympify(bound).subs(n, 2**24 - 1)) for bound in bounds)
    f = lambdify([x, n], Sum(x * (2 + (-1) ** k), (k, *bounds)), device=device)
    assert f(np.ones(1, "f4"), 2**24 - 1) == 2 * (last - first + 1) + (last % 2 == 0) - first % 2


def test_a_bound_that_cannot_be_counted_gives_an_error_or_nan(device):
    f = lambdify([x, n], Sum(x * (-1) ** k, (k, n, n + 99)), device=device)
    with pytest.raises(IndexError, match="more than float64 can count"):
        f(np.ones(1, "f4"), 2**53)
    assert np.isnan(f(np.ones(1, "f4"), np.float32([2**24])))


def test_a_loop_in_a_branch_that_is_not_taken_never_runs(device):
    expr = Piecewise((Sum(sp.sin(k), (k, 0, n)), n < 9), (Sum(k, (k, 0, sp.S.Half)), n < 11), (-1, True))
    f = lambdify(n, expr, device=device)
    assert_allclose(f([1, 1e15, 10]), [np.sin(1), -1, nan])
    assert [f(1e15), f(20.5)] == [-1, -1]


@pytest.mark.parametrize(
    "table",
    [
        *(GRID.astype(code) for code in ("f8", "f4", "f2", ">f8", "i8", "u1", "?")),
        GRID * (1 - 2j),
        (GRID + 1j).astype("c8").T.copy().T,
        np.arange(48.0).reshape(6, 8)[::-2, 1::2],
        np.broadcast_to(ROW[:4], (3, 4)),
        GRID.tolist(),
    ],
    ids=range(12),
)
def test_tables_of_any_dtype_and_layout(table, device):
    rows, values = np.array([2, 0, 1, 1, 0, 2, 2, 1, 0]), np.array(table) * 1.0
    exprs = [Sum(A[i, k] * k, (k, 0, n)), A[1, 2], A[-1, i], A[i, -2], Sum(A[k, k], (k, 0, n - 1))]
    expected = [values[rows] @ range(4), values[1, 2], values[-1, rows], values[rows, -2], values.trace()]
    assert_array_equal(
        lambdify([A, i, n], exprs, device=device)(table, rows, 3), np.broadcast_arrays(*expected)
    )


def test_further_axes_of_a_table_are_batch_axes(device):
    table, index = np.arange(120.0).reshape(2, 3, 4, 5), np.array([3, 0, 1, 2, 3])
    f = lambdify([A, i, n], [Sum(A[1, k, i], (k, 0, n)), A[0, -1, 2]], device=device)
    assert_array_equal(f(table, index, 2), [table[1].sum(0)[index, range(5)], table[0, -1, 2]])


@pytest.mark.parametrize(
    ("index", "reference"),
    [
        (k, lambda k: k),
        (2 * k - 1, lambda k: 2 * k - 1),
        (k / 3, lambda k: k / 3),
        (sp.floor(k / 2), lambda k: k // 2),
        (Mod(k * k - 7, n), lambda k: (k * k - 7) % 5),
        (-Mod(k, -n), lambda k: -(k % -5)),
        (Mod(k, n - 5), lambda k: nan),
        (A[k] - 3, lambda k: ROW[k] - 3 if 0 <= k < 5 else nan),
    ],
    ids=range(8),
)
def test_an_index_per_point_is_nan_outside_the_table(index, reference, device, dtype):
    points = range(-7, 14)
    expected = [ROW[int(at)] if (at := reference(point)) in range(5) else nan for point in points]
    got = lambdify([A, k, n], A[index], device=device)(ROW.astype(dtype), np.array(points, dtype), 5)
    assert_array_equal(got, np.array(expected, dtype), strict=True)


def test_wild_indices_and_empty_tables_read_nothing(device):
    f = lambdify([A, k], [A[k], A[k * 2**32]], device=device)
    assert np.isnan(f(ROW, [nan, np.inf, -1e300, 2.0**32, 2.0**63, -1])).all()
    assert np.isnan(f([], [0, 1])).all()


@pytest.mark.parametrize(
    ("expr", "value", "text"),
    [
        (A[5], 0, "index 5 lies outside A"),
        (A[-6], 0, "index -6 lies outside A"),
        (A[n], -1, "index -1 lies outside A"),
        (A[n], 1.5, "index of A is 1.5"),
        (A[2**n], 3, "index 8 "),
        (Sum(A[k], (k, 0, n)), 5, "index 5 "),
        (Sum(A[k - 1], (k, 0, 2)), 0, "index -1 "),
        (Sum(A[k], (k, 7, n)), 1, "index 6 |index 5 "),
        (Sum(A[j + k], (j, 0, k), (k, 0, n)), 3, "index 6 "),
        (Sum(k * A[9], (k, 0, n)), 1, "index 9 "),
        (Sum(k * A[n], (k, 0, n)), 6, "index 6 "),
    ],
    ids=range(11),
)
def test_an_index_that_is_certainly_wrong_raises(expr, value, text, device):
    with pytest.raises(TableIndexError, match=text):
        lambdify([A, n], expr, device=device)(ROW, value)


@pytest.mark.parametrize(
    ("expr", "table", "value", "expected"),
    [
        (Sum(A[k] / A[0] + A[-1], (k, 0, n - 1)), [], 0, 0),
        (Sum(k * A[n - 1], (k, 0, n - 1)), [], 0, 0),
        (Sum(k * Sum(A[j], (j, 0, 99)), (k, 1, n)), ROW, 0, 0),
        (Sum(A[j], (j, 0, k - 1), (k, 0, n)), ROW, 5, ROW.cumsum().sum()),
        (Sum(Piecewise((A[k - 1], k > 0), (0, True)), (k, 0, n)), ROW, 5, 28),
        (Piecewise((A[n], n < 5), (-1, True)), ROW, 5, -1),
        (Piecewise((A[9], n > 0), (-1, True)), ROW, [0, 1], [-1, nan]),
        (Piecewise((A[-4, n], n > 0), (-1, True)), GRID, [0, 1], [-1, nan]),
        (A[10 * x], ROW.astype("f4"), 0.1, 3),
    ],
    ids=range(9),
)
def test_an_index_that_may_be_right_or_unused_does_not_raise(expr, table, value, expected, device):
    assert_array_equal(lambdify([A, x if expr.has(x) else n], expr, device=device)(table, value), expected)


def test_each_call_is_checked_again(device):
    f = lambdify([A, n], Sum(A[k], (k, 0, n)), device=device)
    for table, last in [(ROW, 5), (ROW[:4], 4), (ROW, 5)]:
        assert f(ROW, 4) == 28
        with pytest.raises(TableIndexError):
            f(table, last)


def test_an_idx_brings_its_range(device):
    row, column, w = sp.Idx("row", 3), sp.Idx("column", n), sp.IndexedBase("w", shape=(n,))
    f = lambdify([A, w, n], Sum(A[row, column] * w[column], row, column), device=device)
    assert f(GRID, ROW, 4) == (GRID @ ROW[:4]).sum()


@pytest.mark.parametrize(
    "table", [sp.MatrixSymbol("T", m, 4), ArraySymbol("T", (3, 4))], ids=["matrix", "array"]
)
def test_other_kinds_of_table(table, device):
    f = lambdify([table, i, n], Sum(table[i, k], (k, 0, n)), device=device)
    assert_array_equal(f(GRID, [2, 0, 3], 3), [GRID[2].sum(), GRID[0].sum(), nan])


@pytest.mark.parametrize("kind", [sp.Array, sp.ImmutableMatrix])
def test_a_table_that_is_written_out(kind, device):
    table = kind([[1, x], [4, 8]])
    f = lambdify([x, k], [Sum(table[k, j], (j, 0, 1)), table[1, k]], device=device)
    assert_array_equal(f(2, [0, 1, 2, 0.5]), [[3, 12, nan, nan], [4, 8, nan, nan]])


def test_a_sparse_product_with_a_row_at_each_point(device):
    starts, columns, vector = sp.IndexedBase("starts"), sp.IndexedBase("columns"), np.array([1.0, 10, 100])
    expr = Sum(A[k] * B[columns[k]], (k, starts[i], starts[i + 1] - 1))
    f = lambdify([A, columns, starts, B, i], expr, device=device)
    assert_array_equal(f(ROW, [0, 2, 0, 1, 2], [0, 2, 2, 5], vector, range(4)), [302, 0, 1175, nan])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "table", [GRID, GRID.astype("i4"), GRID * (1 + 2j)], ids=["real", "integer", "complex"]
)
def test_tables_on_the_device(table):
    f, order = lambdify([A, B, i, n], Sum(A[i, B[k]], (k, 0, n)) + A[-1, i]), np.array([3, 3, 0])
    on_device = [alkajit.to_device(array) for array in (table, order, np.arange(4))]
    expected = table[:, order].sum(1) + table[-1, :3]
    assert_array_equal(f(*on_device, 2).numpy()[:3], expected)
    assert np.isnan(f(*on_device, 2).numpy()[3])
    with pytest.raises(TableIndexError, match="outside B"):
        f(*on_device, 3)
