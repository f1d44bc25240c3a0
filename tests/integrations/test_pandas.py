"""pandas objects, against their own arithmetic."""

import itertools
import operator

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import x, y, z

pd = pytest.importorskip("pandas")

k = sp.Symbol("k", integer=True)
A, B = sp.symbols("A B", cls=sp.IndexedBase)
TWO, THREE = alkajit.lambdify([x, y], x - 2 * y), alkajit.lambdify([x, y, z], x - 2 * y + 4 * z)
INDEXES = {
    "sorted": pd.Index(list("abc"), name="key"),
    "shuffled": pd.Index(list("cab"), name="key"),
    "other": pd.Index(list("db"), name="else"),
    "duplicates": pd.Index(list("baab")),
    "empty": pd.Index([], dtype=str),
    "numbers": pd.RangeIndex(2),
}
LEVELS = pd.MultiIndex.from_product([list("ba"), [1, 2]], names=["key", "number"])


def series(index, seed=0, dtype=float, name="v"):
    return pd.Series(np.random.default_rng(seed).integers(1, 99, len(index)), index, dtype, name)


def frame(index, columns, seed=0, dtype=float):
    data = np.random.default_rng(seed).integers(1, 99, (len(index), len(columns)))
    return pd.DataFrame(data, index, columns, dtype)


def assert_same(got, expected):
    {pd.Series: pd.testing.assert_series_equal, pd.DataFrame: pd.testing.assert_frame_equal}[type(expected)](
        got, expected
    )


def assert_as_in_a_sum(*values):
    try:
        expected = sum(map(operator.mul, values[1:], (-2, 4)), values[0])
    except ValueError:  # each release of pandas refuses some duplicates
        assert not all(axis.is_unique for value in values for axis in value.axes)
    else:
        assert_same((TWO if len(values) == 2 else THREE)(*values), expected)


def test_series_align_as_in_a_sum():
    for keys in list(itertools.product(INDEXES, repeat=3))[::5]:
        assert_as_in_a_sum(*(series(INDEXES[key], seed, name=key[0]) for seed, key in enumerate(keys)))


def test_frames_align_as_in_a_sum():
    for first, second in itertools.product(list(INDEXES.values())[:4], repeat=2):
        a, b, s = frame(first, second), frame(second, INDEXES["sorted"], 1), series(first, 2)
        for values in [(a, b), (a, s), (s, s, a)]:
            assert_as_in_a_sum(*values)


@pytest.mark.parametrize("other", [LEVELS[::-1], LEVELS[1:], LEVELS.swaplevel(), INDEXES["shuffled"]])
def test_levels_align(other):
    a, b = series(LEVELS), series(other, 1)
    assert_same(TWO(a, b), a - 2 * b)
    assert_same(TWO(b, a), b - 2 * a)
    assert_same(TWO(a.to_frame(), b.to_frame()), a.to_frame() - 2 * b.to_frame())


def test_what_pandas_cannot_align_is_refused():
    with pytest.raises(alkajit.ShapeError, match="the labels of y cannot be aligned"):
        TWO(series(LEVELS), series(INDEXES["other"]))


def test_times_align_across_zones():
    times = pd.date_range("2020-01-01", periods=3, tz="UTC")
    a, b = series(times), series(times[1:].tz_convert("Asia/Tokyo"), 1)
    assert_same(TWO(a, b), a - 2 * b)


@pytest.mark.parametrize("kind", ["float32", "Float32", "Float64", "float64[pyarrow]"])
def test_dtypes_and_missing_values(device, kind):
    if "arrow" in kind:
        pytest.importorskip("pyarrow")
    f = alkajit.lambdify([x, y], [x - 2 * y, x > y], device=device)
    a, b = series(INDEXES["sorted"], dtype=kind), series(INDEXES["other"], 1, "float32")
    a.iloc[0] = None
    assert_same(f(a, b)[0], a - 2 * b)
    assert_same(f(a, 60.0)[1], a > 60)
    table = pd.DataFrame({"plain": b.astype(getattr(a.dtype, "numpy_dtype", kind)), "own": a})
    assert_same(f(table, table[:0:-1])[0], table - 2 * table[:0:-1])


def test_integers_and_conditions_are_converted():
    a, b = pd.Series([1, None, 3], dtype="Int64"), pd.Series([True, False, None], dtype="boolean")
    assert_same(TWO(a, b), pd.Series([-1, None, None], dtype="Float64"))
    assert_same(TWO(pd.Series([3, 4]), pd.Series([True])), pd.Series([1, np.nan]))


def test_names_attrs_indexes_and_plain_arrays():
    a = series(INDEXES["shuffled"])
    a.attrs["source"] = "probe"
    for other in (2.0, [1, 2, 3], np.arange(3), pd.Index([1, 2, 3], name="v"), pd.Index([1, 2, 3])):
        assert_same(TWO(a, other), a - 2 * (np.array(other) if type(other) is list else other))
    assert TWO(1.0, a).attrs == a.attrs
    index = pd.Index([1.0, 2.0], name="t")
    pd.testing.assert_index_equal(TWO(index, 1), index - 2)
    table = frame(a.index, ["p", "q"])
    assert_same(TWO(table, np.arange(3)[:, None]), table - 2 * np.arange(3)[:, None])
    assert_same(TWO(a, np.ma.array([1, 2, 3], mask=[0, 1, 0])), a - [2, np.nan, 6])


