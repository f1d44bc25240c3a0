"""The values of reductions: on the CPU, on device arrays, and on host arrays that go through a GPU."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from tests.support import ulps, x, y, z
from tests.support.expressions import add, iterate, mul
from tests.support.libraries import STAGED, assert_holds, each, read
from tests.support.reductions import (
    FEW,
    MIXED,
    ORDERED,
    RARE,
    REDUCTIONS,
    apply,
    assert_reduced,
    check_mixed,
    compiled,
    device_of,
    each_name,
    each_route,
    needles,
    reduce,
    sample,
)

k, n = sp.symbols("k n", integer=True)
T = sp.IndexedBase("T")

# The same values where y is below 9. A GPU reduces a compute-bound expression by another strategy.
HEAVY = sp.Piecewise((x * y, y < 9), (sp.sin(x) * sp.cos(x) * sp.exp(x), True)), x > RARE
# Each is a shape and an axis.
LONG = [((size,), 0) for size in (1, 2, 31, 32, 33, 1025, 100_003, 1_000_003)] + [((3, 100_003), 1)]
SHORT = [((10_007, size), 1) for size in (1, 2, 3, 8, 17, 33)] + [((301, 257), 1)]
STRIDED = [((200_003 // rows + 1, rows), 0) for rows in (1, 3, 8, 33, 1000, 70_001)]


@each_route
def test_the_documented_example(library):
    data, means, expr = np.array([1.0, 2.0, 6.0]), np.array([[0.0], [3.0]]), ((x - y) ** 2, x > y)
    squares, above = reduce(library, expr, "sum", data, means, axis=1)
    assert_holds(squares, [41.0, 14.0])
    assert_holds(above, [3, 1])
    assert_holds(reduce(library, expr, "argmax", data, 5.0)[0], 0)


@each_route
@each_name
@pytest.mark.parametrize("cases", [LONG, SHORT, STRIDED], ids=["long", "short", "strided"])
def test_rows_of_any_length_and_number_equal_numpys(library, name, cases):
    for shape, axis in cases:
        check_mixed(library, name, sample(shape), 1.0, axis)


@pytest.mark.slow
@each_route
@each_name
def test_a_compute_bound_expression_is_reduced_in_rows_of_any_length(library, name, dtype):
    full_tiles = [((3001, 2**bits), axis) for bits in (2, 4, 5, 7, 9, 11) for axis in (0, 1)]
    for shape, axis in LONG + SHORT + STRIDED + full_tiles:
        values = sample(shape, dtype)
        values[needles(shape, axis)] = -2 if "min" in name else 2
        check_mixed(library, name, values, 1.0, axis, HEAVY)


@each_route
@each_name
def test_float32_is_reduced_in_float32(library, name):
    for shape, axis in FEW:
        check_mixed(library, name, sample(shape, "float32"), -1.0, axis)


@each_route
@pytest.mark.parametrize("name", REDUCTIONS[4:])
def test_a_few_equal_points_decide_their_row_and_the_first_is_found(library, name):
    for shape, axis in LONG + SHORT + STRIDED:
        marked = needles(shape, axis) == (name in ("max", "argmax", "any"))
        check_mixed(library, name, 2.0 * marked, 1.0, axis)


@each_route
@pytest.mark.parametrize("value", [-2.0, np.nan])
def test_the_first_of_two_is_found_wherever_they_lie(library, value):
    size = 2**20 + 3
    places = [0, 1, 31, 32, 255, 4096, 2**16 - 1, 2**19, size - 4, size - 2, size - 1]
    for first, second in [*itertools.pairwise(places), *((place, size - 1) for place in places)]:
        values = np.ones(size)
        values[[first, second]] = value
        assert_holds(reduce(library, MIXED, "argmin", values, 1.0)[0], first)
        assert_holds(reduce(library, MIXED, "argmax", values, -1.0)[0], first)


@each_route
@each_name
def test_nan_spreads_is_found_first_and_is_true(library, name, dtype):
    for shape, axis in FEW:
        values = sample(shape, dtype) * (name != "any")
        values.flat[0], values.flat[1] = (0, 0) if name == "any" else (np.inf, -np.inf)
        values[needles(shape, axis)] = values.flat[-2] = np.nan
        check_mixed(library, name, values, 1.0, axis)


@each_route
@each_name
def test_infinities_follow_ieee_754(library, name):
    for shape, axis in FEW:
        for value in (np.inf, -np.inf):
            check_mixed(library, name, np.full(shape, value), 1.0, axis)
        values = sample(shape)
        values[needles(shape, axis)] = values.flat[0] = np.inf
        check_mixed(library, name, values, 1.0, axis)
        values.flat[-1] = -np.inf
        check_mixed(library, name, values, 1.0, axis)


@each_route
def test_zeros_of_either_sign_are_equal_and_false(library):
    for shape, axis in FEW:
        for name in ("argmin", "argmax", "any", "norm"):
            check_mixed(library, name, 0 * sample(shape), 1.0, axis)


@each_route
@pytest.mark.parametrize("name", ["sum", "argmax"])
def test_any_set_of_axes_is_reduced(library, name):
    for shape in [(5, 67, 9), (3, 2, 35, 4), (2, 30_011, 3)]:
        for count in range(len(shape) + 1):
            for axis in itertools.combinations(range(len(shape)), count):
                check_mixed(library, name, sample(shape), 1.0, axis)


@each_route
@each_name
def test_each_reduction_takes_axes_that_lie_apart_or_none(library, name):
    for axis in [(0, 2), ()]:
        check_mixed(library, name, sample((41, 7, 1001)), 1.0, axis)


@each_route
def test_axes_may_be_negative_unordered_or_numpys_integers(library):
    for axis in [-1, -3, np.int64(1), np.uint8(2), (-1,), (2, 0), (-1, np.int32(1)), (2, 0, 1)]:
        check_mixed(library, "argmax", sample((5, 67, 9)), 1.0, axis)


GRID = sample((303, 404))
LAYOUTS = {
    "fortran": (GRID.T, 1.0),
    "both orders": (GRID[:, :303].T, GRID[:, 101:]),
    "reversed": (GRID[::-1, ::-1], 1.0),
    "stepped": (GRID[1::2, ::-3], GRID[:151, 1:136]),
    "grid": (GRID[:, :1], GRID[0]),
    "repeated": (np.broadcast_to(GRID[1], (303, 404)), 1.0),
    "permuted": (GRID.reshape(101, 12, 101).transpose(2, 0, 1), GRID[0, :12]),
}


@each_route
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_indices_count_in_c_order(library, layout):
    for name, axis in itertools.product(["sum", "argmax"], [None, 0, 1]):
        check_mixed(library, name, *LAYOUTS[layout], axis)


@each_route
@pytest.mark.parametrize("name", ["sum", "argmax"])
def test_results_are_in_c_order_when_kept_axes_are_read_in_the_order_of_memory(library, name):
    a, b = sample((9, 5, 43, 37)), sample((9, 5, 43, 38), seed=1)[..., 1:]
    for order, axis in [((3, 2, 1, 0), 2), ((3, 2, 1, 0), (1, 3)), ((2, 3, 0, 1), 2)]:
        check_mixed(library, name, a.transpose(order), b.transpose(order), axis)
    check_mixed(library, name, *[sample((30_011, 2, 3)).T] * 2, 2)


@st.composite
def array_in_some_layout(draw, shape):
    """It broadcasts to the shape."""
    shape = [draw(st.sampled_from([size, size, size, 1])) for size in shape]
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    memory = sample([shape[axis] * abs(steps[axis]) for axis in order], seed=draw(st.integers(0, 9)))
    return memory.transpose(np.argsort(order))[tuple(np.s_[::step] for step in steps)]


@pytest.mark.slow
@each_route
@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_layout_and_axes_give_numpys_result(library, data):
    sizes = st.lists(st.sampled_from([3, 1, 2, 8, 33, 130, 2051]), min_size=1, max_size=4)
    shape = data.draw(sizes.filter(lambda shape: math.prod(shape) < 300_000))
    a, b = data.draw(array_in_some_layout(shape)), data.draw(array_in_some_layout(shape))
    axis = data.draw(st.none() | st.lists(st.integers(0, len(shape) - 1), unique=True, min_size=1).map(tuple))
    check_mixed(library, data.draw(st.sampled_from(REDUCTIONS)), a, b, axis)


@each_route
@each_name
def test_empty_rows_give_the_identity_or_are_refused_as_by_numpy(library, name):
    for shape, axis in [((0,), None), ((3, 0), 1), ((0, 3), 0), ((3, 0), 0), ((0, 3), 1), ((0, 0), 1)]:
        if name in ORDERED and not shape[axis or 0]:
            with pytest.raises(alkajit.ShapeError):
                reduce(library, MIXED, name, np.zeros(shape), 1.0, axis=axis)
        else:
            check_mixed(library, name, np.zeros(shape), 1.0, axis)


@each_name
def test_numbers_alone_are_one_point_and_give_numpy_scalars(name, device):
    results = getattr(compiled((x, y), MIXED, device=device), name)(3.0, -2)
    for got, value in zip(results, [-6.0, True], strict=True):
        assert isinstance(got, np.generic)
        assert_reduced(got, name, value)


@each_route
@pytest.mark.parametrize("name", ["sum", "prod", "argmin"])
def test_constant_and_repeated_outputs_and_unread_arguments_count_at_every_point(library, name):
    a, unread = sample(1001), np.zeros((37, 1))
    for axis in (None, 0, 1):
        results = reduce(library, (x, -1, x, sp.true, z), name, a, unread, 1.0, axis=axis)
        for got, value in zip(results, [a, -1.0, a, True, 1.0], strict=True):
            assert_reduced(got, name, np.broadcast_to(value, (37, 1001)), axis)


@each_route
def test_a_function_that_reads_nothing_is_still_reduced(library):
    assert_holds(reduce(library, sp.Integer(3), "sum", np.zeros(100_003)), 300_009.0)
    assert reduce(library, (), "sum", np.zeros(5)) == ()


@each_route
@pytest.mark.parametrize("name", ["mean", "argmax", "all"])
def test_containers_are_kept_and_a_matrix_keeps_its_own_axes(library, name):
    expr = {"matrix": sp.Matrix([[x, 1, y], [x * y, 0, x]]), "rest": [(x > y,), sp.Array([-y])]}
    f, a, b = (
        alkajit.lambdify([x, y], expr, device=device_of(library)),
        sample((2, 3001)),
        sample(3001, seed=1),
    )
    entries = np.broadcast_arrays(a, 1.0, b, a * b, 0.0, a)
    for axis, behind in [(None, (-2, -1)), (0, -2), (-1, -1)]:
        got = apply(library, f, name, a, b, axis=axis)
        assert (list(got), type(got["rest"]), type(got["rest"][0])) == (["matrix", "rest"], list, tuple)
        assert_reduced(got["matrix"], name, np.reshape(entries, (2, 3, 2, 3001)), behind)
        assert_reduced(got["rest"][0][0], name, a > b, axis)
        assert_reduced(got["rest"][1], name, -entries[2][None], behind)


@each_route
@pytest.mark.parametrize("name", ["sum", "prod", "argmax", "all"])
def test_the_zeros_of_a_sparse_matrix_are_reduced_too(library, name):
    expr = sp.ImmutableSparseMatrix(20, 20, {(0, 1): x, (19, 3): -x, (7, 7): 1})
    for shape, axis in [((1001,), 0), ((33, 5), 0), ((0, 5), 1 if name in ORDERED else 0)]:
        a, dense = sample(shape), np.zeros((20, 20, *shape))
        dense[0, 1], dense[19, 3], dense[7, 7] = a, -a, 1
        assert_reduced(reduce(library, expr, name, a, axis=axis), name, dense, axis + 2)


@each_route
@each_name
def test_complex_numbers_are_reduced_and_ordered_as_by_numpy(library, name):
    for (shape, axis), dtype in zip(FEW, ["complex128", "complex64", "complex128"], strict=True):
        angles = 300 * sample(shape)
        ties = np.sign(np.cos(angles)) * 0.6 + 0.8j * sample(shape, seed=1)  # in the real part
        sparse = np.where(needles(shape, axis) == (name != "all"), 1j, 0)
        with_nans = np.where(needles(shape, axis), complex(0, np.nan), ties)
        for values in (np.exp(1j * angles), ties, sparse, with_nans):
            values = values.astype(dtype)
            assert_reduced(reduce(library, x, name, values, axis=axis), name, values, axis)


@each_route
@pytest.mark.parametrize("name", ["sum", "norm", "argmin"])
def test_real_values_give_complex_outputs_beside_conditions(library, name):
    a, b = sample((301, 1)), sample(33, seed=1)
    for axis in (None, 0):
        results = reduce(library, (x + sp.I * y, x, x > y), name, a, b, axis=axis)
        for got, values in zip(results, [a + 1j * b, a + 0j * b, a > b], strict=True):
            assert_reduced(got, name, values, axis)


@each_route
@pytest.mark.parametrize(
    ("count", "name"),
    [
        *((20, name) for name in ("mean", "prod", "norm", "min", "argmax", "any")),
        *((40, name) for name in ("prod", "norm", "argmin")),
        *((100, name) for name in ("sum", "argmax")),
    ],
)
def test_dozens_of_outputs_are_reduced_at_once(library, count, name):
    def outputs(q):
        pairs = itertools.islice(itertools.combinations(q, 2), count)
        return tuple(a > b if number % 9 == 8 else a * b for number, (a, b) in enumerate(pairs))

    q = sp.symbols("q:15")
    f = compiled(q, outputs(q), device=device_of(library))
    for shape, axis in [((30_011,), 0), ((301, 35), 1), ((301, 35), 0)]:
        columns = list(sample((15, *shape)))
        columns[1][needles(shape, axis) & (columns[0] > 1)] = np.nan
        for got, values in zip(apply(library, f, name, *columns, axis=axis), outputs(columns), strict=True):
            assert_reduced(got, name, values, axis)


@each_route
@pytest.mark.parametrize(
    ("count", "name"), [(8, "argmin"), (13, "argmin"), (16, "sum"), (17, "sum"), (25, "max")]
)
def test_many_compute_bound_outputs_are_reduced_at_once(library, count, name):
    exprs = tuple(HEAVY[0].subs(x, x + shift) for shift in range(count))
    for shape, axis in [((30_011,), 0), ((301, 64), 1)]:
        values = sample(shape)
        for shift, got in enumerate(reduce(library, exprs, name, values, 1.0, axis=axis)):
            assert_reduced(got, name, values + shift, axis)


def check_branches_loops_and_tables(library):
    """Each row's counts differ, and the branch that is not taken would give NaN."""
    expr = [sp.Piecewise((sp.log(x), x > 0), (T[n], True)), sp.Sum(T[k] * x**k, (k, 0, n))]
    f, table = alkajit.lambdify([x, n, T], expr, device=device_of(library)), np.arange(1.0, 8)
    for shape, axis in [((50_021,), 0), ((501, 35), 0)]:
        a, counts = sample(shape), np.random.default_rng(1).integers(7, size=shape)
        series = sum(np.where(power <= counts, table[power] * a**power, 0) for power in range(7))
        expected = np.array([np.where(a > 0, np.log(abs(a)), table[counts]), series])
        totals = apply(library, f, "sum", a, counts, table, axis=axis)
        assert_allclose(list(map(read, totals)), expected.sum(axis + 1), rtol=1e-12)
        places = apply(library, f, "argmax", a, counts, table, axis=axis)
        assert_array_equal(list(map(read, places)), expected.argmax(axis + 1))


