"""`improve`. True values come from mpmath by way of SymPy, not from the search's own oracle."""

import itertools
import math
import re
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy.codegen import cfunctions

import alkajit
from alkajit.accuracy import power_series, rules
from alkajit.accuracy.constants import ExactConstants
from alkajit.accuracy.intervals import Intervals
from alkajit.accuracy.oracle import true_values
from alkajit.accuracy.pool import CandidatePool
from alkajit.accuracy.samples import Samples
from alkajit.accuracy.validation import Validator
from alkajit.frontend.formula import Formula
from alkajit.frontend.text.parser import parse
from alkajit.frontend.text.tokens import Source
from alkajit.frontend.to_sympy import to_sympy
from alkajit.ir import Constant, Op
from alkajit.ir.analysis.ranges import Range
from tests.support import run_python, ulps, x, y, z
from tests.support.expressions import doubling

CONJUGATE = sp.sqrt(x + 1) - sp.sqrt(x)
IN_MPMATH = {
    **{name: getattr(mpmath, name) for name in dir(mpmath)},
    "exp2": lambda a: 2**a,
    "log2": lambda a: mpmath.log(a, 2),
    "abs": abs,
    "Max": max,
}


def program_of(text, variables=None):
    return parse([Source(text, "text")], variables).program


def side_of_a_rule(text, values):
    """Evaluate one side of a rewrite rule with mpmath. None if a step has no real value."""

    def real(function):
        return lambda *operands: mpmath.mpf(function(*operands))

    def evaluated(part):
        exact = re.sub(r"(?<![\w.])([0-9.]+)", r"mpf('\1')", part).replace("^", "**").replace("&", " and ")
        calls = {name: real(IN_MPMATH[name]) for name in re.findall(r"(\w+)\(", exact)}
        return eval(exact, {**calls, "pi": mpmath.pi, **values})

    try:
        if match := re.fullmatch(r"Piecewise\(\((.+), (.+)\), \((.+), True\)\)", text):
            return mpmath.mpf(evaluated(match[1])) if evaluated(match[2]) else None
        value = mpmath.mpf(evaluated(text))
    except (TypeError, ZeroDivisionError):
        return None
    return value if mpmath.isfinite(value) else None


ALL_RULES = [*rules.SIMPLIFYING, *rules.REGROUPING, *rules.REWRITING, *rules.CONDITIONAL]


@pytest.mark.parametrize("rule", ALL_RULES, ids=lambda rule: rule.name[:60])
def test_every_rule_holds_wherever_its_left_side_is_real(rule):
    names = sorted(set(re.findall(r"\b[a-z]\b", rule.left)))
    guards = [guard for guard in rule.when.split(",") if guard and "constant" not in guard]
    values = [0, 1, -1, 0.3, -0.71, 2.5, 0.326, 0.031, -3.2, 20.001]
    is_series = "erf" in rule.left and rule in rules.CONDITIONAL
    points = list(itertools.product(values, repeat=len(names)))
    checked = 0
    with mpmath.workprec(1000 if "erf" in rule.left else 300):
        for index in np.random.default_rng(0).permutation(len(points))[:125]:
            point = dict(zip(names, map(mpmath.mpf, points[index]), strict=True))
            left = (
                side_of_a_rule(rule.left, point)
                if all(eval(guard, dict(point)) for guard in guards)
                else None
            )
            if left is None:
                continue
            right = side_of_a_rule(rule.right, point)
            if right is None and rule in rules.CONDITIONAL:
                assert not side_of_a_rule(re.match(r".+, (.+)\), \(", rule.right)[1], point), point
                continue
            assert right is not None, point
            assert abs(left - right) <= (2**-53 * abs(left) if is_series else 1e-50 * (1 + abs(left))), point
            checked += 1
    assert checked >= 1


