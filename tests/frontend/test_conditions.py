"""Relations, logic, Piecewise, and the functions that jump."""

import itertools
import re

import numpy as np
import pytest
import sympy as sp
from sympy.codegen.cfunctions import isnan
from sympy.logic import boolalg

import alkajit
from tests.support import x, y, z

nan, inf = np.nan, np.inf
EDGES = [0.0, -0.0, 1, -1, 2.5, -2.5, inf, -inf, nan]


def grid(*axes, dtype="float64"):
    return np.array(list(itertools.product(*axes)), dtype).T.copy()


def assert_all_equal(exprs, results, expected):
    for expr, got, values in zip(exprs, results, expected, strict=True):
        np.testing.assert_array_equal(got, values, err_msg=str(expr))


def test_comparisons_and_jumps_follow_numpy(device, dtype):
    a, b = grid(EDGES, EDGES, dtype=dtype)
    conditions = {
        x < y: a < b,
        x <= y: a <= b,
        x > y: a > b,
        x >= y: a >= b,
        sp.Eq(x, y): a == b,
        sp.Ne(x, y): a != b,
        sp.Not(x < y, evaluate=False): ~(a < b),
        isnan(x): np.isnan(a),
        sp.true: np.ones(len(a), bool),
    }
    numbers = {
        sp.Min(x, y, 2): np.minimum(np.minimum(a, b), 2),
        sp.Max(x, y, -2): np.maximum(np.maximum(a, b), -2),
        sp.sign(x): np.sign(a),
        sp.ceiling(x): np.ceil(a),
        sp.Heaviside(x): np.heaviside(a, 0.5),
        sp.Heaviside(x, y): np.heaviside(a, b),
        sp.KroneckerDelta(x, y): np.where(np.isnan(a) | np.isnan(b), nan, a == b),
    }
    truths, values = alkajit.lambdify([x, y], [list(conditions), list(numbers)], device=device)(a, b)
    assert {got.dtype.name for got in truths} == {"bool"}
    assert {got.dtype.name for got in values} == {dtype}
    assert_all_equal(conditions, truths, conditions.values())
    assert_all_equal(numbers, values, numbers.values())


def test_truth_tables_on_bool_arrays(device):
    many = [sp.And, sp.Or, sp.Xor, sp.Nand, sp.Nor, boolalg.Xnor, boolalg.Exclusive, sp.Equivalent, sp.ITE]
    cases = [*((kind, 3) for kind in many), (sp.Implies, 2), (sp.Not, 1)]
    exprs = [kind(*[x, y, z][:arity], evaluate=False) for kind, arity in cases]
    columns = grid(*[[False, True]] * 3, dtype=bool)
    *results, chosen = alkajit.lambdify([x, y, z], [*exprs, sp.Piecewise((2, x), (3, True))], device=device)(
        *columns
    )
    expected = [[bool(kind(*point[:arity])) for point in columns.T.tolist()] for kind, arity in cases]
    assert_all_equal(exprs, results, expected)
    assert np.array_equal(chosen, np.where(columns[0], 2, 3))


@pytest.mark.parametrize("math", ["strict", "safe"])
def test_mod_is_pythons_to_the_bit(device, dtype, math):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [*EDGES, 6, -6, 0.1, 1e-20, -1e-20, info.max, -info.max, info.tiny, info.smallest_subnormal]
    divisors = (rng.normal(size=9000) * 10 ** rng.uniform(-9, 9, 9000)).astype(dtype)
    multiples = (divisors * np.round(rng.normal(size=9000) * 10 ** rng.uniform(0, 9, 9000))).astype(dtype)
    dividends = [multiples, np.nextafter(multiples, 0), np.nextafter(multiples, inf), divisors[::-1]]
    a, b = np.hstack([grid(edges, edges, dtype=dtype), *([column, divisors] for column in dividends)])
    exprs = [sp.Mod(x, y), sp.Mod(x, -3), sp.frac(x)]
    results = alkajit.lambdify([x, y], exprs, device=device, math=math)(a, b)
    with np.errstate(all="ignore"):
        expected = [a % b, a % -3, a % 1]
    assert_all_equal(exprs, results, expected)
    for got, values in zip(results, expected, strict=True):
        assert np.array_equal(np.signbit(got[values == 0]), np.signbit(values[values == 0]))


def test_an_integer_quotient_lands_on_the_jump(device, dtype):
    n = np.arange(-300, 300)
    cases = {
        sp.floor(x / 49): n,
        sp.ceiling(3 * x / 49): 3 * n,
        sp.floor((x + 49) / 49): n + 1,
        sp.frac(x / 49): 0 * n,
        sp.Mod(x / 49, 2): n % 2,
        sp.sign(x / 49 - y): 0 * n,
        sp.Eq(x / 49, y): n == n,
        sp.Contains(x / 49, sp.Integers): n == n,
        sp.floor(sp.Max(x / 49, 0)): np.maximum(n, 0),
        sp.floor(abs((x + 49 * y) / 49) + sp.Min(y, x / 49)): abs(2 * n) + n,
        sp.floor(sp.Piecewise((x / 49, y > 0), (0, True))): np.maximum(n, 0),
        sp.floor(sp.sqrt(y * x / 49)): abs(n),
        sp.floor(sp.Subs(z / 49, z, x)) + sp.Subs(sp.floor(z), z, x / 49): 2 * n,
        sp.floor(y**3 / 7): n**3 // 7 if dtype == "float64" else np.floor((n**3).astype(dtype) / 7),
    }
    results = alkajit.lambdify([x, y], list(cases), device=device)((49 * n).astype(dtype), n.astype(dtype))
    assert_all_equal(cases, results, cases.values())


