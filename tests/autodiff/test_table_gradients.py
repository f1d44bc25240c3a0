"""Gradients by tables that are indexed at run time, against derivatives that are written out in NumPy."""

import math
import pickle
import re

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen.gpu.kernels import compile_kernel
from alkajit.codegen.scatter import write_kernels
from alkajit.frontend import transforms
from alkajit.frontend.transforms import WrtArg
from alkajit.planning.binding import scatter, scatter_costs, scatter_terms
from alkajit.runtime import scatter as scatter_add
from alkajit.support.contexts import setting
from alkajit.support.cores import is_single_threaded
from benchmarks.machines import on_host

x, y = sp.symbols("x y")
i, j, k, n = sp.symbols("i j k n", integer=True)
SIZE = 40
c, A = sp.IndexedBase("c", shape=(SIZE,)), sp.IndexedBase("A", shape=(8, 5))


@pytest.fixture(params=["in order", "in fixed point"])
def place(request, device, monkeypatch):
    """The device. The CPU also runs a GPU's way of adding."""
    if request.param == "in fixed point":
        if device != "cpu":
            pytest.skip("a GPU has one way")
        monkeypatch.setattr(scatter_add, "adds_in_order", lambda target: False)
    return device


@pytest.fixture(autouse=True)
def small_calls_are_scattered(monkeypatch):
    monkeypatch.setattr(transforms, "_MAX_TESTED_WITHOUT_LOOPS", 0)
    monkeypatch.setattr(scatter, "is_comparing_cheaper", lambda *_: False)


@pytest.fixture
def added(monkeypatch):
    """The number of terms in each batch that a scatter-add has taken."""
    counts, add = [], scatter_add.ScatterAdd.add
    monkeypatch.setattr(scatter_add.ScatterAdd, "add", lambda *args: (counts.append(args[3]), add(*args)))
    return counts


@pytest.fixture
def small_chunks(monkeypatch):
    for module in scatter, scatter_terms:
        monkeypatch.setattr(module, "terms_at_once", lambda target: 100)


def gradient(args, expr, wrt, device, **options):
    g = alkajit.lambdify(args, expr, device=device, **options).value_and_grad(wrt)
    assert g._reducing("sum", None).dispatcher.specialization(frozenset()).routine.has_table_results
    return g


def by_differences(f, table, *values):
    """The derivative of the sum of a NumPy function by each entry, by the complex step."""
    steps = 1e-30j * np.eye(table.size).reshape(-1, *table.shape)
    return np.array([np.sum(f(table + step, *values)).imag * 1e30 for step in steps]).reshape(table.shape)


def interpolate(c, x, _):
    knot = np.floor(x).astype(int)
    return np.sin(c[knot] * (1 - x + knot) + c[knot + 1] * (x - knot))


def each_point(f):
    return lambda c, xs, ns: sum(f(c, x, n) for x, n in np.broadcast(xs, ns))


KNOT = sp.floor(x)
# The expression, its NumPy twin, and whether `n` is a scalar.
MODELS = {
    "interpolation": (sp.sin(c[KNOT] * (1 - x + KNOT) + c[KNOT + 1] * (x - KNOT)), interpolate, False),
    "groups and ends": (
        sp.exp(c[n] * c[-1]) * x + c[0] ** 2 * c[sp.Mod(n + 35, SIZE)],
        lambda c, x, n: np.exp(c[n] * c[-1]) * x + c[0] ** 2 * c[(n + 35) % SIZE],
        False,
    ),
    "series": (
        sp.Sum(c[k] * sp.cos(k * x), (k, 0, n)) ** 2,
        each_point(lambda c, x, n: (c[: n + 1] @ np.cos(np.arange(n + 1) * x)) ** 2),
        True,
    ),
    "window": (
        sp.tanh(sp.Sum(c[k] ** 2 / (1 + (x - k) ** 2), (k, KNOT, KNOT + n))),
        each_point(
            lambda c, x, n: np.tanh(
                sum(c[k] ** 2 / (1 + (x - k) ** 2) for k in range(int(x), int(x) + n + 1))
            )
        ),
        False,
    ),
    "pairs": (
        sp.Sum(sp.Piecewise((0, sp.Eq(k, n)), (((c[n] - c[k]) ** 2) ** -0.25, True)), (k, 0, n + 20)),
        each_point(lambda c, x, n: sum(((c[n] - c[k]) ** 2) ** -0.25 for k in range(n + 21) if k != n)),
        False,
    ),
    "a mean in a sum": (
        sp.Sum(sp.cos(c[k] - x * sp.Sum(c[j], (j, 1, n + 3))), (k, 0, n)),
        each_point(lambda c, x, n: np.cos(c[: n + 1] - x * c[1 : n + 4].sum()).sum()),
        False,
    ),
    "triangle": (
        sp.Sum(sp.sin(x * sp.Sum(c[j] * c[k + j], (j, 0, k))), (k, 0, n)),
        each_point(lambda c, x, n: sum(np.sin(x * (c[: k + 1] @ c[k : 2 * k + 1])) for k in range(n + 1))),
        True,
    ),
    "both counters": (
        sp.Sum(c[j] * c[k] * sp.sin(j * x + k), (j, 0, 3 * n), (k, 0, n)),
        each_point(
            lambda c, x, n: sum(c[j] * c[k] * np.sin(j * x + k) for j, k in np.ndindex(3 * n + 1, n + 1))
        ),
        False,
    ),
    "product": (
        sp.Product(c[k] + sp.Sum(c[k + j] / (x + 1), (j, 1, n)), (k, 0, n)),
        each_point(
            lambda c, x, n: math.prod(c[k] + c[k + 1 : k + n + 1].sum() / (x + 1) for k in range(n + 1))
        ),
        False,
    ),
    "products in a product": (
        sp.Product(c[k] + sp.Product(c[j + k] - x / 30, (j, 0, k - 1)), (k, 0, n)),
        each_point(lambda c, x, n: math.prod(c[k] + np.prod(c[k : 2 * k] - x / 30) for k in range(n + 1))),
        False,
    ),
    "reversed bounds": (
        x * sp.Sum(c[k] ** 3, (k, 3, n)),
        each_point(lambda c, x, n: x * ((c[3 : n + 1] ** 3).sum() - (c[n + 1 : 3] ** 3).sum())),
        False,
    ),
}


