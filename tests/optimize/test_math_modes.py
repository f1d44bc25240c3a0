"""What each math mode promises, against mpmath."""

import functools
import random

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import ulps, x, y, z
from tests.support.expressions import add, mul

a, b = sp.symbols("a b")
ARGS = [x, y, z, a, b]
POINTS = 600
HALF = sp.S.Half


def random_expressions(count):
    """Sums of products of few factors, so that each pass finds common subexpressions."""
    rng = random.Random(0)
    factors = [
        *ARGS * 4,
        *(base**power for base in (x, y + a) for power in (-3, -1, 2, 7, -HALF, 3 * HALF)),
        *(z**power for power in (0.3, 1.3, -0.7, sp.pi)),
        *(sp.exp(argument) for argument in (y, -y, 2 * y, -a / z, x * b)),
        *(function(k * x) for function in (sp.sin, sp.cos) for k in (1, 2, 3, 4)),
        *(sp.log(1 + a * z), sp.tanh(a * b), sp.Piecewise((x / b, y > z), (a * y, True))),
    ]
    coefficients = [1, 1, -1, 2, 6, sp.Rational(1, 3), -0.7]

    def term():
        return rng.choice([sp.Mul, mul])(rng.choice(coefficients), *rng.choices(factors, k=3))

    return [add(*(term() for _ in range(rng.randint(2, 5)))) for _ in range(count)]


MAGNIFIED_LOGARITHM = sp.log(1 + x / 1000) / add(1 + x / 1000, -1)
HARD_CASES = [
    x / (x + y) + y / (x + y),
    x * z / (x + z) ** 2 + z**2 / (x + z) ** 2,
    add(x * y, x * y, -3 * x * y, z),
    mul(x, y, 1 / x),
    sp.chebyshevt(12, x / 2),
    sp.expand(sp.prod(4 * y - k for k in range(1, 8))),
    x**-12 - x**-6,
    y * sp.cos(8 * z) - x * sp.sin(8 * z),
    sp.cos(z) + sp.cos(2 * z) + sp.cos(4 * z),
    sum(sp.sin(k * y) / k for k in range(1, 8)),
    add(x, -add(x, y / 2**12), z / 2**20),
    MAGNIFIED_LOGARITHM,
    sp.Abs(sp.exp(sp.I * x * a) / (y + sp.I * z), evaluate=False) ** 2,
]
EXPRESSIONS = [*random_expressions(24), *HARD_CASES]


@functools.cache
def sample(dtype):
    values = [*np.random.default_rng(0).uniform(0.5, 2, (3, POINTS)).astype(dtype), 1.375, 0.8125]
    function = sp.lambdify(ARGS, EXPRESSIONS, "mpmath", cse=True)
    with mpmath.workprec(120):
        rows = [function(*map(mpmath.mpf, map(float, point))) for point in np.broadcast(*values)]
        high = np.array(rows, dtype=float)
        low = (np.array(rows, dtype=object) - high).astype(float)
    return values, high.T, low.T


def percentile(errors):
    return np.quantile(errors, 0.99, axis=1)


def failing(holds):
    return [expr for expr, is_ok in zip(EXPRESSIONS, holds, strict=True) if not is_ok]


@pytest.mark.slow
def test_each_mode_keeps_its_bound(device, dtype):
    values, high, low = sample(dtype)
    functions = [
        alkajit.lambdify(ARGS, EXPRESSIONS, device=device, math=m) for m in ("strict", "safe", "fast")
    ]
    strict, safe, fast = (abs(np.array(f(*values)) - high - low) for f in functions)
    last_place = np.spacing(abs(high).astype(dtype))
    rounding = np.finfo(dtype).eps * (1 + percentile(abs(high)))
    bound = np.maximum(4 * percentile(strict / last_place), 16)

    assert np.isfinite([strict, safe, fast]).all()
    assert not failing(np.median(strict, axis=1) <= 10**5 * rounding)
    assert not failing(percentile(safe / last_place) <= bound)
    if device == "cpu":
        assert not failing(percentile(fast / last_place) <= bound)
    else:  # an approximate sine or logarithm has a small absolute error, not a small relative one
        rounding[EXPRESSIONS.index(MAGNIFIED_LOGARITHM)] *= 1000
        assert not failing(percentile(fast) <= 64 * np.maximum(percentile(strict), rounding))

    # Zeros of both signs, a NaN in each column, and points where equal values cancel.
    edges = np.array(np.meshgrid(*[[0.0, -0.0, 1.0, 1.3, np.nan]] * 3), dtype).reshape(3, -1)
    written, regrouped = (np.array(f(*edges, *values[3:])) for f in functions[:2])
    has_nan = np.isnan(edges).any(axis=0) & ~(edges == 0).any(axis=0)
    assert not failing((np.isfinite(regrouped) | ~np.isfinite(written)).all(axis=1))
    assert not failing((np.isnan(regrouped) == np.isnan(written))[:, has_nan].all(axis=1))


def test_strict_math_rounds_as_numpy_does(device, dtype):
    u, v, w = values = np.random.default_rng(1).uniform(0.5, 2, (3, POINTS)).astype(dtype)
    exprs = [add(x * y, z), add(x * y, x * z, y), x / z, y / z, mul(x, y, z), x / (y * z)]
    got = alkajit.lambdify([x, y, z], exprs, device=device, math="strict")(*values)
    np.testing.assert_array_equal(got, [u * v + w, u * v + u * w + v, u / w, v / w, u * v * w, u / (v * w)])


