"""Powers, sines and factorials of a loop's counter become recurrences, which hold their bound and range."""

import math

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import x, y

j, k, n = sp.symbols("j k n", integer=True)
c = sp.IndexedBase("c")
LONG = 10**5


def over_k(term, first=0):
    return sp.Sum(term, (k, first, n - 1))


def exact_terms(term, ks, *point):
    """The terms at one point (x, y, c, n), by mpmath."""
    function = sp.lambdify([k, x, y, c, n], term, "mpmath")
    return [function(mp.mpf(one) if not term.has(c) else one, *point) for one in ks]


def bound(dtype):
    return np.finfo(dtype).eps * (32 if np.dtype(dtype) == np.float64 else 8)


# Each factor, with values of x that keep it in range. The products with k are exact.
NEAR_ONE, SMALL = [1 - 2.0**-13, -1 - 3 * 2.0**-15], [2.0**-13, -3 * 2.0**-15]
FACTORS = {
    x**k: NEAR_ONE,
    (-1) ** k * x ** (2 * k + 1): NEAR_ONE,
    x ** (n - k): NEAR_ONE,
    sp.exp(k * x + 1): SMALL,
    sp.cos(k * x): [2.0**-13, 3.125],
    sp.sin((2 * k + 1) * x): [-(2.0**-13), 1.5],
    sp.binomial(k + 2, k) * x**k: NEAR_ONE,
}


@pytest.mark.parametrize("factor", FACTORS, ids=str)
def test_a_factor_holds_its_bound_at_any_of_many_terms(device, dtype, factor):
    f = alkajit.lambdify([x, j, n], over_k(factor * sp.Piecewise((1, sp.Eq(k, j)), (0, True))), device=device)
    ks = [0, 7, 127, 1023, *np.random.default_rng(0).integers(0, LONG, 20).tolist(), LONG - 1, LONG + 2]
    for value in FACTORS[factor]:
        got = f(np.full(len(ks), value, dtype), np.array(ks, dtype), LONG + 3)
        with mp.workdps(30):
            expected = np.array(exact_terms(factor, ks, mp.mpf(value), 0, (), LONG + 3), float)
        scale = 1 if factor.has(sp.sin, sp.cos) else abs(expected)
        assert np.all(abs(got - expected) <= bound(dtype) * scale)


def test_long_loops_agree_with_their_closed_forms(device, dtype):
    loops = [over_k(x**k), over_k(sp.cos(k * x / 4096)), sp.Product(1 + x**k / 1024, (k, 0, n - 1))]
    value = np.dtype(dtype).type(0.9999)
    got = alkajit.lambdify([x, n], loops, device=device)(np.array([value]), LONG)
    with mp.workdps(30):
        q = mp.mpf(float(value))
        cosines = ((1 - mp.expj(q * LONG / 4096)) / (1 - mp.expj(q / 4096))).real
        logarithm = mp.nsum(
            lambda m: -((-1 / mp.mpf(1024)) ** m) / m * (1 - q ** (m * LONG)) / (1 - q**m), [1, 12]
        )
        expected = np.array([(1 - q**LONG) / (1 - q), cosines, mp.exp(logarithm)], float)
    assert np.all(
        abs(np.ravel(got) - expected) <= bound(dtype) * np.array([expected[0], LONG / 8, expected[2] / 8])
    )


SERIES = [
    c[k] * x**k,
    c[k] * x ** (n - k) + c[k + 1] * sp.cos(k * x + y) / 2**k,
    (-1) ** k * (x / 2) ** (2 * k) / sp.factorial(k) ** 2,
    c[k] * sp.binomial(n, k) * x**k * y ** (n - k),
    sp.rf(y, k) * x**k / sp.gamma(2 * k + y),
    c[k] * sp.sin(k * x) * sp.cos(k * y) * sp.exp(-k * y),
    (c[k] + sp.I * c[k + 1]) * (x + sp.I * y) ** k,
    c[k] * sp.exp((sp.I * x - y) * k),
]


@pytest.mark.parametrize("term", SERIES, ids=str)
def test_a_series_of_any_length(device, dtype, term):
    f = alkajit.lambdify([x, y, c, j, n], over_k(term, j), device=device)
    table, (xs, ys) = (
        np.linspace(-1, 2, 40, dtype=dtype),
        np.array([[-0.875, 0.3, 1.25], [0.5, 0.7, 0.25]], dtype),
    )
    for first, end in [(0, 0), (0, 1), (1, 9), (3, 30)]:
        got = f(xs, ys, table, first, end)
        for found, *point in zip(got, xs.tolist(), ys.tolist(), strict=True):
            with mp.workdps(30):
                terms = exact_terms(term, range(first, end), *map(mp.mpf, point), table.tolist(), end)
            assert abs(found - complex(sum(terms))) <= bound(dtype) * float(sum(map(abs, terms)))
    assert "int_div" in f.explain(xs, ys, table, 0, 9).counts_after  # of the blocks


