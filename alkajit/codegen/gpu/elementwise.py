"""The GPU's elementwise kernel, which stores a result for each point."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from alkajit.codegen.abi import DENSE, ArgumentReader, ArrayOperand, Signature, Spacing
from alkajit.codegen.body import Store
from alkajit.codegen.llvm.values import I32, VOID, ZERO, Type, Value
from alkajit.codegen.llvm.writer import FunctionWriter
from alkajit.codegen.ptx.nvptx import UNALIGNED_BARRIER
from alkajit.codegen.results import ResultWriter, StoreAt, StorePlan, plan_stores
from alkajit.ir import Program
from .interleave import jammed_points
from .kernels import BLOCK, open_kernel, special_register, thread_count, thread_index
from .output_groups import MAX_LENGTH, OutputGroup, code_length, output_groups
from .points import MEMORY_BOUND_THREAD_COST, Locate, PointLoader, points_per_thread, varying_inputs
from .records import MAX_SHARED_BYTES, RecordWriter, stores_records
from .spilling.costs import Block
from .tiles import TileReader

_MAX_POINTS = 8
_MEMORY_BOUND_COSTS = {8: MEMORY_BOUND_THREAD_COST, 4: 1000}  # by the size of the float type
_MIN_SYNCHRONIZED_STORES, _MAX_COST_PER_SYNCHRONIZED_STORE = 16, 20
_BARRIER_LENGTH = 2  # in instructions


class ThreadShape(NamedTuple):
    """How many points each thread of an elementwise kernel takes."""

    points: int
    is_memory_bound: bool
    shares_loops: bool = False  # whether its points go through each loop together

    @property
    def has_two_bodies(self) -> bool:
        """Whether the kernel can also run one point per thread, which is faster on small inputs."""
        return self.points > 1 and (self.is_memory_bound or self.shares_loops)


def thread_shape(program: Program, signature: Signature) -> ThreadShape:
    if (jammed := jammed_points(program, varying_inputs(program, signature))) > 1:
        return ThreadShape(jammed, is_memory_bound=False, shares_loops=True)
    budget = _MEMORY_BOUND_COSTS[signature.dtype.itemsize]
    varying = (array for array in signature.operands if array and array.spacing is not Spacing.NONE)
    # Grid rows that repeat come from the cache.
    loaded_bytes = sum(array.dtype.itemsize for array in varying) // min(signature.rank, 2)
    points = points_per_thread(program, loaded_bytes, _MAX_POINTS, budget)
    is_memory_bound = program.cost <= budget
    # Stores with gaps between the points share sectors, and the cache merges them only if they come soon.
    if is_memory_bound and any(out.spacing not in DENSE for out in signature.strided_results[:1]):
        points = 1
    return ThreadShape(points, is_memory_bound)


def map_kernel(program: Program, signature: Signature, capability: int) -> FunctionWriter:
    """Write the kernel that computes and stores the results for every point."""
    writer, args = open_kernel(signature, program.inputs)
    groups, block = groups_of(program, signature, capability), special_register(writer, "ctaid")
    if len(groups) == 1:
        _MapKernel(args, program, groups[0], capability).emit(block)
        return writer
    blocks = writer.binary("udiv", special_register(writer, "nctaid"), len(groups))  # for each group
    number, block = writer.binary("udiv", block, blocks), writer.binary("urem", block, blocks)
    is_long = len(groups) * MAX_LENGTH > writer.limits.whole  # if so, the groups compile side by side

    def emit(group: OutputGroup) -> list[Value]:
        if is_long:
            writer.begin_part()
        _MapKernel(args, program, group, capability).emit(block)
        if is_long:
            writer.end_part()
        return []

    writer.switch(number, {n: functools.partial(emit, group) for n, group in enumerate(groups)})
    return writer


def groups_of(program: Program, signature: Signature, capability: int) -> list[OutputGroup]:
    """Return the kernel's groups of outputs. A launch needs as many blocks for each as it would for all."""
    # Results with gaps between the points may share sectors, which one block should fill.
    is_dense = all(out.spacing in DENSE for out in signature.strided_results)
    if not is_dense or thread_shape(program, signature).points > 1:
        return [OutputGroup.of_all(program)]
    return output_groups(program, signature, capability)


def transposes_records(program: Program, signature: Signature) -> bool:
    """Whether the kernel stores through a `RecordWriter`, which limits the size of its blocks."""
    return thread_shape(program, signature).points == 1 and stores_records(
        signature, plan_stores(program, signature)
    )


def _synchronizes_stores(program: Program, args: ArgumentReader, plan: StorePlan) -> bool:
    """Whether warps should meet at a barrier before each store.

    One warp's float32 store is too small to use the memory's bandwidth, unless adjacent warps store at the
    same time. Warps drift apart over many outputs, so a barrier pays if the kernel has little arithmetic,
    and still fits the instruction cache.
    """
    stores = len(plan.stored)
    arrays = {number for number, array in args.operands.items() if array}
    return (
        args.signature.dtype.itemsize == 4
        and stores >= _MIN_SYNCHRONIZED_STORES
        and program.cost <= _MAX_COST_PER_SYNCHRONIZED_STORE * stores
        and code_length(program, arrays, args.signature.dtype) + _BARRIER_LENGTH * stores <= MAX_LENGTH
        and thread_shape(program, args.signature).points == 1
    )


