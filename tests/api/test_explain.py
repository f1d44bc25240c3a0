"""`explain`, and what a long compile shows."""

import io
import re
import sys
import time

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.runtime.cache import programs
from alkajit.support import compile_status
from tests.support import x, y, z

A = np.linspace(1, 2, 10)


def test_a_report_counts_operations_and_bytes_and_gives_code_that_assembles(dtype, assemble):
    f = alkajit.lambdify([x, y], [x**3 + 2 * x**2 + 5 * x, sp.sin(x) / y + 3 / y, x > y], device="cuda")
    report = f.explain(A.astype(dtype), y=A.astype(dtype), arch="sm_90")
    assert report.counts_before == {"add": 3, "mul": 3, "div": 2, "pow": 1, "sin": 1, "lt": 1}
    assert report.counts_after == {"add": 3, "mul": 2, "div": 1, "sin": 1, "lt": 1}
    assert (report.operations_before, report.operations_after) == (11, 8)
    assert report.bytes_per_point == 4 * np.dtype(dtype).itemsize + 1
    assert ("f64" in report.ptx, "ptx_kernel" in report.llvm_ir) == (dtype == "float64", True)
    assemble(report.ptx, "sm_90")
    assert re.search(rf"pow +1 +0\n.*Registers: {report.registers}, and 0 bytes", repr(report), re.DOTALL)


def test_a_report_tells_what_was_hoisted():
    f = alkajit.lambdify([x, y, z], sp.sin(x) * sp.cos(y) * sp.exp(z))
    report = f.explain(A[:, None], A, 2.0)
    assert (report.counts_after, report.bytes_per_point) == ({"mul": 1}, 8)
    places = re.findall(r"Once for each call, (.*):", str(report))
    assert places == ["on the host", *(f"in an earlier kernel of shape {s}" for s in [(10, 1), (1, 10)])]
    assert "exp" in f.explain(A, A, 1e-200).counts_after  # so extreme a scalar is left as written


@pytest.mark.slow
def test_a_report_names_what_binds_the_kernel():
    def bound(expr, arch="sm_90"):
        return alkajit.lambdify([x, y], expr).explain(A, A, arch=arch).bound

    assert bound(sp.sin(x) * y) == "memory"
    assert bound(sp.sin(x) * y, "sm_86") == "arithmetic"
    assert bound(sp.gamma(x) ** y) == "arithmetic"
    assert bound(there_and_back(2500)) == "registers"


def there_and_back(count):
    """A recurrence whose values are all read again, last first, and so are all live at once."""
    steps = [x, y, x]
    for _ in range(count):
        steps.append(sp.Add(sp.Mul(steps[-1], steps[-2], evaluate=False), steps[-3], evaluate=False))
    backwards = steps[-1]
    for step in reversed(steps):
        backwards = sp.Add(sp.Mul(backwards, step, evaluate=False), y, evaluate=False)
    return backwards


@pytest.mark.slow
def test_a_report_names_what_keeps_the_kernel_from_its_floor(assemble):
    many = np.zeros(2**24)

    def causes(expr, values=many):
        report = alkajit.lambdify([x, y], expr).explain(values, values, arch="sm_90")
        assert all(sentence in str(report) for sentence in report.obstacles)
        return [sentence.partition(":")[0] for sentence in report.obstacles]

    k = sp.Symbol("k", integer=True)
    assert causes(sp.sin(x) * y) == []
    assert causes(sp.sin(x) * y, A) == ["Too few points"]
    assert causes(sp.sin(x) * y, many[::2]) == ["Strides"]
    assert "Loops" in causes(sp.Sum(sp.tan(x + k), (k, 1, sp.floor(y))))
    assert causes(there_and_back(500)) == ["Occupancy"]
    assert {"Spills", "Instruction fetch"} <= set(causes(there_and_back(3500)))


