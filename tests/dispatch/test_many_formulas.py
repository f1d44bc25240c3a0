"""Many different formulas on one data set, which are interpreted."""

import functools
import itertools
import math

import numpy as np
import pytest
import scipy.special
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from alkajit.ir import Op
from alkajit.ir.analysis import formulas
from alkajit.planning import specialization, tiers
from alkajit.support.cores import single_threaded
from tests.support import x, y, z
from tests.support.libraries import read
from tests.support.reductions import REDUCTIONS, reduced_by_numpy

pytestmark = pytest.mark.auto_tier

# Each takes SymPy or NumPy, two values and a constant. Those of positive values have no cancellation.
SHAPES = [
    lambda m, u, v, c: c * u + v,
    lambda m, u, v, c: (u + c) ** 3 / v,
    lambda m, u, v, c: m.exp(-c * u) * v**1.5,
    lambda m, u, v, c: m.sqrt(u**3 + c * v),
    lambda m, u, v, c: (m.sin(c * u) + 2) ** 2,
    lambda m, u, v, c: m.log(u * v + c + 2) + u * v,
]
FEW = 100  # which count as many, under `few_are_many`


def population(library, values, count):
    cases = itertools.cycle(itertools.product(itertools.permutations(values, 2), SHAPES))
    constants = np.linspace(0.5, 1.5, count).tolist()
    return [shape(library, *pair, c) for c, (pair, shape) in zip(constants, cases, strict=False)]


@functools.cache
def expressions(count):
    return population(sp, (x, y, z), count)


def columns(shape, dtype="float64"):
    return list(np.random.default_rng(0).uniform(0.5, 2, (3, *shape)).astype(dtype))


def placed(device, values):
    return [alkajit.to_device(one) if device == "cuda" and np.ndim(one) else one for one in values]


def stacked(results):
    return np.array(list(map(read, results)))


@pytest.fixture
def few_are_many(monkeypatch):
    monkeypatch.setattr(formulas, "MIN_FORMULAS", FEW - 10)


@pytest.fixture
def no_compiling(monkeypatch):
    """Fail if a kernel of the function's own is compiled, or is queued for that."""
    kernels = []

    def noted(make, *arguments):
        kernels.append(kernel := make(*arguments))
        kernel._submit = lambda: pytest.fail("a compile was queued")
        return kernel

    for name in ("tiered", "tiered_reduction"):
        monkeypatch.setattr(specialization, name, functools.partial(noted, getattr(specialization, name)))
    yield
    assert not any(kernel.native for kernel in kernels)


def test_hundreds_of_losses_are_reduced_and_called_without_compiling(device, no_compiling):
    count, data = formulas.MIN_FORMULAS + 1, columns([1001])
    f = alkajit.lambdify([x, y, z], [(one + z) ** 2 for one in expressions(count)], device=device)
    expected = (np.array(population(np, data, count)) + data[2]) ** 2
    values = placed(device, data)
    for _ in range(3):
        assert_allclose(stacked(f.mean(*values)), expected.mean(1), rtol=1e-14)
        assert_allclose(stacked(f(*values)), expected, rtol=1e-14)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_each_reduction_of_a_matrix_over_any_axes(device, name, few_are_many, no_compiling):
    data, scale = columns([7, 61]), 0.25
    f = alkajit.lambdify([x, y, z], sp.Matrix(expressions(FEW)), device=device)
    expected = np.array(population(np, [data[0], data[1][:1], scale], FEW), object)
    expected = np.array([np.broadcast_to(one, (7, 61)) for one in expected])[:, None]
    for axis, same in [(None, (2, 3)), (0, 2), (1, 3)][: 3 if name in ("sum", "argmax") else 1]:
        got = read(getattr(f, name)(*placed(device, [data[0], data[1][:1].copy(), scale]), axis=axis))
        wanted = reduced_by_numpy(name, expected.astype(np.longdouble), same)
        with np.errstate(over="ignore", under="ignore"):
            assert_allclose(got, wanted.astype(got.dtype), rtol=1e-11, atol=1e-300)


