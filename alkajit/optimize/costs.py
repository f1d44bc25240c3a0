"""The cost of each operation on each target, in multiply-adds, as `benchmarks/prices.py` measures it."""

import functools
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from alkajit.ir import Constant, Node, Op, Program
from alkajit.ir.analysis.dependence import dependences
from alkajit.ir.constants import MAX_DEGREE

Cost = tuple[int, int]  # on the CPU, and on a GPU

# Three pairs of float64 and float32: an AVX2 core, an H200, and an H200 with math="fast".
_MEASURED = {
    Op.DIV: (8, 6, 9, 9, 3, 4),
    Op.NORMAL_DIV: (8, 6, 3, 4, 3, 4),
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
_MIN_GAIN = 0.02  # the model cannot resolve a smaller gain
_FEW_LIVE_VALUES = 14  # above this, each further live value may lower a GPU's occupancy


class CostModel:
    """Estimates costs as (CPU, GPU) pairs. The target may be chosen later, so a rewrite must suit both."""

    def __init__(
        self, dtype: np.dtype[Any], math: str, uniform: Container[int], is_final: bool = True
    ) -> None:
        self.costs, self._second_of_pair = _prices(dtype.itemsize == 4, math == "fast")
        self.is_final = is_final  # False if reassociation will still run on the program
        self._uniform = uniform

    def masks(self, program: Program) -> list[int]:
        """Return, for each node, a bit mask of the inputs that it depends on and that vary by point."""
        return dependences(program, lambda number: (number not in self._uniform) << number, program.n_inputs)

    def total(self, nodes: Sequence[Node], positions: Iterable[int], others: Container[Node] = ()) -> Cost:
        """Sum the costs of the nodes at `positions`. sin(x) is cheap if `others` has cos(x), and so on."""
        costs, seen = [], set()
        for position in positions:
            node = nodes[position]
            cost = self.costs[node.op]
            if node.op in PARTNERS:
                if (partner := node._replace(op=PARTNERS[node.op])) in seen or partner in others:
                    cost = self._second_of_pair
                seen.add(node)
            elif not self.is_final and node.op is Op.POW:
                cost = self._of_power(nodes[node.args[1]].constant)
            costs.append(cost)
        return sum([cpu for cpu, _ in costs]), sum([gpu for _, gpu in costs])

    def _of_power(self, exponent: Constant | None) -> Cost:
        """The cost of a power, which reassociation will expand into multiplications if it can."""
        if not (exponent and (2 * float(exponent)).is_integer() and 0 < float(exponent) <= MAX_DEGREE):
            return self.costs[Op.POW]
        cpu, gpu = (0, 0) if exponent.is_integer else self.costs[Op.SQRT]
        return cpu + int(exponent).bit_length(), gpu + int(exponent).bit_length()

    def of_program(self, program: Program) -> Cost:
        return self.total(program.nodes, (at for at, mask in enumerate(self.masks(program)) if mask))

    def is_cheaper(self, program: Program, other: Program) -> bool:
        """Whether a program costs less than another on one target, and no more on the other."""
        ours, theirs = self.of_program(program), self.of_program(other)
        return ours != theirs and all(map(operator.le, ours, theirs))

    def cheapest(self, plain: Program, others: Iterable[Program]) -> Program:
        """Choose the `plain` program, unless another gains on both targets and keeps few values live."""
        best, max_live = plain, max(plain.max_live_values, _FEW_LIVE_VALUES)
        least: Sequence[float] = [cost * (1 - _MIN_GAIN) for cost in self.of_program(plain)]
        for other in others:
            if (
                all(map(operator.le, cost := self.of_program(other), least))
                and other.max_live_values <= max_live
            ):
                best, least = other, cost
        return best


@functools.cache
def _prices(is_single: bool, is_fast: bool) -> tuple[dict[Op, Cost], Cost]:
    """The cost of each operation, and that of a sine or cosine beside its partner."""
    cpu, gpu = int(is_single), is_single + (4 if is_fast else 2)
    costs = {op: (op.spec.cost, op.spec.cost) for op in Op}
    costs |= {op: (measured[cpu], measured[gpu]) for op, measured in _MEASURED.items()}
    cpu_extra, gpu_extra = (max(_SINE_WITH_COSINE[at] - _MEASURED[Op.SIN][at], 1) for at in (cpu, gpu))
    return costs, (cpu_extra, gpu_extra)
