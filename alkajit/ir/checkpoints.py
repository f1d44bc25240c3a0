"""The points between passes at which tests and tools can inspect a program, as with `verify`."""

from collections.abc import Callable
from enum import Enum

from .program import Program


class Phase(Enum):
    """The stage of compilation that a program is in, which decides what the verifier allows in it."""

    SOURCE = "as a frontend or differentiation leaves it: it may have custom derivatives"
    HOST_CHECKS = "the values that the host checks: they may be integers, and depend on counters"
    OPTIMIZED = "after a pass, in one precision"
    MIXED = "after the mixed-precision pass: any real value but an output may be DOUBLE"
    HOISTED = "cut out of an optimised program: an output may be DOUBLE too"


observers: list[Callable[[Program, Phase, str], None]] = []  # empty unless a test or a tool adds one


def checkpoint(program: Program, phase: Phase, producer: str) -> Program:
    """Show the program to each observer, with the name of the pass that made it, and return it."""
    for observer in observers:
        observer(program, phase, producer)
    return program
