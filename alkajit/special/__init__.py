"""Expansions of the operations that a target lacks or gets wrong, in terms of what all targets have.

The `INLINED` are expanded in place. The others become functions of a kernel, and are imported on demand.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.ir import Op, Program, Term
from alkajit.support import locks
from .double_word import two_sum
from .logarithm import log2
from .modulo import modulo

INLINED: dict[Op, Callable[..., Term]] = {
    Op.FENCE: lambda x: x,
    Op.SUM_ERROR: lambda a, b: two_sum(a, b)[1],
    Op.LOG2: log2,
    Op.MOD: modulo,
}


def expand(op: Op, constants: Sequence[float | None], dtype: np.dtype[Any]) -> Program:
    """Build an operation's expansion. Its inputs are the operands whose entry in `constants` is None."""
    module, name = op.spec.expansion.split(".")
    with locks.IMPORT:
        from .toolkit import PreciseBuilder

        function = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    builder, numbers = PreciseBuilder(dtype), itertools.count()
    operands = [builder.input(next(numbers)) if c is None else builder.constant(c) for c in constants]
    result = function(*(Term(builder, operand) for operand in operands))
    return builder.finish([result.position], next(numbers))