def test_long_rows_give_the_same_bits_with_any_threads_and_once_compiled(device, dtype, few_are_many):
    data = columns([30_011], dtype)
    f = alkajit.lambdify([x, y, z], expressions(FEW), device=device)
    got = stacked(f.sum(*placed(device, data)))
    assert got.dtype == dtype
    expected = np.sum(population(np, np.float64(data), FEW), axis=1)
    assert_allclose(got, expected, rtol=8 * np.finfo(dtype).eps)
    with single_threaded():
        assert_array_equal(stacked(f.sum(*placed(device, data))), got)
    f.compile(*placed(device, data), reduction="sum")
    assert_array_equal(stacked(f.sum(*placed(device, data))), got)


def test_many_short_rows(device, few_are_many):
    data = columns([700, 3])
    f = alkajit.lambdify([x, y, z], sp.Array(expressions(FEW)), device=device)
    got = read(f.sum(*placed(device, data), axis=1))
    assert_allclose(got, np.sum(population(np, data, FEW), axis=2), rtol=1e-14)


@pytest.mark.gpu
def test_a_captured_reduction_gives_the_same_bits(few_are_many, no_compiling):
    f, values = alkajit.lambdify([x, y, z], sp.Array(expressions(FEW))), placed("cuda", columns([5000]))
    with alkajit.capture() as graph:
        captured = f.mean(*values)
    graph.launch()
    assert_array_equal(read(captured), read(f.mean(*values)))


def test_odd_formulas_spoil_no_other(device, few_are_many, no_compiling):
    u, v, _ = data = columns([333])
    k = sp.Symbol("k", integer=True)
    with np.errstate(all="ignore"):
        odd = {
            sp.Float(2.5): 2.5,
            sp.S.Zero: 0,
            x: u,
            expressions(FEW)[3]: population(np, data, FEW)[3],
            x > y: u > v,
            sp.log(x - 1): np.log(u - 1),
            sp.exp(900 * x): np.exp(900 * u),
            sp.zoo * x: math.nan,
            sp.besselj(0, x) + sp.gamma(y): scipy.special.j0(u) + scipy.special.gamma(v),
            sp.Piecewise((x, x > 1), (y, True)): np.where(u > 1, u, v),
            sp.Sum(x / (k + y), (k, 1, 50)): sum(u / (n + v) for n in range(1, 51)),
        }
    half, usual = FEW // 2, expressions(FEW)
    f = alkajit.lambdify([x, y, z], [*usual[:half], *odd, *usual[half:]], device=device)
    got = stacked(f.mean(*placed(device, data)))
    assert_allclose(got[half:-half], list(map(np.mean, odd.values())), rtol=1e-14)
    alone = alkajit.lambdify([x, y, z], usual, device=device).mean(*placed(device, data))
    assert_allclose([*got[:half], *got[-half:]], stacked(alone), rtol=5e-16)


def test_one_long_loop_does_not_get_the_others_compiled(few_are_many, no_compiling):
    k, (u, v, w) = sp.Symbol("k", integer=True), columns([500])
    f = alkajit.lambdify([x, y, z], [sp.Sum(x / (k + y), (k, 1, 8000)), *expressions(FEW)], device="cpu")
    with single_threaded():
        got = f.mean(u, v, w)[0]
    assert_allclose(got, np.mean(u * (scipy.special.psi(v + 8001) - scipy.special.psi(v + 1))), rtol=1e-14)


def test_small_calls_get_them_compiled_in_the_end(few_are_many, monkeypatch):
    queued, submit = [], tiers.TieredKernel._submit
    monkeypatch.setattr(
        tiers.TieredKernel,
        "_submit",
        lambda self: queued.append(self) if self._defers_compile else submit(self),
    )
    f, data = alkajit.lambdify([x, y, z], sp.Array(expressions(FEW)), device="cpu"), columns([2])
    is_queued = [bool(queued) for _ in range(10_200) if f(*data).size]
    assert (is_queued[5000], is_queued[-1]) == (False, True)


