"""Finds and reads libdevice, which holds the math functions of a GPU."""

import functools
import hashlib
from pathlib import Path

import llvmlite.binding as llvm

import libdevice_locator
from alkajit.codegen.llvm import toolchain
from alkajit.errors import LibdeviceError
from alkajit.ir import Op
from alkajit.support import locks
from .emission import LIBDEVICE_PREFIX

PREFIX = LIBDEVICE_PREFIX
FUNCTIONS = frozenset(PREFIX + op.spec.libm_name + end for op in Op if op.spec.libm_name for end in ("", "f"))
_REINSTALL = "Run `pip install --force-reinstall nvidia-nvvm`, and check ALKAJIT_LIBDEVICE_PATH if it is set."


def locate() -> Path:
    try:
        with locks.IMPORT:  # the locator imports lazily
            return libdevice_locator.find_libdevice()
    except libdevice_locator.LibdeviceNotFoundError as error:
        raise LibdeviceError(error.problem, error.remediation) from None


def version() -> str:
    """Return a hash of libdevice's contents, since the file has no version of its own."""
    path = locate()
    try:
        status = path.stat()
        return _hash(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise LibdeviceError(f"{path} cannot be read: {error}", _REINSTALL) from None


@functools.lru_cache(maxsize=1)
def _hash(path: Path, *file_version: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def bitcode() -> bytes:
    path = locate()
    status = path.stat()
    with toolchain.compiling():
        return _slice(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1)
def _slice(path: Path, *file_version: int) -> bytes:
    """Return libdevice's bitcode cut down to `FUNCTIONS`, which parses several times faster."""
    with llvm.create_context() as context:
        try:
            library = llvm.parse_bitcode(path.read_bytes(), context)
        except (OSError, RuntimeError) as error:
            raise LibdeviceError(f"{path} cannot be read: {error}", _REINSTALL) from None
        with library:
            defined = {entry.name: entry for entry in library.functions if not entry.is_declaration}
            if missing := FUNCTIONS - defined.keys():
                raise LibdeviceError(f"{path} is not libdevice: it lacks {min(missing)}", _REINSTALL)
            for name in defined.keys() - FUNCTIONS:
                defined[name].linkage = "internal"
            toolchain.prune(library)
            # The linker takes such a definition only if it is called.
            for name in FUNCTIONS:
                defined[name].linkage = "linkonce_odr"
            return bytes(library.as_bitcode())
