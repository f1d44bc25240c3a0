"""The GPU's elementwise kernel, which stores a result for each point. A row is a run along the last axis."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from alkajit.codegen.abi import ArgumentReader, ArrayOperand, Signature, Spacing
from alkajit.codegen.llvm.writer import I32, VOID, ZERO, FunctionWriter, Value
from alkajit.codegen.ptx.nvptx import UNALIGNED_BARRIER
from alkajit.codegen.results import ResultWriter, StorePlan, plan_stores
from alkajit.ir import Program
from .kernels import open_kernel, special_register, thread_count, thread_index
from .points import MEMORY_BOUND_THREAD_COST, Locate, PointLoader, points_per_thread

_MAX_POINTS = 8
_MEMORY_BOUND_COSTS = {8: MEMORY_BOUND_THREAD_COST, 4: 1000}  # by the size of the float type
_MIN_ROWS_PER_POINT = 8
_MIN_SYNCHRONIZED_STORES, _MAX_COST_PER_SYNCHRONIZED_STORE = 16, 20


class ThreadShape(NamedTuple):
    """How many points each thread of an elementwise kernel takes."""

    points: int
    is_memory_bound: bool  # if so, it can also run one point per thread, which is faster on small inputs


def thread_shape(program: Program, signature: Signature) -> ThreadShape:
    budget = _MEMORY_BOUND_COSTS[signature.dtype.itemsize]
    varying = (array for array in signature.operands if array and array.spacing is not Spacing.NONE)
    # Grid rows that repeat come from the cache.
    loaded_bytes = sum(array.dtype.itemsize for array in varying) // min(signature.rank, 2)
    points = points_per_thread(program, loaded_bytes, _MAX_POINTS, budget)
    return ThreadShape(points, is_memory_bound=program.cost <= budget)


def threads_needed(extents: Sequence[int], points: int) -> int:
    """Count the threads to launch at `points` points each. With many rows, launch whole rows of threads."""
    rows, length = math.prod(extents[:-1]), extents[-1]
    has_many_rows = rows >= _MIN_ROWS_PER_POINT * points
    return -(-rows // points) * length if has_many_rows else -(-rows * length // points)


def map_kernel(program: Program, signature: Signature) -> FunctionWriter:
    """Write the kernel that computes and stores the results for every point."""
    writer, args = open_kernel(signature, program.inputs)
    kernel, shape = _MapKernel(args, program), thread_shape(program, signature)
    if not shape.is_memory_bound or shape.points == 1:
        kernel.block_strided(shape.points)
    elif signature.rank > 1:
        kernel.along_grid(shape.points)
    else:
        are_many = writer.less(thread_count(writer), args.count)
        writer.if_else(are_many, lambda many: kernel.block_strided(shape.points if many else 1))
    return writer


def _synchronizes_stores(program: Program, signature: Signature, plan: StorePlan) -> bool:
    """Whether warps should meet at a barrier before each store.

    One warp's float32 store is too small to use the memory's bandwidth, unless adjacent warps store at the
    same time. Warps drift apart over many outputs, so a barrier pays if the kernel has little arithmetic.
    """
    stores = len(plan.stored)
    return (
        signature.dtype.itemsize == 4
        and stores >= _MIN_SYNCHRONIZED_STORES
        and program.cost <= _MAX_COST_PER_SYNCHRONIZED_STORE * stores
        and thread_shape(program, signature).points == 1
    )


class _MapKernel:
    """Writes the body of an elementwise kernel, in one of two layouts of a thread's points."""

    def __init__(self, args: ArgumentReader, program: Program) -> None:
        self._writer = args.writer
        self._args = args
        self._loader = PointLoader(args, program)
        self._plan = plan_stores(program, args.signature)
        is_synchronized = _synchronizes_stores(program, args.signature, self._plan)
        self._store = self._store_after_barrier if is_synchronized else args.writer.store

    def block_strided(self, points: int) -> None:
        """Emit a body in which a thread's points lie one block size apart, so that accesses coalesce."""
        writer, args = self._writer, self._args
        indices = [thread_index(writer, points)]
        with writer.only_if(writer.less(indices[0], args.count)):
            while len(indices) < points:  # past the end, a thread repeats its last point
                next_index = writer.binary("add", indices[-1], special_register(writer, "ntid"))
                indices.append(writer.select(writer.less(next_index, args.count), next_index, indices[-1]))
            self._compute(indices)

    def along_grid(self, points: int) -> None:
        """Emit a body in which a thread's points lie in one column, or with too few threads in one row.

        The points then share one index division, and the loads of arrays that are broadcast along that axis.
        """
        writer, binary, length = self._writer, self._writer.binary, self._args.inner_extents[-1]
        rows_of_threads = binary("udiv", thread_count(writer), length)
        in_full_rows, block = binary("mul", rows_of_threads, length), special_register(writer, "ntid")

        def take(in_a_row: bool) -> None:
            if in_a_row:
                self._step_points(points, thread_index(writer, points), block, ZERO, block)
            else:
                with writer.only_if(writer.less(first := thread_index(writer), in_full_rows)):
                    self._step_points(points, first, in_full_rows, rows_of_threads, ZERO)

        writer.if_else(writer.less(binary("mul", in_full_rows, points), self._args.count), take)

    def _step_points(self, points: int, first: Value, step: Value, down: Value, across: Value) -> None:
        """Emit a thread's points at a flat stride of `step`, which is `down` rows and `across` columns.

        A thread whose points cross the end of a row or of the array computes them in a loop instead.
        """
        writer, args, binary = self._writer, self._args, self._writer.binary
        length, outer_rank = args.inner_extents[-1], len(args.inner_extents)
        row, column = binary("udiv", first, length), binary("urem", first, length)
        addresses: dict[int, Value] = {}  # each array's element for the previous point

        def stepped(start: Value, step: Value, count: int) -> Value:
            return binary("add", start, binary("mul", step, count))

        def locate(k: int, number: int, array: ArrayOperand) -> Value:
            if k and outer_rank == 1 and self._loader.preloads:
                array, coordinates = array._replace(address=addresses[number]), [down, across]
            else:
                outer = args.coordinates(stepped(row, down, k), 0, outer_rank)
                coordinates = [*outer, stepped(column, across, k)]
            addresses[number] = args.element_address(array, coordinates)
            return addresses[number]

        def take(are_all_inside: bool) -> None:
            if are_all_inside:
                indices = [stepped(first, step, k) for k in range(points)]
                self._compute(indices, [functools.partial(locate, k) for k in range(points)])
                return
            end = stepped(first, step, points)
            stop = writer.select(writer.less(end, args.count), end, args.count)
            with writer.loop(first, stop, step) as loop:
                self._compute([loop.index])

        is_in_grid = writer.less(stepped(first, step, points - 1), args.count)
        is_in_row = writer.less(stepped(column, across, points - 1), length)
        writer.if_else(binary("and", is_in_grid, is_in_row), take)

    def _store_after_barrier(self, address: Value, value: Value) -> None:
        self._writer.call(VOID, UNALIGNED_BARRIER, [I32.constant(0)])
        self._writer.store(address, value)

    def _compute(self, indices: Sequence[Value], locators: Sequence[Locate] = ()) -> None:
        """Emit the loads, arithmetic and stores of the points at these flat indices."""
        compute = self._loader.load(locators or [self._loader.at(self._args.coordinates(i)) for i in indices])
        compute([ResultWriter(self._args, self._plan, index, 0, self._store).store for index in indices])
