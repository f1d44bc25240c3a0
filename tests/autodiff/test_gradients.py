"""`value_and_grad`, against SymPy and mpmath. Each function's own derivative is in test_derivatives.py."""

import pickle
import tracemalloc

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.frontend.transforms import WrtArg
from alkajit.runtime.cuda.pool import Pool
from benchmarks.workloads import mixture
from tests.support import exact_expression

x, y, a = sp.symbols("x y a", real=True)
i, j, n = sp.symbols("i j n", integer=True)
XS, YS = np.random.default_rng(0).uniform(0.2, 2, (2, 19))


def assert_gradient(expr, device, columns=(XS, YS), closed=None, **options):
    """`closed` is an equal expression that SymPy can differentiate."""
    closed = expr if closed is None else closed
    got = alkajit.lambdify([x, y], expr, device=device, **options).value_and_grad([x, y])(*columns)
    expected = [exact_expression([x, y], one, *columns) for one in (closed, closed.diff(x), closed.diff(y))]
    np.testing.assert_allclose(got, expected, rtol=2e-5 if options.get("dtype") else 1e-12, atol=1e-300)


@pytest.mark.parametrize("math", ["strict", "safe", "fast"])
def test_the_value_comes_with_a_derivative_for_each_symbol(device, math):
    shared = sp.exp(-x * y) + x**3
    assert_gradient(sp.log(shared) * sp.sqrt(y) + shared / (1 + y**x), device, math=math)


def test_float32(device):
    assert_gradient(sp.exp(x / y) * sp.sqrt(x), device, dtype="float32")


def test_wrt_is_a_symbol_a_name_or_groups_of_them():
    f = alkajit.lambdify([x, (y, a)], x * y**2 * a**3)
    assert f.value_and_grad(x)(2, (3, 1)) == [18, 9]
    assert f.value_and_grad(["a", y, y])(2, (3, 1)) == [18, 54, 12, 12]
    assert f.value_and_grad([])(2, (3, 1)) == [18]
    _, by_group, by_matrix = f.value_and_grad([(y, a), sp.Matrix([[x, a]])])(np.array([2.0, 4]), (3, 1))
    assert (by_group.tolist(), by_matrix.tolist()) == ([[12, 24], [54, 108]], [[[9, 9], [54, 108]]])


def test_an_unused_symbol_and_a_step_have_the_derivative_zero(device):
    g = alkajit.lambdify([x, y, a], sp.floor(x) * y + sp.sign(x), device=device).value_and_grad([x, a])
    assert np.array(g([1.5, -0.5], 2, 7)).tolist() == [[3, -3], [0, 0], [0, 0]]


def test_a_sum_gives_a_likelihood_and_its_gradient(device):
    data = np.random.default_rng(1).normal(1, 2, 5000)
    f = alkajit.lambdify([x, y, a], -((x - y) ** 2) / (2 * a**2) - sp.log(a), device=device)
    expected = [-((data - 0.5) ** 2) / 18 - np.log(3), (data - 0.5) / 9, (data - 0.5) ** 2 / 27 - 1 / 3]
    np.testing.assert_allclose(f.value_and_grad([y, a]).sum(data, 0.5, 3), np.sum(expected, 1), rtol=1e-12)


def test_a_summed_gradient_stores_nothing_for_each_point(device, monkeypatch):
    w, points, on_gpu = mixture(), 2**23 if device == "cuda" else 2**20, []
    g = alkajit.lambdify(w.args, w.exprs[0], device=device).value_and_grad([list(w.scalars)])
    data, *parameters = w.inputs(points)
    data = alkajit.to_device(data) if device == "cuda" else data
    g.sum(data, *parameters)
    allocate = Pool.allocate
    monkeypatch.setattr(Pool, "allocate", lambda pool, n, *rest: on_gpu.append(n) or allocate(pool, n, *rest))
    tracemalloc.start()
    try:
        _, gradient = g.sum(data, *parameters)
        on_host = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert on_host + sum(on_gpu) < points  # bytes
    # The density is linear in its weights, so its logarithm's derivatives by them sum to 1 at each point.
    by_weights = (gradient.numpy() if device == "cuda" else gradient)[::3]
    assert by_weights @ parameters[::3] == pytest.approx(points, rel=1e-13)


