"""The values of the elementary functions, on both targets and in both precisions."""

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.frontend.functions.table import ELEMENTARY
from reference.elementary import ORACLES
from tests.support import exact, exact_expression, ulps, x, y
from tests.support.functions import call_of

EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.0,
    3.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    1e-310,
    -1e-20,
    1e22,
    1e300,
    710,
    -746,
]
NUMPY_NAMES = {"Abs": "abs", "pow": "power", "atan2": "arctan2"}
NUMPY_NAMES |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}


def test_every_function_has_a_case():
    assert ORACLES.keys() == ELEMENTARY.keys()


@pytest.mark.parametrize("name", ORACLES)
def test_against_mpmath(name, device, dtype):
    oracle, low, high = ORACLES[name]
    args, expr = call_of(name)
    rng = np.random.default_rng(0)
    columns = rng.uniform(low, high, (len(args), 300))
    if low < 0 < high:
        columns[:, :100] *= 10 ** rng.uniform(-9, 0, 100)
    columns = columns.astype(dtype)
    got = alkajit.lambdify(args, expr, device=device)(*columns)
    assert got.dtype == dtype
    assert ulps(got, exact(oracle, *columns)).max() <= 6


@pytest.mark.parametrize(
    "name", [n for n in ORACLES if n not in ("cbrt", "sinc") and hasattr(np, NUMPY_NAMES.get(n, n))]
)
def test_edge_values_follow_ieee(name, device, dtype):
    args, expr = call_of(name)
    with np.errstate(all="ignore"):
        columns = [grid.ravel().astype(dtype) for grid in np.meshgrid(*[EDGES] * len(args))]
        expected = getattr(np, NUMPY_NAMES.get(name, name))(*(column.astype(float) for column in columns))
    assert ulps(alkajit.lambdify(args, expr, device=device)(*columns), expected).max() <= 6


def test_conventions_are_sympys(device):
    exprs = [sp.sinc(x), sp.acot(x), sp.erf(x), sp.erfc(x), sp.cbrt(x), sp.im(sp.sqrt(x), evaluate=False)]
    got = alkajit.lambdify(x, exprs, device=device)(np.array([0.0, -0.0, -np.inf, -8.0, np.nan]))
    sinc, acot, erf, erfc, cbrt, im = got
    assert list(sinc[:3]) == [1, 1, 0]
    assert list(acot[:3]) == [np.pi / 2, np.pi / 2, 0]
    assert (erf[2], erfc[2]) == (-1, 2)
    assert np.isnan(cbrt[3])
    assert im[3] == np.sqrt(np.float64(8))
    assert np.isnan([column[4] for column in got]).all()


def test_inverses_of_reciprocals_next_to_one_and_at_the_ends(device, dtype):
    names = ["asec", "acsc", "asech", "acoth"]
    steps = np.finfo(dtype).eps * 3.0 ** np.arange(12)
    values = np.concatenate([1 + steps, 1 - steps, [1, 1e-30, 1e30, np.inf]]).astype(dtype)
    values = np.append(values, -values)
    results = alkajit.lambdify(x, [call_of(name)[1] for name in names], device=device)(values)
    for name, got in zip(names, results, strict=True):
        assert ulps(got, exact(ORACLES[name][0], values)).max() <= 6, name


def test_float32_square_root_and_division_are_correctly_rounded(device):
    a, b = np.random.default_rng(1).uniform(0, 100, (2, 100_000)).astype("float32")
    root, quotient = alkajit.lambdify([x, y], [sp.sqrt(x), x / y], device=device)(a, b)
    assert np.array_equal(root, np.sqrt(a))
    assert np.array_equal(quotient, a / b)


@pytest.mark.slow
@pytest.mark.parametrize("math", ["strict", "safe", "fast"])
def test_constant_powers(device, dtype, math):
    exponents = [
        *map(sp.Integer, (*range(-26, 27), 63, 64, 65)),
        *(sp.Rational(k, 2) for k in range(-49, 50, 2)),
    ]
    exponents += [sp.Float(2), sp.Float(-1.5), sp.Float(0.375), sp.Rational(-2, 3), sp.pi]
    values = np.random.default_rng(2).uniform(0.5, 2, 400).astype(dtype)
    values[:10] *= -1
    results = alkajit.lambdify(x, [x**k for k in exponents], device=device, math=math)(values)
    for k, got in zip(exponents, results, strict=True):
        errors = ulps(got, exact_expression([x], x**k, values))
        assert np.isfinite(errors).all(), k
        assert np.percentile(errors, 99) <= (3 if math == "strict" else 6), k


def test_integer_powers_at_the_ends_of_the_range(device, dtype):
    values = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e30, -1e30, 1e-30, -1], dtype)
    degrees = [3, 7, -7, 12, 33]
    for k, got in zip(
        degrees, alkajit.lambdify(x, [x**k for k in degrees], device=device)(values), strict=True
    ):
        with np.errstate(all="ignore"):
            assert ulps(got, values.astype(float) ** k).max() <= 3, k


def test_real_powers_that_share_a_logarithm(device, dtype):
    exponents = [-3.875, -1.0625, -0.25, 0.015625, 0.75, 2.125, 3.9375]  # float32 holds them exactly
    info = np.finfo(dtype)
    edges = [0, -0.0, 1, -1, np.inf, np.nan, info.max, info.tiny]
    values = np.append(2.0 ** np.random.default_rng(3).uniform(info.minexp / 4, info.maxexp / 4, 500), edges)
    values = values.astype(dtype)
    results = alkajit.lambdify(x, [x**k for k in exponents], device=device)(values)
    for k, got in zip(exponents, results, strict=True):
        with np.errstate(all="ignore"):
            expected = values.astype(np.longdouble) ** k
            errors = ulps(got, expected.astype(float))
        assert errors[values != info.max].max() <= 16, k
        assert errors.max() <= info.maxexp, k


def test_an_odd_power_too_large_for_a_float_keeps_its_sign(device, dtype):
    exprs = [x ** (10**20 + 1), x ** -(2**24 + 1), x ** (10**20)]
    got = alkajit.lambdify(x, exprs, device=device)(np.array([-1, 1], dtype))
    assert np.array_equal(got, [[-1, 1], [-1, 1], [1, 1]])
