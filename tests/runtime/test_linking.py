"""Kernels whose modules are compiled by workers, cached one by one, and linked."""

import pytest
import sympy as sp
from numpy.testing import assert_allclose

import alkajit
from alkajit.codegen.llvm.parts import ON_CPU, ON_GPU
from alkajit.codegen.ptx import ptxas
from alkajit.runtime import cache
from alkajit.runtime.cache import parts
from alkajit.runtime.workers import pool
from alkajit.support import cores
from tests.support import exact_expression, x
from tests.support.cache import A, entries, posix

# On a GPU, each module with a tangent has its own copy of a function and a table from libdevice.
EXPR = sp.tan(sp.tan(sp.tan(x / 3) + 0.1) / 7 + sp.sin(x) / 9) + sp.erf(x)


@pytest.fixture(autouse=True)
def jobs(outline_everything, monkeypatch):
    """Send even the shortest kernel to workers. The list fills with the jobs that they are given."""
    submitted, submit = [], pool.Pool.submit

    def spy(self, job, *others):
        submitted.append(job)
        submit(self, job, *others)

    monkeypatch.setattr(pool.Pool, "submit", spy)
    monkeypatch.setattr(parts, "_SECONDS_FOR_WORKERS", 0)
    monkeypatch.setattr(cores, "compiling_cores", lambda: 2)
    for limits in ON_CPU, ON_GPU:
        monkeypatch.setattr(limits, "module", 8)
    return submitted


def check(device, expr=EXPR):
    assert_allclose(alkajit.lambdify(x, expr, device=device)(A), exact_expression(x, expr, A), rtol=1e-14)


def test_an_interrupted_compile_resumes_and_a_damaged_part_is_compiled_again(
    device, jobs, cache_folder, monkeypatch
):
    def interrupt(self, wait=pool.Pool.wait):
        wait(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(parts.disk, "write", lambda *_: None)
        check(device, x)  # so that no helper is left to compile
    cache._recent.clear()
    jobs.clear()
    with monkeypatch.context() as patch:
        patch.setattr(pool.Pool, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            check(device)
    assert len(entries(cache_folder)) == len(jobs) > 2
    jobs.clear()
    entries(cache_folder)[0].write_bytes(b"damaged")
    check(device)
    assert len(jobs) == 1


def test_the_modules_ptx_is_joined_into_one_text(jobs, assemble):
    ptx = alkajit.compile_cuda(EXPR, [x], arch="sm_80").ptx
    assert len(jobs) > 2
    assert (ptx.count(".version"), ptx.count(".extern .func")) == (1, 0)
    assemble(ptx, "sm_80")


@pytest.mark.gpu
def test_ptx_that_was_compiled_ahead_is_assembled_by_workers(jobs):
    f = alkajit.compile_cuda(EXPR, [x])
    modules = len(jobs)
    assert_allclose(f.call_batch([A]), exact_expression(x, EXPR, A), rtol=1e-14)
    assert len(jobs) == 2 * modules


@pytest.mark.gpu
@posix
@pytest.mark.parametrize(
    "script",
    [None, "exit 1", 'echo nonsense > "$last"', 'grep -q .entry "$source" || {0} "$@"'],
    ids=["missing", "fails", "gives what the driver refuses", "fails for one module"],
)
def test_the_driver_assembles_what_ptxas_does_not(script, tmp_path, monkeypatch):
    program = tmp_path / "ptxas"
    if script:
        start = "[ $1 = --version ] && exec {0} $1; for next; do source=$flag flag=$last last=$next; done"
        program.write_text(f"#!/bin/sh\n{start}\n{script}\n".format(ptxas.locate()))
        program.chmod(0o700)
    monkeypatch.setattr(ptxas, "locate", lambda: script and str(program))
    check("cuda")