def test_on_a_grid_with_hoisting(device):
    expr = sp.Piecewise(
        (sp.sqrt(sp.sin(3 * x)) * sp.exp(y * a), sp.sin(3 * x) > 0), (sp.erf(y) * x / a, True)
    )
    columns = np.linspace(0.1, 2, 300)[:, None], np.linspace(-1, 1, 200), 1.5
    got = alkajit.lambdify([x, y, a], expr, device=device).value_and_grad([x, y, a])(*columns)
    with np.errstate(invalid="ignore"):
        expected = sp.lambdify([x, y, a], [expr, *map(expr.diff, (x, y, a))], "scipy")(*columns)
    np.testing.assert_allclose(got, expected, rtol=1e-11)


@pytest.mark.parametrize("math", ["strict", "safe"])
@pytest.mark.parametrize(
    "expr",
    [
        sp.Piecewise((sp.sqrt(x - 1) * y, x > 1), (sp.log(1 - x) / y, True)),
        sp.Piecewise(
            (sp.sqrt(x - 1) + y, (x > 1) & (y > 1)), (y, y < 0.5), (sp.sqrt(x - 1) * x, x > 1), (x, True)
        ),
        sp.Piecewise(*((sp.sqrt(k / 10 - x) * y**k, x < k / 10) for k in range(1, 22))),
        y * sp.Piecewise((sp.Piecewise((sp.log(x - y), x > y), (x, True)) ** 2, x > 1), (sp.asin(x), True)),
    ],
    ids=["two", "shared", "long", "nested"],
)
def test_a_branch_that_is_not_taken_has_no_effect(device, expr, math):
    assert_gradient(expr, device, math=math)


def test_the_lesser_side_of_max_has_no_effect_and_a_tie_is_shared(device):
    g = alkajit.lambdify([x, y], sp.Max(sp.sqrt(x), y), device=device).value_and_grad([x, y])
    assert np.array(g([0, 1, 4], 1)).tolist() == [[1, 1, 2], [0, 0.25, 0.25], [1, 0.5, 0]]


def test_where_there_is_no_value_there_is_no_derivative(device):
    for expr in (sp.log(x) + y, sp.Piecewise((x * y, x > 0))):
        g = alkajit.lambdify([x, y], expr, device=device).value_and_grad([x, y])
        assert np.isnan(g([-1.0, 1.0], 2)).tolist() == [[True, False]] * 3


@pytest.mark.parametrize(
    "expr",
    [
        sp.Sum(sp.sin(i * x) * y / (i + x), (i, 1, n)),
        sp.Product(1 + x * y / i**2, (i, 1, n)),
        sp.Sum(sp.Product(x + j * sp.exp(y), (j, 1, i)) / 9**i, (i, 1, n)),
        sp.Product(1 + sp.Sum(x**j / j, (j, 1, i)) * y, (i, 1, n)),
        sp.Abs(sp.Product(1 + sp.I * x * i + y, (i, 1, n))) ** 2,
        sp.Sum(sp.Piecewise((sp.sqrt(x - 1) * i, x > 1), (y / i, True)), (i, 1, n)),
        sp.Sum(sp.sqrt(-x) * i, (i, n + 1, n)) + x * y,
        sp.Product(x + i * y, (i, n, 1)),
    ],
    ids=["sum", "product", "nested", "inverted", "complex", "branch", "empty", "reversed"],
)
def test_loops(device, expr):
    def written_out(one):
        ((variable, first, last),) = one.limits
        combine, inverse = (sp.Add, lambda v: -v) if one.func is sp.Sum else (sp.Mul, lambda v: 1 / v)
        steps = range(first, last + 1) if first <= last else range(last + 1, first)
        whole = combine(*(closed_form(one.function.subs(variable, step)) for step in steps))
        return whole if first <= last else inverse(whole)

    def closed_form(one):
        if isinstance(one, sp.Sum | sp.Product):
            return written_out(one)
        return one.func(*map(closed_form, one.args)) if one.has(sp.Sum, sp.Product) else one

    closed = sp.lambdify([x, y], closed_form(expr.xreplace({n: 5})), "mpmath")
    got = alkajit.lambdify([x, y, n], expr, device=device).value_and_grad([x, y])(XS, YS, 5)
    with mpmath.workdps(30):
        orders = [(0, 0), (1, 0), (0, 1)]
        expected = [
            [float(mpmath.diff(closed, point, by).real) for point in zip(XS, YS, strict=True)]
            for by in orders
        ]
    np.testing.assert_allclose(got, expected, rtol=1e-11)


