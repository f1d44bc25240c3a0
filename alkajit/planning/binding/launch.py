"""Binds one kernel to one layout."""

import functools
import math
from collections.abc import Callable
from typing import Generic, TypeVar

from alkajit.ir.routine import Result
from alkajit.planning.hoisted import HoistedPrograms
from alkajit.planning.operands import reader
from alkajit.planning.signature import describe_elementwise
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
    """One kernel, bound to one layout by `bind`."""

    def __init__(self, kernel: K, bind: Callable[[K], Run]) -> None:
        super().__init__(bind(kernel))
        self._bind = bind

    def swap(self, kernel: K) -> None:
        """Make all later calls, on fast paths too, run another kernel of the same signature."""
        self.run = self._bind(kernel)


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
    points, operands = math.prod(shape), programs.operands_of(hashed)
    if not points or not any(result.entries for result in results):
        return NO_WORK
    arrange = functools.partial(target.arrange, hashed.program, programs.dtype)
    signature, packer = describe_elementwise(operands, shape, results, programs.dtype, arrange, strides)
    end = first_result + len(results)

    def bind(kernel: Kernel) -> Run:
        if not any(operand.adjust for operand in operands):
            return kernel(packer, [*(one.arg_index for one in operands), *range(first_result, end)], points)
        run, read = kernel(packer, range(len(packer.slots)), points), reader(operands)

        def run_adjusted(args: LaunchArgs, queue: Queue, trip_count: float = 1) -> None:
            run(read(args) + args[first_result:end], queue, trip_count)

        return run_adjusted

    return Launch(programs.specialization.kernel(target, hashed, signature), bind)
