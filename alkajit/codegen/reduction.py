"""What the reduction kernels of both targets share: distinct outputs, accumulators in memory, and results.

A row, here, is a reduction row: the points that give one element of a result. Where rows are cut into
segments, the first kernel stores an accumulator for each segment, and a second merges those.
"""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from alkajit.ir import Program
from alkajit.ir.routine import Element, Result
from .abi import WORD, ArgumentReader, Signature
from .llvm.values import I32, I64, ONE, ZERO, Type, Value
from .llvm.writer import FunctionWriter
from .reducers import REDUCERS, Fields, Reducer, ResultKind
from .results import StoreAt, element_dtype

if TYPE_CHECKING:
    from .body import Store

T = TypeVar("T")
# Loops over at most this many outputs or entries are unrolled, which keeps their accumulators in registers.
_MAX_UNROLLED = 32
_MAX_FEW_OUTPUTS = 16


class DistinctOutputs(NamedTuple):
    """The deduplicated scalar entries of a program's results, so that equal ones are reduced only once."""

    parts: int  # 2 if any is complex
    outputs: tuple[range, ...]  # for each distinct output, the program outputs that are its parts
    of_entries: tuple[int, ...]  # for each computed entry of each result, its distinct output

    @classmethod
    def of(cls, program: Program, results: Sequence[Result]) -> "DistinctOutputs":
        found: dict[tuple[int, ...], tuple[int, range]] = {}
        of_entries, start = [], 0
        for result in results:
            parts = 2 if result.element is Element.COMPLEX else 1
            for first in range(start, start := start + parts * len(result.computed), parts):
                new = len(found), range(first, first + parts)
                of_entries.append(found.setdefault(program.outputs[first : first + parts], new)[0])
        outputs = tuple(outputs for _, outputs in found.values())
        return cls(max(map(len, outputs), default=1), outputs, tuple(of_entries))


class Entries(NamedTuple, Generic[T]):
    """The columns of a table that has a row for each computed entry of each result."""

    outputs: T  # the entry's distinct output
    results: T
    positions: T  # in its result
    are_boolean: T
    are_real: T  # which a result may be beside a complex one, in a backward pass


def entries_of(distinct: DistinctOutputs, results: Sequence[Result]) -> Entries[tuple[int, ...]]:
    numbers = tuple([number for number, result in enumerate(results) for _ in result.computed])
    positions = tuple([position for result in results for position in result.computed])
    are_boolean = tuple([int(results[number].element is Element.BOOL) for number in numbers])
    are_real = tuple([int(results[number].element is not Element.COMPLEX) for number in numbers])
    return Entries(distinct.of_entries, numbers, positions, are_boolean, are_real)


class LoadedOutputs(NamedTuple):
    """A range of a function's distinct outputs, which a kernel that serves any function reads as it runs."""

    parts: int
    first: Value
    length: Value
    total: Value  # of the function's distinct outputs
    entry_count: Value
    # The address of the int32 columns of the range's `Entries`. They count the outputs from `first`, and
    # give each result's slot in the argument buffer.
    entries: Value