def points_in(domain, count=60):
    """The corners, zero, and points with log-uniform and with uniform magnitudes."""
    random, columns = np.random.default_rng(7), []
    corners = itertools.product(*({low, high, np.clip(0, low, high)} for low, high in domain.values()))
    for (low, high), marks in zip(domain.values(), zip(*corners, strict=True), strict=True):
        far = random.choice([end for end in (low, high) if end], count)
        near = far * 1e-14 if low <= 0 <= high else low + high - far
        near = np.where(far == high, low, high) if low * high > 0 else near
        spread = np.sign(far) * abs(far) ** (share := random.random(count)) * abs(near) ** (1 - share)
        columns.append(np.clip([*marks, *spread, *random.uniform(low, high, count // 3)], low, high))
    return [column.astype(float) for column in columns]


def in_mpmath(symbols, expr, columns):
    function = sp.lambdify(
        symbols, expr.xreplace({f: sp.Rational(f) for f in expr.atoms(sp.Float)}), "mpmath"
    )
    values = []
    with mpmath.workprec(1200):
        for point in zip(*columns, strict=True):
            try:
                values.append(float(function(*map(mpmath.mpf, point))))
            except (TypeError, ZeroDivisionError):
                values.append(math.nan)
    return np.array(values)


CASES = {
    "conjugate": (CONJUGATE, {x: (0, 1e15)}),
    "sines": (sp.sin(x + y) - sp.sin(x), {x: (0.2, 1.2), y: (-1e-3, 1e-3)}),
    "fractions": (1 / (x + 2) - 2 / (x + 1) + 1 / x, {x: (1, 1e12)}),
    "either sign": ((-y + sp.sqrt(y**2 + 4 * x)) / 2, {x: (0.1, 10), y: (-1e9, 1e9)}),
    "annuity": (x / (1 - (1 + x) ** -y), {x: (1e-14, 0.2), y: (1, 480)}),
    "tail of erf": (1 - sp.erf(x), {x: (-3, 20)}),
    "normal distribution": ((1 + sp.erf(x / sp.sqrt(2))) / 2, {x: (-10, 10)}),
    "overflow": (sp.sqrt(x**2 + y**2), {x: (1e-200, 1e200), y: (1e-200, 1e200)}),
    "softplus": (sp.log(1 + sp.exp(x)), {x: (-700, 1e4)}),
    "branches": (sp.log(sp.cosh(x)), {x: (-1e4, 1e4)}),
    "series at zero": (sp.coth(x) - 1 / x, {x: (-50, 50)}),
    "series at one": (x - 1 - sp.log(x), {x: (0.9999, 1.0001)}),
    "series at infinity": (x - x**2 * sp.log(1 + 1 / x), {x: (1, 1e12)}),
    "series at an irrational zero": (sp.log(x) - 1, {x: (2.718281, 2.718282)}),
    "series in a product": (x - (1 - sp.exp(-x * y)) / y, {x: (0.01, 100), y: (1e-10, 1)}),
    "a kink beside the centre": (x - sp.sin(x) + sp.Max(0, x - sp.S(1) / 100) ** 3, {x: (0, 1)}),
    "expanded power": (sp.expand((x - 2) ** 3), {x: (1.999, 2.001)}),
    "own branches": (sp.Piecewise((1 - sp.cos(x), x < 0), (sp.exp(x) - 1, x < 0.5)), {x: (-1, 1)}),
    "other functions": (sp.gamma(y) * sp.sign(y) * CONJUGATE, {x: (1, 1e15), y: (1, 3)}),
    "partly real": (sp.sqrt(1 - (1 - x) ** 2), {x: (-10, 10)}),
    "constants that contradict": (sp.log(1 + sp.exp(x - 5000)), {x: (4900, 9000)}),
    "floats": (x**0.5 - (x - 0.1) ** 0.5, {x: (1, 1e12)}),
}


@pytest.mark.parametrize(("expr", "domain"), CASES.values(), ids=CASES)
def test_the_result_is_equal_and_accurate(expr, domain):
    symbols, columns = list(domain), points_in(domain)
    truth = in_mpmath(symbols, expr, columns)
    columns, truth = [column[~np.isnan(truth)] for column in columns], truth[~np.isnan(truth)]
    result = alkajit.improve(expr, domain)
    assert ulps(alkajit.lambdify(symbols, expr, device="cpu", math="strict")(*columns), truth).max() > 1e4
    assert ulps(in_mpmath(symbols, result, columns), truth).max() <= 2
    by_sympy = sp.lambdify(symbols, result)
    with np.errstate(all="ignore"):  # point by point, since SymPy 1.13.0's code for Max does not broadcast
        theirs = np.array([by_sympy(*point) for point in zip(*columns, strict=True)], float)
    for values in (alkajit.lambdify(symbols, result, device="cpu")(*columns), theirs):
        errors = ulps(values, truth)
        assert np.log2(1 + errors).mean() < 1.5
        assert errors.max() < 256


@pytest.mark.parametrize(
    ("expr", "domain"),
    [
        (x + y, {x: (1, 2), y: (1, 2)}),
        (CONJUGATE, {x: (0, 0.1)}),
        (sp.exp(x) - 1, {x: (5, 10)}),
        (sp.sin(x * y), {x: (1e9, 1e10), y: (1, 2)}),  # no candidate helps
        (sp.pi - 3, {}),
        (x, {x: (-1, 1), y: (0, 1)}),
    ],
    ids=str,
)
def test_without_a_gain_the_input_comes_back(expr, domain):
    assert alkajit.improve(expr, domain) is expr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expr", "place"),
    [
        (x - sp.sin(x + sp.exp(-900 * (3 * 10**9 * x**2 - 1) ** 2)), 1.8257418583505536e-05),
        (sp.log(1 + x + sp.exp(-900 * (7000 * x - 1) ** 2)) - x, 1.6e-4),
        (x - sp.sin(x + sp.exp(-900 * (70 * x - 1) ** 2)), 1e-27),
    ],
    ids=["peak", "flank", "triple zero"],
)
def test_a_series_causes_no_regression_near_a_narrow_peak(expr, place):
    (truth,) = in_mpmath([x], expr, [np.array([place])])
    before, after = (
        alkajit.lambdify([x], version)(place) for version in (expr, alkajit.improve(expr, {x: (0, 1)}))
    )
    assert abs(after - truth) <= max(abs(before - truth), 1e-9 * abs(truth))


CORNERS = {
    "a quotient overflows": (
        sp.log(x + y) - sp.log(x),
        {x: (0, 1e3), y: (0, 1e3)},
        [(1e-310, 1), (3e-307, 900)],
    ),
    "a root's quotient": (sp.cbrt(x + y) - sp.cbrt(x), {x: (0, 1e6), y: (0, 1e3)}, [(1e-315, 2)]),
    "a product overflows": (
        sp.asinh(x + 1) - sp.asinh(x),
        {x: (1, 1e300), y: (1, 2)},
        [(1e200, 1), (1e300, 2)],
    ),
    "a factor underflows": (
        sp.exp(x + y) - sp.exp(x),
        {x: (-800, 700), y: (-1, 800)},
        [(-744, 100), (-760, 140)],
    ),
    "huge angles": (
        sp.cos(x) - sp.cos(y),
        {x: (-1e6, 1e6), y: (-1e6, 1e6)},
        [(0.01 * k, 0.01 * k + 150_000 * math.tau + 5e-3) for k in range(1, 40)],
    ),
}


@pytest.mark.parametrize(("expr", "domain", "corners"), CORNERS.values(), ids=CORNERS)
def test_the_result_gains_and_is_right_in_the_corners_of_the_domain(expr, domain, corners):
    f = alkajit.lambdify([x, y], alkajit.improve(expr, domain), device="cpu")
    columns = list(np.array(corners, float).T)
    np.testing.assert_allclose(f(*columns), in_mpmath([x, y], expr, columns), rtol=1e-11)
    columns = points_in(domain)
    truth = in_mpmath([x, y], expr, columns)
    before, after = (
        np.log2(1 + ulps(g(*columns), truth)[np.isfinite(truth)].clip(max=2.0**64)).mean()
        for g in (alkajit.lambdify([x, y], expr, device="cpu"), f)
    )
    assert after < before / 2


@pytest.mark.slow
def test_a_guard_against_overflow_holds_under_sympy_too():
    expr = sp.tanh(x) - sp.tanh(y)
    result = alkajit.improve(expr, {x: (-800, 800), y: (-800, 800)})
    columns = list(np.array([(785.0, 12), (-12, -785), (20, 21)]).T)
    with np.errstate(all="ignore"):
        got = sp.lambdify([x, y], result)(*columns)
    np.testing.assert_allclose(got, in_mpmath([x, y], expr, columns), rtol=1e-5)


def test_symbols_and_constants_stay_what_they_are():
    t, q = sp.Dummy("x", positive=True), sp.Function("q")(z)
    expr = sp.pi * sp.log(3) * q * (sp.sqrt(t + sp.Rational(1, 3)) - sp.sqrt(t))
    result = alkajit.improve(expr, {t: (1, 10**15), q: (sp.Rational(1, 2), sp.pi)})
    assert result == sp.pi * sp.log(3) * q / 3 / (sp.sqrt(t + sp.Rational(1, 3)) + sp.sqrt(t))


def test_containers_points_and_names():
    better, domain = cfunctions.expm1(x), {x: (1e-12, 1e-3)}
    result = alkajit.improve(
        {"a": [sp.Matrix([[sp.exp(x) - 1, 2]]), (3,)], "b": sp.Array([x, y])}, {**domain, y: 1}
    )
    assert result == {"a": [sp.Matrix([[better, 2]]), (3,)], "b": sp.Array([x, y])}
    assert alkajit.improve(sp.exp(x) - 1, {"x": 1e-9}) == better


def test_the_result_does_not_depend_on_the_process():
    script = (
        "import alkajit, sympy as sp; from sympy.abc import x, y\n"
        "print(alkajit.improve(1/sp.sqrt(x - y) - 1/sp.sqrt(x + y), {y: (1e-9, 0.5), x: (1, 1e6)}))"
    )
    here = alkajit.improve(1 / sp.sqrt(x - y) - 1 / sp.sqrt(x + y), {x: (1, 1e6), y: (1e-9, 0.5)})
    assert run_python("-c", script, PYTHONHASHSEED="1").stdout == f"{here}\n"


@pytest.mark.parametrize(
    ("expr", "domain", "kind", "message"),
    [
        (x * y, {x: (0, 1)}, ValueError, "y is not in the domain"),
        (x, {sp.Symbol("x", real=True): (0, 1)}, ValueError, "same assumptions"),
        (x, {x: (2, 1)}, ValueError, "range of x is empty"),
        (x, {x: (0, math.nan)}, ValueError, "not finite"),
        (x, {x: (0, sp.oo)}, ValueError, "not finite"),
        (x, {x: (0, 10**400)}, ValueError, "not finite"),
        (x, {x: (0, 1, 2)}, ValueError, "3 ends"),
        (x, {x: (0, y)}, TypeError, "is y, not a real number"),
        (x, {x: (0, 1j)}, TypeError, "not a real number"),
        (x, {x: "0:1"}, TypeError, "of type str"),
        (x, [(0, 1)], TypeError, "not a dict"),
        (x, {(x, y): (0, 1)}, TypeError, "group"),
        (x, {x: (0, 1), sp.Symbol("p", positive=True): (-1, 1)}, ValueError, "range of p.*contradicts"),
        ("x + 1", {x: (0, 1)}, TypeError, "never evaluated"),
        (x < 1, {x: (0, 1)}, TypeError, "a condition"),
        (sp.log(x), {x: (-2, -1)}, ValueError, "no finite real value"),
        (sp.I * x, {x: (0, 1)}, NotImplementedError, "complex"),
        (sp.zeta(x), {x: (2, 3)}, NotImplementedError, "zeta"),
        (sp.elliptic_k(x) - sp.pi / 2, {x: (0, 0.5)}, NotImplementedError, "elliptic_k"),
        (sp.Sum(x**y, (y, 0, 99)), {x: (0, 1)}, NotImplementedError, "Sum"),
        ([doubling(x, 40)[0]], {x: (0, 1)}, NotImplementedError, "too large"),
    ],
    ids=range(21),
)
def test_bad_input_is_named(expr, domain, kind, message):
    with pytest.raises(kind, match=message) as caught:
        alkajit.improve(expr, domain)
    assert isinstance(caught.value, alkajit.AlkajitError)


@pytest.mark.parametrize(
    ("text", "point", "expected"),
    [
        ("sqrt(x + 1) - sqrt(x)", 1e300, 5e-151),
        ("1 + (cos(x) - 1)/x^2", 1e-200, 0.5),  # two low precisions agree on 1
        ("log(1 + x)/x", 1e-300, 1),
        ("(x + 1) - (1 + x)", 0.3, 0),
        ("exp(-1/x)", 0, 0),
        ("sqrt(x)", -1, math.nan),
        ("exp(exp(exp(x)))", 50, math.nan),
    ],
)
def test_the_oracle_raises_its_precision(text, point, expected):
    np.testing.assert_allclose(true_values(program_of(text), np.array([[point]])), expected, rtol=1e-15)


def test_the_validator_rejects_a_regression_at_a_single_point():
    program = program_of("1 - cos(x)")
    with np.errstate(all="ignore"):
        validator = Validator(
            1 - sp.cos(x), program, [x], Samples.of(program, [Range(1e-9, 1)], 100, 0), np.array([[0.0]])
        )
        assert validator(2 * sp.sin(x / 2) ** 2).is_better
        assert not validator(sp.sin(x) ** 3 / sp.tan(x) / (sp.cos(x) + sp.cos(x) ** 2)).is_better
        assert not validator(1 - sp.cos(x)).is_better


FUNCTIONS_OF_ONE = (
    "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc abs"
)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}(x)" for name in FUNCTIONS_OF_ONE.split()),
        "1/x",
        "x^2",
        "x^3",
        "x^-3",
        "x^x",
        "exp(x) - exp(2*x)",
    ],
)
def test_ranges_hold_every_value(text):
    pool = CandidatePool(1)
    formula = pool.add_program(program := program_of(text), {0: pool.input(0)})
    for low, high in itertools.combinations([-1e4, -4, -1, -0.5, 0, 0.5, 1, 2, 5, 3e3, 1e4], 2):
        with np.errstate(all="ignore"):
            bounds = Intervals(pool, formula, {pool.input(0): Range(low, high)}).range(formula)
        values = true_values(program, np.linspace([low], [high], 7).T)
        assert not ((values < bounds.low) | (values > bounds.high))[np.isfinite(values)].any(), (low, high)


