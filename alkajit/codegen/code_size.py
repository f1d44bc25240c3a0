"""Estimates how many instructions a program becomes, to hold against a target's instruction cache."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from alkajit.ir import Kind, Node, Op, Program
from alkajit.ir.analysis.sensitivity import may_approximate
from alkajit.optimize.costs import CostModel

# In instructions. A CPU's 32 KiB hold as many operations as a GPU's first level: each is two of 8 bytes.
FIRST_LEVEL, GPU_CACHE = 2000, 8000
_INSTRUCTIONS_PER_PRICE = 2.5  # a price counts a function's multiply-adds, but not its other instructions
_LONGEST_SIMPLE = 4  # the highest price of an operation that is one instruction, or a few
_CALL = 10


class CodeSize(NamedTuple):
    """Counts the instructions of nodes, with every library function inlined."""

    sizes: dict[tuple[Op, Kind], int]

    @staticmethod
    def of(program: Program, dtype: np.dtype[Any]) -> "CodeSize":
        return CodeSize(_sizes(dtype, "fast" if may_approximate(program) else "safe"))

    def __call__(self, nodes: Iterable[Node]) -> int:
        total, sizes, angles, paired = 0, self.sizes, set(), (Op.SIN, Op.COS)
        for op, args, _, kind in nodes:
            if op in paired:
                if args in angles:
                    continue
                angles.add(args)
            total += sizes[op, kind]
        return total


@functools.cache
def _sizes(dtype: np.dtype[Any], math: str) -> dict[tuple[Op, Kind], int]:
    sizes: dict[tuple[Op, Kind], int] = {}
    for kind in Kind:
        precision = np.dtype(np.float64) if kind is Kind.DOUBLE else dtype
        for op, (_, price) in CostModel(precision, math, ()).costs.items():
            if not op.spec.is_function:
                size = int(op in (Op.INPUT, Op.LOOKUP))
            elif op.spec.expansion and not op.spec.libm_name:
                size = _CALL
            else:
                size = price if price <= _LONGEST_SIMPLE else int(_INSTRUCTIONS_PER_PRICE * price)
            sizes[op, kind] = size
        sizes[Op.CONST, kind] = precision.itemsize // 8 * 2  # a float32 is an immediate operand
    return sizes
