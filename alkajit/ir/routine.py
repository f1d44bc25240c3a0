"""Routines: a program, with the mapping from a call's arguments to inputs, and from outputs to arrays."""

import math
from collections.abc import Callable, Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

from .program import Program

NO_PROGRAM = Program((), (), 0, frozenset())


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

    @property
    def entries(self) -> int:
        return math.prod(self.shape)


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

    @classmethod
    def plain(cls, program: Program) -> "Routine":
        """The routine with a real argument for each input, and a real array for each output."""
        sources, results = tuple(map(Source, range(program.n_inputs))), (Result(),) * len(program.outputs)
        return cls(program.without_derivatives(), sources, results)
