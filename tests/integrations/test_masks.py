"""Masked arrays, against numpy.ma's own arithmetic and reductions."""

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import WithUnits, x, y
from tests.support.reductions import REDUCTIONS, reduced_by_numpy

k, n = sp.symbols("k n", integer=True)
A = sp.IndexedBase("A")


def assert_same(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(expected))
    np.testing.assert_allclose(np.ma.filled(got, 0), np.ma.filled(expected, 0), rtol=1e-6)


def test_masks_join_and_broadcast(device, dtype):
    a = np.ma.array([1, 2, 3], dtype, mask=[0, 1, 0], fill_value=-7, hard_mask=True)
    b = np.ma.array([[4], [5]], dtype, mask=[[1], [0]], fill_value=-8)
    f = alkajit.lambdify([x, y], [x * y, x > y, sp.Matrix([x + y, 1])], device=device)
    product, above, matrix = f(a, b)
    assert_same(product, a * b)
    assert_same(above, a > b)
    assert_same(matrix, np.ma.stack([a + b, (a + b) * 0 + 1])[:, None].astype(dtype))
    assert product.fill_value == (a * b).fill_value == -7
    assert product.hardmask
    product[1, 0] = np.ma.masked
    assert not above.mask[1, 0]
    assert not a.mask[0]


def test_a_default_fill_value_is_that_of_the_result():
    f = alkajit.lambdify(x, sp.sqrt(x))
    assert f(np.ma.array([1, 4], mask=[0, 1])).fill_value == 1e20
    assert f(np.ma.array([1, 4], mask=[0, 1], fill_value=3)).fill_value == 3


def test_scalars_and_groups():
    f = alkajit.lambdify([(x, y)], x * y)
    assert f([np.ma.masked, 2.0]) is np.ma.masked
    assert f(np.ma.array([2.0, 3.0], mask=[0, 1])) is np.ma.masked
    assert repr(f(np.ma.array([2, 3], np.float32))) == repr(np.float32(6))
    assert f([np.ma.masked, np.ones(2)]).mask.tolist() == [True, True]
    assert f(np.ma.array([[1, 2], [3, 4]], mask=[[0, 0], [1, 0]])).tolist() == [None, 8]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_skip_masked_points(device, name):
    rng = np.random.default_rng(1)
    data, mask = rng.integers(-2, 3, (4, 6)).astype(float), rng.random((4, 6)) < 0.4
    mask[2], data[0, ~mask[0]], data[1, ~mask[1]] = True, np.inf, -np.inf
    mask[:2, 0], data[mask] = True, np.nan
    f = alkajit.lambdify([x, y], [x * y, x > 0], device=device)
    got = getattr(f, name)(np.ma.array(data, mask=mask), 1.0, axis=1)
    for result, values in zip(got, [data, data > 0], strict=True):
        assert result.mask.tolist() == [False, False, True, False]
        for row in (0, 1, 3):
            expected = reduced_by_numpy(name, values[row, ~mask[row]])
            expected = np.flatnonzero(~mask[row])[expected] if name.startswith("arg") else expected
            assert_same(result[row], expected)


def test_reductions_keep_their_precision_and_take_complex_numbers():
    f = alkajit.lambdify(x, x)
    single = np.ma.array([1, 5, 2], np.float32, mask=[0, 1, 0])
    assert repr(f.mean(single)) == repr(np.float32(1.5))
    z = np.ma.array([1 + 2j, -9, 1 + 1j, 9], mask=[0, 1, 0, 1])
    assert (f.prod(z), f.min(z), f.argmax(z)) == (-1 + 3j, 1 + 1j, 0)
    assert f.sum(np.ma.masked_all(3)) is np.ma.masked
    assert f.sum(np.ma.zeros(0)) == 0
    with pytest.raises(ValueError, match="empty axis"):
        f.min(np.ma.zeros(0))


def test_a_gradient_skips_masked_points():
    g = alkajit.lambdify([x, y], y * sp.log(x * y)).value_and_grad([y])
    value, derivative = g.sum(np.ma.masked_less([-1.0, 2.0, 3.0], 0), 1.0)
    assert (value, derivative) == pytest.approx((np.log(6), np.log(6) + 2))


