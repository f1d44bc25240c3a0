"""Look-ups outside loops, on index grids and on any other indices, against Python's integers."""

import math

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import alkajit

U = sp.IndexedBase("U")
WHOLE, PLAIN = sp.symbols("i j n", integer=True), sp.symbols("i j n")
ROWS, COLUMNS = 5, 101


def table(dtype="float64", shape=(ROWS, COLUMNS)):
    """Distinct entries, amid other numbers, so that a load outside the table does not give NaN."""
    entries = np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)
    return np.pad(entries, 3, constant_values=0)[(slice(3, -3),) * len(shape)]


def looked_up(symbols, look_ups, u, *values):
    """Evaluate look-ups point by point, on Python's numbers."""
    names = {"Min": min, "Max": max, "Mod": lambda a, b: a % b}
    indices = sp.lambdify(symbols, [one.indices for one in look_ups], [names, "math"])

    def entry(at):
        is_inside = all(0 <= k < extent and k == int(k) for k, extent in zip(at, u.shape, strict=True))
        return float(u[tuple(map(int, at))]) if is_inside else math.nan

    grids = np.broadcast_arrays(*(np.asarray(value).astype(object) for value in values))
    points = [list(map(entry, indices(*point))) for point in zip(*(grid.flat for grid in grids), strict=True)]
    return np.transpose(points).reshape(-1, *grids[0].shape)


def checker(device, symbols, look_ups, **options):
    f = alkajit.lambdify([U, *symbols], look_ups, device=device, **options)

    def check(u, *values):
        got = np.broadcast_arrays(*f(u, *values))
        assert_array_equal(got, looked_up(symbols, look_ups, u, *values))

    return check


def stencil(i, j, n):
    wrapped = [U[i, sp.Mod(j + d, n)] for d in (-1, 6)] + [U[sp.Mod(i - 1, ROWS), sp.Mod(j - 1, COLUMNS)]]
    return [U[i, j], U[i + 1, j - 2], *wrapped, U[sp.Max(i - 1, 0), sp.Max(0, sp.Min(j + 2, n - 1))]]


@pytest.mark.parametrize("symbols", [WHOLE, PLAIN], ids=["integer", "plain"])
@pytest.mark.parametrize("is_open", [True, False], ids=["open", "full"])
def test_a_stencil_wraps_clamps_and_gives_nan_outside_the_table(device, dtype, symbols, is_open):
    check, rng = checker(device, symbols, stencil(*symbols), dtype=dtype), np.random.default_rng(0)
    with_gap = np.delete(np.arange(COLUMNS + 1), 40)
    for columns in (
        np.arange(COLUMNS),
        np.arange(-110, 215),
        with_gap,
        rng.integers(-9, 110, 70),
        np.arange(98, 103),
    ):
        grids = np.meshgrid(np.arange(-1, ROWS + 1), columns, indexing="ij", sparse=is_open)
        for period in COLUMNS, 33, 1, -7:
            check(table(dtype), *grids, period)


@pytest.mark.parametrize("kind", ["int8", "uint8", "int32", "uint64", "float32", "float64"])
def test_grids_of_any_dtype(device, kind):
    i, j, n = WHOLE
    columns = np.arange(100, 200).astype(kind) if "8" in kind else np.arange(100, dtype=kind)  # int8 wraps
    look_ups = [U[i, sp.Mod(j + 1, n)], U[i, j - 100], U[i, j + 1]]
    checker(device, WHOLE, look_ups)(table(), np.arange(ROWS, dtype=kind)[:, None], columns, COLUMNS)


@pytest.mark.parametrize("symbols", [WHOLE, PLAIN], ids=["integer", "plain"])
def test_floats_that_are_no_integers_give_nan(device, dtype, symbols):
    i, j, _ = symbols
    check, rows = (
        checker(device, symbols[:2], [U[i, j], U[i, j + 1]]),
        np.array([[0], [1.5], [np.nan]], dtype),
    )
    spoilt = np.arange(COLUMNS, dtype=dtype)
    spoilt[[0, 40, 41, 100]] = np.nan, 40.5, np.inf, 2.0**70
    for columns in spoilt, np.arange(COLUMNS, dtype=dtype) + 0.5:
        check(table(dtype), rows, columns)