@each_route
def test_branches_loops_and_tables_run_inside(library):
    check_branches_loops_and_tables(library)


@pytest.mark.slow
@each_route
@pytest.mark.usefixtures("outline_everything")
def test_a_kernel_may_be_outlined_anywhere(library):
    check_branches_loops_and_tables(library)


@pytest.mark.slow
@each_route
def test_a_kernel_too_long_to_compile_whole(library):
    expr = iterate(lambda v: add(mul(sp.cos(v, evaluate=False), y), x), x, 5000)
    f, a = alkajit.lambdify([x, y], expr, device=device_of(library)), sample(301)
    expected = iterate(lambda v: np.cos(v) / 2 + a, a, 5000)
    assert_allclose(read(apply(library, f, "sum", a, 0.5)), math.fsum(expected), rtol=1e-12)


@each_route
def test_a_table_index_is_checked_and_a_tail_adds_no_points(library):
    f, table = compiled((T, n, x), x * T[n], device=device_of(library)), np.arange(5.0)
    assert_holds(apply(library, f, "sum", table, 3, np.ones(37)), 111.0)
    with pytest.raises(alkajit.TableIndexError):
        apply(library, f, "sum", table, 5, np.ones(37))
    for size in (1, 7, 37, 1001):  # a point that was padded with 0 would give infinity
        assert_holds(reduce(library, 1 / x, "sum", np.full(size, 0.5)), 2.0 * size)


