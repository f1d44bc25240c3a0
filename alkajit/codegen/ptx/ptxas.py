"""Runs ptxas, NVIDIA's assembler. The driver has its own, but gives no whole program's cubin to cache."""

import contextlib
import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from alkajit.support import background
from . import calls

INSTRUCTION_BYTES = 16
_POLL_SECONDS = 0.05
_SECONDS_PER_CHARACTER = 2e-6
_EXECUTABLE = 4  # the flag SHF_EXECINSTR
_INFO = 0x70000000  # the type of a cubin's .nv.info sections
_RECORD = struct.Struct("<BBH")  # in those: a format, an attribute, and the length of any data that follows
_WITH_DATA = 4  # a format
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F  # attributes

# In a process group of its own, since Ctrl-C would otherwise end a background compile too.
has_own_session = True
scratch_folder = ""  # a worker's parent names it, so as to remove it after killing the worker


class Resources(NamedTuple):
    """The registers and the local memory that one thread of a kernel uses, and the size of its code."""

    registers: int
    local_bytes: int
    spilled_bytes: int  # that it stores there for want of registers
    code_bytes: int


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int


class Assembler(NamedTuple):
    """A ptxas, and the GPU that it assembles for."""

    program: str
    version: tuple[int, int]
    capability: int

    def part(self, ptx: str) -> bytes | None:
        """Assemble one of a kernel's modules to a relocatable cubin. None if ptxas fails."""
        if not (release := cuda_version(self)):
            return None
        result = _run(self.program, calls.tuned(ptx, release), self.capability, "-c")
        return result and result[0]


class Assembly(NamedTuple):
    """The job of assembling one of a kernel's modules."""

    text: str
    assembler: Assembler

    @property
    def seconds(self) -> float:
        return _SECONDS_PER_CHARACTER * len(self.text)

    def __call__(self) -> bytes | None:
        return self.assembler.part(self.text)


@functools.cache
def locate() -> str | None:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return None
    return find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")


def version() -> tuple[int, int] | None:
    """Identify the ptxas binary by its size and modification time, which is quicker than running it."""
    if not (program := locate()) or not Path(program).is_file():
        return None
    status = Path(program).stat()
    return status.st_size, status.st_mtime_ns


def assembler(capability: int) -> Assembler | None:
    program, found = locate(), version()
    return Assembler(program, found, capability) if program and found else None


def assemble(ptx: str, capability: int) -> bytes | None:
    """Assemble PTX to a cubin. None if ptxas is missing or fails: the driver then tries, and says why."""
    result = _run(locate(), ptx, capability)
    return result and result[0]


def resources(ptx: str, capability: int) -> Resources | None:
    """Ask ptxas what a kernel of one module uses. None if ptxas is missing or fails."""
    cubin, log = _run(locate(), ptx, capability, "-v") or (b"", "")
    pattern = r"entry function.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.search(pattern, log, re.DOTALL)
    return Resources(int(found[3]), int(found[1]), int(found[2]), _code_bytes(cubin)) if found else None


def resources_of_parts(cubins: Sequence[bytes | None]) -> Resources | None:
    """Read what a kernel's modules use from their cubins, since ptxas prints that only for an entry.

    The last module holds the entry, whose stack has the values that pass between the parts.
    """
    whole = [cubin for cubin in cubins if cubin]
    counts = [count for cubin in whole for count in _attributes(cubin, _REGISTER_COUNT)]
    if len(whole) < len(cubins) or not counts:
        return None
    *frames, own = (max(_attributes(cubin, _FRAME_SIZE), default=0) for cubin in whole)
    local_bytes = own + max(frames)
    return Resources(max(counts), local_bytes, local_bytes, sum(map(_code_bytes, whole)))


def _sections(cubin: bytes) -> list[_Section]:
    """List the sections of a cubin, which is a 64-bit ELF file."""
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", cubin)
    return [_Section(*struct.unpack_from("<4xIQ8xQQ", cubin, table + n * entry_size)) for n in range(count)]


def _code_bytes(cubin: bytes) -> int:
    return sum(section.size for section in _sections(cubin) if section.flags & _EXECUTABLE)


def _attributes(cubin: bytes, wanted: int) -> Iterator[int]:
    """Yield each function's value of an attribute, from the records of the `.nv.info` sections."""
    for type, _, start, size in _sections(cubin):
        offset = start
        while type == _INFO and offset < start + size:
            format, attribute, length = _RECORD.unpack_from(cubin, offset)
            offset += _RECORD.size
            if format == _WITH_DATA:
                if attribute == wanted:  # the data is the function's symbol, and the value
                    yield struct.unpack_from("<4xI", cubin, offset)[0]
                offset += length


@functools.cache
def cuda_version(assembler: Assembler) -> int:
    """Ask ptxas for its release: 12030 for 12.3, or 0 if it names none."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"release (\d+)\.(\d+)", _wait_for([assembler.program, "--version"])[1]):
            return 1000 * int(found[1]) + 10 * int(found[2])
    return 0


def _run(program: str | None, ptx: str, capability: int, *options: str) -> tuple[bytes, str] | None:
    """Run ptxas, and return the cubin and the log, or None on failure."""
    if not program:
        return None
    try:
        with _scratch() as folder:
            source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_text(ptx, "ascii")
            command = [program, f"-arch=sm_{capability}", *options, str(source), "-o", str(cubin)]
            # It has temporary files of its own, which it leaves behind if it is killed.
            status, log = _wait_for(command, os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder))
            code = b"" if status else cubin.read_bytes()
            return (code, log.decode(errors="replace")) if code else None
    except OSError:
        return None


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    """Make a private folder, and remove it afterwards."""
    if folder := scratch_folder:
        Path(folder).mkdir(0o700)
    else:
        folder = tempfile.mkdtemp()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _wait_for(command: list[str], environment: Mapping[str, str] | None = None) -> tuple[int, bytes]:
    """Run a program, and return its status and its output. An interrupt or a cancelled compile kills it."""
    none, pipe = subprocess.DEVNULL, subprocess.PIPE
    with subprocess.Popen(
        command,
        stdin=none,
        stdout=pipe,
        stderr=subprocess.STDOUT,
        env=environment,
        start_new_session=has_own_session,
    ) as process:
        try:
            while True:
                background.stop_if_cancelled()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    log, _ = process.communicate(timeout=_POLL_SECONDS)
                    return process.returncode, log
        finally:
            process.kill()
