"""The variables to differentiate by, and which of them each program input and table look-up reads."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from alkajit.autodiff.partials import EdgePartial
from alkajit.errors import UnsupportedError
from alkajit.ir import Kind, Term
from alkajit.ir.indices import index_as_real
from alkajit.ir.routine import Source
from alkajit.support import lazy
from .lowering.inputs import Inputs

if TYPE_CHECKING:
    from alkajit.autodiff import linearization
else:
    linearization = lazy.module("alkajit.autodiff.linearization")

Entry = tuple[int, ...]  # of a table. Negative indices count from the end.


class Variables:
    """Numbers the variables to differentiate by: -1, -3, ..., and their imaginary parts -2, -4, ..."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._numbers = itertools.count(-1, -2)
        self._fixed: dict[int, dict[Entry, int]] = {}  # by argument
        self._literal: set[int] = set()
        self._signs: dict[int, set[tuple[bool, ...]]] = {}  # by argument: which indices count from the end

    def fixed(self, argument: int, entry: Entry, is_literal: bool = False) -> int:
        """Add a scalar argument, or a table entry at constant indices, as a variable; return its number."""
        if is_literal:
            self._literal.add(argument)  # its indices match only as written: -1 is not n - 1
        elif entry:
            self._inputs.use_entry(argument, entry)
        entry = self._normalized(argument, entry)
        self._signs.setdefault(argument, set()).add(_from_end(entry))
        return self._fixed.setdefault(argument, {}).setdefault(entry, next(self._numbers))

    def linearize(self, outputs: Sequence[Term]) -> "linearization.Linearization":
        """Prepare to differentiate the outputs by these variables."""
        sources = list(self._inputs.numbers)
        varied = {number for number, source in enumerate(sources) if source.argument in self._fixed}

        def edges_of_read(term: Term) -> list[EdgePartial]:
            table, *indices = term.operands or [term]
            return self._edges(term, sources[table.node.number], list(map(index_as_real, indices)))

        return linearization.Linearization(outputs, varied, edges_of_read)

    def _normalized(self, argument: int, entry: Sequence[int | None]) -> Entry:
        """Make negative indices count from the start where the extent is known, and run-time indices 0."""
        extents = () if argument in self._literal else self._inputs.tables.get(argument) or ()
        return tuple(
            index + (extent or 0) if index is not None and index < 0 else index or 0
            for index, extent in zip(entry, [*extents, *[None] * len(entry)], strict=False)
        )

    def _edges(self, read: Term, source: Source, looked_up: list[Term]) -> list[EdgePartial]:
        argument, entry = source.argument, source.entry or (None,) * len(looked_up)
        normal, rest = self._normalized(argument, entry), iter(looked_up)
        indices = [read.lift(at) if entry[axis] is not None else next(rest) for axis, at in enumerate(normal)]

        def edge(number: int, wanted: Entry) -> EdgePartial:
            tests = (index.equals(at) for index, at in zip(indices, wanted, strict=True))
            where = functools.reduce(operator.and_, tests, read.lift(1, Kind.BOOL))
            return EdgePartial(number - source.imaginary, None, where)

        variables = self._fixed[argument]
        if argument not in self._literal and self._signs[argument] != {_from_end(normal)}:
            name = self._inputs.arguments.names[argument]
            raise UnsupportedError(
                f"{name} is indexed from both ends, and its length is unknown",
                "Give it a shape, and differentiate by all of it.",
            )
        if looked_up:
            return [edge(number, wanted) for wanted, number in variables.items()]
        return [EdgePartial(variables[normal] - source.imaginary)] if normal in variables else []


def _from_end(entry: Entry) -> tuple[bool, ...]:
    return tuple([index < 0 for index in entry])
