"""Long kernels, which are partitioned into functions that compile separately."""

import itertools
import math
import random
import re

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen import partition, rerolling
from alkajit.codegen.llvm import crossing, marks, parts
from alkajit.codegen.ptx import calls, ptxas
from alkajit.optimize import reroll
from tests.support import x, y
from tests.support.expressions import add, iterate, mul

k, j, n = sp.symbols("k j n", integer=True)
PART = 100


@pytest.fixture
def kernels(monkeypatch):
    """Cut kernels into short parts, one in each module. Return a list that gets each kernel's modules."""
    found, modules = [], parts.KernelWriter.modules
    for limits in parts.ON_CPU, parts.ON_GPU:
        for name, length in ("whole", PART), ("part", PART), ("module", 0):
            monkeypatch.setattr(limits, name, length)
    monkeypatch.setattr(reroll, "_MIN_RUN", math.inf)
    monkeypatch.setattr(rerolling, "FIRST_LEVEL", math.inf)
    monkeypatch.setattr(
        parts.KernelWriter, "modules", lambda self: found.append([*modules(self)]) or found[-1]
    )
    return found


def test_the_cuts_are_the_cheapest_that_keep_the_pieces_short():
    rng = random.Random(0)
    for _ in range(200):
        lengths, costs = ([rng.randrange(9) for _ in range(8)] for _ in "ab")
        longest = rng.randrange(5, 25)
        allowed = {
            bounds: sum(costs[cut - 1] for cut in cuts)
            for count in range(8)
            for cuts in itertools.combinations(range(1, 8), count)
            if all(
                stop == start + 1 or sum(lengths[start:stop]) <= longest
                for bounds in [(0, *cuts, 8)]
                for start, stop in itertools.pairwise(bounds)
            )
            for bounds in [(0, *cuts, 8)]
        }
        assert allowed[tuple(partition.cheapest_cuts(lengths, costs, longest))] == min(allowed.values())


def test_cuts_fall_where_one_value_is_live(kernels, monkeypatch):
    monkeypatch.setattr(partition, "_COST_OF_CUT", 0)

    def stage(v):
        """Six values are live in the middle."""
        terms = [add(v, number) for number in range(1, 7)]
        return add(mul(*terms), mul(*(add(term, v) for term in terms)))

    alkajit.compile_cuda(iterate(stage, x, 30), [x], arch="sm_80", math="strict")
    *modules, _ = kernels[0]
    assert len(modules) > 1
    assert [len(re.findall("insertvalue.*, double %", module)) for module in modules] == [1] * (
        len(modules) - 1
    ) + [0]


def _polynomial(v, length=150, seed=0):
    rng = random.Random(seed)
    if isinstance(v, sp.Expr):
        return iterate(lambda p: add(mul(p, v), rng.random()), v, length)
    return iterate(lambda p: p * v + rng.random(), v, length)


_TABLE, _ARRAYS = sp.IndexedBase("table"), sp.symbols("p:300")
_PIECES = [(_polynomial(x, 14, piece), sp.Lt(x, piece / 25, evaluate=False)) for piece in range(1, 26)]
_XS, _ENTRIES = np.linspace(0.01, 0.99, 37), np.arange(200.0) ** 2
_LONG = {  # the arguments and the expression, and their values
    "a loop's body": lambda: (
        {x: _XS, n: 3},
        sp.Sum(_polynomial(x / k), (k, 1, n)),
        sum(_polynomial(_XS / count) for count in (1, 2, 3)),
    ),
    "an arm": lambda: (
        {x: _XS},
        sp.Piecewise((_polynomial(x), x < 0.5), (x, True), evaluate=False),
        np.where(_XS < 0.5, _polynomial(_XS), _XS),
    ),
    "a chain of pieces": lambda: (
        {x: _XS},
        sp.Piecewise(*_PIECES, evaluate=False),
        [_polynomial(value, 14, int(25 * value) + 1) for value in _XS.tolist()],
    ),
    "inputs": lambda: (
        {p: _XS + number for number, p in enumerate(_ARRAYS)},
        add(*_ARRAYS),
        300 * _XS + 44850,
    ),
    "outputs": lambda: ({x: _XS}, [add(x, term) for term in range(60)], _XS + np.arange(60)[:, None]),
    "equal outputs": lambda: ({x: _XS}, [x**2] * 120, [_XS**2] * 120),
    "outputs of a scalar": lambda: ({x: _XS, y: 2.0}, sp.Array([x, *[y] * 120]), [_XS, *[_XS * 0 + 2] * 120]),
    "look-ups": lambda: (
        {_TABLE: _ENTRIES, n: np.arange(37)},
        add(*(_TABLE[n + shift] for shift in range(130))),
        [_ENTRIES[start : start + 130].sum() for start in range(37)],
    ),
}


