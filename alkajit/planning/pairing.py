"""Finds whether a reduction runs over all pairs of targets and sources, and how to group its rows."""

import math
from collections.abc import Sequence

from alkajit.codegen.abi import Moves, Pairing
from alkajit.runtime.layout import Layout, bytes_per_step
from alkajit.runtime.target import Pairs
from .operands import Operand

# In loads: a store to a strided result, and the merge of an accumulator.
_SCATTERED_STORE_COST, _MERGE_COST = 8, 64
_SHORTEST_MERGED_LENGTH = 512


def find_pairs(operands: Sequence[Operand], kept: Layout, reduced: Layout, has_index: bool) -> Pairs | None:
    """Choose the axis along which the most loads are shared, among those that part targets from sources.

    That may be a reduced axis, as in a total over all pairs. Each target's accumulator is then merged.
    """
    layout, reduced_rank = reduced.joined(kept), len(reduced.extents)
    candidates = []
    for axis in reversed(range(reduced_rank if has_index else 0, len(layout.extents))):
        along = [other for other in range(reduced_rank) if other != axis]
        width, length = layout.extents[axis], math.prod(layout.extents[other] for other in along)
        is_reduced = axis < reduced_rank
        if width < 2 or length < (_SHORTEST_MERGED_LENGTH if is_reduced else 2):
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
        store_cost = _MERGE_COST if is_reduced else _SCATTERED_STORE_COST * (axis < len(layout.extents) - 1)
        loads = moves.count(Moves.BY_POSITION) / width + (moves.count(Moves.BY_ROW) + store_cost) / length
        is_strided = bytes_per_step(both, axis) <= bytes_per_step(both, along[-1])
        batches = math.prod(layout.extents) // (width * length)
        pairs = Pairs(Pairing(axis, is_reduced, tuple(moves)), batches, width, length, is_strided)
        candidates.append((len(both) + loads, pairs))
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
