"""What users define beside the expression: their own functions, and a list of assignments."""

import math
import numbers
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import sympy as sp
from sympy.printing.printer import Printer

from ..errors import ArgumentTypeError, UnsupportedError
from .outputs import Output, as_expression
from .structure import VARIABLES, Structure

# Those that `sympy.lambdify` knows by name and that mean plain numbers.
_NUMERIC_LIBRARIES = "math cmath mpmath numpy scipy numexpr sympy cupy jax torch tensorflow"
_NAMED_CONSTANTS = (sp.NumberSymbol, type(sp.I))


class CustomFunctions:
    """Whatever would change a function's meaning for `sympy.lambdify` is either honoured or refused."""

    def __init__(self, modules: Any = None, printer: Any = None, use_imps: bool = True) -> None:
        self._use_imps = use_imps
        self._by_name: dict[str, Any] = dict(_overridden_by(printer))
        for module in reversed(modules if isinstance(modules, list | tuple) else [modules]):
            name = module.__name__.partition(".")[0] if isinstance(module, ModuleType) else module
            if isinstance(module, Mapping):
                self._by_name |= {str(key): value for key, value in module.items()}
            elif module is not None and not (isinstance(name, str) and name in _NUMERIC_LIBRARIES.split()):
                raise UnsupportedError(
                    f"modules holds {module!r}, which is no known numeric library", "Leave it out."
                )
        for name in self._by_name:
            # Such as sqrt and arcsin: they replace a call in printed code, where there is no node to match.
            is_library_name = name in vars(np) or name in vars(math)
            if is_library_name and not isinstance(getattr(sp, name, None), (type, *_NAMED_CONSTANTS)):
                raise UnsupportedError(
                    f"modules redefines {name}, which is not the name of a SymPy function class",
                    "Leave it out, and substitute the definition into the expression.",
                )

    def definition(self, expr: sp.Basic) -> sp.Lambda | None:
        """The user's own meaning for this function or named constant, if there is one."""
        if isinstance(expr, sp.core.function.Application):
            name = type(expr).__name__
        elif isinstance(expr, _NAMED_CONSTANTS):
            name = str(expr)
        else:
            return None
        given = getattr(expr, "_imp_", None) if self._use_imps else None
        given = self._by_name.get(name) if given is None else given
        variables = [sp.Dummy() for _ in expr.args] if given is not None else []
        if given is None or given is type(expr):
            return None
        if isinstance(given, sp.FunctionClass) and len(variables) in given.nargs:
            return sp.Lambda(tuple(variables), given(*variables))
        if isinstance(given, numbers.Number | sp.Expr) and not isinstance(given, sp.Lambda) and not variables:
            return sp.Lambda((), given)
        if not isinstance(given, sp.Lambda):
            raise UnsupportedError(
                f"the custom function {name} is Python code, which cannot be compiled",
                "Give it as a sympy.Lambda, or leave it out if SymPy has that function.",
            )
        if len(given.signature) != len(variables) or tuple(given.signature) != given.variables:
            raise ArgumentTypeError(
                f"{name} is called with {len(variables)} argument(s), but defined on {given.signature}",
                "Give its Lambda one symbol for each argument.",
            )
        return given


def _overridden_by(printer: Any) -> dict[str, Any]:
    """The functions that the user's own printer class prints in its own way."""
    kind = printer if isinstance(printer, type) else type(printer)
    own = [
        base
        for base in kind.__mro__
        if issubclass(kind, Printer) and not base.__module__.startswith("sympy.")
    ]
    return {
        name.removeprefix("_print_"): method
        for base in own
        for name, method in vars(base).items()
        if name.startswith("_print_")
    }


def run_cse(cse: Any, expr: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Assignments, and the outputs in terms of them. There are none unless `cse` is callable."""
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
    """Make each symbol stand for its expression, and return the outputs in terms of the last ones.

    They are substitutions, not values: `sympy.cse` lifts terms that hold an index out of their Sum.
    """
    renamed: dict[sp.Basic, sp.Basic] = {}
    for symbol, value in assignments:
        if value is None:  # it only frees the variable
            continue
        value = as_expression(value).xreplace(renamed)
        structure[value]
        if structure.knows(symbol):  # earlier expressions keep its earlier meaning
            fresh = sp.Dummy(symbol.name)
            renamed[symbol] = (
                fresh if symbol.is_Symbol else sp.MatrixSymbol(f"_{fresh.dummy_index}", *symbol.shape)
            )
        structure.definitions[renamed.get(symbol, symbol)] = value
    return [Output([entry.xreplace(renamed) for entry in entries], shape) for entries, shape in outputs]