def test_an_integer_logarithm_lands_on_the_jump(device, dtype):
    n = np.arange(-100, 100)
    exprs = [sp.floor(sp.log(x, 2)), sp.ceiling(sp.log(x, 2)), sp.floor(sp.log(x, 2, evaluate=False))]
    f = alkajit.lambdify([x, y], [exprs, sp.log(y, 10)], device=device)
    results, decimal = f((2.0**n).astype(dtype), (3.0 ** (n / 2)).astype(dtype))
    assert_all_equal(exprs, results, [n] * 3)
    np.testing.assert_allclose(decimal, n / 2 * np.log10(3), rtol=8 * np.finfo(dtype).eps)


def test_every_use_of_what_feeds_a_jump_has_one_value(device, dtype):
    excess = sp.Max(x / 49, 0) - 1
    guarded = sp.Piecewise((sp.sqrt(excess), excess >= 0), (-1, True))
    scaled, rounded = sp.Function("scaled"), sp.Function("rounded")
    modules = [{"scaled": sp.Lambda(y, 3 * y / 147 + y / 98), "rounded": sp.Lambda(z, sp.floor(z))}]
    exprs = [excess, guarded, sp.floor(scaled(2 * x)), rounded(2 * x / 49)]
    got = alkajit.lambdify(x, exprs, modules, device=device)(np.array([49], dtype))
    assert np.ravel(got).tolist() == [0, 0, 3, 2]


@pytest.mark.slow
def test_safe_math_leaves_what_feeds_a_jump_as_written(device, dtype):
    k = sp.Symbol("k", integer=True)
    operands = [
        x * y + z,
        x / z + y / z,
        3 * x * y * z,
        x**5 + y**9,
        x ** sp.Rational(5, 2) + x**0.3 + x**1.7,
        sp.re((x + sp.I * y) / (z + sp.I)),
        sp.Abs(x + sp.I * y) ** 2,
        sp.Sum(x * k / z + y / z, (k, 1, 20)),
        sp.Piecewise((x * z + y, x < y), (y / z, True)),
    ]
    # Mod by a huge number is the identity, and so shows every bit. The bare operands invite rewrites.
    exprs = [sp.Mod(sp.UnevaluatedExpr(operand), 2**40, evaluate=False) for operand in operands]
    columns = np.random.default_rng(1).uniform(0.5, 2, (3, 500)).astype(dtype)
    strict, safe = (
        alkajit.lambdify([x, y, z], [exprs, operands], device=device, math=math)(*columns)[0]
        for math in ("strict", "safe")
    )
    assert_all_equal(operands, safe, strict)


def test_piecewise(device, dtype):
    a, b = grid([-4, -1, 0, 1, 4, nan], [-1, 0, 4], dtype=dtype)
    inner = sp.Piecewise((y, y > 0), (-2 * y, True))
    with np.errstate(all="ignore"):
        cases = {
            sp.Piecewise((1, x < 0), (2, x < 2)): np.select([a < 0, a < 2], [1, 2], nan),
            sp.Piecewise((1, x < 0), (2, True)): np.where(a < 0, 1, 2),
            sp.Piecewise((0, sp.Eq(x, 0)), (y / x, True)): np.where(a == 0, 0, b / a),
            sp.Piecewise((sp.sqrt(x), x >= 0), (sp.oo, True)): np.where(a >= 0, np.sqrt(a), inf),
            sp.Piecewise((inner, x > 0), (x * inner, True)): np.where(a > 0, 1, a)
            * np.where(b > 0, b, -2 * b),
            sp.Piecewise((1, inner > 1), (0, True)): np.where(b > 0, b, -2 * b) > 1,
            sp.Piecewise((y > 0, x > 0), (y < 0, x < 0)): np.select([a > 0, a < 0], [b > 0, b < 0], False),
        }
    assert_all_equal(cases, alkajit.lambdify([x, y], list(cases), device=device)(a, b), cases.values())


def test_heavy_branches_in_any_mixture_of_points(device):
    expr = sp.Piecewise((sp.log(-x), x < 0), (sp.acos(x), x < 1), (sp.gamma(x) / sp.acosh(x + 1), x < 9))
    mixed = np.random.default_rng(2).choice([-2, 0.5, 3, 10], 101)
    values = np.concatenate([mixed, np.sort(mixed)])
    expected = {-2: np.log(2), 0.5: np.pi / 3, 3: 2 / np.arccosh(4), 10: nan}
    got = alkajit.lambdify(x, expr, device=device)(values)
    np.testing.assert_allclose(got, [expected[value] for value in values], rtol=1e-14)