def test_bounds_may_differ_among_points_be_reversed_and_nest(device, dtype):
    loops = [over_k(x**k), sp.Sum(x**k * y**j, (k, j, n - 1), (j, 0, 40))]
    ends = np.array([-9, 0, 5, 131, 1030])
    got = alkajit.lambdify([x, y, n], loops, device=device)(np.full(5, 0.75, dtype), 0.5, ends.astype(dtype))
    nested = sum(0.5**j * (0.75**j - 0.75**ends) * 4 for j in range(41))
    np.testing.assert_allclose(got, [(1 - 0.75**ends) * 4, nested], rtol=bound(dtype))


def test_derivatives_of_a_series(device, dtype):
    term, table = c[k] * x**k + sp.sin(k * y * y) / (k + 1), np.linspace(1, 2, 50, dtype=dtype)
    f = alkajit.lambdify([x, y, c, n], over_k(term), device=device).value_and_grad([x, y])
    xs, ys = np.array([[0, -0.5, 1.125], [0.5, 0.25, 2]], dtype)
    _, by_x, by_y = f(xs, ys, table, 50)
    ks, polynomial = np.arange(50)[:, None], np.polynomial.Polynomial(table.astype(float))
    np.testing.assert_allclose(by_x, polynomial.deriv()(xs.astype(float)), rtol=4 * bound(dtype))
    terms = 2 * ks * ys.astype(float) * np.cos(ks * ys.astype(float) ** 2) / (ks + 1)
    assert np.all(abs(by_y - terms.sum(0)) <= bound(dtype) * abs(terms).sum(0))


EXTREMES = [
    over_k(c[k] * x**k),
    over_k(c[k + 20] * x**k, -20),
    over_k(c[k] * x ** (n - k) * 2**k),
    over_k(sp.exp(k * x - 800) + sp.cos(k * x)),
    over_k(1 / (2 + x**k)),
    over_k(1 / (2 + x ** (n - k))),
]


@pytest.mark.parametrize("loop", EXTREMES, ids=str)
def test_a_recurrence_keeps_the_range_of_the_direct_terms(device, dtype, loop):
    ends = np.finfo(dtype)
    sizes = [0, ends.tiny, 1e-30, 1e-9, 1e-3, 1, 21, 1e3, 1e9, ends.max, math.inf, math.nan]
    xs = np.array([*sizes, *(-size for size in sizes)], dtype)
    safe, strict = (
        alkajit.lambdify([x, c, n], loop, device=device, math=mode) for mode in ("safe", "strict")
    )
    for table in np.ones(60, dtype), np.eye(60, dtype=dtype)[7], np.eye(60, dtype=dtype)[39] * ends.tiny**0.5:
        for end in 1, 3, 40:
            got, direct = safe(xs, table, end), strict(xs, table, end)
            is_finite = np.isfinite(direct) & (abs(xs) < 1e4 if loop.has(sp.cos) else True)
            tolerance = end * 1e3 * ends.eps if loop.has(sp.cos) else ends.tiny
            np.testing.assert_allclose(got[is_finite], direct[is_finite], 1e3 * ends.eps, tolerance)
            assert np.isnan(got[np.isnan(xs) & np.isnan(direct)]).all()


def test_exact_values_stay_exact(device, dtype):
    loops = [
        over_k(c[k] * x**k),
        over_k(c[k] * x ** (n - 1 - k)),
        over_k(c[k] * (sp.I * x) ** k).subs(x, x / 3),
    ]
    got = alkajit.lambdify([x, c, n], loops, device=device)(
        np.array([3], dtype), np.arange(12, dtype=dtype), 12
    )
    expected = np.polyval(range(11, -1, -1), 3), np.polyval(range(12), 3), np.polyval(range(11, -1, -1), 1j)
    np.testing.assert_array_equal(np.ravel(got), expected)


def test_an_index_outside_the_table_gives_nan(device, dtype):
    f = alkajit.lambdify([x, c, j, n], over_k(c[k + j] * x**k), device=device)
    got = f(np.zeros(4, dtype), np.ones(20, dtype), np.array([0, 5, -1, 0.5], dtype), 16)
    np.testing.assert_array_equal(got, [1, math.nan, math.nan, math.nan])


def test_a_sum_of_binomials_stays_exact(device):
    loops = [sp.Sum(sp.binomial(n, k) * factor, (k, 0, n)) for factor in (1, (-1) ** k * k)]
    degrees = np.arange(2, 40)
    got = alkajit.lambdify(n, loops, device=device)(degrees)
    np.testing.assert_array_equal(got, [2.0**degrees, 0 * degrees])