def test_the_floor_follows_the_bytes_and_the_instructions():
    def report(expr, dtype="float64", arch="sm_86"):
        values = np.ones(1000, dtype)
        return alkajit.lambdify([x, y], expr, math="strict").explain(values, values, arch=arch)

    def instructions(expr):
        return report(expr).arithmetic_seconds / report(x * y).arithmetic_seconds

    product = report(x * y)
    if not alkajit.device_count():  # an RTX 3090 has 936 GB/s, and 0.556 TFLOP/s in float64
        assert product.memory_seconds == pytest.approx(24_000 / 936e9, rel=0.15)
        assert product.arithmetic_seconds == pytest.approx(1000 / 0.278e12, rel=0.01)
    assert product.floor_seconds == product.memory_seconds == 2 * report(x * y, "float32").memory_seconds
    assert report(x * y, "float32").arithmetic_seconds == product.arithmetic_seconds / 64
    assert instructions([x * y + x, abs(x), -y]) == pytest.approx(2)
    # A comparison, and the cheaper side.
    assert instructions(sp.Piecewise((sp.tan(x), x > y), (x * y, True))) == pytest.approx(2)
    k = sp.Symbol("k", integer=True)
    assert instructions(sp.Sum(sp.tan(x + k), (k, 1, 1000))) > 1000 * instructions(sp.tan(x))
    costly = report(sp.tan(x))
    assert costly.floor_seconds == costly.arithmetic_seconds > costly.memory_seconds
    assert re.search(r"Floor for 1,000 point\(s\) on .+: [\d.]+ microseconds", str(costly))


@pytest.mark.parametrize(
    ("values", "options", "error"),
    [((A,), {}, TypeError), ((A, A[:3]), {}, ValueError), ((A, A), {"arch": "sm_1"}, ValueError)],
)
def test_explain_refuses_what_a_call_would(values, options, error):
    with pytest.raises(error) as caught:
        alkajit.lambdify([x, y], x * y).explain(*values, **options)
    assert isinstance(caught.value, alkajit.AlkajitError)


@pytest.mark.parametrize("values", [(1.0, 2.0), (A[:0], 2.0)])
def test_scalars_and_empty_arrays_are_explained(values):
    assert "mul.rn.f64" in alkajit.lambdify([x, y], x * y).explain(*values).ptx


def test_a_function_without_outputs_is_explained():
    assert "Bytes for each point: 0" in str(alkajit.lambdify(x, []).explain(A))


def test_a_kernel_of_many_columns_waits_for_the_one_before_ahead_of_its_loads():
    symbols = sp.symbols("p:40")
    ptx = alkajit.lambdify(symbols, sp.Add(*symbols)).explain(*[A] * 40, arch="sm_90").ptx
    assert ptx.index("griddepcontrol.wait") < ptx.index("bra") < ptx.index("ld.global.nc")


@pytest.mark.parametrize("place", ["terminal", "notebook", "pipe"])
def test_a_long_compile_shows_progress_where_someone_watches(place, monkeypatch):
    def optimize(*arguments):
        deadline = time.monotonic() + (0.05 if place == "pipe" else 30)
        while "optimising" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.001)
        return original(*arguments)

    traits = {"terminal": {"isatty": lambda _: True}, "notebook": {"__module__": "ipykernel.iostream"}}
    stream, original = type("Stream", (io.StringIO,), traits.get(place, {}))(), programs.optimize
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(programs, "optimize", optimize)
    monkeypatch.setattr(programs, "MIN_CACHED_NODES", 0)  # as if the program were long
    monkeypatch.setattr(compile_status, "_QUIET_SECONDS", 0)
    assert alkajit.lambdify(x, 2 * x)(3.0) == 6
    assert bool(re.search(r"\ralkajit: optimising the expression \(\d+ s\)\r +\r", stream.getvalue())) == (
        place != "pipe"
    )


@pytest.mark.parametrize("function", [sp.besselj, sp.legendre])
def test_a_float32_function_whose_order_the_host_computes(function):
    x, n = sp.symbols("x n")
    report = alkajit.lambdify([x, n], function(n + 1, x)).explain(np.ones(8, "float32"), 3.0)
    assert report.bytes_per_point == 8
