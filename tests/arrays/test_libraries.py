"""Arrays of other libraries, in and out. Most calls are made twice, since a repeat takes the fast path."""

import contextlib
import copy
import gc
import sys
import time

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.arrays import dlpack
from alkajit.runtime.cuda import device as gpu
from tests.support import x, y
from tests.support.libraries import (
    ALL,
    GPU,
    HOST,
    IMMUTABLE,
    NEVER_REVERSED,
    NUMPY_HAS_VERSIONS,
    STAGED,
    DLPack,
    assert_holds,
    each,
    enable_x64,
    function,
    inside,
    library_of,
    module_of,
    put,
    result_library,
    view,
)

A, B = np.random.default_rng(0).integers(1, 99, (2, 6, 10)).astype(float)
f = function((x, y), 2 * x - y)
DLPACKS = ("dlpack", "legacy-dlpack", "dlpack-gpu", "legacy-dlpack-gpu")


def assert_result(result, expected, library):
    assert library_of(result) == result_library(library)
    assert_holds(result, expected)


@each(*ALL)
@pytest.mark.parametrize("index", [np.s_[:], np.s_[:0], np.s_[1, 2]], ids=["full", "empty", "0-d"])
def test_a_librarys_arrays_give_new_arrays_of_that_library(library, index):
    a, b = A[index], B[index]
    results = [f(put(library, a + shift), put(library, b)) for shift in range(3)]
    for shift, result in enumerate(results):
        assert_result(result, 2 * (a + shift) - b, library)


@pytest.mark.parametrize(
    "libraries",
    [
        pytest.param(names.split(), id=names, marks=[pytest.mark.gpu] * (names.split()[-1] in GPU))
        for names in [  # the two arguments, and the result
            *(
                "numpy dlpack numpy",
                "numpy torch torch",
                "dlpack jax jax",
                "torch jax torch",
                "jax torch jax",
            ),
            *("numpy cupy cupy", "torch cupy cupy", "jax torch-gpu torch-gpu", "torch alkajit alkajit"),
            *("cupy torch-gpu cupy", "torch-gpu cupy torch-gpu", "torch-gpu torch torch-gpu"),
            *("jax-gpu cupy jax-gpu", "cupy jax-gpu cupy", "cupy alkajit cupy", "numba interface alkajit"),
            *("torch-gpu dlpack-gpu torch-gpu", "dlpack-gpu dlpack alkajit"),
        ]
    ],
)
def test_in_a_mixed_call_the_first_device_array_decides(libraries):
    first, second, result = libraries
    for a in (A, B):
        assert_result(f(put(first, a), put(second, B[0])), 2 * a - B[0], result)


@each(*ALL, but=IMMUTABLE)
@pytest.mark.parametrize(
    "index", [np.s_[1:], np.s_[:, 3], np.s_[1::2, 1:8:3]], ids=["offset", "column", "grid"]
)
def test_slices_are_read(library, index):
    for a, b in [(A, B), (B, A)]:
        assert_holds(f(view(put(library, a), index), view(put(library, b), index)), (2 * a - b)[index])


@each(*ALL, but=IMMUTABLE + NEVER_REVERSED)
def test_reversed_arrays_are_read(library):
    for a in (A, B):
        assert_holds(f(view(put(library, a), np.s_[::-1, ::-1]), put(library, B)), 2 * a[::-1, ::-1] - B)


@each("numpy", "torch", "dlpack", "cupy", "torch-gpu", "dlpack-gpu", "legacy-dlpack-gpu", "interface")
def test_arrays_that_differ_only_in_strides_are_told_apart(library):
    square = A[:, :6]
    layouts = [lambda a, _: a, lambda a, _: a.T]
    if NUMPY_HAS_VERSIONS or library != "dlpack":  # older NumPy exports nothing read-only
        layouts.append(lambda a, module: module.broadcast_to(a[1], (6, 6)))
    for layout in layouts * 2:
        assert_holds(f(view(put(library, square), layout), 1), 2 * layout(square, np) - 1)


