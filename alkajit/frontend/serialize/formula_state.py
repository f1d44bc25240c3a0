"""Converts a `Formula` to plain data and back, as docs/pickling.md specifies. No released form may change."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp
from sympy.matrices.expressions.applyfunc import ElementwiseApplyFunction

from alkajit.errors import AlkajitError
from alkajit.frontend.formula import Formula
from alkajit.frontend.reading.arguments import Group
from alkajit.frontend.reading.custom_functions import DEFINABLE, ResolvedFunctions, overload
from alkajit.frontend.reading.outputs import Output
from alkajit.frontend.reading.sympy_dag import is_small
from .node_table import TableWriter, plain_text, read_table

# Each copy of one of these, or of a call to a custom function, gets loops of its own in the program.
_BINDERS = (sp.Subs, sp.FunctionMatrix, ElementwiseApplyFunction)


def state_of(formula: Formula) -> dict[str, Any]:
    """Convert a formula to a dict of plain data, whose expressions are all rows of one shared node table."""
    has_definition: dict[tuple[int, int], bool] = {}  # by overload
    unwritten: list[tuple[sp.Basic, sp.Lambda]] = []  # calls, with their definitions

    def is_defined(expr: sp.Basic) -> bool:
        if not isinstance(expr, DEFINABLE):
            return False
        if (key := overload(expr)) not in has_definition:
            has_definition[key] = False
            # If lambdify did not raise this, the call is an argument or is never reached.
            with contextlib.suppress(AlkajitError):
                if (definition := formula.custom.lookup(expr)) is not None:
                    has_definition[key] = True
                    unwritten.append((expr, definition))
        return has_definition[key]

    table = TableWriter(lambda expr: isinstance(expr, _BINDERS) or is_defined(expr))

    def argument(item: Group | int) -> tuple[Any, ...]:
        if isinstance(item, Group):
            return "group", list(map(argument, item.items)), None if item.rows is None else int(item.rows)
        symbol, name = formula.arguments.symbols[item], formula.arguments.names[item]
        return "argument", plain_text(name), None if isinstance(symbol, str) else table.add(symbol)

    def result(item: Any) -> tuple[Any, ...]:
        if isinstance(item, Output):
            rows = list(map(table.add, item.entries))
            return ("expression", rows[0]) if item.shape is None else ("entries", rows, list(item.shape))
        if isinstance(item, dict):
            return "dict", [(_stored_key(key), result(value)) for key, value in item.items()]
        members = list(map(result, item))
        if type(item) in (list, tuple):
            return "list" if type(item) is list else "tuple", members
        return "named tuple", members, type(item)

    def definitions() -> list[tuple[int, int, int]]:
        found: dict[tuple[int, int], int] = {}
        # Lowering makes some calls of its own, such as the exp in a DFT.
        unseen = list(formula.custom.inlined.values())
        while unwritten or unseen:
            if unwritten:
                call, definition = unwritten.pop()
                found[table.add(type(call)), len(call.args)] = table.add(definition)
            else:
                is_defined(unseen.pop())
        return [(*key, row) for key, row in found.items()]

    return {
        "arguments": list(map(argument, formula.arguments.parameters)),
        "assignments": [tuple(map(table.add, pair)) for pair in formula.assignments.items()],
        "result": result(formula.arrange(formula.outputs)),
        "definitions": definitions(),
        "rows": table.rows,
    }


def _stored_key(key: Any) -> tuple[Any, ...]:
    """Serialise a key of a dict of outputs: as a node table if that loads back equal, else as the object."""
    if isinstance(key, sp.Basic) and is_small(key):
        table = TableWriter()
        if _read_key(stored := ("expression", table.add(key), table.rows)) in {key}:
            return stored
    return "object", plain_text(key) if type(key) is str else key


def _read_key(stored: Sequence[Any]) -> Any:
    match stored:
        case "expression", row, rows:
            return read_table(rows)[row]
        case "object", key:
            return key
    raise ValueError("a key has an unknown form")


def read_formula(state: Mapping[str, Any]) -> Formula:
    items = read_table(state["rows"])
    symbols: list[Any] = []
    names: list[str] = []

    def item(row: int) -> Any:
        if row not in items:
            raise ValueError(f"there is no row {row!r}")
        return items[row]

    def argument(stored: Sequence[Any]) -> Group | int:
        match stored:
            case "group", members, (int() | None) as rows:
                return Group(list(map(argument, members)), rows)
            case "argument", str(name), row:
                symbols.append(name if row is None else item(row))
                names.append(name)
                return len(names) - 1
        raise ValueError("an argument has an unknown form")

    def result(stored: Sequence[Any]) -> Any:
        match stored:
            case "expression", row:
                return item(row)
            case "entries", rows, shape:
                return np.fromiter(map(item, rows), object).reshape(shape)
            case "list", members:
                return list(map(result, members))
            case "tuple", members:
                return tuple(map(result, members))
            case "named tuple", members, kind:
                return kind._make(map(result, members))
            case "dict", pairs:
                return {_read_key(key): result(value) for key, value in pairs}
        raise ValueError("a result has an unknown form")

    parameters = list(map(argument, state["arguments"]))
    assignments = [(item(symbol), item(value)) for symbol, value in state["assignments"]]
    definitions = {(item(kind), arity): item(row) for kind, arity, row in state["definitions"]}
    custom = ResolvedFunctions(definitions)
    formula = Formula(symbols, result(state["result"]), custom, lambda expr: (assignments, expr))
    # The names are keywords, so they must not change with the way that SymPy prints.
    formula.arguments.names, formula.arguments.parameters = names, parameters
    return formula
