"""Reductions over a broadcast of targets against sources, which have kernels of their own."""

import math

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from alkajit.codegen.abi import ReductionStrategy
from alkajit.runtime.cpu import partition as cpu_partition
from alkajit.runtime.cuda import partition as gpu_partition
from tests.support import x, y, z
from tests.support.libraries import each, read
from tests.support.reductions import apply, assert_reduced, check_mixed, device_of, each_name, reduce, sample

each_target = each("numpy", "alkajit")

# Each is the shape of the targets, that of the sources, and the reduced axes.
LAYOUTS = {
    "rows": ((301, 1), (1, 1103), 1),
    "columns": ((1, 301), (1103, 1), 0),
    "few sources": ((20_011, 1), (7,), 1),
    "two sources": ((3001, 1), (2,), 1),
    "few targets": ((29, 1), (100_003,), 1),
    "batches": ((3, 70, 1), (3, 1, 517), 2),
    "batches last": ((1, 211, 3), (130, 1, 3), 0),
    "batches around": ((2, 61, 3, 1), (2, 1, 3, 90), 3),
    "two reduced axes": ((1, 150, 1), (5, 1, 131), (0, 2)),
}


@pytest.fixture(autouse=True)
def _pairs_at_any_size(monkeypatch):
    """Let small arrays take the all-pairs kernels, and fail if a test took none."""
    chosen = []
    for module in (cpu_partition, gpu_partition):

        def choose(*arguments, choose=module.choose_strategy):
            chosen.append(choose(*arguments))
            return chosen[-1]

        monkeypatch.setattr(module, "_MIN_PAIRS", 0)
        monkeypatch.setattr(module, "choose_strategy", choose)
    yield
    assert ReductionStrategy.ALL_PAIRS in chosen


@each_target
@each_name
def test_every_reduction_of_pairs_equals_numpys(library, name):
    check_mixed(library, name, sample((203, 1), "float32"), sample(1061, "float32", 1), 1)


@each_target
@pytest.mark.parametrize(("name", "dtype"), [("sum", "float64"), ("argmin", "float32")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pairs_may_have_any_axes_and_sizes(library, layout, name, dtype):
    targets, sources, axis = LAYOUTS[layout]
    sources = sample((*sources[:-1], sources[-1] + 1), dtype, 1)[..., 1:]  # so that its axes do not merge
    check_mixed(library, name, sample(targets, dtype), sources, axis)


@each_target
@pytest.mark.parametrize("name", ["mean", "norm", "min"])
def test_a_total_over_all_pairs_merges_the_rows_of_each_batch(library, name):
    check_mixed(library, name, sample((131, 1), "float32"), sample(9001, "float32", 1), None)
    check_mixed(library, name, sample((1, 3, 77), "float32"), sample((601, 3, 1), "float32", 1), (0, 2))


@each_target
@pytest.mark.parametrize("name", ["sum", "max"])
def test_complex_pairs_are_reduced(library, name):
    a, b = sample((2, 75, 2, 1)), sample((2, 2, 333), seed=1)
    a, b = a[0] + 1j * a[1], b[0] + 1j * b[1]
    assert_reduced(reduce(library, x - y, name, a, b, axis=2), name, a - b, 2)


@each_target
@pytest.mark.parametrize("name", ["min", "argmin", "argmax"])
def test_the_first_tie_or_nan_wins_among_pairs(library, name):
    targets = np.array([1, -1, 0, math.inf, -math.inf, math.nan] * 11)[:, None]
    ties = np.random.default_rng(0).integers(1, 4, 9001).astype(float)
    with_nans, late = ties.copy(), np.ones(9001)
    with_nans[[4001, 4002, 4100, 9000]] = math.nan
    late[-1] = 2
    for sources in (ties, with_nans, late):
        with np.errstate(invalid="ignore"):
            assert_reduced(reduce(library, x * y, name, targets, sources, axis=1), name, targets * sources, 1)


@each_target
def test_a_long_sum_of_pairs_keeps_its_digits(library):
    targets, sources = np.arange(1, 33, dtype="float32")[:, None], np.full(2_000_003, 0.1, "float32")
    got = read(reduce(library, x / y, "sum", targets, sources, axis=1))
    assert_allclose(got, (targets[:, 0] / sources[0]).astype(float) * sources.size, rtol=3 * 2**-23)


@each("alkajit")
@pytest.mark.parametrize("order", "CF")
def test_an_operand_may_move_along_both_sides(library, order, monkeypatch):
    monkeypatch.setattr(gpu_partition, "_LOAD_COST", 0)
    a, b, both = sample((301, 1)), sample(1103, seed=1), np.asarray(sample((301, 1103), seed=2), order=order)
    for name in ("max", "argmin"):
        assert_reduced(
            reduce(library, sp.Max(x, y) * z, name, a, b, both, axis=1), name, np.maximum(a, b) * both, 1
        )


@each_target
def test_work_on_one_side_and_on_scalars_gives_the_values_of_a_call(library):
    """The sources are integers that index a table, and the targets are records."""
    table, k = sp.IndexedBase("table"), sp.Symbol("k", integer=True)
    expr = sp.Piecewise((z / (1 + x**2) - y, y > 0), (sp.sin(x * k), True)) + table[k] / (k + z)
    f = alkajit.lambdify([x, y, z, k, table], expr, math="strict", device=device_of(library))
    records, indices = sample((121, 3), "float32"), np.random.default_rng(0).integers(0, 5, 601)
    values = records[:, :1], records[:, 2:], 0.3, indices.astype("int16"), sample(5, "float32")
    assert_array_equal(read(apply(library, f, "max", *values, axis=1)), read(f(*values)).max(1))


@each_target
def test_fast_math_keeps_the_rounding_of_one_sides_work_under_a_floor(library):
    f = alkajit.lambdify([x, y, z], sp.floor(x / z + y), math="fast", device=device_of(library))
    divisors = np.arange(1, 1001, dtype="float32")[:, None]
    got = apply(library, f, "sum", 3 * divisors, np.zeros(9, "float32"), divisors, axis=1)
    assert_array_equal(read(got), 27)


@each_target
def test_forces_and_their_gradients_by_either_side(library):
    p, q = sp.symbols("p:3", real=True), sp.symbols("q:3", real=True)
    potential = z / sp.sqrt(sum((a - b) ** 2 for a, b in zip(p, q, strict=True)) + sp.Rational(1, 100))
    f = alkajit.lambdify([p, q, z], [potential, *map(potential.diff, p)], device=device_of(library))
    rng = np.random.default_rng(0)
    targets, sources, weights = rng.random((3, 130, 1)), rng.random((3, 1, 270)), rng.random(270)
    squares = ((targets - sources) ** 2).sum(0) + 0.01
    terms = np.stack([weights / np.sqrt(squares), *(weights * (sources - targets) / squares**1.5)])
    for axis in (0, 1):
        got = [read(one) for one in apply(library, f, "sum", targets, sources, weights, axis=axis)]
        assert (abs(got - terms.sum(axis + 1)) <= 4e-15 * abs(terms).sum(axis + 1)).all()
