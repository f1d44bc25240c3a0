"""The CPU's vector loads and stores, for every stride."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from alkajit.codegen.abi import ELEMENTS_APART, ArrayOperand, Spacing
from alkajit.codegen.llvm.values import I32, I64, ONE, VOID, ZERO, Type, Value, constant_vector
from alkajit.codegen.llvm.writer import FunctionWriter

CACHE_LINE = 64
# The hardware's prefetchers stop at the end of each page, and follow only a few streams.
_MIN_PREFETCH_DISTANCE, _MAX_PREFETCH_DISTANCE = 256, 1024  # bytes
_PREFETCHED_BYTES = 16 * 2**10  # of all streams, so that they stay in the L1 cache
_READ_INTO_L1 = 0, 3, 1  # the arguments of llvm.prefetch


class GridRow(NamedTuple):
    """An array, and the address at which the current run along its last axis starts."""

    array: ArrayOperand
    start: Value


class AccessStyle(NamedTuple):
    """How a kernel loads and stores its vectors. None of it changes a value."""

    prefetch_distance: int = 0  # in bytes
    always_masks: bool = False  # for contiguous arrays, in place of a branch at each access
    may_stream: Value | None = None  # whether whole cache lines are to be stored past the caches


def prefetch_distance(streams: int) -> int:
    """Choose how many bytes ahead to prefetch, when so many arrays are walked at once."""
    steps = math.ceil(_PREFETCHED_BYTES / max(streams, 1) / _MIN_PREFETCH_DISTANCE)
    return min(steps * _MIN_PREFETCH_DISTANCE, _MAX_PREFETCH_DISTANCE)


class VectorAccess:
    """Emits vector loads and stores that stop at the end of a grid row (a run along the last axis).

    Masks are slow on many processors, so usually only a row's last vector is masked. That vector runs the
    same arithmetic as the others, so a point's result never depends on where it lies.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        lanes: int,
        column: Value,
        row_length: Value,
        style: AccessStyle | None = None,
    ) -> None:
        self._writer = writer
        self.lanes = lanes
        self._column = column
        self._style = style or AccessStyle()
        self.points_left = writer.binary("sub", row_length, column)
        self._is_full = writer.less(I64.constant(lanes - 1), self.points_left)
        self.is_partial = writer.less(self.points_left, lanes)
        self.lane_numbers = Type("i64", lanes).lane_numbers()

    def load(self, rows: Sequence[GridRow]) -> list[Value]:
        """Load the current vector of each array."""
        if self._style.always_masks and all(row.array.type.spacing is Spacing.NEXT for row in rows):
            return [self._load(row, False) for row in rows]
        return self._by_fullness(lambda is_full: [self._load(row, is_full) for row in rows])

    def store(self, address: Value, value: Value, array: ArrayOperand | None = None) -> None:
        """Store the lanes that are in bounds, one element apart or as in `array`.

        `value` has one element for each point, or two if complex.
        """
        writer, style = self._writer, self._style
        if not style.always_masks or (array and array.type.spacing is not Spacing.NEXT):
            self._by_fullness(lambda is_full: self._store(address, value, array, is_full))
        elif style.may_stream and value.type.lanes * value.type.element_bytes >= CACHE_LINE:
            self._stream(address, value, writer.binary("and", style.may_stream, self._is_full))
        else:
            self._store(address, value, None, False)

    def at_column(self, row: GridRow) -> Value:
        """Return the address of the first lane's element."""
        return self._writer.advance(row.start, self._column, row.array.strides[-1])

    def addresses(self, row: GridRow) -> Value:
        """Return the address of each lane's element. Inactive lanes get the first lane's."""
        writer, stride = self._writer, row.array.strides[-1]
        lanes = writer.select(self.mask(), self.lane_numbers, self.lane_numbers.type.constant(0))
        columns = writer.binary("add", lanes, writer.splat(self._column, self.lanes))
        return writer.advance(row.start, columns, writer.splat(stride, self.lanes))

    def mask(self) -> Value:
        """Return the mask of lanes in bounds."""
        return self._writer.less(self.lane_numbers, self._writer.splat(self.points_left, self.lanes))

    def _by_fullness(self, side: Callable[[bool], Sequence[Value] | None]) -> list[Value]:
        """Emit both sides. That of a row's last vector lies apart, and so stays out of the caches."""
        return self._writer.if_else(
            self.is_partial, lambda is_partial: side(not is_partial), is_unlikely=True
        )

    def _mask_of(self, sources: Sequence[int | None], parts: int, is_full: bool) -> Value:
        """Return the mask of a window. `is_full` makes it constant, so LLVM may emit a plain access.

        It is not a shuffle of `mask`, since LLVM aborts on some shuffles of booleans.
        """
        writer = self._writer
        if is_full:
            return constant_vector("i1", [source is not None for source in sources])
        lanes = constant_vector(
            "i32", [self.lanes if source is None else source // parts for source in sources]
        )
        return writer.less(lanes, writer.splat(writer.cast("trunc", self.points_left, I32), len(sources)))

    def _load(self, row: GridRow, is_full: bool) -> Value:
        writer, type, address = self._writer, row.array.type, self.at_column(row)
        # Inactive lanes hold 1, which keeps most library functions off their slow paths.
        if type.spacing is Spacing.ANY:
            addresses = writer.advance(
                address, self.lane_numbers, writer.splat(row.array.strides[-1], self.lanes)
            )
            mask = self._mask_of(range(self.lanes), 1, is_full)
            return writer.gather(addresses, mask, Type.of(type.dtype, self.lanes).constant(1))
        start, sources = self._window(address, type.spacing, 1, type.dtype.itemsize, is_full)
        idle = Type.of(type.dtype, len(sources)).constant(1)
        loaded = writer.masked_load(start, self._mask_of(sources, 1, is_full), idle)
        if type.spacing is Spacing.NEXT:
            return loaded
        return writer.shuffle(loaded, loaded, list(map(sources.index, range(self.lanes))))

    def _store(self, address: Value, value: Value, array: ArrayOperand | None, is_full: bool) -> None:
        writer, count, part_bytes = self._writer, value.type.lanes, value.type.element_bytes
        spacing, parts = array.type.spacing if array else Spacing.NEXT, count // self.lanes
        if array and spacing is Spacing.ANY:
            offsets = writer.binary("mul", self.lane_numbers, writer.splat(array.strides[-1], self.lanes))
            if parts == 2:
                offsets = writer.interleave(offsets, writer.binary("add", offsets, part_bytes))
            addresses, mask = writer.offset(address, offsets), self._mask_of(range(count), parts, is_full)
            writer.call(
                VOID, f"llvm.masked.scatter.{value.type.mangled}.v{count}p0", [value, addresses, mask]
            )
            return
        start, sources = self._window(address, spacing, parts, part_bytes, is_full)
        if spacing is not Spacing.NEXT:
            value = writer.shuffle(value, value, [source or 0 for source in sources])
        mask = self._mask_of(sources, parts, is_full)
        writer.call(VOID, f"llvm.masked.store.{value.type.mangled}.p0", [value, start, mask])

    def _stream(self, address: Value, value: Value, is_wanted: Value) -> None:
        """Emit a non-temporal store, which does not read its cache lines first. It needs them whole."""
        writer = self._writer

        def store(is_streamed: bool) -> None:
            if is_streamed:
                writer.emit(VOID, f"store {value}, {address}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")
            else:
                self._store(address, value, None, False)

        in_line = writer.binary("and", writer.cast("ptrtoint", address, I64), CACHE_LINE - 1)
        writer.if_else(writer.binary("and", is_wanted, writer.less(in_line, 1)), store)

    def _window(
        self, address: Value, spacing: Spacing, parts: int, part_bytes: int, is_full: bool
    ) -> tuple[Value, list[int | None]]:
        """Find the contiguous memory that holds a vector: its start, and the element at each place.

        It also prefetches a later vector's.
        """
        apart = ELEMENTS_APART[spacing] * parts
        places = [lane * apart + part for lane in range(self.lanes) for part in range(parts)]
        if lowest := min(places):
            address = self._writer.offset(address, I64.constant(lowest * part_bytes))
        if (distance := self._style.prefetch_distance) and (is_full or self._style.always_masks):
            for line in range(0, apart * self.lanes * part_bytes, CACHE_LINE):
                ahead = self._writer.offset(address, I64.constant(line + distance))
                self._writer.call(VOID, "llvm.prefetch.p0", [ahead, *map(I32.constant, _READ_INTO_L1)])
        sources = {place - lowest: source for source, place in enumerate(places)}
        return address, list(map(sources.get, range(abs(apart) * self.lanes)))


class OnePointAccess(VectorAccess):
    """Emits the accesses of a call without batch axes. They are scalar, and need no masks or branches."""

    def __init__(self, writer: FunctionWriter, lanes: int) -> None:
        super().__init__(writer, lanes, ZERO, ONE)

    def load(self, rows: Sequence[GridRow]) -> list[Value]:
        writer = self._writer
        return [
            writer.splat(writer.load(Type.of(array.type.dtype), start), self.lanes) for array, start in rows
        ]

    def store(self, address: Value, value: Value, array: ArrayOperand | None = None) -> None:
        first = self._writer.shuffle(value, value, range(value.type.lanes // self.lanes))
        # LLVM's search for plain stores to merge would nearly double the time to compile.
        self._writer.emit(VOID, f"store volatile {first}, {address}, align 1")
