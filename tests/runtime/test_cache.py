"""What was compiled is found again, and a cache in any state gives right results."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import alkajit
from alkajit.codegen.cpu import elementwise
from alkajit.codegen.ptx import libdevice, nvptx, ptxas
from alkajit.egraph.speed import Speed
from alkajit.ir.encoding import decode, encode
from alkajit.runtime import cache
from alkajit.runtime.cache import disk, programs
from alkajit.runtime.cache.programs import MIN_CACHED_NODES
from alkajit.runtime.cpu import target
from alkajit.runtime.native import jit
from alkajit.support import locks
from alkajit.support.sources import Sources
from tests.support import ROOT, run_python, x, y
from tests.support.cache import A, entries, evaluate, posix

pytestmark = pytest.mark.compiled_only  # the interpreter would add entries, in the first test to need it
gpu = pytest.mark.gpu
STEPS = {programs: "optimize", jit: "object_job", nvptx: "compile_ptx", ptxas: "assemble"}
COLD = {"cpu": ["optimize", "object_job"], "cuda": ["optimize", "compile_ptx", "assemble"]}
k, n = sp.symbols("k n", integer=True)


@pytest.fixture(autouse=True)
def cache_short_programs(monkeypatch):
    monkeypatch.setattr(programs, "MIN_CACHED_NODES", 0)


def spy_on_steps(replace=setattr):
    """The list fills with the names of the slow steps that run."""
    names = []
    for module, name in STEPS.items():

        def spy(*arguments, name=name, call=getattr(module, name), **options):  # noqa: B008
            # A process compiles its helpers once, in whichever test needs them first.
            if name != "object_job" or f"@{elementwise.ENTRY}(" in arguments[0]:
                names.append(name)
            return call(*arguments, **options)

        replace(module, name, spy)
    return names


@pytest.fixture
def steps(monkeypatch):
    return spy_on_steps(monkeypatch.setattr)


def in_a_new_process(code):
    imports = "from tests.runtime.test_cache import evaluate, programs, spy_on_steps\n"
    imports += "programs.MIN_CACHED_NODES = 0\n"
    imports += "from tests.support.tiers import always_compile; always_compile()\n"
    result = run_python("-B", "-c", imports + code, CUDA_CACHE_DISABLE="1")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize("kept_in", ["memory", "disk"])
def test_a_hit_skips_the_optimiser_llvm_and_the_assembler(kept_in, device, steps, cache_folder):
    evaluate(device)
    assert steps == COLD[device]
    shutil.rmtree(cache_folder) if kept_in == "memory" else cache._recent.clear()
    evaluate(device)
    assert steps == COLD[device]


def test_only_a_program_that_is_slow_to_optimise_is_stored(cache_folder, monkeypatch):
    def is_stored(expr, effort=0):
        written = programs.HashedProgram(alkajit.lambdify(x, expr)._function.formula.lower().program)
        before = len(entries(cache_folder))
        programs.optimized(written, programs.OptimizeOptions("strict", A.dtype), Speed(effort))
        return len(entries(cache_folder)) > before

    monkeypatch.setattr(programs, "MIN_CACHED_NODES", MIN_CACHED_NODES)
    assert not is_stored(sp.sin(x) + 1)
    assert is_stored(sp.sin(x) + 1, effort=2)
    assert is_stored(sp.Sum(x**k, (k, 1, 99)))
    assert is_stored(sp.Add(*(sp.sin(x + j) for j in range(320))))


def test_a_new_process_hits(device):
    code = f"steps = spy_on_steps(); evaluate({device!r}); print(steps)"
    assert [in_a_new_process(code) for _ in range(2)] == [str(COLD[device]), "[]"]


def test_loops_and_tables_of_constants_come_back_from_the_disk(device, steps):
    expr = x * sp.Sum(1 / k, (k, 1, n)) + sum(sp.sin(j * x) / (j + 1) for j in range(1, 200))
    expected = A * sum(1 / j for j in range(1, 100)) + sum(np.sin(j * A) / (j + 1) for j in range(1, 200))
    cold = alkajit.lambdify([x, n], expr, device=device)(A, 99)
    assert_allclose(cold, expected, rtol=1e-13)
    cache._recent.clear()
    steps.clear()
    assert_array_equal(alkajit.lambdify([x, n], expr, device=device)(A, 99), cold)
    assert not steps


def test_the_flat_kernel_is_kept_for_each_architecture_and_dtype(steps):
    options = [{"arch": "sm_75"}, {"arch": "sm_90"}, {"arch": "sm_90", "dtype": "float32"}]
    cold = [alkajit.compile_cuda(2 * x, [x], **one).ptx for one in options]
    cache._recent.clear()
    assert [alkajit.compile_cuda(2 * x, [x], **one).ptx for one in options] == cold
    assert len(set(cold)) == steps.count("compile_ptx") == 3


POSITIVE, NEXT = sp.Symbol("x", positive=True), np.nextafter(0.1, 1)
NEAR_ONE, GRID = np.full(3, 1 + 2.0**-30), A.reshape(3, 4)
# Pairs of calls that are all but equal: the arguments, the expression, the options, the values, the result.
NEIGHBOURS = {
    "math": [
        ([x, y], x * y - 1, {"math": "strict"}, (NEAR_ONE, 2 - NEAR_ONE), np.zeros(3)),
        ([x, y], x * y - 1, {"math": "safe"}, (NEAR_ONE, 2 - NEAR_ONE), None),
    ],
    "dtype": [(x, 2 * x, {"dtype": one}, (A,), 2 * A.astype(one)) for one in ("float64", "float32")],
    "input dtype": [(x, 2 * x, {}, (np.arange(5, dtype=one),), np.arange(0.0, 10, 2)) for one in "dq"],
    "last bit": [(x, x * one, {}, (A,), A * one) for one in (0.1, NEXT)],
    "order": [([x, y], x / y, {}, (A, A + 1), A / (A + 1)), ([y, x], x / y, {}, (A, A + 1), (A + 1) / A)],
    "scalar": [([x, y], x / y, {}, (A, one), A / one) for one in (A + 1, 3.0)],
    "layout": [([x, y], x / y, {}, (GRID, one), GRID / one) for one in (GRID + 1, A[:4], A[:3, None])],
    "assumption": [(POSITIVE, abs(POSITIVE), {}, (A,), A), (x, abs(x), {}, (-A,), A)],
    "result": [(x, [x, -x], {}, (A,), [A, -A]), (x, sp.Array([x, -x]), {}, (A,), [A, -A])],
}


@pytest.mark.parametrize("difference", NEIGHBOURS)
def test_what_shapes_the_code_is_in_the_key(difference, device, steps):
    for is_cold in (True, False):
        for args, expr, options, values, expected in NEIGHBOURS[difference]:
            steps.clear()
            got = alkajit.lambdify(args, expr, device=device, **options)(*values)
            assert (COLD[device][-1] in steps) == is_cold
            if expected is None:  # fused, where the processor can
                assert set(got) <= {0, -(2.0**-60)}
            else:
                assert_array_equal(got, expected, strict=True)
        cache._recent.clear()


def test_other_cpu_features_miss(steps, monkeypatch):
    evaluate("cpu")
    host = target.detect_host()
    monkeypatch.setattr(target, "detect_host", lambda: host._replace(features=f"{host.features},-aes"))
    evaluate("cpu")
    assert steps == [*COLD["cpu"], "object_job"]


@pytest.mark.parametrize(
    "use",
    [lambda: alkajit.compile_cuda(sp.sin(x), [x]), pytest.param(lambda: evaluate("cuda"), marks=gpu)],
    ids=["flat", "map"],
)
def test_libdevice_counts_by_its_contents_and_not_its_path(use, steps, tmp_path, monkeypatch):
    use()
    content, copy = libdevice.locate().read_bytes(), tmp_path / "libdevice.10.bc"
    monkeypatch.setenv("ALKAJIT_LIBDEVICE_PATH", str(copy))
    for padding, compiled in [(0, 1), (4, 2)]:
        copy.write_bytes(content + bytes(padding))
        use()
        assert steps.count("compile_ptx") == compiled


@pytest.fixture
def package_copy(tmp_path):
    return shutil.copytree(ROOT / "alkajit", tmp_path / "alkajit", ignore=shutil.ignore_patterns("*.pyc"))


def test_an_edited_compiler_misses(package_copy, steps, monkeypatch):
    source = package_copy / "ir/ops.py"
    for edit in (b"", b"", b"\n"):
        source.write_bytes(source.read_bytes() + edit)
        monkeypatch.setattr(cache, "_SOURCES", Sources(str(package_copy)))
        evaluate("cpu")
    assert steps == COLD["cpu"] * 2


@pytest.mark.parametrize(
    "upgrade", [Path.unlink, lambda path: path.write_text("")], ids=["removed", "edited"]
)
def test_nothing_is_stored_after_an_upgrade_under_the_process(
    upgrade, package_copy, cache_folder, monkeypatch
):
    monkeypatch.setattr(cache, "_SOURCES", Sources(str(package_copy)))
    upgrade(package_copy / "codegen/body.py")  # which the process may not have imported yet
    evaluate("cpu")
    assert not list(cache_folder.glob("*.kernel"))


def test_every_folder_and_kind_of_source_is_in_the_key(package_copy):
    files = [path for path in package_copy.rglob("*.*") if path.name != "py.typed"]
    versions = [Sources(str(package_copy)).digest]
    for source in {(path.parent, path.suffix): path for path in files}.values():
        source.write_bytes(source.read_bytes() + b"\n")
        versions.append(Sources(str(package_copy)).digest)
    assert len(set(versions)) == len(versions) > 10


def test_a_compiler_in_a_zip_file_leaves_the_disk_alone(tmp_path, cache_folder):
    for package in ("alkajit", "libdevice_locator"):
        shutil.copytree(
            ROOT / package, tmp_path / "tree" / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "tree")
    script = f"""import sys; sys.path.insert(0, {archive!r})
