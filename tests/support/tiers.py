"""Makes every launch run compiled code, and checks that the interpreter gives the same bits."""

import contextvars
import functools

import numpy as np

from alkajit.codegen.reduction import reduced_dtype
from alkajit.codegen.results import element_dtype
from alkajit.planning import specialization, tiers
from alkajit.planning.fusion import kernel as fusion
from alkajit.runtime.cuda.driver import LEGACY
from alkajit.support import progress

MAX_COMPARED = 2**18  # points times trips. A larger launch runs only once.


def same_bits(one, other):
    """Where two arrays have the same bits, or are both NaN."""
    if one.dtype.kind == "c":
        return same_bits(one.real, other.real) & same_bits(one.imag, other.imag)
    as_integers = f"u{one.itemsize}"
    return (one.view(as_integers) == other.view(as_integers)) | ((one != one) & (other != other))


def always_compile(replace=setattr):
    replace(tiers, "_compiles_at_once", contextvars.ContextVar("in every thread", default=True))


def compare_tiers(monkeypatch, on_gpu):
    """Compare the first launch of each binding. On a GPU that waits for it, so it must be asked for."""
    tiered, tiered_reduction = specialization.tiered, specialization.tiered_reduction

    def comparing(target, hashed, signature):
        kernel = tiered(target, hashed, signature)
        if not hasattr(target, "gpu") or (on_gpu and not target.records):
            compile = kernel._compile
            kernel._compile = lambda: Compared(compile(), target, hashed, signature)
        return kernel

    def comparing_reduction(target, job, hashed, signature):
        kernel = tiered_reduction(target, job, hashed, signature)
        if not hasattr(target, "gpu"):
            compile = kernel._compile
            kernel._compile = lambda: functools.partial(bind_compared, compile(), target, job, signature)
        return kernel

    monkeypatch.setattr(specialization, "tiered", comparing)
    monkeypatch.setattr(fusion, "tiered", comparing)
    monkeypatch.setattr(specialization, "tiered_reduction", comparing_reduction)


def bind_compared(native, target, job, signature, packer, geometry):
    """Bind a compiled reduction of the CPU that first runs both tiers into scratch memory."""
    bound, is_first = native(packer, geometry), True

    def stored(run, args, trip_count):
        """The results, or the segments' accumulators if the launch stores those."""
        first, args = len(signature.operands), list(args)
        if args[-6]:
            arrays = [np.zeros(bound.segments * geometry.rows * job.accumulator_words, "i8").view(job.dtype)]
            args[-6] = arrays[0].ctypes.data
        else:
            dtypes = [reduced_dtype(job.name, result, job.dtype) for result in signature.results]
            arrays = list(map(np.zeros, [one.entries * geometry.rows for one in signature.results], dtypes))
            args[first : first + len(arrays)] = [array.ctypes.data for array in arrays]
        progress.unreported(run, args, 0, trip_count)
        return arrays

    def launch(args, queue, trip_count=1):
        nonlocal is_first
        is_compared = is_first and geometry.rows * max(geometry.length, 1) * trip_count <= MAX_COMPARED
        if is_compared and (interpreted := target.interpret_reduction(job, signature)):
            is_first, other = False, interpreted(packer, geometry)
            assert other[1:] == bound[1:]
            for got, expected in zip(
                *(stored(one.run, args, trip_count) for one in (other, bound)), strict=True
            ):
                assert same_bits(got, expected).all(), f"the tiers differ\n{signature}\n{geometry}"
        bound.run(args, queue, trip_count)

    return bound._replace(run=launch)


class Compared:
    """A compiled kernel that first runs both tiers into scratch memory."""

    def __init__(self, native, target, hashed, signature):
        self.native, self.target, self.hashed, self.signature = native, target, hashed, signature

    def __getattr__(self, name):
        return getattr(self.native, name)

    def __call__(self, packer, sources, count):
        run, is_first = self.native(packer, sources, count), True

        def launch(args, queue, trip_count=1):
            nonlocal is_first
            if is_first and queue in (0, LEGACY) and count * trip_count <= MAX_COMPARED:
                is_first = False
                self.compare(packer, [args[source] for source in sources], count, queue, trip_count)
            run(args, queue, trip_count)

        return launch

    def compare(self, packer, words, count, queue, trip_count):
        if (interpreted := self.target.interpret(self.hashed, self.signature)) is None:
            return
        layouts = list(self.result_layouts(packer, count))
        if sum(nbytes for *_, nbytes in layouts) > 256 * MAX_COMPARED:
            return
        results = [
            self.results(kernel(packer, range(len(words)), count), words, layouts, queue, trip_count)
            for kernel in (interpreted, self.native)
        ]
        for number, (got, expected) in enumerate(zip(*results, strict=True)):
            if (result := self.signature.results[number]).nonzeros is not None:  # the others are not written
                rows = list(result.nonzeros)
                got, expected = (one.reshape(result.entries, -1)[rows] for one in (got, expected))
            differs = ~same_bits(got, expected)
            assert not differs.any(), (
                f"result {number} is {got[differs][:4].tolist()} interpreted, and "
                f"{expected[differs][:4].tolist()} compiled\n"
                f"{self.signature}\n{str(self.hashed.program)[:3000]}"
            )

    def result_layouts(self, packer, count):
        """Yield each result's dtype, shape and strides, the offset of its first element, and its bytes."""
        signature = self.signature
        for place, result in enumerate(signature.results, sum(map(bool, signature.operands))):
            dtype = element_dtype(result, signature.dtype)
            axes = [(result.entries * count, dtype.itemsize)]
            if signature.strided_results:
                axes = [*packer.indexed_axes[place], *zip(packer.extents, packer.strides[place], strict=True)]
            reaches = [max(extent - 1, 0) * stride for extent, stride in axes]
            offset = -sum(reach for reach in reaches if reach < 0)
            yield dtype, *zip(*axes, strict=True), offset, sum(map(abs, reaches)) + dtype.itemsize

    def results(self, run, words, layouts, queue, trip_count):
        starts = np.cumsum([0, *(-(-nbytes // 64) * 64 for *_, nbytes in layouts)]).tolist()
        memory, address = self.target.scratch(starts[-1], queue)
        firsts = [start + offset for start, (*_, offset, _) in zip(starts, layouts, strict=False)]
        args = [*words[: len(self.signature.operands)], *(address + first for first in firsts)]
        progress.unreported(run, args, queue, trip_count)
        if gpu := getattr(self.target, "gpu", None):
            copy = np.empty(starts[-1], np.uint8)
            gpu.download(copy.ctypes.data, address, copy.size, queue)
            gpu.wait(queue)
            memory = copy
        return [
            np.ndarray(shape, dtype, memory, first, strides)
            for (dtype, shape, strides, *_), first in zip(layouts, firsts, strict=True)
        ]
