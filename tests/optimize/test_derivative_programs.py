"""Jacobians and Hessians take few operations, and the optimiser keeps their range."""

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import x

t, v = sp.Symbol("t"), sp.symbols("v:6")


def operations(function, *values):
    return function.explain(np.ones(1000), *values).operations_after


def test_the_entries_between_a_mixtures_components_take_one_product_each():
    def count(components):
        parameters = sp.symbols(f"p:{components}(:3)")
        triples = zip(*[iter(parameters)] * 3, strict=True)
        density = sum(w * sp.exp(-((x - m) ** 2) / (2 * s**2)) / s for w, m, s in triples)
        hessian = alkajit.lambdify([x, parameters], sp.log(density)).hessian(parameters)
        return operations(hessian, np.ones(len(parameters)).tolist())

    assert count(6) - 2 * count(5) + count(4) == 3 * 3  # the second difference leaves one block


def test_an_inverse_cube_and_its_derivatives_need_no_division(device, dtype):
    force = x / (x**2 + t**2) ** sp.Rational(3, 2)
    hessian = alkajit.lambdify([x, t], force, device=device).hessian([x, t])
    values = np.random.default_rng(0).uniform(0.5, 2, (2, 100)).astype(dtype)
    expected = sp.lambdify([x, t], sp.hessian(force, [x, t]))(*values.astype(np.longdouble))
    assert (abs(hessian(*values) - expected) <= 32 * np.finfo(dtype).eps * abs(expected).max((0, 1))).all()
    assert "div" not in hessian.explain(*values).counts_after


@pytest.mark.parametrize("form", [lambda u: u, lambda u: u**2, lambda u: v[0] * u])
def test_no_product_joins_two_reciprocals_of_a_tiny_density(device, dtype, form):
    terms = [v[0] * v[1] * v[4], v[1] ** 2 * v[5], v[1] * v[2] ** 2, v[1] * v[5] ** 2]
    density = sum(term * sp.exp(-t) for term in terms) + sum(one * sp.exp(one * x - t) for one in v[2:5])
    density += sp.exp(-t - (x - v[3]) ** 2 / v[0] ** 2) / v[3]
    shifts = np.array([0, 1, -1], dtype) * (500 if dtype == "float64" else 60)
    f = alkajit.lambdify([x, t, v], form(sp.log(density) + t), device=device)  # which does not depend on t
    for wrt in (v, [v[3], v[1]]):
        got = f.hessian(wrt)(np.full(3, 0.9, dtype), shifts, np.linspace(0.7, 1.4, 6).tolist())
        assert abs(got - got[..., :1]).max() < 1e4 * np.finfo(dtype).eps