def test_a_product_with_a_factor_of_zero_and_a_power_series_at_zero(device):
    product = alkajit.lambdify([x, n], sp.Product(x - i, (i, 0, n)), device=device).value_and_grad([x])
    assert np.array(product([0, 1, 4], 3)).tolist() == [[0, 0, 24], [-6, 2, 50]]
    series = alkajit.lambdify([x, n], sp.Sum((i + 2) * x**i, (i, 0, n)), device=device).value_and_grad([x])
    assert np.array(series([0, 1], 2)).tolist() == [[2, 9], [3, 11]]


def test_entries_of_tables_and_matrices(device):
    table, matrix = sp.IndexedBase("c", shape=(3,)), sp.MatrixSymbol("A", 2, 2)
    expr = sp.Sum(table[i] ** 2 * x**i, (i, 0, n)) + table[-1] + sp.Trace(matrix * matrix) + matrix[n - 2, 1]
    g = alkajit.lambdify([x, n, table, matrix], expr, device=device).value_and_grad(
        [table, matrix, matrix[0, 1]]
    )
    _, by_table, by_matrix, by_entry = g(2, 2, np.array([1.0, 2, 3]), np.array([[1.0, 2], [3, 4]]))
    assert (by_table.tolist(), by_matrix.tolist(), by_entry) == ([2, 8, 25], [[2, 7], [4, 8]], 7)
    with pytest.raises(alkajit.ShapeError, match="c has shape"):
        g(2, 2, np.ones(4), np.eye(2))


def test_a_complex_value_and_a_complex_variable(device):
    z, points = sp.Symbol("z"), np.array([1 + 2j, -0.5j, 3])

    def derivative(expr, by, values):
        return alkajit.lambdify([by], expr, device=device).value_and_grad([by])(values)[1]

    np.testing.assert_allclose(derivative(sp.exp(sp.I * x**2), x, XS), 2j * XS * np.exp(1j * XS**2))
    np.testing.assert_allclose(
        derivative(z**3 / (z + 1), z, points), (2 * points + 3) * (points / (points + 1)) ** 2
    )
    np.testing.assert_allclose(derivative(sp.Abs(z) ** 2, z, points), points.conj())