@pytest.mark.parametrize(
    ("shape", "op", "most"),
    [
        (lambda m, u, v, c: u**c * v, Op.POW, 0),
        (lambda m, u, v, c: v / m.sqrt(u + c), Op.SQRT, 0),
        (lambda m, u, v, c: m.exp(-c * u) * m.exp(c * v) * u, Op.EXP, FEW),
    ],
)
def test_slow_functions_are_still_rewritten(shape, op, most, few_are_many):
    constants, (u, v, _) = np.linspace(0.51, 0.99, FEW).tolist(), columns([50])
    f = alkajit.lambdify([x, y], [shape(sp, x, y, c) for c in constants])
    program = f._function.dispatcher.plan([u, v]).main.program
    assert program.has_many_formulas
    assert len(program.positions(op)) <= most
    assert_allclose(f(u, v), [shape(np, u, v, c) for c in constants], rtol=2e-15)


def test_complex_formulas(device, few_are_many, no_compiling):
    data = columns([100])
    f = alkajit.lambdify([x, y, z], [x + sp.I * y, x > 1, *(z * x + n for n in range(FEW))], device=device)
    first, above, *rest = map(read, f.sum(*placed(device, [data[0], data[1], data[2] * (1 + 2j)])))
    assert (above, above.dtype) == ((data[0] > 1).sum(), np.int64)
    assert_allclose(first, (data[0] + 1j * data[1]).sum(), rtol=1e-14)
    assert_allclose(rest, (data[2] * (1 + 2j) * data[0]).sum() + 100 * np.arange(FEW), rtol=1e-14)


def test_the_rewrites_for_accuracy_still_apply(device, few_are_many):
    a, b, m = sp.symbols("a b m")
    exact = {
        x * y - a * b: 0,
        5.67e-8 * m * x**4 - 5.67e-8 * m * a**4: 0,
        x * y * z / 7 - a * b * z / 7: 0,
        sp.sin(x * y + z) - sp.sin(a * b + z): 0,
        sp.sqrt(x**3 - a**3): 0,
        sp.sqrt(x * y + z): None,  # which rounds the operand of one sine above, and not that of the other
        (m - 1700000000) / 3600: 1 / 3600,
        sp.exp(z / 2**80) - 1: None,
    }
    f = alkajit.lambdify([x, y, z, a, b, m], [*exact, *expressions(FEW)], device=device)
    u, v, w = columns([200])
    got = stacked(f(*placed(device, [u, v, w, u, v, np.full(200, 1700000001.0)]))[: len(exact)])
    for row, value in zip(got, exact.values(), strict=True):
        assert value is None or set(row) == {value}
    assert_allclose(got[-1], w / 2**80, rtol=1e-15)


def test_out_may_be_an_input(device, few_are_many):
    data = columns([500])
    f, values = alkajit.lambdify([x, y, z], expressions(FEW), device=device), placed(device, np.array(data))
    out = [values[0], *placed(device, np.empty((FEW - 1, 500)))]
    f(*values, out=out)
    assert_allclose(stacked(out), population(np, data, FEW), rtol=1e-14)


def test_outputs_that_share_their_work_are_not_many_formulas(few_are_many):
    def is_many(exprs):
        f = alkajit.lambdify([x, y, z], exprs)
        return formulas.are_many_formulas(f._function.dispatcher.specialization(frozenset()).routine.program)

    shared = sp.Add(*expressions(FEW))
    assert is_many(expressions(FEW))
    assert is_many([shared, *expressions(FEW)])
    assert not is_many(expressions(FEW)[: FEW // 2] * 2)
    assert not is_many([shared * (x + n) for n in range(FEW)])


def test_their_jacobian_is_rewritten_as_briefly_but_shares_reciprocals(device, few_are_many):
    u = sp.symbols(f"u:{FEW}")
    rates = [u[n - 1] * u[n] / (2 + u[n] + u[n - 2]) for n in range(FEW)]
    jacobian = alkajit.lambdify([u], sp.Array(rates), device=device).jacobian([u], sparse=True)
    values = np.random.default_rng(0).uniform(0.5, 2, (FEW, 5))
    entries = [
        rates[row].diff(u[column]) for row, column in zip(jacobian.rows, jacobian.columns, strict=True)
    ]
    assert_allclose(jacobian(values), sp.lambdify([u], entries)(values), rtol=1e-14)
    report = jacobian.explain(values)
    assert report._program.has_many_formulas
    assert report.counts_after["div"] == FEW
