"""A function as it is for one set of complex arguments, and what has been compiled of it."""

from ..codegen.frame import Signature
from ..ir.routine import Routine
from ..optimize.staging import split_off_loops
from .cache import made_once
from .cache.programs import Keyed, cached_programs, optimized
from .target import Kernel, Target


class Variant:
    """It holds its kernels itself, since the caches may drop them."""

    def __init__(self, routine: Routine, math: str) -> None:
        self.routine = routine
        self.whole = optimized(routine.program, math)
        self._stages: dict[frozenset[int], list[Keyed]] = {}
        self._kernels: dict[tuple[Target, str, Signature], Kernel] = {}

    def stages(self, uniform_inputs: frozenset[int]) -> list[Keyed]:
        """The loops that are the same at every point, and the rest. Empty if there are no such loops."""

        def split() -> list[Keyed]:
            key = "stages", self.whole.digest, sorted(uniform_inputs)
            return cached_programs(key, lambda: split_off_loops(self.whole.program, uniform_inputs) or ())

        return made_once(self._stages, uniform_inputs, split) if self.whole.program.counters else []

    def kernel(self, target: Target, keyed: Keyed, signature: Signature) -> Kernel:
        """`keyed` is the whole program, or one of its stages."""
        key = target, keyed.digest, signature
        return made_once(self._kernels, key, lambda: target.compile(keyed, signature))
