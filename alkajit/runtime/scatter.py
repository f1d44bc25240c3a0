"""Runs a scatter-add on either target. `codegen/scatter.py` has its kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.codegen import scatter
from alkajit.codegen.abi import WORD
from alkajit.codegen.gpu.kernels import BLOCK
from alkajit.codegen.scatter import (
    ACCUMULATOR_WORDS,
    TOTAL_WORDS,
    WORDS,
    Kernel,
    Memory,
    Output,
    Permutation,
    ScatterScript,
    Terms,
)
from alkajit.support import lazy
from .cpu.target import CpuTarget
from .cpu.threads import run_kernel
from .cuda import capture_state
from .native.jit import load_jit_module
from .native.structs import Slot
from .queues import Queue, Recording
from .target import Target
from .values import address_of

cuda_module = lazy.module(".cuda.module", __package__)

_NUMBERS = {kernel: number for number, kernel in enumerate(scatter.KERNELS)}
_PACK = struct.Struct(f"={WORDS}q").pack
_TERMS_AT_ONCE_ON_CPU = 2**18  # so that they are still in a cache when they are added
_MAX_COPIES = 16  # one thread merges those of a bin
_MIN_TERMS_PER_BIN, _MIN_TERMS_PER_COPY = 8, 2**12  # that repay clearing and merging a further copy
_MAX_BINS_IN_COPIES = 2**18  # more would leave the caches
_GPU_THREADS = 2**18  # about as many as run at once
_SECONDS_PER_INDEX = 2e-9  # on one core

# Takes the words of the argument buffer, the work of each index, and a queue.
_Launch = Callable[[list[int], int, Queue], object]


def terms_at_once(target: Target) -> int:
    """The most terms that one `ScatterAdd.add` should be given."""
    return _TERMS_AT_ONCE_ON_CPU if isinstance(target, CpuTarget) else scatter.MAX_TERMS


def may_wait(target: Any) -> bool:
    """Whether a call on this target may wait for its kernels' results. One that is captured may not."""
    return isinstance(target, CpuTarget) or not target.records


def adds_in_order(target: Target) -> bool:
    return isinstance(target, CpuTarget)


