"""Dask arrays, against NumPy on the whole array."""

import math
import pickle
import sys

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.dispatch.flat_function import FlatFunction
from alkajit.runtime import cache
from tests.support import WithUnits, printed_and_promised, run_python, x, y
from tests.support.reductions import REDUCTIONS, reduced_by_numpy

da = pytest.importorskip("dask.array")
dask = sys.modules["dask"]

k = sp.Symbol("k", integer=True)
A = sp.IndexedBase("A")
TWO, SAME = alkajit.lambdify([x, y], x - 2 * y), alkajit.lambdify(x, x)
DATA = np.random.default_rng(0).integers(-2, 3, (5, 6, 4)) * 1.0


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_gives(lazy, expected):
    """Check the values, and that each chunk has the shape and dtype that the array declares."""
    assert type(lazy) is da.Array
    assert lazy.dtype == lazy._meta.dtype == expected.dtype
    got, chunks = lazy.compute(), dask.compute(*lazy.to_delayed().flat)
    for block, chunk in zip(np.ndindex(lazy.numblocks), chunks, strict=True):
        promised = [sizes[number] for sizes, number in zip(lazy.chunks, block, strict=True)]
        assert all(math.isnan(size) or size == real for size, real in zip(promised, chunk.shape, strict=True))
        assert chunk.dtype == lazy.dtype or chunk is np.ma.masked
    assert got.shape == expected.shape
    assert np.array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(expected))
    np.testing.assert_allclose(np.ma.filled(got, 0), np.ma.filled(expected, 0), rtol=1e-6, atol=1e-15)


def unknown(values, chunks):
    """Make an array whose chunks have unknown sizes along the first axis."""
    lazy = da.from_array(values, chunks)
    return lazy[da.ones(len(values), dtype=bool, chunks=lazy.chunks[:1])]


@pytest.mark.parametrize(
    ("other", "chunks"),
    [
        (3, None),
        (np.float32(3), None),
        (DATA[0], None),
        ([1, 2, 3, 4], None),
        (DATA, (3, 4, 1)),
        (DATA[:, :1], ((0, 5), (1, 0), 3)),
        (DATA[None, :1].repeat(2, 0), 1),
        (np.array(2.0), ()),
    ],
)
def test_values_broadcast_and_are_cut_alike(other, chunks):
    given = other if chunks is None else da.from_array(other, chunks)
    assert_gives(TWO(da.from_array(DATA, (2, 3, 4)), given), DATA - 2 * np.asarray(other))


def test_dtypes_are_those_of_a_call():
    single = da.ones(3, dtype=">f4", chunks=2)
    assert_gives(TWO(single, 2), np.full(3, -3, np.float32))
    assert_gives(TWO(single, da.from_delayed(dask.delayed(2.0), (), float)), np.full(3, -3.0))
    assert_gives(TWO(single, 1j), np.full(3, 1 - 2j, np.complex64))
    assert_gives(TWO(single.sum(), 1), np.float32(1))
    assert_gives(TWO(da.ones((0, 4), chunks=2), da.ones(4, chunks=3)), np.ones((0, 4)))


def test_a_call_neither_computes_nor_compiles():
    f = alkajit.lambdify([x, y], [sp.sin(x) * y, x > y])
    lazy = da.from_delayed(dask.delayed(pytest.fail)("computed"), (4,), float).rechunk(2)
    assert [one.dtype for one in (*f(lazy, 1), *f.mean(lazy, lazy.sum()))] == [float, bool, float, float]
    assert not cache._recent


def test_outputs_share_one_evaluation_and_the_graph_holds_the_function_once(monkeypatch):
    f = alkajit.lambdify([x, y], {"pair": sp.Matrix([[x, x * y]]), "above": x > y})
    got = f(da.from_array(DATA, (2, 6, 4)), 0.5)
    assert_gives(got["pair"], np.array([[DATA, DATA / 2]]))
    assert_gives(got["above"], DATA > 0.5)
    calls, call = [], FlatFunction.__call__
    monkeypatch.setattr(FlatFunction, "__call__", lambda *given: calls.append(1) or call(*given))
    dask.compute(got)
    assert len(calls) == 3
    (optimised,) = dask.optimize(got["above"])
    assert [b"PickledFunction" in pickle.dumps(task) for task in dict(optimised.dask).values()].count(
        True
    ) == 1
    assert_gives(f.argmax(da.from_array(DATA, 2), -1, axis=1)["pair"], np.array([[DATA, -DATA]]).argmax(3))


