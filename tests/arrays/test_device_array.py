"""`DeviceArray`: slices, assignment, and the protocols through which other libraries take it."""

import gc
import pickle

import numpy as np
import pytest

import alkajit
from alkajit import to_device
from tests.support import x, y
from tests.support.libraries import (
    ALL,
    GPU,
    HOST,
    NUMPY_HAS_VERSIONS,
    DLPack,
    LegacyDLPack,
    assert_holds,
    each,
    inside,
    module_of,
    put,
)

pytestmark = pytest.mark.gpu
A = np.arange(120.0).reshape(4, 5, 6)
INDICES = {
    "all": np.s_[...],
    "row": np.s_[-1],
    "offset": np.s_[1:3],
    "element": np.s_[1, np.int64(2), -3],
    "strided": np.s_[::2, 1:, 1::3],
    "column": np.s_[..., 2],
    "new-axes": np.s_[None, 1, :, None],
    "reversed": np.s_[::-1, 1, ::-2],
    "empty": np.s_[:, 3:3],
    "past-the-end": np.s_[2:99],
}


def each_index(*names):
    names = names or list(INDICES)
    return pytest.mark.parametrize("index", [INDICES[name] for name in names], ids=names)


def address(array):
    return array.ptr if isinstance(array, alkajit.DeviceArray) else array.ctypes.data


@each_index()
def test_a_slice_is_numpys_view(index):
    array, expected = to_device(A), A[index]
    part = array[index]
    assert (part.ndim, part.size, part.nbytes) == (expected.ndim, expected.size, expected.nbytes)
    if expected.size and expected.ndim:
        assert part.strides == expected.strides
        assert address(part) - address(array) == address(expected) - address(A)
    del array  # the slice keeps the memory
    to_device(-A)
    assert_holds(part, expected)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "uint64", "complex64", "complex128"])
def test_strided_copies_move_whole_elements(dtype):
    expected = (A[0].ravel() % 7 * (1 + 2j if "complex" in dtype else 1)).astype(dtype)
    array = to_device(expected)
    array[:10] = array[::-3]
    expected[:10] = expected[::-3].copy()
    assert_holds(array[::2], expected[::2])


def test_it_iterates_over_rows_and_slices_compose():
    array = to_device(A)[::-1][1:, 2]
    assert len(array) == 3
    for row, expected in zip(array, A[::-1][1:, 2], strict=True):
        assert_holds(row, expected)
    with pytest.raises(alkajit.ArgumentTypeError, match="has no length"):
        len(array[0, 0])


@each_index("all", "element", "reversed", "empty")
def test_a_copy_has_its_own_memory(index):
    array = to_device(A)
    copied = array[index].copy()
    array[...] = -A
    assert_holds(copied, A[index])


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *[(index, IndexError) for index in (4, -5, (0, 5), (0, 0, 0, 0), (..., ...), 2**70)],
        *[(index, TypeError) for index in (1.0, True, [0, 1], A > 0, "a", np.s_[:1.5])],
        (np.s_[::0], ValueError),
    ],
)
def test_a_bad_index_reads_and_writes_nothing(index, error):
    array = to_device(A)
    for access in (lambda: array[index], lambda: array.__setitem__(index, 0)):
        with pytest.raises(error) as caught:
            access()
        assert isinstance(caught.value, alkajit.AlkajitError)
    assert_holds(array, A)


@each_index()
def test_assignment_equals_numpys(index):
    array, expected = to_device(A), A.copy()
    values = -np.array(A[index])
    last_axis = values[(slice(1),) * (values.ndim - 1) + (...,)] if values.size else values
    for value in (values, 7, values.astype("int8"), np.float32(0.1), last_axis):
        for given in (value, to_device(np.asarray(value, float) + 1)):
            array[index] = given
            expected[index] = value if given is value else np.asarray(value, float) + 1
            assert_holds(array, expected)


@each(*ALL)
def test_any_librarys_array_is_assigned(library):
    array, expected = to_device(A), A.copy()
    for index in (np.s_[1, :4, 1:], np.s_[..., 0]):
        array[index] = put(library, -A[..., 3])
        expected[index] = -A[..., 3]
    assert_holds(array, expected)


@each(*HOST)
def test_any_host_array_goes_to_the_device(library):
    assert_holds(to_device(put(library, A)), A)


def test_bfloat16_goes_to_the_device_as_float32():
    values = A.astype("float32")
    assert_holds(to_device(DLPack((values.view("uint32") >> 16).astype("uint16"), code=4)), values)


