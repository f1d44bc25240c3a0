"""Device arrays, the flat kernel, and the driver layer."""

import gc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import alkajit
from alkajit.codegen.ptx import nvptx
from alkajit.codegen.ptx.emission import Part
from alkajit.runtime import cache
from alkajit.runtime.cuda import driver, module
from alkajit.runtime.cuda.device import open_gpu
from alkajit.runtime.cuda.pool import Pool
from tests.support import run_python, x, y

pytestmark = pytest.mark.gpu
A, B = np.random.default_rng(0).integers(1, 99, (2, 1001)).astype(float)


def free_memory():
    gpu = open_gpu(0)
    with gpu:
        return gpu.api.cuMemGetInfo()[1]


@pytest.mark.parametrize(
    "array", [A, A.reshape(7, 143).T, A[::-2].astype("int16"), A[:0], np.float32(3), A > 9]
)
def test_device_array_round_trip(array):
    on_device = alkajit.to_device(array)
    assert (on_device.shape, on_device.dtype, on_device.device) == (array.shape, array.dtype, 0)
    np.testing.assert_array_equal(on_device.numpy(), array, strict=True)


@pytest.mark.parametrize("size", [0, 1, 1001])
def test_device_arrays_in_give_device_arrays_out(size):
    f = alkajit.lambdify([x, y], [x * y, x - y])
    product, difference = f(alkajit.to_device(A[:size]), B[:size])
    assert isinstance(product, alkajit.DeviceArray)
    del product  # its neighbour keeps the memory
    again, _ = f(difference, alkajit.to_device(np.float32(2)))
    assert np.array_equal(again.numpy(), 2 * (A - B)[:size])


def test_device_arrays_broadcast():
    grid = alkajit.lambdify([x, y], x - y)(
        alkajit.to_device(A[:, None]), alkajit.to_device(B.astype("int32"))
    )
    assert np.array_equal(grid.numpy(), A[:, None] - B)


def test_device_arrays_are_never_moved_unasked():
    array = alkajit.to_device(A)
    with pytest.raises(alkajit.ArgumentValueError, match="x is on GPU 0, with device='cpu'"):
        alkajit.lambdify(x, x, device="cpu")(array)
    with pytest.raises(alkajit.ArgumentTypeError, match=r"\.numpy\(\)"):
        np.asarray(array)


@pytest.mark.parametrize("size", [0, 1, 1001])
def test_the_three_ways_to_call_the_flat_kernel(size, dtype):
    kernel = alkajit.compile_cuda([x * y, x - y, 3], [x, y], dtype=dtype)
    block = np.array([A[:size], B[:size]], dtype)
    expected = np.array([A * B, A - B, 3 + 0 * A], dtype)[:, :size]
    assert (kernel.n_inputs, kernel.n_outputs) == (2, 3)
    assert f".target sm_{driver.devices()[0].capability}\n" in kernel.ptx
    for columns in (block, [A[:size], B[:size].astype(int)], block.tolist(), np.asfortranarray(block)):
        np.testing.assert_array_equal(kernel.call_batch(columns), expected, strict=True)
    for columns in (alkajit.to_device(block), [block[0], alkajit.to_device(block[1])]):
        assert np.array_equal(kernel.call_batch_on(0, columns).numpy(), expected)
    source, out = alkajit.to_device(block), alkajit.to_device(np.zeros_like(expected))
    kernel.call_device_ptrs(0, source.ptr, out.ptr, size)
    assert np.array_equal(out.numpy(), expected)


def test_the_flat_kernel_writes_to_out():
    single = alkajit.compile_cuda(x - y, [x, y])
    spaced = np.zeros(2 * A.size)
    out = spaced[::2]
    assert single.call_batch([A, B], out) is out
    assert np.array_equal(spaced.reshape(-1, 2).T, [A - B, 0 * A])
    block = alkajit.to_device([A, B])
    assert alkajit.compile_cuda([x + y, x - y], [x, y]).call_batch(block, out=block) is block
    assert np.array_equal(block.numpy(), [A + B, A - B])


