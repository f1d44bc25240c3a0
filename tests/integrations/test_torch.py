"""PyTorch's gradients and transformations, against finite differences and its own operations."""

import gc
import runpy
import sys
import weakref

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.support.torch_internals import DYNAMO_MODULE
from tests.support import ROOT, run_python
from tests.support.libraries import each, module_of, put

torch = pytest.importorskip("torch")
# PyTorch's own modules warn as they load.
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{kind}Warning:torch") for kind in ("Deprecation", "Future")
]

x, y, a = sp.symbols("x y a")
i, n = sp.symbols("i n", integer=True)
TABLE, MATRIX, COLUMN = sp.IndexedBase("c"), sp.MatrixSymbol("A", 2, 2), sp.MatrixSymbol("v", 2, 1)
f = alkajit.lambdify([x, y, a], sp.exp(a * x) * y + x**2)


def reference(x, y, a):
    return torch.exp(a * x) * y + x**2


@pytest.fixture
def new(device, monkeypatch):
    """Makes tensors that require gradients."""
    module_of("torch-gpu" if device == "cuda" else "torch")
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or forward mode compiles its rules, slowly and with warnings
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float64):
        return (torch.rand(shape, dtype=dtype, generator=generator) + 0.5).to(device).requires_grad_()

    return make


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo limits the recompilations of each code object, and counts those of earlier tests too."""
    if DYNAMO_MODULE in sys.modules:
        torch.compiler.reset()


def assert_same(function, expected, *values):
    """Compare values and gradients, for a cotangent that differs from point to point."""
    tensors = [one for one in values if isinstance(one, torch.Tensor) and one.requires_grad]
    got, wanted = function(*values), expected(*values)
    torch.testing.assert_close(got, wanted)
    weights = torch.arange(1, 1 + got.numel()).reshape(got.shape).to(got)
    torch.testing.assert_close(*(torch.autograd.grad(one, tensors, weights) for one in (got, wanted)))


def gradcheck(function, *values, twice=False):
    assert torch.autograd.gradcheck(function, values, check_forward_ad=True)
    assert not twice or torch.autograd.gradgradcheck(function, values, check_fwd_over_rev=True)


@pytest.mark.slow
def test_gradients_are_summed_over_broadcast_axes(new):
    gradcheck(f, new(2, 1), new(3), new(), twice=True)
    assert_same(f, reference, new(0, 3), new(1, 3), 2)
    assert_same(f, reference, new(2, 3), new(2, 3), new(2, 1))
    assert_same(lambda *v: f(*v).sgn(), lambda *v: reference(*v).sgn(), new(3), 1, 2)


def test_dtypes_are_each_arguments_own(new):
    assert_same(f, reference, new(5, dtype=torch.float32), new(5, dtype=torch.float32), 0.5)
    values = new(5, dtype=torch.bfloat16), new(5, dtype=torch.float32), torch.tensor(2)
    assert_same(f, lambda x, y, a: reference(x.double(), y.double(), a), *values)


def test_a_backward_pass_is_one_kernel_for_each_pattern_and_stores_nothing_per_point(new, monkeypatch):
    calls, call = [], FlatFunction.__call__

    def watched(self, values):
        results = call(self, values)
        calls.append((values[-1].stride(), [result.shape for result in results]))
        return results

    total = f(new(50).detach(), new(), new()).sum()
    monkeypatch.setattr(FlatFunction, "__call__", watched)
    total.backward()
    assert calls == [((0,), [(), ()])]


@pytest.mark.parametrize(
    ("name", "own"),
    [("sum", "sum"), ("mean", "mean"), ("prod", "prod"), ("norm", "norm"), ("min", "amin"), ("max", "amax")],
)
def test_reductions(new, name, own):
    values = new(2, 1), new(3), new()
    for axis in (None, 0):
        reduce = getattr(f, name)
        assert_same(
            lambda *v: reduce(*v, axis=axis),  # noqa: B023
            lambda *v: getattr(reference(*v).reshape(-1 if axis is None else (2, 3)), own)(dim=0),  # noqa: B023
            *values,
        )


def test_conditions_and_indices_have_no_gradient_and_an_unused_result_has_no_effect(new):
    g, xs = alkajit.lambdify([x], [x**2, x > 1, sp.sqrt(-x)]), new(4)
    square, is_large, _ = g(xs)
    assert not is_large.requires_grad
    torch.testing.assert_close(torch.autograd.grad(square.sum(), xs)[0], 2 * xs)
    assert g.argmax(xs)[0] == xs.argmax()
    assert g.prod(xs)[1].dtype == torch.int64


def test_matrices_in_and_out(new):
    g = alkajit.lambdify([MATRIX, COLUMN, x], MATRIX * COLUMN * x**2)
    gradcheck(g, new(2, 2, 3), new(2), new(3))
    gradcheck(lambda *values: g.mean(*values, axis=-1), new(2, 2), new(2, 1), new(2, 3))


def test_entries_of_a_table_that_are_named_twice_or_never(new):
    g = alkajit.lambdify([TABLE, x], TABLE[0] * x + TABLE[-1] ** 2 + TABLE[2] * TABLE[-1])
    gradcheck(g, new(3), new(2), twice=True)


@pytest.mark.slow
def test_a_table_with_look_ups(new):
    g = alkajit.lambdify([TABLE, x, n], sp.Sum(TABLE[i] ** 2 * x**i, (i, 0, n)) + TABLE[-1])
    gradcheck(lambda table, xs: g(table, xs, 2), new(4), new(3), twice=True)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_real_and_complex_gradients_are_summed_together(shape, new):
    g = alkajit.lambdify([x, y, a], sp.Abs(a / (y + x), evaluate=False))
    points, *shared = new(40, 1), new(*shape), new(*shape, dtype=torch.complex128)
    got = torch.autograd.grad(g(points, *shared).sum(), shared)
    expected = torch.autograd.grad(abs(shared[1] / (shared[0] + points)).sum(), shared)
    torch.testing.assert_close(got, expected)


def test_complex_values(new):
    g = alkajit.lambdify([x, y], x**2 * y + sp.conjugate(x) * sp.I)
    gradcheck(g, new(2, dtype=torch.complex128), new(2), twice=True)
    with pytest.raises(alkajit.UnsupportedError, match="max of complex"):
        g.max(new(2), 1)


def test_a_group_as_one_parameter(new):
    g = alkajit.lambdify([x, (y, a)], sp.exp(a * x) * y + x**2)
    assert_same(g.sum, lambda x, p: reference(x, *p).sum(), new(3).detach(), torch.nn.Parameter(new(2)))


@each("numpy", "cupy", "alkajit", "dlpack")
def test_another_librarys_array_may_change_before_the_backward_pass(new, library):
    ys, array = new(3), put(library, [1.0, 2.0, 3.0])
    result = f(array, ys, np.float32(1))
    getattr(array, "array", array)[:] = 0.0
    result.sum().backward()
    np.testing.assert_allclose(ys.grad.cpu(), np.exp([1, 2, 3]))


def test_a_tensor_may_not(new):
    xs = new(3).detach()
    result = f(xs, new(3), 1)
    xs += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_without_gradients_nothing_is_recorded(new):
    values = new(3), new(3), new()
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        assert f(*values).requires_grad
        with mode():
            assert not f(*values).requires_grad


def test_tensors_are_freed_without_the_collector(new):
    gc.disable()
    try:
        result = f(xs := new(3) * 2, new(3), 1)
        watched = [weakref.ref(xs), weakref.ref(result)]
        del xs, result
        assert [one() for one in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_what_is_refused(new):
    with pytest.raises(alkajit.UnsupportedError, match=r"derivative.*bessel"):
        alkajit.lambdify([x, y], sp.besselj(x, y))(new(3), 2)
    with pytest.raises(alkajit.UnsupportedError, match="out="):
        f(new(3), 1, 1, out=new(3).detach())
    with pytest.raises(alkajit.UnsupportedError, match="as constants"):
        torch.jit.trace(lambda xs: f(xs, 1, 1), new(3).detach())
    with pytest.raises(alkajit.UnsupportedError, match="vectorize=True"):
        torch.autograd.functional.jacobian(lambda xs: f(xs, 1, 1), new(3), vectorize=True)


def test_make_fx_records_the_call_and_not_its_result(new):
    from torch.fx.experimental.proxy_tensor import make_fx

    first, second = new(3).detach(), new(3).detach() + 1
    f(first, 1, 1)
    traced = make_fx(lambda xs: f(xs, 1, 1))(first)
    torch.testing.assert_close(traced(second), reference(second, torch.ones_like(second), 1))


@pytest.mark.parametrize(
    "names", ["grad", "vmap grad", "jacrev vmap", "hessian", "jacfwd jacfwd", "jacrev jacfwd"]
)
def test_torch_func(new, names):
    functions, ys = (
        [lambda xs: f.mean(xs, ys, 0.5), lambda xs: reference(xs, ys, 0.5).mean()],
        new(3).detach(),
    )
    for name in reversed(names.split()):
        functions = list(map(getattr(torch.func, name), functions))
    xs = new(2, 3).detach()
    torch.testing.assert_close(*(function(xs) for function in functions))


def test_vmap_over_any_axis_of_a_matrix(new):
    g, matrices, xs = alkajit.lambdify([MATRIX, x], MATRIX * x), new(4, 2, 2), new(3, 4)
    got = torch.vmap(g, in_dims=(0, 1))(matrices, xs)
    torch.testing.assert_close(got, matrices[..., None] * xs.T[:, None, None])


@pytest.mark.slow
def test_torch_compile_needs_no_new_graph_for_new_sizes_and_numbers(new):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x, y, a: f(x * 2, y, a=a) + f.mean(x, y, a, axis=0),
        backend=counter,
        fullgraph=True,
        dynamic=True,
    )
    for size, number in [(3, 0.5), (4, 0.25), (5, 0.75)]:
        values = new(size, dtype=torch.float32), new(dtype=torch.float32), number
        assert_same(compiled, lambda x, y, a: reference(x * 2, y, a) + reference(x, y, a).mean(0), *values)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_takes_integers_beyond_int64(new, dynamic):
    g, xs = alkajit.lambdify([x, y, a], x * (y - a)), new(3, dtype=torch.float32)
    compiled = torch.compile(lambda *values: g(*values), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for start in (2**40, 2**70, -(2**70), 7):
        assert_same(compiled, lambda x, y, a: 5 * x, xs, start + 5, start)


@pytest.mark.slow
def test_torch_compile_differentiates_a_hessian(new):
    hessian = alkajit.lambdify([x, y], x**3 * y).hessian([x, y], sparse=True)
    compiled = torch.compile(lambda x, y: hessian(x, y), backend="aot_eager", fullgraph=True)
    assert_same(compiled, lambda x, y: torch.stack([6 * x * y, 3 * x**2, 3 * x**2]), new(3), new(3))


@pytest.mark.slow
def test_torch_compile_traces_a_function_whose_small_calls_skip_python(new):
    g, xs = alkajit.lambdify([x, y], x * y).compile(1.0, 2.0), new(3)
    compiled = torch.compile(lambda x: g(x, 2.0), backend="aot_eager", fullgraph=True)
    assert_same(compiled, lambda x: 2 * x, xs)


@pytest.mark.slow
def test_torch_compile_without_gradients_needs_no_derivative(new):
    g, orders = alkajit.lambdify([x, y], sp.besselj(x, y)), new(3)
    with torch.no_grad():
        assert torch.compile(g.max, backend="aot_eager", fullgraph=True)(orders, 2) == g(orders, 2).max()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    module_of("torch-gpu")
    compiled = torch.compile(lambda x, y: f(x.sin(), y, 0.5).cos(), fullgraph=True, mode=mode)
    for _ in range(4):
        values = (torch.rand(shape, device="cuda", requires_grad=True) for shape in [(1000,), ()])
        assert_same(compiled, lambda x, y: reference(x.sin(), y, 0.5).cos(), *values)


def test_torch_compile_may_be_the_first_to_pass_a_tensor():
    code = """
import alkajit, sympy as sp, torch
x, y = sp.symbols("x y")
for power in (2, 3):
    f, values = alkajit.lambdify([(x, y)], {"z": y * x**power}), torch.tensor([2.0, 5.0], requires_grad=True)
    torch.compile(lambda values: f(values)["z"], backend="aot_eager", fullgraph=True)(values).backward()
    print(values.grad.tolist())
"""
    result = run_python("-c", code)
    assert result.stdout.splitlines() == ["[20.0, 4.0]", "[60.0, 8.0]"], result.stderr


def test_the_example_learns_its_signal(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["torch_layer.py", "500"])
    runpy.run_path(str(ROOT / "examples" / "torch_layer.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 6
    assert all(float(found) == pytest.approx(float(true), rel=0.05) for _, true, found in rows)