def test_masked_values_never_reach_a_kernel():
    loop = alkajit.lambdify(n, sp.Sum(1 / k, (k, 1, n)))
    got = loop(np.ma.array([2, 10**15], mask=[0, 1]))  # which would take days
    assert got.tolist() == [1.5, None]
    assert got.data.tobytes() == loop(np.ma.array([2, 7], mask=[0, 1])).data.tobytes()
    assert alkajit.lambdify([A, n], A[n - 1])([1.0, 2.0], np.ma.array(99, mask=True)) is np.ma.masked


def test_a_table_masks_the_points_that_read_its_masked_entries():
    table = np.ma.array([[1, 2], [3, 4], [5, 6]], mask=[[0, 0], [1, 1], [0, 1]])
    f = alkajit.lambdify(A, A[0] + A[-1])
    assert f(table).tolist() == [6, None]
    assert f.sum(table) == 6
    M = sp.MatrixSymbol("M", 1, 3)
    assert alkajit.lambdify(M, M[0, 2])(table[:, 0]) == 5
    assert alkajit.lambdify(M, M[0, 1])(table[:, 0]) is np.ma.masked


def test_look_ups_mask_exactly_the_points_that_use_a_masked_entry(device):
    table, j = np.ma.array([1.0, 2, 3, 4], mask=[0, 0, 1, 0]), sp.Symbol("j", integer=True)

    def at_each(expr):
        return alkajit.lambdify([A, n], expr, device=device)(table, np.arange(4)).tolist()

    assert at_each(A[n]) == [1, 2, None, 4]
    assert at_each(A[n] > 1) == [False, True, None, True]
    assert at_each(A[A[n] - 1] * sp.I) == [1j, 2j, None, 4j]
    assert at_each(sp.Piecewise((A[2], n > 2), (A[9], n < 0), (0, True))) == [0, 0, 0, None]
    assert at_each(sp.Piecewise((1, A[n] > 0), (0, True))) == [1, 1, None, 1]
    assert at_each(sp.Sum(A[k], (k, n, 3))) == [None, None, None, 4]
    assert at_each(sp.Sum(k, (k, 0, A[n]))) == [1, 3, None, 10]
    assert at_each(sp.Sum(sp.Product(A[j], (j, 0, k)), (k, 0, n - 1))) == [0, 1, 3, None]
    gradient = alkajit.lambdify([A, n, x], sp.Sum(A[k] * x**k, (k, 0, n)), device=device).value_and_grad([x])
    assert gradient.sum(table, np.arange(4), 3.0) == pytest.approx([8, 2], rel=1e-15)


class MaskedWithUnits(np.ma.MaskedArray):
    pass


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ma.array(np.ones(2).view(WithUnits)), "x is of type WithUnits"),
        (np.ones(2).view(MaskedWithUnits), "x is of type MaskedWithUnits"),
        ([np.ma.ones(2)], "an item of x is of type MaskedArray"),
        ([1.0, np.ma.masked], "an item of x is of type MaskedConstant"),
        (np.ma.array(["a", "b"]), "x has dtype"),
    ],
)
@pytest.mark.parametrize("other", [1.0, np.ma.ones(2)])
def test_nothing_is_stripped(value, message, other):
    with pytest.raises(alkajit.ArgumentTypeError, match=message):
        alkajit.lambdify([x, y], x + y)(value, other)


def test_what_takes_plain_arrays_alone_says_so():
    f, values = alkajit.lambdify(x, x + 1), np.ma.ones(2)
    with pytest.raises(alkajit.ArgumentTypeError, match="by explain"):
        f.explain(values)
    with pytest.raises(alkajit.ArgumentTypeError, match="in a capture"), alkajit.capture():
        f(values)
    with pytest.raises(alkajit.UnsupportedError, match="x is a masked array, which a call with out="):
        f(values, out=np.ones(2))
    with pytest.raises(alkajit.ArgumentTypeError, match="no axis of the values is named 'time'"):
        f.sum(values, axis="time")
