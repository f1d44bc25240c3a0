"""A function as it is for one set of complex arguments, and what has been compiled of it."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..codegen.frame import Signature
from ..ir.routine import Routine
from ..optimize.staging import split_off_loops
from .cache import made_once
from .cache.programs import Keyed, cached_programs, optimized
from .target import Target

T = TypeVar("T")


class Variant:
    """It holds its kernels itself, since the caches may drop them."""

    def __init__(self, routine: Routine, math: str) -> None:
        self.routine = routine
        self.whole = optimized(routine.program, math)
        self._stages: dict[frozenset[int], list[Keyed]] = {}
        self._kernels: dict[tuple[Target, str, Signature], Any] = {}

    def stages(self, uniform_inputs: frozenset[int]) -> list[Keyed]:
        """The loops that are the same at every point, and the rest. Empty if there are no such loops."""

        def split() -> list[Keyed]:
            key = "stages", self.whole.digest, sorted(uniform_inputs)
            return cached_programs(key, lambda: split_off_loops(self.whole.program, uniform_inputs) or ())

        return made_once(self._stages, uniform_inputs, split) if self.whole.program.counters else []

    def made_for(self, target: Target, digest: str, signature: Signature, make: Callable[[], T]) -> T:
        """A kernel of the whole program, or of one of its stages."""
        kernel: T = made_once(self._kernels, (target, digest, signature), make)
        return kernel
