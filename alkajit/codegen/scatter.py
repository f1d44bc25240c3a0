"""The kernels of a scatter-add whose bits repeat. Each is written as the body for one index.

A term is a value and the bin that it is added to. A bin's total is a double word. There may be several
copies of all totals, so that threads which add to one bin seldom meet.

On the CPU, one thread adds a fixed share of the terms to each copy, in order. A GPU's threads meet in any
order, so they add integers to an accumulator: each term is a fixed-point number of two limbs, on the scale of
its bin's largest term.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .abi import WORD
from .gpu import kernels
from .gpu.collectives import WARP, WARP_BITS
from .gpu.kernels import BLOCK
from .llvm.operators import Number
from .llvm.script import Script, Word, Words
from .llvm.values import I64, POINTER, VOID, Type
from .ptx.nvptx import BARRIER

ENTRY = "alkajit_scatter"
TOTAL_WORDS = 2
ACCUMULATOR_WORDS = 4  # the largest exponent and two limbs, within one sector of a GPU's cache
BINS_OF_BLOCK = 1024  # fewer fit in a block's shared memory
_MIN_PREFETCHED_BINS, _AHEAD = 2**15, 32  # on the CPU, so many totals are fetched so many terms ahead
_LIMB_BITS = 39
MAX_TERMS = 2 ** (62 - _LIMB_BITS)  # that the limbs can take before they must be emptied
_FRACTION_BITS, _BIAS, _NOT_FINITE = 52, 1023, 2047  # of a float64
_GUARD_BITS = 2 * _LIMB_BITS - _FRACTION_BITS - 1  # that are kept below the largest term's last bit


class Terms(NamedTuple):
    """The arguments of the kernels that add terms. Those lie in arrays of shape (any, rows, row_length)."""

    bins: Any  # the address of their bins within a row, as reals. One that is no bin drops its term.
    values: Any
    count: Any
    rows: Any
    row_length: Any
    first_row: Any
    width: Any  # the bins of a row
    size: Any  # the bins of a copy
    copies: Any  # a power of two
    share: Any  # the terms of one thread
    totals: Any
    accumulators: Any


class Output(NamedTuple):
    """The arguments of the kernel that writes some of each row's bins to an array (entries, rows, parts)."""

    address: Any
    offsets: Any  # the address of an array (rows, parts), which is added to every entry; or 0
    first_bin: Any
    part_bits: Any  # 1 if the entries are complex, or else 0
    rows: Any
    all_rows: Any  # of the array, which begins at the first of `rows`
    width: Any
    size: Any
    copies: Any
    divisor: Any
    totals: Any


class Memory(NamedTuple):
    """The arguments of the kernels that fill an array."""

    address: Any
    start: Any = 0


class Permutation(NamedTuple):
    """The arguments of the kernel that copies an array's elements, in another order, to one of its layout."""

    source: Any
    destination: Any
    stride: Any
    itemsize: Any
    order: Any  # the address of each element's index in the source


class _Update(NamedTuple):
    """How terms change some words of their accumulators, by an atomic operation that commutes."""

    opcode: str
    words: Sequence[int]
    convert: Callable[[Word, Number], list[Word]]  # takes a term's bin and value

    def joined(self, a: Word, b: Word) -> Word:
        return a + b if self.opcode == "add" else a.umax(b)

    def apply(self, array: Words, index: Word, word: Word) -> None:
        has_effect = word.differs(0) if self.opcode == "add" else array.atomic_load(index) < word
        with array.writer.if_then(has_effect):
            array.atomic_rmw(self.opcode, index, word)