# Compiling takes most of the time, so only the first few are tried in both tiers.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.auto_tier] * (n > 3)) for n, name in enumerate(MODELS)]
)
def test_models(name, device, small_chunks):
    expr, twin, is_scalar = MODELS[name]
    random = np.random.default_rng(0)
    values = (
        random.normal(size=SIZE),
        random.uniform(0, 30, 24),
        6 if is_scalar else random.integers(0, 7, 24),
    )
    total, by_table = gradient([c, x, n], expr, [c], device).sum(*values)
    np.testing.assert_allclose(total, np.sum(twin(*values)), rtol=1e-11)
    np.testing.assert_allclose(by_table, by_differences(twin, *values), rtol=1e-10, atol=1e-11)


@pytest.mark.auto_tier
def test_two_tables_batch_axes_and_every_kind_of_reduction(place, small_chunks):
    g = gradient([c, A, i, j, x], c[i + 8 * j] * A[i, j] ** 2 * x + A[-1, j], [A, x, c], place)
    random = np.random.default_rng(1)
    table, matrix, xs = random.normal(size=SIZE), random.normal(size=(8, 5, 3, 1)), random.normal(size=30)
    rows, columns = random.integers(0, 8, (3, 30)), random.integers(0, 5, 30)
    by_matrix, by_table = np.zeros((8, 5, 3, 30)), np.zeros((SIZE, 3, 30))
    for b, p in np.ndindex(3, 30):
        entry, at = (rows[b, p], columns[p], b), rows[b, p] + 8 * columns[p]
        by_matrix[(*entry, p)] += 2 * table[at] * matrix[(*entry, 0)] * xs[p]
        by_matrix[-1, columns[p], b, p] += 1
        by_table[at, b, p] = matrix[(*entry, 0)] ** 2 * xs[p]
    values = table, matrix, rows, columns, xs
    for got, reduce in [
        (g.sum(*values, axis=()), lambda array: array),
        (g.sum(*values, axis=1), lambda array: array.sum(-1)),
        (g.mean(*values, axis=0), lambda array: array.mean(-2)),
        (g.max(*values), lambda array: array.max((-2, -1))),
    ]:
        np.testing.assert_allclose(got[1], reduce(by_matrix), atol=1e-13)
        np.testing.assert_allclose(got[3], reduce(by_table), atol=1e-13)


@pytest.mark.parametrize("size", [SIZE, 1100])
def test_sums_are_accurate_at_any_scale_and_repeat(place, size):
    table, random = sp.IndexedBase("c", shape=(size,)), np.random.default_rng(2)
    g = gradient([table, i, x], table[i] * x, [table], place)
    indices = np.where(random.random(60_000) < 0.7, 3, random.integers(0, size - 1, 60_000))
    values = np.zeros(size), indices, random.normal(size=len(indices)) * np.logspace(-320, 300, size)[indices]
    by_table = g.sum(*values)[1]
    errors = by_table - [math.fsum(values[2][indices == at]) for at in range(size)]
    assert (abs(errors) <= 2.0**-52 * np.bincount(indices, abs(values[2]), size)).all()
    with setting(is_single_threaded, True):
        assert g.sum(*values)[1].tobytes() == by_table.tobytes()


