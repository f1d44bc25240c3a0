"""Copies host arrays to or from one buffer on every core, since one core is far slower than the bus."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.codegen.cpu import packing
from alkajit.codegen.cpu.host import detect_host
from alkajit.runtime.layout import Described, Strided, collapse, round_up
from alkajit.runtime.native.jit import JitModule, load_jit_module
from alkajit.runtime.values import address_of
from .threads import run_kernel

_SECONDS_PER_BYTE = 1 / 5e9  # on one core
_SECONDS_PER_RUN = 10e-9
PAGE = 4096
_PAGES_AT_ONCE = 2**18  # Ctrl-C is heard in between
# Far less than a fault takes, but it gives each thread whole huge pages, and leaves small arrays to one.
_SECONDS_PER_PAGE = 20e-9


class Packer:
    """Copies arrays of these layouts to or from a buffer of `nbytes`, in which they lie at `offsets`."""

    def __init__(self, arrays: Sequence[Strided], alignment: int = 1) -> None:
        sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays]
        *self.offsets, self.nbytes = itertools.accumulate((round_up(n, alignment) for n in sizes), initial=0)
        runs = [_runs(array) if size else (1, []) for array, size in zip(arrays, sizes, strict=True)]
        rank = max((len(axes) for _, axes in runs), default=0)
        args: list[int] = []
        for offset, size, (run, axes) in zip(self.offsets, sizes, runs, strict=True):
            padding = (1, 0) * (rank - len(axes))
            args += offset, offset + size, run, *itertools.chain(*reversed(axes)), *padding
        self._layouts = struct.pack(f"={len(args)}q", *args)
        self._pack = struct.Struct(f"={3 + len(arrays)}Q").pack
        self._kernel = _load(rank).addresses[packing.ENTRY]
        count = sum(size // run for size, (run, _) in zip(sizes, runs, strict=True))
        self.seconds_per_byte = _SECONDS_PER_BYTE + _SECONDS_PER_RUN * count / max(self.nbytes, 1)

    def copy(self, buffer: int, addresses: Sequence[int], *, inward: bool) -> None:
        arguments = self._pack(buffer, inward, len(addresses), *addresses) + self._layouts
        run_kernel(self._kernel, arguments, self.nbytes, self.seconds_per_byte)


def touch_pages(array: NDArray[Any]) -> None:
    """Pre-fault a new contiguous array's pages on all cores. Small copies would fault them one by one."""
    pages = array.nbytes // PAGE
    for start in range(0, pages, _PAGES_AT_ONCE):
        zeros = np.zeros(min(pages - start, _PAGES_AT_ONCE), np.uint8)
        packer = Packer([Described(zeros.dtype, zeros.shape, (PAGE,))])
        packer.seconds_per_byte = _SECONDS_PER_PAGE
        packer.copy(address_of(zeros), [address_of(array) + start * PAGE], inward=False)


def _runs(array: Strided) -> tuple[int, list[tuple[int, int]]]:
    """The length in bytes of an array's contiguous runs, and the extents and strides of its other axes."""
    extents, (strides,) = collapse(array.shape, [array])
    axes, itemsize = list(zip(extents, strides, strict=True)), array.dtype.itemsize
    return (extents[-1] * itemsize, axes[:-1]) if strides[-1] == itemsize else (itemsize, axes)


@functools.cache
def _load(rank: int) -> JitModule:
    def text() -> str:
        return packing.packing_kernel(rank).module_text()

    module = load_jit_module(("pack", rank), text, detect_host(), packing.ENTRY)
    module.keep_forever()
    return module