class _MapKernel:
    """Writes an elementwise kernel's body for a group of its outputs, on one axis or on a grid."""

    def __init__(self, args: ArgumentReader, program: Program, group: OutputGroup, capability: int) -> None:
        self._writer = args.writer
        self._args = args
        self._numbers = group.numbers
        self._shape = thread_shape(program, args.signature)
        self._plan = plan_stores(program, args.signature)
        self._stores_records = transposes_records(program, args.signature)
        block = Block(capability, BLOCK, MAX_SHARED_BYTES * self._stores_records)
        self._loader = PointLoader(args.of_inputs(group.program.inputs), group.program, block)
        # A thread that skips a barrier must exit, and one in a group's part would only return.
        is_synchronized = group.program is program and _synchronizes_stores(program, args, self._plan)
        self._store = self._store_after_barrier if is_synchronized else args.writer.store

    def emit(self, block: Value) -> None:
        """Emit the work of the block with this number in its group."""
        writer, shape = self._writer, self._shape
        if self._args.signature.rank > 1:
            self._tiled(block, shape.points, shape.has_two_bodies)
        elif shape.has_two_bodies:
            are_many = writer.less(thread_count(writer), self._args.count)
            writer.if_else(are_many, lambda many: self._block_strided(block, shape.points if many else 1))
        else:
            self._block_strided(block, shape.points)

    def _block_strided(self, block: Value, points: int) -> None:
        """Emit a body in which a thread's points lie one block size apart, so that accesses coalesce."""
        writer, args = self._writer, self._args
        indices = [thread_index(writer, points, block)]
        with writer.only_if(writer.less(indices[0], args.count)):
            while len(indices) < points:  # past the end, a thread repeats its last point
                next_index = writer.binary("add", indices[-1], special_register(writer, "ntid"))
                indices.append(writer.select(writer.less(next_index, args.count), next_index, indices[-1]))
            self._compute(indices, [self._loader.at([index]) for index in indices])

    def _tiled(self, block: Value, points: int, has_two_bodies: bool) -> None:
        """Emit a body in which a block takes a tile of a grid, and a thread's points lie along one axis.

        The points share the index arithmetic, and the loads of arrays that are broadcast along that axis.
        """
        writer, tile = self._writer, TileReader(self._args, block)
        distances = [writer.binary("mul", tile.step, k) for k in range(points)]

        def take(has_all_points: bool) -> None:
            if has_all_points:
                self._compute_at(tile, distances)
            else:
                with writer.loop(ZERO, tile.reach, tile.step) as loop:
                    self._compute_at(tile, [loop.index])

        with writer.only_if(tile.is_inside):
            if has_two_bodies:
                writer.if_else(writer.less(distances[-1], tile.reach), take)
            else:  # past the end, a thread repeats its first point
                self._compute_at(
                    tile, [writer.select(writer.less(one, tile.reach), one, ZERO) for one in distances]
                )

    def _compute_at(self, tile: TileReader, distances: Sequence[Value]) -> None:
        """Emit the points at these distances from the thread's first, along the unrolled axis."""
        writer, args, axis = self._writer, self._args, self._args.signature.unrolled_axis

        def locate(distance: Value, _: int, array: ArrayOperand) -> Value:
            offset = writer.binary("mul", distance, array.strides[axis])
            offset = writer.binary("add", args.element_offset(array, tile.coordinates), offset)
            return writer.offset(array.address, offset)

        self._compute(
            [ZERO] * len(distances), [functools.partial(locate, distance) for distance in distances]
        )

    def _store_after_barrier(self, address: Value, value: Value) -> None:
        self._writer.call(VOID, UNALIGNED_BARRIER, [I32.constant(0)])
        self._writer.store(address, value)

    def _compute(self, indices: Sequence[Value], locators: Sequence[Locate]) -> None:
        """Emit the loads, arithmetic and stores of some points. Only contiguous results use `indices`."""

        def store_for(index: Value, locate: Locate) -> Store:
            store: StoreAt = self._store
            if self._stores_records:
                store = RecordWriter(
                    self._writer, Type.of(self._args.signature.dtype), len(self._plan.stored)
                ).store

            def locate_result(number: int) -> tuple[ArrayOperand, StoreAt]:
                array = self._args.strided_result(number)
                return array._replace(address=locate(number, array)), store

            results = ResultWriter(self._args, self._plan, index, 0, self._store, locate_result)
            return lambda number, value: results.store(self._numbers[number], value)

        compute = self._loader.load(locators)
        compute(list(map(store_for, indices, locators)))