def test_terms_that_cancel_exactly_still_do(device, dtype):
    terms = (
        sp.binomial(n - 1, k) * (x - 1) ** k,
        (1 - sp.cos(k * x)) / (k + 1),
        (1 - sp.exp(-k * x)) / (k + 1),
    )
    for term in terms:
        got = alkajit.lambdify([x, n], over_k(term), device=device)(np.array([0, 1e-30], dtype), 21)
        assert np.all(abs(got) <= [0, 1e-28])


def test_a_binomial_series_keeps_the_digits_of_a_small_exponent(device):
    got = alkajit.lambdify([x, y, n], over_k(sp.binomial(y, k) * x**k, 1), device=device)(0.3, 1e-10, 40)
    assert got == pytest.approx(math.expm1(1e-10 * math.log1p(0.3)), rel=bound("f8"), abs=0)


def test_a_series_that_starts_near_a_pole_keeps_its_digits(device):
    term = x**k / sp.gamma(k + y)
    got = alkajit.lambdify([x, y, n], over_k(term, -3), device=device)(0.75, 1e-10, 20)
    with mp.workdps(40):
        expected = mp.fsum(exact_terms(term, range(-3, 20), mp.mpf(0.75), mp.mpf(1e-10), None, 20))
    assert got == pytest.approx(float(expected), rel=bound("f8"))


@pytest.mark.parametrize("term", [1 - sp.cos(k * x), sp.cos(k * x) - sp.exp(-k * x)], ids=str)
def test_terms_that_cancel_are_as_accurate_as_direct_ones(term, device):
    points, table = np.linspace(0, 2e-4, 9), np.random.default_rng(0).uniform(0.1, 1, 100)
    got, direct = (
        alkajit.lambdify([x, c, n], over_k(c[k] * term), device=device, math=math)(points, table, 100)
        for math in ("safe", "strict")
    )
    np.testing.assert_allclose(got, direct, bound("f8"))


@pytest.mark.parametrize(
    ("term", "first", "point", "count"),
    [
        ((x**k - 1) * y**k, 0, (2.0, 1e-9), 20),
        (sp.exp(-x * (n - 1 - k)), 0, (6.2821853, 0.0), 101),
        (x ** (k * y), -3, (1e-9, -11.3), 1),
        (sp.exp(sp.I * k * x) / (k**2 + y), -100, (47.1, 1e-6), 101),
        (sp.sin((n - 1 - k) * x) * y**k, 0, (0.7, 1e6), 4),
        (sp.rf(y, n - 1 - k) * x**k, 0, (-47.1, 1e-9), 21),
    ],
    ids=str,
)
def test_the_largest_terms_take_no_error_from_the_others(term, first, point, count, device):
    got = alkajit.lambdify([x, y, n], over_k(term, first), device=device)(*point, count)
    with mp.workdps(40):
        expected = mp.fsum(exact_terms(term, range(first, count), *map(mp.mpf, point), None, count))
    assert got == pytest.approx(complex(expected), rel=bound("f8"), abs=0)


@pytest.mark.parametrize("factor", [1 - x ** (k - j), x**j - x**k], ids=str)
def test_a_product_is_zero_where_a_factor_is(factor, device, dtype):
    f = alkajit.lambdify([x, j, n], sp.Product(factor, (k, 0, n - 1)), device=device)
    assert not f(np.linspace(0.8, 1.3, 20, dtype=dtype), 12, 15).any()


def test_a_float32_product_does_not_round_the_base_of_a_power(device):
    f = alkajit.lambdify([x, n], sp.Product(1 + (1 + x) ** k / 8, (k, 1, n)), device=device)
    rate = np.float32([1e-3])
    expected = np.prod(1 + (1 + float(rate[0])) ** np.arange(1, 301) / 8)
    assert f(rate, 300) == pytest.approx([expected], rel=float(bound("f4")))


def test_only_sums_that_could_cross_a_boundary_keep_their_direct_terms():
    series, values = over_k(c[k] * x**k), (np.ones(4), np.ones(9), 9)

    def is_in_blocks(expr):
        return "int_div" in alkajit.lambdify([x, c, n], expr).explain(*values).counts_after

    assert all(
        map(is_in_blocks, [sp.sqrt(1 + series**2), sp.log(1 + series), sp.sqrt(over_k(sp.exp(k * x)))])
    )
    assert not any(map(is_in_blocks, [sp.sqrt(series), sp.sqrt(over_k(1 - sp.cos(k * x)))]))


def test_nested_sums_of_integers_are_exact(device):
    table = np.random.default_rng(0).integers(-(2**40), 2**40, 50)
    loops = sp.Sum(over_k(c[k] * c[j]), (j, 0, n - 1)), sp.Sum(c[j] * over_k(c[k]), (j, 0, n - 1))
    got = alkajit.lambdify([c, n], [sp.Mod(loop, 1000) for loop in loops], device=device)(table, 50)
    assert got == [sum(table.tolist()) ** 2 % 1000] * 2
