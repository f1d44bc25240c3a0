"""`out=`. Most calls are made twice, as a repeated layout takes the fast path."""

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import alkajit
from tests.support import x, y
from tests.support.libraries import (
    ALL,
    NEVER_REVERSED,
    STAGED,
    assert_holds,
    each,
    each_writable,
    function,
    module_of,
    put,
    view,
)

A, B = np.random.default_rng(0).integers(1, 99, (2, 37)).astype(float)
ZEROS = np.zeros(37)
XY, ONE, TWO = (x, y), 2 * x - y, (x + y, x - y)
each_route = each("numpy", STAGED, "cupy", "torch-gpu", "alkajit")


@each_writable
@pytest.mark.parametrize("shape", [(37,), (0,), ()], ids=["full", "empty", "0-d"])
def test_out_is_filled_and_returned(library, shape):
    for a in (np.resize(A, shape), np.resize(B, shape)):
        out = put(library, np.zeros(shape))
        assert function(XY, ONE, library)(put(library, a), 1.0, out=out) is out
        assert_holds(out, 2 * a - 1)


@each("numpy", "torch", "cupy", "torch-gpu", "alkajit")
def test_numbers_and_host_arrays_go_to_wherever_out_is(library):
    f = function(XY, ONE)
    for value in (3.0, 4.0, A, B):
        assert_holds(f(value, 1.0, out=put(library, 0 * value)), 2 * value - 1)


@each("cupy", "jax-gpu", "alkajit")
@each("cupy", "torch-gpu", "numba", "dlpack-gpu", argument="other")
def test_out_may_be_of_another_library(library, other):
    for a in (A, B):
        assert_holds(function(XY, ONE)(put(library, a), 1.0, out=put(other, ZEROS)), 2 * a - 1)


@each_route
def test_out_mirrors_the_containers(library):
    device = "cuda" if library == STAGED else "auto"
    f = alkajit.lambdify(XY, {"pair": [x, (x > y,)], "matrix": sp.Matrix([[y, 1]])}, device=device)
    for a, b in [(A, B), (B, A)]:
        first, condition, matrix = (put(library, array) for array in (ZEROS, ZEROS > 0, [[ZEROS, ZEROS]]))
        out = {"matrix": matrix, "pair": (first, [condition])}
        assert f(put(library, a), put(library, b), out=out) is out
        assert_holds(first, a)
        assert_holds(condition, a > b)
        assert_holds(matrix, [[b, ZEROS + 1]])


@each_writable
@pytest.mark.parametrize("index", [np.s_[:], 0], ids=["columns", "point"])
def test_one_array_takes_a_list_in_its_rows(library, index):
    for a, b in [(A[index], B[index]), (B[index], A[index])]:
        out = put(library, [0 * a, 0 * a])
        assert function(XY, TWO, library)(put(library, a), put(library, b), out=out) is out
        assert_holds(out, [a + b, a - b])


def test_as_in_numpy_out_may_be_none_or_a_tuple_of_one():
    f, out = function(XY, ONE), ZEROS.copy()
    assert_holds(f(A, B, out=None), 2 * A - B)
    f(A, B, out=(out,))
    assert_holds(out, 2 * A - B)


@pytest.mark.parametrize(
    ("expr", "out", "error", "message"),
    [
        (x, [0.0] * 37, TypeError, "out is of type list"),
        (x, np.ma.zeros(37), TypeError, "out is of type MaskedArray"),
        ([x, x], [ZEROS], ValueError, "out has 1 items, but the result has 2"),
        ([x, x], np.zeros((3, 37)), ValueError, "out has 3 items, but the result has 2"),
        ([x, x], 0.0, TypeError, "out is of type float"),
        ([x, x], [ZEROS, None], TypeError, r"out\[1\] is of type NoneType"),
        ({"a": x}, [ZEROS], TypeError, "out is not a dict"),
        ({"a": x}, {"a": ZEROS, "b": ZEROS}, TypeError, "out is not a dict with the result's keys"),
        ({"a": [x]}, {"a": [ZEROS[1:]]}, ValueError, r"out\['a'\]\[0\] has shape \(36,\)"),
    ],
)
def test_the_wrong_container_is_refused(expr, out, error, message):
    with pytest.raises(error, match=message) as caught:
        alkajit.lambdify(x, expr)(A, out=out)
    assert isinstance(caught.value, alkajit.AlkajitError)