@each_route
def test_the_precision_is_the_calls(library):
    small = np.full(1001, 100, "int8")
    assert_holds(reduce(library, x, "sum", small), 100_100.0)
    assert_holds(reduce(library, x, "sum", small > 0), 1001.0)
    for values, dtype in [(small.astype("float32"), "float64"), (small.astype("float64"), "float32")]:
        f = compiled(x, x, device=device_of(library), dtype=dtype)
        assert_holds(apply(library, f, "sum", values), np.array(100_100, dtype))


@each_route
@pytest.mark.parametrize("axis", [0, 1])
def test_the_error_of_a_sum_does_not_grow_with_its_length(library, axis, dtype):
    size, factors = 2**24 + 5, np.array([1.0, 2.0, -4.0])
    a, b = np.full((size, 1), 0.1, dtype), factors[None].astype(dtype)
    tenth, values = float(a[0, 0]), (a.T, b.T) if axis else (a, b)
    for name, expected in [
        ("sum", float(Fraction(tenth) * size) * factors),
        ("mean", tenth * factors),
        ("norm", tenth * math.sqrt(size) * abs(factors)),
    ]:
        got = read(reduce(library, x * y, name, *values, axis=axis))
        assert_allclose(got, expected, rtol=4 * float(np.finfo(dtype).eps))


