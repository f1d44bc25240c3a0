"""Loops over tables: bounds checks made before the loop, unrolling, and points that share a loop."""

import math

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import alkajit
from alkajit.codegen.gpu.interleave import interleave, jammed_points
from alkajit.ir.verify import verify
from tests.support import x
from tests.support.programs import new_loop, run, traced

k, j, i, n, a, s = sp.symbols("k j i n a s", integer=True)
c, A = sp.IndexedBase("c"), sp.IndexedBase("A")
TABLE = np.random.default_rng(0).integers(1, 99, 40).astype(float)


def entry(index, table=TABLE):
    return table[index] if 0 <= index < len(table) else math.nan


@pytest.mark.parametrize(
    "indices", [(k, k + 1), (n - k, k - 2), (2 * k + 1,), (a + s * k,), (k * k,)], ids=str
)
def test_a_sum_is_nan_exactly_where_an_index_leaves_the_table(device, indices):
    f = alkajit.lambdify([c, a, n, s], sp.Sum(sum(c[at] for at in indices), (k, a, n)), device=device)
    at = sp.lambdify([k, a, n, s], indices)
    padded = np.pad(TABLE, 99, constant_values=1e6)[99:-99]  # so that a load outside it gives a number
    for first in -1, 0, 2, 8, 32, 33:
        for count in 0, 1, 7, 8, 9, 16, 19, 20, 32, 39, 40, 41:
            for step in (-1, 0, 3, 2**32, 2**40) if indices[0].has(s) else (0,):
                last = first + count - 1
                terms = (entry(index) for q in range(first, last + 1) for index in at(q, first, last, step))
                # The host checks scalars, but leaves arrays to the kernel.
                got = f(padded, *(np.full(3, float(value)) for value in (first, last, step)))
                assert_array_equal(got, np.full(3, sum(terms)), f"{first=} {count=} {step=}")


def test_each_point_has_its_own_bounds_and_row(device, dtype):
    rng = np.random.default_rng(1)
    matrix = rng.integers(0, 9, (5, 37)).astype(dtype)
    f = alkajit.lambdify([A, c, i, n], sp.Sum(A[i, k] * c[k], (k, 0, n - 1)), device=device, dtype=dtype)
    rows, counts = rng.integers(0, 5, 300).astype(dtype), rng.integers(0, 38, 300)
    rows[[3, 70, 299]], counts[[3, 70, 150, 299]] = (5, -1, 0.5), (20, 20, 38, 20)
    expected = [
        matrix[int(row), :count] @ TABLE[:count] if row in range(5) and count <= 37 else math.nan
        for row, count in zip(rows, counts, strict=True)
    ]
    for table in matrix, np.asfortranarray(matrix):
        assert_array_equal(f(table, TABLE.astype(dtype), rows, counts), expected)


@pytest.mark.parametrize("element", ["f8", "f4", "i2"])
def test_each_point_reads_along_its_own_row(device, element):
    f = alkajit.lambdify(
        [A, c, i, n], sp.Sum(A[i, k + 1] * c[k] + 2 * A[i, n - k], (k, 0, n - 1)), device=device
    )
    rng = np.random.default_rng(4)
    rows, weights = rng.integers(0, 50, 77), TABLE.astype(element)
    for width in 36, 37:
        matrix = rng.integers(0, 99, (50, width)).astype(element)
        expected = matrix[rows, 1:36] @ (TABLE[:35] + 2)
        assert_array_equal(f(matrix, weights, rows.astype("f4"), 35), expected)


def test_an_index_may_leave_the_table_where_its_term_is_not_taken(device):
    term = sp.Piecewise((c[k - 1], k > 0), (0, True)) + sp.Piecewise((c[k + 20], k < x), (1, True))
    f = alkajit.lambdify([x, c, n], sp.Sum(term, (k, 0, n - 1)), device=device)
    expected = [TABLE[:31].sum() + sum(entry(q + 20) if q < p else 1 for q in range(32)) for p in range(24)]
    assert_array_equal(f(np.arange(24.0), TABLE, 32), expected)


def test_a_triangular_nest(device):
    matrix = np.random.default_rng(2).integers(0, 9, (30, 30)).astype(float)
    f = alkajit.lambdify(
        [x, A, c, n], sp.Sum(A[k, j] * c[k - j] * (x + j), (j, 0, k), (k, 0, n - 1)), device=device
    )
    terms = [(matrix[p, q] * TABLE[p - q], q) for p in range(30) for q in range(p + 1)]
    xs = np.arange(5.0)
    assert_array_equal(f(xs, matrix, TABLE, 30), sum(weight * (xs + q) for weight, q in terms))


def _nest(x, y):
    """Loops that points can share, with a slot that is the same for all, and loops that they cannot."""
    outer = new_loop(x)
    total, power = outer.carry(x), outer.carry(1)
    inner, rare, halving = new_loop(x), new_loop(x), new_loop(x)
    (shared,) = inner.finish(3, [inner.carry(total) + x * power])
    (private,) = rare.finish(2, [rare.carry(shared) * 2 + power])
    rest = halving.carry(x)
    (halved,) = halving.finish(50, [rest * 0.5], condition=rest > 3)
    return [*outer.finish(4, [(shared > 50).choose(private, shared), power * y]), halved]


def test_interleaved_points_compute_what_each_would_alone():
    program, xs = traced(_nest), np.arange(36.0).reshape(3, 12)
    jammed = interleave(program, {0}, 3)
    verify(jammed)
    assert len(jammed.counters) == 2 + 2 * 3
    got = run(jammed, *xs, 3.0, 0.0, 0.0, math="strict")
    for point, values in enumerate(xs):
        assert_array_equal(got[point::3], run(program, values, 3.0, math="strict"))
    assert jammed_points(program, {0}) == 1  # they would share too little


@pytest.mark.parametrize("shape", [(5,), (600_001,), (601, 1001), (200_001, 3)])
def test_many_points_share_a_table(device, dtype, shape):
    f = alkajit.lambdify([x, c, n], sp.Sum(c[k] * abs(x - k), (k, 0, n - 1)), device=device)
    values = np.random.default_rng(3).integers(0, 50, (*shape[:-1], shape[-1] + 1))[..., 1:]
    by_value = abs(np.arange(50)[:, None] - np.arange(19)) @ TABLE[:19]
    xs, table = (
        values.astype(dtype) if len(shape) == 1 else np.asfortranarray(values, dtype),
        TABLE.astype(dtype),
    )
    assert_array_equal(f(xs, table, 19), by_value[values])
    assert f.sum(xs, table, 19) == pytest.approx(by_value[values].sum(), rel=1e-6)
    np.testing.assert_allclose(f.sum(xs, table, 19, axis=0), by_value[values].sum(axis=0), 1e-6)
    assert_array_equal(f.argmax(xs, table, 19, axis=-1), by_value[values].argmax(axis=-1))
    assert "Points in each thread: 1" not in str(f.explain(xs, table, 19))
