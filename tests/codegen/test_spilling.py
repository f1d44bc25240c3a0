"""Values that overflow a GPU's registers, and wait in shared memory."""

import itertools

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from alkajit.codegen.gpu import sharing
from alkajit.codegen.gpu.spilling import allocation, costs
from alkajit.codegen.gpu.spilling.liveness import Liveness
from alkajit.runtime import cache
from tests.support.libraries import put, read


@pytest.fixture
def few_registers(monkeypatch):
    """Plan as if a thread had room for only a few values, so that short programs spill."""
    monkeypatch.setattr(costs, "_REGISTERS", 16)


@pytest.fixture
def little_shared_memory(monkeypatch):
    monkeypatch.setattr(costs, "shared_bytes", lambda *_: 80)


def matrix_product(n):
    a, b = (sp.MatrixSymbol(name, n, n).as_explicit() for name in "ab")
    named = dict(zip([*a, *b], symbols := sp.symbols(f"p:{2 * n * n}"), strict=True))
    return alkajit.lambdify([symbols], sp.Array((a * b).xreplace(named)).reshape(n * n))


def factors(n, *shape, dtype="float64"):
    """Small integers, whose products are exact in any order. Returns the arguments and the product."""
    a, b = both = np.random.default_rng(n).integers(-9, 10, (2, n, n, *shape)).astype(dtype)
    return both.reshape(-1, *shape), np.einsum("ik...,kj...->ij...", a, b).reshape(-1, *shape)


@pytest.mark.parametrize("seed", range(20))
def test_each_load_finds_its_value_in_its_slot(seed):
    rng, steps = np.random.default_rng(seed), 300
    uses = {at: sorted({at, *rng.integers(at, steps, rng.integers(4)).tolist()}) for at in range(steps)}
    live = Liveness(range(steps), uses, {}, [0] * steps)
    registers, slots = rng.integers(20, 60), rng.integers(20, 80)
    evicted = allocation.evictions(live, registers)
    groups = allocation.fetch_groups(live, range(1, steps, 3), 8)
    plan = allocation.allocate(live, evicted, groups, slots)
    assert plan.shared_slots <= slots
    memory, held = ([None] * plan.shared_slots, [None] * plan.local_slots), set()
    for step in range(steps):
        for value, slot, is_local in plan.loads.get(step, ()):
            assert memory[is_local][slot] == value
            held.add(value)
        for value, slot, is_local in plan.stores.get(step, ()):
            assert value in held
            memory[is_local][slot] = value
        for value, slot, _ in itertools.chain(*plan.fetches.get(step, ())):
            memory[False][slot] = value
        held -= {span.value for span in evicted if span.start == step}
        held |= {step} if step % 3 != 1 else set()
        assert held >= {value for value, when in uses.items() if step in when}
        held = {value for value in held if uses[value][-1] >= step}
        assert plan.local_slots or len(held) <= registers
    local_loads = sum(move.is_local for moves in plan.loads.values() for move in moves)
    assert local_loads == allocation.overflow(live, evicted, groups, slots) < len(evicted)


def test_ptxas_has_nothing_left_to_spill():
    report = matrix_product(12).explain(factors(12, 8)[0], arch="sm_90")
    assert "cp.async" in report.ptx
    assert report.local_bytes == 0


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_121"])
def test_spills_assemble_for_old_and_new_architectures(few_registers, arch, dtype, assemble):
    ptx = matrix_product(5).explain(factors(5, 8, dtype=dtype)[0], arch=arch).ptx
    assert "st.volatile.shared" in ptx or "cp.async" in ptx
    assert ("cp.async" in ptx) == (arch != "sm_75")
    assemble(ptx, arch)


def test_a_kernel_that_fits_the_registers_takes_no_shared_memory():
    assert ".shared" not in matrix_product(5).explain(factors(5, 8)[0], arch="sm_90").ptx


def test_points_that_share_a_loop_take_no_shared_memory(few_registers):
    symbols, k, table = sp.symbols("p:20", real=True), sp.Symbol("k", integer=True), sp.IndexedBase("table")
    spread = sum(abs(p - abs(sp.Add(*symbols))) for p in symbols)
    f = alkajit.lambdify([symbols, table], spread + sp.Sum(abs(symbols[0] - table[k]), (k, 0, 999)))
    report = f.explain(np.ones((20, 8)), np.ones(1000), arch="sm_90")
    assert "Points in each thread: 1" not in str(report)
    assert ".shared" not in report.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("n", [12, 15])
def test_a_block_takes_most_of_the_shared_memory(n):
    values, expected = factors(n, 40_001)
    for _ in "compiled", "from the disk":
        assert_array_equal(read(matrix_product(n)(put("alkajit", values))), expected)
        cache._recent.clear()
    assert_array_equal(read(matrix_product(n).sum(put("alkajit", values))), expected.sum(1))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [4, 5])  # with 4, the arrays are loaded before any store
