"""Summarises a compiled function's formulas and results as text of bounded length."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy as sp

from alkajit.frontend.formula import Formula
from alkajit.frontend.reading.outputs import Output
from alkajit.frontend.reading.sympy_dag import is_small, printed
from alkajit.frontend.transforms import Block, Gradient
from alkajit.frontend.variables import Entry

_MAX_LINES = 12
_MAX_ITEMS = 6
_LONGEST_NAME = 60
LONGEST_LIST = 400  # characters


class Line(NamedTuple):
    label: str  # how a result is indexed to reach it, or the symbol that it defines
    expr: Any  # None if it is too large for SymPy's printers
    text: str


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 4]} ..."


def lines_of(formula: Formula, nodes: int) -> tuple[list[Line], int]:
    """Format the first outputs and assignments, up to `nodes` nodes each, and count the omitted ones."""
    assignments = ((f"{symbol.name} =", Output([value])) for symbol, value in formula.assignments.items())
    parts = itertools.chain(_labelled(formula.arrange(formula.outputs)), assignments)
    lines = [_line(label, output, nodes) for label, output in itertools.islice(parts, _MAX_LINES)]
    return lines, len(formula.outputs) + len(formula.assignments) - len(lines)


def returned(names: Sequence[str], transforms: Sequence[Any]) -> str:
    """Describe the derivatives that a function returns, as in "[value, d/da, d/d(b, c)]", if it does."""

    def listed(variables: Iterable[tuple[int, Entry]]) -> str:
        return _listed(
            clipped(names[argument], _LONGEST_NAME) + (str(list(entry)) if entry else "")
            for argument, entry in variables
        )

    def by(block: Block) -> str:
        return (
            f"d/d({listed(block.variables)})"
            if block.shape and block.table is None
            else f"d/d{listed(block.variables)}"
        )

    text = ""
    for step in transforms:
        if isinstance(step, Gradient):
            text = f"[{_listed(itertools.chain(['value'], map(by, step.blocks)))}]"
        else:
            matrix = f"{'sparse ' * step.is_sparse}{step.name} by ({listed(step.variables)})"
            text = f"{matrix} of the {text}" if text else matrix
    return clipped(text, LONGEST_LIST)


def _listed(texts: Iterator[str]) -> str:
    first = list(itertools.islice(texts, _MAX_ITEMS + 1))
    return ", ".join(first[:_MAX_ITEMS] + ["..."] * (len(first) > _MAX_ITEMS))


def _labelled(item: Any, label: str = "") -> Iterator[tuple[str, Output]]:
    if isinstance(item, Output):
        yield label, item
        return
    for key, member in item.items() if isinstance(item, Mapping) else enumerate(item):
        name = repr(key) if isinstance(key, str) else printed(key) or "..."
        yield from _labelled(member, f"{label}[{name}]")


def _line(label: str, output: Output, nodes: int) -> Line:
    entries, shape = output
    label = clipped(label, _LONGEST_NAME)
    if entries and is_small(entries, nodes + 1):
        expr = sp.MutableDenseNDimArray(entries, shape) if shape else entries[0]
        if text := printed(expr, nodes + 1):
            return Line(label, expr, text)
    kind = f"{type(entries[0]).__name__}(...)" if shape is None else f"an array of shape {shape}"
    return Line(label, None, f"{kind}, too large to show" if entries else kind)