def test_groups_tables_and_gradients():
    lazy = da.from_array(DATA, (2, 4, 3))
    assert_gives(alkajit.lambdify([(x, y)], x * y)(lazy[:2]), DATA[0] * DATA[1])
    look_up, places = alkajit.lambdify([A, k], A[k]), np.array([4, 0, 2, 2])
    assert_gives(look_up(lazy, da.from_array(places, 2)), DATA[places, :, range(4)].T)
    assert_gives(look_up.sum(DATA[:, 0, 0], da.from_array(places, 1)), DATA[places, 0, 0].sum())
    assert_gives(look_up(lazy, 3), DATA[3])
    value, derivative = alkajit.lambdify([x, y], (x - y) ** 2).value_and_grad([y]).sum(lazy, 0.5)
    assert_gives(value, ((DATA - 0.5) ** 2).sum())
    assert_gives(derivative, (1 - 2 * DATA).sum())


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_follow_numpy(name):
    f = alkajit.lambdify(x, [x, x > 0])
    values = DATA.copy()
    values[3, 1, 0], values[1, 4, 0], values[2, 2, 1] = np.nan, np.nan, np.inf
    lazy = da.from_array(values, ((2, 0, 3), (3, 3), (4,)))
    for given, axis in [(lazy, 0), (lazy, (1, 0)), (lazy[..., 2:], None), (lazy, -1)]:
        whole = given.compute()
        for got, points in zip(getattr(f, name)(given, axis=axis), [whole, whole > 0], strict=True):
            assert_gives(got, reduced_by_numpy(name, points, axis))
    numbers = DATA[0] + 1j * DATA[1]
    assert_gives(getattr(SAME, name)(unknown(numbers, 3)), reduced_by_numpy(name, numbers))


@pytest.mark.parametrize("name", ["mean", "prod", "argmin"])
def test_masked_chunks(name):
    values = np.ma.array(DATA[0], mask=DATA[1] > 0)
    values[:3, 0] = values[:, 1] = np.ma.masked
    lazy = da.from_array(values, (3, 2), asarray=False)
    expected = np.ma.array(getattr(values, name)(0), mask=values.mask.all(0))
    assert_gives(getattr(SAME, name)(lazy, axis=0), expected)
    assert_gives(getattr(SAME, name)(lazy), getattr(values, name)())


def test_a_mask_on_either_side_is_kept():
    values = np.ma.array([1.0, 2, 3], mask=[0, 1, 0])
    for a, b in [
        (da.ma.masked_equal(da.arange(1.0, 4, chunks=2), 2), 1),
        (da.arange(1.0, 4), values * 0 + 1),
    ]:
        assert type(TWO(a, b)._meta) is np.ma.MaskedArray
        assert_gives(TWO(a, b), values - 2)
    assert TWO.sum(da.ones(4, chunks=2), np.ma.masked).compute() is np.ma.masked


def test_merging_loses_neither_digits_nor_range():
    def reduced(name, values, size):
        return getattr(SAME, name)(da.from_array(np.array(values), size)).compute()

    assert reduced("sum", [1e100, *[1.0] * 40, -1e100], 1) == 40
    assert reduced("prod", [2.0**600] * 3 + [2.0**-600] * 3 + [3], 3) == 3
    assert reduced("prod", np.float32([2.0**100] * 3 + [2.0**-100] * 3), 3) == 1
    assert reduced("prod", [2.0**600] * 3 + [0], 3) == 0
    assert reduced("norm", [3e300, 4e300], 1) == pytest.approx(5e300)
    assert reduced("argmax", [0.0] * 33 + [1.0] * 7, 1) == 33


def test_reduction_rows_without_points():
    lazy = da.ones(4, chunks=2)
    nothing = lazy[lazy < 0]
    assert dask.compute(SAME.sum(nothing), SAME.prod(nothing), SAME.all(nothing)) == (0, 1, True)
    assert np.isnan(SAME.mean(nothing).compute())
    with pytest.raises(alkajit.ShapeError, match="empty axis"):
        SAME.min(nothing).compute()
    with pytest.raises(alkajit.ShapeError, match="empty axis"):
        SAME.argmin(lazy[:0])


def test_unknown_sizes():
    lazy = unknown(DATA, 2)
    assert_gives(TWO(lazy, lazy[:, :1]), DATA - 2 * DATA[:, :1])
    assert_gives(TWO(lazy, DATA[0]), DATA - 2 * DATA[0])
    for refused in (
        lambda: TWO(lazy, DATA),
        lambda: alkajit.lambdify(A, A[0])(lazy),
        lambda: alkajit.lambdify([(x, y)], x)(lazy),
        lambda: TWO(unknown(np.ones(4), ((3, 1),)), unknown(np.ones(4), ((1, 3),))).compute(),
    ):
        with pytest.raises(alkajit.ShapeError, match="compute_chunk_sizes"):
            refused()


