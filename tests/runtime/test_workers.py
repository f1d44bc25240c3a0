"""The worker processes that compile a kernel's parts: where they start, how they fail, and how they end."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import alkajit
from alkajit.codegen.ptx import ptxas
from alkajit.runtime import cache
from alkajit.runtime.workers import pool
from alkajit.support import cores
from tests.support import ROOT, run_python, x

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, fork and /proc")

PID = "result = os.getpid()"
# A script's own `compile_parts`, with jobs that a worker can load although it never imports the script.
START = """
import functools, os, signal, sys, threading, time
from alkajit.codegen.ptx import ptxas
from alkajit.runtime.cache import parts
from alkajit.runtime.workers import process
from alkajit.support import background, cores
cores.compiling_cores = lambda: 2

def compile(*call):
    job = functools.partial(*call)
    job.seconds = 1
    return parts.compile_parts([job, job])
"""


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(cores, "thread_count", lambda: 2)
    monkeypatch.setattr(cores, "_groups", lambda _: ())


def job(code):
    """A job that runs statements, and gives the `result` that they set."""
    source = f"exec({'import os, signal, sys, time; ' + code!r}) or result"
    return pickle.dumps(functools.partial(eval, source, {}))


def run(*codes):
    results = []
    with contextlib.closing(pool.Pool(cache.sources_digest())) as workers:
        for code in codes:
            workers.submit(job(code), 1, results.append)
        workers.wait()
    return results


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def shell_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def test_workers_are_few_light_and_gone_afterwards(two_cores):
    results = run(*["result = os.getpid(), list(sys.modules), sys.modules['alkajit'].__file__"] * 6)
    assert len(results) == 6
    assert len({pid for pid, _, _ in results}) <= 2
    for pid, modules, package in results:
        assert not Path(f"/proc/{pid}").exists()
        assert {"numpy", "sympy", "mpmath", "site"}.isdisjoint(modules)
        assert package == alkajit.__file__
    assert "alkajit worker" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("jobs", "seconds", "wanted"), [(20, 0, 2), (20, 0.15, 4), (3, 9, 3), (20, 9, 5)])
def test_workers_grow_with_the_work_up_to_the_cores(jobs, seconds, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shell_script(tmp_path / "python", "sleep 600"))
    monkeypatch.setattr(cores, "compiling_cores", lambda: 5)
    monkeypatch.setattr(cores, "spare_bytes", lambda: 2**40)
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    with contextlib.closing(pool.Pool(b"digest")) as workers:
        for _ in range(jobs):
            workers.submit(job(PID), seconds, print)
        assert len(pool._running) == wanted


def test_stray_output_and_files_like_modules_do_no_harm(two_cores, tmp_path, monkeypatch, capfd):
    for name in ("pickle", "queue", "llvmlite", "alkajit", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    wrapper = shell_script(tmp_path / "python", f'printf Welcome; exec "{sys.executable}" "$@"')
    monkeypatch.setattr(sys, "executable", wrapper)
    noise = "print('a' * 10**6, flush=True); os.write(2, b'b' * 10**6); os.system('echo c; cat')"
    assert run(f"{noise}; result = os.getppid()") == [os.getpid()]
    assert capfd.readouterr() == ("", "")


def test_a_job_whose_worker_is_killed_is_run_again(two_cores, tmp_path):
    mark = repr(str(tmp_path / "mark"))
    dies_once = f"os.path.exists({mark}) or (os.mkdir({mark}), os.kill(os.getpid(), 9))"
    assert run(f"{dies_once}; result = os.getppid()") == [os.getpid()]


def test_a_job_that_ends_every_worker_gives_an_error(two_cores):
    with pytest.raises(alkajit.CompileError, match=r"signal 9 \(Killed\), and a retry failed"):
        run("os.kill(os.getpid(), 9)")


def test_an_error_in_a_worker_is_raised_and_stops_the_others(two_cores):
    with pytest.raises(alkajit.OutOfMemoryError, match="no room"):
        run("time.sleep(600)", "import alkajit; raise alkajit.OutOfMemoryError('no room', '')")
    assert not pool._running


def refuse(*_, **__):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys, "frozen", True),
        (sys, "executable", None),
        (sys, "executable", "/no/such/python"),
        (subprocess, "Popen", refuse),
        (threading.Thread, "start", refuse),
        (cache, "sources_digest", lambda: b""),  # as in a zip archive
        (cache, "sources_digest", lambda: b"before an upgrade"),
        (cores, "thread_count", lambda: 1),
        (cores, "spare_bytes", lambda: 2**28),
    ],
)
def test_without_workers_this_process_compiles(two_cores, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert run(PID, PID) == [os.getpid()] * 2


@pytest.mark.parametrize("text", ["exit 1", "sleep 600", "echo alkajit worker of another version; cat"])
def test_a_python_that_does_not_answer_is_not_waited_for(two_cores, tmp_path, monkeypatch, text):
    monkeypatch.setattr(sys, "executable", shell_script(tmp_path / "python", text))
    monkeypatch.setattr(pool, "_GREETING_SECONDS", 0.2)
    assert run(PID) == [os.getpid()]


def test_an_application_that_contains_python_is_not_started(two_cores, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shell_script(tmp_path / "editor", f"touch {tmp_path}/started"))
    assert run(PID) == [os.getpid()]
    assert not (tmp_path / "started").exists()


def test_no_worker_starts_where_another_scheduler_uses_the_cores(two_cores):
    with cores.single_threaded():
        assert run(PID) == [os.getpid()]


@pytest.mark.parametrize(
    "files",
    [
        {
            "self/cgroup": "0::/a/b\n",
            "a/b/cpu.max": "max 100000",
            "a/cpu.max": "250000 100000",
            "a/b/memory.max": "max",
            "a/b/memory.current": "10",
            "a/memory.max": "9000",
            "a/memory.current": "5000",
            "a/memory.stat": "active_file 7\ninactive_file 1000\n",
        },
        {
            "self/cgroup": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n",
            "cpu/cpu.cfs_quota_us": "300000",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/docker/cpu.cfs_quota_us": "-1",
            "cpu/docker/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9000",
            "memory/memory.usage_in_bytes": "5000",
            "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 1000\n",
        },
        {"self/cgroup": "0::/\n", "cpu.max": "300000 100000", "memory.max": "5001", "memory.current": "1"},
    ],
)
def test_a_containers_limits_are_read(files, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "thread_count", lambda: 64)
    monkeypatch.setattr(cores, "_PROC", tmp_path)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    assert (cores.compiling_cores(), cores.spare_bytes()) == (64, sys.maxsize)
    (tmp_path / "meminfo").write_text("MemFree: 1 kB\nMemAvailable:   100 kB\n")
    assert cores.spare_bytes() == 102400
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cores.compiling_cores(), cores.spare_bytes()) == (3, 5000)


def test_a_script_without_a_guard_runs_once_and_its_daemons_may_compile(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""{START}
import io, multiprocessing
print("started", flush=True)
def check():
    sys.stdin = sys.stdout = sys.stderr = io.StringIO()  # as in a notebook, they have no descriptors
    os.write(1, b"%r\\n" % (compile(os.getppid) == [os.getpid()] * 2))
(daemon := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
daemon.join()""")
    result = run_python(script)
    assert (result.stdout, result.stderr) == ("started\nTrue\n", "")