@pytest.mark.auto_tier
def test_what_is_not_finite_stays_in_its_entry_unless_the_value_is_nan(place):
    g = gradient([c, i, x], sp.Piecewise((sp.sqrt(c[i]) * x, i > 0), (1, True)), [c], place)
    table = np.array([-1.0, 0, 0, 0, *[0.25] * (SIZE - 4)])
    by_table = g.sum(table, [0, -5, 1, 1, 2, 3, 3, 4, 4], [1.0, 1, 1, 1, -1, 1, -1, 2, 3])[1]
    np.testing.assert_array_equal(by_table, [0, np.inf, -np.inf, np.nan, 5, *[0] * (SIZE - 5)])
    for outside in SIZE, 4.5:
        assert np.isnan(g.sum(table, [4, outside], 1.0)[1]).all()


@pytest.mark.auto_tier
def test_complex_values_follow_wirtinger(place):
    g, random = (
        gradient([c, i, x], c[i] ** 2 * sp.conjugate(c[i + 1]) * x, [c], place),
        np.random.default_rng(3),
    )
    indices, (table, xs) = random.integers(0, SIZE - 1, SIZE), random.normal(size=(2, SIZE, 2)) @ [1, 1j]
    for own in table, table.real:
        expected = np.zeros(SIZE, complex)
        np.add.at(expected, indices, 2 * own[indices] * own[indices + 1].conj() * xs)
        np.add.at(expected, indices + 1, own[indices] ** 2 * xs * (own is not table))
        np.testing.assert_allclose(g.sum(own, indices, xs)[1], expected, atol=1e-12)


def test_a_million_entries_in_float32(device):
    table = sp.IndexedBase("c", shape=(10**6,))
    g = gradient([table, x], table[KNOT] ** 2 + sp.Sum(table[k], (k, 0, 10**6 - 1)), [table], device)
    values, xs = np.arange(10**6, dtype="f4"), np.array([3.5, 999_999.5, 3], "f4")
    by_table = pickle.loads(pickle.dumps(g)).sum(values, xs)[1]
    assert by_table.dtype == np.float32
    np.testing.assert_array_equal(by_table, 3 + 2 * values * np.bincount(xs.astype(int)))


@pytest.mark.auto_tier
def test_without_a_reduction_and_differentiated_again(device):
    table = sp.IndexedBase("c", shape=(300,))
    g, values = gradient([table, i], table[i] ** 2, [table], device), (np.arange(300.0), np.array([7, 299]))
    np.testing.assert_array_equal(g(*values)[1], 2 * np.diag(values[0])[:, values[1]])
    assert np.flatnonzero(g.jacobian([table[7]]).sum(*values)).tolist() == [0, 8]


def test_a_term_does_not_run_its_sum_again():
    term = sp.Piecewise((c[k] * sp.exp(sp.I * k * x), k > 2), (c[k] * sp.tan(x), True)) + sp.sin(x) * k
    f = alkajit.lambdify([c, x, n], sp.Piecewise((sp.log(sp.Sum(term, (k, 0, n))), x > 0), (0, True)))
    scattered = (WrtArg(3, is_scattered=True),)  # as JAX transposes a JVP
    for function in (
        f.value_and_grad([c, x])._reducing("sum", None),
        f._function.pushforward((0, 1), (0,)).pullback(scattered, (0,)),
    ):
        (scatter,) = function.dispatcher.specialization(frozenset()).routine.scatters
        assert scatter.stages[0].counters
        assert not scatter.terms.counters


@pytest.mark.parametrize("outer", [sp.Sum, sp.Product])
@pytest.mark.parametrize("inner", [sp.Sum, sp.Product])
def test_a_term_runs_no_loop_again_but_its_own_product(outer, inner):
    g = gradient([c, n], outer(sp.sin(inner(c[j + k], (j, 0, n))), (k, 0, n)), [c], "cpu")
    (scatter,) = g._reducing("sum", None).dispatcher.specialization(frozenset()).routine.scatters
    assert len(scatter.terms.counters) == (inner is sp.Product)


