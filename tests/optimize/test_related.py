"""The identities among related functions: what the default effort gains, and what it must leave alone."""

import numpy as np
import pytest
import sympy as sp
from sympy import cos, cosh, exp, log, sin, sinh, tan, tanh
from sympy.codegen.cfunctions import log10

import alkajit
from alkajit.egraph.speed import Speed
from alkajit.ir import Op
from alkajit.optimize import OptimizeOptions, optimize, related
from tests.support import x, y, z
from tests.support.effort import ARGS, FOURTH, UNSAFE_GAINS, assert_as_accurate, p


def held(function, operand):
    return function(operand, evaluate=False)


def optimized(exprs, effort=1, dtype="float64", math="safe"):
    program = alkajit.lambdify(ARGS, exprs)._function.formula.lower().program
    return optimize(program, OptimizeOptions(math, np.dtype(dtype)), Speed(effort))


def calls(exprs, **options):
    """The names of the calls in the optimised program, sorted. A reciprocal root counts as none."""
    ops = [node.op for node in optimized(exprs, **options).nodes if node.op is not Op.RSQRT]
    return " ".join(sorted(op.name.lower() for op in ops if op.spec.is_call))


SYMMETRIC = (sin, tan, sinh, tanh, sp.erf, cos, cosh)
# The outputs, and the calls that remain.
GAINS = [
    ([log(x**1.3), log(y**FOURTH)], "log log"),
    ([y * log(sp.sqrt(x)), log(x)], "log"),
    ([held(sin, sp.acos(x / 2)), held(cos, sp.asin(y / 2)), held(cos, sp.atan(p))], "hypot"),
    ([y * p ** (n * FOURTH) for n in (-9, -3, 1, 7)] + [x**-0.25], ""),
    ([held(f, a) for f in SYMMETRIC[1:5] for a in (x - y, y - x)], "erf sinh tan tanh"),
    ([held(f, a) for f in (sin, cos, cosh) for a in (x * y, -x * y)], "cos cosh sin"),
    (
        [held(cosh, z * (x - y)), held(cosh, z * (y - x)), sp.erf((x - y) / p), sp.erf((y - x) / p)],
        "cosh erf",
    ),
    ([log(x / y), log(y / x), log10(z), log(z)], "log log"),
    ([p**y, p**-y, p ** (2 * y)], "pow"),
    ([y * sin(x * p) ** 2 / z + x + y * cos(x * p) ** 2 / z, 2 * cosh(x) ** 2 - 2 * sinh(x) ** 2], ""),
    ([sp.sqrt((x * sin(y)) ** 2 + (x * cos(y)) ** 2 + z**2)], ""),
    ([y * cos(x) ** 2 - y * sin(x) ** 2], "cos"),
    ([sin(x), 1 - cos(x) ** 2, cos(y), 1 - sin(y) ** 2], "cos sin"),
    ([y * tan(x) * cos(x) / z, x / (tanh(y) * cosh(y))], "sin sinh"),
    ([y * sinh(x) / cosh(x), cosh(z) / sinh(z)], "tanh tanh"),
    ([sinh(x) * cosh(x)], "sinh"),
    ([tan(x) + y / cos(x) ** 2, sinh(z), cosh(z) ** 2], "sinh tan"),
    ([y * tan(x) - y**2 / (2 * z**2 * cos(x) ** 2)], "tan"),
    ([sin(2 * x * y), sin(x * y), sin(z), cos(z / 2)], "cos cos sin sin"),
    ([tan(x), sin(x), tan(y), cos(y)], "cos cos sin sin"),
    ([sinh(x), cosh(x), tanh(x)], "cosh tanh"),
    ([sinh(2 * x), sinh(x), cosh(x)], "sinh"),
    ([cosh(x * p), exp(x * p), cosh(y), exp(-y)], "exp exp"),
]


