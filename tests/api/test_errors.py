"""Bad input gets an error that names the cause, and the next call works."""

import itertools
import pickle
import types

import llvmlite.binding as llvm
import numpy as np
import pytest
import sympy as sp
from sympy.physics import units
from sympy.printing.numpy import NumPyPrinter
from sympy.utilities.lambdify import implemented_function
from sympy.vector import CoordSys3D

import alkajit
from alkajit import compile_cuda, lambdify
from tests.support import ROOT, run_python, x, y

ERRORS = [
    getattr(alkajit, name) for name in alkajit.__all__ if name.endswith("Error") and name != "AlkajitError"
]
F, A, M = sp.Function("F"), sp.IndexedBase("A"), sp.MatrixSymbol("M", 2, 2)
k, n = sp.symbols("k n", integer=True)
OWN_MODULE = types.ModuleType("own")
OWN_MODULE.sin = abs
ENDLESS = []
ENDLESS += [ENDLESS, ENDLESS]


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
        (["x", x], x, "E-ARG-002", ValueError, "as a name and as a symbol"),
        ("x", x + sp.Symbol("x", real=True), "E-ARG-002", ValueError, "two different symbols"),
        ([[x, {y}]], x, "E-ARG-001", TypeError, "no order"),
        (ENDLESS, x, "E-ARG-002", ValueError, "arguments has over 64 levels"),
        ([x], ENDLESS, "E-ARG-002", ValueError, "outputs has over 64 levels"),
        ([x], {x}, "E-ARG-001", TypeError, "of type set"),
        ([k], A[k], "E-EXPR-001", ValueError, "symbol A is not among"),
        ([x], CoordSys3D("R").y, "E-EXPR-001", ValueError, "symbol R.y is not among"),
        ([F(x)], F(x).diff(x), "E-CUDA-004", NotImplementedError, r"Derivative\(F\(x\), x\)"),
        ([x], sp.sign(x).diff(x), "E-CUDA-004", NotImplementedError, "real=True"),
        ([x], sp.DiracDelta(x), "E-CUDA-004", NotImplementedError, "(?s)DiracDelta.*Replace it by 0"),
        ([x], sp.exp(x).series(x), "E-CUDA-004", NotImplementedError, "removeO"),
        ([x], x * units.meter, "E-CUDA-004", NotImplementedError, "unit meter"),
        ([x], sp.Product(x, (k, -sp.oo, 1)), "E-CUDA-004", NotImplementedError, "Product over k is infinite"),
        ([x], sp.Sum(x, (k, 0, sp.S.Half)), "E-ARG-004", ValueError, "has 1.5 terms"),
        ([x], sp.Sum(sp.Array([x, 1])[k], (k, 0, 2)), "E-ARG-004", IndexError, "index 2 lies outside"),
        ([x], sp.Sum(x, *[(k, 1, 1)] * 1200), "E-CUDA-004", NotImplementedError, "over 1200 variables"),
        ([A], A[0] + A[0, 1], "E-ARG-003", ValueError, "A is used with"),
        ([M], sp.exp(M), "E-CUDA-004", NotImplementedError, "applyfunc"),
        ([M, n], M**n, "E-CUDA-004", NotImplementedError, "fixed whole exponent"),
        ([M], M ** (10**30), "E-CUDA-004", NotImplementedError, r"too large: the limit is 2\^64 - 1"),
        ([M], M ** -(2**64), "E-CUDA-004", NotImplementedError, r"too large: the limit is 2\^64 - 1"),
        ([n], sp.Identity(n), "E-CUDA-004", NotImplementedError, r"\(n, n\), which is not fixed"),
        ([x], sp.SparseMatrix(10**6, 10**6, {}), "E-CUDA-004", NotImplementedError, "too large"),
    ],
    ids=itertools.count(),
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


class OwnPrinter(NumPyPrinter):
    def _print_tan(self, expr):
        return "0"


@pytest.mark.parametrize(
    ("expr", "options", "text"),
    [
        (sp.sin(x), {"modules": [{"sin": abs}, "numpy"]}, "sin is Python code"),
        (sp.sin(x), {"modules": OWN_MODULE}, "sin is Python code"),
        (1 / sp.sqrt(x), {"modules": {"sqrt": abs}}, "redefines sqrt"),
        (sp.asin(x), {"modules": {"arcsin": abs}}, "redefines arcsin"),
        (implemented_function("G", lambda value: value)(x), {}, "G is Python code"),
        (sp.tan(x), {"printer": OwnPrinter}, "tan is Python code"),
        (F(x), {"modules": {"F": sp.Lambda(y, F(y) + 1)}}, "F is defined by itself"),
        (F(x), {"modules": {"F": sp.Lambda(y, F(2))}}, "F is defined by itself"),
    ],
    ids=itertools.count(),
)
def test_a_custom_function_is_never_ignored(expr, options, text):
    raises("E-CUDA-004", NotImplementedError, text, lambda: lambdify(x, expr, **options))


