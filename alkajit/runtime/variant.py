"""A function as it is for one set of complex arguments, and what has been compiled of it."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..codegen import toolchain
from ..codegen.frame import Signature
from ..ir import Op, Program
from ..ir.routine import Routine
from ..optimize import optimize
from ..optimize.staging import split_off_loops
from .target import Kernel, Target

T = TypeVar("T")


def made_once(made: dict[Any, T], key: object, make: Callable[[], T]) -> T:
    """Threads that race to the first call share one result."""
    if key not in made:
        with toolchain.compiling():
            if key not in made:
                made[key] = make()
    return made[key]


class Variant:
    def __init__(self, routine: Routine, math: str) -> None:
        self.routine = routine
        self.program = optimize(routine.program, math)
        self._has_loops = any(node.op is Op.LOOP for node in self.program.nodes)
        self._stages: dict[frozenset[int], tuple[Program, Program] | None] = {}
        self._kernels: dict[tuple[Target, int, Signature], Kernel] = {}

    def stages(self, uniform_inputs: frozenset[int]) -> tuple[Program, Program] | None:
        if not self._has_loops:
            return None
        return made_once(self._stages, uniform_inputs, lambda: split_off_loops(self.program, uniform_inputs))

    def kernel(self, target: Target, program: Program, signature: Signature) -> Kernel:
        """`program` is this variant's, or one of its stages."""
        return made_once(
            self._kernels, (target, id(program), signature), lambda: target.compile(program, signature)
        )
