"""Forks, exits, and processes that live long."""

import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import alkajit
from alkajit.runtime import cache
from alkajit.runtime.cuda import driver, module
from alkajit.runtime.native import jit as library
from tests.support import run_python, x

gpu = pytest.mark.gpu
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

START = """
import os, signal, sys, time, warnings, alkajit, numpy as np, sympy as sp
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
x, k, n = sp.symbols("x k n")
small, large = np.arange(9.0), np.arange(2.0**21)  # one chunk, and several
sines = sp.Sum(sp.sin(k * x), (k, 1, n))

def in_a_child(*lines, leave=sys.exit):
    '''Prints what each line gives. A child that hangs is ended by its alarm.'''
    if child := os.fork():
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        return
    signal.alarm(15)
    for line in lines:
        try:
            outcome = eval(line)
        except Exception as error:
            is_clear = isinstance(error, alkajit.DriverError) and "spawn" in error.remediation
            outcome = "refused" if is_clear else repr(error)
        print(outcome, flush=True)
    leave(0)
"""


def lines_from(script):
    result = run_python("-c", START + script)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@gpu
@linux
@pytest.mark.parametrize(
    "lines",
    [
        ["forced(small)", "forced(2.0)", "alkajit.lambdify(x, x + 7, device='cuda')(small)"],
        ["forced(large)"],
        ["f(array)", "f(array, out=array)", "array.numpy()", "array.copy()", "alkajit.to_device(small)"],
    ],
    ids=["host arrays", "chunks", "device arrays"],
)
def test_a_child_forked_after_cuda_started_is_refused_the_gpu(lines):
    script = f"""
f, forced = alkajit.lambdify(x, 2 * x), alkajit.lambdify(x, 2 * x, device="cuda")
array = alkajit.to_device(small)
for _ in range(2):
    f(array), f(array, out=array.copy()), forced(small), forced(large)
in_a_child(*{lines}, leave=os._exit)
print(np.array_equal(forced(large), 2 * large), np.array_equal(f(array).numpy(), 2 * small))
"""
    assert lines_from(script) == [*["refused"] * len(lines), "status 0", "True True"]


@gpu
@linux
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_child_is_refused_cupy_arrays(calls_before):
    pytest.importorskip("cupy")
    script = f"""
import cupy
f, array = alkajit.lambdify(x, 2 * x), cupy.asarray(small)
for _ in range({calls_before}):
    f(array)
in_a_child("f(array)", "alkajit.device_count()", leave=os._exit)
"""
    assert lines_from(script) == ["refused", "0", "status 0"]


@linux
def test_a_child_runs_auto_on_the_cpu_with_threads_of_its_own(device):
    script = f"""
alkajit.lambdify(x, 2 * x, device={device!r})(large)
f, a = alkajit.lambdify([x, n], sines), np.linspace(1, 2, 2**15)
expected = np.sin(500 * a) * np.sin(500.5 * a) / np.sin(a / 2)
f(a, 1000)
count = "alkajit.device_count()" if {device == "cuda"} else "0"
in_a_child("np.allclose(f(a, 1000), expected)", count, leave=os._exit)
"""
    assert lines_from(script) == ["True", "0", "status 0"]


@gpu
@linux
@pytest.mark.parametrize("line", ["kept.clear()", "None"], ids=["dropped", "kept"])
def test_a_child_exits_cleanly_with_the_arrays_that_it_inherited(line):
    script = f"""
f, array = alkajit.lambdify(x, 2 * x), alkajit.to_device(large)
from alkajit.runtime.cuda.device import open_gpu
with open_gpu(0):
    stream = open_gpu(0).api.cuStreamCreate(1)[1]
kept = [f, f(array), f(array, stream=stream), array.__dlpack__(), array]
del f, array
in_a_child({line!r})
print(np.array_equal(kept[1].numpy(), 2 * large))
"""
    assert lines_from(script) == ["None", "status 0", "True"]


@gpu
@linux
def test_a_child_forked_before_cuda_started_may_use_the_gpu():
    script = """
f = alkajit.lambdify(x, 2 * x, device="cuda")
alkajit.lambdify(x, 2 * x)(small)
in_a_child("signal.alarm(120) and np.array_equal(f(large), 2 * large)")
"""
    assert lines_from(script) == ["True", "status 0"]


@gpu
@pytest.mark.parametrize(
    ("needed", "work"),
    [
        ("alkajit", "results = [f(alkajit.to_device(small), 10**6), f(alkajit.to_device(large), 9)]"),
        ("alkajit", "import atexit; atexit.register(alkajit.lambdify(x, -x, device='cuda'), large)"),
        ("cupy", "with cupy.cuda.Stream(non_blocking=True): [f(cupy.arange(9.0), 10**6) for _ in 'ab']"),
        ("cupy", "view = cupy.from_dlpack(f(alkajit.to_device(small), 10**6, stream=cupy.cuda.Stream()))"),
        ("torch", "result = f(torch.arange(9.0).double().cuda(), 10**6, stream=torch.cuda.Stream())"),
    ],
    ids=["device arrays", "atexit", "held inputs", "exported", "torch"],
)
def test_exit_with_work_in_flight_is_clean(needed, work):
    imported = pytest.importorskip(needed)
    if needed == "torch" and not imported.cuda.is_available():
        pytest.skip("PyTorch is built for the CPU")
    script = f"import {needed}\nf = alkajit.lambdify([x, n], sines)\n{work}\nprint('queued')"
    assert lines_from(script) == ["queued"]


