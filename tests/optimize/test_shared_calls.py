"""A derivative shares the value's calls, and stays right at 0, at infinity and near overflow."""

import itertools

import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy.codegen.numpy_nodes import logaddexp

import alkajit
from alkajit.ir import Op
from tests.support import ulps, x, y, z

a, p = sp.Symbol("a"), sp.Symbol("p", positive=True)
CALLS = {op.name.lower() for op in Op if op.spec.is_call} - {"rsqrt"}
ARRHENIUS = sum((k + 2) * p ** (0.37 * k - 0.9) * sp.exp(-(k + 1.5) / p) * x * y**k for k in range(6))


def calls(function, dtype="float64"):
    counts = function.explain(*[np.ones(1000, dtype)] * 4, 1.5).counts_after
    return sum(count for name, count in counts.items() if name in CALLS)


@pytest.mark.parametrize(
    "expr",
    [
        ARRHENIUS,
        x**1.5,
        x**9.3,
        x**100,
        x**a,
        (1 + x**2) ** -a,
        x**a / (1 + x**a),
        sp.tanh(y * sp.tanh(x * z + 1)),
        sp.sech(x) + sp.csch(y) + sp.coth(z) + sp.cot(p),
        sp.log(sp.cosh(x)) + sp.sinh(y),
        p**3 / (sp.exp(p) - 1),
        sp.atan2(y, x),
        logaddexp(x, y),
    ],
    ids=lambda expr: str(expr)[:30],
)
def test_derivatives_make_no_further_call(expr, dtype):
    f = alkajit.lambdify([x, y, z, p, a], expr)
    assert calls(f.value_and_grad([x, y, z, p]), dtype) <= calls(f, dtype)
    assert calls(f.hessian([x, y, z, p]), dtype) <= calls(f, dtype)


def test_a_varying_exponent_adds_only_a_logarithm():
    assert calls(alkajit.lambdify([x, y, z, p, a], x**y).value_and_grad([x, y])) == 2


def test_a_value_that_only_marks_nan_is_not_called(device):
    h = alkajit.lambdify([x, y, z, p, a], -sp.log(x * y + 1), device=device).hessian([x])
    assert calls(h) == 0
    got = h(np.array([1, -3, np.nan]), np.ones(3), 0, 0, 0)
    np.testing.assert_allclose(got[0, 0], [0.25, np.nan, np.nan])
    assert calls(alkajit.lambdify([x, y, z, p, a], [sp.atan(x), -sp.erf(y)]).jacobian([x, y])) == 1


def test_merged_exponentials_keep_their_accuracy(device, dtype):
    args = [p, x, y]
    values = np.random.default_rng(0).uniform(0.5, 2, (3, 50)).astype(dtype)
    exact = sp.lambdify(args, [ARRHENIUS, *map(ARRHENIUS.diff, args)], "mpmath")
    with mpmath.workprec(120):
        expected = np.array([exact(*map(mpmath.mpf, point)) for point in values.T.tolist()], float).T
    got = alkajit.lambdify(args, ARRHENIUS, device=device).value_and_grad(args)(*values)
    assert ulps(np.array(got), expected).max() <= 16


def assert_close(got, expected, bound=6):
    """Where the result is subnormal, it may lose its digits."""
    info = np.finfo(got.dtype)
    with np.errstate(over="ignore"):
        expected = np.asarray(expected, float).astype(got.dtype)
    np.testing.assert_allclose(got, expected, rtol=bound * info.eps, atol=4 * info.tiny)


@pytest.mark.parametrize("is_scalar", [False, True])
def test_powers_are_right_wherever_separate_calls_are(device, dtype, is_scalar):
    info = np.finfo(dtype)
    sizes = [0, 1, 0.3, 2.5, info.max / 8, info.max**0.6, info.max**0.4, info.max**-0.4, info.max**-0.6]
    sizes += [info.tiny * 8, np.inf]
    bases = np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    f = alkajit.lambdify([x, a], x**a, device=device)
    g, h = f.value_and_grad([x]), f.hessian([x])
    for exponent in [0, 1, 2, 3, -1, -2, 0.25, 0.875, 1.25, 2.5, -0.75, 2.0**70, np.inf, np.nan]:
        values = bases, exponent if is_scalar else np.full_like(bases, exponent)
        with np.errstate(all="ignore"):
            value, first, second = bases.astype(float) ** np.array(
                [[exponent - k] * len(bases) for k in range(3)], float
            )
            # A factor that is 0 wins at x = 0. The powers are rounded before they are multiplied.
            first = np.where((exponent == 0) & (bases == 0), 0, exponent * first.astype(dtype))
            second = exponent * (exponent - 1) * second.astype(dtype)
        assert_close(np.array(g(*values)), [value, np.where(np.isnan(value), np.nan, first)])
        if exponent not in (0, 1) and exponent < 100:
            assert_close(h(*values)[0, 0], np.where(np.isnan(value), np.nan, second))


