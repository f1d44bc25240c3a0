"""PyTorch's and JAX's derivatives by a table that is indexed at run time, against their own indexing."""

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.planning.binding import scatter
from tests.support.libraries import enable_x64, module_of

pytestmark = [
    pytest.mark.auto_tier,
    *(pytest.mark.filterwarnings(f"ignore::{kind}Warning:torch") for kind in ("Deprecation", "Future")),
]

x, c = sp.Symbol("x"), sp.IndexedBase("c")
i, k, n = sp.symbols("i k n", integer=True)
f = alkajit.lambdify([c, x, i, n], c[i] * c[-1] * x + sp.Sum(c[i + k] ** 2 * x, (k, 0, n)) ** 2)
INDICES = np.array([0, 5, 5, 2])


def reference(c, x, i, n):
    return c[i] * c[-1] * x + sum(c[i + k] ** 2 * x for k in range(n + 1)) ** 2


@pytest.fixture(autouse=True)
def small_calls_are_scattered(monkeypatch):
    monkeypatch.setattr(scatter, "is_comparing_cheaper", lambda *_: False)


@pytest.fixture
def torch(device, monkeypatch):
    module_of("torch-gpu" if device == "cuda" else "torch")
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or forward mode compiles its rules, slowly and with warnings
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.device(device):
        yield torch


@pytest.mark.parametrize(("entries", "kind"), [(8, "float64"), (40, "float64"), (40, "complex128")])
def test_pytorch_to_second_order(torch, entries, kind):
    values = [(torch.randn(size, dtype=getattr(torch, kind)) / 3).requires_grad_() for size in (entries, 4)]

    def derivatives(function):
        first = torch.autograd.grad(
            function(*values, torch.tensor(INDICES), 2).abs().sum(), values, create_graph=True
        )
        return first, torch.autograd.grad(first[0].sin().real.sum(), values)

    torch.testing.assert_close(derivatives(f), derivatives(reference))


def test_a_small_call_compares_the_entries_of_a_matrix(torch, monkeypatch):
    monkeypatch.setattr(scatter, "is_comparing_cheaper", lambda *_: True)
    g, rows = alkajit.lambdify([c, i, k], c[i, k] ** 3), torch.tensor(INDICES)
    matrix = torch.rand(6, 7).double().requires_grad_()

    def derivatives(cubes):
        (first,) = torch.autograd.grad(cubes.sum(), matrix, create_graph=True)
        return first, torch.autograd.grad(first.sin().sum(), matrix)

    torch.testing.assert_close(derivatives(g(matrix, rows, 6)), derivatives(matrix[rows, 6] ** 3))


def test_pytorch_maps_a_gradient_and_takes_its_tangent(torch):
    tables, xs, indices = torch.rand(3, 40).double(), torch.rand(4).double(), torch.tensor(INDICES)

    def derivatives(mean):
        gradient = torch.func.vmap(torch.func.grad(lambda table: mean(table, xs, indices, 2)))
        return torch.func.jvp(gradient, (tables,), (tables.flip(1),))

    torch.testing.assert_close(derivatives(f.mean), derivatives(lambda *values: reference(*values).mean()))


def test_a_point_outside_the_table_or_in_another_branch_adds_nothing(torch):
    g = alkajit.lambdify([c, x], sp.Piecewise((sp.log(c[x]), x > 0), (0, True)))
    table = torch.tensor([-1, 0, 2, np.nan, *[1] * 36], requires_grad=True)
    g(table, torch.tensor([0, 1, 2, 2, 2.5, 3, 40, -1, np.nan])).backward(torch.ones(9))
    np.testing.assert_array_equal(
        table.grad.cpu(), np.array([0, np.inf, 1, np.nan, *[0] * 36], "f4"), strict=True
    )


@pytest.mark.slow
def test_one_compiled_graph_takes_tables_of_any_size(torch):
    torch.compiler.reset()
    compiled = torch.compile(f.sum, backend="aot_eager", fullgraph=True, dynamic=True)
    for entries in 40, 50:
        values = (
            torch.rand(entries).double().requires_grad_(),
            torch.rand(4).double(),
            torch.tensor(INDICES),
            2,
        )
        totals = compiled(*values), reference(*values).sum()
        torch.testing.assert_close(*(torch.autograd.grad(total, values[0]) for total in totals))


def test_jax_to_second_order(device):
    module_of("jax-gpu" if device == "cuda" else "jax")
    jax = pytest.importorskip("jax")
    with enable_x64(True), jax.default_device(jax.devices("gpu" if device == "cuda" else "cpu")[0]):
        xs, table = jax.numpy.linspace(1, 2, 4), jax.numpy.linspace(-1, 1, 80).reshape(40, 2, 1)
        functions = [
            lambda table: f.sum(table, xs, INDICES, 2),
            lambda table: sum(reference(table[:, row, 0], xs, INDICES, 2).sum() for row in range(2)),
        ]
        got, expected = jax.jit(lambda t: [jax.jvp(jax.grad(one), [t], [t**2]) for one in functions])(table)
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-13)
