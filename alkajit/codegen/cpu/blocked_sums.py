"""Sums many outputs plainly over blocks of a few vectors, and compensates only the additions of the blocks.

Those lie in a loop over the outputs, so a point's own code has one addition for each output instead of seven.
"""

from collections.abc import Callable

from alkajit.codegen.llvm.values import I64, ONE, ZERO, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reducers import Fields
from alkajit.codegen.reduction import FieldArrays, ReductionWriter
from .vectors import VectorAccess

_MAX_VECTORS = 8


class BlockedSums:
    """Emits one task's sums. `partials` has room for the blocks' sums, which go to `accumulate`.

    That takes a mask of the lanes, an output and its sum. Call `begin_vector` before each vector's outputs
    are added, and `flush` after the last.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        reduction: ReductionWriter,
        partials: FieldArrays,
        accumulate: Callable[[Value, Value, Fields], None],
    ) -> None:
        self._writer, self._partials, self._accumulate = writer, partials, accumulate
        self._reducer, self._outputs = reduction.reducer, reduction.outputs
        # A term is rounded once for each vector of a block, so that is at most as often as pairwise.
        self._length = ONE
        for vectors in range(2, _MAX_VECTORS + 1):
            is_long = writer.less(I64.constant(2 ** (vectors - 1)), reduction.sizes.row_length)
            self._length = writer.select(is_long, I64.constant(vectors), self._length)
        self._room = writer.stack_memory(8, "room")  # the vectors that the block can still take
        self._points = writer.stack_memory(8, "points")  # from its last vector to the end of the grid row
        writer.store(self._room, self._length)
        writer.store(self._points, ZERO)
        with writer.loop(ZERO, self._outputs, ONE) as outputs:
            partials.store(outputs.index, ZERO, self._reducer.identity())

    def begin_vector(self, memory: VectorAccess) -> None:
        """A vector with idle lanes gets a block of its own, so that only `flush` needs a mask."""
        writer = self._writer
        with writer.only_if(
            writer.binary("or", writer.less(writer.load(I64, self._room), 1), memory.is_partial)
        ):
            self.flush()
        room = writer.binary("sub", writer.load(I64, self._room), 1)
        writer.store(self._room, writer.select(memory.is_partial, ZERO, room))
        writer.store(self._points, memory.points_left)

    def add(self, output: Value, partial: Fields) -> None:
        self._partials.store(output, ZERO, self._reducer.join(self._partials.load(output, ZERO), partial))

    def flush(self) -> None:
        writer, identity = self._writer, self._reducer.identity()
        active = VectorAccess(writer, identity[0].type.lanes, ZERO, writer.load(I64, self._points)).mask()
        with writer.loop(ZERO, self._outputs, ONE) as outputs:
            self._accumulate(active, outputs.index, self._partials.load(outputs.index, ZERO))
            self._partials.store(outputs.index, ZERO, identity)
        writer.store(self._room, self._length)