import alkajit, sympy; x = sympy.Symbol("x")
print(".zip" in alkajit.__file__, alkajit.lambdify(x, 2 * x)([4]))"""
    assert run_python("-c", script).stdout == "True [8.]\n"
    assert not list(cache_folder.iterdir())


def flip_a_bit(path, contents):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def give_away(path, contents):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


DAMAGES = {
    "flipped": flip_a_bit,
    "truncated": lambda path, contents: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path, contents: path.write_bytes(b""),
    "extended": lambda path, contents: path.write_bytes(path.read_bytes() + b"\0"),
    "swapped": lambda path, contents: path.write_bytes(contents[contents.index(path.read_bytes()) - 1]),
    "group may write": lambda path, contents: path.chmod(0o620),
    "all may write": lambda path, contents: path.chmod(0o602),
    "another user's": give_away,
    "pipe": lambda path, contents: (path.unlink(), os.mkfifo(path)),
}


@posix
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_entry_is_a_miss_and_is_replaced(damage, device, steps, cache_folder):
    evaluate(device)
    contents = [path.read_bytes() for path in entries(cache_folder)]
    for path in entries(cache_folder):
        DAMAGES[damage](path, contents)
    for _ in range(2):
        cache._recent.clear()
        evaluate(device)
        assert steps == COLD[device] * 2


@pytest.mark.parametrize("fault", ["under a file", "a file", "turned off", "folders for entries"])
def test_a_cache_that_cannot_be_written_only_misses(fault, device, steps, cache_folder, monkeypatch):
    evaluate(device)
    (cache_folder / "file").write_text("mine")
    if fault == "folders for entries":
        for path in entries(cache_folder):
            path.unlink()
            path.mkdir()
    elif fault == "turned off":
        monkeypatch.setenv("ALKAJIT_CACHE_MIB", "0")
    else:
        monkeypatch.setenv(
            "ALKAJIT_CACHE_DIR", str(cache_folder / ("file" if fault == "a file" else "file/x"))
        )
    for _ in range(2):
        cache._recent.clear()
        evaluate(device)
    assert steps == COLD[device] * 3
    assert (cache_folder / "file").read_text() == "mine"
    assert not list(cache_folder.glob("*.partial"))


@posix
def test_a_full_disk_leaves_no_part_of_an_entry(device, cache_folder):
    in_a_new_process(f"""
