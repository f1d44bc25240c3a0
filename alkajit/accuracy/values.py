"""The values of forms in float64, as they are written."""

import numpy as np

from alkajit.ir import Op
from alkajit.ir.analysis.error_bounds import FUNCTIONS, ROUNDING, Floats
from .pool import Pool

CANCELLING_BITS = 2  # a sum that loses more anywhere counts as cancelling


class Values:
    def __init__(self, pool: Pool, points: Floats) -> None:
        self._pool = pool
        self._points = points
        self._known: dict[int, Floats] = {}

    def __getitem__(self, root: int) -> Floats:
        known = self._known
        for position in () if root in known else self._pool.parts([root]):
            if position in known:
                continue
            node = self._pool[position]
            if node.op is Op.INPUT:
                known[position] = self._points[node.number]
            elif node.constant is not None:
                known[position] = np.full(self._points.shape[1], float(node.constant))
            else:
                known[position] = np.asarray(FUNCTIONS[node.op](*(known[arg] for arg in node.args)), float)
        return known[root]

    def cancelled_bits(self, position: int) -> Floats:
        """How many leading bits a sum loses at each point."""
        if self._pool[position].op is not Op.ADD:
            return np.zeros(self._points.shape[1])
        operand = abs(self[self._pool[position].args[0]])
        bits: Floats = np.fmax(np.log2(operand / np.maximum(abs(self[position]), ROUNDING * operand)), 0)
        return bits
