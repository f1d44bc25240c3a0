"""What a worker and its parent say to each other: a greeting, and then messages with their lengths."""

import struct
import sys
from typing import IO

import llvmlite
import llvmlite.binding as llvm

MARK = b"alkajit worker "  # starts the greeting. What a wrapper script printed before it is skipped.
CLEANUP_SECONDS = 30  # the most that a worker takes to stop ptxas, once its input is closed
_LENGTH = struct.Struct("<Q")


def greeting(sources: bytes) -> bytes:
    """The line that identifies this process's compiler, given the digest of alkajit's files."""
    versions = sys.version, llvmlite.__version__, llvm.llvm_version_info, sources.hex()
    return MARK + f"{versions!a}\n".encode()


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Read one message. Raise EOFError if the other process has ended."""
    return _read(pipe, *_LENGTH.unpack(_read(pipe, _LENGTH.size)))


def _read(pipe: IO[bytes], length: int) -> bytes:
    if len(data := pipe.read(length)) < length:
        raise EOFError
    return data
