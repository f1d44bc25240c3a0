"""The disk cache, with one file for each entry. Processes share it without locks, and any fault is a miss.

An entry is a checksum of its name and data, the data's length, and the data. It appears whole, by a rename.
"""

import contextlib
import hashlib
import os
import re
import stat
import struct
import sys
import tempfile
from pathlib import Path
from typing import IO

_DEFAULT_MEBIBYTES = 512
_HEADER = struct.Struct("<32sQ")
_NO_WAIT, _NO_LINK = (getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW"))  # Windows has neither
_BLOCK = 4096
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(kernel|\w+\.partial)")  # the folder may hold others
# It grows by a byte for each block written, so that the folder is listed only when it may be full.
_TALLY = "blocks.tally"
_SHARE_LEFT_BY_TRIMMING = 0.75


def folder() -> Path:
    if override := os.getenv("ALKAJIT_CACHE_DIR"):
        return Path(os.path.expanduser(override))
    base = os.getenv("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "alkajit")


def limit() -> int:
    """The most bytes that the cache may take."""
    setting = os.getenv("ALKAJIT_CACHE_MIB", "").strip()
    return 2**20 * (int(setting) if re.fullmatch("[0-9]{1,9}", setting) else _DEFAULT_MEBIBYTES)


def read(name: str) -> bytes | None:
    path = folder() / f"{name}.kernel"
    try:
        # What is checked is the open file, since another may take its name at any time.
        with _open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if not _is_trusted(status) or status.st_size > limit():
                return None
            checksum, length = _HEADER.unpack(file.read(_HEADER.size))
            if _HEADER.size + length != status.st_size:
                return None
            data = file.read(length)
    except (OSError, struct.error):
        return None
    if checksum != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return data


def write(name: str, data: bytes) -> None:
    size = _HEADER.size + len(data)
    if size > _SHARE_LEFT_BY_TRIMMING * limit():
        return
    with contextlib.suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(_HEADER.pack(_checksum(name, data), len(data)) + data)
            _count(size)
            os.replace(partial, folder() / f"{name}.kernel")
        finally:
            Path(partial).unlink(missing_ok=True)


def entries() -> list[tuple[Path, int]]:
    """List each entry's path and size on disk, the least recently used first."""
    found = []
    for path in folder().iterdir() if folder().is_dir() else ():
        with contextlib.suppress(OSError):  # another process removed it
            if _OUR_FILE.fullmatch(path.name) and stat.S_ISREG((status := path.stat()).st_mode):
                found.append((status.st_mtime_ns, path, _blocks(status.st_size) * _BLOCK))
    return [(path, size) for _, path, size in sorted(found)]


def summary() -> str:
    found = entries()
    size = sum(size for _, size in found)
    return f"{folder()}: {len(found)} entries, {size / 2**20:.1f} MiB of {limit() // 2**20} MiB"


def trim(max_bytes: float) -> int:
    """Remove the least recently used entries, and return the room that the rest take."""
    found = entries()
    total = sum(size for _, size in found)
    for path, size in found:
        if total > max_bytes:
            path.unlink(missing_ok=True)
            total -= size
    with contextlib.suppress(OSError):
        (folder() / _TALLY).unlink()
    return total


def _count(size: int) -> None:
    """Add a new file's size to the cache's running total, and evict entries if it may exceed the limit."""
    tally = folder() / _TALLY
    if tally.is_symlink() or not tally.is_file() or tally.stat().st_size * _BLOCK + size > limit():
        size = trim(_SHARE_LEFT_BY_TRIMMING * limit())
    with contextlib.suppress(OSError), _open(tally, "ab", _NO_LINK) as file:
        file.write(bytes(_blocks(size)))


def _open(path: Path, mode: str, more_flags: int = 0) -> IO[bytes]:
    """Open a file without blocking, in case it is a pipe."""
    return open(path, mode, opener=lambda path, flags: os.open(path, flags | _NO_WAIT | more_flags, 0o666))


def _is_trusted(status: os.stat_result) -> bool:
    """Whether this is a regular file that only this user can write. Entries are run as machine code."""
    is_private = sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
    return is_private and stat.S_ISREG(status.st_mode)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
