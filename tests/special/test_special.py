"""Each function against mpmath, and what all special functions share."""

import re

import mpmath
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.frontend.functions.special import SPECIAL
from reference import CASES
from reference.case import BOUNDS, SYMBOLS
from tests.support import run_python, x, y

POINTS = 10  # of each region


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_limits(case, device, dtype):
    points, errors = case.errors(device, dtype, POINTS)
    bound = BOUNDS[dtype] * case.slack
    assert errors.max() <= bound, points[:, errors.argmax()].tolist()

    usual = points[:, 0].tolist()
    with_nan = [(*usual[:at], np.nan, *usual[at + 1 :], np.nan) for at in range(len(usual))]
    *arguments, expected = np.array([*case.edges, *with_nan]).T
    got = case.compiled(device)(*np.array(arguments).real.astype(dtype))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(got, expected.astype(got.dtype), rtol=bound, err_msg=str(arguments))


def test_every_special_function_has_a_case_and_any_slack_a_reason():
    tried = {type(part).__name__ for case in CASES for part in case.expr.atoms(sp.Function)}
    assert SPECIAL.keys() - {"E1"} <= tried  # which is no class of SymPy's
    assert all((case.slack != 1) == bool(case.reason) for case in CASES)


@pytest.mark.slow
def test_all_assemble_in_one_kernel_that_keeps_to_its_precision(dtype, assemble):
    by_name = {type(case.expr).__name__: case.expr for case in CASES if not case.is_complex}
    exprs = [expr for name, expr in by_name.items() if name in SPECIAL]
    ptx = alkajit.compile_cuda(exprs, SYMBOLS, arch="sm_75", dtype=dtype).ptx
    assert bool(re.search(r"\b(add|mul|fma|div)\.rn\.f64", ptx)) == (dtype == "float64")
    assemble(ptx, "sm_75")


def report_of(expr, *values):
    return alkajit.lambdify([x, y], expr).explain(*values, arch="sm_90")


def test_a_function_of_scalars_alone_is_computed_once(device, dtype):
    expr, values = sp.elliptic_pi(y, y / 2) * x, (np.arange(3, dtype=dtype), 0.25)
    assert report_of(expr, *values).counts_after == {"mul": 1}
    got = alkajit.lambdify([x, y], expr, device=device)(*values)
    np.testing.assert_allclose(got, values[0] * float(mpmath.ellippi(0.25, 0.125)), rtol=BOUNDS[dtype])


def test_a_heavy_function_that_is_used_often_has_one_copy(device, assemble):
    expr, values = sum(sp.elliptic_pi(y, x / k + y) for k in range(2, 9)), np.full((2, 5), 0.25)
    ptx = report_of(expr, *values).ptx
    assemble(ptx, "sm_90")
    assert (
        len(re.findall(r"sqrt\.rn", ptx))
        == len(re.findall(r"sqrt\.rn", report_of(expr.args[0], *values).ptx))
        > 0
    )
    got = alkajit.lambdify([x, y], expr, device=device)(*values)
    np.testing.assert_allclose(got, float(expr.subs({x: 0.25, y: 0.25})), rtol=1e-14)


@pytest.mark.parametrize(
    ("constant", "exact"),
    [
        (sp.expint(150, 400), lambda: mpmath.expint(150, 400)),
        (sp.betainc(1.5, 100, sp.S(3) / 4, sp.S(7) / 8), lambda: mpmath.betainc(1.5, 100, 0.75, 0.875)),
        (sp.erfinv(1 - sp.S(10) ** -70), lambda: mpmath.erfinv(1 - mpmath.mpf(10) ** -70)),
        (sp.jn(0, -1), lambda: mpmath.sin(1)),
        (sp.besselj(10**8, 10**8), lambda: mpmath.cbrt(2 / 9e8) / mpmath.gamma(mpmath.mpf(2) / 3)),
    ],
    ids=["expint", "betainc", "erfinv", "jn", "besselj"],
)
def test_constants_on_which_sympy_goes_wrong(constant, exact):
    with mpmath.workdps(400):
        expected = float(exact())
    assert alkajit.lambdify([x], constant * x)(1.0) == pytest.approx(expected, rel=1e-12, abs=0)


def test_simple_values_are_exact(device, dtype):
    exprs = [sp.besselj(0, x), sp.besselj(y, x), sp.besseli(0, x), sp.jn(y, x), sp.legendre(y + 3, x + 1)]
    np.testing.assert_array_equal(alkajit.lambdify([x, y], exprs, device=device)(*np.zeros((2, 1), dtype)), 1)


def test_other_expressions_import_no_expansions():
    code = "import sys, alkajit, sympy; x = sympy.Symbol('x'); alkajit.lambdify(x, sympy.sin(x))(1.0); "
    loaded = run_python("-c", code + "print(*sorted(m for m in sys.modules if 'alkajit.special.' in m))")
    assert loaded.stdout.split() == [
        f"alkajit.special.{name}" for name in ("double_word", "integers", "logarithm", "modulo")
    ]


def test_what_is_not_supported_is_refused_by_name():
    for expr, name in [
        (sp.meijerg([[1], []], [[2], [0]], x), "meijerg"),
        (sp.mathieuc(1, 2, x), "mathieuc"),
        (sp.besselk(0, x * sp.exp_polar(-sp.I * sp.pi), evaluate=False), "besselk of a polar number"),
        (sp.elliptic_k(x + sp.I), "elliptic_k of a complex value"),
    ]:
        with pytest.raises(alkajit.UnsupportedError, match=name):
            alkajit.lambdify([x], expr)
    with pytest.raises(alkajit.UnsupportedError, match="elliptic_k of a complex value"):
        alkajit.lambdify([x], sp.elliptic_k(x))(np.array([1j]))
    assert alkajit.lambdify([x], sp.elliptic_k(2) * x)(1.0) == pytest.approx(complex(mpmath.ellipk(2)))
