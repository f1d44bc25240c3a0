"""Bad input gets an error that names the cause, and the next call works."""

import pickle

import llvmlite.binding as llvm
import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit import compile_cuda, lambdify

from .support import ROOT, run_python, x, y

ERRORS = [
    getattr(alkajit, name) for name in alkajit.__all__ if name.endswith("Error") and name != "AlkajitError"
]


def raises(code, builtin, text, action):
    with pytest.raises(builtin, match=text) as caught:
        action()
    assert isinstance(caught.value, alkajit.AlkajitError)
    assert caught.value.code == code
    assert caught.value.remediation


class sin(sp.Function):
    """Not SymPy's sine, whatever its name."""


@pytest.mark.parametrize(
    ("args", "expr", "code", "builtin", "text"),
    [
        ([x], x * y, "E-EXPR-001", ValueError, "symbol y is not among"),
        ([x], sp.Symbol("x", real=True), "E-EXPR-001", ValueError, "same assumptions"),
        ([x], sp.mathieuc(1, 2, x), "E-CUDA-004", NotImplementedError, "mathieuc"),
        ([x], sp.Function("cos")(x), "E-CUDA-004", NotImplementedError, "cos is undefined"),
        ([x], sin(x), "E-CUDA-004", NotImplementedError, "sin is not supported"),
        ([x], sp.Integral(sp.exp(x**3), x), "E-CUDA-004", NotImplementedError, "Integral"),
        ([x], "x + 1", "E-ARG-001", TypeError, "of type str"),
        ([x], None, "E-ARG-001", TypeError, "NoneType"),
        ([x, 2 * y], x, "E-ARG-001", TypeError, "argument 2 is of type Mul"),
        ({x, y}, x, "E-ARG-001", TypeError, "no order"),
        ([x, y, x], x, "E-ARG-002", ValueError, "x is listed twice"),
    ],
    ids=range(11),
)
def test_bad_expressions_and_arguments(args, expr, code, builtin, text):
    raises(code, builtin, text, lambda: lambdify(args, expr))
    raises(code, builtin, text, lambda: compile_cuda(expr, args))


@pytest.mark.parametrize(
    ("function", "option", "value"),
    [
        (lambdify, "device", "gpu"),
        (lambdify, "device", "cuda:-1"),
        (lambdify, "device", 0),
        (lambdify, "dtype", "int32"),
        (lambdify, "dtype", "fl0at"),
        (lambdify, "math", "quick"),
        (lambdify, "effort", 3),
        (compile_cuda, "arch", "sm_999"),
        (compile_cuda, "arch", "sm_70"),
        (compile_cuda, "arch", 90),
        (compile_cuda, "math", None),
    ],
)
def test_bad_options(function, option, value):
    raises("E-ARG-002", ValueError, str(value), lambda: function(x, x, **{option: value}))


def test_a_custom_function_is_never_ignored():
    raises("E-CUDA-004", NotImplementedError, "sin", lambda: lambdify(x, sp.sin(x), [{"sin": abs}, "numpy"]))


@pytest.mark.parametrize(
    ("values", "code", "builtin", "text"),
    [
        ((1,), "E-ARG-001", TypeError, "takes 2 argument.*got 1"),
        ((1, 2, 3), "E-ARG-001", TypeError, "takes 2 argument.*got 3"),
        (
            (np.ones(3), np.ones((2, 4))),
            "E-ARG-003",
            ValueError,
            r"x has shape \(3,\) and y has shape \(2, 4\)",
        ),
        ((1, "2"), "E-ARG-001", TypeError, "y is of type str"),
        ((1, ["2"]), "E-ARG-001", TypeError, "an item of y is of type str"),
        ((None, 1), "E-ARG-001", TypeError, "x is of type NoneType"),
        ((x, 1), "E-ARG-001", TypeError, "x is of type Symbol"),
        ((np.ma.array([1, 2], mask=[0, 1]), 1), "E-ARG-001", TypeError, "MaskedArray"),
        (([[np.ma.array([1, 2])]], 1), "E-ARG-001", TypeError, "an item of x is of type MaskedArray"),
        ((np.timedelta64(1, "s"), 1), "E-ARG-001", TypeError, "timedelta"),
        ((10**400, 1), "E-ARG-002", ValueError, "x has no float64 value"),
        (([[1], [2, 3]], 1), "E-ARG-002", ValueError, "x is not an array"),
        (
            (np.broadcast_to(1.0, (2**28, 1)), np.broadcast_to(1.0, 2**28)),
            "E-MEMORY-001",
            MemoryError,
            "GiB|PiB",
        ),
    ],
    ids=range(13),
)
def test_bad_values(values, code, builtin, text, device):
    f = lambdify([x, y], x + y, device=device)
    raises(code, builtin, text, lambda: f(*values))
    assert f(1, 2) == 3


