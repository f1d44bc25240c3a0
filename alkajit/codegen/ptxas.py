"""NVIDIA's assembler. The driver has its own, but gives no whole program's machine code to store."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path


@functools.cache
def locate() -> str | None:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return None
    return find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")


def version() -> tuple[int, int] | None:
    """The size and date of its file, which are quicker to get than its number."""
    if not (program := locate()) or not Path(program).is_file():
        return None
    status = Path(program).stat()
    return status.st_size, status.st_mtime_ns


def assemble(ptx: str, capability: int) -> bytes | None:
    """None if it is missing or fails: the driver then assembles the PTX, or says what is wrong with it."""
    if not (program := locate()):
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_text(ptx, "ascii")
            command = [program, f"-arch=sm_{capability}", str(source), "-o", str(cubin)]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            return cubin.read_bytes()
    except (OSError, subprocess.CalledProcessError):
        return None
