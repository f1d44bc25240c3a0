"""Expanded polynomials whose terms cancel, against mpmath with enough digits to add those terms."""

import functools
import pickle

import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy import Rational, cos, exp, expand, laguerre, legendre, sqrt

import alkajit
from alkajit.frontend.text.factoring import factor_polynomials
from alkajit.frontend.text.parser import parse
from alkajit.frontend.text.tokens import Source
from tests.support import x, y
from tests.support.programs import run

k = sp.Symbol("k", integer=True)


def normalised_hermite(n):
    return sp.hermite(n, x) * exp(-(x**2) / 2) / sqrt(2**n * sp.factorial(n) * sqrt(sp.pi))


# Each with the range of x. y is between 1/2 and 1.
IN_X = {
    "legendre": (lambda: legendre(151, x), -1, 1),
    "chebyshevt": (lambda: sp.chebyshevt(120, x), -1, 1),
    "chebyshevu": (lambda: sp.chebyshevu(13, x), -1, 1),
    "laguerre": (lambda: laguerre(100, x), 0, 150),
    "hermite": (lambda: sp.hermite(24, x), -7, 7),
    "jacobi": (lambda: sp.jacobi(40, Rational(1, 3), 2, x), -1, 1),
    "gegenbauer": (lambda: sp.gegenbauer(60, Rational(3, 2), x), -1, 1),
    "assoc_laguerre": (lambda: sp.assoc_laguerre(50, 10, x), 0, 60),
    "multiple roots": (lambda: expand((x - 1) ** 7 * (3 * x + 1) ** 4 * (x**2 + 2) ** 2 * x), -1, 2),
    "complex roots": (lambda: sum(x**n / sp.factorial(n) for n in range(60)), -20, 5),
    "roots far apart": (lambda: expand((x - 1) ** 5 * (x - 10**20) * (10**20 * x - 1) / 10**20), 0, 2),
    "one odd power": (lambda: sp.bernoulli(80, x) / 10**60, 0, 12),
    "shifted": (lambda: expand(legendre(51, 2 * x - 1)), 0, 1),
    "irrational factor": (lambda: expand(sqrt(101 / sp.pi) * legendre(50, x)), -1, 1),
    "irrational scale": (lambda: laguerre(50, sqrt(2) * x), 0, 50),
    "series": (lambda: expand(sum(sqrt(2 * n + 1) * legendre(n, x) for n in range(30))), -1, 1),
    "short floats": (lambda: expand((x - 1.5) ** 9), 0, 3),
    "precise floats": (lambda: legendre(50, x).evalf(60), -1, 1),
    "Horner's form": (lambda: sp.horner(legendre(50, x)), -1, 1),
    "Horner's form, odd": (lambda: sp.horner(legendre(31, x)), -1, 1),
    "Horner's form, with gaps": (lambda: sp.horner(expand((x - 1) ** 5 * (x + 1) ** 8)), -2, 2),
    "Poly": (lambda: sp.legendre_poly(50, x, polys=True), -1, 1),
    "derivative": (lambda: legendre(60, x).diff(x, 2), -1, 1),
}
COMPOUND = {
    "cosine": (lambda: legendre(50, cos(x)), 0.3, 2.8),
    "affine": (lambda: legendre(51, 2 * x - 1), 0, 1),
    "affine, with a large first power": (lambda: sp.assoc_laguerre(50, 10, x + 1), 0, 60),
    "quotient": (lambda: legendre(50, x / y), -0.5, 0.5),
    "product": (lambda: laguerre(40, x * y), 0, 50),
    "reciprocal": (lambda: legendre(50, 1 / x), 1, 1000),
    "exponential": (lambda: legendre(50, exp(-x)), 0, 3),
    "shifted exponential": (lambda: legendre(50, exp(1 - x)), 1, 4),
    "exponential of a sum": (lambda: legendre(51, exp(x / 2 - 3 * y)), -3, 3),
    "power of two": (lambda: legendre(50, 2**x), -4, 0),
    "variable exponent": (lambda: legendre(51, x**y), 0, 1),
    "root": (lambda: laguerre(50, sqrt(x)), 0, 900),
    "homogeneous": (lambda: expand((x - y) ** 12 * (x**2 + 3 * y**2)), -1, 2),
    "irrational multiple root": (lambda: expand((x - sp.pi) ** 12), 1, 5),
    "factor outside": (lambda: sp.assoc_legendre(40, 3, x), -1, 1),
    "factor inside": (lambda: expand(sp.assoc_legendre(40, 13, x)), -1, 1),
    "norm outside": (lambda: normalised_hermite(60), -9, 9),
    "norm inside": (lambda: expand(normalised_hermite(60)), -9, 9),
    "other terms": (lambda: legendre(50, x) + sp.sin(x) + y + 0.3 + x + x**1000, -1, 1),
    "Horner's form inside": (lambda: 0.3 + y * sp.horner(legendre(50, x)), -1, 1),
    "two polynomials": (lambda: legendre(50, x) + sp.chebyshevt(40, y), -1, 1),
    "product of two": (lambda: expand(legendre(30, x) * legendre(30, y)), -1, 1),
    "multipoles": (lambda: expand(sum(y**n * legendre(n, x) for n in range(30))), -1, 1),
    "in a loop": (lambda: sp.Sum(legendre(30, k * x / 40), (k, 1, 40)), -1, 1),
    "under a jump": (lambda: sp.Max(legendre(50, x), 0) * sp.sign(legendre(51, x)), -1, 1),
}


