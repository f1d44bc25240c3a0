"""The CPU target at each vector width, and at the ends of its arrays."""

import ctypes
import mmap
import platform
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import sympy as sp

import alkajit
from alkajit.codegen.cpu import elementwise
from alkajit.codegen.cpu.host import Host, detect_host
from alkajit.runtime.cpu import target, threads
from alkajit.runtime.cpu.threads import run_kernel
from alkajit.runtime.native import helpers, jit
from alkajit.support.immortal import keep_forever
from tests.support import exact_expression, run_python, ulps, x, y

HOSTS = {
    "sse2": Host("x86-64", "", 16, "b", False),
    "avx2": Host("x86-64-v3", "", 32, "d", True),
    "avx512": Host("x86-64-v4", "", 64, "e", True),
}


@pytest.fixture(params=[*HOSTS, "scalar libm"])
def host(request, monkeypatch):
    here = detect_host()
    host = HOSTS.get(request.param) or here._replace(libmvec_letter="")
    if request.param in HOSTS and (platform.machine() != "x86_64" or host.vector_bytes > here.vector_bytes):
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(target, "detect_host", lambda: host)


@pytest.mark.usefixtures("host")
def test_a_periodic_stencil_at_every_width(dtype):
    u, values = sp.IndexedBase("u"), np.arange(3 * 70, dtype=dtype).reshape(3, 70)
    f = alkajit.lambdify([u, x, y], u[x, sp.Mod(y + 1, 70)] + 2 * u[x, sp.Mod(y - 9, 70)], dtype=dtype)
    assert np.array_equal(f(values, *np.ogrid[:3, :70]), np.roll(values, -1, 1) + 2 * np.roll(values, 9, 1))


@pytest.mark.usefixtures("host")
def test_every_width(dtype):
    expr = sp.exp(x) * sp.erf(y) + x**y + sp.atan2(x, y) / sp.sqrt(y) + sp.sinc(x) + x**0.25 + x**1.75
    a, b = np.random.default_rng(0).uniform(0.5, 2, (2, 101)).astype(dtype)
    got = alkajit.lambdify([x, y], expr)(a, b[::-1])
    assert ulps(got, exact_expression([x, y], expr, a, b[::-1])).max() <= 6


@pytest.mark.usefixtures("host")
def test_a_call_without_batch_axes_gives_the_bits_of_a_batch(dtype):
    t, k = sp.IndexedBase("t"), sp.Symbol("k", integer=True)
    series = sp.Sum(t[k] * t[0] ** k, (k, 0, 8))
    exprs = [sp.atan2(t[0], t[1]) + sp.I * series, t[0] > 1, sp.Matrix([t[2], t[1] ** 2.5])]
    f, values = alkajit.lambdify([t], exprs), np.random.default_rng(0).uniform(0.5, 2, (9, 5)).astype(dtype)
    batch = f(values)
    for point in range(5):
        for got, expected in zip(f(values[:, point]), batch, strict=True):
            np.testing.assert_array_equal(got, expected[..., point], strict=True)