def test_bad_pointers_and_arrays_never_reach_the_flat_kernel():
    kernel, array = alkajit.compile_cuda(2 * x, [x]), alkajit.to_device(A)
    for pointer, count in [(0, 1), (-8, 1), (A.ctypes.data, 1), (array.ptr + 1, 1), (array.ptr, 2**50)]:
        with pytest.raises(alkajit.ArgumentValueError, match="in_ptr"):
            kernel.call_device_ptrs(0, pointer, array.ptr, count)
    with pytest.raises(alkajit.ArgumentTypeError, match="is not float64"):
        kernel.call_batch([alkajit.to_device(A.astype("float32"))])
    assert np.array_equal(kernel.call_batch([A]), 2 * A)


def test_the_oldest_architecture_runs_and_a_newer_one_is_refused():
    assert np.array_equal(alkajit.compile_cuda(2 * x, [x], arch="sm_75").call_batch([A]), 2 * A)
    if driver.devices()[0].capability < 121:
        with pytest.raises(alkajit.DriverError, match="the kernel is for sm_121"):
            alkajit.compile_cuda(x, [x], arch="sm_121").call_batch([A])


@pytest.mark.parametrize("has_parts", [False, True])
def test_rejected_ptx_brings_the_drivers_log(has_parts):
    ptx = alkajit.compile_cuda(x, [x]).ptx.replace("ret;", "nonsense;")
    with pytest.raises(alkajit.CompileError, match="nonsense"):
        module.load_compiled(
            open_gpu(0), (ptx,), lambda: nvptx.Compiled((Part(ptx),) * (1 + has_parts)), "alkajit_eval"
        )


@pytest.mark.parametrize(("grid", "block"), [(1, 1), (3, 33), (5000, 256)])
def test_ptx_from_the_command_line_runs_in_cupy(grid, block, tmp_path):
    cupy = pytest.importorskip("cupy")
    path = tmp_path / "kernel.ptx"
    assert run_python("-m", "alkajit", "ptx", "sin(x)*cos(y)", "x/y", "-o", path).returncode == 0
    kernel = cupy.RawModule(path=str(path)).get_function("alkajit_eval")
    out = cupy.full((2, A.size), np.nan)
    kernel((grid,), (block,), (out, cupy.asarray([A, B]), np.uint64(A.size)))
    np.testing.assert_allclose(out.get(), [np.sin(A) * np.cos(B), A / B], rtol=2e-15)


def test_cupy_reads_a_result_in_place():
    cupy = pytest.importorskip("cupy")
    result = alkajit.lambdify(x, 2 * x)(alkajit.to_device(A))
    view = cupy.asarray(result)
    assert view.data.ptr == result.ptr
    assert np.array_equal(view.get(), 2 * A)


def test_a_module_is_loaded_once_and_unloaded_once_nothing_holds_it(monkeypatch):
    gc.collect()
    monkeypatch.setattr(module, "_unused", defaultdict(list))
    monkeypatch.setattr(module, "_UNLOADED_TOGETHER", 1)
    cu, events = driver.api(), []
    for name in ("cuModuleLoadDataEx", "cuModuleUnload"):

        def spy(*arguments, name=name, call=getattr(cu, name)):  # noqa: B008
            result = call(*arguments)
            events.append((name, int(result[0])))
            return result

        monkeypatch.setattr(cu, name, spy)
    f, kernel = alkajit.lambdify(x, x + 1), alkajit.compile_cuda(x + 1, [x])
    results = [f(alkajit.to_device(A[:size])) for size in (1, 9, 1001)] + [
        kernel.call_batch([A]) for _ in "ab"
    ]
    assert events == [("cuModuleLoadDataEx", 0)] * 2
    del f, kernel
    cache._recent.clear()
    assert not events[2:]  # a finaliser must not wait for the GPU
    alkajit.lambdify(x, x + 2)(results[0])
    assert events[2:] == [("cuModuleUnload", 0)] * 2 + [("cuModuleLoadDataEx", 0)]
    assert np.array_equal(results[2].numpy(), A + 1)


