"""Compiles the parts of a kernel, each of which has its own entry in the disk cache.

So a compile that was interrupted resumes, and kernels that have parts in common share them.
"""

import contextlib
import functools
import hashlib
import itertools
import pickle
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from alkajit.codegen.llvm.toolchain import Job
from alkajit.runtime import cache
from alkajit.support import lazy, locks
from . import disk

if TYPE_CHECKING:
    from alkajit.runtime.workers import pool
else:
    pool = lazy.module("alkajit.runtime.workers.pool")

T = TypeVar("T")

_SECONDS_FOR_WORKERS = 0.3  # less work would not repay their start


def compile_parts(jobs: Iterable[Job[T]]) -> list[T]:
    """Return each job's result. Workers start on the first jobs while the later ones are still being made."""
    jobs, first, seconds = iter(jobs), [], 0.0
    for job in jobs:
        first.append(job)
        seconds += job.seconds
        if len(first) > 1 and seconds > _SECONDS_FOR_WORKERS:
            break
    else:
        return [job() for job in first]
    results: dict[int, T] = {}
    may_write = cache.may_write()  # the jobs' code has been imported by now

    def finish(index: int, name: str, result: T) -> None:
        results[index] = result
        if may_write and result is not None:
            disk.write(name, pickle.dumps(result))

    # A fork waits for the lock. Its child would otherwise hold the workers' pipes open.
    with locks.of_thread(), contextlib.closing(pool.Pool(cache.sources_digest())) as workers:
        for index, job in enumerate(itertools.chain(first, jobs)):
            pickled = pickle.dumps(job)
            name = cache.entry_name(("part", hashlib.sha256(pickled).digest()))
            if (data := cache.read_entry(name)) is not None:
                results[index] = pickle.loads(data)
            else:
                workers.submit(pickled, job.seconds, functools.partial(finish, index, name))
        workers.wait()
    return [results[index] for index in range(len(results))]