def entry_tables(
    distinct: DistinctOutputs, results: Sequence[Result], first_slot: int, size: int
) -> list["array[int]"]:
    """Make the columns of `LoadedOutputs.entries` for each group of `size` distinct outputs."""
    rows: list[list[tuple[int, ...]]] = [[] for _ in range(0, len(distinct.outputs), size)]
    for output, result, *rest in zip(*entries_of(distinct, results), strict=True):
        rows[output // size].append((output % size, first_slot + result, *rest))
    return [array("i", itertools.chain(*zip(*own, strict=True))) for own in rows]


class Fused(NamedTuple):
    """The kernel of a reduction together with the calls before it."""

    program: Program  # whose first outputs are the reduction's, and whose others are stored
    digest: str
    signature: Signature


class ReductionJob(NamedTuple):
    """A reduction of a program, before its strategy is chosen."""

    name: str
    program: Program
    distinct: DistinctOutputs
    dtype: np.dtype[Any]  # of the arithmetic
    loaded_bytes: int  # per point
    # The inputs that differ among points, if there are loops and enough points to share them.
    varying_inputs: frozenset[int] = frozenset()
    fused: Fused | None = None
    has_many_formulas: bool = False  # if so, it is reduced in an order of its own

    @property
    def computed(self) -> Program:
        """The program that the kernel computes. The strategy and partition follow from `program` alone."""
        return self.fused.program if self.fused else self.program

    @property
    def has_many_outputs(self) -> bool:
        """Whether the accumulators are far too many for the registers."""
        return len(self.distinct.outputs) > _MAX_FEW_OUTPUTS

    @property
    def reducer(self) -> Reducer:
        """A reducer whose code is discarded, for asking about its fields."""
        return REDUCERS[self.name].build(FunctionWriter(""), self.dtype, self.distinct.parts, 0)

    @property
    def accumulator_words(self) -> int:
        """The total size, in 8-byte words, of one row's accumulators."""
        return len(self.distinct.outputs) * len(self.reducer.empty())


def reduced_dtype(name: str, result: Result, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a result after the named reduction, for a kernel that computes in `dtype`."""
    kind = REDUCERS[name].for_booleans if result.element is Element.BOOL else REDUCERS[name].for_numbers
    fixed = {ResultKind.REAL: dtype, ResultKind.INTEGER: np.dtype(np.int64), ResultKind.BOOL: np.dtype(bool)}
    return element_dtype(result, dtype) if kind is ResultKind.NUMBER else fixed[kind]


class FieldArrays:
    """Accumulators or partial results in memory, as a struct of arrays. Each array spans `width` words."""

    def __init__(self, writer: FunctionWriter, fields: Fields, address: Value, width: Value) -> None:
        self._writer = writer
        self._types = [field.type for field in fields]
        self._address = address
        self._pitch = writer.binary("mul", width, WORD)

    def load(self, output: Value, index: Value) -> Fields:
        return [
            self._writer.load(type, address, align=type.element_bytes)
            for type, address in zip(self._types, self._addresses(output, index), strict=True)
        ]

    def store(self, output: Value, index: Value, fields: Fields, store: StoreAt | None = None) -> None:
        for address, field in zip(self._addresses(output, index), fields, strict=True):
            (store or self._writer.store)(address, field)

    def _addresses(self, output: Value, index: Value) -> Iterator[Value]:
        writer, binary = self._writer, self._writer.binary
        first_array = binary("mul", output, len(self._types))
        for field, type in enumerate(self._types):
            start = binary("mul", binary("add", first_array, field), self._pitch)
            yield writer.offset(self._address, binary("add", start, binary("mul", index, type.element_bytes)))


class MergeTask(NamedTuple):
    """One work item of the merge kernel: merging the per-segment accumulators of one output of one row."""

    is_valid: Value  # false past the last task
    load: Callable[[Value], Fields]  # gives the accumulator of a segment
    store: Callable[[Value, Fields], None]  # takes a segment of the merge kernel's own, and its accumulator


class ReductionWriter:
    """Emits the steps that all reduction kernels share. `lanes` is the vector width, or 0 for scalars.

    A "destination" is a value that the launch stores for each row. It is a distinct output's accumulator if
    `sizes.accumulators` is nonzero, and otherwise an entry of a final result.
    """

    def __init__(self, args: ArgumentReader, distinct: DistinctOutputs | LoadedOutputs, lanes: int) -> None:
        signature = args.signature
        assert signature.reduction
        self._writer = args.writer
        self._args = args
        self._distinct = distinct
        self._kinds = REDUCERS[signature.reduction.name]
        self._real = Type.of(signature.dtype, lanes)
        self.reducer = self._kinds.build(args.writer, signature.dtype, distinct.parts, lanes)
        self.sizes = args.reduction_sizes()
        self._tables: dict[tuple[int, ...], Value] = {}
        self._entries: Entries[tuple[int, ...]] | Entries[Value]
        if isinstance(distinct, LoadedOutputs):
            self.outputs, self._entry_count = distinct.length, distinct.entry_count
            columns = range(len(Entries._fields))
            self._entries = Entries(
                *(args.writer.advance(distinct.entries, distinct.entry_count, 4 * n) for n in columns)
            )
            return
        self.output_count = len(distinct.outputs)
        self.outputs, self._entry_count = map(I64.constant, (self.output_count, len(distinct.of_entries)))
        self._output_of_part = {part: n for n, parts in enumerate(distinct.outputs) for part in parts}
        self._entries = entries_of(distinct, signature.results)

    def each(self, count: int | Value) -> Iterator[Value]:
        """Yield the indices below `count`: constants if they are few, else the index of an emitted loop."""
        stop = count if isinstance(count, Value) else I64.constant(count)
        if stop.name.isdigit() and int(stop.name) <= _MAX_UNROLLED:
            yield from map(I64.constant, range(int(stop.name)))
            return
        with self._writer.loop(ZERO, stop, ONE) as loop:
            yield loop.index

    def collector(
        self,
        index: Value,
        active: Value | None,
        take: Callable[[int, Fields], object],
        store_others: "Store | None" = None,
    ) -> "Store":
        """Make a store callback for `Body` that turns each distinct output into a partial result.

        It passes those to `take`. `index` is the point's position in its row. Inactive points give the
        identity. `store_others` gets the outputs that are not reduced.
        """
        writer, reducer, distinct = self._writer, self.reducer, self._distinct
        assert isinstance(distinct, DistinctOutputs)
        known: dict[int, Value] = {}

        def store(part: int, value: Value) -> None:
            if (output := self._output_of_part.get(part)) is None:
                if store_others:
                    store_others(part, value)
                return
            known[part] = writer.cast("uitofp", value, self._real) if value.type.element == "i1" else value
            if all(part in known for part in distinct.outputs[output]):
                number = [known[part] for part in distinct.outputs[output]]
                number += [self._real.constant(0)] * (distinct.parts - len(number))
                partial = reducer.lift(number, index)
                take(output, reducer.select(active, partial, reducer.identity()) if active else partial)

        return store

    def store_row(
        self, segment: Value, row: Value, acc_of: Callable[[Value], Fields], store: StoreAt
    ) -> None:
        """Store a row's accumulators or final results. `acc_of` maps a distinct output to its accumulator."""
        entries = self._entries.outputs

        def side(stores_accumulators: bool) -> None:
            for number in self.each(self.outputs if stores_accumulators else self._entry_count):
                if stores_accumulators:
                    self.store_acc(segment, number, row, acc_of(number), store)
                else:
                    self._store_entry(number, row, acc_of(self.look_up(entries, number)), store)

        self._writer.if_else(self._stores_accumulators(), side)

    def store_acc(self, segment: Value, output: Value, row: Value, acc: Fields, store: StoreAt) -> None:
        self._arrays_at(self.sizes.accumulators).store(self._in_segment(segment, output), row, acc, store)

    def destination_count(self) -> Value:
        return self._writer.select(self._stores_accumulators(), self.outputs, self._entry_count)

    def output_of_destination(self, destination: Value) -> Value:
        of_entries = self._entries.outputs
        return self._writer.select(
            self._stores_accumulators(), destination, self.look_up(of_entries, destination)
        )

    def store_destination(self, destination: Value, segment: Value, row: Value, acc: Fields) -> None:
        def side(stores_accumulators: bool) -> None:
            if stores_accumulators:
                self.store_acc(segment, destination, row, acc, self._writer.store)
            else:
                self._store_entry(destination, row, acc, self._writer.store)

        self._writer.if_else(self._stores_accumulators(), side)

    def merge_task(self, index: Value) -> MergeTask:
        """Decode a flat index into a `MergeTask`. There is one for each destination of each row."""
        writer, inputs = self._writer, self._arrays_at(self.sizes.merge_input)
        is_valid = writer.less(index, writer.binary("mul", self.destination_count(), self.sizes.rows))
        index = writer.select(is_valid, index, ZERO)
        destination, row = (writer.binary(opcode, index, self.sizes.rows) for opcode in ("udiv", "urem"))
        output, result_row = self.output_of_destination(destination), self._in_c_order(row)
        return MergeTask(
            is_valid,
            lambda segment: inputs.load(self._in_segment(segment, output), row),
            lambda segment, acc: self.store_destination(destination, segment, result_row, acc),
        )

    def look_up(self, numbers: tuple[int, ...] | Value, index: Value) -> Value:
        """Emit `numbers[index]`, given the numbers or the address of their table."""
        writer = self._writer
        if not isinstance(numbers, Value):
            if index.name.isdigit() or len(set(numbers)) == 1:
                return I64.constant(numbers[int(index.name) if index.name.isdigit() else 0])
            if numbers == tuple(range(len(numbers))):
                return index
            if numbers not in self._tables:
                self._tables[numbers] = writer.table(list(map(I32.constant, numbers)), self._args.pointer)
            numbers = self._tables[numbers]
        return writer.cast("zext", writer.load(I32, writer.advance(numbers, index, 4)), I64)

    def _in_c_order(self, row: Value) -> Value:
        """Renumber a merge's row from its `kept_order`, whose axes are all but the kernel's first."""
        args, binary = self._args, self._writer.binary
        assert args.signature.reduction
        if not (order := args.signature.reduction.kept_order):
            return row
        coordinates, row = args.coordinates(row, 1), ZERO
        for axis in map(order.index, sorted(order)):
            row = binary("add", binary("mul", row, args.inner_extents[axis]), coordinates[axis])
        return row

    def _stores_accumulators(self) -> Value:
        return self._writer.less(ZERO, self.sizes.accumulators)

    def _arrays_at(self, address: Value) -> FieldArrays:
        pointer = self._writer.cast("inttoptr", address, self._args.pointer)
        return FieldArrays(self._writer, self.reducer.empty(), pointer, self.sizes.rows)

    def _in_segment(self, segment: Value, output: Value) -> Value:
        binary, distinct, total = self._writer.binary, self._distinct, self.outputs
        if isinstance(distinct, LoadedOutputs):
            total, output = distinct.total, binary("add", distinct.first, output)
        return binary("add", binary("mul", segment, total), output)

    def _store_entry(self, entry: Value, row: Value, acc: Fields, store: StoreAt) -> None:
        writer = self._writer
        result = self._args.result_address(self.look_up(self._entries.results, entry))
        element = writer.binary("mul", self.look_up(self._entries.positions, entry), self.sizes.rows)
        element = writer.binary("add", element, row)

        def store_parts(parts: Fields) -> None:
            value = writer.interleave(*parts) if len(parts) == 2 else parts[0]
            store(writer.advance(result, element, len(parts) * parts[0].type.element_bytes), value)

        def side(is_boolean: bool) -> None:
            parts = self._finish(self._kinds.for_booleans if is_boolean else self._kinds.for_numbers, acc)
            if len(parts) == 1:
                store_parts(parts)
            else:
                self._branch(self._entries.are_real, entry, lambda is_real: store_parts(parts[: 2 - is_real]))

        self._branch(self._entries.are_boolean, entry, side)

    def _branch(self, flags: tuple[int, ...] | Value, entry: Value, side: Callable[[bool], None]) -> None:
        """Emit the side that an entry's flag selects, or both if the flag is known only at run time."""
        if (flag := self.look_up(flags, entry)).name.isdigit():
            side(flag.name == "1")
        else:
            self._writer.if_else(self._writer.less(ZERO, flag), side)

    def _finish(self, kind: ResultKind, acc: Fields) -> Fields:
        if kind is ResultKind.INTEGER:
            return [self.reducer.integer_result(acc, self.sizes.row_length)]
        number = self.reducer.result(acc, self.sizes.row_length)
        if kind is ResultKind.BOOL:
            is_true = self._writer.compare("une", number[0], self._real.constant(0))
            return [self._writer.cast("zext", is_true, Type("i8", self._real.lanes))]
        return number if kind is ResultKind.NUMBER else number[:1]