def assert_refused_before_any_write(library, bad, error, message):
    """Both before and after a good call that looks alike."""
    f, a, b = function(XY, TWO, library), put(library, A), put(library, B)
    for _ in range(2):
        good = put(library, ZEROS)
        with pytest.raises(error, match=r"out\[1\] " + message):
            f(a, b, out=[good, bad])
        assert_holds(good, ZEROS)
        f(a, b, out=[good, put(library, ZEROS)])
        assert_holds(good, A + B)


@each_writable
def test_the_wrong_shape_or_dtype_is_refused(library):
    for bad in (ZEROS[1:], ZEROS[None], np.zeros((2, 37))):
        assert_refused_before_any_write(library, put(library, bad), alkajit.ShapeError, "has shape")
    for dtype in ("float32", "int64", "complex128"):
        bad = put(library, ZEROS.astype(dtype))
        assert_refused_before_any_write(library, bad, alkajit.ArgumentTypeError, f"has dtype {dtype}")


def test_the_wrong_byte_order_is_refused():
    swapped = np.zeros(37, ZEROS.dtype.newbyteorder())
    assert_refused_before_any_write("numpy", swapped, alkajit.ArgumentTypeError, "has dtype [<>]f8")


@each("cupy", "torch-gpu", "alkajit")
@each("numpy", "torch", "dlpack", argument="host")
def test_a_host_out_for_device_arrays_is_refused(library, host):
    message = "is on the host, but x is on GPU 0"
    assert_refused_before_any_write(library, put(host, ZEROS), alkajit.ArgumentValueError, message)


@each(*ALL, STAGED, but=("legacy-dlpack", "legacy-dlpack-gpu", "cupy", "numba", "alkajit"))  # they cannot say
def test_a_read_only_out_is_refused(library):
    bad = put(library, ZEROS, flags=1) if "dlpack" in library else put(library, ZEROS)
    if isinstance(bad, np.ndarray):
        bad.flags.writeable = False
    elif library == "interface":
        bad.changes = {"data": (bad.array.data.ptr, True)}
    elif library.startswith("torch"):
        bad = module_of(library)._neg_view(bad)
    others = {"jax": "numpy", "jax-gpu": "cupy"}.get(library, library)
    assert_refused_before_any_write(others, bad, alkajit.ArgumentValueError, "is read-only")


@each("dlpack", "dlpack-gpu")
def test_an_out_that_its_producer_copied_is_refused(library):
    copied = put(library, ZEROS, flags=2)
    assert_refused_before_any_write(library, copied, alkajit.ArgumentValueError, "is read-only")


@each("numpy", "torch", "cupy", "torch-gpu")
def test_a_broadcast_out_is_refused(library):
    bad = view(put(library, [0.0]), lambda array, module: module.broadcast_to(array, (37,)))
    assert_refused_before_any_write(library, bad, alkajit.ArgumentValueError, "is broadcast")


@each("torch", "torch-gpu")
def test_an_out_that_requires_a_gradient_is_refused(library):
    bad = put(library, ZEROS).requires_grad_()
    assert_refused_before_any_write(library, bad, alkajit.UnsupportedError, "carries a gradient")


@each_writable
def test_arguments_swap_in_place(library):
    a, b = put(library, A), put(library, B)
    for _ in range(2):
        function(XY, TWO, library)(a, b, out=[b, a])
    assert_holds(a, -2 * B)
    assert_holds(b, 2 * A)


