"""What the rest of the runtime needs from the CPU or a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from alkajit.codegen.abi import ArgumentPacker, ReductionStrategy, Signature
from alkajit.codegen.reduction import Job
from .cache.programs import HashedProgram

LaunchArgs = list[Any]  # scalars and addresses


class Launch(Protocol):
    def __call__(self, args: LaunchArgs, stream: int, trip_count: float = 1, /) -> None:
        """A GPU queues the work on the stream. The CPU ignores that, and has finished on return.

        `trip_count` is about how often a point runs its innermost loop.
        """


# Takes the packer for one layout, the number of the word for each of its slots, and the number of points.
Kernel = Callable[[ArgumentPacker, Sequence[int], int], Launch]


class Geometry(NamedTuple):
    """Of a reduction."""

    lanes: int
    length: int  # of a lane
    lane_run: int  # the extent of the last kept axis
    point_run: int  # and of the last reduced one
    is_strided: bool  # whether neighbouring lanes lie closer in memory than a lane's points do
    may_be_cut: bool = True  # into segments


# Its launch takes a word for each slot, and comes with the last three words of `Work`.
ReductionKernel = Callable[[ArgumentPacker, Geometry], tuple[Launch, int, int, int]]


class Target(Protocol):
    def scratch(self, nbytes: int, stream: int) -> tuple[object, int]:
        """An owner and an address. The owner may be dropped once the kernels that use it were called."""

    def compile(self, hashed: HashedProgram, signature: Signature) -> Kernel:
        """The code stays loaded for as long as the kernel or a launch of it is referenced."""

    def strategy(self, job: Job, geometry: Geometry) -> tuple[ReductionStrategy, bool]:
        """The one that suits a reduction, and whether its kernel wants the kept axes last."""

    def compile_reduction(self, job: Job, digest: str, signature: Signature) -> ReductionKernel:
        """`digest` is that of the job's program."""
