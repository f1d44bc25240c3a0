"""The GPU's kernel that stores a result for each point."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from alkajit.codegen.abi import ArgumentReader, Array, Signature, Spacing
from alkajit.codegen.llvm.writer import I32, I64, VOID, FunctionWriter, Value
from alkajit.codegen.ptx.nvptx import LOOSE_BARRIER
from alkajit.codegen.results import Entries, ResultWriter, find_entries
from alkajit.ir import Program
from .kernels import ENTRY, open_kernel, register, thread_count, thread_index
from .points import LIGHT_THREAD_COST, Locate, PointLoader, points_per_thread

_MOST_POINTS = 8
_LIGHT_COSTS = {8: LIGHT_THREAD_COST, 4: 1000}  # by the bytes of a number
_FEWEST_ROWS_PER_POINT = 8
_FEWEST_STORES_IN_STEP, _MOST_COST_PER_STORE_IN_STEP = 16, 20
_ZERO = I64.constant(0)

_Place = tuple[Value, Locate]  # with a point's index


class ThreadShape(NamedTuple):
    points: int
    is_memory_bound: bool  # it then also runs with a thread for each point, since a few end sooner so


def thread_shape(program: Program, signature: Signature) -> ThreadShape:
    light_cost = _LIGHT_COSTS[signature.dtype.itemsize]
    moving = (array for array in signature.operands if array and array.spacing is not Spacing.NONE)
    # Rows that repeat come from the cache.
    loaded_bytes = sum(array.dtype.itemsize for array in moving) // min(signature.rank, 2)
    points = points_per_thread(program, loaded_bytes, _MOST_POINTS, light_cost)
    return ThreadShape(points, is_memory_bound=program.cost <= light_cost)


def threads_needed(extents: Sequence[int], points: int) -> int:
    """For so many points in each. Whole rows of threads are worth a few idle ones."""
    rows, length = math.prod(extents[:-1]), extents[-1]
    return (
        -(-rows // points) * length
        if rows >= _FEWEST_ROWS_PER_POINT * points
        else -(-rows * length // points)
    )


def map_kernel(program: Program, signature: Signature) -> FunctionWriter:
    writer, frame = open_kernel(ENTRY, signature, program.inputs)
    kernel, shape = _Kernel(writer, frame, program, signature), thread_shape(program, signature)
    if not shape.is_memory_bound or shape.points == 1:
        kernel.take_a_block_apart(shape.points)
    elif signature.rank > 1:
        kernel.take_in_line(shape.points)
    else:
        are_many = writer.less(thread_count(writer), frame.count)
        writer.choose(are_many, lambda many: kernel.take_a_block_apart(shape.points if many else 1))
    return writer


def _stores_in_step(program: Program, signature: Signature, entries: Entries) -> bool:
    """A warp's float32 store is too short for the memory, unless its neighbours' arrive with it.

    Warps drift apart over many outputs. Waiting for each other pays where there is little else to do.
    """
    stores = len(entries.stored)
    return (
        signature.dtype.itemsize == 4
        and stores >= _FEWEST_STORES_IN_STEP
        and program.cost <= _MOST_COST_PER_STORE_IN_STEP * stores
        and thread_shape(program, signature).points == 1
    )


class _Kernel:
    def __init__(
        self, writer: FunctionWriter, frame: ArgumentReader, program: Program, signature: Signature
    ) -> None:
        self._writer = writer
        self._frame = frame
        self._loader = PointLoader(writer, program, signature.dtype, frame)
        self._entries = find_entries(program, signature)
        self._store = (
            self._store_in_step if _stores_in_step(program, signature, self._entries) else writer.store
        )

    def take_a_block_apart(self, points: int) -> list[Value]:
        """So accesses coalesce. Past the end, a thread repeats its last point."""
        writer, frame = self._writer, self._frame
        indices = [thread_index(writer, points)]
        with writer.only_if(writer.less(indices[0], frame.count)):
            while len(indices) < points:
                following = writer.binary("add", indices[-1], register(writer, "ntid"))
                indices.append(writer.select(writer.less(following, frame.count), following, indices[-1]))
            self._compute(list(map(self._place, indices)))
        return []

    def take_in_line(self, points: int) -> None:
        """Points in one column or one row share a division, and the loads of what repeats along it.

        They lie in a column if there are threads for whole rows.
        """
        writer, binary, length = self._writer, self._writer.binary, self._frame.inner_extents[-1]
        rows_of_threads = binary("udiv", thread_count(writer), length)
        in_whole_rows, block = binary("mul", rows_of_threads, length), register(writer, "ntid")

        def take(in_a_row: bool) -> list[Value]:
            if in_a_row:
                self._take_steps(points, thread_index(writer, points), block, _ZERO, block)
            else:
                with writer.only_if(writer.less(first := thread_index(writer), in_whole_rows)):
                    self._take_steps(points, first, in_whole_rows, rows_of_threads, _ZERO)
            return []

        writer.choose(
            writer.less(binary("mul", in_whole_rows, I64.constant(points)), self._frame.count), take
        )

    def _take_steps(
        self, points: int, first: Value, step: Value, row_step: Value, column_step: Value
    ) -> None:
        """A thread whose points pass the end of the row or of the batch takes them one by one."""
        writer, frame, binary = self._writer, self._frame, self._writer.binary
        length, outer_rank = frame.inner_extents[-1], len(frame.inner_extents)
        row, column = binary("udiv", first, length), binary("urem", first, length)
        addresses: dict[int, Value] = {}  # of each array's last element

        def stepped(start: Value, step: Value, count: int) -> Value:
            return binary("add", start, binary("mul", step, I64.constant(count)))

        def locate(k: int, number: int, array: Array) -> Value:
            if k and outer_rank == 1 and self._loader.loads_at_once:
                array, coordinates = array._replace(address=addresses[number]), [row_step, column_step]
            else:
                outer = frame.coordinates(stepped(row, row_step, k), 0, outer_rank)
                coordinates = [*outer, stepped(column, column_step, k)]
            addresses[number] = frame.element(array, coordinates)
            return addresses[number]

        def take(at_once: bool) -> list[Value]:
            if at_once:
                self._compute(
                    [(stepped(first, step, k), functools.partial(locate, k)) for k in range(points)]
                )
                return []
            end = stepped(first, step, points)
            with writer.loop(
                first, writer.select(writer.less(end, frame.count), end, frame.count), step
            ) as loop:
                self._compute([self._place(loop.index)])
            return []

        is_in_batch = writer.less(stepped(first, step, points - 1), frame.count)
        is_in_row = writer.less(stepped(column, column_step, points - 1), length)
        writer.choose(binary("and", is_in_batch, is_in_row), take)

    def _store_in_step(self, address: Value, value: Value) -> None:
        self._writer.call(VOID, LOOSE_BARRIER, [I32.constant(0)])
        self._writer.store(address, value)

    def _place(self, index: Value) -> _Place:
        return index, self._loader.at(self._frame.coordinates(index))

    def _compute(self, places: Sequence[_Place]) -> None:
        writer, compute = self._writer, self._loader.load([locate for _, locate in places])
        compute(
            [ResultWriter(writer, self._entries, self._frame, i, 0, self._store).store for i, _ in places]
        )