@pytest.mark.compiled_only
@pytest.mark.parametrize("shape", _LONG)
def test_no_function_holds_most_of_a_long_kernel(shape, device, kernels):
    values, expr, expected = _LONG[shape]()
    got = alkajit.lambdify(list(values), expr, device=device, math="strict")(*values.values())
    np.testing.assert_allclose(got, expected, rtol=1e-13)
    lengths = [module.count("\n") for module in max(kernels, key=len)]
    assert max(lengths) < 0.55 * sum(lengths)


@pytest.mark.compiled_only
def test_parts_wait_at_barriers_though_some_threads_have_no_point(device, kernels):
    xs = np.arange(333, dtype=np.float32)
    got = alkajit.lambdify(x, [add(x, term) for term in range(30)], device=device)(xs)
    assert np.array_equal(got, xs + np.arange(30)[:, None])
    assert len(kernels[-1]) > 2


def test_the_flat_kernel_loads_many_inputs_in_parts(kernels, assemble):
    ptx = alkajit.compile_cuda(add(*_ARRAYS), _ARRAYS, arch="sm_80").ptx
    assert max(module.count("load double, ptr addrspace(1)") for module in kernels[0]) < 50
    assert ".extern" not in ptx
    assemble(ptx, "sm_80")


def test_explain_counts_the_registers_of_the_parts(kernels, assemble):
    terms = [add(x, number) for number in range(1, 21)]
    expr = _polynomial(mul(*(add(add(*terms), term) for term in terms)))
    report = alkajit.lambdify(x, expr, math="strict").explain(np.ones(9), arch="sm_80")
    assert 40 < report.registers <= 255
    assert report.local_bytes < 1000


@pytest.mark.compiled_only
def test_more_values_cross_than_the_registers_can_pass(device, dtype, kernels, monkeypatch):
    monkeypatch.setattr(parts.ON_GPU, "part", 400)
    terms, xs = [add(x, number) for number in range(1, 200)], np.arange(37, dtype=dtype)
    total = add(*terms)
    expr = add(*(sp.Abs(add(total, mul(-200, term)), evaluate=False) for term in terms))
    columns = xs + np.arange(1, 200)[:, None]
    got = alkajit.lambdify(x, expr, device=device, math="strict")(xs)
    assert np.array_equal(got, abs(columns.sum(axis=0) - 200 * columns).sum(axis=0))


@pytest.mark.compiled_only
def test_many_crossing_values_take_little_of_a_cpus_stack(kernels):
    terms, xs = [add(x, number) for number in range(1, 600)], np.arange(37.0)
    total = add(*terms)
    expr = add(*(sp.Abs(add(total, mul(-600, term)), evaluate=False) for term in terms))
    columns = xs + np.arange(1, 600)[:, None]
    got = alkajit.lambdify(x, expr, device="cpu", math="strict")(xs)
    assert np.array_equal(got, abs(columns.sum(axis=0) - 600 * columns).sum(axis=0))
    entry = max(kernels, key=len)[-1]
    assert sum(map(int, re.findall(r"alloca \[(\d+)", entry))) < 1000
    assert entry.count("call ptr @malloc") == entry.count("call void @free") == 1


def test_equal_parts_are_compiled_once(kernels):
    alkajit.compile_cuda(iterate(lambda v: add(mul(v, v), -1), x, 1000), [x], arch="sm_80", math="strict")
    assert kernels[0][-1].count(" @part") > 3 * len(kernels[0])


def test_an_edit_leaves_most_parts_as_they_were(kernels, monkeypatch):
    monkeypatch.setattr(parts.ON_GPU, "part", 400)
    for middle in (lambda v: v), (lambda v: iterate(lambda p: mul(p, x), v, 7)):
        rng = random.Random(0)

        def step(p, rng=rng):
            return add(mul(p, x), rng.random())

        expr = iterate(step, middle(iterate(step, x, 1000)), 1000)
        alkajit.compile_cuda(expr, [x], arch="sm_80", math="strict")
    before, after = kernels
    assert len(after) > 10
    assert len(set(after) - set(before)) <= 4  # with the entry