def test_faults_are_raised_by_the_call():
    lazy = da.ones(4, chunks=2)
    with pytest.raises(alkajit.ShapeError, match="do not broadcast"):
        TWO(lazy, np.ones(3))
    with pytest.raises(alkajit.ShapeError, match="is indexed as"):
        alkajit.lambdify(A, A[0, 0])(lazy)
    with pytest.raises(alkajit.AxisError):
        TWO.sum(lazy, 1, axis=1)
    with pytest.raises(alkajit.ArgumentTypeError, match="y has dtype"):
        TWO(1, lazy.astype("m8[s]"))
    with pytest.raises(alkajit.ArgumentTypeError, match="an item of x is of type Array"):
        TWO([lazy, lazy], 1)
    with pytest.raises(alkajit.ArgumentTypeError, match="x has chunks of type WithUnits"):
        TWO(da.from_array(np.ones(4).view(WithUnits), asarray=False), 1)


def declared(dtype, values):
    return da.from_array(values, 2).map_blocks(lambda chunk: chunk, meta=np.zeros(0, dtype))


def number_declared(dtype, number):
    return da.from_delayed(dask.delayed(number), (), dtype)


@pytest.mark.parametrize("name", ["__call__", *REDUCTIONS])
def test_complex_chunks_of_a_real_array_are_refused(name):
    for lazy in (declared(float, np.full(4, 1j)), declared(int, np.full(2, 1j)), number_declared(float, 1j)):
        with pytest.raises(
            alkajit.ArgumentTypeError, match=r"x is a Dask array .* chunk of dtype complex128"
        ):
            getattr(SAME, name)(lazy).compute()


def test_other_chunks_that_differ_from_their_array_give_the_right_values():
    root = alkajit.lambdify(x, sp.sqrt(x))
    for dtype in (np.complex64, np.complex128):
        assert_gives(root(declared(dtype, np.full(4, -4.0))), np.full(4, 2j, dtype))
    assert_gives(root(declared(float, np.full(4, 2, np.float32))), np.full(4, math.sqrt(2)))
    assert root.sum(declared(int, np.full(4, 2.25))).compute() == 6
    assert root(number_declared(int, 2.25)).compute() == 1.5


def test_a_dask_frame_is_refused_with_a_remedy():
    pytest.importorskip("pyarrow")
    frames = pytest.importorskip("dask.dataframe")
    with pytest.raises(alkajit.ArgumentTypeError, match="map_partitions"):
        SAME(frames.from_dict({"a": [1.0, 2.0]}, npartitions=2).a)


def test_names_tell_all_that_shapes_a_result():
    lazy, g = da.ones((4, 4), chunks=2), sp.Function("g")
    product = alkajit.lambdify([x, y], x * y)
    results = [
        *(TWO(lazy, other) for other in (0.0, -0.0, 0j, np.float32(0), np.zeros(4), np.ones(4), lazy)),
        *(TWO(lazy, np.ma.array(np.zeros(4), mask=mask)) for mask in ([0, 0, 0, 1], [0, 0, 1, 0])),
        *(getattr(TWO, name)(lazy, 0.0, axis=axis) for name in ("sum", "max") for axis in (0, 1)),
        *(alkajit.lambdify(x, g(x), {"g": sp.Lambda(y, y + n)})(lazy) for n in (1, 2)),
        *(alkajit.lambdify(x, x, **more)(lazy) for more in ({}, {"dtype": "float32"}, {"math": "fast"})),
        product(lazy, 1),
        *(one for wrt in (x, y) for one in product.value_and_grad([wrt])(lazy, 1)),
    ]
    assert len({result.name for result in results}) == len(results)
    assert alkajit.lambdify([x, y], x - 2 * y)(lazy, 0.0).name == results[0].name


def test_a_graph_survives_plain_pickle_and_threads():
    result = pickle.loads(pickle.dumps(TWO.value_and_grad([y]).norm(da.from_array(DATA, 2), 1.0)[0]))
    assert result.compute(scheduler="threads") == pytest.approx(np.linalg.norm(DATA - 2))


def test_a_cluster_compiles_once_in_each_worker_and_survives_the_loss_of_one(tmp_path):
    pytest.importorskip("distributed")
    result = run_python("-m", "tests.support.on_a_cluster", tmp_path, ALKAJIT_CACHE_MIB="0")
    assert result.returncode == 0, result.stderr


def test_the_manual_prints_what_it_says():
    printed, promised = printed_and_promised("docs/dask.md")
    assert printed == promised


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, *REDUCTIONS])
def test_cupy_chunks_stay_on_the_gpu(name):
    cupy = pytest.importorskip("cupy")
    lazy, whole = da.from_array(cupy.asarray(DATA), (2, 3, 4), asarray=False), DATA - 2 * DATA[0]
    for axis in (None, 1, 2) if name else (None,):
        got = getattr(TWO, name)(lazy, DATA[0], axis=axis) if name else TWO(lazy, DATA[0])
        assert type(got._meta) is cupy.ndarray
        expected = reduced_by_numpy(name, whole, axis) if name else whole
        np.testing.assert_allclose(got.compute(scheduler="threads").get(), expected, rtol=1e-12)
