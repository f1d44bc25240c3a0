"""The cost of each operation on each target, in multiply-adds, as `benchmarks/prices.py` measures it."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alkajit.ir import Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.optimize import OptimizeOptions
from alkajit.optimize.powers import MAX_DEGREE

Cost = NDArray[Any]  # on the CPU, and on a GPU

# Three pairs of float64 and float32: an AVX2 core, an H200, and an H200 with math="fast".
_MEASURED = {
    Op.DIV: (8, 6, 9, 9, 3, 4),
    Op.SQRT: (13, 9, 9, 7, 6, 4),
    Op.RSQRT: (18, 12, 7, 4, 4, 4),
    Op.POW: (99, 98, 82, 55, 82, 57),
    Op.HYPOT: (22, 16, 17, 15, 17, 16),
    Op.ATAN2: (38, 29, 38, 27, 38, 28),
    Op.EXP: (24, 22, 12, 7, 13, 4),
    Op.EXP2: (23, 22, 13, 4, 13, 4),
    Op.LOG: (31, 21, 17, 14, 18, 4),
    Op.LOG2: (48, 41, 37, 24, 37, 24),
    Op.LOG10: (30, 23, 29, 16, 30, 4),
    **dict.fromkeys([Op.SIN, Op.COS], (26, 24, 19, 15, 15, 6)),
    Op.TAN: (25, 29, 24, 16, 24, 17),
    Op.ASIN: (32, 22, 19, 17, 19, 17),
    Op.ACOS: (33, 21, 20, 16, 20, 17),
    Op.ATAN: (28, 19, 19, 12, 19, 12),
    Op.SINH: (30, 24, 12, 16, 12, 16),
    Op.COSH: (32, 24, 18, 13, 18, 14),
    Op.TANH: (59, 37, 14, 11, 14, 8),
    Op.ERF: (28, 23, 36, 15, 36, 15),
}
_SINE_WITH_COSINE = (30, 23, 21, 19, 17, 9)
PARTNERS = {Op.SIN: Op.COS, Op.COS: Op.SIN}


class CostModel:
    """Estimates costs as (CPU, GPU) pairs. The target may be chosen later, so a rewrite must suit both."""

    def __init__(self, options: OptimizeOptions, is_final: bool = True) -> None:
        is_float32 = int(options.dtype == np.float32)
        columns = [is_float32, is_float32 + (4 if options.math == "fast" else 2)]
        self.costs = {op: np.array(_MEASURED.get(op, [op.spec.cost] * 6))[columns] for op in Op}
        self._second_of_pair = np.maximum(np.array(_SINE_WITH_COSINE)[columns] - self.costs[Op.SIN], 1)
        self.is_final = is_final  # False if reassociation will still run on the program
        self._uniform = frozenset(options.uniform)

    def masks(self, program: Program) -> list[int]:
        """Return, for each node, a bit mask of the inputs that it depends on and that vary by point."""
        return dependences(program, lambda number: (number not in self._uniform) << number, program.n_inputs)

    def total(self, nodes: Sequence[Node], positions: Iterable[int], others: Container[Node] = ()) -> Cost:
        """Sum the costs of the nodes at `positions`. sin(x) is cheap if `others` has cos(x), and so on."""
        cost, seen = np.zeros(2, int), set()
        for position in positions:
            node = nodes[position]
            partner = node._replace(op=PARTNERS[node.op]) if node.op in PARTNERS else None
            exponent = nodes[node.args[1]].constant if node.op is Op.POW and not self.is_final else None
            if partner and (partner in seen or partner in others):
                cost += self._second_of_pair
            elif exponent and (2 * float(exponent)).is_integer() and 0 < float(exponent) <= MAX_DEGREE:
                # Reassociation will expand it into multiplications.
                cost += int(exponent).bit_length() + (0 if exponent.is_integer else self.costs[Op.SQRT])
            else:
                cost += self.costs[node.op]
            seen.add(node)
        return cost

    def of_program(self, program: Program) -> Cost:
        return self.total(program.nodes, (at for at, mask in enumerate(self.masks(program)) if mask))