def test_what_feeds_a_discontinuity_is_left_as_written(device, dtype):
    """The values are scaled so that the last bit shows. The other outputs offer cheaper ways to them."""
    fed = [
        x * y + x * z,
        x / z,
        sp.exp(y),
        z**0.3,
        sp.sin(2 * x),
        sp.exp(x * y) * sp.exp(x * z),
        sp.exp(z) - 1,
    ]
    steps = [sp.floor(mul(2**60, value), evaluate=False) for value in fed]
    steps += [sp.sign(x * y - y * z), sp.Mod(x * y + z, 2.0**-20), sp.Piecewise((1, x / z < 1), (0, True))]
    others = [y / z, sp.exp(y / 2), z**1.3, z**2.3, sp.sin(x) + sp.sin(2 * x) + sp.sin(3 * x)]
    values = np.random.default_rng(2).uniform(0.5, 2, (3, POINTS)).astype(dtype)
    values[2, ::2] = values[0, ::2]
    strict, safe = (
        alkajit.lambdify([x, y, z], steps + others, device=device, math=math)(*values)[: len(steps)]
        for math in ("strict", "safe")
    )
    np.testing.assert_array_equal(safe, strict)


def test_zero_infinity_and_nan_survive_as_constants(device):
    exprs = [mul(0, x), add(x * y, -x * y), add(x, -x, y), add(sp.oo * x, y), add(x, sp.nan)]
    got = alkajit.lambdify([x, y], exprs, device=device)(np.array([2, np.nan]), np.array([3.0, 3.0]))
    np.testing.assert_array_equal(got, np.array([[0, 0, 3, np.inf, np.nan], [np.nan] * 5]).T)


def test_large_constants_that_were_written_apart_stay_apart(device):
    assignments = [(y, 1e20 * x)]
    f = alkajit.lambdify([x], [6e23 * y, y / 1e-25], device=device, cse=lambda exprs: (assignments, exprs))
    np.testing.assert_allclose(f(np.float32([1e-20])), [[6e23], [1e25]], rtol=1e-6)


def test_products_share_the_factors_that_keep_them_in_range(device):
    exprs = [y + z, mul(x, y, z), mul(x, y, z, a), mul(y, a, b), mul(z, a, b)]
    f = alkajit.lambdify(ARGS, exprs, device=device)
    got = f(np.float32([1e-20]), np.float32([1e25]), np.float32([1e24]), 1e-25, 1e-25)
    np.testing.assert_allclose(np.ravel(got), [1.1e25, 1e29, 1e4, 1e-25, 1e-26], rtol=1e-6)


@pytest.mark.parametrize("given_as", ["literals", "scalars", "table"])
def test_physics_in_si_units_fits_float32(device, given_as):
    constants = {"G": 6.674e-11, "h": 6.626e-34, "c": 2.998e8, "k": 1.381e-23, "e": 1.602e-19, "M": 2e30}
    G, h, c, k, e, M = names = sp.symbols(list(constants))
    sizes = {"m1": 6e24, "m2": 7e22, "r": 1e11, "T": 3e3, "nu": 1e12, "U": 0.2}
    m1, m2, r, T, nu, U = columns = sp.symbols(list(sizes))
    exprs = [
        sp.UnevaluatedExpr(G * m1) * m2 / r**2,
        sp.UnevaluatedExpr(G * m1) * m2 / r,
        G * M / r**2 + G * m1 / r**2,
        2 * (sp.UnevaluatedExpr(h * nu**3) / c**2),
        h * nu**2 * r / c**2,
        1 / (sp.exp(e * U / (k * T)) + 1),
        sp.exp(-h * nu / (k * T)),
    ]
    values = list(np.outer(list(sizes.values()), np.linspace(0.8, 1.2, 5)).astype("float32"))
    numbers = np.float32(list(constants.values()))
    plain = [expr.doit() for expr in exprs]
    expected = sp.lambdify([*columns, *names], plain)(*np.float64(values), *numbers.tolist())
    table = sp.IndexedBase("table")
    parameter, replacements, given = {
        "literals": (table, map(sp.Float, numbers.tolist()), numbers),
        "scalars": (names, names, numbers.tolist()),
        "table": (table, [table[index] for index in range(len(names))], numbers),
    }[given_as]
    replaced = dict(zip(names, replacements, strict=True))
    if given_as == "literals":
        del exprs[4], expected[4]  # SymPy itself joins its constants, into one below float32's range
    f = alkajit.lambdify([*columns, parameter], [expr.xreplace(replaced) for expr in exprs], device=device)
    got = f(*values, given)
    assert ulps(np.array(got), np.array(expected)).max() <= 16


@pytest.mark.parametrize("scalars", [0, 2])
def test_float32_stays_in_range_wherever_the_written_order_does(device, scalars):
    symbols = a, b, c, x, y = sp.symbols("a b c x y")
    exprs = [a * x * y, b * x * y, a * x * y + a * c**2, a / (x * y), b / x + c / y, a * b * x + a * b * y]
    exprs += [a * c * x / b + a * c * y / b, a * x**2 + b * x**3 + c, a * sp.sin(b) * x * y]
    functions = [alkajit.lambdify(symbols, exprs, device=device, math=math) for math in ("safe", "strict")]
    oracle, rng = sp.lambdify(symbols, exprs), np.random.default_rng(0)
    for _ in range(20):
        values = np.float32(10.0 ** rng.integers(-24, 25, (5, 500)))
        values[:scalars] = values[:scalars, :1]
        given = [*values[:scalars, 0].tolist(), *values[scalars:]]
        got, strict = (np.array(function(*given)) for function in functions)
        expected = np.array(oracle(*values.astype(float)))
        is_ordinary = (ulps(strict, expected) <= 2) & (abs(np.log10(abs(expected) + 1e-99)) < 34)
        is_ordinary[3] &= abs(np.log10(values[3:]).sum(0)) < 34  # a subnormal x*y may be right by luck
        assert ulps(got, expected)[is_ordinary].max() <= 16