def test_an_array_without_labels_must_be_unambiguous():
    a, b = series(INDEXES["shuffled"]), series(INDEXES["sorted"])
    with pytest.raises(alkajit.ArgumentValueError, match="y has no labels"):
        THREE(a, np.ones(3), b)
    for shape in [(2, 3), (4,)]:
        with pytest.raises(alkajit.ShapeError, match="y has shape"):
            TWO(a, np.ones(shape))
    with pytest.raises(alkajit.ShapeError, match="y has shape"):
        TWO(a[:1], np.ones(3))


def test_entries_of_a_matrix_are_columns():
    f = alkajit.lambdify(x, [sp.Matrix([[x, 2 * x], [3 * x, 1]]), sp.Array([x, -x])])
    for value in (series(INDEXES["shuffled"], name=None), frame(INDEXES["shuffled"], LEVELS)):
        matrix, vector = f(value)
        assert np.array_equal(matrix[1][0], 3 * value)
        assert all(map(pd.Index.equals, vector[1].axes, value.axes))
        assert np.array_equal(vector[1], -value)
    assert np.array_equal(f.sum(value)[1], [value.sum().sum(), -value.sum().sum()])
    assert f.sum(value, axis=0)[0][0, 1].equals(2 * value.sum())


def test_groups():
    f, table = alkajit.lambdify([(x, y)], x - 2 * y), frame(INDEXES["shuffled"], ["y", "w", "x"])
    assert_same(f(table), table.x - 2 * table.y)
    assert f(pd.Series([5, 1])) == f(pd.Series({"x": 5, "y": 1})) == 3
    with pytest.raises(alkajit.ArgumentValueError, match="has the label y in the place of x"):
        f(pd.Series({"y": 1, "x": 5}))
    with pytest.raises(alkajit.ArgumentValueError, match="belongs to x alone"):
        f(frame(range(2), range(2)))


def test_tables_are_read_by_position_and_never_aligned():
    f = alkajit.lambdify([A, k], A[k])
    places = pd.Series([2, 0], ["u", "v"])
    assert_same(f(pd.Series([5, 6, 7]), places), pd.Series([7.0, 5.0], ["u", "v"]))
    assert_same(
        f(pd.Series([5, 6, None], dtype="Int64"), places), pd.Series([None, 5], ["u", "v"], "Float64")
    )
    assert f(pd.Series({"a": 5, "b": 6}), 1) == 6
    for table in (pd.Series([5, 6, 7], [2, 1, 0]), frame(range(3), range(2))):
        with pytest.raises(alkajit.ArgumentValueError, match="A is indexed by position"):
            f(table, places)
    dot = alkajit.lambdify([A, B], sp.Sum(A[k] * B[k], (k, 0, 2)))
    with pytest.raises(alkajit.ArgumentValueError, match="A and B are indexed by position"):
        dot(series(INDEXES["sorted"]), series(INDEXES["shuffled"]))


def test_reductions_spread_nan_and_skip_na():
    a, b = frame(INDEXES["sorted"], ["p", "q"]), frame(INDEXES["shuffled"], ["q", "r"], 1)
    for axis in (0, "index", 1, "columns"):
        assert_same(TWO.sum(a, b, axis=axis), (a - 2 * b).sum(axis=axis, skipna=False))
    assert_same(TWO.argmax(a, 1, axis=-1), pd.Series(a.to_numpy().argmax(1), a.index))
    assert np.isnan(TWO.mean(a.p, b.q[1:]))
    nullable = a.p.astype("Float64"), b.q[1:].astype("Float64")
    assert TWO.mean(*nullable) == (nullable[0] - 2 * nullable[1]).mean()
    assert TWO.sum(nullable[0], pd.NA * nullable[1]) is pd.NA
    with pytest.raises(alkajit.AxisError, match="no axis 'columns'"):
        TWO.sum(a.p, 1, axis="columns")


class WithUnits(pd.Series):
    pass


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (WithUnits([1.0]), "x is of type WithUnits"),
        ([pd.Series([1.0])], "an item of x is of type Series"),
        (pd.Series(["1"]), "x has dtype"),
        (pd.Series([1], dtype="category"), "x has dtype category"),
        (pd.to_timedelta([1]), "x has dtype timedelta"),
        (pd.DataFrame({"a": [1.0], "b": [object()]}), "x has dtype object"),
        (LEVELS, "x has dtype object"),
    ],
)
def test_nothing_is_stripped(value, message):
    with pytest.raises(alkajit.ArgumentTypeError, match=message):
        TWO(value, pd.Series([1.0]))