@each_route
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_is_never_worse_than_a_pairwise_one(library, axis, dtype):
    """Each small term alone is lost on the large one, which takes every place in turn."""
    rounding = float(np.finfo(dtype).eps) / 2
    for size in [*range(2, 70), 129, 1001]:
        values = np.where(np.eye(size), 1, rounding).astype(dtype)
        got = read(reduce(library, MIXED, "sum", values, 1.0, axis=axis)[0]).astype(float)
        assert abs((got - 1) / rounding - (size - 1)).max() <= min(math.ceil(math.log2(size)), 6), size


@each_route
def test_sums_of_many_outputs_are_no_worse_than_pairwise_ones(library, dtype):
    rounding, factors = float(np.finfo(dtype).eps) / 2, 2.0 ** np.arange(20)
    expr = sp.ImmutableDenseNDimArray([int(factor) * x for factor in factors])
    for size in [2, 9, 32, 33, 64, 65, 128, 129, 1001, 40_001]:
        values = np.where(np.eye(min(size, 40), size), 1, rounding).astype(dtype)
        got = read(reduce(library, expr, "sum", values, axis=1)) / factors[:, None]
        assert abs((got - 1) / rounding - (size - 1)).max() <= min(math.ceil(math.log2(size)), 9), size


@each_route
def test_a_sum_of_terms_of_every_size_is_close_to_the_exact_one(library, dtype):
    values = np.random.default_rng(0).lognormal(0, 5, 300_007).astype(dtype)
    for terms in (values, np.sort(values)[::-1].copy(), values * sample(values.shape, dtype)):
        error = float(read(reduce(library, MIXED, "sum", terms, 1.0)[0])) - math.fsum(terms.tolist())
        assert abs(error) <= 3.5 * np.finfo(dtype).eps * abs(terms).sum(dtype=float)