@each(*ALL)
def test_every_real_dtype_is_converted(library):
    integers = [np.dtype(kind + size) for kind in "iu" for size in "1248"]
    arrays = [np.array([np.iinfo(dtype).min, 3, np.iinfo(dtype).max], dtype) for dtype in integers]
    arrays += [np.array([-0.1, 6e-8, np.inf], dtype) for dtype in ("f2", "f4", "f8")] + [A[0, :3] > 60]
    symbols = sp.symbols(f"a:{len(arrays)}")
    for _ in range(2):
        results = function(symbols, symbols)(*(put(library, array) for array in arrays))
        for result, array in zip(results, arrays, strict=True):
            assert_result(result, array.astype(float), library)


@each(*ALL)
@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
def test_complex_arrays_keep_their_precision(library, dtype):
    for z in ((A + 1j * B).astype(dtype), (B - 1j * A).astype(dtype)):
        assert_result(f(put(library, z), 1j), (2 * z - 1j).astype(dtype), library)


@each("numpy", "torch", "jax", "cupy", "torch-gpu", "jax-gpu", *DLPACKS)
@pytest.mark.parametrize("index", [np.s_[:], np.s_[1, 2]], ids=["full", "0-d"])
def test_bfloat16_is_computed_and_returned_in_float32(library, index):
    values = np.array(A[index] / 8, "float32")
    bits = np.array(values.view("uint32") >> 16, "int16")  # exact, as the values have seven bits
    if library in DLPACKS:
        array = put(library, bits, code=4)
    elif library.startswith("torch"):
        array = put(library, bits).view(module_of(library).bfloat16)
    else:
        array = put(library, bits.view(pytest.importorskip("ml_dtypes").bfloat16))
    for _ in range(2):
        assert_result(f(array, 1024.125), np.float32(2) * values - np.float32(1024.125), library)


@each(*ALL)
def test_groups_and_tables_give_matrices_and_conditions(library):
    table, i = sp.IndexedBase("table"), sp.Symbol("i", integer=True)
    g = function(((x, y), table, i), (sp.ImmutableMatrix([[x, 1], [table[i], x * y]]), x > y))
    indices = np.arange(10) * 7 % 10
    for a in (A, B):
        matrix, condition = g(put(library, a[:2]), put(library, a[2]), put(library, indices))
        assert_result(matrix, [[a[0], np.ones(10)], [a[2][indices], a[0] * a[1]]], library)
        assert_result(condition, a[0] > a[1], library)


@each(*ALL)
def test_a_vector_for_a_group_is_one_point(library):
    g = function(((x, y),), 2 * x - y)
    for point in (A[0, :2], B[0, :2]):
        assert_result(g(put(library, point)), 2 * point[0] - point[1], library)
    with pytest.raises(alkajit.ShapeError, match="takes 2 values"):
        g(put(library, A))


@pytest.mark.gpu
def test_results_come_from_cupys_current_allocator():
    cupy, array = module_of("cupy"), put("cupy", A)
    pool, results = cupy.cuda.MemoryPool(), []
    with cupy.cuda.using_allocator(pool.malloc):
        for count in (1, 2):
            results.append(f(array, array))
            assert pool.used_bytes() >= count * A.nbytes
    assert_holds(results[1], A)


@pytest.mark.gpu
def test_results_come_from_torchs_allocator():
    torch, array = module_of("torch-gpu"), put("torch-gpu", A)
    for _ in range(2):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        result = f(array, array)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
        assert_holds(result, A)


@each("jax", "jax-gpu")
def test_jax_does_not_narrow_a_float64_result(library):
    jax, integers = module_of(library), np.array([2**24 + 1, 2**30 + 1], "int32")
    with enable_x64(False):
        result = f(put(library, integers), 0.1)
        assert not jax.config.jax_enable_x64
    assert_result(result, 2.0 * integers - 0.1, library)


@each("jax", "jax-gpu")
def test_jax_tracers_and_constants_in_a_trace_work(library):
    jax, values = module_of(library), A.astype("float32")
    array = put(library, values)
    assert_result(jax.jit(lambda traced: traced + f(array, array))(array), 2 * values, library)
    assert_result(jax.jit(lambda traced: f(array, traced))(array), values, library)


@each("torch", "torch-gpu")
def test_a_gradient_is_never_lost_in_silence(library):
    torch = module_of(library)
    for tensor in (put(library, A).requires_grad_(), torch.nn.Parameter(put(library, A))):
        for _ in range(2):
            assert_holds(torch.autograd.grad(f(tensor, 1).sum(), tensor)[0], np.full_like(A, 2))
            with torch.no_grad():
                assert_result(f(tensor, 1), 2 * A - 1, library)


