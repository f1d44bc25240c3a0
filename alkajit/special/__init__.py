"""Operations that a target lacks or gets wrong, each written once in terms of what all targets have.

The `INLINED` are written out in place. The others become functions of a kernel, and their files are
imported only then.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alkajit.ir import Op, Program, Term
from alkajit.support import lazy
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
    module, name = op.spec.expansion.split(".")
    with lazy.lock:
        from .toolkit import PreciseBuilder

        function = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    builder, numbers = PreciseBuilder(dtype), itertools.count()
    operands = [builder.input(next(numbers)) if one is None else builder.constant(one) for one in constants]
    return builder.finish(
        [function(*(Term(builder, operand) for operand in operands)).position], next(numbers)
    )