def test_a_fork_waits_until_the_workers_have_gone():
    code = """
from alkajit.runtime.workers import pool
threading.Thread(target=compile, args=(time.sleep, 0.1)).start()
while not pool._running:
    time.sleep(0.001)
if not os.fork():
    print(len(pool._running))"""
    result = run_python("-W", "ignore::DeprecationWarning", "-c", START + code)
    assert (result.stdout, result.stderr) == ("0\n", "")


def test_a_worker_that_is_killed_while_idle_is_replaced_even_if_a_broken_pipe_is_fatal():
    code = """
from alkajit.runtime.workers import pool
import pickle
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
workers, pids = pool.Pool(parts.cache.sources_digest()), []
for _ in range(2):
    workers.submit(pickle.dumps(os.getpid), 1, pids.append)
    workers.wait()
    os.kill(pids[-1], signal.SIGKILL)
    os.waitid(os.P_PID, pids[-1], os.WEXITED | os.WNOWAIT)
workers.close()
print(len({*pids, os.getpid()}))"""
    result = run_python("-c", START + code)
    assert (result.stdout, result.stderr) == ("3\n", "")


ASSEMBLE = "compile(ptxas.Assembly('ptx', ptxas.Assembler(sys.argv[1], (0, 0), 90)))"
IN_BACKGROUND = f"""
class Job:
    def run_in_background(self):
        {ASSEMBLE}
background.submit(job := Job(), 0)
input()"""
AS_ON_WINDOWS = "process._HAS_GROUPS = False\n"
# It is interrupted after ptxas has started, but before `Popen` has returned.
SLOW_TO_START_PTXAS = """
process._BOOTSTRAP = '''
import subprocess, time
def start(self, command, *rest, start=subprocess.Popen._execute_child):
    start(self, command, *rest)
    while "--version" not in command:
        time.sleep(0.01)
subprocess.Popen._execute_child = start''' + process._BOOTSTRAP
"""


@pytest.mark.parametrize(
    ("code", "end"),
    [
        (ASSEMBLE, signal.SIGKILL),
        (SLOW_TO_START_PTXAS + ASSEMBLE, signal.SIGKILL),
        (ASSEMBLE, signal.SIGINT),
        (AS_ON_WINDOWS + ASSEMBLE, signal.SIGINT),
        (IN_BACKGROUND, None),
    ],
    ids=[
        "killed",
        "killed early",
        "Ctrl-C",
        "Ctrl-C without process groups",
        "exit during a background compile",
    ],
)
def test_no_process_or_file_outlives_the_program(code, end, tmp_path, cache_folder):
    (scratch := tmp_path / "scratch").mkdir()
    (log := tmp_path / "pids").touch()
    program = shell_script(
        tmp_path / "ptxas",
        "[ $1 = --version ] && exec echo release 13.0; touch $TMPDIR/own; "
        f"echo $$ $PPID >> {log}; exec sleep 600",
    )
    code = f"{START}signal.signal(signal.SIGINT, signal.default_int_handler)\n{code}"
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(scratch)}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code, program], stdin=subprocess.PIPE, **options) as parent:
        try:
            wait_until(lambda: len(log.read_text().split()) == 4)
            parent.send_signal(end) if end else parent.communicate(b"\n", timeout=60)
            assert parent.wait(60) == -(end or 0)
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_running, log.read_text().split())))
    assert [*scratch.iterdir(), *cache_folder.iterdir()] == []


def test_ptxas_needs_no_usable_tmpdir(assemble, monkeypatch):
    ptx = alkajit.compile_cuda(x + 1, [x], arch="sm_80").ptx
    monkeypatch.setenv("TMPDIR", "/no/such/folder")
    assert ptxas.assemble(ptx, 80)
