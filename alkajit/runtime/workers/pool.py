"""Shares the jobs of one kernel among worker processes, which last only until the kernel is compiled."""

import contextlib
import pickle
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from alkajit.errors import CompileError
from alkajit.support import background, cores
from . import costs, process, protocol

_POLL_SECONDS = 0.05
_GREETING_SECONDS = 30  # after which a worker is taken for something else than Python
_WORKER_BYTES = 2**28  # of memory, with its ptxas: several times what is usual

_running: set["_Worker"] = set()  # in all pools, since threads that compile at once share the cores


class _Task(NamedTuple):
    job: bytes  # a pickled function of no arguments
    finish: Callable[[Any], None]  # takes its result
    crash: str = ""  # how an earlier worker ended while it had this task


class _Report(NamedTuple):
    """A task's pickled result, or else the end of a worker, with the task that it had."""

    worker: "_Worker"
    task: _Task | None
    reply: bytes | None


class Pool:
    """Runs jobs in as many workers as repay themselves. With one core, or if none can start, it runs them.

    `sources` is the digest of alkajit's files. A worker that finds others is not used.
    """

    def __init__(self, sources: bytes) -> None:
        self.greeting = protocol.greeting(sources)
        self.tasks = queue.SimpleQueue[_Task | None]()
        self.reports = queue.SimpleQueue[_Report]()
        self._workers: list[_Worker] = []
        self._unfinished, self._seconds, self._start_time = 0, 0.0, time.monotonic()
        self._most = min(cores.compiling_cores(), cores.spare_bytes() // _WORKER_BYTES)
        self._may_start = bool(sources) and self._most > 1
        self._lost = 0  # workers that ended without a task: they were killed, or are of no use

    def submit(self, job: bytes, seconds: float, finish: Callable[[Any], None]) -> None:
        """Queue a job of about that duration. This call or a later one gives its result to `finish`."""
        self._seconds += seconds
        self._unfinished += 1
        self.tasks.put(_Task(job, finish))
        self._advance(0)

    def wait(self) -> None:
        while self._unfinished:
            self._advance(_POLL_SECONDS if self._workers else 0)

    def close(self) -> None:
        """Kill the workers, and wait until they have gone."""
        _running.difference_update(self._workers)
        for worker in self._workers:
            self.tasks.put(None)
            process.kill(worker.process)
        while self._workers:
            self._workers.pop().wait()

    def _advance(self, timeout: float) -> None:
        background.stop_if_cancelled()
        with contextlib.suppress(queue.Empty):
            self._handle(self.reports.get(timeout=timeout))
        while not self.reports.empty():
            self._handle(self.reports.get())
        for worker in self._workers:
            if not worker.has_greeted and time.monotonic() > worker.start_time + _GREETING_SECONDS:
                self._may_start = False
                process.kill(worker.process)
        while self._needs_worker():
            self._start_worker()
        if not self._workers and not self.tasks.empty() and (task := self.tasks.get()):
            if task.crash:  # here it could end the program
                raise _crashed(task.crash)
            self._finish(task, pickle.loads(task.job)())

    def _needs_worker(self) -> bool:
        # The time so far corrects a low estimate.
        seconds = max(self._seconds, len(self._workers) * (time.monotonic() - self._start_time))
        wanted = min(self._unfinished, costs.worthwhile_workers(seconds))
        has_room = not self._workers or len(_running) < self._most
        return self._may_start and has_room and len(self._workers) < wanted

    def _start_worker(self) -> None:
        folder = process.name_scratch_folder()
        # The memory is read again, since other processes may be starting workers too.
        if cores.spare_bytes() < _WORKER_BYTES or not (started := process.start(folder)):
            self._may_start = False
            return
        self._workers.append(worker := _Worker(self, started, folder))
        _running.add(worker)
        try:
            worker.start()
        except RuntimeError:  # there is no thread to spare
            self._may_start = False
            worker.close_pipes()
            self._handle(_Report(worker, None, None))

    def _handle(self, report: _Report) -> None:
        worker, task, reply = report
        if task and reply:
            self._finish(task, pickle.loads(reply))
            return
        process.kill(worker.process)
        _running.discard(worker)
        self._workers.remove(worker)
        end = process.describe_end(worker.wait())
        if not task:
            self._lost += 1
            self._may_start &= self._lost <= self._most
        elif task.crash:
            raise _crashed(end)
        else:
            self.tasks.put(task._replace(crash=end))

    def _finish(self, task: _Task, result: object) -> None:
        if isinstance(result, Exception):
            raise result
        self._unfinished -= 1
        task.finish(result)


def _crashed(end: str) -> CompileError:
    return CompileError(
        f"a process that was compiling a part of the kernel ended with {end}, and a retry failed",
        "Check that the host is not out of memory. If it is not, please report this with the expression "
        "and `alkajit doctor`.",
    )


class _Worker(threading.Thread):
    """A worker process, and the thread that talks to it. Windows cannot wait for several pipes at once."""

    def __init__(self, pool: Pool, started: subprocess.Popen[bytes], scratch_folder: str) -> None:
        super().__init__(name="alkajit worker", daemon=True)
        assert started.stdin
        assert started.stdout
        self.process, self._requests, self._replies = started, started.stdin, started.stdout
        self._greeting, self._tasks, self._reports = pool.greeting, pool.tasks, pool.reports
        self._scratch_folder = scratch_folder
        self.start_time, self.has_greeted = time.monotonic(), False

    def run(self) -> None:
        sent = None
        try:
            if hasattr(signal, "pthread_sigmask"):  # a program may have made a broken pipe fatal
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            marked = (line for line in self._replies if line.startswith(protocol.MARK))
            self.has_greeted = next(marked, None) == self._greeting
            while self.has_greeted and (sent := self._send_next()):
                self._reports.put(_Report(self, sent, protocol.receive(self._replies)))
        except (OSError, EOFError):
            pass
        finally:
            self.close_pipes()
            self._reports.put(_Report(self, sent, None))

    def _send_next(self) -> _Task | None:
        """Wait for a task, and send it. None if the pool is closed, or if the process ended while idle."""
        if task := self._tasks.get():
            try:
                protocol.send(self._requests, task.job)
            except (OSError, ValueError):  # the second if `process.kill` closed the pipe
                self._tasks.put(task)
                return None
        return task

    def close_pipes(self) -> None:
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def wait(self) -> int:
        """Wait for the end of the thread and the process, remove its files, and return the status."""
        if self.is_alive():
            self.join()
        status = self.process.wait()
        if self._scratch_folder:
            shutil.rmtree(self._scratch_folder, ignore_errors=True)
        return status
