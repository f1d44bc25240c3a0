"""Routines: a program, with the mapping from a call's arguments to inputs, and from outputs to arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

from .constants import Constant
from .program import Program

NO_PROGRAM = Program((), (), 0, frozenset())
# Zeroing a whole array is a further launch, and writes its nonzeros twice.
_MIN_ZEROS, _MIN_ZEROS_PER_NONZERO = 1024, 7


class Source(NamedTuple):
    """Where a program's input comes from: the argument, the table entry, and the real or imaginary part."""

    argument: int
    # Fixed indices into a table. Negative ones count from the end, and None leaves an axis to a look-up.
    entry: tuple[int | None, ...] = ()
    imaginary: bool = False


class Element(Enum):
    """The type of a result's entries."""

    REAL = "real"
    COMPLEX = "complex"  # two outputs: the real part, and the imaginary
    BOOL = "bool"
    DOUBLE = "double"  # float64 in a float32 kernel. Only hoisted values are stored so.

    __hash__ = object.__hash__  # Enum's own is Python code, and a function may have thousands of results


class Result(NamedTuple):
    """A result array, filled by consecutive outputs. `shape` comes before the batch axes."""

    element: Element = Element.REAL
    shape: tuple[int, ...] = ()
    # If given, only these entries have outputs, counted in C order. The array is zeroed before the kernel.
    nonzeros: tuple[int, ...] | None = None
    # If given, this argument's indexed axes come first. Each entry is the output plus its `Scatter` terms.
    table: int | None = None

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    @property
    def computed(self) -> Sequence[int]:
        """The entries that have outputs, in the order of those."""
        return range(self.entries) if self.nonzeros is None else self.nonzeros


def is_sparse(nonzeros: int, entries: int) -> bool:
    """Whether an array has so many zeros that its `Result` should list the `nonzeros`."""
    return entries - nonzeros >= max(_MIN_ZEROS, _MIN_ZEROS_PER_NONZERO * nonzeros)


class HostCheck(NamedTuple):
    """A bounds check that the host runs before a launch, on a table index or a loop's length or bound.

    `value` and `loops` refer to outputs of `Routine.host_program`, by index.
    """

    value: int
    loops: tuple[tuple[int, int], ...]  # the counter and the length of each loop around it, outermost first
    guarded: bool  # by a condition, so that it may never be used
    table: tuple[int, int] | None = None  # for an index: the argument and the axis
    counter: int | None = None  # for a length: the number of the loop's counter


class ComplexSource(NamedTuple):
    """The complex operations that a routine's program was lowered from."""

    rebuilt: Callable[[Any], Program]  # gives the program anew, with a `ComplexPass` before the transforms
    encoded: Callable[[], bytes]  # gives what decides that program, beside the routine's own and the pass


class Scatter(NamedTuple):
    """The terms that one nest of loops adds to a routine's gradients by whole tables.

    The entries of all those results are numbered in order, as bins. A complex entry takes two. The programs
    have the routine's inputs, and then the tables' extents, a counter for each loop, and the stages' outputs.
    """

    trip_counts: tuple[Program, ...]  # for each loop, outermost first
    stages: tuple[Program, ...]  # for each loop, the costly values that its counter does not affect
    terms: Program  # its outputs are the terms' bins, or -1 for none, and then their values


class Routine(NamedTuple):
    """A program and its calling convention."""

    program: Program  # without custom derivatives
    sources: tuple[Source, ...]  # by input
    results: tuple[Result, ...]
    # By argument, the extents that its indexed axes must have (None for any). Its other axes are batch
    # axes. A table that is never indexed has None, and no batch axes.
    tables: Mapping[int, tuple[int | None, ...] | None] = MappingProxyType({})
    guarded_entries: frozenset[Source] = frozenset()  # read only under a condition
    host_checks: tuple[HostCheck, ...] = ()
    host_program: Program = NO_PROGRAM
    has_derivatives: bool = False
    differentiable: Program | None = None  # on request: `program` with its custom derivatives
    complex_source: ComplexSource | None = None  # if there is much complex arithmetic
    scatters: tuple[Scatter, ...] = ()
    # If it has gradients by whole tables: the routine with an output for each entry, given the extents of
    # each argument's indexed axes. That compares each look-up with each entry, and has no scatters.
    by_entries: Callable[[Sequence[tuple[int, ...]]], "Routine"] | None = None

    @property
    def programs(self) -> list[Program]:
        """Its program, and those of its scatters."""
        return [
            self.program,
            *(part for trips, stages, terms in self.scatters for part in (*trips, *stages, terms)),
        ]

    @property
    def has_table_results(self) -> bool:
        return any(result.table is not None for result in self.results)

    @property
    def omits_zeros(self) -> bool:
        """Whether some result has entries without outputs."""
        return any(result.nonzeros is not None for result in self.results)

    def without_zeros(self) -> "Routine":
        """The routine whose sparse results have no outputs for the entries that are the constant 0."""
        program, zero = self.program, Constant.of(0)
        if len(program.outputs) < _MIN_ZEROS or self.complex_source:  # which would give all outputs again
            return self
        zeros = {position for position, node in enumerate(program.nodes) if node.constant == zero}
        results, outputs, start = [], list[int](), 0
        for result in self.results:
            parts = 2 if result.element is Element.COMPLEX else 1
            own = program.outputs[start : (start := start + parts * len(result.computed))]
            kept = sorted({number // parts for number, position in enumerate(own) if position not in zeros})
            if is_sparse(len(kept), result.entries):
                result = result._replace(nonzeros=tuple(map(result.computed.__getitem__, kept)))
                own = tuple([own[parts * number + part] for number in kept for part in range(parts)])
            results.append(result)
            outputs += own
        if len(outputs) == len(program.outputs):
            return self
        return self._replace(program=program.with_nodes(program.nodes, outputs), results=tuple(results))

    @classmethod
    def plain(cls, program: Program) -> "Routine":
        """The routine with a real argument for each input, and a real array for each output."""
        sources, results = tuple(map(Source, range(program.n_inputs))), (Result(),) * len(program.outputs)
        return cls(program.without_derivatives(), sources, results)