class ScatterScript(Script):
    """Writes the kernels, for terms of one dtype and results of another."""

    term_dtype: np.dtype[Any]
    result_dtype: np.dtype[Any]

    def words(self, address: Word) -> Words:
        return Words(self, self.pointer(address))

    def load_real(self, address: Word, index: Word, dtype: np.dtype[Any]) -> Number:
        at = self.advance(self.pointer(address), index.value, dtype.itemsize)
        return Number(self, self.load(Type.of(dtype), at)).cast("fpext", "double")

    def store_real(self, address: Word, index: Word, dtype: np.dtype[Any], real: Number) -> None:
        at = self.advance(self.pointer(address), index.value, dtype.itemsize)
        self.store(at, self.with_element(real.value, Type.of(dtype)))

    def clear(self, index: Word, memory: Memory) -> None:
        self.words(memory.address)[index] = 0

    def count_up(self, index: Word, memory: Memory) -> None:
        self.store_real(memory.address, index, self.term_dtype, _as_real(memory.start + index))

    def permute(self, index: Word, arrays: Permutation) -> None:
        source = self.pointer(arrays.source + self.words(arrays.order)[index] * arrays.stride)
        destination = self.pointer(arrays.destination + index * arrays.stride)
        with self.for_range(0, arrays.itemsize) as at:
            byte = self.load(Type("i8"), self.advance(source, at.value, 1))
            self.store(self.advance(destination, at.value, 1), byte)

    def add_in_order(self, copy: Word, terms: Terms) -> None:
        start = copy * terms.share
        for bin, value in self._each(terms, copy, start, start + terms.share, 1):
            self._add_to_total(terms.totals, bin, value)

    def find_scales(self, thread: Word, terms: Terms) -> None:
        """Put the largest exponent of each bin's terms in its accumulator."""
        self._accumulate(thread, terms, _Update("umax", [0], lambda _, value: [_exponent(value)]))

    def add_to_limbs(self, thread: Word, terms: Terms) -> None:
        def limbs(bin: Word, value: Number) -> list[Word]:
            return _as_limbs(value, self.words(terms.accumulators)[bin * ACCUMULATOR_WORDS])

        self._accumulate(thread, terms, _Update("add", [1, 2], limbs))

    def empty_limbs(self, bin: Word, terms: Terms) -> None:
        accumulators = self.words(terms.accumulators)
        scale, high, low = (accumulators[bin * ACCUMULATOR_WORDS + number] for number in range(3))
        with self.if_then(scale.differs(0)):
            self._add_to_total(terms.totals, bin, _from_limbs(high, low, scale))
            for number in range(3):
                accumulators[bin * ACCUMULATOR_WORDS + number] = 0

    def write_out(self, index: Word, output: Output) -> None:
        number, part = index >> output.part_bits, index & output.part_bits
        entry = self.variable(number)
        with self.if_then(output.rows.differs(1)):
            entry.set(number / output.rows)
        row = number - entry * output.rows
        first = row * output.width + output.first_bin + (entry << output.part_bits) + part
        totals = self.words(output.totals)
        high, low = (self.variable(totals[first * TOTAL_WORDS + word]) for word in range(TOTAL_WORDS))
        with self.for_range(first + output.size, output.size * output.copies, output.size) as bin:
            total, error = _two_sum(high.real(), totals[bin * TOTAL_WORDS].real())
            high.set(_bits(total))
            low.set(_bits(low.real() + totals[bin * TOTAL_WORDS + 1].real() + error))
        total, error = high.real(), low.real()
        high.set(_bits(total + error.where(error.compare("uno", 0), 0)))
        with self.if_then(output.divisor.differs(1)):
            high.set(_bits(high.real() / _as_real(output.divisor)))
        with self.if_then(output.offsets.differs(0)):
            offset = self.load_real(output.offsets, (row << output.part_bits) + part, self.result_dtype)
            high.set(_bits(high.real() + offset))
        place = (entry * output.all_rows + row << output.part_bits) + part
        self.store_real(output.address, place, self.result_dtype, high.real())

    def _each(
        self, terms: Terms, copy: Word, start: Word, stop: Word, step: int
    ) -> Iterator[tuple[Word, Number]]:
        """Emit a loop over a range of terms. Yield the bin among all copies, and the value, of each."""
        first, width = copy * terms.size + terms.first_row * terms.width, _as_real(terms.width)
        with self.for_range(start, stop.umin(terms.count), step) as index:
            with self.if_then(terms.size >= _MIN_PREFETCHED_BINS):
                later = self.load_real(terms.bins, (index + _AHEAD).umin(terms.count - 1), self.term_dtype)
                self.words(terms.totals).prefetch((first + later.cast("fptosi", "i64")) * TOTAL_WORDS)
            bin, value = (self.load_real(array, index, self.term_dtype) for array in terms[:2])
            counts = bin.compare("oge", 0) & bin.compare("olt", width) & value.compare("une", 0)
            with self.if_then(Word(self, counts.value)):
                row_start = self.variable(first)
                with self.if_then(terms.rows.differs(1)):
                    row = index / terms.row_length
                    row_start.set(first + (row - row / terms.rows * terms.rows) * terms.width)
                yield row_start + bin.cast("fptosi", "i64"), value

    def _accumulate(self, thread: Word, terms: Terms, update: _Update) -> None:
        """Apply a thread's terms to the accumulators. If those are few, its block first has its own."""
        accumulators, fields = self.words(terms.accumulators), len(update.words)

        def to_grid(bin: Word, words: Sequence[Word]) -> None:
            for place, word in zip(update.words, words, strict=True):
                update.apply(accumulators, bin * ACCUMULATOR_WORDS + place, word)

        def to_block(bin: Word, words: Sequence[Word]) -> None:
            for place, word in enumerate(words):
                update.apply(self._of_block, (bin - first) * fields + place, word)

        with self.if_then(terms.size >= BINS_OF_BLOCK):
            self._by_runs(thread, terms, thread & terms.copies - 1, update, to_grid)
        with self.if_then(terms.size < BINS_OF_BLOCK):
            # On the CPU, which runs this only in tests, a block is one thread.
            rank, threads = (thread & BLOCK - 1, BLOCK) if self.is_for_gpu else (self.word(0), 1)
            first = (copy := thread / BLOCK & terms.copies - 1) * terms.size
            with self.for_range(rank, terms.size * fields, threads) as index:
                self._of_block[index] = 0
            self._barrier()
            self._by_runs(thread, terms, copy, update, to_block)
            self._barrier()
            with self.for_range(rank, terms.size, threads) as bin:
                to_grid(first + bin, [self._of_block[bin * fields + place] for place in range(fields)])

    def _by_runs(
        self, thread: Word, terms: Terms, copy: Word, update: _Update, store: Callable[..., None]
    ) -> None:
        """Convert a thread's terms to words, and store those. A run of one bin's terms is joined first."""
        start = (thread >> WARP_BITS) * terms.share * WARP + (thread & WARP - 1)
        current, joined = self.variable(-1), [self.variable(0) for _ in update.words]
        for bin, value in self._each(terms, copy, start, start + terms.share * WARP, WARP):
            words, is_new = update.convert(bin, value), bin.differs(current)
            with self.if_then(is_new & current.differs(-1)):
                store(current, joined)
            current.set(bin)
            for so_far, word in zip(joined, words, strict=True):
                so_far.set(is_new.select(word, update.joined(so_far, word)))
        with self.if_then(current.differs(-1)):
            store(current, joined)

    @functools.cached_property
    def _of_block(self) -> Words:
        allocate = self.shared_memory if self.is_for_gpu else self.stack_memory
        return Words(self, allocate(2 * WORD * BINS_OF_BLOCK))

    def _barrier(self) -> None:
        if self.is_for_gpu:
            self.call(VOID, BARRIER, [])

    def _add_to_total(self, address: Word, bin: Word, value: Number) -> None:
        totals, at = self.words(address), bin * TOTAL_WORDS
        total, error = _two_sum(totals[at].real(), value)
        totals[at], totals[at + 1] = _bits(total), _bits(totals[at + 1].real() + error)