class ScatterAdd:
    """Totals of shape (len(rows), width) in scratch memory, to which about `count` terms are to be added."""

    def __init__(
        self,
        target: Target,
        queue: Queue,
        dtypes: tuple[np.dtype[Any], np.dtype[Any]],  # of the terms, and of the results
        rows: range,
        width: int,
        count: int,
    ) -> None:
        self._run = functools.partial(_run, load_kernels(target, *dtypes), queue)
        self._is_in_order, self._rows, size = adds_in_order(target), rows, len(rows) * width
        self._itemsize = dtypes[1].itemsize
        repaid = count // max(size * _MIN_TERMS_PER_BIN, _MIN_TERMS_PER_COPY)
        copies = 1 << max(min(_MAX_COPIES, repaid, _MAX_BINS_IN_COPIES // size), 1).bit_length() - 1
        self._sizes, self._bins = (width, size, copies), size * copies
        own_words = 0 if self._is_in_order else ACCUMULATOR_WORDS * self._bins
        words = own_words + TOTAL_WORDS * self._bins
        self._owner, self._accumulators = target.scratch(WORD * words, queue)
        self._totals = self._accumulators + WORD * own_words
        self._run(ScatterScript.clear, words, Memory(self._accumulators))

    def add(self, bins: int, values: int, count: int, rows: range, row_length: int) -> None:
        """Add `count` terms, from two arrays of shape (any, len(rows), row_length) at these addresses."""
        copies = self._sizes[-1]
        share = -(-count // (copies if self._is_in_order else _GPU_THREADS))
        place = len(rows), row_length, rows.start - self._rows.start
        terms = Terms(bins, values, count, *place, *self._sizes, share, self._totals, self._accumulators)
        if self._is_in_order:
            self._run(ScatterScript.add_in_order, copies, terms, share)
            return
        threads = -(-count // (share * BLOCK)) * BLOCK  # whole blocks, which wait for all their threads
        self._run(ScatterScript.find_scales, threads, terms, share)
        self._run(ScatterScript.add_to_limbs, threads, terms, share)
        self._run(ScatterScript.empty_limbs, self._bins, terms)

    def write(
        self, address: int, rows: int, bins: range, is_complex: bool, divisor: int, offsets: int
    ) -> None:
        """Write these bins of its own rows to a contiguous array of all `rows`, as `Output` describes."""
        skipped, own = self._rows.start * self._itemsize << is_complex, len(self._rows)
        place = bins.start, int(is_complex), own, rows
        output = Output(
            address + skipped, offsets and offsets + skipped, *place, *self._sizes, divisor, self._totals
        )
        self._run(ScatterScript.write_out, len(bins) * own, output, self._sizes[-1])


def count_up(target: Target, queue: Queue, dtype: np.dtype[Any], address: int, numbers: slice) -> None:
    """Fill an array with these numbers."""
    launch, count = load_kernels(target, dtype, dtype), numbers.stop - numbers.start
    _run(launch, queue, ScatterScript.count_up, count, Memory(address, numbers.start))


def read_counts(target: Any, queue: Queue, dtype: np.dtype[Any], address: int, size: int) -> NDArray[Any]:
    """Read the trip counts that the work so far leaves in scratch memory. On a GPU, that waits."""
    counts = np.empty(size, dtype)
    if isinstance(target, CpuTarget):
        ctypes.memmove(address_of(counts), address, counts.nbytes)
    elif isinstance(queue, Recording):
        raise capture_state.waiting_error(
            "the gradient by so large a table, in a Sum whose length depends on an array,"
        )
    else:
        with target.gpu.relaxed_capture_mode():
            target.gpu.download(address_of(counts), address, counts.nbytes, queue)
        target.gpu.wait(queue)
    return counts


class Reordering:
    """Copies arrays of one axis to scratch memory, which it keeps, with their elements in this order."""

    def __init__(self, target: Any, queue: Queue, dtype: np.dtype[Any], order: NDArray[np.int64]) -> None:
        self._run = functools.partial(_run, load_kernels(target, dtype, dtype), queue)
        self._target, self._queue, self._size = target, queue, len(order)
        self._owners, self._order = list[object]([order]), address_of(order)
        if not isinstance(target, CpuTarget):
            self._order = self._allocated(order.nbytes)
            with target.gpu.relaxed_capture_mode():
                target.gpu.upload(self._order, address_of(order), order.nbytes, queue)

    def copy(self, address: int, stride: int, itemsize: int) -> int:
        """Return the address of an array's copy, which has the same stride."""
        reach = (self._size - 1) * stride
        copy = self._allocated(abs(reach) + itemsize) - min(reach, 0)
        self._run(
            ScatterScript.permute, self._size, Permutation(address, copy, stride, itemsize, self._order)
        )
        return copy

    def _allocated(self, nbytes: int) -> int:
        owner, address = self._target.scratch(nbytes, self._queue)
        self._owners.append(owner)
        return int(address)


def _run(
    launch: _Launch, queue: Queue, kernel: Kernel, count: int, arguments: Sequence[int], work: int = 1
) -> None:
    if count:
        launch([_NUMBERS[kernel], *arguments, *[0] * (WORDS - 2 - len(arguments)), count], work, queue)


@functools.cache
def load_kernels(target: Any, term_dtype: np.dtype[Any], result_dtype: np.dtype[Any]) -> _Launch:
    """Compile the kernels for a target, or take them from the cache."""
    key = "scatter", term_dtype, result_dtype
    write = functools.partial(scatter.write_kernels, term_dtype, result_dtype)
    if isinstance(target, CpuTarget):
        code = load_jit_module(key, lambda: write(False).module_text(), target.host, scatter.ENTRY)
        return lambda words, work, _: run_kernel(
            code.addresses[scatter.ENTRY], _PACK(*words), words[-1], work * _SECONDS_PER_INDEX, multiple=1
        )
    module = cuda_module.load_module(target.gpu, key, lambda: write(True), scatter.ENTRY)
    slots = [Slot(number, ord("Q")) for number in range(WORDS)]
    run = module.bind(bytes(WORD * WORDS), 0, BLOCK, slots, points=1)

    def launch(words: list[int], _: int, queue: Queue) -> None:
        if isinstance(queue, Recording):
            cuda_module.LaunchStep.of_integers(module, words, words[-1]).launch(queue)
        else:
            run(words, queue)

    return launch