@each("numpy", STAGED, "cupy")
@pytest.mark.parametrize("count", [3, 256, 257])
def test_a_state_steps_in_place(library, count):
    """A kernel loads at most 256 arrays before its first store."""
    q = sp.symbols(f"q:{count}")
    f = function((q,), sp.ImmutableDenseNDimArray([q[i - 1] - q[i] for i in range(count)]), library)
    expected = np.random.default_rng(1).integers(99, size=(count, 37)).astype(float)
    state = put(library, expected)
    for _ in range(2):
        f(state, out=state)
        expected = np.roll(expected, 1, 0) - expected
        assert_holds(state, expected)


@each_route
def test_a_sparse_result_is_cleared_after_its_arguments_are_read(library):
    f = function(XY, sp.ImmutableMatrix(sp.diag(x * y, sp.zeros(18), y)), library)
    expected = np.zeros((20, 20, 37))
    expected[0, 0], expected[-1, -1] = A * (A + 1), A + 1
    for _ in range(2):
        out = put(library, A + np.eye(20)[..., None])
        assert_holds(f(out[3, 4], out[0, 0], out=out), expected)


@each_route
def test_a_table_is_overwritten_after_all_of_it_is_read(library):
    table, i, n = sp.IndexedBase("table"), sp.Symbol("i", integer=True), 100_003
    values, indices = np.arange(n) % 89.0, np.arange(n)[::-1]
    for expr, expected in [
        (table[i], values[::-1]),
        (table[1] + table[2] * i, 1 + 2.0 * indices),
        (sp.Sum(table[x], (x, 0, 99)) + i, values[:100].sum() + indices),
    ] * 2:
        array = put(library, values)
        assert_holds(function((table, i), expr, library)(array, put(library, indices), out=array), expected)


@each_route
def test_complex_arrays_are_overwritten_in_place(library):
    f, z = function((x,), x**2, library), A + 1j * B
    array = put(library, z)
    for _ in range(2):
        assert_holds(f(array, out=array), z := z * z)


@each("numpy", STAGED, "cupy", "torch-gpu")
def test_out_may_start_where_a_narrower_argument_does(library):
    f, values = function(XY, ONE, library), np.arange(2**18, dtype="int32")
    for _ in range(2):
        integers = put(library, values)
        out = view(integers, lambda array, module: array.view(module.float64))
        assert_holds(f(integers[: 2**17], 1.0, out=out), 2.0 * values[: 2**17] - 1)


@each_route
def test_an_overlap_is_seen_after_a_call_with_the_same_layout_and_none(library):
    """Shifts of 16 bytes leave the alignment as it was."""
    f, n = function(XY, ONE, library), 2**19
    for start, out_start in [(0, n), (0, 0), (0, 2), (2, 0), (0, n - 2), (n - 2, 0)]:
        expected = np.arange(2.0 * n)
        memory = put(library, expected)
        f(memory[start : start + n], 1.0, out=memory[out_start : out_start + n])
        expected[out_start : out_start + n] = 2 * expected[start : start + n] - 1
        assert_holds(memory, expected)


@each_route
def test_out_may_hold_a_broadcast_argument(library):
    f, values = function(XY, ONE, library), np.arange(2.0**18).reshape(512, 512)
    for index in [np.s_[0], np.s_[:, :1], np.s_[0, 1, ...]] * 2:
        array = put(library, values)
        assert_holds(f(array, array[index], out=array), 2 * values - values[index])


@st.composite
def three_slices(draw, steps):
    """Of equal length, within 120 elements."""
    count, slices = draw(st.sampled_from([1, 5, 33])), []
    for step in draw(st.tuples(*[st.sampled_from(steps)] * 3)):
        low = draw(st.integers(0, 8))
        high = low + abs(step) * (count - 1)
        slices.append(slice(low, high + 1, step) if step > 0 else slice(high, low - 1 if low else None, step))
    return slices


