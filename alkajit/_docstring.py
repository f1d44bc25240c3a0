"""A compiled function's docstring, which is written only when someone reads it."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy as sp

_LARGEST_PRINTED_TREE = 20_000  # nodes: SymPy prints a shared graph as a tree
_WIDTH = 100
_MOST_LINES = 20


class PerInstance:
    """An attribute that each instance computes on demand, while the class keeps a plain value."""

    def __init__(self, compute: Callable[[Any], Any], of_class: Any = None) -> None:
        self._compute = compute
        self._of_class = of_class

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self._of_class
        return self._compute(instance)


def docstring(parameters: str, expr: Any, limit: int | None) -> str:
    limit = _LARGEST_PRINTED_TREE if limit is None else min(limit, _LARGEST_PRINTED_TREE)
    text = "(too large to show: see docstring_limit)"
    try:
        if _has_at_most(limit, expr):
            text = str(expr)
    except RecursionError:
        pass
    shown = textwrap.fill(text, _WIDTH, max_lines=_MOST_LINES, placeholder=" ...")
    return (
        f"Compiled by alkajit.lambdify. Signature:\n\n    f({parameters})\n\n"
        f"Expression:\n\n{textwrap.indent(shown, '    ')}\n\n"
        "Values are numbers or arrays, and broadcast together."
    )


def _has_at_most(nodes: int, expr: Any) -> bool:
    pending = [expr]
    for _ in range(nodes):
        item = pending.pop()
        if isinstance(item, sp.MatrixBase | sp.NDimArray | np.ndarray):
            if np.prod(item.shape) > nodes:
                return False
            pending += np.array(item, object).flat
        elif isinstance(item, Mapping):
            pending += item.values()
        else:
            pending += item if isinstance(item, list | tuple) else getattr(item, "args", ())
        if not pending:
            return True
    return False