Kernel = Callable[[ScatterScript, Word, Any], None]
KERNELS: dict[Kernel, Any] = {  # with the type of each one's arguments
    ScatterScript.clear: Memory,
    ScatterScript.count_up: Memory,
    ScatterScript.permute: Permutation,
    ScatterScript.add_in_order: Terms,
    ScatterScript.find_scales: Terms,
    ScatterScript.add_to_limbs: Terms,
    ScatterScript.empty_limbs: Terms,
    ScatterScript.write_out: Output,
}
WORDS = 2 + len(Terms._fields)  # the kernel's number, its arguments, and the number of indices


def write_kernels(term_dtype: np.dtype[Any], result_dtype: np.dtype[Any], is_for_gpu: bool) -> Script:
    """Emit the LLVM function that dispatches to every kernel, for the CPU or a GPU."""
    if is_for_gpu:
        names = [f"%word{number}" for number in range(WORDS)]
        script = ScatterScript(f"ptx_kernel void @{ENTRY}({', '.join(f'i64 {n}' for n in names)})", True)
        which, *words, stop = (Word(script, script.parameter(I64, name)) for name in names)
        start, step = Word(script, kernels.thread_index(script)), Word(script, kernels.thread_count(script))
    else:
        script = ScatterScript(f"void @{ENTRY}(ptr %buffer, i64 %start, i64 %stop)", False)
        buffer, step = Words(script, script.parameter(POINTER, "%buffer")), script.word(1)
        start, stop = (Word(script, script.parameter(I64, name)) for name in ("%start", "%stop"))
        which, *words = (buffer[number] for number in range(WORDS - 1))
    script.term_dtype, script.result_dtype = term_dtype, result_dtype
    for number, (kernel, arguments) in enumerate(KERNELS.items()):
        with script.if_then(which.equals(number)), script.for_range(start, stop, step) as index:
            kernel(script, index, arguments(*words[: len(arguments._fields)]))
    return script


