"""Constants are rounded once, correctly, from their exact value."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy as sp
from hypothesis import given
from hypothesis import strategies as st

import alkajit
from alkajit.ir import Constant
from tests.support import x

R = sp.Rational
FLOAT32 = np.dtype("float32")


@given(st.integers(-(2**70), 2**70), st.integers(1, 2**70), st.integers(-1150, 950))
def test_rounding_to_float64_is_pythons(numerator, denominator, scale):
    value = Fraction(numerator, denominator) * Fraction(2) ** scale
    assert float(Constant.ratio(*value.as_integer_ratio())) == float(value)


@given(st.floats(), st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_rounding_to_float32_is_numpys(double, single):
    with np.errstate(over="ignore"):
        tie = (single + float(np.nextafter(np.float32(single), np.float32(np.inf)))) / 2
        for value in (double, tie):
            np.testing.assert_equal(Constant.of(value).rounded(FLOAT32), np.float32(value))


@pytest.mark.parametrize(
    "constant",
    [
        sp.sqrt(3) * sp.pi / 7,
        sp.exp(sp.pi * sp.sqrt(163)) - 262537412640768744,
        sp.sqrt(10**100 + 1) - 10**50,
        sp.log(sp.factorial(500)),
        sp.Integer(10) ** 400 * sp.exp(-900),
        sp.Catalan * sp.GoldenRatio + sp.EulerGamma * sp.E + sp.TribonacciConstant,
        3 * sp.sinc(2) + sp.erf(R(1, 3)),
        sp.Float(0.1 + 0.2),
        R(1, 10**320),
    ],
    ids=range(9),
)
def test_constant_expressions(constant, device):
    alone, scaled = alkajit.lambdify(x, [constant, constant * x], device=device)(1.0)
    assert alone == scaled == float(Fraction(str(constant.evalf(60, maxn=2000))))


def test_float32_is_not_rounded_by_way_of_float64(device):
    just_past_a_tie = 1 + R(1, 2**24) + R(1, 2**80)
    assert alkajit.lambdify(x, just_past_a_tie * x, device=device)(np.ones(1, "f4")) == np.float32(1 + 2**-23)


def test_constants_without_a_finite_real_value(device):
    tower = sp.Pow(9, sp.Pow(9, sp.Pow(9, 9, evaluate=False), evaluate=False), evaluate=False)
    exprs = [
        sp.oo,
        -sp.oo,
        10**400,
        tower,
        sp.nan,
        sp.zoo,
        sp.asin(2),
        sp.cbrt(-8),
        sp.Pow(0, -1, evaluate=False),
    ]
    expected = [math.inf, -math.inf, math.inf, math.inf, *[math.nan] * 5]
    np.testing.assert_equal(alkajit.lambdify([], exprs, device=device)(), expected)


def test_rounding_noise_decides_no_domain():
    zeros = [1 - sp.sin(k) ** 2 - sp.cos(k) ** 2 for k in range(1, 20)] + [
        3 + 2 * sp.sqrt(2) - (1 + sp.sqrt(2)) ** 2
    ]
    exprs = [sp.sqrt(zero, evaluate=False) for zero in zeros]
    exprs += [sp.acos(sp.sin(k) ** 2 + sp.cos(k) ** 2, evaluate=False) for k in range(1, 20)]
    assert alkajit.lambdify([], [*exprs, sp.erfc(10**200)])() == [0] * 40


def test_the_users_mpmath_precision_has_no_effect():
    with mpmath.workprec(10):
        assert alkajit.lambdify([], sp.sqrt(2))() == math.sqrt(2)
        assert mpmath.mp.prec == 10
