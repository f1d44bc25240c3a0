"""What the rest of the runtime needs from the CPU or a GPU."""

from collections.abc import Callable
from typing import Protocol

from ..codegen.frame import Signature
from .cache.programs import Keyed

# Takes a frame, the number of points, about how often each runs its innermost loop, and the handle of a
# stream. A GPU queues the work there. The CPU ignores it, and has finished on return.
Kernel = Callable[[bytes, int, float, int], None]


class Target(Protocol):
    def scratch(self, nbytes: int, stream: int) -> tuple[object, int]:
        """An owner and an address. The owner may be dropped once the kernels that use it were called."""

    def compile(self, keyed: Keyed, signature: Signature) -> Kernel:
        """The code stays loaded for as long as the kernel is referenced."""