@pytest.mark.compiled_only
def test_parts_read_scalars_from_the_arguments(kernels):
    scalars = sp.symbols("c:40")
    expr = iterate(lambda v: add(*(mul(c, add(v, number)) for number, c in enumerate(scalars))), x, 3)
    assert alkajit.lambdify([x, *scalars], expr, math="strict").explain(np.ones(9), *[0.5] * 40).ptx
    assert "store double" not in "".join(re.findall(".*kernel parameter.*\n.*\n.*", "".join(kernels[0])))


def _nested():
    term = sp.Piecewise((sp.sin(j * x) / (j + y), j > x), (sp.sqrt(x + k), True)) * sp.cos(x)
    return [sp.exp(x) * sp.Sum(term, (j, 0, k), (k, 1, n)), sp.Product(1 + sp.I * x / k, (k, 1, n)), x > y]


def test_a_kernel_may_be_outlined_anywhere(device, dtype, outline_everything):
    xs, counts = np.linspace(0.1, 4, 35).astype(dtype), np.arange(35) % 6
    total, product, above = alkajit.lambdify([x, y, n], _nested(), device=device, dtype=dtype)(
        xs, 2.0, counts
    )
    for p, count, *got in zip(xs.tolist(), counts, total, product, strict=True):
        pairs = [(a, b) for a in range(1, count + 1) for b in range(a + 1)]
        inner = sum(math.sin(b * p) / (b + 2) if b > p else math.sqrt(p + a) for a, b in pairs)
        expected = [math.exp(p) * math.cos(p) * inner, math.prod(1 + 1j * p / a for a in range(1, count + 1))]
        assert got == pytest.approx(expected, rel=100 * float(np.finfo(dtype).eps))
    assert np.array_equal(above, xs > 2)


def test_an_outlined_kernel_assembles(dtype, outline_everything, assemble):
    ptx = alkajit.compile_cuda(_nested()[::2], [x, y, n], arch="sm_75", dtype=dtype).ptx
    assert ptx.count(".func") > 10
    assemble(ptx, "sm_75")


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90"])
def test_outlined_functions_read_the_argument_buffer_in_place(arch, outline_everything, assemble):
    report = alkajit.lambdify([x, y], sp.sqrt(x) / y).explain(np.ones(9), 2.0, arch=arch)
    assemble(report.ptx, arch)
    assert "cvta.param" in report.ptx  # rather than a copy


def test_too_many_live_values_are_refused(device, outline_everything, monkeypatch):
    monkeypatch.setattr(crossing, "_MAX_SLOTS", 30)
    monkeypatch.setattr(parts.ON_GPU, "passed_bytes", 0)
    terms = [sp.sin(x + term) for term in range(40)]
    assert alkajit.lambdify(x, add(*terms), device=device)(0) == pytest.approx(sum(map(math.sin, range(40))))
    product = mul(*(add(add(*terms), term) for term in terms))  # which no order helps
    with pytest.raises(alkajit.UnsupportedError, match="values at once, and the limit is 30"):
        alkajit.lambdify(x, product, device=device, math="strict")(np.zeros(2))


@pytest.mark.parametrize(
    ("arch", "cuda"), [("sm_75", 13000), ("sm_80", 12020), ("sm_86", 12030), ("sm_120", 13000)]
)
def test_calls_use_only_what_the_assembler_has(arch, cuda, dtype, outline_everything, assemble):
    ptx = alkajit.lambdify([x, y], sp.sqrt(x) / y).explain(np.ones(9, dtype), 2.0, arch=arch).ptx
    tuned = calls.tuned(ptx, cuda)
    assert (marks.ARGUMENT_MARK in tuned) == (cuda < 12030) == ("ld.param::entry" not in tuned)
    assert tuned.count(".abi_preserve") == len(re.findall(r"\.func.* part_", ptx)) * (arch == "sm_120")
    assert ".abi_preserve" not in ptx
    assert bool(re.search(r"\) part_", ptx)) == (arch != "sm_75")  # which returns no values in registers
    assemble(ptx, arch)
    assert ptxas.assembler(int(arch[3:])).part(ptx)
