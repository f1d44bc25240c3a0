"""The order of a compiled kernel's work, and the values that it computes again."""

import functools
import itertools

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import alkajit
from alkajit.codegen import ordering, preparation
from alkajit.codegen.cpu import host
from alkajit.codegen.gpu import points
from alkajit.codegen.ordering import recomputing
from alkajit.codegen.ordering.graph import Graph
from alkajit.codegen.ordering.merging import merge_runs
from alkajit.codegen.ordering.recomputing import Offer, recompute
from alkajit.codegen.ordering.relaxation import depth_first, latest_first, relax
from alkajit.frontend.formula import Formula
from alkajit.ir import Builder, Op, Program
from alkajit.ir.analysis.sensitivity import may_approximate
from alkajit.ir.verify import verify

x, y = sp.symbols("x y", real=True)


def random_graph(seed, size=120):
    rng = np.random.default_rng(seed)
    operands = [set(rng.integers(-10, step, 2).tolist()) for step in range(size)]  # the negative are inputs
    readers = {value: {s for s in range(size) if value in (s, *operands[s])} for value in range(-10, size)}
    values = [steps for steps in readers.values() if len(steps) > 1]
    predecessors = [{value for value in values if value >= 0} for values in operands]
    return Graph(predecessors, values, [1.0] * len(values)), predecessors, values


@pytest.mark.parametrize("seed", range(10))
def test_orders_respect_dependences_and_merging_shortens_live_ranges(seed):
    graph, predecessors, values = random_graph(seed)

    def total_length(order):
        assert sorted(order) == list(range(graph.size))
        times = {step: time for time, step in enumerate(order)}
        assert all(times[first] < times[step] for step in times for first in predecessors[step])
        return sum(np.ptp([times[step] for step in steps]) for steps in values)

    shuffled = np.random.default_rng(seed).permutation(graph.size)
    for order in depth_first(graph), latest_first(graph), relax(graph, shuffled, 3, (0.1, 0.004)):
        assert graph.pressure(order).sum() == total_length(order) > total_length(merge_runs(graph, order))


def test_a_grid_is_swept_along_its_long_side():
    builder = Builder()
    values = [builder.apply(Op.MUL, builder.input(0), builder.constant(cell + 2)) for cell in range(100)]
    for _ in range(6):
        values = [builder.apply(Op.MUL, a, b) for a, b in itertools.pairwise(values)]
    program = Program(tuple(builder.nodes), tuple(values), 1, frozenset())
    with np.errstate(all="raise"):
        ordered = ordering.reorder(program, {0}, 10)
    verify(ordered)
    assert (program.max_live_values, ordered.max_live_values) == (100, pytest.approx(8, abs=1))
    assert ordered == ordering.reorder(program, {0}, 10)
    assert ordering.reorder(ordered, {0}, 10) is ordered


def test_a_loops_body_is_ordered_too():
    k = sp.Symbol("k", integer=True)
    terms = [sp.sin(k * x + n) for n in range(30)]
    total, peak = (functools.reduce(functools.partial(op, evaluate=False), terms) for op in (sp.Add, sp.Max))
    program = Formula([x], [sp.Sum(sp.atan2(total, peak, evaluate=False), (k, 0, 999))]).lower().program
    verify(ordered := ordering.reorder(program, {0}, 10))
    assert ordered.max_live_values < 12 < 30 <= program.max_live_values


def test_any_valid_order_gives_the_same_values(device, dtype, monkeypatch):
    """Loops, branches, look-ups and sincos pairs are emitted rightly wherever they lie."""
    rng, shuffled = np.random.default_rng(0), []

    def shuffle(graph):
        shuffled.append(graph)
        return relax(graph, rng.permutation(graph.size), 1, (0.01, 0.01))

    monkeypatch.setattr(ordering, "_best_order", shuffle)
    for name in "_FEW_ON_CPU", "_FEW_ON_GPU":
        monkeypatch.setattr(preparation, name, 0)
    (i, j, k), t = sp.symbols("i j k", integer=True), sp.IndexedBase("t")
    inner = sp.Sum(sp.cos(j * x + k) * t[j] / (1 + y**2 + k), (j, 0, k))
    outer = sp.Sum(sp.sin(inner) * sp.Abs(x - y), (k, 0, i))
    branches = [sp.Piecewise((sp.exp(x) * term, x < y), (sp.cos(y) - term, True)) for term in (outer, t[i])]
    exprs = [*branches, t[i + 1] - t[i + 2] * sp.sin(y), -outer, -x, y]
    table, xs, ys = rng.uniform(-1, 1, (3, 9)).astype(dtype)
    counts = np.arange(9, dtype=np.int16) % 6
    values = alkajit.lambdify([t, i, x, y], exprs, device=device)(table, counts, xs, ys)
    exact = sp.lambdify([t, i, x, y], exprs, "math")
    expected = [
        exact(table.tolist(), *point) for point in zip(*(a.tolist() for a in (counts, xs, ys)), strict=True)
    ]
    assert_allclose(values, np.transpose(expected), atol=100 * np.finfo(dtype).eps)
    assert len(shuffled) >= 3