@pytest.mark.parametrize(("exprs", "remaining"), GAINS, ids=str)
def test_the_default_effort_saves_calls_and_loses_no_digits(exprs, remaining, device, dtype):
    assert calls(exprs, dtype=dtype) == remaining
    assert optimized(exprs, dtype=dtype) != optimized(exprs, effort=0, dtype=dtype)
    assert optimized(exprs, math="strict") == optimized(exprs, effort=0, math="strict")
    assert_as_accurate(exprs, device, dtype, effort=1, points=30)


def test_each_rule_has_a_case(monkeypatch):
    unused = set(related.RULES)

    def watched(rule):
        def matches(matcher):
            if found := list(rule.matches(matcher)):
                unused.discard(rule)
            return found

        return rule._replace(matches=matches)

    monkeypatch.setattr(related, "RULES", list(map(watched, related.RULES)))
    for exprs, _ in GAINS:
        optimized(exprs)
    assert not unused


def test_no_cheaper_form_is_taken_that_loses_digits(device, dtype):
    for exprs in UNSAFE_GAINS:
        if optimized(exprs, dtype=dtype) != optimized(exprs, effort=0, dtype=dtype):
            assert_as_accurate(exprs, device, dtype, effort=1, points=30)


UNCHANGED = {
    "a discontinuity": [sp.floor(sin(x) ** 2 + cos(x) ** 2), sp.sign(p**FOURTH - y)],
    "a branch": [sp.Piecewise((sinh(x), y > 0), (cosh(x) + tanh(x), True))],
    "one side of a difference": [tan(x) - tan(y), sin(x)],
    "another operand": [tan(x), sin(x * y), cosh(y), exp(y + 1), sin(z) ** 2 + cos(2 * z) ** 2],
    "another factor": [y * sin(x) ** 2 + z * cos(x) ** 2, 2 * cosh(x) ** 2 - cosh(x) ** 2 * y],
    "a base that may be negative": [x**y, x ** (2 * y), log(x**3)],
    "a pole that gives a finite result": [log(x / y), exp(-(log(y / x) ** 2))],
    "a root that is needed anyway": [log(sp.sqrt(x)), sp.sqrt(x)],
    "a series": [sum(sin(k * x) / k + cos(k * x) for k in range(1, 5))],
}


@pytest.mark.parametrize("reason", UNCHANGED)
def test_what_is_left_alone(reason):
    assert optimized(UNCHANGED[reason]) == optimized(UNCHANGED[reason], effort=0)


@pytest.mark.parametrize("exprs", [[y * x**-0.75], [y * p**-x, p**x], [y * cos(x) ** 2, tan(x)]], ids=str)
def test_no_division_is_left_for_each_point_of_a_grid(exprs):
    column, row = np.ones((1000, 1)), np.ones(1000)
    assert "div" not in alkajit.lambdify([x, p, y], exprs).explain(column, column, row).counts_after


def test_a_negative_quarter_power_of_either_zero_is_positive(device):
    f = alkajit.lambdify(x, [exp(-(x**-0.25)), exp(-(x**-0.75))], device=device)
    np.testing.assert_array_equal(f(np.array([0.0, -0.0, -1.0, np.inf])), [[0, 0, np.nan, 1]] * 2)


@pytest.mark.parametrize(
    "exprs",
    [[x**0.75 * y / p**0.75 - y * z**0.75 / p**0.75], [x**0.75 - z**0.75, sp.floor(x**0.75)]],
    ids=str,
)
def test_a_difference_of_quarter_powers_is_zero_at_equal_bases(exprs, device):
    a, b, c = np.random.default_rng(0).uniform(0.1, 9, (3, 100))
    assert not alkajit.lambdify([x, y, z, p], exprs, device=device)(a, b, a, c)[0].any()


def test_float32_merges_no_factors_that_another_keeps_in_range():
    exprs = [sp.Mul(y, sinh(x), cosh(x), evaluate=False)]
    f = alkajit.lambdify([x, y], exprs)
    np.testing.assert_allclose(f(np.float32([60]), np.float32([1e-30])), [[1e-30 * np.sinh(120) / 2]], 1e-6)
    assert Op.SQRT not in optimized(exprs).by_op  # float64 takes sinh(2*x) alone