def test_a_gpu_without_memory_pools_frees_nothing_during_a_capture():
    script = """
import alkajit, numpy as np, sympy as sp
from alkajit.runtime.cuda import pool
pool._make_drivers_pool = lambda gpu: None
x = sp.Symbol("x")
f = alkajit.lambdify(x, 2 * x)
a, *dropped = (alkajit.to_device(np.ones(9)) for _ in range(3))
with alkajit.capture() as graph:
    result = f(a)
    dropped.clear()
graph.launch()
print(f.sum(result).item())
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "36.0\n"), result.stderr


def test_the_callers_context_is_left_as_it_was():
    arrays = [alkajit.to_device(A)]

    def in_a_new_thread():
        result = alkajit.lambdify(x, x + 1)(arrays.pop()).numpy()
        cu = driver.api()
        assert int(cu.cuCtxGetCurrent()[1]) == 0
        primary = cu.cuDevicePrimaryCtxRetain(driver.devices()[0].handle)[1]
        cu.cuCtxSetCurrent(primary)
        alkajit.to_device(A)
        assert int(cu.cuCtxGetCurrent()[1]) == int(primary)
        return result

    with ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(in_a_new_thread).result(), A + 1)


def test_spare_blocks_of_one_size_are_each_reused_once():
    pool = Pool(open_gpu(0))
    dropped = {block.address for block in [pool.allocate(4096, driver.LEGACY) for _ in range(5)]}
    assert {address for *_, address in pool._spares} == dropped
    blocks = [pool.allocate(size, driver.LEGACY) for size in [8192, *[4096] * 6]]
    assert {block.address for block in blocks[1:6]} == dropped
    assert len({block.address for block in blocks}) == len(blocks)


@pytest.mark.huge
def test_dropped_results_give_their_memory_back():
    f, column = alkajit.lambdify([x, y], x + y), alkajit.to_device(np.ones((2**13, 1)))
    row = np.ones(2**13)  # each result takes 512 MiB
    for _ in range(2 * driver.devices()[0].memory // 2**29):
        result = f(column, row)
    assert (result.numpy() == 2).all()


@pytest.mark.huge
@pytest.mark.parametrize("fraction_of_memory", [0.6, 1000])
def test_exhausted_memory_is_an_error_and_the_next_call_works(fraction_of_memory):
    f = alkajit.lambdify([x, y], x + y)
    side = np.ones(int((fraction_of_memory * free_memory() / 8) ** 0.5))
    column, held = alkajit.to_device(side[:, None]), []
    with pytest.raises(alkajit.OutOfMemoryError, match="GPU 0 has no room") as caught:
        held.extend(f(column, side) for _ in range(4))
    assert isinstance(caught.value, MemoryError)
    held.clear()
    assert np.array_equal(f(alkajit.to_device(A), B).numpy(), A + B)


@pytest.mark.huge
def test_more_than_2_to_the_32_points():
    cupy = pytest.importorskip("cupy")
    rows, columns = 65_537, 65_539
    if driver.devices()[0].memory < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    row_values, column_values = np.arange(rows, dtype="float32"), np.arange(columns, dtype="float32") % 128
    indices = np.array([0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, rows * columns - 1])
    expected = 128 * row_values[indices // columns] + column_values[indices % columns]
    total = 128 * columns * row_values.sum(dtype=float) + rows * column_values.sum(dtype=float)

    def check(array, sign):
        flat = cupy.asarray(array).ravel()
        assert np.array_equal(flat[indices].get(), sign * expected)
        assert sum(float(part.sum(dtype=float)) for part in cupy.array_split(flat, 64)) == sign * total

    grid = alkajit.lambdify([x, y], 128 * x + y)(alkajit.to_device(row_values[:, None]), column_values)
    check(grid, 1)
    negated = alkajit.lambdify(x, -x)(grid)
    check(negated, -1)
    alkajit.compile_cuda(2 * x, [x], dtype="float32").call_device_ptrs(0, negated.ptr, grid.ptr, grid.size)
    check(grid, -2)