import resource, alkajit
if {device == "cuda"}:
    alkajit.to_device([1.0])
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
evaluate({device!r})
""")
    assert not list(cache_folder.iterdir())


@posix
def test_a_new_cache_is_private_to_its_user(tmp_path, monkeypatch):
    monkeypatch.delenv("ALKAJIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    evaluate("cpu")
    folder = tmp_path / "alkajit"
    assert [path.stat().st_mode & 0o077 for path in (folder, *entries(folder))] == [0, 0, 0]


@pytest.mark.parametrize("size", [10, 100_000])
def test_the_disk_stays_within_its_limit_and_the_least_recently_used_go_first(
    size, cache_folder, monkeypatch
):
    monkeypatch.setenv("ALKAJIT_CACHE_MIB", "1")
    names, data = [f"{number:064x}" for number in range(30 if size > 4096 else 300)], bytes(size)
    for number, name in enumerate(names):
        disk.write(name, data)
        os.utime(cache_folder / f"{name}.kernel", (number, number))  # the clock's ticks are too coarse
        assert disk.read(names[0]) == data
        assert sum(max(path.stat().st_size, 4096) for path in entries(cache_folder)) <= 2**20
    first, *rest = [path.stem for path in entries(cache_folder)]
    assert 5 <= len(rest) < len(names) - 1
    assert (first, rest) == (names[0], names[-len(rest) :])
    disk.write("f" * 64, bytes(2**20))
    assert len(entries(cache_folder)) == len(rest) + 1


@pytest.mark.parametrize(("bound", "value"), [("_MAX_ENTRIES", 4), ("_MAX_BYTES", 1)])
def test_memory_is_bounded_and_a_function_outlives_its_entries(bound, value, device, steps, monkeypatch):
    monkeypatch.setattr(cache, bound, value)
    f = alkajit.lambdify(x, -x, device=device)
    f(A)
    for number in range(2, 6):
        evaluate(device, number)
        assert len(cache._recent) <= 4
    steps.clear()
    assert_array_equal(f(A[:5]), -A[:5])
    assert not steps


def test_threads_that_race_compile_once(device, steps):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(evaluate, [device] * 8))
    assert steps == COLD[device]


@pytest.mark.parametrize("step", ["optimize", "object_job"])
def test_a_compile_does_not_stop_another_threads_first_call(step, device, monkeypatch):
    module = next(module for module, name in STEPS.items() if name == step)
    run, has_paused, may_go_on = getattr(module, step), threading.Event(), threading.Event()

    def pausing_once(*arguments):
        if not has_paused.is_set():
            has_paused.set()
            assert may_go_on.wait(60)
        return run(*arguments)

    monkeypatch.setattr(module, step, pausing_once)
    with ThreadPoolExecutor(2) as pool:
        paused = pool.submit(evaluate, "cpu", 3)
        try:
            assert has_paused.wait(60)
            pool.submit(evaluate, device, 4).result(60)
            assert not paused.done()
        finally:
            may_go_on.set()
        paused.result()


def test_cached_code_runs_on_new_shapes_while_llvm_is_busy(device):
    evaluate(device)
    with ThreadPoolExecutor(1) as pool, locks.LLVM:
        f = pool.submit(alkajit.lambdify, x, sp.sin(x) + 2 * x, device=device).result(60)
        assert_allclose(pool.submit(f, A[:7]).result(60), np.sin(A[:7]) + 2 * A[:7], rtol=1e-14)


def test_threads_compile_different_functions_at_once(device):
    exprs = [sp.besselj(j, x) + sp.exp(-x / j) * sp.sin(j * x) ** 2 + sp.sqrt(x + j) for j in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda expr: alkajit.lambdify(x, expr, device=device, effort=1)(A), exprs)
        for expr, result in zip(exprs, results, strict=True):
            assert_allclose(result, [float(expr.subs(x, a)) for a in A], rtol=1e-13)


def test_processes_may_race_to_fill_and_empty_one_folder(device, cache_folder):
    code = f"""
