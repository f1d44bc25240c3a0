"""A digest of the package's source files, since the version number stays the same between releases."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

_SUFFIXES = (".py", ".ll", ".json", ".pyc")  # the last outside `__pycache__`, in a package without sources


class Sources:
    """The files below a folder, as they are now. `digest` is empty if there are none, as in a zip archive."""

    def __init__(self, folder: str) -> None:
        digest = hashlib.sha256()
        self._stamps: dict[str, tuple[int, ...]] = {}
        for path in sorted(_files(folder)):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:  # an editor's lock file
                self._stamps[path] = _stamp(os.fstat(file.fileno()))
                digest.update(file.readall())
        self.digest = digest.digest() if self._stamps else b""

    def are_unchanged(self) -> bool:
        """Whether the digest still covers the running code, much of which is read only at its first use."""
        try:
            return all(_stamp(os.stat(path)) == stamp for path, stamp in self._stamps.items())
        except OSError:
            return False


def _files(folder: str) -> Iterator[str]:
    pending = [folder]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.name.endswith(_SUFFIXES):
                    yield entry.path
                elif entry.name != "__pycache__" and entry.is_dir():
                    pending.append(entry.path)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ino