def exactly(expr, *columns):
    function = sp.lambdify([x, y], expr.as_expr(), "mpmath")
    with mpmath.workdps(150):
        points = zip(*(map(mpmath.mpmathify, column.tolist()) for column in columns), strict=True)
        return np.array([complex(function(*point)) for point in points])


def sample(low, high):
    """Sample points that both precisions hold exactly."""
    rng = np.random.default_rng(0)
    return [rng.uniform(*ends, 24).astype(np.float32).astype(float) for ends in ((low, high), (0.5, 1))]


@functools.cache
def case(name):
    build, low, high = (IN_X | COMPOUND)[name]
    expr, columns = build(), sample(low, high)
    return expr, columns, exactly(expr, *columns).real


@pytest.mark.parametrize("name", IN_X)
def test_value_and_derivative_keep_their_relative_accuracy(name, device, dtype):
    expr, columns, expected = case(name)
    f = alkajit.lambdify([x, y], expr, device=device)
    given, tolerance = [column.astype(dtype) for column in columns], 40 * np.finfo(dtype).eps
    np.testing.assert_allclose(f(*given), expected, tolerance)
    derivatives = exactly(expr.as_expr().diff(x), *columns).real
    np.testing.assert_allclose(f.value_and_grad([x])(*given)[1], derivatives, tolerance)


@pytest.mark.parametrize("name", COMPOUND)
def test_a_compound_is_as_accurate_as_its_inputs_allow(name, device, dtype):
    """The error is compared with the change that rounding x or y would make."""
    expr, (xs, ys), expected = case(name)
    step = 2.0**-30
    moved = exactly(expr, xs * (1 + step), ys).real, exactly(expr, xs, ys * (1 + step)).real
    size = abs(expected) + sum(abs(one - expected) / step for one in moved)
    got = alkajit.lambdify([x, y], expr, device=device)(xs.astype(dtype), ys.astype(dtype))
    assert (abs(got - expected) <= 100 * np.finfo(dtype).eps * size).all()


@pytest.mark.parametrize("name", ["cosine", "quotient", "homogeneous", "factor inside", "in a loop"])
def test_the_gradient_of_a_compound(name, device):
    expr, columns, _ = case(name)
    _, *got = alkajit.lambdify([x, y], expr, device=device).value_and_grad([x, y])(*columns)
    np.testing.assert_allclose(got, [exactly(expr.diff(one), *columns).real for one in (x, y)], 1e-11)


@pytest.mark.slow
def test_second_derivatives():
    torch = pytest.importorskip("torch")
    expr, columns, _ = case("legendre")
    points = torch.tensor(columns[0], requires_grad=True)
    (derivatives,) = torch.autograd.grad(alkajit.lambdify(x, expr)(points).sum(), points, create_graph=True)
    (curvatures,) = torch.autograd.grad(derivatives.sum(), points)
    np.testing.assert_allclose(curvatures, exactly(expr.diff(x, 2), *columns).real, 1e-12)