def test_constant_powers_at_zero_and_infinity(device, dtype):
    bases = np.array([0, -0.0, 0.5, 3, np.inf, np.nan, -2], dtype)
    for exponent in [0.25 + 1 / 16, -0.625, 1.5, 1.625, 2.5, 9.25, -9.25, 65, 100, -100]:
        got = alkajit.lambdify([x], x**exponent, device=device).value_and_grad([x])(bases)
        with np.errstate(all="ignore"):
            value, slope = bases.astype(float) ** exponent, exponent * bases.astype(float) ** (exponent - 1)
        assert_close(np.array(got), [value, slope])


def test_a_second_derivative_needs_no_square_that_is_out_of_range(device, dtype):
    bases = np.finfo(dtype).max ** np.array([-0.7, 0.7], dtype)
    got = alkajit.lambdify([x], x**0.875, device=device).hessian([x])(bases)
    assert_close(got[0, 0], 0.875 * -0.125 * bases.astype(float) ** -1.125)


def test_hyperbolic_functions_keep_their_digits_up_to_overflow(device, dtype):
    limit = np.log(np.finfo(dtype).max)
    sizes = [1e-30, 1e-5, *np.linspace(0.1, 25, 40), limit / 2 - 2, limit / 2 + 2, limit + 0.5, 2 * limit]
    points = np.array([*sizes, *np.negative(sizes)], dtype)
    for expr, slope in [
        (sp.tanh(x), sp.sech(x) ** 2),
        (sp.coth(x), -(sp.csch(x) ** 2)),
        (sp.sinh(x), sp.cosh(x)),
        (sp.sech(x), -sp.sech(x) * sp.tanh(x)),
        (sp.csch(x), -sp.csch(x) * sp.coth(x)),
    ]:
        got = alkajit.lambdify([x], expr, device=device).value_and_grad([x])(points)
        exact = sp.lambdify([x], [expr, slope], "mpmath")
        with mpmath.workprec(300):
            assert_close(np.array(got).T, [exact(mpmath.mpf(point)) for point in points.tolist()])


@pytest.mark.parametrize("math", ["safe", "fast"])
def test_tanh_saturates_exactly(device, dtype, math):
    g = alkajit.lambdify([x], sp.tanh(x), device=device, math=math).value_and_grad([x])
    np.testing.assert_array_equal(g(np.array([0, 1e4, -1e4], dtype)), [[0, 1, -1], [1, 0, 0]])


def test_atan2_is_differentiated_where_its_squares_are_out_of_range(device, dtype):
    sizes = np.finfo(dtype).max ** np.array([-0.9, -0.6, 0, 0.6, 0.9])
    u, v = np.array(list(itertools.product(sizes, -3 * sizes)), dtype).T
    _, *got = alkajit.lambdify([x, y], sp.atan2(y, x), device=device).value_and_grad([x, y])(u, v)
    pairs = [(mpmath.mpf(one), mpmath.mpf(other)) for one, other in zip(u.tolist(), v.tolist(), strict=True)]
    assert_close(np.array(got).T, [(-b / (c * c + b * b), c / (c * c + b * b)) for c, b in pairs])


def test_a_difference_of_like_terms_stays_zero_when_one_side_is_differentiated(device, dtype):
    values = np.random.default_rng(1).uniform(0.5, 2, 200).astype(dtype)
    for function in (sp.tanh, sp.cosh, *(lambda v, c=c: v**c for c in (a, 1.3, 9.3, 65))):
        g = alkajit.lambdify([x, y, a], function(x) - function(y), device=device).value_and_grad([x])
        assert not g(values, values, 2.3)[0].any()