def test_tables_of_any_layout_and_dtype(device):
    i, j, n = WHOLE
    check = checker(device, WHOLE, [U[i + 1, j], U[i, sp.Mod(j + 1, n)]], dtype="float64")
    wide = table(shape=(ROWS, 2 * COLUMNS))
    for u in (
        wide[::-1, ::2],
        wide[:, :COLUMNS:-1],
        table(shape=(COLUMNS, ROWS)).T,
        table("int16"),
        wide[:, :0],
    ):
        check(u, *np.ogrid[:ROWS, :COLUMNS], COLUMNS)
    check(table(shape=(COLUMNS, 70)).T, *np.meshgrid(np.arange(70), np.arange(3)), 3)


def test_tables_of_different_sizes_share_their_indices(device):
    (i, j, n), V = WHOLE, sp.IndexedBase("V")
    indices = [(i, j + 1), (i - 1, sp.Mod(j - 1, n))]
    f = alkajit.lambdify([U, V, *WHOLE], [base[at] for base in (U, V) for at in indices], device=device)
    tables, values = [table(), table("float32", (3, 60))], (*np.ogrid[:ROWS, :COLUMNS], 70)
    expected = [looked_up(WHOLE, [U[at] for at in indices], u, *values) for u in tables]
    assert_array_equal(f(*tables, *values), np.concatenate(expected))


def test_one_and_three_axes_and_flattened_indices(device):
    i, j, n = PLAIN
    flat = [U[(i + 1) * n + j], U[i * n + sp.Mod(j - 1, n)], U[n - j], U[2 * j + i], U[i + j]]
    checker(device, PLAIN, flat)(table(shape=(ROWS * COLUMNS,)), *np.ogrid[:ROWS, :COLUMNS], COLUMNS)
    cube = [U[n, i - 1, j], U[sp.Mod(n + 1, 3), i, j + 1], U[n, i, i], U[j, i, n]]
    k, rows, columns = np.ogrid[:3, :ROWS, :COLUMNS]
    checker(device, PLAIN, cube)(table(shape=(3, ROWS, COLUMNS)), rows, columns, k)


def test_large_integers_neither_wrap_around_nor_lose_digits(device):
    i, j, n = PLAIN
    look_ups = [
        U[j - i],
        U[i + j],
        U[sp.Mod(j, n)],
        U[sp.Min(j, n)],
        U[i * j],
        U[sp.Mod(i * j, n)],
        U[9 * j - 9 * i],
    ]
    check = checker(device, PLAIN, look_ups)
    for start in 2**31 - 20, 2**32, 2**53 - 20, 2**62, 2**63 - 50, 1 - 2**63:
        for period in 97, np.int64(2**62 + 1):
            check(table(shape=(COLUMNS,)), np.array([[start], [-start], [4]]), start + np.arange(40), period)


def test_an_index_may_overflow_on_the_way(device):
    i, j, n = PLAIN
    clamped = [sp.Max(0, sp.Min(index, n - 1)) for index in (j, j + 1, i - j, i * j + 3)]
    wrapped = [sp.Mod(j + 1, n), sp.Mod(i + j, n), sp.Mod(i - j, 64), -sp.Mod(i + j, -n)]
    check = checker(device, PLAIN, [U[index] for index in (*clamped, *wrapped, j - i, 2 * i + j)])
    ends = [-(2**63), 1 - 2**63, -(2**62), -3, 0, 2**62, 2**62 + 5, 2**63 - 2, 2**63 - 1]
    values = np.r_[ends, np.random.default_rng(0).integers(-(2**63), 2**63, 12)]
    check(table(shape=(COLUMNS,)), values[:, None], values, 97)


def test_huge_integers_cancel_in_a_loop(device):
    j, (k, start), huge = PLAIN[1], sp.symbols("k start", integer=True), 17 * 10**17
    sums = [sp.Sum(U[j + k - offset], (k, 0, 40)) for offset in (huge, start)]
    got = alkajit.lambdify([U, j, start], sums, device=device)(
        table(shape=(COLUMNS,)), huge + np.arange(9), huge
    )
    assert_array_equal(got, [41 * (21 + np.arange(9))] * 2)


