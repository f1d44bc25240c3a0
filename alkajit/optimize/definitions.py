"""Writes out the operations that `special` defines. It comes last, so no pass disturbs their rounding."""

from ..ir import Builder, Program, Term
from ..special import DEFINITIONS
from .rewriting import rewrite


def write_out_definitions(program: Program) -> Program:
    def rule(builder: Builder, position: int, moved: list[int]) -> int | None:
        node = program.nodes[position]
        if node.op not in DEFINITIONS:
            return None
        return DEFINITIONS[node.op](*(Term(builder, moved[arg]) for arg in node.args)).position

    return rewrite(program, rule) if any(node.op in DEFINITIONS for node in program.nodes) else program
