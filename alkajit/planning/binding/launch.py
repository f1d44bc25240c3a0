"""Binds one kernel to one layout."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Generic, TypeVar

from alkajit.codegen.abi import ArgumentPacker
from alkajit.errors import OutOfMemoryError
from alkajit.ir.routine import Result
from alkajit.planning.hoisted import HoistedPrograms
from alkajit.planning.operands import Operand, reader
from alkajit.planning.signature import describe_elementwise
from alkajit.planning.tiers import TieredKernel
from alkajit.runtime.cache.programs import HashedProgram
from alkajit.runtime.layout import ResultStrides
from alkajit.runtime.queues import Queue
from alkajit.runtime.target import Kernel, LaunchArgs, Run, Target

K = TypeVar("K")


class Bound:
    """Kernels bound to a layout and ready to run. Keep this object, since its `run` may be replaced."""

    def __init__(self, run: Run) -> None:
        self.run = run


NO_WORK = Bound(lambda *_: None)


class Launch(Bound, Generic[K]):
    """A kernel that `bind` binds to one layout of so many points, in whichever tier suits each call."""

    def __init__(self, tiered: TieredKernel[K], bind: Callable[[K], Run], points: int) -> None:
        self._tiered, self._bind, self._points = tiered, bind, points
        self._interpreted: Run | None = None
        if (native := tiered.compiled_if_wanted()) is not None:
            self._settle(native)

    def run(self, args: LaunchArgs, queue: Queue, trip_count: float = 1, /) -> None:
        points = max(self._points, self._tiered.min_points)
        with contextlib.suppress(OutOfMemoryError):  # a tape and its registers need memory, unlike a kernel
            if (kernel := self._tiered.choose(points * trip_count)) is not self._tiered.native:
                run = self._interpreted = self._interpreted or self._bind(kernel)
                run(args, queue, trip_count)
                return
        self._settle(self._tiered.compile())(args, queue, trip_count)

    def _settle(self, native: K) -> Run:
        """Replace the method `run`, so that later calls go straight to the compiled kernel."""
        vars(self)["run"] = run = self._bind(native)
        self._interpreted = None
        return run


class Elementwise(Launch[Kernel]):
    """The launch of an elementwise kernel. `results` numbers the launch arguments that it writes to."""

    def __init__(
        self, tiered: TieredKernel[Kernel], packer: ArgumentPacker, operands: list[Operand], results: range
    ) -> None:
        self.tiered, self.packer, self.operands, self.results = tiered, packer, operands, results
        points = math.prod(packer.extents)
        super().__init__(tiered, functools.partial(_bind, packer, operands, results, points), points)

    def resized(self, points: int) -> "Elementwise":
        """The launch of the same kernel, which must have one axis, on another number of points."""
        return Elementwise(self.tiered, self.packer.with_points(points), self.operands, self.results)


def bind_elementwise(
    target: Target,
    programs: HoistedPrograms,
    hashed: HashedProgram,
    results: tuple[Result, ...],
    shape: tuple[int, ...],
    first_result: int,
    strides: ResultStrides = (),
) -> Bound:
    """Bind an elementwise kernel to a shape. The result addresses start at `args[first_result]`."""
    if 0 in shape or not any(result.computed for result in results):
        return NO_WORK
    operands = programs.operands_of(hashed)
    arrange = functools.partial(target.arrange, hashed.program, programs.dtype)
    signature, packer = describe_elementwise(operands, shape, results, programs.dtype, arrange, strides)
    tiered = programs.specialization.kernel(target, hashed, signature._replace(is_one_point=not shape))
    return Elementwise(tiered, packer, operands, range(first_result, first_result + len(results)))


def _bind(
    packer: ArgumentPacker, operands: list[Operand], results: range, points: int, kernel: Kernel
) -> Run:
    if len(sources := [one.arg_index for one in operands if not one.adjust]) == len(operands):
        return kernel(packer, [*sources, *results], points)
    run, read = kernel(packer, range(len(packer.slots)), points), reader(operands)
    addresses = slice(results.start, results.stop)

    def run_adjusted(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
        run(read(args) + args[addresses], queue, trip_count)

    return run_adjusted
