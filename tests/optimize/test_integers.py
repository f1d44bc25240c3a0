"""Arithmetic on integers is exact, and never wraps. Python's own integers are the oracle."""

import random

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import ulps, x

a, b, c = sp.symbols("a b c")
k, n = sp.symbols("k n", integer=True)
NOW = 1_700_000_000_123_456_789  # in nanoseconds
STEP = sp.Mod(1103515245 * a + 12345, 2**31)
CASES = {
    a - b: lambda a, b, c: a - b,
    a + b - c - NOW: lambda a, b, c: a + b - c - NOW,
    a * b * c: lambda a, b, c: a * b * c,
    (a - b) * c + 1: lambda a, b, c: (a - b) * c + 1,
    abs(a - b) + sp.Max(a, c) - sp.Min(b, c): lambda a, b, c: abs(a - b) + max(a, c) - min(b, c),
    sp.Mod(a, c): lambda a, b, c: a % c,
    sp.Mod(a * b, 10**9 + 7): lambda a, b, c: a * b % (10**9 + 7),
    sp.Mod(-(a**17) + b, 3233): lambda a, b, c: (b - a**17) % 3233,
    sp.Mod(1103515245 * STEP + 12345, 2**31, evaluate=False): (
        lambda a, b, c: (1103515245 * (1103515245 * a + 12345) + 12345) % 2**31
    ),
    sp.Mod(a * b, 2**61 - 1): lambda a, b, c: a * b % (2**61 - 1),
    sp.Mod(a**2 - b, c): lambda a, b, c: (a**2 - b) % c,
    sp.Mod(6364136223846793005 * a + 1, 2**64): lambda a, b, c: (6364136223846793005 * a + 1) % 2**64,
    sp.Mod(2**60 + 1, c): lambda a, b, c: (2**60 + 1) % c,
    a - 1024 * sp.floor(a / 1024): lambda a, b, c: a % 1024,
    sp.Mod(sp.floor((a + b) / 2), 2): lambda a, b, c: (a + b) // 2 % 2,
    (-1) ** a * b + c: lambda a, b, c: (1 - a % 2 * 2) * b + c,
    sp.Rem(a, c): lambda a, b, c: abs(a) % abs(c) * (1 if a > 0 else -1),
    sp.floor(a / 10**9) - sp.ceiling(b / 10**9): lambda a, b, c: a // 10**9 + -b // 10**9,
    sp.floor(a / c): lambda a, b, c: a // c,
    (-1) ** (a * b): lambda a, b, c: 1 - 2 * (a * b % 2),
    sp.Piecewise((a, a > b), (b, True)) - c: lambda a, b, c: max(a, b) - c,
    sp.sign(a - b): lambda a, b, c: (a > b) - (a < b),
    a < b: lambda a, b, c: a < b,
    a + 1 >= c: lambda a, b, c: a + 1 >= c,
    sp.Eq(a, b): lambda a, b, c: a == b,
    a <= NOW: lambda a, b, c: a <= NOW,
}


def triples(low, high, count=150):
    """Random triples of nonzero integers, of every size and often close together."""
    rng = random.Random(high)

    def near(value):
        anywhere = rng.choice([1, -1]) * rng.getrandbits(rng.randrange(1, high.bit_length() + 1))
        return min(max(rng.choice([anywhere, value + rng.randrange(-2, 3)]), low), high) or 1

    firsts = [near(rng.choice([low, high, NOW, 2**53])) for _ in range(count)]
    return [(first, near(first), near(first)) for first in firsts]


def expected(points, dtype=float):
    return [np.array([float(oracle(*point)) for point in points]).astype(dtype) for oracle in CASES.values()]


@pytest.mark.parametrize("math", ["safe", "strict"])
@pytest.mark.parametrize("kind", ["int64", "uint64", "int32", "uint8"])
def test_arrays_give_the_nearest_float_to_the_exact_value(device, kind, math):
    points = triples(int(np.iinfo(kind).min), int(np.iinfo(kind).max))
    f = alkajit.lambdify([a, b, c], list(CASES), device=device, math=math)
    for expr, got, wanted in zip(CASES, f(*np.array(points, kind).T), expected(points), strict=True):
        assert got.dtype == (bool if expr.is_Relational else float)
        assert (ulps(got * 1.0, wanted) <= (abs(wanted) > 2**100)).all(), expr


def test_float32_rounds_only_the_result(device):
    points = triples(-(2**40), 2**40)
    f = alkajit.lambdify([a, b, c], list(CASES), device=device, dtype="float32")
    for expr, got, wanted in zip(CASES, f(*np.array(points).T), expected(points, "f4"), strict=True):
        np.testing.assert_array_equal(got, wanted, err_msg=str(expr))


