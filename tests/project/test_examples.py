"""The examples and the benchmarks all run, and pass their own checks."""

import importlib.util
import json
import re
import runpy
import sys

import numpy as np
import pytest

import alkajit
from tests.support import ROOT, run_python

NOTEBOOK = ROOT / "examples" / "tour.ipynb"
VISIBLE = {"gpu": {}, "cpu": {"CUDA_VISIBLE_DEVICES": ""}}


def output_of(command, **environment):
    result = run_python(*command.split(), **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def machine(device):
    return "gpu" if device == "cuda" else "cpu"


@pytest.fixture
def example(machine, monkeypatch, capsys):
    """Runs one in this process, which spares its imports. It exits if its own check fails."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        if machine == "cpu":
            monkeypatch.setattr(alkajit, "device_count", lambda: 0)
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out

    return run


def test_every_example_is_listed():
    listed = re.findall(r"^\| \[(.*?)\]", (ROOT / "examples" / "README.md").read_text("utf-8"), re.MULTILINE)
    assert set(listed) >= {path.name for path in (ROOT / "examples").glob("*.py")}


def test_the_option_prices_agree_with_sympy():
    rows = [line.split() for line in output_of("examples/option_prices.py").splitlines()[2:]]
    assert [name for name, *_ in rows] == ["price", "delta", "vega"]
    assert all(float(got) == pytest.approx(float(expected), abs=1e-11) for _, got, expected in rows)


def test_the_ode_ensemble_agrees_with_scipy(machine):
    count = 10**6 if machine == "gpu" else 1000
    output = output_of(f"examples/ode_ensemble.py {count}", **VISIBLE[machine])
    assert f"{count:,} trajectories on the {machine.upper()}" in output
    assert f"{count:,} had their event" in output
    assert "Largest differences from solve_ivp" in output


def test_the_likelihood_fit_recovers_the_parameters(machine):
    count, tolerance = (2**24, 0.01) if machine == "gpu" else (2**16, 0.05)
    # Beside other tests, the threads of the optimiser's linear algebra mostly wait for each other.
    output = output_of(f"examples/likelihood_fit.py {count}", OPENBLAS_NUM_THREADS="1", **VISIBLE[machine])
    resolved, overlapping = output.split("Overlapping peaks")
    assert f"{count:,} events on the {machine.upper()}" in resolved
    start, true, fitted, _ = np.loadtxt(re.findall(r"^[wms]\d (.*)", resolved, re.MULTILINE)).T
    assert len(true) == 24
    assert abs(fitted - true).max() < tolerance < abs(start - true).min()
    assert "log-likelihood ratio" in overlapping


def test_the_orbital_is_rendered(example, machine, tmp_path):
    images = pytest.importorskip("matplotlib.image")
    assert f"pixels on the {machine.upper()}" in example("orbital.py", 65, tmp_path / "orbital.png")
    brightness = images.imread(tmp_path / "orbital.png")[..., :3].sum(axis=2)
    assert brightness.shape == (65, 65)
    assert brightness[0].max() < 0.1 < 2 < brightness[20:45, 20:45].max()


def test_the_greeks_agree_with_their_closed_forms(example, machine):
    title, _, *rows = example("option_greeks.py", 1000).splitlines()
    assert title == f"A book of 1,000 options on the {machine.upper()}."
    assert [row.split()[0] for row in rows] == ["value", "delta", "vega", "rho", "-theta"]


def test_the_symbolic_regression_finds_its_formula(example):
    assert example("symbolic_regression.py", 1000).endswith(": a*b + sin(c)\n")


@pytest.mark.parametrize("device", ["cpu"])
def test_the_pendulum_has_its_period(example):
    _, row = example("pendulum_period.py", 1).splitlines()
    assert list(map(float, row.split())) == pytest.approx([0.2, *[2 * np.pi * (1 + 0.2**2 / 16)] * 3], 1e-5)


def test_dumped_ptx_is_launched_by_other_code(machine, tmp_path, assemble):
    result = run_python("examples/launch_ptx.py", 100_001, tmp_path / "dumped.ptx", **VISIBLE[machine])
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("Launched it on 100,001 points" if machine == "gpu" else "no GPU") in result.stdout
    ptx = (tmp_path / "dumped.ptx").read_text()
    assemble(ptx, re.search(r"\.target (\w+)", ptx)[1])


RUN_NOTEBOOK = """
import json, sys, jupyter_client, nbclient, nbformat
kernel = jupyter_client.AsyncKernelManager(transport="ipc", ip=sys.argv[2])
client = nbclient.NotebookClient(nbformat.read(sys.argv[1], 4), kernel, timeout=200)
print(json.dumps(client.execute(cleanup_kc=True).cells))
"""


@pytest.fixture
def run_notebook(tmp_path_factory):
    """Runs a notebook in Jupyter, and gives all its outputs."""
    for name in ("ipykernel", "matplotlib", "nbclient"):
        if not importlib.util.find_spec(name):
            pytest.skip(f"no {name}")
    folder = tmp_path_factory.mktemp("nb")  # a socket's path must be short
    places = dict.fromkeys(["IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], str(folder))

    def run(path):
        result = run_python("-c", RUN_NOTEBOOK, path, folder / "kernel", MPLBACKEND="", **places)
        assert result.returncode == 0, result.stderr
        return [output for cell in json.loads(result.stdout) for output in cell.get("outputs", ())]

    return run


@pytest.mark.parametrize("has_widgets", [True, False])
def test_progress_is_a_widget_in_a_notebook_that_has_them(has_widgets, run_notebook, tmp_path):
    nbformat, _ = pytest.importorskip("nbformat"), pytest.importorskip("ipywidgets")
    code = f"""if True:
        import sys, alkajit, numpy, sympy.abc
        from alkajit.support import progress
        progress._QUIET_SECONDS = 0
        if not {has_widgets}:
            sys.modules["ipywidgets"] = None
        alkajit.lambdify(sympy.abc.x, sympy.sin(sympy.abc.x))(numpy.ones(2**22), progress=True);"""
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), tmp_path / "bar.ipynb")
    outputs = json.dumps(run_notebook(tmp_path / "bar.ipynb"))
    assert ("jupyter.widget-view" in outputs, "alkajit: " in outputs) == (has_widgets, True)
    assert "Warning" not in outputs


def test_the_notebook_runs_in_jupyter(run_notebook):
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_text("utf-8"))["cells"])
    shown = [output.get("data", {}) for output in run_notebook(NOTEBOOK)]
    assert sum("image/png" in data for data in shown) == 2
    function, gradient, report = (data["text/html"] for data in shown if "text/html" in data)
    assert r"e^{- \gamma t}" in function
    assert "d/d(gamma, omega)" in gradient
    assert "<details><summary>PTX" in report


@pytest.mark.gpu
def test_the_notebook_runs_beside_a_gpu():
    """As a script, since such machines often lack Jupyter."""
    pytest.importorskip("matplotlib")
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    result = run_python("-c", code, MPLBACKEND="agg")
    assert result.returncode == 0, result.stderr


def test_the_benchmark_checks_and_prints_a_row(machine):
    options = f"--on {machine} --workloads ripple --log2-points 10 --peers cuda_c numpy_lambdify"
    assert re.search(r"^\| ripple \| \d+ \| [\d,]+ \(", output_of(f"-m benchmarks {options}"), re.MULTILINE)


def test_the_benchmark_of_calls_checks_and_prints_a_row():
    output = output_of("-m benchmarks.calls --parts scalars")
    assert re.search(r"^\| Two floats( \| [\d.]+){3} \|$", output, re.MULTILINE)


def test_the_benchmark_of_the_first_result_checks_and_prints_a_row(tmp_path):
    problem = {"args": ["x", "y"], "expr": "sin(x)/y", "domain": {"x": [0, 1], "y": [1, 2]}}
    (path := tmp_path / "problems.json").write_text(json.dumps([problem]))
    output = output_of(
        f"-m benchmarks.first_result --parts equations models --workloads ripple --equations {path}"
    )
    for name in "Mean", "ripple":
        assert re.search(rf"^\| {name}( \| [\d,.]+){{3}} \|$", output, re.MULTILINE), output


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


def test_the_benchmark_of_access_checks_and_prints_every_table(machine):
    pytest.importorskip("numba" if machine == "cpu" else "cupy")
    options = f"--on {machine} --workloads records --dtypes float32 --log2-points 10"
    output = output_of(f"-m benchmarks.access {options}")
    for name, cells in [("records", 3), ("31 x 31", 3), ("10 x 10 x 10", 5)]:
        assert re.search(rf"^\| {name} \| float32( \| [\d,.]+){{{cells}}} \|$", output, re.MULTILINE), output


def test_the_benchmark_of_jacobians_checks_and_prints_its_tables(machine):
    options = f"--on {machine} --parts jacobian first --links 1 --log2-points 6 --peers casadi_vm"
    output = output_of(f"-m benchmarks.jacobians {options}")
    for row in r"alkajit \| [\d,]+ \| 1.00", r"6 x 3( \| [\d.]+){3}":
        assert re.search(rf"^\| {row} \|$", output, re.MULTILINE), output
