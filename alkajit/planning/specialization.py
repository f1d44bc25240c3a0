"""Compiles one function: its optimised programs and its kernels, each made once.

Nothing here depends on a call's shapes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from alkajit.codegen.abi import Signature
from alkajit.codegen.reduction import DistinctOutputs, ReductionJob
from alkajit.ir import Program
from alkajit.ir.routine import Result, Routine, Source
from alkajit.optimize import OptimizeOptions, Search
from alkajit.runtime.cache import get_or_create
from alkajit.runtime.cache.programs import HashedProgram, optimized
from alkajit.runtime.cpu.kernel import CpuKernel
from alkajit.runtime.target import Kernel, ReductionKernel, Target
from alkajit.support import collector
from alkajit.support.attributes import cached_property
from .tiers import TieredKernel, tiered, tiered_reduction, tiered_scalar

T = TypeVar("T")


class Specialization:
    """A function lowered for one choice of which arguments are complex, with its programs and kernels.

    It holds its programs and kernels itself, since the caches may evict them.
    """

    def __init__(self, routine: Routine, math: str, search: Search) -> None:
        self.routine = routine = routine.without_zeros()
        self.math = math
        self.written = HashedProgram(routine.program)
        self._search = search
        self._memo: dict[object, Any] = {}

    @cached_property
    def distinct(self) -> DistinctOutputs:
        """The deduplicated outputs to reduce. Found before optimising, they are the same in every kernel."""
        return DistinctOutputs.of(self.routine.program, self.routine.results)

    def optimized(self, options: OptimizeOptions) -> HashedProgram:
        return self._remembered(options, optimized, self.written, options, self._search, self.routine)

    def derived(self, function: Callable[..., T], hashed: HashedProgram, *rest: Any) -> T:
        """Memoise `function(hashed.program, *rest)`: an analysis or pass that most call shapes can share."""
        return self._remembered((function, hashed, *rest), function, hashed.program, *rest)

    def part(self, program: Program, results: tuple[Result, ...], arguments: int) -> "Specialization":
        """The function of a `Scatter`'s program. Its further inputs follow so many arguments."""

        def create() -> Specialization:
            further = range(arguments, arguments + program.n_inputs - len(self.routine.sources))
            sources = (*self.routine.sources, *map(Source, further))
            own = self.routine._replace(program=program, sources=sources, results=results)
            own = own._replace(complex_source=None, scatters=(), by_entries=None)
            return Specialization(own, self.math, self._search)

        return self._remembered((program, results), create)

    def by_entries(self, extents: tuple[tuple[int, ...], ...]) -> "Specialization":
        """The function of `Routine.by_entries`."""
        lower = self.routine.by_entries
        assert lower
        return self._remembered(extents, lambda: Specialization(lower(extents), self.math, self._search))

    def kernel(self, target: Target, hashed: HashedProgram, signature: Signature) -> TieredKernel[Kernel]:
        return self._remembered((target, hashed, signature), tiered, target, hashed, signature)

    def reduction_kernel(
        self, target: Target, job: ReductionJob, hashed: HashedProgram, signature: Signature
    ) -> TieredKernel[ReductionKernel]:
        key = target, hashed, signature
        return self._memoized(key, lambda: tiered_reduction(target, job, hashed, signature))

    @collector.pausing
    def formulas_kernel(
        self, target: Target, job: ReductionJob, hashed: HashedProgram, signature: Signature
    ) -> ReductionKernel | None:
        """The one tier of a GPU's reduction of many formulas. None if the interpreter lacks something."""
        key = "formulas", target, hashed, signature
        return self._memoized(key, lambda: target.interpret_reduction(job, signature))

    def merge_kernel(self, target: Target, job: ReductionJob, signature: Signature) -> ReductionKernel:
        """The kernel that merges a reduction's segments. It does not depend on the program."""

        def create() -> ReductionKernel:
            interpreted = target.interpret_reduction(job, signature) if job.has_many_formulas else None
            return interpreted or target.compile_reduction(job, "", signature)

        return self._memoized((target, job.has_many_formulas, signature), create)

    def scalar_kernel(self, hashed: HashedProgram) -> TieredKernel[CpuKernel]:
        """A CPU kernel for one point in float64."""
        return self._remembered(("scalar", hashed), tiered_scalar, hashed)

    def _remembered(self, key: object, create: Callable[..., T], *arguments: Any) -> T:
        """Memoise what is quick or has its own lock. Racing threads may each make it; all get the first."""
        if (value := self._memo.get(key, self)) is self:
            value = self._memo.setdefault(key, create(*arguments))
        return value  # type: ignore[no-any-return]

    def _memoized(self, key: object, create: Callable[[], T]) -> T:
        value: T = get_or_create(self._memo, key, create)
        return value


Specializer = Callable[[frozenset[int]], Specialization]  # takes the numbers of the complex arguments


def specializer(lower: Callable[[frozenset[int]], Routine], math: str, search: Search) -> Specializer:
    """Memoise a function's specialisations. Threads that race may each lower it, but get one result."""
    known: dict[frozenset[int], Specialization] = {}
    return lambda key: known.get(key) or known.setdefault(key, Specialization(lower(key), math, search))
