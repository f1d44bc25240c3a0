"""Sums many outputs plainly over blocks of a few vectors, and compensates only the additions of the blocks.

Those lie in a loop over the outputs, so a point's own code has one addition for each output instead of seven.
"""

from collections.abc import Callable

from alkajit.codegen.llvm.values import I64, ONE, ZERO, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.reducers import Fields
from alkajit.codegen.reduction import FieldArrays, ReductionWriter

_MAX_VECTORS = 8


class BlockedSums:
    """Emits one task's sums. `partials` has room for the blocks' sums, which `accumulate` takes by output.

    Call `begin_vector` before each vector's outputs are added, and `flush` after the last.
    """

    def __init__(
        self,
        writer: FunctionWriter,
        reduction: ReductionWriter,
        partials: FieldArrays,
        accumulate: Callable[[Value, Fields], None],
    ) -> None:
        self._writer, self._partials, self._accumulate = writer, partials, accumulate
        self._reducer, self._outputs = reduction.reducer, reduction.outputs
        # A term is rounded once for each vector of a block, so that is at most as often as pairwise.
        self._length = ONE
        for vectors in range(2, _MAX_VECTORS + 1):
            is_long = writer.less(I64.constant(2 ** (vectors - 1)), reduction.sizes.row_length)
            self._length = writer.select(is_long, I64.constant(vectors), self._length)
        self._room = writer.stack_memory(8, "room")  # the vectors that the block can still take
        writer.store(self._room, self._length)
        with writer.loop(ZERO, self._outputs, ONE) as outputs:
            partials.store(outputs.index, ZERO, self._reducer.identity())

    def begin_vector(self) -> None:
        writer = self._writer
        with writer.only_if(writer.less(writer.load(I64, self._room), 1)):
            self.flush()
        writer.store(self._room, writer.binary("sub", writer.load(I64, self._room), 1))

    def add(self, output: Value, partial: Fields) -> None:
        self._partials.store(output, ZERO, self._reducer.join(self._partials.load(output, ZERO), partial))

    def flush(self) -> None:
        with self._writer.loop(ZERO, self._outputs, ONE) as outputs:
            self._accumulate(outputs.index, self._partials.load(outputs.index, ZERO))
            self._partials.store(outputs.index, ZERO, self._reducer.identity())
        self._writer.store(self._room, self._length)
