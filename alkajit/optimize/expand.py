"""Expands the operations that `special` defines. It runs late, so no pass disturbs their rounding."""

import functools
from typing import Any

import numpy as np

from alkajit.ir import Builder, Op, Program, Term
from alkajit.ir.checkpoints import Phase, checkpoint
from alkajit.special import INLINED, expand
from .rewriting import rewrite


def inline_expansions(program: Program) -> Program:
    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        if node.op not in INLINED:
            return None
        return INLINED[node.op](*(Term(builder, moved[arg]) for arg in node.args)).position

    return rewrite(program, rule) if any(node.op in INLINED for node in program.nodes) else program


@functools.lru_cache(maxsize=256)
def expansion(op: Op, constants: tuple[float | None, ...], dtype: np.dtype[Any]) -> Program:
    """The program that a kernel calls for an operation. Its inputs are the operands that have no constant."""
    return checkpoint(inline_expansions(expand(op, constants, dtype)), Phase.OPTIMIZED, op.spec.expansion)
