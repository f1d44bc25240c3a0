"""Directed rewrites: IR in, IR out."""

import dataclasses
import functools
from collections.abc import Callable, Collection

from ..ir import Op, Program
from ..special import DEFINITIONS
from .coefficients import move_coefficients_out
from .definitions import write_out_definitions
from .fusion import fuse_multiply_add
from .logarithms import share_logarithms
from .powers import multiply_out_powers
from .reciprocals import share_reciprocals
from .rolling import roll_up_sums
from .squares import square_without_root

# Each with the operations that it starts from, so that it is skipped where there are none.
_Passes = list[tuple[Callable[[Program], Program], Collection[Op]]]
_STRICT: _Passes = [
    (roll_up_sums, [Op.ADD]),
    (functools.partial(multiply_out_powers, sensitive_only=True), [Op.POW]),
    (write_out_definitions, DEFINITIONS),
]
_SAFE: _Passes = [
    (roll_up_sums, [Op.ADD]),
    (share_logarithms, [Op.POW]),
    (multiply_out_powers, [Op.POW]),
    (square_without_root, [Op.HYPOT]),
    (share_reciprocals, [Op.DIV]),
    (move_coefficients_out, [Op.MUL]),
    (fuse_multiply_add, [Op.MUL]),
    (write_out_definitions, DEFINITIONS),
]


def optimize(program: Program, math: str) -> Program:
    for run_pass, subjects in _STRICT if math == "strict" else _SAFE:
        if any(node.op in subjects for node in program.nodes):
            program = run_pass(program)
    return dataclasses.replace(program, is_approximate=math == "fast")