@each("numpy", STAGED, "torch", "dlpack", "cupy", "torch-gpu", "alkajit", "interface")
@settings(max_examples=60)
@given(data=st.data())
def test_any_overlap_gives_numpys_result(library, data):
    slices = data.draw(three_slices([1, 1, 1, 2, 3] + [-1, -2] * (library not in NEVER_REVERSED)))
    expected = np.arange(120.0) ** 2
    memory = put(library, expected)
    for _ in range(2):
        a, b, out = (view(memory, index) for index in slices)
        function(XY, ONE, library)(a, b, out=out)
        np.subtract(2 * expected[slices[0]], expected[slices[1]], out=expected[slices[2]])
        assert_holds(memory, expected)


@each_writable
def test_strided_outs_leave_what_is_between_them(library):
    for a, b in [(A, B), (B, A)]:
        memory = put(library, np.zeros((37, 3)))
        out = [view(memory, np.s_[:, 2]), view(memory, np.s_[:, 0])]
        function(XY, TWO, library)(put(library, a), put(library, b), out=out)
        assert_holds(memory, np.transpose([a - b, ZEROS, a + b]))


@each("numpy", STAGED, "torch", "cupy", "torch-gpu")
def test_an_array_is_transposed_in_place(library):
    expected = np.outer(A, B)
    array = put(library, expected)
    for _ in range(2):
        function(XY, ONE, library)(array, 1.0, out=array.T)
        assert_holds(array, expected := 2 * expected.T - 1)


@each("numpy", STAGED, "cupy")
def test_an_out_that_is_aligned_only_as_far_as_it_must_be_is_filled(library):
    f, z = function((x,), x**2, library), A + 1j * B
    for start in (0, 1, 0, 1):
        memory = put(library, np.zeros(75))
        f(put(library, z), out=memory[start : start + 74].view(complex))
        assert_holds(memory, np.insert((z * z).view(float), 0 if start else 74, 0))


@each_route
@pytest.mark.parametrize("step", [1, 2])
def test_outs_that_overlap_each_other_are_refused(library, step):
    f, a, b = function(XY, TWO, library), put(library, A), put(library, B)
    for shift in (0, 2, 36):
        memory = put(library, np.zeros(200))
        with pytest.raises(alkajit.ArgumentValueError, match="arrays 0 and 1 of out overlap"):
            f(a, b, out=[memory[::step][:37], memory[::step][shift : shift + 37]])
        assert_holds(memory, np.zeros(200))
        f(a, b, out=[memory[::step][:37], memory[::step][38:75]])


@each("torch", "torch-gpu")
def test_autograd_learns_of_the_write(library):
    f, tensor = function(XY, TWO), put(library, [A, B])
    for _ in range(2):
        loss = (put(library, [A, B]).requires_grad_() * tensor).sum()
        f(tensor[0], tensor[1], out=tensor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert_holds(tensor, [2 * A, 2 * B])


@each("torch", "torch-gpu")
def test_inference_tensors_and_parameters_are_written(library):
    torch, f = module_of(library), function(XY, ONE)
    parameter = torch.nn.Parameter(put(library, A))
    with torch.inference_mode():
        for tensor in (put(library, A), parameter):
            for _ in range(2):
                f(tensor, 1.0, out=tensor)
            assert_holds(tensor, 4 * A - 3)


@pytest.mark.parametrize("name", ["out", "stream", "progress"])
def test_a_symbol_keeps_a_name_that_is_also_an_option(name):
    symbol = sp.Symbol(name)
    f, b = alkajit.lambdify([x, symbol], 2 * x - symbol), B.copy()
    for _ in range(2):
        assert_holds(f(A, **{name: b}), 2 * A - B)
        assert_holds(f(**{name: b, "x": A}), 2 * A - B)
        assert_holds(b, B)
        assert_holds(f(A, b, out=(out := ZEROS.copy())), 2 * A - B)  # given by position, it frees the name
        assert_holds(out, 2 * A - B)