@each(*GPU)
def test_a_device_array_is_not_sent_again(library):
    with pytest.raises(alkajit.ArgumentTypeError, match="already on GPU 0"):
        to_device(put(library, A))


def test_a_value_that_does_not_fit_writes_nothing():
    values = np.arange(10, dtype="int16")
    array = to_device(values)
    for index, value, error, message in [
        (np.s_[8:12], values[:4], alkajit.ShapeError, r"shape \(4,\) does not fit into one of shape \(2,\)"),
        (np.s_[8:12], array[:4], alkajit.ShapeError, "does not fit"),
        (np.s_[10:], array[:4], alkajit.ShapeError, "does not fit"),
        (np.s_[:4], array[8:12], alkajit.ShapeError, "does not fit"),
        (0, [1, 2], alkajit.ShapeError, "does not fit"),
        (..., to_device(values.astype("uint16")), alkajit.ArgumentTypeError, "is uint16, not int16"),
        (..., 1j, alkajit.ArgumentTypeError, "the value is complex"),
        (..., "1", alkajit.ArgumentTypeError, "the value is of type str"),
        *[(..., bad, alkajit.ArgumentValueError, "does not fit into int16") for bad in (0.5, 2**15, np.nan)],
    ]:
        with pytest.raises(error, match=message):
            array[index] = value
    assert_holds(array, values)


@pytest.mark.parametrize(
    ("destination", "source"),
    [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[:], np.s_[:]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[::2], np.s_[: 2**19]),
        (np.s_[:], np.s_[5:6]),
    ],
    ids=["up", "down", "same", "reversed", "spread", "broadcast"],
)
def test_an_overlapping_copy_reads_before_it_writes(destination, source):
    expected = np.arange(2.0**20)
    array = to_device(expected)
    array[destination] = array[source]
    expected[destination] = expected[source].copy()
    assert_holds(array, expected)


@pytest.mark.parametrize("shape", [(2**13 + 3,), (2**20 + 7,), (3, 2**19 + 1), (1031, 33, 31)], ids=str)
def test_arrays_of_several_chunks_arrive_whole(shape):
    expected = np.random.default_rng(0).random(shape[::-1]).T
    array = to_device(expected)
    assert_holds(array, expected)
    for index in (np.s_[1:-1], np.s_[..., ::-2]):
        values = -expected[index]
        array[index] = expected[index] = values
        values[...] = 0  # the caller's array is free at once
        assert_holds(array[index], expected[index])
    assert_holds(array, expected)


def test_it_is_neither_made_directly_nor_pickled():
    with pytest.raises(alkajit.ArgumentTypeError, match="to_device"):
        alkajit.DeviceArray((3,))
    with pytest.raises(alkajit.ArgumentTypeError, match="cannot be pickled"):
        pickle.dumps(to_device(A))


def from_dlpack(library, array):
    module = module_of(library)
    return (module.dlpack if library == "jax-gpu" else module).from_dlpack(array)


@each("cupy", "torch-gpu")
@pytest.mark.parametrize("protocol", [DLPack, LegacyDLPack])
@each_index("offset", "element", "strided", "new-axes", "reversed", "empty")
def test_dlpack_exports_any_slice(library, protocol, index):
    assert_holds(from_dlpack(library, protocol(to_device(A)[index])), A[index])


@pytest.mark.parametrize("values", [A, A[0, 0, 1], A[:, :0]], ids=["full", "0-d", "empty"])
def test_dlpack_exports_to_jax(values):
    values = values.astype("float32")
    assert_holds(from_dlpack("jax-gpu", to_device(values)), values)


@each("cupy", "torch-gpu")
def test_dlpack_keeps_the_dtype(library):
    for dtype in ("bool", "int8", "uint8", "int64", "float32", "complex64", "complex128"):
        assert_holds(from_dlpack(library, to_device(A.astype(dtype))), A.astype(dtype))