def test_a_derivative_goes_to_the_entry_that_was_read(device, dtype):
    (i, j, _), W = WHOLE, sp.IndexedBase("W", shape=(7,))
    f = alkajit.lambdify([W, i, j], W[sp.Mod(i * j + 3, 7)], device=device).value_and_grad(W)
    large = int(2 ** (np.finfo(dtype).nmant / 2 + 2)) + np.arange(40)  # floats round their squares
    _, gradient = f(np.ones(7, dtype), *[large.astype(dtype)] * 2)
    assert_array_equal(gradient, np.arange(7)[:, None] == (large**2 + 3) % 7)


def test_a_remainder_by_zero_gives_nan(device):
    _, j, n = WHOLE
    f = alkajit.lambdify([U, j, n], U[sp.Mod(j, n)], device=device)
    got = f(table(shape=(9,)), np.arange(40), np.array([[0], [-1]]))
    assert_array_equal(got, [[math.nan] * 40, [1] * 40])


def test_look_ups_under_boundary_conditions_and_in_a_reduction(device, dtype):
    i, j, n = WHOLE
    left = sp.Piecewise((sp.sqrt(U[i, j - 1] * U[i - 1, j]), (j > 0) & (i > 0)), (U[i, j], True))
    f = alkajit.lambdify(
        [U, i, j, n], sp.Piecewise((U[i, j + 1], j < n - 1), (0, True)) + left, device=device
    )
    roots = table(dtype)
    u, expected = roots**2, roots.astype(float) ** 2
    expected[1:, 1:] = roots[1:, :-1] * roots[:-1, 1:]
    expected[:, :-1] += u[:, 1:]
    values = u, *np.indices(u.shape, dtype, sparse=True), COLUMNS
    np.testing.assert_allclose(f(*values), expected, rtol=1e-6)
    for axis in 0, 1:
        np.testing.assert_allclose(f.sum(*values, axis=axis), expected.sum(axis), rtol=1e-6)


@pytest.mark.parametrize("symbols", [WHOLE, PLAIN], ids=["integer", "plain"])
def test_a_stencil_that_is_a_loop(device, symbols):
    (i, j, n), k = symbols, sp.Symbol("k", integer=True)
    f = alkajit.lambdify([U, *symbols], sp.Sum(U[i, j - k], (k, 0, n - 1)), device=device)
    rows, terms = np.arange(ROWS)[:, None], [U[i, j - shift] for shift in range(11)]
    for columns in np.arange(10, COLUMNS), np.arange(-3, 110), np.r_[10:50, 51:90], np.arange(20, 60) + 0.5:
        values = table(), rows, columns, len(terms)
        assert_array_equal(f(*values), looked_up(symbols, terms, *values).sum(0))


@pytest.mark.gpu
@pytest.mark.huge
def test_a_table_whose_offsets_need_64_bits():
    cupy = pytest.importorskip("cupy")
    i, j, _ = WHOLE
    u = cupy.zeros((2**16 + 1, 2**16), "uint8")
    u[-1, -2:] = cupy.array([3, 4])
    f = alkajit.lambdify([U, i, j], U[i, j + 1])
    assert_array_equal(f(u, 2**16, 2**16 - cupy.arange(4)).get(), [math.nan, math.nan, 4, 3])


def test_a_large_stencil_spans_batches_in_an_outlined_kernel(device, outline_everything):
    i, j, n = WHOLE
    look_ups = [U[sp.Mod(i + a, ROWS), sp.Mod(j + b, n)] for a in range(-2, 3) for b in range(-3, 4)]
    values = table(), np.arange(ROWS)[:, None], np.r_[:COLUMNS, -400:400:21], COLUMNS
    got = alkajit.lambdify([U, *WHOLE], sum(look_ups), device=device)(*values)
    assert_array_equal(got, looked_up(WHOLE, look_ups, *values).sum(0))


def test_the_rare_path_of_a_stencil_takes_few_registers():
    f = alkajit.lambdify([U, *WHOLE], sum(stencil(*WHOLE)))
    report = f.explain(table(), *np.ogrid[:ROWS, :COLUMNS], COLUMNS, arch="sm_90")
    assert (report.registers or 0) <= 80
    assert report.bound != "registers"  # its local memory holds no spills
