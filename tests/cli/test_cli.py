"""The command line and its parser."""

import contextlib
import io
import math
import re
import sys

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import alkajit
from alkajit.frontend.text.parser import parse
from alkajit.frontend.text.tokens import Source
from tests.support import run_python, x, y


def table(result):
    status, out, _ = result
    assert status == 0
    return np.loadtxt(io.StringIO(out), ndmin=2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x^2 + y**2", 13),
        ("x² − y⁻¹ + x¹⁰", 9 - 0.5 + 3**10),
        ("-x^2", -9),
        ("-x²", -9),
        ("-omega*x", -15),
        ("2^-y*x", 0.75),
        ("2^x^y", 512),
        ("2^x²", 512),
        ("(x + y)²", 25),
        ("sin(x)²", math.sin(3) ** 2),
        ("x - y - 1", 0),
        ("12/x/y", 2),
        ("1/2*x", 1.5),
        ("x - -y", 5),
        ("2×x·y ÷ 4", 3),
        ("π*pi*E", math.pi**2 * math.e),
        ("ln(x) + log(8, y) + log10(1e3)", math.log(3) + 6),
        ("√(x + 1) + abs(-y) + arctan(1)", 4 + math.pi / 4),
        ("1.e1 + .5 + 1E−1 + 007", 17.6),
        ("\ufeff x\u00a0+\ty\u200b  # a = b", 5),
        ("lambda*gamma + E1*S + I*N + sin*θ₁", 2 + 12 + 30 + 56),
        ("sqrt(10^100 + 1) - 10^50", 5e-51),
        ("sqrt(1 - 0.6^2 - 0.8^2) + acot(0) + sinc(0)", math.pi / 2 + 1),
        ("(" * 5000 + "x" + ")" * 5000, 3),
        ("Piecewise((1, x < y), (x + 1, x <= 3), (5, True))", 4),
        ("2*Piecewise((1, x > 0 & y ≥ 3), (Piecewise((7, Ne(x, y))), ~(x < 0) | Eq(x, 1) & y < 0))^2", 98),
    ],
    ids=range(26),
)
def test_what_people_type(text, expected, cli):
    values = ["x=3", "y=2", "omega=5", "lambda=1", "gamma=2", "E1=3", "S=4", "I=5", "N=6", "sin=7", "θ₁=8"]
    assert table(cli("eval", text, *values)).item() == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize(
    ("text", "column", "problem"),
    [
        ("2x", 2, "operator is missing"),
        ("x y", 3, "operator is missing"),
        ("2(x)", 2, "operator is missing"),
        ("sin x", 5, "operator is missing"),
        ("√x", 1, "a bracket must follow √"),
        ("1 + √-x", 5, "a bracket must follow √"),
        ("1.2.3", 4, "operator is missing"),
        ("1 + foo(x)", 5, "unknown function foo"),
        ("Sin(x)", 1, "Did you mean sin"),
        ("x(1 + y)", 1, "write x*("),
        ("sin(x", 4, "never closed"),
        ("x)", 2, "never opened"),
        ("x +", 4, "value is missing"),
        ("x // y", 4, "value is missing"),
        ("sin()", 5, "value is missing"),
        ("sin(x, y)", 1, "takes 1"),
        ("1,5*x", 2, "decimals with a point"),
        ("x²^3", 3, "ambiguous"),
        ("xⁿ", 2, "unexpected character"),
        ("9**9**9**9", 5, "too large"),
        ("exp(exp(exp(9)))", 5, "too large"),
        ("1e999", 1, "too large"),
        ("1e99999999999", 1, "too many digits"),
        ("x + 1/0", 6, "no finite real value"),
        ("sqrt(-1)", 1, "no finite real value"),
        ("acoth(0)", 1, "no finite real value"),
        ("y = x", 3, "no assignment"),
        ("x < 1", 1, "a condition stands where a number must"),
        ("Piecewise((1, 0 < x < 1))", 21, "a condition stands where a number must"),
        ("Piecewise((1, x))", 1, "a number stands where a condition must"),
        ("Piecewise(1, x < 1)", 11, "a piece must begin here"),
        ("Piecewise((1, x < 1), (2))", 23, "one value and one condition"),
        ("Piecewise((1, x < 1) + 2)", 22, "must follow a piece"),
        ("|x|", 1, "abs(x)"),
        ("x.__class__", 2, "unexpected character"),
        ("__import__('os')", 12, "unexpected character"),
    ],
)
def test_anything_else_gets_a_message_that_points_at_the_place(text, column, problem, cli):
    status, out, err = cli("ptx", text)
    assert (status, out) == (1, "")
    assert problem in err
    assert f"column {column}:" in err
    assert f"\n  {text}\n  {' ' * (column - 1)}^\n" in err


PIECES = [
    *"xy019.eE+-*/^(),²⁻ π√#<&|~",
    "Piecewise((",
    "True",
    "sin(",
    "log(",
    "exp(",
    "erfc(",
    "atan2(",
    "acoth(",
    "sinc(",
    "9e307",
    "1e-999",
]


