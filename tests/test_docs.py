"""The examples, the manual's code and the benchmark all run."""

import re

import pytest

from alkajit.frontend.functions import FUNCTIONS

from .support import ROOT, run_python


def test_the_example_agrees_with_sympy():
    result = run_python("examples/option_prices.py")
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()[2:]]
    assert [name for name, *_ in rows] == ["price", "delta", "vega"]
    assert all(float(got) == pytest.approx(float(expected), abs=1e-11) for _, got, expected in rows)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/lambdify.md",
        "docs/expressions.md",
        "docs/arrays.md",
        "docs/pickling.md",
        pytest.param("docs/gpu.md", marks=pytest.mark.gpu),
    ],
)
def test_code_in_the_manual_prints_what_it_says(page):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    promised = re.findall(r"print\(.*  # (.*)", code)
    result = run_python("-c", code)
    assert promised
    assert result.stdout.splitlines() == promised, result.stderr


def test_the_manual_lists_every_function():
    page = (ROOT / "docs" / "expressions.md").read_text(encoding="utf-8")
    assert FUNCTIONS.keys() - {"pow"} <= set(re.findall(r"`(\w+)`", page))


def test_the_benchmark_checks_and_prints_a_row(device):
    machine = "gpu" if device == "cuda" else "cpu"
    options = [
        "--on",
        machine,
        "--workloads",
        "ripple",
        "--log2-points",
        "10",
        "--peers",
        "cuda_c",
        "numpy_lambdify",
    ]
    result = run_python("-m", "benchmarks", *options)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^\| ripple \| \d+ \| [\d,]+ \(", result.stdout, re.MULTILINE)


def test_the_benchmark_of_calls_checks_and_prints_a_row():
    result = run_python("-m", "benchmarks.calls", "--parts", "scalars")
    assert result.returncode == 0, result.stderr
    assert re.search(r"^\| Two floats( \| [\d.]+){3} \|$", result.stdout, re.MULTILINE)
