"""Whole expressions: real workloads, random ones, and the promises of the math modes."""

import functools

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import alkajit
from benchmarks.workloads import WORKLOADS
from tests.support import exact_expression, ulps, x, y, z


@functools.cache
def solved(name):
    workload = WORKLOADS[name]()
    inputs = workload.inputs(37)
    return workload, inputs, workload.exact(inputs, range(37))


@pytest.mark.parametrize("math", ["strict", "safe"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name, math, device, dtype):
    workload, inputs, expected = solved(name)
    got = np.array(
        alkajit.lambdify(workload.args, workload.exprs, device=device, dtype=dtype, math=math)(*inputs)
    )
    assert got.dtype == dtype
    assert (abs(got - expected) <= 200 * np.finfo(dtype).eps * abs(expected).max(axis=1, keepdims=True)).all()


def _grow(children):
    """Every expression stays positive, so that nothing cancels and a tight bound holds."""
    pairs = st.tuples(children, children)
    exponents = st.sampled_from([-3, -2, -1, 2, 3, sp.S.Half, -sp.S.Half, sp.Rational(3, 2), 0.25])
    return st.one_of(
        pairs.map(lambda p: p[0] + p[1]),
        pairs.map(lambda p: p[0] * p[1]),
        pairs.map(lambda p: p[0] / p[1]),
        pairs.map(lambda p: (3 * p[0] - p[0] * sp.tanh(p[1])) / (1 + p[1]) + 1 / (1 + p[1]) ** 2),
        st.tuples(children, exponents).map(lambda p: p[0] ** p[1]),
        st.tuples(st.sampled_from([sp.atan, sp.asinh, sp.erf]), children).map(lambda p: p[0](p[1])),
    )


EXPRESSIONS = st.recursive(st.sampled_from([x, y, z, sp.Rational(2, 3) * x, sp.pi * y]), _grow, max_leaves=8)


@pytest.mark.slow
@settings(max_examples=40)
@given(exprs=st.lists(EXPRESSIONS, min_size=1, max_size=3), math=st.sampled_from(["strict", "safe"]))
def test_random_expressions(device, exprs, math):
    columns = np.random.default_rng(3).uniform(0.5, 2, (3, 9))
    results = alkajit.lambdify([x, y, z], exprs, device=device, math=math)(*columns)
    for expr, got in zip(exprs, results, strict=True):
        assert ulps(got, exact_expression([x, y, z], expr, *columns)).max() <= 64


def test_strict_math_rounds_as_written(device, dtype):
    a, b, c = np.random.default_rng(4).uniform(-2, 2, (3, 1000)).astype(dtype)
    grouped = sp.Add(x, sp.Add(y, z, evaluate=False), evaluate=False)
    exprs = [x * y + z, x / z, y / z, 3 * x * y, grouped]
    got = alkajit.lambdify([x, y, z], exprs, device=device, math="strict")(a, b, c)
    assert np.array_equal(got, [a * b + c, a / c, b / c, 3 * a * b, a + (b + c)])


@pytest.mark.parametrize(
    "expr",
    [
        sp.sqrt(x**2 - y**2),
        sp.sqrt(x**3 - y**3),
        sp.acosh(x / y),
        sp.acos(x / y),
        sp.cbrt(3 * x * z - 3 * y * z),
        sp.sqrt(sp.log(x / y)),
        sp.sqrt(sp.sin(x**2 - y**2)),
        sp.sqrt(sp.exp(x**2 - y**2) - 1),
        sp.sqrt(x**0.3 - y**0.3),
        sp.exp(-1 / (x**2 - y**2)),
        sp.exp(-1 / (1 - x**2 / y**2)),
    ],
    ids=str,
)
def test_safe_math_keeps_exact_cancellation_at_the_edge_of_a_domain(expr, device, dtype):
    values = np.random.default_rng(5).uniform(1, 9, 1000).astype(dtype)
    tempting = [z / y, 1 / y, x**0.7]  # they invite a shared reciprocal and logarithm
    got, *_ = alkajit.lambdify([x, y, z], [expr, *tempting], device=device)(values, values, values[::-1])
    assert not got.any()


@pytest.mark.parametrize(
    ("expr", "low", "high"),
    [
        (x**20 - 1, 0.9, 1.1),
        (sp.exp(x**6), 2, 2.5),
        (sp.log(x**16), 0.9, 1.1),
        ((x**24 + 1) ** 24, 1, 2),
        (x**2.75 * sp.exp(-(x**3.625)), 2, 4),
        (sp.exp(1 / x**4) + 1 / x, 0.3, 0.5),
        (sp.exp(x**-2.25) + x**-1.125, 0.1, 0.3),
    ],
    ids=str,
)
def test_safe_math_stays_near_strict_where_errors_are_amplified(expr, low, high, device):
    values = np.random.default_rng(6).uniform(low, high, 2000)
    expected = exact_expression([x], expr, values)
    strict, safe = (
        np.percentile(ulps(alkajit.lambdify(x, expr, device=device, math=math)(values), expected), 99)
        for math in ("strict", "safe")
    )
    assert safe <= max(4 * strict, 16)


def test_shared_reciprocals_overflow_no_sooner_than_the_denominator(device):
    f = alkajit.lambdify([x, y, z], [1 / x, 1 / z, 1 / y, 1 / (x * y * z)], device=device)
    assert f(1e-200, 1e200, 1e-200)[-1] == pytest.approx(1e200)


def test_safe_math_keeps_a_small_coefficient_first(device):
    mass = np.float32(2e22)
    assert alkajit.lambdify([x, y], 6.674e-11 * x * y, device=device)(mass, mass) == pytest.approx(2.6696e34)


def test_names_stay_out_of_the_code(device):
    names = [r"\dot{q}_1", "lambda", "a b", "%tid.x", '"q"\n', "θ′", "sin", "α.b", "twin"]
    symbols = [*map(sp.Symbol, names), sp.Symbol("twin", positive=True), sp.Dummy("twin")]
    f = alkajit.lambdify(symbols, sum(2**k * symbol for k, symbol in enumerate(symbols)), device=device)
    assert list(f(*np.eye(len(symbols)))) == [2**k for k in range(len(symbols))]
