"""The interface through which the CPU and a GPU compile and run kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from alkajit.codegen.abi import ArgumentPacker, Pairing, ReductionStrategy, Signature
from alkajit.codegen.reduction import ReductionJob
from alkajit.ir import Program
from .cache.programs import HashedProgram
from .layout import Layout
from .queues import Queue

K = TypeVar("K")

# What changes from call to call: each argument's value or address, and then each result's address.
LaunchArgs = list[Any]


class Run(Protocol):
    def __call__(self, args: LaunchArgs, queue: Queue, trip_count: float = 1, /) -> None:
        """Queue the work on a GPU, or run it on the CPU. `trip_count` is a point's estimated iterations."""


# Compiled code. Calling it binds it to a layout, given that layout's packer, the number of the launch
# argument for each of the packer's slots, and the number of points.
Kernel = Callable[[ArgumentPacker, Sequence[int], int], Run]
# Given the seconds that an interpreted call would still take, returns the compiled kernel if that should
# do the rest. Only the CPU can switch within a call.
Successor = Callable[[float], K | None]


class TierCosts(NamedTuple):
    """Rough times in seconds, by which a kernel's tier is chosen."""

    compile: float
    load: float  # of a compiled kernel from the cache
    tape: float  # to prepare the program for the interpreter
    lag_per_point: float  # how much longer the interpreter takes than the compiled kernel
    min_points: int = 0  # fewer take as long as so many, since they leave most of the target idle


class Pairs(NamedTuple):
    """The geometry of a reduction whose neighbouring rows share the operands that move along a row."""

    pairing: Pairing
    batches: int
    width: int  # the targets of a batch: the extent of the pairing's axis
    length: int  # its sources
    is_strided: bool  # as in `Geometry`, for the operands that move both ways


class Geometry(NamedTuple):
    """The sizes and the memory order of a reduction, from which its strategy is chosen."""

    rows: int
    length: int  # of a row
    kept_extent: int  # the extent of the last kept axis
    reduced_extent: int  # and of the last reduced one
    is_strided: bool  # whether neighbouring rows lie closer in memory than a row's points do
    may_be_cut: bool = True  # into segments
    pairs: Pairs | None = None


class BoundReduction(NamedTuple):
    """A reduction kernel bound to one layout. `run` takes one launch argument per argument buffer slot."""

    run: Run
    segments: int = 1  # into which each row is split
    partition: Sequence[int] = (0, 0)  # the target's own two fields of `ReductionSizes`


ReductionKernel = Callable[[ArgumentPacker, Geometry], BoundReduction]


class Target(Protocol):
    """The CPU, or one GPU."""

    def __hash__(self) -> int: ...

    def scratch(self, nbytes: int, queue: Queue) -> tuple[object, int]:
        """Allocate scratch memory as (owner, address). The owner may be dropped once kernels are queued."""

    def arrange(
        self, program: Program, dtype: np.dtype[Any], layout: Layout, itemsizes: Sequence[int]
    ) -> Layout:
        """Order the axes of an elementwise kernel, which come in the order of its first result."""

    def compile(self, hashed: HashedProgram, signature: Signature) -> Kernel:
        """Compile an elementwise kernel, which stays loaded while it or a `Run` of it is referenced."""

    def interpret(
        self, hashed: HashedProgram, signature: Signature, successor: Successor[Kernel] | None = None
    ) -> Kernel | None:
        """Make an interpreted kernel with the compiled one's bits. None if the interpreter cannot run it."""

    def tier_costs(self, program: Program, signature: Signature) -> TierCosts:
        """Estimate what compiling a program and interpreting it would cost."""

    def strategy(self, job: ReductionJob, geometry: Geometry) -> tuple[ReductionStrategy, bool]:
        """Choose a reduction's strategy, and say whether its kernel wants the kept axes last."""

    def gains_from_fusing(
        self, job: ReductionJob, geometry: Geometry, signature: Signature, calls: int
    ) -> bool:
        """Whether a reduction, which has `signature` alone, should join so many calls as `job.fused`."""

    def compile_reduction(self, job: ReductionJob, digest: str, signature: Signature) -> ReductionKernel:
        """Compile a reduction's kernel. `digest` and `signature` are those of the job without `fused`."""

    def interpret_reduction(
        self, job: ReductionJob, signature: Signature, successor: Successor[ReductionKernel] | None = None
    ) -> ReductionKernel | None:
        """Prepare a reduction for the interpreter, or return None if that lacks something.

        On the CPU it gives the compiled kernel's bits. A GPU takes only a job that `has_many_formulas`.
        """
