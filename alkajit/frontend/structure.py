"""Compares expressions and finds their symbols, as SymPy would, but without walking a graph as a tree."""

from typing import Any, NamedTuple

import sympy as sp

LOOPS = (sp.Sum, sp.Product)
VARIABLES = (sp.Symbol, sp.MatrixSymbol)


class Summary(NamedTuple):
    identity: int  # the same for equal expressions
    free: int  # a bit for each symbol that the value may depend on


class Structure:
    def __init__(self) -> None:
        self.definitions: dict[sp.Basic, sp.Basic] = {}  # symbols that stand for expressions
        self._summaries: dict[int, Summary] = {}  # by id()
        self._kept: list[Any] = []  # so that no id() is used again
        self._identities: dict[object, int] = {}
        self._bits: dict[sp.Basic, int] = {}

    def bit(self, symbol: sp.Basic) -> int:
        return 1 << self._bits.setdefault(symbol, len(self._bits))

    def knows(self, symbol: sp.Basic) -> bool:
        return symbol in self._bits or symbol in self.definitions

    def resolved(self, expr: Any) -> Any:
        """What a defined symbol or an `Idx` stands for. Anything else is itself."""
        while True:
            if isinstance(expr, sp.Idx):
                expr = expr.label
            elif isinstance(expr, VARIABLES) and expr in self.definitions:
                expr = self.definitions[expr]
            else:
                return expr

    def __getitem__(self, root: Any) -> Summary:
        known, pending = self._summaries, [root]
        while pending:
            expr = pending.pop()
            if id(expr) in known:
                continue
            meaning = self.resolved(expr)
            parts = [meaning] if meaning is not expr else _parts(expr)
            if missing := [part for part in parts if id(part) not in known]:
                pending += [expr, *missing]
                continue
            self._kept.append(expr)
            known[id(expr)] = known[id(meaning)] if meaning is not expr else self._summarise(expr, parts)
        return known[id(root)]

    def _summarise(self, expr: Any, parts: list[Any]) -> Summary:
        known = self._summaries
        key = (type(expr), *(known[id(part)].identity for part in parts)) if parts else (type(expr), expr)
        free = self.bit(expr) if isinstance(expr, VARIABLES) else 0
        for part in parts:
            free |= known[id(part)].free
        if isinstance(expr, LOOPS):
            free = known[id(parts[0])].free
            for variable, *bounds in parts[1:]:
                free &= ~known[id(variable)].free
                for bound in bounds:
                    free |= known[id(bound)].free
        return Summary(self._identities.setdefault(key, len(self._identities)), free)


def _parts(expr: Any) -> list[Any]:
    # `_args`, since the public property may make new objects each time.
    return [] if isinstance(expr, VARIABLES) else list(getattr(expr, "_args", ()))
