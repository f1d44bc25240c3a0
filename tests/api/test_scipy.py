"""`low_level_callable`, and compiled functions as SciPy's solvers call them."""

import ctypes
import gc
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit import lambdify
from alkajit.runtime import cache
from tests.support import x, y, z

integrate, optimize = pytest.importorskip("scipy.integrate"), pytest.importorskip("scipy.optimize")
a, b, k, t = sp.symbols("a b k t")


def low_level(args, expr, **options):
    return lambdify(args, expr, **options).low_level_callable()


@pytest.mark.parametrize(
    ("expr", "value", "integral"),
    [
        (sp.exp(-a * x**2), 2, math.sqrt(math.pi / 8) * math.erf(math.sqrt(2))),
        (sp.Sum(x**k, (k, 0, a)), 99, sum(1 / n for n in range(1, 101))),
        (sp.Piecewise((sp.log(x - a), x > a), (0, True)), 0.5, (math.log(0.5) - 1) / 2),
        (sp.legendre(a, x) ** 2, 7, 1 / 15),
        (abs(sp.exp(sp.I * x) + a) ** 2, 1, 2 + 2 * math.sin(1)),
        (sp.Matrix([a]), 4, 4),
        (sp.S(3), 0, 3),
    ],
    ids=str,
)
def test_quad(expr, value, integral):
    assert integrate.quad(low_level([x, a], expr), 0, 1, args=(value,))[0] == pytest.approx(integral, 1e-9)


def test_several_variables_groups_and_unused_arguments():
    f = low_level([(x, y), t, [z, (a, b)]], x * y**2 * z**3 * a + b)
    assert integrate.quad(f, 0, 1, args=(2, 9, 3, 5, 7))[0] == pytest.approx(277)
    assert integrate.dblquad(f, 0, 3, 0, 1, args=(9, 3, 5, 7))[0] == pytest.approx(628.5)
    assert integrate.tplquad(f, 0, 2, 0, 3, 0, 1, args=(3, 5, 7))[0] == pytest.approx(1257)
    assert integrate.nquad(f, [(0, 1), (0, 3), (0, 2), (0, 4)], args=(5, 7))[0] == pytest.approx(3048)


def test_it_runs_on_the_cpu_in_float64_whatever_the_options():
    f = low_level(x, sp.exp(-x) / 3, device="cuda", dtype="float32")
    assert integrate.quad(f, 0, np.inf)[0] == pytest.approx(1 / 3, 1e-13)


def test_no_python_runs_for_a_point():
    f, calls = low_level(x, sp.sin(100 * x)), []
    sys.setprofile(lambda *event: calls.append(event))
    try:
        points = integrate.quad(f, 0, 3, full_output=True, limit=200)[2]["neval"]
    finally:
        sys.setprofile(None)
    assert len(calls) < 50 < 1000 < points


@pytest.mark.parametrize("args", [(), (1,), (1, 2, 3)])
def test_a_wrong_number_of_args_raises_in_its_own_thread(args):
    f = low_level([x, (a, b)], x + a)
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(integrate.quad, f, 0, 1, args).exception()
    assert type(pickle.loads(pickle.dumps(error))) is alkajit.errors.ArgumentTypeError
    with pytest.raises(TypeError, match=r"\(x, \(a, b\)\) takes 3 number"):
        integrate.dblquad(f, 0, 1, 0, 1, args[1:] if args else (1, 2))
    assert integrate.quad(f, 0, 1, (1, 2))[0] == pytest.approx(1.5)


def test_a_loop_of_no_integer_length_gives_nan():
    with pytest.warns(integrate.IntegrationWarning):
        assert math.isnan(integrate.quad(low_level([x, a], sp.Sum(x**k, (k, 0, a))), 0, 1, (2.5,))[0])


def test_it_outlives_its_function_and_the_caches():
    callables = []
    for power in range(5):
        callables.append(low_level(x, x**power))
        cache._recent.clear()
    gc.collect()
    assert [1 / integrate.quad(f, 0, 1)[0] for f in callables] == pytest.approx([1, 2, 3, 4, 5])


def test_threads_share_it():
    f = low_level([x, a], sp.Sum(x + k, (k, 1, a)))

    def at(value):  # ctypes lets go of the GIL, which quad does not
        return f.function(2, (ctypes.c_double * 2)(value, 10**5), f.user_data)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(at, range(200))) == [10**5 * (n + 50_000.5) for n in range(200)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lambdify(x, [x, x**2]), "2 outputs"),
        (lambda: lambdify(x, sp.eye(2) * x), "4 outputs"),
        (lambda: lambdify(x, x).value_and_grad([x]), "2 outputs"),
        (lambda: lambdify(x, []), "0 outputs"),
        (lambda: lambdify(x, sp.exp(sp.I * x)), "complex"),
        (lambda: lambdify(x, sp.sqrt(x), dtype=complex), "complex"),
        (lambda: lambdify(x, x > 0), "condition"),
        (lambda: lambdify([x, sp.IndexedBase("c")], x * sp.IndexedBase("c")[0]), "c is a table"),
        (lambda: lambdify([], 1), "arguments, not 0"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(alkajit.errors.UnsupportedError, match=cause):
        make().low_level_callable()


def test_without_scipy_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(alkajit.AlkajitError, match="needs SciPy"):
        low_level(x, x)


def test_curve_fit_counts_the_parameters():
    xs = np.linspace(0, 2, 30)
    fitted, _ = optimize.curve_fit(lambdify([x, a, b], a * sp.exp(-b * x)), xs, 3 * np.exp(-xs / 2))
    assert fitted == pytest.approx([3, 0.5])


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("has_jacobian", [False, True])
def test_solve_ivp(vectorized, has_jacobian):
    args, rates = [t, (x, y), a], [-a * x, 1]
    jac = lambdify(args, sp.Matrix(rates).jacobian([x, y])) if has_jacobian else None
    solution = integrate.solve_ivp(
        lambdify(args, rates), (0, 1), [1, 0], "Radau", args=(2,), jac=jac, vectorized=vectorized, rtol=1e-8
    )
    assert solution.y[:, -1] == pytest.approx([math.exp(-2), 1], 1e-5)


def test_minimize_takes_a_summed_gradient(device):
    data = np.random.default_rng(0).normal(1, 2, 1000)
    f = lambdify([(a, b), x], (x - a) ** 2 / (2 * sp.exp(2 * b)) + b, device=device).value_and_grad([(a, b)])
    fit = optimize.minimize(f.mean, [0, 0], args=(data,), jac=True, tol=1e-8)
    assert fit.x == pytest.approx([data.mean(), np.log(data.std())], 1e-6)