@pytest.mark.parametrize(
    ("expr", "in_float64", "in_float32"),
    [
        (y / x**3, (1e60, 1), (1e8, 1)),
        (y / x**6, (1e-40, 1), (1e-4, 1)),
        (1 / (x * y), (1e-5, 1e-200), (300, 1.4e-23)),
        (1 / (x**2 * sp.sqrt(y) * (1 + sp.exp(y))), (1e60, 200), (1e5, 30)),
        (1 / sp.sqrt(x**2 + y**2), (1e-105, 1e-105), (1e-14, 1e-14)),
        (1 / sp.sqrt(x**2 + y**2), (1e120, 1e120), (1e16, 1e16)),
        ((x**2 + y**2) ** -3, (1e-40, 0), (1e-5, 0)),
        (((x - y) ** 2 + y**2) ** sp.Rational(-3, 2), (3e-70, 1e-70), (3e-9, 1e-9)),
        (1 / (x * y + y**3), (1e-80, 1e-80), (1e-10, 1e-10)),
        (y / sp.gamma(x), (1e-200, 1), (1e-25, 1)),
        (1 / (y + sp.gamma(x)), (1e-200, 1), (1e-25, 1)),
        (y / sp.gamma(x), (120, 1), (25, 1)),
        (y / (1 + sp.factorial(x)) ** 2, (70, 1), (15.5, 1)),
    ],
    ids=str,
)
def test_the_square_of_a_divisor_may_leave_the_range(expr, in_float64, in_float32, device, dtype):
    point = np.array(in_float64 if dtype == "float64" else in_float32, dtype)[:, None]
    _, got = alkajit.lambdify([x, y], expr, device=device).value_and_grad([x])(*point)
    np.testing.assert_allclose(
        got, exact_expression([x, y], expr.diff(x), *point), rtol=50 * np.finfo(dtype).eps
    )


def test_a_divisor_from_outside_a_loop(device):
    expr = sp.Sum(sp.sin(i * x) / (x**2 + y**2), (i, 1, 40))
    _, got = alkajit.lambdify([x, y], expr, device=device).value_and_grad([x])(XS, 2.0)
    np.testing.assert_allclose(got, exact_expression([x], expr.doit().diff(x).subs(y, 2), XS), rtol=1e-11)


@pytest.mark.slow
def test_a_deep_expression_takes_no_stack():
    expr, value, derivative = x, 0.5, 1.0
    for _ in range(3000):
        expr, value, derivative = sp.sin(expr, evaluate=False), np.sin(value), derivative * np.cos(value)
    assert alkajit.lambdify([x], expr, device="cpu").value_and_grad([x])(0.5) == pytest.approx(
        [value, derivative]
    )


def test_a_pullback_can_be_pulled_back():
    first = alkajit.lambdify([x, n], sp.Product(x + i, (i, 1, n)))._function.pullback((WrtArg(0),), (0,))
    assert first([1.0, 3.0, 2.0]) == [2 * 26]
    assert first.pullback((WrtArg(0), WrtArg(2)), (0,))([1.0, 3.0, 2.0, 1.0]) == [2 * 18, 26]


def test_a_gradient_is_pickled(device):
    table = sp.IndexedBase("c", shape=(2,))
    g = alkajit.lambdify([x, table], table[0] * x**2 + table[1], device=device).value_and_grad([x, table])
    value, by_x, by_table = pickle.loads(pickle.dumps(g))(3, [2, 1])
    assert (value, by_x, by_table.tolist()) == (19, 12, [9, 1])


TABLE = sp.IndexedBase("c")


@pytest.mark.parametrize(
    ("expr", "wrt", "error", "message"),
    [
        ([x], [x], NotImplementedError, "one number"),
        (sp.Matrix([x, y]), [x], NotImplementedError, "one number"),
        (x > y, [x], NotImplementedError, "one number"),
        (x, [a], ValueError, "a, in wrt, is not among"),
        (x, [sp.Symbol("x")], ValueError, "same assumptions"),
        (x, [x + y], ValueError, "not among"),
        (x, [1], TypeError, "of type int"),
        (x, {x, y}, TypeError, "no order"),
        (x, [(x, (x, y))], ValueError, "several shapes"),
        (TABLE[0], [TABLE], NotImplementedError, "needs its shape"),
        (TABLE[0], [TABLE[i]], NotImplementedError, "no fixed entry"),
        (TABLE[0], [TABLE[0, 1]], ValueError, "indices"),
        (TABLE[0] * TABLE[-1], [TABLE[0]], NotImplementedError, "both ends"),
    ],
)
def test_what_is_refused(expr, wrt, error, message):
    with pytest.raises(error, match=message) as raised:
        alkajit.lambdify([x, y, TABLE], expr).value_and_grad(wrt)
    assert isinstance(raised.value, alkajit.AlkajitError)