def test_every_layout_and_any_number_of_points(few_registers, n, dtype):
    f = matrix_product(n)
    for shape in (1,), (33,), (100_003,), (7, 45), (301, 130):
        values, expected = factors(n, *shape, dtype=dtype)
        part = np.s_[..., :-1] if len(shape) > 1 else np.s_[:]  # so that the axes do not merge
        assert_array_equal(read(f(put("alkajit", values)[part])), expected[part])
    values, expected = factors(n, 1001, dtype=dtype)
    records = put("cupy", np.zeros((1001, n * n), dtype))
    f(put("cupy", values), out=records.T)
    assert_array_equal(read(records).T, expected)
    state = put("alkajit", values)
    f(state, out=state[: n * n])
    assert_array_equal(read(state[: n * n]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [3, 5])
def test_reductions_of_every_shape(few_registers, n):
    f = matrix_product(n)
    for shape, axis in ((100_003,), 0), ((5000, 3), 1), ((70, 1000), 1), ((1000, 70), 0), ((70, 1), 1):
        values, expected = factors(n, *shape)
        assert_array_equal(read(f.sum(put("alkajit", values), axis=axis)), expected.sum(1 + axis))


@pytest.mark.gpu
def test_local_memory_takes_what_shared_memory_cannot(few_registers, little_shared_memory, dtype):
    f, (values, expected) = matrix_product(7), factors(7, 1001, dtype=dtype)
    assert "ld.local" in f.explain(values, arch="sm_90").ptx
    assert_array_equal(read(f(put("alkajit", values))), expected)
    assert_array_equal(read(f.sum(put("alkajit", values))), expected.sum(1))


@pytest.mark.gpu
def test_a_graph_gives_its_kernels_shared_memory(few_registers):
    f, (values, expected) = matrix_product(5), factors(5, 1001)
    first, second = put("alkajit", values), put("alkajit", 2 * values)
    with alkajit.capture() as graph:
        product = f(first)
    graph.launch()
    assert_array_equal(read(product), expected)
    graph.nodes[0].update(second)
    graph.launch()
    assert_array_equal(read(product), 4 * expected)


@pytest.mark.gpu
def test_slots_outlive_the_parts_of_a_kernel(few_registers, little_shared_memory, outline_everything):
    f, (values, expected) = matrix_product(6), factors(6, 1001)
    assert "ld.local.f64" in f.explain(values, arch="sm_90").ptx
    assert_array_equal(read(f(put("alkajit", values))), expected)


@pytest.mark.parametrize("count", [12, 34])
def test_values_wait_through_branches_and_loops(few_registers, device, count):
    symbols, k = sp.symbols(f"p:{count}", real=True), sp.Symbol("k", integer=True)
    terms = [
        sp.Piecewise((sp.exp(a) * sp.sin(b), symbols[0] > 0), (abs(a) - b, True))
        for a, b in itertools.pairwise(symbols)
    ]
    total = sp.Add(*terms) + sp.Sum(sp.cos(k * symbols[1]) * symbols[2], (k, 1, 200))
    exprs = [*(total * term - p for term, p in zip(terms, symbols, strict=False)), -symbols[-1], symbols[3]]
    f = alkajit.lambdify([symbols], exprs, device=device)
    values = np.random.default_rng(0).uniform(-1, 1, (count, 1001))
    a, b = values[:-1], values[1:]
    each = np.where(values[0] > 0, np.exp(a) * np.sin(b), abs(a) - b)
    added = each.sum(0) + np.cos(np.arange(1, 201)[:, None] * values[1]).sum(0) * values[2]
    assert_allclose(f(values), [*(added * each - a), -values[-1], values[3]], 1e-9, 1e-9)
    assert "ld.volatile.shared" in f.explain(values, arch="sm_90").ptx


def test_short_functions_are_shared_if_the_code_then_fits_the_cache(few_registers, device, monkeypatch):
    symbols, values = sp.symbols("p:20", real=True), np.random.default_rng(0).uniform(1, 2, (20, 1001))
    exprs = [sp.Add(*map(sp.exp, symbols)) * p for p in symbols]
    for room, is_shared in (50, False), (400, True):
        monkeypatch.setattr(sharing, "GPU_CACHE", room)
        f = alkajit.lambdify([symbols], exprs, device=device)
        assert ("own_exp" in f.explain(values, arch="sm_90").ptx) == is_shared
    assert_allclose(f(values), np.exp(values).sum(0) * values, 1e-14)


@pytest.mark.parametrize(("count", "is_fetched"), [(40, False), (80, True)])
def test_inputs_are_fetched_ahead_where_many_values_are_live_yet_fit(device, dtype, count, is_fetched):
    symbols = sp.symbols(f"p:{count}")
    f = alkajit.lambdify([symbols], sum(abs(p - abs(sp.Add(*symbols))) for p in symbols), device=device)
    values = np.random.default_rng(0).integers(-9, 10, (count, 1001)).astype(dtype)
    assert_array_equal(f(values), abs(values - abs(values.sum(0))).sum(0))
    assert ("cp.async" in f.explain(values, arch="sm_90").ptx) == is_fetched
