"""Matches expressions to arguments, and allocates the program's inputs for them."""

import copy
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import sympy as sp

from alkajit.errors import ArgumentValueError, ShapeError, UnboundSymbolError, UnsupportedError
from alkajit.frontend.functions.complex_numbers import Complex, Number
from alkajit.frontend.reading.arguments import Arguments
from alkajit.frontend.reading.sympy_dag import ArraySymbol, Structure
from alkajit.ir import Builder, Kind, Op, Term
from alkajit.ir.analysis.ranges import ANY, Range
from alkajit.ir.routine import Source

Extents = tuple[int | None, ...]
_NAMED = (sp.Symbol, sp.MatrixSymbol, sp.IndexedBase, ArraySymbol)


class Inputs:
    """Allocates the program's inputs: one per argument, then table entries and imaginary parts as used."""

    def __init__(
        self, builder: Builder, arguments: Arguments, structure: Structure, complex_arguments: Collection[int]
    ) -> None:
        self.builder = builder
        self.arguments = arguments
        self._structure = structure
        self.complex_arguments = complex_arguments
        symbols = arguments.symbols
        self.types = frozenset(map(type, symbols))
        self.numbers = {Source(argument): argument for argument in range(len(symbols))}
        self.promises: dict[int, Range] = {}  # by input
        self.required_entries: set[Source] = set()
        self.tables: dict[int, Extents | None] = {}
        self._by_name: dict[str, int] = {}
        for argument, symbol in enumerate(symbols) if self.types != {sp.Symbol} else ():
            if isinstance(symbol, str):
                self._by_name[symbol] = argument
            elif isinstance(symbol, (sp.MatrixSymbol, ArraySymbol)):
                self.tables[argument] = declared_extents(symbol)
            elif isinstance(symbol, (sp.IndexedBase, sp.DeferredVector)):
                self.tables[argument] = None
        self._by_id = dict(zip(map(id, symbols), itertools.count()))
        self._by_identity: dict[int, int] = {}  # filled at the first expression that is not in `_by_id`
        self._named: dict[str, sp.Basic] = {}
        self._ranks: dict[int, int] = {}
        self._count = len(symbols)

    def copy_for(self, builder: Builder) -> "Inputs":
        """The same inputs in another builder. What either then allocates is unknown to the other."""
        other = copy.copy(self)
        vars(other).update(
            {name: part.copy() for name, part in vars(self).items() if type(part) in (dict, set)}
        )
        other.builder = builder
        return other

    @property
    def looked_up(self) -> set[int]:
        """The tables that are read at indices which are computed at run time."""
        nodes, sources = self.builder.nodes, list(self.numbers)
        return {
            sources[node.number].argument for node in nodes if node.op is Op.INPUT and node.kind is Kind.TABLE
        }

    def find(self, expr: sp.Basic) -> int | None:
        """Return the number of the argument that the expression is, or None."""
        if (argument := self._by_id.get(id(expr))) is not None:
            return argument
        structure, symbols = self._structure, self.arguments.symbols
        if not self._by_identity:
            self._by_identity = {structure[symbol].identity: number for number, symbol in enumerate(symbols)}
        argument = self._by_identity.get(structure[expr].identity)
        if argument is None and isinstance(expr, sp.IndexedBase):
            return self.find(expr.label)  # as `free_symbols` gives it
        if argument is None and isinstance(expr, _NAMED) and (name := str(expr.name)) in self._by_name:
            if self._named.setdefault(name, expr) != expr:
                raise ArgumentValueError(
                    f"the argument {name!r} is the name of two different symbols",
                    "List the symbols themselves.",
                )
            return self._by_name[name]
        return argument

    def require(self, expr: sp.Basic) -> int:
        if (argument := self.find(expr)) is not None:
            return argument
        remedy = "Add it to the arguments, or substitute a value for it."
        if str(expr.name) in self.arguments.names:
            remedy = "An argument has that name, but is another symbol: give both the same assumptions."
        raise UnboundSymbolError(f"the symbol {expr.name} is not among the arguments", remedy)

    def number(self, argument: int) -> Number:
        """Read an argument as a scalar."""
        if self._ranks.setdefault(argument, 0) or self.tables:
            self.use(argument, ())
        symbol = self.arguments.symbols[argument]
        if getattr(symbol, "is_commutative", None) is False:
            raise UnsupportedError(
                f"{self.arguments.names[argument]} is not commutative, so it is not a number",
                "Use a commutative symbol, or a MatrixSymbol.",
            )
        if argument in self.complex_arguments:
            return self._read(argument, (), Kind.REAL)
        self.promises[argument] = _assumed_range(symbol)
        return Term(self.builder, self.builder.input(argument))

    def entry(self, argument: int, indices: tuple[int | None, ...], required: bool) -> Number:
        """Read a table's entry at constant indices, or its slice along the axes whose index is None."""
        if all(index is None for index in indices):
            return self._read(argument, (), Kind.TABLE)
        if required:
            self.required_entries.update(Source(argument, indices, imaginary) for imaginary in (False, True))
        return self._read(argument, indices, Kind.TABLE if None in indices else Kind.REAL)

    def use(self, argument: int, extents: Extents) -> None:
        """Record the extents of the argument's indexed axes, whose number must be the same at every use."""
        if self._ranks.setdefault(argument, len(extents)) != len(extents):
            raise ShapeError(
                f"{self.arguments.names[argument]} is used with {self._ranks[argument]} indices, "
                f"and with {len(extents)}",
                "Index it the same way everywhere, or pass it as two arguments.",
            )
        if extents or argument in self.tables:
            self.tables[argument] = extents

    def use_entry(self, argument: int, entry: tuple[int, ...]) -> None:
        """Record a use of one entry, checking its number of indices."""
        extents = self.tables.get(argument) or ()
        self.use(argument, extents if len(extents) == len(entry) else (None,) * len(entry))

    def add_argument(self, shape: tuple[int, ...] = ()) -> list[Number]:
        """Append an argument that the expression does not have, and return its entries in C order."""
        argument, self._count = self._count, self._count + 1
        if shape:
            self.tables[argument] = shape
        return [self._read(argument, entry, Kind.REAL) for entry in np.ndindex(shape)]

    def add_shadow(self, like: int) -> int:
        """Append an argument that is indexed as the argument `like` is, and return its number."""
        argument, self._count = self._count, self._count + 1
        if like in self.tables:
            self.tables[argument] = self.tables[like]
        return argument

    def read_like(self, read: Term, source: Source) -> Term:
        """Read from `source` as an INPUT or a LOOKUP reads from its own, at the same indices."""
        origin, *indices = read.operands or [read]
        parts = Complex.of(self._read(source.argument, source.entry, origin.node.kind))
        part = parts.im if source.imaginary else parts.re
        return part.structure(Op.LOOKUP, *indices) if indices and part.constant is None else part

    def _read(self, argument: int, entry: tuple[int | None, ...], kind: Kind) -> Number:
        real = self._input(Source(argument, entry), kind)
        if argument in self.complex_arguments:
            return Complex(real, self._input(Source(argument, entry, imaginary=True), kind))
        if argument < len(self.arguments.symbols):
            self.promises[real.node.number] = _assumed_range(self.arguments.symbols[argument])
        return real

    def _input(self, source: Source, kind: Kind) -> Term:
        return Term(
            self.builder, self.builder.input(self.numbers.setdefault(source, len(self.numbers)), kind)
        )


def declared_extents(symbol: sp.Basic) -> Extents:
    """Return a symbol's declared shape, with None for each extent that is not a fixed integer."""
    return tuple(int(extent) if sp.S(extent).is_Integer else None for extent in symbol.shape)


def _assumed_range(symbol: Any) -> Range:
    if type(symbol) is sp.Symbol:  # it was made with all that follows, but SymPy would search for the rest
        if not (facts := symbol.assumptions0).get("real"):
            return ANY
    elif isinstance(symbol, str) or symbol.is_Matrix:
        return ANY
    else:
        facts = {name: getattr(symbol, f"is_{name}") for name in ("nonnegative", "nonpositive", "integer")}
    low, high = (0 if facts.get("nonnegative") else ANY.low), (0 if facts.get("nonpositive") else ANY.high)
    return Range(low, high, bool(facts.get("integer")))