@each_route
def test_a_sum_that_overflows_is_infinite(library, dtype):
    for (shape, axis), name in itertools.product(FEW, ["sum", "mean"]):
        got, _ = reduce(library, MIXED, name, np.full(shape, np.finfo(dtype).max / 4, dtype), -1.0, axis=axis)
        assert np.isneginf(read(got)).all()


@each_route
def test_counts_and_indices_are_exact_past_2_to_the_24_in_float32(library):
    values = np.full(2**24 + 9, 2, "float32")
    values[[5, 77]], values[-2] = 0, 3
    assert_holds(reduce(library, MIXED, "sum", values, 1.0)[1], 2**24 + 7)
    assert_holds(reduce(library, MIXED, "argmax", values, 1.0)[0], 2**24 + 7)


def in_each_layout(row):
    """Return the values alone, as rows and as columns, each with the axis to reduce."""
    rows = np.stack([row, row[::-1], np.roll(row, len(row) // 3)])
    return [(row, 0), (rows, 1), (rows.T.copy(), 0)]


@each_route
def test_a_norm_overflows_or_underflows_only_if_its_result_does(library, dtype):
    info, far = np.finfo(dtype), 1e200 if dtype == "float64" else 1e30
    plain, tiny, largest = sample(20_011), float(info.smallest_subnormal), float(info.max)
    rows = [plain * scale for scale in (far, 1 / far, 99 * tiny, float(info.tiny), largest / 200)]
    rows += [plain * np.logspace(-1, 1, plain.size, base=far), [3 * tiny, 4 * tiny], [0, largest, 1]]
    rows += [[far, 1, 1 / far], [0] * 999 + [1 / far]]
    rows += [plain[:99] * 2.0**power for power in range(info.minexp, info.maxexp - 4, 13)]
    for row in rows:
        row = np.array(row, dtype)
        for values, axis in in_each_layout(row):
            got = read(reduce(library, MIXED, "norm", values, 1.0, axis=axis)[0])
            assert ulps(got, math.hypot(*row.tolist())).max() <= 4, row
    assert_holds(reduce(library, MIXED, "norm", np.full(5, largest, dtype), 1.0)[0], np.array(np.inf, dtype))


@each_route
def test_a_product_overflows_or_underflows_only_if_its_result_does(library, dtype):
    info, far = np.finfo(dtype), 1e200 if dtype == "float64" else 1e30
    tiny, largest = float(info.smallest_subnormal), float(info.max)
    cases = [  # the factors, and how often each occurs
        *(([2, 0.5], 100_003), ([far, 1 / far], 1001), ([largest, tiny, 1 / largest / tiny], 33)),
        *(([-far], 1001), ([1 / far], 1001), ([far, 0], 1001), ([1 / far, np.inf], 1001), ([0, np.inf], 33)),
        *(([0.5], -info.minexp + 5), ([2], info.maxexp - 1), ([2], info.maxexp)),
    ]
    for factors, count in cases:
        factors = np.array(factors, dtype)
        with mpmath.workprec(200):
            expected = float(mpmath.fprod(factors.tolist()) ** count)
        roundings = 0 if 2 in factors or 0.5 in factors else count * len(factors)
        tiled, repeated = np.tile(factors, count), np.repeat(factors, count)
        for values, axis in in_each_layout(tiled) + in_each_layout(repeated):
            got = read(reduce(library, MIXED, "prod", values, 1.0, axis=axis)[0])
            assert ulps(got, expected).max() <= roundings, (factors, count)


@each_route
def test_the_exponent_of_a_product_is_exact_however_far_it_strays(library, dtype):
    power = np.finfo(dtype).maxexp - 5
    values = np.repeat(np.array([2.0**power, 2.0**-power], dtype), 2**22 + 1)
    for part, expected in [(values, 1), (values[: 2**22], np.inf), (values[-(2**22) :], 0)]:
        assert_holds(reduce(library, MIXED, "prod", part, 1.0)[0], np.array(expected, dtype))


@each_route
def test_complex_norms_and_products_keep_their_exponent_apart(library):
    for scale in (2.0**700, 2.0**-700):
        assert_allclose(
            read(reduce(library, x, "norm", np.full(10_000, (3 + 4j) * scale))), 500 * scale, 1e-15
        )
        values = np.repeat([(1 + 1j) * scale, (0.5 + 0.5j) / scale], 1001)
        assert_holds(reduce(library, x, "prod", values), 1j)


@each_route
@pytest.mark.parametrize("name", ["sum", "argmax"])
def test_new_sizes_and_scalars_compile_nothing(library, name, cache_folder):
    f = alkajit.lambdify([x, y], x * y, device=device_of(library))

    def files_after(extra):
        for shape, axis in [((1100,), 0), ((300_000,), 0), ((300, 300), 0), ((300, 300), 1)]:
            values = sample([size + extra for size in shape])
            assert_reduced(
                apply(library, f, name, values, 1.0 + extra, axis=axis), name, values * (1 + extra), axis
            )
        return {path for path in cache_folder.rglob("*") if path.is_file()}

    first = files_after(0)
    assert first
    assert files_after(1) == files_after(20) == files_after(77) == first


@each_route
def test_a_bad_axis_is_refused_before_and_after_a_good_one(library):
    values = np.ones((2, 3))
    for _ in range(2):
        for axis in (2, -3, 2**70, (0, 2), (1, 1), (0, -2)):
            with pytest.raises(alkajit.AxisError, match=r"ax[ie]s") as caught:
                reduce(library, MIXED, "sum", values, 1.0, axis=axis)
            assert all(
                isinstance(caught.value, base) for base in (ValueError, IndexError, alkajit.AlkajitError)
            )
        for axis in (1.0, True, np.True_, "1", (1.0,), (True,), (None,), ((1,),)):
            with pytest.raises(alkajit.ArgumentTypeError, match="axis"):
                reduce(library, MIXED, "sum", values, 1.0, axis=axis)
        for axis in (1, (1,)):
            check_mixed(library, "sum", values, 1.0, axis)


def test_only_batch_axes_can_be_named():
    with pytest.raises(alkajit.AxisError):
        alkajit.lambdify(x, sp.Matrix([x, 1])).sum(np.ones(3), axis=1)
    with pytest.raises(alkajit.AxisError):
        alkajit.lambdify([(x, y), T], x * y * T[0]).sum(np.ones((2, 3)), np.ones(4), axis=1)
    with pytest.raises(alkajit.AxisError):
        alkajit.lambdify(x, x).sum(1.0, axis=0)


def test_values_are_taken_and_refused_as_by_a_call():
    f = alkajit.lambdify([x, y], x - y)
    assert_holds(f.sum(y=1, x=[[1, 2], [3, 5]], axis=0), [2.0, 5.0])
    for values in [(1.0,), (np.ones(3), 1.0, 0), ("1", 1.0), ([np.ma.ones(3)], 1.0)]:
        with pytest.raises(alkajit.ArgumentTypeError):
            f.sum(*values)
    with pytest.raises(alkajit.ArgumentTypeError, match="keepdims"):
        f.sum(np.ones(3), 1.0, keepdims=True)
    with pytest.raises(alkajit.ShapeError):
        f.sum(np.ones(3), np.ones(4))


@pytest.mark.parametrize("name", ["axis", "out", "stream", "progress"])
def test_a_symbol_keeps_a_name_that_is_also_an_option(name):
    symbol, values, out = sp.Symbol(name), np.arange(6.0).reshape(2, 3), np.zeros(3)
    f = alkajit.lambdify([x, symbol], x + symbol)
    for _ in range(2):
        assert_holds(f.sum(values, **{name: 1}), 21.0)
        assert_holds(f.sum(**{name: 0, "x": values}), 15.0)
        assert f.sum(values, 1, axis=0, out=out, stream=None, progress=None) is out  # the name is free
        assert_holds(out, [5.0, 7.0, 9.0])


@pytest.mark.huge
@each("alkajit", STAGED)
def test_more_than_2_to_the_32_points(library):
    rows, columns = 65_537, 65_539
    a, b = np.ones((rows, 1)), np.ones(columns)
    a[-1], b[[-7, -2]] = 2, 3
    total, count = reduce(library, (x * y, x * y < 6), "sum", a, b)
    assert_holds(total, a.sum() * b.sum())
    assert_holds(count, rows * columns - 2)
    assert_holds(reduce(library, x * y, "argmax", a, b), rows * columns - 7)
    assert_holds(reduce(library, x * y, "sum", a, b, axis=0), a.sum() * b)
    assert_holds(reduce(library, x * y, "sum", a, b, axis=1), a[:, 0] * b.sum())
    assert_holds(reduce(library, x * y, "sum", np.broadcast_to(a[0], 2**32 + 5), 1.0), 2.0**32 + 5)


@each("numpy", "alkajit")
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(("targets", "sources"), [(5, 0), (0, 5), (0, 0), (1, 0)])
def test_a_sum_over_no_pairs_is_zero(library, targets, sources, axis):
    f = alkajit.lambdify([x, y], x * y, device=device_of(library))
    a, b = np.ones((targets, 1)), np.ones(sources)
    assert_array_equal(read(apply(library, f, "sum", a, b, axis=axis)), (a * b).sum(axis), strict=True)


@each("numpy", "alkajit")
def test_outputs_that_are_equal_only_once_optimised_get_their_own_kernel(library):
    values = np.full(300_000, 2.0)
    for second in x * y, sp.Mul(x, y, 1, evaluate=False):
        f = alkajit.lambdify([x, y], [x * y, second], device=device_of(library))
        for total in apply(library, f, "sum", values, values):
            assert_holds(total, 1_200_000.0)
