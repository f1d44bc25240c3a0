"""What the rest of the runtime needs from the CPU or a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..codegen.frame import Signature
from ..codegen.results import Placement
from ..ir import Program


class Strided(Protocol):
    """An array in a target's memory."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...


class Outputs(NamedTuple):
    """The results, in one allocation."""

    arrays: list[Any]
    address: int
    pitch: int


# Takes a frame, the number of points, and about how often each runs its innermost loop. The arrays may be
# dropped once it returns: the CPU has finished by then, and a GPU frees memory in stream order.
Kernel = Callable[[bytes, int, float], None]


class Target(Protocol):
    def adopt(self, array: Any) -> Strided:
        """The array itself, or a copy if the target's kernels cannot read it where it is."""

    def address(self, array: Any) -> int:
        """Of an adopted array's first element."""

    def allocate(
        self, placements: Sequence[Placement], pitches: int, batch: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Outputs: ...

    def compile(self, program: Program, signature: Signature) -> Kernel:
        """The code stays loaded for as long as the kernel is referenced."""