@pytest.mark.parametrize("kind", [int, np.int64, sp.Integer])
def test_scalars_are_exact_whatever_calls_came_before(device, kind):
    f = alkajit.lambdify([a, b, c], list(CASES), device=device)
    f(1.0, 2.0, 3.0)
    for point in [(1, 1, 1), *triples(-(2**63), 2**63 - 1, 30), (1, -1, 1)]:
        assert f(*map(kind, point)) == [wanted[0] for wanted in expected([point])]


def test_python_integers_beyond_int64(device):
    f = alkajit.lambdify([a, b], [a - b, sp.Mod(a, 10)], device=device)
    assert f(2**90 + 7, 2**90) == [7, (2**90 + 7) % 10]
    assert np.isnan(f(3**100, 1)[1])  # no double word holds its last digit


def test_integers_beside_floats(device, dtype):
    f = alkajit.lambdify([x, a, b], [x * (a - b), a + x - b, (a - b) / 10**9, x * a - x * b], device=device)
    column = np.array([0.25, 3], dtype)
    wanted = [89 * column, 89 + column, [89e-9] * 2, 89 * column]
    for first in (NOW, np.full(2, NOW)):
        np.testing.assert_allclose(f(column, first, NOW - 89), wanted, rtol=np.finfo(dtype).eps)
    assert f(column, NOW, NOW - 89)[0].dtype == dtype


def test_a_float_that_cancels_an_integer_leaves_the_next(device):
    f = alkajit.lambdify([a, b, c], a - b + c, device=device)
    assert f(np.array([2**60]), np.array([2.0**60]), np.array([3])) == 3


def test_tables_of_integers(device):
    times = sp.IndexedBase("times")
    f = alkajit.lambdify([times, k], [times[k + 1] - times[k], times[2] - times[0]], device=device)
    gaps, span = f(NOW + np.array([0, 3, 10]), np.arange(2))
    assert (gaps.tolist(), span.tolist()) == ([3, 7], [10, 10])


def test_the_counter_of_a_loop(device, dtype):
    f = alkajit.lambdify([x, n], sp.Sum(x * sp.Mod(k**4, 7) * (-1) ** (k**4), (k, 1, n)), device=device)
    assert f(np.ones(1, dtype), 30_000) == sum(k**4 % 7 * (-1) ** (k % 2) for k in range(1, 30_001))


def test_modular_powers(device, dtype):
    f = alkajit.lambdify([a, b, c], [sp.Mod(a**b, c), sp.Mod(3**b, 7)], device=device, dtype=dtype)
    points = [(a, abs(b) % 2**50, c) for a, b, c in triples(-(2**63), 2**63 - 1)] + [(3, 39, 7), (5, 0, 1)]
    wanted = np.array([(float(pow(*point)), pow(3, point[1], 7)) for point in points], dtype)
    np.testing.assert_array_equal(f(*np.array(points).T), wanted.T)
    assert (f(3, 39, 7), f(2, -1, 7)[0]) == ([6, 6], 0.5)


def test_a_loop_adds_integers_exactly(device, dtype):
    table = sp.IndexedBase("table")
    total, signed = (sp.Sum(sign**k * table[k], (k, 0, n)) for sign in (1, -1))
    f = alkajit.lambdify([table, n], [total, sp.Mod(signed, 1000)], device=device, dtype=dtype)
    assert f(np.array([1, NOW, 1 - NOW, 2] * 25), 99) == [100, 25 * (-2 * NOW) % 1000]
    squares = alkajit.lambdify(n, sp.Mod(sp.Sum(k**2, (k, 1, n)), 10), device=device, dtype=dtype)
    assert squares(np.array([1_000_001])) == 1


def test_an_offset_is_subtracted_before_the_scaling(device):
    f = alkajit.lambdify([a, b], [(a - (NOW - 89)) / 1000, (b - 1700000000) / 3600], device=device)
    np.testing.assert_allclose(f(np.array([NOW]), np.array([1.7e9])), [[0.089], [0]], rtol=1e-15)


def test_a_float_after_integers_that_cancel(device):
    assert alkajit.lambdify([a, b, c], b - a + c, device=device)(np.array([NOW + 5]), NOW, 0.25) == -4.75


def test_reductions_and_grids(device):
    f, times = alkajit.lambdify([a, b], a - b, device=device), NOW + np.arange(40)
    np.testing.assert_array_equal(f(times[:, None], times[::2]), times[:, None] - times[::2])
    assert f.sum(times, NOW) == sum(range(40))


def test_powers_grow_instead_of_wrapping(device):
    got = alkajit.lambdify(a, [a**5 - a, a**40 - 1], device=device)(np.array([10**9, 7]))
    np.testing.assert_allclose(got, [[1e45, 16800], [np.inf, float(7**40)]], rtol=1e-15)