@each("cupy", "torch-gpu")
def test_a_consumer_shares_the_memory_and_keeps_it(library):
    array = to_device(A)
    taken = from_dlpack(library, array[1:])
    array[...] = -A
    del array
    gc.collect()
    others = [to_device(A) for _ in range(20)]
    assert_holds(taken, -A[1:])
    assert_holds(others[-1], A)


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0), (2, 0)], ids=str)
def test_the_capsule_is_as_dlpack_specifies(max_version):
    part = to_device(A)[1:, ::2]
    capsule = part.__dlpack__(max_version=max_version)
    tensor = inside(capsule)
    assert part.__dlpack_device__() == (tensor.device_type, tensor.device_id) == (2, 0)
    assert (tensor.code, tensor.bits, tensor.lanes, tensor.ndim) == (2, 64, 1, 3)
    assert (tensor.shape[:3], tensor.strides[:3]) == ([3, 3, 6], [30, 12, 1])
    assert tensor.data + tensor.byte_offset == part.ptr
    if max_version and max_version[0]:
        assert (tensor.major, tensor.flags) == (1, 0)
    else:
        assert not hasattr(tensor, "major")


class Asking(DLPack):
    """`changes` are options that the consumer would not pass by itself."""

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.changes)


@pytest.mark.parametrize("copy", [True, False, None])
def test_dlpack_copies_only_when_asked(copy):
    array = to_device(A)
    taken = from_dlpack("cupy", Asking(array, copy=copy, dl_device=(2, 0)))
    array[...] = -A
    assert_holds(taken, A if copy else -A)


@pytest.mark.parametrize(
    ("index", "copy"), [(np.s_[:], True), (np.s_[::-1], None)], ids=["asked", "reversed"]
)
def test_a_copy_is_flagged_as_one(index, copy):
    """Without the flag, a consumer would expect its writes to reach the array."""
    capsule = to_device(A)[index].__dlpack__(max_version=(1, 0), copy=copy)
    assert inside(capsule).flags & 2


@pytest.mark.skipif(not NUMPY_HAS_VERSIONS, reason="NumPy cannot ask for a device")
@each_index("all", "element", "reversed", "empty")
def test_dlpack_exports_to_the_host_when_asked(index):
    assert_holds(np.from_dlpack(to_device(A)[index], device="cpu"), A[index])


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (-1, {"copy": False}),
        (1, {"copy": False, "dl_device": (1, 0)}),
        (1, {"dl_device": (2, 1)}),
        (1, {"dl_device": (10, 0)}),
    ],
    ids=str,
)
def test_an_export_that_cannot_be_made_is_a_buffer_error(step, options):
    with pytest.raises(BufferError) as caught:
        to_device(A)[::step].__dlpack__(max_version=(1, 0), **options)
    assert isinstance(caught.value, alkajit.ExportError)


@each_index("offset", "strided", "reversed", "empty")
def test_the_cuda_array_interface_describes_a_slice(index):
    array, expected = to_device(A), A[index]
    interface = array[index].__cuda_array_interface__
    start = array.ptr + address(expected) - address(A) if expected.size else 0
    assert (interface["version"], interface["data"]) == (3, (start, False))
    assert interface["stream"] != 0
    for field in ("shape", "typestr", "strides"):
        assert interface[field] == expected.__array_interface__[field]


@each("cupy", "torch-gpu", "numba")
def test_the_cuda_array_interface_shares_the_memory(library):
    module, array = module_of(library), to_device(A)
    if library == "torch-gpu":
        taken = module.as_tensor(array[1:], device="cuda")
    else:
        taken = module.asarray(array[1:]) if library == "cupy" else module.as_cuda_array(array[1:])
    array[...] = -A
    assert_holds(array, -A)
    assert_holds(taken, -A[1:])


@pytest.mark.parametrize(
    ("columns", "out"),
    [
        (np.s_[1:3], np.s_[3:]),
        (np.s_[1:3], np.s_[1:3]),
        (np.s_[1:3], np.s_[2:4]),
        (np.s_[1:3], np.s_[:2]),
        (np.s_[::4, ::-1], np.s_[:2]),
        (np.s_[:2, 1:500], np.s_[::-4, 3::2]),
    ],
    ids=["apart", "in-place", "up", "down", "reversed", "strided"],
)
def test_the_flat_kernel_takes_slices(columns, out):
    kernel = alkajit.compile_cuda([x + y, x - y], [x, y])
    for as_columns in (lambda block: block, list):
        expected = np.arange(5000.0).reshape(5, 1000) ** 2
        array, (a, b) = to_device(expected), expected[columns].copy()
        assert_holds(kernel.call_batch(as_columns(array[columns])), [a + b, a - b])
        kernel.call_batch(as_columns(array[columns]), out=array[out])
        expected[out] = a + b, a - b
        assert_holds(array, expected)