@pytest.mark.parametrize(
    ("columns", "out", "code", "builtin", "text"),
    [
        ([[1.0]], None, "E-ARG-001", TypeError, "takes 2 column"),
        ([[1.0], [1.0, 2.0]], None, "E-ARG-003", ValueError, "column y"),
        (np.ones((5, 2)), None, "E-ARG-003", ValueError, r"not \(2, n\)"),
        (np.ones((2, 5)), np.ones(4), "E-ARG-003", ValueError, "out has shape"),
        (np.ones((2, 5)), np.ones(5, "float32"), "E-ARG-001", TypeError, "out has dtype"),
        (np.ones((2, 5)), np.broadcast_to(1.0, 5), "E-ARG-002", ValueError, "read-only"),
        (np.ones((2, 5)), [0] * 5, "E-ARG-001", TypeError, "out is of type list"),
    ],
    ids=range(7),
)
def test_bad_batches(columns, out, code, builtin, text):
    raises(code, builtin, text, lambda: compile_cuda(x + y, [x, y]).call_batch(columns, out))


def test_a_missing_device(device):
    absent = alkajit.device_count()
    raises("E-CUDA-003", RuntimeError, "no GPU", lambda: lambdify(x, x, device=f"cuda:{absent}")(1))
    raises("E-CUDA-003", RuntimeError, "no GPU", lambda: alkajit.to_device([1], absent))
    raises("E-CUDA-003", RuntimeError, "no GPU", lambda: alkajit.to_device([1], -1))
    raises("E-CUDA-003", RuntimeError, "no GPU", lambda: compile_cuda(x, [x]).call_batch_on(absent, [[1]]))
    assert lambdify(x, x, device=device)(1) == 1


@pytest.mark.parametrize("setup", ["pass", "sys.modules['cuda'] = None"])
def test_without_a_visible_gpu_or_without_cuda_python(setup):
    code = f"""if True:
        import sys; {setup}
        import alkajit, sympy
        x = sympy.Symbol("x")
        try:
            alkajit.lambdify(x, x, device="cuda")(1)
        except alkajit.DriverError:
            print(alkajit.device_count(), alkajit.lambdify(x, sympy.exp(x))(0))"""
    assert run_python("-c", code, CUDA_VISIBLE_DEVICES="").stdout == "0 1.0\n"


@pytest.mark.parametrize("content", [None, b"text", b"BC\xc0\xde and no more", "other bitcode"])
def test_a_missing_or_damaged_libdevice(content, device, tmp_path, monkeypatch):
    path = tmp_path / "libdevice.10.bc"
    if content:
        path.write_bytes(content if isinstance(content, bytes) else llvm.parse_assembly("").as_bitcode())
    f = lambdify(x, sp.exp(x), device=device)
    with monkeypatch.context() as patch:
        patch.setenv("ALKAJIT_LIBDEVICE_PATH", str(path))
        raises("E-CUDA-005", RuntimeError, "libdevice.10.bc", lambda: compile_cuda(sp.exp(x), [x]))
        if device == "cuda":
            raises("E-CUDA-005", RuntimeError, "libdevice.10.bc", lambda: f(0))
    assert "alkajit_eval" in compile_cuda(sp.exp(x), [x]).ptx
    assert f(0) == 1


def test_an_llvm_without_nvptx(monkeypatch):
    monkeypatch.setattr("alkajit.codegen.nvptx._TRIPLE", "no-such-target")
    raises("E-CUDA-001", RuntimeError, "NVPTX", lambda: compile_cuda(x, [x]))


def test_import_and_cpu_calls_leave_cuda_alone():
    code = """if True:
        import sys, alkajit
        alkajit.lambdify([], 1)()
        print([name for name in sys.modules if name.startswith("cuda.")])"""
    assert run_python("-c", code).stdout == "[]\n"


@pytest.mark.parametrize("error", ERRORS)
def test_each_error_is_documented_and_crosses_processes(error):
    row = f"| `{error.code}` | `{error.__name__}` | `{error.__bases__[1].__name__}` |"
    assert row in (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")
    copy = pickle.loads(pickle.dumps(error("problem", "remedy")))
    assert (type(copy), str(copy)) == (error, f"[{error.code}] problem\nremedy")
