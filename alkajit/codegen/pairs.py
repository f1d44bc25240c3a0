"""What the all-pairs reduction kernels of both targets share.

In a kernel sum, some operands move only from row to row (the targets), and others only along a row (the
sources). A group of neighbouring rows loads each tile of sources once, and keeps its targets in registers.
The kernel's axes are the reduced ones, the kept ones, and last the axis along which rows are grouped.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from alkajit.ir import Program
from alkajit.optimize.hoisting import hoist_along_axes
from .abi import WORD, ArgumentReader, ArrayOperand, Moves, Pairing
from .body import Body, Store
from .elements import FLOAT64, convert
from .llvm.values import I32, I64, ONE, ZERO, Type, Value
from .lookups import Table
from .reducers import Fields
from .reduction import FieldArrays, ReductionJob, ReductionWriter
from .schedule import schedule_point
from .target_hooks import TargetHooks

_MAX_COST, _MAX_OUTPUTS, _MAX_INPUTS = 1000, 32, 300  # past these, sharing loads gains little
_MAX_TILE_BYTES = 20 * 2**10
_MAX_TILE_LENGTH = 1024
_ALIGNMENT = 16  # of the widest load from a GPU's shared memory
# A sum adds so many partial results plainly before each compensated addition. It does so only in rows that
# are long enough for pairwise summation to round as often.
_PLAIN_ADDITIONS, _SHORTEST_ROW_FOR_PLAIN_ADDITIONS = 4, 256

Inputs = dict[int, Value | Table]  # by input number
Load = Callable[[ArrayOperand, Value], Value]  # loads an array's element or elements at an address
# Takes an address, a value, and the bytes between the rows of a vector, or None if they are adjacent.
Scatter = Callable[[Value, Value, Value | None], None]


def suits_pairs(job: ReductionJob) -> bool:
    """Whether a program is small enough for an all-pairs kernel."""
    program, outputs = job.program, len(job.distinct.outputs)
    return program.cost <= _MAX_COST and outputs <= _MAX_OUTPUTS and len(program.inputs) <= _MAX_INPUTS


class PairPrograms(NamedTuple):
    """A program split by what its work depends on."""

    prologues: dict[Moves, Program]  # the work that is the same for many pairs
    rest: Program
    moves: dict[int, Moves]  # by input number, for the prologues' outputs too

    @classmethod
    def of(cls, program: Program, pairing: Pairing) -> "PairPrograms":
        prologues, moves = {}, dict(zip(program.inputs, pairing.moves, strict=True))
        for side in (Moves.NEVER, Moves.BY_ROW, Moves.BY_POSITION):
            if cut := hoist_along_axes(program, tuple(moves.items()), Moves.BY_BOTH, side):
                moves |= dict.fromkeys(range(program.n_inputs, cut.rest.n_inputs), side)
                prologues[side], program = cut
        return cls(prologues, program, moves)

    def inputs(self, side: Moves) -> list[int]:
        """The numbers of the inputs that move in this way, and that each pair reads."""
        return [number for number in self.rest.inputs if self.moves[number] is side]


class Row(NamedTuple):
    """A reduction row, or a vector of them, while it is being reduced."""

    coordinate: Value  # along the last axis
    inputs: Inputs  # those that are the same for all its points
    column: Value  # of its accumulators


class _TileLayout:
    """The layout of a tile in memory: a record for each source, in groups of `unrolled` records."""

    def __init__(self, types: Mapping[int, Type], unrolled: int) -> None:
        self.fields: dict[int, tuple[Type, int]] = {}  # by input number: the type, and the offset in a record
        end = 0
        for number, type in sorted(types.items(), key=lambda item: -item[1].element_bytes):
            self.fields[number] = type, end
            end += type.element_bytes
        widest = max((type.element_bytes for type in types.values()), default=1)
        self.record_bytes = end + -end % widest
        # With an odd multiple, threads that read neighbouring groups use different banks of shared memory.
        self.group_bytes = (-(-unrolled * self.record_bytes // _ALIGNMENT) | 1) * _ALIGNMENT
        groups = min(max(_MAX_TILE_BYTES // self.group_bytes, 1), _MAX_TILE_LENGTH // unrolled)
        groups = 1 << groups.bit_length() - 1
        self.length, self.nbytes = groups * unrolled, groups * self.group_bytes


class PairWriter:
    """Emits the steps of an all-pairs kernel, in whose inner loop a row takes `unrolled` sources at once."""

    def __init__(
        self,
        args: ArgumentReader,
        job: ReductionJob,
        programs: PairPrograms,
        hooks: TargetHooks,
        unrolled: int,
    ) -> None:
        kind, writer = args.signature.reduction, args.writer
        assert kind
        assert kind.pairing
        self._writer, self._args, self._hooks = writer, args, hooks
        self._programs = programs
        self._unrolled = unrolled
        self._reduced_rank = kind.outer_rank
        self.reduction = ReductionWriter(args, job.distinct, hooks.lanes)
        self._reducer = self.reduction.reducer
        doubles, dtype = programs.rest.double_inputs, args.signature.dtype
        types = {n: Type.of(FLOAT64 if n in doubles else dtype) for n in programs.inputs(Moves.BY_POSITION)}
        self.tile = _TileLayout(types, unrolled)
        *self._batch_extents, self.width = args.inner_extents[kind.outer_rank - 1 :]
        self._is_reduced = kind.pairing.is_reduced
        # The distance in a result between rows that are neighbours along the last axis.
        later = [] if self._is_reduced else self._batch_extents[kind.pairing.axis - kind.outer_rank :]
        self._pitch = functools.reduce(functools.partial(writer.binary, "mul"), later, ONE)
        self._batch: list[Value] = []
        self._first_row = ZERO
        self._uniform: Inputs = {}

    def start_group(self, group: Value, rows_per_group: Value) -> Value:
        """Emit the work that a group of rows shares. Return its first row's index along the last axis."""
        writer, args, binary = self._writer, self._args, self._writer.binary
        if self._batch_extents:
            groups = binary("add", binary("udiv", binary("sub", self.width, 1), rows_per_group), 1)
            batch, group = (binary(opcode, group, groups) for opcode in ("udiv", "urem"))
            self._batch = args.coordinates(batch, self._reduced_rank, args.signature.rank - 1)
            outer, inner = (binary(opcode, batch, self._pitch) for opcode in ("udiv", "urem"))
            before = binary("mul", binary("mul", outer, self.width), self._pitch)
            self._first_row = batch if self._is_reduced else binary("add", before, inner)
        scalars = (number for number, array in args.operands.items() if not array)
        self._uniform = {n: writer.with_lanes(args.scalar(n), self._hooks.lanes) for n in scalars}
        self._uniform = self._side(Moves.NEVER, None, ZERO, self._load_element)
        return binary("mul", group, rows_per_group)

    def load_row(self, index: Value, column: Value, load: Load | None = None) -> Row:
        """Load the targets at this index along the last axis, and emit the work on them alone."""
        return Row(index, self._side(Moves.BY_ROW, None, index, load or self._load_element), column)

    def fill_tile(self, tile: Value, start: Value, count: Value, first: Value, step: Value) -> None:
        """Store in the tile every `step`th source from `first` on, of the `count` that begin at `start`."""
        writer = self._writer
        with writer.loop(first, count, step) as sources:
            position = writer.binary("add", start, writer.cast("zext", sources.index, I64))
            inputs = self._side(Moves.BY_POSITION, position, ZERO, self._load_element)
            record = self._record(tile, sources.index)
            for number, (type, offset) in self.tile.fields.items():
                value = inputs[number]
                assert isinstance(value, Value)
                value = writer.with_element(writer.with_lanes(value, 0), type)
                writer.store(writer.offset(record, I32.constant(offset)), value)

    def reduce_tile(
        self, tile: Value, start: Value, count: Value, rows: Sequence[Row], accs: FieldArrays, share: Fields
    ) -> None:
        """Add the pairs of these rows and a tile's sources to the accumulators.

        Several threads may share the sources: `share` is this one's rank, and their number.
        """
        writer, reducer, binary, (rank, ranks) = self._writer, self._reducer, self._writer.binary, share
        identity, groups = reducer.identity(), binary("udiv", count, self._unrolled)
        # Within a tile, an index has 32 bits. If no value beats the identity, all tie, and the first wins.
        if reducer.has_index:
            identity[-1] = Type("i32", self._hooks.lanes).constant(0)
        run = I32.constant(self.tile.length)  # the groups whose partial results are joined plainly
        if len(reducer.empty()) > len(identity):
            is_short = writer.less(self.reduction.sizes.row_length, _SHORTEST_ROW_FOR_PLAIN_ADDITIONS)
            run = writer.select(is_short, ranks, binary("mul", ranks, _PLAIN_ADDITIONS))
        initial = identity * len(rows) * self.reduction.output_count
        with writer.loop(rank, groups, run) as runs:
            stop = writer.intrinsic("smin", binary("add", runs.index, run), groups)
            with writer.loop(runs.index, stop, ranks, initial) as group:
                address = writer.advance(tile, group.index, self.tile.group_bytes)
                first = binary("mul", group.index, self._unrolled)
                partials = self._compute(address, _ALIGNMENT, start, first, self._unrolled, rows)
                fields = iter(group.carried)
                carried = [[next(fields) for _ in identity] for _ in partials]
                group.next = list(itertools.chain(*map(reducer.join_in_order, carried, partials)))
            self._accumulate(carried, start, rows, accs)
        if self._unrolled > 1:
            first = binary("add", binary("mul", groups, self._unrolled), rank)
            with writer.loop(first, count, ranks) as rest:
                partials = self._compute(self._record(tile, rest.index), 0, start, rest.index, 1, rows)
                self._accumulate(partials, start, rows, accs)

    def store_row(
        self, segment: Value, index: Value, column: Value, accs: FieldArrays, store: Scatter
    ) -> None:
        """Store the results or the accumulators of the row, or the vector of rows, at this index."""
        reduction, binary = self.reduction, self._writer.binary
        acc_of = functools.partial(accs.load, index=column)

        def store_strided(address: Value, value: Value) -> None:
            if self._is_reduced:
                words = reduction.output_count * len(self._reducer.empty())
                store(address, value, binary("mul", reduction.sizes.rows, WORD * words))
            else:
                parts = max(value.type.lanes, 1) // max(self._hooks.lanes, 1)
                stride = binary("mul", self._pitch, parts * value.type.element_bytes)
                store(address, value, None if self._pitch == ONE else stride)

        if self._is_reduced:
            segment = binary("add", binary("mul", segment, self.width), index)
            for output in reduction.each(reduction.output_count):
                reduction.store_acc(segment, output, self._first_row, acc_of(output), store_strided)
        else:
            row = binary("add", self._first_row, binary("mul", index, self._pitch))
            reduction.store_row(segment, row, acc_of, store_strided)

    def _accumulate(
        self, partials: list[Fields], start: Value, rows: Sequence[Row], accs: FieldArrays
    ) -> None:
        writer, outputs = self._writer, map(I64.constant, range(self.reduction.output_count))
        for (row, output), partial in zip(itertools.product(rows, outputs), partials, strict=True):
            if self._reducer.has_index:
                first = writer.with_lanes(start, self._hooks.lanes)
                partial = [
                    *partial[:-1],
                    writer.binary("add", first, writer.cast("zext", partial[-1], first.type)),
                ]
            accs.store(output, row.column, self._reducer.accumulate(accs.load(output, row.column), partial))

    def _record(self, tile: Value, source: Value) -> Value:
        writer, layout = self._writer, self.tile
        group, place = (writer.binary(opcode, source, self._unrolled) for opcode in ("udiv", "urem"))
        return writer.advance(writer.advance(tile, group, layout.group_bytes), place, layout.record_bytes)

    def _compute(
        self, address: Value, alignment: int, start: Value, first: Value, count: int, rows: Sequence[Row]
    ) -> list[Fields]:
        """Evaluate `count` of a tile's sources for each row. Return a partial by row, and then by output."""
        writer, lanes = self._writer, self._hooks.lanes
        partials = defaultdict[tuple[int, int], list[Fields]](list)

        def take(row: int, output: int, partial: Fields) -> None:
            """Join pairwise, as a binary counter carries, so that few partials are live."""
            pending = partials[row, output]
            for _ in range((source + 1 & ~source).bit_length() - 1):
                partial = self._reducer.join_in_order(pending.pop(), partial)
            pending.append(partial)

        for source in range(count):
            index, sources = writer.binary("add", first, source), Inputs()
            for number, (type, offset) in self.tile.fields.items():
                offset += source * self.tile.record_bytes
                align = math.gcd(offset, alignment or type.element_bytes)
                value = writer.load(type, writer.offset(address, I32.constant(offset)), align)
                sources[number] = writer.with_lanes(value, lanes)
            position = writer.binary("add", start, writer.cast("zext", index, I64))
            index = writer.with_lanes(index, lanes)
            for k, row in enumerate(rows):
                own = self._side(Moves.BY_BOTH, position, row.coordinate, self._load_element)
                store = self.reduction.collector(index, None, functools.partial(take, k))
                self._emit(self._programs.rest, own | row.inputs | sources, store)
        return [partials[key][0] for key in sorted(partials)]

    def _side(self, side: Moves, position: Value | None, index: Value, load: Load) -> Inputs:
        """Load the arrays that move in this way, and emit their prologue. Add the group's uniform inputs."""
        args, programs, inputs = self._args, self._programs, dict(self._uniform)
        numbers = [n for n, array in args.operands.items() if array and programs.moves[n] is side]
        reduced = [ZERO] * self._reduced_rank
        if position and numbers:
            reduced = args.coordinates(position, 0, self._reduced_rank)
        for number in numbers:
            array = args.array(number)
            address = args.element_address(array, [*reduced, *self._batch, index])
            if array.axes:
                inputs[number] = array.table_at(address)
            else:
                value = convert(self._writer, load(array, address), array.type.dtype, args.precision(number))
                inputs[number] = self._writer.with_lanes(value, self._hooks.lanes)
        if prologue := programs.prologues.get(side):
            first = prologue.n_inputs
            self._emit(prologue, inputs, lambda output, value: inputs.update({first + output: value}))
        return inputs

    def _load_element(self, array: ArrayOperand, address: Value) -> Value:
        return self._writer.load(Type.of(array.type.dtype), address)

    def _emit(self, program: Program, inputs: Inputs, store: Store) -> None:
        one_level = schedule_point(program)
        body = Body(self._writer, program, one_level, self._args.signature.dtype, self._hooks)
        body.emit_level(inputs.__getitem__, store)
