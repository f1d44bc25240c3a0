"""JAX's transformations, against its own operations."""

import re

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import ROOT, run_python
from tests.support.libraries import enable_x64, module_of

jax = pytest.importorskip("jax")
jnp = jax.numpy

x, y, a = sp.symbols("x y a")
i, n = sp.symbols("i n", integer=True)
TABLE, MATRIX, COLUMN = sp.IndexedBase("c"), sp.MatrixSymbol("A", 2, 2), sp.MatrixSymbol("v", 2, 1)
f = alkajit.lambdify([x, y, a], sp.exp(a * x) * y + x**2)


def reference(x, y, a):
    return jnp.exp(a * x) * y + x**2


@pytest.fixture
def new(device):
    """Makes arrays, with x64 on."""
    module_of("jax-gpu" if device == "cuda" else "jax")
    place, rng = jax.devices("gpu" if device == "cuda" else "cpu")[0], np.random.default_rng(0)
    with enable_x64(True), jax.default_device(place):
        yield lambda *shape, dtype=float: jax.device_put(rng.uniform(0.5, 1.5, shape).astype(dtype), place)


def assert_same(function, expected, *values):
    got, wanted = function(*values), expected(*values)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        tolerance = 1e-5 if other.dtype == np.float32 else 1e-12
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=tolerance, strict=True)


def both_ways(function):
    """Compare the value, and a derivative in each mode."""

    def derivatives(*values):
        value, pull = jax.vjp(function, *values)
        return value, pull(value), jax.jvp(function, values, values)[1]

    return jax.jit(derivatives)


@pytest.mark.slow
def test_gradients_are_summed_over_broadcast_axes(new):
    assert_same(both_ways(f), both_ways(reference), new(2, 1), new(3), new())
    assert_same(both_ways(f), both_ways(reference), new(0, 1), new(3), new())
    assert_same(both_ways(f), both_ways(reference), new(2, 3), new(2, 3), new(2, 1))


@pytest.mark.parametrize(
    "names",
    [
        "grad",
        "grad jit",
        "vmap grad",
        "jit jacrev vmap",
        "jit hessian",
        "jit jacrev jacrev",
        "jit grad remat",
    ],
)
def test_transformations_compose(new, names):
    functions, ys = [lambda xs: f.mean(xs, ys, 0.5), lambda xs: reference(xs, ys, 0.5).mean()], new(3)
    for name in reversed(names.split()):
        functions = list(map(getattr(jax, name), functions))
    assert_same(*functions, new(2, 3))


@pytest.mark.parametrize("name", ["sum", "prod", "norm", "max", "argmin"])
def test_reductions(new, name):
    def greatest(values, axis):  # under jit, the derivative of jnp.max may miss a value that XLA rounds twice
        return jnp.take_along_axis(values, values.argmax(axis, keepdims=True), axis).squeeze(axis)

    own = {"norm": jnp.linalg.norm, "max": greatest}.get(name) or getattr(jnp, name)
    functions = lambda *v: 1.0 * getattr(f, name)(*v, axis=0), lambda *v: 1.0 * own(reference(*v), axis=0)
    assert_same(*map(both_ways, functions), new(2, 1), new(3), new())


def test_the_gradient_of_a_sum_stores_nothing_per_point(new):
    g = alkajit.lambdify([x, (y, a)], sp.exp(a * x) * y)
    program = jax.make_jaxpr(jax.grad(g.sum, 1))(new(50), new(2))
    assert {result.aval.shape for step in program.eqns for result in step.outvars} <= {(), (1,), (2,)}


@pytest.mark.slow
def test_matrices_and_tables(new):
    expr = MATRIX * COLUMN * (sp.Sum(TABLE[i] * x**i, (i, 0, n)) + TABLE[-1])
    g, fixed = (
        alkajit.lambdify([MATRIX, COLUMN, TABLE, x, n], expr),
        alkajit.lambdify([TABLE], TABLE[2] * TABLE[-1]),
    )

    def expected(matrix, column, table, x):
        return (matrix @ column)[:, None, None] * (table[0] + table[1] * x + table[-1]) * table[2] ** 2

    functions = lambda m, v, table, x: g(m, v, table, x, 1) * fixed(table), expected
    assert_same(*map(both_ways, functions), new(2, 2), new(2), new(3), new(4))


def test_complex_values_follow_jaxs_convention(new):
    g = alkajit.lambdify([x, y], x**2 * y + sp.conjugate(x) * sp.I)
    assert_same(both_ways(g), both_ways(lambda x, y: x**2 * y + x.conj() * 1j), new(2) + 1j * new(2), new(2))


def test_a_python_number_does_not_count_for_the_dtype(new):
    assert_same(jax.jit(f), reference, new(3, dtype="float32"), 2, 0.5)
    assert_same(jax.jit(f), reference, new(3), new(3, dtype="float32"), 0.5)


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("start", [1.7e9, 1_700_000_000, 2**62])
def test_a_traced_number_is_not_rounded_to_float32(new, start, dtype):
    g, xs = alkajit.lambdify([x, y, a], x * (y - a), dtype=dtype), new(3, dtype="float32")
    assert_same(jax.jit(g), lambda x, y, a: 36 * x, xs, start + 36, start)
    assert_same(jax.jit(jax.grad(g.sum)), lambda x, y, a: jnp.full_like(x, 36), xs, start + 36, start)