def test_only_heavy_sides_become_branches():
    def branches(expr):
        return len(re.findall(r"@!?%p\d+\s+bra", alkajit.compile_cuda(expr, [x, y], arch="sm_80").ptx))

    assert branches(sp.Piecewise((x * y, x < 0), (x + y, True))) == branches(x * y)
    assert branches(sp.Piecewise((sp.erf(y), x < 0), (x, True))) > branches(sp.erf(y) * x)


def test_selects_on_one_condition_share_their_branch(device):
    k, n = sp.symbols("k n", integer=True)
    endless = sp.Sum(sp.exp(sp.I * k * x), (k, 0, n))  # where n is huge
    nested = sp.Piecewise((sp.exp(endless), x > 0.35), (endless, True))
    exprs = [sp.Piecewise((value, n < 9), (sp.sin(x), True)) for value in (endless, nested, 2 * endless)]
    got = alkajit.lambdify([x, n], exprs, device=device)([0.3, 0.4, 0.5], [3, 3, 1e15])
    a, b = np.exp(1j * np.outer([0.3, 0.4], range(4))).sum(axis=1)
    np.testing.assert_allclose(np.transpose(got), [[a, a, 2 * a], [b, np.exp(b), 2 * b], [np.sin(0.5)] * 3])


def test_if_then_else_of_numbers_is_a_number(device):
    assert list(alkajit.lambdify([x, y, z], sp.ITE(x, y, z), device=device)([True, False], 5, 3)) == [5, 3]


@pytest.mark.slow
def test_five_hundred_pieces(device):
    expr = sp.Piecewise(*((k * x, x < k) for k in range(500)), evaluate=False)
    values = np.arange(-1, 501, 0.5)
    expected = np.where(values < 499, np.floor(values + 1) * values, nan)
    np.testing.assert_array_equal(alkajit.lambdify(x, expr, device=device)(values), expected)


def test_piecewise_of_matrices(device):
    expr = sp.Piecewise((sp.Matrix([[x, 1], [0, 2]]), x < 0), (sp.Matrix([[3, x], [x, 4]]), x < 2))
    got = alkajit.lambdify(x, expr, device=device)(np.array([-1.0, 1.0, 2.0]))
    expected = [[[-1, 1], [0, 2]], [[3, 1], [1, 4]], np.full((2, 2), nan)]
    np.testing.assert_array_equal(np.moveaxis(got, -1, 0), expected)


@pytest.mark.parametrize("others", [[], [sp.I, 1 + sp.I]], ids=["real", "complex"])
def test_contains(device, others):
    unit, half = sp.Interval(0, 1), sp.S.Half
    sets = [
        unit,
        sp.Interval.open(0, 1),
        sp.Interval.Lopen(0, 1),
        sp.Interval(1, sp.oo),
        sp.Interval(0, y),
        sp.FiniteSet(half, y, *others),
        sp.Union(unit, sp.Interval.Ropen(2, 3), sp.FiniteSet(-1, *others)),
        sp.Intersection(unit, sp.Interval(half, y), evaluate=False),
        sp.Complement(sp.FiniteSet(half, 3, *others), unit, evaluate=False),
        sp.SymmetricDifference(unit, sp.Interval(half, 2), evaluate=False),
        sp.Reals,
        sp.Integers,
        sp.Naturals,
        sp.Range(-1, 9, 2),
        sp.EmptySet,
    ]
    points = [-sp.oo, -1, 0, half, 1, 2, 5 * half, 3, sp.oo, *others]
    exprs = [sp.Contains(x, members, evaluate=False) for members in sets]
    values = np.array([*points, nan], complex if others else float)
    expected = [[*(point in members.subs(y, 2).doit() for point in points), False] for members in sets]
    assert_all_equal(sets, alkajit.lambdify([x, y], exprs, device=device)(values, 2), expected)


def test_a_set_that_is_no_relation_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="Contains in a Rationals"):
        alkajit.lambdify(x, sp.Contains(x, sp.Union(sp.Rationals, sp.Interval(0, 1))))


def test_unevaluated_nodes(device):
    a, b = grid([-1.5, 0.0, 2.0], [-2.0, 4.0])
    held = sp.UnevaluatedExpr
    with sp.evaluate(False):
        cases = [
            (x + x - x, a),
            (sp.Mul(-1, -1, x, -1), -a),
            (x / (1 / y), a * b),
            (x**0 + y**1, 1 + b),
            (sp.Max(x, x, 1, 0), np.maximum(a, 1)),
            (sp.Mod(7, -3) + sp.floor(sp.Rational(-7, 2)) + sp.sign(-2) + sp.Abs(-3), -4),
            (sp.Lt(1, 2), True),
            (sp.Piecewise((x, sp.Eq(1, 2)), (y, True)), b),
        ]
    cases += [(held(x) * held(1 / y), a / b), (held(x + 2**60) - 2**60, 0), (held(x) ** 2, a * a)]
    exprs, expected = zip(*cases, strict=True)
    assert_all_equal(exprs, alkajit.lambdify([x, y], exprs, device=device)(a, b), expected)
