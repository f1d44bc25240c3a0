"""Expands the operations that `special` defines. It runs late, so no pass disturbs their rounding."""

import functools
from typing import Any

import numpy as np

from alkajit.ir import Op, Program
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.special import INLINED, expand
from .rewriting import rewrite


def inline_expansions(program: Program) -> Program:
    found = {position: node for position, node in enumerate(program.nodes) if node.op in INLINED}
    return rewrite(program, found, lambda at, new: INLINED[found[at].op](*(new[i] for i in found[at].args)))


@functools.lru_cache(maxsize=256)
def expansion(op: Op, constants: tuple[float | None, ...], dtype: np.dtype[Any]) -> Program:
    """The program that a kernel calls for an operation. Its inputs are the operands that have no constant."""
    return checkpoint(inline_expansions(expand(op, constants, dtype)), Phase.OPTIMIZED, op.spec.expansion)
