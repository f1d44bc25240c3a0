"""xarray objects, against their own arithmetic."""

import itertools

import numpy as np
import pytest
import sympy as sp

import alkajit
from tests.support import printed_and_promised, x, y, z

xr = pytest.importorskip("xarray")

k = sp.Symbol("k", integer=True)
A, B = sp.symbols("A B", cls=sp.IndexedBase)
TWO, THREE = alkajit.lambdify([x, y], x - 2 * y), alkajit.lambdify([x, y, z], x - 2 * y + 4 * z)
assert_same = xr.testing.assert_identical


def array(name=None, attrs=None, **coords):
    shape = tuple(map(len, coords.values()))
    return xr.DataArray(
        np.random.default_rng(shape).integers(1, 99, shape) * 1.0, coords, tuple(coords), name, attrs
    )


FIELD = array("v", {"units": "K", "by": "a"}, t=[3, 1, 2], s=list("pq")).assign_coords(
    run=1, day=("t", [7, 8, 9])
)
LINE = array("v", {"units": "K", "by": "b"}, t=[2, 3, 4]).assign_coords(run=2, day=("t", [9, 7, 0]))
OTHER = array("w", u=[0.5, 1.5], s=list("qp"))
DATASET = xr.Dataset({"a": FIELD, "b": FIELD.sum("t"), "c": 2.0}, attrs={"title": "runs"})


@pytest.mark.parametrize("join", ["inner", "outer", "left", "right"])
def test_arrays_align_and_broadcast_as_in_a_sum(join):
    with xr.set_options(arithmetic_join=join):
        for a, b, c in itertools.permutations([FIELD, LINE, OTHER]):
            assert_same(THREE(a, b, c), a - 2 * b + 4 * c)
        assert_same(TWO(FIELD, LINE), FIELD - 2 * LINE)


def test_variables_numbers_and_plain_arrays(device):
    f = alkajit.lambdify([x, y], x - 2 * y, device=device)
    for other in (3.0, np.arange(2), np.ones((3, 1)), OTHER.variable, FIELD.T, FIELD.t, LINE[0]):
        assert_same(f(FIELD, other), FIELD - 2 * other)
    assert_same(f(OTHER.variable, LINE.variable), OTHER.variable - 2 * LINE.variable)
    assert_same(f(LINE[0], 1), LINE[0] - 2)
    stacked = FIELD.stack(point=["t", "s"])
    assert_same(f(stacked, stacked[::-2]), stacked - 2 * stacked[::-2])
    with xr.set_options(keep_attrs=False):
        assert not f(FIELD, 1).attrs


def test_what_xarray_cannot_align_is_refused():
    with (
        xr.set_options(arithmetic_join="exact"),
        pytest.raises(alkajit.ShapeError, match="cannot be aligned"),
    ):
        TWO(FIELD, LINE)
    with xr.set_options(arithmetic_broadcast=False), pytest.raises(alkajit.ShapeError, match="is off"):
        TWO(FIELD, LINE)
    with pytest.raises(alkajit.ShapeError, match="'t' has length 3 in x and 1 in y"):
        TWO(FIELD, LINE.variable[:1])
    with pytest.raises(alkajit.ShapeError, match="y has shape"):
        TWO(LINE, np.ones((2, 3)))
    with pytest.raises(alkajit.ArgumentValueError, match="z has no labels"):
        THREE(FIELD, FIELD[:, ::-1], np.ones(2))
    with pytest.raises(alkajit.ArgumentTypeError, match="y is of type Series, which cannot be mixed"):
        TWO(LINE, LINE.to_series())
    with pytest.raises(alkajit.ArgumentTypeError, match="x has dtype"):
        TWO(FIELD.s, 1)
    with pytest.raises(alkajit.ArgumentTypeError, match="an item of x is of type DataArray"):
        TWO([LINE, LINE], 1)


@pytest.mark.parametrize("join", ["inner", "left", "outer"])
def test_datasets_go_variable_by_variable(join):
    other = xr.Dataset({"b": LINE, "a": OTHER.reindex(s=list("qpr"))})
    with xr.set_options(arithmetic_join=join):
        for a, b in [(DATASET, 2.0), (LINE, DATASET), (DATASET, other)]:
            xr.testing.assert_equal(TWO(a, b), a - 2 * b)
    assert_same(TWO(DATASET, 2.0), DATASET - 4)
    xr.testing.assert_equal(TWO.sum(DATASET, 0, axis="t"), DATASET.sum("t"))
    xr.testing.assert_equal(TWO.max(DATASET, 0), DATASET.max())
    with pytest.raises(alkajit.AxisError, match="must name dimensions"):
        TWO.sum(DATASET, 0, axis=0)


