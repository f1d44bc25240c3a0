"""Starts and stops one worker: a new Python that is spoken to over pipes.

It is never a fork, which is unsafe with threads or CUDA, and it never imports the program's `__main__`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite

from . import protocol

# It loads the two packages from where the parent did, and searches only the standard library for others.
_BOOTSTRAP = """
import sys
from importlib import machinery, util
for name, folder in zip(("llvmlite", "alkajit"), sys.argv[1:]):
    spec = machinery.PathFinder.find_spec(name, [folder])
    sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
from alkajit.runtime.workers import child
child.main(sys.argv[3])
"""
_FOLDERS = [str(Path(llvmlite.__file__).parents[1]), str(Path(__file__).parents[3])]
_HAS_GROUPS = hasattr(os, "killpg")


def name_scratch_folder() -> str:
    """Choose where a worker keeps the files of ptxas. It is empty if there is no temporary folder."""
    try:
        return str(Path(tempfile.gettempdir(), f"alkajit-{os.urandom(8).hex()}"))
    except OSError:
        return ""


def start(scratch_folder: str) -> subprocess.Popen[bytes] | None:
    """Start a worker. None if that fails, or if `sys.executable` is an application that contains Python."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    environment = {
        name: value for name, value in os.environ.items() if name == "PYTHONHOME" or name[:6] != "PYTHON"
    }
    options = ["-P", "-S", *["-B"] * sys.dont_write_bytecode]
    options += ["-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
    try:
        return subprocess.Popen(
            [sys.executable, *options, "-c", _BOOTSTRAP, *_FOLDERS, scratch_folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            # Away from the terminal, since Ctrl-C would otherwise end a background compile too.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except (OSError, RuntimeError):  # the second from an audit hook, or a subinterpreter
        return None


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker that has not been waited for, and any ptxas that it runs."""
    assert process.stdin
    if _HAS_GROUPS:
        with contextlib.suppress(OSError):  # it has ended
            os.killpg(process.pid, signal.SIGKILL)
        return
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        process.stdin.close()  # at which the worker stops ptxas itself
        process.wait(protocol.CLEANUP_SECONDS)
    process.kill()


def describe_end(status: int) -> str:
    return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