@linux
def test_ten_thousand_dropped_functions_leave_memory_flat(device):
    script = f"""
import gc
from alkajit.runtime.cuda.device import open_gpu
on_gpu = {device == "cuda"}
array, exprs = alkajit.to_device(small) if on_gpu else small, [x + number for number in range(30)]

def after(count):
    for number in range(count):
        f = alkajit.lambdify(x, exprs[number % 30])
        f(array), f(1.0), f(1.0)
        result = f(array)
    assert np.array_equal(result.numpy() if on_gpu else result, small + number % 30)
    gc.collect()
    pooled = 0
    if on_gpu:
        cu, pool = open_gpu(0).api, open_gpu(0).pool.handle
        used = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        pooled = int(cu.cuMemPoolGetAttribute(pool, used)[1])
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    return np.array([resident, len(gc.get_objects()), pooled])

for expr in exprs:  # so that a compile in the background adds nothing new
    alkajit.lambdify(x, expr).compile(array).compile(1.0)
before = after(1000)
print(*after(9000) - before)
"""
    resident, objects, pooled = map(int, lines_from(script)[0].split())
    assert resident < 4 * 2**20
    assert objects < 1000
    assert pooled < 2**16


def churn(ones, count):
    for number in range(count):
        if number == count - 1:  # GPU kernels are unloaded when the next is loaded
            gc.collect()
        result = alkajit.lambdify(x, x + number)(ones)
    assert_array_equal(result if isinstance(result, np.ndarray) else result.numpy(), [count])


@pytest.mark.compiled_only
def test_evicted_host_kernels_are_unloaded(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ENTRIES", 4)
    jits, create = [], library.llvm.create_lljit_compiler
    monkeypatch.setattr(
        library.llvm, "create_lljit_compiler", lambda **options: jits.append(create(**options)) or jits[-1]
    )
    churn(np.ones(1), 50)
    assert len(jits) == 50
    assert sum(not jit.closed for jit in jits) <= 4


@gpu
def test_evicted_gpu_kernels_are_unloaded(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ENTRIES", 4)
    monkeypatch.setattr(module, "_UNLOADED_TOGETHER", 4)
    cu, loaded = driver.api(), set()
    load, unload = cu.cuModuleLoadDataEx, cu.cuModuleUnload

    def spy_on_load(*arguments):
        result = load(*arguments)
        loaded.add(int(result[1]))
        return result

    monkeypatch.setattr(cu, "cuModuleLoadDataEx", spy_on_load)
    monkeypatch.setattr(cu, "cuModuleUnload", lambda handle: loaded.discard(int(handle)) or unload(handle))
    churn(alkajit.to_device([1.0]), 40)
    assert 1 <= len(loaded) <= 8


@linux
def test_a_fork_waits_for_the_compiles_of_other_threads():
    script = """
import itertools, threading
os.environ["ALKAJIT_CACHE_MIB"] = "0"
is_done, functions = threading.Event(), [alkajit.lambdify(x, 3 * x, device="cpu")]

def compile_for_ever(first):
    for number in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count(first, 3)):
        functions.append(alkajit.lambdify(x, sp.erfi(x / number), device="cpu"))
        functions[-1](small)

threads = [threading.Thread(target=compile_for_ever, args=[first]) for first in (9, 10, 11)]
for thread in threads:
    thread.start()
for _ in range(5):
    time.sleep(0.05)
    in_a_child("[float(f(small)[0]) for f in (functions[0], functions[-1])]", leave=os._exit)
is_done.set()
"""
    assert lines_from(script) == ["[0.0, 0.0]", "status 0"] * 5


@linux
def test_an_interrupt_at_any_call_in_a_cache_leaves_no_lock_held():
    script = """
import itertools, threading
from alkajit.runtime.cache import get_or_create
errors = []  # which keep their frames, as a notebook's last error does

for first in itertools.count():
    calls = itertools.count()

    def interrupt(frame, event, argument):
        if frame.f_code.co_name != "remove" and next(calls) == first:  # a finaliser would swallow it
            raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        get_or_create({}, "key", lambda: 1)
        break
    except KeyboardInterrupt as error:
        errors.append(error)
    finally:
        sys.settrace(None)
signal.alarm(60)
threading.Thread(target=in_a_child, args=["len(errors) > 3"], kwargs={"leave": os._exit}).start()
"""
    assert lines_from(script) == ["True", "status 0"]


@linux
def test_a_child_forked_inside_a_capture_runs_its_calls():
    script = """
f = alkajit.lambdify(x, 2 * x, device="cpu")
with alkajit.capture():
    f(small)
    in_a_child("f(small).sum()", leave=os._exit)
"""
    assert lines_from(script) == ["72.0", "status 0"]


@linux
@pytest.mark.parametrize(
    "work", ["f(small)", "f.explain(small, arch='sm_80').ptx"], ids=["for the CPU", "for a GPU"]
)
def test_compiling_in_a_full_address_space_raises_and_recovers(work):
    script = f"""
import resource
from concurrent.futures import ThreadPoolExecutor
os.environ["ALKAJIT_CACHE_MIB"] = "0"
f = alkajit.lambdify(x, sum(sp.tan(x + one) ** x for one in range(9)) + sp.besselj(x, x), device="cpu")

def attempt(mebibytes, is_on_a_new_thread):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + mebibytes * 2**20, resource.RLIM_INFINITY))
    try:
        ThreadPoolExecutor().submit(lambda: {work}).result() if is_on_a_new_thread else {work}
    except alkajit.OutOfMemoryError as error:
        return "ulimit" in error.remediation and "refused"
    return "ran"

in_a_child("attempt(3, False)", "attempt(6, False)", "attempt(56, True)", "attempt(1024, False)")
"""
    assert lines_from(script) == [*["refused"] * 3, "ran", "status 0"]