@pytest.mark.parametrize("op", [op for op in power_series.FUNCTIONS if op.spec.libm_name], ids=str)
def test_series_match_their_functions(op):
    centre, step = (1.5 if op is Op.ACOSH else 0.5), mpmath.mpf(2) ** -8
    operands = [power_series.Series.polynomial(centre, 1, k) for k in range(1, len(op.spec.operands) + 1)]
    series = power_series.FUNCTIONS[op](*operands)
    with mpmath.workprec(300):
        function = IN_MPMATH["power" if op is Op.POW else op.name.lower()]
        expected = function(*(centre + step + k * step**2 for k in range(1, len(operands) + 1)))
        assert series.start == 0
        assert abs(mpmath.polyval(series.terms[::-1], step) - expected) < 1e-55


@pytest.mark.parametrize(
    "value",
    [sp.Rational(-22, 7), sp.Rational(1, 10**300), 3 / sp.sqrt(sp.pi), -sp.sqrt(6), sp.log(7), sp.pi**2 / 6],
)
def test_constants_get_their_exact_values_back(value):
    program = Formula([x], value * x).lower().program
    assert to_sympy(program, [x], ExactConstants()) == [value * x]


def test_a_constant_that_is_only_close_to_a_ratio_is_not_taken_for_it():
    close = Fraction(1, 3) + Fraction(1, 10**200)
    assert ExactConstants()(Constant.ratio(*close.as_integer_ratio())) == sp.Rational(close)


def test_a_capture_records_none_of_our_own_evaluations():
    domain, a = {x: (1, 1e15)}, sp.Wild("a")
    with alkajit.capture() as graph:
        better = alkajit.improve(CONJUGATE, domain)
        egraph = alkajit.egraph.EGraph("cpu")
        root = egraph.add(sp.exp(sp.sin(x)))
        egraph.run([alkajit.egraph.Rule(sp.sin(a), a)])
        assert egraph.extract(root) == sp.exp(x)
        values = alkajit.lambdify(x, better, effort=2)(np.array([1e14]))
    assert better == alkajit.improve(CONJUGATE, domain) != CONJUGATE
    assert len(graph.nodes) == 1
    graph.launch()
    assert values == pytest.approx([5e-8], rel=1e-14, abs=0)