@pytest.mark.slow
@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=8))
def test_the_parser_gives_one_output_or_one_of_our_errors(text):
    with contextlib.suppress(alkajit.ParseError):
        assert len(parse([Source(text, "text")]).program.outputs) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline, cli, tmp_path, monkeypatch):
    data = newline.join(["# café", "", "x + 1  # first", "  ", "2*x"]).encode(encoding)
    (tmp_path / "model.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for file in ("model.txt", "-"):
        assert table(cli("eval", "--file", file, "x=3")).tolist() == [[4, 6]]


def test_a_fault_in_a_file_names_its_line(cli, tmp_path):
    (tmp_path / "model.txt").write_bytes(b"# note\r\nx\r\n2x\r\n")
    assert "model.txt, line 3, column 2" in cli("ptx", "--file", "model.txt")[2]


def test_eval_takes_ranges_numbers_and_arrays(cli, device):
    np.save("column.npy", np.arange(5))
    argv = ["sin(x)*y", "x=-pi:2*pi:5e0", "--device", device, "z", "y=-1/4", "z=column.npy"]
    expected = [-np.sin(np.linspace(-np.pi, 2 * np.pi, 5)) / 4, np.arange(5)]
    printed = table(cli("eval", *argv))
    np.testing.assert_allclose(printed.T, expected, rtol=1e-15)
    assert cli("eval", *argv, "-o", "result") == (0, "", "")
    assert np.array_equal(np.load("result"), printed.T)
    assert cli("eval", "x/10", "x=1", "--dtype", "float32") == (0, "0.1\n", "")


@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("A.CSV", ","), ("a.tsv", "\t"), ("a.txt", " ")]
)
def test_eval_writes_text_that_reads_back_exactly(name, separator, dtype, cli):
    argv = "eval", "x/7", "1e-30*sqrt(x)", "1/x", "x=-1:1:10003", "--dtype", dtype, "-o"
    assert cli(*argv, name) == cli(*argv, "a.npy") == (0, "", "")
    np.testing.assert_array_equal(np.loadtxt(name, dtype, delimiter=separator).T, np.load("a.npy"))


@pytest.mark.parametrize("name", ["data.csv", "runs/1.TXT", "data.npz", "data.h5", r"C:\data\1.xlsx"])
def test_eval_says_which_files_it_reads(name, cli):
    status, _, err = cli("eval", "x", f"x={name}")
    assert status == 1
    assert f"the file {name}, but only .npy files are read" in err
    assert cli("eval", "x", "x=1.e2") == (0, "100.0\n", "")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-1e308:1e308:3", [-1e308, 0, 1e308]),
        ("1e308:-1e308:5", [1e308, 5e307, 0, -5e307, -1e308]),
        ("-1e308:1e308:1", [-1e308]),
        (
            f"5e-324:{sys.float_info.max}:4",
            [5e-324, *(sys.float_info.max / 3 * n for n in (1, 2)), sys.float_info.max],
        ),
    ],
)
def test_a_range_may_span_all_of_float64(text, expected, cli):
    assert table(cli("eval", "x", f"x={text}")).ravel().tolist() == expected


def test_values_that_no_constant_can_have(cli):
    assert cli("eval", "1/x", "1/y", "z", "x=-0.0", "y=inf", "z=nan")[1] == "-inf 0.0 nan\n"


def test_a_mistyped_option_is_not_an_expression(cli):
    with pytest.raises(SystemExit, match="2"):
        cli("ptx", "x", "--fast-math")
    assert cli("eval", "--", "-h", "h=1")[1] == "-1.0\n"


def test_a_constants_name_can_be_a_variable(cli):
    assert cli("eval", "E*pi", "E=2", "π=3") == (0, "6.0\n", "")
    assert "E is read as Euler's number" in cli("eval", "E")[2]


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        (["eval", "x*y", "x=1"], "y is not among the variables"),
        (["eval", "e^x", "x=1"], "Euler's number is E"),
        (["eval", "√x", "x=1"], "Write √(x)"),
        (["eval", "sin x", "x=1"], "a bracket must follow sin"),
        (["eval", "x==1", "x=1"], "expression 1, column 2: unexpected character '='"),
        (["eval", "x=1", "x == 1"], "write Eq(x, y)"),
        (["eval", "x!=1", "x=1"], "x!=1\n   ^\nWrite factorial(x), or as a condition Ne(x, y)"),
        (["eval", "x", "x=1", "x=2"], "two values"),
        (["eval", "x", "x=0:1"], "START:STOP:COUNT"),
        (["eval", "x", "x=0:1:0.1"], "a count, not a step"),
        (["eval", "x", "x=0:1:1e18"], "out of memory"),
        (["eval", "x", "x=0:1:2^63"], "range of x has over 9,223,372,036,854,775,807 points"),
        (["eval", "x", "x=0:1:2^63-1024"], "out of memory"),
        (["eval", "x", "x=0:inf:3"], "not finite"),
        (["eval", "x", "x=nan:1:3"], "not finite"),
        (["eval", "x", "x=1,5"], "the value of x"),
        (["eval", "x", "x=data.csv"], "only .npy files"),
        (["eval", "x", "x=absent.npy"], "absent.npy"),
        (["eval", "x", "x=objects.npy"], "objects.npy, the value of x, cannot be read"),
        (["eval", "x+y", "x=0:1:3", "y=0:1:4"], "do not broadcast"),
        (["eval", "x", "x=1", "--device", "cuda:99"], "no GPU"),
        (["eval", "x=1"], "no expression"),
        (["ptx", " "], "is empty"),
        (["ptx", "--file", "absent.txt"], "absent.txt"),
        (["ptx", "x", "--vars", "x,x"], "listed twice"),
        (["ptx", "x*y", "--vars", "x"], "y is not among"),
        (["ptx", "x", "--arch", "sm_999"], "sm_999"),
    ],
    ids=range(27),
)
def test_bad_commands_say_why_and_leave_the_output_file_alone(argv, problem, cli, tmp_path):
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "kept").write_text("kept")
    status, out, err = cli(*argv, "-o", "kept")
    assert (status, out) == (1, "")
    assert problem in err
    assert (tmp_path / "kept").read_text() == "kept"