def deviations(n):
    """Products, sums and multiply-adds of pairs of inputs, each of which is needed again after their mean."""
    p = sp.symbols(f"p:{n}", real=True)
    forms = itertools.cycle([lambda a, b: a * b, lambda a, b: a - b, lambda a, b: sp.Abs(a * b + p[0])])
    terms = [form(*pair) for form, pair in zip(forms, itertools.combinations(p[1:], 2), strict=False)]
    mean = sp.Add(*(sp.Mul(term, term, evaluate=False) for term in terms), evaluate=False) / len(terms)
    return p, [sp.Max(term, mean, evaluate=False) for term in terms], terms


def test_recomputing_frees_registers_only_where_they_are_short():
    p, exprs, terms = deviations(20)
    program = Formula(p, exprs).lower().program
    inputs = set(program.inputs)
    verify(short := recompute(program, inputs, [Offer(2, 40)]))
    assert short.max_live_values < 60 < len(terms) <= program.max_live_values
    assert len(short.nodes) > len(recompute(program, inputs, [Offer(2, 150)]).nodes) > len(program.nodes)
    assert recompute(program, inputs, [Offer(2, 200)]) is program


def test_recomputing_leaves_the_same_divisions_approximate():
    builder = Builder()
    quotients = [builder.apply(Op.DIV, builder.input(0), builder.input(n)) for n in range(1, 5)]
    total = product = builder.apply(Op.MUL, *quotients[:2])
    for _ in range(100):
        total = builder.apply(Op.MUL, total, quotients[2])
    outputs = [total, builder.apply(Op.SQRT, product), *(builder.apply(Op.EXP, at) for at in quotients)]
    program = Program(tuple(builder.nodes), tuple(outputs), 5, frozenset(), is_approximate=True)
    copied = recompute(program, set(range(5)), [Offer(1, 1)])
    assert Op.FMA in copied.by_op
    for one in program, copied:
        assert may_approximate(one).issuperset(one.positions(Op.DIV))


def test_recomputing_leaves_a_program_short_enough_to_spill(monkeypatch):
    p, exprs, _ = deviations(20)
    program = Formula(p, exprs).lower().program
    monkeypatch.setattr(recomputing, "MAX_NODES", len(program.nodes) + 1)
    assert recompute(program, set(program.inputs), [Offer(2, 40)]) is program


@pytest.mark.parametrize(("arch", "is_fast"), [("sm_80", True), ("sm_120", False)])
def test_a_gpu_recomputes_only_where_float64_is_fast(arch, is_fast):
    p, exprs, _ = deviations(26)
    report = alkajit.lambdify(p, exprs).explain(*np.ones((26, 8)), arch=arch)
    assert ("opaque" in report.ptx) == is_fast
    assert not is_fast or report.local_bytes < 64  # hundreds, if ptxas merged the copies


def test_copies_have_the_bits_of_their_originals(device, dtype, monkeypatch):
    """Each launch is also compared bit for bit with the interpreter's, which computes each value once."""
    copies = []

    def prepare(program, *_):
        copies.append(recompute(program, set(program.inputs), [Offer(2, 10)]))
        return copies[-1]

    monkeypatch.setitem(host._NOT_IN_LIBM, Op.OPAQUE, lambda constant, _: constant)
    monkeypatch.setattr(preparation, "prepare", prepare)
    monkeypatch.setattr(points, "prepare_for_gpu", prepare)
    p, exprs, terms = deviations(16)
    exprs = [sp.atan2(term, -exprs[0].args[1]) for term in terms]  # it shows the sign of a zero
    values = np.random.default_rng(0).choice([0.0, -0.0, 0.1, -0.7, 3, 1e-30], (16, 40)).astype(dtype)
    found = alkajit.lambdify(p, exprs, device=device, math="strict")(*values)
    assert_allclose(found, sp.lambdify(p, exprs, cse=True)(*values), rtol=1e-5, atol=1e-30)
    assert Op.OPAQUE in copies[-1].by_op
