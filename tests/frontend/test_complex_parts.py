"""What stands under re, im or arg in an expression that is otherwise real."""

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import exact_expression, x, y

k = sp.Symbol("k", integer=True)
POINTS = np.array([-7.5, -2.25, -0.5, 0.75, 3.0])
PARTS = [sp.re, sp.im, sp.arg]
OPERANDS = [
    sp.sqrt(x) + 1,
    sp.log(x) * sp.acos(x),
    (x - sp.sqrt(x)) ** sp.Rational(1, 3),
    sp.exp(sp.sqrt(x)) / (2 + x**x),
    x * sp.Integer(-8) ** sp.Rational(1, 3),
    sp.besselk(2, x),
    sp.Piecewise((sp.atanh(x), x < 0), (sp.acosh(x), True)),
    sp.Sum(sp.sqrt(x + k) / k, (k, 1, 40)),
]


@pytest.mark.parametrize("operand", OPERANDS, ids=str)
def test_the_operand_may_be_complex(operand, device, dtype):
    exprs = [part(operand, evaluate=False) for part in PARTS]
    got = alkajit.lambdify(x, exprs, device=device)(POINTS.astype(dtype))
    assert {one.dtype.name for one in got} == {dtype}
    function = sp.lambdify(x, operand, "mpmath")
    values = np.array([complex(function(mp.mpf(point))) for point in POINTS])
    tolerance = 30 * np.finfo(dtype).eps
    assert (abs(got[0] + 1j * got[1] - values) <= tolerance * abs(values)).all()
    np.testing.assert_allclose(got[2], np.angle(values), atol=tolerance)


def test_three_real_roots_of_a_cubic(device):
    roots = [root for root in sp.solve(y**3 - 7 * y + x, y) if not root.has(sp.I)]
    got = alkajit.lambdify(x, sp.re(roots[0], evaluate=False), device=device)(POINTS[1:])
    np.testing.assert_allclose(got**3 - 7 * got, -POINTS[1:], 1e-13)


@pytest.mark.parametrize("operand", [sp.sqrt(x), sp.Sum(sp.sqrt(x) / k, (k, 1, 40))], ids=str)
def test_the_rest_stays_real(operand, device):
    part = sp.re(operand, evaluate=False)
    for order in (1, -1):
        got = alkajit.lambdify(x, [part, operand][::order], device=device)(np.array([-4.0]))[::order]
        np.testing.assert_array_equal(got, [[0.0], [np.nan]], strict=True)


@pytest.mark.parametrize(
    "operand",
    [sp.sin(x) * y**3, sp.sqrt(x**2 + y**2), sp.log(1 + sp.exp(x)), sp.atan2(y, x), sp.LambertW(x) * y],
    ids=str,
)
def test_a_real_operand_pays_nothing(operand):
    plain, wrapped = (
        alkajit.lambdify([x, y], expr).explain(POINTS, POINTS).counts_after
        for expr in (operand, sp.re(operand, evaluate=False))
    )
    assert wrapped == plain


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("operand", [sp.erf(sp.sqrt(x)), sp.LambertW(x) + sp.sqrt(x)], ids=str)
def test_a_complex_value_that_a_function_lacks_is_nan(operand, part, device):
    got = alkajit.lambdify(x, part(operand, evaluate=False), device=device)(np.array([-4.0, 4.0]))
    np.testing.assert_allclose(got, [np.nan, float(part(operand.subs(x, 4).evalf(30)))], 1e-14)


@pytest.mark.parametrize(
    "operand",
    [
        *(sp.zeta(y, x), sp.dirichlet_eta(y, x), sp.harmonic(x, y), sp.expint(2, x), sp.expint(y, x)),
        *(sp.polylog(sp.Rational(3, 2), x), sp.polylog(y, x), sp.polylog(101, x), sp.uppergamma(y, x)),
    ],
    ids=str,
)
def test_a_function_without_complex_values_keeps_its_real_ones(operand, device):
    exprs = [*(part(operand, evaluate=False) for part in PARTS), sp.Abs(sp.exp(operand))]
    got = alkajit.lambdify([x, y], exprs, device=device)(np.array([0.5]), 1.5)
    value = float(operand.subs({x: sp.S.Half, y: sp.Rational(3, 2)}).evalf(30))
    np.testing.assert_allclose(np.ravel(got), [value, 0, 0, np.exp(value)], 1e-13)


def test_the_shape_of_lowergamma_has_a_derivative_where_the_value_is_real(device):
    f = alkajit.lambdify([x, y], sp.re(sp.lowergamma(y, x), evaluate=False), device=device)
    expected = float(mp.diff(lambda shape: mp.gammainc(shape, 0, 0.5), 1.5))
    np.testing.assert_allclose(
        f.value_and_grad([y])(np.array([0.5, -0.5]), 1.5)[1], [expected, np.nan], 1e-12
    )


@pytest.mark.parametrize(
    ("operand", "limit"),
    [
        (sp.atan(1 / sp.sqrt(x)), np.pi / 2),
        (sp.exp(-1 / sp.sqrt(x)), 0),
        (sp.exp(-(sp.log(x) ** 2)), 0),
        (sp.tanh(1 / sp.sqrt(x)), 1),
        (1 / sp.sqrt(x), np.inf),
        (sp.atan(sp.Abs(1 / sp.sqrt(x), evaluate=False)), np.pi / 2),
        (sp.Sum(sp.exp(-k / sp.sqrt(x)), (k, 1, 40)), 0),
    ],
    ids=str,
)
def test_a_limit_is_reached_through_an_infinity(operand, limit, device, dtype):
    f = alkajit.lambdify(x, [part(operand, evaluate=False) for part in PARTS], device=device)
    np.testing.assert_allclose(np.ravel(f(np.zeros(1, dtype))), [limit, 0, 0], np.finfo(dtype).eps)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("operand", OPERANDS[:4], ids=str)
def test_the_gradient(operand, part, device):
    f = alkajit.lambdify(x, part(operand, evaluate=False), device=device)
    derivative = operand.diff(x)
    expected = (
        sp.im(derivative / operand, evaluate=False) if part is sp.arg else part(derivative, evaluate=False)
    )
    got = f.value_and_grad([x])(POINTS)[1]
    np.testing.assert_allclose(got, exact_expression([x], expected, POINTS), 1e-13, 1e-15)
