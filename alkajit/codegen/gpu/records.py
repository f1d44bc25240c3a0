"""Coalesced stores of records: results whose entries, and not whose points, are adjacent in memory.

If each thread stored its own record, a warp's store would fill a small part of 32 sectors. So a warp
transposes its records through shared memory, and neighbouring lanes store neighbouring entries.
"""

import math

from alkajit.codegen.abi import WORD, Signature, Spacing
from alkajit.codegen.llvm.values import GLOBAL, I32, I64, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx.nvptx import ACTIVE_MASK, SHUFFLE_FROM, WARP_BARRIER
from alkajit.codegen.results import StorePlan
from .collectives import ALL_LANES, WARP, shuffle
from .kernels import BLOCK, special_register

_MIN_ENTRIES = {8: 4, 4: 5}  # by their size. The cache merges the stores of shorter records in time.
_MAX_ENTRIES = 16  # of one transposition, which bounds the shared memory
MAX_SHARED_BYTES = BLOCK * (_MAX_ENTRIES | 1) * WORD


def stores_records(signature: Signature, plan: StorePlan) -> bool:
    """Whether the results are real, have the same strides, and leave room between points for all entries."""
    first = len(signature.arrays) - len(results := signature.strided_results)
    leaders = {
        place if one.strides_of is None else one.strides_of for place, one in enumerate(results, first)
    }
    return (
        len(plan.stored) >= _MIN_ENTRIES[signature.dtype.itemsize]
        and len(leaders) == 1
        and not plan.cleared
        and all(
            one.dtype == signature.dtype and one.spacing in (Spacing.FOURTH, Spacing.ANY) for one in results
        )
    )


class RecordWriter:
    """Emits the stores of a point's `entries` values, for blocks of at most `BLOCK` threads.

    A warp that lacks some of its lanes, at the edge of the grid, stores directly.
    """

    def __init__(self, writer: FunctionWriter, real: Type, entries: int) -> None:
        self._writer, self._real, self._left = writer, real, entries
        self._group = math.ceil(entries / math.ceil(entries / _MAX_ENTRIES))
        self._pitch = (self._group | 1) * real.element_bytes  # an odd number of values avoids bank conflicts
        thread, buffer = special_register(writer, "tid"), writer.shared_memory(BLOCK * self._pitch)
        self._lane = writer.binary("and", thread, WARP - 1)
        self._warp_rows = writer.advance(buffer, writer.binary("sub", thread, self._lane), self._pitch)
        self._is_whole = writer.compare("eq", writer.call(I32, ACTIVE_MASK, []), ALL_LANES)
        self._addresses: list[Value] = []  # of the group's values so far

    def store(self, address: Value, value: Value) -> None:
        writer, cell = self._writer, self._cell(self._lane, I64.constant(len(self._addresses)))
        writer.if_else(self._is_whole, lambda is_whole: writer.store(cell if is_whole else address, value))
        self._addresses.append(writer.cast("ptrtoint", address, I64))
        self._left -= 1
        if len(self._addresses) == self._group or not self._left:
            with writer.only_if(self._is_whole):
                self._flush()
            self._addresses = []

    def _flush(self) -> None:
        """Store the group's values. Each lane keeps to one entry, and steps through the warp's points."""
        writer, binary, (first, *others) = self._writer, self._writer.binary, self._addresses
        lane, count = writer.cast("trunc", self._lane, I32), len(self._addresses)
        entry, start = (writer.cast("zext", binary(opcode, lane, count), I64) for opcode in ("urem", "udiv"))
        offset, step = ZERO, WARP // count  # the offset of an entry in its record is the same at every point
        for number, address in enumerate(others, 1):
            is_mine = writer.compare("eq", entry, I64.constant(number))
            offset = writer.select(is_mine, binary("sub", address, first), offset)
        writer.call(VOID, WARP_BARRIER, [ALL_LANES])
        for skipped in range(0, WARP, step):
            point = binary("add", start, skipped)
            record = shuffle(writer, SHUFFLE_FROM, first, writer.cast("trunc", point, I32))
            with writer.only_if(writer.less(start, min(step, WARP - skipped))):
                value = writer.load(self._real, self._cell(point, entry))
                writer.store(writer.cast("inttoptr", binary("add", record, offset), GLOBAL), value)
        writer.call(VOID, WARP_BARRIER, [ALL_LANES])

    def _cell(self, lane: Value, entry: Value) -> Value:
        row = self._writer.advance(self._warp_rows, lane, self._pitch)
        return self._writer.advance(row, entry, self._real.element_bytes)