def test_reductions_take_names():
    whole = FIELD - 2 * OTHER
    for axis, dims in [("t", "t"), (("u", 0), ["t", "u"]), (-1, "u"), (None, None)]:
        assert_same(TWO.sum(FIELD, OTHER, axis=axis), whole.sum(dims, keep_attrs=True))
    xr.testing.assert_equal(TWO.argmin(FIELD, OTHER, axis="s"), whole.argmin("s"))
    with xr.set_options(arithmetic_join="outer"):
        assert np.isnan(TWO.sum(FIELD, LINE))
    with pytest.raises(alkajit.AxisError, match="no axis 'depth'"):
        TWO.sum(FIELD, 1, axis="depth")


def test_matrices_and_groups():
    turn = alkajit.lambdify([(x, y)], sp.Array([y, -x]))
    turned = turn(FIELD.T)
    assert turned.dims == ("entry_0", "t")
    xr.testing.assert_equal(turned[0], FIELD.sel(s="q", drop=True))
    xr.testing.assert_equal(turn(turned)[1], -FIELD.sel(s="q", drop=True))
    assert turn([turned, 1]).dims == ("entry__0", "entry_0", "t")
    xr.testing.assert_equal(turn(xr.Dataset({"y": LINE, "x": 1}))[0], LINE.rename(None))
    assert alkajit.lambdify([(x, y), z], x * y * z)(xr.DataArray([2, 3]), [1, 2]).tolist() == [6, 12]
    with pytest.raises(alkajit.ArgumentValueError, match="has the label y in the place of x"):
        turn(array(part=["y", "x"]))


def test_tables_keep_their_indexed_dimensions_apart():
    f = alkajit.lambdify([A, k], A[k])
    places = xr.DataArray([2, 0], {"t": [1, 9]})
    expected = xr.DataArray(FIELD.data[[2, 0]].T, {"s": FIELD.s.data, "t": [1, 9], "run": 1}, ["s", "t"])
    xr.testing.assert_equal(f(FIELD, places), expected)
    assert f(LINE, 1) == LINE[1]
    assert f(LINE, np.array([2, 0])).tolist() == LINE.data[[2, 0]].tolist()
    assert f(np.arange(5.0), places).data.tolist() == [2, 0]
    dot = alkajit.lambdify([A, B], sp.Sum(A[k] * B[k], (k, 0, 2)))
    xr.testing.assert_equal(dot(FIELD, FIELD), (FIELD**2).sum("t"))
    with pytest.raises(alkajit.ArgumentValueError, match="A and B are indexed by position"):
        dot(FIELD, LINE)


def test_a_masked_array_beside_it_gives_nan_and_is_skipped():
    line, masked = xr.DataArray([1.0, 2.0, 4.0], dims="t"), np.ma.array([1.0, 9.0, 3.0], mask=[0, 1, 0])
    assert_same(TWO(line, masked), line - 2 * masked)
    assert_same(TWO.sum(line, masked), (line - 2 * masked).sum())


def test_dask_inside_stays_lazy():
    pytest.importorskip("dask.array")
    lazy = FIELD.chunk(t=2)
    for got, expected in [
        (TWO(lazy, OTHER), FIELD - 2 * OTHER),
        (TWO.mean(OTHER, lazy, axis="t"), (OTHER - 2 * FIELD).mean("t")),
    ]:
        assert got.chunks is not None
        xr.testing.assert_allclose(got.compute(), expected)


@pytest.mark.gpu
def test_cupy_inside_stays_on_the_gpu():
    cupy = pytest.importorskip("cupy")
    on_gpu = FIELD.copy(data=cupy.asarray(FIELD.data))
    for got, expected in [
        (TWO(on_gpu, FIELD.T), FIELD - 2 * FIELD),
        (TWO.sum(on_gpu, 1.0, axis="t"), (FIELD - 2).sum("t")),
        (TWO.sum(on_gpu, 1.0), (FIELD - 2).sum()),
    ]:
        assert got.dims == expected.dims
        assert np.array_equal(got.data.get(), expected.data)


def test_the_manual_prints_what_it_says():
    printed, promised = printed_and_promised("docs/labels.md")
    assert printed == promised