def test_a_list_that_is_one_level_too_deep_names_the_limit():
    def nested(item, levels):
        return [nested(item, levels - 1)] if levels else item

    f = lambdify(x, x)
    assert lambdify(x, nested(x, 64))(2) == nested(2, 64)
    for action in (
        lambda: lambdify(x, nested(x, 65)),
        lambda: lambdify(nested(x, 66), x),
        lambda: f.value_and_grad(nested(x, 66)),
        lambda: f(nested(1, 65)),
    ):
        raises("E-ARG-002", ValueError, "over (32|64) levels of nesting, which is .*limit", action)


def test_a_cse_that_returns_something_else():
    raises("E-ARG-001", TypeError, "cse did not return", lambda: lambdify(x, x, cse=lambda expr: expr))


def test_a_refusal_never_walks_a_graph_as_a_tree():
    graph = x
    for _ in range(60):
        graph = sp.Add(sp.sin(graph, evaluate=False), sp.cos(graph, evaluate=False), evaluate=False)
    raises("E-ARG-002", ValueError, "large expression", lambda: lambdify([F(graph)], x))
    raises("E-CUDA-004", NotImplementedError, "F is undefined", lambda: lambdify(x, F(graph)))


def test_the_flat_kernel_takes_only_real_columns():
    raises("E-CUDA-004", NotImplementedError, "A is a table", lambda: compile_cuda(A[k], [A, k]))
    raises("E-CUDA-004", NotImplementedError, "result is complex", lambda: compile_cuda(sp.I * x, [x]))


@pytest.mark.parametrize(
    ("change", "code", "builtin", "text"),
    [
        ({"arg_0": [1, 2, 3]}, "E-ARG-003", ValueError, "takes 4 values, but got 3"),
        ({"arg_0": [[1, 2, 3], [4]]}, "E-ARG-003", ValueError, r"rows of lengths \[1, 3\]"),
        ({"arg_0": 1}, "E-ARG-001", TypeError, "got one number"),
        ({"arg_0": "1234"}, "E-ARG-001", TypeError, "of type str"),
        ({"arg_0": np.ma.ones(5)}, "E-ARG-003", ValueError, "takes 4 values, but got more"),
        ({"M": np.ones((5, 2, 2))}, "E-ARG-003", ValueError, r"M has shape \(5, 2, 2\).*\(2, 2\)"),
        ({"A": 1}, "E-ARG-003", ValueError, r"A has shape \(\)"),
        ({"A": np.array([1], object)}, "E-ARG-001", TypeError, "A has dtype object"),
        ({"A": ENDLESS}, "E-ARG-002", ValueError, "A has over (32|64) levels"),
        ({"A": F(x)}, "E-ARG-001", TypeError, "A is of type F"),
        ({"x": 1}, "E-ARG-001", TypeError, "x is no parameter"),
    ],
    ids=itertools.count(),
)
def test_bad_values_for_groups_matrices_and_tables(change, code, builtin, text, device):
    f = lambdify([sp.Matrix([[x, y], [k, n]]), M, A], x + M[1, 1] + A[0], device=device)
    good = {"arg_0": [1, 2, 3, 4], "M": np.eye(2), "A": [5]}
    raises(code, builtin, text, lambda: f(**good | change))
    raises("E-ARG-001", TypeError, "arg_0 is given twice", lambda: f(1, **good))
    assert f(**good) == 7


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
        ((np.ma.array(["1", "2"], mask=[0, 1]), 1), "E-ARG-001", TypeError, "x has dtype"),
        (([[np.ma.array([1, 2])]], 1), "E-ARG-001", TypeError, "an item of x is of type MaskedArray"),
        ((np.timedelta64(1, "s"), 1), "E-ARG-001", TypeError, "timedelta"),
        (([np.timedelta64(3, "ns"), 2.0], 1), "E-ARG-001", TypeError, "an item of x is of type timedelta"),
        (([np.datetime64(3, "ns"), 2.0], 1), "E-ARG-001", TypeError, "an item of x is of type datetime"),
        ((range(10**15), 1), "E-MEMORY-001", MemoryError, "x is too long"),
        ((10**400, 1), "E-ARG-002", ValueError, "x has no float64 value"),
        (([[1], [2, 3]], 1), "E-ARG-002", ValueError, "x is not an array"),
        (
            (np.broadcast_to(1.0, (2**28, 1)), np.broadcast_to(1.0, 2**28)),
            "E-MEMORY-001",
            MemoryError,
            "GiB|PiB",
        ),
    ],
    ids=range(16),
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
    f = lambdify(x, sp.cosh(x), device=device)
    with monkeypatch.context() as patch:
        patch.setenv("ALKAJIT_LIBDEVICE_PATH", str(path))
        raises("E-CUDA-005", RuntimeError, "libdevice.10.bc", lambda: compile_cuda(sp.cosh(x), [x]))
        if device == "cuda":
            raises("E-CUDA-005", RuntimeError, "libdevice.10.bc", lambda: f(0))
    assert "alkajit_eval" in compile_cuda(sp.cosh(x), [x]).ptx
    assert f(0) == 1


def test_an_llvm_without_nvptx(monkeypatch):
    monkeypatch.setattr("alkajit.codegen.ptx.emission._TRIPLE", "no-such-target")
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
    assert type(error.__new__(error)) is error  # as on a Dask cluster