import time
from alkajit.runtime import cache
evaluate({device!r})
open(cache.disk.folder() / "ready", "a").write(".")
deadline = time.monotonic() + 60
while (cache.disk.folder() / "ready").stat().st_size < 3 and time.monotonic() < deadline:
    time.sleep(0.01)
for number in range(40):
    cache._recent.clear()
    evaluate({device!r}, 2 + number % 3)
    if number % 10 == 5:
        cache.disk.trim(0)
"""
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(in_a_new_process, [code] * 3))
    assert not list(cache_folder.glob("*.partial"))
    assert all(disk.read(path.stem) for path in entries(cache_folder))


def test_the_command_counts_and_clears_its_own_files_alone(cache_folder):
    evaluate("cpu")
    (cache_folder / f"{'a' * 64}.x1y2.partial").write_text("left by a crash")
    others = [cache_folder / name for name in ("notes.txt", "my.kernel", f"{'b' * 64}.kernel/inside")]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for action, count in [("info", 3), ("clear", 0)]:
        result = run_python("-m", "alkajit", "cache", action, ALKAJIT_CACHE_MIB="7")
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout == f"{cache_folder}: {count} entries, 0.0 MiB of 7 MiB\n"
    assert {path for path in cache_folder.rglob("*") if path.is_file()} == set(others)


@gpu
@posix
@pytest.mark.parametrize("script", [None, "", "exit 1", "exit 0", 'echo "no machine code" > "$4"'])
def test_the_driver_assembles_where_ptxas_is_missing_or_fails(script, steps, tmp_path, monkeypatch):
    program = tmp_path / "ptxas"
    if script:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o700)
    monkeypatch.setattr(ptxas, "locate", lambda: None if script is None else str(program))
    for _ in range(2):
        cache._recent.clear()
        evaluate("cuda")
    assert steps == COLD["cuda"]


@pytest.mark.parametrize("math", ["strict", "safe"])
@pytest.mark.parametrize(
    "expr",
    [
        sp.pi * x + sp.Rational(1, 3) - sp.Float("1e-400") * y + 10**400 * x * y,
        [sp.oo * x, -sp.oo, sp.nan, 0, sp.true],
        sp.Piecewise((sp.sqrt(POSITIVE), (x < y) & (y > 0)), (sp.exp(sp.I * x), True)),
        sp.Sum(sp.Product(x + k, (k, 0, n)), (n, 0, y)),
        sum(sp.cos(j * x) / (j + 1) for j in range(1, 200)),
        [],
    ],
    ids=["constants", "special", "conditions", "loops", "rolled", "nothing"],
)
def test_programs_survive_encoding(expr, math):
    lowered = [alkajit.lambdify([x, y, POSITIVE], expr)._function.formula.lower().program for _ in range(2)]
    program, twin = (
        programs.optimize(one, programs.OptimizeOptions(math, np.dtype(float))) for one in lowered
    )
    assert decode(encode(program)) == program
    assert encode(decode(encode(program))) == encode(program) == encode(twin)