def _bits(real: Number) -> Word:
    return Word(real.writer, real.bits().value)


def _as_real(integer: Number) -> Number:
    return integer.cast("sitofp", "double")


def _two_sum(a: Number, b: Number) -> tuple[Number, Number]:
    """A sum and its rounding error, which is NaN if the sum is not finite."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _exponent(real: Number) -> Word:
    """A float64's biased exponent. That of a subnormal number is 1, whose last place it shares."""
    return (_bits(real) >> _FRACTION_BITS & _NOT_FINITE).umax(1)


def _as_limbs(value: Number, scale: Word) -> list[Word]:
    """A value in fixed point. If the scale is not finite, the limbs count +inf and -inf. NaN is both."""
    exponent, bits = _exponent(value), _bits(value)
    significand = (bits & 2**63 - 1) - (exponent - 1 << _FRACTION_BITS)
    shift = (scale - exponent).umin(127).cast("zext", "i128")
    fixed = significand.cast("zext", "i128") << _GUARD_BITS >> shift
    high, low = (fixed >> _LIMB_BITS).cast("trunc", "i64"), fixed.cast("trunc", "i64") & 2**_LIMB_BITS - 1
    limbs = []
    for size, infinity in (high, math.inf), (low, -math.inf):
        signed = size.where(bits.compare("slt", 0), size.lift(0) - size)
        count = value.compare("ueq", infinity).cast("zext", "i64")
        limbs.append(Word(scale.writer, signed.where(scale.equals(_NOT_FINITE), count).value))
    return limbs


def _from_limbs(high: Word, low: Word, scale: Word) -> Number:
    carry = low.of(low.writer.binary("ashr", low.value, _LIMB_BITS))
    value = _as_real(high + carry) * 2.0**_LIMB_BITS + _as_real(low & 2**_LIMB_BITS - 1)
    unit = scale + _BIAS - _FRACTION_BITS - _GUARD_BITS  # twice biased, since it may take two factors
    for exponent in unit >> 1, unit - (unit >> 1):
        value *= (exponent << _FRACTION_BITS).real()
    zero = value.lift(0)
    infinite = zero.where(high.differs(0), math.inf) + zero.where(low.differs(0), -math.inf)
    return value.where(scale.equals(_NOT_FINITE), infinite)