@each("torch", "torch-gpu")
def test_a_tangent_is_never_lost_in_silence(library, monkeypatch):
    forward, tensor = module_of(library).autograd.forward_ad, put(library, A)
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or make_dual compiles its rules, slowly and with warnings
    assert_holds(f(tensor, 1), 2 * A - 1)
    with forward.dual_level():
        assert_holds(forward.unpack_dual(f(forward.make_dual(tensor, put(library, B)), 1)).tangent, 2 * B)


@each("torch", "torch-gpu")
def test_a_tensor_can_still_be_resized(library):
    tensor = put(library, A).clone()
    assert_holds(f(tensor, 1), 2 * A - 1)
    assert tensor.resize_(10**5).shape == (10**5,)


@each("torch", "torch-gpu")
def test_torchs_lazy_conjugates_and_negatives_are_honoured(library):
    z = A + 1j * B
    tensor = put(library, z)
    for given, values in [
        (tensor, z),
        (tensor.conj(), z.conj()),
        (tensor.imag, B),
        (tensor.conj().imag, -B),
    ] * 2:
        assert_holds(f(given, 1j), 2 * values - 1j)


@each("torch", "torch-gpu")
def test_tensors_without_plain_values_are_refused(library):
    torch, tensor = module_of(library), put(library, A)
    assert_holds(f(tensor, 1), 2 * A - 1)
    for bad, message in [
        (put("torch", A).to_sparse().to(tensor.device), "x is a torch.sparse_coo tensor"),
        (tensor.to("meta"), "x is a .* on meta"),
        (tensor.view(torch.float8_e4m3fn), "x has dtype torch.float8"),
        (tensor.as_subclass(type("WithUnits", (torch.Tensor,), {})), "x is of type WithUnits"),
    ]:
        with pytest.raises(alkajit.ArgumentTypeError, match=message):
            f(bad, 1)


@each(*DLPACKS)
def test_dlpacks_byte_offset_and_missing_strides_are_honoured(library):
    first_rows = view(put(library, A, byte_offset=A[:2].nbytes, strides=None), np.s_[:4])
    assert_holds(f(first_rows, 1), 2 * A[2:] - 1)


@each("dlpack")
def test_pinned_memory_is_read_on_the_host(library):
    assert_result(f(put(library, A, device=(3, 0), device_type=3), 1), 2 * A - 1, library)


@pytest.mark.gpu
def test_managed_memory_is_read_and_written_on_the_gpu():
    cupy = module_of("cupy")
    managed = cupy.ndarray(A.shape, A.dtype, cupy.cuda.malloc_managed(A.nbytes))
    managed.set(np.ascontiguousarray(A))
    f(DLPack(managed), 1, out=DLPack(managed))
    assert_result(f(DLPack(managed), 0), 4 * A - 2, "dlpack-gpu")


@each("dlpack", "dlpack-gpu")
def test_a_producers_bfloat16_tensor_is_left_as_it_was(library):
    class Keeping(DLPack):
        def __dlpack__(self, **options):
            self.tensor = inside(capsule := super().__dlpack__(**options))
            return capsule

    producer = Keeping(put(library, np.zeros(3, "int16")).array, code=4)
    owner = dlpack.read("x", producer, None)
    assert (owner.shape, producer.tensor.code) == ((3,), 4)


@each("dlpack", "dlpack-gpu")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"major": 2}, "y has version 2 of DLPack"),
        ({"device": (10, 0)}, "y is on a device of DLPack's type 10"),
        ({"code": 3}, "y, of type DLPack, cannot be read"),
        ({"lanes": 2}, "y, of type DLPack, cannot be read"),
    ],
    ids=["version", "device", "opaque", "vectors"],
)
def test_an_unknown_kind_of_tensor_is_refused_and_released(library, changes, message):
    array = put(library, A, **changes)
    with released(array), pytest.raises(alkajit.ArgumentTypeError, match=message):
        f(1, array)


@each(*DLPACKS)
def test_the_producer_is_released_exactly_once(library):
    array = put(library, A)
    with released(array):
        result = f(array, array)
        assert_holds(f(array, 1, out=array), 2 * A - 1)
        with pytest.raises(alkajit.ShapeError):
            f(array, A.T)
    assert_holds(result, A)


