"""GPU kernels whose outputs are divided among blocks, and those that load many arrays first."""

import tracemalloc

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import alkajit
from alkajit.codegen.abi import MAX_OUTPUTS_IN_PLACE
from alkajit.codegen.gpu import elementwise, output_groups
from alkajit.codegen.llvm.parts import ON_GPU
from alkajit.codegen.ptx import ptxas
from alkajit.codegen.versions import MAX_VERSIONS
from alkajit.ir import Op
from alkajit.ir.analysis.sensitivity import may_approximate
from tests.support.libraries import each, put, read

P = sp.symbols("p:40")


@pytest.fixture
def small_cache(monkeypatch):
    """Make 200 instructions fill the instruction cache."""
    monkeypatch.setattr(output_groups, "GPU_CACHE", 200)
    monkeypatch.setattr(output_groups, "MAX_LENGTH", 200)


def groups_of(exprs, symbols=P, **options):
    report = alkajit.lambdify([symbols], exprs, **options).explain(np.ones((len(symbols), 8)))
    return elementwise.groups_of(report._program, report._signature, 90)


def products(p, count, tag):
    """Outputs that share little. Each test has a `tag` of its own, so that none finds another's kernel."""
    return [
        p[n // 8 % len(p)] * p[(n // 8 + 1) % len(p)] + n % 8 + 8 * (n // 160 + 2 * tag) for n in range(count)
    ]


def test_each_output_is_in_one_group_and_a_complex_one_stays_whole(small_cache):
    groups = groups_of([real + sp.I * P[n // 8] for n, real in enumerate(products(P, 300, 0))])
    assert len(groups) > 2
    assert sorted(number for group in groups for number in group.numbers) == list(range(600))
    assert all(number ^ 1 in group.numbers for group in groups for number in group.numbers)


def test_outputs_stay_together_where_groups_would_be_wrong_or_slow(small_cache):
    assert len(groups_of(products(P[:20], MAX_OUTPUTS_IN_PLACE + 1, 0), P[:20])) > 1
    assert len(groups_of(products(P[:20], MAX_OUTPUTS_IN_PLACE, 0), P[:20])) == 1  # it may work in place
    assert len(groups_of(sp.Matrix([*products(P, 300, 0), *[0] * 400]))) == 1  # a loop stores the zeros
    assert (
        len(groups_of([sp.prod(P[:36]) * P[n % 40] + n // 40 for n in range(300)])) == 1
    )  # each would load all


@pytest.fixture
def two_groups(small_cache, monkeypatch):
    """Put the first output in one group, and 300 more in another, whatever that costs."""
    monkeypatch.setattr(output_groups, "_fill", lambda *_: [[0], list(range(1, 301))])
    monkeypatch.setattr(output_groups, "latency_of", lambda instructions, *_: instructions**4)


def test_a_quotient_that_one_group_rounds_down_is_exact_in_all(two_groups):
    exprs = [P[0] / P[1], sp.floor(P[0] / P[1]), P[2] / P[3], *products(P, 298, 0)]
    parts = [group.program for group in groups_of(exprs, math="fast")]
    assert [len(may_approximate(part) & {*part.positions(Op.DIV)}) for part in parts] == [0, 1]


@pytest.mark.parametrize(("orders", "groups"), [(MAX_VERSIONS, 2), (MAX_VERSIONS + 1, 1)])
def test_no_group_specializes_a_function_that_the_whole_does_not(two_groups, orders, groups):
    exprs = [*(sp.besselj(n + 2, P[0]) for n in range(orders)), *products(P, 301 - orders, 0)]
    assert len(groups_of(exprs)) == groups


@pytest.fixture(params=[False, True])
def in_parts(request, small_cache, monkeypatch):
    monkeypatch.setattr(elementwise, "MAX_LENGTH", ON_GPU.whole if request.param else 1000)
    return request.param


def test_groups_assemble_in_one_function_or_in_parts(in_parts):
    report = alkajit.lambdify([P], products(P, 300, 0)).explain(np.ones((len(P), 8), "float32"))
    assert len(elementwise.groups_of(report._program, report._signature, 90)) > 2
    assert "barrier.sync" not in report.ptx
    assert report._code.has_parts == in_parts
    assert report.registers or not ptxas.locate()


@pytest.mark.gpu
def test_groups_give_every_output_of_every_point(dtype, in_parts):
    f = alkajit.lambdify([P], products(P, 300, 1 + in_parts), device="cuda")
    rng = np.random.default_rng(0)
    for shapes in [(1,)], [(1000,)], [(37, 1), (37, 129), (129,)]:
        values = [rng.integers(0, 99, shapes[n % len(shapes)]).astype(dtype) for n in range(len(P))]
        assert_array_equal(f(values), np.broadcast_arrays(*products(values, 300, 1 + in_parts)))


@each("alkajit", "cupy")
def test_an_input_may_be_a_result_of_any_group(library, small_cache):
    f = alkajit.lambdify([P[:20]], products(P[:20], 300, 3))
    values = np.random.default_rng(1).integers(0, 99, (300, 50_001)).astype(float)
    for _ in range(3):  # by the slow path and the fast ones
        state = put(library, values)
        f(state[:20], out=state)
        assert_array_equal(read(state), products(values[:20], 300, 3))


def test_the_cpu_works_in_place_however_many_the_outputs():
    f = alkajit.lambdify([P[:20]], sp.Array(products(P[:20], 300, 3)), device="cpu")
    values = np.random.default_rng(1).integers(0, 99, (300, 5001)).astype(float)
    f(state := values[:20], out=np.empty_like(values))  # compiles
    expected = products(state, 300, 3)
    tracemalloc.start()
    f(state, out=values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(values, expected)
    assert peak < values.nbytes / 2


@pytest.mark.gpu
def test_groups_may_differ_in_their_need_for_shared_memory(two_groups):
    def exprs(p, sin):
        sines = [sin(p[n % 40] + n // 40) for n in range(160)]
        total = sum(sines)
        return [sum(sin(one * total) for one in sines), *products(p, 300, 4)]

    f, values = (
        alkajit.lambdify([P], exprs(P, sp.sin), device="cuda"),
        np.random.default_rng(2).random((40, 999)),
    )
    np.testing.assert_allclose(f(values), exprs(values, np.sin), atol=1e-9)
    assert "ld.volatile.shared" in f.explain(values).ptx


@pytest.mark.parametrize(
    ("outputs", "function", "is_preloaded"), [(40, abs, True), (5, abs, False), (40, sp.erfc, False)]
)
def test_many_arrays_are_loaded_first_if_the_work_is_mostly_stores(outputs, function, is_preloaded):
    width = len(P) // outputs
    exprs = [function(function(sum(P[n * width : (n + 1) * width])) - P[0]) for n in range(outputs)]
    ptx = alkajit.lambdify([P], exprs).explain(np.ones((len(P), 8))).ptx
    assert (ptx.rindex("ld.global") < ptx.index("st.global")) == is_preloaded
