"""Expressions that are deep, wide or heavily shared."""

import math

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.frontend.lowering import scalars
from alkajit.optimize import reroll
from alkajit.support.limits import OPERATIONS
from tests.support import exact, ulps, x, y
from tests.support.expressions import add, iterate, mul

k = sp.Symbol("k", integer=True)


def test_a_graph_is_never_walked_as_a_tree(device):
    def step(v):
        return add(sp.sin(v, evaluate=False), mul(sp.Rational(1, 3), sp.cos(v, evaluate=False)))

    values = np.array([0.2, 2])
    expected = exact(lambda v: iterate(lambda u: mpmath.sin(u) + mpmath.cos(u) / 3, v, 60), values)
    f = alkajit.lambdify(x, iterate(step, x, 60), device=device)
    assert ulps(f(values), expected).max() <= 8
    assert f(0.2 + 0j) == pytest.approx(expected[0], rel=1e-14)
    assert "too large" in f.__doc__


@pytest.mark.slow
def test_depth_is_not_limited_by_pythons_stack(device):
    expr = iterate(lambda v: add(mul(sp.cos(v, evaluate=False), y), x), x, 10_000)
    got = alkajit.lambdify([x, y], expr, device=device)(np.array([0.25, 2]), 0.5)
    assert got == pytest.approx(
        [iterate(lambda v, p=p: math.cos(v) / 2 + p, p, 10_000) for p in (0.25, 2)], rel=1e-14
    )


@pytest.mark.slow
def test_a_sum_of_a_hundred_thousand_terms(device):
    expr = add(*(sp.Pow(add(x, term), -1, evaluate=False) for term in range(1, 100_001)))
    values = np.array([0.5, 77.25])
    expected = exact(lambda v: mpmath.digamma(v + 100_001) - mpmath.digamma(v + 1), values)
    assert alkajit.lambdify(x, expr, device=device)(values) == pytest.approx(expected, rel=1e-13)


def _series(count):
    """Build a sum of alternating sines, cosines and conditions, and a NumPy function that evaluates it."""
    a, b = np.random.default_rng(1).uniform(0.5, 1, (2, count))
    terms = []
    for p, q in zip(map(sp.Float, a), map(sp.Float, b), strict=True):
        step = sp.Piecewise((mul(q, y), sp.Lt(x, p, evaluate=False)), (p, True), evaluate=False)
        terms += mul(p, sp.sin(mul(q, x), evaluate=False), sp.exp(y)), sp.cos(mul(q, x), evaluate=False), step
    return add(*terms), lambda u, v: (
        a * np.sin(b * u) * np.exp(v) + np.cos(b * u) + np.where(u < a, b * v, a)
    ).sum()


def test_like_terms_are_rerolled_into_loops_that_change_no_bit(device, dtype, monkeypatch):
    expr, oracle = _series(40)
    exprs, values = [expr, sp.Sum(k * x, (k, 1, 99))], np.linspace(0, 1, 21, dtype=dtype)
    monkeypatch.setattr(scalars, "_MAX_MIXED_TERMS", 0)
    plain = alkajit.lambdify([x, y], exprs, device=device, math="strict")(values, 0.5)
    monkeypatch.setattr(reroll, "_MIN_RUN", 8)
    assert np.array_equal(alkajit.lambdify([x, y], exprs, device=device, math="strict")(values, 0.5), plain)
    got = alkajit.lambdify([x, y], expr, device=device)(values, 0.5)
    np.testing.assert_allclose(
        got, [oracle(value, 0.5) for value in values.tolist()], 30 * np.finfo(dtype).eps
    )


@pytest.mark.slow
def test_a_long_series_gives_a_short_kernel(assemble):
    ptx = alkajit.compile_cuda(_series(600)[0], [x, y], arch="sm_75").ptx
    assert ptx.count("\n") < 2000
    assemble(ptx, "sm_75")


def test_hundreds_of_sines_call_one_copy(dtype, assemble):
    expr = [sp.sin(x + term) for term in range(250)]
    ptx = alkajit.compile_cuda(expr, [x], arch="sm_75", dtype=dtype).ptx
    assert ptx.count("fma.rn") < 40
    assemble(ptx, "sm_75")


@pytest.mark.slow
def test_thousands_of_arguments_and_outputs(device):
    symbols = sp.symbols("p:3000")
    columns = np.random.default_rng(0).integers(0, 9, (3000, 21)).astype(float)
    columns[::3] = columns[::3, :1]
    values = [column if number % 3 else float(column[0]) for number, column in enumerate(columns)]
    exprs = sp.Matrix([mul(symbols[number], symbols[number - 1]) for number in range(0, 3000, 2)])
    total, products = alkajit.lambdify(symbols, [add(*symbols), exprs], device=device)(*values)
    assert np.array_equal(total, columns.sum(axis=0))
    assert np.array_equal(products[:, 0], (columns * np.roll(columns, 1, axis=0))[::2])


def test_too_many_operations_are_refused_before_any_is_lowered(monkeypatch):
    monkeypatch.setattr(OPERATIONS, "most", 100)
    sines = [sp.sin(add(x, term), evaluate=False) for term in range(34)]
    assert alkajit.lambdify(x, add(*sines[:33]))(0) == pytest.approx(sum(map(math.sin, range(33))))
    with pytest.raises(alkajit.UnsupportedError, match="over 100 operations"):
        alkajit.lambdify(y, add(*sines))  # lowering would find that x is no argument
    a = sp.MatrixSymbol("a", 8, 8)
    for expr in (a * a.T, a.inv()):
        with pytest.raises(alkajit.UnsupportedError, match="over 100 operations"):
            alkajit.lambdify(a, expr)
