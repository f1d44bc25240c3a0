"""The GPU's kernel that stores a result for each point.

Loads and stores are one number wide. Those of 16 bytes were measured to be no faster, once a thread has
enough narrow ones in flight.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ir import Program
from .frame import Frame, Signature, Step
from .gpu_kernels import (
    ENTRY,
    LIGHT_THREAD_COST,
    open_kernel,
    point_body,
    point_reader,
    points_per_thread,
    register,
    thread_count,
    thread_index,
)
from .lockstep import in_lockstep, suits_lockstep
from .results import ResultWriter, find_entries
from .writer import I64, FunctionWriter, Value

_MOST_POINTS = 8
_LIGHT_COSTS = {8: LIGHT_THREAD_COST, 4: 1000}  # by the bytes of a number
_POINTS_IN_LOCKSTEP = 2
_FEWEST_ROWS_PER_POINT = 8

_Place = tuple[Value, list[Value]]  # a point's index, and its coordinates


class ThreadShape(NamedTuple):
    points: int
    is_in_lockstep: bool = False
    is_light: bool = False  # it then also runs with a thread for each point, since a few end sooner so


def thread_shape(program: Program, signature: Signature) -> ThreadShape:
    light_cost = _LIGHT_COSTS[signature.dtype.itemsize]
    if 2 * program.cost > light_cost and suits_lockstep(program):
        return ThreadShape(_POINTS_IN_LOCKSTEP, is_in_lockstep=True)
    moving = (array for array in signature.operands if array and array.step is not Step.NONE)
    # Rows that repeat come from the cache.
    loaded_bytes = sum(array.dtype.itemsize for array in moving) // min(signature.rank, 2)
    points = points_per_thread(program, loaded_bytes, _MOST_POINTS, light_cost)
    return ThreadShape(points, is_light=program.cost <= light_cost)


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
    entries, shape = find_entries(program, signature), thread_shape(program, signature)

    def take(points: int) -> list[Value]:
        find = _rows_apart if signature.rank > 1 and points > 1 else _a_block_apart
        is_needed, places = find(writer, frame, points)
        with writer.only_if(is_needed):
            bodies = [point_body(writer, program, signature.dtype) for _ in places]
            reads = [point_reader(writer, frame, bodies[0], coordinates) for _, coordinates in places]
            stores = [
                ResultWriter(writer, entries, frame, index, 0, writer.store).store for index, _ in places
            ]
            if shape.is_in_lockstep:
                arrays = {number for number, array in frame.operands.items() if array}
                point_body(writer, in_lockstep(program, arrays, points), signature.dtype).bind(
                    lambda number: reads[number % points](number // points),
                    lambda number, value: stores[number % points](number // points, value),
                )
            else:
                for body, read, store in zip(bodies, reads, stores, strict=True):
                    body.bind(read, store)
        return []

    if shape.is_light and shape.points > 1:
        writer.choose(
            writer.less(thread_count(writer), frame.count), lambda many: take(shape.points if many else 1)
        )
    else:
        take(shape.points)
    return writer


def _a_block_apart(writer: FunctionWriter, frame: Frame, points: int) -> tuple[Value, list[_Place]]:
    """Whether the thread has work, and its points. Past the end, it repeats its last."""
    indices = [thread_index(writer, points)]
    while len(indices) < points:
        following = writer.binary("add", indices[-1], register(writer, "ntid"))
        indices.append(writer.select(writer.less(following, frame.count), following, indices[-1]))
    return writer.less(indices[0], frame.count), [(index, frame.coordinates(index)) for index in indices]


def _rows_apart(writer: FunctionWriter, frame: Frame, points: int) -> tuple[Value, list[_Place]]:
    """As `_a_block_apart`, without a division for each point.

    Where there are threads enough, the points lie in one column, and what every row repeats stays cached.
    """
    binary, select, length = writer.binary, writer.select, frame.inner_extents[-1]
    index, threads = thread_index(writer), thread_count(writer)
    rows_apart, spare = binary("udiv", threads, length), binary("urem", threads, length)
    in_whole_rows = binary("sub", threads, spare)
    needs_all = writer.less(binary("mul", in_whole_rows, I64.constant(points)), frame.count)
    step, columns_apart = select(needs_all, threads, in_whole_rows), select(needs_all, spare, I64.constant(0))
    positions = [(index, binary("udiv", index, length), binary("urem", index, length))]
    while len(positions) < points:
        last_index, last_row, last_column = positions[-1]
        row, column = binary("add", last_row, rows_apart), binary("add", last_column, columns_apart)
        stays = writer.less(column, length)
        following = (
            binary("add", last_index, step),
            select(stays, row, binary("add", row, I64.constant(1))),
            select(stays, column, binary("sub", column, length)),
        )
        is_inside = writer.less(following[0], frame.count)
        positions.append(tuple(map(select, [is_inside] * 3, following, positions[-1])))  # type: ignore[arg-type]
    outer_rank = len(frame.inner_extents)
    places = [(index, [*frame.coordinates(row, 0, outer_rank), column]) for index, row, column in positions]
    return binary("and", writer.less(index, step), writer.less(index, frame.count)), places
