"""Keeps what was compiled: the latest in memory, and more on disk. It may always miss, and never lies."""

import contextlib
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
import mpmath

from alkajit.codegen.llvm import toolchain
from . import disk

T = TypeVar("T")

_MOST_ENTRIES = 128
_MOST_BYTES = 2**24  # of their stored forms


def _compiler_version() -> bytes:
    """A digest of every source file in the package, since the version number stays the same between releases.

    It is empty where the sources are not files, as in a zip archive, and the disk is then not used.
    """
    versions = sys.version, llvmlite.__version__, llvm.llvm_version_info, mpmath.__version__
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.*")):
        if path.suffix in (".py", ".ll", ".json") or (
            path.suffix == ".pyc" and path.parent.name != "__pycache__"
        ):
            with contextlib.suppress(OSError):  # an editor's lock file
                digest.update(path.read_bytes())
    return digest.digest() if Path(__file__).is_file() else b""


# Taken at import: the files may be upgraded under a running process.
_COMPILER = _compiler_version()
_recent: OrderedDict[tuple[str, object], tuple[Any, int]] = OrderedDict()


def cached(
    key: tuple[object, ...],
    build: Callable[[], tuple[T, bytes]],
    load: Callable[[bytes], T],
    place: object = None,
) -> T:
    """`build` gives a product and the bytes from which `load` makes it again.

    The `repr` of `key` must tell all else that shapes the bytes. Each `place` loads its own product.
    """
    name = hashlib.sha256(_COMPILER + repr(key).encode()).hexdigest()
    with toolchain.compiling():
        if (name, place) not in _recent:
            product, data = _load_or_build(name, build, load)
            _recent[name, place] = product, len(data)
        _recent.move_to_end((name, place))
        found: T = _recent[name, place][0]
        while len(_recent) > _MOST_ENTRIES or sum(size for _, size in _recent.values()) > _MOST_BYTES:
            _recent.popitem(last=False)
        return found


def get_or_create(made: dict[Any, T], key: object, make: Callable[[], T]) -> T:
    """Threads that race to the first call share one result."""
    if key not in made:
        with toolchain.compiling():
            if key not in made:
                made[key] = make()
    return made[key]


def keep(kept: dict[Any, T], key: object, value: T, most: int) -> T:
    """A full dict starts afresh, so that a hit need not note its use. Threads that race share one value."""
    if len(kept) >= most:
        kept.clear()
    return kept.setdefault(key, value)


def _load_or_build(
    name: str, build: Callable[[], tuple[T, bytes]], load: Callable[[bytes], T]
) -> tuple[T, bytes]:
    if not _COMPILER:
        return build()
    if (data := disk.read(name)) is not None:
        # A driver or a linker may refuse what another accepted. `build` meets any other fault again.
        with contextlib.suppress(Exception):
            return load(data), data
    product, data = build()
    disk.write(name, data)
    return product, data
