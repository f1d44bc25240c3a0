"""The examples and the benchmarks all run, and pass their own checks."""

import re

import pytest

from .support import run_python


def output_of(command, **environment):
    result = run_python(*command.split(), **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def machine(device):
    return "gpu" if device == "cuda" else "cpu"


def test_the_option_prices_agree_with_sympy():
    rows = [line.split() for line in output_of("examples/option_prices.py").splitlines()[2:]]
    assert [name for name, *_ in rows] == ["price", "delta", "vega"]
    assert all(float(got) == pytest.approx(float(expected), abs=1e-11) for _, got, expected in rows)


def test_the_ode_ensemble_agrees_with_scipy(machine):
    count, environment = (10**6, {}) if machine == "gpu" else (1000, {"CUDA_VISIBLE_DEVICES": ""})
    output = output_of(f"examples/ode_ensemble.py {count}", **environment)
    assert f"{count:,} trajectories on the {machine.upper()}" in output
    assert f"{count:,} had their event" in output
    assert "Largest differences from solve_ivp" in output


def test_the_benchmark_checks_and_prints_a_row(machine):
    options = f"--on {machine} --workloads ripple --log2-points 10 --peers cuda_c numpy_lambdify"
    assert re.search(r"^\| ripple \| \d+ \| [\d,]+ \(", output_of(f"-m benchmarks {options}"), re.MULTILINE)


def test_the_benchmark_of_calls_checks_and_prints_a_row():
    output = output_of("-m benchmarks.calls --parts scalars")
    assert re.search(r"^\| Two floats( \| [\d.]+){3} \|$", output, re.MULTILINE)


def test_the_benchmark_of_reductions_checks_and_prints_every_table(machine):
    # NumPy is no peer on a GPU, where the others would take long to compile.
    options = f"--on {machine} --workloads ripple --log2-points 10 --peers numpy_lambdify"
    output = output_of(f"-m benchmarks.reductions {options}")
    for row in [
        r"ripple( \| [\d,.]+){3}",
        r"2\^11 x 8 \| 1( \| [\d,]+ \| \d+%){2}",
        r"ripple \| 2\^10 \| `max`( \| [\d,.]*)+",
        r"\S+, a chain with `out=`( \| [\d,.]+){3}",
        r"\S+( \| [\d.]+){2}",
    ]:
        assert re.search(rf"^\| {row} \|$", output, re.MULTILINE), output
