"""The arithmetic that `modules` and `printer` ask for."""

import cmath
import pickle

import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy.printing.lambdarepr import IntervalPrinter
from sympy.printing.pycode import MpmathPrinter

import alkajit
from alkajit import lambdify
from tests.support import x, y

F, t = sp.Function("F"), sp.Symbol("t")
THIRD = sp.Rational(1, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"modules": "mpmath"},
        {"modules": mpmath},
        {"modules": {"mpmath"}},
        {"modules": ("mpmath", "numpy")},
        {"modules": [{"unused": abs}, "mpmath"], "device": "cpu", "cse": True},
        {"modules": "mpmath", "cse": lambda expr: sp.cse(expr, list=False)},
        {"modules": "mpmath", "printer": MpmathPrinter({"fully_qualified_modules": False})},
    ],
    ids=range(7),
)
def test_mpmath_keeps_its_digits(options):
    with mpmath.workdps(60):
        got = lambdify(x, sp.exp(x + THIRD) * (x + THIRD), **options)(mpmath.mpf(2))
        assert abs(got - mpmath.exp(mpmath.mpf(7) / 3) * 7 / 3) < 1e-55


@pytest.mark.parametrize("modules", ["sympy", sp, ["sympy", "numpy"]], ids=range(3))
def test_sympy_keeps_symbols(modules):
    assert lambdify(x, sp.sin(x) + t, modules)(y) == sp.sin(y) + t


@pytest.mark.parametrize("printer", [IntervalPrinter, IntervalPrinter()], ids=range(2))
def test_an_interval_printer_gives_intervals(printer):
    got = lambdify(x, x + THIRD, "mpmath", printer)(mpmath.mpi(1, 2))
    assert (float(got.a), float(got.b)) == pytest.approx((4 / 3, 7 / 3))


def test_a_context_of_mpmath_does_the_arithmetic():
    got = lambdify(x, sp.exp(x), mpmath.iv)(mpmath.mpi(0, 1))
    assert (float(got.a), float(got.b)) == pytest.approx((1, np.e))


def test_sympy_gets_what_a_kernel_refuses():
    f = lambdify("x, y", [sp.hyper([1], [2], x), F(y)], [{"F": lambda value: value + 1}, "mpmath"])
    assert f(1, 2) == [pytest.approx(np.e - 1), 3]


def test_any_name_will_do_for_an_argument():
    angle, state, vector = sp.Symbol(r"\theta"), sp.Function(r"\dot{q}")(t), sp.DeferredVector("X")
    f = lambdify([sp.Matrix([angle, state]), vector], sp.Matrix([angle * state + vector[1]]), "mpmath")
    assert f((2, 3), [0, 1]) == mpmath.matrix([7])


@pytest.mark.parametrize(
    "modules", [["numpy", "mpmath"], ["math", "mpmath", "sympy"], [np, "cmath"], [np, np.emath]], ids=range(4)
)
def test_a_later_library_changes_nothing(modules):
    assert np.isnan(lambdify(x, sp.sqrt(x), modules)(np.array([-1.0]))).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("device", "cuda"), ("device", "cuda:0"), ("dtype", "float64"), ("math", "fast"), ("effort", 2)],
)
def test_an_option_of_kernels_is_refused(name, value):
    with pytest.raises(alkajit.ArgumentValueError, match=f"{name}={value!r} needs a kernel.*mpmath"):
        lambdify(x, x, "mpmath", **{name: value})


@pytest.mark.parametrize(
    ("args", "expr", "cse"),
    [
        (x, "x + 1", False),
        (x, [x, (np.array(["x + 1"], object),)], False),
        (x, {"x + 1": x}, False),
        (x, sp.Matrix([sp.Symbol("1+1")]), False),
        (["x=1+1"], x, False),
        (sp.DeferredVector("x=1+1"), x, False),
        (x, sp.sin(sp.Symbol("1+1")), False),
        (x, sp.Function("1+abs")(x), False),
        (x, sp.MatrixSymbol("1+x", 1, 1), False),
        (x, x, lambda _: ([(y, "x + 1")], y)),
    ],
    ids=range(10),
)
def test_text_never_reaches_sympy_as_code(args, expr, cse):
    with pytest.raises(alkajit.AlkajitError, match=r"never evaluated|no identifier"):
        lambdify(args, expr, "mpmath", cse=cse)


@pytest.mark.parametrize(
    "modules", ["cmath", cmath, [{}, "cmath", "math"], {"cmath"}, np.emath, [np.emath, "numpy"]], ids=range(6)
)
def test_cmath_turns_complex_arithmetic_on(modules, device):
    f = lambdify(x, [sp.sqrt(x), sp.log(x), sp.acos(x)], modules, device=device)
    expected = [complex(function(-4)) for function in (mpmath.sqrt, mpmath.log, mpmath.acos)]
    np.testing.assert_allclose(f(-4.0), expected, 1e-15)
    assert pickle.loads(pickle.dumps(f))(-4.0) == f(-4.0)


def test_cmath_takes_the_precision_of_dtype(device):
    got = lambdify(x, sp.sqrt(x), "cmath", dtype="float32", device=device)(np.array([-4.0]))
    assert (got.dtype, got[0]) == (np.complex64, 2j)
