"""A worker's main loop. It imports llvmlite and the standard library, but neither SymPy nor NumPy."""

import _thread
import os
import pickle
import queue
import signal
import threading
import time
from pathlib import Path
from typing import IO, NoReturn

# All that a job needs is imported here, so that the greeting's digest covers it.
from alkajit.codegen.ptx import emission, ptxas  # noqa: F401
from alkajit.support import locks
from alkajit.support.sources import Sources
from . import protocol


def main(scratch_folder: str) -> None:
    """Run the jobs that arrive on standard input until it is closed, as it is however the parent ends."""
    try:
        requests, replies = _take_pipes()
        ptxas.has_own_session = False  # so that the parent kills it with this process's group
        ptxas.scratch_folder = scratch_folder
        signal.signal(signal.SIGINT, signal.default_int_handler)  # the parent may ignore it
        jobs = queue.SimpleQueue[bytes | None]()
        threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
        replies.write(b"\n" + protocol.greeting(Sources(str(Path(__file__).parents[2])).digest))
        replies.flush()
        for job in iter(jobs.get, None):
            protocol.send(replies, _run(job))
    finally:
        _exit()


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the pipes away from the standard streams, which any library or child process may use."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    return pipes


def _listen(requests: IO[bytes], jobs: queue.SimpleQueue[bytes | None]) -> None:
    """Queue the jobs, and end the process when the parent has gone, even in the middle of one."""
    try:
        while True:
            jobs.put(protocol.receive(requests))
    finally:
        jobs.put(None)
        _thread.interrupt_main()  # which stops ptxas and removes its files
        if locks.LLVM.acquire(blocking=False):  # LLVM cannot be interrupted, and has nothing to remove
            locks.LLVM.release()
            time.sleep(protocol.CLEANUP_SECONDS)
        _exit()


def _exit() -> NoReturn:
    """End this process, and any ptxas that was interrupted before it could be noted."""
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _run(job: bytes) -> bytes:
    try:
        return pickle.dumps(pickle.loads(job)())
    except Exception as error:
        return pickle.dumps(error)
