"""Finds whether a reduction runs over all pairs of targets and sources, and how to group its rows."""

import math
from collections.abc import Sequence

from alkajit.codegen.abi import WORD, Moves, Pairing
from alkajit.codegen.reduction import ReductionJob
from alkajit.runtime.layout import Layout, bytes_per_step
from alkajit.runtime.target import Pairs
from .operands import Operand

# In loads: a store to a strided result, and the merge of an accumulator.
_SCATTERED_STORE_COST, _MERGE_COST = 8, 64
_SHORTEST_MERGED_LENGTH = 512
_MAX_MERGED_BYTES = 2**27  # of scratch memory, for the accumulators of all targets
# With fewer targets or sources, a longer last axis of batches is best walked in order.
_MIN_SCATTERED_EXTENT = 32


def find_pairs(job: ReductionJob, operands: Sequence[Operand], kept: Layout, reduced: Layout) -> Pairs | None:
    """Choose the axis along which the most loads are shared, among those that part targets from sources.

    That may be a reduced axis, as in a total over all pairs. Each target's accumulator is then merged.
    """
    layout, reduced_rank = reduced.joined(kept), len(reduced.extents)
    candidates = []
    for axis in reversed(range(reduced_rank if job.reducer.has_index else 0, len(layout.extents))):
        along = [other for other in range(reduced_rank) if other != axis]
        width, length = layout.extents[axis], math.prod(layout.extents[other] for other in along)
        batches, is_reduced = math.prod(layout.extents) // (width * length), axis < reduced_rank
        is_scattered = reduced_rank <= axis < len(layout.extents) - 1
        least = min(_MIN_SCATTERED_EXTENT, kept.extents[-1]) if is_scattered else 2
        if min(width, length) < least:
            continue
        merged_bytes = batches * width * WORD * job.accumulator_words
        if is_reduced and (length < _SHORTEST_MERGED_LENGTH or merged_bytes > _MAX_MERGED_BYTES):
            continue
        arrays, moves, both = iter(layout.strides), [], []
        for operand in operands:
            strides = next(arrays) if operand.view else [0] * len(layout.extents)
            by_position = any(strides[other] for other in along)
            moves.append(Moves(Moves.BY_ROW * bool(strides[axis]) | Moves.BY_POSITION * by_position))
            both += [strides] * (moves[-1] is Moves.BY_BOTH)
        if Moves.BY_ROW not in moves or Moves.BY_POSITION not in moves or (both and len(along) > 1):
            continue
        if any(how and one.view and one.view.indexed_axes for one, how in zip(operands, moves, strict=True)):
            continue
        store_cost = _MERGE_COST if is_reduced else _SCATTERED_STORE_COST * is_scattered
        loads = moves.count(Moves.BY_POSITION) / width + (moves.count(Moves.BY_ROW) + store_cost) / length
        is_strided = bytes_per_step(both, axis) <= bytes_per_step(both, along[-1])
        pairs = Pairs(Pairing(axis, is_reduced, tuple(moves)), batches, width, length, is_strided)
        candidates.append((len(both) + loads, pairs))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
