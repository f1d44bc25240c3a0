"""Recognises a program of very many small, mostly independent formulas, and takes it apart."""

import dataclasses
import itertools
from collections.abc import Sequence

from alkajit.ir import Program
from alkajit.ir.program import renumbered
from .reach import needed_by

MIN_FORMULAS = 512
_MAX_MEAN_OPERATIONS = 128  # of a formula
_MAX_REPEATS = 8  # of an operation, on average, if each formula is computed alone
_LARGEST_TREE = 256  # up to which a formula's size as a tree stands for its size as a DAG


def are_many_formulas(program: Program) -> bool:
    """Whether the outputs are very many and small, and share so little that each can be computed alone."""
    if len(program.outputs) < MIN_FORMULAS:
        return False
    nodes = program.nodes
    formulas = {output for output in program.outputs if nodes[output].args}
    if len(formulas) < MIN_FORMULAS:
        return False
    sizes: list[int] = []
    for _, args, _, _ in nodes:
        size = 1 if args else 0
        for arg in {*args}:
            size += sizes[arg]
        sizes.append(size if size < _LARGEST_TREE else _LARGEST_TREE)
    budget = min(_MAX_REPEATS * (len(sizes) - sizes.count(0)), _MAX_MEAN_OPERATIONS * len(formulas))
    for output in formulas:
        budget -= sizes[output] if sizes[output] < _LARGEST_TREE else len(needed_by(program, [output]))
        if budget < 0:
            return False
    return True


def subprogram(program: Program, outputs: Sequence[int]) -> Program:
    """The program of the nodes at these positions. It takes time in proportion to its own size."""
    moved = dict(zip(sorted(needed_by(program, outputs)), itertools.count()))
    nodes = [renumbered(program.nodes[position], moved) for position in moved]
    outputs = tuple([moved[position] for position in outputs])
    return dataclasses.replace(program, nodes=tuple(nodes), outputs=outputs, has_many_formulas=False)