@pytest.mark.parametrize(
    "expr",
    [legendre(50, x), expand((x**2 + 1) ** 12), expand((x - y) ** 12), laguerre(30, 20 * sp.I * x)],
    ids=range(4),
)
def test_complex_arguments(expr, device, dtype):
    real, imaginary = sample(-1, 1)
    columns = [real + 1j * imaginary * (np.arange(24) % 2 + 1 / 64), imaginary * (1 + 1j)]
    columns = [column.astype(np.complex64) for column in columns]
    given = [column.astype(np.result_type(dtype, np.complex64)) for column in columns]
    got = alkajit.lambdify([x, y], expr, device=device).value_and_grad([x])(*given)
    expected = [exactly(one, *columns) for one in (expr, expr.diff(x))]
    np.testing.assert_allclose(got, expected, 200 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "options", [{"effort": 0}, {"math": "fast"}, {"cse": sp.cse}], ids=["effort 0", "fast", "cse"]
)
def test_beside_the_roots(options, device):
    expr, points = legendre(20, x), np.polynomial.legendre.leggauss(20)[0] + 1e-8
    (got,) = alkajit.lambdify(x, [expr], device=device, **options)(points)
    np.testing.assert_allclose(got, exactly(expr, points, points).real, 1e-14)


@pytest.mark.parametrize(
    ("expr", "points"),
    [
        (expand((x - 1) ** 3), [1.00001, 0.999]),
        (expand((3 * x - 1) ** 2 * (x + 2)), [0.33333, 0.334]),
        (expand((x - 1000) * (x - 1001) * (x + 5)), [1000.3, 1000.9]),
        (sp.bspline_basis(3, tuple(range(10000, 10005)), 0, x), [10000.1, 10001.3, 10002.5, 10003.9]),
    ],
    ids=["triple", "double", "close", "spline"],
)
def test_a_cubic_with_multiple_or_close_roots(expr, points, device, dtype):
    points = np.array(points, dtype)
    got = alkajit.lambdify(x, expr, device=device)(points)
    np.testing.assert_allclose(got, exactly(expr, points, points).real, 10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("expr", [legendre(51, x), sp.chebyshevt(20, x), expand((x - 1) ** 21)], ids=range(3))
def test_extreme_arguments(expr, device, dtype):
    largest, odd = np.finfo(dtype).max, sp.degree(expr) % 2
    f = pickle.loads(pickle.dumps(alkajit.lambdify(x, expr, device=device)))
    got = f(np.array([largest, np.inf, -largest, -np.inf, np.nan], dtype))
    np.testing.assert_array_equal(got, [np.inf, np.inf, *[-np.inf if odd else np.inf] * 2, np.nan])
    # The value is just in range, and so must each partial product be.
    edge = float((sp.Float(float(largest)) / 100 / sp.LC(expr)) ** Rational(1, sp.degree(expr)))
    points = np.array([edge, 1e-30], dtype)
    np.testing.assert_allclose(f(points), exactly(expr, points, points).real, 100 * np.finfo(dtype).eps)


# Each with its largest power of x, or of exp(x).
BOTH_SIGNS = {
    "sinh**4": (expand((exp(x) - exp(-x)) ** 4), 4),
    "sinh**8": (expand((exp(x) - exp(-x)) ** 8), 8),
    "symmetric": (expand((x - 1 / x) ** 8), 8),
    "odd": (expand((x - 1) ** 13 / x**6), 7),
    "simple roots": (expand(legendre(30, x) / x**13 / 2**27), 17),
    "complex roots": (expand((x**6 - x**3 + 1) ** 6 / x**17), 19),
    "two variables": (expand((x / y - y / x) ** 8), 8),
    "homogeneous": (expand((x - y / x) ** 8 * (1 + sp.sin(y))), 8),
}


@pytest.mark.parametrize("name", BOTH_SIGNS)
def test_negative_and_positive_powers_overflow_no_sooner_than_the_terms(name, device, dtype):
    expr, degree = BOTH_SIGNS[name]
    edge = (float(np.finfo(dtype).max) / 1e6) ** (1 / degree)
    xs = np.array([edge, 3, 2 / edge**0.8])
    columns = [(np.log(xs) if expr.has(exp) else xs).astype(dtype), np.full(3, 0.75, dtype)]
    f, tolerance = alkajit.lambdify([x, y], expr, device=device), 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(f(*columns), exactly(expr, *columns).real, tolerance)
    columns = [column[:2] for column in columns]
    derivatives = exactly(expr.diff(x), *columns).real
    np.testing.assert_allclose(f.value_and_grad([x])(*columns)[1], derivatives, tolerance)


def test_negative_and_positive_powers_of_a_complex_variable(device):
    expr, points = expand((x - 1 / x) ** 8), np.array([300 + 200j, 0.003j, 1.5 - 0.25j], np.complex64)
    got = alkajit.lambdify(x, expr, device=device)(points)
    np.testing.assert_allclose(got, exactly(expr, points, points), 1e-5)


def test_integers_give_exact_values(device):
    points = np.arange(-3, 4)
    for expr in (sp.chebyshevt(12, x), legendre(12, x), sp.summation(k**14, (k, 1, x)), sp.hermite(14, x)):
        expected = [float(expr.subs(x, point)) for point in points]
        assert alkajit.lambdify(x, expr, device=device)(points).tolist() == expected
    remainder = sp.Mod(sp.chebyshevt(12, x), 101, evaluate=False)
    expected = [int(sp.chebyshevt(12, point)) % 101 for point in range(12)]
    assert alkajit.lambdify(x, remainder, device=device)(np.arange(12)).tolist() == expected


def nearest_values(expr, *columns):
    points = zip(*(map(Rational, column.tolist()) for column in columns), strict=True)
    exact = [expr.xreplace(dict(zip((x, y), point, strict=False))) for point in points]
    return [one.p / one.q for one in exact]


WILKINSON = expand(sp.prod(x - root for root in range(1, 13)))
AT_INTEGERS = {
    "simple roots": (WILKINSON, range(-25, 45)),
    "floor": (sp.floor(WILKINSON, evaluate=False), range(-10, 30)),
    "power sum": (sp.summation(k**12, (k, 1, x)).expand(), range(34)),
    "binomial": (expand(sp.expand_func(sp.binomial(x, 10))), range(0, 330, 7)),
    "large coefficients": (expand((x - 1000) ** 6) + x, range(-400, 2400, 37)),
    "large terms cancel": (expand((x - 3) ** 9 - (y - 2) ** 9) + 1, range(90, 130)),
    "product of two": (expand((x - 3) ** 6 * (y - 7) ** 6), range(-30, 40)),
    "cofactors cancel": (expand((x - 3) ** 6 * (y - 1001)), range(995, 1010)),
    "odd powers": (sp.chebyshevt(13, x), range(-15, 16)),
    "beside a root": (expand((x - 9) * (3 * x - 5) ** 5 * (7 * x**2 - 2) ** 2 * x) + 1, range(-20, 20)),
    "remainder": (sp.Mod(expand((x - 1000) ** 6), 1000003, evaluate=False), range(-400, 2400, 37)),
}


@pytest.mark.parametrize("name", AT_INTEGERS)
def test_integer_arrays_are_exact_wherever_int64_holds_the_value(name, device):
    expr, points = AT_INTEGERS[name]
    columns = np.array(points), np.array(points) - 1
    assert alkajit.lambdify([x, y], expr, device=device)(*columns).tolist() == nearest_values(expr, *columns)


HALVES = [-1, -0.5, 0, 0.5, 1]
AT_SHORT_FRACTIONS = {
    "chebyshevt": (sp.chebyshevt(24, x), [*HALVES, 0.25, 1.5, 2]),
    "odd": (sp.chebyshevt(19, x), [*HALVES, 0.75]),
    "legendre": (legendre(12, x), [*HALVES, 0.125, 3]),
    "quotient": (legendre(12, x / y), [-2, -1, 0, 1, 2, 4]),
    "negative powers": (expand((x - 1 / x) ** 8), [0.5, 1, 2, 4]),
    "fractional powers": (sp.chebyshevt(15, sqrt(x)), [0, 0.25, 1, 4]),
    "high degree": (sp.chebyshevt(120, x), HALVES),
    "long coefficients": (legendre(50, x), [-1, 0, 1]),
    "power sum": (sp.summation(k**12, (k, 1, x)).expand(), range(12)),
}


@pytest.mark.parametrize("name", AT_SHORT_FRACTIONS)
def test_short_fractions_give_exact_values(name, device):
    expr, points = AT_SHORT_FRACTIONS[name]
    columns = np.array(points, float), np.full(len(points), 2.0)
    assert alkajit.lambdify([x, y], expr, device=device)(*columns).tolist() == nearest_values(expr, *columns)


def test_an_integer_valued_polynomial_is_an_integer_at_integer_floats(device, dtype):
    expr = expand(sp.expand_func(sp.binomial(x, 10)))
    points = np.arange(-3, 20 if np.dtype(dtype) == np.float32 else 120).astype(dtype)
    got = alkajit.lambdify(x, [expr, sp.floor(expr)], device=device)(points)
    assert [one.tolist() for one in got] == [nearest_values(expr, points)] * 2
    assert not np.signbit(got).any()


def test_exact_values_stay_on_their_side_of_a_discontinuity(device, dtype):
    first, second = sp.chebyshevt(18, x), sp.chebyshevt(24, x)
    edges = [sp.acos(second), sp.floor(first), second <= 1, sp.floor(second + 1.25 * y - 0.1 * y + 0.85 * y)]
    got = alkajit.lambdify([x, y], edges, device=device)(np.array([0.5], dtype), np.zeros(1, dtype))
    assert [one.item() for one in got] == [0, 1, True, 1]
    f = alkajit.lambdify([x, y], sqrt(1 - sp.chebyshevt(14, x / y) ** 2), device=device)
    points = np.array([2, 3, 0.1, 1e-3], dtype)
    assert [f(points, points).tolist(), f(points[:1], 2.0).tolist()] == [[0] * 4, [0]]


def test_roots_beyond_the_range_leave_the_terms(device):
    expr = expand((x - 1) ** 6 * (x / 10**400 - 1) * (x - 3))
    assert alkajit.lambdify(x, expr, device=device)(np.array([0.0, 2.0])).tolist() == [3, 1]


def test_exponentials_that_are_no_powers_of_each_other(device):
    expr, custom = legendre(12, exp(x)), {"exp": sp.Lambda(y, 1 + y)}
    expected = expr.replace(exp, custom["exp"]).subs(x, Rational(1, 4))
    assert alkajit.lambdify(x, expr, custom, device=device)(0.25) == pytest.approx(float(expected), 1e-9)


def test_even_powers_of_a_power_that_is_not_real(device):
    got = alkajit.lambdify([x, y], legendre(50, x**y), device=device)(np.array([-0.25, 0.81]), 0.5)
    np.testing.assert_allclose(got, [float(legendre(50, one)) for one in (sp.I / 2, Rational(9, 10))], 1e-13)


POSITIVE = sp.Symbol("p", positive=True)


@pytest.mark.parametrize(
    "expr",
    [
        sum((n + 1) * x**n for n in range(30)),
        sum(x ** (2 * n) / sp.factorial(n) for n in range(30)),
        expand((POSITIVE + 1) ** 20),
        expand((cos(x) - 9) ** 8),
        legendre(8, x),
        sp.horner(legendre(8, x)),
        sp.horner(legendre(30, x) * 0.1),
        expand((x - 1) * (x - 2) * (x - 3)),
        expand((POSITIVE + 1) ** 3),
        legendre(30, x) * 0.1,
    ],
    ids=range(10),
)
def test_what_would_gain_nothing_keeps_its_terms(expr):
    safe, strict = (
        alkajit.lambdify([x, POSITIVE], expr, math=math).explain(np.ones(2), np.ones(2)).counts_before
        for math in ("safe", "strict")
    )
    assert safe == strict


def test_strict_keeps_the_terms():
    safe, strict = (
        alkajit.lambdify(x, legendre(20, x), math=math).explain(np.ones(2)).counts_after
        for math in ("safe", "strict")
    )
    assert (safe.get("pow"), strict["pow"]) == (None, 9)


@pytest.mark.slow
def test_the_flat_kernel_is_factored_too(assemble, dtype):
    """The middle coefficient of (x - 1)**80 is in the code only if the terms are."""
    bits = np.array(float(sp.binomial(80, 40)), dtype).view(f"u{np.dtype(dtype).itemsize}")
    for math in ("safe", "strict"):
        ptx = alkajit.compile_cuda(expand((x - 1) ** 80), [x], arch="sm_90", dtype=dtype, math=math).ptx
        assert (f"{bits:X}" in ptx) == (math == "strict")
    assemble(alkajit.compile_cuda(laguerre(100, x), [x], arch="sm_90", dtype=dtype).ptx, "sm_90")


def parsed(text):
    return parse([Source(text, "the text")], ["x", "y"]).program


@pytest.mark.parametrize(
    "name",
    [
        "legendre",
        "laguerre",
        "jacobi",
        "multiple roots",
        "irrational factor",
        "cosine",
        "affine",
        "quotient",
        "exponential",
        "root",
        "homogeneous",
        "factor outside",
        "two polynomials",
        "under a jump",
    ],
)
def test_a_printed_polynomial_is_factored(name, device):
    expr, columns, expected = case(name)
    (got,) = run(factor_polynomials(parsed(str(expr))), *columns, device=device)
    np.testing.assert_allclose(got, expected, 1e-11)


@pytest.mark.parametrize("text", [str(legendre(8, x)), "y - x + 1/x - x^2/0.3 + sin(x + y + 2*x - 1)"])
def test_other_text_stays_as_it_is_written(text):
    assert factor_polynomials(parsed(text)) == parsed(text)