def test_a_kernel_that_is_short_of_registers(dtype):
    symbols, values = sp.symbols("p:110"), np.random.default_rng(0).integers(-4, 5, (110, 37)).astype(dtype)
    total = sp.Add(*(symbol**2 for symbol in symbols))
    f = alkajit.lambdify(
        [symbols], sp.Add(*(sp.Max(total * symbol, 1, evaluate=False) for symbol in symbols))
    )
    np.testing.assert_array_equal(f(values), np.maximum((values**2).sum(0) * values, 1).sum(0))
    g = alkajit.lambdify([symbols], sp.Array([total * symbol for symbol in symbols]))
    grid = np.stack([values] * 3, axis=1)[..., :35]  # whose rows end in idle lanes
    np.testing.assert_array_equal(g.sum(grid), ((grid**2).sum(0) * grid).sum((1, 2)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.usefixtures("host")
def test_nothing_past_an_arrays_end_is_read(dtype):
    page = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype)
    forbidden = ctypes.c_void_p(page.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(forbidden, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    readable = page[: page.size // 2]
    readable[:] = np.arange(readable.size)
    f = alkajit.lambdify([x, y], x + y)
    for size in range(1, 70):
        for step in (2, 3, 4):
            dense, spaced = readable[-size:], readable[step - 1 - step * size :: step]
            assert np.array_equal(f(dense, spaced), dense + spaced)


@pytest.mark.usefixtures("host")
def test_every_stride_of_every_element(dtype):
    """LLVM lowers each through other shuffles, gathers and scatters."""
    steps, elements = (-1, 2, 3, 4, 7), ("i1", "i2", "f4", "f8")
    values = [np.arange(100).repeat(abs(step)).astype(one)[::step] for step in steps for one in elements]
    symbols, total = sp.symbols(f"p:{len(values)}"), np.sum(values, axis=0)
    assert np.array_equal(alkajit.lambdify(symbols, sp.Add(*symbols), dtype=dtype)(*values), total)
    a = np.arange(100, dtype=dtype)
    for expr, expected in [(x + 1, a + 1), (x > 40, a > 40), (x + sp.I, a + 1j)]:
        wholes = [np.zeros(100 * abs(step), expected.dtype) for step in steps]
        outs = [whole[::step] for whole, step in zip(wholes, steps, strict=True)]
        alkajit.lambdify([x], [expr] * len(steps))(a, out=outs)
        assert all(np.array_equal(out, expected) for out in outs)
        assert all(whole.sum() == expected.sum() for whole in wholes)


@pytest.mark.parametrize(
    ("count", "seconds_per_point"), [(1, 1.0), (1000, 1e-9), (100_003, 1e-8), (777, 1e-2)]
)
def test_chunks_cover_each_point_once(count, seconds_per_point):
    chunks = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    def kernel(buffer, start, stop):
        chunks.append((buffer, range(start, stop)))

    run_kernel(ctypes.cast(kernel, ctypes.c_void_p).value, b"arguments", count, seconds_per_point)
    assert {buffer for buffer, _ in chunks} == {b"arguments"}
    assert sorted(point for _, chunk in chunks for point in chunk) == list(range(count))


def test_a_pool_larger_than_the_machine_with_workers_asleep_and_awake(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 13)
    monkeypatch.setattr(threads, "_pools", {})
    f, values = alkajit.lambdify([x, y], sp.sqrt(x) + y), np.arange(200_003.0)
    roots = np.sqrt(values)
    for k in range(300):
        assert np.array_equal(f(values[k:], k), roots[k:] + k)
        time.sleep(0.002 * (k % 7 == 0))


@pytest.mark.skipif(sys.platform != "linux", reason="needs setitimer, and /proc")
def test_a_long_call_can_be_interrupted():
    code = """if True:
        import re, signal, alkajit, numpy, sympy
        x = sympy.Symbol("x")
        f = alkajit.lambdify(x, sum(sympy.sin(k * x) for k in range(300)), device="cpu")
        ones = numpy.broadcast_to(numpy.linspace(1, 1, 2**14), (2**14, 2**14))
        expected = f(1.0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            f(ones)
        except KeyboardInterrupt:
            # ru_maxrss would start at the parent's peak. VmHWM is this process's own.
            gibibytes_touched = int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 2**20
            print(gibibytes_touched < 2, (f(ones[:9]) == expected).all())"""
    assert run_python("-c", code).stdout == "True True\n"


@pytest.mark.skipif(sys.platform == "win32", reason="finds the C library as POSIX does")
@pytest.mark.compiled_only  # the interpreter would keep `scarce` for later tests
@pytest.mark.parametrize("shape", [(9,), (1_000_003,), (1001, 999)])
def test_a_reduction_without_memory_raises_and_can_be_tried_again(shape, monkeypatch):
    found, has_memory = jit.math_function, False
    malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
    scarce = type(malloc)(lambda nbytes: malloc(nbytes) if has_memory else None)
    monkeypatch.setattr(jit, "math_function", lambda name: scarce if name == "malloc" else found(name))
    # No other test may share a kernel that calls `scarce`.
    f, ones = alkajit.lambdify(x, x + 7919 * shape[0], device="cpu"), np.ones(shape)
    with pytest.raises(alkajit.OutOfMemoryError, match="a reduction has no room"):
        f.sum(ones, axis=0)
    has_memory = True
    assert np.all(f.sum(ones, axis=0) == shape[0] * (1 + 7919 * shape[0]))


def test_too_much_scratch_memory_is_our_error():
    with pytest.raises(alkajit.OutOfMemoryError):
        target.cpu_target().scratch(2**62, 0)


def test_a_pool_without_memory_raises_and_can_be_tried_again(monkeypatch):
    monkeypatch.setattr(threads, "_pools", {})
    f, values = alkajit.lambdify(x, 2 * x, device="cpu"), np.arange(1_000_003.0)
    with monkeypatch.context() as patch:
        patch.setattr(threads, "_new_lock", lambda: None)
        with pytest.raises(alkajit.OutOfMemoryError, match="locks"):
            f(values)
    assert np.array_equal(f(values), 2 * values)


@pytest.mark.skipif(sys.platform != "linux", reason="needs setitimer")
def test_loops_of_unforeseen_length_can_be_interrupted():
    code = """if True:
        import os, signal, alkajit, numpy, sympy
        x, n, k = sympy.symbols("x n k")
        f = alkajit.lambdify([x, n], sympy.Sum(sympy.floor(x + 1/k), (k, 1, n)), device="cpu")
        ones, out = numpy.ones(10**5), numpy.zeros(10**5)
        lengths = numpy.where(numpy.arange(10**5) < 50_000, 1.0, 3e6)
        f(ones[:9], lengths[:9])
        def interrupt(*_):
            if out[50_000]:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            f(ones, lengths, out=out)
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
            done = numpy.count_nonzero(out)
            print(0 < done - 50_000 < 2000 * os.cpu_count(), (out[:done] == lengths[:done] + 1).all())"""
    assert run_python("-c", code).stdout == "True True\n"


@pytest.mark.parametrize("triple", ["native", "aarch64-unknown-linux-gnu", "aarch64-pc-windows-msvc"])
def test_a_job_that_outlasts_its_estimate_returns_early_and_covers_each_point_once(triple, monkeypatch):
    if triple != "native":
        if sys.platform == "win32":
            pytest.skip("has no clock_gettime")
        text = helpers._read("thread_pool.ll") + helpers.spin_hint_and_clock(triple)
        monkeypatch.setattr(helpers, "THREAD_POOL", text)
        monkeypatch.setattr(threads, "_pools", {})
        found, began = jit.math_function, time.monotonic()
        clock = ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: int(1000 * (time.monotonic() - began)))  # Windows's
        keep_forever(clock)
        monkeypatch.setattr(jit, "math_function", lambda name: clock if name == "clock" else found(name))
    points, reports = [], []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    def kernel(buffer, start, stop):
        time.sleep(0.06)
        points.extend(range(start, stop))

    address, count = ctypes.cast(kernel, ctypes.c_void_p).value, 1000 * threads.thread_count() + 1
    run_kernel(address, b"", count, 1e-6, lambda done, _: reports.append((done, len(points))), has_loops=True)
    assert sorted(points) == list(range(count))
    assert all(done == computed for done, computed in reports)
    assert len(reports) > 1


@pytest.mark.compiled_only  # the interpreter needs the whole library
@pytest.mark.skipif(sys.platform == "win32", reason="stands in for Windows")
def test_complex64_abs_finds_hypotf_by_its_name_on_windows(monkeypatch):
    ucrt = SimpleNamespace(_hypotf=ctypes.CDLL(None).hypotf)
    monkeypatch.setattr("alkajit.codegen.cpu.host._libm", lambda: ucrt)
    monkeypatch.setattr("alkajit.codegen.cpu.host._libmvec", lambda: None)
    monkeypatch.setattr("alkajit.codegen.cpu.host.sys", SimpleNamespace(platform="win32"))
    assert alkajit.lambdify(x, abs(x), device="cpu")(np.complex64([3 + 4j])).tolist() == [5]


@pytest.mark.skipif(sys.platform != "linux", reason="needs setitimer")
def test_a_signal_handler_can_call_during_a_call():
    code = """if True:
        import faulthandler, signal, alkajit, numpy, sympy.abc
        faulthandler.dump_traceback_later(60, exit=True)
        f, values, inner = alkajit.lambdify(sympy.abc.x, 2 * sympy.abc.x, device="cpu"), numpy.ones(10**6), []
        f.sum(values)
        def handle(*_):
            inner.append(f.sum(values))
            signal.setitimer(signal.ITIMER_REAL, 0.002 * (len(inner) < 20))
        signal.signal(signal.SIGALRM, handle)
        handle()
        while len(inner) < 20:
            assert f.sum(values) == 2e6
        print(*set(inner))"""
    assert run_python("-c", code).stdout == "2000000.0\n"


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="knows glibc's fenv_t")
def test_a_thread_that_flushes_subnormals_changes_no_result_then_or_later():
    code = """if True:
        import ctypes, alkajit, numpy, sympy
        from sympy.abc import x
        libm, modes = ctypes.CDLL(None), [(ctypes.c_uint32 * 8)() for _ in "ab"]
        for mode in modes:
            libm.fegetenv(mode)
        modes[0][7] |= 0x8040
        tiny, large, scaled = numpy.full(4_000_000, 1e-310), numpy.full(4_000_000, 1e10), x * 1e-310
        for mode in modes:
            libm.fesetenv(mode)
            logs = alkajit.lambdify(x, sympy.log(x), device="cpu")(tiny)
            products = alkajit.lambdify(x, scaled, device="cpu")(large)
            are_right = numpy.allclose(logs, -713.8013788), numpy.allclose(products * 1e300, 1)
            print(bool(tiny[0] / 2), *are_right)"""
    assert run_python("-c", code).stdout == "False True True\nTrue True True\n"


@pytest.mark.parametrize(("count", "unit"), [(12, 1), (40, 1), (20, 1j)])
def test_many_outputs_at_every_alignment(count, unit, dtype, monkeypatch):
    """With AVX-512 these are stored with masks, and the most numerous past the caches."""
    monkeypatch.setattr(elementwise, "_MIN_STREAMED_BYTES", 2**14)
    f = alkajit.lambdify([x, y], [x > y, *(x + k * unit * y for k in range(1, count))], device="cpu")
    for size in (1, 64, 1003):
        a, b = np.random.default_rng(size).integers(9, size=(2, size)).astype(dtype)
        expected = [a > b, *(a + k * unit * b for k in range(1, count))]
        assert all(map(np.array_equal, f(a, b), expected))
        wholes = [np.zeros(size + 99, one.dtype) for one in expected]
        f(a, b, out=[whole[k : k + size] for k, whole in enumerate(wholes)])
        for k, (whole, one) in enumerate(zip(wholes, expected, strict=True)):
            assert np.array_equal(whole, np.pad(one, (k, 99 - k)))