@contextlib.contextmanager
def released(wrapper):
    """Each capsule holds a reference to the array, which its deleter drops."""
    before = sys.getrefcount(wrapper.array)
    yield
    for _ in range(50):  # on a GPU, a thread releases it once the kernel has run
        if (after := sys.getrefcount(wrapper.array)) == before:
            break
        gc.collect()
        time.sleep(0.05)
    assert after == before


@pytest.mark.gpu
def test_a_faulty_cuda_array_interface_never_reaches_a_kernel():
    array = put("interface", A)
    address = array.array.data.ptr
    for changes, error, message in [
        ({"mask": array.array}, TypeError, "x has a mask"),
        ({"version": 4}, TypeError, "x has version 4"),
        ({"typestr": ">f8"}, TypeError, "x has dtype >f8"),
        ({"data": None}, TypeError, "x, of type Interface, cannot be read"),
        ({"data": (0, False)}, ValueError, "x has no memory"),
        ({"data": (address + 4, False)}, ValueError, "x is not aligned"),
        ({"strides": (76, 8)}, ValueError, "x is not aligned"),
        ({"data": (A.ctypes.data, False)}, ValueError, "x does not lie in a GPU's memory"),
        ({"data": (4096, False)}, ValueError, "x does not lie in a GPU's memory"),
        ({"shape": (2**44, 10)}, ValueError, "x does not lie in a GPU's memory"),
        ({"stream": 12345}, ValueError, "the stream of x is 12345"),
    ]:
        array.changes = changes
        with pytest.raises(error, match=message) as caught:
            f(array, 1)
        assert isinstance(caught.value, alkajit.AlkajitError)
    array.changes = {"version": 2, "stream": None, "data": (address, True)}
    assert_holds(f(array, 1), 2 * A - 1)


@pytest.mark.gpu
def test_a_misaligned_cupy_array_is_refused_after_an_aligned_one():
    cupy, array = module_of("cupy"), put("cupy", A)
    assert_holds(f(array[0], 1), 2 * A[0] - 1)
    with pytest.raises(alkajit.ArgumentValueError, match="x is not aligned"):
        f(cupy.ndarray(10, float, array.data + 4), 1)


@each(*HOST)
@pytest.mark.gpu
def test_host_arrays_that_are_sent_to_the_gpu_come_back(library):
    g = function((x, y), 2 * x - y, STAGED)
    assert_result(g(put(library, A), put(library, B)), 2 * A - B, library)


@each(*GPU)
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_device_array_is_not_moved_to_the_named_device(library, device):
    with pytest.raises(alkajit.ArgumentValueError, match=f"y is on GPU 0, with device='{device}'"):
        alkajit.lambdify([x, y], x + y, device=device)(A, put(library, B))


@pytest.mark.gpu
def test_arrays_on_two_gpus_are_refused(monkeypatch):
    if alkajit.device_count() < 2:  # the first GPU then also goes by a second ordinal
        twin = copy.copy(gpu.open_gpu(0))
        twin.ordinal = 1
        monkeypatch.setitem(gpu._open_gpus, 1, twin)
    here, there = alkajit.to_device(A), alkajit.to_device(B, 1)
    with pytest.raises(alkajit.ArgumentValueError, match="x is on GPU 0 and y is on GPU 1"):
        f(here, there)
    with pytest.raises(alkajit.ArgumentValueError, match="x is on GPU 1 and out is on GPU 0"):
        f(there, 1, out=here)
    with pytest.raises(alkajit.ArgumentValueError, match="the value is on GPU 1, and the array on GPU 0"):
        here[...] = there
    assert_holds(here, A)


@pytest.mark.gpu
def test_a_result_lies_on_the_gpu_of_its_arguments():
    if alkajit.device_count() < 2:
        pytest.skip("needs two GPUs")
    for ordinal in (0, 1, 0, 1):
        with module_of("cupy").cuda.Device(ordinal):
            array = put("cupy", A)
        result = f(array, 1)
        assert result.device.id == ordinal
        assert_holds(result, 2 * A - 1)


def test_a_gpu_that_does_not_exist_is_an_error():
    message = "there is no GPU 99" if alkajit.device_count() else "no GPU"
    for call in (
        lambda: f(DLPack(A, device=(2, 99)), 1),
        lambda: alkajit.lambdify(x, x, device="cuda:99")(A),
        lambda: alkajit.to_device(A, 99),
    ):
        with pytest.raises(alkajit.DriverError, match=message):
            call()
