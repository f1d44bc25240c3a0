"""Reads the assignments that a callable `cse` returns."""

from typing import Any

import sympy as sp

from alkajit.errors import ArgumentTypeError
from .outputs import Output, as_expression
from .sympy_dag import VARIABLES, Structure, renamed


def run_cse(cse: Any, expr: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Return `cse(expr)` as (assignments, reduced expressions), or ([], expr) if `cse` is not callable."""
    if not callable(cse):
        return [], expr
    returned = cse(expr)
    try:
        assignments, reduced = returned
        pairs = [(symbol, value) for symbol, value in assignments]
    except (TypeError, ValueError):
        pairs = [(None, None)]
    if not all(isinstance(symbol, VARIABLES) for symbol, _ in pairs):
        raise ArgumentTypeError(
            "cse did not return assignments to symbols and the reduced expressions",
            "Return ([(symbol, expression), ...], reduced), as sympy.cse does.",
        )
    return pairs, reduced


def define(structure: Structure, assignments: list[tuple[Any, Any]], outputs: list[Output]) -> list[Output]:
    """Record the assignments in `structure`, renaming reassigned symbols, and return the renamed outputs."""
    # They are substitutions, not values: `sympy.cse` lifts terms that hold an index out of their Sum.
    names: dict[sp.Basic, sp.Basic] = {}
    for symbol, value in assignments:
        if value is None:  # it only frees the variable
            continue
        value = renamed(as_expression(value), names)
        structure[value]
        if structure.knows(symbol):  # earlier expressions keep its earlier meaning
            fresh = sp.Dummy(symbol.name)
            label = f"_{fresh.dummy_index}"
            names[symbol] = fresh if symbol.is_Symbol else sp.MatrixSymbol(label, *symbol.shape)
        structure.definitions[names.get(symbol, symbol)] = value
    return [Output([renamed(entry, names) for entry in entries], shape) for entries, shape in outputs]