@pytest.mark.auto_tier
@pytest.mark.parametrize("shape", [(256,), (2, 128)], ids=["sorted", "only halved"])
def test_long_sums_do_not_lengthen_the_others(device, small_chunks, added, shape):
    points, place = np.arange(256), np.asarray if device == "cpu" else alkajit.to_device
    firsts, lengths = (points % SIZE).astype("i2"), np.where(points % 64 == 13, 150, points % 3)
    weights = points * 1.0
    g = gradient([c, i, n, x], sp.Sum(x * c[sp.Mod(i + k, SIZE)], (k, 0, n - 1)), [c], device)
    read = np.concatenate([first + np.arange(length) for first, length in zip(firsts, lengths, strict=True)])
    values = firsts, lengths, weights[::-1]
    by_table = g.sum(place(np.ones(SIZE)), *(place(one.reshape(shape)) for one in values))[1]
    np.testing.assert_array_equal(on_host(by_table), np.bincount(read % SIZE, values[2].repeat(lengths)))
    assert sum(added) < 4 * len(read)


@pytest.mark.auto_tier
@pytest.mark.parametrize("name", ["series", "window", "product"])
def test_a_small_call_compares_entries_whatever_came_before(name, device, added, monkeypatch):
    monkeypatch.setattr(scatter, "is_comparing_cheaper", scatter_costs.is_comparing_cheaper)
    (expr, twin, _), random = MODELS[name], np.random.default_rng(4)
    g, table, xs = gradient([c, x, n], expr, [c], device), random.normal(size=SIZE), random.random(5)
    by_table = g.sum(table, xs, 3)[1]
    np.testing.assert_allclose(by_table, by_differences(twin, table, xs, 3), rtol=1e-10, atol=1e-11)
    assert not added
    if name == "series" and device == "cpu":
        g.sum(table, random.random(10_000), 30)
        assert added
    assert g.sum(table, xs, 3)[1].tobytes() == by_table.tobytes()


def test_more_entries_than_float32_can_count(device):
    table, last = sp.IndexedBase("c", shape=(2**24 + 2,)), 2**24 + 1
    g = gradient([table, i], 3 * table[i], [table], device, dtype="float32")
    by_table = g.sum(np.broadcast_to(np.float32(1), last + 1), np.array([last, 1]))[1]
    assert (by_table.dtype, np.flatnonzero(by_table).tolist(), by_table[-1]) == (np.float32, [1, last], 3)


def test_out_masks_no_points_and_compiling_ahead():
    g = gradient([c, n, x], sp.Sum(c[k] * x, (k, 0, n)), [c], "cpu")
    table, counts, xs = np.ones(SIZE), np.array([0, 1, 2]), np.array([1.0, 2, 4])
    g.compile(table, counts, xs, reduction="sum").sum(table, counts, xs, out=[np.empty(()), table])
    assert table[:4].tolist() == [7, 6, 4, 0]
    assert g.mean(table, counts, np.ma.array(xs, mask=[0, 1, 0]))[1][:4].tolist() == [2.5, 2, 2, 0]
    assert not g.sum(table, counts[:0], xs[:0])[1].any()
    assert not g.sum(table, -1, xs)[1].any()
    with pytest.raises(alkajit.TableIndexError, match="outside c"):
        g.sum(table, SIZE, xs)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_the_kernels_assemble(arch, assemble):
    kernels = write_kernels(np.dtype("f4"), np.dtype("f4"), is_for_gpu=True)
    ptx = compile_kernel(kernels, int(arch[3:])).ptx
    assemble(ptx, arch)
    assert not re.search(r"(atom|red)\S*\.f(32|64)", ptx)


@pytest.mark.auto_tier
def test_a_call_that_may_not_wait_compares_entries(added, monkeypatch):
    monkeypatch.setattr(scatter, "may_wait", lambda target: False)
    g = gradient([c, n], sp.Sum(c[k], (k, 0, n)), [c], "cpu")
    assert g.sum(np.ones(SIZE), np.array([0, 2]))[1][:4].tolist() == [2, 1, 1, 0]
    assert not added


@pytest.mark.auto_tier
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_graph_replays_and_updates_it(device, is_ragged):
    g = gradient([c, n, x], sp.Sum(c[k] * x, (k, 0, n)) ** 2, [c], device)
    place = np.array if device == "cpu" else alkajit.to_device

    def values(last, xs):
        return place(np.ones(SIZE)), place(np.full(len(xs), last)) if is_ragged else last, place(np.array(xs))

    first = values(2, [1.0, 2])
    with alkajit.capture() as graph:
        by_table = g.sum(*first)[1]
    for _ in range(2):
        graph.launch()
        assert on_host(by_table)[:5].tolist() == [30, 30, 30, 0, 0]
    graph.update(0, *values(3, [1.0] * 5000))
    graph.launch()
    assert on_host(by_table)[:5].tolist() == [40_000] * 4 + [0]
    graph.update(0, *values(-1, [1.0, 2]))
    graph.launch()
    assert not on_host(by_table).any()