def test_derivatives_by_a_traced_number_beside_float32(new):
    g, xs = alkajit.lambdify([x, y, a], x * (y - a) ** 2), new(3, dtype="float32")
    by_number = jax.jit(jax.grad(g.sum, argnums=1))(xs, 1.7e9 + 36, 1.7e9)
    _, tangent = jax.jvp(lambda y: g(xs, y, 1.7e9), [1.7e9 + 36], [1.0])
    assert (by_number.dtype, tangent.dtype) == (np.float64, np.float32)
    np.testing.assert_allclose([by_number, tangent.sum()], 72 * xs.sum(), rtol=1e-6)


def test_with_x64_off_a_traced_integer_is_not_rounded(new):
    g, xs = alkajit.lambdify([x, y, a], x * (y - a)), new(3, dtype="float32")
    with enable_x64(False):
        assert_same(jax.jit(g), lambda x, y, a: 36 * x, xs, 1_700_000_036, 1_700_000_000)


def test_with_x64_off_results_have_32_bits(new):
    g, xs = alkajit.lambdify([x, y], [x * y, x > 1]), new(5, dtype="float32")
    with enable_x64(False):
        functions = lambda xs: g.sum(xs, np.arange(5)), lambda xs: [xs @ jnp.arange(5), (xs > 1).sum()]
        assert_same(*map(jax.jit, functions), xs)
        assert_same(*map(jax.vmap, functions), xs[None])
        with pytest.raises(alkajit.UnsupportedError, match="x64 is off"):
            jax.jit(alkajit.lambdify([x], x, dtype="float64"))(xs)


@pytest.mark.slow
def test_with_x64_off_integers_are_not_rounded(new):
    late, scale = 1_700_000_001, new(dtype="float32")
    g = alkajit.lambdify([x, y, a, TABLE, n], a * (x - y) * TABLE[n])
    with enable_x64(False):
        times, table = jnp.array([late, late + 2]), jnp.array([0.5, 3.0])
        for start in late - 1, np.array([late - 1]), times[:1] - 1:
            functions = (
                lambda scale, table: g(times, start, scale, table, 1),  # noqa: B023 (called at once)
                lambda scale, table: scale * jnp.array([1, 3]) * table[1],
            )
            assert_same(*map(both_ways, functions), scale, table)
        assert jax.jit(g)(late, late - 1, 1, np.array([1]), 0) == 1
        with pytest.raises(alkajit.UnsupportedError, match="y has integers of over 32 bits"):
            jax.jit(lambda times: g(times, np.array([2**40]), 1, table, 0))(times)


def test_a_loop_of_jaxs_may_call_it(new):
    def after_steps(step):
        return jax.grad(lambda xs: jax.lax.fori_loop(0, 3, lambda _, ys: step(xs, ys, -1.0), xs).sum())

    assert_same(after_steps(f), after_steps(reference), new(3))


def test_faults_are_named_while_tracing(new):
    with pytest.raises(alkajit.ShapeError, match="do not broadcast"):
        jax.jit(f)(new(2), new(3), 1)
    with pytest.raises(alkajit.UnsupportedError, match=r"derivative.*bessel"):
        jax.grad(alkajit.lambdify([x, y], sp.besselj(x, y)))(1.0, 2.0)
    with pytest.raises(alkajit.UnsupportedError, match="x is being traced by JAX, which a call with out="):
        jax.jit(lambda xs: f(xs, 1, 1, out=np.zeros(3)))(new(3))
    with pytest.raises(alkajit.ArgumentTypeError, match="x has dtype key"):
        jax.jit(f)(jax.random.key(0), 1, 1)


def test_a_gradient_is_summed_over_devices():
    code = """
import alkajit, jax, sympy as sp
from jax.sharding import AxisType, PartitionSpec as P
x, a = sp.symbols("x a")
f = alkajit.lambdify([x, a], a * x**2)
with jax.set_mesh(jax.make_mesh((2,), ("i",), (AxisType.Explicit,))):
    xs = jax.device_put(jax.numpy.arange(4.0), P("i"))
    shared = jax.shard_map(lambda *v: jax.lax.psum(f.sum(*v), "i"), in_specs=(P("i"), P()), out_specs=P())
    for total in (f.sum, jax.jit(shared)):
        print([one.tolist() for one in jax.grad(total, (0, 1))(xs, 3.0)])
"""
    result = run_python("-c", code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert result.stdout.splitlines() == ["[[0.0, 6.0, 12.0, 18.0], 14.0]"] * 2, result.stderr


def test_code_in_the_manual_prints_what_it_says(capsys):
    pytest.importorskip("torch")
    page = (ROOT / "docs" / "autograd.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code) != []