def test_ptx_is_the_flat_kernel(cli, assemble):
    status, out, err = cli("ptx", "sin(y)/x", "--arch", "sm_86", "--dtype", "float32", "--math", "fast")
    assert (status, err) == (0, "inputs, in order: x, y\n")
    assert out == alkajit.compile_cuda(sp.sin(y) / x, [x, y], arch="sm_86", dtype="float32", math="fast").ptx
    assemble(out, "sm_86")
    assert cli("ptx", "sin(y)/x", "--vars", "y,x")[1] == alkajit.compile_cuda(sp.sin(y) / x, [y, x]).ptx
    assert "define ptx_kernel void @alkajit_eval" in cli("ptx", "x", "--emit", "llvm")[1]


@pytest.mark.parametrize(
    ("text", "name", "ends", "point", "expected"),
    [
        ("sqrt(x+1) - sqrt(x)", "x", "1:1e15", 1e14, 5e-8),
        ("log(cosh(x))/x", "x", "-1e4:1e4", -1e-8, -5e-9),
        ("log(2)*(sqrt(x^2 + 0.1) - x)", "x", "1:1e15", 1e9, math.log(2) * 5e-11),
        ("exp(1)*(E - sin(E))", "E", "-10:10", 1e-8, math.e * 1e-24 / 6),
        ("acos(-1)*(1 - cos(pi))", "pi", "1e-9", 1e-9, math.pi * 5e-19),
    ],
)
def test_improve_prints_a_formula_that_eval_reads(text, name, ends, point, expected, cli):
    status, out, err = cli("improve", text, f"{name}={ends}")
    before, after = map(float, re.findall(r"([0-9.]+) bits lost", err))
    assert (status, before > 10, after < 1.5) == (0, True, True)
    assert table(cli("eval", out, f"{name}={point}")).item() == pytest.approx(expected, rel=1e-14, abs=0)


def test_improve_gives_a_line_for_each_expression(cli, tmp_path):
    (tmp_path / "model.txt").write_text("exp(x) - 1\n\nx  + y # fine\n2^3\n")
    status, out, err = cli("improve", "--file", "model.txt", "x=1e-9:1", "y=1:2")
    assert (status, out) == (0, "expm1(x)\nx  + y\n2^3\n")
    assert re.search("line 3: .* no better form", err)


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        (["x*y", "x=1:2"], "y has no range\n  x*y\n    ^\nGive it one, as in y=1:10."),
        (["x", "x=0:1:5"], "LOW:HIGH"),
        (["x", "x=2:1"], "range of x is empty"),
        (["x", "x=0:inf"], "not finite"),
        (["x", "sqrt(x)", "x=-2:-1"], "no finite real value"),
        (["sin(" * 500 + "x" + ")" * 500, "x=0:1"], "too large"),
    ],
    ids=range(6),
)
def test_improve_says_what_is_wrong(argv, problem, cli):
    status, out, err = cli("improve", *argv)
    assert (status, out) == (1, "")
    assert problem in err


def test_doctor(cli, device, monkeypatch):
    status, out, _ = cli("doctor")
    assert status == 0
    label = "CPU" if device == "cpu" else "GPU 0"
    assert any(line.startswith(label) and line.endswith("a test kernel ran") for line in out.splitlines())
    monkeypatch.setenv("ALKAJIT_LIBDEVICE_PATH", "absent")
    status, out, _ = cli("doctor")
    assert status == 1
    assert "unset it" in out


def test_as_a_process_with_an_ascii_terminal():
    result = run_python("-m", "alkajit", "ptx", "--file", "-", stdin="θ + 2θ", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("alkajit: [E-EXPR-002] standard input, line 1, column 6")


def test_a_cancelling_polynomial_is_factored_unless_math_is_strict(cli):
    expr = sp.legendre(50, x)
    safe, strict = (
        table(cli("eval", str(expr), "x=0.9", "--math", mode)).item() for mode in ("safe", "strict")
    )
    assert safe == pytest.approx(float(expr.subs(x, sp.Rational(0.9))), 1e-14)
    assert strict != pytest.approx(safe, 1e-3)
