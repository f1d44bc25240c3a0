"""A compiled function's docstring, which is written only when someone reads it."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy as sp

from alkajit.frontend.formula import Formula
from alkajit.frontend.reading.outputs import maker
from alkajit.frontend.reading.sympy_dag import printed
from alkajit.support.limits import NESTING
from .summary import LONGEST_LIST, clipped, lines_of

_MAX_PRINTED_TREE = 20_000  # nodes: SymPy prints a shared graph as a tree
_WIDTH = 100
_MAX_LINES = 20


class PerInstance:
    """An attribute that each instance computes on demand, while the class keeps a plain value."""

    def __init__(self, compute: Callable[[Any], Any], of_class: Any = None) -> None:
        self._compute = compute
        self._of_class = of_class

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._of_class if instance is None else self._compute(instance)


def snapshot(expr: Any, depth: int = 0) -> Any:
    """Copy the expression's containers, which the user may change before the docstring is written."""
    if isinstance(expr, sp.Basic) or depth > NESTING.most:
        return expr
    if isinstance(expr, Mapping):
        return {key: snapshot(value, depth + 1) for key, value in expr.items()}
    if isinstance(expr, list | tuple):
        return maker(expr)([snapshot(member, depth + 1) for member in expr])
    if isinstance(expr, sp.NDimArray):
        return type(expr)(expr)
    return expr.copy() if isinstance(expr, sp.MatrixBase | np.ndarray) else expr


def docstring(parameters: str, returned: str, expr: Any, formula: Formula, limit: int | None) -> str:
    """Write a compiled function's docstring. `expr` is None for a function that was unpickled."""
    limit = _MAX_PRINTED_TREE if limit is None else min(limit, _MAX_PRINTED_TREE)
    if expr is None:
        lines, left_out = lines_of(formula, limit)
        text = "; ".join([f"{line.label} {line.text}".strip() for line in lines] + ["..."] * bool(left_out))
    else:
        text = printed(expr, limit) or "(too large to show: see docstring_limit)"
    shown = textwrap.fill(text, _WIDTH, max_lines=_MAX_LINES, placeholder=" ...")
    derivatives = f"It returns:\n\n    {returned}\n\n" if returned else ""
    return (
        f"Compiled by alkajit.lambdify. Signature:\n\n    f({clipped(parameters, LONGEST_LIST)})\n\n"
        f"Expression:\n\n{textwrap.indent(shown, '    ')}\n\n{derivatives}"
        "Values are numbers or arrays, and broadcast together. A call also takes out=, stream= and progress=."
    )
